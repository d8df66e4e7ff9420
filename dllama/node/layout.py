"""What the present plan knows of the nodes and their links, for the page."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dllama.graph.shard import Shard
from dllama.models.spec import ModelSpec
from dllama.plan.footprint import draft_footprint, footprint
from dllama.plan.survey import Capacity, Link


class Memory(NamedTuple):
    needed: int  # by the node's shard and any draft layer, at a full context
    offered: int

    @classmethod
    def of(
        cls, spec: ModelSpec, shard: Shard, capacity: Capacity, is_root: bool = True
    ) -> "Memory":
        draft = draft_footprint(spec).memory if is_root else 0
        cost = footprint(spec, shard)
        return cls(cost.memory + draft, capacity.for_shard(cost).memory)


@dataclass(frozen=True)
class Layout:
    memory: Mapping[str, Memory] = field(default_factory=dict)
    links: Mapping[frozenset[str], Link] = field(default_factory=dict)  # those that were timed
    # From the root to each worker, in seconds. The runner renews them when it asks for usage.
    round_trips: Mapping[str, float] = field(default_factory=dict)
