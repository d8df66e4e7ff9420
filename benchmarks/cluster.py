"""Times clusters on this machine, each node pinned to cores of its own, against one such node.

A case is NODESxTHREADS; then `,slow` (the last worker computes three times slower) or `,busy` (two
busy loops share each of its cores); then `,key`; then `,1gbit`, `,1ms` or `,10ms`. Linux only;
`,1gbit` needs root and tc. Each timing goes to standard error at once, and each row to standard
output.
"""

import argparse
import itertools
import math
import operator
import os
import re
import signal
import statistics
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.cluster_cores import ordered_cores, read_rate
from benchmarks.cluster_rig import Dllama, LlamaCpp, Network, Rig, RigFailed, Workload
from benchmarks.figures import Table, add_save_flags
from benchmarks.hosts import NoNamespaces
from benchmarks.models import model_file
from dllama.graph.step import USUAL_STEP_ROWS
from dllama.models.synthetic import SHAPES

PEER, THREADS, SILENT, READ = "llama.cpp", "threads", "silent", "read"
_WAY_NAMES = {PEER: "llama.cpp's RPC", THREADS: "one process", READ: "a plain read, GB/s"}
_STARTED = time.monotonic()


@dataclass(frozen=True)
class Setup:
    threads: tuple[int, ...]
    network: Network
    handicap: str = ""  # "slow" or "busy"
    way: str = "auto"  # a split with optional shares, as in "tensor:3,1", or the peer


def parse_case(text: str) -> Setup:
    match = re.fullmatch(
        r"([1-9]\d*)x([1-9]\d*)(?:,(slow|busy))?(,key)?(?:,(\d+)gbit|,(\d+)ms)?", text
    )
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a case such as 2x1, 2x3,slow or 4x2,1ms")
    nodes, threads = int(match[1]), int(match[2])
    if nodes * threads > len(os.sched_getaffinity(0)):
        raise argparse.ArgumentTypeError(f"{text} needs {nodes * threads} CPUs")
    network = Network(1000 * int(match[5] or 0), int(match[6] or 0), bool(match[4]))
    return Setup((threads,) * nodes, network, match[3] or "")


class Row:
    """A setup that is timed in turns with one node, so that a noisy machine slows both alike."""

    def __init__(self, case: Setup, way: str) -> None:
        lone = Setup(case.threads[:1], Network(), way=PEER if way == PEER else "auto")
        own = Setup((sum(case.threads),), Network()) if way == THREADS else replace(case, way=way)
        self.setup, self.lone, self.plan = own, lone, ""
        self._case, self._way = case, way
        self.pairs: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def cells(self) -> list[str]:
        case, way = self._case, self._way
        notes = case.handicap, str(case.network)
        nodes = ", ".join([f"{len(case.threads)}×{case.threads[0]}", *filter(None, notes)])
        plan = f"{way}: " * (way in ("auto", SILENT)) + self.plan
        cells = [nodes, _WAY_NAMES.get(way, plan)]
        for pairs in (self.pairs["prefill"], self.pairs["decode"]):
            if not pairs:
                cells += ["", ""]
                continue
            own = statistics.median(own for own, _ in pairs)
            ratio = statistics.median(itertools.starmap(operator.truediv, pairs))
            cells += [f"{own:,.1f}", f"{ratio:.2f}×"]
        return cells


def measure(rows: list[Row], work: Workload, peer: Path, rounds: int, deadline: float) -> None:
    """The rows are all loaded at once, and share one lone node."""
    reads = [row for row in rows if row.setup.way == READ]
    rows = [row for row in rows if row not in reads]
    with ExitStack() as stack:
        _, one = _start(stack, rows[0].lone, work, peer)
        started = []
        for row in rows:
            if row.setup.way == "auto":
                _ = one.plan  # its loading must not disturb the probes
            started.append(_start(stack, row.setup, work, peer))
            row.plan, _ = started[-1][1].plan, one.plan
        took = dict.fromkeys(work.tokens, 0.0)
        for _, (phase, tokens) in itertools.product(range(rounds), work.tokens.items()):
            if (began := time.monotonic()) + took[phase] > deadline:
                continue
            timed = [
                (row, own)
                for row, (_, own) in zip(rows, started, strict=True)
                if phase == "decode" or row.setup.way != SILENT
            ]
            if not timed:
                continue
            speeds = [own.time(phase, tokens) for _, own in timed]
            with started[0][0].rivals_paused():
                alone = one.time(phase, tokens)
            for (row, own), tps in zip(timed, speeds, strict=True):
                row.pairs[phase].append((tps, alone))
                _note(f"{phase}: {tps:.2f} / {alone:.2f} = {tps / alone:.2f} {own.note}")
            for row in reads if phase == "decode" else ():
                threads = row.setup.threads
                row.pairs[phase].append((read_rate(sum(threads)), read_rate(threads[0])))
            took[phase] = time.monotonic() - began


