"""Segments that run in place, on some rows of a step and the caller's buffers."""

from contextlib import closing

import numpy as np
import pytest

from dllama.backends.cpu.library import supported_kernels
from dllama.backends.cpu.program import CpuProgram
from dllama.backends.cpu.wire import Outbox, WireFormat
from dllama.errors import DllamaError
from dllama.graph.formula import Columns
from dllama.graph.micro_batches import with_carries
from dllama.graph.ops import Attend, Experts, Head, Map, MatMul, Rope, Scan, Shift
from dllama.graph.pools import State
from support.graphs import PAGES, SLOTS, Sketch, make_step, worst_row_error


def assert_sends_its_output(program, inputs, wire, row_counts):
    rows, expected, found = sum(row_counts), Outbox(wire, row_counts), Outbox(wire, row_counts)
    program.begin(make_step({0: (0, rows)}))
    program.bind(slice(0, rows), inputs, found)(0)
    program.submit(0, *inputs.values())
    expected.fill(program.collect())
    assert found.messages == expected.messages != Outbox(wire, row_counts).messages
    with pytest.raises(DllamaError):
        program.bind(slice(0, rows), inputs, Outbox(WireFormat("q80", 32, b""), [rows]))(0)


@pytest.mark.parametrize("isa", supported_kernels())
@pytest.mark.parametrize(("kind", "width"), [("q80", 160), ("f16", 160), ("q80", 150)])
@pytest.mark.parametrize("row_counts", [[1], [50, 45, 45]])
@pytest.mark.parametrize("biased", [False, True])  # with a bias, it is packed afterwards
def test_an_outbox_gets_what_the_output_would(isa, kind, width, row_counts, biased):
    s, rows, wire = Sketch(), sum(row_counts), WireFormat(kind, width, b"h")
    op = MatMul("x", "y", (s.matrix("q4_0", width, 64),), (s.vector(width),) * biased)
    graph = s.graph([op], {"x": 64, "y": width}, activations="q80")
    with closing(s.load(CpuProgram(graph, 3, isa))) as program:
        assert_sends_its_output(program, {"x": s.input(rows, 64)}, wire, row_counts)


@pytest.mark.parametrize("kind", ["q80", "f16", "f32"])
@pytest.mark.parametrize("row_counts", [[1], [5, 4], [100, 110, 90]])  # the last are in bands
@pytest.mark.parametrize("ops", [1, 2])
def test_an_outbox_gets_what_experts_add_up_to(kind, row_counts, ops):
    s, rows, width = Sketch(), sum(row_counts), 1056

    def experts(first):
        shapes = (32, width), (32, width), (width, 32)
        matrices = [s.matrix("q4_0", *shape, experts=3) for shape in shapes]
        held = {"first": first, "held": 3, "total": 6, "accumulate": first > 0}
        return Experts("x", "y", "routes", *matrices, "silu", None, 4, **held)

    inputs = {"x": s.input(rows, width), "routes": s.input(rows, 8)}
    inputs["routes"][:, ::2] = s.rng.integers([3, 6, 6, 6], size=(rows, 4))
    buffers = {"x": width, "y": width, "routes": 8}
    graph = s.graph([*map(experts, [0, 3][:ops])], buffers, inputs=(*inputs,), activations="q80")
    with closing(s.load(CpuProgram(graph, 1))) as program:
        assert_sends_its_output(program, inputs, WireFormat(kind, width, b"h"), row_counts)
        assert [op.sends for op in program._segments[0].ops] == [False] * (ops - 1) + [True, False]


def test_micro_batches_in_turn_equal_the_whole_step():
    s, rope = Sketch(), Rope((1.0, 0.1, 0.01))
    decay = Columns("shifted", 96, 32)
    ops = [
        Attend("x", "heads", 4, 1, 32, 4, 0, rope, 0.1, state=State("kv", PAGES)),
        Shift("heads", "shifted", 128, state=State("shift", SLOTS)),
        Map(decay, decay * 0.1 + 0.5),
        Scan("shifted", "y", 2, 16, 16, 0, 32, 64, 96, state=State("scan", SLOTS)),
    ]
    graph = s.graph(ops, {"x": 192, "heads": 128, "shifted": 128, "y": 32})
    step, cuts = make_step({0: (0, 70), 1: (0, 30)}), [slice(0, 9), slice(9, 80), slice(80, 100)]
    x, y = s.input(100, 192), np.zeros((100, 32), np.float32)
    with closing(CpuProgram(graph, 2)) as program:
        program.begin(with_carries(step, graph.pools, cuts))
        for run in [program.bind(rows, {"x": x[rows], "y": y[rows], "other": x}) for rows in cuts]:
            run(0)
        program.begin(step)
        program.submit(0, x)
        assert worst_row_error(y + 1, program.collect() + 1) < 1e-6


def test_a_bound_head_leaves_its_logits_and_candidates():
    s = Sketch()
    graph = s.graph([Head("x", s.matrix("f32", 90, 32), None, 90)], {"x": 32}, output=None)
    x = s.input(5, 32)
    with closing(s.load(CpuProgram(graph, 2))) as program:
        program.begin(make_step({0: (0, 5)}, [1, 4]))
        program.bind(slice(0, 5), {"x": x.copy()})(0)
        logits, best = program.logits().copy(), program.collect_candidates().ids[:, 0].tolist()
        program.submit(0, x)
        assert np.array_equal(logits, program.logits()) and best == logits.argmax(1).tolist()
