"""Matching several sites' neurons to shared ones by BBP-MAP (Yurochkin et al., 2019).

A shared neuron is normal about a prior mean with variance s0, and a site's neuron normal about its
shared one with variance s. With A = mean / s0 + sum of members / s and P = 1 / s0 + members / s, a
site's neuron v gains, by joining a shared neuron that m of the J sites use,

    |A + v/s|^2 / (P + 1/s) - |A|^2 / P + log(m / (J - m)),

and by being the t-th new one, the same without members, + 2 log(gamma / J) - 2 log t. Each site in
turn takes the assignment of greatest gain. A shared neuron ends as A / P.
"""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from fedcohort_core.arrays import Array
from fedcohort_strategies.dense.settings import Matching

_MOST_POPULAR = 10


def match(
    sites: Sequence[Array], prior: Array, settings: Matching, cap: int, draw: np.random.Generator
) -> tuple[Array, list[Array]]:
    """Merge one layer's neurons from all sites into shared neurons.

    sites: each [neuron, coordinate]. prior: [coordinate], the mean. cap: the widest result.
    Returns the shared [neuron, coordinate], and for each site [neuron] which shared one it is.
    """
    prior_term = prior / settings.prior_variance
    # A and the members of every place that a shared neuron could take.
    sums = np.tile(prior_term, (cap, 1))
    members = np.zeros(cap, dtype=int)
    assignments = [np.empty(0, dtype=int) for _ in sites]
    for site in _turns(sites, settings.sweeps, draw):
        neuron_terms = sites[site] / settings.variance
        if len(assignments[site]):
            sums[assignments[site]] -= neuron_terms
            members[assignments[site]] -= 1
        used = np.flatnonzero(members)
        free = np.flatnonzero(members == 0)[: len(neuron_terms)]
        sums[free] = prior_term
        places = np.concatenate([used, free])
        fit = _gain_in_fit(neuron_terms, sums[places], members[places], settings)
        log_prior = _log_prior(members[used], len(free), len(sites), settings)
        _, chosen = linear_sum_assignment(fit + log_prior, maximize=True)
        assignments[site] = places[chosen]
        sums[assignments[site]] += neuron_terms
        members[assignments[site]] += 1
    is_used = members > 0
    shared = sums[is_used] / _precision(members[is_used, None], settings)
    position = is_used.cumsum() - 1
    return shared, [position[assignment] for assignment in assignments]


def _turns(sites: Sequence[Array], sweeps: int, draw: np.random.Generator) -> list[int]:
    """The order in which sites are matched: the widest first, and then each sweep at random."""
    widest_first = np.argsort([-len(neurons) for neurons in sites], kind="stable")
    shuffled = [draw.permutation(widest_first) for _ in range(sweeps)]
    return [int(site) for site in np.concatenate([widest_first, *shuffled])]


def _precision(members: Array, settings: Matching) -> Array:
    """P, the posterior precision of shared neurons with so many members."""
    return np.asarray(1 / settings.prior_variance + members / settings.variance)


def _gain_in_fit(neuron_terms: Array, sums: Array, members: Array, settings: Matching) -> Array:
    """|A + v/s|^2 / (P + 1/s) - |A|^2 / P for each [neuron, place]. neuron_terms: each v/s."""
    precision_before = _precision(members, settings)
    precision_after = precision_before + 1 / settings.variance
    square_before: Array = np.square(sums).sum(axis=1)
    cross_terms: Array = 2 * neuron_terms @ sums.T
    neuron_squares: Array = np.square(neuron_terms).sum(axis=1, keepdims=True)
    square_after: Array = square_before + cross_terms + neuron_squares
    return np.asarray(square_after / precision_after - square_before / precision_before)


def _log_prior(members: Array, new_places: int, sites: int, settings: Matching) -> Array:
    """The prior's part of the gain: for joining each shared neuron, then for each new one."""
    popularity = np.minimum(members, _MOST_POPULAR)
    joining: Array = settings.popularity * np.log(popularity / (sites - popularity))
    new_number = np.arange(1, new_places + 1)
    being_new: Array = 2 * np.log(settings.gamma / sites / new_number)
    return np.concatenate([joining, being_new])
