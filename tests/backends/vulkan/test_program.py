"""What the Vulkan backend promises beyond the parity suite, on the best device at hand."""

from contextlib import closing

import numpy as np
import pytest
from msgspec.structs import replace

from dllama.backends.reference import ReferenceProgram
from dllama.backends.vulkan import validation
from dllama.errors import DllamaError
from dllama.graph.formula import Columns, relu
from dllama.graph.ops import Attend, Experts, GatedMatMul, Head, Map, MatMul, Rope, Scan, Shift
from dllama.graph.pools import NO_ID, State
from dllama.models.spec import ModelSpec
from dllama.models.stack import build_shard
from dllama.models.synthetic import SHAPES, random_checkpoint
from support.graphs import PAGES, SLOTS, WINDOW_PAGES, Sketch, make_step, worst_row_error
from support.parity import error
from support.variants_vulkan import (
    TIERS,
    assert_nothing_invalid,
    backend_module,
    validated_program,
)

commands, op_table, tuning, waves = map(backend_module, ("commands", "op_table", "tuning", "waves"))
pytestmark = pytest.mark.usefixtures("gpu")

EXACT, ROUNDED = 2e-5, 4e-2  # in f32; after three roundings to int8 in a row
WAITING = {"vkQueueSubmit", "vkGetFenceStatus", "vkWaitForFences", "vkResetFences"}
LARGE_GPU = {"modest": False, "cores": 132}


def feed_forward(kind="q4_0", dim=64, hidden=96, activations="f32", normed=True):
    s = Sketch()
    gate, up = s.matrix(kind, hidden, dim), s.matrix(kind, hidden, dim)
    ops = [
        GatedMatMul("x", "h", gate, up, "silu", s.norm(dim) if normed else None),
        MatMul("h", "x", (s.matrix(kind, dim, hidden),), accumulate=True),
    ]
    return s, s.graph(ops, {"x": dim, "h": hidden}, "x", activations=activations)


def decoder(vocab=96):
    """Attention and a head."""
    s, rope = Sketch(), Rope(tuple(1e4 ** (-j / 16) for j in range(16)), False, 1.0)
    shape = {"heads": 2, "kv_heads": 1, "head_dim": 32, "group": 2, "group_offset": 0}
    ops = [
        MatMul("x", "qkv", (s.matrix("q4_0", 128, 64),), norm=s.norm(64)),
        Attend("qkv", "heads", rope=rope, scale=32**-0.5, state=State("cache", PAGES), **shape),
        MatMul("heads", "x", (s.matrix("q4_0", 64, 64),), accumulate=True),
        Head("x", s.matrix("q4_0", vocab, 64), s.norm(64), vocab),
    ]
    return s, s.graph(ops, {"x": 64, "qkv": 128, "heads": 64}, None, kv_type="f32")


def output_error(programs, x):
    for program in programs:
        program.begin(make_step({0: (0, len(x))}))
        program.submit(0, x)
    return worst_row_error(*(program.collect() for program in programs))


def logits_error(programs, s, start, rows, wanted=1):
    step, x = make_step({0: (start, rows)}, range(rows - wanted, rows)), s.input(rows, 64)
    for program in programs:
        program.begin(step)
        program.submit(0, x)
    found, _ = (program.collect_candidates() for program in programs)
    logits, expected = (program.logits() for program in programs)
    assert found.ids[:, 0].tolist() == logits.argmax(1).tolist()
    return worst_row_error(logits, expected)


def test_logits_that_a_reply_keeps_asking_for_come_with_each_step(pair):
    s, graph = decoder()
    programs, sent = pair(s, graph), []
    for position in range(12):
        assert logits_error(programs, s, position, 1) < EXACT
        sent.append(programs[0]._bucket.sends_logits)
    assert not sent[0] and sent[-2:] == [True, True]


def test_a_profile_counts_each_step_once_though_nothing_is_collected(pair):
    s, graph = decoder()
    program, _ = pair(s, graph)
    assert program.profile(True) == {}
    program.begin(make_step({0: (0, 3)}))
    program.submit(0, s.input(3, 64))
    assert sum(program.profile(True).values()) > 0
    assert program.profile(False) == {}


