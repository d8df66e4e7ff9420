"""Gemma 4's towers. They keep an image's shape, and scale it to a fixed budget of tokens."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from dllama.errors import UsageError, not_implemented
from dllama.families.shared.folder_settings import text_fields
from dllama.families.shared.towers import BICUBIC, Side, TowerSource, require_patches
from dllama.formats.fields import keyword, parsed
from dllama.formats.tensor import Shape, Tensor
from dllama.formats.views import Computed, Reordered, decoded, in_format
from dllama.graph.arrays import Floats
from dllama.graph.formula import Columns, Constant, Formula, gelu, relu
from dllama.graph.ops import Add, Normalize
from dllama.graph.step import USUAL_STEP_ROWS
from dllama.models.bounds import Positive
from dllama.models.vision.builder import TowerBuilder
from dllama.models.vision.tower import POSITIONS, TILE, Colours, Grid, Tower, axial_rope

_ROLES = {
    "patch_embedder.input_proj": "v.patch_embd",
    "patch_embedder.position_embedding_table": "v.position_embd",
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
    **{f"self_attn.{role}_proj": f"attn_{role}" for role in "qkv"},
    **{f"self_attn.{role}_norm": f"attn_{role}_norm" for role in "qk"},
    "self_attn.o_proj": "attn_out",
    **{f"mlp.{role}_proj": f"ffn_{role}" for role in ("gate", "up", "down")},
    "std": "v.std",
    "std_scale": "v.std_scale",
    "embed_vision.embedding_projection": "mm.input_projection",
}
_UNIFIED_ROLES = {
    f"{prefix}.{module}": role
    for prefix in ("vision_embedder", "embed_vision")
    for module, role in {
        "patch_ln1": "v.patch_norm.1",
        "patch_dense": "v.patch_embd",
        "patch_ln2": "v.patch_norm.2",
        "pos_embedding": "v.position_embd",
        "pos_norm": "v.patch_norm.3",
        "embedding_projection": "mm.input_projection",
        "multimodal_embedder.embedding_projection": "mm.input_projection",
    }.items()
}
_STANDARD = {"v.std.bias": "v.std_bias", "v.std_scale.weight": "v.std_scale"}
_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "patch_size": 16,
}
_LAYER_NORM_EPS = 1e-5  # PyTorch's


class _Keys(Struct):
    pooling_kernel_size: Side = 3
    rms_norm_eps: Positive | None = None
    rope_parameters: dict[str, Any] | None = None
    max_soft_tokens: Annotated[int, Meta(ge=1, le=8192)] = 280
    mm_embed_dim: Any = 3840


@dataclass(frozen=True, kw_only=True, eq=False)
class _Budgeted(Tower):
    mark = "<|image|>"
    tokens: int  # the most

    def __post_init__(self) -> None:
        require_patches(self.most_patches)
        if self.both_ways and self.tokens > USUAL_STEP_ROWS:
            raise not_implemented(f"a max_soft_tokens above {USUAL_STEP_ROWS} in this model")

    @property
    def most_patches(self) -> int:
        return self.tokens * self.merge**2

    def grids(self, width: int, height: int) -> list[Grid]:
        side = self.patch * self.merge
        factor = math.sqrt(self.tokens * side**2 / (width * height))
        grid = Grid(math.floor(factor * height / side), math.floor(factor * width / side))
        if not grid.size:
            longer = min(max(width, height) // min(width, height), self.tokens)
            grid = Grid(1, longer) if width > height else Grid(longer, 1)
        if max(grid) * self.merge > self.tensors[POSITIONS].shape.rows:
            raise UsageError(f"an image of {width} x {height} is too narrow for this model")
        return [grid]

    def framed(self, width: int, height: int) -> str:
        return f"<|image>{TILE}<image|>"

    def positions(self, patches: Grid) -> Floats:
        table = self.tensors[POSITIONS]
        return decoded(table, 0, 0, patches.columns) + decoded(table, 1, 0, patches.rows)[:, None]

    def _take_positions(self, b: TowerBuilder) -> None:
        rows = self.tensors[POSITIONS].shape.rows if POSITIONS in self.tensors else 1
        b.take(POSITIONS, Shape(rows, self.dim, 2))

    def _project(self, b: TowerBuilder, x: Columns) -> Columns:
        tokens = b.buffer("tokens", self.text_dim)
        return b.linear(b.rms_norm(x, None), tokens, "mm.input_projection", biased=False)


@dataclass(frozen=True, kw_only=True, eq=False)
class _Layered(_Budgeted):
    averages = True
    theta: float

    def write(self, b: TowerBuilder) -> None:
        self._take_positions(b)
        x = self.embedded(b, biased=False)
        for layer in range(self.layers):
            self._attention(b, x, f"v.blk.{layer}.")
            self._feed_forward(b, x, f"v.blk.{layer}.")
        b.end(x)
        merged = self.merged(b)
        pooled = merged * self.dim**0.5
        if b.has("v.std_bias"):
            pooled = (pooled - b.vector("v.std_bias", self.dim)) * b.vector("v.std_scale", self.dim)
        b.end(self._project(b, b.map(merged, pooled)))

    def _attention(self, b: TowerBuilder, x: Columns, at: str) -> None:
        normed, qkv, size = (
            b.rms_norm(x, at + "ln1"),
            b.buffer("qkv", 3 * x.width),
            x.width // self.heads,
        )
        for role, part in zip("qkv", qkv.split(3), strict=True):
            _clipped(b, normed, part, f"{at}attn_{role}")
        b.add(Normalize(part, part, size, self.eps))
        norms = b.norm(at + "attn_q_norm", size), b.norm(at + "attn_k_norm", size)
        heads = b.attend(qkv, self.heads, axial_rope(size, self.theta, (2, 1)), 1.0, norms)
        result = _clipped(b, heads, b.buffer("sum", x.width), at + "attn_out")
        b.add(Add(result.buffer, x.buffer, norm=b.norm(at + "attn_post_norm", x.width)))

    def _feed_forward(self, b: TowerBuilder, x: Columns, at: str) -> None:
        normed = b.rms_norm(x, at + "ln2")
        gate, up = (
            _clipped(b, normed, b.buffer(role, self.hidden), f"{at}ffn_{role}")
            for role in ("gate", "up")
        )
        result = _clipped(b, b.map(up, gelu(gate) * up), b.buffer("sum", x.width), at + "ffn_down")
        b.add(Add(result.buffer, x.buffer, norm=b.norm(at + "ffn_post_norm", x.width)))


@dataclass(frozen=True, kw_only=True, eq=False)
class _Unified(_Budgeted):
    """It has no layers: the text layers get large patches, nearly as they are."""

    def write(self, b: TowerBuilder) -> None:
        self._take_positions(b)
        b.eps, x = _LAYER_NORM_EPS, b.buffer("embedded", self.dim)
        patches = b.layer_norm(b.buffer("patches", 3 * self.patch**2), "v.patch_norm.1")
        normed = b.layer_norm(b.linear(patches, x, "v.patch_embd"), "v.patch_norm.2")
        b.end(b.layer_norm(b.map(x, normed + b.buffer("positions", self.dim)), "v.patch_norm.3"))
        b.eps = self.eps
        b.end(self._project(b, self.merged(b)))


def read(source: TowerSource) -> Tower:
    keys, text = parsed(source.vision, _Keys), source.text
    merge = parsed(source.model.get("projector.scale_factor", keys.pooling_kernel_size), Side)
    is_unified = source.projector == "gemma4uv" or "unified" in keyword(
        source.model.get("model_type")
    )
    # GGUF does not say. Of the released models, those with an input for each layer are causal.
    sees_ahead = not text.table_width
    if not source.projector:
        usual = "vision" if is_unified else None
        sees_ahead = text_fields(source.model).get("use_bidirectional_attention", usual) == "vision"
    pools = [index for index, pool in enumerate(text.pools) if pool.window or is_unified]
    shared: dict[str, Any] = {
        "tokens": parsed(source.processor, _Keys).max_soft_tokens,
        "filler": parsed(text_fields(source.model).get("pad_token_id") or 0, int),
        "channels_last": not source.projector,
        "both_ways": tuple(pools) if sees_ahead else (),
    }
    colours = source.colours(resample=BICUBIC, do_normalize=False)
    if is_unified:
        return _unified(source, keys, merge, shared | {"colours": colours})
    sizes = source.sizes(_DEFAULTS)
    sizes["eps"], size = keys.rms_norm_eps or sizes["eps"], sizes["dim"] // sizes["heads"]
    if size % 4 or source.vision.get("head_dim", size) != size:
        raise not_implemented(f"a vision tower with heads of {source.vision.get('head_dim', size)}")
    tensors = {_STANDARD.get(name, name): t for name, t in source.named(_ROLES).items()}
    scale, shift = tuple(2 * s for s in colours.scale), tuple(2 * s - 1 for s in colours.shift)
    return _Layered(
        **sizes | shared,
        tensors={name: _with_halves_paired(name, t, size) for name, t in tensors.items()},
        colours=Colours(colours.resample, scale, shift),
        merge=merge,
        theta=parsed((keys.rope_parameters or {}).get("rope_theta", 100.0), Positive),
    )


def _unified(source: TowerSource, keys: _Keys, merge: int, shared: dict[str, Any]) -> Tower:
    none = dict.fromkeys(("intermediate_size", "num_hidden_layers", "num_attention_heads"), 1)
    sizes = source.sizes(_DEFAULTS | {"hidden_size": keys.mm_embed_dim}, none)
    sizes |= {"eps": keys.rms_norm_eps or sizes["eps"], "patch": sizes["patch"] * merge}
    tensors = source.named(_UNIFIED_ROLES)
    if not source.projector and (table := tensors.get(POSITIONS)):  # [places, axis, dim]
        axes, dim, places = table.shape
        tensors[POSITIONS] = Computed(
            table, Shape(places, dim, axes), lambda w: w.reshape(places, axes, dim).swapaxes(0, 1)
        )
    return _Unified(**sizes | shared, tensors=tensors, merge=1)


def _with_halves_paired(name: str, tensor: Tensor, size: int) -> Tensor:
    """Each half of a head turns by itself. With its middle quarters swapped, it turns as usual."""
    role, _, kind = name.rpartition(".")
    if kind != "weight" or not role.endswith(("attn_q", "attn_k", "attn_q_norm", "attn_k_norm")):
        return tensor
    order = tuple(np.arange(size).reshape(2, 2, -1).swapaxes(0, 1).ravel().tolist())
    return Reordered(in_format(tensor, "f32") if tensor.shape.rows == 1 else tensor, order)


def _clipped(b: TowerBuilder, src: Columns, dst: Columns, role: str) -> Columns:
    """A product whose input and result may each have bounds."""
    if (bounded := _bounded(b, src, f"{role}.input")) is not src:
        src = b.map(b.buffer("clipped", src.width), bounded)
    b.linear(src, dst, role, biased=False)
    if (bounded := _bounded(b, dst, f"{role}.output")) is not dst:
        b.map(dst, bounded)
    return dst


def _bounded(b: TowerBuilder, x: Columns, role: str) -> Formula:
    result: Formula = x
    for name in filter(b.has, (f"{role}_min", f"{role}_max")):
        if math.isfinite(bound := decoded(b.take(name, Shape(1, 1)), 0, 0, 1).item()):
            is_least = name.endswith("min")
            result = result + relu(Constant(bound) - x) if is_least else result - relu(x - bound)
    return result
