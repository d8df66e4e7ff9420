"""Joins the answers of shards that each hold a part of the vocabulary."""

from collections.abc import Sequence

import numpy as np

from dllama.graph.step import Candidates


def join_candidates(parts: Sequence[tuple[int, Candidates]]) -> Candidates:
    """Each part comes with the id of its first row."""
    if len(parts) == 1:
        first, found = parts[0]
        return Candidates(found.ids + np.int32(first), *found[1:]) if first else found
    with np.errstate(invalid="ignore"):  # a NaN travels on, for the engine to report
        return Candidates(
            np.concatenate([f.ids + np.int32(first) if first else f.ids for first, f in parts], 1),
            np.concatenate([found.logits for _, found in parts], 1),
            np.maximum.reduce([found.floor for _, found in parts]),
            np.logaddexp.reduce([found.log_sum for _, found in parts]),
        )
