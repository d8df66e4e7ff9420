"""A reply of the Python API, which is computed as it is read: alone, in a batch or by a task."""

import threading
from collections import deque
from collections.abc import AsyncIterator, Generator, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Self

from dllama.engine.engine import Engine
from dllama.engine.pieces import Piece, pieces_of
from dllama.engine.requests import Continuation, FinishReason
from dllama.errors import UsageError
from dllama.text.stream import TextStream

if TYPE_CHECKING:
    from dllama.chat.reader import ReplyReader


class Reply(Generator[Piece, None, None]):
    """Yields its pieces to `for` or `async for`. Its properties finish it first."""

    def __init__(
        self,
        engine: Engine,
        stepper: Executor,
        request: Continuation,
        stream: TextStream | None,
        reader: "ReplyReader | None" = None,
    ) -> None:
        self._engine, self._stepper, self._request, self._reader = engine, stepper, request, reader
        # It must not refer back to this object: dropping a reply has to stop it at once.
        self._source = pieces_of(engine, request, stream, reader)
        self._pieces: list[Piece] = []
        self._yielded, self._has_ended = 0, False
        self._error: Exception | None = None
        self._lock = threading.Lock()

    @property
    def pieces(self) -> list[Piece]:
        while self._advance():
            pass
        return list(self._pieces)

    @property
    def content(self) -> str:
        return "".join(piece.content for piece in self.pieces)

    @property
    def reasoning(self) -> str:
        return "".join(piece.reasoning for piece in self.pieces)

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return self._reader.calls() if self.pieces and self._reader else []

    @property
    def finish_reason(self) -> FinishReason | None:
        """None if it was closed before its end."""
        if pieces := self.pieces:
            return pieces[-1].finish_reason
        return "length" if self._request.max_tokens == 0 else None

    @property
    def message(self) -> dict[str, Any]:
        """To append to the conversation."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        given = {name: value for name, value in extras.items() if value}
        return {"role": "assistant", "content": self.content, **given}

    def send(self, _value: None, /) -> Piece:
        while self._yielded == len(self._pieces):
            if not self._advance():
                raise StopIteration
        self._yielded += 1
        return self._pieces[self._yielded - 1]

    def throw(self, *error: Any) -> Piece:
        self.close()
        return super().throw(*error)

    def close(self) -> None:
        """Stops it, and keeps what has come."""
        with self._lock:
            self._source.close()
            self._yielded, self._has_ended = len(self._pieces), True

    async def finished(self) -> Self:
        """Not `__await__`: asyncio would take a generator that has one for a coroutine."""
        with self._stopped_if_left():
            while await self._advance_in_thread():
                pass
        return self

    async def __aiter__(self) -> AsyncIterator[Piece]:
        with self._stopped_if_left():
            while self._yielded < len(self._pieces) or await self._advance_in_thread():
                while self._yielded < len(self._pieces):
                    yield next(self)

    async def _advance_in_thread(self) -> bool:
        """One thread serves all tasks, a step at a time, so none of them holds up another."""
        import asyncio

        return await asyncio.get_running_loop().run_in_executor(self._stepper, self._advance)

    @contextmanager
    def _stopped_if_left(self) -> Iterator[None]:
        """Closing waits for the step in hand, which an event loop must not do."""
        try:
            yield
        finally:
            if not self._has_ended:
                self._has_ended = True
                with suppress(RuntimeError):  # Python is exiting
                    self._stepper.submit(self.close)

    def _advance(self) -> bool:
        """Runs one step at most, and takes all that is there. False if it had ended."""
        with self._lock:
            if self._error:
                raise self._error
            if self._has_ended:
                return False
            try:
                while piece := next(self._source):
                    self._pieces.append(piece)
                    if not piece.finish_reason and len(self._pieces) == self._request.generated:
                        break
            except StopIteration:
                self._has_ended = True
            except Exception as error:
                self._error = error  # or a second look would take a part for the whole
                raise
            return True


def run_together(engine: Engine, replies: Iterable[Reply]) -> list[Reply]:
    if not isinstance(replies, Iterable) or isinstance(replies, Reply):
        raise UsageError("batch takes a list of what chat and generate return")
    listed = list(replies)
    if not all(isinstance(reply, Reply) and reply._engine is engine for reply in listed):
        raise UsageError("batch takes a list of what this model's chat and generate return")
    waiting, running = deque(listed), list[Reply]()
    try:
        while waiting or running:
            # The scheduler looks at every request in each step, so the others wait here.
            while waiting and len(running) < engine.options.parallel:
                running.append(waiting.popleft())
            running = [reply for reply in running if reply._advance()]
    except BaseException:
        for reply in listed:
            if not reply._has_ended:
                reply.close()
        raise
    return listed
