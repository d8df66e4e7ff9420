"""Rows of weights, from any block format to those that dllama writes."""

from typing import Literal, get_args

import numpy as np

from dllama.errors import UsageError
from dllama.formats.k_quants import encode_k
from dllama.graph.arrays import Bytes, Floats
from dllama.graph.weight_formats import FORMATS, dequantize

WeightType = Literal["f32", "f16", "q80", "q40", "q4_k_m", "q5_k_m", "q6_k"]
MIXES = {"q4_k_m": "q4_k", "q5_k_m": "q5_k", "q6_k": "q6_k"}  # with the format of most matrices
FLOAT_TYPES = {"f32": "f32", "f16": "f16", "q80": "q8_0", "q40": "q4_0"}  # flag -> block format
WEIGHT_TYPES: tuple[str, ...] = get_args(WeightType)


def weight_kind(weights_float_type: str) -> str:
    """The name of a block format, or of a mix of them."""
    if weights_float_type not in WEIGHT_TYPES:
        known = ", ".join(WEIGHT_TYPES)
        raise UsageError(f"--weights-float-type is one of {known}, not {weights_float_type!r}")
    return FLOAT_TYPES.get(weights_float_type, weights_float_type)


def decode(raw: Bytes, format_name: str) -> Floats:
    """Like `dequantize`, but floats don't pay for importing gguf: every start reads the norms."""
    if format_name == "bf16":
        return np.left_shift(raw.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    if format_name == "f16":
        return raw.view(np.float16).astype(np.float32)
    return dequantize(raw, format_name)


def encode(values: Floats, format_name: str) -> Bytes:
    """Breaks ties as distributed-llama's converter does, so that `.m` files equal its own."""
    if format_name == "f32":
        return values.view(np.uint8)
    if format_name == "f16":
        return _halves(values)
    if format_name in MIXES.values():
        return encode_k(_in_half_range(values), format_name).reshape(len(values), -1)
    # With a block in each column, every NumPy call below runs along long rows.
    blocks, block = np.ascontiguousarray(values.reshape(-1, 32).T), FORMATS[format_name]
    highest, lowest = blocks.max(axis=0), blocks.min(axis=0)
    extremes, top = np.where(-lowest > highest, lowest, highest), 2**block.code_bits - 1
    result = np.empty((len(extremes), block.block_bytes), np.uint8)
    if block.has_minimum:
        result[:, 2:4] = _halves(lowest[:, None])
        blocks, scales = blocks - lowest, (highest - lowest) / top
    else:
        scales = extremes / -block.zero if block.zero else np.abs(extremes) / 127
    result[:, :2] = _halves(scales[:, None])
    usable = np.abs(scales) >= np.finfo(np.float32).tiny
    exact = blocks * np.divide(1, scales, out=np.zeros_like(scales), where=usable)
    if format_name == "q8_0":
        result[:, 2:] = np.rint(exact, out=exact).astype(np.int8).view(np.uint8).T
        return result.reshape(len(values), -1)
    codes = np.minimum(exact + np.float32(block.zero + 0.5), top, out=exact).astype(np.uint8)
    if block.code_bits == 5:
        result[:, -20:-16] = np.packbits(codes >> 4, axis=0, bitorder="little").T
        codes &= 15
    result[:, -16:] = (codes[:16] | codes[16:] << 4).T
    return result.reshape(len(values), -1)


def _halves(values: Floats) -> Bytes:
    return _in_half_range(values).astype(np.float16).view(np.uint8)


def _in_half_range(values: Floats) -> Floats:
    if not np.abs(values).max() <= np.finfo(np.float16).max:
        raise UsageError("the model has a weight that is NaN or too large for any type but f32")
    return values
