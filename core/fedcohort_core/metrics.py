"""Metrics as functions of tallies, and their intervals.

Each array has one value a problem: one replicate's test rows, for one class against the rest. With
two classes there is one problem a replicate. With more, a metric is the mean over the classes.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.study import Study

# Those that add up over sites. Rank sums, average precision and calibration join them later.
TALLIES = (
    *("rows", "positives", "correct", "hits", "false_alarms", "expected"),
    *("loss", "loss_squares", "brier", "brier_squares", "benefit", "benefit_squares"),
    *("score", "score_squares"),
)
Z = 1.959964
# Where a risk rounds to 0 or 1 in double precision. Sums of squares are in units of it.
MAX_LOGIT = 36.0

type Measured = tuple[Array, Array]
"""Each problem's value, and its variance over test sets of that size."""


def _auroc(t: Arrays) -> Measured:
    """Mann and Whitney's statistic, with Hanley and McNeil's variance as Newcombe amended it."""
    rows, positives = t["rows"], t["positives"]
    pairs = positives * (rows - positives)
    area = np.clip((t["rank_sum"] * rows - positives**2 / 2) / np.where(pairs, pairs, np.nan), 0, 1)
    a = _inside(area, np.minimum(positives, rows - positives))
    return area, a * (1 - a) * (1 + (rows / 2 - 1) * ((1 - a) / (2 - a) + a / (1 + a))) / pairs


def _auprc(t: Arrays) -> Measured:
    """Average precision, with the binomial variance of Boyd, Eng and Page (2013)."""
    return _proportion(t["precision_sum"], t["positives"])


def _f1(t: Arrays) -> Measured:
    overlap, variance = _proportion(t["hits"], t["positives"] + t["false_alarms"])
    return 2 * overlap / (1 + overlap), variance * 4 / (1 + overlap) ** 4


def _specificity(t: Arrays) -> Measured:
    negatives = t["rows"] - t["positives"]
    return _proportion(negatives - t["false_alarms"], negatives)


def _observed_over_expected(t: Arrays) -> Measured:
    share, variance = _proportion(t["positives"], t["rows"])
    expected = t["expected"] / t["rows"]
    return share / expected, variance / expected**2


def _mean_of(name: str, unit: float = 1) -> Callable[[Arrays], Measured]:
    def measure(t: Arrays) -> Measured:
        mean, squares = t[name] / t["rows"], t[f"{name}_squares"] * unit**2 / t["rows"]
        return mean, np.maximum(squares - mean**2, 0) / t["rows"]

    return measure


def _proportion(count: Array, total: Array) -> Measured:
    share = _inside(count / total, total)
    return count / total, share * (1 - share) / total


def _inside(share: Array, total: Array) -> Array:
    """A share of 0 or 1 would claim to have no variance."""
    return np.asarray((share * total + 0.5) / (total + 1))


def _given(name: str) -> Callable[[Arrays], Measured]:
    return lambda t: (t[name], t[f"{name}_variance"])


@dataclass(frozen=True)
class Metric:
    """
    scale: a "share" gets Wilson's interval, and a "positive" one symmetric in its logarithm.
    decimals: that a site discloses. None: it is a ratio of counts by class, and is `coarsen`ed.
    """

    title: str
    measure: Callable[[Arrays], Measured]
    scale: Literal["share", "positive", "any"] = "share"
    decimals: int | None = None

    def interval(self, value: float, error: float) -> tuple[float, float]:
        if self.scale == "any":
            return value - Z * error, value + Z * error
        if self.scale == "positive":
            ratio = math.exp(Z * min(error / value, 5)) if value else 1
            return value / ratio, value * ratio
        pull = Z**2 * error**2 / max(value * (1 - value), error, 1e-12)
        reach = math.sqrt(pull * max(value * (1 - value), 0) + pull**2 / 4)
        low, high = ((value + pull / 2 + side * reach) / (1 + pull) for side in (-1, 1))
        return min(max(low, 0), value), max(min(high, 1), value)


