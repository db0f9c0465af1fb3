"""Which test patients the results cover, settled once for all models and arms.

A result needs `min_cell` test patients of each class, and so does whatever is left when results
are subtracted from one another. So:

- A site with fewer is left out of every total, unless such sites together have enough.
- The patients outside a feature's shown subgroups join its largest subgroup if they are fewer than
  `min_cell`. If only one of their classes is that small, the smallest subgroup sends just its
  AUROC and its observed over expected, which sum no scores by outcome.
- Of two subgroups that differ by a few patients, the later is withheld.

The counts are blinded, so the coordinator learns these decisions and no small count.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fedcohort_core.arrays import Array, Arrays, named, unknown
from fedcohort_core.disclosure import BLEND_SITES, resting_on
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.request import Request
from fedcohort_core.results import names
from fedcohort_core.results.results import Results
from fedcohort_core.site.rows import Rows
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST, untested_classes
from fedcohort_core.study.study import Study
from fedcohort_strategies.prepare.census import Counts, patients_by_class
from fedcohort_strategies.prepare.requests import coverage

CLASSES, SITES, SMALL_SITES, SUBGROUPS, REMAINDERS, ANNOUNCE, DONE = range(7)


@dataclass(frozen=True)
class Coverage:
    """
    untested, present: [class], whether it stays in training, and whether it has a test patient.
    shows: [site], whether it has results of its own.
    blend: whether the other sites are in the totals. has_totals, has_within: whether there are any.
    shown_subgroups, takes_remainder, ranking_only: [subgroup] flags.
    has_remainder: [partition], whether some patients stay outside its shown subgroups.
    """

    min_cell: int
    untested: Array
    step: int = CLASSES
    present: Array = unknown()
    shows: Array = unknown()
    blend: bool = False
    has_totals: bool = False
    has_within: bool = False
    shown_subgroups: Array = unknown()
    takes_remainder: Array = unknown()
    ranking_only: Array = unknown()
    has_remainder: Array = unknown()

    @property
    def covered(self) -> Array:
        """[site]: whether its test rows are in the totals."""
        return np.asarray((self.shows | self.blend) & self.has_totals)


class Cover(Method[Coverage]):
    """Settles which sites and subgroups the results cover, and tells the sites."""

    kind = "coverage"
    activity = "Counting patients"
    requests = (
        coverage.TestedClasses,
        coverage.ShowsResults,
        coverage.SmallSites,
        coverage.SubgroupCells,
        coverage.Remainders,
        coverage.SetCoverage,
    )

    def start(self, history: History) -> Coverage:
        untested = untested_classes(self.study, history.get(Counts).trained, history.min_cell)
        return Coverage(history.min_cell, untested)

    def ask(self, state: Coverage) -> Request | None:
        stage, min_cell = self.stage.name, state.min_cell
        return (
            coverage.TestedClasses(stage=stage, untested=state.untested),
            coverage.ShowsResults(stage=stage, present=state.present),
            coverage.SmallSites(stage=stage, min_cell=min_cell),
            coverage.SubgroupCells(stage=stage, min_cell=min_cell, blend=state.blend),
            coverage.Remainders(stage=stage, min_cell=min_cell, shown=state.shown_subgroups),
            coverage.SetCoverage(
                stage=stage,
                blend=state.blend,
                has_within=state.has_within,
                shown_subgroups=state.shown_subgroups,
                takes_remainder=state.takes_remainder,
            ),
            None,
        )[state.step]

    def tell(self, state: Coverage, answer: Arrays) -> Coverage:
        step, state = state.step, replace(state, step=state.step + 1)
        if step == CLASSES:
            return replace(state, present=answer["present"] > 0)
        if step == SITES:
            return replace(state, shows=answer["shows"] > 0)
        if step == SMALL_SITES:
            state = _with_sites(state, answer)
            return state if self.study.subgroups else replace(state, step=ANNOUNCE)
        if step == SUBGROUPS:
            return _with_subgroups(state, answer)
        return self._with_remainders(state, answer) if step == REMAINDERS else state

    def answer(self, request: Request, site: Site) -> Arrays:
        if isinstance(request, coverage.TestedClasses):
            site.keep_in_training(request.untested)
        tested = (site.roles[self.study.tested] == TEST).any(axis=0)
        patients, blinding = patients_by_class(site, tested), site.blinding(*request.exchange)
        if isinstance(request, coverage.TestedClasses):
            return {"present": blinding.at_least(patients, 1)}
        if isinstance(request, coverage.ShowsResults):
            fewest = patients[request.present].min() if request.present.sum() > 1 else 0
            shows = fewest >= site.min_cell
            site.memory["shows"] = named(shows=shows, present=request.present, fewest=fewest)
            return resting_on(site.min_cell, shows=np.array(shows))
        own = site.memory["shows"]
        if isinstance(request, coverage.SmallSites):
            return {
                "with_every_class": np.array(own["fewest"] > 0 and not own["shows"]),
                "hidden": blinding.at_least(patients * ~own["shows"], request.min_cell),
                "shown": blinding.at_least(patients * own["shows"], request.min_cell),
            }
        if isinstance(request, coverage.SetCoverage):
            site.memory["coverage"] = named(**request.model_dump(exclude={"stage", "round"}))
            return {}
        if isinstance(request, coverage.SubgroupCells):
            site.memory["covered"] = named(covered=own["shows"] or request.blend)
        members = subgroup_rows(site) & tested & site.memory["covered"]["covered"]
        if isinstance(request, coverage.SubgroupCells):
            cells = np.array([patients_by_class(site, rows) for rows in members])
            least = np.reshape([1, request.min_cell], (2, 1, 1))
            return {
                "cells": blinding.at_least(cells, request.min_cell),
                "apart": blinding.at_least(np.tile(_apart(site, members), (2, 1, 1)), least),
            }
        assert isinstance(request, coverage.Remainders)
        outside = remainder_rows(self.study, members, request.shown) & tested
        outside &= site.memory["covered"]["covered"]
        sizes = np.array([site.rows.count_patients(rows) for rows in outside])
        cells = np.array([patients_by_class(site, rows) for rows in outside])
        least = np.reshape([1, request.min_cell], (2, 1))
        return {
            "sizes": np.array(list(map(site.rows.count_patients, members))) * request.shown,
            "remainder": blinding.at_least(np.tile(sizes, (2, 1)), least),
            "cells": blinding.at_least(cells, request.min_cell),
        }

    def conclude(self, state: Coverage, history: History) -> None:
        history.put(state)

    def publish(self, state: Coverage, history: History, results: Results) -> None:
        sites = zip(history.sites, state.covered, strict=True)
        results.sites_left_out_of_all = [site for site, is_covered in sites if not is_covered]
        subgroups = zip(self.study.subgroups, state.takes_remainder, strict=True)
        results.subgroups_with_remainder = [subgroup.name for subgroup, takes in subgroups if takes]
        results.notes += _notes(self.study, results.sites_left_out_of_all, state)

    def _with_remainders(self, state: Coverage, answer: Arrays) -> Coverage:
        exists, is_large = answer["remainder"] > 0
        is_sound = (answer["cells"][:, state.present] > 0).all(axis=1)
        takes_remainder, ranking_only = np.zeros((2, len(self.study.subgroups)), dtype=bool)
        for partition in np.flatnonzero(exists & ~is_sound):
            shown = np.flatnonzero(state.shown_subgroups & (partitions(self.study) == partition))
            if len(shown) and is_large[partition]:
                ranking_only[shown[answer["sizes"][shown].argmin()]] = True
            elif len(shown):
                takes_remainder[shown[answer["sizes"][shown].argmax()]] = True
        return replace(
            state,
            takes_remainder=takes_remainder,
            ranking_only=ranking_only,
            has_remainder=is_large,
        )


def _with_sites(state: Coverage, answer: Arrays) -> Coverage:
    def has_enough(name: str) -> bool:
        return bool(state.present.sum() > 1 and (answer[name][state.present] > 0).all())

    are_many = bool(answer["with_every_class"] >= BLEND_SITES)
    blend = has_enough("hidden") and (are_many or not state.shows.any())
    has_totals = blend or has_enough("shown")
    return replace(
        state, blend=blend, has_totals=has_totals, has_within=are_many if blend else has_totals
    )


def _with_subgroups(state: Coverage, answer: Arrays) -> Coverage:
    shown = (answer["cells"][:, state.present] > 0).all(axis=1) & state.has_totals
    differ, differ_enough = answer["apart"] > 0
    for group in np.flatnonzero(shown):
        is_near = differ[group, :group] & ~differ_enough[group, :group]
        shown[group] = not (is_near & shown[:group]).any()
    return replace(state, shown_subgroups=shown)


def _apart(site: Site, members: Array) -> Array:
    """[subgroup, subgroup]: the patients who are in just one of the two."""
    flags = site.rows.by_patient(members.T).astype(np.float32)
    only_first = flags.T @ (1 - flags)
    return np.asarray(only_first + only_first.T, dtype=float)


def described_patients(site: Site) -> Rows:
    """The first row of each patient who is in Table 1's totals.

    Where the test rows are fixed, those totals less the training rows' and the covered test rows'
    are the test rows of the sites that are left out. So such a site omits them if they are few.
    """
    tested = site.roles[0] == TEST
    is_covered = site.memory["shows"]["shows"] or site.memory["coverage"]["blend"]
    if not is_covered and 0 < site.rows.count_patients(tested) < site.min_cell:
        return site.rows.take(~tested).first
    return site.rows.first


def partitions(study: Study) -> Array:
    """[subgroup]: the partition that each belongs to."""
    return np.array([subgroup.partition for subgroup in study.subgroups], dtype=int)


def subgroup_rows(site: Site) -> Array:
    """[subgroup, row] flags, by the study's definitions."""
    members = np.zeros((len(site.study.subgroups), len(site.rows)), dtype=bool)
    for flags, subgroup in zip(members, site.study.subgroups, strict=True):
        values = site.rows.values[:, subgroup.feature]
        flags[:] = (values >= subgroup.low) & (values < subgroup.high)
    return members


