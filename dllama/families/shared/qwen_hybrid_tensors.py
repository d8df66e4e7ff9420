"""The ways in which files of Qwen3-Next and Qwen3.5 fuse and order their tensors."""

from functools import partial

import numpy as np
from msgspec.structs import replace

from dllama.errors import UsageError
from dllama.families.shared import scan_mixers
from dllama.families.shared.assemble import taken
from dllama.families.shared.family import Model
from dllama.families.shared.llama_like import with_blocks
from dllama.families.shared.scan_mixers import layers_with
from dllama.formats.gathered import GatheredColumns, GatheredRows, Order
from dllama.formats.gguf_file import Entry
from dllama.formats.tensor import Shape, Tensor
from dllama.formats.views import Computed, Converted, Rows, in_format
from dllama.models.blocks.delta_net import DeltaNet
from dllama.models.blocks.gated_attention import GatedAttention
from dllama.models.config import ModelConfig

Tensors = dict[str, Tensor]


def from_folder(config: ModelConfig, tensors: Tensors) -> Tensors:
    for name, tensor in tensors.items():
        if name.endswith("_norm.weight") and not name.endswith("ssm_norm.weight"):
            tensors[name] = Converted(tensor, "f32", added=1.0)
    for at, mixer in layers_with(DeltaNet, config):
        scan_mixers.view_folder(tensors, at, mixer)
        _norm_for_each_head(tensors, at, mixer)
    return _separated(config, tensors)


def from_gguf(config: ModelConfig, stored: Tensors) -> Tensors:
    tensors = scan_mixers.without_drafts(stored)
    for at, mixer in layers_with(DeltaNet, config):
        scan_mixers.view_gguf(tensors, at, Shape(1, mixer.heads))
        _norm_for_each_head(tensors, at, mixer)
    return _separated(config, tensors)


def from_adapter(config: ModelConfig, changes: Tensors, is_tiled: bool) -> Tensors:
    changes = _separated(config, changes)
    for at, mixer in layers_with(DeltaNet, config):
        if mixer.ratio > 1 and mixer.tiled != is_tiled:
            own = [name for name in changes if name.startswith(at) and name in config.tensors]
            changes |= {name: taken(changes, name, config.tensors[name].shape) for name in own}
            _move_heads(changes, at, mixer, to_tiled=mixer.tiled)
    return changes


def _norm_for_each_head(tensors: Tensors, at: str, mixer: DeltaNet) -> None:
    norm = taken(tensors, name := f"{at}ssm_norm.weight", Shape(1, mixer.value_size))
    tensors[name] = Computed(norm, Shape(1, mixer.values), partial(np.tile, reps=mixer.heads))


def _separated(config: ModelConfig, tensors: Tensors) -> Tensors:
    def deal(name: str, turns: int, sizes: list[int]) -> tuple[Tensor, list[Order]]:
        """Of a matrix that has, head after head, so many rows of each part."""
        whole = taken(tensors, name, Shape(turns * sum(sizes), config.dim))
        rows = np.split(np.arange(whole.shape.rows).reshape(turns, -1), np.cumsum(sizes)[:-1], 1)
        return whole, [tuple(part.ravel().tolist()) for part in rows]

    for at, block in layers_with(GatedAttention, config):
        if f"{at}attn_qkv.weight" in tensors:
            queries, keys = 2 * block.heads * block.head_dim, block.kv_heads * block.head_dim
            whole, parts = deal(f"{at}attn_qkv.weight", 1, [queries, keys, keys])
            for letter, rows in zip("qkv", parts, strict=True):
                tensors[f"{at}attn_{letter}.weight"] = Rows(whole, rows[0], len(rows))
        if f"{at}attn_q.weight" in tensors:
            whole, (q, gate) = deal(f"{at}attn_q.weight", block.heads, [block.head_dim] * 2)
            tensors[f"{at}attn_q.weight"] = GatheredRows(whole, q)
            tensors[f"{at}attn_gate.weight"] = GatheredRows(whole, gate)

    for at, mixer in layers_with(DeltaNet, config):
        if f"{at}ssm_in.weight" in tensors:
            sizes = [mixer.key_size] * 2 + [mixer.ratio * mixer.value_size] * 2
            whole, (q, k, v, z) = deal(f"{at}ssm_in.weight", mixer.groups, sizes)
            tensors[f"{at}attn_qkv.weight"] = GatheredRows(whole, q + k + v)
            tensors[f"{at}attn_gate.weight"] = GatheredRows(whole, z)
        if f"{at}ssm_ba.weight" in tensors:
            whole, (beta, alpha) = deal(f"{at}ssm_ba.weight", mixer.groups, [mixer.ratio] * 2)
            tensors[f"{at}ssm_beta.weight"] = GatheredRows(whole, beta)
            tensors[f"{at}ssm_alpha.weight"] = GatheredRows(whole, alpha)
    return tensors


