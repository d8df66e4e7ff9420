"""The root's end of the links."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import zmq

from dllama.cluster import messages as m
from dllama.cluster.io_thread import IoThread
from dllama.cluster.keys import ClusterKey
from dllama.cluster.mesh import TICK_MS, Mesh
from dllama.cluster.messages import ProtocolError
from dllama.cluster.sockets import LOST, Connection, Pause, Raw, Socket, give_way
from dllama.errors import DllamaError, WorkerLost

_BYE_MS = 200
_POLL_SECONDS = 0.05
_BUSY_RETRIES = 10  # a worker may not yet have noticed that its last root left
_PATIENCE = 30  # timeouts, for a worker that lives but is still finishing the last run's step
_UNREACHABLE = (
    "does not answer; start `dllama worker` there, and on another machine give it --host and a key"
)


class WorkerFailed(DllamaError):
    """A worker reported an error of its own, such as a lost GPU."""


class RootMesh(Mesh):
    def __init__(self, key: ClusterKey | None, timeout: float) -> None:
        self._context: zmq.Context[Socket] = zmq.Context()
        super().__init__(IoThread(self._context))
        self._key, self._timeout = key, timeout
        self._owners: dict[Socket, int] = {}
        self.addresses: list[str] = []  # of the ranks from 1 up
        self.on_upload: Callable[[int, m.Fetch | m.Loading], None] | None = None

    def gather(
        self, addresses: Sequence[str], session: m.Session, seconds: float, known: bool = False
    ) -> dict[str, str]:
        """Claims the workers that answer in time. Returns why each of the others is absent.

        Workers that are `known` from an earlier run get the benefit of the doubt.
        """
        patience = _PATIENCE * self._timeout if known else seconds
        hello = m.encode(m.Hello(m.PROTOCOL_VERSION, session))
        calls = [Connection(self._context, a, self._key, self._timeout, hello) for a in addresses]
        started, retries, absent = time.monotonic(), dict.fromkeys(calls, _BUSY_RETRIES), {}
        while retries:
            sockets = [socket for call in retries for socket in (call.socket, call.monitor)]
            zmq.select(sockets, [], [], _POLL_SECONDS)
            for call in list(retries):
                call.update()
                if known and not call.established:
                    call.fault = None  # a port forwarder hangs up while its worker restarts
                reply = _answer_to_hello(call)
                if isinstance(reply, m.Refused) and reply.busy and retries[call]:
                    retries[call] -= 1
                    time.sleep(_POLL_SECONDS)
                    call.greet()
                    continue
                if isinstance(reply, m.Refused):
                    absent[call.address] = reply.reason
                elif reply is None:
                    if time.monotonic() < started + (patience if call.established else seconds):
                        continue
                    absent[call.address] = m.BUSY if call.established else _UNREACHABLE
                del retries[call]
        for call in calls:
            if call.address in absent:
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

    def pump(self, wait_ms: int = TICK_MS) -> bool:
        ready = self._poller.poll(wait_ms)
        for socket, _ in ready:
            rank = self._owners[socket]
            connection = self.connections[rank]
            if socket is connection.socket:
                self._take_in(rank)
            else:
                connection.update()
            if connection.fault:
                raise WorkerLost(connection.address, connection.fault)
        return bool(ready)

    def blame(self, rank: int, problem: object) -> ProtocolError:
        return ProtocolError(f"worker {self.addresses[rank - 1]} broke the protocol: {problem}")

    def release(self, rank: int) -> None:
        self.send(rank, m.Bye())
        self.disconnect(rank, _BYE_MS)

    def close(self) -> None:
        for rank in list(self.connections):
            self.release(rank)
        self._context.destroy(0)

    def _adopt(self, connection: Connection) -> None:
        self.addresses.append(connection.address)
        self.connections[len(self.addresses)] = connection
        for socket in (connection.socket, connection.monitor):
            self._owners[socket] = len(self.addresses)
            self._poller.register(socket, zmq.POLLIN)

    def _take_in_soon(self, rank: int, pause: Pause = give_way) -> bool:
        return not self.on_upload and self._take_in(rank, pause)  # an upload serves everyone

    def _take_in(self, rank: int, pause: Pause = give_way) -> bool:
        if (raw := self.connections[rank].receive(pause)) is None:
            return False
        self.bytes_received += len(raw)
        try:
            message = m.decode(raw)
        except ProtocolError as error:
            raise self.blame(rank, error) from None
        if type(message) is m.Sum:
            self._deliver(rank, message)
        else:
            self._accept(rank, message)
        return True

    def _accept(self, rank: int, message: m.Message) -> None:
        match message:
            case m.Refused():  # ZeroMQ reconnected, to a worker that has forgotten this run
                raise WorkerLost(self.addresses[rank - 1], LOST)
            case m.Failed(reason, int(lost)) if lost in self.connections:
                raise WorkerLost(self.addresses[lost - 1], reason)
            case m.Failed(reason):
                raise WorkerFailed(f"worker {self.addresses[rank - 1]}: {reason}")
            case m.Fetch() | m.Loading() if self.on_upload:
                self.on_upload(rank, message)
            case _:
                self._deliver(rank, message)

    def _transmit(self, rank: int, raw: Raw) -> None:
        self.connections[rank].send(raw)


def _answer_to_hello(call: Connection) -> m.Done | m.Refused | None:
    if call.fault or not call.socket.poll(0):
        return m.Refused(call.fault) if call.fault else None
    with suppress(ProtocolError):
        if isinstance(reply := m.decode(call.receive() or b""), m.Done | m.Refused):
            return reply
    return m.Refused("does not answer as a dllama worker would; check the port")
