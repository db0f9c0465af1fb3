"""Results from noisy counts. This is all post-processing, so withholding reveals nothing more."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.stats import truncnorm

from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.results.results import Estimates, Scopes
from fedcohort_core.study.study import Study
from fedcohort_strategies.designs.private.noise import DEVIATIONS, MOST_NOISE
from fedcohort_strategies.outcomes.classes import metrics
from fedcohort_strategies.outcomes.classes.loss import log_odds
from fedcohort_strategies.outcomes.classes.metrics import METRICS, Z

if TYPE_CHECKING:
    from fedcohort_strategies.designs.private.evaluate import Bands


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


def arm(study: Study, sites: list[str], found: Bands, noise: float) -> Scopes:
    """The federated arm's metrics. noise: on one site's count, or on the total if shared."""
    total_noise = noise * len(found.patients) ** 0.5
    total = _summary(study, found, found.patients.sum(axis=0), total_noise, _ON_ALL_ROWS)
    own, within = np.full((len(sites), *total.shape), np.nan), np.full(total.shape, np.nan)
    if len(found.patients) == len(sites):
        own = np.array([_summary(study, found, own, noise, _AT_A_SITE) for own in found.patients])
        within = _within(own, np.maximum(found.patients.sum(axis=(1, 2, 3, 4)), 0))
    return Scopes(
        all=_estimates(total),
        within=_estimates(within),
        sites={site: _estimates(one) for site, one in zip(sites, own, strict=True)},
    )


def _within(own: Array, sizes: Array) -> Array:
    """own: [site, row of a summary, metric]. sizes: [site], noisy.

    A site is shown when its noise happens to be kind, so a mean of only a few would be biased.
    """
    weights = sizes[:, None] * np.isfinite(own[:, 0])
    covered = weights.sum(axis=0)
    weights /= np.where(covered > _LEAST_SHARE_WITHIN * sizes.sum(), covered, np.nan)
    weighted = np.nan_to_num(own) * weights[:, None]
    return np.vstack([weighted[:, 0].sum(axis=0), np.linalg.norm(weighted[:, 1:], axis=0)])


def _estimates(summary: Array) -> Estimates:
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
            estimate.low = min(estimate.low, low)
            estimate.high = max(estimate.high, high)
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
    found, seen = (np.cumsum(part[..., ::-1], axis=-1)[..., ::-1] for part in (positives, rows))
    precision = np.clip((found - positives / 4) / np.maximum(seen - rows / 4, 1), 0, 1)
    return {
        "rows": rows.sum(axis=-1),
        "positives": positives.sum(axis=-1),
        "correct": np.where(lows >= 0, positives, negatives).sum(axis=-1),
        **metrics.threshold_tallies(hits, alarms, thresholds),
        "pairs": positives.sum(axis=-1) * negatives.sum(axis=-1),
        "ordered_pairs": (positives * (negatives.cumsum(axis=-1) - negatives / 2)).sum(axis=-1),
        "tied_pairs": (positives * negatives).sum(axis=-1),
        "precision_sum": (precision * positives).sum(axis=-1),
    }
