"""Reads a reply as it arrives, for a person and for a program."""

import json
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from dllama.chat.parser import Fragment, ReplyParser
from dllama.chat.reply_format import THINK


class ReplyReader:
    def __init__(self, parser: ReplyParser, has_channels: bool) -> None:
        self._parser, self._has_channels, self._reasons = parser, has_channels, False
        self._calls: list[tuple[str, str, list[str]]] = []  # id, name, and the arguments' parts

    def read(self, text: str, last: bool) -> tuple[str, str, str]:
        """The text to show, and what is now certain of the answer and of the reasoning."""
        fragments = self._parser.feed(text, last)
        for kind, part in fragments:
            if kind == "name":
                self._calls.append((f"call_{secrets.token_hex(12)}", part, []))
            elif kind == "arguments":
                self._calls[-1][2].append(part)
        shown = self._tagged(fragments) if self._has_channels else text
        return shown, _joined(fragments, "content"), _joined(fragments, "reasoning")

    def calls(self) -> list[dict[str, Any]]:
        """As chat templates take them. One that was cut short is left out."""
        calls = []
        for call_id, name, parts in self._calls:
            with suppress(ValueError, RecursionError):
                function = {"name": name, "arguments": json.loads("".join(parts))}
                calls.append({"id": call_id, "type": "function", "function": function})
        return calls

    def _tagged(self, fragments: Sequence[Fragment]) -> str:
        """Headers are noise to a person, so the reasoning gets the usual tags instead."""
        text = ""
        for fragment in fragments:
            if self._reasons != (fragment.kind == "reasoning"):
                self._reasons = not self._reasons
                text += THINK.opener if self._reasons else THINK.closer
            text += fragment.text
        return text


def _joined(fragments: Sequence[Fragment], kind: str) -> str:
    return "".join(fragment.text for fragment in fragments if fragment.kind == kind)
