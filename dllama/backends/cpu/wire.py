"""Rounds partial sums for the network, and adds them up, with native/wire.c."""

from collections.abc import Callable, Sequence
from ctypes import addressof, c_char
from functools import partial

from dllama.backends.cpu.library import WirePass, core
from dllama.backends.cpu.threads import Threads
from dllama.graph.blocks import Floats
from dllama.graph.ops import FloatType

Packed = bytearray | memoryview  # writable, or it would have no quick way to an address
_BLOCK = 32
_CODE_BYTES = {"q80": 1, "f16": 2, "f32": 4}  # "f16" stands for codes, which cannot overflow
_first_byte = c_char.from_buffer  # several times quicker than NumPy's way


class WireFormat:
    """For rows of `width` values, which travel behind a header."""

    def __init__(
        self, kind: FloatType, width: int, header: bytes, threads: Threads | None = None
    ) -> None:
        self._width, self._header, self._threads = width, header, threads
        self._code_bytes = _CODE_BYTES["f32" if width % _BLOCK else kind]
        scales = 0 if self._code_bytes == 4 else width // _BLOCK
        self._row_bytes = 4 * scales + width * self._code_bytes

    def packer(self, x: Floats) -> tuple[bytearray, Callable[[], None]]:
        """A message, and what fills it from x as it is then. x must be a plain, writable array."""
        message, native = self._message(len(x))
        native.source = source = _first_byte(x.data)  # keeps x alive
        native.x = addressof(source)
        return message, partial(core().dl_wire, native)

    def adder(self, total: Floats) -> Callable[[Sequence[Packed]], None]:
        """What sums parts in their order, and adds that. Each must hold all of total's rows."""
        native = self._pass(len(total))
        native.target = target = _first_byte(total.data)
        native.total = addressof(target)
        return self._on_parts(native)

    def summer(self, rows: int) -> tuple[bytearray, Callable[[Sequence[Packed]], None]]:
        """A message, and what fills it with the sum of parts of that many rows, in their order."""
        message, native = self._message(rows)
        return message, self._on_parts(native)

    def _pass(self, rows: int) -> WirePass:
        machine = self._threads and self._threads.machine
        return WirePass(machine, rows * self._width, self._code_bytes)

    def _message(self, rows: int) -> tuple[bytearray, WirePass]:
        message, native = bytearray(len(self._header) + rows * self._row_bytes), self._pass(rows)
        message[: len(self._header)] = self._header
        native.target = target = _first_byte(message, len(self._header))
        native.packed = addressof(target)
        return message, native

    def _on_parts(self, native: WirePass) -> Callable[[Sequence[Packed]], None]:
        addresses, start, run = native.parts, len(self._header), core().dl_wire

        def sum_up(parts: Sequence[Packed]) -> None:
            for index, part in enumerate(parts):
                addresses[index] = addressof(_first_byte(part, start))
            native.count = len(parts)
            run(native)

        return sum_up
