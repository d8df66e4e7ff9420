"""Times a miniature of a model, to learn how fast a node is before it holds the real one.

The miniature has a few of the model's layers, with random weights, and as much of its head. So it
meets the same overheads for each op, and compiles the pipelines that the model will need.
"""

import re
import statistics
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np
from msgspec.structs import replace

from dllama.graph.pools import PAGE_POSITIONS
from dllama.graph.shard import EMPTY, Shard
from dllama.graph.step import lone_step
from dllama.models.config import ModelConfig
from dllama.models.spec import ModelSpec
from dllama.node import machine, room
from dllama.node.devices import Devices
from dllama.node.loading import load_node
from dllama.node.node import Node
from dllama.plan.footprint import footprint
from dllama.plan.survey import Speed

_BYTES_PER_CORE, _CORES = 64 << 20, (4, 16)  # past the caches of nearly every CPU and GPU
_EMULATED_BYTES = 4 << 20  # a software GPU would take minutes over more
_PREFILL_ROWS = 32
_SECONDS, _WINDOWS = 0.1, 3


def miniature(devices: Devices, spec: ModelSpec) -> ModelSpec:
    cores = min(max(machine.usable_cores(), _CORES[0]), _CORES[1])
    budget = min(cores * _BYTES_PER_CORE, room.host_room(devices) // 4)
    if devices.options.max_memory is not None:
        budget = min(budget, (devices.options.max_memory - machine.resident_memory()) // 2)
    budget = min([budget, *(gpu.free_bytes // 2 for gpu in devices.gpus)])
    if any(gpu.kind == "software" for gpu in devices.gpus):
        budget = min(budget, _EMULATED_BYTES)
    spec = _from_first_mixture(replace(spec.unplanned(), context=PAGE_POSITIONS, sequences=1))
    spec = _narrowed(spec, spec.config, 1.0)
    config = spec.config
    fitting = len(config.layers) * max(budget, 1) / footprint(spec, spec.whole).weights
    layers = config.layers[: max(int(fitting), _first_mixture(config) + 1)]
    vocab = max(int(config.vocab * min(fitting, len(layers)) / len(config.layers)), 2)
    # Where the fewest layers are too much, they are made narrower.
    config = replace(config, layers=layers, vocab=vocab, tied_embeddings=False)
    return _narrowed(spec, config, min(fitting / len(layers), 1))


def _first_mixture(config: ModelConfig) -> int:
    return next((layer for layer, block, _ in config.sublayers if block.is_sparse), 0)


def _from_first_mixture(spec: ModelSpec) -> ModelSpec:
    """Drops leading dense layers. It begins with state: a step may skip what follows the last."""
    config = spec.config
    with_state = (layer for layer, block, _ in config.sublayers if block.pool)
    starts = (layer for layer in with_state if layer <= _first_mixture(config))
    if not (first := max(filter(config.can_cut_before, starts), default=0)):
        return spec

    def moved(name: str) -> str:
        """Those of the dropped layers get numbers below 0, which nothing asks for."""
        return re.sub(r"(?<=^blk\.)\d+", lambda number: str(int(number[0]) - first), name)

    amendments = tuple(replace(each, tensor=moved(each.tensor)) for each in config.amendments)
    config = replace(config, layers=config.layers[first:], amendments=amendments)
    return replace(spec, config=config, formats={moved(n): f for n, f in spec.formats.items()})


def _narrowed(spec: ModelSpec, config: ModelConfig, share: float) -> ModelSpec:
    layers = [tuple(b.narrowed(share, spec.grain) for b in layer) for layer in config.layers]
    config = replace(config, layers=tuple(layers))
    formats = {name: spec.formats[name] for name in config.tensors}
    return replace(spec, config=config, formats=formats, choosable=config.vocab)


def decode_seconds(devices: Devices, small: ModelSpec) -> float:
    """A miniature's step. The median: this is remembered, so a passing stall must not count."""
    with loaded(devices, small, small.whole) as node:
        return statistics.median(_step_times(node, small, 1))


def measure_speed(devices: Devices, spec: ModelSpec) -> Speed:
    """The middle window's mean: time that is lost steadily is real, but a passing stall is not."""
    small = miniature(devices, spec)
    cost = footprint(small, small.whole)
    with loaded(devices.with_long_rows(EMPTY), small, small.whole) as node:
        decode, prefill = (
            statistics.median(
                statistics.fmean(_step_times(node, small, rows, warm=turn > 0))
                for turn in range(_WINDOWS)
            )
            for rows in (1, _PREFILL_ROWS)
        )
    return Speed(cost.read_per_token / decode, _PREFILL_ROWS * cost.read_per_token / prefill)


@contextmanager
def loaded(devices: Devices, small: ModelSpec, shard: Shard) -> Iterator[Node]:
    from dllama.models.synthetic import random_checkpoint  # most starts time nothing

    checkpoint = random_checkpoint("probe", small.config, small.formats.__getitem__)
    with closing(devices.open_node(small, shard)) as node:
        load_node(node, checkpoint, lambda _: None)
        yield node


def _step_times(node: Node, small: ModelSpec, rows: int, warm: bool = False) -> list[float]:
    # Every row is wanted: the others would skip the last layer, which is much of a miniature.
    step = lone_step(small.pools, 0, rows)
    x = np.random.default_rng(0).standard_normal((rows, small.config.dim), np.float32)
    if not warm:
        node.run(step, x.copy())  # records and warms up
    times: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    while (started := time.perf_counter()) < deadline or not times:
        node.run(step, np.roll(x, len(times) + 1, 1))  # the same experts would stay in the caches
        times.append(time.perf_counter() - started)
    return times
