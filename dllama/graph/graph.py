"""One shard's work: ops in segments, with the buffers, weights and pools that they name."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from dllama.graph.formula import Columns
from dllama.graph.pools import Pool
from dllama.graph.quarters import HELD_FORMATS
from dllama.graph.shard import Span
from dllama.graph.step import USUAL_STEP_ROWS

if TYPE_CHECKING:
    from dllama.graph.ops import Op

FloatType = Literal["f32", "f16", "q80"]


@dataclass(frozen=True)
class Weight:
    """A slice of a checkpoint's tensor. Columns are cut on whole blocks of `format`."""

    tensor: str
    format: str
    rows: Span
    columns: Span
    experts: int = 1  # each has this same slice; programs number them from 0
    first_expert: int = 0

    @property
    def row_bytes(self) -> int:
        return HELD_FORMATS[self.format].row_bytes(len(self.columns))

    @property
    def nbytes(self) -> int:
        return self.experts * len(self.rows) * self.row_bytes


@dataclass(frozen=True)
class Segment:
    """Ops that run without the host. It fills `inputs` before, and may read only `output` after.

    No other buffer carries over between segments, so a backend may fuse those away.
    """

    ops: tuple["Op", ...]
    inputs: tuple[str, ...]
    output: str | None  # None where the segment ends in a Head


@dataclass(frozen=True)
class Graph:
    """A buffer is f32 [step rows, width].

    `activations` is the coarsest rounding allowed for what enters a *quantised* matrix: none,
    f16, or int8 with a scale per block. Unless it is "f32", a float matrix may take f16 too.
    """

    segments: tuple[Segment, ...]
    buffers: dict[str, int]  # name -> width
    weights: dict[str, Weight]
    context: int  # positions stay below this
    pools: tuple[Pool, ...] = ()  # the whole model's: this shard may use only some
    activations: FloatType = "f32"
    kv_type: FloatType = "f16"  # q80: int8, with a scale per 32 values of a head (or its rest)
    exact: bool = False  # it must give the same bits on every CPU
    step_rows: int = USUAL_STEP_ROWS

    @property
    def ops(self) -> Iterator["Op"]:
        return (op for segment in self.segments for op in segment.ops)

    @property
    def weight_bytes(self) -> int:
        """As the file has them."""
        return sum(weight.nbytes for weight in self.weights.values())

    def whole(self, buffer: str) -> Columns:
        return Columns(buffer, 0, self.buffers[buffer])
