"""Times a miniature's prompt where its weights live, and on a GPU that borrows those in RAM."""

import dataclasses
import statistics
import time

import numpy as np
from msgspec.structs import replace

from dllama.errors import DllamaError
from dllama.graph.arrays import Floats
from dllama.graph.shard import EMPTY, Span
from dllama.graph.step import USUAL_STEP_ROWS, lone_step
from dllama.models.spec import ModelSpec
from dllama.node import probe
from dllama.node.devices import Devices
from dllama.node.node import Node
from dllama.plan.borrowing import PromptRates
from dllama.plan.costs import Costs, total
from dllama.plan.placement import Placement

_FEW_ROWS, _CPU_ROWS, _MANY_ROWS = 32, 128, USUAL_STEP_ROWS
_RUNS = 3
_FAULT = 0.3  # rounding moves the median row by a few percent, and a fault by all that is lent


def prompt_rates(devices: Devices, small: ModelSpec, of_experts: bool) -> PromptRates:
    """With only the experts in RAM, or everything: then the GPU also waits for the CPU's state.

    Raises a DllamaError if the GPU cannot borrow, or then computes something else.
    """
    small = replace(small, context=_MANY_ROWS, long_rows=_MANY_ROWS)
    shard = replace(small.whole, vocab=EMPTY)
    lending = devices.placed(Placement(0.0, of_experts))
    lending = lending.with_long_rows(Span(_FEW_ROWS, _MANY_ROWS + 1), demanded=True)
    shape = _MANY_ROWS, small.config.residual_width
    x = np.random.default_rng(0).normal(0, 0.125, shape).astype(np.float32)
    with probe.loaded(lending, small, shard) as node:
        usual, expected = _timed(node, small, x[:_CPU_ROWS], wanted=True)
        few, _ = _timed(node, small, x[:_FEW_ROWS], wanted=False)
        many, found = _timed(node, small, x, wanted=False)
    sizes = [np.linalg.norm(y[:_CPU_ROWS] - expected, axis=1) for y in (found, x)]
    if not (error := np.median(sizes[0] / sizes[1])) < _FAULT:
        raise DllamaError(f"with borrowed weights, {devices.gpus[0].name} is off by {error:.0%}")
    lent, own = (total(Costs(small).blocks(part)) for part in lending.shards(small, shard))
    row = max(many - few, 0) / (_MANY_ROWS - _FEW_ROWS)
    gpu = row / (lent.read + own.read)
    return PromptRates(
        cpu=max(usual - _CPU_ROWS * gpu * own.read, usual / 2) / _CPU_ROWS / lent.read,
        gpu=gpu,
        upload=max(few - _FEW_ROWS * row, few / 2) / lent.held,
    )


def _timed(node: Node, small: ModelSpec, x: Floats, wanted: bool) -> tuple[float, Floats]:
    """A step with wanted rows runs where its weights live. The first run records and warms up."""
    step, times = lone_step(small.pools, 0, len(x)), []
    if not wanted:
        step = dataclasses.replace(step, wanted=step.wanted[:0], temperatures=step.temperatures[:0])
    for _ in range(1 + _RUNS):
        started = time.perf_counter()
        result = node.run(step, x.copy())
        times.append(time.perf_counter() - started)
    assert isinstance(result, np.ndarray)
    return statistics.median(times[1:]), result.copy()
