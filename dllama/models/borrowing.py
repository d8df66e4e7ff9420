"""Joins a GPU's shard and the CPU's into one segment, which the GPU runs for long steps.

The residual stays on the GPU throughout. Attention copies a cache that lives with the CPU, and
any other op whose state lives there goes back to it.
"""

from dataclasses import replace
from typing import NamedTuple

from dllama.graph.graph import Graph, Segment
from dllama.graph.long_steps import BorrowedAttend, BorrowingGraph, OnCpu, cache_copy
from dllama.graph.ops import Op, Stateful
from dllama.graph.shard import Part, Shard, Span
from dllama.models.builder import RESIDUAL, Builder
from dllama.models.spec import ModelSpec
from dllama.models.stack import (
    needs_every_row,
    ops_before,
    ops_to_finish,
    part_in,
    partial_sum,
    rest_of_sublayer,
    sublayers_in,
)


class Holder(NamedTuple):
    shard: Shard
    graph: Graph


class _Continuing(Builder):
    """Finds a graph's weights under the names that they have there."""

    def __init__(self, spec: ModelSpec, graph: Graph) -> None:
        super().__init__(spec)
        self.has_given = False  # a long step holds no image
        self._buffers |= graph.buffers
        self._weights |= graph.weights


class _CpuTurns:
    """Makes a segment of each of the CPU's stateful ops, as they are met again."""

    def __init__(self, graph: Graph, is_host: bool = False) -> None:
        self._graph, self.segments, self._is_host = graph, list(graph.segments), is_host
        self._stateful = (op for op in graph.ops if isinstance(op, Stateful))

    def stand_in(self, ops: list[Op]) -> list[Op]:
        return [self._next_turn(op) if isinstance(op, Stateful) else op for op in ops]

    def _next_turn(self, own: Stateful) -> Op:
        op = next(self._stateful)
        if copy := cache_copy(self._graph, op):
            return BorrowedAttend(**vars(replace(own, state=copy[0])), lent=op.state)
        reads, writes = op.reads(self._graph), op.writes(self._graph)
        inputs = tuple(dict.fromkeys(columns.buffer for columns in reads))
        self.segments.append(Segment((op,), inputs, writes[0].buffer))
        index = len(self.segments) - 1
        return OnCpu(~index if self._is_host else index, reads, writes, label="to and from the CPU")


def build_borrowing(
    spec: ModelSpec, gpu: Holder, cpu: Holder, host: Graph
) -> tuple[BorrowingGraph, Graph, Graph]:
    """All three graphs, with more segments after their own. The GPU's shard may be empty."""
    b, turns, host_turns = _Continuing(spec, gpu.graph), _CpuTurns(cpu.graph), _CpuTurns(host, True)
    shared = [s.shared_layers for s in (gpu.shard, cpu.shard) if not s.is_empty]
    spans = [holder.shard.layers for holder in (gpu, cpu) if not holder.shard.is_empty]
    layers = Span(min(span.start for span in spans), max(span.stop for span in spans))
    sublayers, ops = list(sublayers_in(spec, layers)), list[Op]()
    if (gpu.shard.vocab or cpu.shard.vocab) and sublayers[-1][0] >= needs_every_row(spec):
        sublayers.pop()  # it would serve only the head
    for index, sublayer in sublayers:
        own, lent = (part_in(spec, shard, sublayer) for shard in (gpu.shard, cpu.shard))
        before = ops_before(b, spec, index)
        if any(sublayer.layer in span for span in shared):
            ops += host_turns.stand_in(before)
        else:
            ops += turns.stand_in(before) if lent else before
        if own and lent:
            ops += _shared_sublayer(b, spec, index, own, lent, turns)
        elif own:
            ops += rest_of_sublayer(b, spec, index, own)
        elif lent:
            ops += turns.stand_in(rest_of_sublayer(b, spec, index, lent))
    graph = b.graph([*gpu.graph.segments, Segment(tuple(ops), (RESIDUAL,), RESIDUAL)])
    lendable = {cpu.graph.weights[name] for op in cpu.graph.ops for name in op.matrices}
    added = graph.weights.keys() - gpu.graph.weights.keys()
    borrowed = frozenset(name for name in added if graph.weights[name] in lendable)
    return (
        BorrowingGraph(**vars(graph), borrowed=borrowed),
        replace(cpu.graph, segments=tuple(turns.segments)),
        replace(host, segments=tuple(host_turns.segments)),
    )


def _shared_sublayer(
    b: Builder, spec: ModelSpec, index: int, own: Part, lent: Part, turns: _CpuTurns
) -> list[Op]:
    sublayer = spec.config.sublayers[index]
    ops = partial_sum(b, sublayer, own)
    first = b.map(b.buffer("first sum", b.sum.width), b.sum)
    ops += b.take_ops()
    ops += turns.stand_in(partial_sum(b, sublayer, lent))
    if finish := ops_to_finish(b, sublayer):
        b.map(b.sum, first + b.sum)
    else:
        start = b.residual.part(0, b.sum.width)
        b.map(start, start + (first + b.sum))
    return ops + b.take_ops() + finish
