"""Which workers there are, which of them are missing, and when each may be tried again."""

import logging
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from dllama.cluster.calls import SILENT
from dllama.cluster.options import MAX_WORKERS
from dllama.node.health import Health, State, WorkerStatus

_FORGIVING_TIMEOUTS = 10  # of service, for which one drop is forgotten
_MOST_DROPS = 11  # that count: a delay of 512 s
_NEEDED_DELAY_SECONDS = 15.0  # while nothing runs, a try disturbs nobody
_NEEDED_DROPS = 3  # up to which a command waits a moment for a worker that it cannot do without
_FORGETTING_SECONDS = 3600.0  # for a missing worker that only mDNS had named


@dataclass
class _Worker:
    state: State = "joining"
    reason: str | None = None
    since: float = 0.0  # in this state
    served: float = 0.0  # seconds since its last drop
    drops: int = 0
    dropped_at: float = 0.0
    proven: bool = False  # it has been part of a formed cluster since its last drop
    awaited: bool = False  # it was lost just now, and may be back in a moment
    declined: bool = False  # that was for lack of room in a plan that could have been smaller
    answers: bool = False  # though it is missing

    @property
    def delay(self) -> float:
        """After its last drop: nothing, then 1, 2, 4, ... seconds."""
        return 2.0 ** (self.drops - 2) if self.drops > 1 else 0.0


