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
    """Under [privacy] every outcome in it is the randomised one."""
    shapes = request.reply_shape(party.study, stage)
    if isinstance(request, Overlap):
        return _withheld(shapes) | _overlap(party)
    if party.name != party.study.holder:
        return _withheld(shapes)
    outcome = holder.randomised(party)
    joint, alone = (Tested(party, stage.model, arm, outcome) for arm in ("federated", "local"))
    differences = joint.summary(GAINS, gain.differences(joint.splits, alone.splits))
    loss = joint.loss.round(3)
    loss = np.pad(loss, ((0, 0), (0, shapes["loss"][1] - loss.shape[1])), constant_values=np.nan)
    found = resting_on(joint.confusion[1], confusion=joint.confusion[0]) | _alone(party, outcome)
    found |= resting_on(joint.validated, loss=loss, kept_epoch=joint.kept_epoch)
    cuts, bins = zip(joint.risk_bins(), alone.risk_bins(), strict=True)
    return found | resting_on(
        joint.fewest,
        summary=np.stack([joint.outgoing(), alone.outgoing()]),
        cuts=np.stack(cuts),
        bins=np.stack(bins),
        thresholds=joint.thresholds,
        gain=by_site.published(GAINS, differences),
        classes=np.stack([by_site.published(BY_CLASS, c) for c in joint.by_class()]),
    )


