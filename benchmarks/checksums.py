"""Times a warm start from cached weights, with their checksums compared and without.

A round runs each twice, in mirrored order, so that going first favours neither.
The cost is the median of the rounds' ratios.
"""

import argparse
import statistics
import sys

from benchmarks.programs import print_header, print_row
from benchmarks.start import PROMPT, measure

# The process is prepared before NumPy is imported, as in a real start.
_START = """
import sys
from dllama.cli import main
main._prepare_process()
from dllama.library import checked_file
checked_file.CheckedFile.read = checked_file.{reader}.read
main.run(sys.argv[1:])
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="folders or hub names")
    parser.add_argument("-r", "--repeats", type=int, default=21)
    args = parser.parse_args()

    print_header("Model", "Checked, s", "Unchecked, s", "Cost", "Its 95% interval")
    for model in args.models:
        words = ["inference", "--model", model, "--prompt", PROMPT, "--max-tokens", 1]
        commands: list[list[object]] = [
            [sys.executable, "-c", _START.format(reader=reader), *words, "--accelerator", 0]
            for reader in ("CheckedFile", "MappedFile")
        ]
        measure(commands[0])
        runs = [[measure(c)[0] for c in commands + commands[::-1]] for _ in range(args.repeats)]
        rounds = [((a + d) / 2, (b + c) / 2) for a, b, c, d in runs]
        seconds = (f"{statistics.median(each):.2f}" for each in zip(*rounds, strict=True))
        costs = sorted(checked / unchecked - 1 for checked, unchecked in rounds)
        outside = max(int((len(costs) - 1 - 1.96 * len(costs) ** 0.5) / 2), 0)  # by the sign test
        interval = f"{costs[outside]:+.1%} to {costs[-1 - outside]:+.1%}"
        print_row(model, *seconds, f"{statistics.median(costs):+.1%}", interval)


if __name__ == "__main__":
    main()
