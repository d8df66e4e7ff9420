"""A worker's end of the links. It hears everyone on its one port, and calls its peers on theirs."""

import logging
import secrets
import time

import zmq

from dllama.cluster import messages as m
from dllama.cluster.courier import Courier, Way
from dllama.cluster.mesh import TICK_MS, Mesh
from dllama.cluster.messages import MAX_MESSAGE_BYTES, ROOT_RANK, ProtocolError
from dllama.cluster.options import parse_address
from dllama.cluster.sockets import Connection, Listener, Pause, Raw, give_way
from dllama.errors import DllamaError

log = logging.getLogger(__name__)
_SUSPICION_SECONDS = 2.0
_MAX_GREETING_BYTES = 4096


class RootGone(Exception):
    """The root said goodbye, died or was cut off."""

    def __init__(self, returns: bool = False) -> None:
        self.returns = returns  # it is forming its cluster again


class PeerLost(DllamaError):
    def __init__(self, rank: int, reason: str) -> None:
        super().__init__(reason)
        self.rank = rank


def greeting(listener: Listener, sender: bytes, raw: memoryview) -> m.Hello | m.PeerHello | None:
    """What a stranger's message opens with. Anything else is refused here."""
    try:
        m.check_version(raw[:_MAX_GREETING_BYTES])
        message = m.decode(raw, _MAX_GREETING_BYTES)
        if not isinstance(message, m.Hello | m.PeerHello):
            raise ProtocolError(f"{type(message).__name__} came before Hello")
    except ProtocolError as error:
        if isinstance(error, m.WrongVersion):
            log.warning("Refused the root at %s: this worker %s.", listener.caller, error)
        listener.send(sender, m.encode(m.Refused(str(error))))
        return None
    return message


class WorkerMesh(Mesh):
    def __init__(self, listener: Listener, root: bytes, session: m.Session) -> None:
        super().__init__(listener.io_thread)
        self._listener, self._root, self._session = listener, root, session
        self._ranks = {root: ROOT_RANK}
        self._refused: bytes | None = None  # the secret of the last other root that called
        self.owes_sign = False
        self._suspicious_until = time.monotonic() + _SUSPICION_SECONDS  # its Hello may be old
        self._poller.register(listener.socket, zmq.POLLIN)
        self._poller.register(listener.monitor, zmq.POLLIN)

    def join(self, order: m.Join) -> None:
        """Returns when each peer is linked both ways: an address may mean another machine here."""
        listener = self._listener
        hello = m.encode(m.PeerHello(self._session, order.rank))
        for rank, address in enumerate([*map(parse_address, order.addresses)], 1):
            if rank != order.rank:
                call = Connection(listener.context, address, listener.key, order.timeout, hello)
                self.connections[rank] = call
                self._poller.register(call.monitor, zmq.POLLIN)
        deadline = time.monotonic() + order.timeout / 2
        while unlinked := [
            rank
            for rank, call in self.connections.items()
            if not (call.established and rank in self._ranks.values())
        ]:
            if time.monotonic() > deadline:
                raise PeerLost(unlinked[0], "and this one cannot reach each other")
            self._read_news()
            self.pump()

    def pump(self, wait_ms: int = TICK_MS) -> bool:
        with self._listener.lock:
            self._listener.turns += 1
            ready = self._poller.poll(wait_ms)
        for socket, _ in ready:
            if socket is self._listener.socket:
                self._take_in_soon(ROOT_RANK)
            else:
                self._read_news()
        if self.owes_sign or (wait_ms and not ready and time.monotonic() < self._suspicious_until):
            self.owes_sign = False
            self.send(ROOT_RANK, m.Alive())
        return bool(ready)

    def tell_root(self, message: m.Encodable) -> None:
        """From any thread, and whether the root is there or not."""
        with self._listener.lock, self.guard:
            self._listener.send(self._root, m.encode(message))

    def take_over(self, courier: Courier) -> None:
        with self._listener.lock:
            self._listener.next_sender = courier.take_sender() or self._listener.next_sender
            super().take_over(courier)

    def blame(self, rank: int, problem: object) -> ProtocolError:
        sender = self.connections[rank].address if rank in self.connections else "the root"
        return ProtocolError(f"{sender} broke the protocol: {problem}")

    def close(self) -> None:
        for rank in list(self.connections):
            self.disconnect(rank)

    def _read_news(self) -> None:
        if self._listener.someone_left():  # it does not say who, so see whether it was the root
            self._suspicious_until = time.monotonic() + _SUSPICION_SECONDS
            self.send(ROOT_RANK, m.Alive())
        for rank, connection in self.connections.items():
            connection.update()
            if connection.fault:
                raise PeerLost(rank, connection.fault)

    def _take_in_soon(self, rank: int, pause: Pause = give_way) -> bool:
        if (arrival := self._listener.receive(pause)) is None:
            return False
        sender, raw = arrival
        if (origin := self._ranks.get(sender)) is None:
            self._meet(sender, raw)
        else:
            self._read(origin, raw)
        return True

    def _ways(self, rank: int) -> tuple[Way, Way]:
        names = {origin: name for name, origin in self._ranks.items()}
        incoming = Way(self._listener.socket, names[rank])
        return incoming if rank == ROOT_RANK else Way(self.connections[rank].socket), incoming

    def _read(self, rank: int, raw: memoryview) -> None:
        self.bytes_received += len(raw)
        message = m.decode(raw, MAX_MESSAGE_BYTES)
        if type(message) is m.Bye and rank == ROOT_RANK:
            raise RootGone(message.keep)
        self._deliver(rank, message)

    def _meet(self, sender: bytes, raw: memoryview) -> None:
        message = greeting(self._listener, sender, raw)
        if message is None:
            return
        ours = secrets.compare_digest(message.session.secret, self._session.secret)
        current = ours and message.session.attempt == self._session.attempt
        if isinstance(message, m.PeerHello):
            if current and message.rank not in self._ranks.values():
                self._ranks[sender] = message.rank
        elif current and message.claims:
            self._listener.send(sender, m.encode(m.Refused("is listed twice, under two names")))
        else:
            self._listener.send(sender, m.encode(m.Refused(m.BUSY, busy=True)))
            if ours and message.session.attempt > self._session.attempt:
                raise RootGone(returns=True)  # it gave this run up, and its goodbye never came
            self.send(ROOT_RANK, m.Alive())
            if message.claims and not ours and message.session.secret != self._refused:
                self._refused = message.session.secret
                log.warning(
                    "Refused the root at %s: this worker %s.", self._listener.caller, m.BUSY
                )

    def _transmit(self, rank: int, raw: Raw) -> None:
        if rank in self.connections:
            self.connections[rank].send(raw)
        elif rank != ROOT_RANK:
            raise ProtocolError(f"there is no link to rank {rank}")
        elif not self._listener.send(self._root, raw):
            raise RootGone(self._said_keep())

    def _said_keep(self) -> bool:
        """A root that has hung up may have left its goodbye among the unread messages."""
        with self._listener.lock:
            while self._listener.socket.poll(0) and (arrival := self._listener.receive()):
                sender, raw = arrival
                if sender == self._root and raw == m.encode(m.Bye(keep=True)):
                    return True
                if sender not in self._ranks:  # whoever it is calls again
                    self._listener.send(sender, m.encode(m.Refused(m.BUSY, busy=True)))
                    return raw.tobytes().find(self._session.secret) >= 0
        return False
