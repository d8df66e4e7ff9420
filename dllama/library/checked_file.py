"""A file of our own making, whose bytes are compared with their checksums before they are used.

Checking it all at the start would fetch it from memory twice. So a chunk is checked when it is
first wanted, which leaves it in the processor's cache for its reader. Many cores load faster than
one can check: there, threads check the next few chunks.
"""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64

from dllama.errors import DllamaError
from dllama.formats.mapped import MappedFile
from dllama.graph.arrays import Bytes

CHUNK_BYTES = 2 << 20
_AHEAD = 6  # chunks
_RESIDENT = 12  # chunks; a root checks some that nobody reads, and so nobody releases
_FEW_CORES, _MAX_THREADS = 2, 4
_TRUSTED_SECONDS = 60  # a server may read the file again months later, for a worker

log = logging.getLogger(__name__)


class Checksums:
    """Takes the bytes of a file in order."""

    def __init__(self) -> None:
        self._sums: list[int] = []
        self._chunk, self._room = xxh3_64(), CHUNK_BYTES

    def add(self, data: bytes | memoryview) -> None:
        rest = memoryview(data).cast("B")
        while part := rest[: self._room]:
            self._chunk.update(part)
            rest, self._room = rest[len(part) :], self._room - len(part)
            if not self._room:
                self._sums.append(self._chunk.intdigest())
                self._chunk, self._room = xxh3_64(), CHUNK_BYTES

    @property
    def sums(self) -> list[int]:
        return self._sums + [self._chunk.intdigest()] * (self._room < CHUNK_BYTES)


class CheckedFile(MappedFile):
    """`remake` gives the right bytes of a range, with which a damaged chunk is mended in place."""

    def __init__(self, path: Path, sums: Sequence[int], remake: Callable[[range], Bytes]) -> None:
        super().__init__(path)
        self._sums, self._remake = sums, remake
        cores = os.cpu_count() or 1
        threads = min(cores // 2, _MAX_THREADS)  # more only take cores from those that load
        self._pool = ThreadPoolExecutor(threads) if cores > _FEW_CORES else None
        self._lock = threading.Lock()
        self._checks: dict[int, Future[bool]] = {}
        self._sound: set[int] = set()
        self._resident: deque[int] = deque()
        self._changed_at, self._trusted_until, self._has_warned = 0, 0.0, False

    def read(self, start: int, stop: int) -> Bytes:
        with self._lock:
            self._forget_old_checks()
            for chunk in range(start // CHUNK_BYTES, -(-stop // CHUNK_BYTES)):
                if chunk not in self._sound:
                    self._check(chunk)
        return super().read(start, stop)

    def is_sound(self) -> bool:
        """Reads it all, and mends nothing."""
        for chunk in range(len(self._sums)):
            if not self._matches(chunk):
                return False
            self._release_chunk(chunk)
        return True

    def _forget_old_checks(self) -> None:
        changed_at, now = self._changed_at, time.monotonic()
        with suppress(OSError):  # if it was deleted, the mapping still holds it
            changed_at = self.path.stat().st_ctime_ns
        if changed_at != self._changed_at or now > self._trusted_until:
            self._changed_at, self._trusted_until = changed_at, now + _TRUSTED_SECONDS
            self._checks.clear()
            self._sound.clear()

    def _check(self, chunk: int) -> None:
        if self._pool:
            for coming in range(chunk, min(chunk + 1 + _AHEAD, len(self._sums))):
                if coming not in self._checks and coming not in self._sound:
                    self._checks[coming] = self._pool.submit(self._matches, coming)
                    self._resident.append(coming)
            matches = self._checks.pop(chunk).result()
        else:
            matches = self._matches(chunk)
            self._resident.append(chunk)
        if not matches:
            self._mend(chunk)
        self._sound.add(chunk)
        while len(self._resident) > _RESIDENT:
            self._release_chunk(self._resident.popleft())

    def _span(self, chunk: int) -> range:
        return range(chunk * CHUNK_BYTES, min((chunk + 1) * CHUNK_BYTES, self.size))

    def _release_chunk(self, chunk: int) -> None:
        span = self._span(chunk)
        self.release(span.start, span.stop)

    def _matches(self, chunk: int) -> bool:
        span, found = self._span(chunk), xxh3_64()
        found.update(self.bytes[span.start : span.stop].data)  # this frees the GIL
        return found.intdigest() == self._sums[chunk]

    def _mend(self, chunk: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s is damaged; making the bad parts again from the model.", self.path)
        span, cause = self._span(chunk), "it, or the model's file, has changed"
        try:
            with self.path.open("r+b") as file:
                file.seek(span.start)
                file.write(self._remake(span).data)
        except OSError as error:
            cause = error.strerror or str(error)
        if not self._matches(chunk):
            raise DllamaError(
                f"{self.path} is damaged and cannot be mended ({cause}); delete it and start again"
            )
