"""Writes the C and GLSL tables of weight formats: `python tools/format_tables.py`.

The IQ formats' grids are those of the `gguf` package. Vulkan gets them in a buffer: as constants
they would double the SPIR-V of each product, and drivers read constants slowly at random.
"""

import textwrap
from base64 import b64encode
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from dllama.graph.quarters import HELD_FORMATS
from dllama.graph.weight_formats import FORMATS, BlockFormat

ROOT = Path(__file__).resolve().parents[1]
NOTICE = "Made by tools/format_tables.py from dllama/graph/weight_formats.py. Do not edit."
GRID_SHIFTS = {  # where a row's values lie, by its bits and its number of values
    (16, 4): (0, 8, 4, 12),
    (16, 8): (0, 8, 2, 10, 4, 12, 6, 14),
    (32, 4): (0, 8, 16, 24),
    (32, 8): (0, 8, 16, 24, 4, 12, 20, 28),
}


def narrow_bytes(block: BlockFormat) -> int:
    """The fewest bytes that hold the scales and leave whole 32-bit words. NVFP4's are a word."""
    scales = 0 if block.scale_type == "ue4m3" else len(block.scale_places)
    return scales + (block.block_bytes - scales) % 4


def c_ids() -> list[str]:
    ids = [f"    {name.upper()} = {block.ggml_id}," for name, block in HELD_FORMATS.items()]
    limit = max(block.ggml_id for block in HELD_FORMATS.values()) + 1
    return ["#pragma once", "", "typedef enum {", *ids, f"    FORMAT_LIMIT = {limit}", "} Format;"]


def c_layout(block: BlockFormat) -> str:
    fields = {
        "values": block.block_values,
        "bytes": block.block_bytes,
        "narrow_at": min(block.scale_offsets, default=0),
        "narrow_bytes": narrow_bytes(block),
        "bits": block.code_bits,
        "zero": block.zero,
        "group": block.group,
        "has_minimum": int(block.has_minimum),
        "grid_rows": block.grid_rows,
    }
    listed = ", ".join(f".{field} = {value}" for field, value in fields.items() if value)
    return f"    [{block.name.upper()}] = {{{listed}}},"


def c_macro(name: str, calls: list[str]) -> str:
    return " \\\n    ".join([f"#define {name}(X)", *(f"X({call})" for call in calls)])


def c_layouts() -> list[str]:
    firsts: dict[tuple[int, ...], str] = {}
    pairs = []
    for name, block in HELD_FORMATS.items():
        if block.quantized:
            shape = block.code_bits, block.group, block.zero > 0, block.has_minimum
            pairs.append(f"{name.upper()}, {firsts.setdefault(shape, name.upper())}")
    return [
        "#pragma once",
        "",
        "static const Layout LAYOUTS[FORMAT_LIMIT] = {",
        *map(c_layout, HELD_FORMATS.values()),
        "};",
        "",
        "// Each with the first format that is multiplied like it, once both are unpacked.",
        c_macro("EACH_QUANTIZED_FORMAT", pairs),
        "",
        c_macro("EACH_UNLIKE_FORMAT", list(firsts.values())),
    ]


def grid_of(block: BlockFormat) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """[rows, values]: each value's rank among the format's levels, and the value itself."""
    quant = getattr(gguf.quants, block.name.upper())
    quant.init_grid()
    values = quant.grid.reshape(block.grid_rows, -1).astype(np.int64)
    return np.searchsorted(quant.grid_map, values), values


def own_grids() -> list[BlockFormat]:
    return [block for block in FORMATS.values() if block.grid_rows and block.name != "iq1_m"]


