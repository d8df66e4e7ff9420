"""Holds Ctrl-C back until a step is over, so that devices and workers are never left mid-step."""

import signal
import threading
from types import FrameType


class WholeStep:
    """A context manager. A second Ctrl-C gets through at once."""

    def __enter__(self) -> None:
        self._held = False
        self._guarding = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if self._guarding:
            signal.signal(signal.SIGINT, self._hold)

    def __exit__(self, *_: object) -> None:
        if self._guarding:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self._held:
            raise KeyboardInterrupt

    def _hold(self, _number: int, _frame: FrameType | None) -> None:
        if self._held:
            raise KeyboardInterrupt
        self._held = True