def _start(
    stack: ExitStack, setup: Setup, work: Workload, peer: Path
) -> tuple[Rig, Dllama | LlamaCpp]:
    rig = stack.enter_context(Rig(setup.threads, setup.network, setup.handicap))
    if setup.way == PEER:
        return rig, rig.start_llama_cpp(work, peer)
    split, _, shares = setup.way.replace(SILENT, "tensor").partition(":")
    flags = ["--split", split, *["--shares", shares] * bool(shares)]
    return rig, rig.start_dllama(work, flags, setup.way == SILENT)


def _note(line: str) -> None:
    print(f"{time.monotonic() - _STARTED:5.1f} s  {line}", file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_save_flags(parser)
    add = parser.add_argument
    add("cases", nargs="+", type=parse_case, metavar="CASE")
    add("--model", default="8b", help="a shape, a GGUF file, or a random one by name: 8b-q4_0")
    add("--folder", type=Path, default=Path("build/models"), help="keeps the random files")
    add(
        "--ways",
        nargs="+",
        default=["tensor", "pipeline", "auto"],
        help=f"also tensor:3,1 for shares, {PEER}, {THREADS} for one node on all those cores, "
        f"{SILENT} to decode without exchanging sums, and {READ} for the memory's own gain",
    )
    add("--llama-cpp", type=Path, metavar="FOLDER", help="with llama-bench and ggml-rpc-server")
    add("-p", "--prefill", type=int, default=384)
    add("-n", "--decode", type=int, default=16)
    add("--replies", type=int, default=1, help="decoded at once; their tokens add up")
    add("-r", "--rounds", type=int, default=3, help="turns for each row; the median counts")
    add("--together", action="store_true", help="load a case's ways at once; time them in turns")
    add("--seconds", type=int, help="end within this time, with the rounds that fit")
    args = parser.parse_args()
    model = args.model if args.model in SHAPES else model_file(args.model, args.folder)
    if PEER in args.ways and not (args.llama_cpp and isinstance(model, Path)):
        parser.error(f"{PEER} needs --llama-cpp, and a file as --model")
    if PEER in args.ways and args.replies > 1:
        parser.error(f"{PEER} is timed with one reply")
    if args.together and (PEER in args.ways or any(case.handicap == "busy" for case in args.cases)):
        parser.error(f"--together suits neither {PEER} nor a busy worker")
    if READ in args.ways and not (args.together and {*args.ways} - {READ}):
        parser.error(f"{READ} needs --together and another way")

    deadline = _STARTED + (args.seconds or math.inf)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    if args.seconds:
        signal.alarm(max(int(deadline - time.monotonic()), 1))
    _note("CPUs with a core each: {}; sharing those cores: {}".format(*ordered_cores()))
    phases = {"decode": args.decode, "prefill": args.prefill}
    work = Workload(model, {phase: n for phase, n in phases.items() if n}, args.replies)
    figures = "Prefill", "Prefill ratio", "Decode", "Decode ratio"
    table = Table(args, ("Model", "Nodes", "Split"), figures)
    name = Path(model).stem if isinstance(model, Path) else f"{model}-q4_0"
    name += f", {args.replies} replies" * (args.replies > 1)
    name += f", prompt of {args.prefill:,}" * (args.prefill > USUAL_STEP_ROWS)
    failed = False
    groups = [args.ways] if args.together else [[way] for way in args.ways]
    for case, ways in itertools.product(args.cases, groups):
        rows = [Row(case, way) for way in ways]
        try:
            measure(rows, work, args.llama_cpp, args.rounds, deadline)
        except (RigFailed, NoNamespaces, OSError) as error:
            _note(f"this row failed: {error}")
            failed = True
        except KeyboardInterrupt:
            break
        finally:
            for row in rows:
                if any(row.pairs.values()):
                    table.add(name, *row.cells())
    sys.exit(failed)


if __name__ == "__main__":
    main()
