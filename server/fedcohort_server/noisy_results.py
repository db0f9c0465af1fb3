"""Results from noisy counts. This is all post-processing, so withholding reveals nothing more."""

from typing import Any

import numpy as np

from fedcohort_core import metrics
from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.dictionary import Number
from fedcohort_core.disclosure import blur
from fedcohort_core.metrics import METRICS
from fedcohort_core.network import log_odds
from fedcohort_core.study import Study
from fedcohort_server.results import whole
from fedcohort_server.table_results import level_names
from fedcohort_strategies.private.census import NoisyCells
from fedcohort_strategies.private.evaluate import Bands
from fedcohort_strategies.table_one import variables

FROM_COUNTS = (
    "auroc",
    "auprc",
    "accuracy",
    "sensitivity",
    "specificity",
    "precision",
    "f1",
    "net_benefit",
)
# Swamped: a metric with this much noise, or a count within so many deviations of zero.
MOST_NOISE, DEVIATIONS = 0.1, 2
_DRAWS = 200


def shown(counts: Array, noise: float) -> Array:
    return np.where(counts > DEVIATIONS * noise, np.rint(counts), np.nan)


def arm(study: Study, sites: list[str], found: Bands, noise: float) -> dict[str, Any]:
    """noise: on each count of one site, or of the total if it is shared."""
    total = _summary(study, found, found.patients.sum(axis=0), noise * len(found.patients) ** 0.5)
    own, within = np.full((len(sites), *total.shape), np.nan), np.full(total.shape, np.nan)
    if len(found.patients) == len(sites):
        own = np.array([_summary(study, found, counts, noise) for counts in found.patients])
        sizes = np.maximum(found.patients.sum(axis=(1, 2, 3, 4)), 0)[:, None] * np.isfinite(
            own[:, 0]
        )
        weighted = np.nan_to_num(own) * sizes[:, None]
        within = np.stack([weighted[:, 0].sum(axis=0), np.linalg.norm(weighted[:, 1], axis=0)])
        within /= np.where(sizes.any(axis=0), sizes.sum(axis=0), np.nan)
    return {
        "all": metrics.estimates(METRICS, total),
        "within": metrics.estimates(METRICS, within),
        "sites": {
            site: metrics.estimates(METRICS, one) for site, one in zip(sites, own, strict=True)
        },
    }


def _summary(study: Study, found: Bands, counts: Array, noise: float) -> Array:
    """[value or error, metric]. The error is that of one run, from sampling and from noise."""
    summary = np.full((2, len(METRICS)), np.nan)
    # Between equal edges, or beyond the last, there is noise and nobody.
    ends = np.pad(found.edges, ((0, 0), (0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
    real = (ends[..., 1:] > ends[..., :-1])[:, :, None]
    counts = counts * real
    if (
        counts.sum(axis=-1).mean(axis=0) <= DEVIATIONS * noise * real.sum(axis=-1).max() ** 0.5
    ).any():
        return summary
    draws = np.random.default_rng(0).normal(0, noise, (_DRAWS, *counts.shape[1:])) * real[0]
    with np.errstate(divide="ignore", invalid="ignore"):
        observed = _tallies(counts, ends[..., :-1], found.thresholds)
        redrawn = _tallies(counts[0] + draws, ends[:1, :, :-1], found.thresholds[:1])
        for index, (name, metric) in enumerate(METRICS.items()):
            if name in FROM_COUNTS and (name != "accuracy" or study.outcome.outputs == 1):
                value, variance = (
                    np.nansum(part) / np.sum(~np.isnan(part)) for part in metric.measure(observed)
                )
                spread = np.std(metric.measure(redrawn)[0].mean(axis=-1))
                # A noisy denominator can be zero.
                if spread <= MOST_NOISE and np.isfinite([value, variance]).all():
                    value = np.clip(value, 0, 1) if metric.scale == "share" else value
                    summary[:, index] = value, np.sqrt(max(variance, 0) + spread**2)
    return summary


def _tallies(counts: Array, lows: Array, thresholds: Array) -> Arrays:
    """counts: [replicate, output, class, band], which may be negative. lows: each band's edge."""
    negatives, positives = counts[..., 0, :], counts[..., 1, :]
    rows, flagged = negatives + positives, lows >= log_odds(thresholds)[..., None]
    hits, alarms = (positives * flagged).sum(axis=-1), (negatives * flagged).sum(axis=-1)
    odds = thresholds / (1 - thresholds)
    found, seen = (np.cumsum(part[..., ::-1], axis=-1)[..., ::-1] for part in (positives, rows))
    precision = np.clip((found - positives / 4) / np.maximum(seen - rows / 4, 1), 0, 1)
    return {
        "rows": rows.sum(axis=-1),
        "positives": positives.sum(axis=-1),
        "correct": np.where(lows >= 0, positives, negatives).sum(axis=-1),
        "hits": hits,
        "false_alarms": alarms,
        "benefit": hits - alarms * odds,
        "benefit_squares": (hits + alarms * odds**2) / metrics.MAX_LOGIT**2,
        "pairs": positives.sum(axis=-1) * negatives.sum(axis=-1),
        "ordered_pairs": (positives * (negatives.cumsum(axis=-1) - negatives / 2)).sum(axis=-1),
        "precision_sum": (precision * positives).sum(axis=-1),
    }


def table(study: Study, sites: list[str], found: NoisyCells, noise: float) -> dict[str, Any]:
    """Table 1 with no tests, and with quartiles interpolated within bands of the declared range."""
    names, features = [*study.features, study.outcome.column], list(study.features.values())
    noises, rows = [noise * len(sites) ** 0.5, *[noise] * len(sites)], {}
    levels, missing, bins = (
        np.concatenate([cells.sum(axis=0, keepdims=True), cells])
        for cells in (found.levels, found.missing, found.bins)
    )
    for index, at in variables(study):
        own: list[dict[str, Any]] = [{} for _ in noises]
        for place, (cell, sd) in enumerate(zip(own, noises, strict=True)):
            if isinstance(at, slice):
                counts = map(whole, shown(levels[place, at], sd))
                cell["levels"] = dict(zip(level_names(study, index), counts, strict=True))
            elif isinstance(feature := features[index], Number):
                cell["quartiles"] = _quartiles(bins[place, at], feature.range, sd)
            if index < len(features):
                cell["missing"] = whole(float(shown(missing[place, index], sd)))
        rows[names[index]] = {
            "all": own[0],
            "sites": dict(zip(sites, own[1:], strict=True)),
            "test": {},
        }
    return rows


def _quartiles(counts: Array, ends: list[float], noise: float) -> list[float] | None:
    if noise * len(counts) ** 0.5 > MOST_NOISE * counts.sum():
        return None
    below = np.maximum.accumulate(np.append(0, counts.cumsum() / counts.sum()))
    edges = np.linspace(ends[0], ends[1], len(below))
    return list(blur(np.interp([0.25, 0.5, 0.75], below, edges), 3).tolist())
