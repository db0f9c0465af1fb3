"""Metrics as functions of tallies, and their intervals.

Each tally has one value for each output: one class against the rest. It is a mean over the splits,
so that nothing about a single split need leave a site. With more than two classes, a metric is the
mean over the classes.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal

import numpy as np

from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.results.results import Estimate, Estimates
from fedcohort_core.study.study import Study


class Family(IntEnum):
    """Results that rest on the same patients, and so are shown or withheld together.

    RANKING tells only a class's size. SCORES sums the scores of a class. ACCURACY counts the
    right predictions, and THRESHOLD the cells of the confusion table.
    """

    RANKING, SCORES, ACCURACY, THRESHOLD = range(4)


# The tallies that add up over sites. Pairs, average precision and calibration join them later.
TALLIES = {
    **dict.fromkeys(("rows", "positives", "expected", "score", "score_squares"), Family.RANKING),
    **dict.fromkeys(("loss", "loss_squares", "brier", "brier_squares"), Family.SCORES),
    "correct": Family.ACCURACY,
    **dict.fromkeys(("hits", "false_alarms", "benefit", "benefit_squares"), Family.THRESHOLD),
}
Z = 1.959964
# Where a risk rounds to 0 or 1 in double precision. Sums of squares are in units of it.
MAX_LOGIT = 36.0

type Measured = tuple[Array, Array]
"""Each problem's value, and its variance over test sets of that size."""


def _auroc(t: Arrays) -> Measured:
    """Mann and Whitney's statistic, with Hanley and McNeil's variance as Newcombe amended it."""
    rows, positives = t["rows"], t["positives"]
    pairs = positives * (rows - positives)
    area = t["ordered_pairs"] / t["pairs"]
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
    decimals: that a site discloses. family: the results with which it is shown or withheld.
    """

    title: str
    measure: Callable[[Arrays], Measured]
    scale: Literal["share", "positive", "any"] = "share"
    decimals: int = 3
    family: Family = Family.SCORES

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


def _accuracy(t: Arrays) -> Measured:
    return _proportion(t["correct"], t["rows"])


def _sensitivity(t: Arrays) -> Measured:
    return _proportion(t["hits"], t["positives"])


def _precision(t: Arrays) -> Measured:
    return _proportion(t["hits"], t["hits"] + t["false_alarms"])


METRICS = {
    "auroc": Metric("AUROC", _auroc, family=Family.RANKING),
    "auprc": Metric("AUPRC", _auprc),
    "accuracy": Metric("Accuracy", _accuracy, decimals=5, family=Family.ACCURACY),
    "sensitivity": Metric("Sensitivity", _sensitivity, family=Family.THRESHOLD),
    "specificity": Metric("Specificity", _specificity, family=Family.THRESHOLD),
    "precision": Metric("Precision", _precision, family=Family.THRESHOLD),
    "f1": Metric("F1", _f1, family=Family.THRESHOLD),
    "log_loss": Metric("Log-loss", _mean_of("loss", MAX_LOGIT), "positive", 5),
    "brier": Metric("Brier score", _mean_of("brier"), "positive", 5),
    "calibration_slope": Metric("Calibration slope", _given("slope"), "any"),
    "calibration_intercept": Metric("Calibration intercept", _given("intercept"), "any"),
    "observed_expected": Metric(
        "Observed / expected", _observed_over_expected, "positive", family=Family.RANKING
    ),
    "net_benefit": Metric(
        "Net benefit", _mean_of("benefit", MAX_LOGIT), "any", family=Family.THRESHOLD
    ),
}
BY_CLASS = {name: METRICS[name] for name in ("sensitivity", "specificity", "precision", "f1")}
GAINS = {
    "auroc": Metric("AUROC", _given("auroc"), "any", 4),
    "log_loss": Metric("Log-loss", _given("log_loss"), "any", 5),
}


def of_families(metrics: Mapping[str, Metric], families: Array) -> Array:
    """[metric]: the flag of each one's family. families: [family] flags."""
    return np.asarray(families[[metric.family for metric in metrics.values()]])


def summarise(
    study: Study, metrics: Mapping[str, Metric], tallies: Arrays, rows_a_patient: float, splits: int
) -> Array:
    """[mean over the outputs or its standard error, metric]; NaN where no output defines it.

    The error is about new patients. Repeats reuse the same ones, so the variance falls only to
    that of testing each of them once (Nadeau and Bengio, 2003). A patient's rows count as one.
    """
    fraction = study.validation.test_fraction
    reuse = fraction + (1 - fraction) / splits
    summary = np.full((2, len(metrics)), np.nan)
    # Among more than two classes, one that has no test row is no part of a mean.
    is_tested = tallies["positives"] > 0 if len(tallies["positives"]) > 1 else True
    for index, metric in enumerate(metrics.values()):
        with np.errstate(divide="ignore", invalid="ignore"):
            values, variances = metric.measure(tallies)
        if (defined := is_tested & np.isfinite(values) & np.isfinite(variances)).any():
            error = np.sqrt(variances[defined].mean() * reuse * rows_a_patient)
            summary[:, index] = values[defined].mean(), error
    return summary


def estimates(metrics: Mapping[str, Metric], summary: Array) -> Estimates:
    """Each metric of a summary with its interval, or None where it is withheld or undefined."""
    by_name: Estimates = dict.fromkeys(metrics)
    for (name, metric), (value, error) in zip(metrics.items(), summary.T.tolist(), strict=False):
        if math.isfinite(value) and math.isfinite(error):
            low, high = metric.interval(value, float(f"{error:.2g}"))
            by_name[name] = Estimate(mean=round(value, 7), low=round(low, 7), high=round(high, 7))
    return by_name


def threshold_tallies(hits: Any, false_alarms: Any, threshold: Any) -> dict[str, Any]:
    """The tallies of the family THRESHOLD, from the flagged rows with and without the outcome.

    Net benefit counts a false alarm as the threshold's odds of a hit (Vickers and Elkin, 2006).
    """
    odds = threshold / (1 - threshold)
    return {
        "hits": hits,
        "false_alarms": false_alarms,
        "benefit": hits - false_alarms * odds,
        "benefit_squares": (hits + false_alarms * odds**2) / MAX_LOGIT**2,
    }


def output_classes(study: Study) -> list[str]:
    """The class of each of a model's outputs."""
    return list(study.outcome.groups)[-study.outcome.outputs :]
