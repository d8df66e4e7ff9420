"""Builds small graphs with random weights, and steps to run them with."""

import numpy as np

from dllama.backends.program import PIECE_ROWS
from dllama.graph.graph import Graph, Segment, Weight
from dllama.graph.ops import Norm
from dllama.graph.pools import NO_ID, PAGE_POSITIONS, Pool
from dllama.graph.shard import Span
from dllama.graph.step import Step
from dllama.graph.weight_formats import FORMATS
from dllama.models.synthetic import random_rows

PAGES, WINDOW_PAGES, SLOTS = range(3)  # the pools of a sketch


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    expected = np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def worst_row_error(actual, expected):
    return np.max([relative_error(a, e) for a, e in zip(actual, expected, strict=True)])


class Sketch:
    """Collects weights while a test writes its ops."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.weights, self.raw = {}, {}

    def add(self, kind, columns, raw):
        name = f"w{len(self.weights)}"
        self.weights[name] = Weight(name, kind, Span(0, len(raw[0])), Span(0, columns), len(raw))
        self.raw[name] = raw
        return name

    def matrix(self, kind, rows, columns, experts=1):
        raw = [random_rows(self.rng, kind, rows, columns, columns**-0.5) for _ in range(experts)]
        return self.add(kind, columns, raw)

    def floats(self, values):
        values = np.atleast_2d(np.asarray(values, np.float32))
        return self.add("f32", values.shape[1], [values.view(np.uint8)])

    def vector(self, width, mean=0.0):
        return self.floats(self.rng.normal(mean, 0.3, width))

    def norm(self, width):
        return Norm(self.vector(width, 1.0), 1e-5)

    def input(self, rows, width):
        return self.rng.standard_normal((rows, width), np.float32)

    def graph(self, ops, buffers, output="y", context=4096, inputs=("x",), window=0, **settings):
        segments = (Segment(tuple(ops), inputs, output),)
        return Graph(segments, buffers, self.weights, context, pools(window), **settings)

    def load(self, program):
        for name, experts in self.raw.items():
            for expert, raw in enumerate(experts):
                # Strided and unaligned, as a column slice of a mapped file is.
                padded = np.pad(raw, ((0, 0), (1, 2)))[:, 1:-2]
                for first in range(0, len(raw), PIECE_ROWS):
                    program.load(name, expert, first, padded[first : first + PIECE_ROWS])
        return program


def with_extreme_codes(sketch, kind, rows, columns):
    """A matrix whose first rows repeat one byte in all but their scales."""
    name, block = sketch.matrix(kind, rows, columns), FORMATS[kind]
    blocks = sketch.raw[name][0].reshape(rows, -1, block.block_bytes)
    codes = np.ones(block.block_bytes, bool)
    codes[block.scale_places] = False
    for row, byte in enumerate((0x00, 0xFF, 0x7F, 0x80)):
        blocks[row][:, codes] = byte
    return name


def pools(window=0):
    return Pool("pages", 0, 1024), Pool("pages", window or 64, 1024), Pool("slots", 0, 16)


def make_step(runs, wanted=(), candidates=1, temperature=1.0, window=0, of_pools=None, slots=None):
    """`runs` is {sequence id (0 to 3): (first position, rows)}. Sequences' pages interleave.

    A sequence keeps its state in the slot of its id, unless `slots` gives the whole table.
    """
    positions = np.concatenate([np.arange(start, start + n) for start, n in runs.values()])
    sequences = np.repeat(np.arange(len(runs)), [n for _, n in runs.values()])

    def table(pool):
        if pool.kind == "slots":
            return np.array(slots or _own_slots(runs), np.int32)
        pages = np.full((len(runs), positions.max() // PAGE_POSITIONS + 1), NO_ID, np.int32)
        for row, (sequence, (start, n)) in enumerate(runs.items()):
            used = np.arange((start + n - 1) // PAGE_POSITIONS + 1)
            if pool.window:
                seen = used[max(0, start + 1 - pool.window) // PAGE_POSITIONS :]
                pages[row, seen] = seen * 4 + 3 - sequence
            else:
                pages[row, used] = (used ^ 1) * 4 + sequence
        return pages

    return Step(
        positions.astype(np.int32),
        sequences.astype(np.int32),
        tuple(map(table, pools(window) if of_pools is None else of_pools)),
        np.array(wanted, np.int32),
        np.full(len(wanted), temperature, np.float32),
        candidates,
    )


def _own_slots(runs):
    return [
        (sequence if start and row == 0 else NO_ID, sequence if row == n - 1 else NO_ID)
        for sequence, (start, n) in runs.items()
        for row in range(n)
    ]
