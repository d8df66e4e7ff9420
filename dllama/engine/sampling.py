"""Picks the next token, from a few candidates where they settle it and else from whole logits.

The draw is one uniform number keyed by (seed, position), laid over the tokens in descending order.
So the choice does not depend on how many candidates came, and a replayed context repeats it.
"""

import hashlib
import secrets
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from dllama.graph.blocks import Floats, Ints
from dllama.graph.step import MAX_CANDIDATES

_COLDEST = 1e-4  # below this, logits / temperature loses the precision that a draw needs
Probability = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=0)]


class Sampling(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    temperature: Annotated[float, Meta(ge=0, le=100)] = 0.8
    top_p: Probability = 0.9  # 0 and 1 both turn it off
    top_k: Count = 0
    min_p: Probability = 0.0
    seed: int | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=100)] = 1.0
    no_repeat_ngram_size: Count = 0


class Sampler:
    """Serves one sequence, whose tokens may only grow between calls."""

    def __init__(self, settings: Sampling) -> None:
        self._settings = settings
        self._seed = secrets.randbits(63) if settings.seed is None else settings.seed
        self._greedy = settings.temperature < _COLDEST or settings.top_k == 1
        self._penalizes = settings.repetition_penalty != 1 or settings.no_repeat_ngram_size > 0
        self.temperature = 1.0 if self._greedy else settings.temperature
        self._counts: Counter[int] = Counter()
        self._followers: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        self._observed = 0

    @property
    def candidates(self) -> int:
        """How many to ask the shards for; 0 where only whole logits will do."""
        if not self._penalizes:
            return 1 if self._greedy else MAX_CANDIDATES
        # Penalties change the total probability, and one below 1 can lift any token to the top.
        needs_total = not self._greedy and not self._settings.top_k
        return 0 if needs_total or self._settings.repetition_penalty < 1 else MAX_CANDIDATES

    def from_candidates(
        self, tokens: Sequence[int], ids: Ints, logits: Floats, floor: float, log_sum: float
    ) -> int | None:
        """None if a token that is not among them could matter."""
        if not self.candidates:
            return None
        if self._greedy and not self._penalizes:
            return int(ids[0] if len(ids) == 1 else ids[logits == logits.max()].min())
        if self._penalizes:
            logits = self._penalized(tokens, ids, logits)
        known = logits > floor
        return self._draw(len(tokens), ids[known], logits[known], floor, log_sum)

    def from_logits(self, tokens: Sequence[int], logits: Floats) -> int:
        ids = np.arange(len(logits), dtype=np.int32)
        if self._penalizes:
            penalized = self._penalized(tokens, ids, logits)
            logits = penalized if penalized.max() > -np.inf else logits  # not every token can go
        if self._greedy:
            return int(logits.argmax())
        peak = logits.max()
        total = np.exp((logits - peak) / np.float32(self.temperature)).sum(dtype=np.float64)
        log_sum = float(peak) / self.temperature + float(np.log(total))
        # Sorting a whole vocabulary takes milliseconds, and the likely tokens mostly suffice.
        for depth in (6, 12, np.inf):
            floor = float(peak) - depth * self.temperature
            known = np.flatnonzero(logits > floor)
            token = self._draw(len(tokens), ids[known], logits[known], floor, log_sum)
            if token is not None:
                return token
        raise AssertionError("whole logits always settle a draw")

    def _draw(
        self, position: int, ids: Ints, logits: Floats, floor: float, log_sum: float
    ) -> int | None:
        """`ids` are all the tokens above `floor`."""
        if not len(ids):
            return None
        settings, order = self._settings, np.lexsort((ids, -logits))
        if self._greedy:
            return int(ids[order[0]])
        closed = floor == -np.inf  # every token that survives the filters is in hand
        if settings.top_k:
            if len(ids) < settings.top_k and not closed:
                return None
            order, closed = order[: settings.top_k], True
        scaled = logits[order].astype(np.float64) / self.temperature
        shares = np.exp(scaled - (np.logaddexp.reduce(scaled) if closed else log_sum))
        running = np.cumsum(shares)
        kept = len(running)
        if 0 < settings.top_p < 1 and running[-1] >= settings.top_p:
            kept, closed = int(np.searchsorted(running, settings.top_p)) + 1, True
        if settings.min_p:
            kept = min(kept, int((shares >= settings.min_p * shares[0]).sum()))
            closed |= floor / self.temperature - scaled[0] < np.log(settings.min_p)
        draw = self._uniform(position)
        if closed:
            draw *= running[kept - 1]
        elif 0 < settings.top_p < 1 or settings.min_p or draw >= running[-1]:
            return None
        return int(ids[order[np.searchsorted(running[: kept - 1], draw, side="right")]])

    def _uniform(self, position: int) -> float:
        digest = hashlib.blake2b(f"{self._seed} {position}".encode(), digest_size=6).digest()
        return int.from_bytes(digest) / (1 << 48)

    def _penalized(self, tokens: Sequence[int], ids: Ints, logits: Floats) -> Floats:
        self._observe(tokens)
        logits, penalty = logits.copy(), self._settings.repetition_penalty
        if penalty != 1:
            seen = _among(ids, list(self._counts))
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
        if size := self._settings.no_repeat_ngram_size:
            banned = self._followers.get(tuple(tokens[max(len(tokens) - size + 1, 0) :]), ())
            logits[_among(ids, list(banned))] = -np.inf
        return logits

    def _observe(self, tokens: Sequence[int]) -> None:
        size = self._settings.no_repeat_ngram_size
        for index in range(self._observed, len(tokens)):
            self._counts[tokens[index]] += 1
            if size and index + 1 >= size:
                self._followers[tuple(tokens[index + 1 - size : index])].add(tokens[index])
        self._observed = len(tokens)


def _among(ids: Ints, chosen: list[int]) -> NDArray[np.bool_]:
    return np.isin(ids, np.array(chosen, np.int32))