def tiled(model: Model) -> Model:
    """The same model, with its value heads in the order that Qwen3.5's GGUF files have."""
    tensors, changed = dict(model.tensors), {}
    for at, mixer in layers_with(DeltaNet, model.config):
        if mixer.tiled or mixer.ratio == 1:
            continue
        changed[mixer] = replace(mixer, tiled=True)
        _move_heads(tensors, at, mixer, to_tiled=True)
    config = with_blocks(
        model.config, lambda _, b: changed.get(b, b) if isinstance(b, DeltaNet) else b
    )
    return Model(config, tensors)


def _move_heads(tensors: Tensors, at: str, mixer: DeltaNet, to_tiled: bool) -> None:
    """In whichever of a layer's tensors are there."""
    sizes = (mixer.groups, mixer.ratio) if to_tiled else (mixer.ratio, mixer.groups)
    order = np.arange(mixer.values).reshape(*sizes, -1).swapaxes(0, 1)
    values, heads = order.ravel(), order[..., 0].ravel() // mixer.value_size
    channels = np.concatenate([np.arange(2 * mixer.keys), values + 2 * mixer.keys])
    by_rows = {"attn_qkv": channels, "ssm_conv1d": channels, "attn_gate": values}
    for role, rows in (by_rows | {"ssm_beta": heads, "ssm_alpha": heads}).items():
        if (name := f"{at}{role}.weight") in tensors:
            tensors[name] = GatheredRows(tensors[name], tuple(rows.tolist()))
    for name in (f"{at}ssm_a_log.weight", f"{at}ssm_dt.bias", f"{at}ssm_out.weight"):
        if name in tensors:
            tensors[name] = _with_columns_moved(name, tensors[name], tuple(heads.tolist()))


def _with_columns_moved(name: str, tensor: Tensor, heads: Order) -> Tensor:
    if (moved := GatheredColumns(tensor, heads)).is_possible:
        return moved
    if isinstance(tensor, Converted):  # its blocks are still to be made
        floats = Converted(tensor.source, "f32", tensor.added)
        return Converted(GatheredColumns(floats, heads), tensor.format)
    raise UsageError(
        f"GGUF wants the heads of {name} in another order, but they are not whole "
        f"{moved.format} blocks; use f16 or f32"
    )


def to_gguf(config: ModelConfig, entries: dict[str, Entry], interleaves: bool) -> None:
    """`interleaves`: DeltaNet's two small projections become one."""

    def interleave(at: str, roles: tuple[str, str], fused: str, size: int) -> None:
        pair = [entries.pop(f"{at}{role}.weight").parts[0] for role in roles]
        if pair[0].format != pair[1].format:
            pair = [in_format(tensor, "f32") for tensor in pair]
        rows = pair[0].shape.rows
        parts: list[Tensor] = [Rows(t, start, size) for start in range(0, rows, size) for t in pair]
        entries[f"{at}{fused}.weight"] = Entry(parts, (2 * rows, config.dim))

    for at, block in layers_with(GatedAttention, config):
        interleave(at, ("attn_q", "attn_gate"), "attn_q", block.head_dim)
    for at, mixer in layers_with(DeltaNet, config):
        if interleaves:
            interleave(at, ("ssm_beta", "ssm_alpha"), "ssm_ba", mixer.ratio)
        scan_mixers.write_rates(entries, at, (mixer.heads,))
        name, size = f"{at}ssm_norm.weight", mixer.value_size
        first_head = partial(np.take, indices=range(size))
        entries[name] = Entry(
            [Computed(entries[name].parts[0], Shape(1, size), first_head)], (size,)
        )
