"""Prompt lookup: guesses that a text goes on as it did where its ending last occurred."""

from collections.abc import Sequence

from dllama.engine.odds import Guess, HitRate

_ASSUMED = (0.15, 0.3, 0.45, 0.6, 0.7, 0.75, 0.8, 0.9)  # by the tokens that match, from 1
_LONGEST_MATCH = 32
_LEAST_CHANCE = 0.1


class Lookup:
    """Serves one growing sequence. It scores every guess, made or not, which costs no step."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._text = "".join(map(chr, tokens))  # a character a token, for str.rfind
        self._rates = [HitRate(assumed) for assumed in _ASSUMED]
        self._next = 0  # where the guesses are copied from
        self._matched = 0  # how many tokens before that equal the ending
        self._search()

    def guess(self, tokens: Sequence[int], most: int) -> list[Guess]:
        for token in tokens[len(self._text) :]:
            self._append(chr(token))
        guesses: list[Guess] = []
        chance, period = 1.0, len(tokens) - self._next
        for index in range(most if self._matched else 0):
            chance *= self._rate(self._matched + index).value
            if chance < _LEAST_CHANCE:
                break
            guesses.append(Guess(tokens[self._next + index % period], chance))
        return guesses

    def _rate(self, matched: int) -> HitRate:
        return self._rates[min(matched, len(self._rates)) - 1]

    def _append(self, letter: str) -> None:
        hit = self._matched > 0 and self._text[self._next] == letter
        if self._matched:
            self._rate(self._matched).record(hit)
        self._text += letter
        if hit:
            self._next, self._matched = self._next + 1, self._matched + 1
        else:
            self._search()

    def _search(self) -> None:
        """The longest earlier occurrence of the ending, and of those the latest."""
        text = self._text
        self._next, self._matched = max(len(text) - 1, 0), 0
        while self._matched < min(_LONGEST_MATCH, len(text)):
            start = text.rfind(text[-self._matched - 1 :], 0, self._next)
            if start < 0:
                return
            self._matched += 1
            self._next = start + self._matched
