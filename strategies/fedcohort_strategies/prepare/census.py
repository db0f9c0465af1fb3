"""How many patients there are, and whether they are enough to train and test on."""

from dataclasses import dataclass, replace

import numpy as np

from fedcohort_core.arrays import Array, Arrays, named, unknown
from fedcohort_core.disclosure import resting_on
from fedcohort_core.errors import InputError
from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.request import Request
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST
from fedcohort_strategies.prepare.requests.description import Attrition, Headcount, SiteSize


@dataclass(frozen=True)
class Counts:
    """
    rows, excluded: [site], and removed: [site, step], NaN where withheld.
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


class Census(Method[Counts]):
    def ask(self, state: Counts) -> Request | None:
        kinds: list[type[Request]] = [SiteSize, Headcount]
        if self.study.cohort:
            kinds.insert(0, Attrition)
        return kinds[state.step](stage=self.stage.name) if state.step < len(kinds) else None

    def tell(self, state: Counts, answer: Arrays) -> Counts:
        state = replace(state, step=state.step + 1)
        if "removed" in answer:
            return replace(state, removed=answer["removed"])
        if "rows" in answer:
            return replace(state, rows=answer["rows"], excluded=answer["excluded"])
        if not self.study.external:
            self._check(answer["trained"], bool(answer["tested"]), state.min_cell)
        return replace(state, trained=answer["trained"], patients=float(answer["patients"]))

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
        tested = (site.drawn_roles[self.study.tested] == TEST).any()
        patients = rows.count_patients(site.drawn_roles[0] != TEST)
        return named(trained=training_patients(site), patients=patients, tested=tested)

    def _check(self, trained: Array, tested: bool, min_cell: int) -> None:
        split, outcome = self.study.validation.split, self.study.outcome
        own = trained[: self.study.tested.stop]
        if not own.sum(axis=1).all():
            cause = f'every row of "{split.column}" is a test row' if split else "too few patients"
            raise InputError(f"The training split is empty: {cause}.")
        if not tested:
            cause = (
                f'no row has {split.test} in the column "{split.column}"'
                if split
                else "test_fraction is too small for so few patients"
            )
            raise InputError(f"The test split is empty: {cause}.")
        for index, name in enumerate(outcome.groups):
            if not own[0, index] and np.count_nonzero(own[0]) >= 2:
                continue
            if own[0, index] < min_cell or not own[:, index].all():
                raise InputError(
                    f'Too few training patients have "{outcome.column}" {name}. The sites together '
                    f"need {min_cell} of each class, or the sums would expose them."
                )
            if trained[len(own) :, index].min(initial=min_cell) < min_cell:
                raise InputError(
                    f"leave_one_site_out needs more sites: without one of them, fewer than "
                    f'{min_cell} training patients have "{outcome.column}" {name}.'
                )


def training_patients(site: Site) -> Array:
    """[replicate, class], as the splits were drawn."""
    return np.array([patients_by_class(site, role != TEST) for role in site.drawn_roles])


def patients_by_class(site: Site, chosen: Array) -> Array:
    """chosen: [row] flags. Returns [class]: the distinct patients among those rows."""
    rows, classes = site.rows, range(len(site.study.outcome.groups))
    return np.array([rows.count_patients(chosen & (rows.outcome == index)) for index in classes])
