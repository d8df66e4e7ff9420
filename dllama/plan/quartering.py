"""Gives each node the same channels of every expert, where cuts between blocks cannot.

Three K-quant blocks do not divide among four nodes. Some experts then miss each node, and all
wait for the one that the router happens to give the most.
"""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from dllama.graph.shard import Shard
from dllama.models.spec import ModelSpec
from dllama.plan.cut import cut_model, cut_span
from dllama.plan.fitting import Plan, spare_memory
from dllama.plan.footprint import footprint
from dllama.plan.survey import Capacity

# How far a part may be from its share: in all, and as a factor. A router's luck costs more.
_NEAR, _LEAST, _MOST = 0.03, 0.75, 1.07


def quartered(
    spec: ModelSpec, plan: Plan, shards: list[Shard], capacities: Sequence[Capacity]
) -> tuple[ModelSpec, list[Shard]]:
    """The experts cut anew in quarters of blocks, if that is even, fits, and all run on CPUs."""
    finer = replace(spec, in_quarters=True)
    kinds = [kind for kind, block in enumerate(spec.config.blocks) if block.is_sparse]
    is_even = not any(s.units[kind].stop % spec.units[kind].step for s in shards for kind in kinds)
    on_cpus = all(c.cpu_threads for c, share in zip(capacities, plan.shares, strict=True) if share)
    if is_even or not on_cpus or finer.units == spec.units:
        return spec, shards
    recut = cut_model(finer, plan.split, plan.shares)
    for kind in kinds:
        spans = cut_span(finer.units[kind].all, plan.shares, finer.units[kind].step)
        if not _are_near([*map(len, spans)], plan.shares):
            return spec, shards
        recut = [
            replace(shard, units=(*shard.units[:kind], span, *shard.units[kind + 1 :]))
            for shard, span in zip(recut, spans, strict=True)
        ]
    is_fair = _are_near([footprint(finer, shard).weights for shard in recut], plan.shares)
    fits = is_fair and min(spare_memory(finer, recut, capacities)) >= 0
    return (finer, recut) if fits else (spec, shards)


def _are_near(sizes: Sequence[int], shares: Sequence[float]) -> bool:
    parts, aims = (np.divide(each, sum(each)) for each in (sizes, shares))
    least, most = np.maximum(aims - _NEAR, aims * _LEAST), np.minimum(aims + _NEAR, aims * _MOST)
    return bool(((least <= parts) & (parts <= most)).all())
