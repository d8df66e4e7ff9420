"""Times a few layers of random weights, to learn how fast a node is before it holds a model."""

import statistics
import time
from contextlib import closing

import numpy as np
from msgspec.structs import replace

from dllama.formats.synthetic import SHAPES, random_checkpoint
from dllama.graph.shard import EMPTY
from dllama.graph.step import PAGE_POSITIONS, Step
from dllama.models.decoder import ModelSpec
from dllama.node.devices import Devices
from dllama.node.loading import load_node
from dllama.node.node import Node
from dllama.plan.choose import Speed
from dllama.plan.cut import whole_model

_LAYERS = 4  # 137 MB: past the caches of nearly every CPU and GPU
_SECONDS = 0.15


def measure_speed(devices: Devices) -> Speed:
    # A software GPU is only ever used on request, and would take minutes over the full probe.
    emulated = any(gpu.kind == "software" for gpu in devices.gpus)
    config = replace(SHAPES["1b"], layers=_LAYERS)
    if emulated:
        config = replace(config, layers=1, dim=256, hidden=1024, heads=4, kv_heads=4)
    checkpoint = random_checkpoint("probe", config, "q4_0")
    formats = {name: tensor.format for name, tensor in checkpoint.tensors.items()}
    spec = ModelSpec(config, formats, PAGE_POSITIONS, config.vocab, "q80")
    with closing(devices.open_node(spec, replace(whole_model(spec), vocab=EMPTY))) as node:
        load_node(node, checkpoint, lambda _: None)
        decode, prefill = (rows / _step_seconds(node, rows, config.dim) for rows in (1, 32))
        return Speed(decode * node.weight_bytes, prefill * node.weight_bytes)


def _step_seconds(node: Node, rows: int, dim: int) -> float:
    positions, page = np.arange(rows, dtype=np.int32), np.zeros((1, 1), np.int32)
    step = Step(positions, positions * 0, page, page, positions[:0], np.zeros(0, np.float32))
    x = np.random.default_rng(0).standard_normal((rows, dim), np.float32)
    node.run(step, x.copy())  # records and warms up
    times: list[float] = []
    while sum(times) < _SECONDS:
        started = time.perf_counter()
        node.run(step, x.copy())
        times.append(time.perf_counter() - started)
    return statistics.fmean(times)  # not the median: time lost to other programs is real
