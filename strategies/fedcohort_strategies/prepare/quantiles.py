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
    """low, high, rank: [replicate, target]. The quantile is above low, and at most high.

    rank: how many patients are at or below it; empty until they have been counted.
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
        low, high = self._ranges
        low = low - np.maximum(high - low, np.abs(low) + (low == high)) * 1e-9
        return Brackets(
            history.min_cell,
            0,
            *(np.tile(end, (len(self.stage.replicates), 1)) for end in (low, high)),
        )

    def ask(self, state: Brackets) -> Request | None:
        stage, is_open = self.stage.name, self._open(state)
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
        section, points = (
            (answer["reached"] <= 0).sum(axis=-1, keepdims=True),
            _points(state.low, state.high),
        )
        low, high = (np.take_along_axis(points, section + end, -1)[..., 0] for end in (0, 1))
        narrowing = self._open(state)
        low, high = np.where(narrowing, low, state.low), np.where(narrowing, high, state.high)
        return replace(state, round=state.round + 1, low=low, high=high)

    def _with_ranks(self, state: Brackets, total: Array) -> Brackets:
        share = np.array([probability for _, probability in self._targets])
        rank = np.ceil(np.clip(share * total, state.min_cell, total - state.min_cell + 1) - 1e-6)
        parts = 4 if self.stage.kind == "table_quantiles" else 2
        ends, few = np.where(share < 0.5, *self._ranges), total < parts * state.min_cell - 1e-6
        low, high = np.where(few, ends, state.low), np.where(few, ends, state.high)
        return replace(state, low=low, high=high, rank=rank)

    def answer(self, request: Request, site: Site) -> Arrays:
        if isinstance(request, CountsBelowCuts):
            below = self._count_below(site, _points(request.low, request.high)[..., 1:-1])
            blinding = site.blinding(*request.exchange)
            return {"reached": blinding.at_least(below, request.rank[..., None])}
        shape = request.reply_shape(self.study, self.stage)["total"]
        return {"total": self._count_below(site, np.full((*shape, 1), np.inf))[..., 0]}

    def _count_below(self, site: Site, points: Array) -> Array:
        """The patients at or below each of the points: [replicate, target, point]."""
        features, place = np.unique(self._features, return_inverse=True)
        targets = [np.flatnonzero(place == at) for at in range(len(features))]
        everyone = self.stage.kind == "table_quantiles"
        rows, below = described_patients(site) if everyone else site.rows, np.zeros(points.shape)
        columns = site.cached("description", self.stage, lambda: rows.values.T[features])
        for replicate in self.stage.replicates:
            chosen = slice(None) if everyone else site.roles[replicate] != TEST
            own, weights = np.ascontiguousarray(columns[:, chosen]), None
            if rows.patients < len(rows):
                weights = np.pad(rows.shares[chosen][own.argsort(axis=1)], ((0, 0), (1, 0))).cumsum(
                    1
                )
            own.sort(axis=1)
            for index, (column, at) in enumerate(zip(own, targets, strict=True)):
                counts = column.searchsorted(points[replicate, at], side="right")
                below[replicate, at] = counts if weights is None else weights[index, counts]
        return below

    def conclude(self, state: Brackets, history: History) -> None:
        history.put(LearntQuantiles(self.quantiles(state)))

    def quantiles(self, state: Brackets) -> Array:
        """[replicate, target], without the quartiles that only set the precision."""
        wanted = len(self._targets) - 2 * len(set(self._features.tolist()))
        low, high = state.low[:, :wanted], state.high[:, :wanted]
        width = np.maximum(high - low, np.abs(high) * 1e-14 + 1e-300)
        step = 10.0 ** np.floor(np.log10(width))
        coarse, fine = (np.floor(high / size + 1e-9) * size for size in (10 * step, step))
        return blur(np.where(coarse > low, coarse, fine), 15)

    @cached_property
    def _targets(self) -> list[tuple[int, float]]:
        return quantile_targets(self.study, self.stage)

    @cached_property
    def _features(self) -> Array:
        return np.array([feature for feature, _ in self._targets], dtype=int)

    @cached_property
    def _ranges(self) -> Array:
        """[lowest or highest, target]"""
        features = list(self.study.features.values())
        numbers = (features[at] for at in self._features)
        return np.reshape([f.range for f in numbers if isinstance(f, Number)], (-1, 2)).T

    def _open(self, state: Brackets) -> Array:
        """[replicate, target]: whether the bracket is still too wide."""
        features, place = np.unique(self._features, return_inverse=True)
        quartiles = len(place) - 2 * len(features)
        spread = state.high[:, quartiles + 1 :: 2] - state.low[:, quartiles::2]
        # Where most values are equal, a tail's distance from them sets the scale instead.
        tail = np.abs(state.high - state.high[:, quartiles::2][:, place]) / 10
        return np.asarray(state.high - state.low > _PRECISION * np.maximum(spread[:, place], tail))


class TableQuartiles(Quantiles):
    """Finds the quartiles of Table 1, on each patient's first row."""

    kind = "table_quantiles"
    activity = "Describing the patients"

    def __init__(self, study: Study) -> None:
        super().__init__(study, replicates=range(1))

    def conclude(self, state: Brackets, history: History) -> None:
        history.put(Quartiles(self.quantiles(state).reshape(-1, 3)))


def _points(low: Array, high: Array) -> Array:
    """[replicate, target, point], from low to high."""
    points = low[..., None] + (high - low)[..., None] * np.arange(SECTIONS + 1) / SECTIONS
    points[..., -1] = high
    return np.asarray(points)
