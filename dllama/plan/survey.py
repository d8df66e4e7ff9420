"""What the nodes and their links measured: all that a plan is made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta, Struct

from dllama.models.bounds import Positive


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


class Capacity(Struct, frozen=True):
    memory: int  # the most that the node can hold
    fast_memory: int  # the most that it holds without spilling from GPU to CPU
    pinned: bool = False  # its user asked for a GPU by name, so no plan leaves it out
    borrows: bool = False  # its GPU may run long steps with weights that live in RAM
    cpu_threads: int = 0  # if it uses no GPU
    gpu_binding: int = 0  # the bytes of a step's largest buffer, if one card takes all that fits
    must_borrow: bool = False  # its user demands long steps
    gpu_limit: int | None = None  # a GPU's room, if the share that it was given limits `memory`


@dataclass(frozen=True)
class Survey:
    """Node 0 is the root. Links are keyed by (lower, higher) node."""

    capacities: Sequence[Capacity]
    speeds: Sequence[Speed]
    stalls: Sequence[float]  # seconds by which other programs make a node late, on average
    links: Mapping[tuple[int, int], Link]
