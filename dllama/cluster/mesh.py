"""A node's links to the others of its run, by rank. What the root's and a worker's end share."""

import statistics
import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Collection
from typing import TypeVar

import zmq

from dllama.cluster import messages
from dllama.cluster.messages import Alive, Message, Ping, Pong, ProtocolError
from dllama.cluster.sockets import Connection
from dllama.plan.choose import Link

M = TypeVar("M", bound=Message)
TICK_MS = 100
_MAX_QUEUED = 256  # from one node; the protocol never has more than a pipeline's depth under way
_PINGS, _PROBE_BYTES = 7, 1 << 20


class Mesh(ABC):
    def __init__(self) -> None:
        self.connections: dict[int, Connection] = {}
        self.bytes_sent = self.bytes_received = 0
        self._inboxes: defaultdict[int, deque[Message]] = defaultdict(deque)
        self._poller = zmq.Poller()

    @abstractmethod
    def pump(self, wait_ms: int = TICK_MS) -> None:
        """Takes in what has arrived. Raises if a node of the run is lost or has failed."""

    @abstractmethod
    def _transmit(self, rank: int, raw: bytes) -> None: ...

    def send(self, ranks: int | Collection[int], message: Message) -> None:
        raw = messages.encode(message)
        for rank in (ranks,) if isinstance(ranks, int) else ranks:
            self.bytes_sent += len(raw)
            self._transmit(rank, raw)

    def receive(self, rank: int, kind: type[M]) -> M:
        """Waits for as long as every node lives."""
        while not self._inboxes[rank]:
            self.pump()
        message = self._inboxes[rank].popleft()
        if not isinstance(message, kind):
            raise ProtocolError(f"{type(message).__name__} came where {kind.__name__} was due")
        return message

    def take(self, rank: int) -> Message | None:
        return self._inboxes[rank].popleft() if self._inboxes[rank] else None

    def measure_link(self, rank: int) -> Link:
        def round_trip(padding: int) -> float:
            started = time.perf_counter()
            self.send(rank, Ping(bytes(padding)))
            self.receive(rank, Pong)
            return time.perf_counter() - started

        small = statistics.median(round_trip(0) for _ in range(_PINGS))
        large = min(round_trip(_PROBE_BYTES) for _ in range(2))  # the first opens TCP's window
        return Link(small / 2, _PROBE_BYTES / max(large - small, 1e-4))

    def disconnect(self, rank: int, linger_ms: int = 0) -> None:
        connection = self.connections.pop(rank)
        for socket in (connection.socket, connection.monitor):
            if socket in self._poller:
                self._poller.unregister(socket)
        connection.close(linger_ms)

    def _deliver(self, rank: int, message: Message) -> None:
        if isinstance(message, Ping):
            self.send(rank, Pong())
        elif len(self._inboxes[rank]) >= _MAX_QUEUED:
            raise ProtocolError("too many messages came out of order")
        elif not isinstance(message, Alive):
            self._inboxes[rank].append(message)
