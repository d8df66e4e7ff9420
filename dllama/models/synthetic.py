"""Models of random weights, for benchmarks and tests. They take next to no memory or time."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from msgspec.structs import replace

from dllama.formats.tensor import Shape, Tensor
from dllama.graph.arrays import Bytes, Floats
from dllama.graph.weight_formats import FORMATS, BlockFormat, dequantize, quantize
from dllama.models import names
from dllama.models.blocks.attention import Attention
from dllama.models.blocks.delta_net import DeltaNet
from dllama.models.blocks.feed_forward import FeedForward
from dllama.models.blocks.gated_attention import GatedAttention
from dllama.models.blocks.latent_attention import LatentAttention
from dllama.models.blocks.mixture import Mixture
from dllama.models.blocks.rwkv7 import Rwkv7TimeMix
from dllama.models.blocks.rwkv_channel_mix import RwkvChannelMix
from dllama.models.checkpoint import Checkpoint
from dllama.models.config import Layer, ModelConfig
from dllama.models.decoder import Decoder
from dllama.models.rope import RopeConfig

_POOL_BLOCKS = 100_003  # prime, so that rows repeat only after this many

Formats = str | Callable[[str], str]


def _llama_shape(dim: int, hidden: int, layers: int) -> ModelConfig:
    head_dim = dim // 32
    return Decoder(
        family="llama",
        dim=dim,
        hidden=hidden,
        layers=layers,
        heads=32,
        kv_heads=8,
        head_dim=head_dim,
        vocab=128256,
        context=131072,
        rope=RopeConfig(theta=500000.0, dims=head_dim, interleaved=True),
    ).config()


def _rwkv7_shape() -> ModelConfig:
    later = Rwkv7TimeMix(head_size=64, decay_rank=96, rate_rank=96, gate_rank=256, value_rank=64)
    time_mixes = [replace(later, value_rank=0), *[later] * 23]
    layers = tuple((mix, RwkvChannelMix(hidden=8192, gated=False)) for mix in time_mixes)
    return ModelConfig(
        family="rwkv7", dim=2048, vocab=65536, context=1 << 20, layers=layers, layer_norms=True
    )


def _glm_flash_shape() -> ModelConfig:
    attention = LatentAttention(
        heads=20,
        query_rank=768,
        latent=512,
        key_dim=192,
        value_dim=256,
        rope=RopeConfig(theta=1e6, dims=64, interleaved=True),
        scale=256**-0.5,
    )
    mixture = Mixture(
        hidden=1536,
        experts=64,
        active=4,
        scoring="sigmoid",
        selection_bias=True,
        routed_scale=1.8,
        shared=1536,
    )
    first: Layer = attention, FeedForward(hidden=10240)
    layers = (first, *[(attention, mixture)] * 46)
    return ModelConfig(family="deepseek", dim=2048, vocab=154880, context=202752, layers=layers)


def _gpt_oss_shape() -> ModelConfig:
    yarn = RopeConfig(theta=150000.0, dims=64, scaling="untruncated yarn", original_context=4096)
    rope = replace(yarn, factor=32.0, magnitude=1 + 0.1 * math.log(32))
    full = Attention(
        heads=64, kv_heads=8, head_dim=64, rope=rope, qkv_bias=True, out_bias=True, sinks=True
    )
    mixture = Mixture(hidden=2880, experts=32, active=4, activation="clamped", biases=True)
    layers = ((replace(full, window=128), mixture), (full, mixture)) * 12
    return ModelConfig(family="gpt_oss", dim=2880, vocab=201088, context=131072, layers=layers)


def _qwen35_shape() -> ModelConfig:
    """As its GGUF files have it."""
    delta_net = DeltaNet(heads=32, groups=16, key_size=128, value_size=128, tiled=True)
    rope = RopeConfig(theta=1e7, dims=64)
    axes = tuple(pair % 3 for pair in range(rope.dims // 2))
    attention = GatedAttention(
        heads=16, kv_heads=2, head_dim=256, rope=rope, qk_norm=True, axes=axes
    )
    mixture = Mixture(hidden=512, experts=256, active=8, shared=512, shared_gate=True)
    layers = ((delta_net, mixture),) * 3 + ((attention, mixture),)
    return ModelConfig(
        family="qwen3_5_moe",
        dim=2048,
        vocab=248320,
        context=262144,
        layers=layers * 10,
        norm_eps=1e-6,
    )


SHAPES = {
    "1b": _llama_shape(2048, 8192, 16),
    "8b": _llama_shape(4096, 14336, 32),
    "glm-4.7-flash": _glm_flash_shape(),
    "qwen3.5-35b-a3b": _qwen35_shape(),
    "rwkv7-1.5b": _rwkv7_shape(),
    "gpt-oss-20b": _gpt_oss_shape(),
}


def _write_scales(blocks: Bytes, block: BlockFormat, scales: Floats) -> None:
    """The 8-bit types have no sign, and hold twice the scale."""
    places = block.scale_places
    if block.scale_type == "e8m0":
        blocks[:, places] = np.log2(abs(scales)).round() + 128
    elif block.scale_type == "ue4m3":  # an f16's middle bits, but for the bias
        middle = (abs(scales) / 128).astype(np.float16).view(np.uint16) >> 7
        blocks[:, places] = middle.clip(1, 126)
    elif block.scale_type == "nibbles":
        nibbles = scales[:, :1].astype(np.float16).view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[:, places[1::2]] = blocks[:, places[1::2]] & 15 | nibbles << 4
    else:
        blocks[:, places] = scales.astype(np.float16).view(np.uint8)


def as_released(config: ModelConfig, formats: Formats) -> Formats:
    """For `random_checkpoint`: gpt-oss's experts are MXFP4, whatever the type of the rest."""
    if config.family != "gpt_oss":
        return formats
    of_others = formats if callable(formats) else lambda _: formats
    return lambda tensor: "mxfp4" if "_exps" in tensor else of_others(tensor)


