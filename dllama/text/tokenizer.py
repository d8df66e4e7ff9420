"""Text to token ids and back."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from dllama.errors import UsageError
from dllama.text.encoders import Encoder
from dllama.text.vocabulary import UNUSED, Vocabulary


class Tokenizer:
    """Finds the added tokens in a text, and has an encoder do what lies between them."""

    def __init__(self, vocabulary: Vocabulary, encoder: Encoder) -> None:
        self.vocabulary = vocabulary
        self.size = vocabulary.size
        self.bos_id = vocabulary.bos_id
        self.end_ids = frozenset(vocabulary.end_ids)  # every token that ends a reply
        self.stop_strings = vocabulary.stop_strings  # and any text that does
        self.chat_template = vocabulary.chat_template  # Jinja source
        self._encoder = encoder
        self._silent = frozenset(vocabulary.control.values())
        self._user_defined = {
            text: token
            for text, token in vocabulary.added.items()
            if token not in self._silent and not encoder.matches_user_defined
        }

    def with_vocabulary(self, vocabulary: Vocabulary) -> "Tokenizer":
        """The same tokens, with other settings around them."""
        if vocabulary is self.vocabulary:
            return self
        return Tokenizer(vocabulary, self._encoder)

    def encode(
        self,
        text: str,
        *,
        add_bos: bool = True,
        special: bool = True,
        escapes: Mapping[int, str] | None = None,
    ) -> list[int]:
        """`add_bos` adds one if the model uses it; `special` honours control tokens in the text.

        An encoder's closing token comes and goes with its BOS.
        `escapes` is a translation table that applies after control tokens have been found.
        """
        if not isinstance(text, str):
            raise UsageError(f"a text must be a string, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(f"the text is not valid UTF-8 at character {error.start}") from None
        parts: list[str | int] = []
        for part in self._split(text, self.vocabulary.control if special else {}):
            if isinstance(part, str):
                parts += self._split(part.translate(escapes or {}), self._user_defined)
            else:
                parts.append(part)
        texts = [part for part in parts if isinstance(part, str)]
        encoded = iter(self._encoder.encode(texts, isinstance(parts[0], str)) if texts else ())
        ids = [i for part in parts for i in (next(encoded) if isinstance(part, str) else [part])]
        if add_bos and self.vocabulary.is_for_encoders:
            ids += self.vocabulary.frame.after
        bos = self.bos_id if add_bos and self.vocabulary.add_bos else None
        return ids if bos is None or ids[:1] == [bos] else [bos, *ids]

    def decode(self, ids: Sequence[int]) -> str:
        try:
            text = b"".join(map(self.token_bytes, ids)).decode(errors="replace")
        except (TypeError, ValueError):
            raise UsageError("decode takes a list of token ids") from None
        return text.removeprefix(" ") if self.vocabulary.space_prefix else text

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to running text: nothing, for a control or padding token."""
        if not 0 <= token < self.size or token in self._silent:
            return b""
        return b"" if self.vocabulary.types[token] == UNUSED else self.vocabulary.spelling(token)

    def _split(self, text: str, added: Mapping[str, int]) -> Iterator[str | int]:
        """The ids of the added tokens in a text, and the non-empty text between them."""
        pattern = any_of(name for name in added if name in text)
        pieces = pattern.split(text)
        ids = [None, *(added[name] for name in pieces[1::2]), None]
        for before, between, after in zip(ids, pieces[::2], ids[1:], strict=False):
            if before in self.vocabulary.strips.right:
                between = between.lstrip()
            if after in self.vocabulary.strips.left:
                between = between.rstrip()
            if between:
                yield between
            if after is not None:
                yield after


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern of one group that matches the longest of some texts, and with none, nothing."""
    choices = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    return re.compile(f"({choices or '(?!)'})")