def test_validation_catches_a_dropped_barrier(pair, monkeypatch):
    if not validation.active:
        pytest.skip("the Vulkan validation layer is not installed")
    s, graph = feed_forward()
    programs, barrier = pair(s, graph), commands._barrier
    monkeypatch.setattr(
        commands, "_barrier", lambda *a: a[-1] is commands._BETWEEN_SHADERS or barrier(*a)
    )
    output_error(programs, s.input(1, 64))
    with pytest.raises(AssertionError, match=r"READ.AFTER.WRITE"):
        assert_nothing_invalid()


def test_weights_logits_and_keys_above_the_binding_limit_are_chunked(pair, dispatches):
    s, graph = decoder(vocab=3000)
    programs = pair(s, graph, binding_limit=32 << 10)
    for start, rows, wanted in ((0, 200, 1), (200, 4, 4), (204, 1, 1)):
        assert logits_error(programs, s, start, rows, wanted) < EXACT
    for name in ("weights", "cache"):
        sizes = [d.buffers[name].size for d in dispatches if name in d.buffers]
        assert max(sizes) <= 32 << 10
    assert max(d.buffers["result"].size for d in dispatches if d.label == "head") <= 32 << 10


def test_a_matrix_too_wide_to_chunk_is_refused():
    with pytest.raises(DllamaError, match="64 columns is too wide"):
        validated_program("portable", feed_forward()[1], binding_limit=1024)


def test_dispatches_above_the_group_limit_are_chunked(pair, dispatches):
    s, graph = feed_forward(hidden=1024)
    programs = pair(s, graph, group_limit=8)
    assert output_error(programs, s.input(1, 64)) < EXACT
    assert [d.groups[1] for d in dispatches if d.label == "gatedmatmul"][-4:] == [8] * 4
    with pytest.raises(DllamaError, match="needs 16 workgroups"):
        output_error(programs, s.input(16, 64))


def test_a_token_allocates_and_records_nothing(pair, calls):
    s, graph = decoder()
    programs = pair(s, graph)
    for start, rows in ((0, 51), *((position, 1) for position in range(51, 61))):
        logits_error(programs, s, start, rows)
    calls.clear()
    for position in range(61, 71):  # into a new page
        assert logits_error(programs, s, position, 1) < EXACT
    assert calls.keys() <= WAITING
    assert calls["vkQueueSubmit"] == 10  # the logits come with the step, while they are asked for
    assert logits_error(programs, s, 71, 3, wanted=2) < EXACT
    for _ in range(10):
        programs[0].begin(make_step({0: (74, 1)}, [0]))
    calls.clear()
    assert logits_error(programs, s, 74, 1) < EXACT
    assert calls["vkQueueSubmit"] == 2


def test_buffers_grow_and_are_then_reused(pair, calls):
    s, graph = decoder()
    programs, allocations = pair(s, graph), []
    for rows in (1, 60, 1, 3, 60, 30):
        calls.clear()
        assert logits_error(programs, s, 0, rows, wanted=rows) < EXACT
        allocations.append(calls["vkAllocateMemory"])
    assert min(allocations[:2]) > 0
    assert allocations[2:] == [0] * 4


def test_closing_frees_every_buffer_and_recording(calls):
    s, graph = decoder()
    with closing(s.load(validated_program("portable", graph))) as program:
        for rows in (1, 60):
            logits_error([program, s.load(ReferenceProgram(graph))], s, 0, rows)
    assert calls["vkAllocateMemory"] > 0
    assert not program._memory._buffers
    assert calls["vkCreateCommandPool"] == calls["vkDestroyCommandPool"]


def test_a_long_prefill_goes_in_bounded_submissions(pair, dispatches, calls):
    s, graph = decoder(vocab=3000)
    programs, limit = pair(s, graph, work_limit=8 << 20), 8 << 20
    logits_error(programs, s, 0, 1)
    calls.clear()
    assert logits_error(programs, s, 0, 256, wanted=256) < EXACT
    assert max(d.operations for d in dispatches) <= limit
    products = 2 * 256 * 64 * (128 + 64 + 3000)
    assert calls["vkQueueSubmit"] > products / limit


