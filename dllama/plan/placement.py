"""Ranks the ways to share a node's shard between its CPU and GPUs, by a prompt and its reply."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from dllama.graph.passes import pool_users
from dllama.graph.pools import VALUE_BYTES
from dllama.graph.shard import EMPTY, Shard
from dllama.models.spec import ModelSpec
from dllama.models.stack import build_shard
from dllama.plan.borrowing import PromptRates
from dllama.plan.costs import Costs, total

_PROMPT_TOKENS, _REPLY_TOKENS = 4096, 256  # of the request that they compete on
_LEAST_TURN = 25e-6  # a probe finds it as a small difference, which noise can wipe out
_WITH_EXPERTS = 1.5  # the GPU then runs some in each layer too, which the CPU only partly hides
_TIE = 1.02  # a placement that comes later, and is less plain, must win by more than this


class Placement(NamedTuple):
    share: float  # the GPUs'
    of_experts: bool = False  # the share is of these alone, and the GPUs hold all the rest
    long_rows: int = 0  # the GPU keeps room for long steps of this many rows
    by_layers: bool = False  # a lone GPU has those experts in whole layers, which need no turns


@dataclass(frozen=True)
class Rates:
    """What the probes found."""

    cpu: float  # seconds to apply a byte of weights to one token
    gpu: float
    all_reduce: float  # seconds, after each block of a shard that the devices share
    beside_experts: float  # the same, where the GPUs hold all but experts
    prompts: Mapping[bool, PromptRates]  # by `of_experts`; without any, the reply alone counts


class Room(NamedTuple):
    """The GPUs' spare bytes at the shares 0 and 1. Either may be negative."""

    at_none: float
    at_all: float

    def most(self, kept: int) -> float:
        """The largest share that leaves `kept` free. Negative if none does."""
        if self.at_all >= kept:
            return 1.0
        return (self.at_none - kept) / max(self.at_none - self.at_all, 1)


def _cache_read(spec: ModelSpec, shard: Shard, positions: int) -> float:
    """The bytes of pages that a token reads, that deep in its context."""
    graph = build_shard(spec, shard).graph
    return VALUE_BYTES[graph.kv_type] * sum(
        op.state_values * min(pool.window or positions, positions)
        for pool, users in zip(graph.pools, pool_users(graph), strict=True)
        for op in users
        if pool.kind == "pages"
    )


class Judge:
    def __init__(self, costs: Costs, shard: Shard, rates: Rates, one_gpu: bool) -> None:
        self._by_layers = one_gpu and not shard.reduces
        config, self._rates = costs.spec.config, rates
        none = (EMPTY,) * len(shard.units)
        dense = tuple(part.dense for part in costs.spec.parts(shard))
        shared_experts = total(costs.blocks(replace(shard, units=none, dense=dense)))
        self._blocks = [*costs.blocks(replace(shard, dense=none)), shared_experts]
        self._sparse = [*(block.is_sparse for block in config.blocks), False]
        self._head = costs.head(shard.vocab)
        self._sublayers = sum(sublayer.layer in shard.layers for sublayer in config.sublayers)
        context = costs.spec.context  # the reply needs room in it too
        self._prompt = min(_PROMPT_TOKENS, max(context - _REPLY_TOKENS, context // 2))
        self._cache = _cache_read(costs.spec, shard, self._prompt)

    def ranked(
        self, for_decode: float, rooms: dict[bool, Room], kept: Sequence[tuple[int, int]]
    ) -> list[Placement]:
        """The quickest first.

        `for_decode` is the best share of every block for a reply, `rooms` are by `of_experts`, and
        `kept` lists the sizes of long step with the memory that each takes.
        """
        candidates = list(dict.fromkeys(self._candidates(for_decode, rooms, kept)))
        times = {each: self.seconds(each) for each in candidates}
        ranked = []
        while candidates:
            least = min(map(times.__getitem__, candidates))
            ranked.append(next(each for each in candidates if times[each] <= least * _TIE))
            candidates.remove(ranked[-1])
        return ranked

    def seconds(self, placement: Placement) -> float:
        return self.prompt_seconds(placement) + _REPLY_TOKENS * self.token_seconds(placement)

    def token_seconds(self, placement: Placement) -> float:
        rates, shares = self._rates, self._shares(placement)
        reads = [*(cost.read for cost in self._blocks), self._head.read + self._cache]
        work = self._in_place(placement, reads, rates)
        turn = max(rates.beside_experts if placement.of_experts else rates.all_reduce, _LEAST_TURN)
        if placement.by_layers:
            turn *= 1 - placement.share
        elif placement.of_experts and placement.share:
            turn *= _WITH_EXPERTS
        return work + (set(shares) not in ({0}, {1})) * self._sublayers * turn

    def prompt_seconds(self, placement: Placement) -> float:
        if not self._rates.prompts:
            return 0.0
        rates = self._rates.prompts[placement.of_experts]
        row = self._in_place(placement, [cost.read for cost in self._blocks], rates)
        if not placement.long_rows:
            return self._prompt * row
        pairs = zip(self._blocks, self._shares(placement), strict=False)  # without the head
        lent = sum(cost.held * (1 - share) for cost, share in pairs)
        uploads = math.ceil(self._prompt / placement.long_rows) * lent * rates.upload
        work = self._prompt * rates.gpu * sum(cost.read for cost in self._blocks)
        return min(uploads + work, self._prompt * row)

    def _in_place(
        self, placement: Placement, reads: Sequence[float], rates: Rates | PromptRates
    ) -> float:
        """A row's seconds, where each device runs what it holds. `reads` may lack the head's."""
        pairs = zip(reads, self._shares(placement), strict=False)
        both = operator.add if placement.by_layers else max  # in turn, or at once
        return sum(read * both((1 - s) * rates.cpu, s * rates.gpu) for read, s in pairs)

    def _shares(self, placement: Placement) -> list[float]:
        """The GPUs', of each block; then of the head, which is also that of the cache."""
        share, of_experts = placement.share, placement.of_experts
        return [1 if of_experts and not sparse else share for sparse in [*self._sparse, False]]

    def _candidates(
        self, for_decode: float, rooms: dict[bool, Room], kept: Sequence[tuple[int, int]]
    ) -> Iterator[Placement]:
        balanced = self._rates.cpu / (self._rates.cpu + self._rates.gpu)
        if rooms[False].at_all >= 0:
            yield Placement(1.0)
        for rows, memory in kept:
            for of_experts, room in rooms.items():
                most = room.most(memory)
                shares = [balanced, 0.0] if of_experts else [for_decode, balanced]
                if most >= 0:
                    yield from (Placement(min(s, most), of_experts, rows) for s in shares if s < 1)
                if of_experts and self._by_layers and most > 0:
                    yield Placement(most, True, rows, by_layers=True)
            if rooms[False].at_none >= memory or not rows:
                yield Placement(0.0, False, rows)
