"""Tokens to text, as they are generated."""

import codecs
import itertools
from collections.abc import Mapping, Sequence

from dllama.text.tokenizer import Tokenizer, any_of

_SURROGATES = 0xD800  # which decoded text never has


class StopStrings:
    """Lets text through up to the first of them, and holds back what may begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._stops = [text for text in stops if text]
        self._any_stop = any_of(self._stops)
        self._held = ""

    def release(self, new: str, last: bool = False) -> str:
        if self.found or not self._stops:
            return "" if self.found else new
        text = self._held + new
        if stop := self._any_stop.search(text):
            self.found = stop[0]
            return text[: stop.start()]
        end = len(text) if last else _unfinished_match(text, self._stops)
        self._held = text[end:]
        return text[:end]


class TextStream:
    """Gives out whole characters only, and ends before the first stop string.

    A control token prints nothing, or its text in `markers`. A stop string that has the token's
    whole text matches it either way, and no other does.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        at_start: bool = False,
        markers: Mapping[int, str] | None = None,
    ) -> None:
        stops, markers = [stop] if isinstance(stop, str) else stop, markers or {}
        control, joined = tokenizer.vocabulary.control, "\0".join(stops)
        named = {text: token for text, token in control.items() if text in joined}
        letters = map(chr, itertools.count(_SURROGATES))
        self._stand_ins = dict(zip({*markers, *named.values()}, letters, strict=False))
        self._printed = {ord(own): markers.get(token, "") for token, own in self._stand_ins.items()}
        any_named = any_of(named)
        self._as_given = {
            spelling: text
            for text in stops
            for spelling in (text, any_named.sub(lambda m: self._stand_ins[named[m[0]]], text))
        }
        self._stops = StopStrings(list(self._as_given))
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._drops_space = at_start and tokenizer.vocabulary.space_before_reply

    @property
    def stopped(self) -> bool:
        return self._stops.found is not None

    @property
    def stop_string(self) -> str | None:
        return self._stops.found and self._as_given[self._stops.found]

    def push(self, token: int) -> str:
        """The text that this token makes certain, which may be none."""
        if token in self._stand_ins:
            return self._release(self._decoded(b"", final=True) + self._stand_ins[token])
        return self._release(self._decoded(self._tokenizer.token_bytes(token)))

    def flush(self) -> str:
        """What was held back, once no more tokens will come."""
        return self._release(self._decoded(b"", final=True), last=True)

    def _decoded(self, data: bytes, final: bool = False) -> str:
        text = self._decoder.decode(data, final)
        if text and self._drops_space:
            text, self._drops_space = text.removeprefix(" "), False
        return text

    def _release(self, new: str, last: bool = False) -> str:
        text = self._stops.release(new, last)
        return text.translate(self._printed) if self._printed else text


def _unfinished_match(text: str, wanted: Sequence[str]) -> int:
    """Where the longest tail of a text that begins a wanted string starts; else its length."""
    earliest = max(0, len(text) - max(map(len, wanted), default=0))
    for start in range(earliest, len(text)):
        tail = text[start:]
        if any(string.startswith(tail) for string in wanted):
            return start
    return len(text)
