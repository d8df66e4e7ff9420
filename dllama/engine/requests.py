"""The work that the scheduler batches: sequences to continue, to score, and to pool."""

import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from dllama.engine.images import Images
from dllama.engine.pools import Lease
from dllama.engine.sampling import Mask, Sampler
from dllama.errors import DllamaError, RequestFailed
from dllama.graph.arrays import Floats
from dllama.graph.step import MAX_WHOLE_ROWS, USUAL_STEP_ROWS, Candidates
from dllama.models.pooling import Mode
from dllama.node.runner import Runner

FinishReason = Literal["stop", "length", "context"]
_WHOLE_ROWS = 128  # in one step: whole logits are half a megabyte a row
_NOT_FINITE = (
    "the model's logits are not finite: its weights are damaged or a device miscomputes; "
    "`dllama devices --check` tests the devices"
)


class Constraint(Protocol):
    """A grammar that a reply must follow."""

    @property
    def complete(self) -> bool:
        """Nothing more can follow."""

    def allows(self, token: int) -> bool: ...

    def allowed(self) -> Mask: ...

    def look_ahead(self) -> None:
        """May prepare what `allowed` returns next. It changes no answer."""

    def push(self, token: int) -> None: ...


class Logprobs(NamedTuple):
    """The model's own log-probabilities at one position, before any sampling setting."""

    chosen: float
    best: list[tuple[int, float]]


class Answers:
    """What a step yielded for its wanted rows. Whole logits travel only if someone asks."""

    def __init__(
        self, runner: Runner, collect: Callable[[], Candidates | None] | None = None
    ) -> None:
        self._runner, self.context = runner, runner.spec.context
        self.candidates = (collect or runner.collect)()
        self.choices = runner.spec.choosable
        self._logits: Floats | None = None

    def _whole(self) -> Floats:
        if self._logits is None:
            self._logits = self._runner.logits()
        return self._logits

    def logits(self, rows: int | slice) -> Floats:
        logits: Floats = self._whole()[rows]
        if not np.isfinite(logits).all():
            raise RequestFailed(_NOT_FINITE)
        return logits

    def choosable(self, row: int) -> Floats:
        return self.logits(row)[: self.choices]

    def best(self, row: int) -> int:
        """By the model's own logits; of two equals, the lower id."""
        if not (found := self.candidates):
            return int(self.choosable(row).argmax())
        if not math.isfinite(found.log_sum.item(row)):
            raise RequestFailed(_NOT_FINITE)
        logits = found.logits[row]
        return int(min(found.ids[row][logits == logits.item(logits.argmax())].tolist()))

    def choose(
        self, row: int, sampler: Sampler, tokens: Sequence[int], allowed: Mask | None = None
    ) -> int:
        if not (found := self.candidates):
            return sampler.from_logits(tokens, self.choosable(row), allowed)
        floor, log_sum = found.floor.item(row), found.log_sum.item(row)
        if not math.isfinite(log_sum):  # this vouches for the whole logits too
            raise RequestFailed(_NOT_FINITE)
        best = found.ids[row], found.logits[row]
        if (token := sampler.from_candidates(tokens, *best, floor, log_sum, allowed)) is not None:
            return token
        logits = self._whole()[row, : self.choices]
        return sampler.from_logits(tokens, logits, allowed)

    def logprobs(self, row: int, token: int, count: int) -> Logprobs:
        logits = self.choosable(row)
        peak = logits.max()
        log_sum = float(peak) + math.log(np.exp(logits - peak).sum(dtype=np.float64))
        count = min(count, len(logits))
        ids = np.sort(np.argpartition(logits, -count)[-count:]).tolist() if count else []
        best = sorted(((i, logits.item(i) - log_sum) for i in ids), key=lambda pair: -pair[1])
        return Logprobs(self.logits(row).item(token) - log_sum, best)


class Request(ABC):
    candidates = 0
    temperature = 1.0
    most_wanted = USUAL_STEP_ROWS  # rows with logits in one step
    shares_prefix = True
    images: Images | None = None  # in its prompt
    second_text = 0  # the position from which tokens get the second segment's embedding; 0: none

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = list(tokens)  # only grows, so another thread may read it
        self.prompt_length = len(tokens)
        self.draft: list[int] = []  # guesses at what follows, for the coming step to check
        self.lease: Lease | None = None  # None while it waits for room in the pools
        self.reused_tokens: int | None = None  # of the prompt, found in the cache at the start
        self.error: DllamaError | None = None
        self.done = False

    @property
    @abstractmethod
    def first_wanted(self) -> int:
        """The first position whose logits are still needed."""

    @abstractmethod
    def take(self, answers: Answers, rows: range) -> None:
        """Takes the answers for positions from `first_wanted` on."""

    def look_ahead(self) -> None:  # noqa: B027
        """Is called while a GPU computes its answers."""

    @property
    def may_need_logits(self) -> bool:
        """Whole ones."""
        return True

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def fail(self, error: DllamaError) -> None:
        self.error, self.done = error, True


