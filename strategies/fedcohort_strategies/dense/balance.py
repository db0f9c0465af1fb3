"""Balancing the classes for training, and taking it out of the risks again.

Every site uses the federation's class ratios. Multiplying a class's rows by r multiplies its odds
by r, so subtracting log r from its logit restores calibration (King and Zeng, 2001).
"""

from typing import TYPE_CHECKING

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.site import splits
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST
from fedcohort_strategies.dense.network import Network

if TYPE_CHECKING:
    from fedcohort_strategies.dense.settings import Training


def ratios(model: Training, classes: Array) -> Array:
    """How often each class's rows count in training, as [replicate, class].

    classes: [replicate, class] training rows.
    """
    counts = np.maximum(classes, 1)
    if model.balance == "none":
        return np.ones(classes.shape)
    if model.balance == "weights":
        weights = np.array(model.class_weights) if model.class_weights else 1 / counts
        mean_weight = (weights * counts).sum(axis=1, keepdims=True) / counts.sum(
            axis=1, keepdims=True
        )
        return np.asarray(weights / mean_weight)
    if model.balance == "oversample":
        return np.asarray(counts.max(axis=1, keepdims=True) / counts)
    rarest_class_rows = np.where(classes > 0, counts, counts.max()).min(axis=1, keepdims=True)
    return np.asarray(np.minimum(rarest_class_rows / counts, 1))


def copies(outcome: Array, ratio: Array, generator: np.random.Generator) -> Array:
    """How many whole copies of each row give each class its ratio, as evenly as can be."""
    counts = np.floor(ratio)[outcome]
    for class_index, fraction in enumerate(ratio % 1):
        rows = generator.permutation(np.flatnonzero(outcome == class_index))
        extra_copies = int(len(rows) * fraction + generator.random())
        counts[rows[:extra_copies]] += 1
    return np.asarray(counts)


def corrected(network: Network, weights: Array, ratio: Array) -> Array:
    """The weights with the balancing taken out of their intercepts.

    weights: [replicate, parameter], as trained. ratio: [replicate, class].
    """
    log_ratio = np.log(ratio)
    if network.widths[-1] > 1:
        return network.shifted(weights, -log_ratio)
    # A single logit is the second class's less the first's.
    return network.shifted(weights, log_ratio[:, :1] - log_ratio[:, 1:])


def row_counts(site: Site, name: str, model: Training) -> Array:
    """How often each row counts in training that model, as [replicate, row]."""
    return site.cached("counts", name, lambda: _row_counts(site, name, model))


def _row_counts(site: Site, name: str, model: Training) -> Array:
    is_training: Array = site.roles != TEST
    if model.balance == "none":
        return is_training
    counts = np.zeros(is_training.shape, np.float32)
    for replicate, ratio in enumerate(ratios(model, site.scaling.classes)):
        outcome = site.rows.outcome[is_training[replicate]]
        if model.balance == "weights":
            counts[replicate, is_training[replicate]] = ratio[outcome]
        else:
            draw = splits.generator(
                site.secret, site.study.validation.seed, "copies", name, replicate
            )
            counts[replicate, is_training[replicate]] = copies(outcome, ratio, draw)
    return counts
