"""Gives each node the same part of every expert, where cuts between blocks cannot.

Three K-quant blocks do not divide among four nodes. Some experts then miss each node, and all
wait for the one that the router happens to give the most.
"""

from collections.abc import Sequence
from itertools import compress

from msgspec.structs import replace

from dllama.graph.shard import Shard
from dllama.models.spec import ModelSpec
from dllama.plan.cut import cut_model
from dllama.plan.fitting import Plan, spare_memory
from dllama.plan.survey import Capacity


def levelled(
    spec: ModelSpec, plan: Plan, shards: list[Shard], capacities: Sequence[Capacity]
) -> tuple[ModelSpec, list[Shard]]:
    """With cuts inside blocks, if they do that and fit, and if all the work is on CPUs."""
    used = [not shard.is_empty for shard in shards]
    if _is_level(spec, shards) or not all(c.cpu_threads for c in compress(capacities, used)):
        return spec, shards
    finer = replace(spec, in_quarters=True)
    recut = cut_model(finer, plan.split, plan.shares)
    is_better = _is_level(finer, recut) and used == [not shard.is_empty for shard in recut]
    fits = is_better and min(spare_memory(finer, recut, capacities)) >= 0
    return (finer, recut) if fits else (spec, shards)


def _is_level(spec: ModelSpec, shards: Sequence[Shard]) -> bool:
    return not any(
        span.stop % units.step
        for shard in shards
        for block, units, span in zip(spec.config.blocks, spec.units, shard.units, strict=True)
        if block.is_sparse
    )
