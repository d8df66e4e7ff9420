"""A reply format in a vocabulary: the control tokens that mark a reply, and those that end it."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property

from dllama.chat.grammars import Reasoning
from dllama.chat.reply_format import THINK, CallFormat, ReplyFormat
from dllama.chat.spellings import written
from dllama.text.stream import TextStream
from dllama.text.tokenizer import Tokenizer

_TAG = re.compile(r"<[^<> ]+>|\[[A-Z_/]+\]")
_PROMPT_TAIL = 64  # tokens, enough for a header that is spelled byte by byte


class ReplyTokens:
    def __init__(self, tokenizer: Tokenizer, reply_format: ReplyFormat, calls: CallFormat) -> None:
        self._tokenizer, self._format = tokenizer, reply_format
        added = tokenizer.vocabulary.added
        self.ends = tokenizer.end_ids | {added[text] for text in calls.ends if text in added}
        if reply_format.channels:  # there it ends one message of several
            self.ends -= {added.get(reply_format.marks.closer)}
        self._markers = {
            with_calls: self._control_tokens(
                reply_format.texts + (calls.texts if with_calls else ())
            )
            for with_calls in (False, True)
        }
        tags = _TAG.findall(
            " ".join((*reply_format.texts, *calls.texts, THINK.opener, THINK.closer))
        )
        self._markup = {*tokenizer.vocabulary.control, *tags}

    def markers(self, with_calls: bool) -> Mapping[int, str]:
        """The control tokens that the parser and the grammars take as text."""
        return self._markers[with_calls]

    @cached_property
    def closer_pieces(self) -> Mapping[int, bytes]:
        """The tokens that can spell a part of the end of reasoning."""
        closer, tokenizer = self._format.marks.closer.encode(), self._tokenizer
        spellings = enumerate(map(tokenizer.vocabulary.spelling, range(tokenizer.size)))
        return {token: text for token, text in spellings if text and text in closer}

    def reasoning_after(self, prompt: Sequence[int]) -> Reasoning:
        spelled = b"".join(map(self._tokenizer.vocabulary.spelling, prompt[-_PROMPT_TAIL:]))
        tail, marks = spelled.decode(errors="replace").rstrip(), self._format.marks
        if tail.endswith(marks.opener):
            return "open"
        channels = self._format.channels
        past = written(channels.answer) if channels else marks.closer
        return "optional" if self._format.thinking and not tail.endswith(past) else "none"

    def marked_stream(
        self, stop: Sequence[str], with_calls: bool, at_start: bool = True
    ) -> TextStream:
        """For the parser."""
        return TextStream(self._tokenizer, stop, at_start, self.markers(with_calls))

    def is_markup(self, stop: str) -> bool:
        """Whether a stop string has a control token or a tag, so is not meant for the answer."""
        return any(text in stop for text in self._markup)

    def _control_tokens(self, texts: Sequence[str]) -> dict[int, str]:
        joined = "\0".join(texts)
        control = self._tokenizer.vocabulary.control
        return {i: text for text, i in control.items() if text in joined and i not in self.ends}
