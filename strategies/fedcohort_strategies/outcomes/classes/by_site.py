"""The two exchanges in which sites give their own results: as a weighted mean, and one by one."""

from collections.abc import Mapping

import numpy as np

from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.disclosure import blur, resting_on
from fedcohort_core.site.site import Site
from fedcohort_strategies.outcomes.classes.metrics import Metric, of_families
from fedcohort_strategies.outcomes.classes.requests import SiteResults, Within
from fedcohort_strategies.outcomes.classes.scores import TestRows

# A calibration slope can be any size. Beyond this a result says nothing, and could overflow a sum.
_ABSURD = 100.0


def answer(
    request: Within | SiteResults,
    site: Site,
    rows: TestRows,
    metrics: Mapping[str, Metric],
    summary: Array,
) -> Arrays:
    """Give the site's results in the clear, or its part of the mean within sites.

    summary: the site's [value or error, result].
    """
    if isinstance(request, SiteResults):
        value, error = published(metrics, summary)
        is_shown = request.allowed & of_families(metrics, rows.sound)
        return resting_on(site.memory["shows"]["fewest"] * is_shown, value=value, error=error)
    value, error = _sensible(summary)
    # In hundreds of rows, so that squares stay within the range of a secure sum.
    weight = rows.splits.tallies["rows"][0] / 100 * rows.in_within
    weight = weight * (request.allowed & np.isfinite(value))
    weighted_value = np.nan_to_num(value) * weight
    weighted_error = np.nan_to_num(error) * weight
    return {"weight": weight, "value": weighted_value, "variance": weighted_error**2}


def published(metrics: Mapping[str, Metric], summary: Array) -> Array:
    """A summary with no more digits than may leave in the clear."""
    values, errors = _sensible(summary)
    pairs = zip(values, metrics.values(), strict=True)
    rounded_values = [round(value, metric.decimals) for value, metric in pairs]
    return np.stack([rounded_values, blur(errors, digits=2)])


def _sensible(summary: Array) -> Array:
    return np.where((np.abs(summary) < _ABSURD).all(axis=0), summary, np.nan)


def within(answer: Arrays) -> Array:
    """The mean within sites, from the total of `Within`. Returns [value or error, result]."""
    weight = np.where(answer["weight"] > 0, answer["weight"], np.nan)
    return np.asarray(np.stack([answer["value"], np.sqrt(answer["variance"])]) / weight)


def sites(answer: Arrays) -> Array:
    """Each site's results, from its `SiteResults`. Returns [value or error, site, result]."""
    return np.stack([answer["value"], answer["error"]])
