"""A worker's end of the links. It hears everyone on its one port, and calls its peers on theirs."""

import secrets
import time
from collections.abc import Sequence

import zmq

from dllama.cluster import messages
from dllama.cluster.mesh import TICK_MS, Mesh
from dllama.cluster.messages import (
    PROTOCOL_VERSION,
    ROOT_RANK,
    Alive,
    Bye,
    Hello,
    Message,
    PeerHello,
    ProtocolError,
    Refused,
)
from dllama.cluster.options import parse_address
from dllama.cluster.sockets import MAX_MESSAGE_BYTES, Connection, Listener
from dllama.errors import DllamaError

_SUSPICION_SECONDS = 2.0


class RootGone(Exception):
    """The root said goodbye, died or was cut off."""


class PeerLost(DllamaError):
    def __init__(self, rank: int, reason: str) -> None:
        super().__init__(reason)
        self.rank = rank


def read_message(raw: bytes) -> Message:
    if len(raw) > MAX_MESSAGE_BYTES:
        raise ProtocolError(
            f"a message of {len(raw)} bytes is over the limit of {MAX_MESSAGE_BYTES}"
        )
    return messages.decode(raw)


def greeting(listener: Listener, sender: bytes, raw: bytes) -> Hello | PeerHello | None:
    """What a stranger's message opens with. Anything else is refused here."""
    try:
        message = read_message(raw)
        if isinstance(message, Hello) and message.version != PROTOCOL_VERSION:
            raise ProtocolError(
                f"speaks protocol version {PROTOCOL_VERSION} and the root version "
                f"{message.version}; install the same dllama on both"
            )
        if not isinstance(message, Hello | PeerHello):
            raise ProtocolError(f"{type(message).__name__} came before Hello")
    except ProtocolError as error:
        listener.send(sender, messages.encode(Refused(str(error))))
        return None
    return message


class WorkerMesh(Mesh):
    def __init__(self, listener: Listener, root: bytes, session: bytes) -> None:
        super().__init__()
        self._listener, self._root, self._session = listener, root, session
        self._ranks = {root: ROOT_RANK}
        self._suspicious_until = 0.0
        self._poller.register(listener.socket, zmq.POLLIN)
        self._poller.register(listener.monitor, zmq.POLLIN)

    def join(self, own_rank: int, addresses: Sequence[str]) -> None:
        listener = self._listener
        for rank, address in enumerate(addresses, 1):
            if rank != own_rank:
                connection = Connection(
                    listener.context, parse_address(address), listener.key, listener.timeout
                )
                self.connections[rank] = connection
                self._poller.register(connection.monitor, zmq.POLLIN)
                self.send(rank, PeerHello(self._session, own_rank))
        deadline = time.monotonic() + listener.timeout
        while waiting := [c.address for c in self.connections.values() if not c.established]:
            if time.monotonic() > deadline:
                raise DllamaError(
                    f"cannot reach worker {waiting[0]}; workers talk to each other, so list "
                    "each by an address that the others can reach"
                )
            self.pump()

    def pump(self, wait_ms: int = TICK_MS) -> None:
        ready = self._poller.poll(wait_ms)
        for socket, _ in ready:
            if socket is self._listener.socket:
                self._accept(*self._listener.receive())
            else:
                self._read_news()
        if not ready and time.monotonic() < self._suspicious_until:
            self.send(ROOT_RANK, Alive())

    def close(self) -> None:
        for rank in list(self.connections):
            self.disconnect(rank)

    def _read_news(self) -> None:
        if self._listener.someone_left():  # it does not say who, so see whether it was the root
            self._suspicious_until = time.monotonic() + _SUSPICION_SECONDS
        for rank, connection in self.connections.items():
            connection.update()
            if connection.fault:
                raise PeerLost(rank, connection.fault)

    def _accept(self, sender: bytes, raw: bytes) -> None:
        rank = self._ranks.get(sender)
        if rank is None:
            self._meet(sender, raw)
            return
        self.bytes_received += len(raw)
        message = read_message(raw)
        if isinstance(message, Bye) and rank == ROOT_RANK:
            raise RootGone
        self._deliver(rank, message)

    def _meet(self, sender: bytes, raw: bytes) -> None:
        message = greeting(self._listener, sender, raw)
        if isinstance(message, Hello):
            self._listener.send(sender, messages.encode(Refused("is busy with another root", True)))
            self.send(ROOT_RANK, Alive())
        elif (
            message
            and secrets.compare_digest(message.session, self._session)
            and message.rank not in self._ranks.values()
        ):
            self._ranks[sender] = message.rank

    def _transmit(self, rank: int, raw: bytes) -> None:
        if rank in self.connections:
            self.connections[rank].send(raw)
        elif rank != ROOT_RANK:
            raise ProtocolError(f"there is no link to rank {rank}")
        elif not self._listener.send(self._root, raw):
            raise RootGone
