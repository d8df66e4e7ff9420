"""Sorts a reply's text, as it arrives, into reasoning, content and tool calls."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from dllama.chat.argument_readers import ArgumentReader, JsonReader, QuotedReader, TaggedReader
from dllama.chat.grammars import Calls, Reasoning
from dllama.chat.reply_format import THINK, QuotedArguments, ReplyFormat, TaggedArguments
from dllama.chat.schemas import SchemaTree
from dllama.chat.spellings import (
    NAME,
    Gap,
    Spelling,
    before_marker,
    begins,
    match,
    name_in,
    texts_in,
)

_OBJECT_START = re.compile(r"\s*\[?\s*")
_STRING_SO_FAR = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_WHOLE_NAME = re.compile(f"{NAME.letters}+")


class Fragment(NamedTuple):
    kind: Literal["reasoning", "content", "name", "arguments"]  # a name opens a call
    text: str


class ReplyParser:
    """Each state takes what it can from the buffer, and says whether the next should go on."""

    def __init__(
        self,
        reply_format: ReplyFormat,
        reasoning: Reasoning,
        calls: Calls | None = None,
        begun: bool = False,
    ) -> None:
        """Without `calls`, they stay text. `begun`: the prompt has the start of the reply."""
        self._marks, self._channels, self._offer = reply_format.marks, reply_format.channels, calls
        self._functions = {f.name: f for f in reversed(calls.functions)} if calls else {}
        self._state: Callable[[], bool] = self._header if self._channels else self._start
        if reasoning == "open":
            self._state = self._reasoning
        elif begun:
            self._state = self._message if self._channels else self._content
        self._buffer = self._opening = ""
        self._fragments: list[Fragment] = []
        self._last = False
        self._skips_space = reasoning == "open" and not begun
        self._reader: ArgumentReader = JsonReader()

    def feed(self, text: str, last: bool = False) -> list[Fragment]:
        self._buffer, self._last, self._fragments = self._buffer + text, last, []
        while self._state():
            pass
        return self._fragments

    @property
    def _calls(self) -> Calls:
        assert self._offer
        return self._offer

    def _start(self) -> bool:
        text, kinds = self._buffer.lstrip(), (self._marks, THINK)
        for marks in kinds:
            if text.startswith(marks.opener):
                self._marks, self._skips_space = marks, True
                self._buffer = text.removeprefix(marks.opener)
                return self._go(self._reasoning)
        unsure = any(marks.opener.startswith(text) for marks in kinds)
        return (self._last or not unsure) and self._go(self._answer)

    def _header(self) -> bool:
        """One that is cut short is dropped, and text that has none is content."""
        assert self._channels
        restart, any_header = self._channels.restart, self._channels.any_header
        text = self._buffer.removeprefix(restart)
        if restart.startswith(self._buffer) or begins(any_header, text):
            return False
        self._buffer = text
        header = match(any_header, text)
        if not header:
            return self._go(self._message)
        if self._offer and match(self._offer.format.head, text):
            return self._go(self._head)
        self._buffer, self._skips_space = text[header.end() :], False
        return self._go(self._reasoning if self._channels.private in header[0] else self._message)

    def _message(self) -> bool:
        closer = self._marks.closer
        return bool(self._emit_until("content", [closer], trim=False)) and self._go(self._header)

    def _reasoning(self) -> bool:
        enders = self._offer.format.thought_enders if self._offer else ()
        if not (end := self._emit_until("reasoning", [self._marks.closer, *enders])):
            return False
        self._skips_space = True
        if end in enders:
            self._opening = end
            return self._go(self._head)
        return self._go(self._header if self._channels else self._answer)

    def _answer(self) -> bool:
        if not (self._offer and self._offer.format.whole_reply):
            return self._go(self._content)
        text = self._buffer.lstrip()
        if text.startswith("{"):
            return self._go(self._head)
        return (self._last or bool(text)) and self._go(self._content)

    def _content(self) -> bool:
        self._opening = self._emit_until(
            "content", self._offer.format.openers if self._offer else ()
        )
        return bool(self._opening) and self._go(self._head)

    def _head(self) -> bool:
        shape = self._calls.format
        lead_in = shape.lead_in if self._opening in shape.openers else ()
        bracket = () if isinstance(shape.arguments, TaggedArguments) else (Gap(), "{")
        spelling = (Gap(), *lead_in, *shape.head, *bracket)
        if not self._last and begins(spelling, self._buffer):
            return False
        head = match(spelling, self._buffer)
        if not head or not self._is_call(name := name_in(head)):
            return self._whole_call() if shape.object_end else self._give_up()
        self._open_call(name)
        self._buffer = self._buffer[head.end() - bool(bracket) :]
        self._reader = self._reader_for(name)
        return self._go(self._arguments)

    def _reader_for(self, name: str) -> ArgumentReader:
        notation, function = self._calls.format.arguments, self._functions.get(name)
        if isinstance(notation, TaggedArguments):
            schema = SchemaTree((function and function.parameters) or {})
            return TaggedReader(notation, schema, bool(function and self._calls.holds(function)))
        return QuotedReader(notation) if isinstance(notation, QuotedArguments) else JsonReader()

    def _whole_call(self) -> bool:
        """An object whose keys come in another order cannot be streamed. It may be no call."""
        start = _OBJECT_START.match(self._buffer)
        try:
            call, end = json.JSONDecoder().raw_decode(self._buffer, start.end() if start else 0)
        except (ValueError, RecursionError):
            unquoted = _STRING_SO_FAR.sub('"', self._buffer)
            ended = any(text in unquoted for text in texts_in(self._calls.format.tail))
            return (self._last or ended) and self._give_up()
        name = call.get("name") if isinstance(call, dict) else None
        if not (isinstance(name, str) and _WHOLE_NAME.fullmatch(name) and self._is_call(name)):
            return (self._last or isinstance(call, dict)) and self._give_up()
        arguments = call.get("arguments", call.get("parameters")) or {}
        self._open_call(name)
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        self._emit("arguments", text.encode(errors="backslashreplace").decode())  # a lone surrogate
        self._buffer = self._buffer[end:]
        return self._go(self._between)

    def _arguments(self) -> bool:
        text, self._buffer = self._reader.read(self._buffer)
        self._emit("arguments", text)
        if not self._reader.done:
            return False
        self._reader = JsonReader(depth=1)
        return self._go(self._rest_of_object if self._calls.format.object_end else self._between)

    def _rest_of_object(self) -> bool:
        _, self._buffer = self._reader.read(self._buffer)
        return self._reader.done and self._go(self._between)

    def _between(self) -> bool:
        """Fixed text that is cut short is dropped."""
        shape = self._calls.format
        if shape.separator is None:
            return self._go(self._header)
        self._buffer = self._buffer.lstrip()
        following = shape.separator or shape.head
        if any(begins(part, self._buffer) for part in (shape.tail, shape.closer, following)):
            return False
        if self._skip(shape.tail) or self._skip(shape.closer):
            return True
        if found := match(following, self._buffer):
            self._buffer = self._buffer[found.end() if shape.separator else 0 :]
            # Where the separator is no more than a comma, what follows may be any text.
            self._opening = found[0] if any(text in found[0] for text in shape.openers) else ""
            is_sure = self._opening or not shape.object_end
            return self._go(self._head) if is_sure else True
        self._opening = ""
        is_object = shape.object_end and self._buffer.startswith("{")
        return self._go(self._head if is_object else self._content)

    def _skip(self, spelling: Spelling) -> bool:
        found = match(spelling, self._buffer)
        if not found or not found[0]:
            return False
        self._buffer = self._buffer[found.end() :]
        return True

    def _is_call(self, name: str) -> bool:
        """Bare JSON must name a tool. After an opener the client gets to answer a wrong name."""
        return name in self._functions or bool(self._opening) or not self._calls.format.object_end

    def _open_call(self, name: str) -> None:
        self._fragments.append(Fragment("name", name))

    def _give_up(self) -> bool:
        self._skips_space = False
        if self._channels:
            head = match(self._calls.format.head, self._buffer)
            self._buffer = self._buffer[head.end() if head else 0 :]
            return self._go(self._message)
        if not self._calls.format.whole_reply:  # whose opener is no text
            self._emit("content", self._opening)
        return self._go(self._content)

    def _emit_until(
        self, kind: Literal["reasoning", "content"], markers: Sequence[str], trim: bool = True
    ) -> str:
        """The marker, once one has come. Holds back what may begin one, and white space before."""
        text = self._buffer.lstrip() if self._skips_space else self._buffer
        marker = min((marker for marker in markers if marker in text), key=text.find, default="")
        if marker:
            ready, _, self._buffer = text.partition(marker)
            ready = ready.rstrip() if trim else ready
        elif self._last or not markers:
            ready, self._buffer = text, ""
        else:
            ready = min((before_marker(text, marker) for marker in markers), key=len)
            ready = ready.rstrip() if trim else ready
            self._buffer = text[len(ready) :]
        self._skips_space &= not ready
        self._emit(kind, ready)
        return marker

    def _emit(self, kind: Literal["reasoning", "content", "arguments"], text: str) -> None:
        if text:
            self._fragments.append(Fragment(kind, text))

    def _go(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True
