"""Prints a reply as it comes. On a terminal its reasoning is dim."""

import os
import sys

from dllama.engine.pieces import Piece

_DIM, _NORMAL = "\x1b[2m", "\x1b[22m"


class ReplyPrinter:
    def __init__(self) -> None:
        self._dims = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        self._unsorted = ""  # it may be a marker, or the start of the answer

    def show(self, piece: Piece) -> None:
        self._unsorted += piece.text
        if not self._dims:
            self._flush(0)
        elif piece.content or piece.reasoning:
            self._flush(max(len(self._unsorted) - len(piece.content), 0))

    def end(self) -> None:
        self._flush(len(self._unsorted), "\n")

    def _flush(self, dimmed: int, after: str = "") -> None:
        text, self._unsorted = self._unsorted, ""
        dim = f"{_DIM}{text[:dimmed]}{_NORMAL}" if dimmed else ""
        sys.stdout.buffer.write(f"{dim}{text[dimmed:]}{after}".encode())
        sys.stdout.flush()
