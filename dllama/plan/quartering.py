"""Gives each node the same channels of every expert, where cuts between blocks cannot.

Three K-quant blocks do not divide among four nodes. Some experts then miss each node, and all
wait for the one that the router happens to give the most.
"""

from collections.abc import Sequence
from itertools import compress

from msgspec.structs import replace

from dllama.graph.shard import Shard, Span
from dllama.models.spec import ModelSpec
from dllama.plan.cut import cut_span
from dllama.plan.fitting import Plan, spare_memory
from dllama.plan.survey import Capacity

# How far a part may exceed its share: in all, and relative to it. A router's luck costs more.
_OVER, _OVER_SHARE = 0.03, 0.07


def quartered(
    spec: ModelSpec, plan: Plan, shards: list[Shard], capacities: Sequence[Capacity]
) -> tuple[ModelSpec, list[Shard]]:
    """The experts cut anew in quarters of blocks, if that is even, fits, and all run on CPUs."""
    finer, used = replace(spec, in_quarters=True), [not shard.is_empty for shard in shards]
    kinds = [kind for kind, block in enumerate(spec.config.blocks) if block.is_sparse]
    is_even = not any(s.units[kind].stop % spec.units[kind].step for s in shards for kind in kinds)
    on_cpus = all(capacity.cpu_threads for capacity in compress(capacities, used))
    if is_even or not on_cpus or finer.units == spec.units:
        return spec, shards
    cuts = {k: cut_span(finer.units[k].all, plan.shares, finer.units[k].step) for k in kinds}
    by_kind = [cuts.get(k) or [s.units[k] for s in shards] for k in range(len(spec.units))]
    recut = [replace(s, units=tuple(own)) for s, *own in zip(shards, *by_kind, strict=True)]
    is_fair = all(_is_near(spans, plan.shares) for spans in cuts.values())
    is_usable = is_fair and used == [not shard.is_empty for shard in recut]
    fits = is_usable and min(spare_memory(finer, recut, capacities)) >= 0
    return (finer, recut) if fits else (spec, shards)


def _is_near(spans: Sequence[Span], shares: Sequence[float]) -> bool:
    units, whole = sum(map(len, spans)), sum(shares)
    pairs = ((len(span) / units, share / whole) for span, share in zip(spans, shares, strict=True))
    return all(part - share <= min(_OVER, _OVER_SHARE * share) for part, share in pairs)