def test_a_prompts_next_step_is_written_once_the_last_one_has_read_its_own(pair, monkeypatch):
    """The steps meet a larger pool, larger buffers, and rows that are read where they lie."""
    s, graph = decoder()
    programs, start, overlapped = pair(s, graph, work_limit=1 << 16), 0, []
    runner, awaited = programs[0]._runner, []
    wait, writer = runner._await, backend_module("step_data").StepWriter
    write, written_after = writer.write, []
    monkeypatch.setattr(runner, "_await", lambda *a: awaited.append(a[0]) or wait(*a))
    monkeypatch.setattr(writer, "write", lambda *a: written_after.append(awaited[:]) or write(*a))
    for rows in (64, 64, 64, 16, 16, 128, 512, 512, 64):
        step, x = make_step({0: (start, rows)}), s.input(rows, 64)
        for program in programs:
            program.begin(step)
            overlapped += [runner._in_flight > 0] if program is programs[0] else []
            program.submit(0, x)
        awaited.clear()
        start += rows
    assert logits_error(programs, s, start, 1) < EXACT
    assert overlapped[:5] == [False, True, True, True, False]
    assert written_after[1:5] == [[runner._first_fence]] * 3 + [[runner._fence]]


@pytest.mark.parametrize("tier", TIERS)
def test_activations_above_the_f16_range_pass_between_products(pair, tier):
    s, graph = feed_forward(activations="q80", normed=False)
    programs = pair(s, graph, tier)
    for rows in (1, 16):
        assert output_error(programs, 1e3 * s.input(rows, 64)) < ROUNDED
        assert np.abs(programs[0].collect()).max() > 65504


@pytest.mark.parametrize(
    ("tier", "kind", "rows"),
    [("dot", "q4_0", 1), ("dot", "q4_0", 8), ("dot", "q4_k", 1), ("portable", "q8_0", 3)],
)
@pytest.mark.slow
def test_the_matvec_shapes_of_a_large_gpu(pair, tier, kind, rows):
    s, graph = feed_forward(kind, 256, 2304, "q80" if tier == "dot" else "f32")
    found = output_error(pair(s, graph, tier, **LARGE_GPU), s.input(rows, 256))
    assert found < (ROUNDED if tier == "dot" else EXACT)


def test_the_scan_shapes_of_a_large_gpu(pair):
    s, fields = (
        Sketch(),
        dict(zip(("q", "k", "v", "decay", "a", "b"), range(0, 384, 64), strict=True)),
    )
    op = Scan("x", "y", 1, 64, 64, **fields, bonus=s.vector(64), state=State("state", SLOTS))
    programs = pair(s, s.graph([op], {"x": 384, "y": 128}), **LARGE_GPU)
    for runs in ({0: (0, 37), 1: (0, 16)}, {1: (16, 1), 0: (37, 1)}):
        step = make_step(runs)
        x = 0.05 * s.input(len(step.positions), 384) + np.repeat(
            np.float32([1, 1, 1, 0.7, 0, 0]), 64
        )
        assert error(programs, x, step) < EXACT


def test_slots_and_page_tables_of_two_widths_share_a_step(pair):
    s, shape = Sketch(), {"heads": 1, "kv_heads": 1, "head_dim": 16, "group": 1, "group_offset": 0}
    shape |= {"rope": Rope((1.0, 0.1)), "scale": 0.25}
    x, y, z = Columns("x", 0, 48), Columns("y", 0, 16), Columns("z", 0, 16)
    ops = [
        Shift("x", "before", 48, state=State("shift", SLOTS)),
        Map(x, x + Columns("before", 0, 48)),
        Attend("x", "y", state=State("all", PAGES), **shape),
        Attend("x", "z", state=State("recent", WINDOW_PAGES), **shape),
        Map(y, y + z),
    ]
    programs = pair(s, s.graph(ops, {"x": 48, "before": 48, "y": 16, "z": 16}, kv_type="f32"))
    for runs in ({0: (0, 70), 1: (0, 3)}, {1: (3, 1), 0: (70, 1)}):
        step = make_step(runs)
        wider = np.pad(step.tables[WINDOW_PAGES], ((0, 0), (0, 2)), constant_values=NO_ID)
        step.tables = step.tables[PAGES], wider, step.tables[SLOTS]
        assert error(programs, s.input(len(step.positions), 48), step) < EXACT


