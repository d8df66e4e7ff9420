"""What the nodes have done lately, from samples of their totals."""

import time
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from dllama.node.runner import Usage

_BUSY_SAMPLES, _ROUND_TRIP_SAMPLES = 10, 10


class Rates(NamedTuple):
    """Of one node, between the last two samples."""

    compute: float = 0.0  # shares of the time
    wait: float = 0.0
    sent: float = 0.0  # bytes a second
    received: float = 0.0


class Activity:
    """Of one plan, since totals start anew with each. Writers replace whole values."""

    def __init__(self) -> None:
        self.totals: Mapping[str, Usage] = {}
        self.rates: Mapping[str, Rates] = {}
        self.work: Mapping[str, Usage] = {}  # in the last samples that had any: it outlasts a reply
        self.worked_at: float | None = None
        self.round_trips: Mapping[str, float] = {}
        self._busy: deque[Mapping[str, Usage]] = deque(maxlen=_BUSY_SAMPLES)
        self._trips: deque[Mapping[str, float]] = deque(maxlen=_ROUND_TRIP_SAMPLES)

    def add(
        self, totals: Mapping[str, Usage], round_trips: Mapping[str, float], seconds: float
    ) -> None:
        gains = {
            name: _gain(used, self.totals[name])
            for name, used in totals.items()
            if name in self.totals
        }
        self.totals = totals
        self.rates = {name: _rates(gain, seconds) for name, gain in gains.items()}
        if any(gain.compute_seconds for gain in gains.values()):
            self._busy.append(gains)
            self.work = {name: self._work_of(name) for name in gains}
            self.worked_at = time.monotonic()
        # The shortest, since the others include a wait for a core or for the interpreter.
        self._trips.append(dict(round_trips))
        self.round_trips = {
            name: min(trips[name] for trips in self._trips if name in trips) for name in round_trips
        }

    def _work_of(self, name: str) -> Usage:
        gains = [sample[name] for sample in self._busy if name in sample]
        return Usage(sum(g.compute_seconds for g in gains), sum(g.wait_seconds for g in gains))


def _gain(now: Usage, before: Usage) -> Usage:
    return Usage(
        max(now.compute_seconds - before.compute_seconds, 0.0),
        max(now.wait_seconds - before.wait_seconds, 0.0),
        max(now.bytes_sent - before.bytes_sent, 0),
        max(now.bytes_received - before.bytes_received, 0),
    )


def _rates(gain: Usage, seconds: float) -> Rates:
    return Rates(
        min(gain.compute_seconds / seconds, 1.0),
        min(gain.wait_seconds / seconds, 1.0),
        gain.bytes_sent / seconds,
        gain.bytes_received / seconds,
    )
