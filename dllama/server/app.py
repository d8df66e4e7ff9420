"""The routes."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.resources import files
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from dllama.server.errors import ApiError
from dllama.server.guard import Guard
from dllama.server.intake import Intake
from dllama.server.replies import Reply, json_response
from dllama.server.schema import MAX_CHOICES, ChatBody, CompletionBody, decode
from dllama.server.service import Service

MAX_BODY_BYTES = 4 << 20
_BODY_SECONDS = 30.0
_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    "/page/icon.svg": ("icon.svg", "image/svg+xml"),
    **{
        f"/page/{name}.js": (f"{name}.js", "text/javascript")
        for name in ("api", "chat", "cluster", "dom")
    },
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def make_app(
    service: Service, intake: Intake, api_key: str | None, origins: Sequence[str]
) -> ASGIApp:
    api = _Api(service, intake)
    handlers = {
        "/v1/chat/completions": ("POST", api.chat),
        "/v1/completions": ("POST", api.completion),
        "/v1/models": ("GET", api.models),
        "/v1/models/{name:path}": ("GET", api.model),
        "/health": ("GET", api.health),
        "/metrics": ("GET", api.metrics),
        "/page/cluster": ("GET", api.cluster),
        **dict.fromkeys(_PAGE_FILES, ("GET", _page_file)),
    }
    routes = [Route(path, handler, methods=[verb]) for path, (verb, handler) in handlers.items()]
    routes += [Route(path, _Refusal(verb)) for path, (verb, _) in handlers.items()]
    router = Router(routes, default=_Refusal(None))
    app: ASGIApp = Guard(
        router, api_key, {"/health", *_PAGE_FILES}, origins, service.monitor.responses
    )
    if origins:
        app = CORSMiddleware(app, origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    return app


class _Refusal:
    def __init__(self, right_method: str | None) -> None:
        self._right_method = right_method

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"][:100]
        if self._right_method:
            raise ApiError(405, f"{path} takes {self._right_method}", "method_not_allowed")
        known = "/v1/chat/completions, /v1/completions and /v1/models"
        raise ApiError(404, f"there is no {path}; this server has {known}", "not_found")


class _Api:
    def __init__(self, service: Service, intake: Intake) -> None:
        self._service, self._intake = service, intake
        self._started = int(time.time())
        # More than one, so that a huge prompt holds nobody up; few, since each takes a core.
        self._executor = ThreadPoolExecutor(3, "intake")

    async def chat(self, request: Request) -> Response:
        body = decode(await _read_body(request), ChatBody)
        prepare = partial(self._intake.chat, body)
        return Reply(self._service, body, body.n or 1, prepare, self._executor)

    async def completion(self, request: Request) -> Response:
        body = decode(await _read_body(request), CompletionBody)
        prepare, choices = partial(self._intake.completion, body), len(body.prompts) * (body.n or 1)
        return Reply(self._service, body, min(choices, MAX_CHOICES), prepare, self._executor)

    async def models(self, _: Request) -> Response:
        return json_response({"object": "list", "data": [self._model()]})

    async def model(self, request: Request) -> Response:
        model = self._model()
        if request.path_params["name"] != model["id"]:
            raise ApiError(404, f"the only model here is {model['id']}", "model_not_found", "model")
        return json_response(model)

    async def health(self, _: Request) -> Response:
        if outage := self._service.outage:
            raise outage
        return json_response({"status": "ok"})

    async def metrics(self, _: Request) -> Response:
        text = self._service.monitor.metrics(ready=not self._service.outage)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def cluster(self, _: Request) -> Response:
        return json_response(self._service.monitor.picture(ready=not self._service.outage))

    def _model(self) -> dict[str, Any]:
        engine = self._service.engine
        return {
            "id": engine.checkpoint.name,
            "object": "model",
            "created": self._started,
            "owned_by": "user",
            "max_model_len": engine.context,
        }


async def _page_file(request: Request) -> Response:
    name, kind = _PAGE_FILES[request.scope["path"]]
    return Response((files("dllama.server") / "page" / name).read_bytes(), 200, _PAGE_HEADERS, kind)


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"a body can have {MAX_BODY_BYTES >> 20} MiB", "body_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the body did not arrive within {_BODY_SECONDS:.0f} s") from None
    return bytes(body)
