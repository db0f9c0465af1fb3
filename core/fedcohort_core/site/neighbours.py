"""Imputing a training row's gaps from its nearest training rows at the same site.

Distance is Euclidean over the features that both rows have, scaled up to all features, as in
scikit-learn's KNNImputer. Numbers are divided by their declared ranges, and two different levels
are 1 apart. So distances depend on no other row, and all replicates share one search.
"""

import math
from itertools import pairwise

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.site.rows import Rows
from fedcohort_core.study.dictionary import Number
from fedcohort_core.study.study import Study

MAX_DONORS = 5_000
_SLAB_VALUES = 2**20


class Neighbours:
    """parts: the first row of each site and the end, where the rows are several sites' together."""

    def __init__(self, study: Study, rows: Rows, parts: list[int]) -> None:
        self._values, self._k = rows.values, study.preprocessing.neighbours
        self._is_category = np.array([not isinstance(f, Number) for f in study.features.values()])
        # Enough candidates that k of them are training rows in any split, all but certainly.
        kept = 1 if study.validation.split else 1 - study.validation.test_fraction
        self._candidates = math.ceil((self._k + 4 * math.sqrt(self._k) + 8) / kept)
        points, seen = _coordinates(study, rows.values)
        found = [(np.empty(0, int), np.empty(0, int), np.empty((0, self._candidates), np.int32))]
        for start, end in pairwise(parts):
            training = start + np.flatnonzero(~rows.test[start:end])
            donors = training[:: math.ceil(len(training) / MAX_DONORS) or 1]
            takers = training[np.isnan(rows.values[training]).any(axis=1)]
            size = max(1, _SLAB_VALUES // max(len(donors), 1))
            for at in range(0, len(takers), size):
                found += self._search(points, seen, takers[at : at + size], donors)
        self._rows, self._features, self._donors = map(np.concatenate, zip(*found, strict=True))

    def fill(self, training: Array) -> Array:
        """training: [row] flags. Returns [row, feature], with those rows' gaps filled."""
        filled, wanted = self._values.copy(), training[self._rows]
        donors, features = self._donors[wanted], self._features[wanted]
        usable = np.append(training, False)[donors]
        usable &= usable.cumsum(axis=1, dtype=np.int16) <= self._k
        cell, place = np.nonzero(usable)
        given = self._values[donors[cell, place], features[cell]]
        with np.errstate(invalid="ignore"):
            imputed = np.bincount(cell, given, len(donors)) / np.bincount(cell, None, len(donors))
        if (levels := self._is_category[features[cell]]).any():
            votes = np.zeros((len(donors), int(given[levels].max()) + 1), np.int8)
            np.add.at(votes, (cell[levels], given[levels].astype(int)), 1)
            imputed = np.where(votes.any(axis=1), votes.argmax(axis=1), imputed)
        filled[self._rows[wanted], features] = imputed
        return filled

    def _search(
        self, points: Array, seen: Array, takers: Array, donors: Array
    ) -> list[tuple[Array, Array, Array]]:
        """For each feature: rows that lack it, the feature, and [row, candidate] padded with -1."""
        a, b, has_a, has_b = points[takers], points[donors], seen[takers], seen[donors]
        squares = a**2 @ has_b.T + has_a @ (b**2).T - 2 * a @ b.T
        present = ~np.isnan(self._values[takers]), ~np.isnan(self._values[donors])
        shared = present[0].astype(float) @ present[1].T
        distance = np.divide(squares, shared, out=np.full(shared.shape, np.inf), where=shared > 0)
        # Ties go to the earlier row, whatever the rounding of the products.
        distance = np.rint(distance * 1e10) * MAX_DONORS + np.arange(len(donors))
        found = []
        for feature in np.flatnonzero(~present[0].all(axis=0)):
            lacking, giving = ~present[0][:, feature], present[1][:, feature]
            near = np.full((lacking.sum(), self._candidates), -1, np.int32)
            if count := min(self._candidates, int(giving.sum())):
                own = distance[lacking][:, giving]
                best = np.argpartition(own, count - 1, axis=1)[:, :count]
                best = np.take_along_axis(best, np.take_along_axis(own, best, 1).argsort(1), 1)
                reachable = np.isfinite(np.take_along_axis(own, best, 1))
                near[:, :count] = np.where(reachable, donors[giving][best], -1)
            found.append((takers[lacking], np.full(len(near), feature), near))
        return found


def _coordinates(study: Study, values: Array) -> tuple[Array, Array]:
    """Each [row, coordinate]: the point with zeros for gaps, and 1 where there is no gap."""
    blocks = []
    for column, feature in zip(values.T[:, :, None], study.features.values(), strict=True):
        if isinstance(feature, Number):
            low, high = feature.range
            blocks.append((column - low) / (high - low or 1))
        else:
            one_hot = (column == np.arange(len(feature.levels))) * math.sqrt(0.5)
            blocks.append(np.where(np.isnan(column), np.nan, one_hot))
    points = np.hstack(blocks)
    return np.nan_to_num(points), (~np.isnan(points)).astype(float)
