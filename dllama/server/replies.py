"""Runs a request and sends its reply, whole or as server-sent events, until the client leaves."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from concurrent.futures import Executor
from contextlib import aclosing, suppress
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from dllama.server.choices import Update
from dllama.server.errors import as_api_error
from dllama.server.exchange import Exchange
from dllama.server.schema import Body
from dllama.server.service import Job, Service

Burst = list[tuple[int, Update]]

_KEEP_ALIVE_SECONDS = 10.0  # proxies drop a silent stream, and a prompt can take minutes
_STALLED_SECONDS = 60.0  # for a client to read what it was sent
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


class Reply(Response):
    def __init__(
        self,
        service: Service,
        body: Body,
        choices: int,
        prepare: Callable[[], Exchange],
        executor: Executor,
    ) -> None:
        self._service, self._body, self._choices = service, body, choices
        self._prepare, self._executor = prepare, executor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.places(self._choices):
            work = asyncio.create_task(self._answer(scope, receive, send))
            leaving = asyncio.create_task(_until_disconnect(receive))
            try:
                await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                leaving.cancel()
                if work.cancel():
                    self._service.monitor.disconnects.inc()
            with suppress(asyncio.CancelledError, TimeoutError):
                await work

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = await asyncio.get_running_loop().run_in_executor(self._executor, self._prepare)
        job = Job([choice.request for choice in exchange.choices])
        with self._service.running(job):
            async with aclosing(self._bursts(exchange, job)) as bursts:
                if self._body.stream:
                    await self._stream(exchange, bursts, send)
                    return
                updates: list[list[Update]] = [[] for _ in exchange.choices]
                async for burst in bursts:
                    for index, update in burst:
                        updates[index].append(update)
        await json_response(exchange.whole(updates))(scope, receive, send)

    async def _bursts(self, exchange: Exchange, job: Job) -> AsyncGenerator[Burst, None]:
        """The news of each choice, by its index. After a long silence, an empty list."""
        open_choices = dict(enumerate(exchange.choices))
        while open_choices:
            try:
                async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                    await job.news.wait()
            except TimeoutError:
                yield []
                continue
            job.news.clear()
            burst = [(i, update) for i, choice in open_choices.items() for update in choice.read()]
            for index, update in burst:
                if update.finish:
                    self._service.cancel(open_choices.pop(index).request)  # after a stop string
            if burst:
                yield burst

    async def _stream(self, exchange: Exchange, bursts: AsyncIterator[Burst], send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            async with asyncio.timeout(_STALLED_SECONDS):
                await send({"type": "http.response.body", "body": data, "more_body": more})

        options = self._body.stream_options
        with_usage = bool(options and options.include_usage)
        extra: dict[str, Any] = {"usage": None} if with_usage else {}

        def events(choices: list[dict[str, Any]]) -> bytes:
            return b"".join(_event(exchange.chunk([choice]) | extra) for choice in choices)

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        # The role goes out with the first token, so that a client's clock sees that token's time.
        opening = events([c for i in range(len(exchange.choices)) for c in exchange.opening(i)])
        try:
            async for burst in bursts:
                data = events(
                    [c for index, update in burst for c in exchange.deltas(index, update)]
                )
                await write(opening + data if data else b": waiting\n\n")
                opening = b"" if data else opening
            last = _event(exchange.chunk([]) | {"usage": exchange.usage}) if with_usage else b""
        except TimeoutError:
            raise
        except Exception as error:
            last = _event(as_api_error(error).body)
        await write(last + b"data: [DONE]\n\n", more=False)


def _event(body: object) -> bytes:
    data = msgspec.json.encode(body)
    if not data.isascii():  # some clients split lines at these too
        for letter in "\x85\u2028\u2029":
            data = data.replace(letter.encode(), b"\\u%04x" % ord(letter))
    return b"data: %s\n\n" % data


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
