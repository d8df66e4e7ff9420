"""What each CPU instruction set promises beyond parity with the reference."""

import hashlib
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from dllama.backends.cpu import host
from dllama.backends.cpu.program import CpuProgram
from dllama.backends.reference import ReferenceProgram
from dllama.errors import DllamaError
from dllama.graph.formula import Columns, exp, gelu, relu, sigmoid, softplus, tanh
from dllama.graph.ops import (
    Add,
    Attend,
    Convolve,
    Experts,
    GatedMatMul,
    Head,
    Map,
    MatMul,
    Norm,
    Normalize,
    Rope,
    Route,
    Scan,
    Shift,
)
from dllama.graph.pools import PAGE_POSITIONS, State
from dllama.graph.weight_formats import FORMATS, dequantize
from dllama.models.spec import ModelSpec
from dllama.models.synthetic import random_checkpoint, random_rows
from support.graphs import PAGES, SLOTS, Sketch, make_step, with_extreme_codes, worst_row_error
from support.parity import TOLERANCE, error
from support.shapes import SHAPES
from support.tiny_models import embedded, loaded
from support.variants_cpu import INSTRUCTION_SETS, TILED_SETS, forced

QUANTIZED = [name for name, block in FORMATS.items() if block.quantized]


# A set with tiles is another set but for its large batches, whose promises are in test_tiles.py.
@pytest.fixture(params=[name for name in INSTRUCTION_SETS if name not in TILED_SETS], autouse=True)
def instruction_set(request):
    with forced(request.param):
        yield


def run(program, x, step=None):
    program.begin(step or make_step({0: (0, len(x))}))
    program.submit(0, x)
    return program.collect().copy()


