"""Passes over a long step's input. On one core, they would keep a quick GPU waiting."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from dllama.graph.arrays import Floats

MOST_FOR_ONE_THREAD = 8 << 20  # bytes
_SHARE_BYTES, _MOST_THREADS = 4 << 20, 8


def in_threads(target: Floats, write: Callable[[slice], object]) -> None:
    """Calls `write` once for each share of the target's rows."""
    count = max(min(target.nbytes // _SHARE_BYTES, _MOST_THREADS, os.cpu_count() or 1), 1)
    edges = pairwise(len(target) * index // count for index in range(count + 1))
    with ThreadPoolExecutor(count) as threads:
        list(threads.map(write, (slice(*edge) for edge in edges)))


def copy(target: Floats, source: Floats) -> None:
    if target.nbytes <= MOST_FOR_ONE_THREAD:
        target[:] = source
    else:
        in_threads(target, lambda rows: target.__setitem__(rows, source[rows]))
