"""A model as one run uses it: all that a node must know to build its ops."""

from dataclasses import replace
from functools import cached_property
from itertools import starmap
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from dllama.graph.graph import FloatType
from dllama.graph.long_steps import MAX_LONG_ROWS
from dllama.graph.pools import PAGE_POSITIONS, Pool
from dllama.graph.quarters import QUARTERS
from dllama.graph.shard import Part, Shard, Span
from dllama.graph.step import USUAL_STEP_ROWS, most_rows
from dllama.graph.weight_formats import FORMATS
from dllama.models.amendments import Amendment
from dllama.models.blocks.block import Units
from dllama.models.bounds import Count, Positions
from dllama.models.config import ModelConfig

_LOGITS, _LEAST_LOGIT_ROWS, _FEW_LOGIT_ROWS = 16 << 20, 64, 8
_PAGES_A_SLOT, _LEAST_SLOTS, _MOST_SLOTS = 4, 8, 16  # for each context
_EXPERT_ROLES = "ffn_down_exps", "ffn_down_shexp"


def _role(tensor: str) -> str:
    return tensor.split(".")[-2]


class DraftShape(Struct, frozen=True):
    config: ModelConfig
    formats: dict[str, str]


class ModelSpec(Struct, frozen=True, dict=True):
    config: ModelConfig
    formats: dict[str, str]  # tensor name -> weight format
    context: Positions
    choosable: int  # ids from here on only pad the vocabulary
    activations: FloatType = "f32"
    kv_type: FloatType = "f16"
    sequences: Count = 1  # how many full contexts the pools have room for
    replies: Count = 1  # that a step may serve
    step_rows: Annotated[int, Meta(ge=USUAL_STEP_ROWS, le=MAX_LONG_ROWS)] = USUAL_STEP_ROWS
    long_rows: Annotated[int, Meta(ge=0, le=MAX_LONG_ROWS)] = 0  # the most in a long step
    few_logits: bool = False  # memory is tight, so a text is scored in shorter steps
    in_quarters: bool = False  # experts may be cut inside their K-quant blocks
    yields_residuals: bool = False  # a step also returns what its head would read, for every row
    draft_layer: DraftShape | None = None  # which the root holds beside its shard

    def unplanned(self) -> "ModelSpec":
        """Without what only a plan can choose."""
        return structs.replace(
            self, step_rows=USUAL_STEP_ROWS, long_rows=0, few_logits=False, in_quarters=False
        )

    @cached_property
    def draft(self) -> "ModelSpec | None":
        """The draft layer as a model of its own. It has a page for each of this one's."""
        if not (layer := self.draft_layer):
            return None
        own = {"config": layer.config, "formats": layer.formats}
        return structs.replace(self, **own, draft_layer=None, in_quarters=False)

    @cached_property
    def pools(self) -> tuple[Pool, ...]:
        return tuple(
            replace(pool, size=self.sequences * self._ids_a_context(pool))
            for pool in self.config.pools
        )

    @cached_property
    def most_rows(self) -> int:
        """Of a step."""
        return most_rows(self.config.pools, self.context, self.step_rows)

    @cached_property
    def logit_rows(self) -> int:
        """The most rows of a step whose logits may be wanted. With a head, a power of two."""
        if self.config.pooling:
            return self.most_rows
        usual = max(_LOGITS // self.config.vocab, _LEAST_LOGIT_ROWS)
        fitting = _FEW_LOGIT_ROWS if self.few_logits else usual
        bits = max(fitting.bit_length() - 1, (self.replies - 1).bit_length())
        return min(1 << bits, USUAL_STEP_ROWS)

    @cached_property
    def units(self) -> tuple[Units, ...]:
        """Of each distinct block."""
        return tuple(block.units(self.config.dim, self.grain) for block in self.config.blocks)

    @cached_property
    def dense_units(self) -> tuple[Units, ...]:
        return tuple(block.dense_units(self.grain) for block in self.config.blocks)

    def part(self, kind: int, units: Span) -> Part:
        """With the same share of that block's dense units."""
        dense, whole = len(self.dense_units[kind].all), len(self.units[kind].all)
        edges = ((2 * edge * dense + whole) // (2 * whole) for edge in (units.start, units.stop))
        return Part(units, Span(*edges))

    def parts(self, shard: Shard) -> list[Part]:
        """Of each distinct block, in the layers that are not its `whole_layers`."""
        if shard.dense:
            return [*map(Part, shard.units, shard.dense)]
        return [*starmap(self.part, enumerate(shard.units))]

    @cached_property
    def whole(self) -> Shard:
        layers, vocab = Span(0, len(self.config.layers)), Span(0, self.config.head_rows)
        return Shard(layers, tuple(units.all for units in self.units), vocab, False)

    @cached_property
    def footprints(self) -> dict[tuple[Shard, bool], Any]:
        """Those that a plan has worked out: each takes milliseconds, and a start asks for many."""
        return {}

    @cached_property
    def amendments(self) -> dict[str, Amendment]:
        return {each.tensor: each for each in self.config.amendments}

    def grain(self, role: str) -> int:
        """A role's columns are cut on multiples of this: its largest block in any layer."""
        return self._grains[role]

    def tensor_grain(self, name: str) -> int:
        """The columns in one of its blocks, or in a quarter if it may be cut so."""
        kind = self.formats[name]
        is_finer = self.in_quarters and _role(name) in _EXPERT_ROLES and kind in QUARTERS
        return (QUARTERS if is_finer else FORMATS)[kind].block_values

    @cached_property
    def _grains(self) -> dict[str, int]:
        grains: dict[str, int] = {}
        for name in self.formats:
            role = _role(name)
            grains[role] = max(grains.get(role, 1), self.tensor_grain(name))
        return grains

    def _ids_a_context(self, pool: Pool) -> int:
        pages = -(-self.context // PAGE_POSITIONS)
        if pool.kind == "slots":  # for running sequences, their drafts and snapshots
            return min(max(pages // _PAGES_A_SLOT, _LEAST_SLOTS), _MOST_SLOTS)
        if pool.both_ways:  # one step's rows, and a part page for each text
            return -(-self.most_rows // PAGE_POSITIONS) + self.replies
        if pool.window:  # the window, one step's rows, and a part page at each end
            rows = max(self.long_rows, self.step_rows)
            return min((pool.window + rows) // PAGE_POSITIONS + 3, pages)
        return pages
