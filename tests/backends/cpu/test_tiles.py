"""Products in matrix tiles, whose factors are bf16."""

from contextlib import closing

import numpy as np
import pytest

from dllama.backends.cpu.program import CpuProgram
from dllama.graph.ops import Attend, Experts, GatedMatMul, MatMul, Rope
from dllama.graph.pools import State
from dllama.graph.weight_formats import FORMATS, dequantize
from support.graphs import (
    PAGES,
    WINDOW_PAGES,
    Sketch,
    make_step,
    with_extreme_codes,
    worst_row_error,
)
from support.parity import error
from support.variants_cpu import TILED_FROM, TILED_SETS, forced

QUANTIZED = [name for name, block in FORMATS.items() if block.quantized]


@pytest.fixture(params=TILED_SETS, autouse=True)
def instruction_set(request):
    with forced(request.param):
        yield


def run(program, *inputs):
    program.begin(make_step({0: (0, len(inputs[0]))}))
    program.submit(0, *inputs)
    return program.collect().copy()


def to_bf16(x):
    bits = x.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def product(s, name, threads=2):
    weight = s.weights[name]
    buffers = {"x": len(weight.columns), "y": len(weight.rows)}
    graph = s.graph([MatMul("x", "y", (name,))], buffers, activations="q80")
    return closing(s.load(CpuProgram(graph, threads)))


@pytest.mark.parametrize("kind", QUANTIZED)
def test_weights_are_rounded_to_bf16_without_bias_and_then_multiplied_exactly(kind):
    s = Sketch()
    name = with_extreme_codes(s, kind, 200, 256)
    weights, x = dequantize(s.raw[name][0], kind).astype(np.float64), s.input(37, 256)
    with product(s, name) as program:
        rounded = run(program, np.eye(256, dtype=np.float32)).T
        assert worst_row_error(run(program, x), to_bf16(x) @ rounded.T.astype(np.float64)) < 2e-6
    assert np.array_equal(rounded, to_bf16(rounded))
    # A bf16 step is up to 2^-7 of a value. An offset adds 2^-9 of the step between two codes.
    allowed = 2**-7 * abs(weights) + 2**-9 * abs(weights[4:]).max()
    assert (abs(rounded - weights) <= allowed).all()
    assert abs((rounded * weights)[4:].sum() / (weights**2)[4:].sum() - 1) < 1e-3


@pytest.mark.parametrize(
    ("rows", "columns", "tokens"),
    [(33, 32, TILED_FROM), (70, 4640, 49), (1100, 64, 150), (130, 1312, 300)],
)
def test_every_cut_of_a_product_covers_it_once(rows, columns, tokens):
    """Small whole numbers lose nothing, so one term too many or too few shows."""
    s = Sketch()
    name = s.matrix("q8_0", rows, columns)
    blocks = s.raw[name][0].reshape(rows, -1, 34)
    blocks[..., :2] = np.float16([1]).view(np.uint8)
    blocks[..., 2:] = s.rng.choice(np.int8([-3, -2, 2, 5]), blocks[..., 2:].shape).view(np.uint8)
    x = s.rng.integers(-200, 200, (tokens, columns)).astype(np.float32)
    with product(s, name) as program:
        assert np.array_equal(run(program, x), x @ dequantize(s.raw[name][0], "q8_0").T)


def test_fewer_rows_are_rounded_to_int8_as_a_lone_row_is():
    s = Sketch()
    with product(s, s.matrix("q4_0", 40, 64)) as program:
        x = s.input(TILED_FROM, 64)
        alone = np.vstack([run(program, row[None]) for row in x])
        assert np.array_equal(run(program, x[:-1]), alone[:-1])
        assert not np.array_equal(run(program, x), alone)


def test_large_batches_give_the_same_bits_for_any_threads_and_size():
    s = Sketch()
    gate, up = s.matrix("q4_0", 768, 256), s.matrix("q4_k", 768, 256)
    ops = [
        GatedMatMul("x", "h", gate, up, "silu", s.norm(256)),
        MatMul("h", "y", (s.matrix("q6_k", 99, 768),), (s.vector(99),)),
    ]
    graph = s.graph(ops, {"x": 256, "h": 768, "y": 99}, activations="q80")
    x, results = s.input(270, 256), []
    for threads, batch in ((1, 270), (7, 270), (2, 27), (3, 135)):
        with closing(s.load(CpuProgram(graph, threads))) as program:
            results.append(np.vstack([run(program, rows) for rows in np.split(x, 270 // batch)]))
    assert all(np.array_equal(result, results[0]) for result in results[1:])


@pytest.mark.parametrize("width", [96, 4000])  # results so wide are mixed in bands
def test_an_experts_rows_do_not_leak_into_the_tiles_of_its_neighbours(width):
    s, counts = Sketch(), (1, 150, 0, 17, 40)
    matrices = [s.matrix("q4_0", rows, 96, experts=5) for rows in (96, 96, width)]
    op = Experts("x", "y", "routes", *matrices, "silu", s.norm(96), 1, first=0, held=5, total=5)
    buffers = {"x": 96, "y": width, "routes": 2}
    graph = s.graph([op], buffers, inputs=("x", "routes"), activations="q80")
    experts, x = np.repeat(np.arange(5), counts), s.input(sum(counts), 96)
    x[1] = np.nan
    routes = np.float32([experts, np.ones(len(x))]).T.copy()
    with closing(s.load(CpuProgram(graph, 3))) as program:
        mixed = run(program, x, routes)
        for expert in (0, 1, 3, 4):
            alone = run(program, x, np.tile(np.float32([expert, 1]), (len(x), 1)))
            own = experts == expert
            assert np.array_equal(mixed[own], alone[own], equal_nan=True)
    assert np.isnan(mixed).any(axis=1).nonzero()[0].tolist() == [1]


ATTENTION = {  # heads, KV heads, their size, and other settings
    "grouped": (8, 2, 128, {}),
    "ungrouped, in a window": (2, 2, 64, {"state": State("cache", WINDOW_PAGES), "cap": 9.0}),
    "more heads than a block": (70, 1, 32, {}),
    "latent": (5, 1, 168, {"latent": 160}),
}


@pytest.mark.parametrize("kv_type", ["f16", "q80"])
@pytest.mark.parametrize("case", ATTENTION)
def test_attention_in_tiles_keeps_sixteen_bits(case, kv_type):
    s, (heads, kv_heads, size, settings) = Sketch(), ATTENTION[case]
    shape = heads, kv_heads, size, heads // kv_heads, 0
    op = Attend(
        "x", "y", *shape, Rope(()), size**-0.5, **{"state": State("cache", PAGES)} | settings
    )
    widths = {"x": heads * size + op.state_values, "y": heads * op.value_dim}
    graphs = [
        s.graph([op], widths, window=50, kv_type=kv_type, activations=kind)
        for kind in ("q80", "f32")
    ]
    with closing(CpuProgram(graphs[0], 3)) as tiled, closing(CpuProgram(graphs[1], 3)) as plain:
        for runs in ({0: (0, 131)}, {1: (0, 9), 0: (131, 33)}, {0: (164, TILED_FROM - 1)}):
            step = make_step(runs, window=50)
            found = error((tiled, plain), s.input(len(step.positions), widths["x"]), step)
            assert 0 < found < 1e-4 if len(step.positions) >= TILED_FROM else found == 0
