"""The root's end of the links."""

import time
from collections.abc import Callable, Mapping

import zmq

from dllama.cluster import messages as m
from dllama.cluster.calls import answers
from dllama.cluster.courier import Way
from dllama.cluster.io_thread import IoThread
from dllama.cluster.keys import ClusterKey
from dllama.cluster.mesh import TICK_MS, Mesh
from dllama.cluster.messages import STUCK_TIMEOUTS, ProtocolError
from dllama.cluster.sockets import LOST, Connection, Pause, Raw, Socket, give_way
from dllama.errors import WorkerFailed, WorkerFull, WorkerLost
from dllama.node.runner import ROOT

_BYE_MS = 200
_HEARSAY_SECONDS = 0.6  # the heartbeats of two links to one node are this far apart at most
_SLOWEST_LINK = 250e3  # bytes a second


class LinkLost(WorkerLost):
    """Two workers cannot reach each other, though the root reaches both."""

    def __init__(self, address: str, other: str, was_linked: bool) -> None:
        never = "cannot reach each other; list each worker by an address that the others can reach"
        problem = "lost their link" if was_linked else never  # a short freeze is enough for that
        super().__init__(address, f"and worker {other} {problem}")
        self.other = other


def _failure(address: str, report: m.Failed) -> WorkerFailed:
    return (WorkerFull if report.is_full else WorkerFailed)(address, report.reason)


class RootMesh(Mesh):
    def __init__(self, key: ClusterKey | None, timeout: float) -> None:
        self._context: zmq.Context[Socket] = zmq.Context()
        super().__init__(IoThread(self._context))
        self._key, self._timeout = key, timeout
        self._owners: dict[Socket, int] = {}
        self.addresses: list[str] = []  # of the ranks from 1 up
        self.on_upload: Callable[[int, m.Fetch | m.Loading], None] | None = None
        self.longest_message = 0  # that may now come: a worker's signs of life queue behind it
        # Silence counts only while the root listens: not while it computes, idles or sleeps.
        self._listened = self._next_check = 0.0
        self._heard_at: dict[int, float] = {}
        self._joined = False

    @property
    def names(self) -> list[str]:
        return [ROOT, *self.addresses]

    def gather(
        self, patience: Mapping[str, float], session: m.Session, seconds: float, restarting: bool
    ) -> dict[str, str]:
        """Claims the workers that answer: see `answers`. Returns why each other one is absent."""
        hello = m.encode(m.Hello(m.PROTOCOL_VERSION, session))
        calls = {
            Connection(self._context, address, self._key, self._timeout, hello): wait
            for address, wait in patience.items()
        }
        refusals, absent = dict(answers(calls, seconds, restarting)), {}
        for call in calls:
            if refusal := refusals[call]:
                absent[call.address] = refusal
                call.close()
            else:
                self._adopt(call)
        return absent

    def join(self) -> None:
        """Has the workers connect to each other, so that a missing link shows before any upload."""
        for rank in self.connections:
            self.send(rank, m.Join(rank, self.addresses, self._timeout))
        for rank in self.connections:
            self.receive(rank, m.Done)
        self._joined = True

    def pump(self, wait_ms: int = TICK_MS) -> bool:
        started = time.monotonic()
        ready = self._poller.poll(wait_ms)
        self._listened += min(time.monotonic() - started, wait_ms / 1000)
        for socket, _ in ready:
            rank = self._owners[socket]
            connection = self.connections[rank]
            if socket is connection.socket:
                self._take_in(rank)
            else:
                connection.update()
            if connection.fault:
                self._hear_last_words(rank)
                raise WorkerLost(connection.address, connection.fault)
        if self._listened >= self._next_check:
            self._next_check = self._listened + TICK_MS / 1000
            limit = STUCK_TIMEOUTS * self._timeout + self.longest_message / _SLOWEST_LINK
            if stuck := self.silent_workers(limit):
                raise WorkerFailed(min(stuck), f"it made no progress for {limit:.0f} s")
        return bool(ready)

    def silent_workers(self, seconds: float | None = None) -> set[str]:
        """Those that gave no sign of life for so long: by default, for two signs' time."""
        since = self._listened - (self._timeout if seconds is None else seconds)
        return {c.address for rank, c in self.connections.items() if self._heard_at[rank] < since}

    def blame(self, rank: int, problem: object) -> ProtocolError:
        return ProtocolError(f"worker {self.addresses[rank - 1]} broke the protocol: {problem}")

    def release(self, rank: int, keep: bool = False) -> None:
        self.send(rank, m.Bye(keep))
        self.disconnect(rank, _BYE_MS)

    def close(self, keep: bool = False) -> None:
        """With `keep`, the workers hold on to their shards for the next attempt."""
        for rank in list(self.connections):
            self.release(rank, keep)
        self._context.destroy(0)

    def _adopt(self, connection: Connection) -> None:
        self.addresses.append(connection.address)
        rank = len(self.addresses)
        self.connections[rank], self._heard_at[rank] = connection, self._listened
        for socket in (connection.socket, connection.monitor):
            self._owners[socket] = rank
            self._poller.register(socket, zmq.POLLIN)

    def _take_in_soon(self, rank: int, pause: Pause = give_way) -> bool:
        return not self.on_upload and self._take_in(rank, pause)  # an upload serves everyone

    def _take_in(self, rank: int, pause: Pause = give_way) -> bool:
        if (raw := self.connections[rank].receive(pause)) is None:
            return False
        self._read(rank, raw)
        return True

    def _ways(self, rank: int) -> tuple[Way, Way]:
        return (Way(self.connections[rank].socket),) * 2

    def _read(self, rank: int, raw: memoryview) -> None:
        self.bytes_received += len(raw)
        self._heard_at[rank] = self._listened
        try:
            message = m.decode(raw)
        except ProtocolError as error:
            raise self.blame(rank, error) from None
        if type(message) is m.Sum:
            self._deliver(rank, message)
        else:
            self._accept(rank, message)

    def _accept(self, rank: int, message: m.Message) -> None:
        match message:
            case m.Refused():  # ZeroMQ reconnected, to a worker that has forgotten this run
                raise WorkerLost(self.addresses[rank - 1], LOST)
            case m.Failed(_, int(lost)) if lost in self.connections:
                raise self._verified(lost, rank)
            case m.Failed():
                raise _failure(self.addresses[rank - 1], message)
            case m.Fetch() | m.Loading() if self.on_upload:
                self.on_upload(rank, message)
            case _:
                self._deliver(rank, message)

    def _verified(self, accused: int, witness: int) -> WorkerLost:
        """A worker that was itself frozen or cut off also finds its peers gone."""
        deadline = time.monotonic() + _HEARSAY_SECONDS
        monitors = [connection.monitor for connection in self.connections.values()]
        while True:
            for rank in (accused, *self.connections):
                (connection := self.connections[rank]).update()
                if connection.fault:
                    self._hear_last_words(rank)
                    return WorkerLost(connection.address, connection.fault)
            if (left := deadline - time.monotonic()) <= 0:
                names = self.names
                return LinkLost(names[accused], names[witness], self._joined)
            zmq.select(monitors, [], [], left)

    def _hear_last_words(self, rank: int) -> None:
        """Raises the failure that a worker reported before it hung up, if there is one."""
        connection = self.connections[rank]
        while connection.socket.poll(0):
            try:
                message = m.decode(connection.receive() or b"")
            except ProtocolError:
                return
            if isinstance(message, m.Failed) and message.lost is None:
                raise _failure(connection.address, message)

    def _transmit(self, rank: int, raw: Raw) -> None:
        self.connections[rank].send(raw)
