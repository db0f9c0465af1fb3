"""How a model's results differ between sites, and what to expect at a new one.

A random-effects meta-analysis (DerSimonian and Laird, 1986) of the sites whose results are shown,
with the prediction interval of Higgins, Thompson and Spiegelhalter (2009). AUROC is pooled as a
logit and observed over expected as a logarithm, where sites are nearest to normal.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from fedcohort_core.arrays import Array
from fedcohort_core.results.results import Heterogeneity
from fedcohort_strategies.outcomes.classes.metrics import METRICS

FEWEST_SITES = 3


class _Scale(NamedTuple):
    """The scale on which a metric is pooled.

    rate: how fast the metric changes on that scale, at a value of the metric.
    """

    link: Callable[[Any], Any]
    inverse: Callable[[Any], Any]
    rate: Callable[[Any], Any]


_SCALES = {
    "auroc": _Scale(special.logit, special.expit, rate=lambda value: value * (1 - value)),
    "observed_expected": _Scale(np.log, np.exp, rate=lambda value: value),
    "calibration_slope": _Scale(np.positive, np.positive, rate=np.ones_like),
}


def across_sites(sites: Array) -> dict[str, Heterogeneity | None]:
    """Pool the sites' results, by metric; None where too few sites show it.

    sites: [value or error, site, metric].
    """
    by_metric: dict[str, Heterogeneity | None] = dict.fromkeys(_SCALES)
    for name, scale in _SCALES.items():
        value, error = sites[:, :, list(METRICS).index(name)]
        with np.errstate(divide="ignore", invalid="ignore"):
            effect = scale.link(value)
            variance = (error / scale.rate(value)) ** 2
        is_shown = np.isfinite(effect) & np.isfinite(variance) & (variance > 0)
        if is_shown.sum() >= FEWEST_SITES:
            mean, tau, reach = random_effects(effect[is_shown], variance[is_shown])
            figures = {
                "mean": scale.inverse(mean),
                "low": scale.inverse(mean - reach),
                "high": scale.inverse(mean + reach),
                "tau": tau,
                "smallest": value[is_shown].min(),
                "largest": value[is_shown].max(),
            }
            rounded = {key: round(float(figure), 4) for key, figure in figures.items()}
            by_metric[name] = Heterogeneity(**rounded, sites=int(is_shown.sum()))
    return by_metric


def random_effects(effect: Array, variance: Array) -> tuple[float, float, float]:
    """Fit DerSimonian and Laird's model to each site's effect and its variance.

    Returns the mean, the standard deviation between sites, and half the 95% prediction interval.
    """
    sites = len(effect)
    fixed_weights = 1 / variance
    fixed_mean = np.average(effect, weights=fixed_weights)
    cochran_q = fixed_weights @ (effect - fixed_mean) ** 2
    total_weight = fixed_weights.sum()
    q_per_tau_squared = total_weight - fixed_weights @ fixed_weights / total_weight
    tau_squared = max((cochran_q - (sites - 1)) / q_per_tau_squared, 0)
    random_weights = 1 / (variance + tau_squared)
    mean = np.average(effect, weights=random_weights)
    variance_of_mean = 1 / random_weights.sum()
    t_quantile = special.stdtrit(sites - 2, 0.975)
    reach = t_quantile * np.sqrt(tau_squared + variance_of_mean)
    return float(mean), float(np.sqrt(tau_squared)), float(reach)
