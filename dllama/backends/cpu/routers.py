"""Files widen a router from bf16 to f32. Narrowed again, it gives the same bits sooner."""

import numpy as np

from dllama.backends.cpu.library import Fields, new
from dllama.graph.arrays import Bytes
from dllama.graph.weight_formats import FORMATS

_WIDE, _NARROW = FORMATS["f32"].ggml_id, FORMATS["bf16"].ggml_id


class Router:
    """Ops point to its `matrix`. The two formats have their values in the same order."""

    def __init__(self, fields: Fields, memory: Bytes) -> None:
        self.matrix = new("Matrix *", fields)
        self._is_shared = False
        self._words = memory.view(np.uint32)
        self._halves = memory.view(np.uint16)[: len(self._words)]

    def narrow(self) -> None:
        """Unless it is shared, or a value would change."""
        if self.matrix.format == _WIDE and not (self._is_shared or (self._words << 16).any()):
            self._halves[:], self.matrix.format = self._words >> 16, _NARROW

    def share(self) -> None:
        """With a reader who expects it as the graph describes it."""
        self._is_shared = True
        self.widen()

    def widen(self) -> None:
        if self.matrix.format == _NARROW:
            self._words[:], self.matrix.format = self._halves.astype(np.uint32) << 16, _WIDE
