"""Quantiles of all sites' rows together, from blinded comparisons.

Each round cuts a bracket around each quantile into eight. The coordinator learns which
section holds the quantile, and no count within it. The search stops at a thousandth of the
interquartile range, and returns the roundest number in the bracket. So a measurement recorded to
a few digits comes out exactly, and one with many digits is not given away. Each patient counts
once, and a quantile stays `min_cell` patients from either end; with too few for that, it is the end
of the declared range.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fedcohort_core.arrays import Array, Arrays, unknown
from fedcohort_core.disclosure import blur
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method, Releases, as_usual
from fedcohort_core.protocol.request import Request
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST
from fedcohort_core.study.dictionary import Number
from fedcohort_core.study.study import Study
from fedcohort_strategies.prepare.coverage import described_patients
from fedcohort_strategies.prepare.requests.preparation import (
    SECTIONS,
    CountsBelowCuts,
    ValueCounts,
    quantile_targets,
)

_PRECISION = 1e-3


@dataclass(frozen=True)
class Brackets:
    """The interval to which the search has narrowed each quantile: above low, and at most high.

    low, high, rank: [replicate, target].
    rank: how many patients are at or below the quantile; empty until they have been counted.
    """

    min_cell: int
    round: int
    low: Array
    high: Array
    rank: Array = unknown()


class LearntQuantiles(NamedTuple):
    """The quantiles that the study's encoding asks for, as [replicate, target]."""

    values: Array


class Quartiles(NamedTuple):
    """Each number's quartiles among all described patients, as [number, 3]."""

    values: Array


