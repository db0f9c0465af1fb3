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
# The quantiles of a normal variable at one standard deviation either side of its mean.
_ONE_DEVIATION = 0.1587, 0.8413
# Pairs within a band are in the right order by about this share of the AUROC's excess over a half.
_ORDER_WITHIN_A_BAND = 0.4


class _Swamping(NamedTuple):
    """The most noise that a metric may have, and the fewest deviations of it in a class's size."""

    noise: float
    deviations: float


# The result on all rows is the study's answer, so it is shown even with a wide interval.
_ON_ALL_ROWS = _Swamping(noise=0.25, deviations=1)
_AT_A_SITE = _Swamping(noise=MOST_NOISE, deviations=DEVIATIONS)


def arm(study: Study, sites: list[str], bands: Bands, noise: float) -> Scopes:
    """The federated arm's metrics on all rows, within sites and at each.

    noise: on one site's count, or on the total if it is shared.
    """
    total_noise = noise * len(bands.patients) ** 0.5
    on_all_rows = _summary(study, bands, bands.patients.sum(axis=0), total_noise, _ON_ALL_ROWS)
    by_site = np.full((len(sites), *on_all_rows.shape), np.nan)
    within = np.full(on_all_rows.shape, np.nan)
    if len(bands.patients) == len(sites):
        by_site = np.array(
            [_summary(study, bands, counts, noise, _AT_A_SITE) for counts in bands.patients]
        )
        site_sizes: Array = bands.patients.sum(axis=(1, 2, 3, 4))
        within = _within(by_site, np.maximum(site_sizes, 0))
    return Scopes(
        all=_estimates(on_all_rows),
        within=_estimates(within),
        sites={site: _estimates(summary) for site, summary in zip(sites, by_site, strict=True)},
    )


def _within(by_site: Array, sizes: Array) -> Array:
    """The mean of the sites' summaries by their sizes, if enough of the sites are shown.

    A site is shown when its noise happens to be kind, so a mean of only a few would be biased.

    by_site: [site, row of a summary, metric]. sizes: [site], noisy.
    """
    weights = sizes[:, None] * np.isfinite(by_site[:, 0])
    covered = weights.sum(axis=0)
    weights /= np.where(covered > _LEAST_SHARE_WITHIN * sizes.sum(), covered, np.nan)
    weighted = np.nan_to_num(by_site) * weights[:, None]
    values: Array = weighted[:, 0].sum(axis=0)
    errors_and_noises: Array = np.linalg.norm(weighted[:, 1:], axis=0)
    return np.vstack([values, errors_and_noises])


def _estimates(summary: Array) -> Estimates:
    """A summary's metrics with their intervals, and with every share between 0 and 1.

    Noise can carry a share past 1, and cutting it off there would claim a perfect result. So a
    share is the mean of the true one given the noisy one, if any from 0 to 1 was as likely before.
    Its interval is wide enough to hold the noisy one's too.
    """
    values, errors, noises = summary
    is_share = [metric.scale == "share" for metric in METRICS.values()]
    posterior_mean = truncnorm.mean(
        -values / noises, (1 - values) / noises, loc=values, scale=noises
    )
    means: Array = np.where(is_share, posterior_mean, values)
    estimates = metrics.estimates(METRICS, np.stack([means, errors]))
    for (name, estimate), value, error in zip(estimates.items(), values, errors, strict=True):
        if estimate and METRICS[name].scale == "share":
            low, high = np.clip([value - Z * error, value + Z * error], 0, 1).round(7).tolist()
            estimate.low = min(estimate.low, low)
            estimate.high = max(estimate.high, high)
    return estimates


