"""A node's links to the others of its run, by rank. What the root's and a worker's end share."""

import statistics
import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import zmq

from dllama.backends.cpu.threads import Threads
from dllama.backends.cpu.wire import Packed
from dllama.cluster.courier import Courier, Guard, Peer, Way, zmq_functions
from dllama.cluster.io_thread import IoThread
from dllama.cluster.messages import (
    Alive,
    Encodable,
    Message,
    Ping,
    Pong,
    ProtocolError,
    Sum,
    encode,
)
from dllama.cluster.sockets import Connection, Crowding, Pause, Raw, give_way
from dllama.plan.survey import Link

M = TypeVar("M", bound=Message)
TICK_MS = 100
_MAX_QUEUED = 512  # from one node: a pipeline's depth, or the pieces of two strips
_PINGS = 7
_PROBE_PIECES, _PIECE_BYTES = 10, 100_000  # one is copied while another travels


class Mesh(ABC):
    def __init__(self, io_thread: IoThread) -> None:
        self.io_thread = io_thread
        self.connections: dict[int, Connection] = {}
        self.bytes_sent = self.bytes_received = 0
        self.awake_seconds = 0.0  # how much longer than usual it spins for a sum
        self._inboxes: defaultdict[int, deque[Message]] = defaultdict(deque)
        self._poller, self.guard = zmq.Poller(), Guard()

    @abstractmethod
    def pump(self, wait_ms: int = TICK_MS) -> bool:
        """Takes in what has arrived, if anything. Raises if a node of the run is lost or failed."""

    @abstractmethod
    def blame(self, rank: int, problem: object) -> ProtocolError:
        """The error for a bad message from that node."""

    @abstractmethod
    def _take_in_soon(self, rank: int, pause: Pause = give_way) -> bool:
        """The quick way to one message: watches only the socket on which that node's come."""

    @abstractmethod
    def _read(self, rank: int, raw: memoryview) -> None:
        """Acts on a message, or queues it."""

    @abstractmethod
    def _ways(self, rank: int) -> tuple[Way, Way]:
        """To that node, and from it."""

    @abstractmethod
    def _transmit(self, rank: int, raw: Raw) -> None: ...

    def send(self, ranks: int | Collection[int], message: Encodable) -> None:
        raw = encode(message)
        for rank in (ranks,) if isinstance(ranks, int) else ranks:
            self._transmit(rank, raw)
            self.bytes_sent += len(raw)

    def receive_any(self, *ranks: int) -> tuple[int, Message]:
        """Waits for as long as every node lives."""
        expected_soon = True
        while True:
            for rank in ranks:
                if inbox := self._inboxes[rank]:
                    return rank, inbox.popleft()
            expected_soon = expected_soon and self._take_in_soon(ranks[0])
            if not expected_soon:
                self.pump()

    def receive(self, rank: int, kind: type[M]) -> M:
        return self.receive_first([rank], kind)[1]

    def receive_first(self, ranks: Sequence[int], kind: type[M]) -> tuple[int, M]:
        rank, message = self.receive_any(*ranks)
        if not isinstance(message, kind):
            raise self.blame(rank, f"{type(message).__name__} came where {kind.__name__} was due")
        return rank, message

    def send_sum(self, ranks: Sequence[int], raw: Raw) -> None:
        for rank in ranks:
            self._transmit(rank, raw)
        self.bytes_sent += len(raw) * len(ranks)

    def receive_sums(self, ranks: Sequence[int], size: int, pause: Pause) -> list[Packed]:
        """One from each. It makes few calls, since they are most of what an all-reduce costs."""
        sums: list[Packed] = []
        for rank in ranks:
            inbox = self._inboxes[rank]
            while not inbox:
                if not self._take_in_soon(rank, pause):
                    self._await_straggler(rank, pause)
            message = inbox.popleft()
            if type(message) is not Sum:
                raise self.blame(rank, f"{type(message).__name__} came where Sum was due")
            if len(message.raw) != size:
                raise self.blame(rank, f"a sum has {len(message.raw)} bytes, not {size}")
            sums.append(message.raw)
        return sums

    def courier(self, places: Mapping[int, int], threads: Threads | None) -> Courier | None:
        """To the nodes whose parts have those places in a sum, by rank."""
        if not zmq_functions():
            return None
        peers = [Peer(rank, place, *self._ways(rank)) for rank, place in places.items()]
        return Courier(peers, self.guard, threads)

    def has_unread(self, ranks: Sequence[int]) -> bool:
        return any(map(self._inboxes.get, ranks))

    def take_over(self, courier: Courier) -> None:
        """What it holds. Only then may this mesh read again."""
        for rank, raw in courier.take_messages():
            self._read(rank, raw)

    def measure_link(self, rank: int) -> Link:
        def round_trip(pieces: int = 1, padding: int = 0) -> float:
            ping, started = Ping(bytes(padding)), time.perf_counter()
            for _ in range(pieces):
                self.send(rank, ping)
            for _ in range(pieces):
                self.receive(rank, Pong)
            return time.perf_counter() - started

        small = statistics.median(round_trip() for _ in range(_PINGS))
        # The first of these opens TCP's window.
        large = min(round_trip(_PROBE_PIECES, _PIECE_BYTES) for _ in range(3))
        return Link(small / 2, _PROBE_PIECES * _PIECE_BYTES / max(large - small, 1e-4))

    def disconnect(self, rank: int, linger_ms: int = 0) -> None:
        connection = self.connections.pop(rank)
        for socket in (connection.socket, connection.monitor):
            if socket in self._poller:
                self._poller.unregister(socket)
        connection.close(linger_ms)

    def _await_straggler(self, rank: int, pause: Pause) -> None:
        inbox, deadline = self._inboxes[rank], time.perf_counter() + self.awake_seconds
        while not inbox and Crowding.until < time.perf_counter() < deadline:
            self._take_in_soon(rank, pause)
        while not inbox:
            self.pump()

    def _deliver(self, rank: int, message: Message) -> None:
        inbox = self._inboxes[rank]
        if type(message) is Ping:
            self.send(rank, Pong())
        elif len(inbox) >= _MAX_QUEUED:
            raise self.blame(rank, "too many messages came out of order")
        elif type(message) is not Alive:
            inbox.append(message)
