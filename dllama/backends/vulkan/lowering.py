"""Turns a segment's ops into dispatches."""

from dataclasses import dataclass

from dllama.backends.vulkan import attention, feed_forward
from dllama.backends.vulkan.commands import NONE
from dllama.backends.vulkan.head import HeadResults, head
from dllama.backends.vulkan.memory import Region
from dllama.backends.vulkan.pipelines import kernel
from dllama.backends.vulkan.products import (
    Mode,
    Operand,
    Product,
    choose_packing,
    multiply,
    plan_operand,
)
from dllama.backends.vulkan.script import Script
from dllama.backends.vulkan.step_data import WANTED_COUNT_AT
from dllama.graph.ops import Add, Attend, Experts, GatedMatMul, Head, MatMul, Op, Segment

_DIRECT_ROWS = 16  # up to here, kernels read the host's memory in place


@dataclass
class Ports:
    """Where the host puts a segment's inputs and finds its results."""

    input: Region
    routes: Region | None = None
    output: Region | None = None
    head: HeadResults | None = None


def lower(script: Script, segment: Segment, sends_step: bool) -> Ports:
    ops, widths = segment.ops, script.graph.buffers
    ports = _upload(script, segment, sends_step)
    if segment.output:
        ports.output = script.memory.scratch("output", script.rows * widths[segment.output], True)
        if _only_stored(ops, segment.output):
            script.placed[segment.output] = ports.output

    narrows_at = _first_op_for_wanted_rows(ops) if isinstance(ops[-1], Head) else None
    operand = None
    for index, op in enumerate(ops):
        if index == narrows_at and not script.bucket.wanted:
            return ports
        if index == narrows_at and script.bucket.gathers:
            _gather_wanted(script, ops[index:])
        operand = operand or _plan_operand(script, ops, index)
        gathers_next = index + 1 == narrows_at and script.bucket.gathers
        then = None
        if not (isinstance(op, Head) or gathers_next or index + 1 == len(ops)):
            then = _plan_operand(script, ops, index + 1) if ops[index + 1].src == op.dst else None
        script.label = _label(ops, index)
        ports.head = _lower_op(script, op, operand, then)
        operand = then

    if segment.output and ports.output and segment.output not in script.placed:
        script.label = "output"
        buffers = {"source": script.buffer(segment.output), "result": ports.output}
        script.run_on_columns("copy", script.rows, widths[segment.output], buffers, list_at=NONE)
    return ports


def _upload(script: Script, segment: Segment, sends_step: bool) -> Ports:
    words = script.rows * script.graph.buffers[segment.input]
    ports = Ports(script.memory.scratch("input", words, on_host=True))
    written = {op.dst for op in segment.ops if not isinstance(op, Head)}
    if script.rows <= _DIRECT_ROWS and segment.input not in written | {segment.output}:
        script.placed[segment.input] = ports.input
    else:
        script.upload(ports.input, script.buffer(segment.input), script.rows)
    if sends_step:
        script.upload(script.step_region(on_host=True), script.step_region())
    for op in segment.ops:
        if isinstance(op, Experts) and not op.router and not ports.routes:
            ports.routes = feed_forward.routes(script, op, on_host=True)
            script.upload(ports.routes, feed_forward.routes(script, op))
    return ports


def _only_stored(ops: tuple[Op, ...], name: str) -> bool:
    """Whether the last op writes the buffer, and nothing reads it."""
    last = ops[-1]
    stores = isinstance(last, MatMul | Experts) and last.dst == name and not last.accumulate
    return stores and all(op.src != name for op in ops)


def _first_op_for_wanted_rows(ops: tuple[Op, ...]) -> int:
    needs_all = [
        index
        for index, op in enumerate(ops)
        if isinstance(op, Attend) or (isinstance(op, Experts) and not op.router)
    ]
    return max(needs_all, default=-1) + 1


def _gather_wanted(script: Script, rest: tuple[Op, ...]) -> None:
    needed: dict[str, None] = {}
    for op in reversed(rest):
        if isinstance(op, Add) or (isinstance(op, MatMul | Experts) and op.accumulate):
            needed[op.dst] = None
        elif not isinstance(op, Head):
            needed.pop(op.dst, None)
        needed[op.src] = None
    sources = {name: script.buffer(name) for name in needed}
    script.label, script.rows, script.count_at = "head", script.bucket.wanted, WANTED_COUNT_AT
    for name, source in sources.items():
        width = script.graph.buffers[name]
        script.placed[name] = script.memory.scratch(f"wanted {name}", script.rows * width)
        buffers = {"source": source, "result": script.placed[name]}
        script.run_on_columns("copy", script.rows, width, buffers, list_at=script.layout.wanted_at)


def _plan_operand(script: Script, ops: tuple[Op, ...], index: int) -> Operand | None:
    op, weights, rows = ops[index], script.weights, script.rows
    match op:
        case MatMul():
            matrices = weights.stacked(*op.weights)
        case GatedMatMul():
            matrices = weights.gated(op.gate, op.up)
        case Experts():
            matrices, rows = weights.gated(op.gate, op.up), feed_forward.rows_per_expert(script, op)
        case Head():
            matrices = weights.stacked(op.weight)
        case _:
            return None
    packing, width = choose_packing(script, matrices, rows), script.graph.buffers[op.src]
    # An op reads one operand while it writes the next.
    name = f"operand {index % 2}"
    return plan_operand(script, name, script.buffer(op.src), script.rows, width, op.norm, packing)


def _label(ops: tuple[Op, ...], index: int) -> str:
    op, before = ops[index], ops[index - 1] if index else None
    if isinstance(op, MatMul):
        if isinstance(before, Attend | GatedMatMul):
            return "out" if isinstance(before, Attend) else "down"
        return "qkv"
    return {Attend: "attention", Head: "head"}.get(type(op), "add")


def _lower_op(
    script: Script, op: Op, operand: Operand | None, then: Operand | None
) -> HeadResults | None:
    match op:
        case Attend():
            attention.attend(script, op, then)
        case Add():
            _add(script, op)
        case MatMul() if operand:
            _matmul(script, op, operand, then)
        case GatedMatMul() if operand:
            feed_forward.gate_and_up(script, op, operand, script.buffer(op.dst), then)
        case Experts() if operand:
            feed_forward.mixture(script, op, operand, then)
        case Head() if operand:
            return head(script, op, operand)
    return None


def _matmul(script: Script, op: MatMul, operand: Operand, then: Operand | None) -> None:
    matrices, column = script.weights.stacked(*op.weights), 0
    for matrix in matrices:
        product = Product(
            matrix,
            operand,
            script.buffer(op.dst),
            script.graph.buffers[op.dst],
            column,
            mode=Mode.ACCUMULATE if op.accumulate else Mode.STORE,
            then=then if len(matrices) == 1 else None,
            arguments={"bias": script.weights.vector(*op.biases)} if op.biases else {},
        )
        multiply(script, product)
        column += matrix.channels


def _add(script: Script, op: Add) -> None:
    script.run(
        kernel("add", script.tuning.threads),
        (script.rows, 1, 1),
        {"source": script.buffer(op.src), "result": script.buffer(op.dst)},
        width=script.graph.buffers[op.dst],
        bias=script.weights.vector(op.bias) if op.bias else NONE,
        norm=script.norm_at(op.norm),
        eps=op.norm.eps if op.norm else 0,
    )
