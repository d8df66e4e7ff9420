"""Native routines that the host calls outside any program."""

from contextlib import closing

import numpy as np

from dllama.backends import bulk
from dllama.backends.cpu.library import chosen_kernels, core, pointer
from dllama.backends.cpu.memory import reserve
from dllama.backends.cpu.threads import Threads
from dllama.graph.arrays import Bytes, Floats
from dllama.graph.quarters import HELD_FORMATS
from dllama.graph.weight_formats import BlockFormat

_MEGABYTE = 1 << 20


def instruction_set() -> str:
    """The kernels that a program made now would use."""
    return chosen_kernels().name


def dequantize(raw: Bytes, format_name: str) -> Floats:
    """[..., row bytes] in the file's layout to [..., columns]."""
    block, raw = HELD_FORMATS[format_name], np.ascontiguousarray(raw)
    blocks, rest = divmod(raw.shape[-1], block.block_bytes)
    if rest:
        raise ValueError(f"{raw.shape[-1]} bytes are not whole {format_name} blocks")
    values = np.empty((*raw.shape[:-1], blocks * block.block_values), np.float32)
    if values.nbytes <= bulk.MOST_FOR_ONE_THREAD or raw.ndim == 1:
        _dequantize_into(values, raw, block)
    else:
        bulk.in_threads(values, lambda rows: _dequantize_into(values[rows], raw[rows], block))
    return values


def _dequantize_into(values: Floats, raw: Bytes, block: BlockFormat) -> None:
    source = block.ggml_id, pointer(raw), raw.size // block.block_bytes
    core().dl_dequantize(chosen_kernels().table, *source, pointer(values))


def read_bandwidth(threads: int, megabytes: int = 0) -> float:
    """Bytes a second of a plain read well past the caches: the ceiling of decoding."""
    import psutil  # slow to import, and only benchmarks come here

    # More cores come with more cache. A small machine spares only a quarter of its free memory.
    spare = psutil.virtual_memory().available // 4 // _MEGABYTE
    size = max(min(megabytes or 256 + 64 * threads, 2048, spare), 1) * _MEGABYTE
    memory = reserve(size)
    with closing(Threads(chosen_kernels(), threads)) as readers:
        seconds: float = core().dl_time_read(readers.machine, pointer(memory), size, 4)
    return size / seconds
