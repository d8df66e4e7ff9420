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
        self._packed = bytearray()
        self._pack, self._sum = core().dl_wire_pack, core().dl_wire_sum
        self._pack.argtypes = [c_void_p, c_size_t, c_bool, c_void_p]
        self._sum.argtypes = [c_void_p, c_int, c_size_t, c_bool, c_void_p]
        self._pack.restype = self._sum.restype = None

    def pack(self, x: Floats) -> bytes:
        if self._exact:
            return x.tobytes()
        if not x.flags.carray:
            x = x.copy()
        if len(self._packed) != len(x) * self.row_bytes:
            self._packed = bytearray(len(x) * self.row_bytes)
        source, target = byref(_first_byte(x.data)), byref(_first_byte(self._packed))
        self._pack(source, x.size // _BLOCK, self._wide, target)
        return bytes(self._packed)

    def sum(self, parts: Sequence[bytes], total: Floats) -> None:
        """Adds the parts in their order. Each must have the `row_bytes` of all of total's rows."""
        if self._exact:
            total[:] = np.frombuffer(parts[0], np.float32).reshape(total.shape)
            for part in parts[1:]:
                total += np.frombuffer(part, np.float32).reshape(total.shape)
        else:
            addresses, target = (c_char_p * len(parts))(*parts), byref(_first_byte(total.data))
            self._sum(addresses, len(parts), total.size // _BLOCK, self._wide, target)
