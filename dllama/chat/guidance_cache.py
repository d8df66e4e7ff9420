"""A model's indexes for grammars. Each covers the whole vocabulary, so is made on first use."""

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

from dllama.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from dllama.chat.guidance import Guidance


class GuidanceCache:
    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer, self._size = tokenizer, size
        self._made: dict[tuple[frozenset[int], ...], Guidance] = {}
        self._lock = threading.Lock()

    def get(self, markers: Mapping[int, str], ends: frozenset[int]) -> "Guidance":
        from dllama.chat.guidance import Guidance

        key = (frozenset(markers), ends)
        with self._lock:
            if key not in self._made:
                self._made[key] = Guidance(self._tokenizer, self._size, markers, ends)
            return self._made[key]
