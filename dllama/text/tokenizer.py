"""What the rest of dllama asks of a vocabulary."""

from collections.abc import Sequence
from typing import Protocol


class Tokenizer(Protocol):
    size: int
    bos_id: int | None
    end_ids: frozenset[int]  # every token that ends a reply
    chat_template: str | None  # Jinja source

    def encode(self, text: str, *, add_bos: bool = True, special: bool = True) -> list[int]:
        """`add_bos` adds one if the model uses it; `special` honours control tokens in the text."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to running text: nothing, for a control token."""
