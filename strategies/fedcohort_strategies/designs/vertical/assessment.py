"""The holder's results. It has both the outcomes and the scores, so nothing need be summed."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedcohort_core import giveaways
from fedcohort_core.arrays import Array, Arrays, Shapes
from fedcohort_core.disclosure import blur, resting_on
from fedcohort_core.protocol.request import Request
from fedcohort_core.protocol.stages import Stage
from fedcohort_core.site.splits import HOLDOUT, TEST
from fedcohort_core.study.dictionary import Category
from fedcohort_strategies.designs.vertical.parts import fit_name
from fedcohort_strategies.designs.vertical.party import Party
from fedcohort_strategies.designs.vertical.requests import Overlap
from fedcohort_strategies.designs.vertical.training import holder, schedule
from fedcohort_strategies.outcomes.classes import by_site, gain, metrics, risk_bins
from fedcohort_strategies.outcomes.classes.loss import targets
from fedcohort_strategies.outcomes.classes.metrics import BY_CLASS, GAINS, METRICS, Family, Metric
from fedcohort_strategies.outcomes.classes.problems import (
    Splits,
    location,
    one_vs_rest,
    sound_at_one_site,
)


def answer(request: Request, stage: Stage, party: Party) -> Arrays:
    """A party's reply about the common patients, or about a model's results.

    Under [privacy] every outcome in it is the randomised one.
    """
    shapes = request.reply_shape(party.study, stage)
    if isinstance(request, Overlap):
        return _withheld(shapes) | _overlap(party)
    if party.name != party.study.holder:
        return _withheld(shapes)
    outcome = holder.randomised(party)
    joint = Tested(party, stage.model, "federated", outcome)
    alone = Tested(party, stage.model, "local", outcome)
    differences = joint.summary(GAINS, gain.differences(joint.splits, alone.splits))
    loss = joint.loss.round(3)
    epochs_not_run = shapes["loss"][1] - loss.shape[1]
    loss = np.pad(loss, ((0, 0), (0, epochs_not_run)), constant_values=np.nan)
    confusion_rows, confusion_patients = joint.confusion
    reply = resting_on(confusion_patients, confusion=confusion_rows)
    reply |= _feature_strengths(party, outcome)
    reply |= resting_on(joint.validated, loss=loss, kept_epoch=joint.kept_epoch)
    cuts, bins = zip(joint.risk_bins(), alone.risk_bins(), strict=True)
    return reply | resting_on(
        joint.fewest,
        summary=np.stack([joint.outgoing(), alone.outgoing()]),
        cuts=np.stack(cuts),
        bins=np.stack(bins),
        thresholds=joint.thresholds,
        gain=by_site.published(GAINS, differences),
        classes=np.stack(
            [by_site.published(BY_CLASS, class_summary) for class_summary in joint.by_class()]
        ),
    )


@dataclass(frozen=True)
class Tested:
    """The test rows of one arm of a model, and the results that the holder works out from them.

    outcome: [row], each row's class.
    """

    party: Party
    model: str
    arm: str
    outcome: Array

    @cached_property
    def _fits(self) -> list[tuple[list[int], Arrays]]:
        """Each chunk's replicates, and what their training left in the party's memory."""
        study = self.party.study
        memory = self.party.memory
        chunks = schedule.chunks(study, study.models[self.model])
        return [
            (replicates, memory[fit_name(self.model, self.arm, replicates)])
            for replicates in chunks
        ]

    @cached_property
    def tests(self) -> list[tuple[Array, Array]]:
        """The rows and logits of each replicate that is tested."""
        return [
            (rows[rows >= 0], logits[rows >= 0])
            for replicates, fit in self._fits
            for replicate, rows, logits in zip(replicates, fit["rows"], fit["logits"], strict=True)
            if replicate in self.party.study.tested
        ]

    @property
    def loss(self) -> Array:
        """The loss as a mean over the replicates, as [training or validation, epoch]."""
        return np.asarray(np.hstack([fit["curves"] for _, fit in self._fits]).mean(axis=1))

    @property
    def validated(self) -> int:
        """The patients behind the validation loss."""
        memory = self.party.memory
        is_validation_key = (memory["drawn"]["roles"] == HOLDOUT).any(axis=0)
        return len(np.unique(memory["common"]["patient"][is_validation_key]))

    @property
    def kept_epoch(self) -> Array:
        """The epoch whose weights the saved model has."""
        return np.asarray(self._fits[-1][1]["weights.epoch"][-1])

    @cached_property
    def thresholds(self) -> Array:
        """Each output's threshold: the study's, or its share of the saved model's training rows."""
        study = self.party.study
        truth = targets(self.outcome[_training_rows(self.party, 0)], study.outcome.outputs)
        if study.validation.threshold == "prevalence":
            return blur(np.clip(truth.mean(axis=0), 1e-6, 0.99), 4)
        return np.full(truth.shape[1], study.validation.threshold)

    @cached_property
    def splits(self) -> Splits:
        """Each tested replicate's scores, with each class against the rest."""
        truth = targets(self.outcome, len(self.thresholds))
        patient = self.party.rows.patient
        return Splits(
            [
                one_vs_rest(logits, truth[rows], self.thresholds, patient[rows])
                for rows, logits in self.tests
            ]
        )

    @cached_property
    def tallies(self) -> Arrays:
        """The sums over test rows from which the metrics follow."""
        return self.splits.all_tallies

    @cached_property
    def _tested_rows(self) -> Array:
        """The rows that are test rows in some repeat."""
        return np.unique(np.concatenate([rows for rows, _ in self.tests]))

    @property
    def fewest(self) -> int:
        """Test patients, over all repeats, in the rarest class that there is."""
        classes = np.unique(self.outcome[self.party.memory["common"]["key"] >= 0])
        rows_by_class = (
            self._tested_rows[self.outcome[self._tested_rows] == class_index]
            for class_index in classes
        )
        return (
            min(_count_patients(self.party, rows) for rows in rows_by_class)
            if len(classes) > 1
            else 0
        )

    @cached_property
    def rows_a_patient(self) -> float:
        """The mean number of test rows of a test patient."""
        return max(
            len(self._tested_rows) / max(_count_patients(self.party, self._tested_rows), 1), 1
        )

    def summary(self, table: Mapping[str, Metric], tallies: Arrays) -> Array:
        """The values and errors of the table's metrics, from those tallies."""
        return metrics.summarise(
            self.party.study, table, tallies, self.rows_a_patient, len(self.tests)
        )

    def outgoing(self) -> Array:
        """The summary as it may leave the party, with NaN where too few patients are behind it."""
        summary = by_site.published(
            METRICS, self.splits.summary(self.party.study, self.rows_a_patient)
        )
        return np.where(metrics.of_families(METRICS, self._is_sound(self.splits)), summary, np.nan)

    def _is_sound(self, splits: Splits) -> Array:
        """Whether each family of metrics rests on counts of enough patients."""
        class_rows: Array = np.bincount(self.outcome[self._tested_rows])
        cells = splits.count_cells(commonest=int(class_rows.argmax()))
        return sound_at_one_site(cells, self.party.min_cell, splits.tallies["positives"] > 0)

    @cached_property
    def confusion(self) -> Array:
        """The confusion matrix, counted in rows over all repeats and in distinct patients.

        It is [rows or patients, true class, likeliest class].
        """
        classes = len(self.party.study.outcome.groups)
        rows = np.concatenate([rows for rows, _ in self.tests])
        likeliest = np.concatenate(
            [_logits_of_all_classes(logits).argmax(1) for _, logits in self.tests]
        )
        cell_of_row = self.outcome[rows] * classes + likeliest
        cells = (rows[cell_of_row == cell] for cell in range(classes**2))
        counts = [(len(cell_rows), _count_patients(self.party, cell_rows)) for cell_rows in cells]
        return np.transpose(counts).reshape(2, classes, classes)

    def by_class(self, *, exact: bool = False) -> Array:
        """Each class's metrics, where a patient is put in the likeliest class.

        exact: whether to show those that rest on few patients too.
        Returns [class, value or error, metric].
        """
        summaries = []
        threshold = np.array([0.5])
        for class_index in range(len(self.party.study.outcome.groups)):
            problems = []
            for rows, logits in self.tests:
                class_logits = _logits_of_all_classes(logits)
                truth = (self.outcome[rows] == class_index).astype(float)
                best_other: Array = np.delete(class_logits, class_index, axis=1).max(axis=1)
                lead = class_logits[:, class_index] - best_other
                patient = self.party.rows.patient[rows]
                problems.append(one_vs_rest(lead[:, None], truth[:, None], threshold, patient))
            splits = Splits(problems)
            summary = self.summary(BY_CLASS, splits.tallies)
            is_shown = exact or (
                splits.tallies["positives"].any() and self._is_sound(splits)[Family.THRESHOLD]
            )
            summaries.append(np.where(is_shown, summary, np.nan))
        return np.array(summaries)

    def risk_bins(self) -> tuple[Array, Array]:
        """The cuts and the bins of `risk_bins`. NaN pads the cuts, as a clear reply is finite."""
        grid = risk_bins.grid(*location(self.tallies), self.thresholds)
        patients = risk_bins.count_halves(self.splits.joined, grid)
        cuts = risk_bins.cuts(grid, patients >= self.party.min_cell)
        bins = risk_bins.totals(self.splits.joined, cuts).round(3)
        return np.where(np.isfinite(cuts), cuts, np.nan), bins