class Continuation(Request):
    def __init__(
        self,
        prompt: Sequence[int],
        sampler: Sampler,
        max_tokens: int | None,
        end_ids: frozenset[int],
    ) -> None:
        super().__init__(prompt)
        self.sampler, self.end_ids, self.max_tokens = sampler, end_ids, max_tokens
        self.candidates, self.temperature = sampler.candidates, sampler.temperature
        self.constraint: Constraint | None = None
        self.suppressed: frozenset[int] = frozenset()  # tokens that the model says never to choose
        self.logprobs: dict[int, Logprobs] = {}  # by the token's position
        self.drafted = self.accepted = 0
        self.finish_reason: FinishReason | None = "length" if max_tokens == 0 else None
        self.done = max_tokens == 0
        self.started = self.first_token_time = self.last_token_time = time.perf_counter()
        self._position = len(prompt) - 1
        self._best_count: int | None = None

    def record_logprobs(self, best_count: int, prompt_too: bool = False) -> None:
        self._best_count, self.most_wanted = best_count, _WHOLE_ROWS
        if prompt_too:
            self._position, self.done = 0, False

    @property
    def first_wanted(self) -> int:
        return self._position

    @property
    def may_need_logits(self) -> bool:
        only_best = self.candidates == 1 and self._best_count is None
        return not only_best or bool(self.constraint or self.suppressed)

    @property
    def prefill_tps(self) -> float:
        computed = self.prompt_length - (self.reused_tokens or 0)
        return computed / (self.first_token_time - self.started) if self.generated else 0.0

    @property
    def decode_tps(self) -> float:
        seconds = self.last_token_time - self.first_token_time
        return (self.generated - 1) / seconds if seconds else 0.0

    def look_ahead(self) -> None:
        self.sampler.look_ahead(self.tokens)
        if self.constraint:
            self.constraint.look_ahead()

    def take(self, answers: Answers, rows: range) -> None:
        """Every row is sampled as usual. It counts if the draft was right up to there."""
        self.drafted += len(self.draft)
        guesses = iter(self.draft)
        for row in rows:
            if self._position + 1 < self.prompt_length:
                self._record(answers, row, self.tokens[self._position + 1])
                continue
            if self.max_tokens == 0:
                self.done = True
                return
            token = self._choose(answers, row)
            self._record(answers, row, token)
            self._append(token, answers.context)
            if self.done or token != next(guesses, None):
                return
            self.accepted += 1

    def _choose(self, answers: Answers, row: int) -> int:
        """A mask is costly, so it is made only once the best token or the drawn one is refused."""
        grammar = self.constraint
        if not grammar or self.sampler.greedy or grammar.allows(answers.best(row)):
            token = answers.choose(row, self.sampler, self.tokens)
            if token not in self.suppressed and (not grammar or grammar.allows(token)):
                return token
        allowed = grammar.allowed() if grammar else np.ones(answers.choices, bool)
        if self.suppressed:
            wanted = allowed.copy()
            wanted[[each for each in self.suppressed if each < len(wanted)]] = False
            allowed = wanted if wanted.any() else allowed
        return answers.choose(row, self.sampler, self.tokens, allowed)

    def _record(self, answers: Answers, row: int, token: int) -> None:
        if self._best_count is not None:
            self.logprobs[self._position + 1] = answers.logprobs(row, token, self._best_count)
        self._position += 1

    def _append(self, token: int, context: int) -> None:
        ends = token in self.end_ids
        if self.constraint and not ends:
            self.constraint.push(token)
            ends = self.constraint.complete
        generated = self.generated + 1
        self.last_token_time = time.perf_counter()
        if generated == 1:
            self.first_token_time = self.last_token_time
        self.tokens.append(token)
        if ends:
            self.finish_reason = "stop"
        elif generated == self.max_tokens:
            self.finish_reason = "length"
        elif len(self.tokens) > context:  # the last position still yields a token
            self.finish_reason = "context"
        self.done = self.finish_reason is not None


class Scoring(Request):
    most_wanted = _WHOLE_ROWS
    shares_prefix = False

    def __init__(self, tokens: Sequence[int], first: int) -> None:
        super().__init__(tokens)
        self._next = first
        self.blocks: deque[Floats] = deque()

    @property
    def first_wanted(self) -> int:
        return self._next

    def take(self, answers: Answers, rows: range) -> None:
        self.blocks.append(answers.logits(slice(rows.start, rows.stop)).copy())
        self._next += len(rows)
        self.done = self._next == len(self.tokens)


class Pooled(Request):
    """For a model without a head, whose answers are the last residuals."""

    most_wanted = MAX_WHOLE_ROWS

    def __init__(
        self, tokens: Sequence[int], mode: Mode, norm: Callable[[Floats], Floats] | None
    ) -> None:
        """`norm` is the last one of a decoder. An encoder has none, and no prefix to share."""
        super().__init__(tokens)
        self._mode, self._norm, self.shares_prefix = mode, norm, norm is not None
        self._next = len(tokens) - 1 if mode == "last" else 0
        self._parts: list[Floats] = []

    @property
    def first_wanted(self) -> int:
        return self._next

    @property
    def vector(self) -> Floats:
        if self._mode == "mean":
            return np.asarray(np.sum(self._parts, 0) / np.float32(len(self.tokens)))
        return np.asarray(np.max(self._parts, 0)) if self._mode == "max" else self._parts[0]

    def take(self, answers: Answers, rows: range) -> None:
        x = answers.logits(slice(rows.start, rows.stop))
        x = self._norm(x) if self._norm else x
        if self._mode in ("mean", "max"):
            self._parts.append(x.sum(0) if self._mode == "mean" else x.max(0))
        else:
            self._parts.append(x[0].copy())
        self._next += len(rows)
        self.done = self._next == len(self.tokens)
