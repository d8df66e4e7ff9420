"""Joins a model's blocks: (spec, shard) -> ops.

A shard's whole layers are one segment. In the others, each sublayer is a segment that makes a
partial sum, and the host of each node runs what lies between two of them, around an all-reduce.
"""

from collections.abc import Iterator
from typing import NamedTuple

from dllama.errors import UsageError
from dllama.graph.graph import Graph, Segment
from dllama.graph.ops import Head, Normalize, Op
from dllama.graph.passes import live_buffers
from dllama.graph.shard import EMPTY, Part, Shard, Span
from dllama.models.builder import MIXTURE, RESIDUAL, Builder
from dllama.models.config import Sublayer
from dllama.models.spec import ModelSpec
from dllama.models.streams import HEAD_MIXER, with_norms_in_writes


class ShardWork(NamedTuple):
    graph: Graph
    starts: list[int]  # the sublayer at which each segment starts; the head follows the last


class AllReduce(NamedTuple):
    """The host's part in a sublayer that shards share."""

    before: int | None  # the host's segment that runs before the shards do
    target: str  # the buffer that takes the sum: the residual adds it, another stores it
    finish: int | None  # the host's segment that runs once the sum is there


class HostWork(NamedTuple):
    graph: Graph
    all_reduces: dict[int, AllReduce]  # by sublayer


def build_shard(spec: ModelSpec, shard: Shard) -> ShardWork:
    b = Builder(spec)
    alone, apart = (dict[int, tuple[list[Op], str | None]]() for _ in range(2))
    for index, sublayer in sublayers_in(spec, shard.layers):
        part = part_in(spec, shard, sublayer)
        if sublayer.layer not in shard.shared_layers:
            whole = ops_before(b, spec, index) + rest_of_sublayer(b, spec, index, part)
            alone[index] = whole, RESIDUAL
        elif part:
            apart[index] = partial_sum(b, sublayer, part), b.sum.buffer
    if shard.vocab:
        runs = apart if shard.reduces or spec.yields_residuals else alone
        runs[len(spec.config.sublayers)] = head(b, spec, shard.vocab), None
    if alone:
        joined = with_norms_in_writes(b.graph([]), [op for ops, _ in alone.values() for op in ops])
        apart = {min(alone): (joined, alone[max(alone)][1])} | apart
    segments = [_segment(b, ops, output) for ops, output in apart.values()]
    return ShardWork(b.graph(segments), list(apart))


def part_in(spec: ModelSpec, shard: Shard, sublayer: Sublayer) -> Part:
    if sublayer.layer not in shard.layers:
        return Part(EMPTY)
    is_whole = sublayer.layer < shard.layers.start + shard.whole_layers
    return spec.parts(spec.whole if is_whole else shard)[sublayer.kind]


def build_host(spec: ModelSpec, layers: Span) -> HostWork:
    """Its segments work in place, on the buffers that the node binds."""
    b = Builder(spec, on_host=True)
    segments: list[Segment] = []
    all_reduces: dict[int, AllReduce] = {}

    def numbered(ops: list[Op]) -> int | None:
        if not ops:
            return None
        segments.append(_segment(b, ops, ops[-1].writes(b.graph([]))[0].buffer))
        return len(segments) - 1

    for index, sublayer in sublayers_in(spec, layers):
        before = numbered(ops_before(b, spec, index))
        finish = ops_to_finish(b, sublayer)
        if not finish and b.sum.width < spec.config.residual_width:
            start = b.residual.part(0, b.sum.width)
            b.map(start, start + b.sum)
            finish = b.take_ops()
        all_reduces[index] = AllReduce(
            before, b.sum.buffer if finish else RESIDUAL, numbered(finish)
        )
    return HostWork(b.graph(segments), all_reduces)


def partial_sum(b: Builder, sublayer: Sublayer, part: Part) -> list[Op]:
    _enter(b, sublayer)
    sublayer.block.build_part(b, part)
    return b.take_ops()


def head(b: Builder, spec: ModelSpec, vocab: Span) -> list[Op]:
    config, b.layer = spec.config, None
    choosable = min(spec.choosable, vocab.stop) - vocab.start
    weight, norm = b.weight("output", rows=vocab), b.input_norm("output_norm")
    if config.streams:
        b.read_from(HEAD_MIXER)
        config.streams.read(b, HEAD_MIXER)
        return [*b.take_ops(), Head(b.residual.buffer, weight, norm, choosable, config.logit_cap)]
    assert norm
    if not config.layer_norms and config.logit_scale == 1 and config.residual_width == b.dim:
        return [Head(RESIDUAL, weight, norm, choosable, config.logit_cap)]
    normed, bias = b.buffer("normed", b.dim), b.bias("output_norm") if config.layer_norms else None
    b.add(Normalize(b.residual, normed, b.dim, norm.eps, config.layer_norms, norm.weight, bias))
    if config.logit_scale != 1:
        b.map(normed, normed * config.logit_scale)
    return [*b.take_ops(), Head(normed.buffer, weight, None, choosable, config.logit_cap)]


def needs_every_row(spec: ModelSpec) -> int:
    """How many sublayers do. After the last that keeps state, only the wanted rows matter."""
    sublayers = spec.config.sublayers
    return len(sublayers) - (not (sublayers[-1].block.pool or spec.yields_residuals))


def sublayers_in(spec: ModelSpec, layers: Span) -> Iterator[tuple[int, Sublayer]]:
    return ((i, sub) for i, sub in enumerate(spec.config.sublayers) if sub.layer in layers)


def _enter(b: Builder, sublayer: Sublayer) -> None:
    b.layer, b.sum = sublayer.layer, b.buffer("sum", sublayer.block.sum_width(b.dim))
    b.read_from(b.config.mixers.get(sublayer.block))


def ops_before(b: Builder, spec: ModelSpec, index: int) -> list[Op]:
    if index == 0 and spec.config.layer_norms:
        b.layer = None
        b.layer_norm(b.residual, b.residual, "token_embd_norm")
    sublayer = spec.config.sublayers[index]
    b.layer, mixer = sublayer.layer, spec.config.mixers.get(sublayer.block)
    b.read_from(mixer)
    if spec.config.streams and mixer:
        spec.config.streams.read(b, mixer)
    sublayer.block.before(b)
    return b.take_ops()


def ops_to_finish(b: Builder, sublayer: Sublayer) -> list[Op]:
    _enter(b, sublayer)
    sublayer.block.finish(b)
    if b.config.streams and sublayer.block in b.config.mixers:
        if b.take_ops():
            raise UsageError("a block's sum cannot be changed on its way to several streams")
        b.config.streams.write(b)
    return b.take_ops()


def rest_of_sublayer(b: Builder, spec: ModelSpec, index: int, part: Part) -> list[Op]:
    """What follows `ops_before`, where no other shard adds to the sum."""
    sublayer = spec.config.sublayers[index]
    finish = ops_to_finish(b, sublayer)
    if not finish:
        b.sum = b.residual.part(0, b.sum.width)
    sublayer.block.build_part(b, part)
    return [*b.take_ops(), *finish]


def _segment(b: Builder, ops: list[Op], output: str | None) -> Segment:
    live, read = set(live_buffers(b.graph([]), ops)), f"{MIXTURE} {b.dim}"
    first = read if read in live and RESIDUAL not in live else RESIDUAL
    return Segment(tuple(ops), (first, *sorted(live - {first})), output)
