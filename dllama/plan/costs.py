"""The bytes of weights behind any span of a block's units, found by building its ops."""

from collections import Counter
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from dllama.graph.graph import Graph
from dllama.graph.ops import Op
from dllama.graph.passes import bytes_read
from dllama.graph.shard import Part, Shard, Span
from dllama.models.builder import Builder
from dllama.models.spec import ModelSpec
from dllama.models.stack import build_host, head, partial_sum


class Cost(NamedTuple):
    held: float = 0.0
    read: float = 0.0  # for each token: a mixture reads only its active experts


def _cost(graph: Graph, ops: list[Op]) -> Cost:
    return Cost(graph.weight_bytes, bytes_read(graph, ops))


def total(costs: list[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


class Costs:
    """Remembers what it has built: a planner asks about thousands of cuts."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        config, firsts = spec.config, dict[object, int]()
        roles = [list(config.tensors_of(block)) for block in config.blocks]
        ranks = {amendment.tensor: amendment.rank for amendment in config.amendments}

        def traits(name: str) -> object:
            return spec.formats[name], ranks.get(name)

        # A sublayer costs the same as the first one with its block, formats and adapters.
        self._alike = [
            firsts.setdefault((kind, *(traits(f"blk.{layer}.{r}") for r in roles[kind])), i)
            for i, (layer, _, kind) in enumerate(config.sublayers)
        ]
        self._counts, self._sublayer = cache(self._counts_in), cache(self._build_sublayer)
        self.head, self.host = cache(self._build_head), cache(self._build_host)

    def block(self, kind: int, layers: Span, part: Part) -> Cost:
        """Of one distinct block, in all those layers."""
        held = read = 0.0
        for index, count in self._counts(kind, layers) if part else ():
            cost = self._sublayer(index, part)
            held, read = held + count * cost.held, read + count * cost.read
        return Cost(held, read)

    def blocks(self, shard: Shard) -> list[Cost]:
        if not shard.whole_layers:
            parts = enumerate(self.spec.parts(shard))
            return [self.block(kind, shard.layers, part) for kind, part in parts]
        shared = replace(shard, layers=shard.shared_layers, whole_layers=0)
        own = replace(self.spec.whole, layers=Span(shard.layers.start, shared.layers.start))
        return [total([*pair]) for pair in zip(self.blocks(own), self.blocks(shared), strict=True)]

    def _counts_in(self, kind: int, layers: Span) -> list[tuple[int, int]]:
        pairs = zip(self.spec.config.sublayers, self._alike, strict=True)
        return [*Counter(i for sub, i in pairs if sub.kind == kind and sub.layer in layers).items()]

    def _build_sublayer(self, index: int, part: Part) -> Cost:
        b = Builder(self.spec)
        ops = partial_sum(b, self.spec.config.sublayers[index], part)
        return _cost(b.graph([]), ops)

    def _build_head(self, vocab: Span) -> Cost:
        b = Builder(self.spec)
        ops = head(b, self.spec, vocab) if vocab else []
        return _cost(b.graph([]), ops)

    def _build_host(self, layers: Span) -> Cost:
        """What every node that has a part in those layers repeats, such as their routers."""
        if len(layers) != 1:
            return total([self.host(Span(i, i + 1)) for i in range(layers.start, layers.stop)])
        graph = build_host(self.spec, layers).graph
        return _cost(graph, list(graph.ops))
