"""Times this checkout and another release in turns, through the Python API that both promise.

Both stay loaded, so that a turn takes a moment and a wandering machine treats them alike.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.figures import Table, add_save_flags
from benchmarks.models import model_file

# It runs under either release, so it imports nothing of the benchmarks.
_TIMER = """
import atexit, json, random, subprocess, sys, time
import dllama

model, options, depth, workers = json.loads(sys.argv[1])
for _ in range(workers):
    flags = f"--nthreads={options['nthreads']}", f"--accelerator={options['accelerator']}"
    command = sys.executable, "-P", "-m", "dllama", "worker", "--port=0", "--json", *flags
    worker = subprocess.Popen(command, stdout=subprocess.PIPE)
    atexit.register(worker.terminate)
    address = json.loads(worker.stdout.readline())["address"]
    options |= {"workers": [*options.get("workers", []), address], "split": "tensor"}
ids = lambda count: random.choices(range(100, 30000), k=count)
with dllama.load(model, **options) as llm:
    context = ids(depth)
    for line in sys.stdin:
        prompt, new = json.loads(line)
        tokens, started = context + ids(prompt), time.perf_counter()
        pieces = llm.generate(tokens, max_tokens=new + 1, temperature=0, ignore_eos=True)
        times = [time.perf_counter() for _ in pieces]
        print(new / (times[-1] - times[0]) if new else prompt / (times[0] - started), flush=True)
"""
_Timer = Callable[[int, int], float]


@contextmanager
def loaded(package_folder: Path, *settings: object) -> Iterator[_Timer]:
    command = [sys.executable, "-P", "-c", _TIMER, json.dumps(settings)]
    path = os.pathsep.join(filter(None, [str(package_folder), os.environ.get("PYTHONPATH")]))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, **pipes) as process:

        def tokens_per_second(prompt: int, new: int) -> float:
            print(json.dumps([prompt, new]), file=process.stdin, flush=True)
            return float(process.stdout.readline() or sys.exit(f"{package_folder} failed"))

        yield tokens_per_second


def compare(case: str, timers: list[_Timer], args: argparse.Namespace, table: Table) -> None:
    for phase, work in (("prefill", (args.prefill, 0)), ("decode", (1, args.decode))):
        if not getattr(args, phase):
            continue
        speeds: list[list[float]] = [[] for _ in timers]
        for turn in range(args.turns):
            for side in (0, 1) if turn % 2 else (1, 0):
                # The first runs wake the threads and raise a GPU's clock.
                speeds[side].append([timers[side](*work) for _ in range(args.warm_ups + 1)][-1])
        low, middle, high = statistics.quantiles(a / b - 1 for a, b in zip(*speeds, strict=True))
        medians = (f"{statistics.median(each):,.1f}" for each in speeds)
        table.add(case, phase, *medians, f"{middle:+.1%}", f"{low:+.1%} to {high:+.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_save_flags(parser)
    add = parser.add_argument
    add("models", nargs="+", help="GGUF files, or random ones by name: 8b-q4_k_m")
    add("--release", type=Path, required=True, metavar="FOLDER", help="from pip install --target")
    add("--folder", type=Path, default=Path("build/models"), help="keeps the random files")
    add("--threads", type=int, default=2)
    add("--accelerator", nargs="+", default=["0"], help="0, 1/2, 1, ...")
    add("--workers", type=int, default=0, help="on loopback, in a tensor split")
    add("--depth", type=int, default=0)
    add("-p", "--prefill", type=int, default=512)
    add("-n", "--decode", type=int, default=64)
    add("--turns", type=int, default=9)
    add("--warm-ups", type=int, default=1, help="in each turn")
    args = parser.parse_args()

    figures = "This checkout", "The release", "Change", "Middle half of turns"
    table = Table(args, ("Case", "Phase"), figures)
    context = args.depth + args.prefill + args.decode + 64
    with ExitStack() as stack:
        cases = {}
        for name, share in itertools.product(args.models, args.accelerator):
            options = {"accelerator": share, "nthreads": args.threads, "max_seq_len": context}
            settings = str(model_file(name, args.folder)), options, args.depth, args.workers
            case = f"{name}, accelerator {share}" + f", depth {args.depth}" * bool(args.depth)
            cases[case + f", {1 + args.workers} nodes" * bool(args.workers)] = [
                stack.enter_context(loaded(folder, *settings))
                for folder in (Path(__file__).parents[1], args.release)
            ]
        for timer in itertools.chain(*cases.values()):
            timer(1, 1)  # all have loaded before any is timed
        for case, timers in cases.items():
            compare(case, timers, args, table)


if __name__ == "__main__":
    main()
