"""Rounds partial sums for the network, and adds them up, with native/wire.c."""

from collections.abc import Callable, Sequence
from functools import partial

from dllama.backends.cpu.library import NULL, Fields, Native, core, ffi, new, pointer
from dllama.backends.cpu.threads import Threads
from dllama.graph.arrays import Floats
from dllama.graph.graph import FloatType

Packed = bytearray | memoryview
_BLOCK = 32
_CODE_BYTES = {"q80": 1, "f16": 2, "f32": 4}  # "f16" stands for codes, which cannot overflow
_first_byte = partial(ffi.from_buffer, ffi.typeof("uint8_t *"))


class Summer:
    """Adds up parts behind a header. It takes them in order, and trusts their sizes."""

    def __init__(
        self, sums: Sequence[Fields], start: int, machine: Native, targets: object
    ) -> None:
        self.natives, self._start, self._machine = new("WireSum[]", sums), start, machine
        self._slots = [(each.parts, index) for each in self.natives for index in range(each.count)]
        self._kept_alive = targets

    def __call__(self, parts: Sequence[Packed]) -> None:
        for (addresses, index), part in zip(self._slots, parts, strict=True):
            addresses[index] = _first_byte(part) + self._start
        core().dl_sum(self._machine, self.natives, len(self.natives))


class WireFormat:
    """For rows of `width` values, which travel behind a header."""

    def __init__(
        self,
        kind: FloatType,
        width: int,
        header: bytes,
        threads: Threads | None = None,
        allocate: Callable[[int], Packed] = bytearray,
    ) -> None:
        self.width, self._header, self._threads, self._allocate = width, header, threads, allocate
        self.code_bytes = _CODE_BYTES["f32" if width % _BLOCK else kind]
        scales = 0 if self.code_bytes == 4 else width // _BLOCK
        self.row_bytes = 4 * scales + width * self.code_bytes

    @property
    def machine(self) -> Native:
        return self._threads.machine if self._threads else NULL

    def message(self, rows: int) -> tuple[Packed, list[Native]]:
        """A blank one, and pointers to its rows."""
        message = self._allocate(len(self._header) + rows * self.row_bytes)
        message[: len(self._header)] = self._header
        first, offsets = (
            _first_byte(message),
            range(len(self._header), len(message), self.row_bytes),
        )
        return message, [first + offset for offset in offsets]

    def adder(self, totals: Sequence[Floats], parts_each: int, accumulate: bool) -> Summer:
        """Each total, a plain array, gains or becomes the sum of the next so many parts."""
        assert all(total.flags.carray for total in totals)
        sums = [
            {"values": total.size, "total": pointer(total), "accumulate": accumulate}
            for total in totals
        ]
        return self._summer(sums, parts_each, totals)

    def summer(self, rows: int, parts: int) -> tuple[Packed, Summer]:
        """A message, and what fills it with the sum of so many parts."""
        message, places = self.message(rows)
        fields = {"values": rows * self.width, "packed": places[0]}
        return message, self._summer([fields], parts, message)

    def _summer(self, sums: Sequence[Fields], parts_each: int, targets: object) -> Summer:
        shared = {"code_bytes": self.code_bytes, "count": parts_each}
        return Summer([each | shared for each in sums], len(self._header), self.machine, targets)


class Outbox:
    """Messages that share out the rows of a partial sum. A product can write straight to them."""

    def __init__(self, wire: WireFormat, row_counts: Sequence[int]) -> None:
        blanks = [wire.message(rows) for rows in row_counts]
        self.messages = [message for message, _ in blanks]
        places = [place for _, rows in blanks for place in rows]
        self._places = new("uint8_t *[]", places)
        self.shape, self._machine = (len(places), wire.width), wire.machine
        self.native = new("Outbox *", (self._places, *self.shape, wire.code_bytes))

    def fill(self, x: Floats) -> None:
        assert x.shape == self.shape
        plain = x if x.flags.carray else x.copy()
        core().dl_pack(self._machine, self.native, pointer(plain))
