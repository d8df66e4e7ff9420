"""The soak's requests to every route but chat completions, and what must stay the same in them."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from benchmarks.serving_rig import Server

Json = dict[str, Any]
# Ids, times and counts of cached tokens differ from one reply to the next. These do not.
_TEXTS = {"text", "content", "delta", "response", "stop_reason", "done_reason", "name", "version"}
_NUMBERS = {"embedding", "embeddings", "relevance_score", "tokens", "input_tokens", "n_ctx"}
_STREAMING = ("/v1/completions", "/v1/responses", "/v1/messages", "/api/chat", "/api/generate")


class Gist(NamedTuple):
    status: int
    text: str
    numbers: list[float]

    def equals(self, other: "Gist") -> bool:
        """A text's vector rounds differently when it shares a step."""
        same_size = self[:2] == other[:2] and len(self.numbers) == len(other.numbers)
        return same_size and np.allclose(self.numbers, other.numbers, atol=2e-3)


def calls(text: str) -> list[tuple[str, Json | None]]:
    messages, greedy = [{"role": "user", "content": text}], {"temperature": 0}
    options = {"options": greedy | {"num_predict": 12}}
    ranking = {"query": text, "documents": [text, "Nothing else."]}
    bodies: dict[str, Json | None] = {
        "/v1/completions": {"prompt": text, "max_tokens": 12, **greedy},
        "/v1/responses": {"input": text, "max_output_tokens": 12, **greedy},
        "/v1/responses/input_tokens": {"input": text},
        "/v1/messages": {"messages": messages, "max_tokens": 12, **greedy},
        "/v1/messages/count_tokens": {"messages": messages},
        "/api/chat": {"messages": messages, **options},
        "/api/generate": {"prompt": text, **options},
        "/api/embed": {"input": [text, text * 3]},
        "/api/embeddings": {"prompt": text},
        "/v1/embeddings": {"input": [text, text * 3]},
        "/v1/rerank": ranking,
        "/v2/rerank": ranking,
        "/api/show": {"model": "any"},
        "/tokenize": {"content": text},
        "/detokenize": {"tokens": list(text.encode())},
        "/infill": {"input_prefix": text, "input_suffix": ".", "n_predict": 12, **greedy},
        **dict.fromkeys(("/api/tags", "/api/ps", "/api/version", "/props")),
    }
    whole = [(path, body and body | {"stream": False}) for path, body in bodies.items()]
    return whole + [(path, {**(bodies[path] or {}), "stream": True}) for path in _STREAMING]


def gist_of(server: Server, path: str, body: Json | None) -> Gist:
    """Of a whole reply, or of the lines of a stream, however its text was cut into events."""
    with server.call(path, body) as response:
        lines = (line.removeprefix(b"data: ") for line in response)
        found = list(_leaves([json.loads(line) for line in lines if line.startswith(b"{")], ""))
    texts = [value for key, value in found if key in _TEXTS and isinstance(value, str)]
    text = "".join(sorted(texts) if path == "/api/ps" else texts)  # the last one used comes first
    return Gist(response.status, text, [value for key, value in found if key in _NUMBERS])


def stored_sequel(server: Server, text: str) -> str | None:
    """The reply that follows a stored response. None unless that is kept just until its DELETE."""

    def ask(path: str, body: Json | None = None, method: str = "") -> tuple[int, Json]:
        with server.call(path, body, method) as response:
            return response.status, json.load(response)

    body = {"input": text, "max_output_tokens": 6, "temperature": 0}
    name = (first := ask("/v1/responses", body)[1]).get("id")
    path, sequel = f"/v1/responses/{name}", body | {"previous_response_id": name}
    fetched, said = ask(path), gist_of(server, "/v1/responses", sequel)
    deleted = ask(path, method="DELETE")
    was_kept = fetched == (200, first) and said.status == 200 and deleted[1].get("deleted")
    is_gone = ask(path)[0] == ask(path, method="DELETE")[0] == 404
    return said.text if was_kept and is_gone else None


def _leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, name) if name != "usage" else ()
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, key)
    else:
        yield key, value
