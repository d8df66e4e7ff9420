"""Adds up the partial sums of the nodes that share a layer."""

import time
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from dllama.cluster.arrays import pack_values, unpack_values
from dllama.cluster.mesh import Mesh
from dllama.cluster.messages import Data
from dllama.graph.blocks import Floats
from dllama.graph.ops import FloatType

_SCATTER_VALUES = 1 << 16  # from here on, fewer bytes are worth a second round of messages


class Exchange:
    """Every node adds the same rounded values in the same order, so residuals stay identical."""

    def __init__(self, mesh: Mesh, group: Sequence[int], rank: int, wire_type: FloatType) -> None:
        self._mesh, self._group, self._rank, self._type = mesh, group, rank, wire_type
        self._peers = [other for other in group if other != rank]
        self.seconds = 0.0

    def __call__(self, partial: Floats) -> Floats:
        started, nodes = time.perf_counter(), len(self._group)
        if nodes > 2 and len(partial) >= nodes and partial.size >= _SCATTER_VALUES:
            total = self._scatter_and_gather(partial)
        else:
            parts = self._share(partial, [len(partial)] * nodes)
            total = sum(parts[1:], parts[0])
        self.seconds += time.perf_counter() - started
        return total

    def _share(self, own: Floats, heights: Sequence[int]) -> list[Floats]:
        """Sends `own` to every peer, and returns what each node of the group sent."""
        packed, width = pack_values(own, self._type), own.shape[1]
        self._mesh.send(self._peers, Data(packed))
        rounded = unpack_values(packed, self._type, len(own), width)
        return [
            rounded if rank == self._rank else self._take(rank, rows, width)
            for rank, rows in zip(self._group, heights, strict=True)
        ]

    def _scatter_and_gather(self, partial: Floats) -> Floats:
        """Each node sums some of the rows, and tells the others."""
        nodes = len(self._group)
        edges = pairwise(len(partial) * index // nodes for index in range(nodes + 1))
        strips = {rank: partial[a:b] for rank, (a, b) in zip(self._group, edges, strict=True)}
        for rank in self._peers:
            self._mesh.send(rank, Data(pack_values(strips[rank], self._type)))
        total = strips[self._rank].copy()
        for rank in self._peers:
            total += self._take(rank, *total.shape)
        return np.concatenate(self._share(total, [len(strip) for strip in strips.values()]))

    def _take(self, rank: int, rows: int, width: int) -> Floats:
        return unpack_values(self._mesh.receive(rank, Data).data, self._type, rows, width)
