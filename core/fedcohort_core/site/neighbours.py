"""Imputing a training row's gaps from its nearest training rows at the same site.

Distance is Euclidean over the features that both rows have, scaled up to all features, as in
scikit-learn's KNNImputer. Numbers are divided by their declared ranges, and two different levels
are 1 apart. So distances depend on no other row, and all replicates share one search.

A row with a gap is a recipient, and a row that may fill it is a donor.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.site.rows import Rows
from fedcohort_core.study.dictionary import Number
from fedcohort_core.study.study import Study

MAX_DONORS = 5_000
_DISTANCES_AT_ONCE = 2**20


class _Gaps(NamedTuple):
    """Missing values, each with the rows that could fill it.

    row, feature: [gap]. donors: [gap, candidate], the nearest first, padded with -1.
    """

    row: Array
    feature: Array
    donors: Array


class Neighbours:
    """The nearest donors for each gap in a site's rows, from which any replicate is filled.

    parts: the first row of each site and the end, where the rows are several sites' together.
    """

    def __init__(self, study: Study, rows: Rows, parts: list[int]) -> None:
        self._values = rows.values
        self._neighbours = study.preprocessing.neighbours
        self._candidates = _count_candidates(study)
        features = study.features.values()
        self._is_category = np.array([not isinstance(feature, Number) for feature in features])
        points, observed = _coordinates(study, rows.values)
        no_donors = np.empty((0, self._candidates), np.int32)
        gaps = [_Gaps(np.empty(0, int), np.empty(0, int), no_donors)]
        for start, end in pairwise(parts):
            training = start + np.flatnonzero(~rows.test[start:end])
            stride = math.ceil(len(training) / MAX_DONORS) or 1
            donors = training[::stride]
            recipients = training[np.isnan(rows.values[training]).any(axis=1)]
            slab_size = max(1, _DISTANCES_AT_ONCE // max(len(donors), 1))
            for first in range(0, len(recipients), slab_size):
                slab = recipients[first : first + slab_size]
                gaps += self._search(points, observed, slab, donors)
        self._gaps = _Gaps(
            row=np.concatenate([part.row for part in gaps]),
            feature=np.concatenate([part.feature for part in gaps]),
            donors=np.concatenate([part.donors for part in gaps]),
        )

    def fill(self, training: Array) -> Array:
        """The values, with the training rows' gaps filled from their nearest training rows.

        A number takes the neighbours' mean, and a category their most common level.
        training: [row] flags. Returns [row, feature].
        """
        in_training = training[self._gaps.row]
        donors = self._gaps.donors[in_training]
        features = self._gaps.feature[in_training]
        gap_count = len(donors)
        # The padding, -1, picks the flag that is appended.
        is_neighbour = np.append(training, False)[donors]
        is_neighbour &= is_neighbour.cumsum(axis=1, dtype=np.int16) <= self._neighbours
        gap, candidate = np.nonzero(is_neighbour)
        donated = self._values[donors[gap, candidate], features[gap]]
        with np.errstate(invalid="ignore"):
            imputed = np.bincount(gap, donated, gap_count) / np.bincount(gap, None, gap_count)
        is_level = self._is_category[features[gap]]
        if is_level.any():
            levels = donated[is_level].astype(int)
            votes = np.zeros((gap_count, levels.max() + 1), np.int8)
            np.add.at(votes, (gap[is_level], levels), 1)
            imputed = np.where(votes.any(axis=1), votes.argmax(axis=1), imputed)
        filled = self._values.copy()
        filled[self._gaps.row[in_training], features] = imputed
        return filled

    def _search(
        self, points: Array, observed: Array, recipients: Array, donors: Array
    ) -> list[_Gaps]:
        """The recipients' gaps, feature by feature, with the nearest donors that have a value."""
        recipient_has = ~np.isnan(self._values[recipients])
        donor_has = ~np.isnan(self._values[donors])
        squares = _squared_distances(points, observed, recipients, donors)
        shared_features = recipient_has.astype(float) @ donor_has.T
        distance = np.full(squares.shape, np.inf)
        np.divide(squares, shared_features, out=distance, where=shared_features > 0)
        # Ties go to the earlier row, whatever the rounding of the products.
        distance = np.rint(distance * 1e10) * MAX_DONORS + np.arange(len(donors))
        gaps = []
        for feature in np.flatnonzero(~recipient_has.all(axis=0)):
            lacking = ~recipient_has[:, feature]
            giving = donor_has[:, feature]
            nearest = np.full((lacking.sum(), self._candidates), -1, np.int32)
            if count := min(self._candidates, int(giving.sum())):
                nearest[:, :count] = _nearest(distance[lacking][:, giving], donors[giving], count)
            gaps.append(_Gaps(recipients[lacking], np.full(len(nearest), feature), nearest))
        return gaps


def _count_candidates(study: Study) -> int:
    """So many donors that, all but certainly, enough of them are training rows in any split."""
    neighbours = study.preprocessing.neighbours
    margin = 4 * math.sqrt(neighbours)
    training_fraction = 1 if study.validation.split else 1 - study.validation.test_fraction
    return math.ceil((neighbours + margin + 8) / training_fraction)


def _squared_distances(points: Array, observed: Array, recipients: Array, donors: Array) -> Array:
    """Squared distances over the coordinates that both rows have: [recipient, donor]."""
    recipient_points = points[recipients]
    donor_points = points[donors]
    # (x - y)^2 = x^2 + y^2 - 2xy, where a square counts only if the other row has the coordinate.
    squares: Array = recipient_points**2 @ observed[donors].T
    squares += observed[recipients] @ (donor_points**2).T
    squares -= 2 * recipient_points @ donor_points.T
    return squares


def _nearest(distance: Array, donors: Array, count: int) -> Array:
    """Each recipient's `count` nearest donors in order, or -1 where they share no feature."""
    unordered = np.argpartition(distance, count - 1, axis=1)[:, :count]
    order = np.take_along_axis(distance, unordered, axis=1).argsort(axis=1)
    nearest = np.take_along_axis(unordered, order, axis=1)
    is_reachable = np.isfinite(np.take_along_axis(distance, nearest, axis=1))
    return np.asarray(np.where(is_reachable, donors[nearest], -1))


def _coordinates(study: Study, values: Array) -> tuple[Array, Array]:
    """The rows as points with zeros for gaps, and 1 where there is no gap: [row, coordinate]."""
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