def remainder_rows(study: Study, members: Array, shown: Array) -> Array:
    """[partition, row]: whether a row is in none of the partition's shown subgroups."""
    belongs = partitions(study) == np.arange(len(study.validation.subgroups))[:, None]
    return np.array([~members[own & shown].any(axis=0) for own in belongs])


def covered_subgroups(site: Site) -> Array:
    """[each subgroup and then each partition's remainder, row] flags, as the totals have them."""
    study, told, members = site.study, site.memory["coverage"], subgroup_rows(site)
    remainders = remainder_rows(study, members, told["shown_subgroups"])
    for group in np.flatnonzero(told["takes_remainder"]):
        members[group] |= remainders[study.subgroups[group].partition]
    return np.vstack([members & told["shown_subgroups"][:, None], remainders])


def _notes(study: Study, left_out: list[str], state: Coverage) -> Iterator[str]:
    min_cell = state.min_cell
    for name, is_untested in zip(study.outcome.groups, state.untested, strict=True):
        if is_untested:
            yield (
                f'The class "{name}" is never tested: a split would leave fewer than {min_cell} of '
                "its patients on one side, where the sums would expose them. They all train the "
                "models. A test_fraction nearer to 0.5, or a fixed split, may leave enough."
            )
    if state.has_totals and left_out:
        yield (
            f"The results on all test rows and within sites leave out {', '.join(left_out)}, with "
            "too few test patients in a class: a total less the other sites' results would give "
            "theirs away."
        )
    has_fixed_test_rows = 0 in study.tested
    if has_fixed_test_rows and study.report.table_one and not state.covered.all():
        yield (
            f"If a site that is left out of the results has fewer than {min_cell} test patients, "
            "Table 1's totals leave those patients out too."
        )
    shown = names.subgroups(study)
    flags = zip(study.subgroups, state.takes_remainder, state.ranking_only, strict=True)
    for subgroup, takes_remainder, ranking_only in flags:
        if takes_remainder:
            yield (
                f'The subgroup "{shown[subgroup.name]}" includes the fewer than {min_cell} test '
                "patients who are in no other shown subgroup of that feature. Subtraction would "
                "otherwise give them away."
            )
        if ranking_only:
            yield (
                f'The subgroup "{shown[subgroup.name]}" has only its AUROC and observed over '
                "expected. More would give away, by subtraction, the patients in no shown subgroup."
            )
