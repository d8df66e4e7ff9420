"""The native all-reduce completes what is usual, and hands all else over unharmed."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import zmq

from dllama.backends.cpu.library import NULL, ffi, new
from dllama.backends.cpu.wire import Outbox, WireFormat
from dllama.cluster.courier import Courier, Guard, Peer, Way, zmq_functions
from dllama.cluster.messages import SUM_HEADER, Alive, encode
from dllama.cluster.sockets import Listener

pytestmark = pytest.mark.skipif(not zmq_functions(), reason="this pyzmq hides libzmq's functions")
WIDTH = 32


def sum_of(value):
    return SUM_HEADER + np.full(WIDTH, value, np.float32).tobytes()


class Bench:
    """The second node of three, which hears the others on one socket. Its own part is 100."""

    def __init__(self):
        self.listener = Listener("127.0.0.1", 0, None, 10)
        self.listener.socket.bind("inproc://worker")  # there, a message arrives as it is sent
        self.callers = {name: self._call(name) for name in (b"root", b"last", b"stranger")}
        ways = {name: Way(self.listener.socket, name) for name in self.callers}
        peers = [Peer(2, 2, ways[b"last"], ways[b"last"]), Peer(0, 0, ways[b"root"], ways[b"root"])]
        self.guard = Guard()
        self.courier = Courier(peers, self.guard, None)
        wire, self.total = WireFormat("f32", WIDTH, SUM_HEADER), np.zeros((1, WIDTH), np.float32)
        self._outbox, self._adder = Outbox(wire, [1]), wire.adder([self.total], 3, True)
        self._outbox.fill(self.total + 100)

    def _call(self, name):
        caller = self.listener.context.socket(zmq.DEALER)
        caller.routing_id = name
        caller.connect("inproc://worker")
        caller.send(b"hello")
        assert self.listener.socket.recv_multipart() == [name, b"hello"]
        return caller

    def carry(self, count=1, only_sends=False):
        (own,) = self._outbox.messages
        station = NULL, ffi.from_buffer("uint8_t *", own), len(own), self._adder.natives
        return self.courier.carry(new("Call[]", count), 0, new("Station[]", [station]), only_sends)

    def held(self):
        return [(rank, bytes(raw)) for rank, raw in self.courier.take_messages()]

    def close(self):
        self.listener.close()


@pytest.fixture
def bench():
    with closing(Bench()) as made:
        yield made


def test_it_adds_in_turn_what_a_peer_sent_ahead(bench):
    for name, value in ((b"root", 1), (b"root", 2), (b"last", 10), (b"last", 20)):
        bench.callers[name].send(sum_of(value))
    assert bench.carry() == 1 and (bench.total == 111).all()
    assert bench.carry() == 1 and (bench.total == 233).all()
    assert [bench.callers[name].recv() for name in (b"root", b"last") * 2] == [sum_of(100)] * 4
    assert bench.courier.take_totals()[:2] == (4 * len(sum_of(0)),) * 2
    assert bench.courier.take_totals() == (0, 0, 0) and not bench.held()


def test_it_gives_up_on_a_late_peer_and_keeps_what_came(bench):
    for name, value in ((b"root", 1), (b"last", 10), (b"root", 2)):
        bench.callers[name].send(sum_of(value))
    assert bench.carry(3) == 1 and (bench.total == 111).all()
    assert bench.held() == [(0, sum_of(2))] and not bench.courier.unserved()


@pytest.mark.parametrize(
    "frames",
    [[encode(Alive())], [b""], [sum_of(1)[:-1]], [sum_of(1) + b"\0"], [sum_of(1), b"more", b"yet"]],
    ids=["no sum", "empty", "short", "long", "in frames"],
)
def test_an_unusual_message_is_handed_over_whole(bench, frames):
    bench.callers[b"root"].send_multipart(frames)
    bench.callers[b"last"].send(sum_of(10))
    assert bench.carry() == 0 and not bench.total.any()
    held = bench.held()
    assert (0, b"".join(frames)) in held
    assert (2, sum_of(10)) in held or bench.listener.receive() == (b"last", sum_of(10))


@pytest.mark.parametrize(("name", "taken"), [(b"stranger", 0), (b"root", 2)])
def test_a_stranger_and_a_peer_too_far_ahead_are_left_to_the_listener(bench, name, taken):
    for value in range(taken + 1):
        bench.callers[name].send(sum_of(value))
    assert bench.carry() == 0
    assert bench.held() == [(0, sum_of(value)) for value in range(taken)]
    bench.listener.next_sender = bench.courier.take_sender()
    assert bench.listener.receive() == (name, sum_of(taken))
    assert bench.courier.take_sender() is None and bench.listener.receive() is None


def test_it_reads_nothing_while_earlier_messages_are_unread(bench):
    for name in (b"root", b"last"):
        bench.callers[name].send(sum_of(1))
    assert bench.carry(only_sends=True) == 0
    assert not bench.held() and not bench.courier.unserved()
    assert bench.callers[b"root"].recv() == sum_of(100)


def test_it_names_the_peers_that_it_could_not_send_to():
    with closing(Bench()) as bench:
        ways = [Way(bench.listener.socket, name) for name in (b"last", b"gone", b"root")]
        peers = [Peer(rank, 0, way, way) for rank, way in enumerate(ways)]
        bench.courier = Courier(peers, bench.guard, None)
        assert bench.carry() == 0 and bench.courier.unserved() == [1, 2]


def test_it_keeps_off_the_sockets_while_another_thread_has_the_guard(bench):
    for name in (b"root", b"last"):
        bench.callers[name].send(sum_of(1))
    with ThreadPoolExecutor(1) as pool:
        with bench.guard:
            carried = pool.submit(bench.carry)
            assert not bench.callers[b"last"].poll(100)
        assert carried.result(10) == 1
