"""Joins the answers of shards that each hold a part of the vocabulary."""

from collections.abc import Sequence

import numpy as np

from dllama.graph.step import Candidates


def join_candidates(parts: Sequence[tuple[int, Candidates]]) -> Candidates:
    """Each part comes with the id of its first row."""
    shifted = [f._replace(ids=f.ids + np.int32(first)) if first else f for first, f in parts]
    if len(shifted) == 1:
        return shifted[0]
    ids, logits, floors, log_sums = zip(*shifted, strict=True)
    with np.errstate(invalid="ignore"):  # a NaN travels on, for the engine to report
        return Candidates(
            np.concatenate(ids, 1),
            np.concatenate(logits, 1),
            np.maximum.reduce(floors),
            np.logaddexp.reduce(log_sums),
        )
