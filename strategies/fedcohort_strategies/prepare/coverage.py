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
from enum import IntEnum

import numpy as np

from fedcohort_core.arrays import Array, Arrays, named, unknown
from fedcohort_core.disclosure import BLEND_SITES, resting_on
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.request import Request
from fedcohort_core.results import names
from fedcohort_core.results.results import Results
from fedcohort_core.site.blinding import Blinding
from fedcohort_core.site.rows import Rows
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST, untested_classes
from fedcohort_core.study.study import Study
from fedcohort_strategies.prepare.census import Counts, patients_by_class
from fedcohort_strategies.prepare.requests import coverage


class Step(IntEnum):
    """The exchanges that settle the coverage, in order."""

    CLASSES = 0
    SITES = 1
    SMALL_SITES = 2
    SUBGROUPS = 3
    REMAINDERS = 4
    ANNOUNCE = 5
    DONE = 6


@dataclass(frozen=True)
class Coverage:
    """The classes, sites and subgroups that have enough test patients for results.

    untested, present: [class], whether it stays in training, and whether it has a test patient.
    shows: [site], whether it has results of its own.
    blend: whether the other sites are in the totals.
    has_totals, has_within: whether there are results on all test rows, and means within sites.
    shown_subgroups, takes_remainder, ranking_only: [subgroup] flags.
    has_remainder: [partition], whether some patients stay outside its shown subgroups.
    """

    min_cell: int
    untested: Array
    step: int = Step.CLASSES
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
        """Whether each site's test rows are in the totals, as [site] flags."""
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
        stage = self.stage.name
        min_cell = state.min_cell
        match state.step:
            case Step.CLASSES:
                return coverage.TestedClasses(stage=stage, untested=state.untested)
            case Step.SITES:
                return coverage.ShowsResults(stage=stage, present=state.present)
            case Step.SMALL_SITES:
                return coverage.SmallSites(stage=stage, min_cell=min_cell)
            case Step.SUBGROUPS:
                return coverage.SubgroupCells(stage=stage, min_cell=min_cell, blend=state.blend)
            case Step.REMAINDERS:
                shown = state.shown_subgroups
                return coverage.Remainders(stage=stage, min_cell=min_cell, shown=shown)
            case Step.ANNOUNCE:
                return coverage.SetCoverage(
                    stage=stage,
                    blend=state.blend,
                    has_within=state.has_within,
                    shown_subgroups=state.shown_subgroups,
                    takes_remainder=state.takes_remainder,
                )
        return None

    def tell(self, state: Coverage, answer: Arrays) -> Coverage:
        answered_step = state.step
        state = replace(state, step=answered_step + 1)
        match answered_step:
            case Step.CLASSES:
                return replace(state, present=answer["present"] > 0)
            case Step.SITES:
                return replace(state, shows=answer["shows"] > 0)
            case Step.SMALL_SITES:
                state = _with_sites(state, answer)
                return state if self.study.subgroups else replace(state, step=Step.ANNOUNCE)
            case Step.SUBGROUPS:
                return _with_subgroups(state, answer)
            case Step.REMAINDERS:
                return self._with_remainders(state, answer)
        return state

    def answer(self, request: Request, site: Site) -> Arrays:
        if isinstance(request, coverage.TestedClasses):
            site.keep_in_training(request.untested)
        is_tested = (site.roles[self.study.tested] == TEST).any(axis=0)
        patients = patients_by_class(site, is_tested)
        blinding = site.blinding(*request.exchange)
        match request:
            case coverage.TestedClasses():
                return {"present": blinding.at_least(patients, 1)}
            case coverage.ShowsResults():
                return _shows_results(request, site, patients)
            case coverage.SmallSites():
                return _small_sites(request, site, patients, blinding)
            case coverage.SubgroupCells():
                return _subgroup_cells(request, site, is_tested, blinding)
            case coverage.Remainders():
                return _remainders(request, site, is_tested, blinding)
        assert isinstance(request, coverage.SetCoverage)
        site.memory["coverage"] = named(**request.model_dump(exclude={"stage", "round"}))
        return {}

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
        takes_remainder = np.zeros(len(self.study.subgroups), dtype=bool)
        ranking_only = np.zeros(len(self.study.subgroups), dtype=bool)
        for partition in np.flatnonzero(exists & ~is_sound):
            shown = np.flatnonzero(state.shown_subgroups & (partitions(self.study) == partition))
            if not len(shown):
                continue
            sizes = answer["sizes"][shown]
            if is_large[partition]:
                ranking_only[shown[sizes.argmin()]] = True
            else:
                takes_remainder[shown[sizes.argmax()]] = True
        return replace(
            state,
            takes_remainder=takes_remainder,
            ranking_only=ranking_only,
            has_remainder=is_large,
        )


def _shows_results(request: coverage.ShowsResults, site: Site, patients: Array) -> Arrays:
    fewest = patients[request.present].min() if request.present.sum() > 1 else 0
    shows = fewest >= site.min_cell
    site.memory["shows"] = named(shows=shows, present=request.present, fewest=fewest)
    return resting_on(site.min_cell, shows=np.array(shows))


