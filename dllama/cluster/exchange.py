"""Adds up the partial sums of the nodes that share a layer."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from time import perf_counter

from dllama.backends.cpu.threads import Threads
from dllama.backends.cpu.wire import Outbox, Packed, WireFormat
from dllama.cluster.mesh import Mesh
from dllama.cluster.messages import SUM_HEADER
from dllama.cluster.sockets import blank_frame, give_way, lent
from dllama.graph.arrays import Floats
from dllama.models.spec import ModelSpec

Round = Callable[
    [], None
]  # of messages. It queues the next, or else counts its all-reduce as done.
_SCATTER_VALUES = 1 << 16  # from here on, fewer bytes are worth a second round of messages


class Exchange:
    """Implements `phases.Peers`.

    Every node adds the same rounded values in the same order, so residuals stay identical.
    """

    def __init__(
        self, mesh: Mesh, group: Sequence[int], rank: int, spec: ModelSpec, threads: Threads | None
    ) -> None:
        self._mesh, self._nodes, self._place = mesh, len(group), group.index(rank)
        # Each node sends to the next first, so that no one node gets all its messages last.
        self._peers = [*group[self._place + 1 :], *group[: self._place]]
        self._wires = {
            width: WireFormat(spec.activations, width, SUM_HEADER, threads, blank_frame)
            for width in spec.config.sum_widths
        }
        self._pause = threads.read_ahead if threads else give_way
        # All nodes send their rounds in one order, so that is the order in which to take them in.
        self._rounds: deque[Round] = deque()
        self._unfinished = 0
        self.seconds = 0.0

    def prepare(
        self, total: Floats, accumulate: bool, under_way: int
    ) -> tuple[Outbox, Callable[[], None]]:
        scatters = len(total) > len(self._peers) > 1 and total.size >= _SCATTER_VALUES
        method = self._by_strips if scatters else self._all_to_all
        outbox, first_round = method(self._wires[total.shape[1]], total, accumulate)
        rounds = self._rounds

        def all_reduce() -> None:
            started = perf_counter()
            for _ in range(len(rounds)):  # these have had a micro-batch's time to arrive
                rounds.popleft()()
            self._unfinished += 1
            first_round()
            while self._unfinished >= under_way:
                rounds.popleft()()
            self.seconds += perf_counter() - started

        return outbox, all_reduce

    def finish(self) -> None:
        started = perf_counter()
        while self._unfinished:
            self._rounds.popleft()()
        self.seconds += perf_counter() - started

    def _parts(self, own: Packed) -> list[Packed]:
        return self._by_rank(own, self._mesh.receive_sums(self._peers, len(own), self._pause))

    def _by_rank(self, own: Packed, theirs: list[Packed]) -> list[Packed]:
        later = len(theirs) - self._place
        return [*theirs[later:], own, *theirs[:later]]

    def _all_to_all(
        self, wire: WireFormat, total: Floats, accumulate: bool
    ) -> tuple[Outbox, Round]:
        outbox, add = Outbox(wire, [len(total)]), wire.adder([total], self._nodes, accumulate)
        (own,) = outbox.messages

        def send() -> None:
            self._mesh.send_sum(self._peers, own)
            self._rounds.append(add_up)

        def add_up() -> None:
            add(self._parts(own))
            self._unfinished -= 1

        return outbox, send

    def _by_strips(self, wire: WireFormat, total: Floats, accumulate: bool) -> tuple[Outbox, Round]:
        """Each node sums a strip of the rows, and tells the others.

        Each message is answered before its next filling, so all of them can be lent.
        """
        mesh, nodes = self._mesh, self._nodes
        edges = pairwise(len(total) * index // nodes for index in range(nodes + 1))
        strips = [total[start:stop] for start, stop in edges]
        outbox, add = Outbox(wire, [*map(len, strips)]), wire.adder(strips, 1, accumulate)
        own, *messages = outbox.messages[self._place :] + outbox.messages[: self._place]
        summed, sum_up = wire.summer(len(strips[self._place]), nodes)
        told = lent(summed)
        others = [
            ([rank], lent(message)) for rank, message in zip(self._peers, messages, strict=True)
        ]

        def scatter() -> None:
            for peer, message in others:
                mesh.send_sum(peer, message)
            self._rounds.append(reduce)

        def reduce() -> None:
            sum_up(self._parts(own))
            mesh.send_sum(self._peers, told)
            self._rounds.append(gather)

        def gather() -> None:
            parts = [mesh.receive_sums(peer, len(sent), self._pause)[0] for peer, sent in others]
            add(self._by_rank(summed, parts))
            self._unfinished -= 1

        return outbox, scatter
