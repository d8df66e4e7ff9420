"""What a program is asked in one step, and what its head answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dllama.graph.arrays import Floats, Ints
from dllama.graph.pools import NO_ID, PAGE_POSITIONS, Pool

USUAL_STEP_ROWS = 512  # that every node takes: a plan may allow more
MAX_WHOLE_ROWS = 8192  # of a run that is never cut, and so may need a longer step
MAX_CANDIDATES = 64


class Layout(NamedTuple):
    """How rows lie where a sequence holds images. Text after an image has coordinates too."""

    coordinates: Ints  # [rows, 3]: time, height and width, for a RoPE that has axes
    ends: Ints  # [rows]: the last position of the row's image, or else its own
    both_ways: tuple[int, ...] = ()  # the pools in which a row sees up to its end

    def part(self, rows: slice) -> "Layout":
        return Layout(self.coordinates[rows], self.ends[rows], self.both_ways)


@dataclass(slots=True)
class Step:
    """A batch of rows: prefill, decode, many users and draft checks all have this shape.

    A sequence's rows are a *run*: adjacent, at consecutive positions. Arrays are C-contiguous.
    """

    positions: Ints  # [rows]
    sequences: Ints  # [rows]: the row's run, from 0 up in order
    tables: tuple[Ints, ...]  # one a pool: see `Pool`
    wanted: Ints  # the rows whose logits are wanted, ascending; may be empty
    temperatures: Floats  # [wanted], above zero: for Candidates.log_sum
    candidates: int = 1  # how many best tokens the host would like; 0: none, it reads whole logits
    layout: Layout | None = None


def most_rows(pools: Sequence[Pool], context: int, step_rows: int) -> int:
    """That a step can have, if those that may be cut have `step_rows`."""
    is_whole = any(pool.both_ways for pool in pools)
    return max(min(context, MAX_WHOLE_ROWS), step_rows) if is_whole else step_rows


def last_seen(step: Step, index: int, pool: Pool) -> Ints | None:
    """For each row, the last position that it sees in the pool of that index. None: its own."""
    if pool.both_ways:
        return step.positions[np.searchsorted(step.sequences, step.sequences, "right") - 1]
    return step.layout.ends if step.layout and index in step.layout.both_ways else None


def lone_step(pools: Sequence[Pool], start: int, rows: int, candidates: int = 1) -> Step:
    """For checks and probes: rows of the only sequence, all of them wanted."""
    every = np.arange(rows, dtype=np.int32)
    pages = np.arange(-(-(start + rows) // PAGE_POSITIONS), dtype=np.int32)[None]
    slots = np.full((rows, 2), NO_ID, np.int32)
    slots[0, 0], slots[-1, 1] = 0 if start else NO_ID, 0
    tables = tuple(slots if pool.kind == "slots" else pages for pool in pools)
    return Step(start + every, 0 * every, tables, every, np.ones(rows, np.float32), candidates)


class Candidates(NamedTuple):
    """A shard's best tokens for each wanted row, in any order. Ids count from its first row.

    They include the best token (the lowest id on a tie) and every token whose logit is above
    `floor`. A backend may return more or fewer than asked; an unused place has the logit -inf.
    """

    ids: Ints  # [wanted, n]
    logits: Floats  # [wanted, n]
    floor: Floats  # [wanted]
    # [wanted]: log(sum(exp(logit / temperature))) over the choosable tokens. Not finite if a logit
    # is NaN. With Step.candidates == 1 that is all it has to tell, and any finite value will do.
    log_sum: Floats
