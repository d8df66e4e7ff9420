"""A mixture of feed-forwards, of which a router picks a few for each token.

A unit is one block, or quarter, of one expert's channels. Units run through all experts' first,
then their second. A cut between two blocks shares out every token's work evenly; a cut within one
does so on average, and can give a device any share of the memory. The dense units are the channels
of a shared expert, which every token uses.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

from msgspec import Meta
from msgspec.structs import replace

from dllama.errors import UsageError
from dllama.formats.tensor import Shape
from dllama.graph.formula import Columns, Spread, sigmoid
from dllama.graph.ops import Activation, Add, Experts, MatMul, Norm, Route, Scoring
from dllama.graph.shard import Part, Span
from dllama.models.blocks.block import (
    SAMPLE_WIDTH,
    Block,
    Declared,
    Grain,
    Units,
    channels,
    fewer_channels,
    vector,
    weights,
)
from dllama.models.blocks.feed_forward import hidden_channels, matrices
from dllama.models.bounds import Count, Positive, Width

if TYPE_CHECKING:
    from dllama.models.builder import Builder


class Mixture(Block, frozen=True, kw_only=True):
    hidden: Width  # of one expert
    experts: Count
    active: Annotated[int, Meta(ge=1, le=32)]
    activation: Activation | None = "silu"  # None: no gate, and relu(up)²
    normalize: bool = True  # the chosen experts' weights sum to 1
    post_norm: bool = False  # the output is normalised before it joins the residual
    biases: bool = False  # of the router and of every expert's matrices
    # As `Route` has them:
    scoring: Scoring = "softmax"
    selection_bias: bool = False
    groups: Count = 1
    kept_groups: Count = 1
    routed_scale: Positive = 1.0
    shared: Annotated[int, Meta(ge=0, le=1 << 20)] = 0  # the channels of the shared expert
    shared_gate: bool = False  # one sigmoid multiplies its output
    shared_down: ClassVar[str] = "ffn_down_shexp"

    def tensors(self, dim: int) -> dict[str, Declared]:
        routed = matrices(dim, self.hidden, self.activation, "_exps", self.experts)
        found = weights(ffn_norm=vector(dim)) | routed
        found["ffn_gate_inp.weight"] = Declared(Shape(self.experts, dim), "f32")
        if self.biases:
            found["ffn_gate_inp.bias"] = vector(self.experts)
            for name, (shape, _) in routed.items():
                bias = Declared(Shape(self.experts, shape.rows), "f32")
                found[name.replace("weight", "bias")] = bias
        if self.selection_bias:
            found["exp_probs_b.bias"] = vector(self.experts)
        if self.shared:
            found |= matrices(dim, self.shared, self.activation, "_shexp")
        if self.shared_gate:
            found |= weights(ffn_gate_inp_shexp=vector(dim))
        return found | weights(post_ffw_norm=vector(dim)) if self.post_norm else found

    def units(self, dim: int, grain: Grain) -> Units:
        blocks = len(channels(self.hidden, grain("ffn_down_exps")).all)
        return Units("expert slices", blocks * self.experts, step=self.experts)

    def dense_units(self, grain: Grain) -> Units:
        size = channels(self.shared, grain(self.shared_down)).size if self.shared else 1
        return super().dense_units(grain)._replace(whole=self.shared, size=size)

    @property
    def is_sparse(self) -> bool:
        return True

    def before(self, b: "Builder") -> None:
        b.add(self.route(b, b.input_norm("ffn_norm")))

    def route(self, b: "Builder", norm: Norm | None) -> Route:
        return Route(
            b.residual.buffer,
            self._routes(b),
            b.weight("ffn_gate_inp"),
            norm,
            self.active,
            self.normalize,
            exact=b.on_host,
            scoring=self.scoring,
            bias=b.bias("ffn_gate_inp") if self.biases else None,
            selection_bias=b.bias("exp_probs_b") if self.selection_bias else None,
            groups=self.groups,
            kept_groups=self.kept_groups,
            scale=self.routed_scale,
        )

    def build_part(self, b: "Builder", part: Part) -> None:
        """The residual may be the sum, so all that reads it comes before the first addition."""
        own = self.dense_units(b.grain).of(part.dense)
        shared = self._shared_channels(b, own) if own else None
        if part.units:
            self.add_experts(b, part.units)
        if shared:
            down, adds = b.weight(self.shared_down, columns=own), b.accumulates or bool(part.units)
            b.add(MatMul(shared.buffer, b.sum.buffer, (down,), accumulate=adds, label="down"))

    def add_experts(self, b: "Builder", units: Span) -> None:
        self.mix(b, units, b.residual.buffer, b.input_norm("ffn_norm"), b.sum.buffer, b.accumulates)

    def mix(
        self, b: "Builder", units: Span, src: str, norm: Norm | None, dst: str, accumulate: bool
    ) -> None:
        def bias(role: str, columns: Span | None) -> str | None:
            return b.weight(role, experts, columns, kind="bias") if self.biases else None

        all_channels = channels(self.hidden, b.grain("ffn_down_exps"))
        for index, (blocks, experts) in enumerate(self._rectangles(units)):
            own = all_channels.of(blocks)
            op = Experts(
                src,
                dst,
                self._routes(b),
                b.weight("ffn_gate_exps", rows=own, experts=experts) if self.activation else None,
                b.weight("ffn_up_exps", rows=own, experts=experts),
                b.weight("ffn_down_exps", columns=own, experts=experts),
                self.activation or "silu",
                norm,
                self.active,
                first=experts.start,
                held=len(experts),
                total=self.experts,
                accumulate=accumulate or index > 0,
                gate_bias=bias("ffn_gate_exps", own) if self.activation else None,
                up_bias=bias("ffn_up_exps", own),
                down_bias=None if blocks.start else bias("ffn_down_exps", None),  # once an expert
            )
            b.add(op)

    def _shared_channels(self, b: "Builder", own: Span) -> Columns:
        hidden = hidden_channels(b, own, self.activation, b.input_norm("ffn_norm"), "_shexp")
        if self.shared_gate:
            gate, weight = b.buffer("shared gate", 1), b.weight("ffn_gate_inp_shexp")
            b.add(MatMul(b.residual.buffer, gate.buffer, (weight,), norm=b.input_norm("ffn_norm")))
            b.map(hidden, sigmoid(Spread(gate, len(own))) * hidden)
        return hidden

    def finish(self, b: "Builder") -> None:
        if self.post_norm:
            b.add(Add(b.sum.buffer, b.residual.buffer, norm=b.norm("post_ffw_norm")))

    def check(self, dim: int) -> None:
        if self.active > self.experts:
            raise UsageError(f"{self.active} of {self.experts} experts cannot be active")
        size, rest = divmod(self.experts, self.groups)
        if rest or not self.active <= size * self.kept_groups <= self.experts:
            raise UsageError(
                f"{self.active} of {self.experts} experts cannot come from "
                f"{self.kept_groups} of {self.groups} equal groups"
            )
        if self.shared_gate and not self.shared:
            raise UsageError("there is a shared expert's gate, but no shared expert")

    def narrowed(self, share: float, grain: Grain) -> Self:
        experts = min(self.experts, 2 * self.active)
        sizes = {"hidden": self.hidden, "shared": self.shared}
        narrower = {name: fewer_channels(count, share) for name, count in sizes.items()}
        return replace(self, experts=experts, groups=1, kept_groups=1, **narrower)

    def sample(self) -> Self:
        """With every expert chosen, rounding cannot flip the choice."""
        sizes = {"hidden": SAMPLE_WIDTH, "shared": self.shared and SAMPLE_WIDTH}
        return replace(self, **sizes, experts=3, active=3, groups=1, kept_groups=1)

    def _routes(self, b: "Builder") -> str:
        return b.buffer("routes", 2 * self.active).buffer

    def _rectangles(self, units: Span) -> Iterator[tuple[Span, Span]]:
        """The units as blocks and experts: a part block, whole blocks, and a part block."""
        start = units.start
        while start < units.stop:
            block, first = divmod(start, self.experts)
            whole = 0 if first else (units.stop - start) // self.experts
            blocks = Span(block, block + max(whole, 1))
            experts = Span(first, min(first + units.stop - start, self.experts))
            yield blocks, experts
            start += len(blocks) * len(experts)
