"""What follows from the order of scores: pairs in the right order, and average precision."""

from typing import NamedTuple

import numpy as np

from fedcohort_core.arrays import Array


class RankTally(NamedTuple):
    """
    pairs: of a positive and a negative row. ordered_pairs: those in the right order; a tie is half.
    precision_sum: the precision at each positive row's score, added up.
    """

    pairs: float
    ordered_pairs: float
    precision_sum: float


def midranks(counts: Array) -> Array:
    """counts: [..., bin]. Returns the share of rows below each bin, plus half of its own."""
    total = np.maximum(counts.sum(axis=-1, keepdims=True), 1)
    return np.asarray((counts.cumsum(axis=-1) - counts / 2) / total)


def tied(scores: Array, truth: Array) -> tuple[Array, Array, Array]:
    """For each distinct score, ascending, its rows and its events; and [row] which it has."""
    _, tie, rows = np.unique(scores, return_inverse=True, return_counts=True)
    return rows, np.bincount(tie, truth, len(rows)), tie


def placements(scores: Array, truth: Array) -> tuple[Array, Array]:
    """DeLong's: the share of the other class that each positive, and each negative, is right on."""
    rows, events, tie = tied(scores, truth)
    return midranks(rows - events)[tie[truth > 0]], 1 - midranks(events)[tie[truth == 0]]


def tally(scores: Array, truth: Array) -> RankTally:
    rows, events, _ = tied(scores, truth)
    others = rows - events
    precision = events[::-1].cumsum() / rows[::-1].cumsum()
    return RankTally(
        pairs=events.sum() * others.sum(),
        ordered_pairs=events @ (others.cumsum() - others / 2),
        precision_sum=events[::-1] @ precision,
    )
