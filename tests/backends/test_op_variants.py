"""Holds every backend to the reference on what the ops do for only some families."""

import numpy as np
import pytest

from dllama.graph.formula import Columns, Spread, Vector, gelu, softplus
from dllama.graph.ops import Attend, Convolve, Experts, Head, HeadMatMul, Map, Rope, Route, Scan
from dllama.graph.pools import State
from support.graphs import PAGES, SLOTS, WINDOW_PAGES, Sketch, make_step, worst_row_error
from support.parity import ROW_COUNTS, TOLERANCE, converse, error, submit


def test_map_spreads_columns(pair):
    s, (first, second) = Sketch(), Columns("y", 0, 240).split(2)
    x, by_head, one = Columns("x", 0, 120), Columns("x", 121, 5), Columns("x", 120, 1)
    ops = [
        Map(first, softplus(x * 40 + Vector(s.vector(120))) * Spread(by_head, 24)),
        Map(second, gelu(x * 10) * Spread(one, 120)),
    ]
    programs = pair(s, ops, {"x": 126, "y": 240})
    for rows in ROW_COUNTS:
        assert error(programs, s.input(rows, 126)) < TOLERANCE["f32"]


@pytest.mark.parametrize(
    ("kind", "height", "columns", "passed", "activations"),
    [("f32", 21, 12, 6, "f32"), ("q8_0", 512, 128, 64, "q80"), ("q4_k", 128, 512, 0, "q80")],
)
def test_a_matrix_for_each_head(pair, kind, height, columns, passed, activations):
    s = Sketch()
    op = HeadMatMul("x", "y", s.matrix(kind, height, columns, experts=3), passed, column=32)
    widths = {"x": 3 * (columns + passed), "y": 3 * (height + passed) + 40}
    programs = pair(s, [op], widths, inputs=("x", "y"), activations=activations)
    for rows in ROW_COUNTS:
        x, y = (s.input(rows, width) for width in widths.values())
        assert error(programs, x, more=[y]) < TOLERANCE[activations]


def rope(pairs, **settings):
    return Rope(tuple(1e4 ** (-j / pairs) for j in range(pairs)), **settings)


ATTENTION = {
    "sinks in a window": (4, 2, 64, {"rope": rope(32), "sinks": True}),
    "no rope, growing queries": (4, 1, 32, {"rope": rope(0), "query_growth": (0.4, 50)}),
    "heads of 512": (4, 2, 512, {"rope": rope(256)}),
    "latent": (5, 1, 576, {"rope": rope(32, interleaved=True, offset=512), "latent": 512}),
    "small latent": (20, 1, 40, {"rope": rope(4, offset=32), "latent": 32}),
}
STEPS = {0: (0, 70)}, {0: (70, 1)}, {1: (0, 5), 0: (71, 66)}, {0: (137, 1), 1: (5, 1)}