class Quantiles(Method[Brackets]):
    """Finds each replicate's knots, cut points and limits of outliers, on its training rows."""

    kind = "quantiles"
    activity = "Standardising features"

    def releases(self) -> Releases:
        return as_usual(ValueCounts, CountsBelowCuts) if self._targets else {}

    def start(self, history: History) -> Brackets:
        lowest, highest = self._ranges
        # A bracket excludes its low end, and a quantile may be the lowest value of the range.
        margin = np.maximum(highest - lowest, np.abs(lowest) + (lowest == highest)) * 1e-9
        for_each_replicate = len(self.stage.replicates), 1
        return Brackets(
            history.min_cell,
            round=0,
            low=np.tile(lowest - margin, for_each_replicate),
            high=np.tile(highest, for_each_replicate),
        )

    def ask(self, state: Brackets) -> Request | None:
        stage = self.stage.name
        is_open = self._open(state)
        if state.round == CountsBelowCuts.times or not is_open.any():
            return None
        if not state.rank.size:
            return ValueCounts(stage=stage)
        # Every point reaches a rank of zero, so nothing more is learnt about a closed bracket.
        rank = state.rank * is_open
        return CountsBelowCuts(
            stage=stage, round=state.round, low=state.low, high=state.high, rank=rank
        )

    def tell(self, state: Brackets, answer: Arrays) -> Brackets:
        if "total" in answer:
            return self._with_ranks(state, answer["total"])
        section = (answer["reached"] <= 0).sum(axis=-1, keepdims=True)
        points = _points(state.low, state.high)
        section_low = np.take_along_axis(points, section, -1)[..., 0]
        section_high = np.take_along_axis(points, section + 1, -1)[..., 0]
        is_open = self._open(state)
        low = np.where(is_open, section_low, state.low)
        high = np.where(is_open, section_high, state.high)
        return replace(state, round=state.round + 1, low=low, high=high)

    def _with_ranks(self, state: Brackets, patients: Array) -> Brackets:
        probabilities = np.array([probability for _, probability in self._targets])
        highest_rank = patients - state.min_cell + 1
        clipped_rank: Array = np.clip(probabilities * patients, state.min_cell, highest_rank)
        rank = np.ceil(clipped_rank - 1e-6)
        parts = 4 if self._is_for_table_one else 2
        has_too_few = patients < parts * state.min_cell - 1e-6
        lowest, highest = self._ranges
        nearer_end = np.where(probabilities < 0.5, lowest, highest)
        low = np.where(has_too_few, nearer_end, state.low)
        high = np.where(has_too_few, nearer_end, state.high)
        return replace(state, low=low, high=high, rank=rank)

    def answer(self, request: Request, site: Site) -> Arrays:
        if isinstance(request, CountsBelowCuts):
            below = self._count_below(site, _points(request.low, request.high)[..., 1:-1])
            blinding = site.blinding(*request.exchange)
            return {"reached": blinding.at_least(below, request.rank[..., None])}
        shape = request.reply_shape(self.study, self.stage)["total"]
        return {"total": self._count_below(site, np.full((*shape, 1), np.inf))[..., 0]}

    def _count_below(self, site: Site, points: Array) -> Array:
        """Count the patients at or below each of the points, [replicate, target, point]."""
        features, column_of_target = np.unique(self._features, return_inverse=True)
        targets_by_column = [
            np.flatnonzero(column_of_target == column) for column in range(len(features))
        ]
        rows = described_patients(site) if self._is_for_table_one else site.rows
        all_values = site.cached("description", self.stage, lambda: rows.values.T[features])
        below = np.zeros(points.shape)
        for replicate in self.stage.replicates:
            chosen = slice(None) if self._is_for_table_one else site.roles[replicate] != TEST
            values = np.ascontiguousarray(all_values[:, chosen])
            running_patients = None
            if rows.patients < len(rows):
                sorted_shares: Array = rows.shares[chosen][values.argsort(axis=1)]
                running_patients = np.pad(sorted_shares, ((0, 0), (1, 0))).cumsum(axis=1)
            values.sort(axis=1)
            for column, targets in enumerate(targets_by_column):
                counts = values[column].searchsorted(points[replicate, targets], side="right")
                if running_patients is not None:
                    counts = running_patients[column, counts]
                below[replicate, targets] = counts
        return below

    def conclude(self, state: Brackets, history: History) -> None:
        history.put(LearntQuantiles(self.quantiles(state)))

    def quantiles(self, state: Brackets) -> Array:
        """The roundest number in each bracket, as [replicate, target].

        The quartiles that only set the precision are left out.
        """
        wanted = len(self._targets) - 2 * len(set(self._features.tolist()))
        low = state.low[:, :wanted]
        high = state.high[:, :wanted]
        width: Array = np.maximum(high - low, np.abs(high) * 1e-14 + 1e-300)
        fine_unit: Array = 10.0 ** np.floor(np.log10(width))
        coarse_unit = 10 * fine_unit
        coarse: Array = np.floor(high / coarse_unit + 1e-9) * coarse_unit
        fine: Array = np.floor(high / fine_unit + 1e-9) * fine_unit
        return blur(np.where(coarse > low, coarse, fine), digits=15)

    @property
    def _is_for_table_one(self) -> bool:
        return self.stage.kind == "table_quantiles"

    @cached_property
    def _targets(self) -> list[tuple[int, float]]:
        return quantile_targets(self.study, self.stage)

    @cached_property
    def _features(self) -> Array:
        return np.array([feature for feature, _ in self._targets], dtype=int)

    @cached_property
    def _ranges(self) -> Array:
        """The declared range of each target's feature, as [lowest or highest, target]."""
        features = list(self.study.features.values())
        searched = (features[index] for index in self._features)
        ranges = [feature.range for feature in searched if isinstance(feature, Number)]
        return np.reshape(ranges, (-1, 2)).T

    def _open(self, state: Brackets) -> Array:
        """Whether each bracket is still too wide, as [replicate, target] flags."""
        features, column_of_target = np.unique(self._features, return_inverse=True)
        wanted = len(column_of_target) - 2 * len(features)
        lower_quartiles = slice(wanted, None, 2)
        upper_quartiles = slice(wanted + 1, None, 2)
        interquartile_range = state.high[:, upper_quartiles] - state.low[:, lower_quartiles]
        # Where most values are equal, a tail's distance from them sets the scale instead.
        tail: Array = np.abs(state.high - state.high[:, lower_quartiles][:, column_of_target]) / 10
        scale: Array = np.maximum(interquartile_range[:, column_of_target], tail)
        return np.asarray(state.high - state.low > _PRECISION * scale)


class TableQuartiles(Quantiles):
    """Finds the quartiles of Table 1, on each patient's first row."""

    kind = "table_quantiles"
    activity = "Describing the patients"

    def __init__(self, study: Study) -> None:
        super().__init__(study, replicates=range(1))

    def conclude(self, state: Brackets, history: History) -> None:
        history.put(Quartiles(self.quantiles(state).reshape(-1, 3)))


def _points(low: Array, high: Array) -> Array:
    """The ends of each bracket's sections, from low to high, as [replicate, target, point]."""
    points = low[..., None] + (high - low)[..., None] * np.arange(SECTIONS + 1) / SECTIONS
    points[..., -1] = high
    return np.asarray(points)
