"""How a model's results differ between sites, and what to expect at a new one.

A random-effects meta-analysis (DerSimonian and Laird, 1986) of the sites whose results are shown,
with the prediction interval of Higgins, Thompson and Spiegelhalter (2009). AUROC is pooled as a
logit and observed over expected as a logarithm, where sites are nearest to normal.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from fedcohort_core.arrays import Array
from fedcohort_core.results.results import Heterogeneity
from fedcohort_strategies.outcomes.classes.metrics import METRICS

FEWEST_SITES = 3
type _Map = Callable[[Any], Any]
# The link, its inverse, and the inverse of its derivative.
_SCALES: dict[str, tuple[_Map, _Map, _Map]] = {
    "auroc": (special.logit, special.expit, lambda value: value * (1 - value)),
    "observed_expected": (np.log, np.exp, lambda value: value),
    "calibration_slope": (np.positive, np.positive, np.ones_like),
}


def across_sites(sites: Array) -> dict[str, Heterogeneity | None]:
    """sites: [value or error, site, metric]."""
    found: dict[str, Heterogeneity | None] = dict.fromkeys(_SCALES)
    for name, (link, inverse, rate) in _SCALES.items():
        value, error = sites[:, :, list(METRICS).index(name)]
        with np.errstate(divide="ignore", invalid="ignore"):
            effect, variance = link(value), (error / rate(value)) ** 2
        shown = np.isfinite(effect) & np.isfinite(variance) & (variance > 0)
        if shown.sum() >= FEWEST_SITES:
            mean, tau, reach = random_effects(effect[shown], variance[shown])
            figures = {
                "mean": inverse(mean),
                "low": inverse(mean - reach),
                "high": inverse(mean + reach),
                "tau": tau,
                "smallest": value[shown].min(),
                "largest": value[shown].max(),
            }
            rounded = {key: round(float(figure), 4) for key, figure in figures.items()}
            found[name] = Heterogeneity(**rounded, sites=int(shown.sum()))
    return found


def random_effects(effect: Array, variance: Array) -> tuple[float, float, float]:
    """The mean, the standard deviation between sites, and half the 95% prediction interval."""
    weight, sites = 1 / variance, len(effect)
    excess = weight @ (effect - np.average(effect, weights=weight)) ** 2 - (sites - 1)
    between = max(excess / (weight.sum() - weight @ weight / weight.sum()), 0)
    weight = 1 / (variance + between)
    reach = special.stdtrit(sites - 2, 0.975) * np.sqrt(between + 1 / weight.sum())
    return float(np.average(effect, weights=weight)), float(np.sqrt(between)), float(reach)
