"""Times clusters on this machine, each node pinned to cores of its own, against one such node.

A case is NODESxTHREADS, then any of `,slow` (the worker is three times slower), `,1gbit`, `,1ms`
and `,10ms`. Linux only; `,1gbit` needs root and tc.
"""

import argparse
import itertools
import os
import re
import statistics
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.cluster_rig import Network, Rig, Timing, Workload, ordered_cores
from benchmarks.hosts import NoNamespaces
from benchmarks.models import model_file
from benchmarks.programs import print_header, print_row
from dllama.formats.synthetic import SHAPES

PEER, THREADS = "llama.cpp", "threads"


@dataclass(frozen=True)
class Setup:
    threads: tuple[int, ...]
    network: Network
    rivals: int = 0
    way: str = "auto"  # a split with optional shares, as in "tensor:3,1", or the peer


def parse_case(text: str) -> Setup:
    match = re.fullmatch(r"(\d+)x(\d+)(,slow)?(?:,(\d+)gbit|,(\d+)ms)?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a case such as 2x1, 2x3,slow or 4x2,1ms")
    threads, rivals = [int(match[2])] * int(match[1]), 0
    if match[3] and threads[-1] % 3:
        rivals = 2  # where threads cannot be divided, two busy loops take two thirds of each core
    elif match[3]:
        threads[-1] //= 3
    if sum(threads) > len(ordered_cores()):
        raise argparse.ArgumentTypeError(f"{text} needs {sum(threads)} cores")
    network = Network(1000 * int(match[4] or 0), int(match[5] or 0))
    return Setup(tuple(threads), network, rivals)


def comparisons(cases: list[Setup], ways: list[str]) -> dict[Setup, Setup]:
    """The table's rows, each with the lone node that it is compared with, which comes before it."""
    rows: dict[Setup, Setup] = {}
    for case, way in itertools.product(cases, ways):
        alone = Setup(case.threads[:1], Network(), way=PEER if way == PEER else "auto")
        own = Setup((sum(case.threads),), Network()) if way == THREADS else replace(case, way=way)
        rows |= {alone: alone, own: alone}
    return rows


def measure(setup: Setup, work: Workload, peer: Path) -> Timing:
    split, _, shares = setup.way.partition(":")
    with (
        tempfile.TemporaryDirectory() as cache,
        Rig(setup.threads, setup.network, setup.rivals) as rig,
    ):
        os.environ["DLLAMA_CACHE"] = cache  # no plan is remembered from another run
        if setup.way == PEER:
            return rig.time_llama_cpp(work, peer)
        return rig.time_dllama(work, ["--split", split, *(["--shares", shares] if shares else [])])


def describe(setup: Setup, timings: list[Timing]) -> tuple[str, str, str]:
    nodes = "+".join(map(str, setup.threads)) + ", busy worker" * bool(setup.rivals)
    if len(setup.threads) == 1:
        return nodes, "", PEER if setup.way == PEER else "dllama"
    if setup.way == PEER:
        return nodes, str(setup.network), f"{PEER} RPC"
    plans = "; ".join(dict.fromkeys(timing.plan for timing in timings))
    return nodes, str(setup.network), f"auto: {plans}" if setup.way == "auto" else plans


def medians(timings: list[Timing]) -> list[float]:
    return [
        statistics.median(t.prefill for t in timings),
        statistics.median(t.decode for t in timings),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="+", type=parse_case, metavar="CASE")
    add("--model", default="8b", help="a shape, a GGUF file, or a random one by name: 8b-q4_0")
    add("--folder", type=Path, default=Path("build/models"), help="keeps the random files")
    add(
        "--ways",
        nargs="+",
        default=["tensor", "pipeline", "auto"],
        help=f"also tensor:3,1 for shares, {PEER}, and {THREADS} for one node on all those cores",
    )
    add("--llama-cpp", type=Path, metavar="FOLDER", help="with llama-bench and ggml-rpc-server")
    add("-p", "--prefill", type=int, default=256)
    add("-n", "--decode", type=int, default=16)
    add("-r", "--repeats", type=int, default=1)
    add("--rounds", type=int, default=1, help="turns for each row, to even out a noisy machine")
    args = parser.parse_args()
    model = args.model if args.model in SHAPES else model_file(args.model, args.folder)
    if PEER in args.ways and not (args.llama_cpp and isinstance(model, Path)):
        parser.error(f"{PEER} needs --llama-cpp, and a file as --model")

    work = Workload(model, args.prefill, args.decode, args.repeats)
    rows = comparisons(args.cases, args.ways)
    timings: dict[Setup, list[Timing]] = defaultdict(list)
    print_header(
        "Threads", "Link", "Engine or split", "Prefill", "× one node", "Decode", "× one node"
    )
    for turn, setup in itertools.product(range(args.rounds, 0, -1), rows):
        try:
            timings[setup].append(measure(setup, work, args.llama_cpp))
        except NoNamespaces as error:
            parser.exit(1, f"{setup.network} needs root and tc: {error}\n")
        if turn == 1:
            pairs = zip(medians(timings[setup]), medians(timings[rows[setup]]), strict=True)
            cells = [cell for own, one in pairs for cell in (f"{own:.1f}", f"{own / one:.2f}")]
            print_row(*describe(setup, timings[setup]), *cells)


if __name__ == "__main__":
    main()
