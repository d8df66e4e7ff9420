"""A program's weights, in the layouts that the kernels read."""

from itertools import accumulate
from mmap import PAGESIZE

import numpy as np

from dllama.backends.cpu import host
from dllama.backends.cpu.library import Fields, Native, core, new, pointer
from dllama.backends.cpu.memory import CACHE_LINE, reserve, reserve_floats
from dllama.backends.cpu.routers import Router
from dllama.backends.program import PIECE_ROWS
from dllama.errors import DllamaError
from dllama.graph.arrays import Bytes, Floats
from dllama.graph.graph import Graph, Weight
from dllama.graph.ops import Convolve, Route
from dllama.graph.quarters import HELD_FORMATS
from dllama.graph.weight_formats import FORMATS


def _side_by_side(graph: Graph, names: list[str]) -> dict[str, Floats]:
    """Each is read once a step, from memory: together, they make a run that prefetchers follow."""
    shapes = [(len(graph.weights[name].rows), len(graph.weights[name].columns)) for name in names]
    sizes = [rows * columns for rows, columns in shapes]
    starts = [0, *accumulate(size + -size % (CACHE_LINE // 4) for size in sizes)]
    (values,) = reserve_floats(1, starts[-1])
    by_taps = {op.weight for op in graph.ops if isinstance(op, Convolve)}  # lanes own channels
    return {
        name: values[at : at + size].reshape(shape, order="F" if name in by_taps else "C")
        for name, at, size, shape in zip(names, starts, sizes, shapes, strict=False)
    }


class WeightStore:
    """Matrices are repacked into one block of huge pages, in the order of their use.

    Implements `Lender`.
    """

    def __init__(self, machine: Native, graph: Graph) -> None:
        self._machine, self._weights = machine, graph.weights
        self.matrices: dict[str, Fields] = {}
        self._places: dict[Weight, slice] = {}
        size = self.nbytes = 0
        for name in dict.fromkeys(name for op in graph.ops for name in op.matrices):
            weight = graph.weights[name]
            block = HELD_FORMATS[weight.format]
            self.matrices[name] = {
                "format": block.ggml_id,
                "rows": len(weight.rows),
                "columns": len(weight.columns),
                "int8": block.quantized and graph.activations == "q80",
            }
            own = weight.experts * core().dl_matrix_bytes(machine, self._native(name))
            self._places[weight] = place = slice(size, size + own + -own % PAGESIZE)
            size, self.nbytes = place.stop, self.nbytes + own
        self._block = reserve(size)
        start = pointer(self._block)
        for name, matrix in self.matrices.items():
            matrix["data"] = start + self._places[graph.weights[name]].start
        self.routers = self._find_routers(graph)
        self.vectors = _side_by_side(graph, [n for n in graph.weights if n not in self.matrices])
        self.nbytes += sum(vector.nbytes for vector in self.vectors.values())

    def load(self, name: str, expert: int, first_row: int, raw: Bytes) -> None:
        weight = self._weights[name]
        if not (
            raw.shape[1:] == (weight.row_bytes,)
            and 0 <= expert < weight.experts
            and 0 <= first_row <= len(weight.rows) - len(raw)
            and first_row % PIECE_ROWS == 0
        ):
            raise DllamaError(f"A piece of {name} does not fit it")
        if raw.strides[1] != 1:
            raw = np.ascontiguousarray(raw)
        if name in self.vectors:
            self.vectors[name][first_row : first_row + len(raw)] = host.dequantize(
                raw, weight.format
            )
            return
        if router := self.routers.get(weight):
            router.widen()
        piece = expert, first_row, len(raw), pointer(raw), raw.strides[0]
        core().dl_load(self._machine, self._native(name), *piece)
        if router and first_row + len(raw) == len(weight.rows):
            router.narrow()

    def lend(self, weight: Weight) -> Bytes:
        if router := self.routers.get(weight):
            router.share()
        return self._block[self._places[weight]]

    def strip_rows(self, format_name: str) -> int:
        block = FORMATS[format_name]
        one_block = {"format": block.ggml_id, "rows": 1, "columns": block.block_values}
        size: int = core().dl_matrix_bytes(self._machine, new("Matrix *", one_block))
        return size // block.block_bytes

    def repack(self, format_name: str, raw: Bytes) -> Bytes:
        block, (rows, row_bytes) = FORMATS[format_name], raw.shape
        columns = row_bytes // block.block_bytes * block.block_values
        matrix = new("Matrix *", {"format": block.ggml_id, "rows": rows, "columns": columns})
        strips = reserve(core().dl_matrix_bytes(self._machine, matrix))
        matrix.data = pointer(strips)
        core().dl_load(self._machine, matrix, 0, 0, rows, pointer(raw), raw.strides[0])
        return strips

    def _find_routers(self, graph: Graph) -> dict[Weight, Router]:
        names = {graph.weights[op.weight]: op.weight for op in graph.ops if isinstance(op, Route)}
        routers = {
            weight: Router(self.matrices[name], self._block[self._places[weight]])
            for weight, name in names.items()
        }
        for name in (name for op in graph.ops if not isinstance(op, Route) for name in op.matrices):
            if router := routers.get(graph.weights[name]):
                router.share()
        return routers

    def _native(self, name: str) -> Native:
        return new("Matrix *", self.matrices[name])
