"""Times a whole process that yields one token, and takes its peak memory, beside llama.cpp's."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.programs import DLLAMA, add_peer_flag, print_header, print_row

PROMPT = "The capital of France is"


def measure(command: list[object]) -> tuple[float, int]:
    """Seconds until the first output, and the peak of resident bytes."""
    started = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_peer_flag(parser)
    parser.add_argument("model", type=Path, help="a GGUF file with a vocabulary")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("-r", "--repeats", type=int, default=9)
    args = parser.parse_args()

    commands: dict[str, list[object]] = {
        "dllama": [
            *(*DLLAMA, "inference", "--model", args.model, "--nthreads", args.threads),
            *("--prompt", PROMPT, "--max-tokens", 1, "--temperature", 0),
        ],
        "llama.cpp": [
            *(args.llama_cpp / "llama-completion", "-m", args.model, "-t", args.threads),
            *("-p", PROMPT, "-n", 1, "--temp", 0, "-no-cnv", "--no-display-prompt"),
        ],
        "Python alone": [sys.executable, "-c", "print()"],
    }
    rounds = [list(map(measure, commands.values())) for _ in range(1 + args.repeats)]
    print_header("Program", "First token", "Peak resident")
    times = []
    for name, runs in zip(commands, zip(*rounds[1:], strict=True), strict=True):
        times.append(statistics.median(seconds for seconds, _ in runs))
        print_row(name, f"{times[-1]:.3f} s", f"{max(peak for _, peak in runs) / 1e6:,.0f} MB")
    ours, peer, python = times
    print(f"\nWithout Python's own start, dllama takes {(ours - python) / peer:.2f}× the time.")
    print(f"The file has {args.model.stat().st_size / 1e6:,.0f} MB.")


if __name__ == "__main__":
    main()
