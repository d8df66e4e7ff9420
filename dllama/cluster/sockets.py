"""ZeroMQ sockets with heartbeats, encryption, and news of what becomes of their connections."""

from collections.abc import Iterator
from socket import AF_INET6, getaddrinfo

import zmq
from zmq.utils.monitor import recv_monitor_message

from dllama.cluster.keys import ClusterKey
from dllama.errors import UsageError

Socket = zmq.Socket[bytes]
MAX_MESSAGE_BYTES = 80 << 20  # to a worker: a full step of a model 32,768 wide, and its tables
# Any frame counts as a heartbeat, so a long message on a slow link does not look like silence.
_FRAME_BYTES = 256 << 10
_NOBLOCK, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_REFUSALS = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
UNREACHABLE = (
    "does not answer; start `dllama worker` there, and on another machine give it --host and a key"
)
_WRONG_KEY = "refused the connection; give both ends the same key (--key-file or DLLAMA_KEY)"


def _open(context: zmq.Context[Socket], kind: int, timeout: float) -> Socket:
    socket = context.socket(kind)
    socket.linger, socket.sndhwm = 0, 0
    # The I/O thread answers heartbeats, so a node stays alive however long it computes.
    socket.heartbeat_ivl = int(timeout * 100)
    socket.heartbeat_timeout = int(timeout * 700)
    return socket


def _events(monitor: Socket) -> Iterator[int]:
    while monitor.poll(0):
        yield int(recv_monitor_message(monitor)["event"])


def _send(socket: Socket, raw: bytes) -> None:
    start = 0
    while len(raw) - start > _FRAME_BYTES:
        socket.send(raw[start : start + _FRAME_BYTES], _MORE)
        start += _FRAME_BYTES
    socket.send(raw[start:], _NOBLOCK)


def _receive(socket: Socket) -> bytes:
    frame = socket.recv(copy=False)
    if not frame.more:
        return frame.bytes
    return b"".join([frame.bytes, *socket.recv_multipart()])


class Connection:
    """From any node to a worker."""

    def __init__(
        self, context: zmq.Context[Socket], address: str, key: ClusterKey | None, timeout: float
    ) -> None:
        self.address, self.socket = address, _open(context, zmq.DEALER, timeout)
        self.established = False
        self.fault: str | None = None
        if key:
            self.socket.curve_publickey, self.socket.curve_secretkey = key.pair("client")
            self.socket.curve_serverkey = key.pair("server")[0]
        # With IPv6 on, a name resolves to its IPv6 address alone, where a worker may not listen.
        self.socket.ipv6 = address.startswith("[") or _has_only_ipv6(address)
        wanted = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _REFUSALS
        self.monitor = self.socket.get_monitor_socket(wanted)
        self.socket.connect(f"tcp://{address}")

    def update(self) -> None:
        for event in _events(self.monitor):
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self.established = True
            elif self.established:
                self.fault = "was lost: it stopped, froze or was cut off"
            else:
                self.fault = _WRONG_KEY

    def send(self, raw: bytes) -> None:
        try:
            _send(self.socket, raw)
        except zmq.Again:  # ZeroMQ gave the connection up; the monitor tells why
            self.update()

    def receive(self) -> bytes:
        return _receive(self.socket)

    def close(self, linger_ms: int = 0) -> None:
        self.socket.disable_monitor()
        self.monitor.close(0)
        self.socket.close(linger_ms if self.established and not self.fault else 0)


def _has_only_ipv6(address: str) -> bool:
    try:
        found = getaddrinfo(address.rpartition(":")[0], None)
    except (OSError, UnicodeError):
        return False
    return all(family == AF_INET6 for family, *_ in found)


class Listener:
    """A worker's one port, for its root and its peers."""

    def __init__(self, host: str, port: int, key: ClusterKey | None, timeout: float) -> None:
        self.key, self.timeout = key, timeout
        self.context: zmq.Context[Socket] = zmq.Context()
        self.socket = _open(self.context, zmq.ROUTER, timeout)
        self.socket.router_mandatory = True
        self.socket.maxmsgsize = 2 * _FRAME_BYTES
        self.socket.ipv6 = ":" in host
        self.monitor = self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._authenticator = _Authenticator(self.context, self.socket, key) if key else None
        try:
            self.socket.bind(f"tcp://{f'[{host}]' if ':' in host else host}:{port or '*'}")
        except zmq.ZMQError as error:
            self.close()
            raise UsageError(
                f"cannot listen on {host} port {port}: {zmq.strerror(error.errno or 0)}; "
                "choose another --host or --port"
            ) from None
        self.port = int(self.socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def someone_left(self) -> bool:
        return bool(list(_events(self.monitor)))

    def send(self, sender: bytes, raw: bytes) -> bool:
        """False if that connection is gone."""
        try:
            self.socket.send(sender, _MORE)
            _send(self.socket, raw)
        except zmq.ZMQError:
            return False
        return True

    def receive(self) -> tuple[bytes, bytes]:
        return self.socket.recv(), _receive(self.socket)

    def close(self) -> None:
        if self._authenticator:
            self._authenticator.stop()
        self.socket.disable_monitor()
        self.context.destroy(0)


class _Authenticator:
    """CURVE alone admits any client that knows the server's public key; this admits only ours."""

    def __init__(self, context: zmq.Context[Socket], socket: Socket, key: ClusterKey) -> None:
        from zmq.auth.thread import ThreadAuthenticator

        self._client = key.pair("client")[0]
        socket.curve_publickey, socket.curve_secretkey = key.pair("server")
        socket.curve_server, socket.zap_domain = True, b"dllama"
        self._thread = ThreadAuthenticator(context)
        self._thread.start()
        self._thread.configure_curve_callback("dllama", self)

    def callback(self, _domain: str, public_key: bytes) -> bool:
        return public_key == self._client

    def stop(self) -> None:
        self._thread.stop()
