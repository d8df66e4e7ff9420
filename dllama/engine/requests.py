"""The work that the scheduler batches: sequences to continue, and sequences to score."""

import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np

from dllama.engine.pages import PageTable
from dllama.engine.sampling import Sampler
from dllama.errors import DllamaError
from dllama.graph.blocks import Floats
from dllama.graph.step import MAX_STEP_ROWS, Candidates
from dllama.node.runner import Runner

FinishReason = Literal["stop", "length", "context"]
_NOT_FINITE = (
    "the model's logits are not finite: its weights are damaged or a device miscomputes; "
    "`dllama devices --check` tests the devices"
)


class Answers:
    """What a step yielded for its wanted rows. Whole logits travel only if someone asks."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self.context = runner, runner.spec.context
        self.candidates: Candidates | None = runner.collect()

    @cached_property
    def logits(self) -> Floats:
        logits = self._runner.logits()
        if not np.isfinite(logits).all():
            raise DllamaError(_NOT_FINITE)
        return logits

    def choose(self, row: int, sampler: Sampler, tokens: Sequence[int]) -> int:
        if found := self.candidates:
            floor, log_sum = float(found.floor[row]), float(found.log_sum[row])
            if not math.isfinite(log_sum):
                raise DllamaError(_NOT_FINITE)
            token = sampler.from_candidates(
                tokens, found.ids[row], found.logits[row], floor, log_sum
            )
            if token is not None:
                return token
        return sampler.from_logits(tokens, self.logits[row, : self._runner.spec.choosable])


class Request(ABC):
    candidates = 0
    temperature = 1.0
    most_wanted = MAX_STEP_ROWS  # rows with logits in one step
    shares_prefix = True

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = list(tokens)
        self.table: PageTable | None = None  # None while it waits for pages
        self.reused_tokens: int | None = None  # of the prompt, found in the cache at the start
        self.done = False

    @property
    @abstractmethod
    def first_wanted(self) -> int:
        """The first position whose logits are still needed."""

    @abstractmethod
    def take(self, answers: Answers, rows: range) -> None:
        """Takes the answers for positions from `first_wanted` on."""


class Continuation(Request):
    def __init__(
        self,
        prompt: Sequence[int],
        sampler: Sampler,
        max_tokens: int | None,
        end_ids: frozenset[int],
    ) -> None:
        super().__init__(prompt)
        self.prompt_length = len(prompt)
        self.candidates, self.temperature = sampler.candidates, sampler.temperature
        self._sampler, self._end_ids = sampler, end_ids
        self._max_tokens = max_tokens
        self.finish_reason: FinishReason | None = "length" if max_tokens == 0 else None
        self.done = max_tokens == 0
        self.started = self.first_token_time = self.last_token_time = time.perf_counter()

    @property
    def first_wanted(self) -> int:
        return len(self.tokens) - 1

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def prefill_tps(self) -> float:
        computed = self.prompt_length - (self.reused_tokens or 0)
        return computed / (self.first_token_time - self.started) if self.generated else 0.0

    @property
    def decode_tps(self) -> float:
        seconds = self.last_token_time - self.first_token_time
        return (self.generated - 1) / seconds if seconds else 0.0

    def take(self, answers: Answers, rows: range) -> None:
        self._append(answers.choose(rows.start, self._sampler, self.tokens), answers.context)

    def _append(self, token: int, context: int) -> None:
        self.tokens.append(token)
        self.last_token_time = time.perf_counter()
        if self.generated == 1:
            self.first_token_time = self.last_token_time
        if token in self._end_ids:
            self.finish_reason = "stop"
        elif self.generated == self._max_tokens:
            self.finish_reason = "length"
        elif len(self.tokens) > context:  # the last position still yields a token
            self.finish_reason = "context"
        self.done = self.finish_reason is not None


class Scoring(Request):
    most_wanted = 128  # whole logits are half a megabyte a row
    shares_prefix = False

    def __init__(self, tokens: Sequence[int], first: int) -> None:
        super().__init__(tokens)
        self._next = first
        self.blocks: deque[Floats] = deque()

    @property
    def first_wanted(self) -> int:
        return self._next

    def take(self, answers: Answers, rows: range) -> None:
        self.blocks.append(answers.logits[rows.start : rows.stop].copy())
        self._next += len(rows)
        self.done = self._next == len(self.tokens)
