"""Writes Q4_K, Q5_K and Q6_K: blocks of 256 values, in groups that each have a whole-number scale.

The block's f16 units are fixed first. Each group then tries the whole numbers near those that just
span its values, so what is compared is the error that the file will have. Large values count for
more in it, as they do in llama.cpp. A group is a column here, so NumPy runs along long rows.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dllama.graph.arrays import Bytes, Floats
from dllama.graph.weight_formats import FORMATS

_BLOCK = 256
_SCALE_STEPS = {"q4_k": (-2, -1, 0, 1), "q5_k": (-1, 0, 1, 2), "q6_k": range(-2, 7)}
_MINIMUM_STEPS = {"q4_k": (-2, -1, 0, 1, 2), "q5_k": (-1, 0, 1)}
_SMALLEST_UNIT = np.finfo(np.float16).smallest_subnormal

_Codes = NDArray[np.integer[Any]]  # bytes, though the type of `bytes >> 4` is not known
Grid = tuple[Floats, Floats]  # each group's scale and minimum, in its block's units


def encode_k(values: Floats, format_name: str) -> Bytes:
    """As [blocks, bytes]. The values are finite, and within f16's range."""
    encode = _with_minimum if FORMATS[format_name].has_minimum else _symmetric
    return encode(values.reshape(-1, _BLOCK), format_name)


def _with_minimum(blocks: Floats, format_name: str) -> Bytes:
    """value = unit * scale * code - minimum's unit * minimum, with scales and minima of 6 bits."""
    top = 2 ** FORMATS[format_name].code_bits - 1
    x = _by_group(blocks, 32)
    low, high = np.minimum(x.min(axis=0), 0), x.max(axis=0)
    spanning = (high - low) / top
    unit, minimum_unit = _unit(spanning.max(axis=0) / 63), _unit(-low.min(axis=0) / 63)

    def grids() -> Iterator[Grid]:
        for step in _SCALE_STEPS[format_name]:
            scale = np.clip(np.rint(spanning / unit) + step, 1, 63)
            centred = np.rint((top * scale * unit - high - low) / (2 * minimum_unit))
            for shift in _MINIMUM_STEPS[format_name]:
                yield scale, np.clip(centred + shift, 0, 63)

    importance = np.abs(x) + np.sqrt(np.square(x).mean(axis=0))
    (scale, minimum), codes = _best(x / unit, importance, grids(), minimum_unit / unit, 0, top)
    scales, minima = scale.astype(np.uint8), minimum.astype(np.uint8)
    fields: list[_Codes] = [
        _half_bytes(unit),
        _half_bytes(minimum_unit),
        scales[:4] | scales[4:] >> 4 << 6,
        minima[:4] | minima[4:] >> 4 << 6,
        scales[4:] & 15 | minima[4:] << 4,
    ]
    if top > 15:
        fields.append(_packed(codes >> 4, 1))
    return _joined([*fields, _packed((codes & 15).reshape(4, 2, 32, -1), 4)])


def _symmetric(blocks: Floats, format_name: str) -> Bytes:
    """value = unit * scale * (code - 32), with signed scales of 8 bits."""
    x = _by_group(blocks, 16)
    low, high = x.min(axis=0), x.max(axis=0)
    spanning = np.where(-low > high, low, high) / -32  # the side with one more code takes the peak
    unit = _unit(np.abs(spanning).max(axis=0) / 125)
    nearest, signs = np.rint(np.abs(spanning) / unit), np.copysign(np.float32(1), spanning)
    none = np.zeros_like(nearest)
    grids = ((signs * np.clip(nearest + step, 1, 127), none) for step in _SCALE_STEPS[format_name])
    x /= unit
    (scale, _), codes = _best(x, x * x, grids, none, -32, 31)
    halves = codes.reshape(2, 4, 32, -1)
    low_bits = _packed((halves & 15).reshape(2, 2, 64, -1), 4)
    scales = scale.astype(np.int8).view(np.uint8)
    return _joined([low_bits, _packed(halves >> 4, 2), scales, _half_bytes(unit)])


def _best(
    x: Floats, importance: Floats, grids: Iterable[Grid], ratio: Floats, first: int, last: int
) -> tuple[Grid, Bytes]:
    """Each group's grid with the least error, and its codes from 0, as [groups, values, blocks].

    `x` is in the scales' unit, and `ratio` is the minima's unit over that.
    """
    exact, codes = np.empty_like(x), np.empty_like(x)

    def round_to(scale: Floats, minimum: Floats) -> None:
        np.divide(np.add(x, minimum * ratio, out=exact) if first == 0 else x, scale, out=exact)
        np.rint(exact, out=codes).clip(np.float32(first), np.float32(last), out=codes)

    tried, errors = list(grids), []
    for scale, minimum in tried:
        round_to(scale, minimum)
        exact -= codes
        exact *= exact
        exact *= importance  # einsum is quicker, but its sums may depend on the number of blocks
        errors.append(exact.sum(axis=0) * scale * scale)
    winners = np.argmin(errors, axis=0)[None, None]
    scale, minimum = np.take_along_axis(np.array(tried), winners, axis=0)[0]
    round_to(scale, minimum)
    return (scale, minimum), (codes - first).astype(np.uint8).swapaxes(0, 1)


def _by_group(blocks: Floats, size: int) -> Floats:
    """[values, groups, blocks]."""
    return blocks.reshape(len(blocks), -1, size).T.copy()


def _unit(wanted: Floats) -> Floats:
    """Rounded up to an f16: a small one has so few bits that rounding down would clip the block."""
    unit = np.maximum(wanted.astype(np.float16), _SMALLEST_UNIT)
    return (unit.view(np.uint16) + (unit < wanted)).view(np.float16).astype(np.float32)


def _half_bytes(unit: Floats) -> Bytes:
    return unit.astype(np.float16)[:, None].view(np.uint8).T


def _packed(codes: _Codes, bits: int) -> Bytes:
    """[..., 8 / bits, run, blocks] to [bytes, blocks]: the first of those axes shares a byte."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None, None]
    return np.asarray(np.bitwise_or.reduce(codes << shifts, axis=-3)).reshape(-1, codes.shape[-1])


def _joined(fields: list[_Codes]) -> Bytes:
    return np.ascontiguousarray(np.concatenate(fields).T)
