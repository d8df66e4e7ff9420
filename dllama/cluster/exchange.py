"""Adds up the partial sums of the nodes that share a layer."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, pairwise
from time import perf_counter
from typing import TypeVar

import numpy as np

from dllama.backends.cpu.library import NULL, Native, ffi, new
from dllama.backends.cpu.program import Bound
from dllama.backends.cpu.threads import Threads
from dllama.backends.cpu.wire import Outbox, Packed, Summer, WireFormat
from dllama.cluster.mesh import Mesh
from dllama.cluster.messages import SUM_HEADER
from dllama.cluster.sockets import FRAME_BYTES, blank_frame, give_way, lent
from dllama.graph.arrays import Floats
from dllama.models.spec import ModelSpec
from dllama.node.phases import Reduce, Routing

T = TypeVar("T")
# Of messages. It queues the next, or else counts its all-reduce as done.
Round = Callable[[], None]
_NO_SEGMENT = new("Call[]", 1)
# From here on, fewer bytes are worth a second round of messages. A smaller sum fits one frame.
_SCATTER_VALUES = 1 << 16
# A virtual core that sleeps may be woken beside a busy sibling thread, which slows AMX severalfold.
_AMX_AWAKE_SECONDS = 0.05


class Exchange:
    """Implements `phases.Peers`.

    Every node adds the same rounded values in the same order, so residuals stay identical.
    """

    def __init__(
        self,
        mesh: Mesh,
        group: Sequence[int],
        rank: int,
        spec: ModelSpec,
        threads: Threads | None,
        uncut_rows: int = 0,
    ) -> None:
        self.uncut_rows = uncut_rows
        self._mesh, self._nodes, self._place = mesh, len(group), group.index(rank)
        # Each node sends to the next first, so that no one node gets all its messages last.
        _, *self._peers = self._from_own([*group])
        self._wires = {
            width: WireFormat(spec.activations, width, SUM_HEADER, threads, blank_frame)
            for width in spec.config.sum_widths
        }
        self._pause = threads.read_ahead if threads else give_way
        mesh.awake_seconds = _AMX_AWAKE_SECONDS if threads and threads.kernels.name == "amx" else 0
        # All nodes send their rounds in one order, so that is the order in which to take them in.
        self._rounds: deque[Round] = deque()
        self._unfinished = 0
        self._courier = mesh.courier({peer: group.index(peer) for peer in self._peers}, threads)
        self._adders: dict[Outbox, Summer] = {}  # of the courier's all-reduces in this step
        self.seconds = 0.0

    def carries(self, rows: int) -> bool:
        return bool(self._courier) and rows * max(self._wires) < _SCATTER_VALUES

    def prepare(self, total: Floats, accumulate: bool, under_way: int) -> tuple[Outbox, Reduce]:
        if under_way == 1 and self.carries(len(total)):
            return self._by_courier(self._wires[total.shape[1]], total, accumulate)
        method = self._by_strips if self.own_strip(total) else self._all_to_all
        outbox, first_round = method(self._wires[total.shape[1]], total, accumulate)
        rounds = self._rounds

        def all_reduce(routing: Routing | None) -> None:
            started = perf_counter()
            for _ in range(len(rounds)):  # these have had a micro-batch's time to arrive
                rounds.popleft()()
            self._unfinished += 1
            first_round(routing)
            while self._unfinished >= under_way:
                rounds.popleft()()
            self.seconds += perf_counter() - started

        return outbox, all_reduce

    def own_strip(self, total: Floats) -> slice | None:
        scatters = len(total) > len(self._peers) > 1 and total.size >= _SCATTER_VALUES
        return self._strips(len(total))[self._place] if scatters else None

    def carry(self, calls: Native, stations: Sequence[tuple[Bound, Outbox | None]]) -> None:
        natives = new("Station[]", [self._station(bound.step, box) for bound, box in stations])
        self._carry(calls, natives, [outbox for _, outbox in stations])

    def finish(self) -> None:
        started = perf_counter()
        while self._unfinished:
            self._rounds.popleft()()
        if self._courier and self._adders:
            self._adders.clear()
            self._mesh.take_over(self._courier)
            sent, received, seconds = self._courier.take_totals()
            self._mesh.bytes_sent += sent
            self._mesh.bytes_received += received
            self.seconds += seconds
        self.seconds += perf_counter() - started

    def _strips(self, rows: int) -> list[slice]:
        edges = (rows * index // self._nodes for index in range(self._nodes + 1))
        return [slice(*pair) for pair in pairwise(edges)]

    def _from_own(self, by_rank: list[T]) -> list[T]:
        """This node's, and then those of its peers."""
        return by_rank[self._place :] + by_rank[: self._place]

    def _parts(self, own: Packed) -> list[Packed]:
        """By rank."""
        theirs = self._mesh.receive_sums(self._peers, len(own), self._pause)
        later = len(theirs) - self._place
        return [*theirs[later:], own, *theirs[:later]]

    def _by_courier(
        self, wire: WireFormat, total: Floats, accumulate: bool
    ) -> tuple[Outbox, Reduce]:
        """As `_all_to_all`, which a peer may use just as well."""
        outbox = Outbox(wire, [len(total)])
        self._adders[outbox] = wire.adder([total], self._nodes, accumulate)
        station = new("Station[]", [self._station(NULL, outbox)])
        return outbox, lambda _: self._carry(_NO_SEGMENT, station, [outbox])

    def _station(self, step: Native, outbox: Outbox | None) -> tuple[Native, ...]:
        if not outbox:
            return (step,)
        (own,) = outbox.messages
        return step, ffi.from_buffer("uint8_t *", own), len(own), self._adders[outbox].natives

    def _carry(self, calls: Native, stations: Native, outboxes: Sequence[Outbox | None]) -> None:
        """The mesh completes each all-reduce that the courier gives up: it can sleep, and blame."""
        mesh, courier, at = self._mesh, self._courier, 0
        assert courier
        while (at := courier.carry(calls, at, stations, mesh.has_unread(self._peers))) < len(calls):
            started, outbox = perf_counter(), outboxes[calls[at].station]
            assert outbox
            mesh.take_over(courier)
            mesh.send_sum(courier.unserved(), outbox.messages[0])
            self._adders[outbox](self._parts(outbox.messages[0]))
            self.seconds += perf_counter() - started
            at += 1

    def _all_to_all(
        self, wire: WireFormat, total: Floats, accumulate: bool
    ) -> tuple[Outbox, Reduce]:
        outbox, add = Outbox(wire, [len(total)]), wire.adder([total], self._nodes, accumulate)
        (own,) = outbox.messages

        def send(_routing: Routing | None) -> None:
            self._mesh.send_sum(self._peers, own)
            self._rounds.append(add_up)

        def add_up() -> None:
            add(self._parts(own))
            self._unfinished -= 1

        return outbox, send

    def _by_strips(
        self, wire: WireFormat, total: Floats, accumulate: bool
    ) -> tuple[Outbox, Reduce]:
        """Each node sums a strip of the rows, and tells the others.

        A strip travels in pieces of one frame, which are never copied: each is answered before its
        next filling, and so can be lent.
        """
        mesh, peers, strips = self._mesh, self._peers, self._strips(len(total))
        most = max((FRAME_BYTES - len(SUM_HEADER)) // wire.row_bytes, 1)
        pieces = [np.array_split(total[rows], -(-len(total[rows]) // most)) for rows in strips]
        outbox = Outbox(wire, [len(piece) for strip in pieces for piece in strip])
        blanks = iter(outbox.messages)
        own_rows, *their_rows = self._from_own(strips)
        own_pieces, *their_pieces = self._from_own(pieces)
        own, *theirs = self._from_own([[next(blanks) for _ in strip] for strip in pieces])
        add_own = wire.adder(own_pieces, 1, accumulate)
        add_theirs = wire.adder([*chain(*their_pieces)], 1, accumulate)
        summers = [wire.summer(len(piece), self._nodes) for piece in own_pieces]
        others = [([to], lent(m)) for to, strip in zip(peers, theirs, strict=True) for m in strip]

        def scatter(routing: Routing | None) -> None:
            for peer, message in others:
                mesh.send_sum(peer, message)
            self._rounds.append(partial(reduce, routing))

        def reduce(routing: Routing | None) -> None:
            for message, (summed, sum_up) in zip(own, summers, strict=True):
                sum_up(self._parts(message))
                mesh.send_sum(peers, lent(summed))
            add_own([summed for summed, _ in summers])
            if routing:
                started = perf_counter()
                routing.route_strip()
                self.seconds -= perf_counter() - started  # that is computing
                mesh.send_sum(peers, SUM_HEADER + routing.routes[own_rows].tobytes())
            self._rounds.append(partial(gather, routing))

        def gather(routing: Routing | None) -> None:
            add_theirs([mesh.receive_sums(to, len(sent), self._pause)[0] for to, sent in others])
            if routing:
                self._receive_routes([routing.routes[rows] for rows in their_rows])
            self._unfinished -= 1

        return outbox, scatter

    def _receive_routes(self, strips: Sequence[Floats]) -> None:
        """Any values will do: a backend passes over each id that is not one of its experts."""
        for rank, routes in zip(self._peers, strips, strict=True):
            (raw,) = self._mesh.receive_sums([rank], len(SUM_HEADER) + routes.nbytes, self._pause)
            routes[:] = np.frombuffer(raw, np.float32, offset=len(SUM_HEADER)).reshape(routes.shape)
