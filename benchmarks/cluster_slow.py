"""The dllama command on a CPU that is three times slower: each segment takes thrice its time."""

import time

from dllama.backends.cpu.program import CpuProgram
from dllama.cli.main import main

_submit = CpuProgram.submit


def _submit_slowly(*arguments: object) -> None:
    started = time.perf_counter()
    _submit(*arguments)
    end = started + 3 * (time.perf_counter() - started)
    while time.perf_counter() < end:
        pass


if __name__ == "__main__":
    CpuProgram.submit = _submit_slowly
    main()
