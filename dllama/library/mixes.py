"""Which block format each matrix gets under a weight type. The K types mix as llama.cpp's do."""

from dllama.families.shared import registry
from dllama.formats.encoding import MIXES
from dllama.graph.weight_formats import FORMATS
from dllama.models import names
from dllama.models.config import ModelConfig

_IN_SMALL_BLOCKS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}


def formats_under(config: ModelConfig, kind: str) -> dict[str, str]:
    """For the tensors that a weight type applies to. Factors are only ever widened."""
    kinds = ("matrix", "factor") if kind == "f32" else ("matrix",)
    shapes = {name: each.shape for name, each in config.tensors.items() if each.kind in kinds}
    if kind not in MIXES:
        return dict.fromkeys(shapes, kind)
    mix = dict.fromkeys(shapes, MIXES[kind]) | _wider(config, MIXES[kind])
    return {name: _fitting(mix[name], shape.columns) for name, shape in shapes.items()}


def _wider(config: ModelConfig, usual: str) -> dict[str, str]:
    """The matrices whose errors cost the most."""
    layers, family = len(config.layers), registry.named(config.family)
    experts = _expert_count(config)
    tables = (names.EMBEDDING, names.LAYER_TABLE) if config.tied_embeddings else ()
    wider = dict.fromkeys((names.HEAD, *tables), "q6_k")

    downs = _of_roles(config, "ffn_down", "ffn_down_exps", "ffn_down_shexp")
    for count, (name, layer) in enumerate(downs.items()):
        if _is_favoured(layer if experts > 1 else count, layers):
            wider[name] = "q6_k"

    values = _of_roles(config, "attn_v", "attn_qkv")
    # Llama's and Qwen2's of 70B share each value head among eight, so a bit more costs little.
    is_70b = layers == 80 and family.architecture in ("llama", "qwen2") and _shares_values(config)
    for count, name in enumerate(values):
        if _is_favoured(count, len(values)):
            wider[name] = "q6_k"
        elif is_70b and usual == "q4_k":
            wider[name] = "q5_k"

    if experts == 8:  # beside so many experts, attention is small
        wider |= dict.fromkeys([*values, *_of_roles(config, "attn_k")], "q8_0")
        if usual == "q4_k":
            wider |= dict.fromkeys(_of_roles(config, "attn_output"), "q5_k")
    if "attn_qkv" in family.gguf_fused:  # one tensor has one type
        for name, layer in _of_roles(config, "attn_q", "attn_k").items():
            wider[name] = wider.get(names.in_layer(layer, "attn_v"), usual)
    return wider


def _is_favoured(place: int, count: int) -> bool:
    """The first and the last eighth, and every third between them."""
    first, last = count // 8, 7 * count // 8
    return not first <= place < last or (place - first) % 3 == 2


def _of_roles(config: ModelConfig, *roles: str) -> dict[str, int]:
    """The tensors that the model has, in order, each with its layer."""
    layers = range(len(config.layers))
    possible = {names.in_layer(layer, role): layer for layer in layers for role in roles}
    return {name: layer for name, layer in possible.items() if name in config.tensors}


def _expert_count(config: ModelConfig) -> int:
    stacks = _of_roles(config, "ffn_down_exps")
    return max((config.tensors[name].shape.experts for name in stacks), default=1)


def _shares_values(config: ModelConfig) -> bool:
    queries, values = (config.tensors[names.in_layer(0, role)] for role in ("attn_q", "attn_v"))
    return values.shape.rows < queries.shape.rows


def _fitting(wanted: str, columns: int) -> str:
    choices = wanted, _IN_SMALL_BLOCKS.get(wanted, wanted), "f16"
    return next(name for name in choices if columns % FORMATS[name].block_values == 0)
