"""A site's test rows under each arm's models. Nothing here leaves the site."""

from contextlib import suppress
from functools import cached_property

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.disclosure import blur
from fedcohort_core.protocol.stages import Stage
from fedcohort_core.results.results import StewardResults
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST
from fedcohort_core.study.encoding import Scaling
from fedcohort_core.study.study import Study
from fedcohort_strategies.outcomes import arms
from fedcohort_strategies.outcomes.classes import metrics
from fedcohort_strategies.outcomes.classes.metrics import METRICS
from fedcohort_strategies.outcomes.classes.problems import (
    Splits,
    one_vs_rest,
    sound_at_one_site,
)
from fedcohort_strategies.prepare.coverage import covered_subgroups


def thresholds(study: Study, scaling: Scaling) -> Array:
    """The risks from which a patient is flagged, by training rows alone, as [replicate, output].

    For a calibrated model the prevalence is the threshold that maximises Youden's index.
    """
    declared = study.validation.threshold
    prevalence = scaling.prevalence[:, -study.outcome.outputs :]
    if declared == "prevalence":
        return np.asarray(np.clip(prevalence, 1e-6, 0.99))
    return np.full(prevalence.shape, declared)


def shared_thresholds(study: Study, scaling: Scaling) -> Array:
    """Each output's threshold for every arm and repeat, with the digits that are published."""
    exact = thresholds(study, scaling)[0]
    return blur(exact, digits=4) if study.validation.threshold == "prevalence" else exact


class TestRows:
    """The test rows of one arm or subgroup at one site."""

    def __init__(self, site: Site, stage: Stage) -> None:
        self._site = site
        self._stage = stage
        self._replicates = list(site.study.tested)
        if stage.arm == "left_out":
            self._replicates = [site.study.left_out[site.place]]

    @classmethod
    def of(cls, site: Site, stage: Stage) -> TestRows:
        """The stage's test rows, from the site's cache if an earlier request made them."""
        return site.cached("test rows", stage, lambda: cls(site, stage))

    @cached_property
    def shows(self) -> bool:
        """Whether the site has enough test patients for results of its own."""
        return bool(self._site.memory["shows"]["shows"])

    @cached_property
    def in_totals(self) -> bool:
        """Whether the site's rows count towards the results on all test rows."""
        return self.shows or bool(self._site.memory["coverage"]["blend"])

    @cached_property
    def in_within(self) -> bool:
        """Whether the site's results count towards the mean within sites."""
        return self.in_totals and bool(self._site.memory["coverage"]["has_within"])

    @cached_property
    def _included(self) -> Array:
        """Whether each row is in the stage's subgroup, if it has one."""
        if self._stage.subgroup is not None:
            return np.asarray(covered_subgroups(self._site)[self._stage.subgroup])
        return np.ones(len(self._site.rows), dtype=bool)

    @cached_property
    def sizes(self) -> tuple[int, int]:
        """The distinct rows that are ever tested, and their patients."""
        tested = (self._site.roles[self._replicates] == TEST).any(axis=0) & self._included
        return int(tested.sum()), self._site.rows.count_patients(tested)

    @property
    def rows_a_patient(self) -> float:
        """The mean number of test rows that a patient has."""
        rows, patients = self.sizes
        return rows / patients if patients else 1

    @cached_property
    def splits(self) -> Splits:
        """The scored test rows of each split."""
        return self.splits_among(self._included)

    def splits_among(self, included: Array) -> Splits:
        """The scored test rows of each split, among those that are flagged."""
        site = self._site
        thresholds = shared_thresholds(site.study, site.scaling)
        scores = arms.kept_scores(site, self._stage, self._replicates)
        splits = []
        for replicate, logits in zip(self._replicates, scores, strict=True):
            tested = np.flatnonzero(site.roles[replicate] == TEST)
            rows = tested[included[tested]]
            logits = logits[included[tested]]
            splits.append(
                one_vs_rest(logits, site.truth[rows], thresholds, site.rows.patient[rows])
            )
        return Splits(splits)

    def count_cells(self, splits: Splits) -> Array:
        """Count the patients behind each count of predictions in those splits. Returns [cell]."""
        return splits.count_cells(commonest=int(self._site.scaling.classes[0].argmax()))

    @cached_property
    def cells(self) -> Array:
        """The patients behind each count of predictions in all of these rows, as [cell]."""
        return self.count_cells(self.splits)

    @cached_property
    def sound(self) -> Array:
        """Whether this site's own results of each family rest on enough patients."""
        site = self._site
        tested = site.memory["shows"]["present"][-site.study.outcome.outputs :]
        return sound_at_one_site(self.cells, site.min_cell, tested) & self.shows

    def summary(self) -> Array:
        """Every metric on this site's rows with nothing withheld, as [value or error, metric]."""
        site = self._site
        key = f"{self._stage.name}.summary"
        with suppress(KeyError):
            return site.memory[key]["summary"]
        summary = self.splits.summary(site.study, self.rows_a_patient)
        site.memory[key] = {"summary": summary}
        return summary


def keep_arm_at_site(site: Site, stage: Stage, results: StewardResults) -> None:
    """Leave the steward one arm's metrics at this site, with none withheld, and its model."""
    estimates = metrics.estimates(METRICS, TestRows(site, stage).summary())
    results.models.setdefault(stage.model, {"metrics": {}})["metrics"][stage.arm] = estimates
    area = f"{auroc.mean:.3f}" if (auroc := estimates["auroc"]) else "undefined"
    results.messages.append(f"AUROC at this site of {stage.model} ({stage.arm}): {area}.")
    arms.keep_model_at_site(site, stage, results)