class Roster:
    """The engine's thread and the lookout's share it. Each change shows in `health` at once."""

    def __init__(self, addresses: Iterable[str], health: Health, timeout: float) -> None:
        self._workers = {address: _Worker() for address in addresses}
        self._health, self._lock = health, threading.Lock()
        self._forgiving_seconds = _FORGIVING_TIMEOUTS * timeout
        self._down = False
        self._next_return = float("inf")
        self.generation = 0  # what the lookout heard in an earlier one is out of date
        self._publish()

    @property
    def addresses(self) -> list[str]:
        return list(self._health.workers)

    def has_returned_worker(self) -> bool:
        """Cheap enough for every step."""
        return time.monotonic() >= self._next_return

    def returned(self) -> list[str]:
        with self._lock:
            return [name for name in self._workers if self._is_back(name)]

    def idle(self) -> list[str]:
        """Those that no run watches."""
        workers = self._health.workers.items()
        return [name for name, worker in workers if worker.state not in ("serving", "joining")]

    def to_call(self, left_out: Collection[str], needed: bool) -> dict[str, bool]:
        """The workers to form a cluster with, and whether each was there a moment ago."""
        with self._changing():
            called = {}
            for name, worker in self._workers.items():
                if worker.state != "missing":
                    called[name] = worker.proven
                    self._set(worker, "joining")
                elif name not in left_out and self._is_back(name):
                    called[name] = worker.answers = False
                    self._set(worker, "joining")
                elif name not in left_out and self._is_awaited(worker, needed):
                    called[name] = worker.awaited = False
            return called

    def could_wait(self, left_out: Collection[str]) -> bool:
        """Whether `needed` would make `to_call` name another."""
        with self._lock:
            others = (worker for name, worker in self._workers.items() if name not in left_out)
            return any(self._is_awaited(worker, needed=True) for worker in others)

    def is_proven(self, address: str) -> bool:
        return self._workers[address].proven

    def answered(self, address: str) -> None:
        with self._changing():
            self._set(self._workers[address], "joining")

    def absent(self, address: str, reason: str, first_call: bool) -> None:
        """It was called, and waited for."""
        with self._changing():
            worker = self._workers[address]
            if worker.state == "missing":
                return
            if first_call:
                self._set(worker, "missing", reason)
            news = f"worker {address} {reason}" if first_call else self._drop(address, reason)
        self._health.tell(news)

    def lost(self, address: str, reason: str, declined: bool = False) -> None:
        with self._changing():
            news, worker = self._drop(address, reason), self._workers[address]
            worker.awaited, worker.declined = True, declined
        self._health.tell(news)

    def formed(self, serving: Collection[str] | None) -> None:
        """None if those that answered cannot run the model."""
        with self._changing():
            self._down = serving is None
            for name, worker in self._workers.items():
                worker.awaited = False
                if worker.state == "missing":
                    continue
                worker.proven = worker.proven or serving is not None
                part: State = "serving" if serving and name in serving else "spare"
                self._set(worker, "waiting" if serving is None else part)

    def heard(self, address: str, refusal: str | None, generation: int) -> None:
        """What became of the lookout's call."""
        with self._lock:
            worker, news = self._workers.get(address), None
            if worker is None or generation != self.generation:
                return
            if refusal and worker.state != "missing":
                news = self._drop(address, refusal)
            elif refusal and refusal not in (SILENT, worker.reason):
                worker.reason, news = refusal, f"worker {address} {refusal}"
            worker.answers = worker.state == "missing" and not refusal
            self._publish()
        if news:
            self._health.tell(news)

    def announced(self, addresses: Collection[str]) -> None:
        """All that mDNS names now. The others make room, and are forgotten in the end."""
        with self._lock:
            new = [address for address in addresses if address not in self._workers]
            for name, worker in sorted(self._workers.items(), key=lambda pair: pair[1].since):
                crowded = len(self._workers) + len(new) > MAX_WORKERS
                old = time.monotonic() > worker.since + _FORGETTING_SECONDS
                gone = worker.state == "missing" and not (worker.awaited or name in addresses)
                if gone and (crowded or old) and not self._forming():
                    del self._workers[name]
            new = new[: MAX_WORKERS - len(self._workers)]
            for address in new:
                self._workers[address] = _Worker("missing", "has not joined yet", time.monotonic())
            self._workers = dict(sorted(self._workers.items()))
            self._publish()
        for address in new:
            self._health.tell(f"Worker {address} announces itself.", logging.INFO)

    def _drop(self, address: str, reason: str) -> str:
        """Returns the line for the log."""
        worker = self._workers[address]
        self._set(worker, "missing", reason)
        earlier = max(worker.drops - int(worker.served / self._forgiving_seconds), 0)
        # One that fails while it joins has held everyone up for nothing.
        worker.drops = min(earlier + (2 if earlier and not worker.proven else 1), _MOST_DROPS)
        worker.served, worker.proven, worker.answers = 0.0, False, False
        worker.dropped_at = worker.since
        rest = f"; it keeps dropping out, so it may rest for up to {worker.delay:.0f} s"
        return f"worker {address} {reason}{rest * (worker.drops > _NEEDED_DROPS)}"

    def _forming(self) -> bool:
        return any(worker.state == "joining" for worker in self._workers.values())

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            self.generation += 1
            yield
            self._publish()

    def _set(self, worker: _Worker, state: State, reason: str | None = None) -> None:
        now = time.monotonic()
        if worker.state in ("serving", "spare"):
            worker.served += now - worker.since
        worker.state, worker.reason, worker.since = state, reason, now

    def _due(self, address: str) -> float:
        most = _NEEDED_DELAY_SECONDS if self._down else float("inf")
        worker = self._workers[address]
        return worker.dropped_at + min(worker.delay, most)

    def _is_back(self, address: str) -> bool:
        return self._workers[address].answers and time.monotonic() >= self._due(address)

    @staticmethod
    def _is_awaited(worker: _Worker, needed: bool) -> bool:
        """One that declined would do so again, until it is needed and the plan gives way."""
        due = needed if worker.declined else worker.drops <= (_NEEDED_DROPS if needed else 1)
        return worker.state == "missing" and worker.awaited and due

    def _publish(self) -> None:
        self._health.workers = {
            name: WorkerStatus(worker.state, worker.reason, self._due(name) * bool(worker.reason))
            for name, worker in self._workers.items()
        }
        back = (self._due(name) for name, worker in self._workers.items() if worker.answers)
        self._next_return = min(back, default=float("inf"))
