"""Holds Ctrl-C back until a step is over, so that devices and workers are never left mid-step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class _WholeStep:
    """A context manager, which works within `installed`. A second Ctrl-C gets through at once."""

    def __init__(self) -> None:
        self._users = 0
        self._stepping = self._held = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Swapping handlers for each token is slow. Between steps this one acts as Python's."""
        if _on_main_thread() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._interrupt)
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            ours = signal.getsignal(signal.SIGINT) == self._interrupt
            if ours and not self._users and _on_main_thread():
                signal.signal(signal.SIGINT, signal.default_int_handler)

    def __enter__(self) -> None:
        if _on_main_thread():
            self._stepping = True

    def __exit__(self, *_: object) -> None:
        if self._stepping and _on_main_thread():
            self._stepping = False
            if self._held:
                self._held = False
                raise KeyboardInterrupt

    def _interrupt(self, _number: int, _frame: FrameType | None) -> None:
        if self._held or not self._stepping:
            raise KeyboardInterrupt
        self._held = True


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


whole_step = _WholeStep()
