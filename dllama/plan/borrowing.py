"""What it takes for a GPU to run long prompts with weights that live in RAM, and when that pays."""

import math
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from dllama.graph.graph import Graph
from dllama.graph.long_steps import CHUNK_BYTES, CHUNKS_HELD, MAX_LONG_ROWS, cache_copy
from dllama.graph.ops import Experts
from dllama.graph.passes import row_floats
from dllama.graph.shard import Shard
from dllama.graph.step import USUAL_STEP_ROWS
from dllama.models.bounds import Positive
from dllama.models.spec import ModelSpec
from dllama.models.stack import build_host, build_shard
from dllama.plan.costs import Costs, total

_STEP_SIZES = tuple(
    MAX_LONG_ROWS >> n for n in range((MAX_LONG_ROWS // USUAL_STEP_ROWS).bit_length())
)
_MESSAGE_BYTES = 64 << 20
_WORKGROUPS = 65535  # along an axis, on any device: a mixture has one for each choice
_OPERAND = 1.25  # a buffer that is packed for a product, beside its own size
_STACKED = 4  # a chunk's size at most, in that of the largest weight
_LEAST_ROWS, _CLEAR_GAIN = 32, 1.25  # a probe is only a sample


class PromptRates(Struct, frozen=True):
    """Seconds for a byte of weights."""

    cpu: Positive  # to apply it to a row
    gpu: Annotated[float, Meta(ge=0)]  # likewise; 0 if the uploads hid all of the work
    upload: Positive  # to bring it to the GPU


@dataclass(frozen=True)
class Needs:
    """Of a GPU's memory, beside its own shard's, however the node's shard is cut."""

    fixed: int
    row: int
    widest: int  # a row's bytes in any one buffer
    choices: int

    @classmethod
    def of(cls, spec: ModelSpec, shard: Shard) -> "Needs":
        graph = build_shard(spec, shard).graph
        matrices = {name for op in graph.ops for name in op.matrices}
        vectors = sum(w.nbytes for name, w in graph.weights.items() if name not in matrices)
        routers = build_host(spec, shard.layers).graph.weight_bytes
        largest = max(graph.weights[name].nbytes for name in matrices)
        sums = 2 * sum(set(spec.config.sum_widths))
        floats = row_floats(graph) + sums + _OPERAND * sum(graph.buffers.values())
        scratch = max(op.scratch(graph) for op in graph.ops)
        chunks = CHUNKS_HELD * min(CHUNK_BYTES, _STACKED * largest)
        return cls(
            fixed=vectors + routers + chunks + _cache_copies(graph),
            row=math.ceil(4 * floats),
            widest=4 * max(scratch, math.ceil(_OPERAND * max(graph.buffers.values()))),
            choices=max((op.active for op in graph.ops if isinstance(op, Experts)), default=1),
        )

    def memory(self, rows: int) -> int:
        return self.fixed + self.buffers(rows) if rows else 0

    def buffers(self, rows: int) -> int:
        """They are made for a power of two."""
        return self.row << (rows - 1).bit_length()

    def most_rows(self, binding_bytes: int) -> int:
        """That a device with such buffers can take: a power of two."""
        most = min(binding_bytes // self.widest, _WORKGROUPS // self.choices)
        return 1 << most.bit_length() >> 1

    def step_sizes(self, spec: ModelSpec, binding_bytes: int) -> list[int]:
        """That a device with such buffers can take, the largest first."""
        most = self.most_rows(binding_bytes)
        sizes = {min(size, spec.long_rows) for size in _STEP_SIZES if size <= most}
        return sorted(sizes - {0}, reverse=True)


def _cache_copies(graph: Graph) -> int:
    return sum(dict(filter(None, (cache_copy(graph, op) for op in graph.ops))).values())


def long_step_sizes(spec: ModelSpec, travels: bool) -> list[int]:
    """What a plan may allow, the largest first. Rows that travel are one message."""
    width = spec.config.residual_width + spec.config.given_width
    sendable = _MESSAGE_BYTES // (4 * width) if travels else MAX_LONG_ROWS
    sizes = {min(size, spec.context) for size in _STEP_SIZES if size <= sendable}
    return sorted(sizes, reverse=True)


def host_memory(spec: ModelSpec) -> int:
    """About what a long step takes in RAM: its residual, and buffers that the GPU reaches."""
    caches = _cache_copies(build_shard(spec, spec.whole).graph) if spec.long_rows else 0
    return spec.long_rows * 4 * 8 * spec.config.residual_width + caches


def break_even(rates: PromptRates, costs: Costs, on_cpu: Shard, on_gpu: Shard) -> float:
    """The rows from which borrowing is clearly quicker."""
    shared = replace(on_gpu, layers=on_gpu.shared_layers, whole_layers=0)
    lent, own, beside = (total(costs.blocks(part)) for part in (on_cpu, on_gpu, shared))
    # The devices work at once only in the layers that they share.
    usual = max(rates.cpu * lent.read, rates.gpu * beside.read)
    usual += rates.gpu * (own.read - beside.read)
    saved = usual / _CLEAR_GAIN - rates.gpu * (lent.read + own.read)
    return max(rates.upload * lent.held / saved, _LEAST_ROWS) if saved > 0 else math.inf