def _logits_of_all_classes(logits: Array) -> Array:
    """A logit for every class, where a model of two has one for the second alone."""
    return np.hstack([np.zeros_like(logits), logits]) if logits.shape[1] == 1 else logits


def _count_patients(party: Party, rows: Array) -> int:
    return len(np.unique(party.rows.patient[rows]))


def _training_rows(party: Party, replicate: int) -> Array:
    key = party.memory["common"]["key"]
    return np.flatnonzero((key >= 0) & (party.memory["drawn"]["roles"][replicate, key] != TEST))


def _overlap(party: Party) -> Arrays:
    """Counts of the party's patients, of the common ones, and at the holder of their classes."""
    study = party.study
    common = np.flatnonzero(party.memory["common"]["key"] >= 0)
    patients = np.array(_count_patients(party, common))
    # Rounded, or the difference would count a few repeated rows.
    rows = patients if len(common) == patients else np.maximum(round(len(common) / 5) * 5, patients)
    reply = resting_on(patients, rows=rows, patients=patients)
    reply |= resting_on(party.rows.patients, offered=np.array(party.rows.patients))
    if party.name == study.holder and not study.predicts:
        outcome = holder.randomised(party)
        classes = range(len(study.outcome.groups))
        by_replicate = []
        for replicate in (0, study.tested.start):
            training = _training_rows(party, replicate)
            rows_by_class = (training[outcome[training] == class_index] for class_index in classes)
            by_replicate.append(
                [_count_patients(party, class_rows) for class_rows in rows_by_class]
            )
        counts = np.array(by_replicate)
        reply |= resting_on(counts, trained=counts)
    return reply


def _feature_strengths(party: Party, outcome: Array) -> Arrays:
    """Each feature's strength, on each common patient's first row."""
    common = np.flatnonzero(party.memory["common"]["key"] >= 0)
    _, first_rows = np.unique(party.rows.patient[common], return_index=True)
    rows = common[first_rows]
    values = party.rows.values[rows]
    features = party.study.table_of(party.name).features.values()
    strengths = [
        giveaways.strength(column, outcome[rows], is_category=isinstance(feature, Category))
        for column, feature in zip(values.T, features, strict=True)
    ]
    return resting_on((~np.isnan(values)).sum(axis=0), alone=np.round(strengths, 2))


def _withheld(shapes: Shapes) -> Arrays:
    """A reply of those shapes in which every value is withheld."""
    return resting_on(0, **{name: np.zeros(shape) for name, shape in shapes.items()})
