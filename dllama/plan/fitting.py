"""Fits a model's pools and steps to the memory of the nodes in a plan."""

import math
from collections.abc import Iterator, Sequence
from itertools import compress, islice

from msgspec import Struct
from msgspec.structs import replace

from dllama.errors import UsageError
from dllama.graph.pools import PAGE_POSITIONS
from dllama.graph.shard import Shard
from dllama.models.spec import ModelSpec
from dllama.plan.borrowing import Needs, host_memory, long_step_sizes
from dllama.plan.cut import Split, cut_model
from dllama.plan.footprint import draft_footprint, footprint
from dllama.plan.options import format_size
from dllama.plan.step_sizes import larger_steps
from dllama.plan.survey import Capacity

_USEFUL_CONTEXT, _SMALLEST_CONTEXT = 4096, 256
_MEMORY_CURE = (
    "add a worker, or use smaller weights or a smaller --max-seq-len "
    "(--assume-memory overrides the estimate of free RAM)"
)
_GPU_CURE = "use --accelerator auto, or give the GPU less of the model or of its context"


class Plan(Struct, frozen=True):
    split: Split
    shares: tuple[float, ...]


def left_for_shards(spec: ModelSpec, limits: Sequence[int]) -> list[int]:
    return [limits[0] - draft_footprint(spec).memory, *limits[1:]]


def spare_memory(
    spec: ModelSpec, shards: Sequence[Shard], capacities: Sequence[Capacity], spills: bool = True
) -> list[int]:
    """Each node's, and negative where it is short. Unless it `spills`, of the fast memory."""
    costs = [footprint(spec, shard) for shard in shards]
    offers = map(Capacity.for_shard, capacities, costs)
    limits = left_for_shards(spec, [o.memory if spills else o.fast_memory for o in offers])
    return [limit - cost.memory for limit, cost in zip(limits, costs, strict=True)]


def _reductions(spec: ModelSpec, shortest: int) -> Iterator[ModelSpec]:
    """Logits give way before any pool does: only scoring needs many rows of them."""
    for reduced in _smaller_pools(spec, shortest):
        yield reduced
        yield replace(reduced, few_logits=True)


def _smaller_pools(spec: ModelSpec, shortest: int) -> Iterator[ModelSpec]:
    """The spec, and then pools for fewer sequences, then for shorter ones."""
    for sequences in range(spec.sequences, 1, -1):
        yield replace(spec, sequences=sequences)
    context = spec.context
    while context > shortest:
        yield replace(spec, sequences=1, context=context)
        context = context // 2 // PAGE_POSITIONS * PAGE_POSITIONS
    yield replace(spec, sequences=1, context=min(spec.context, shortest))


def next_smaller(spec: ModelSpec, fixed: bool) -> ModelSpec | None:
    """What to plan for when a node has no room after all: an offer cannot speak for every cut."""
    if spec.in_quarters:
        return replace(spec, in_quarters=False)
    if (fewer := replace(spec, few_logits=True)).logit_rows < spec.logit_rows:
        return fewer
    shortest = _USEFUL_CONTEXT if spec.context > _USEFUL_CONTEXT else _SMALLEST_CONTEXT
    pools = _smaller_pools(spec.unplanned(), spec.context if fixed else shortest)
    return next(islice(pools, 1, None), None)


def least_wanted(spec: ModelSpec, fixed: bool) -> ModelSpec:
    """What a plan is made for. A larger KV cache is kept only if that plan has room for it."""
    context = spec.context if fixed else min(spec.context, _USEFUL_CONTEXT)
    return replace(spec.unplanned(), sequences=1, context=context)