def random_rows(
    rng: np.random.Generator, format_name: str, rows: int, columns: int, deviation: float
) -> Bytes:
    """[rows, row bytes] of values around zero. Quantised blocks use every code and sub-scale."""
    block = FORMATS[format_name]
    if not block.quantized:
        return quantize(rng.normal(0, deviation, (rows, columns)).astype(np.float32), format_name)
    count = rows * columns // block.block_values
    blocks = rng.integers(0, 256, (count, block.block_bytes), np.uint8)
    shape = count, max(2, len(block.scale_offsets))
    scales = rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape)

    def write_scales(factor: float) -> None:
        _write_scales(blocks, block, scales[:, : len(block.scale_offsets)] * factor)

    write_scales(1.0)
    write_scales(deviation / float(dequantize(blocks[:256], format_name).std()))
    return blocks.reshape(rows, -1)


@cache
def _pool(format_name: str, columns: int) -> Bytes:
    block = FORMATS[format_name]
    values = _POOL_BLOCKS * block.block_values
    rng = np.random.default_rng(columns)
    return random_rows(rng, format_name, 1, values, columns**-0.5).ravel()


@dataclass(frozen=True)
class _RandomTensor:
    """Cycles through a pool of random blocks, from a place that its name picks."""

    name: str
    format: str
    shape: Shape

    def read(self, expert: int, start: int, stop: int) -> Bytes:
        block, (rows, columns, _) = FORMATS[self.format], self.shape
        seed = zlib.crc32(self.name.encode())
        if rows == 1 and self.format == "f32":
            mean = 0.0 if self.name.endswith("bias") else 1.0
            values = np.random.default_rng(seed).normal(mean, 0.1, (1, columns))
            return values.astype(np.float32).view(np.uint8)
        pool, row_bytes = _pool(self.format, columns), block.row_bytes(columns)
        first = (seed * block.block_bytes + (expert * rows + start) * row_bytes) % len(pool)
        result = np.empty((stop - start) * row_bytes, np.uint8)
        filled = 0
        while filled < len(result):
            run = pool[first : first + len(result) - filled]
            result[filled : filled + len(run)] = run
            filled, first = filled + len(run), 0
        if self.name.endswith(".ffn_gate_inp.weight"):  # as releases have it: bf16 values in f32
            result.view(np.uint32)[:] &= 0xFFFF0000
        return result.reshape(-1, row_bytes)

    def release(self, expert: int, start: int, stop: int) -> None:
        """Nothing is resident."""


def random_checkpoint(name: str, config: ModelConfig, matrix_format: Formats) -> Checkpoint:
    """`matrix_format` is one format for the matrices, or names that of each matrix and factor."""
    tensors: dict[str, Tensor] = {}
    for tensor, (shape, kind) in config.tensors.items():
        if kind == "f32":
            format_name = "f32"
        elif callable(matrix_format):
            format_name = matrix_format(tensor)
        else:
            format_name = matrix_format if kind == "matrix" or matrix_format == "f32" else "f16"
        tensors[tensor] = _RandomTensor(tensor, format_name, shape)
    if config.tied_embeddings:
        tensors[names.HEAD] = tensors[names.EMBEDDING]
    return Checkpoint(name, config, tensors, None, config.vocab)
