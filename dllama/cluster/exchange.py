"""Adds up the partial sums of the nodes that share a layer."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial as bound
from itertools import pairwise
from time import perf_counter

from dllama.backends.cpu.threads import Threads
from dllama.backends.cpu.wire import Packed, WireFormat
from dllama.cluster.mesh import Mesh
from dllama.cluster.messages import SUM_HEADER
from dllama.cluster.sockets import give_way
from dllama.graph.blocks import Floats
from dllama.models.decoder import ModelSpec

_SCATTER_VALUES = 1 << 16  # from here on, fewer bytes are worth a second round of messages


class Exchange:
    """Implements `node.Peers`.

    Every node adds the same rounded values in the same order, so residuals stay identical.
    """

    def __init__(
        self, mesh: Mesh, group: Sequence[int], rank: int, spec: ModelSpec, threads: Threads | None
    ) -> None:
        self._mesh, self._group, self._place = mesh, group, group.index(rank)
        self._peers = [other for other in group if other != rank]
        self._wire = WireFormat(spec.activations, spec.config.dim, SUM_HEADER, threads)
        self._pause = threads.read_ahead if threads else give_way
        # All nodes send their rounds in one order, so that is the order in which to take them in.
        self._rounds: deque[Callable[[], None]] = deque()
        self._unfinished = 0
        self.seconds = 0.0

    def add(self, partial: Floats, total: Floats) -> None:
        if partial.size >= _SCATTER_VALUES:
            self.start(partial, total)
            self.finish(0)
            return
        started, own = perf_counter(), self._wire.pack(partial)
        self._mesh.send_sum(self._peers, own)
        self._wire.add(self._parts(own), total)
        self.seconds += perf_counter() - started

    def adder(self, partial: Floats, total: Floats) -> Callable[[], None]:
        if partial.size >= _SCATTER_VALUES:
            return bound(self.add, partial, total)
        (own, pack), add = self._wire.packer(partial), self._wire.adder(total)
        send, peers = self._mesh.send_sum, self._peers

        def meet() -> None:
            started = perf_counter()
            pack()
            send(peers, own)
            add(self._parts(own))
            self.seconds += perf_counter() - started

        return meet

    def start(self, partial: Floats, total: Floats) -> None:
        started, nodes = perf_counter(), len(self._group)
        for _ in range(len(self._rounds)):  # these have had a lane's time to arrive
            self._rounds.popleft()()
        self._unfinished += 1
        if len(partial) >= nodes > 2 and partial.size >= _SCATTER_VALUES:
            self._scatter(partial, total)
        else:
            own = self._wire.pack(partial)
            self._mesh.send_sum(self._peers, own)
            self._rounds.append(bound(self._add_up, own, total))
        self.seconds += perf_counter() - started

    def finish(self, but: int) -> None:
        started = perf_counter()
        while self._unfinished > but:
            self._rounds.popleft()()
        self.seconds += perf_counter() - started

    def _parts(self, own: bytearray) -> list[Packed]:
        parts = self._mesh.receive_sums(self._peers, len(own), self._pause)
        parts.insert(self._place, own)
        return parts

    def _add_up(self, own: bytearray, total: Floats) -> None:
        self._wire.add(self._parts(own), total)
        self._unfinished -= 1

    def _scatter(self, partial: Floats, total: Floats) -> None:
        """Each node sums a strip of the rows, and tells the others."""
        nodes = len(self._group)
        edges = pairwise(len(partial) * index // nodes for index in range(nodes + 1))
        strips = [slice(*edge) for edge in edges]
        own_strip = strips.pop(self._place)
        for rank, strip in zip(self._peers, strips, strict=True):
            self._mesh.send_sum([rank], self._wire.pack(partial[strip]))
        own = self._wire.pack(partial[own_strip])

        def reduce() -> None:
            summed = self._wire.pack_sum(self._parts(own))
            self._mesh.send_sum(self._peers, summed)
            self._wire.add([summed], total[own_strip])
            self._rounds.append(gather)

        def gather() -> None:
            for rank, strip in zip(self._peers, strips, strict=True):
                size = self._wire.size(strip.stop - strip.start)
                self._wire.add(self._mesh.receive_sums([rank], size, self._pause), total[strip])
            self._unfinished -= 1

        self._rounds.append(reduce)