@pytest.mark.parametrize("rows", [1, 20])
def test_routes_that_name_no_expert_add_nothing(pair, rows):
    s, ids = Sketch(), [3, np.nan, np.inf, -1, 2.5, 1e20, 4, 1]
    matrices = (s.matrix("f32", 32, 32, experts=2) for _ in range(3))
    op = Experts("x", "y", "routes", *matrices, "silu", s.norm(32), 8, first=2, held=2, total=16)
    programs = pair(s, s.graph([op], {"x": 32, "y": 32, "routes": 16}, inputs=("x", "routes")))
    routes = np.tile(np.float32([[expert, 0.5] for expert in ids]).ravel(), (rows, 1))
    assert error(programs, s.input(rows, 32), more=[routes]) < EXACT


def test_every_matmul_tile_that_fits_the_device(pair, monkeypatch, dispatches):
    s, graph = feed_forward(dim=224, hidden=416, activations="q80")
    fitting = tuning.Tuning.matmul_tiles
    tiles = fitting(pair(s, graph, "matrix")[0]._tuning, gated=False)
    assert tiles
    for tile in tiles:

        def only_this(self, gated, tile=tile):
            return [tile] if tile in fitting(self, gated) else fitting(self, gated)

        monkeypatch.setattr(tuning.Tuning, "matmul_tiles", only_this)
        x = s.input(2 * tile.batch - 3, 224)
        assert output_error(pair(s, graph, "matrix"), x) < ROUNDED, tile
        assert any(tile._asdict().items() <= set(d.kernel.constants) for d in dispatches)


def test_an_op_without_a_lowering_is_named(monkeypatch):
    monkeypatch.delitem(op_table.LOWERINGS, GatedMatMul)
    with pytest.raises(DllamaError, match=r"vulkan:\d.* cannot run the op GatedMatMul"):
        validated_program("portable", feed_forward()[1])


@pytest.mark.parametrize("read_again", [False, True])
@pytest.mark.parametrize("tier", TIERS)
def test_a_map_packs_the_operand_of_a_product(pair, dispatches, tier, read_again):
    s, x, h, y = Sketch(), *(Columns(name, 0, 64) for name in "xhy")
    ops = [Map(h, relu(x) * x), MatMul("h", "y", (s.matrix("q4_0", 64, 64),))]
    ops += [Map(y, y + h)] * read_again
    programs = pair(s, s.graph(ops, dict.fromkeys("xhy", 64), activations="q80"), tier)
    for rows in (1, 16):
        assert output_error(programs, s.input(rows, 64)) < ROUNDED
    packs = [d for d in dispatches if d.kernel.shader.startswith("pack")]
    assert len(packs) == (tier == "matrix" and read_again)


def test_a_product_may_overwrite_its_own_source(pair):
    s = Sketch()
    ops = [MatMul("x", "x", (s.matrix("f32", 96, 96),), accumulate=True) for _ in range(3)]
    assert output_error(pair(s, s.graph(ops, {"x": 96}, "x")), s.input(1, 96)) < EXACT


def test_the_small_ops_of_a_decoded_rwkv_layer_run_side_by_side():
    def wave_count(layers):
        shape = SHAPES["rwkv7-1.5b"]
        config = replace(shape, dim=256, vocab=256, layers=shape.layers[:layers])
        formats = random_checkpoint("rwkv", config, "q4_0").formats
        spec = ModelSpec(config, formats, 64, config.vocab, "q80")
        graph = build_shard(spec, spec.whole).graph
        with closing(validated_program("portable", graph, integer_dot=True)) as program:
            program.begin(make_step({0: (0, 1)}, [0], of_pools=spec.pools))
            script = program._script()
            backend_module("lowering").lower(script, graph.segments[0], sends_step=True)
        return waves.in_waves(script.dispatches)[-1][0]

    assert wave_count(3) - wave_count(2) <= 17
