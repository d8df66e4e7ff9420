"""The dllama command on a CPU that is three times slower: each segment takes thrice its time."""

import time

from dllama.backends.cpu.library import core
from dllama.cli.main import main
from dllama.cluster.exchange import Exchange

_run = core().dl_run


def _run_slowly(*arguments: object) -> int:
    started = time.perf_counter()
    status = _run(*arguments)
    end = started + 3 * (time.perf_counter() - started)
    while time.perf_counter() < end:
        pass
    return status


if __name__ == "__main__":
    core().dl_run = _run_slowly
    Exchange.carries = lambda *_: False  # or native code would run the segments at full speed
    main()
