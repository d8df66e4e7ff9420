"""One request's choices, and the JSON that both kinds of request answer with."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from dllama.server.choices import Choice, Update
from dllama.text.tokenizer import Tokenizer

Json = dict[str, Any]


class Exchange(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self, model: str, tokenizer: Tokenizer, choices: Sequence[Choice], per_prompt: int
    ) -> None:
        self.choices, self._tokenizer, self._per_prompt = choices, tokenizer, per_prompt
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }

    def opening(self, index: int) -> list[Json]:
        """What a stream says of a choice before its first token."""
        return []

    @abstractmethod
    def deltas(self, index: int, update: Update) -> list[Json]:
        """An update as streamed choices."""

    @abstractmethod
    def whole_choice(self, index: int, updates: Sequence[Update]) -> Json: ...

    def chunk(self, choices: list[Json]) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": choices}

    def whole(self, updates: Sequence[Sequence[Update]]) -> Json:
        choices = [self.whole_choice(index, own) for index, own in enumerate(updates)]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self.usage}

    @property
    def usage(self) -> Json:
        prompts = [choice.request for choice in self.choices[:: self._per_prompt]]
        prompt = sum(request.prompt_length for request in prompts)
        completion = sum(choice.read_tokens for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(r.reused_tokens or 0 for r in prompts)},
        }

    def _spelling(self, token: int) -> bytes:
        """Control tokens too, which print nothing in a reply."""
        tokenizer = self._tokenizer
        return tokenizer.vocabulary.spelling(token) if token < tokenizer.size else b""