def _summary(study: Study, bands: Bands, counts: Array, noise: float, limit: _Swamping) -> Array:
    """The metrics of one noisy histogram, as [value, its error or its noise, metric].

    The error is one run's, from sampling and noise. A metric that the noise swamps is NaN.
    """
    summary = np.full((3, len(METRICS)), np.nan)
    # Between equal edges, or beyond the last, there is noise and nobody.
    band_ends = np.pad(bands.edges, ((0, 0), (0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
    is_real_band = (band_ends[..., 1:] > band_ends[..., :-1])[:, :, None]
    counts = counts * is_real_band
    class_sizes = counts.sum(axis=-1).mean(axis=0)
    size_noise = noise * is_real_band.sum(axis=-1).max() ** 0.5
    if (class_sizes <= limit.deviations * size_noise).any():
        return summary
    noise_draws = (
        np.random.default_rng(0).normal(0, noise, (_DRAWS, *counts.shape[1:])) * is_real_band[0]
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        observed = _tallies(counts, band_ends[..., :-1], bands.thresholds)
        redrawn = _tallies(counts[0] + noise_draws, band_ends[:1, :, :-1], bands.thresholds[:1])
        for index, (name, metric) in enumerate(METRICS.items()):
            if name not in FROM_COUNTS or (name == "accuracy" and study.outcome.outputs > 1):
                continue
            value, variance = map(_mean_of_known, metric.measure(observed))
            # A noisy denominator can be near zero, so the tails say little about the spread.
            redrawn_values: Array = metric.measure(redrawn)[0].mean(axis=-1)
            low, high = np.quantile(redrawn_values, _ONE_DEVIATION)
            metric_noise = (high - low) / 2
            if not (0 < metric_noise <= limit.noise and np.isfinite([value, variance]).all()):
                continue
            if name == "auroc":
                unseen_order = _unseen_order(observed, value)
                value = value + unseen_order
                variance = max(variance, 0) + (unseen_order / 2) ** 2
            error = np.sqrt(max(variance, 0) + metric_noise**2)
            summary[:, index] = value, error, metric_noise / len(counts) ** 0.5
    return summary


def _mean_of_known(values: Array) -> float:
    return float(np.nansum(values) / np.sum(~np.isnan(values)))


def _unseen_order(tallies: Arrays, auroc: float) -> float:
    """About what the AUROC loses when the pairs within a band count as ties."""
    tied_share = np.clip(_mean_of_known(tallies["tied_pairs"] / tallies["pairs"]), 0, 1)
    return float(tied_share * _ORDER_WITHIN_A_BAND * np.clip(auroc - 0.5, -0.5, 0.5))


def _tallies(counts: Array, lower_edges: Array, thresholds: Array) -> Arrays:
    """The tallies that the metrics need, from patients by band of risk.

    counts: [replicate, output, class, band], which may be negative.
    lower_edges: the log-odds at which each band starts.
    """
    negatives = counts[..., 0, :]
    positives = counts[..., 1, :]
    rows = negatives + positives
    is_flagged = lower_edges >= log_odds(thresholds)[..., None]
    true_positives = (positives * is_flagged).sum(axis=-1)
    false_positives = (negatives * is_flagged).sum(axis=-1)
    positives_from_band: Array = np.cumsum(positives[..., ::-1], axis=-1)[..., ::-1]
    rows_from_band: Array = np.cumsum(rows[..., ::-1], axis=-1)[..., ::-1]
    flagged_positives = positives_from_band - positives / 4
    flagged_rows: Array = np.maximum(rows_from_band - rows / 4, 1)
    precision = np.clip(flagged_positives / flagged_rows, 0, 1)
    # A pair within one band counts as half in order.
    negatives_below: Array = negatives.cumsum(axis=-1) - negatives / 2
    return {
        "rows": rows.sum(axis=-1),
        "positives": positives.sum(axis=-1),
        "correct": np.where(lower_edges >= 0, positives, negatives).sum(axis=-1),
        **metrics.threshold_tallies(true_positives, false_positives, thresholds),
        "pairs": positives.sum(axis=-1) * negatives.sum(axis=-1),
        "ordered_pairs": (positives * negatives_below).sum(axis=-1),
        "tied_pairs": (positives * negatives).sum(axis=-1),
        "precision_sum": (precision * positives).sum(axis=-1),
    }
