"""A loaded model: runs requests to their end, through lost workers if need be."""

import itertools
import logging
import operator
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from dllama.backends.cpu import host
from dllama.engine.interrupts import WholeStep
from dllama.engine.options import Options
from dllama.engine.requests import Continuation, Request, Scoring
from dllama.engine.sampling import Sampler, Sampling
from dllama.engine.scheduler import Scheduler
from dllama.engine.setup import runner_source
from dllama.errors import ContextFull, DllamaError, UsageError, WorkerLost
from dllama.formats.checkpoint import Checkpoint
from dllama.graph import names
from dllama.graph.blocks import Floats
from dllama.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)
_MAX_RECOVERIES = 5  # in a row, with no token between them


class Engine:
    """Threads may share one: whichever waits for a token steps everyone's requests together."""

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        self.checkpoint, self.options = checkpoint, options
        if checkpoint.load_tokenizer:
            _ = self.tokenizer  # a bad one is named before any worker is contacted
        self._embeddings = checkpoint.tensors[names.EMBEDDING]
        self._source = runner_source(checkpoint, options)
        self.runner = self._source.start()
        self._scheduler = Scheduler(self.runner, self._embed)
        self._lock = threading.RLock()
        self._failure: str | None = None
        self._recoveries = 0

    @property
    def tokenizer(self) -> Tokenizer:
        return self.checkpoint.tokenizer

    @property
    def context(self) -> int:
        return self.runner.spec.context

    def continuation(
        self, prompt: Sequence[int], sampling: Sampling, max_tokens: int | None, ignore_eos: bool
    ) -> Continuation:
        if max_tokens is not None and max_tokens < 0:
            raise UsageError(f"--max-tokens must be 0 or more, not {max_tokens}")
        ends = frozenset() if ignore_eos else self.tokenizer.end_ids
        return Continuation(self._checked(prompt), Sampler(sampling), max_tokens, ends)

    def tokens(self, request: Continuation) -> Generator[int, None, None]:
        """Runs a continuation, and yields its new tokens."""
        with self._running(request):
            for index in itertools.count(request.prompt_length):
                while len(request.tokens) <= index:
                    if request.done:
                        return
                    self._step(request)
                yield request.tokens[index]

    def score(self, tokens: Sequence[int], first: int = 0) -> Iterator[Floats]:
        """Yields the logits of the positions from `first` on, in blocks, from a fresh context."""
        request = Scoring(self._checked(tokens), first)
        with self._running(request):
            while request.blocks or not request.done:
                if request.blocks:
                    yield request.blocks.popleft()
                else:
                    self._step(request)

    def close(self) -> None:
        with self._lock:
            self._failure = "the model is closed"
            self.runner.close()

    @contextmanager
    def _running(self, request: Request) -> Iterator[None]:
        with self._lock:
            idle = not (self._failure or self._scheduler.requests)
            self._scheduler.add(request)
            if idle and self._source.has_returned_worker():
                log.info("A worker is back; planning again.")
                self._restart()
        try:
            yield
        finally:
            with self._lock:
                self._scheduler.remove(request)

    def _step(self, request: Request) -> None:
        with self._lock:
            if self._failure:
                raise DllamaError(self._failure)
            if request.done:  # another thread's step finished it
                return
            try:
                with WholeStep():
                    # Stays set if the step breaks off: devices and workers are then out of step.
                    self._failure = "an earlier step failed; load the model again"
                    self._scheduler.step()
                    self._failure = None
                if request.table and request.table.filled >= request.first_wanted:
                    self._recoveries = 0
            except WorkerLost as loss:
                self._recover(loss)

    def _recover(self, loss: WorkerLost) -> None:
        self._recoveries += 1
        if self._recoveries > _MAX_RECOVERIES:
            raise DllamaError(f"{loss}; giving up after {_MAX_RECOVERIES} recoveries")
        log.warning("%s; recovering", loss)
        try:
            self._restart()
        except DllamaError as error:
            raise DllamaError(f"{loss}, and without it {error}") from None

    def _restart(self) -> None:
        self._failure = "the cluster could not be formed again; load the model again"
        self.runner.close()
        self.runner = self._source.start()
        for request in self._scheduler.requests:
            check_prompt(request.tokens, self.context)
        self._scheduler.restart(self.runner)
        self._failure = None

    def _checked(self, tokens: Sequence[int]) -> list[int]:
        check_prompt(tokens, self.context)
        ids, vocab = [operator.index(token) for token in tokens], self.checkpoint.config.vocab
        for token in (min(ids), max(ids)):
            if not 0 <= token < vocab:
                raise UsageError(f"token id {token} is outside the model's vocabulary of {vocab}")
        return ids

    def _embed(self, tokens: Sequence[int]) -> Floats:
        table, scale = self._embeddings, self.checkpoint.config.embedding_scale
        rows = np.concatenate([table.read(0, token, token + 1) for token in tokens])
        x = host.dequantize(rows, table.format)
        return x if scale == 1 else x * np.float32(scale)


def check_prompt(tokens: Sequence[int], context: int) -> None:
    if not len(tokens):
        raise UsageError("the prompt is empty")
    if len(tokens) > context:
        raise ContextFull(len(tokens), context)
