"""Runs a node's long steps: on a GPU that borrows the CPU's weights, or else as usual ones."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dllama.backends.cpu.program import CpuProgram
from dllama.backends.program import Borrower
from dllama.errors import DllamaError
from dllama.graph.arrays import Floats
from dllama.graph.micro_batches import part_of, with_carries
from dllama.graph.pools import Pool
from dllama.graph.shard import Span
from dllama.graph.step import USUAL_STEP_ROWS, Step

log = logging.getLogger(__name__)


def pieces(step: Step, pools: Sequence[Pool], most: int) -> list[tuple[slice, Step]]:
    """Steps of at most that many rows, which together do the same if they run in order."""
    rows = len(step.positions)
    if rows <= most:
        return [(slice(0, rows), step)]
    cuts = [slice(first, min(first + most, rows)) for first in range(0, rows, most)]
    carried = with_carries(step, pools, cuts)
    return [(cut, part_of(carried, pools, cut)) for cut in cuts]


def in_pieces(
    run: Callable[[Step, Floats], object], step: Step, x: Floats, pools: Sequence[Pool], most: int
) -> Floats | None:
    """The residual, in `x`, if `run` returns one for each piece."""
    result = None
    for rows, piece in pieces(step, pools, most):
        if isinstance(result := run(piece, x[rows]), np.ndarray):
            x[rows] = result
    return x if isinstance(result, np.ndarray) else None


@dataclass
class Borrowing:
    gpu: Borrower
    cpu: CpuProgram
    host: CpuProgram | None
    pools: Sequence[Pool]
    rows: Span  # of the steps that it takes
    demanded: bool  # by the user, so a failure is an error

    def begin(self, step: Step) -> bool:
        """False if the step must run as usual."""
        if len(step.positions) not in self.rows:
            return False
        self.gpu.begin(step)  # a failure here may have lost state, so nothing can go on after it
        try:
            self.gpu.begin_long(step, self.cpu.weights)
        except DllamaError as error:
            if self.demanded:
                raise DllamaError(f"--gpu-prompts cannot be met: {error}") from None
            log.warning("Prompts now run where their weights live: %s", error)
            self.gpu.stop_borrowing()
            self.rows = Span(0, 0)
        return bool(self.rows)

    def run(self, step: Step, x: Floats) -> Floats:
        parts = pieces(step, self.pools, USUAL_STEP_ROWS)

        def on_cpu(segment: int, buffers: Mapping[str, Floats]) -> None:
            program, index = (self.cpu, segment) if segment >= 0 else (self.host, ~segment)
            assert program
            for rows, part in parts:
                program.begin(part)
                own = {name: values[rows] for name, values in buffers.items()}
                program.bind(slice(None), own)(index)

        return self.gpu.run_long(x, on_cpu, self.cpu.page)
