"""A pytest plug-in that loads the C core from $LIBRARY, and lets a sanitizer see its memory."""

import ctypes
import os
import weakref
from pathlib import Path

import numpy as np

from dllama.backends.cpu import library, memory


def reserve_on_heap(size):
    """Exactly `size` bytes from malloc, so that AddressSanitizer guards both ends."""
    libc, start = ctypes.CDLL(None), ctypes.c_void_p()
    assert libc.posix_memalign(ctypes.byref(start), 64, ctypes.c_size_t(size)) == 0
    block = (ctypes.c_char * size).from_address(start.value)
    weakref.finalize(block, libc.free, start)
    ctypes.memset(start, 0, size)
    return np.frombuffer(block, np.uint8)


# Before any other module of the backend imports these names.
library.PATH = Path(os.environ["LIBRARY"])
memory.reserve = reserve_on_heap
memory._SLAB_BYTES = 0


def pytest_configure():
    from support.variants_cpu import TILED_SETS

    TILED_SETS.extend({"plain-tiles"} & set(library.supported_kernels()))
