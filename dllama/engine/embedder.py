"""Turns texts into requests for a model that pools, and their results into vectors or scores."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dllama.engine.engine import Engine
from dllama.engine.requests import Pooled
from dllama.errors import InvalidField, UsageError
from dllama.formats.encoding import decode
from dllama.graph.arrays import Floats
from dllama.models import names
from dllama.models.checkpoint import Checkpoint
from dllama.models.pooling import Kind

Input = str | Sequence[int]
_AT_ONCE = 256  # the scheduler looks at every request in each step


class TooLong(UsageError):
    """An input that the context cannot hold, where nobody asked for truncation."""


class Embedded(NamedTuple):
    vectors: Floats  # [inputs, width]
    tokens: int


class Embedder:
    """It makes requests and reads them when they are done, so it needs no loaded model."""

    def __init__(self, checkpoint: Checkpoint, context: int, kind: Kind) -> None:
        config = checkpoint.config
        config.require(kind, checkpoint.name)
        assert config.pooling
        self._checkpoint, self._config, self._context = checkpoint, config, context
        self._pooling = config.pooling
        self._norm_weight = None if config.is_encoder else self._values(names.FINAL_NORM)

    def requests(self, inputs: Sequence[Input], truncate: bool) -> list[Pooled]:
        """Token ids go to the model as they are."""
        return [self._request(each, f"input {i}", truncate) for i, each in enumerate(inputs)]

    def pairs(self, query: str, documents: Sequence[str], truncate: bool) -> list[Pooled]:
        frame, before = self._checkpoint.tokenizer.vocabulary.frame, self._before
        if not frame.between:
            raise UsageError(f"the tokenizer of {self._checkpoint.name} cannot join two texts")
        fixed, asked = len(before) + len(frame.between) + len(frame.after), self._encode(query)
        requests = []
        for index, document in enumerate(documents):
            first, second, name = asked, self._encode(document), f"document {index} with the query"
            if self._must_cut(fixed + len(first) + len(second), fixed + 2, name, truncate):
                kept = _longest_cut_first(len(first), len(second), self._context - fixed)
                first, second = first[:kept], second[: self._context - fixed - kept]
            head = [*before, *first, *frame.between]
            requests.append(self._pooled([*head, *second, *frame.after], name))
            if frame.second_segment and self._config.segments > 1:
                requests[-1].second_text = len(head)
        return requests

    def width(self, dimensions: int | None) -> int:
        is_whole = isinstance(dimensions, int | np.integer)
        if dimensions is not None and not (is_whole and 1 <= dimensions <= self._config.dim):
            problem = f"dimensions must be from 1 to {self._config.dim}, not {dimensions!r}"
            raise InvalidField("dimensions", problem)
        return dimensions or self._config.dim

    def vectors(self, requests: Sequence[Pooled], width: int, normalize: bool) -> Embedded:
        x = self._stacked(requests)[:, :width]
        if normalize:
            x = x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), np.float32(1e-12))
        return Embedded(np.ascontiguousarray(x), sum(each.prompt_length for each in requests))

    def scores(self, requests: Sequence[Pooled]) -> Floats:
        hidden = np.tanh(self._dense(names.POOLER, self._stacked(requests)))
        logits = self._dense(names.CLASSIFIER, hidden)[:, 0]
        return (1 + np.tanh(logits / 2)) / 2 if self._pooling.score == "sigmoid" else logits

    @property
    def _before(self) -> list[int]:
        vocabulary = self._checkpoint.tokenizer.vocabulary
        return [vocabulary.bos_id] if vocabulary.add_bos and vocabulary.bos_id is not None else []

    def _request(self, given: Input, name: str, truncate: bool) -> Pooled:
        has_text = isinstance(given, str) or self._checkpoint.load_tokenizer
        after = [*self._checkpoint.tokenizer.vocabulary.frame.after] if has_text else []
        if isinstance(given, str):
            ids = [*self._before, *self._encode(self._pooling.prompt + given), *after]
        else:
            ids = _as_ids(given, name)
            after = after if ids[len(ids) - len(after) :] == after else []
        if self._must_cut(len(ids), len(after) + 1, name, truncate):
            ids = ids[: self._context - len(after)] + after
        return self._pooled(ids, name)

    def _encode(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise UsageError(f"a text must be a string, not {type(text).__name__}")
        text = text.lower() if self._pooling.lowercase else text
        return self._checkpoint.tokenizer.encode(text, add_bos=False)

    def _must_cut(self, tokens: int, fewest: int, name: str, truncate: bool) -> bool:
        if tokens <= self._context or (truncate and fewest <= self._context):
            return tokens > self._context
        cures = ["shorten it", *["ask for truncation"] * (not truncate)]
        if self._context < (most := self._config.context):
            cures.append(f"raise --max-seq-len, up to {most}")
        raise TooLong(
            f"{name} has {tokens} tokens, but the maximum context length is {self._context}; "
            + ", or ".join(cures)
        )

    def _pooled(self, ids: list[int], name: str) -> Pooled:
        if not ids:
            raise UsageError(f"{name} is empty")
        vocab = self._config.vocab
        if outside := [token for token in (min(ids), max(ids)) if not 0 <= token < vocab]:
            raise UsageError(
                f"token id {outside[0]} of {name} is outside the model's vocabulary of {vocab}"
            )
        return Pooled(ids, self._pooling.mode, None if self._config.is_encoder else self._normed)

    def _normed(self, x: Floats) -> Floats:
        mean_square = np.square(x, dtype=np.float64).mean(1, keepdims=True)
        normed = x / np.sqrt(mean_square + self._config.norm_eps) * self._norm_weight
        return np.asarray(normed, np.float32)

    def _stacked(self, requests: Sequence[Pooled]) -> Floats:
        return np.array([each.vector for each in requests], np.float32).reshape(
            -1, self._config.dim
        )

    def _dense(self, role: str, x: Floats) -> Floats:
        """Not through BLAS, whose threads would spin beside ours."""
        y: Floats = np.einsum("ti,oi->to", x, self._values(f"{role}.weight"))
        return y + self._values(f"{role}.bias")

    def _values(self, name: str) -> Floats:
        tensor = self._checkpoint.tensors[name]
        return decode(tensor.read(0, 0, tensor.shape.rows), tensor.format)


def run_all(engine: Engine, requests: Sequence[Pooled]) -> None:
    for start in range(0, len(requests), _AT_ONCE):
        engine.finish(requests[start : start + _AT_ONCE])


def _as_ids(given: Sequence[int], name: str) -> list[int]:
    try:
        if not isinstance(given, bytes):
            return [operator.index(token) for token in given]
    except TypeError:
        pass
    raise UsageError(f"{name} is neither a string nor a list of token ids")


def _longest_cut_first(first: int, second: int, room: int) -> int:
    """How many tokens the first of two texts keeps. If both are cut, the longer gets an odd one."""
    half = (room + (first > second)) // 2
    return min(first, max(half, room - second))
