"""The cache folder, and writing files so that none is ever seen half-written."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import platformdirs

T = TypeVar("T")
_RESULT_VERSION = 1


def cache_folder(kind: str) -> Path:
    """Where things of one kind are cached. It may not exist yet."""
    return Path(os.environ.get("DLLAMA_CACHE") or platformdirs.user_cache_dir("dllama")) / kind


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary name beside `path`, which takes its place only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def digest(key: object) -> str:
    """A file name for any plain data."""
    return hashlib.sha256(msgspec.json.encode(key, order="deterministic")).hexdigest()[:32]


def remember(kind: str, key: object, value: object) -> bool:
    """Stores a small result. Returns False where the cache cannot be written."""
    with suppress(OSError):
        with replacing(cache_folder(kind) / f"{digest(key)}.json") as partial:
            partial.write_bytes(msgspec.json.encode({"version": _RESULT_VERSION, "value": value}))
        return True
    return False


def recall(kind: str, key: object, value_type: type[T]) -> T | None:
    """What `remember` stored, or None if it is absent, damaged or from a later release."""
    with suppress(OSError, ValueError, KeyError, msgspec.DecodeError):
        path = cache_folder(kind) / f"{digest(key)}.json"
        stored = msgspec.json.decode(path.read_bytes(), type=dict)
        if stored["version"] == _RESULT_VERSION:
            return msgspec.convert(stored["value"], value_type)
    return None
