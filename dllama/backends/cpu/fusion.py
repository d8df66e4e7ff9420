"""Groups a segment's ops into jobs. The threads wait for one another only between two jobs."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from dllama.backends.cpu.library import constant
from dllama.graph.formula import Columns
from dllama.graph.graph import Graph, Segment
from dllama.graph.ops import Add, Experts, GatedMatMul, Map, MatMul, Normalize, Op, Shift, Stateful
from dllama.graph.passes import is_needed_from

_BY_ROWS = Add, Map, Normalize, Shift  # those of native/by_rows.c
_PRODUCTS = MatMul, GatedMatMul
_LEAST_GRAIN = 32  # two cache lines


@dataclass
class Fused:
    """An op, and what a product does in passing."""

    op: Op
    reads: tuple[Columns, ...]
    writes: tuple[Columns, ...]
    stop: int  # the index of the segment's next op
    then: Map | None = None  # applied to the result before it is stored
    hands_over: bool = False  # the result skips its buffer, and is rounded for the next product
    is_handed: bool = False


Job = list[Fused]


def jobs_of(graph: Graph, segment: Segment, indices: range) -> list[Job]:
    fused = list(_with_formulas(graph, segment, indices))
    for first, second in pairwise(fused):
        first.hands_over = second.is_handed = _can_hand_over(graph, segment, first, second)
    jobs: list[Job] = []
    for each in fused:
        if jobs and (_joins_rows(jobs[-1], each) or _joins_products(jobs[-1], each)):
            jobs[-1].append(each)
        else:
            jobs.append([each])
    return jobs


def can_send(graph: Graph, last: Fused, output: str) -> bool:
    """Whether the op can write the segment's output straight to an outbox."""
    packs = _is_plain_product(last.op) or isinstance(last.op, Experts)
    return packs and last.writes == (graph.whole(output),)


def grain_of(job: Job) -> int:
    """The columns on whose multiples threads may share a row of the job; 0 if they may not.

    They cut columns of one width alike, so a value stays with its thread unless two ops reach it
    through different columns.
    """
    if not isinstance(job[0].op, _BY_ROWS) or any(isinstance(each.op, Add) for each in job):
        return 0
    written = {columns for each in job for columns in each.writes}
    touched = written.union(*(each.reads for each in job))
    if any(_overlap(touched - {columns}, (columns,)) for columns in written):
        return 0
    maps = (each.op.postfix for each in job if isinstance(each.op, Map))
    spread = (c for m in maps for c, times in zip(m.sources, m.repeats, strict=True) if times > 1)
    if _overlap(spread, tuple(written)):
        return 0
    grain = math.lcm(_LEAST_GRAIN, *(e.op.group for e in job if isinstance(e.op, Normalize)))
    return grain if any(columns.width > grain for columns in written) else 0


def _is_plain_product(op: Op) -> bool:
    return isinstance(op, MatMul) and len(op.weights) == 1 and not op.accumulate


def _with_formulas(graph: Graph, segment: Segment, indices: range) -> Iterator[Fused]:
    last: Fused | None = None
    for index in indices:
        op = segment.ops[index]
        if last and isinstance(op, Map) and _only_transforms(op, last):
            last.then, last.stop = op, index + 1
            continue
        if last:
            yield last
        last = Fused(op, op.reads(graph), op.writes(graph), index + 1)
    if last:
        yield last


def _only_transforms(op: Map, product: Fused) -> bool:
    in_place = op.postfix.sources == product.writes == (op.dst,) and not op.vectors
    return in_place and _is_plain_product(product.op) and not product.then


def _can_hand_over(graph: Graph, segment: Segment, first: Fused, second: Fused) -> bool:
    taker = second.op
    return (
        (isinstance(first.op, GatedMatMul) or _is_plain_product(first.op))
        and not first.is_handed  # there is one place for what is handed over
        and isinstance(taker, MatMul)
        and first.writes == (graph.whole(taker.src),)
        and not (taker.norm or len(taker.weights) > 1 or taker.dst == taker.src)
        and not is_needed_from(graph, segment, second.stop, taker.src)
    )


def _overlap(some: Iterable[Columns], others: tuple[Columns, ...]) -> bool:
    return any(
        a.buffer == b.buffer and a.start < b.start + b.width and b.start < a.start + a.width
        for a in some
        for b in others
    )


def _joins_rows(job: Job, new: Fused) -> bool:
    """A stateful op reads other rows than its own, so nothing in its job may write those."""

    def spoils(writer: Fused, reader: Fused) -> bool:
        return isinstance(reader.op, Stateful) and _overlap(writer.writes, reader.reads)

    if not (isinstance(job[0].op, _BY_ROWS) and isinstance(new.op, _BY_ROWS)):
        return False
    return not any(spoils(old, new) or spoils(new, old) for old in job)


def _joins_products(job: Job, new: Fused) -> bool:
    if not (isinstance(job[0].op, _PRODUCTS) and isinstance(new.op, _PRODUCTS)):
        return False
    if job[0].is_handed or len(job) == constant("max_together"):
        return False
    return not any(
        _overlap(old.writes, new.reads + new.writes) or _overlap(old.reads, new.writes)
        for old in job
    )
