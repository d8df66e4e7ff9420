"""Turns a segment's ops into dispatches, and has each op pack the operand of a later one."""

from dataclasses import dataclass
from typing import Any

from dllama.backends.vulkan.commands import NONE
from dllama.backends.vulkan.gated_streams import with_fused_gates
from dllama.backends.vulkan.head import HeadResults
from dllama.backends.vulkan.memory import Region
from dllama.backends.vulkan.op_table import LOWERINGS
from dllama.backends.vulkan.products import Operand, Packing, plan_operand
from dllama.backends.vulkan.script import Script
from dllama.backends.vulkan.step_data import WANTED_COUNT_AT
from dllama.graph.graph import Graph, Segment
from dllama.graph.ops import Op
from dllama.graph.passes import is_needed_from, label, narrowing, written_buffers

_DIRECT_ROWS = 16  # up to here, kernels read the residual in the host's memory


@dataclass
class Ports:
    """Where the host puts a segment's inputs and finds its results."""

    inputs: list[Region]
    output: Region | None = None
    head: HeadResults | None = None
    read_at_once: bool = False  # only the first dispatches read the host's memory


def lower(script: Script, segment: Segment, sends_step: bool) -> Ports:
    graph, output, segment = script.graph, segment.output, with_fused_gates(script, segment)
    ports = Ports([_upload(script, segment, index) for index in range(len(segment.inputs))])
    ports.read_at_once = script.rows > _DIRECT_ROWS
    if sends_step:
        script.upload(script.step_region(on_host=True), script.step_region())
    if output:
        ports.output = script.memory.scratch("output", script.rows * graph.buffers[output], True)
        if not (output in segment.inputs or any(_reads(graph, op, output) for op in segment.ops)):
            script.placed[output] = ports.output

    every, narrowed = range(len(segment.ops)), narrowing(graph, segment)
    if narrowed and script.bucket.gathers:
        _lower_ops(script, segment, every[: narrowed.start])
        if script.bucket.wanted:
            _gather_wanted(script, narrowed.buffers)
            ports.head = _lower_ops(script, segment, every[narrowed.start :])
    else:
        ports.head = _lower_ops(script, segment, every)

    if output and ports.output and output not in script.placed:
        script.label = "output"
        buffers = {"source": script.buffer(output), "result": ports.output}
        script.run_on_columns("copy", script.rows, graph.buffers[output], buffers, list_at=NONE)
    return ports


def _upload(script: Script, segment: Segment, index: int) -> Region:
    name = segment.inputs[index]
    port = script.memory.scratch(f"input {index}", script.rows * script.graph.buffers[name], True)
    changes = name == segment.output or name in written_buffers(script.graph, segment.ops)
    if index == 0 and script.rows <= _DIRECT_ROWS and not changes:
        script.placed[name] = port
    else:
        script.upload(port, script.buffer(name), script.rows)
    return port


def _gather_wanted(script: Script, names: list[str]) -> None:
    sources = {name: script.buffer(name) for name in names}
    script.logits.clear()
    script.label, script.rows, script.count_at = "head", script.bucket.wanted, WANTED_COUNT_AT
    for name, source in sources.items():
        width = script.graph.buffers[name]
        script.placed[name] = script.memory.scratch(f"wanted {name}", script.rows * width)
        buffers = {"source": source, "result": script.placed[name]}
        script.run_on_columns("copy", script.rows, width, buffers, list_at=script.layout.wanted_at)


def _lower_ops(script: Script, segment: Segment, indices: range) -> HeadResults | None:
    """They all run on the same rows."""
    results = None
    latest: dict[str, dict[Packing, Operand]] = {}  # by buffer, while that stays as it is
    for index in indices:
        op: Any = segment.ops[index]
        own = []
        if operand := _operand(script, op):
            known = latest.setdefault(op.src, {})
            if operand.packing not in known or known[operand.packing].norm != operand.norm:
                known[operand.packing] = operand
            own.append(known[operand.packing])
        for name in written_buffers(script.graph, [op]):
            latest.pop(name, None)
            script.logits.pop(name, None)
        if then := _next_operand(script, segment, range(index, indices.stop)):
            latest[op.writes(script.graph)[0].buffer] = {then.packing: then}
        script.label = label(op)
        results = LOWERINGS[type(op)].dispatch(script, op, then, *own)
    return results


def _operand(script: Script, op: Any) -> Operand | None:
    choose = LOWERINGS[type(op)].packing
    if not choose or (packing := choose(script, op)) is None:
        return None
    norm, width = getattr(op, "norm", None), script.graph.buffers[op.src]
    name, source = f"{op.src} as {packing.name.lower()}", script.buffer(op.src)
    return plan_operand(script, name, source, script.rows, width, norm, packing)


def _next_operand(script: Script, segment: Segment, indices: range) -> Operand | None:
    """If the first op first writes a whole buffer, the first packed operand that is made of it."""
    graph, written = script.graph, segment.ops[indices[0]].writes(script.graph)
    if not written or written[0] != graph.whole(name := written[0].buffer):
        return None
    read_unpacked = False
    for index in indices[1:]:
        op: Any = segment.ops[index]
        changes = name in written_buffers(graph, [op])
        if not (changes or _reads(graph, op, name)):
            continue
        operand = _operand(script, op)
        if not operand or op.src != name or (changes and operand.packing == Packing.NONE):
            return None
        if operand.packing == Packing.NONE:
            read_unpacked = True
            continue
        needed = changes or read_unpacked or LOWERINGS[type(op)].reads_unpacked
        operand.sole_use = not (needed or is_needed_from(graph, segment, index + 1, name))
        return operand
    return None


def _reads(graph: Graph, op: Op, name: str) -> bool:
    return any(columns.buffer == name for columns in op.reads(graph))
