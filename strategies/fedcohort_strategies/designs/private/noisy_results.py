"""Results from noisy counts. This is all post-processing, so withholding reveals nothing more."""

from typing import Any, NamedTuple

import numpy as np
from scipy.stats import truncnorm

from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.disclosure import blur
from fedcohort_core.study.dictionary import Number
from fedcohort_core.study.study import Study
from fedcohort_server.results import whole
from fedcohort_strategies.dense.network import log_odds
from fedcohort_strategies.designs.private.census import NoisyCells
from fedcohort_strategies.designs.private.evaluate import Bands
from fedcohort_strategies.outcomes.classes import metrics
from fedcohort_strategies.outcomes.classes.metrics import METRICS, Z
from fedcohort_strategies.prepare.table_one import variables
from fedcohort_strategies.prepare.table_results import level_names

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
_LEAST_SHARE_WITHIN = 0.75
_DRAWS = 400
_ONE_DEVIATION = 0.1587, 0.8413
# Pairs within a band are in the right order by about this share of the AUROC's excess over a half.
_ORDER_WITHIN_A_BAND = 0.4


class _Swamping(NamedTuple):
    """The most noise that a metric may have, and the fewest deviations of it in a class's size."""

    noise: float
    deviations: float


# The result on all rows is the study's answer, so it is shown even with a wide interval.
_AT_A_SITE, _ON_ALL_ROWS = _Swamping(MOST_NOISE, DEVIATIONS), _Swamping(0.25, 1)


def shown(counts: Array, noise: float) -> Array:
    return np.where(counts > DEVIATIONS * noise, np.rint(counts), np.nan)


def arm(study: Study, sites: list[str], found: Bands, noise: float) -> dict[str, Any]:
    """noise: on each count of one site, or of the total if it is shared."""
    total_noise = noise * len(found.patients) ** 0.5
    total = _summary(study, found, found.patients.sum(axis=0), total_noise, _ON_ALL_ROWS)
    own, within = np.full((len(sites), *total.shape), np.nan), np.full(total.shape, np.nan)
    if len(found.patients) == len(sites):
        own = np.array([_summary(study, found, own, noise, _AT_A_SITE) for own in found.patients])
        within = _within(own, np.maximum(found.patients.sum(axis=(1, 2, 3, 4)), 0))
    return {
        "all": _estimates(total),
        "within": _estimates(within),
        "sites": {site: _estimates(one) for site, one in zip(sites, own, strict=True)},
    }


def _within(own: Array, sizes: Array) -> Array:
    """own: [site, row of a summary, metric]. sizes: [site], noisy.

    A site is shown when its noise happens to be kind, so a mean of only a few would be biased.
    """
    weights = sizes[:, None] * np.isfinite(own[:, 0])
    covered = weights.sum(axis=0)
    weights /= np.where(covered > _LEAST_SHARE_WITHIN * sizes.sum(), covered, np.nan)
    weighted = np.nan_to_num(own) * weights[:, None]
    return np.vstack([weighted[:, 0].sum(axis=0), np.linalg.norm(weighted[:, 1:], axis=0)])


def _estimates(summary: Array) -> metrics.Estimates:
    """Noise can carry a share past 1, and cutting it off there would claim a perfect result.

    So a share is the mean of the true one given the noisy one, if any from 0 to 1 was as likely
    before. Its interval is wide enough to hold the noisy one's too.
    """
    (values, errors, noises), is_share = summary, [m.scale == "share" for m in METRICS.values()]
    inside = truncnorm.mean(-values / noises, (1 - values) / noises, loc=values, scale=noises)
    estimates = metrics.estimates(METRICS, np.stack([np.where(is_share, inside, values), errors]))
    for (name, estimate), value, error in zip(estimates.items(), values, errors, strict=True):
        if estimate and METRICS[name].scale == "share":
            low, high = np.clip([value - Z * error, value + Z * error], 0, 1).round(7).tolist()
            estimate |= {"low": min(estimate["low"], low), "high": max(estimate["high"], high)}
    return estimates


def _summary(study: Study, found: Bands, counts: Array, noise: float, limit: _Swamping) -> Array:
    """[value, its error or its noise, metric]. The error is one run's, from sampling and noise."""
    summary = np.full((3, len(METRICS)), np.nan)
    # Between equal edges, or beyond the last, there is noise and nobody.
    ends = np.pad(found.edges, ((0, 0), (0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
    real = (ends[..., 1:] > ends[..., :-1])[:, :, None]
    counts = counts * real
    sizes, size_noise = counts.sum(axis=-1).mean(axis=0), noise * real.sum(axis=-1).max() ** 0.5
    if (sizes <= limit.deviations * size_noise).any():
        return summary
    draws = np.random.default_rng(0).normal(0, noise, (_DRAWS, *counts.shape[1:])) * real[0]
    with np.errstate(divide="ignore", invalid="ignore"):
        observed = _tallies(counts, ends[..., :-1], found.thresholds)
        redrawn = _tallies(counts[0] + draws, ends[:1, :, :-1], found.thresholds[:1])
        for index, (name, metric) in enumerate(METRICS.items()):
            if name not in FROM_COUNTS or (name == "accuracy" and study.outcome.outputs > 1):
                continue
            value, variance = map(_mean_of_known, metric.measure(observed))
            # A noisy denominator can be near zero, so the tails say little about the spread.
            low, high = np.quantile(metric.measure(redrawn)[0].mean(axis=-1), _ONE_DEVIATION)
            spread = (high - low) / 2
            if not (0 < spread <= limit.noise and np.isfinite([value, variance]).all()):
                continue
            if name == "auroc":
                unseen = _unseen_order(observed, value)
                value, variance = value + unseen, max(variance, 0) + (unseen / 2) ** 2
            error = np.sqrt(max(variance, 0) + spread**2)
            summary[:, index] = value, error, spread / len(counts) ** 0.5
    return summary


def _mean_of_known(values: Array) -> float:
    return float(np.nansum(values) / np.sum(~np.isnan(values)))


def _unseen_order(tallies: Arrays, area: float) -> float:
    """About what the AUROC loses when the pairs within a band count as ties."""
    tied = np.clip(_mean_of_known(tallies["tied_pairs"] / tallies["pairs"]), 0, 1)
    return float(tied * _ORDER_WITHIN_A_BAND * np.clip(area - 0.5, -0.5, 0.5))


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
        "tied_pairs": (positives * negatives).sum(axis=-1),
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
