"""Times a warm start from cached weights, with their checksums compared and without.

A round runs each twice, in mirrored order, so that going first favours neither. A virtual machine's
host may take back freed memory, which doubles a large start at random, so the quick ones say most.
"""

import argparse
import sys

from benchmarks.programs import print_header, print_row
from benchmarks.start import PROMPT, measure

_RANKS = {"quickest": 0, "lower quartile": 0.25, "median": 0.5}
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

    print_header("Model", "Start", "Checked, s", "Unchecked, s", "Cost")
    for model in args.models:
        words = ["inference", "--model", model, "--prompt", PROMPT, "--max-tokens", 1]
        commands: list[list[object]] = [
            [sys.executable, "-c", _START.format(reader=reader), *words, "--accelerator", 0]
            for reader in ("CheckedFile", "MappedFile")
        ]
        measure(commands[0])
        runs = [[measure(c)[0] for c in commands + commands[::-1]] for _ in range(args.repeats)]
        checked, unchecked = (sorted(run[i] for run in runs for i in (n, 3 - n)) for n in (0, 1))
        for name, share in _RANKS.items():
            slow, quick = (each[int(share * len(each))] for each in (checked, unchecked))
            print_row(model, name, f"{slow:.3f}", f"{quick:.3f}", f"{slow / quick - 1:+.1%}")


if __name__ == "__main__":
    main()
