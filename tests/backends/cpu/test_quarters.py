"""A cut inside K-quant blocks changes no weight, on any instruction set."""

from contextlib import closing

import numpy as np
import pytest

from dllama.backends.cpu import host
from dllama.backends.cpu.program import CpuProgram
from dllama.graph.ops import MatMul
from dllama.graph.quarters import QUARTERS, cut_columns, held_format
from dllama.graph.shard import Span
from dllama.graph.weight_formats import FORMATS, dequantize
from support.graphs import Sketch, make_step, with_extreme_codes, worst_row_error
from support.variants_cpu import INSTRUCTION_SETS, TILED_FROM, TILED_SETS, forced


@pytest.mark.parametrize("kind", QUARTERS)
@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_every_cut_of_any_bytes_has_the_values_that_gguf_reads(kind, isa):
    raw = np.random.default_rng(0).integers(0, 256, (99, 3 * FORMATS[kind].block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        expected = dequantize(raw, kind)
    with forced(isa):
        for start in range(0, 768, 64):
            for stop in range(start + 64, 769, 64):
                held = held_format(kind, Span(start, stop)).name
                assert (held == kind) == (start % 256 == stop % 256 == 0)
                values = host.dequantize(cut_columns(raw, kind, Span(start, stop)), held)
                assert np.array_equal(values, expected[:, start:stop], equal_nan=True)


@pytest.mark.parametrize("kind", QUARTERS)
@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("columns", [Span(192, 256), Span(192, 384), Span(64, 768)], ids=len)
def test_products_of_quarters_are_those_of_the_same_columns(kind, isa, columns):
    """Inputs that int8 and bf16 hold exactly. Only tiles round the weights."""
    whole, s, width = Sketch(), Sketch(), len(columns)
    (raw,) = whole.raw[with_extreme_codes(whole, kind, 40, 768)]
    name = s.add(QUARTERS[kind].name, width, [cut_columns(raw, kind, columns)])
    x = s.rng.integers(-127, 128, (37, width)).astype(np.float32)
    x[:, ::32], x[0], x[1] = 127, 127, -127
    expected = x.astype(np.float64) @ dequantize(raw, kind)[:, columns.start : columns.stop].T
    graph = s.graph([MatMul("x", "y", (name,))], {"x": width, "y": 40}, activations="q80")
    with forced(isa), closing(s.load(CpuProgram(graph, 2))) as program:
        for rows in (1, 2, 3, 4, 5, 13, 37):
            program.begin(make_step({0: (0, rows)}))
            program.submit(0, x[:rows])
            allowed = 2**-7 if isa in TILED_SETS and rows >= TILED_FROM else 2e-5
            assert worst_row_error(program.collect(), expected[:rows]) < allowed


def test_a_piece_without_rows_or_columns_is_empty():
    raw = np.zeros((2, 144), np.uint8)
    assert cut_columns(raw[:0], "q4_k", Span(64, 128)).shape == (0, 40)
    assert {cut_columns(raw, kind, Span(5, 5)).shape for kind in ("q4_0", "q4_k")} == {(2, 0)}
