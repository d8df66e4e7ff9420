"""Picks the next token, from a few candidates where they settle it and else from whole logits.

The draw is one uniform number keyed by (seed, position), laid over the tokens in descending order.
So the choice does not depend on how many candidates came, and a replayed context repeats it.
"""

import hashlib
import math
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from dllama.backends.cpu.draw import Drawing
from dllama.engine.penalties import Penalties
from dllama.graph.arrays import Floats, Ints
from dllama.graph.step import MAX_CANDIDATES

_COLDEST = 1e-4  # below this, logits / temperature loses the precision that a draw needs
_FAINTEST = 1e-200  # below this, the shares that follow the best could underflow
_SPARSE = 1 / 16  # so few allowed tokens are gathered first
_NEVER = np.float32(-np.inf)
_Shares = NDArray[np.float64]
Probability = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=0)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Mask = NDArray[np.bool_]


class Sampling(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    temperature: Annotated[float, Meta(ge=0, le=100)] = 0.8
    top_p: Probability = 0.9  # 0 and 1 both turn it off
    top_k: Count = 0
    min_p: Probability = 0.0
    seed: int | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    no_repeat_ngram_size: Count = 0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = {}


class Sampler:
    """Serves one sequence, whose tokens are the prompt at the first call and may only grow."""

    def __init__(self, settings: Sampling) -> None:
        self._settings = settings
        self._seed = int.from_bytes(os.urandom(8)) if settings.seed is None else settings.seed
        self.greedy = settings.temperature < _COLDEST or settings.top_k == 1
        self.temperature = 1.0 if self.greedy else settings.temperature
        self._top_p = settings.top_p or 1.0
        self._last_draw: tuple[int | None, float] = None, 0.0  # with its key
        penalties = Penalties(
            settings.repetition_penalty,
            settings.no_repeat_ngram_size,
            settings.presence_penalty,
            settings.frequency_penalty,
            settings.logit_bias,
        )
        self._penalties = penalties if penalties.active else None
        # How many to ask the shards for; 0 where only whole logits will do.
        self.candidates = 1 if self.greedy and not penalties.active else MAX_CANDIDATES
        if penalties.lifts:  # any token may rise to the top
            self.candidates = 0

    def twin(self) -> "Sampler":
        """Makes the same draws without penalties, so that a draft model guesses as this chooses."""
        own = self._settings
        return Sampler(
            Sampling(
                temperature=own.temperature,
                top_p=own.top_p,
                top_k=own.top_k,
                min_p=own.min_p,
                seed=self._seed,
            )
        )

    def look_ahead(self, tokens: Sequence[int]) -> None:
        """Does what needs no logits, while they are computed."""
        if self._penalties:
            self._penalties.of_all(tokens)
        self._draw(tokens, None)

    def from_candidates(
        self,
        tokens: Sequence[int],
        ids: Ints,
        logits: Floats,
        floor: float,
        log_sum: float,
        allowed: Mask | None = None,
    ) -> int | None:
        """As `from_logits`, but None if a token that is not among them could matter."""
        if not self.candidates:
            return None
        lowered = self._penalties is not None or allowed is not None
        if len(ids) == 1 and self.greedy and not lowered:
            return int(ids[0])
        draw, peak = self._draw(tokens, allowed), logits.item(logits.argmax())
        best_share = math.exp(min(peak / self.temperature - log_sum, 0))
        # Filters only raise the best token's share, so most draws need nothing more.
        if not lowered and (self.greedy or draw < best_share):
            return int(min(ids[logits == peak].tolist()))
        closes = self.greedy or self._settings.top_k or self._settings.min_p
        held = best_share * len(ids)  # at the most
        # It falls past them all or, as the total is uncertain, may fall on more than one.
        room = min(held, best_share + draw * held) if lowered else held
        if not closes and draw * self._top_p * (1 - held) > room:
            return None
        changed = self._penalties.of_some(tokens, logits, ids) if self._penalties else logits
        if allowed is not None:
            changed = np.where(allowed.take(ids, mode="clip"), changed, _NEVER)
        order = np.lexsort((ids, -changed))[: np.count_nonzero(changed > floor)]
        if self.greedy or not len(order):
            return ids.item(order[0]) if len(order) else None
        log_sum = max(log_sum, peak / self.temperature)  # it was rounded to f32
        shares = self._shares(changed, log_sum)
        least = most = 1.0
        if lowered:  # the other tokens may have lost all of their share, or none
            least = float(shares.sum())
            rounding = 1e-5 + 1e-6 * abs(log_sum)
            most = least + max(1 - float(self._shares(logits, log_sum).sum()), 0) + rounding
        floor_share = math.exp(floor / self.temperature - log_sum)
        place = self._settle(draw, shares[order], floor_share, least, most)
        return None if place is None else ids.item(order[place])

    def from_logits(
        self, tokens: Sequence[int], logits: Floats, allowed: Mask | None = None
    ) -> int:
        """With `allowed`, it draws afresh: that may be the second try after a forbidden token."""
        draw, penalties = self._draw(tokens, allowed), self._penalties
        if allowed is None or np.count_nonzero(allowed) > len(allowed) * _SPARSE:
            changes = penalties.of_all(tokens) if penalties else None
            return self._drawing.token(logits, draw, allowed, changes)
        ids = allowed.nonzero()[0]
        logits = logits.take(ids)
        changed = penalties.of_some(tokens, logits, ids) if penalties else logits
        if penalties and penalties.bans and changed.max() == _NEVER:  # not every token can go
            changed = logits
        return ids.item(self._drawing.token(changed, draw, None, None))

    @cached_property
    def _drawing(self) -> Drawing:
        temperature = 0 if self.greedy else self.temperature
        return Drawing(temperature, self._top_p, self._settings.min_p, self._settings.top_k)

    def _shares(self, logits: Floats, log_sum: float) -> _Shares:
        return np.exp(logits.astype(np.float64) / self.temperature - log_sum)

    def _settle(
        self, draw: float, shares: _Shares, floor: float, least: float, most: float
    ) -> int | None:
        """The place of the drawn token, if it is the same for any total from `least` to `most`.

        `shares` are all those above `floor`, in descending order.
        """
        top_k, min_p, running = self._settings.top_k, self._settings.min_p, shares.cumsum()
        if running.item(0) < _FAINTEST or (floor and top_k > len(shares)):
            return None
        if top_k or not floor:
            least = most = running[: top_k or None].item(-1)
        if self._top_p < 1:
            aims = self._top_p * least, self._top_p * most
            early, late = running.searchsorted(aims).tolist()
            least = running.item(early) if early < len(running) else aims[0]
            most = running.item(late) if late < len(running) else min(aims[1] + floor, most)
        if min_p:
            bar = min_p * shares.item(0)
            above = running.item(np.count_nonzero(shares >= bar) - 1)
            least, most = min(least, above), min(most, above) if floor < bar else most
        place, other = running.searchsorted((draw * least, draw * most), "right").tolist()
        return place if place == other < len(running) else None

    def _draw(self, tokens: Sequence[int], allowed: Mask | None) -> float:
        if self.greedy:
            return 0.0
        return self._uniform(len(tokens) if allowed is None else -len(tokens))

    def _uniform(self, key: int) -> float:
        if key != self._last_draw[0]:
            digest = hashlib.blake2b(f"{self._seed} {key}".encode(), digest_size=6).digest()
            self._last_draw = key, int.from_bytes(digest) / (1 << 48)
        return self._last_draw[1]
