"""A small model on the root, which guesses what the large one will write."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from dllama.engine.odds import Choice, Guess, Prospects
from dllama.engine.options import Options
from dllama.engine.pools import Lease, StatePools
from dllama.engine.requests import Answers, Continuation, Request
from dllama.engine.sampling import Sampler
from dllama.engine.setup import open_model, runner_source
from dllama.engine.steps import Embeddings, Run, build_step
from dllama.errors import UsageError
from dllama.graph.step import USUAL_STEP_ROWS
from dllama.models.checkpoint import Checkpoint

_FEW_ROWS = 2


@dataclass
class _Sequence:
    lease: Lease  # filled up to the confirmed tokens; guesses lie past that
    sampler: Sampler
    start: int = 0  # the position of the first guess
    guesses: list[Choice] = field(default_factory=list)


class DraftModel:
    def __init__(self, name: str, target: Checkpoint, options: Options) -> None:
        tokenizer = options.tokenizer if name.lower().endswith(".m") else None
        alone = replace(options, workers=(), shares=None, tokenizer=tokenizer)
        alone = replace(alone, lora=None, lora_scale=None, gpu_prompts="off")  # it takes none
        checkpoint = open_model(name, alone)
        _check_vocabularies(checkpoint, target)
        self._runner = runner_source(checkpoint, alone).start()
        self._embeddings, self._pools = Embeddings(checkpoint), StatePools(self._runner.spec.pools)
        self._choosable = target.choosable
        self._sequences: dict[Request, _Sequence] = {}
        self.prospects = Prospects()

    def guess(self, request: Continuation, tokens: float, costs: Sequence[float]) -> list[Guess]:
        """Goes on while that speeds up a step of `tokens`, which takes `costs[guesses]`."""
        costs = costs[: max(self._runner.spec.context - len(request.tokens) + 2, 0)]
        if len(costs) < 2:
            return []
        with self.prospects.attempt(tokens, 1.0, costs) as least:
            return self._draft(request, tokens, costs, least) if least else []

    def forget(self, request: Request) -> None:
        if sequence := self._sequences.pop(request, None):
            self._pools.close(sequence.lease)

    def close(self) -> None:
        self._runner.close()

    def _draft(
        self, request: Continuation, tokens: float, costs: Sequence[float], least: int
    ) -> list[Guess]:
        text, sequence, prospects = list(request.tokens), self._resume(request), self.prospects
        guesses: list[Guess] = []
        chance, start = 1.0, sequence.lease.filled
        while len(guesses) < len(costs) - 1 and (
            answers := self._run(request, sequence, text, start)
        ):
            choice = Choice.of(answers, 0, sequence.sampler, text)
            if not choice or choice.token >= self._choosable:
                prospects.overall.record(False)
                break
            chance *= prospects.chance(choice)
            guesses.append(Guess(choice.token, chance))
            sequence.guesses.append(choice)
            start, tokens, made = len(text), tokens + chance, len(guesses)
            text.append(choice.token)
            if made >= least and not prospects.pays(tokens, chance, costs[made:], made):
                break
        return guesses

    def _resume(self, request: Continuation) -> _Sequence:
        """Scores the last guesses, and keeps the state after the right ones."""
        tokens, sequence = request.tokens, self._sequences.get(request)
        if not sequence or sequence.lease.filled == len(tokens):  # the last token must run again
            self.forget(request)
            lease = self._pools.open(tokens, len(tokens) - 1, request.prompt_length)
            sequence = self._sequences[request] = _Sequence(lease, request.sampler.twin())
        right = self.prospects.score(sequence.guesses, tokens[sequence.start :])
        lease = sequence.lease
        self._pools.advance(
            lease, tokens, min(lease.filled + right, lease.reserved, len(tokens) - 1)
        )
        sequence.start, sequence.guesses = len(tokens), []
        return sequence

    def _run(
        self, request: Request, sequence: _Sequence, text: list[int], start: int
    ) -> Answers | None:
        """The answer for the last position; None if the model cannot take this text."""
        lease, sampler, started = sequence.lease, sequence.sampler, time.perf_counter()
        if max(text[start:]) >= self._runner.spec.config.vocab:
            return None
        for first in range(start, len(text), USUAL_STEP_ROWS):
            stop = min(first + USUAL_STEP_ROWS, len(text))
            if not self._reserve(request, sequence, stop):
                return None
            wanted, candidates = int(stop == len(text)), max(sampler.candidates, 2)
            settings = wanted, sampler.temperature, candidates
            runs = [Run(lease, first, text[first:stop], *settings, text=text)]
            step = build_step(self._runner.spec.pools, runs)
            self._runner.submit(step, self._embeddings.of(runs))
            if stop <= sequence.start:
                self._pools.advance(lease, text, stop)
        answers = Answers(self._runner)
        if len(text) - start <= _FEW_ROWS:
            self.prospects.times.append(time.perf_counter() - started)
        return answers

    def _reserve(self, request: Request, sequence: _Sequence, stop: int) -> bool:
        if stop > sequence.start:
            return self._pools.reserve_guesses(sequence.lease, 1) == 1
        if self._pools.reserve(sequence.lease, stop):
            self._pools.reserve_snapshots(sequence.lease)
            return True
        self.forget(request)
        self.prospects.overall.record(False)
        return False


def _check_vocabularies(draft: Checkpoint, target: Checkpoint) -> None:
    """Models of one family may differ in a few added tokens, which only costs some guesses."""
    if draft.load_tokenizer and target.load_tokenizer:
        ours, theirs = draft.tokenizer, target.tokenizer
        sample = range(0, theirs.size, max(theirs.size // 1000, 1))
        differing = sum(ours.token_bytes(token) != theirs.token_bytes(token) for token in sample)
        if differing <= len(sample) // 50:
            return
    elif draft.choosable == target.choosable:
        return
    raise UsageError(
        f"--draft-model {draft.name} has another vocabulary than {target.name}; "
        "choose a small model of the same family"
    )
