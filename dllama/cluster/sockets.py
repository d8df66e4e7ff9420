"""ZeroMQ sockets with heartbeats, encryption, and news of what becomes of their connections."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import cycle
from socket import AF_INET, SOCK_STREAM, getaddrinfo
from typing import Any, cast

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from dllama.cluster.io_thread import IoThread
from dllama.cluster.keys import ClusterKey
from dllama.cluster.options import join_address
from dllama.errors import UsageError
from dllama.system import CAN_LIMIT_RESENDING, yield_core

log = logging.getLogger(__name__)
Socket = zmq.Socket[bytes]
Raw = bytes | bytearray | memoryview
Pause = Callable[[int], None]  # yields the core, and returns soon; at once if that file is readable
# Any frame counts as a heartbeat, so a long message on a slow link does not look like silence.
FRAME_BYTES = 256 << 10
HEARTBEAT_SHARE = 0.7  # of the timeout: a link that is silent for so long is broken
_MAX_HEARTBEAT_MS = 250  # often enough for the shortest timeout that the other end may have
SPIN_SECONDS, SLICE_SECONDS, _CROWDED_SECONDS = 0.002, 0.001, 0.1
_NEXT_HOST_SECONDS = 0.25
_NOBLOCK, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_NEWS = (
    zmq.EVENT_CONNECTED
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
_REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_AUTHENTICATION, _STOP = "inproc://zeromq.zap.01", b"stop"
_HANG_UPS = 2  # in a row mean a refusal: one alone may be a worker that died just then
LOST = "was lost: it stopped, froze or was cut off"
WRONG_KEY = "refused the connection; give both ends the same key (--key-file or DLLAMA_KEY)"
# Without the wrappers, 64 times a token.
_send_frame = zmq.backend.Socket.send
_receive_frame: Callable[[Socket, int, bool], zmq.Frame] = zmq.backend.Socket.recv  # type: ignore[assignment]


def resolve(host: str) -> list[str]:
    """A host's numeric addresses, IPv4 first. None if the name is unknown."""
    try:
        found = getaddrinfo(host.strip().strip("[]"), None, type=SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    found.sort(key=lambda entry: entry[0] != AF_INET)
    zone = "".join(host.strip("[]").partition("%")[1:])
    return list(dict.fromkeys(str(entry[4][0]).partition("%")[0] + zone for entry in found))


def give_way(_descriptor: int) -> None:
    yield_core()  # ZeroMQ's thread may need this very core


def blank_frame(size: int) -> memoryview:
    """Memory that ZeroMQ owns. Sending it makes a copy, unless it is `lent`."""
    return memoryview(zmq.Frame(bytes(size), copy=True))  # type: ignore[arg-type]


def lent(frame: Raw) -> Raw:
    """What is sent without a copy, and so must not change until the other end has it."""
    return cast(Raw, memoryview(frame).obj)


class Crowding:
    """Another program keeps a core for a time slice, which only a sleeper cuts short."""

    until = 0.0  # no wait of this process spins before then

    @classmethod
    def notice(cls) -> None:
        cls.until = time.perf_counter() + _CROWDED_SECONDS


class _Waiter:
    """Spins for a moment: waking a core that went idle takes longer than a whole all-reduce."""

    def __init__(self, socket: Socket) -> None:
        self._socket, self._descriptor = socket, socket.fileno()

    def first_frame(self, pause: Pause) -> zmq.Frame | None:
        deadline = 0.0
        while True:
            try:
                return _receive_frame(self._socket, _NOBLOCK, False)
            except zmq.Again:
                now = time.perf_counter()
            if not Crowding.until < now < (deadline := deadline or now + SPIN_SECONDS):
                return None
            pause(self._descriptor)
            if time.perf_counter() > now + SLICE_SECONDS:
                Crowding.notice()


def _open(context: zmq.Context[Socket], kind: int, timeout: float) -> Socket:
    socket = context.socket(kind)
    socket.linger, socket.sndhwm = 0, 0
    # The I/O thread answers heartbeats, so a node stays alive however long it computes.
    socket.heartbeat_ivl = min(int(timeout * 100), _MAX_HEARTBEAT_MS)
    socket.heartbeat_timeout = int(1000 * timeout * HEARTBEAT_SHARE)
    # Behind a full send buffer no heartbeat leaves, and so none is ever missed.
    if CAN_LIMIT_RESENDING:
        socket.tcp_maxrt = socket.heartbeat_timeout
    return socket


def _events(monitor: Socket) -> Iterator[int]:
    while monitor.poll(0):
        yield int(recv_monitor_message(monitor)["event"])


def _send(socket: Socket, raw: Raw) -> None:
    start = 0
    while len(raw) - start > FRAME_BYTES:
        _send_frame(socket, memoryview(raw)[start : start + FRAME_BYTES], _MORE)
        start += FRAME_BYTES
    _send_frame(socket, memoryview(raw)[start:] if start else raw, _NOBLOCK)


def completed(socket: Socket, first: Any, more: bool) -> memoryview:
    """A message from its first frame. It is writable, and copied only if `more` frames follow."""
    if more:
        first = bytearray().join([first, *socket.recv_multipart(copy=False)])  # type: ignore[list-item]
    return memoryview(first)


class Connection:
    """From any node to a worker. It opens with `greeting`, and is of no use after a `fault`."""

    def __init__(
        self,
        context: zmq.Context[Socket],
        address: str,
        key: ClusterKey | None,
        timeout: float,
        greeting: bytes,
    ) -> None:
        self.address, self._greeting = address, greeting
        self.socket = _open(context, zmq.DEALER, timeout)
        self.socket.rcvhwm = 0  # a full queue would stop the heartbeats
        if key:
            self.socket.curve_publickey, self.socket.curve_secretkey = key.pair("client")
            self.socket.curve_serverkey = key.pair("server")[0]
        self.monitor = self.socket.get_monitor_socket(_NEWS)
        self._waiter = _Waiter(self.socket)
        self.established = False
        self.fault: str | None = None
        self._hang_ups = 0

        # ZeroMQ would look a name up on the thread that keeps all links alive, and try one answer.
        name, _, port = address.rpartition(":")
        hosts = resolve(name)
        self._endpoints = cycle(f"tcp://{join_address(host, int(port))}" for host in hosts)
        self._dialled, self._dialled_at, self._has_choice = "", 0.0, len(hosts) > 1
        if hosts:
            self._dial()
        else:
            self.fault = "has a host name that is not known here; check it, or give its IP address"

    def update(self) -> None:
        for event in _events(self.monitor):
            if event == zmq.EVENT_CONNECTED:
                self._has_choice = False
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                if not self.fault:
                    self.established, self._hang_ups = True, 0
                    self.greet()
            elif self.established:
                self.fault = LOST
            else:
                self._hang_ups += (
                    _HANG_UPS if event & _REFUSALS else event == zmq.EVENT_DISCONNECTED
                )
                self.fault = WRONG_KEY if self.hangs_up else None
        if self._has_choice and time.monotonic() > self._dialled_at + _NEXT_HOST_SECONDS:
            self.socket.disconnect(self._dialled)
            self._dial()

    @property
    def hangs_up(self) -> bool:
        return self._hang_ups >= _HANG_UPS

    def start_over(self) -> None:
        """Dials again after a fault, with nothing left of the last connection."""
        with suppress(zmq.ZMQError):  # ZeroMQ has given the endpoint up itself
            self.socket.disconnect(self._dialled)
        for _ in _events(self.monitor):
            pass
        while self.socket.poll(0):
            self.socket.recv()
        self.established, self.fault = False, None
        self._dial()

    def greet(self) -> None:
        self.send(self._greeting)

    def send(self, raw: Raw) -> None:
        try:
            _send(self.socket, raw)
        except zmq.Again:  # ZeroMQ gave the connection up
            self.fault = self.fault or LOST

    def receive(self, pause: Pause = give_way) -> memoryview | None:
        """None if nothing comes within a moment."""
        if (frame := self._waiter.first_frame(pause)) is None:
            return None
        return completed(self.socket, frame, frame.more)

    def close(self, linger_ms: int = 0) -> None:
        self.socket.disable_monitor()
        self.monitor.close(0)
        self.socket.close(linger_ms if self.established and not self.fault else 0)

    def _dial(self) -> None:
        self._dialled, self._dialled_at = next(self._endpoints), time.monotonic()
        self.socket.ipv6 = "[" in self._dialled
        self.socket.connect(self._dialled)


class Listener:
    """A worker's one port, for its root and its peers. Threads take turns under `lock`."""

    def __init__(self, host: str, port: int, key: ClusterKey | None, timeout: float) -> None:
        self.key, self.timeout = key, timeout
        self.lock = threading.RLock()
        self.turns = 0  # rises while the working thread keeps coming back for messages
        self.next_sender: bytes | None = None  # if its name has been read, but not its message
        self._last_frame: zmq.Frame | None = None
        self.context: zmq.Context[Socket] = zmq.Context()
        self.io_thread = IoThread(self.context)
        self.socket = _open(self.context, zmq.ROUTER, timeout)
        self.socket.router_mandatory = True
        self.socket.maxmsgsize = 2 * FRAME_BYTES
        self.socket.ipv6 = ":" in host
        self.monitor = self.socket.get_monitor_socket(
            zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | _REFUSALS
        )
        self._waiter = _Waiter(self.socket)
        self._authenticator = _Authenticator(self.context, self.socket, key) if key else None
        try:
            self.socket.bind(f"tcp://{join_address(host, port)}")
        except zmq.ZMQError as error:
            self.close()
            raise UsageError(
                f"cannot listen on {host} port {port}: {zmq.strerror(error.errno or 0)}; "
                "choose another --host or --port"
            ) from None
        self.port = int(self.socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def someone_left(self) -> bool:
        self.turns += 1
        events = list(_events(self.monitor))
        problem = "lacks this worker's key" if self.key else "has a key, unlike this worker"
        if any(event & _REFUSALS for event in events):
            log.warning("Refused a root: it %s.", problem)
        elif zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL in events:  # either end may notice first
            log.warning("A caller hung up while greeting: it gave up waiting, or it %s.", problem)
        return zmq.EVENT_DISCONNECTED in events

    @property
    def caller(self) -> str:
        """The IP address from which the last message came."""
        with suppress(zmq.ZMQError):
            if self._last_frame is not None:
                return str(self._last_frame.get("Peer-Address"))
        return "an unknown address"

    def send(self, sender: bytes, raw: Raw) -> bool:
        """False if that connection is gone."""
        try:
            with self.lock:
                _send_frame(self.socket, sender, _MORE)
                _send(self.socket, raw)
        except zmq.ZMQError:
            return False
        return True

    def receive(self, pause: Pause = give_way) -> tuple[bytes, memoryview] | None:
        """The sender and its message. None if nothing comes within a moment."""
        with self.lock:
            self.turns += 1
            sender, self.next_sender = self.next_sender, None
            if sender is None:
                if (name := self._waiter.first_frame(pause)) is None:
                    return None
                sender = name.bytes
            self._last_frame = frame = _receive_frame(self.socket, 0, False)
            return sender, completed(self.socket, frame, frame.more)

    def close(self) -> None:
        if self._authenticator:
            self._authenticator.stop()
        with self.lock:
            self.socket.disable_monitor()
            self.context.destroy(0)


class _Authenticator:
    """CURVE alone admits any client that knows the server's public key; this admits only ours."""

    def __init__(self, context: zmq.Context[Socket], socket: Socket, key: ClusterKey) -> None:
        self._client = z85.decode(key.pair("client")[0])
        socket.curve_publickey, socket.curve_secretkey = key.pair("server")
        socket.curve_server, socket.zap_domain = True, b"dllama"
        self._context, self._questions = context, context.socket(zmq.REP)
        self._questions.bind(_AUTHENTICATION)
        self._thread = threading.Thread(target=self._answer, name="authenticator", daemon=True)
        self._thread.start()

    def _answer(self) -> None:
        """In ZAP, ZeroMQ's RFC 27. pyzmq's own thread needs an event loop that Windows lacks."""
        while (question := self._questions.recv_multipart()) != [_STOP]:
            version, number, _domain, _address, _identity, *credentials = question
            status = b"200" if credentials == [b"CURVE", self._client] else b"400"
            self._questions.send_multipart([version, number, status, b"", b"", b""])

    def stop(self) -> None:
        with self._context.socket(zmq.REQ) as asking:
            asking.connect(_AUTHENTICATION)
            asking.send(_STOP)
            self._thread.join()
