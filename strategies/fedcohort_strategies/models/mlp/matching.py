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
    """sites: each [neuron, coordinate]. prior: [coordinate], the mean. cap: the widest result.

    Returns the shared [neuron, coordinate], and for each site [neuron] which shared one it is.
    """
    s, s0 = settings.variance, settings.prior_variance
    sums, members = np.tile(prior / s0, (cap, 1)), np.zeros(cap, dtype=int)
    maps = [np.empty(0, dtype=int) for _ in sites]
    joining = np.argsort([-len(neurons) for neurons in sites], kind="stable")
    for site in np.concatenate(
        [joining, *(draw.permutation(joining) for _ in range(settings.sweeps))]
    ):
        own = sites[int(site)] / s
        if len(maps[site]):
            sums[maps[site]] -= own
            members[maps[site]] -= 1
        used, free = np.flatnonzero(members), np.flatnonzero(members == 0)[: len(own)]
        sums[free] = prior / s0
        popularity = np.minimum(members[used], _MOST_POPULAR)
        odds = settings.popularity * np.log(popularity / (len(sites) - popularity))
        novelty = 2 * np.log(settings.gamma / len(sites) / np.arange(1, len(free) + 1))
        places = np.concatenate([used, free])
        totals, precision = sums[places], 1 / s0 + members[places] / s
        before = np.square(totals).sum(axis=1)
        after = before + 2 * own @ totals.T + np.square(own).sum(axis=1, keepdims=True)
        gain = after / (precision + 1 / s) - before / precision + np.concatenate([odds, novelty])
        maps[site] = places[linear_sum_assignment(gain, maximize=True)[1]]
        sums[maps[site]] += own
        members[maps[site]] += 1
    kept = members > 0
    shared, position = sums[kept] / (1 / s0 + members[kept, None] / s), kept.cumsum() - 1
    return shared, [position[own] for own in maps]
