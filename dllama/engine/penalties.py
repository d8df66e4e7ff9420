"""Changes logits by what a sequence already holds, and by a fixed bias."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from dllama.backends.cpu.draw import Changes
from dllama.graph.arrays import Floats

_LONGEST_KEY = 4


class Penalties:
    """`repetition` and `ngram_size` look at the prompt too; the others only at the reply."""

    def __init__(
        self,
        repetition: float,
        ngram_size: int,
        presence: float,
        frequency: float,
        bias: Mapping[int, float],
    ) -> None:
        self._repetition, self._ngram_size = repetition, ngram_size
        self._presence, self._frequency, self._bias = presence, frequency, bias
        self.active = bool(repetition != 1 or ngram_size or presence or frequency or bias)
        self.lifts = repetition < 1 or min(presence, frequency, -max(bias.values(), default=0)) < 0
        self.bans = ngram_size > 0
        # By token id. The last entry stands for all higher ids, and stays neutral.
        self._factors = np.ones(1, np.float32)  # the repetition penalty, once the token is seen
        self._added = np.zeros(1, np.float32)
        self._touched: set[int] = set()  # the tokens that are seen or biased
        self._touched_ids = np.zeros(0, np.int32)
        self._counts: Counter[int] = Counter()
        # The positions that follow each short run of tokens.
        self._stops: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        self._key_length = min(ngram_size - 1, _LONGEST_KEY)
        self._observed = 0
        self._changes: Changes | None = None  # for those tokens

    def of_some(self, tokens: Sequence[int], logits: Floats, ids: NDArray[np.integer]) -> Floats:
        """A changed copy of the logits of `ids`."""
        self._observe(tokens)
        if self._repetition != 1:
            factors = self._factors.take(ids, mode="clip")
            pick = np.minimum if self._repetition > 1 else np.maximum  # a test of signs is slower
            logits = pick(logits / factors, logits * factors)
        changed: Floats = logits + self._added.take(ids, mode="clip")
        if banned := self._banned(tokens):
            is_banned = np.zeros(len(self._added), np.bool_)
            is_banned[banned] = True
            changed[is_banned.take(ids, mode="clip")] = -np.inf
        return changed

    def of_all(self, tokens: Sequence[int]) -> Changes:
        self._observe(tokens)
        if not self._changes:
            ids = self._touched_ids
            own = self._factors.take(ids), self._added.take(ids)
            self._changes = Changes(ids, *own, self._banned(tokens))
        return self._changes

    def _observe(self, tokens: Sequence[int]) -> None:
        new = list(tokens[self._observed :])
        if not new:
            return
        self._touch(new if self._observed else [*new, *self._bias])
        if self._observed:
            for token in new:
                self._factors[token] = self._repetition
                self._counts[token] += 1
                penalty = self._presence + self._frequency * self._counts[token]
                self._added[token] = self._bias.get(token, 0) - penalty
        else:
            self._added[list(self._bias)] = list(self._bias.values())
            self._factors[new] = self._repetition
        if self._ngram_size == 1:
            self._added[new] = -np.inf
        elif self._ngram_size:
            for stop in range(max(self._observed, self._ngram_size - 1), len(tokens)):
                self._stops[tuple(tokens[stop - self._key_length : stop])].append(stop)
        self._observed, self._changes = len(tokens), None

    def _banned(self, tokens: Sequence[int]) -> list[int]:
        """The tokens that have followed the last `ngram_size - 1` before."""
        if not self._stops:
            return []
        lead, stops = self._ngram_size - 1, self._stops.get(tuple(tokens[-self._key_length :]), ())
        return [tokens[stop] for stop in stops if tokens[stop - lead : stop] == tokens[-lead:]]

    def _touch(self, tokens: list[int]) -> None:
        if fresh := list(set(tokens) - self._touched):
            self._touched.update(fresh)
            self._touched_ids = np.concatenate((self._touched_ids, fresh), dtype=np.int32)
            if (missing := max(fresh) + 2 - len(self._added)) > 0:
                self._factors = np.pad(self._factors, (0, missing), constant_values=1)
                self._added = np.pad(self._added, (0, missing))