@dataclass(frozen=True)
class Tested:
    """One arm's test rows. outcome: [row]."""

    party: Party
    model: str
    arm: str
    outcome: Array

    @cached_property
    def _fits(self) -> list[tuple[list[int], Arrays]]:
        study, memory = self.party.study, self.party.memory
        chunks = schedule.chunks(study, study.models[self.model])
        return [(own, memory[fit_name(self.model, self.arm, own)]) for own in chunks]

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
        """[training or validation, epoch], as a mean over the replicates."""
        return np.asarray(np.hstack([fit["curves"] for _, fit in self._fits]).mean(axis=1))

    @property
    def validated(self) -> int:
        """The patients behind the validation loss."""
        memory = self.party.memory
        keys = (memory["drawn"]["roles"] == HOLDOUT).any(axis=0)
        return len(np.unique(memory["common"]["patient"][keys]))

    @property
    def kept_epoch(self) -> Array:
        """Of the saved model."""
        return np.asarray(self._fits[-1][1]["weights.epoch"][-1])

    @cached_property
    def thresholds(self) -> Array:
        """[output]: the study's, or each class's share of the saved model's training rows."""
        study = self.party.study
        truth = targets(self.outcome[_training(self.party, 0)], study.outcome.outputs)
        if study.validation.threshold == "prevalence":
            return blur(np.clip(truth.mean(axis=0), 1e-6, 0.99), 4)
        return np.full(truth.shape[1], study.validation.threshold)

    @cached_property
    def splits(self) -> Splits:
        truth, patient = targets(self.outcome, len(self.thresholds)), self.party.rows.patient
        return Splits(
            [
                one_vs_rest(logits, truth[rows], self.thresholds, patient[rows])
                for rows, logits in self.tests
            ]
        )

    @cached_property
    def tallies(self) -> Arrays:
        return self.splits.all_tallies

    @cached_property
    def _seen(self) -> Array:
        return np.unique(np.concatenate([rows for rows, _ in self.tests]))

    @property
    def fewest(self) -> int:
        """Test patients, over all repeats, in the rarest class that there is."""
        present = np.unique(self.outcome[self.party.memory["common"]["key"] >= 0])
        own = (self._seen[self.outcome[self._seen] == c] for c in present)
        return min(_patients(self.party, rows) for rows in own) if len(present) > 1 else 0

    @cached_property
    def rows_a_patient(self) -> float:
        return max(len(self._seen) / max(_patients(self.party, self._seen), 1), 1)

    def summary(self, table: Mapping[str, Metric], tallies: Arrays) -> Array:
        return metrics.summarise(
            self.party.study, table, tallies, self.rows_a_patient, len(self.tests)
        )

    def outgoing(self) -> Array:
        summary = by_site.published(
            METRICS, self.splits.summary(self.party.study, self.rows_a_patient)
        )
        return np.where(metrics.of_families(METRICS, self._sound(self.splits)), summary, np.nan)

    def _sound(self, splits: Splits) -> Array:
        """[family]: whether its counts of predictions rest on enough patients."""
        cells = splits.count_cells(commonest=int(np.bincount(self.outcome[self._seen]).argmax()))
        return sound_at_one_site(cells, self.party.min_cell, splits.tallies["positives"] > 0)

    @cached_property
    def confusion(self) -> Array:
        """[rows over all repeats or distinct patients, true class, likeliest class]"""
        classes = len(self.party.study.outcome.groups)
        rows = np.concatenate([rows for rows, _ in self.tests])
        guesses = np.concatenate([_all_classes(logits).argmax(1) for _, logits in self.tests])
        cells = (rows[self.outcome[rows] * classes + guesses == at] for at in range(classes**2))
        counts = [(len(own), _patients(self.party, own)) for own in cells]
        return np.transpose(counts).reshape(2, classes, classes)

    def by_class(self, *, exact: bool = False) -> Array:
        """[class, value or error, metric], where a patient is put in the likeliest class."""
        summaries, half = [], np.array([0.5])
        for own in range(len(self.party.study.outcome.groups)):
            problems = []
            for rows, logits in self.tests:
                every, truth = _all_classes(logits), (self.outcome[rows] == own).astype(float)
                lead = every[:, own] - np.delete(every, own, axis=1).max(axis=1)
                patient = self.party.rows.patient[rows]
                problems.append(one_vs_rest(lead[:, None], truth[:, None], half, patient))
            splits = Splits(problems)
            summary = self.summary(BY_CLASS, splits.tallies)
            is_shown = exact or (
                splits.tallies["positives"].any() and self._sound(splits)[Family.THRESHOLD]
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


def _all_classes(logits: Array) -> Array:
    return np.hstack([np.zeros_like(logits), logits]) if logits.shape[1] == 1 else logits


def _patients(party: Party, rows: Array) -> int:
    return len(np.unique(party.rows.patient[rows]))


def _training(party: Party, replicate: int) -> Array:
    key = party.memory["common"]["key"]
    return np.flatnonzero((key >= 0) & (party.memory["drawn"]["roles"][replicate, key] != TEST))


def _overlap(party: Party) -> Arrays:
    study, common = party.study, np.flatnonzero(party.memory["common"]["key"] >= 0)
    patients = np.array(_patients(party, common))
    # Rounded, or the difference would count a few repeated rows.
    rows = patients if len(common) == patients else np.maximum(round(len(common) / 5) * 5, patients)
    found = resting_on(patients, rows=rows, patients=patients)
    found |= resting_on(party.rows.patients, offered=np.array(party.rows.patients))
    if party.name == study.holder and not study.predicts:
        outcome, classes = holder.randomised(party), range(len(study.outcome.groups))
        training = (_training(party, replicate) for replicate in (0, study.tested.start))
        counts = np.array(
            [[_patients(party, r[outcome[r] == c]) for c in classes] for r in training]
        )
        found |= resting_on(counts, trained=counts)
    return found


def _alone(party: Party, outcome: Array) -> Arrays:
    """Each feature's strength, on each common patient's first row."""
    common = np.flatnonzero(party.memory["common"]["key"] >= 0)
    rows = common[np.unique(party.rows.patient[common], return_index=True)[1]]
    values, features = party.rows.values[rows], party.study.table_of(party.name).features.values()
    strengths = [
        giveaways.strength(own, outcome[rows], is_category=isinstance(feature, Category))
        for own, feature in zip(values.T, features, strict=True)
    ]
    return resting_on((~np.isnan(values)).sum(axis=0), alone=np.round(strengths, 2))


def _withheld(shapes: Shapes) -> Arrays:
    return resting_on(0, **{name: np.zeros(shape) for name, shape in shapes.items()})
