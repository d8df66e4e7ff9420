"""Gathers the dialects' routes, and gives each the same guard, cancellation, metrics and log."""

import asyncio
import importlib
import pkgutil
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from typing import Any, NamedTuple

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dllama.server import apis
from dllama.server.apis.status import OPEN_PATHS, POLLED_PATHS
from dllama.server.errors import ApiError, as_api_error, openai_error
from dllama.server.guard import Guard
from dllama.server.metrics import Metrics
from dllama.server.models import Models
from dllama.server.record import Record
from dllama.server.replies import json_response

ErrorBody = Callable[[ApiError], dict[str, Any]]


class Route(NamedTuple):
    method: str
    path: str
    handler: apis.Handler
    error_body: ErrorBody


def routes() -> Iterator[Route]:
    """OpenAI's are also served without /v1, which people leave out of a base URL."""
    for module in pkgutil.iter_modules(apis.__path__, f"{apis.__name__}."):
        if dialect := getattr(importlib.import_module(module.name), "DIALECT", None):
            for path, (methods, handler) in dialect.routes.items():
                bare = path.removeprefix("/v1") if dialect.error_body is openai_error else path
                for method in methods.split():
                    for each in dict.fromkeys((path, bare)):
                        yield Route(method, each, handler, dialect.error_body)


def make_app(models: Models, guard: Guard, verbose: bool) -> ASGIApp:
    app = _App(models, guard, verbose)
    if not guard.origins:
        return app
    methods = sorted({route.method for route in routes()})
    return CORSMiddleware(app, guard.origins, allow_methods=methods, allow_headers=["*"])


class _App:
    def __init__(self, models: Models, guard: Guard, verbose: bool) -> None:
        self._guard, self._verbose, self._metrics = guard, verbose, Metrics(models)
        self._routes = [(compile_path(route.path)[0], route) for route in routes()]
        # More than one, so that a huge prompt holds nobody up; few, since each takes a core.
        executor = ThreadPoolExecutor(3, "intake")
        self._state = {"models": models, "metrics": self._metrics, "executor": executor}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = Record(scope["method"], scope["path"])
        scope["state"] = self._state | {"record": record}
        client = _Client(receive, send, record)
        try:
            await client.while_present(self._answer(scope, client))
        except Exception as cause:
            record.error = error = as_api_error(cause)
            if record.status is None:
                body = self._error_body(record.path)(error)
                await json_response(body, error.status, error.headers)(scope, receive, client.send)
        if record.status:
            self._metrics.responses.labels(record.status).inc()
        if record.left_early:
            self._metrics.disconnects.inc()
        if record.error or record.path not in POLLED_PATHS:
            record.write(self._verbose)

    async def _answer(self, scope: Scope, client: "_Client") -> None:
        request = Request(scope, client.receive)
        if scope["path"] not in OPEN_PATHS:
            self._guard.check(request.method, request.headers)
        response = await self._route(scope).handler(request)
        await response(scope, client.receive, client.send)

    def _route(self, scope: Scope) -> Route:
        method, path, methods = scope["method"].replace("HEAD", "GET"), scope["path"], []
        for spelling in dict.fromkeys((path, path.rstrip("/"))):
            for pattern, route in self._routes:
                if match := pattern.fullmatch(spelling):
                    if route.method == method:
                        scope["path"], scope["path_params"] = spelling, match.groupdict()
                        return route
                    methods.append(route.method)
        if methods:
            allowed = " or ".join(dict.fromkeys(methods))
            raise ApiError(405, f"{path[:100]} takes {allowed}", "method_not_allowed")
        known = "/v1/chat/completions, /v1/completions, /v1/models and others"
        raise ApiError(404, f"there is no {path[:100]}; this server has {known}", "not_found")

    def _error_body(self, path: str) -> ErrorBody:
        """That of the route whose path is most like this one."""

        def likeness(route: Route) -> tuple[int, bool]:
            pairs = zip(route.path.split("/"), path.split("/"), strict=False)
            shared = list(takewhile(lambda pair: pair[0] == pair[1], pairs))
            return len(shared), route.error_body is openai_error

        return max((route for _, route in self._routes), key=likeness).error_body


class _Client:
    """One request's end of a connection."""

    def __init__(self, receive: Receive, send: Send, record: Record) -> None:
        self._receive, self._send, self._record = receive, send, record
        self._has_asked = asyncio.Event()
        self._is_answered = False

    async def receive(self) -> Message:
        message = await self._receive()
        if not message.get("more_body"):
            self._has_asked.set()
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._record.status = message["status"]
        elif not message.get("more_body"):
            self._is_answered = True
        await self._send(message)

    async def while_present(self, work: Awaitable[None]) -> None:
        """Cancels the work when the client leaves."""
        working = asyncio.ensure_future(work)
        watching = asyncio.create_task(self._watch(working))
        try:
            await working
        except asyncio.CancelledError:
            if not self._record.left_early:
                raise
        else:
            self._record.left_early = not self._is_answered  # it has stopped reading
        finally:
            watching.cancel()

    async def _watch(self, working: asyncio.Future[None]) -> None:
        await self._has_asked.wait()
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if not self._is_answered:
            self._record.left_early = working.cancel()