METRICS = {
    "auroc": Metric("AUROC", _auroc, decimals=3),
    "auprc": Metric("AUPRC", _auprc, decimals=3),
    "accuracy": Metric("Accuracy", lambda t: _proportion(t["correct"], t["rows"]), decimals=7),
    "sensitivity": Metric("Sensitivity", lambda t: _proportion(t["hits"], t["positives"])),
    "specificity": Metric("Specificity", _specificity),
    "precision": Metric(
        "Precision", lambda t: _proportion(t["hits"], t["hits"] + t["false_alarms"])
    ),
    "f1": Metric("F1", _f1),
    "log_loss": Metric("Log-loss", _mean_of("loss", MAX_LOGIT), "positive", 7),
    "brier": Metric("Brier score", _mean_of("brier"), "positive", 7),
    "calibration_slope": Metric("Calibration slope", _given("slope"), "any", 3),
    "calibration_intercept": Metric("Calibration intercept", _given("intercept"), "any", 3),
    "observed_expected": Metric("Observed / expected", _observed_over_expected, "positive"),
    "net_benefit": Metric("Net benefit", _mean_of("benefit", MAX_LOGIT), "any"),
}
BY_CLASS = {name: METRICS[name] for name in ("sensitivity", "specificity", "precision", "f1")}
GAINS = {
    "auroc": Metric("AUROC", _given("auroc"), "any", 4),
    "log_loss": Metric("Log-loss", _given("log_loss"), "any", 7),
}


def fewest_cases(tallies: Arrays) -> float:
    """The rows of the smaller class, added up over the problems."""
    return float(np.minimum(tallies["positives"], tallies["rows"] - tallies["positives"]).sum())


def has_small_cell(tallies: Arrays, min_cell: int) -> bool:
    """Whether the right or wrong predictions, or a cell of the confusion table, are few."""
    totals = {"correct": "rows", "hits": "positives", "false_alarms": "negatives"}
    sums = {name: tallies[name].sum() for name in ("rows", "positives", *totals)}
    sums["negatives"] = sums["rows"] - sums["positives"]
    cells = [n for part, whole in totals.items() for n in (sums[part], sums[whole] - sums[part])]
    return any(0.5 < cell < min_cell - 0.5 for cell in cells)


def with_rounded_counts(tallies: Arrays) -> Arrays:
    """With the counts of predictions to the nearest 5, so that no metric gives an exact one."""
    found, negatives = dict(tallies), tallies["rows"] - tallies["positives"]
    limits = {"correct": tallies["rows"], "hits": tallies["positives"], "false_alarms": negatives}
    factor = {}
    for name, limit in limits.items():
        total = tallies[name].sum()
        factor[name] = np.rint(total / 5) * 5 / max(total, 1)
        found[name] = np.minimum(tallies[name] * factor[name], limit)
    # Each is the hits, and the false alarms times a constant.
    for name, unit in (("benefit", 1), ("benefit_squares", MAX_LOGIT**2)):
        alarms = (tallies[name] - tallies["hits"] / unit) * factor["false_alarms"]
        found[name] = found["hits"] / unit + alarms
    return found


def summarise(
    study: Study, metrics: Mapping[str, Metric], tallies: Arrays, rows_a_patient: float
) -> Array:
    """[mean over the problems or its standard error, metric]; NaN where no problem defines it.

    The error is about new patients. Repeats reuse the same ones, so the variance falls only to
    that of testing each of them once (Nadeau and Bengio, 2003). A patient's rows count as one.
    """
    fraction, outputs = study.validation.test_fraction, study.outcome.outputs
    summary = np.full((2, len(metrics)), np.nan)
    for index, metric in enumerate(metrics.values()):
        with np.errstate(divide="ignore", invalid="ignore"):
            values, variances = metric.measure(tallies)
        if (defined := np.isfinite(values) & np.isfinite(variances)).any():
            reuse = fraction + (1 - fraction) / max(defined.sum() / outputs, 1)
            error = np.sqrt(variances[defined].mean() * reuse * rows_a_patient)
            summary[:, index] = values[defined].mean(), error
    return summary


type Estimates = dict[str, dict[str, float] | None]


def estimates(metrics: Mapping[str, Metric], summary: Array) -> Estimates:
    """A summary as {metric: {mean, low, high}}, with None where it is withheld or undefined."""
    found: Estimates = dict.fromkeys(metrics)
    for (name, metric), (value, error) in zip(metrics.items(), summary.T.tolist(), strict=False):
        if math.isfinite(value) and math.isfinite(error):
            low, high = metric.interval(value, float(f"{error:.2g}"))
            found[name] = {"mean": round(value, 7), "low": round(low, 7), "high": round(high, 7)}
    return found


def summaries(study: Study, tallies: Arrays, rows_a_patient: float, min_cell: int) -> Arrays:
    """One site's summary: "exact" for its steward, and "outgoing" for anyone else.

    With one test set even large counts are rounded, or the total less the sites that are shown
    would give the counts of one that is withheld.
    """
    exact = outgoing = summarise(study, METRICS, tallies, rows_a_patient)
    if len(tallies["rows"]) == study.outcome.outputs or has_small_cell(tallies, min_cell):
        outgoing = summarise(study, METRICS, with_rounded_counts(tallies), rows_a_patient)
    return {"exact": exact, "outgoing": outgoing}
