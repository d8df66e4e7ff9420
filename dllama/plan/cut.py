"""Cuts a shard into smaller ones: the same two cuts serve between nodes and inside one.

They know blocks only by their units and costs, and aim each part's bytes at its share.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Literal

import numpy as np
from msgspec.structs import replace

from dllama.errors import UsageError
from dllama.graph.shard import EMPTY, Shard, Span
from dllama.models.blocks.block import KERNEL_ROWS
from dllama.models.spec import ModelSpec
from dllama.plan.costs import Costs, total
from dllama.plan.options import DeviceOptions

Split = Literal["tensor", "pipeline"]
# A cut that runs faster is kept if each part is this near its share: in all, and relative to it.
_NEAR, _NEAR_SHARE = 0.015, 0.04
_Spans = list[Span]  # of one block or of the head, by part


def cut_model(spec: ModelSpec, split: Split, shares: Sequence[float]) -> list[Shard]:
    return cut(Costs(spec), split, spec.whole, shares)


def cut(costs: Costs, split: Split, shard: Shard, shares: Sequence[float]) -> list[Shard]:
    """A share of 0 gets nothing, and any other something, as long as the units last."""
    shares = [share / sum(shares) for share in shares]
    if split == "pipeline":
        return _cut_layers(costs, shard, shares)
    parts = _TensorCut(costs, shard, shares).best()
    reduces = shard.reduces or sum(any(part) for part in parts) > 1
    return [Shard(shard.layers, tuple(units), vocab, reduces) for *units, vocab in parts]


def cut_for_devices(
    spec: ModelSpec, shard: Shard, options: DeviceOptions, gpu_shares: Sequence[float]
) -> list[Shard]:
    """A node's shard as the CPU's, then each GPU's. Any of them may be empty."""
    if not gpu_shares:
        return [shard]
    costs = Costs(spec)
    if options.gpu_layers is not None:
        border = max(shard.layers.start, shard.layers.stop - options.gpu_layers)
        if not spec.config.can_cut_before(border):
            first = max(filter(spec.config.can_cut_before, range(border)))
            raise UsageError(
                f"--gpu-layers {options.gpu_layers} would part layers that share a KV cache; "
                f"give {shard.layers.stop - first} or more, or use --accelerator"
            )
        on_gpus = _with_layers(shard, Span(border, shard.layers.stop))
        on_cpu = _with_layers(shard, Span(shard.layers.start, border))
        return [on_cpu, *cut(costs, "pipeline", on_gpus, gpu_shares)]
    if options.cpu_moe and spec.config.is_sparse:
        return _cut_experts(costs, shard, options, gpu_shares)
    fraction = 1.0 if options.fraction is None else options.fraction
    gpu_parts = [fraction * share / sum(gpu_shares) for share in gpu_shares]
    return cut(costs, "tensor", shard, [1 - fraction, *gpu_parts])


def _cut_experts(
    costs: Costs, shard: Shard, options: DeviceOptions, gpu_shares: Sequence[float]
) -> list[Shard]:
    """The CPU gets only routed experts. The GPUs run the shared ones meanwhile."""
    config, share, whole_layers = costs.spec.config, options.expert_share, 0
    if options.by_layers:
        counts = range(min(int(share * len(shard.layers)) + 1, len(shard.layers)))
        whole_layers = max(n for n in counts if config.can_cut_before(shard.layers.start + n))
    shares = (1.0, 0.0) if options.by_layers else (1 - share, share)
    pairs = zip(shard.units, config.blocks, strict=True)
    spans = [cut_span(units, shares, 1) if b.is_sparse else [EMPTY, units] for units, b in pairs]
    experts, rest = zip(*spans, strict=True)
    on_gpus = replace(shard, units=rest, reduces=True, whole_layers=whole_layers)
    on_cpu = Shard(on_gpus.shared_layers, experts, EMPTY, True, dense=(EMPTY,) * len(experts))
    parts = [on_gpus] if whole_layers else cut(costs, "tensor", on_gpus, gpu_shares)
    dense = (cut_span(part.dense, gpu_shares, 1) for part in costs.spec.parts(shard))
    return [on_cpu, *(replace(p, dense=tuple(own)) for p, *own in zip(parts, *dense, strict=True))]


def cut_span(span: Span, shares: Sequence[float], step: int, at_least: int = 0) -> _Spans:
    """On multiples of `step`. Each share above 0 gets `at_least` steps while they last."""
    steps, whole = span.covering(step), sum(shares)
    marks, later = [steps.start], sum(share > 0 for share in shares)
    for share, border in zip(shares, accumulate(shares), strict=True):
        later -= share > 0
        nearest = int((span.start + border / whole * len(span)) / step + 0.5)
        mark = max(min(nearest, steps.stop - later * at_least), marks[-1] + at_least)
        marks.append(min(mark if later else steps.stop, steps.stop) if share else marks[-1])
    edges = [min(max(mark * step, span.start), span.stop) for mark in marks]
    return [Span(start, stop) for start, stop in pairwise(edges)]


