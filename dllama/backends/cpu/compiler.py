"""Turns a graph's segments into arrays of the C core's ops."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from dllama.backends.cpu.fusion import Fused, Job, can_send, grain_of, jobs_of
from dllama.backends.cpu.library import Fields, Native, constant, new
from dllama.backends.cpu.lowerings import formula, lower, native_op
from dllama.backends.cpu.resources import LOGITS, Resources
from dllama.backends.cpu.threads import read_ahead_bytes
from dllama.graph.arrays import Floats
from dllama.graph.graph import Segment
from dllama.graph.ops import Head
from dllama.graph.passes import label, narrowing

_Labelled = tuple[str, Fields]


@dataclass(frozen=True)
class NativeSegment:
    ops: Native
    labels: list[str]  # each op's kind of work, for profiles
    inputs: list[Floats]
    output: Floats  # the logits, where the segment ends in a Head


def compile_segments(r: Resources) -> list[NativeSegment]:
    segments = [_compile(r, segment) for segment in r.graph.segments]
    for segment, following in zip(segments, segments[1:] + segments[:1], strict=True):
        ahead = segment.ops[len(segment.ops) - 1].read_ahead
        ahead.products = [*islice(_opening_products(following.ops), len(ahead.products))]
    return segments


def aim_at_router(segment: NativeSegment, routing: NativeSegment) -> None:
    """Unless the segment has something to read ahead already."""
    ahead = segment.ops[len(segment.ops) - 1].read_ahead
    for index, op in enumerate(routing.ops):
        if op.kind == constant("op_route") and not ahead.products[0]:
            ahead.products[0] = routing.ops + index


def _compile(r: Resources, segment: Segment) -> NativeSegment:
    labelled = _to_output(r, segment, segment.output) if segment.output else _to_head(r, segment)
    ahead = native_op("read_ahead", read_ahead={"cache_bytes": read_ahead_bytes()})
    labels, ops = zip(*labelled, (labelled[-1][0], ahead), strict=True)
    inputs = [r.buffers[name] for name in segment.inputs]
    return NativeSegment(new("Op[]", ops), [*labels], inputs, r.buffers[segment.output or LOGITS])


def _to_output(r: Resources, segment: Segment, output: str) -> list[_Labelled]:
    jobs = jobs_of(r.graph, segment, range(len(segment.ops)))
    labelled = _lower_jobs(r, jobs)
    last_label, last = labelled[-1]
    if can_send(r.graph, jobs[-1][-1], output):
        last["sends"] = True
        return labelled
    return [*labelled, (last_label, native_op("send", src=r.whole(output)))]


def _to_head(r: Resources, segment: Segment) -> list[_Labelled]:
    narrowed, head = narrowing(r.graph, segment), segment.ops[-1]
    assert narrowed and isinstance(head, Head)
    start, live = narrowed
    before = _lower_jobs(r, jobs_of(r.graph, segment, range(start)))
    keeps = [("head", native_op("keep_wanted", src=r.whole(name))) for name in live]
    after = _lower_jobs(r, jobs_of(r.graph, segment, range(start, len(segment.ops))))
    logits = r.whole(LOGITS)
    select = native_op(
        "candidates", src=logits, choosable=min(max(head.choosable, 0), logits["width"])
    )
    return [*before, *_together(keeps), *after, ("candidates", select)]


def _lower_jobs(r: Resources, jobs: list[Job]) -> list[_Labelled]:
    labelled: list[_Labelled] = []
    for job in jobs:
        lowered = [(label(fused.op), _lower_fused(r, fused)) for fused in job]
        lowered[0][1]["grain"] = grain_of(job)
        labelled += _together(lowered)
    return labelled


def _together(job: list[_Labelled]) -> list[_Labelled]:
    """A job is timed as a whole, under its first label."""
    first_label, first = job[0]
    first["companions"] = len(job) - 1
    return [(first_label, fields) for _, fields in job]


def _lower_fused(r: Resources, fused: Fused) -> Fields:
    fields = lower(r, fused.op)
    if fused.then:
        fields["matmul"]["then"] = formula(fused.then.postfix)
    if fused.hands_over or fused.is_handed:
        fields["matmul"] |= {"hands_over": fused.hands_over, "is_handed": fused.is_handed}
    return fields


def _opening_products(ops: Native) -> Iterator[Native]:
    """The first jobs that stream much memory, while it is known beforehand what they will read."""
    unforeseeable, index = {constant("op_attend"), constant("op_route"), constant("op_experts")}, 0
    while index < len(ops) and (op := ops[index]).kind not in unforeseeable:
        if op.kind == constant("op_matmul"):
            yield ops + index
            unforeseeable.discard(constant("op_attend"))  # what follows is fetched in spare time
        index += 1 + op.companions
