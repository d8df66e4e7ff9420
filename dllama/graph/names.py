"""The tensors that a config calls for, under GGUF's names, which every file format is mapped to."""

from typing import NamedTuple

from dllama.graph.config import ModelConfig

EMBEDDING = "token_embd.weight"
FINAL_NORM = "output_norm.weight"
HEAD = "output.weight"  # with tied embeddings, a second name for EMBEDDING


class Shape(NamedTuple):
    """A vector is one row, and always f32. So are a router's rows."""

    rows: int
    columns: int
    experts: int = 1


def in_layer(layer: int, role: str, kind: str = "weight") -> str:
    return f"blk.{layer}.{role}.{kind}"


def tensor_shapes(config: ModelConfig) -> dict[str, Shape]:
    dim, hidden = config.dim, config.hidden
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    weights = {
        "attn_norm": Shape(1, dim),
        "attn_q": Shape(queries, dim),
        "attn_k": Shape(keys, dim),
        "attn_v": Shape(keys, dim),
        "attn_output": Shape(dim, queries),
        "ffn_norm": Shape(1, dim),
    }
    suffix, experts = ("_exps", config.experts) if config.experts else ("", 1)
    weights[f"ffn_gate{suffix}"] = weights[f"ffn_up{suffix}"] = Shape(hidden, dim, experts)
    weights[f"ffn_down{suffix}"] = Shape(dim, hidden, experts)
    if config.experts:
        weights["ffn_gate_inp"] = Shape(config.experts, dim)
    if config.qk_norm:
        weights["attn_q_norm"] = weights["attn_k_norm"] = Shape(1, config.head_dim)
    if config.post_norms:
        weights["post_attention_norm"] = weights["post_ffw_norm"] = Shape(1, dim)
    biased = ["attn_q", "attn_k", "attn_v"] * config.qkv_bias + ["attn_output"] * config.out_bias

    shapes = {EMBEDDING: Shape(config.vocab, dim)}
    for layer in range(config.layers):
        shapes |= {in_layer(layer, role): shape for role, shape in weights.items()}
        shapes |= {in_layer(layer, role, "bias"): Shape(1, weights[role].rows) for role in biased}
    return shapes | {FINAL_NORM: Shape(1, dim), HEAD: Shape(config.vocab, dim)}
