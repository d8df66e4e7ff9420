"""What the nodes and their links measured: all that a plan is made from."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from dllama.models.bounds import Positive
from dllama.plan.footprint import Footprint


class Speed(Struct, frozen=True):
    """Bytes of weights applied to a token, per second."""

    decode: Positive
    prefill: Positive
    long_prefill: Annotated[float, Meta(ge=0)] = 0  # in long steps, which no tensor split can run

    @property
    def best_prefill(self) -> float:
        return max(self.prefill, self.long_prefill)


class Link(Struct, frozen=True):
    delay: float  # seconds, one way
    bandwidth: Positive  # bytes per second


_KINDS = len(Footprint().kinds)
_Part = Annotated[float, Meta(ge=0, le=1 << 30)]
_Parts = Annotated[tuple[_Part, ...], Meta(min_length=_KINDS, max_length=_KINDS)]


class Store(Struct, frozen=True):
    """A device's memory, and the parts of a shard's footprint that the user's share puts there."""

    room: int
    parts: _Parts = (1.0,) * _KINDS
    is_gpu: bool = False

    @classmethod
    def of(cls, room: int, part: Footprint, whole: Footprint, is_gpu: bool) -> "Store":
        pairs = zip(part.kinds, whole.kinds, strict=True)
        return cls(room, tuple(held / max(size, 1) for held, size in pairs), is_gpu)

    def need(self, cost: Footprint) -> int:
        return round(sum(map(operator.mul, self.parts, cost.kinds)))


class Capacity(Struct, frozen=True):
    memory: int  # the most that the node can hold
    fast_memory: int  # the most that it holds without spilling from GPU to CPU
    pinned: bool = False  # its user asked for a GPU by name, so no plan leaves it out
    borrows: bool = False  # its GPU may run long steps with weights that live in RAM
    cpu_threads: int = 0  # if it uses no GPU
    gpu_binding: int = 0  # the bytes of a step's largest buffer, if one card takes all that fits
    must_borrow: bool = False  # its user demands long steps
    stores: tuple[Store, ...] = ()  # if the user has chosen the GPUs' share

    def for_shard(self, cost: Footprint) -> "Capacity":
        """Which store fills first, and how soon, depends on what the shard is made of."""
        needs = ((store.room, store.need(cost)) for store in self.stores)
        memory = min((room * cost.memory // need for room, need in needs if need), default=None)
        return self if memory is None else replace(self, memory=memory, fast_memory=memory)

    def gpu_spare(self, cost: Footprint) -> float:
        """On the fullest GPU, if the user has chosen their share."""
        spares = (store.room - store.need(cost) for store in self.stores if store.is_gpu)
        return min(spares, default=math.inf)


@dataclass(frozen=True)
class Survey:
    """Node 0 is the root. Links are keyed by (lower, higher) node."""

    capacities: Sequence[Capacity]
    speeds: Sequence[Speed]
    stalls: Sequence[float]  # seconds by which other programs make a node late, on average
    links: Mapping[tuple[int, int], Link]
