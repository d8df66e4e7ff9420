"""How often guesses turn out right."""

from typing import NamedTuple

_PRIOR_WEIGHT = 4.0
_FADING = 0.98


class Guess(NamedTuple):
    token: int
    chance: float  # that this and all the guesses before it are right


class HitRate:
    """Starts from an assumption, and follows the latest outcomes."""

    def __init__(self, assumed: float) -> None:
        self.value, self._weight = assumed, _PRIOR_WEIGHT

    def record(self, hit: bool) -> None:
        self._weight = self._weight * _FADING + 1
        self.value += (hit - self.value) / self._weight
