"""A continuation's tokens as pieces of text."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dllama.engine.engine import Engine
from dllama.engine.requests import Continuation, FinishReason
from dllama.text.stream import TextStream

if TYPE_CHECKING:
    from dllama.chat.reader import ReplyReader


@dataclass(frozen=True)
class Piece:
    """One generated token. Its text is empty while a character or a stop string is unfinished."""

    text: str
    id: int
    finish_reason: FinishReason | None = None  # set on the last piece
    content: str = ""  # what it adds to the answer: no reasoning, calls or their markers
    reasoning: str = ""
    logprob: float | None = None  # if asked for
    top_logprobs: tuple[tuple[int, float], ...] = ()  # token ids, the likeliest first


def pieces_of(
    engine: Engine, request: Continuation, stream: TextStream | None, reader: "ReplyReader | None"
) -> Generator[Piece | None, None, None]:
    """With the Nones of `Engine.progress`. Without a stream, the pieces have no text."""
    position = request.prompt_length
    with closing(engine.progress(request)) as tokens:
        for token in tokens:
            if token is None:
                yield None
                continue
            logprob, best = request.logprobs.pop(position, (None, ()))
            position += 1
            is_last = request.done and position == len(request.tokens)
            reason, text = request.finish_reason if is_last else None, ""
            if stream:
                text = "" if token in request.end_ids else stream.push(token)
                text += stream.flush() if reason else ""
                reason = "stop" if stream.stopped else reason
            text, content, reasoning = (
                reader.read(text, bool(reason)) if reader else (text, text, "")
            )
            yield Piece(text, token, reason, content, reasoning, logprob, tuple(best))
            if reason:
                return
