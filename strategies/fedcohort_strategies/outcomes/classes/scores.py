"""A site's test rows under each arm's models. Nothing here leaves the site."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.disclosure import blur
from fedcohort_core.protocol import stages
from fedcohort_core.protocol.stages import Kind, Stage
from fedcohort_core.saved.saved_model import SavedModel
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST
from fedcohort_core.study.encoding import Scaling
from fedcohort_core.study.study import Study
from fedcohort_strategies.dense import personalise
from fedcohort_strategies.outcomes.classes import metrics
from fedcohort_strategies.outcomes.classes.metrics import METRICS
from fedcohort_strategies.outcomes.classes.problems import (
    UNUSUAL,
    Splits,
    one_vs_rest,
    sound_families,
)
from fedcohort_strategies.prepare.coverage import covered_subgroups
from fedcohort_strategies.training import train_alone


def thresholds(study: Study, scaling: Scaling) -> Array:
    """[replicate, output], from training rows alone.

    For a calibrated model the prevalence is the threshold that maximises Youden's index.
    """
    chosen = study.validation.threshold
    shares = scaling.prevalence[:, -study.outcome.outputs :]
    return np.clip(shares, 1e-6, 0.99) if chosen == "prevalence" else np.full(shares.shape, chosen)


def shared_thresholds(study: Study, scaling: Scaling) -> Array:
    """[output]: the one that every arm and repeat uses, with the digits that are published."""
    exact = thresholds(study, scaling)[0]
    return blur(exact, 4) if study.validation.threshold == "prevalence" else exact


def score(site: Site, stage: Stage, chunk: int, weights: Array) -> None:
    """Keep the logits of the test rows, under the weights sent or those that the site makes."""
    study, trained = site.study, site
    if stage.arm == "left_out":
        return
    replicates = (stages.scored(study, stage) or [range(study.tested.stop)])[chunk]
    if stage.arm == "local":
        trained = site.alone
        weights = train_alone(trained, stage.model, min_cell=1)
    elif stage.arm == "personalised":
        weights = personalise.weights(site, stage, _shared_weights(site, stage))
    network = study.network(stage.model)
    kept = {"saved": weights[0]}
    if stage.arm == "federated" and study.models[stage.model].personalise != "none":
        kept["weights"] = weights
    for replicate, own in zip(replicates, weights, strict=True):
        rows = site.roles[replicate] == TEST
        if replicate == 0 and stage.arm != "local":
            # The results are those of the model as it is saved, with its rounded means.
            saved = SavedModel.of(study, stage.model, own, site.scaling)
            kept["0"] = saved.logits(site.rows.values[rows])
        else:
            inputs = trained.inputs(replicate, rows)
            kept[str(replicate)] = network.logits(own.astype(float), inputs)
    site.memory[f"{stage.name}.{chunk}"] = kept


def saved_weights(site: Site, stage: Stage) -> Array:
    """[parameter], of the arm's replicate 0."""
    return site.memory[f"{stage.name}.0"]["saved"]


def _shared_weights(site: Site, stage: Stage) -> Array:
    chunks = _kept(site, replace(stage, arm="federated"))
    return np.concatenate([kept["weights"] for kept in chunks])[: site.study.tested.stop]


def _kept(site: Site, stage: Stage) -> list[Arrays]:
    chunks = range(len(stages.scored(site.study, stage)) or 1)
    return [site.memory[f"{stage.name}.{chunk}"] for chunk in chunks]


class TestRows:
    """The test rows of one arm or subgroup at one site."""

    def __init__(self, site: Site, stage: Stage) -> None:
        self._site, self._stage, study = site, stage, site.study
        left_out = stage.arm == "left_out"
        self._replicates = [study.left_out[site.place]] if left_out else list(study.tested)
        kind: Kind = "private_evaluation" if study.privacy else "evaluation"
        self._source = replace(stage, kind=kind, arm="federated" if left_out else stage.arm)

    @classmethod
    def of(cls, site: Site, stage: Stage) -> TestRows:
        return site.cached("test rows", stage, lambda: cls(site, stage))

    @cached_property
    def shows(self) -> bool:
        """Whether the site has enough test patients for results of its own."""
        return bool(self._site.memory["shows"]["shows"])

    @cached_property
    def in_totals(self) -> bool:
        return self.shows or bool(self._site.memory["coverage"]["blend"])

    @cached_property
    def in_within(self) -> bool:
        return self.in_totals and bool(self._site.memory["coverage"]["has_within"])

    @cached_property
    def _included(self) -> Array:
        """[row] flags"""
        if self._stage.kind == "subgroup":
            return np.asarray(covered_subgroups(self._site)[self._stage.part])
        return np.ones(len(self._site.rows), dtype=bool)

    @cached_property
    def sizes(self) -> tuple[int, int]:
        """The distinct rows that are ever tested, and their patients."""
        tested = (self._site.roles[self._replicates] == TEST).any(axis=0) & self._included
        return int(tested.sum()), self._site.rows.count_patients(tested)

    @property
    def rows_a_patient(self) -> float:
        rows, patients = self.sizes
        return rows / patients if patients else 1

    @cached_property
    def splits(self) -> Splits:
        return self.splits_among(self._included)

    def splits_among(self, included: Array) -> Splits:
        """included: [row] flags."""
        site, problems = self._site, []
        kept = {key: a for chunk in _kept(site, self._source) for key, a in chunk.items()}
        threshold = shared_thresholds(site.study, site.scaling)
        for replicate in self._replicates:
            rows = np.flatnonzero(site.roles[replicate] == TEST)
            logits, rows = kept[str(replicate)][included[rows]], rows[included[rows]]
            patient = site.rows.patient[rows]
            problems.append(one_vs_rest(logits, site.truth[rows], threshold, patient))
        return Splits(problems)

    def count_cells(self, splits: Splits) -> Array:
        return splits.count_cells(commonest=int(self._site.scaling.classes[0].argmax()))

    @cached_property
    def cells(self) -> Array:
        return self.count_cells(self.splits)

    @cached_property
    def sound(self) -> Array:
        """[family]: whether this site's own results of it rest on enough patients."""
        site = self._site
        tested = site.memory["shows"]["present"][-site.study.outcome.outputs :]
        occupied = np.asarray(self.cells[UNUSUAL] > 0)
        return sound_families(self.cells >= site.min_cell, occupied, tested) & self.shows

    def summary(self) -> Array:
        """[value or error, metric] on this site's rows, with nothing withheld."""
        site, key = self._site, f"{self._stage.name}.summary"
        with suppress(KeyError):
            return site.memory[key]["summary"]
        tallies, splits = self.splits.all_tallies(), len(self.splits)
        summary = metrics.summarise(site.study, METRICS, tallies, self.rows_a_patient, splits)
        site.memory[key] = {"summary": summary}
        return summary
