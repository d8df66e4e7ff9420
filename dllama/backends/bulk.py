"""Passes over a large step's input. On one core, they would keep a quick GPU waiting."""

import os
from collections.abc import Callable
from itertools import pairwise
from threading import Thread

from dllama.graph.arrays import Floats

MOST_FOR_ONE_THREAD = 8 << 20  # bytes
_SHARE_BYTES, _MOST_THREADS = 4 << 20, 8


def in_threads(target: Floats, write: Callable[[slice], object]) -> None:
    """Calls `write` once for each share of the target's rows. It must fail for all or for none.

    An executor would refuse this once the program's main thread has returned.
    """
    count = max(min(target.nbytes // _SHARE_BYTES, _MOST_THREADS, os.cpu_count() or 1), 1)
    own, *others = pairwise(len(target) * index // count for index in range(count + 1))
    started = []
    try:
        for edges in others:
            (thread := Thread(target=write, args=[slice(*edges)])).start()
            started.append(thread)
        write(slice(*own))
    finally:
        for thread in started:
            thread.join()


def copy(target: Floats, source: Floats) -> None:
    if target.nbytes <= MOST_FOR_ONE_THREAD:
        target[:] = source
    else:
        assert target.shape == source.shape
        in_threads(target, lambda rows: target.__setitem__(rows, source[rows]))
