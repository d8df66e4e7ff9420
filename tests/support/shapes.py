"""A small model of each kind of block, for tests that need no file."""

from msgspec.structs import replace

from dllama.models.blocks.feed_forward import FeedForward
from dllama.models.blocks.latent_attention import LatentAttention
from dllama.models.blocks.rwkv4 import Rwkv4TimeMix
from dllama.models.blocks.rwkv6 import Rwkv6TimeMix
from dllama.models.blocks.rwkv7 import Rwkv7TimeMix
from dllama.models.blocks.rwkv_channel_mix import RwkvChannelMix
from dllama.models.config import ModelConfig
from dllama.models.decoder import Decoder
from dllama.models.rope import RopeConfig
from dllama.models.spec import ModelSpec
from dllama.models.synthetic import random_checkpoint

LLAMA = Decoder(
    family="llama",
    dim=128,
    layers=3,
    heads=8,
    kv_heads=2,
    head_dim=16,
    hidden=192,
    vocab=200,
    context=1024,
    rope=RopeConfig(dims=16),
)
SMALL = replace(LLAMA, dim=64, heads=4, hidden=64, vocab=320, layers=2, context=2048)
_RWKV7 = Rwkv7TimeMix(head_size=16, decay_rank=8, rate_rank=12, gate_rank=32, value_rank=8)


def _rwkv(family, time_mixes, gated=True):
    layers = tuple((mix, RwkvChannelMix(hidden=224, gated=gated)) for mix in time_mixes)
    return ModelConfig(
        family=family, dim=128, vocab=200, context=1024, layers=layers, layer_norms=True
    )


RECURRENT = {
    "rwkv4": _rwkv("rwkv4", [Rwkv4TimeMix()] * 3),
    "rwkv5.1": _rwkv("rwkv5", [Rwkv6TimeMix(head_size=8, gated=False)] * 3),
    "rwkv6": _rwkv("rwkv6", [Rwkv6TimeMix(head_size=32, blend_rank=8, decay_rank=16)] * 3),
    "rwkv7": _rwkv("rwkv7", [replace(_RWKV7, value_rank=0), _RWKV7, _RWKV7], gated=False),
}
# With every expert chosen, rounding cannot flip the choice.
_GROK = replace(
    LLAMA, family="grok", experts=3, active_experts=3, post_norms=True, activation="gelu_tanh"
)
_LATENT = LatentAttention(
    heads=6,
    query_rank=96,
    latent=64,
    key_dim=32,
    value_dim=16,
    rope=RopeConfig(dims=8, interleaved=True),
    scale=0.15,
    biases=True,
)
LATENT = replace(
    LLAMA.config(), family="deepseek", layers=((_LATENT, FeedForward(hidden=192)),) * 2
)
SHAPES = RECURRENT | {"latent": LATENT, "grok": _GROK.config(attention_cap=2.0, logit_scale=0.5)}


def big_mixture():
    """The shape and formats of Qwen3-30B-A3B in Q4_K_M: an expert has three blocks of channels."""
    sizes = {"dim": 2048, "layers": 48, "heads": 32, "kv_heads": 4, "head_dim": 128, "hidden": 768}
    config = replace(
        LLAMA, **sizes, vocab=151936, context=4096, experts=128, active_experts=8
    ).config()

    def format_of(name):
        is_finer = "ffn_down" in name and int(name.split(".")[1]) % 2
        return "q6_k" if is_finer or name == "output.weight" else "q4_k"

    formats = random_checkpoint("mixture", config, format_of).formats
    return ModelSpec(config, formats, config.context, config.vocab, "q80")
