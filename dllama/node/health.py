"""What is known of the workers and of any outage, for the log, /health and the page."""

import logging
import time
from collections import deque
from collections.abc import Mapping
from typing import Literal, NamedTuple

from dllama.node.layout import Layout

log = logging.getLogger(__name__)
_EVENTS = 20
# Joining: it answers, and the cluster is being formed with it. Waiting: that could not be done.
State = Literal["serving", "spare", "joining", "waiting", "missing"]


class WorkerStatus(NamedTuple):
    state: State
    reason: str | None = None  # why it is missing: what follows "worker ADDRESS"
    held_until: float = 0.0  # it is not tried before this monotonic time


class Health:
    """Writers replace whole values, so any thread may read."""

    def __init__(self) -> None:
        self.workers: Mapping[str, WorkerStatus] = {}
        self.trouble: str | None = None  # what else keeps the model from running: a shortfall
        self.layout = Layout()
        self.events: deque[tuple[float, str]] = deque(maxlen=_EVENTS)

    def tell(self, text: str, level: int = logging.WARNING) -> None:
        self.events.append((time.monotonic(), text))
        log.log(level, "%s", text, stacklevel=2)

    def in_state(self, state: State) -> list[str]:
        return [address for address, worker in self.workers.items() if worker.state == state]

    def causes(self) -> list[str]:
        """Each missing worker with its reason, and then the trouble."""
        missing = [f"worker {name} {w.reason}" for name, w in self.workers.items() if w.reason]
        trouble = self.trouble
        return [*missing, trouble] if trouble else missing