def _small_sites(
    request: coverage.SmallSites, site: Site, patients: Array, blinding: Blinding
) -> Arrays:
    shows = site.memory["shows"]["shows"]
    has_every_class = site.memory["shows"]["fewest"] > 0
    return {
        "with_every_class": np.array(has_every_class and not shows),
        "hidden": blinding.at_least(patients * ~shows, request.min_cell),
        "shown": blinding.at_least(patients * shows, request.min_cell),
    }


def _subgroup_cells(
    request: coverage.SubgroupCells, site: Site, is_tested: Array, blinding: Blinding
) -> Arrays:
    site.memory["covered"] = named(covered=site.memory["shows"]["shows"] or request.blend)
    members = subgroup_rows(site) & is_tested & site.memory["covered"]["covered"]
    cells = np.array([patients_by_class(site, rows) for rows in members])
    apart = np.tile(_apart(site, members), (2, 1, 1))
    any_and_enough = np.reshape([1, request.min_cell], (2, 1, 1))
    return {
        "cells": blinding.at_least(cells, request.min_cell),
        "apart": blinding.at_least(apart, any_and_enough),
    }


def _remainders(
    request: coverage.Remainders, site: Site, is_tested: Array, blinding: Blinding
) -> Arrays:
    is_counted = is_tested & site.memory["covered"]["covered"]
    members = subgroup_rows(site) & is_counted
    remainders = remainder_rows(site.study, members, request.shown) & is_counted
    subgroup_sizes = np.array([site.rows.count_patients(rows) for rows in members])
    remainder_sizes = np.array([site.rows.count_patients(rows) for rows in remainders])
    cells = np.array([patients_by_class(site, rows) for rows in remainders])
    any_and_enough = np.reshape([1, request.min_cell], (2, 1))
    return {
        "sizes": subgroup_sizes * request.shown,
        "remainder": blinding.at_least(np.tile(remainder_sizes, (2, 1)), any_and_enough),
        "cells": blinding.at_least(cells, request.min_cell),
    }


def _with_sites(state: Coverage, answer: Arrays) -> Coverage:
    def has_enough(patients: Array) -> bool:
        return bool(state.present.sum() > 1 and (patients[state.present] > 0).all())

    has_many_small_sites = bool(answer["with_every_class"] >= BLEND_SITES)
    blend = has_enough(answer["hidden"]) and (has_many_small_sites or not state.shows.any())
    has_totals = blend or has_enough(answer["shown"])
    has_within = has_many_small_sites if blend else has_totals
    return replace(state, blend=blend, has_totals=has_totals, has_within=has_within)


def _with_subgroups(state: Coverage, answer: Arrays) -> Coverage:
    shown = (answer["cells"][:, state.present] > 0).all(axis=1) & state.has_totals
    differ, differ_enough = answer["apart"] > 0
    for group in np.flatnonzero(shown):
        is_near = differ[group, :group] & ~differ_enough[group, :group]
        shown[group] = not (is_near & shown[:group]).any()
    return replace(state, shown_subgroups=shown)


def _apart(site: Site, members: Array) -> Array:
    """Count the patients who are in just one of two subgroups. Returns [subgroup, subgroup]."""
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
    """The partition that each subgroup belongs to, as [subgroup]."""
    return np.array([subgroup.partition for subgroup in study.subgroups], dtype=int)


def subgroup_rows(site: Site) -> Array:
    """Flag the rows of each subgroup, by the study's definitions. Returns [subgroup, row]."""
    members = np.zeros((len(site.study.subgroups), len(site.rows)), dtype=bool)
    for flags, subgroup in zip(members, site.study.subgroups, strict=True):
        values = site.rows.values[:, subgroup.feature]
        flags[:] = (values >= subgroup.low) & (values < subgroup.high)
    return members


def remainder_rows(study: Study, members: Array, shown: Array) -> Array:
    """Flag the rows that are in none of a partition's shown subgroups. Returns [partition, row].

    members: [subgroup, row] flags. shown: [subgroup] flags.
    """
    belongs = partitions(study) == np.arange(len(study.validation.subgroups))[:, None]
    return np.array([~members[in_partition & shown].any(axis=0) for in_partition in belongs])


def covered_subgroups(site: Site) -> Array:
    """Flag the rows of each subgroup as the totals have them, with any remainder that it takes.

    Returns [each subgroup and then each partition's remainder, row].
    """
    study = site.study
    shown = site.memory["coverage"]["shown_subgroups"]
    takes_remainder = site.memory["coverage"]["takes_remainder"]
    members = subgroup_rows(site)
    remainders = remainder_rows(study, members, shown)
    for subgroup in np.flatnonzero(takes_remainder):
        members[subgroup] |= remainders[study.subgroups[subgroup].partition]
    return np.vstack([members & shown[:, None], remainders])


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
    titles = names.subgroups(study)
    flags = zip(study.subgroups, state.takes_remainder, state.ranking_only, strict=True)
    for subgroup, takes_remainder, ranking_only in flags:
        if takes_remainder:
            yield (
                f'The subgroup "{titles[subgroup.name]}" includes the fewer than {min_cell} test '
                "patients who are in no other shown subgroup of that feature. Subtraction would "
                "otherwise give them away."
            )
        if ranking_only:
            yield (
                f'The subgroup "{titles[subgroup.name]}" has only its AUROC and observed over '
                "expected. More would give away, by subtraction, the patients in no shown subgroup."
            )
