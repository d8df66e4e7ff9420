"""Gemma 4's mixture, which ends its layer by scaling the residual.

The shared expert and the routed ones have their own norms, before and after. A norm needs a whole
sum, so the two sums stay apart until `finish`.
"""

import dataclasses
from typing import TYPE_CHECKING, ClassVar

from dllama.errors import not_implemented
from dllama.graph.ops import MatMul, Normalize
from dllama.graph.shard import Part
from dllama.models.blocks.block import Declared, vector, weights
from dllama.models.blocks.feed_forward import hidden_channels
from dllama.models.blocks.mixture import Mixture
from dllama.models.blocks.scaling_feed_forward import scale_residual

if TYPE_CHECKING:
    from dllama.models.builder import Builder

_POST_NORMS = "post_ffw_norm_1", "post_ffw_norm_2"


class TwoSumMixture(Mixture, frozen=True, kw_only=True):
    shared_down: ClassVar[str] = "ffn_down"

    def tensors(self, dim: int) -> dict[str, Declared]:
        found = {name.replace("_shexp", ""): each for name, each in super().tensors(dim).items()}
        vectors = "router_norm", "pre_ffw_norm_2", *_POST_NORMS, "layer_output_scale"
        found |= weights(**dict.fromkeys(vectors, vector(dim)))
        return found | {"ffn_down_exps.scale": vector(self.experts)}

    def sum_width(self, dim: int) -> int:
        return 2 * dim

    def before(self, b: "Builder") -> None:
        scales = b.weight("ffn_down_exps", kind="scale")
        b.add(dataclasses.replace(self.route(b, b.norm("router_norm")), expert_scales=scales))

    def build_part(self, b: "Builder", part: Part) -> None:
        shared, routed = b.sum.split(2)
        if own := self.dense_units(b.grain).of(part.dense):
            hidden = hidden_channels(b, own, self.activation, b.norm("ffn_norm"))
            down = b.weight(self.shared_down, columns=own)
            b.add(MatMul(hidden.buffer, shared.buffer, (down,), label="down"))
        else:
            b.map(shared, 0.0)
        if part.units:
            mixed, norm = b.buffer("routed", b.dim), b.norm("pre_ffw_norm_2")
            self.mix(b, part.units, b.residual.buffer, norm, mixed.buffer, accumulate=False)
            b.map(routed, mixed)
        else:
            b.map(routed, 0.0)

    def finish(self, b: "Builder") -> None:
        shared, routed = sums = b.sum.split(2)
        for each, role in zip(sums, _POST_NORMS, strict=True):
            b.add(Normalize(each, each, b.dim, b.norm_eps, weight=b.weight(role)))
        b.add_normed(b.map(b.buffer("both sums", b.dim), shared + routed), "post_ffw_norm")
        scale_residual(b)

    def check(self, dim: int) -> None:
        super().check(dim)
        if self.shared_gate or not (self.shared and self.post_norm):
            raise not_implemented("a mixture of two sums without a plain shared expert or a norm")
