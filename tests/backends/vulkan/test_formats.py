"""Weight formats on Vulkan: their size, a large GPU's kernel shapes, and their smallest scales."""

import numpy as np
import pytest

from dllama.graph.ops import Attend, GatedMatMul, MatMul, Rope
from dllama.graph.pools import State
from dllama.graph.weight_formats import FORMATS
from dllama.models.synthetic import random_rows
from support.graphs import PAGES, Sketch
from support.parity import TOLERANCE, error
from support.subnormals import flushing_shaders
from support.variants_vulkan import TIERS, backend_module

pipelines = backend_module("pipelines")
QUANTIZED = [name for name, block in FORMATS.items() if block.quantized]


def slow_but(kinds, *quick):
    return [pytest.param(kind, marks=[pytest.mark.slow] * (kind not in quick)) for kind in kinds]


@pytest.fixture
def flushing_driver(monkeypatch, tmp_path):
    pipelines.manifest()
    monkeypatch.setattr(pipelines, "SPIRV", flushing_shaders(pipelines.SPIRV, tmp_path))


def test_weights_are_no_larger_than_in_the_file_but_for_the_grids(pair):
    s = Sketch()
    graph = s.graph(
        [MatMul("x", "y", (s.matrix(kind, 256, 2048),)) for kind in QUANTIZED],
        {"x": 2048, "y": 256},
    )
    stored = sum(weight.nbytes for weight in graph.weights.values())
    assert 0 <= pair(s, graph)[0].weight_bytes - stored < 40_000


@pytest.mark.parametrize("kind", slow_but(QUANTIZED, "nvfp4", "iq3_s"))
def test_the_kernel_shapes_of_a_large_gpu(pair, kind):
    s, width = Sketch(), 3 * max(FORMATS[kind].block_values, 64)
    op = GatedMatMul("x", "y", s.matrix(kind, 70, width), s.matrix(kind, 70, width), "silu", None)
    graph = s.graph([op], {"x": width, "y": 70}, activations="q80")
    programs = pair(s, graph, "dot", modest=False, cores=132)
    for rows in (1, 4):
        x = s.rng.integers(-127, 128, (rows, width)).astype(np.float32)
        x[:, ::32] = 127  # so that rounding to int8 is exact, and no device meets a tie
        assert error(programs, x / 64) < 1e-3


@pytest.mark.parametrize("tier", TIERS, ids="vulkan-{}".format)
@pytest.mark.parametrize("kind", slow_but(QUANTIZED, "q6_k", "q8_0"))
def test_small_weights_survive_a_driver_that_flushes_subnormals(pair, flushing_driver, kind, tier):
    """At this size, the formats with the most levels have subnormal scales."""
    s = Sketch()
    name = s.add(kind, 256, [random_rows(s.rng, kind, 64, 256, 0.003)])
    graph = s.graph([MatMul("x", "y", (name,))], {"x": 256, "y": 64}, activations="q80")
    rows = 16 if tier == "matrix" else 1
    assert error(pair(s, graph, tier), s.input(rows, 256)) < TOLERANCE["q80"]


def test_small_values_in_the_int8_cache_survive_it_too(pair, flushing_driver):
    s, rope = Sketch(), Rope(tuple(1e4 ** (-j / 32) for j in range(32)))
    op = Attend("x", "y", 1, 1, 64, 1, 0, rope, 0.1, state=State("kv", PAGES))
    programs = pair(s, s.graph([op], {"x": 192, "y": 64}, kv_type="q80"))
    assert error(programs, 0.002 * s.input(5, 192)) < TOLERANCE["q80"]