def _with_larger_steps(
    spec: ModelSpec, shards: Sequence[Shard], capacities: Sequence[Capacity], loaded_rows: int
) -> ModelSpec:
    """The largest that are of use and fit. A pipeline's stages would wait for each other."""
    if any(not shard.is_empty and shard.layers != spec.whole.layers for shard in shards):
        return spec
    used = [not shard.is_empty for shard in shards]
    offers = [*compress(capacities, used)]
    spare = min(compress(spare_memory(spec, shards, capacities, spills=False), used))
    for rows in larger_steps(spec, offers, spare, _travels(shards), loaded_rows):
        larger = replace(spec, step_rows=rows)
        if min(spare_memory(larger, shards, capacities, spills=False)) >= 0:
            return larger
    return spec


def _travels(shards: Sequence[Shard]) -> bool:
    return not all(shard.is_empty for shard in shards[1:])


def _with_long_steps(
    spec: ModelSpec, shards: Sequence[Shard], capacities: Sequence[Capacity], spills: bool
) -> ModelSpec:
    """The longest that fit, if a node has a use for them: they enlarge the pools of windows."""
    used = [not shard.is_empty for shard in shards]
    pairs = compress(zip(shards, capacities, strict=True), used)
    borrowers = [(shard, offer) for shard, offer in pairs if offer.borrows and not shard.reduces]
    for rows in long_step_sizes(spec, _travels(shards)) if borrowers else ():
        longer = replace(spec, long_rows=rows)
        if longer.pools != spec.pools and not any(_could_run(longer, *b) for b in borrowers):
            continue  # those pools would only take the room of shorter steps
        beside = min(compress(spare_memory(longer, shards, capacities), used)) - host_memory(longer)
        if min(beside, *spare_memory(longer, shards, capacities, spills)) >= 0:
            return longer
    return spec


def _could_run(spec: ModelSpec, shard: Shard, offer: Capacity) -> bool:
    """Its longest steps. A node that chooses its own share can make room for them."""
    spare = offer.gpu_spare(footprint(spec, shard))
    return spare == math.inf or spare >= Needs.of(spec, shard).memory(spec.long_rows)


def fit_context(
    spec: ModelSpec,
    plan: Plan,
    capacities: Sequence[Capacity],
    names: Sequence[str],
    fixed: bool,
    loaded: ModelSpec | None = None,
) -> ModelSpec:
    """Shortens an open context until the plan fits; refuses a plan that cannot.

    Steps stay as in `loaded` if they can: a node would load its shard again for any others.
    """
    few_logits = spec.few_logits or bool(loaded and loaded.few_logits)
    spec = replace(spec.unplanned(), few_logits=few_logits)
    shards = cut_model(spec, plan.split, plan.shares)
    for spills, shortest in ((False, _USEFUL_CONTEXT), (True, _SMALLEST_CONTEXT)):
        for reduced in _reductions(spec, spec.context if fixed else shortest):
            if min(spares := spare_memory(reduced, shards, capacities, spills)) >= 0:
                rows = loaded.step_rows if loaded else 0
                larger = _with_larger_steps(reduced, shards, capacities, rows)
                return _with_long_steps(larger, shards, capacities, spills)
    raise _refusal(reduced, list(zip(names, shards, capacities, spares, strict=True)))


def _refusal(spec: ModelSpec, nodes: Sequence[tuple[str, Shard, Capacity, int]]) -> UsageError:
    causes, cures = [], []
    for name, shard, offer, spare in nodes:
        if spare < 0 and (on_gpu := offer.gpu_spare(footprint(spec, shard))) < 0:
            causes.append(f"the GPU of {name} is {format_size(int(-on_gpu))} short")
            cures.append(_GPU_CURE)
        elif spare < 0:
            causes.append(f"{name} is {format_size(-spare)} short")
            cures.append(_MEMORY_CURE)
    cause = ", ".join(causes)
    if draft := draft_footprint(spec).memory:
        cause += f" (the draft layer that --speculate loads takes {format_size(draft)})"
    return UsageError(
        f"the model does not fit in memory with a context of {spec.context}: {cause}; "
        + "; ".join(dict.fromkeys(cures))
    )
