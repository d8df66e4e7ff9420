"""The memory that a shard needs, from the ops that it will really run."""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from dllama.graph.graph import Graph
from dllama.graph.ops import Experts
from dllama.graph.passes import bytes_read, pool_users, row_floats
from dllama.graph.pools import PAGE_POSITIONS, VALUE_BYTES
from dllama.graph.shard import Shard
from dllama.models.spec import ModelSpec
from dllama.models.stack import build_host, build_shard

_PLAIN_COPIES, _PACKED_COPIES = 2, 4  # of a step's residual, that its all-reduces keep on the host
# Reading and unpacking the weights takes as long as computing this many rows.
_STEP_COST_ROWS, _SPARSE_STEP_COST_ROWS = 16, 64
_LEAST_CHUNK = 32
_PAGE_SLACK = 6 << 20  # large buffers fill whole huge pages


@dataclass(frozen=True)
class Footprint:
    weights: int = 0
    state: int = 0  # of the pools, when they are full
    scratch: int = 0  # for the largest step, its logits included
    read_per_token: int = 0  # of the weights: a mixture reads only its active experts
    routed: int = 0  # of the weights: the experts that a router chooses among
    logits: int = 0  # of the scratch

    @property
    def memory(self) -> int:
        return self.weights + self.state + self.scratch

    @property
    def kinds(self) -> tuple[int, int, int, int, int]:
        """The memory, in the parts that a placement may treat differently."""
        dense, buffers = self.weights - self.routed, self.scratch - self.logits
        return dense, self.routed, self.state, buffers, self.logits


def pipeline_chunk(spec: ModelSpec, prompt_tokens: int, stages: int) -> int:
    """Rows per prefill step: it balances reading the weights again against idle stages."""
    cost = _SPARSE_STEP_COST_ROWS if spec.config.is_sparse else _STEP_COST_ROWS
    return max(math.isqrt(cost * prompt_tokens // max(stages - 1, 1)) // 16 * 16, _LEAST_CHUNK)


def largest_step(spec: ModelSpec, in_pipeline: bool) -> int:
    """The most that a step may have."""
    if spec.config.is_encoder:
        return spec.most_rows
    has_pages = any(pool.kind == "pages" for pool in spec.pools)  # each row then needs a place
    rows = min(spec.context * (spec.sequences if has_pages else spec.replies), spec.step_rows)
    chunk = max(pipeline_chunk(spec, spec.context, 2), spec.replies + _LEAST_CHUNK)
    return min(rows, chunk) if in_pipeline else rows


def footprint(spec: ModelSpec, shard: Shard, node: Shard | None = None) -> Footprint:
    """`node` is the shard of which this is one device's part."""
    if shard.is_empty:
        return Footprint()
    key = shard, len((node or shard).layers) < len(spec.config.layers)
    known: dict[tuple[Shard, bool], Footprint] = spec.footprints
    if key not in known:
        known[key] = _measured(spec, *key)
    return known[key]


def _measured(spec: ModelSpec, shard: Shard, in_pipeline: bool) -> Footprint:
    graph = build_shard(spec, shard).graph
    graphs = [graph, build_host(spec, shard.shared_layers).graph] if shard.reduces else [graph]
    weights = sum(each.weight_bytes for each in graphs)
    rows = largest_step(spec, in_pipeline)
    on_host = 4 * _PLAIN_COPIES + VALUE_BYTES[spec.activations] * _PACKED_COPIES
    widest = max(spec.config.residual_width, *spec.config.sum_widths)
    floats = sum(map(row_floats, graphs if spec.config.streams else graphs[:1]))
    row_bytes = 4 * floats + int(widest * (on_host if shard.reduces else 4))
    logits = 4 * min(spec.logit_rows, rows) * len(shard.vocab)
    routed = {name for op in graph.ops if isinstance(op, Experts) for name in op.matrices}
    return Footprint(
        weights=weights,
        state=sum(map(_state_bytes, graphs)),
        scratch=rows * row_bytes + logits + min(weights // 8, _PAGE_SLACK),
        read_per_token=int(sum(bytes_read(each, each.ops) for each in graphs)),
        routed=sum(graph.weights[name].nbytes for name in routed),
        logits=logits,
    )


def draft_footprint(spec: ModelSpec) -> Footprint:
    """What the root needs for the draft layer, if there is one, beside its shard."""
    return footprint(spec.draft, spec.draft.whole) if spec.draft else Footprint()


def overhead(spec: ModelSpec, shard: Shard) -> int:
    """About what each device that shares a shard needs, however small its part."""
    whole = footprint(spec, shard)
    return footprint(spec, replace(shard, reduces=True)).memory - whole.weights - whole.state


def _state_bytes(graph: Graph) -> int:
    per_value = {"pages": PAGE_POSITIONS * VALUE_BYTES[graph.kv_type], "slots": 4}
    return sum(
        int(op.state_values * per_value[pool.kind]) * pool.size
        for pool, users in zip(graph.pools, pool_users(graph), strict=True)
        for op in users
    )
