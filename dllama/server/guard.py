"""Stands before every route: checks who is asking, and gives each failure OpenAI's shape."""

import hmac
from collections.abc import Collection, Sequence

from prometheus_client import Counter
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dllama.server.errors import ApiError, as_api_error
from dllama.server.replies import json_response


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        api_key: str | None,
        open_paths: Collection[str],
        origins: Sequence[str],
        responses: Counter,
    ) -> None:
        self._app, self._key, self._open_paths = app, api_key, open_paths
        self._origins, self._responses = origins, responses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def counted(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                self._responses.labels(message["status"]).inc()
            await send(message)

        try:
            self._check(scope, Headers(scope=scope))
            await self._app(scope, receive, counted)
        except Exception as cause:
            error = as_api_error(cause)
            if not started:
                await json_response(error.body, error.status, error.headers)(
                    scope, receive, counted
                )

    def _check(self, scope: Scope, headers: Headers) -> None:
        # Without CORS a foreign page cannot read a reply, but it could still make us compute one.
        foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        invited = "*" in self._origins or headers.get("origin") in self._origins
        if scope["method"] == "POST" and foreign and not invited:
            raise ApiError(403, "pages of other sites need the server's --cors", "cors")
        if self._key and scope["path"] not in self._open_paths:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            given = key.strip().encode("latin-1")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given, self._key.encode()):
                raise ApiError(
                    401,
                    "the API key is missing or wrong; send it as `Authorization: Bearer KEY`",
                    "invalid_api_key",
                )
