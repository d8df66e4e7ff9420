"""A router whose f32 values all fit bf16 is held so, and nothing else changes."""

from contextlib import closing

import numpy as np
import pytest

from dllama.backends.cpu.library import supported_kernels
from dllama.backends.cpu.program import CpuProgram
from dllama.backends.program import PIECE_ROWS
from dllama.graph.ops import MatMul, Route
from dllama.graph.weight_formats import FORMATS
from support.graphs import Sketch, make_step

EXPERTS, WIDTH = PIECE_ROWS + 6, 300  # two pieces, and part of a strip and of a stretch


def bf16_values(sketch):
    values = sketch.input(EXPERTS, WIDTH) * np.float32(WIDTH**-0.5)
    return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)


def routing(sketch, values, exact=False):
    router, bias = sketch.floats(values), sketch.vector(EXPERTS)
    op = Route("x", "y", router, sketch.norm(WIDTH), 4, False, exact, bias=bias)
    return sketch.graph([op], {"x": WIDTH, "y": 8}), sketch.weights[router]


def run(program, x):
    program.begin(make_step({0: (0, len(x))}))
    program.submit(0, x)
    return program.collect().copy()


def is_narrow(program, weight):
    return program.weights.routers[weight].matrix.format == FORMATS["bf16"].ggml_id


@pytest.mark.parametrize("isa", supported_kernels())
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("rows", [1, 4, 23])
def test_routes_keep_their_bits(isa, exact, rows):
    s = Sketch()
    (graph, weight), x = routing(s, bf16_values(s), exact), s.input(rows, WIDTH)
    with closing(s.load(CpuProgram(graph, 2, isa))) as program:
        assert is_narrow(program, weight)
        narrow = run(program, x)
        program.weights.lend(weight)
        assert not is_narrow(program, weight)
        assert np.array_equal(narrow, run(program, x))


@pytest.mark.parametrize("isa", supported_kernels())
def test_rows_that_one_node_routes_alone_get_the_usual_product(isa):
    def routes(exact, alone):
        s = Sketch()
        (graph, _), x = routing(s, bf16_values(s), exact), s.input(23, WIDTH)
        buffers = {"x": x, "y": np.zeros((len(x), 8), np.float32)}
        with closing(s.load(CpuProgram(graph, 2, isa))) as program:
            program.begin(make_step({0: (0, len(x))}))
            program.bind(slice(None), buffers, alone=alone)(0)
        return buffers["y"]

    usual = routes(exact=False, alone=False)
    assert np.array_equal(routes(exact=True, alone=True), usual)
    assert not np.array_equal(routes(exact=True, alone=False), usual)


@pytest.mark.parametrize("expert", [0, EXPERTS - 1])
def test_one_finer_value_in_any_piece_keeps_it_wide(expert):
    s = Sketch()
    values = bf16_values(s)
    values.view(np.uint32)[expert, -1] |= 1
    graph, weight = routing(s, values)
    with closing(s.load(CpuProgram(graph, 1))) as program:
        assert not is_narrow(program, weight)
        held = program.weights.repack("f32", values.view(np.uint8))
        assert np.array_equal(program.weights.lend(weight)[: len(held)], held)


@pytest.mark.parametrize("lends_first", [False, True])
def test_a_borrower_finds_f32(lends_first):
    s = Sketch()
    values = bf16_values(s)
    graph, weight = routing(s, values)
    with closing(CpuProgram(graph, 1)) as program:
        early = program.weights.lend(weight) if lends_first else None
        s.load(program)
        lent = program.weights.lend(weight) if early is None else early
        held = program.weights.repack("f32", values.view(np.uint8))
        assert np.array_equal(lent[: len(held)], held)


def test_a_product_that_shares_the_matrix_finds_f32():
    s = Sketch()
    values, x = bf16_values(s), s.input(2, WIDTH)
    router = s.floats(values)
    ops = [Route("x", "routes", router, None, 4, False), MatMul("x", "y", (router,))]
    graph = s.graph(ops, {"x": WIDTH, "routes": 8, "y": EXPERTS})
    with closing(s.load(CpuProgram(graph, 1))) as program:
        assert np.allclose(run(program, x), x @ values.T, atol=1e-5)
