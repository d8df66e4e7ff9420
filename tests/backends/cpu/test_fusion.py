"""Which ops share a job, and that sharing one changes no result."""

from contextlib import closing

import pytest

from dllama.backends.cpu.fusion import grain_of, jobs_of
from dllama.backends.cpu.library import constant
from dllama.backends.cpu.program import CpuProgram
from dllama.backends.reference import ReferenceProgram
from dllama.graph import formula, ops, pools
from dllama.graph.formula import Columns, Constant, Spread, Vector, relu, tanh
from dllama.graph.ops import Map, MatMul, Normalize, Shift
from dllama.graph.pools import State
from support.graphs import SLOTS, Sketch, make_step
from support.parity import TOLERANCE, error
from support.variants_cpu import TILED_FROM, TILED_SETS

X, G, H, Y = (Columns(name, 0, 64) for name in "xghy")
SHIFT = Shift("h", "g", 64, state=State("shift", SLOTS))
# A pair of buffers stands for a product. Then come the number of ops in each job.
CASES = {
    "independent products": (["xg", "xh", Map(Y, G * H)], [2, 1]),
    "a formula is applied in passing": (["xh", Map(H, relu(H) * H), "hy"], [1, 1]),
    "a handed input is still needed": (["xh", Map(H, tanh(H)), "hg", Map(Y, G + H)], [1, 1, 1]),
    "a chain of products": (["xh", "hg", "gh", "hy"], [1, 1, 1, 1]),
    "a handed product is alone": (["xh", "hy", "xg", "gh", Map(Y, Y + H)], [1, 1, 1, 1, 1]),
    "a product overwrites another's input": ([Map(H, X), "hg", "xh", Map(Y, G + H)], [1, 1, 1, 1]),
    "a product overwrites its own input": (["xx", Map(Y, X * 2)], [1, 1]),
    "a shift waits for its input": ([Map(H, X), SHIFT, Map(Y, G + H)], [1, 2]),
    "a shift's input stays": ([Map(H, X), SHIFT, Map(H, G + X), Map(Y, H * H)], [1, 1, 2]),
}


@pytest.mark.parametrize(("kind", "activations"), [("f32", "f32"), ("q8_0", "q80")])
@pytest.mark.parametrize("case", CASES)
def test_jobs(case, kind, activations):
    s, (work, sizes) = Sketch(), CASES[case]
    work = [MatMul(*op, (s.matrix(kind, 64, 64),)) if isinstance(op, str) else op for op in work]
    graph = s.graph(work, dict.fromkeys("xghy", 64), activations=activations)
    assert [len(job) for job in jobs_of(graph, graph.segments[0], range(len(work)))] == sizes
    with closing(s.load(CpuProgram(graph, 3))) as program:
        for rows in (1, 2, 5, 140):
            # Tiles do not round to int8, and along a chain the reference's own rounding adds up.
            tiled = program.threads.kernels.name in TILED_SETS and rows >= TILED_FROM
            judged = s.graph(work, graph.buffers, activations="f32" if tiled else activations)
            programs = program, s.load(ReferenceProgram(judged))
            assert error(programs, s.input(rows, 64)) < TOLERANCE[activations]


@pytest.mark.parametrize(("source", "grain"), [("x", 32), ("h", 0)])
def test_threads_share_a_lone_row_unless_they_spread_what_they_write(source, grain):
    s, x, h, y = Sketch(), Columns("x", 0, 200), Columns("h", 0, 200), Columns("y", 0, 1400)
    work = [Map(h, x * 2), Map(y, Spread(Columns(source, 0, 200), 7) * Vector(s.vector(1400)))]
    graph = s.graph(work, {"x": 200, "h": 200, "y": 1400})
    (job,) = jobs_of(graph, graph.segments[0], range(len(work)))
    assert grain_of(job) == grain
    with closing(s.load(CpuProgram(graph, 3))) as program:
        programs = program, s.load(ReferenceProgram(graph))
        assert error(programs, s.input(1, 200)) < TOLERANCE["f32"]


@pytest.mark.parametrize(("offset", "grain"), [(0, 96), (7, 0)])
def test_threads_share_a_lone_row_unless_ops_reach_a_value_by_different_columns(offset, grain):
    s, (x, g, y) = Sketch(), (Columns(name, 0, 1200) for name in "xgy")
    small, moved = Columns("small", 0, 40), Columns("h", offset, 1200)
    work = [
        Shift("x", "g", 1200, state=State("shift", SLOTS)),
        Map(Columns("h", 0, 1200), (g - x) * Vector(s.vector(1200)) + x),
        Map(Columns("h", 1200, 7), Constant(1.0)),
        Map(small, Constant(2.0)),
        Normalize(moved, y, 48, 1e-5, True, s.vector(1200, 1.0), s.vector(1200)),
    ]
    graph = s.graph(work, {"x": 1200, "g": 1200, "h": 1207, "y": 1200, "small": 40})
    (job,) = jobs_of(graph, graph.segments[0], range(len(work)))
    assert grain_of(job) == grain
    with closing(s.load(CpuProgram(graph, 7))) as program:
        programs = program, s.load(ReferenceProgram(graph))
        for start, rows in ((0, 1), (1, 2), (3, 1), (4, 9)):
            step = make_step({0: (start, rows)})
            assert error(programs, s.input(rows, 1200), step) < TOLERANCE["f32"]


def test_more_products_than_a_job_holds():
    s = Sketch()
    kinds = ["q4_0", "f16", "q8_0", "f32"] * 3
    work = [MatMul("x", "y", (s.matrix(k, 40, 64),), column=40 * i) for i, k in enumerate(kinds)]
    graph = s.graph(work, {"x": 64, "y": 480}, activations="q80")
    with closing(s.load(CpuProgram(graph, 3))) as program:
        programs = program, s.load(ReferenceProgram(graph))
        for rows in (1, 140):
            assert error(programs, s.input(rows, 64)) < TOLERANCE["q80"]


def test_the_core_has_room_for_what_a_graph_may_ask():
    for module, names in (
        (formula, "MAX_SOURCES MAX_VECTORS MAX_CONSTANTS MAX_TERMS MAX_DEPTH"),
        (ops, "MAX_HEAD_DIM"),
        (pools, "PAGE_POSITIONS"),
    ):
        for name in names.split():
            assert constant(name) == getattr(module, name)