@pytest.mark.parametrize("kv_type", ["f32", "f16", "q80"])
@pytest.mark.parametrize("case", ATTENTION)
def test_attention(pair, case, kv_type):
    s, (heads, kv_heads, size, settings) = Sketch(), ATTENTION[case]
    has_sinks = "sinks" in settings
    settings = settings | {
        "sinks": s.vector(heads, 3.0) if has_sinks else None,
        "state": State("cache", WINDOW_PAGES if has_sinks else PAGES),
    }
    op = Attend("x", "y", heads, kv_heads, size, heads // kv_heads, 0, scale=size**-0.5, **settings)
    widths = {"x": heads * size + op.state_values, "y": heads * op.value_dim}
    activations = "f32" if kv_type == "f32" else "q80"
    programs = pair(s, [op], widths, window=50, kv_type=kv_type, activations=activations)
    for runs in STEPS:
        step = make_step(runs, window=50)
        assert error(programs, s.input(len(step.positions), widths["x"]), step) < TOLERANCE[kv_type]


def test_attention_over_another_ops_cache(pair):
    s, shape = Sketch(), (4, 2, 32, 2, 0, rope(16), 0.2)
    state = State("cache", PAGES)
    ops = [
        Attend("x", "q", *shape, state=state),
        Attend("q", "y", *shape, q_norm=s.norm(32), state=state, stores=False),
    ]
    programs = pair(s, ops, {"x": 256, "q": 128, "y": 128}, kv_type="f32")
    for runs in STEPS:
        step = make_step(runs)
        assert error(programs, s.input(len(step.positions), 256), step) < TOLERANCE["f32"]


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("case", ["biased", "grouped", "scaled"])
def test_route(pair, case, exact):
    s, count = Sketch(), 512 if case == "scaled" else 24
    settings = {
        "biased": {"bias": s.vector(count)},
        "grouped": {"scoring": "sigmoid", "selection_bias": s.vector(count), "scale": 2.5}
        | {"groups": 4, "kept_groups": 2},
        "scaled": {"expert_scales": s.vector(count, 1.0)},
    }[case]
    width = 77 if case == "grouped" else 589  # of several stretches
    op = Route("x", "y", s.matrix("f32", count, width), s.norm(width), 5, True, exact, **settings)
    programs = pair(s, [op], {"x": width, "y": 10})
    for rows in ROW_COUNTS:
        submit(programs, make_step({0: (0, rows)}), s.input(rows, width))
        actual, expected = (program.collect() for program in programs)
        assert np.array_equal(actual[:, ::2], expected[:, ::2])
        assert worst_row_error(actual[:, 1::2], expected[:, 1::2]) < TOLERANCE["f32"]


@pytest.mark.parametrize("case", ["clamped with biases", "ungated"])
@pytest.mark.parametrize(("kind", "activations"), [("f32", "f32"), ("q4_0", "q80")])
def test_experts(pair, kind, activations, case):
    s, gated = Sketch(), case != "ungated"
    gate = s.matrix(kind, 96, 160, experts=4) if gated else None
    up, down = s.matrix(kind, 96, 160, experts=4), s.matrix(kind, 160, 96, experts=4)
    widths = {"gate_bias": 96, "up_bias": 96, "down_bias": 160} if gated else {}
    terms = {name: s.floats(4 * s.input(4, width)) for name, width in widths.items()}
    scaled = ("gate", "up", "down")[not gated :] if kind == "f32" else ()
    terms |= {f"{role}_scale": s.floats(s.rng.uniform(0.3, 2, 4)) for role in scaled}
    norm = s.norm(160) if gated else None
    op = Experts("x", "y", "routes", gate, up, down, "clamped", norm, 2, 1, 4, 5, **terms)
    buffers = {"x": 160, "y": 160, "routes": 4}
    programs = pair(s, [op], buffers, inputs=("x", "routes"), activations=activations)
    for rows in (*ROW_COUNTS, 300):
        routes = s.rng.uniform(0.1, 1, (rows, 4)).astype(np.float32)
        routes[:, ::2] = [s.rng.permutation(5)[:2] for _ in range(rows)]
        # Three roundings to int8 lie in a row.
        assert error(programs, s.input(rows, 160), more=[routes]) < TOLERANCE[activations] * 2


@pytest.mark.parametrize("taps", [2, 4])
def test_convolve(pair, taps):
    s, state = Sketch(), State("first", SLOTS)
    ops = [
        Convolve("x", "y", 77, s.floats(s.input(77, taps)), taps, start=3, state=state),
        Convolve(
            "x",
            "y",
            64,
            s.floats(s.input(64, taps)),
            taps,
            s.vector(64),
            80,
            77,
            state=State("second", SLOTS),
        ),
    ]
    converse(pair(s, ops, {"x": 150, "y": 141}), lambda rows: s.input(rows, 150))


@pytest.mark.parametrize("corrects", [False, True])
@pytest.mark.parametrize(
    ("heads", "group", "keys", "values"), [(4, 2, 128, 128), (6, 3, 16, 8), (2, 1, 128, 80)]
)
def test_scan_with_a_rate(pair, heads, group, keys, values, corrects):
    s, size = Sketch(), heads // group * keys
    q, k, v, decay = 0, size, 2 * size, 2 * size + heads * values
    more = {"rate": decay + heads, "corrects": corrects, "group": group}
    op = Scan("x", "y", heads, keys, values, q, k, v, decay, **more, state=State("state", SLOTS))
    widths = {"x": decay + 2 * heads, "y": heads * values}

    def make_input(rows):
        x = s.input(rows, widths["x"])
        x[:, q:v] = (x[:, q:v] + 1) * (2 * keys) ** -0.5  # about unit length; sums don't cancel
        x[:, decay:] = s.rng.uniform(0.3, 0.98, (rows, 2 * heads))
        return x

    converse(pair(s, [op], widths), make_input)


@pytest.mark.parametrize("count", [1, 8])
def test_a_capped_head(pair, count):
    s = Sketch()
    op = Head("x", s.matrix("f32", 3000, 64), s.norm(64), 3000, cap=2.0)
    programs = pair(s, [op], {"x": 64}, output=None)
    submit(programs, make_step({0: (0, 5)}, [1, 4], count), s.input(5, 64))
    found, expected = (program.collect_candidates() for program in programs)
    assert worst_row_error(*(program.logits() for program in programs)) < TOLERANCE["f32"]
    assert found.logits.max(1) == pytest.approx(expected.logits.max(1), abs=1e-5)
    assert count == 1 or found.log_sum == pytest.approx(expected.log_sum, abs=1e-4)
