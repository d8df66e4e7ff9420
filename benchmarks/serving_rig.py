"""Starts a server on loopback, and talks to it with the standard library alone."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPResponse
from typing import Any

_HOST = "127.0.0.1"
_START_SECONDS = _REPLY_SECONDS = 300


class Server(ExitStack):
    """Starts at once, so that several can load side by side."""

    def __init__(self, *command: object) -> None:
        super().__init__()
        with socket.create_server((_HOST, 0)) as probe:
            self._port = probe.getsockname()[1]
        self._log = self.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        words = [*map(str, command), "--host", _HOST, "--port", str(self._port)]
        self.process = subprocess.Popen(words, stdout=self._log, stderr=self._log)
        self.enter_context(self.process)
        self.callback(self.process.kill)

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), self.call("/health") as response:
                if response.status == 200:
                    return
            time.sleep(0.05)
        self._log.seek(0)
        sys.exit(f"{self.process.args!r} did not start:\n{self._log.read()[-2000:]}")

    @contextmanager
    def call(self, path: str, body: object = None, method: str = "") -> Iterator[HTTPResponse]:
        """By default a GET, or with a body a POST. Leaving the block disconnects."""
        with self.sent(path, body, method) as connection, connection.getresponse() as response:
            yield response

    @contextmanager
    def sent(self, path: str, body: object = None, method: str = "") -> Iterator[HTTPConnection]:
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with closing(HTTPConnection(_HOST, self._port, _REPLY_SECONDS)) as connection:
            headers = {"Content-Type": "application/json"}
            connection.request(method or ("POST" if data else "GET"), path, data, headers)
            yield connection

    def stream(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        """The events of a reply. The last has its usage."""
        options = {"stream": True, "stream_options": {"include_usage": True}}
        with self.call(path, body | options) as response:
            if response.status != 200:
                raise RuntimeError(f"{response.status}: {response.read().decode()}")
            for line in response:
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise RuntimeError(event["error"])
                    yield event
