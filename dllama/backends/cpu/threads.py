"""A program's native threads, which the host may borrow between two segments."""

import weakref

from dllama.backends.cpu.library import Kernels, core, open_machine


class Threads:
    def __init__(self, kernels: Kernels, count: int, int8: bool) -> None:
        self.machine = open_machine(kernels, count, int8)  # 0 once closed
        self._read_ahead = core().dl_read_ahead
        self._stop = weakref.finalize(self, core().dl_close, self.machine)
        self._stop.atexit = False  # a daemon thread may be in the middle of a step

    def read_ahead(self, descriptor: int) -> None:
        """Fetches the next weights into the caller's cache, for a moment or until it can read."""
        if self.machine:
            self._read_ahead(self.machine, descriptor)

    def close(self) -> None:
        self.machine = 0
        self._stop()