def attention(heads, kv_heads, head_dim, src="x", dst="y"):
    rope = Rope(tuple(1e4 ** (-2 * j / head_dim) for j in range(head_dim // 2)))
    shape = heads, kv_heads, head_dim, heads // kv_heads, 0
    return Attend(src, dst, *shape, rope, 0.1, state=State("kv", PAGES))


@pytest.mark.parametrize("kind", FORMATS)
def test_dequantize_agrees_with_gguf(kind):
    columns = max(FORMATS[kind].block_values, 7) * 3
    raw = random_rows(np.random.default_rng(0), kind, 13, columns, 1.0)
    # To the bit: the nodes of a cluster each unpack the embeddings, and must agree.
    assert np.array_equal(host.dequantize(raw, kind), dequantize(raw, kind))


@pytest.mark.parametrize("kind", QUANTIZED)
def test_dequantize_agrees_with_gguf_on_any_bytes(kind):
    """Enough of them to reach each row of a grid, and subnormal and infinite scales."""
    raw = np.random.default_rng(0).integers(0, 256, (2048, FORMATS[kind].block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        expected = dequantize(raw, kind)
    assert np.array_equal(host.dequantize(raw, kind), expected, equal_nan=True)


@pytest.mark.parametrize("kind", FORMATS)
def test_repacked_weights_are_no_larger_than_the_file(kind):
    s = Sketch()
    graph = s.graph([MatMul("x", "y", (s.matrix(kind, 192, 512),))], {"x": 512, "y": 192})
    with closing(CpuProgram(graph, 1)) as program:
        assert program.weight_bytes == graph.weights["w0"].nbytes


@pytest.mark.parametrize("kind", QUANTIZED)
def test_int8_products_are_exact_at_the_extremes(kind):
    """Inputs that int8 holds exactly leave no rounding to hide an overflow or a wrong code in."""
    s = Sketch()
    name = with_extreme_codes(s, kind, 40, 768)
    x = s.rng.integers(-127, 128, (37, 768)).astype(np.float32)
    x[:, ::32], x[0], x[1] = 127, 127, -127
    expected = x.astype(np.float64) @ dequantize(s.raw[name][0], kind).T
    graph = s.graph([MatMul("x", "y", (name,))], {"x": 768, "y": 40}, activations="q80")
    with closing(s.load(CpuProgram(graph, 2))) as program:
        for rows in (1, 2, 3, 4, 5, 6, 7, 8, 13, 37):
            assert worst_row_error(run(program, x[:rows]), expected[:rows]) < 2e-5


def test_results_do_not_depend_on_threads_or_on_the_batch():
    s = Sketch()
    ops = [
        GatedMatMul(
            "x", "h", s.matrix("q4_0", 256, 256), s.matrix("q4_k", 256, 256), "silu", s.norm(256)
        ),
        MatMul("h", "y", (s.matrix("q6_k", 99, 256),)),
    ]
    graph = s.graph(ops, {"x": 256, "h": 256, "y": 99}, activations="q80")
    x, results = s.input(150, 256), []
    for threads, batch in ((1, 150), (2, 150), (7, 150), (2, 1), (3, 8), (3, 21)):
        with closing(s.load(CpuProgram(graph, threads))) as program:
            batches = [run(program, x[first : first + batch]) for first in range(0, 42, batch)]
            results.append(np.vstack(batches)[:42])
    for result in results[1:]:
        assert np.array_equal(result, results[0])


@pytest.mark.parametrize(("kind", "columns"), [("q4_0", 2880), ("q6_k", 768), ("q4_k", 4352)])
def test_a_strip_that_is_read_in_laps_gives_the_same_bits(kind, columns):
    """Few rows stop within a strip, to aim their prefetches anew. A batch of 24 never does."""
    s = Sketch()
    op = MatMul("x", "y", (s.matrix(kind, 100, columns),))
    graph, x = s.graph([op], {"x": columns, "y": 100}, activations="q80"), s.input(24, columns)
    with closing(s.load(CpuProgram(graph, 2))) as program:
        whole = run(program, x)
        for rows in (1, 3, 10):
            assert np.array_equal(run(program, x[:rows]), whole[:rows])


@pytest.mark.parametrize("kind", ["q4_0", "f16"])
@pytest.mark.parametrize("rows", [17, 20, 22, 128, 150])
def test_threads_that_copy_their_batch_compute_the_same(kind, rows):
    """The matrices are tall enough for copies, which are made where threads outnumber batches."""
    s = Sketch()
    ops = [
        GatedMatMul(
            "x", "h", s.matrix(kind, 1536, 32), s.matrix(kind, 1536, 32), "silu", s.norm(32)
        ),
        MatMul("h", "y", (s.matrix(kind, 32, 1536),)),
        MatMul("y", "z", (s.matrix(kind, 1024, 32), s.matrix(kind, 515, 32))),
    ]
    graph = s.graph(ops, {"x": 32, "h": 1536, "y": 32, "z": 1539}, activations="q80")
    x = s.input(rows, 32)
    with closing(s.load(CpuProgram(graph, 1))) as program:
        expected = np.vstack([run(program, x[first : first + 4]) for first in range(0, rows, 4)])
    with closing(s.load(CpuProgram(graph, 3))) as program:
        assert np.array_equal(run(program, x), expected)


def test_attention_split_among_threads_equals_one_thread():
    s, results = Sketch(), []
    graph = s.graph([attention(2, 1, 32)], {"x": 128, "y": 64})
    x = s.input(401, 128)
    for threads in (1, 5):
        with closing(CpuProgram(graph, threads)) as program:
            prompt = run(program, x[:400])
            results.append(np.vstack([prompt, run(program, x[400:], make_step({0: (400, 1)}))]))
    assert worst_row_error(*results) < 1e-5


@pytest.mark.parametrize("exact", [False, True])
def test_routing_ties_go_to_the_lowest_id(exact):
    s, ones = Sketch(), np.ones((5, 16), np.float32)
    op = Route("x", "y", s.floats(ones), s.norm(16), 3, True, exact)
    with closing(s.load(CpuProgram(s.graph([op], {"x": 16, "y": 6}), 1))) as program:
        assert run(program, ones[:1])[0, ::2].tolist() == [0, 1, 2]


def values(count, factor):  # from integers, since random streams may change with NumPy
    return (np.arange(count) ** 2 * factor % 2003 / 1001 - 1).astype(np.float32)


def digest_for_any_threads_and_batch(s, graph):
    inputs, digests = values(21 * 333, 31).reshape(21, 333), set()
    expected = run(s.load(ReferenceProgram(graph)), inputs)
    for threads, batch in ((1, 21), (3, 21), (2, 1)):
        with closing(s.load(CpuProgram(graph, threads))) as program:
            found = np.vstack([run(program, rows) for rows in np.split(inputs, 21 // batch)])
        assert np.allclose(found, expected, atol=2e-5)
        digests.add(hashlib.sha256(found.tobytes()).hexdigest()[:16])
    (digest,) = digests
    return digest


def test_the_hosts_ops_give_the_same_bits_everywhere():
    s, x, y = Sketch(), Columns("x", 0, 333), Columns("y", 0, 341)
    weight, bias, router = (s.floats(values(n * 333, 5 + n).reshape(n, -1)) for n in (1, 1, 77))
    h, routes = Columns("h", 0, 333), Columns("routes", 0, 8)
    ops = [
        Normalize(x, h, 333, 1e-5, True, weight, bias),
        Map(h, sigmoid(h * 3) * x + tanh(h) * exp(x) - relu(h)),
        Normalize(h, h, 111, 1e-5),
        Add("h", "x", bias, Norm(weight, 1e-5)),
        Route("x", "routes", router, Norm(weight, 1e-5), 4, normalize=False, exact=True),
        Map(y.part(0, 333), x),
        Map(y.part(333, 8), routes),
    ]
    graph = s.graph(ops, {"x": 333, "h": 333, "routes": 8, "y": 341})
    assert digest_for_any_threads_and_batch(s, graph) == "e603e39cabf5f058"


@pytest.mark.parametrize(
    ("scoring", "normalize", "digest"),
    [("sigmoid", True, "3bf83bab0cafd315"), ("softmax", False, "7e5a7c1180d1fc59")],
)
def test_richer_routers_give_the_same_bits_everywhere(scoring, normalize, digest):
    s, x = Sketch(), Columns("x", 0, 333)
    weight, router = (s.floats(values(n * 333, 5 + n).reshape(n, -1) / 4) for n in (1, 72))
    names = "bias", "selection_bias", "expert_scales"
    settings = {name: s.floats(values(72, 7 + n)[None] / 8) for n, name in enumerate(names)}
    settings |= {"scoring": scoring, "groups": 6, "kept_groups": 3, "scale": 2.5}
    ops = [
        Map(x, softplus(x * 9) - gelu(x * 4)),
        Route("x", "y", router, Norm(weight, 1e-5), 4, normalize, exact=True, **settings),
    ]
    assert digest_for_any_threads_and_batch(s, s.graph(ops, {"x": 333, "y": 8})) == digest


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("function", [exp, sigmoid, tanh, softplus])
def test_a_formulas_functions_keep_their_precision_and_a_nan(function):
    s, x = Sketch(), np.geomspace(1e-6, 4, 500, dtype=np.float32) * np.float32([[-1], [1]])
    x[0, 0] = np.nan
    graph = s.graph(
        [Map(Columns("y", 0, 500), function(Columns("x", 0, 500)))], {"x": 500, "y": 500}
    )
    with closing(CpuProgram(graph, 1)) as program:
        expected = run(ReferenceProgram(graph), x)
        assert np.allclose(run(program, x), expected, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [name for name in SHAPES if name.startswith("rwkv")])
def test_a_recurrent_model_gives_the_same_bits_in_chunks_as_stepwise(shape):
    config = SHAPES[shape]
    checkpoint = random_checkpoint(shape, config, "q4_0")
    spec = ModelSpec(config, checkpoint.formats, 1024, config.vocab, "q80", "f32", 4)
    x, results = embedded(checkpoint, np.arange(24)), []
    for threads, batch in ((1, 1), (3, 24), (2, 8)):
        with closing(loaded(partial(CpuProgram, threads=threads), spec, checkpoint)) as program:
            for first in range(0, 24, batch):
                program.begin(make_step({0: (first, batch)}, [batch - 1], of_pools=spec.pools))
                program.submit(0, x[first : first + batch])
            results.append(program.logits().copy())
    assert np.array_equal(results[0], results[1]) and np.array_equal(results[0], results[2])


def test_a_convolution_and_a_scan_with_a_rate_give_the_same_bits_in_chunks_as_stepwise():
    s, results = Sketch(), []
    columns = {"q": 0, "k": 12, "v": 24, "decay": 600, "rate": 606}
    ops = [
        Convolve("x", "h", 612, s.floats(s.input(612, 3) / 8), 3, state=State("taps", SLOTS)),
        Scan("h", "y", 6, 6, 96, **columns, corrects=True, group=3, state=State("scan", SLOTS)),
    ]
    graph, x = s.graph(ops, {"x": 612, "h": 612, "y": 576}), s.input(24, 612)
    for threads, batch in ((1, 1), (3, 24), (2, 8)):
        with closing(s.load(CpuProgram(graph, threads))) as program:
            steps = (
                (x[at : at + batch], make_step({0: (at, batch)})) for at in range(0, 24, batch)
            )
            results.append(np.vstack([run(program, *step) for step in steps]))
    assert worst_row_error(results[0], run(s.load(ReferenceProgram(graph)), x)) < 2e-5
    assert np.array_equal(results[0], results[1]) and np.array_equal(results[0], results[2])


def test_a_latent_is_cached_once():
    rope, state = Rope((1.0,), offset=32), State("latents", PAGES)
    op = Attend("x", "y", 2, 1, 48, 2, 0, rope, 0.1, latent=32, state=state)
    with closing(
        CpuProgram(Sketch().graph([op], {"x": 144, "y": 64}, kv_type="f16"), 1)
    ) as program:
        assert program._resources.pools[PAGES].entry_bytes == PAGE_POSITIONS * 48 * 2


@pytest.mark.parametrize(
    "spoil",
    [
        lambda step: step.tables[PAGES].fill(-1),
        lambda step: step.tables[PAGES].fill(1024),
        lambda step: step.positions.__iadd__(64),
        lambda step: step.positions.__isub__(1),
        lambda step: step.positions.fill(0),
        lambda step: step.sequences.fill(-1),
        lambda step: step.wanted.fill(3),
    ],
)
def test_a_step_that_points_nowhere_is_refused(spoil):
    s = Sketch()
    ops = [attention(1, 1, 32), Head("y", s.matrix("f32", 9, 32), s.norm(32), 9)]
    with closing(s.load(CpuProgram(s.graph(ops, {"x": 96, "y": 32}, output=None), 2))) as program:
        step = make_step({0: (0, 3)}, [2])
        spoil(step)
        with pytest.raises(DllamaError, match="does not exist"):
            run(program, s.input(3, 96), step)
        run(program, s.input(3, 96), make_step({0: (0, 3)}, [2]))
        assert np.isfinite(program.logits()).all()


@pytest.mark.parametrize("rows", [1, 2, 9, 300])
def test_experts_gather_their_rows_for_a_gate_and_an_up_of_unlike_formats(rows):
    s, routes = Sketch(), np.ones((rows, 4), np.float32)
    matrices = [s.matrix(kind, 256, 256, experts=3) for kind in ("q4_k", "f16", "q6_k")]
    op = Experts("x", "y", "routes", *matrices, "silu", s.norm(256), 2, first=0, held=3, total=3)
    buffers = {"x": 256, "y": 256, "routes": 4}
    graph = s.graph([op], buffers, inputs=("x", "routes"), activations="q80")
    routes[:, ::2] = s.rng.integers(3, size=(rows, 2))  # a listed expert may come twice
    with closing(s.load(CpuProgram(graph, 3))) as program:
        programs = program, s.load(ReferenceProgram(graph))
        assert error(programs, s.input(rows, 256), more=[routes]) < TOLERANCE["q80"] * 2


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(("kind", "threads"), [("q4_0", 1), ("q8_0", 2), ("f16", 3)])
def test_narrow_experts_give_a_large_batch_the_same_bits_as_its_rows(kind, threads, accumulate):
    """Their results are mixed in bands: of 256, 128 and 64 columns here, and a part of one."""
    s, width, rows = Sketch(), 1056, 300
    shapes = (32, width), (32, width), (width, 32)
    matrices = [s.matrix(kind, *shape, experts=4) for shape in shapes]
    more = {"accumulate": accumulate, "down_bias": s.matrix("f32", 4, width)}
    dst = "x" if accumulate else "y"
    op = Experts("x", dst, "routes", *matrices, "silu", None, 4, first=1, held=4, total=5, **more)
    buffers = {"x": width, "y": width, "routes": 8}
    graph = s.graph([op], buffers, inputs=("x", "routes"), output=dst, activations="q80")
    x, routes = s.input(rows, width), s.input(rows, 8)
    routes[:, ::2] = s.rng.integers(5, size=(rows, 4))
    routes[:, 0] = np.maximum(routes[:, 0], 1)

    def mixed(part):
        program.begin(make_step({0: (0, len(x[part]))}))
        program.submit(0, x[part], routes[part])
        return program.collect().copy()

    with closing(s.load(CpuProgram(graph, threads))) as program:
        programs = program, s.load(ReferenceProgram(graph))
        assert error(programs, x, more=[routes]) < TOLERANCE["q80"] * 2
        routes[7, ::2] = 0  # all elsewhere
        in_parts = np.vstack([mixed(slice(first, first + 10)) for first in range(0, rows, 10)])
        assert np.array_equal(mixed(slice(None)), in_parts)


@pytest.mark.parametrize("expert", [-1, 1, 4, 2.5, 1e30, np.nan])
def test_an_expert_that_is_not_held_adds_nothing(expert):
    s = Sketch()
    matrices = [s.matrix("q8_0", 32, 32, experts=2) for _ in range(3)]
    op = Experts("x", "y", "routes", *matrices, "silu", s.norm(32), 1, first=2, held=2, total=5)
    graph = s.graph([op], {"x": 32, "y": 32, "routes": 2}, inputs=("x", "routes"))
    with closing(s.load(CpuProgram(graph, 2))) as program:
        program.begin(make_step({0: (0, 1)}))
        for choice, adds in ((2, True), (expert, False)):
            program.submit(0, s.input(1, 32), np.float32([[choice, 1]]))
            assert program.collect().any() == adds


@pytest.mark.parametrize(
    ("slots", "fault"),
    [([(16, 0)], "does not exist"), ([(0, 16)], "does not exist"), ([(0, 0)] * 2, "does not fit")],
)
def test_a_table_of_slots_that_points_nowhere_is_refused(slots, fault):
    s = Sketch()
    graph = s.graph([Shift("x", "y", 8, state=State("shift", SLOTS))], {"x": 8, "y": 8})
    with closing(CpuProgram(graph, 1)) as program, pytest.raises(DllamaError, match=fault):
        run(program, s.input(1, 8), make_step({0: (1, 1)}, slots=slots))
