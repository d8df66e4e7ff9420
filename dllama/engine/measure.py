"""Measures a loaded model's speed and perplexity, through the same path as generation."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dllama.engine.engine import Engine
from dllama.engine.requests import Continuation
from dllama.engine.sampling import Sampling
from dllama.errors import UsageError
from dllama.progress import progress


class SpeedTest:
    """Random tokens, after a context of `depth` that is computed once and then found cached."""

    def __init__(self, engine: Engine, depth: int = 0) -> None:
        self._engine, self._rng = engine, np.random.default_rng(0)
        self._context = self._random_tokens(depth)
        if depth:
            self._run(1, 1)

    def prefill_tps(self, tokens: int) -> float:
        return self._run(tokens, 1).prefill_tps

    def decode_tps(self, tokens: int) -> float:
        return self._run(1, tokens + 1).decode_tps

    def _random_tokens(self, count: int) -> list[int]:
        tokens: list[int] = self._rng.integers(
            0, self._engine.runner.spec.choosable, count
        ).tolist()
        return tokens

    def _run(self, prompt: int, new: int) -> Continuation:
        tokens = self._context + self._random_tokens(prompt)
        request = self._engine.continuation(tokens, Sampling(temperature=0), new, ignore_eos=True)
        for _ in self._engine.tokens(request):
            pass
        return request


@dataclass(frozen=True)
class Perplexity:
    loss: float
    perplexity: float
    tokens: int  # that were scored
    ms_per_token: float  # for each that was computed


def perplexity(engine: Engine, tokens: Sequence[int], skip: int = 0) -> Perplexity:
    """Scores windows of one context each, all but the first `skip` tokens of each (at least 1)."""
    skip, size, bos = max(skip, 1), engine.context, engine.tokenizer.bos_id
    windows = [list(tokens[start : start + size]) for start in range(0, len(tokens), size)]
    windows = [window for window in windows if len(window) > skip]
    if not windows:
        raise UsageError(
            f"nothing to score: the text has {len(tokens)} tokens, the context holds {size}, "
            f"and the first {skip} of each context are skipped"
        )
    scored, loss, seconds = sum(len(window) - skip for window in windows), 0.0, 0.0
    with progress("Scoring", scored) as advance:
        for window in windows:
            if tokens[0] == bos:
                window[0] = bos
            position, started = skip, time.perf_counter()
            for logits in engine.score(window[:-1], skip - 1):
                seconds += time.perf_counter() - started
                logits -= logits.max(1, keepdims=True)
                true = logits[np.arange(len(logits)), window[position : position + len(logits)]]
                totals = np.exp(logits, out=logits).sum(1, dtype=np.float64)
                loss += float((np.log(totals) - true).sum())
                position += len(logits)
                advance(len(logits))
                started = time.perf_counter()
    computed = sum(len(window) - 1 for window in windows)
    loss /= scored
    return Perplexity(loss, math.exp(min(loss, 700)), scored, 1000 * seconds / computed)
