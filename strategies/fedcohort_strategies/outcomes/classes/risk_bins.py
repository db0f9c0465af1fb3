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
    """[output, cell - 1] risks, evenly spaced in log-odds on either side of the threshold."""
    middle, half = log_odds(thresholds), CURVE_CELLS // 2
    below = np.linspace(np.minimum(centre - _REACH * spread, middle), middle, half, axis=1)
    above = np.linspace(middle, np.maximum(centre + _REACH * spread, middle), half, axis=1)
    risks = blur(risk(np.hstack([below, above[:, 1:]])[..., None])[..., 0], 4)
    risks = np.minimum(risks, _HIGHEST_CUT)
    risks[:, half - 1] = thresholds
    return np.sort(risks)


def count_halves(problems: list[OneVsRestScores], grid: Array) -> Array:
    """[output, negative or positive, half]: distinct patients, as `shared_bins` wants them."""
    counts = []
    for problem, edges in zip(problems, grid, strict=True):
        cell = edges.searchsorted(problem.risks, side="right")
        classes = (problem.truth == 0, problem.truth == 1)
        counts.append(
            [
                shared_bins.patients_in_halves(problem.patient[c], cell[c], CURVE_CELLS)
                for c in classes
            ]
        )
    return np.array(counts)


def cuts(grid: Array, enough: Array) -> Array:
    """[output, cell - 1], padded with infinity. enough: flags in the shape of `count_halves`."""
    return np.sort(np.where(shared_bins.cuts(enough.all(axis=1)), grid, np.inf))


def totals(problems: list[OneVsRestScores], cuts: Array) -> Array:
    """[output, rows or events or their risks added up, bin]"""
    sums = []
    for problem, edges in zip(problems, cuts, strict=True):
        place = edges.searchsorted(problem.risks, side="right")
        columns = np.ones(len(place)), problem.truth, problem.risks
        sums.append([np.bincount(place, column, CURVE_CELLS) for column in columns])
    return np.array(sums)


def curves(cuts: Array, bins: Array) -> dict[str, Array]:
    """One output's points. The last two are in each bin, and the others at each threshold."""
    thresholds = np.append(0, cuts[np.isfinite(cuts)])
    rows, events, risks = bins[:, : len(thresholds)]
    flagged, hits = rows[::-1].cumsum()[::-1], events[::-1].cumsum()[::-1]
    false_alarms, odds = flagged - hits, thresholds / (1 - thresholds)
    return {
        "thresholds": thresholds,
        "false_positive_rate": false_alarms / false_alarms[0],
        "roc": hits / hits[0],
        "recall": hits / hits[0],
        "precision_recall": hits / flagged,
        "net_benefit": (hits - false_alarms * odds) / flagged[0],
        "treat_all": (hits[0] - false_alarms[0] * odds) / flagged[0],
        "predicted": risks / rows,
        "observed": events / rows,
    }


def average_precision_bounds(bins: Array) -> tuple[float, float]:
    """The least and the most that one output's average precision can be, given its bins."""
    rows, events = np.rint(bins[:2, bins[0] > 0][:, ::-1]).astype(int)
    least = most = 0.0
    for size, hits, flagged, earlier in zip(
        rows, events, rows.cumsum() - rows, events.cumsum() - events, strict=True
    ):
        order = np.arange(1, hits + 1)
        least += ((earlier + order) / (flagged + size - hits + order)).sum()
        most += hits * (earlier + hits) / max(flagged + hits, 1)
    return least / events.sum(), most / events.sum()
