"""A tested arm's totals, as the results publish them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.results.results import Curves, Scopes
from fedcohort_core.study.study import Study
from fedcohort_strategies.outcomes.classes import metrics, risk_bins
from fedcohort_strategies.outcomes.classes.metrics import Metric, output_classes


def by_site(
    table: Mapping[str, Metric], within: Array, at_sites: Array, sites: list[str]
) -> Scopes:
    """The metrics within sites and at each.

    within: [value or error, metric]. at_sites: [value or error, site, metric].
    """
    site_estimates = {
        site: metrics.estimates(table, at_sites[:, place]) for place, site in enumerate(sites)
    }
    return Scopes(within=metrics.estimates(table, within), sites=site_estimates)


def thresholds(study: Study, risks: Array) -> dict[str, float]:
    """The risk from which a patient is flagged, by class. risks: [output]."""
    return dict(zip(output_classes(study), risks.tolist(), strict=True))


def curves(study: Study, cuts: Array, bins: Array) -> dict[str, Curves]:
    """The curves of each class that has test rows, from its `risk_bins`."""
    by_class = {}
    for name, class_cuts, class_bins in zip(output_classes(study), cuts, bins, strict=False):
        _, events, _ = class_bins
        if not events.any():
            continue
        points = risk_bins.curves(class_cuts, class_bins)
        least, most = risk_bins.average_precision_bounds(class_bins)
        lines = {key: to_three_decimals(line) for key, line in points.items()}
        lines["thresholds"] = points["thresholds"].tolist()
        lines["auprc_between"] = [math.floor(least * 1000) / 1000, math.ceil(most * 1000) / 1000]
        by_class[name] = Curves.model_validate(lines)
    return by_class


def to_three_decimals(values: Array) -> list[Any]:
    """The points of a line, with None for those that are undefined."""
    return [None if math.isnan(value) else round(value, 3) for value in values.tolist()]


def cautions(federated: Scopes, prevalence: Array | None) -> list[str]:
    """What a reader should know of the federated arm's results.

    prevalence: [class] among the training rows, or None if the model was trained elsewhere.
    """
    if not (loss := federated.all["log_loss"]):
        return ["Its results on all rows are withheld: a class has too few test patients."]
    if prevalence is None:
        return []
    log_prevalence: Array = np.log(np.maximum(prevalence, 1e-12))
    loss_of_one_risk_for_all = -(prevalence * log_prevalence).sum()
    if loss.low > loss_of_one_risk_for_all:
        return [
            "Its log-loss is worse than that of giving every patient the same risk. It has "
            "overfitted, or its weights diverged: try a lower learning_rate or a higher l2."
        ]
    return []
