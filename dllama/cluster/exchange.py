"""Adds up the partial sums of the nodes that share a layer."""

from collections.abc import Sequence
from itertools import pairwise
from time import perf_counter

import numpy as np

from dllama.backends.cpu.wire import WireFormat
from dllama.cluster.mesh import Mesh
from dllama.cluster.messages import Data
from dllama.graph.blocks import Floats
from dllama.models.decoder import ModelSpec

_SCATTER_VALUES = 1 << 16  # from here on, fewer bytes are worth a second round of messages


class Exchange:
    """Every node adds the same rounded values in the same order, so residuals stay identical."""

    def __init__(self, mesh: Mesh, group: Sequence[int], rank: int, spec: ModelSpec) -> None:
        self._mesh, self._group, self._rank = mesh, group, rank
        self._peers = [other for other in group if other != rank]
        self._wire = WireFormat(spec.activations, spec.config.dim)
        self._total: Floats = np.empty((0, spec.config.dim), np.float32)
        self.seconds = 0.0

    def __call__(self, partial: Floats) -> Floats:
        """The result is overwritten by the next call."""
        started, rows = perf_counter(), len(partial)
        if len(self._total) != rows:
            self._total = np.empty(partial.shape, np.float32)
        if rows >= len(self._group) > 2 and partial.size >= _SCATTER_VALUES:
            self._scatter_and_gather(partial)
        else:
            own = self._wire.pack(partial)
            self._mesh.send(self._peers, Data(own))
            self._add_up(own, self._total)
        self.seconds += perf_counter() - started
        return self._total

    def _scatter_and_gather(self, partial: Floats) -> None:
        """Each node sums some of the rows, and tells the others."""
        wire, total, nodes = self._wire, self._total, len(self._group)
        edges = pairwise(len(partial) * index // nodes for index in range(nodes + 1))
        strips = {rank: slice(*edge) for rank, edge in zip(self._group, edges, strict=True)}
        for rank in self._peers:
            self._mesh.send(rank, Data(wire.pack(partial[strips[rank]])))
        mine = strips[self._rank]
        self._add_up(wire.pack(partial[mine]), total[mine])
        summed = wire.pack(total[mine])
        self._mesh.send(self._peers, Data(summed))
        wire.sum([summed], total[mine])
        for rank in self._peers:
            strip = total[strips[rank]]
            wire.sum([self._mesh.receive_data(rank, len(strip) * wire.row_bytes)], strip)

    def _add_up(self, own: bytes, total: Floats) -> None:
        receive, size = self._mesh.receive_data, len(own)
        self._wire.sum([own if r == self._rank else receive(r, size) for r in self._group], total)
