"""Test rows in bins of risk, each with `min_cell` patients of either class, for the curves.

A curve has a point at each cut between two bins, where it is exact, and no other. The threshold is
the first cut to be tried, so that the confusion table and a curve never differ by a few patients.
"""

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.disclosure import blur
from fedcohort_core.site import shared_bins
from fedcohort_strategies.outcomes.classes.loss import log_odds, risk
from fedcohort_strategies.outcomes.classes.problems import OneVsRestScores
from fedcohort_strategies.outcomes.classes.requests import CURVE_CELLS

# The grid reaches so many standard deviations from the mean score.
_REACH = 3.5
# Net benefit is undefined at a threshold of 1.
_HIGHEST_CUT = 0.9999
# Average precision is given as a number only if the bins fix it to within this much.
PRECISION_TOLERANCE = 0.005


def grid(centre: Array, spread: Array, thresholds: Array) -> Array:
    """The risks at which a cut may fall, evenly spaced in log-odds on each side of the threshold.

    centre, spread: [output], of the scores. Returns [output, cell - 1].
    """
    middle = log_odds(thresholds)
    lowest = np.minimum(centre - _REACH * spread, middle)
    highest = np.maximum(centre + _REACH * spread, middle)
    points_a_side = CURVE_CELLS // 2
    below = np.linspace(lowest, middle, points_a_side, axis=1)
    above = np.linspace(middle, highest, points_a_side, axis=1)
    scores = np.hstack([below, above[:, 1:]])
    risks = risk(scores[..., None])[..., 0]
    risks = np.minimum(blur(risks, digits=4), _HIGHEST_CUT)
    risks[:, points_a_side - 1] = thresholds
    return np.sort(risks)


def count_halves(problems: list[OneVsRestScores], grid: Array) -> Array:
    """Count the distinct patients of either class in each of the grid's halves (`shared_bins`).

    Returns [output, negative or positive, half].
    """
    counts = []
    for problem, edges in zip(problems, grid, strict=True):
        cell = edges.searchsorted(problem.risks, side="right")
        by_class = [
            shared_bins.patients_in_halves(problem.patient[in_class], cell[in_class], CURVE_CELLS)
            for in_class in (problem.truth == 0, problem.truth == 1)
        ]
        counts.append(by_class)
    return np.array(counts)


def cuts(grid: Array, enough: Array) -> Array:
    """The risks of the grid at which to cut, so that every bin has enough of both classes.

    enough: flags in the shape of `count_halves`. Returns [output, cell - 1], padded with infinity.
    """
    is_cut = shared_bins.cuts(enough.all(axis=1))
    return np.sort(np.where(is_cut, grid, np.inf))


def totals(problems: list[OneVsRestScores], cuts: Array) -> Array:
    """Add up the rows, the events and the risks in each bin. Returns [output, those three, bin]."""
    sums = []
    for problem, edges in zip(problems, cuts, strict=True):
        risk_bin = edges.searchsorted(problem.risks, side="right")
        rows = np.bincount(risk_bin, np.ones(len(risk_bin)), CURVE_CELLS)
        events = np.bincount(risk_bin, problem.truth, CURVE_CELLS)
        risk_sums = np.bincount(risk_bin, problem.risks, CURVE_CELLS)
        sums.append([rows, events, risk_sums])
    return np.array(sums)


def curves(cuts: Array, bins: Array) -> dict[str, Array]:
    """The points of one output's ROC, precision-recall, decision and calibration curves.

    "predicted" and "observed" are in each bin, and the others at each threshold. Net benefit is
    that of Vickers and Elkin (2006). bins: the output's `totals`.
    """
    thresholds = np.append(0, cuts[np.isfinite(cuts)])
    rows, events, risk_sums = bins[:, : len(thresholds)]
    flagged = _at_or_above(rows)
    true_positives = _at_or_above(events)
    false_positives = flagged - true_positives
    # The first threshold, 0, flags every row.
    all_rows = flagged[0]
    positives = true_positives[0]
    negatives = false_positives[0]
    odds = thresholds / (1 - thresholds)
    return {
        "thresholds": thresholds,
        "false_positive_rate": false_positives / negatives,
        "roc": true_positives / positives,
        "recall": true_positives / positives,
        "precision_recall": true_positives / flagged,
        "net_benefit": (true_positives - false_positives * odds) / all_rows,
        "treat_all": (positives - negatives * odds) / all_rows,
        "predicted": risk_sums / rows,
        "observed": events / rows,
    }


def average_precision_bounds(bins: Array) -> tuple[float, float]:
    """The least and the most that one output's average precision can be, given its `totals`.

    It is least if each bin's events come one by one after its other rows, and most if they come
    first, all tied.
    """
    is_occupied = bins[0] > 0
    highest_risk_first = bins[:2, is_occupied][:, ::-1]
    rows, events = np.rint(highest_risk_first).astype(int)
    least = most = 0.0
    rows_above = events_above = 0
    for bin_rows, bin_events in zip(rows, events, strict=True):
        events_so_far = np.arange(1, bin_events + 1)
        rows_before_events = rows_above + bin_rows - bin_events
        precisions = (events_above + events_so_far) / (rows_before_events + events_so_far)
        least += precisions.sum()
        most += bin_events * (events_above + bin_events) / max(rows_above + bin_events, 1)
        rows_above += bin_rows
        events_above += bin_events
    return least / events.sum(), most / events.sum()


def _at_or_above(counts: Array) -> Array:
    return counts[::-1].cumsum()[::-1]
