"""Features that alone nearly give the outcome, as one recorded after it would."""

import numpy as np

from fedcohort_core.arrays import Array

THRESHOLD = 0.9
_FEWEST_ROWS = 5


def strength(values: Array, outcome: Array, *, is_category: bool) -> float:
    """The feature's highest AUROC for one class against the rest, in either direction.

    values: [row]; NaN is missing. outcome: [row].
    """
    is_known = ~np.isnan(values)
    _, level, rows = np.unique(values[is_known], return_inverse=True, return_counts=True)
    areas = [0.5]
    for outcome_class in np.unique(outcome):
        events = np.bincount(level, outcome[is_known] == outcome_class, len(rows))
        if _FEWEST_ROWS <= events.sum() <= rows.sum() - _FEWEST_ROWS:
            rank = _rank_by_event_rate(rows, events) if is_category else np.arange(len(rows))
            positives = np.bincount(rank, events)
            negatives = np.bincount(rank, rows - events)
            area = _auroc(positives, negatives)
            areas += [area, 1 - area]
    return float(max(areas))


def _rank_by_event_rate(rows: Array, events: Array) -> Array:
    """An order for a category's levels, which have none of their own. All are [level]."""
    overall_rate = events.sum() / rows.sum()
    # A rare level would rank its own few patients perfectly.
    rate = np.where(rows < _FEWEST_ROWS, overall_rate, events / rows)
    _, rank = np.unique(rate, return_inverse=True)
    return rank


def _auroc(positives: Array, negatives: Array) -> float:
    """The share of pairs in the right order, a tie being half, from the rows at each rank."""
    negatives_below = negatives.cumsum() - negatives / 2
    ordered_pairs = positives @ negatives_below
    pairs = positives.sum() * negatives.sum()
    return float(ordered_pairs / pairs)