class _TensorCut:
    """Cuts through every matmul. The head counts as one more block, after the others."""

    def __init__(self, costs: Costs, shard: Shard, shares: Sequence[float]) -> None:
        self._costs, self._shard, self._shares = costs, shard, shares
        self._head = len(shard.units)
        # The rows that only pad the vocabulary go with the last choosable ones.
        self._spans = [
            *shard.units,
            Span(shard.vocab.start, min(shard.vocab.stop, costs.spec.choosable)),
        ]

    def best(self) -> list[tuple[Span, ...]]:
        tried = []
        for by_block in self._candidates():
            held = np.sum([self._held(kind, spans) for kind, spans in enumerate(by_block)], axis=0)
            errors = np.abs(held / max(held.sum(), 1) - self._shares)
            parts = list(zip(*by_block, strict=True))
            if (errors <= np.minimum(_NEAR, _NEAR_SHARE * np.array(self._shares))).all():
                return parts
            left_out = np.count_nonzero(self._shares) - np.count_nonzero(held)
            tried.append(((left_out, errors.max()), parts))
        return min(tried, key=lambda attempt: attempt[0])[1]

    def _candidates(self) -> Iterator[list[_Spans]]:
        """The fastest first: devices wait for each other after every block."""
        steps = [*(units.step for units in self._costs.spec.units), 1]
        yield [self._cut(kind, self._shares, step) for kind, step in enumerate(steps)]
        yield [self._cut(kind, self._shares) for kind in range(len(steps))]
        yield self._compensated(spares=False)
        yield self._compensated(spares=True)

    def _compensated(self, spares: bool) -> list[_Spans]:
        """From the coarsest units to the finest, each block makes up for those before it.

        Taking part in a block has a price: what all its shards repeat. If it `spares` them, parts
        that cannot afford that are left out of the block.
        """
        leaders = np.array([*self._costs.spec.config.leaders, self._head])
        alone = np.transpose([*map(self._sizes, range(len(leaders)))])
        sizes, firsts, prices = (np.bincount(leaders, column) for column in alone)
        order = sorted(set(leaders.tolist()), key=lambda kind: (-firsts[kind], kind))
        finest = [kind for kind in order if sizes[kind]][-1:]
        shares, held, by_block = np.array(self._shares), np.zeros(len(self._shares)), {}
        for place, kind in enumerate(order):
            joins = shares > 0
            if spares and kind not in finest:
                left = shares * (held.sum() + sizes[order[place:]].sum()) - held
                joins &= left >= min(firsts[kind], left.max())
            so_far = held.sum() + sizes[kind] + prices[kind] * (joins.sum() - 1)
            owed = np.maximum(shares * so_far - held - prices[kind], 1e-9) * joins
            spans = self._cut(kind, owed.tolist(), at_least=int(kind in finest))
            for member in np.flatnonzero(leaders == kind).tolist():
                by_block[member] = spans
                held += self._held(member, spans)
        return [by_block[kind] for kind in sorted(by_block)]

    def _sizes(self, kind: int) -> tuple[float, float, float]:
        """Of all the units; of one alone; and of the part of that which every shard repeats."""
        span, rows = self._spans[kind], self._rows(kind)
        whole, first = self._held(kind, [span, Span(span.start, min(span.start + rows, span.stop))])
        further = (whole - first) / max(len(span.covering(rows)) - 1, 1)
        return whole, first, max(first - further, 0)

    def _rows(self, kind: int) -> int:
        return KERNEL_ROWS if kind == self._head else 1

    def _cut(self, kind: int, shares: Sequence[float], step: int = 1, at_least: int = 0) -> _Spans:
        span = self._spans[kind]
        parts = cut_span(span, shares, step * self._rows(kind), at_least)
        if kind != self._head:
            return parts
        return [
            Span(p.start, self._shard.vocab.stop) if p and p.stop == span.stop else p for p in parts
        ]

    def _held(self, kind: int, spans: _Spans) -> list[float]:
        if kind == self._head:
            return [self._costs.head(span).held for span in spans]
        parts = (self._costs.spec.part(kind, span) for span in spans)
        return [self._costs.block(kind, self._shard.layers, part).held for part in parts]


def _cut_layers(costs: Costs, shard: Shard, shares: Sequence[float]) -> list[Shard]:
    """Cuts between layers. The head goes with the last layer, and counts in its share."""
    first, count = shard.layers.start, len(shard.layers)
    sizes = [
        total(costs.blocks(replace(shard, layers=Span(layer, layer + 1)))).held
        for layer in range(first, first + count)
    ]
    edges = np.cumsum([0.0, *sizes])
    edges[-1] += costs.head(shard.vocab).held
    parts = (edges[None] - edges[:, None]) / max(edges[-1], 1)  # [from, to]
    is_empty, backwards = np.eye(count + 1), np.tri(count + 1, k=-1, dtype=bool)
    is_closed = np.array(
        [not costs.spec.config.can_cut_before(first + i) for i in range(count + 1)]
    )
    # For each border, the least error with which the parts so far can end there.
    least, choices = np.where(np.arange(count + 1), np.inf, 0.0), []
    for share in shares:
        errors = (parts - share) ** 8 + is_empty if share else np.where(is_empty, 0, np.inf)
        totals = least[:, None] + np.where(backwards | is_closed, np.inf, errors)
        least = totals.min(0)
        choices.append(totals.argmin(0))
    borders = [count]
    for starts in reversed(choices):
        borders.append(int(starts[borders[-1]]))
    return [_with_layers(shard, Span(first + a, first + b)) for a, b in pairwise(borders[::-1])]


def _with_layers(shard: Shard, layers: Span) -> Shard:
    has_last = layers and layers.stop == shard.layers.stop
    return replace(shard, layers=layers, vocab=shard.vocab if has_last else EMPTY)
