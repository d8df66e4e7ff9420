"""Keeps ZeroMQ's thread off the core that runs the steps.

When every core is busy, Linux wakes that thread where the sender runs. It then interrupts the
sender after each message, and the two take turns. Beside a helper, they work at the same time.
"""

import ctypes
import os
import sys
from contextlib import suppress
from functools import cached_property
from itertools import cycle
from pathlib import Path
from typing import Any

import zmq

# They tell our threads from those of a program around us. A thread's name has room for four digits.
_PREFIXES = cycle(range(9000, 10000))


class IoThread:
    def __init__(self, context: zmq.Context[Any]) -> None:
        """The context must have no socket yet."""
        self._prefix, self._avoided = next(_PREFIXES), -1
        context.set(zmq.THREAD_NAME_PREFIX, self._prefix)

    def leave_this_core(self) -> None:
        """Cheap enough for every step, which it has to be: the caller may have been moved."""
        if sys.platform != "linux" or (core := self._libc.sched_getcpu()) == self._avoided:
            return
        self._avoided = core
        with suppress(OSError):  # it only costs speed
            for thread, allowed in self._threads.items():
                os.sched_setaffinity(thread, allowed - {core} or allowed)

    @cached_property
    def _libc(self) -> ctypes.PyDLL:
        return ctypes.PyDLL(None)

    @cached_property
    def _threads(self) -> dict[int, set[int]]:
        """By id, with the cores that each was allowed at first."""
        found = {}
        for task in Path("/proc/self/task").iterdir():
            with suppress(OSError):  # another thread has just ended
                if (task / "comm").read_bytes().startswith(b"%d/ZMQbg/IO" % self._prefix):
                    found[int(task.name)] = os.sched_getaffinity(int(task.name))
        return found
