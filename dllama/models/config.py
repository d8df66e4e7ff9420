"""A model's shape: an embedding, layers of blocks, and a head or a pooling."""

from functools import cached_property
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from dllama.errors import UsageError
from dllama.formats.tensor import Shape
from dllama.graph.pools import Pool
from dllama.graph.step import MAX_WHOLE_ROWS
from dllama.models import names
from dllama.models.amendments import Amendment, tensors_of
from dllama.models.blocks import ON_STREAMS, ONLY_ON_STREAMS, AnyBlock
from dllama.models.blocks.block import Declared, Lookup, layer_norm, matrix, vector
from dllama.models.blocks.normed_value_attention import NormedValueAttention
from dllama.models.blocks.scaling_feed_forward import ScalingFeedForward
from dllama.models.bounds import Positions, Positive, Width
from dllama.models.pooling import Kind, Pooling
from dllama.models.streams import HEAD_MIXER, MIXERS, AnyStreams

Layer = Annotated[tuple[AnyBlock, ...], Meta(min_length=1, max_length=4)]
_BESIDE_A_TABLE = NormedValueAttention, ScalingFeedForward
_PURPOSES = {"chat": "generate text", "embedding": "make embeddings", "reranking": "rerank"}
_USES = {
    "chat": "it generates text, and names no pooling",
    "embedding": "it is an embedding model, for `dllama embed`, llm.embed or /v1/embeddings",
    "reranking": "it is a reranker, for `dllama embed --query`, llm.rerank or /v1/rerank",
}


class Sublayer(NamedTuple):
    """One block in one layer."""

    layer: int
    block: AnyBlock
    kind: int  # its place among the distinct blocks


class LookedUp(NamedTuple):
    lookup: Lookup
    start: int  # in the residual


