"""Metrics as functions of tallies, and their intervals.

Each tally has one value for each output: one class against the rest. It is a mean over the splits,
so that nothing about a single split need leave a site. With more than two classes, a metric is the
mean over the classes.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import numpy as np

from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.results.results import Estimate, Estimates
from fedcohort_core.study.study import Study


class Family(IntEnum):
    """Results that rest on the same patients, and so are shown or withheld together.

    RANKING tells only a class's size. SCORES sums the scores of a class. ACCURACY counts the
    right predictions, and THRESHOLD the cells of the confusion table.
    """

    RANKING = 0
    SCORES = 1
    ACCURACY = 2
    THRESHOLD = 3


# The tallies that add up over sites. Pairs, average precision and calibration join them later.
TALLIES = {
    **dict.fromkeys(("rows", "positives", "expected", "score", "score_squares"), Family.RANKING),
    **dict.fromkeys(("loss", "loss_squares", "brier", "brier_squares"), Family.SCORES),
    "correct": Family.ACCURACY,
    **dict.fromkeys(("hits", "false_alarms", "benefit", "benefit_squares"), Family.THRESHOLD),
}
# A 95% interval reaches so many standard errors to each side.
Z = 1.959964
# Where a risk rounds to 0 or 1 in double precision. Sums of squares are in units of it.
MAX_LOGIT = 36.0


class Measured(NamedTuple):
    """A metric's value for each output, and its variance over test sets of that size."""

    value: Array
    variance: Array


def _auroc(tallies: Arrays) -> Measured:
    """Mann and Whitney's statistic: the share of pairs in which the positive row scores higher.

    The variance is Hanley and McNeil's (1982) as Newcombe (2006) amended it, with the mean of the
    two classes' sizes in place of each.
    """
    area = tallies["ordered_pairs"] / tallies["pairs"]
    positives = tallies["positives"]
    negatives = tallies["rows"] - positives
    pairs = positives * negatives
    mean_class_size = tallies["rows"] / 2
    smoothed_area = _smoothed(area, np.minimum(positives, negatives))
    variance_of_one_pair = smoothed_area * (1 - smoothed_area)
    # Two pairs are correlated if they share their negative row, or their positive one.
    correlation_by_negative = (1 - smoothed_area) / (2 - smoothed_area)
    correlation_by_positive = smoothed_area / (1 + smoothed_area)
    inflation = 1 + (mean_class_size - 1) * (correlation_by_negative + correlation_by_positive)
    return Measured(area, variance_of_one_pair * inflation / pairs)


def _auprc(tallies: Arrays) -> Measured:
    """Average precision, with the binomial variance of Boyd, Eng and Page (2013)."""
    return _proportion(tallies["precision_sum"], tallies["positives"])


def _accuracy(tallies: Arrays) -> Measured:
    return _proportion(tallies["correct"], tallies["rows"])


def _sensitivity(tallies: Arrays) -> Measured:
    return _proportion(tallies["hits"], tallies["positives"])


def _specificity(tallies: Arrays) -> Measured:
    negatives = tallies["rows"] - tallies["positives"]
    true_negatives = negatives - tallies["false_alarms"]
    return _proportion(true_negatives, negatives)


def _precision(tallies: Arrays) -> Measured:
    flagged = tallies["hits"] + tallies["false_alarms"]
    return _proportion(tallies["hits"], flagged)


def _f1(tallies: Arrays) -> Measured:
    """F1 as a function of Jaccard's index, a proportion, with its variance by the delta method."""
    positive_or_flagged = tallies["positives"] + tallies["false_alarms"]
    jaccard, jaccard_variance = _proportion(tallies["hits"], positive_or_flagged)
    f1 = 2 * jaccard / (1 + jaccard)
    # The derivative of F1 in Jaccard's index is 2 / (1 + jaccard)^2.
    variance = jaccard_variance * 4 / (1 + jaccard) ** 4
    return Measured(f1, variance)


def _observed_over_expected(tallies: Arrays) -> Measured:
    """The events over the sum of the risks. The variance takes the risks as fixed."""
    observed = _proportion(tallies["positives"], tallies["rows"])
    expected = tallies["expected"] / tallies["rows"]
    return Measured(observed.value / expected, observed.variance / expected**2)


def _mean_of(name: str, unit: float = 1) -> Callable[[Arrays], Measured]:
    """Measure the mean of a tally over the rows. unit: in which its squares were tallied."""

    def measure(tallies: Arrays) -> Measured:
        rows = tallies["rows"]
        mean = tallies[name] / rows
        mean_square = tallies[f"{name}_squares"] * unit**2 / rows
        variance_of_one_row = np.maximum(mean_square - mean**2, 0)
        return Measured(mean, variance_of_one_row / rows)

    return measure


