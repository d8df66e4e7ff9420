"""Lends a mesh's sockets to native/courier.c, which does the small all-reduces of replies."""

import ctypes
import sys
import time
import weakref
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import zmq

from dllama.backends.cpu.library import NULL, Fields, Native, check, core, ffi, new
from dllama.backends.cpu.threads import Threads
from dllama.cluster.messages import SUM_HEADER
from dllama.cluster.sockets import SLICE_SECONDS, SPIN_SECONDS, Crowding, Socket, completed


class Way(NamedTuple):
    """One direction of a link. A worker's listener has a name for each caller."""

    socket: Socket
    name: bytes = b""


class Peer(NamedTuple):
    rank: int
    place: int  # of its part in a sum
    outgoing: Way
    incoming: Way


class Guard:
    """Keeps a courier off the sockets while another thread uses one."""

    def __init__(self) -> None:
        self.native = new("Guard *")

    @property
    def turns(self) -> int:
        """Changes while a courier keeps coming back to the sockets."""
        return int(self.native.turns)

    def __enter__(self) -> None:
        core().dl_take_guard(self.native)

    def __exit__(self, *_: object) -> None:
        core().dl_drop_guard(self.native)


@cache
def zmq_functions() -> Fields | None:
    """None where pyzmq hides them, as on Windows."""
    try:
        library = ctypes.CDLL(sys.modules[zmq.backend.Socket.__module__].__file__)
        return {
            name: ffi.cast(field.type, ctypes.cast(library[f"zmq_{name}"], ctypes.c_void_p).value)
            for name, field in ffi.typeof("Zmq").fields
        }
    except (AttributeError, OSError):
        return None


class Courier:
    """Between two calls it may hold messages, so nobody else may read before it hands them over."""

    def __init__(self, peers: Sequence[Peer], guard: Guard, threads: Threads | None) -> None:
        self._peers, self._guard, self._threads = peers, guard, threads
        self._names = {p.incoming.name: new("uint8_t[]", [*p.incoming.name]) for p in peers}
        self._natives = new("Peer[]", len(peers))
        for own, peer in zip(self._natives, peers, strict=True):
            own.outgoing, own.incoming = self._way(peer.outgoing), self._way(peer.incoming)
            own.place = peer.place
        fields = {
            "zmq": zmq_functions(),
            "guard": guard.native,
            "peers": self._natives,
            "peer_count": len(peers),
            "header_size": len(SUM_HEADER),
            "slice_seconds": SLICE_SECONDS,
        }
        self._native = native = new("Courier *", fields)
        frames = [peer.held + at for peer in self._natives for at in range(len(peer.held))]
        frames.append(ffi.addressof(native, "sender"))
        for frame in frames:
            native.zmq.msg_init(frame)
        weakref.finalize(self, _close, frames, native, self._natives).atexit = False

    def carry(self, calls: Native, first: int, stations: Native, only_sends: bool) -> int:
        """Returns the call whose all-reduce it did not complete, or else their number."""
        native = self._native
        native.machine = self._threads.machine if self._threads else NULL
        native.next, native.only_sends = first, only_sends
        native.spin_seconds = SPIN_SECONDS if time.perf_counter() > Crowding.until else 0
        check(core().dl_carry(native, calls, len(calls), stations))
        if native.lost_slice:
            native.lost_slice = False
            Crowding.notice()
        return int(native.next)

    def unserved(self) -> list[int]:
        """The ranks that have not been sent that all-reduce's message."""
        return [peer.rank for peer in self._peers[self._native.sent :]]

    def take_sender(self) -> bytes | None:
        """A name that it has read from the listener, where its message still lies."""
        had, self._native.has_sender = self._native.has_sender, False
        return bytes(self._copy(ffi.addressof(self._native, "sender"))) if had else None

    def take_messages(self) -> list[tuple[int, memoryview]]:
        """With their senders' ranks. The last one's later frames still lie in its socket."""
        messages = []
        for native, peer in zip(self._natives, self._peers, strict=True):
            while native.count:
                frame = native.held + native.first
                native.first, native.count = (native.first + 1) % len(native.held), native.count - 1
                first, more = self._copy(frame), self._native.zmq.msg_more(frame)
                messages.append((peer.rank, completed(peer.incoming.socket, first, more)))
        return messages

    def take_totals(self) -> tuple[int, int, float]:
        """The bytes sent and received, and the seconds in all-reduces, since the last call."""
        native = self._native
        totals = native.bytes_sent, native.bytes_received, native.seconds
        native.bytes_sent = native.bytes_received = native.seconds = 0
        return totals

    def _copy(self, frame: Native) -> bytearray:
        functions = self._native.zmq
        return bytearray(ffi.buffer(functions.msg_data(frame), functions.msg_size(frame)))

    def _way(self, way: Way) -> tuple[Native, Native, int]:
        socket = ffi.cast("void *", way.socket.underlying)
        return socket, self._names[way.name] if way.name else NULL, len(way.name)


def _close(frames: list[Native], courier: Native, _peers: Native) -> None:
    for frame in frames:
        courier.zmq.msg_close(frame)
