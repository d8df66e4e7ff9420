"""Cuts a step's rows into lanes, so that one lane's sums travel while the next is computed."""

from itertools import pairwise

from dllama.graph.step import Step

LANE_ROWS = 128  # fewer would no longer pay for unpacking the weights


def lane_rows(rows: int) -> list[slice]:
    count = max(rows // LANE_ROWS, 1)
    return [slice(*edge) for edge in pairwise(rows * lane // count for lane in range(count + 1))]


def part_of(step: Step, rows: slice) -> Step:
    sequences = step.sequences[rows]
    tables = slice(sequences[0], sequences[-1] + 1)
    kept = (rows.start <= step.wanted) & (step.wanted < rows.stop)
    return Step(
        step.positions[rows],
        sequences - sequences[0],
        step.pages[tables],
        step.window_pages[tables],
        step.wanted[kept] - rows.start,
        step.temperatures[kept],
        step.candidates,
    )
