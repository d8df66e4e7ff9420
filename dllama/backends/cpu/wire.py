"""Rounds partial sums for the network, and adds them up, with native/wire.c."""

from collections.abc import Sequence
from ctypes import byref, c_bool, c_char, c_char_p, c_int, c_size_t, c_void_p

import numpy as np

from dllama.backends.cpu.library import core
from dllama.graph.blocks import Floats
from dllama.graph.ops import FloatType

_BLOCK = 32
_first_byte = c_char.from_buffer  # several times quicker than NumPy's way to an address


class WireFormat:
    """For rows of `width` values. "f16" stands for 16-bit codes, which cannot overflow."""

    def __init__(self, kind: FloatType, width: int) -> None:
        self._exact, self._wide = kind == "f32" or width % _BLOCK != 0, kind == "f16"
        blocks = width // _BLOCK
        self.row_bytes = 4 * width if self._exact else 4 * blocks + (width << self._wide)
        self._width, self._packed, library = width, bytearray(), core()
        self._pack, self._add = library.dl_wire_pack, library.dl_wire_add
        self._pack_sum = library.dl_wire_pack_sum
        self._pack.argtypes = [c_void_p, c_size_t, c_bool, c_void_p]
        self._add.argtypes = self._pack_sum.argtypes = [c_void_p, c_int, c_size_t, c_bool, c_void_p]
        self._pack.restype = self._add.restype = self._pack_sum.restype = None

    def pack(self, x: Floats) -> bytes:
        if self._exact:
            return x.tobytes()
        if not x.flags.carray:
            x = x.copy()
        if len(self._packed) != len(x) * self.row_bytes:
            self._resize(len(x) * self.row_bytes)
        self._pack(byref(_first_byte(x.data)), x.size // _BLOCK, self._wide, self._target)
        return bytes(self._packed)

    def pack_sum(self, parts: Sequence[bytes]) -> bytes:
        """Sums the parts in their order. They must be equally long."""
        if self._exact:
            return _exact_sum(parts).tobytes()
        if len(self._packed) != len(parts[0]):
            self._resize(len(parts[0]))
        blocks = len(parts[0]) // self.row_bytes * self._width // _BLOCK
        self._pack_sum(
            (c_char_p * len(parts))(*parts), len(parts), blocks, self._wide, self._target
        )
        return bytes(self._packed)

    def add(self, parts: Sequence[bytes], total: Floats) -> None:
        """Sums the parts in their order, and adds that. Each must hold all of total's rows."""
        if self._exact:
            total += _exact_sum(parts).reshape(total.shape)
        else:
            addresses, target = (c_char_p * len(parts))(*parts), byref(_first_byte(total.data))
            self._add(addresses, len(parts), total.size // _BLOCK, self._wide, target)

    def _resize(self, size: int) -> None:
        self._packed = bytearray(size)
        self._target = byref(_first_byte(self._packed))


def _exact_sum(parts: Sequence[bytes]) -> Floats:
    first, *rest = (np.frombuffer(part, np.float32) for part in parts)
    return sum(rest, first)