def _proportion(count: Array, total: Array) -> Measured:
    """A share, with its binomial variance."""
    share = count / total
    smoothed_share = _smoothed(share, total)
    return Measured(share, smoothed_share * (1 - smoothed_share) / total)


def _smoothed(share: Array, total: Array) -> Array:
    """Add half a row to each side, since a share of 0 or 1 would claim to have no variance."""
    return np.asarray((share * total + 0.5) / (total + 1))


def _given(name: str) -> Callable[[Arrays], Measured]:
    """Measure a metric whose value and variance are among the tallies already."""
    return lambda tallies: Measured(tallies[name], tallies[f"{name}_variance"])


@dataclass(frozen=True)
class Metric:
    """One measure of how well a model predicts, and how it is shown.

    scale: a "share" gets Wilson's interval, and a "positive" one symmetric in its logarithm.
    decimals: that a site discloses. family: the results with which it is shown or withheld.
    """

    title: str
    measure: Callable[[Arrays], Measured]
    scale: Literal["share", "positive", "any"] = "share"
    decimals: int = 3
    family: Family = Family.SCORES

    def interval(self, value: float, error: float) -> tuple[float, float]:
        """The 95% interval about a value with that standard error."""
        if self.scale == "share":
            return _wilson_interval(value, error)
        if self.scale == "positive":
            ratio = math.exp(Z * min(error / value, 5)) if value else 1
            return value / ratio, value * ratio
        return value - Z * error, value + Z * error


def _wilson_interval(share: float, error: float) -> tuple[float, float]:
    """Wilson's (1927) score interval, for the n rows that would give a share that error."""
    variance_of_one_row = share * (1 - share)
    z_squared_over_n = Z**2 * error**2 / max(variance_of_one_row, error, 1e-12)
    centre = share + z_squared_over_n / 2
    reach = math.sqrt(z_squared_over_n * max(variance_of_one_row, 0) + z_squared_over_n**2 / 4)
    low = (centre - reach) / (1 + z_squared_over_n)
    high = (centre + reach) / (1 + z_squared_over_n)
    return min(max(low, 0), share), max(min(high, 1), share)


METRICS = {
    "auroc": Metric("AUROC", _auroc, family=Family.RANKING),
    "auprc": Metric("AUPRC", _auprc),
    "accuracy": Metric("Accuracy", _accuracy, decimals=5, family=Family.ACCURACY),
    "sensitivity": Metric("Sensitivity", _sensitivity, family=Family.THRESHOLD),
    "specificity": Metric("Specificity", _specificity, family=Family.THRESHOLD),
    "precision": Metric("Precision", _precision, family=Family.THRESHOLD),
    "f1": Metric("F1", _f1, family=Family.THRESHOLD),
    "log_loss": Metric("Log-loss", _mean_of("loss", MAX_LOGIT), "positive", decimals=5),
    "brier": Metric("Brier score", _mean_of("brier"), "positive", decimals=5),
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
    "auroc": Metric("AUROC", _given("auroc"), "any", decimals=4),
    "log_loss": Metric("Log-loss", _given("log_loss"), "any", decimals=5),
}


def of_families(metrics: Mapping[str, Metric], families: Array) -> Array:
    """Give each metric the flag of its family. families: [family] flags. Returns [metric]."""
    return np.asarray(families[[metric.family for metric in metrics.values()]])


def summarise(
    study: Study, metrics: Mapping[str, Metric], tallies: Arrays, rows_a_patient: float, splits: int
) -> Array:
    """Work out each metric's mean over the outputs, and its standard error.

    The error is about new patients. Repeats reuse the same ones, so the variance falls only to
    that of testing each of them once (Nadeau and Bengio, 2003). A patient's rows count as one.

    Returns [value or error, metric], with NaN where no output defines the metric.
    """
    test_fraction = study.validation.test_fraction
    share_of_one_split = test_fraction + (1 - test_fraction) / splits
    summary = np.full((2, len(metrics)), np.nan)
    # Among more than two classes, one that has no test row is no part of a mean.
    is_tested = tallies["positives"] > 0 if len(tallies["positives"]) > 1 else True
    for index, metric in enumerate(metrics.values()):
        with np.errstate(divide="ignore", invalid="ignore"):
            values, variances = metric.measure(tallies)
        is_defined = is_tested & np.isfinite(values) & np.isfinite(variances)
        if is_defined.any():
            variance_of_one_split = variances[is_defined].mean()
            variance = variance_of_one_split * share_of_one_split * rows_a_patient
            summary[:, index] = values[is_defined].mean(), np.sqrt(variance)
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
