"""Noisy sizes and a noisy Table 1. Nothing here branches on the data."""

from dataclasses import dataclass, replace

import numpy as np

from fedcohort_core.arrays import Array, Arrays, unknown
from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.request import Request
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST
from fedcohort_core.study.dictionary import Number
from fedcohort_core.study.encoding import Scaling
from fedcohort_core.study.study import Study
from fedcohort_strategies.designs.private import declared
from fedcohort_strategies.designs.private.requests import (
    NUMBER_BINS,
    NoisyCounts,
    NoisyTable,
    Sizes,
)
from fedcohort_strategies.prepare.table_one import values_of, variables


@dataclass(frozen=True)
class NoisySizes:
    """patients: [site, replicate, training or test, class]."""

    step: int = 0
    patients: Array = unknown()


def scaling(study: Study, patients: Array) -> Scaling:
    training = patients[:, :, 0].sum(axis=0)
    return replace(declared.scaling(study, np.maximum(training, 1)), sites=site_sizes(patients))


def site_sizes(patients: Array) -> Array:
    """[site]: noisy training patients."""
    return np.asarray(np.maximum(patients[:, 0, 0].sum(axis=-1), 1))


class PrivateCensus(Method[NoisySizes]):
    def ask(self, state: NoisySizes) -> Request | None:
        stage = self.stage.name
        return (NoisyCounts(stage=stage), Sizes(stage=stage, patients=state.patients), None)[
            state.step
        ]

    def tell(self, state: NoisySizes, answer: Arrays) -> NoisySizes:
        return NoisySizes(state.step + 1, answer.get("patients", state.patients))

    def answer(self, request: Request, site: Site) -> Arrays:
        if isinstance(request, Sizes):
            site.adopt(scaling(self.study, request.patients))
            return {}
        rows, classes = site.rows, len(self.study.outcome.groups)
        cells = ((role == TEST) * classes + rows.outcome for role in site.roles)
        counts = [np.bincount(cell, rows.shares, 2 * classes) for cell in cells]
        return {"patients": np.reshape(counts, (-1, 2, classes))}


@dataclass(frozen=True)
class NoisyCells:
    """levels: [site, cell]. missing: [site, feature]. bins: [site, number, band of its range]."""

    levels: Array = unknown()
    missing: Array = unknown()
    bins: Array = unknown()


class PrivateTable(Method[NoisyCells]):
    def ask(self, state: NoisyCells) -> Request | None:
        return None if state.levels.size else NoisyTable(stage=self.stage.name)

    def tell(self, state: NoisyCells, answer: Arrays) -> NoisyCells:
        return NoisyCells(**answer)

    def answer(self, request: Request, site: Site) -> Arrays:
        found = {
            name: np.zeros(s) for name, s in request.reply_shape(self.study, self.stage).items()
        }
        features, shares = list(self.study.features.values()), site.rows.shares
        found["missing"] = shares @ np.isnan(site.rows.values)
        for index, at in variables(self.study):
            values = values_of(site.rows, index)
            seen = ~np.isnan(values)
            if isinstance(at, slice):
                found["levels"][at] = np.bincount(
                    values[seen].astype(int), shares[seen], at.stop - at.start
                )
            elif isinstance(feature := features[index], Number):
                low, high = feature.range
                band = np.linspace(low, high, NUMBER_BINS + 1)[1:-1].searchsorted(values[seen])
                found["bins"][at] = np.bincount(band, shares[seen], NUMBER_BINS)
        return found
