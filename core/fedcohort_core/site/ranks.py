"""What follows from the order of scores: pairs in the right order, and average precision."""

from typing import NamedTuple

import numpy as np

from fedcohort_core.arrays import Array


class RankTally(NamedTuple):
    """The sums from which AUROC and average precision are worked out.

    pairs: of a positive and a negative row. ordered_pairs: those in the right order; a tie is half.
    precision_sum: the precision at each positive row's score, added up.
    """

    pairs: float
    ordered_pairs: float
    precision_sum: float


def midranks(counts: Array) -> Array:
    """The share of rows below each bin, plus half of the bin's own. counts: [..., bin]."""
    total = np.maximum(counts.sum(axis=-1, keepdims=True), 1)
    rows_below = counts.cumsum(axis=-1) - counts / 2
    return np.asarray(rows_below / total)


def tied(scores: Array, truth: Array) -> tuple[Array, Array, Array]:
    """Group the rows by their distinct scores, in ascending order.

    Returns [score] the rows, [score] the events, and [row] which of the scores each has.
    """
    _, rank, rows = np.unique(scores, return_inverse=True, return_counts=True)
    events = np.bincount(rank, truth, len(rows))
    return rows, events, rank


def placements(scores: Array, truth: Array) -> tuple[Array, Array]:
    """The share of the other class against which each row is in the right order.

    Returns the positive rows' shares and the negative rows' (DeLong et al., 1988).
    """
    rows, events, rank = tied(scores, truth)
    negatives_below = midranks(rows - events)
    positives_above = 1 - midranks(events)
    return negatives_below[rank[truth > 0]], positives_above[rank[truth == 0]]


def tally(scores: Array, truth: Array) -> RankTally:
    """Count the pairs and add up the precisions of one set of rows. scores, truth: [row]."""
    rows, events, _ = tied(scores, truth)
    negatives = rows - events
    negatives_below = negatives.cumsum() - negatives / 2
    events_from_top = events[::-1]
    precision = events_from_top.cumsum() / rows[::-1].cumsum()
    return RankTally(
        pairs=events.sum() * negatives.sum(),
        ordered_pairs=events @ negatives_below,
        precision_sum=events_from_top @ precision,
    )
