"""Noisy sizes and a noisy Table 1. Nothing here branches on the data."""

from dataclasses import dataclass, replace

import numpy as np

from fedcohort_core.arrays import Array, Arrays, unknown
from fedcohort_core.disclosure import blur
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.request import Request
from fedcohort_core.results.results import (
    PrivacyResults,
    Results,
    SiteCounts,
    Spent,
    Totals,
    TrainingPatients,
    counts_by_name,
    whole,
)
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST
from fedcohort_core.study.dictionary import Number
from fedcohort_core.study.encoding import Scaling
from fedcohort_core.study.study import Study
from fedcohort_strategies.designs.private import declared
from fedcohort_strategies.designs.private.noise import MOST_NOISE, noise_in, shown
from fedcohort_strategies.designs.private.requests import (
    NUMBER_BINS,
    NoisyCounts,
    NoisyTable,
    Sizes,
)
from fedcohort_strategies.prepare import table_results
from fedcohort_strategies.prepare.table_one import values_of
from fedcohort_strategies.prepare.table_results import ShownColumns, variables

# The steps of the census.
_COUNT, _TELL_SIZES = range(2)


@dataclass(frozen=True)
class NoisySizes:
    """The sites' noisy numbers of patients, and the step that the census has reached.

    patients: [site, replicate, training or test, class].
    """

    step: int = _COUNT
    patients: Array = unknown()


def scaling(study: Study, patients: Array) -> Scaling:
    """The declared scaling, with the noisy sizes. patients: as in `NoisySizes`."""
    training = patients[:, :, 0].sum(axis=0)
    return replace(declared.scaling(study, np.maximum(training, 1)), sites=site_sizes(patients))


def site_sizes(patients: Array) -> Array:
    """Each site's noisy number of training patients, which is at least 1."""
    return np.asarray(np.maximum(patients[:, 0, 0].sum(axis=-1), 1))


class PrivateCensus(Method[NoisySizes]):
    """Counts each site's patients with noise, and tells the sites those sizes."""

    kind = "private_census"
    activity = "Counting patients"
    requests = NoisyCounts, Sizes

    def start(self, history: History) -> NoisySizes:
        return NoisySizes()

    def ask(self, state: NoisySizes) -> Request | None:
        if state.step == _COUNT:
            return NoisyCounts(stage=self.stage.name)
        if state.step == _TELL_SIZES:
            return Sizes(stage=self.stage.name, patients=state.patients)
        return None

    def tell(self, state: NoisySizes, answer: Arrays) -> NoisySizes:
        return NoisySizes(step=state.step + 1, patients=answer.get("patients", state.patients))

    def answer(self, request: Request, site: Site) -> Arrays:
        if isinstance(request, Sizes):
            site.adopt(scaling(self.study, request.patients))
            return {}
        rows = site.rows
        classes = len(self.study.outcome.groups)
        cells = ((role == TEST) * classes + rows.outcome for role in site.roles)
        counts = [np.bincount(cell, rows.shares, 2 * classes) for cell in cells]
        return {"patients": np.reshape(counts, (-1, 2, classes))}

    def conclude(self, state: NoisySizes, history: History) -> None:
        history.put(state)
        history.scaling = scaling(self.study, state.patients)

    def publish(self, state: NoisySizes, history: History, results: Results) -> None:
        # Imported here because Opacus takes three seconds.
        from fedcohort_strategies.designs.private import budget

        study = self.study
        assert study.privacy
        noise = noise_in(history, self.stage)
        patients = state.patients[:, 0]
        training = patients[:, 0]
        site_patients = shown(patients.sum(axis=(1, 2)), noise * patients[0].size ** 0.5)
        by_class = shown(training.sum(axis=0), noise * len(training) ** 0.5)
        all_patients = whole(float(shown(patients.sum(), noise * patients.size**0.5)))
        training_patients = whole(float(shown(training.sum(), noise * training.size**0.5)))
        results.sites = {
            site: SiteCounts(rows=whole(size), patients=whole(size), excluded=None)
            for site, size in zip(history.sites, site_patients, strict=True)
        }
        training_by_class = counts_by_name(study.outcome.groups, by_class)
        results.training_patients = TrainingPatients(
            saved=training_by_class, split=training_by_class
        )
        results.totals = Totals(
            rows=None, patients=all_patients, training_patients=training_patients
        )
        spent = {}
        for site, size in zip(history.sites, site_sizes(state.patients), strict=True):
            epsilon, spends = budget.spent(study, float(size))
            entries = [spend._asdict() for spend in spends]
            spent[site] = Spent(epsilon=epsilon, delta=study.privacy.delta, history=entries)
        results.privacy = PrivacyResults(
            noise=study.privacy.noise, patients=all_patients, sites=spent, tradeoff=None
        )


