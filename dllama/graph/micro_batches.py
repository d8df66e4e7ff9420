"""Cuts a step's rows into micro-batches, so that one's sums travel while the next is computed."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from dllama.graph.arrays import Ints
from dllama.graph.pools import NO_ID, Pool
from dllama.graph.step import Step, last_seen

MICRO_BATCH_ROWS = 128  # fewer would no longer pay for unpacking the weights
_SPARSE_BATCHES = 2  # each reads all of a mixture's experts, for only a few rows apiece


def micro_batches(rows: int, sparse: bool = False) -> list[slice]:
    count = max(rows // MICRO_BATCH_ROWS, 1)
    count = min(count, _SPARSE_BATCHES) if sparse else count
    return [slice(*edge) for edge in pairwise(rows * index // count for index in range(count + 1))]


def cuts_of(step: Step, pools: Sequence[Pool], sparse: bool = False) -> list[slice]:
    """The step's micro-batches. A cut moves back until no earlier row sees past it."""
    rows = len(step.positions)
    cuts = micro_batches(rows, sparse)
    for index, pool in enumerate(pools if len(cuts) > 1 else ()):
        if (ends := last_seen(step, index, pool)) is not None:
            free = np.append(0, 1 + np.flatnonzero(ends == step.positions))
            starts = free[np.searchsorted(free, [cut.start for cut in cuts], "right") - 1]
            cuts = [slice(*edge) for edge in pairwise([*np.unique(starts).tolist(), rows])]
    return cuts


def with_carries(step: Step, pools: Sequence[Pool], cuts: Sequence[slice]) -> Step:
    """The step, with slots that carry a run's state over each cut. Run the cuts in order."""

    def carried(table: Ints) -> Ints:
        table = table.copy()
        for row in (cut.start for cut in cuts[1:]):
            if (run := step.sequences[row]) == step.sequences[row - 1]:
                if table[row - 1, 1] == NO_ID:  # the run's last slot is free until its end
                    table[row - 1, 1] = table[np.searchsorted(step.sequences, run, "right") - 1, 1]
                table[row, 0] = table[row - 1, 1]
        return table

    pairs = zip(pools, step.tables, strict=True)
    return replace(step, tables=tuple(carried(t) if p.kind == "slots" else t for p, t in pairs))


def part_of(step: Step, pools: Sequence[Pool], rows: slice) -> Step:
    sequences = step.sequences[rows]
    runs = slice(sequences[0], sequences[-1] + 1)
    kept = (rows.start <= step.wanted) & (step.wanted < rows.stop)
    pairs = zip(pools, step.tables, strict=True)
    return Step(
        step.positions[rows],
        sequences - sequences[0],
        tuple(table[rows if pool.kind == "slots" else runs] for pool, table in pairs),
        step.wanted[kept] - rows.start,
        step.temperatures[kept],
        step.candidates,
        step.layout.part(rows) if step.layout else None,
    )