class ModelConfig(Struct, frozen=True, kw_only=True, dict=True, omit_defaults=True):
    family: str  # for people and file writers: nothing that computes reads it
    dim: Width
    vocab: Width
    context: Positions
    layers: Annotated[tuple[Layer, ...], Meta(min_length=1, max_length=1024)]
    norm_eps: Positive = 1e-5
    layer_norms: bool = False  # a LayerNorm follows the embedding, and the head's norm is one
    tied_embeddings: bool = False
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: Annotated[float, Meta(ge=0)] = 0.0  # 0: none
    learned_positions: bool = False  # a table's row for the position is added to the embedding
    segments: Annotated[int, Meta(ge=0, le=1024)] = 0  # likewise, for the first or second text
    pooling: Pooling | None = None  # in place of a head
    amendments: tuple[Amendment, ...] = ()
    streams: AnyStreams | None = None

    @property
    def kind(self) -> Kind:
        if self.pooling is None:
            return "chat"
        return "reranking" if self.pooling.score else "embedding"

    def require(self, kind: Kind, name: str) -> None:
        if self.kind != kind:
            raise UsageError(f"{name} cannot {_PURPOSES[kind]}: {_USES[self.kind]}")

    @cached_property
    def is_encoder(self) -> bool:
        """Its rows see later ones, so a text goes through it in one step."""
        return any(pool.both_ways for pool in self.pools)

    @cached_property
    def is_sparse(self) -> bool:
        """It has a mixture, of whose experts each gets only a few of a step's rows."""
        return any(block.is_sparse for block in self.blocks)

    @property
    def head_rows(self) -> int:
        return 0 if self.pooling else self.vocab

    @cached_property
    def blocks(self) -> tuple[AnyBlock, ...]:
        """The distinct ones. A shard has a span of units for each."""
        return tuple(dict.fromkeys(block for layer in self.layers for block in layer))

    @cached_property
    def sublayers(self) -> tuple[Sublayer, ...]:
        kinds = {block: kind for kind, block in enumerate(self.blocks)}
        return tuple(
            Sublayer(index, block, kinds[block])
            for index, layer in enumerate(self.layers)
            for block in layer
        )

    @cached_property
    def pools(self) -> tuple[Pool, ...]:
        """Without their sizes, which a run's spec gives."""
        return tuple(dict.fromkeys(pool for block in self.blocks for pool in block.pools))

    @cached_property
    def residual_width(self) -> int:
        """The input fills the first values, and the rest start as zero."""
        if self.streams:
            return self.input_width + max(block.carried_width for block in self.blocks)
        return max(block.residual_width(self.dim) for block in self.blocks)

    @property
    def streams_width(self) -> int:
        return self.dim * (self.streams.count if self.streams else 1)

    @cached_property
    def mixers(self) -> dict[AnyBlock, str]:
        """For the blocks that read a mixture of the streams. The others work on all of them."""
        own = ((block, name) for block in self.blocks for name in block.tensors(self.dim))
        return {block: MIXERS[name] for block, name in own if self.streams and name in MIXERS}

    @cached_property
    def lookups(self) -> dict[int, LookedUp]:
        """By layer."""
        found, start = {}, self.streams_width
        for layer, block, _ in self.sublayers:
            if lookup := block.lookup:
                found[layer], start = LookedUp(lookup, start), start + lookup.width
        return found

    @cached_property
    def given_width(self) -> int:
        """A node's input has these values after the residual's."""
        return max(block.given_width(self.dim) for block in self.blocks)

    @cached_property
    def table_width(self) -> int:
        return max(block.table_width for block in self.blocks)

    @property
    def input_width(self) -> int:
        """The embedding for each stream, and then the blocks' lookups.

        With a second table, it is the embedding twice and then the table's row.
        """
        if self.table_width:
            return 2 * self.dim + self.table_width
        return self.streams_width + sum(each.lookup.width for each in self.lookups.values())

    @cached_property
    def producers(self) -> dict[int, int]:
        """For each layer that reads another's state, that other layer."""
        latest: dict[AnyBlock, int] = {}
        found = {}
        for layer, block, _ in self.sublayers:
            if producer := block.producer:
                if producer not in latest:
                    raise UsageError(f"layer {layer} shares a cache that no earlier layer fills")
                found[layer] = latest[producer]
            latest[block] = layer
        return found

    @cached_property
    def leaders(self) -> tuple[int, ...]:
        """For each distinct block, the one whose units it must have: its producer, or itself."""
        return tuple(self.blocks.index(block.producer or block) for block in self.blocks)

    def can_cut_before(self, layer: int) -> bool:
        """A shared state does not leave its device, nor do the values that a step gives."""
        if 0 < layer <= max(block.last_given_layer for block in self.blocks):
            return False
        return not any(producer < layer <= sharer for sharer, producer in self.producers.items())

    @cached_property
    def sum_widths(self) -> tuple[int, ...]:
        return tuple(block.sum_width(self.dim) for block in self.blocks)

    @property
    def summed_values(self) -> int:
        """In all the sums of one token."""
        return sum(self.sum_widths[sublayer.kind] for sublayer in self.sublayers)

    @property
    def usual_context(self) -> int | None:
        """If a longer context would change the result at every position, or was not trained."""
        limits = [block.usual_context for block in self.blocks]
        if self.pooling:
            limits.append(self.pooling.usual_context)
        return min(filter(None, limits), default=None)

    @cached_property
    def tensors(self) -> dict[str, Declared]:
        own = self._own_tensors()
        return own | tensors_of(self.amendments, own)

    def _own_tensors(self) -> dict[str, Declared]:
        dim, table = self.dim, matrix(self.vocab, self.dim)
        found = {names.EMBEDDING: table}
        if self.table_width:
            found[names.LAYER_TABLE] = matrix(self.vocab, self.table_width)
        if self.learned_positions:
            found[names.POSITIONS] = Declared(Shape(self.context, dim), "f32")
        if self.segments:
            found[names.SEGMENTS] = Declared(Shape(self.segments, dim), "f32")
        if self.layer_norms:
            found |= layer_norm("token_embd_norm", dim)
        for index, layer in enumerate(self.layers):
            own = {name: kind for block in layer for name, kind in self.tensors_of(block).items()}
            found |= {f"blk.{index}.{name}": own[name] for name in sorted(own, key=_rank)}
        if self.pooling:  # an encoder's last block ends in a norm
            found |= {} if self.is_encoder else {names.FINAL_NORM: vector(dim)}
            return found | self.pooling.tensors(dim)
        found |= layer_norm("output_norm", dim) if self.layer_norms else {}
        found |= self._mixed({names.FINAL_NORM: vector(dim)}, HEAD_MIXER)
        return found | {names.HEAD: table}

    def tensors_of(self, block: AnyBlock) -> dict[str, Declared]:
        """With those of its mixer."""
        own, mixer = block.tensors(self.dim), self.mixers.get(block)
        return self._mixed(own, mixer) if mixer else own

    def _mixed(self, own: dict[str, Declared], mixer: str) -> dict[str, Declared]:
        if not self.streams:
            return own
        norms = (*MIXERS, names.FINAL_NORM) if self.streams.replaces_norms else ()
        kept = {name: declared for name, declared in own.items() if name not in norms}
        return self.streams.tensors(mixer, self.dim) | kept

    def check(self) -> None:
        """What the bounds of single numbers cannot say."""
        for block in self.blocks:
            block.check(self.dim)
        if not self.context:
            raise UsageError("the context length is 0")
        if self.is_encoder and self.context > MAX_WHOLE_ROWS:
            raise UsageError(f"an encoder's context can be {MAX_WHOLE_ROWS} at most")
        if any(sum(bool(block.pool) for block in self.layers[i]) > 1 for i in self.producers):
            raise UsageError("a layer that shares a cache has a second block with state")
        if self.table_width and not all(isinstance(b, _BESIDE_A_TABLE) for b in self.blocks):
            raise UsageError("a block cannot work on a residual that carries per-layer inputs")
        self._check_streams()
        for layer in set(self.layers):
            own = [name for block in layer for name in block.tensors(self.dim)]
            if len(set(own)) < len(own):
                raise UsageError("two blocks of a layer have the same tensors")

    def _check_streams(self) -> None:
        kinds = set(map(type, self.blocks))
        if not self.streams:
            if kinds & ONLY_ON_STREAMS or any(block.carried_width for block in self.blocks):
                raise UsageError("a block needs a residual of several streams")
            return
        whole = (b.sum_width(self.dim) for b in self.blocks if b not in self.mixers)
        if kinds - ON_STREAMS or set(whole) - {self.streams_width}:
            raise UsageError("a block cannot work on this residual's streams")
        ends = self.layer_norms, self.pooling, self.learned_positions, self.segments
        if any(ends) or self.logit_scale != 1:
            raise UsageError("a residual of several streams needs a plain embedding and head")
        if any(sum(bool(block.lookup) for block in layer) > 1 for layer in set(self.layers)):
            raise UsageError("two blocks of a layer look rows up")


def _rank(name: str) -> tuple[bool, ...]:
    """A layer's order of tensors. Cached weights are found by a digest of it, so it is fixed."""
    return name.endswith(".bias"), name.startswith("post_"), name[5:11] in ("q_norm", "k_norm")