@dataclass(frozen=True)
class NoisyCells:
    """The sites' noisy counts of patients in the cells of Table 1.

    levels: [site, cell].
    missing: [site, feature].
    bins: [site, number, band of its range].
    """

    levels: Array = unknown()
    missing: Array = unknown()
    bins: Array = unknown()


class PrivateTable(Method[NoisyCells]):
    """Counts each site's patients in the cells of Table 1, with noise."""

    kind = "private_table"
    activity = "Describing the patients"
    requests = (NoisyTable,)

    def start(self, history: History) -> NoisyCells:
        return NoisyCells()

    def ask(self, state: NoisyCells) -> Request | None:
        return None if state.levels.size else NoisyTable(stage=self.stage.name)

    def tell(self, state: NoisyCells, answer: Arrays) -> NoisyCells:
        return NoisyCells(**answer)

    def answer(self, request: Request, site: Site) -> Arrays:
        counts = {
            name: np.zeros(shape)
            for name, shape in request.reply_shape(self.study, self.stage).items()
        }
        features = list(self.study.features.values())
        shares = site.rows.shares
        counts["missing"] = shares @ np.isnan(site.rows.values)
        for index, place in variables(self.study):
            values = values_of(site.rows, index)
            is_recorded = ~np.isnan(values)
            if isinstance(place, slice):
                counts["levels"][place] = np.bincount(
                    values[is_recorded].astype(int), shares[is_recorded], place.stop - place.start
                )
            elif isinstance(feature := features[index], Number):
                low, high = feature.range
                inner_edges: Array = np.linspace(low, high, NUMBER_BINS + 1)[1:-1]
                band = inner_edges.searchsorted(values[is_recorded])
                counts["bins"][place] = np.bincount(band, shares[is_recorded], NUMBER_BINS)
        return counts

    def publish(self, state: NoisyCells, history: History, results: Results) -> None:
        """Publish Table 1, with no tests, and with quartiles interpolated within bands."""
        noise = noise_in(history, self.stage)
        sites = len(history.sites)
        column_noise = np.array([noise * sites**0.5, *[noise] * sites])
        levels = _with_total(state.levels)
        missing = _with_total(state.missing)
        bins = _with_total(state.bins)
        ranges = [
            feature.range for feature in self.study.features.values() if isinstance(feature, Number)
        ]
        quartiles = np.full((*bins.shape[:2], 3), np.nan)
        for column, number in np.ndindex(*bins.shape[:2]):
            quartiles[column, number] = _quartiles(
                bins[column, number], ranges[number], float(column_noise[column])
            )
        figures = ShownColumns(
            shown(levels, column_noise[:, None]), shown(missing, column_noise[:, None]), quartiles
        )
        results.table_one = table_results.assemble(self.study, history.sites, figures)


def _with_total(by_site: Array) -> Array:
    return np.concatenate([by_site.sum(axis=0, keepdims=True), by_site])


def _quartiles(counts: Array, declared_range: list[float], noise: float) -> Array:
    """A number's quartiles from its noisy histogram; NaN if the noise swamps that."""
    if noise * len(counts) ** 0.5 > MOST_NOISE * counts.sum():
        return np.full(3, np.nan)
    shares: Array = np.append(0, counts.cumsum() / counts.sum())
    share_below: Array = np.maximum.accumulate(shares)
    edges = np.linspace(declared_range[0], declared_range[1], len(share_below))
    return blur(np.interp([0.25, 0.5, 0.75], share_below, edges), 3)
