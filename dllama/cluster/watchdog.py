"""Tells a worker that is stuck from one that is slow.

ZeroMQ's thread answers heartbeats whatever the rest does. So a second thread watches the one that
works: while that keeps coming back to the links, or may still be computing, the root gets `Alive`.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from dllama.cluster import messages as m
from dllama.cluster.sockets import Listener
from dllama.cluster.worker_mesh import WorkerMesh
from dllama.system import disk_faults

log = logging.getLogger(__name__)
_TICK_SECONDS = 0.25
_OTHER_WORK_SECONDS = 120.0  # more for all but steps: a driver may be compiling shaders
_MARGIN = 4  # a step may take this many times what earlier ones suggest
_SLOWEST_DEVICE = 5e8  # bytes of weights applied to a row, per second: the guess for a first step
_HELPED, _HELPED_WEIGHT = 0.05, 1 / 6  # time counts less while other threads use this of a core
_LAST_WORDS_SECONDS = 0.3


class _Clocks(NamedTuple):
    time: float
    running: float  # of the watched thread
    waiting: float  # its wait for a core
    helping: float  # the work of all other threads
    faults: float  # pages that were read from a disk


class Pace:
    """How long a shard's steps may take, by those that it has run."""

    def __init__(self, read_per_token: int) -> None:
        self._seconds, self._rows = read_per_token / _SLOWEST_DEVICE, 1
        self._guessed = True

    def allowance(self, rows: int) -> float:
        return _MARGIN * self._seconds * max(rows / self._rows, 1)

    def record(self, rows: int, seconds: float) -> None:
        if self._guessed:
            self._seconds, self._guessed = seconds, False
        self._seconds, self._rows = max(self._seconds, seconds), max(self._rows, rows)


class Watchdog:
    """Made on the thread that it watches. `on_stuck` must end or replace the process."""

    def __init__(self, listener: Listener, on_stuck: Callable[[], None]) -> None:
        self._listener, self._on_stuck = listener, on_stuck
        self._schedule = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
        self._mesh: WorkerMesh | None = None
        self._timeout = listener.timeout
        self.step_allowance: float | None = None  # None until a run's first step
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    @contextmanager
    def reporting_to(self, mesh: WorkerMesh, timeout: float) -> Iterator[None]:
        self._mesh, self._timeout = mesh, timeout
        try:
            yield
        finally:
            with self._listener.lock:
                self._mesh, self._timeout, self.step_allowance = None, self._listener.timeout, None

    def _watch(self) -> None:
        listener, stalled, turns, next_sign = self._listener, 0.0, -1, 0.0
        before = self._clocks()
        while not listener.context.closed:
            time.sleep(_TICK_SECONDS)
            now = self._clocks()
            stalled = stalled + _own_time(before, now) if turns == self._turns() else 0.0
            before, turns, step = now, self._turns(), self.step_allowance
            limit = m.STUCK_TIMEOUTS * self._timeout
            if stalled > limit + (_OTHER_WORK_SECONDS if step is None else step):
                self._give_up(stalled, turns)
            elif (mesh := self._mesh) and now.time > next_sign:
                next_sign = now.time + self._timeout / 2 - _TICK_SECONDS
                self._send_sign(mesh)
            if not self._mesh:
                next_sign = 0.0

    def _turns(self) -> int:
        mesh = self._mesh
        return self._listener.turns + (mesh.guard.turns if mesh else 0)

    def _send_sign(self, mesh: WorkerMesh) -> None:
        mesh.owes_sign = True  # for the working thread, if it has the links
        if self._listener.lock.acquire(timeout=_TICK_SECONDS / 5):
            try:
                if mesh is self._mesh and mesh.owes_sign:
                    mesh.owes_sign = False
                    mesh.tell_root(m.Alive())
            finally:
                self._listener.lock.release()

    def _give_up(self, stalled: float, turns: int) -> None:
        with self._listener.lock:
            if turns != self._turns():
                return
            reason = f"it made no progress for {stalled:.0f} s, as when a GPU's driver hangs"
            log.error("Starting this worker again: %s.", reason)
            if self._mesh:
                self._mesh.tell_root(m.Failed(reason))
                time.sleep(_LAST_WORDS_SECONDS)
            self._on_stuck()

    def _clocks(self) -> _Clocks:
        running = waiting = helping = 0.0
        with suppress(OSError, ValueError):  # only Linux tells
            running, waiting = (int(word) / 1e9 for word in self._schedule.read_text().split()[:2])
            helping = time.process_time() - running
        return _Clocks(time.monotonic(), running, waiting, helping, disk_faults())


def _own_time(before: _Clocks, now: _Clocks) -> float:
    """Of one tick: not what other programs took, nor swapping, nor a freeze of the process."""
    tick = _Clocks(*(new - old for old, new in zip(before, now, strict=True)))
    if tick.faults:
        return 0.0
    if tick.time > 2 * _TICK_SECONDS:
        return tick.running
    own = tick.time - tick.waiting  # below 0 when a long wait is booked late
    return own * (_HELPED_WEIGHT if tick.helping > _HELPED * tick.time else 1)
