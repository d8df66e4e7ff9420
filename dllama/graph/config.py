"""A model's shape. Families are switches on one decoder."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

# The bounds hold wherever a config is decoded, as it is on a worker.
Width = Annotated[int, Meta(ge=1, le=1 << 20)]
Count = Annotated[int, Meta(ge=1, le=1024)]
Positions = Annotated[int, Meta(ge=0, le=1 << 24)]
Positive = Annotated[float, Meta(gt=0)]
Activation = Literal["silu", "gelu_tanh"]


class RopeConfig(Struct, frozen=True, kw_only=True):
    theta: Positive = 10000.0
    dims: Count  # how many of a head's leading values turn
    interleaved: bool = False  # pairs are (2j, 2j+1), not (j, j + dims/2)
    scaling: Literal["none", "linear", "llama3", "yarn", "longrope"] = "none"
    factor: Positive = 1.0
    original_context: Positions = 0
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0
    beta_fast: Positive = 32.0  # yarn
    beta_slow: Positive = 1.0
    magnitude: float = 1.0  # multiplies cos and sin
    divisors: tuple[Positive, ...] = ()  # one a pair: GGUF's rope_freqs, LongRoPE's short factors
    long_divisors: tuple[Positive, ...] = ()  # LongRoPE's, for a context past original_context


class ModelConfig(Struct, frozen=True, kw_only=True):
    family: str  # for people and file writers: the decoder reads only the switches
    dim: Width
    layers: Count
    heads: Count
    kv_heads: Count
    head_dim: Count
    hidden: Width  # feed-forward channels; in a mixture, of one expert
    vocab: Width
    context: Positions
    rope: RopeConfig
    norm_eps: Positive = 1e-5
    activation: Activation = "silu"
    tied_embeddings: bool = False
    embedding_scale: float = 1.0
    attention_scale: float | None = None  # None: head_dim ** -0.5
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    post_norms: bool = False  # each sublayer's output is normalised before the residual add
    window: Positions = 0  # keys that a windowed layer sees, its own position included
    windowed_layers: tuple[int, ...] = ()
    window_rope: RopeConfig | None = None  # None: windowed layers use `rope` too
    experts: Annotated[int, Meta(ge=0, le=1024)] = 0
    active_experts: Annotated[int, Meta(ge=0, le=32)] = 0
    normalize_routing: bool = True  # the chosen experts' weights sum to 1
