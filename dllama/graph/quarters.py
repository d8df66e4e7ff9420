"""Cuts a matrix's columns inside its K-quant blocks, and changes no value.

A piece that does not end on blocks is held in *quarters*: blocks of 64 values, each with its own
copy of the scales that it shared. No file has them, and only the CPU backend runs them.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dllama.graph.arrays import Bytes
from dllama.graph.shard import Span
from dllama.graph.weight_formats import FORMATS, BlockFormat

_QUARTER = 64
_Words = NDArray[np.uint32]  # [word][row], so that each operation runs along all the rows
_EACH_BYTE, _NIBBLE = 0x01010101, np.uint32(4)


def _quarter_of(name: str, number: int, size: int, scales: tuple[int, ...]) -> BlockFormat:
    renamed = replace(FORMATS[name], name=f"{name}_quarter", ggml_id=number)
    return replace(renamed, block_values=_QUARTER, block_bytes=size, scale_offsets=scales)


QUARTERS = {  # by the format that they are cut from. Their ids are ones that ggml has retired.
    "q4_k": _quarter_of("q4_k", 31, 40, (0, 2)),
    "q5_k": _quarter_of("q5_k", 32, 48, (0, 2)),
    "q6_k": _quarter_of("q6_k", 33, 54, (52,)),
}
HELD_FORMATS = FORMATS | {block.name: block for block in QUARTERS.values()}


def held_format(format_name: str, columns: Span) -> BlockFormat:
    """Of those columns of a tensor."""
    block = FORMATS[format_name]
    is_inside = columns.start % block.block_values or columns.stop % block.block_values
    return QUARTERS.get(format_name, block) if is_inside else block


def cut_columns(raw: Bytes, format_name: str, columns: Span) -> Bytes:
    """From whole rows, to `held_format`."""
    block, held = FORMATS[format_name], held_format(format_name, columns)
    if held is block:
        return raw[:, block.row_bytes(columns.start) : block.row_bytes(columns.stop)]
    quarters = columns.covering(_QUARTER)
    cut = np.empty((len(raw), len(quarters), held.block_bytes), np.uint8)
    blocks = quarters.covering(4)
    for index in range(blocks.start, blocks.stop):
        source = np.zeros((len(raw), -(-block.block_bytes // 4)), np.uint32)
        start = index * block.block_bytes
        source.view(np.uint8)[:, : block.block_bytes] = raw[:, start : start + block.block_bytes]
        words = source.T.copy()
        for quarter in range(max(quarters.start, 4 * index), min(quarters.stop, 4 * index + 4)):
            packed = np.vstack(_WORDS[format_name](words, quarter % 4)).T.copy()
            cut[:, quarter - quarters.start] = packed.view(np.uint8)[:, : held.block_bytes]
    return cut.reshape(len(raw), held.row_bytes(len(columns)))


def _bits(words: _Words, first: int, count: int) -> _Words:
    """Of each byte."""
    return words >> np.uint32(first) & np.uint32(((1 << count) - 1) * _EACH_BYTE)


def _scales_and_minimums(words: _Words, quarter: int) -> list[_Words]:
    """The block's two f16, and then a byte for each of two scales and two minimums."""
    if quarter < 2:
        fours = _bits(words[1:3], 0, 6)
    else:
        low = np.stack([_bits(words[3], 0, 4), _bits(words[3], 4, 4)])
        fours = low | _bits(words[1:3], 6, 2) << _NIBBLE
    scales, minimums = fours >> np.uint32(quarter % 2 * 16) & 0xFFFF
    return [words[0], scales | minimums << 16]


def _q4_k(words: _Words, quarter: int) -> list[_Words]:
    return [*_scales_and_minimums(words, quarter), words[4 + 8 * quarter :][:8]]


def _q5_k(words: _Words, quarter: int) -> list[_Words]:
    """As Q4_K; then for each 32 values a word with value 4j + i's fifth bit as bit j of byte i."""
    places = np.arange(8, dtype=np.uint32)[:, None]
    halves = (_bits(words[4:12], 2 * quarter + half, 1) << places for half in range(2))
    fifths = map(np.bitwise_or.reduce, halves)
    return [*_scales_and_minimums(words, quarter), words[12 + 8 * quarter :][:8], *fifths]


def _q6_k(words: _Words, quarter: int) -> list[_Words]:
    """The low four bits as Q4_K has them, the high two, four scales, and the block's f16."""
    side, shift = quarter // 2, quarter % 2 * 4
    low = _bits(words[16 * side :][:16], shift, 4)
    high = _bits(words[32 + 8 * side :][:8], shift, 4)
    return [
        low[:8] | low[8:] << _NIBBLE,
        high[:4] | high[4:] << _NIBBLE,
        words[48 + quarter],
        words[52],
    ]


_WORDS: dict[str, Callable[[_Words, int], list[_Words]]] = {
    "q4_k": _q4_k,
    "q5_k": _q5_k,
    "q6_k": _q6_k,
}
