"""Dispatches gated feed-forwards, and mixtures of them."""

from dataclasses import replace

from dllama.backends.vulkan.memory import Region, ceil_div
from dllama.backends.vulkan.pipelines import kernel
from dllama.backends.vulkan.products import (
    Choices,
    Mode,
    Operand,
    Packing,
    Product,
    Routing,
    choose_packing,
    hand_over,
    multiply,
    plan_operand,
)
from dllama.backends.vulkan.script import Script
from dllama.backends.vulkan.tuning import power_above
from dllama.graph.ops import Experts, GatedMatMul, Router


def gate_and_up(
    script: Script,
    op: GatedMatMul | Experts,
    operand: Operand,
    result: Region,
    then: Operand | None,
    choices: Choices | None = None,
) -> None:
    script.label = "gate+up"
    first, *separate_up = script.weights.gated(op.gate, op.up)
    product = Product(first, operand, result, first.channels, choices=choices, then=then)
    product.arguments["gelu"] = op.activation == "gelu_tanh"
    if separate_up:
        multiply(script, replace(product, then=None))
        product = replace(product, matrix=separate_up[0], mode=Mode.GATE_BY_RESULT)
    multiply(script, product)


def rows_per_expert(script: Script, op: Experts) -> int:
    return power_above(ceil_div(script.rows * op.active, script.graph.weights[op.gate].experts))


def routes(script: Script, op: Experts, on_host: bool = False) -> Region:
    """[rows, active, (expert, weight)]."""
    return script.memory.scratch("routes", 2 * script.rows * op.active, on_host)


def mixture(script: Script, op: Experts, operand: Operand, then: Operand | None) -> None:
    script.label = "route"
    if op.router:
        _route(script, op, op.router, operand)
    (down,) = script.weights.stacked(op.down)
    choices, rows = _group(script, op, operand.packing), script.rows * op.active
    hidden = script.memory.scratch("expert channels", rows * down.columns)
    packing = choose_packing(script, [down], rows_per_expert(script, op))
    middle = plan_operand(script, "expert operand", hidden, rows, down.columns, None, packing)
    gate_and_up(script, op, operand, hidden, middle, choices)

    script.label = "down"
    outputs = script.memory.scratch("expert outputs", rows * down.channels)
    multiply(script, Product(down, middle, outputs, down.channels, choices=choices))
    buffers, arguments = hand_over(script, then)
    buffers |= {"source": outputs, "routes": routes(script, op), "result": script.buffer(op.dst)}
    arguments |= {"choices": op.active, "accumulate": op.accumulate}
    script.run_on_columns("mix", script.rows, down.channels, buffers, **arguments)


def _route(script: Script, op: Experts, router: Router, operand: Operand) -> None:
    (matrix,) = script.weights.stacked(router.weight)
    if operand.packing != Packing.FLOAT:  # rounding would flip near ties
        source, rows, width = operand.source, operand.rows, operand.width
        operand = plan_operand(
            script, "router operand", source, rows, width, op.norm, Packing.FLOAT
        )
    scores = script.memory.scratch("router scores", script.rows * matrix.channels)
    multiply(script, Product(matrix, operand, scores, matrix.channels))
    script.run(
        kernel("route", script.tuning.threads),
        (script.rows, 1, 1),
        {"source": scores, "routes": routes(script, op)},
        experts=matrix.channels,
        choices=op.active,
        normalized=router.normalize,
    )


def _group(script: Script, op: Experts, packing: Packing) -> Choices:
    tuning, total, usual = script.tuning, script.rows * op.active, rows_per_expert(script, op)
    if usual == 1:
        return Choices(Routing.ONE_CHOICE, routes(script, op), 1, total, op.active)
    batch, experts = tuning.matvec_batch(usual), script.graph.weights[op.gate].experts
    if packing == Packing.HALF:
        batch = max(tile.batch for tile in tuning.matmul_tiles(True) if tile.batch <= usual)
    batches = total // batch + experts
    groups = script.memory.scratch("expert batches", 3 * batches + total)
    script.run(
        kernel("group", tuning.threads),
        (1, 1, 1),
        {"routes": routes(script, op), "result": groups},
        count_at=script.count_at,
        experts=experts,
        choices=op.active,
        batch=batch,
        batches=batches,
    )
    return Choices(Routing.GROUPED, groups, batch, batches, op.active)
