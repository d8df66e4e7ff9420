"""Draws a token from whole logits, with native/draw.c."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dllama.backends.cpu.library import NULL, check, chosen_kernels, constant, core, new, pointer
from dllama.graph.arrays import Floats, Ints


class Changes(NamedTuple):
    """A touched token's logit is divided by its factor, or multiplied if negative, and added to."""

    touched: Ints
    factors: Floats  # of each of those, as `added` is
    added: Floats
    banned: Sequence[int]


class Drawing:
    """A temperature of 0 takes the best token."""

    def __init__(self, temperature: float, top_p: float, min_p: float, top_k: int) -> None:
        self._native = new("Drawing *", (temperature, top_p, min_p, min(top_k, 1 << 30)))
        self._penalties, self._kernels = self._native.penalties, chosen_kernels().table

    def token(
        self,
        logits: Floats,
        draw: float,
        allowed: NDArray[np.bool_] | None,
        changes: Changes | None,
    ) -> int:
        """Lays `draw` over the kept tokens: best first, and of two equals the lower id."""
        logits, native, mask = np.ascontiguousarray(logits), self._penalties, NULL
        if allowed is not None:
            assert allowed.shape == logits.shape and allowed.flags.c_contiguous
            mask = pointer(allowed.view(np.uint8))
        native.touched_count = len(changes.touched) if changes else 0
        if changes:
            native.touched, native.factors, native.added = map(pointer, changes[:3])
            native.banned = banned = new("int32_t[]", changes.banned)
            native.banned_count = len(banned)
        token: int = core().dl_draw(
            self._kernels, self._native, pointer(logits), mask, len(logits), draw
        )
        if token < 0:
            check(constant("out_of_memory"))
        return token
