"""The root's end of the links."""

import secrets
import time
from collections.abc import Callable, Sequence

import zmq

from dllama.cluster import messages
from dllama.cluster.keys import ClusterKey
from dllama.cluster.mesh import TICK_MS, Mesh
from dllama.cluster.messages import (
    PROTOCOL_VERSION,
    Bye,
    Done,
    Failed,
    Fetch,
    Hello,
    Join,
    Loading,
    Refused,
)
from dllama.cluster.sockets import UNREACHABLE, Connection, Socket
from dllama.errors import DllamaError, WorkerLost

_BYE_MS = 200
_BUSY_SECONDS = 1.0  # a worker may not yet have noticed that its last root left


class RootMesh(Mesh):
    def __init__(self, key: ClusterKey | None, timeout: float) -> None:
        super().__init__()
        self._key, self._timeout = key, timeout
        self._context: zmq.Context[Socket] = zmq.Context()
        self._owners: dict[Socket, int] = {}
        self.addresses: list[str] = []  # of the ranks from 1 up
        self.on_upload: Callable[[int, Fetch | Loading], None] | None = None

    def gather(self, addresses: Sequence[str], seconds: float) -> dict[str, str]:
        """Claims the workers that answer in time. Returns why each of the others is absent."""
        hello = messages.encode(Hello(PROTOCOL_VERSION, secrets.token_bytes(16)))
        started = time.monotonic()
        connections = [Connection(self._context, a, self._key, self._timeout) for a in addresses]
        waiting, absent = list(connections), {}
        for connection in connections:
            connection.send(hello)
        while waiting and time.monotonic() < started + seconds:
            zmq.select([connection.socket for connection in waiting], [], [], 0.05)
            for connection in list(waiting):
                connection.update()
                reply = messages.decode(connection.receive()) if connection.socket.poll(0) else None
                if isinstance(reply, Refused):
                    if reply.busy and time.monotonic() < started + min(_BUSY_SECONDS, seconds / 2):
                        time.sleep(0.05)
                        connection.send(hello)
                        continue
                    absent[connection.address] = reply.reason
                elif connection.fault:
                    absent[connection.address] = connection.fault
                elif not isinstance(reply, Done):
                    continue
                waiting.remove(connection)
        absent |= {connection.address: UNREACHABLE for connection in waiting}
        for connection in connections:
            if connection.address in absent:
                connection.close()
            else:
                self._adopt(connection)
        return absent

    def join(self) -> None:
        """Has the workers connect to each other, so that a missing link shows before any upload."""
        for rank in self.connections:
            self.send(rank, Join(rank, self.addresses))
        for rank in self.connections:
            self.receive(rank, Done)

    def pump(self, wait_ms: int = TICK_MS) -> None:
        for socket, _ in self._poller.poll(wait_ms):
            rank = self._owners[socket]
            connection = self.connections[rank]
            if socket is connection.socket:
                self._accept(rank, connection.receive())
            else:
                connection.update()
            if connection.fault:
                raise WorkerLost(connection.address, connection.fault)

    def release(self, rank: int) -> None:
        self.send(rank, Bye())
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

    def _accept(self, rank: int, raw: bytes) -> None:
        self.bytes_received += len(raw)
        message, address = messages.decode(raw), self.addresses[rank - 1]
        if isinstance(message, Failed | Refused):
            lost = message.lost if isinstance(message, Failed) else None
            if lost in self.connections:
                raise WorkerLost(self.addresses[lost - 1], message.reason)
            raise DllamaError(f"worker {address}: {message.reason}")
        if self.on_upload and isinstance(message, Fetch | Loading):
            self.on_upload(rank, message)
        else:
            self._deliver(rank, message)

    def _transmit(self, rank: int, raw: bytes) -> None:
        self.connections[rank].send(raw)