def c_grid(block: BlockFormat, bits: int) -> list[str]:
    ranks, _ = grid_of(block)
    packed = (ranks << np.array(GRID_SHIFTS[bits, ranks.shape[1]])).sum(1)
    if bits == 32 and len(packed) == 512:  # the later rows fit between the values of the earlier
        packed = packed[:256] | packed[256:] << 16 // ranks.shape[1]
    rows = " ".join(f"0x{row:0{bits // 4}x}," for row in packed)
    # A gather reads a whole word, also at the last row.
    size, width = (f"{block.grid_rows} + 1", 100) if bits == 16 else (f"{len(packed)}", 124)
    return [
        f"static const _Alignas(64) uint{bits}_t {block.name.upper()}_GRID[{size}] = {{",
        *textwrap.wrap(rows, width, initial_indent="    ", subsequent_indent="    "),
        "};",
        "",
    ]


def c_grids(bits: int) -> list[str]:
    return [
        "// A row holds its values' ranks among the format's levels, in grids.h's order.",
        "#pragma once",
        "",
        *(line for block in own_grids() for line in c_grid(block, bits)),
        f"static const uint{bits}_t *const GRIDS[FORMAT_LIMIT] = {{",
        *(f"    [{block.name.upper()}] = {block.name.upper()}_GRID," for block in own_grids()),
        "    [IQ1_M] = IQ1_S_GRID,",
        "};",
    ]


def vulkan_grid(block: BlockFormat) -> bytes:
    """A byte for each magnitude. IQ1 has a word a row: values i and 4 + i share byte i."""
    ranks, values = grid_of(block)
    packed = ranks[:, :4] << 3 | ranks[:, 4:] if values.min() < 0 else values
    return packed.astype(np.uint8).tobytes()


def vulkan_grids() -> list[str]:
    lines = ['"""The grids of the IQ formats, as shaders/grids.glsl reads them."""', ""]
    lines += ["from base64 import b64decode", "", "GRIDS = {"]
    for block in own_grids():
        text = textwrap.wrap(b64encode(vulkan_grid(block)).decode(), 88)
        lines += [f'    "{block.name}": b64decode(', *(f'        "{t}"' for t in text), "    ),"]
    return [*lines, "}", 'GRIDS["iq1_m"] = GRIDS["iq1_s"]']


def glsl_lookup(name: str, value_of: Callable[[BlockFormat], int]) -> str:
    """A macro, since a function of a specialisation constant is not constant."""
    cases = [
        f"    (format) == {block.name.upper()} ? {value}u : \\"
        for block in FORMATS.values()
        if (value := int(value_of(block)))
    ]
    return "\n".join(["", f"#define {name}(format) ( \\", *cases, "    0u)"])


def glsl_table() -> list[str]:
    return [
        *(f"const uint {name.upper()} = {block.ggml_id};" for name, block in FORMATS.items()),
        glsl_lookup("BLOCK_VALUES_OF", lambda block: block.block_values),
        glsl_lookup("BLOCK_BYTES_OF", lambda block: block.block_bytes),
        glsl_lookup("CODE_BITS_OF", lambda block: block.code_bits),
        glsl_lookup("ZERO_OF", lambda block: block.zero),
        glsl_lookup("GROUP_OF", lambda block: block.group),
        glsl_lookup("HAS_MINIMUM_OF", lambda block: block.has_minimum),
        glsl_lookup("GRID_ROWS_OF", lambda block: block.grid_rows),
        glsl_lookup(
            "GRID_WORDS_OF", lambda block: block.grid_rows and len(vulkan_grid(block)) // 4
        ),
    ]


def tables() -> dict[Path, str]:
    files = {
        "dllama/backends/cpu/native/format_ids.h": c_ids(),
        "dllama/backends/cpu/native/format_table.h": c_layouts(),
        "dllama/backends/cpu/native/grid_table.h": c_grids(16),
        "dllama/backends/cpu/native/wide_grid_table.h": c_grids(32),
        "shaders/format_table.glsl": glsl_table(),
        "dllama/backends/vulkan/grid_table.py": vulkan_grids(),
    }
    return {
        ROOT / path: "\n".join([f"{'#' if path.endswith('.py') else '//'} {NOTICE}", *lines, ""])
        for path, lines in files.items()
    }


if __name__ == "__main__":
    for path, text in tables().items():
        path.write_text(text)
