"""All the memory that a graph's native ops point into."""

import numpy as np

from dllama.backends.cpu.library import NULL, Fields, Native, new, pointer
from dllama.backends.cpu.memory import CACHE_LINE, PoolStore, reserve_floats
from dllama.backends.cpu.weights import WeightStore
from dllama.graph.arrays import Bytes, Floats, Ints
from dllama.graph.formula import Columns
from dllama.graph.graph import Graph
from dllama.graph.ops import Norm, Rope
from dllama.graph.pools import State
from dllama.graph.step import most_rows

LOGITS = "logits of the head"
_SKEW_BYTES = 8192 + 5 * CACHE_LINE  # keeps the buffers' first rows out of each other's cache sets


class Resources:
    """Turns the names in ops into the structs of api.h."""

    def __init__(self, graph: Graph, machine: Native) -> None:
        self.graph, self.rows = graph, most_rows(graph.pools, graph.context, graph.step_rows)
        self.weights = WeightStore(machine, graph)
        self.pools = [PoolStore(pool) for pool in graph.pools]
        self.buffers: dict[str, Floats] = {}
        self.buffer_numbers: dict[str, int] = {}
        for name, width in graph.buffers.items():
            self.add_buffer(name, width)
        self._ropes: dict[Rope, tuple[Native, Floats]] = {}
        self._offsets: dict[State, int] = {}

    def add_buffer(self, name: str, width: int) -> None:
        self.buffer_numbers.setdefault(name, len(self.buffers))
        self.buffers[name] = reserve_floats(self.rows, width, len(self.buffers) * _SKEW_BYTES)

    def columns(self, columns: Columns) -> Fields:
        return self.whole(columns.buffer) | {"start": columns.start, "width": columns.width}

    def whole(self, buffer: str) -> Fields:
        width = self.buffers[buffer].shape[1]
        return {"buffer": self.buffer_numbers[buffer], "stride": width, "width": width}

    def matrix(self, name: str, bias: str | None = None, scale: str | None = None) -> Fields:
        vectors = {"bias": self.vector(bias), "scale": self.vector(scale)}
        return self.weights.matrices[name] | vectors

    def vector(self, name: str | None) -> Native:
        return pointer(self.weights.vectors[name]) if name else NULL

    def norm(self, norm: Norm | None) -> Fields:
        return {"weight": self.vector(norm.weight), "eps": norm.eps} if norm else {}

    def state(self, state: State, size: int) -> Fields:
        """Ops that name the same state share it."""
        if state not in self._offsets:
            self._offsets[state] = self.pools[state.pool].add_part(size)
        return {"pool": state.pool, "offset": self._offsets[state]}

    def stored(self, state: State, number: int) -> Bytes:
        """A page or a slot, from the state's part on."""
        return self.pools[state.pool].entry(number)[self._offsets[state] :]

    def rope(self, rope: Rope) -> Native:
        if rope not in self._ropes:
            pairs = len(rope.frequencies)
            table = np.empty((1 + 2 * self.rows, pairs), np.float32)
            table[0] = rope.frequencies
            fields = {
                "frequencies": pointer(table[0]),
                "turns": pointer(table[1:]),
                "pairs": pairs,
                "offset": rope.offset,
                "magnitude": rope.magnitude,
                "interleaved": rope.interleaved,
            }
            self._ropes[rope] = new("Rope *", fields), table
        return self._ropes[rope][0]

    def turn_by(self, coordinates: Ints, serial: int) -> None:
        """Fills the tables of the ropes that have axes. The core makes the others, by position."""
        for rope, (native, table) in self._ropes.items():
            if rope.axes:
                turns = rope.table(coordinates).swapaxes(1, 2).reshape(-1, len(rope.axes))
                table[1 : 1 + len(turns)], native.serial = turns, serial
