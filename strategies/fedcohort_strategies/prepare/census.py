"""How many patients there are, and whether they are enough to train and test on."""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from fedcohort_core.arrays import Array, Arrays, named, unknown
from fedcohort_core.cohort.definition import UNMAPPED
from fedcohort_core.disclosure import resting_on, rounded
from fedcohort_core.errors import InputError
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method, Releases, as_usual
from fedcohort_core.protocol.request import Request
from fedcohort_core.results.results import (
    Results,
    SiteCounts,
    TrainingPatients,
    counts_by_name,
    whole,
)
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST, untested_classes
from fedcohort_core.study.study import Study
from fedcohort_strategies.prepare.requests.description import Attrition, Headcount, SiteSize


class Step(IntEnum):
    """The exchanges of a census, in order. A study with no cohort rules skips the first."""

    ATTRITION = 0
    SITE_SIZE = 1
    HEADCOUNT = 2


@dataclass(frozen=True)
class Counts:
    """The rows and patients that the census has counted so far.

    step: how many exchanges are done.
    rows, excluded: [site], and removed: [site, cohort step], NaN where withheld.
    trained: [replicate, class] patients, as the splits were drawn.
    patients: of the saved model, each once however many classes their rows have.
    """

    min_cell: int
    step: int = 0
    rows: Array = unknown()
    excluded: Array = unknown()
    removed: Array = unknown()
    trained: Array = unknown()
    patients: float = 0
    has_test_rows: bool = False


class Census(Method[Counts]):
    """Counts each site's rows, and the federation's training patients in each class."""

    kind = "census"
    activity = "Counting patients"

    def releases(self) -> Releases:
        if self.study.cohort:
            return as_usual(SiteSize, Headcount, Attrition)
        return as_usual(SiteSize, Headcount)

    def start(self, history: History) -> Counts:
        return Counts(history.min_cell)

    def ask(self, state: Counts) -> Request | None:
        first_step = Step.ATTRITION if self.study.cohort else Step.SITE_SIZE
        match first_step + state.step:
            case Step.ATTRITION:
                return Attrition(stage=self.stage.name)
            case Step.SITE_SIZE:
                return SiteSize(stage=self.stage.name)
            case Step.HEADCOUNT:
                return Headcount(stage=self.stage.name)
        return None

    def tell(self, state: Counts, answer: Arrays) -> Counts:
        state = replace(state, step=state.step + 1)
        if "removed" in answer:
            return replace(state, removed=answer["removed"])
        if "rows" in answer:
            return replace(state, rows=answer["rows"], excluded=answer["excluded"])
        return replace(
            state,
            trained=answer["trained"],
            patients=float(answer["patients"]),
            has_test_rows=bool(answer["tested"]),
        )

    def answer(self, request: Request, site: Site) -> Arrays:
        rows = site.rows
        if isinstance(request, Attrition):
            # A site that was given a finished table has nothing to tell, and so it is withheld.
            untold = np.zeros((2, *request.reply_shape(self.study, self.stage)["removed"]))
            counts, patients = rows.attrition if rows.attrition.size else untold
            return resting_on(patients, removed=counts)
        if isinstance(request, SiteSize):
            dropped = resting_on(rows.excluded, excluded=np.array(rows.excluded))
            return resting_on(rows.patients, rows=np.array(len(rows))) | dropped
        has_test_rows = (site.drawn_roles[self.study.tested] == TEST).any()
        patients = rows.count_patients(site.drawn_roles[0] != TEST)
        return named(trained=training_patients(site), patients=patients, tested=has_test_rows)

    def conclude(self, state: Counts, history: History) -> None:
        history.put(state)

    def publish(self, state: Counts, history: History, results: Results) -> None:
        study = self.study
        results.sites = {
            site: SiteCounts(rows=whole(rows), excluded=whole(excluded) if study.drops_rows else 0)
            for site, rows, excluded in zip(history.sites, state.rows, state.excluded, strict=True)
        }
        untested = untested_classes(study, state.trained, state.min_cell)
        trained = np.where(untested, state.trained[0], state.trained)
        trained = rounded(trained, trained, state.min_cell)
        results.training_patients = TrainingPatients(
            saved=counts_by_name(study.outcome.groups, trained[0]),
            split=counts_by_name(study.outcome.groups, trained[study.tested.start]),
        )
        results.distinct_training_patients = None
        if state.patients < state.trained[0].sum():
            results.distinct_training_patients = 5 * round(state.patients / 5)
        results.attrition = None
        if study.cohort:
            steps = [*study.cohort.steps, *UNMAPPED]
            results.attrition = {
                site: counts_by_name(steps, removed)
                for site, removed in zip(history.sites, state.removed, strict=True)
            }
        results.notes += _notes_on_exposure(study, len(history.sites))


class TrainingCensus(Census):
    """The census of a study that trains, which stops the run if the patients are too few."""

    def check(self, state: Counts) -> None:
        if state.trained.size:
            self._require_both_sides(state)
            self._require_each_class(state.trained, state.min_cell)

    def publish(self, state: Counts, history: History, results: Results) -> None:
        super().publish(state, history, results)
        for name, patients in zip(self.study.outcome.groups, state.trained[0], strict=True):
            if not patients:
                results.notes.append(f'No training patient is in the class "{name}".')

    def _require_both_sides(self, state: Counts) -> None:
        split = self.study.validation.split
        if not state.trained[: self.study.tested.stop].sum(axis=1).all():
            cause = f'every row of "{split.column}" is a test row' if split else "too few patients"
            raise InputError(f"The training split is empty: {cause}.")
        if not state.has_test_rows:
            cause = (
                f'no row has {split.test} in the column "{split.column}"'
                if split
                else "test_fraction is too small for so few patients"
            )
            raise InputError(f"The test split is empty: {cause}.")

    def _require_each_class(self, trained: Array, min_cell: int) -> None:
        outcome = self.study.outcome
        with_all_sites, without_a_site = np.split(trained, [self.study.tested.stop])
        saved = with_all_sites[0]
        for index, name in enumerate(outcome.groups):
            if not saved[index] and np.count_nonzero(saved) >= 2:
                continue
            if saved[index] < min_cell or not with_all_sites[:, index].all():
                raise InputError(
                    f'Too few training patients have "{outcome.column}" {name}. The sites together '
                    f"need {min_cell} of each class, or the sums would expose them."
                )
            if without_a_site[:, index].min(initial=min_cell) < min_cell:
                raise InputError(
                    f"leave_one_site_out needs more sites: without one of them, fewer than "
                    f'{min_cell} training patients have "{outcome.column}" {name}.'
                )


def _notes_on_exposure(study: Study, sites: int) -> list[str]:
    notes = []
    if sites == 1:
        notes.append("There is a single site, so nothing hides its sums from the coordinator.")
    if sites == 2:
        notes.append("With two sites, each could work out the other's part of a sum.")
    if study.exposures:
        means = "; ".join(study.exposures)
        notes.append(f"The coordinator could see a site's own model or sums, by {means}.")
    return notes


def training_patients(site: Site) -> Array:
    """Count a site's training patients, as the splits were drawn. Returns [replicate, class]."""
    return np.array([patients_by_class(site, roles != TEST) for roles in site.drawn_roles])


def patients_by_class(site: Site, chosen: Array) -> Array:
    """Count the distinct patients of each class among some rows. chosen: [row] flags."""
    rows = site.rows
    classes = range(len(site.study.outcome.groups))
    return np.array([rows.count_patients(chosen & (rows.outcome == index)) for index in classes])
