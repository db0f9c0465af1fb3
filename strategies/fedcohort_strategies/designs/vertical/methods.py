"""The coordinator's part in a vertical study: it relays letters, and then asks for the results."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedcohort_core import giveaways
from fedcohort_core.arrays import Array, Arrays, Record, pack, unknown
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.request import Request
from fedcohort_core.results.results import (
    Estimates,
    ModelResults,
    Results,
    Scopes,
    Sent,
    SiteCounts,
    TrainingPatients,
    counts_by_name,
    whole,
)
from fedcohort_core.site.site import Site
from fedcohort_strategies.designs.vertical.requests import JointResults, Overlap, Turn
from fedcohort_strategies.designs.vertical.study import VerticalStudy
from fedcohort_strategies.outcomes.classes import metrics, publishing
from fedcohort_strategies.outcomes.classes.metrics import BY_CLASS, GAINS, METRICS


@dataclass(frozen=True)
class Traffic:
    """What the conversation has taken, for each model and last for finding the common patients.

    turns, seconds: [part]. sent: [part, holder or partner], in bytes.
    """

    turns: Array
    seconds: Array
    sent: Array

    def letters(self, study: VerticalStudy) -> list[Sent]:
        """Each party's letters, as the results list what left a site."""
        return [
            Sent(
                model=model,
                kind=Turn.wire_name,
                what=f"{party}'s letters",
                form="relay",
                messages=int(self.turns[part]) // 2,
                bytes=int(self.sent[part, side]),
            )
            for part, model in enumerate([*study.models, ""])
            for side, party in enumerate((study.holder, study.partner))
            if self.turns[part]
        ]


class PartyMethod[State: Record](Method[State]):
    """A method whose requests a party answers, by `assessment` or in its correspondence."""

    study: VerticalStudy

    def answer(self, request: Request, site: Site) -> Arrays:
        raise TypeError("A party to a vertical study is not a `Site`.")

    def holders_place(self, history: History) -> int:
        """Where the holder's reply is among the two."""
        return [self.study.party(site) for site in history.sites].index(self.study.holder)


class Correspond(PartyMethod[Traffic]):
    """The conversation. The parties take turns, so the coordinator's relay runs it, not `ask`."""

    kind = "letters"
    activity = "Working with the other party"
    requests = (Turn,)

    def start(self, history: History) -> Traffic:
        parts = len(self.study.models) + 1
        return Traffic(np.zeros(parts), np.zeros(parts), np.zeros((parts, 2)))

    def ask(self, state: Traffic) -> None:
        return None

    def tell(self, state: Traffic, answer: Arrays) -> Traffic:
        return state

    def conclude(self, state: Traffic, history: History) -> None:
        history.put(state)


@dataclass(frozen=True)
class OverlapCounts:
    """The parties' replies to `Overlap`, each as [party, ...]."""

    rows: Array = unknown()
    patients: Array = unknown()
    offered: Array = unknown()
    trained: Array = unknown()


class CountOverlap(PartyMethod[OverlapCounts]):
    """Asks how many patients each party has, and how many they have in common."""

    kind = "overlap"
    activity = "Counting patients"
    requests = (Overlap,)

    def start(self, history: History) -> OverlapCounts:
        return OverlapCounts()

    def ask(self, state: OverlapCounts) -> Request | None:
        return None if state.rows.size else Overlap(stage=self.stage.name)

    def tell(self, state: OverlapCounts, answer: Arrays) -> OverlapCounts:
        return OverlapCounts(**answer)

    def publish(self, state: OverlapCounts, history: History, results: Results) -> None:
        holder = self.holders_place(history)
        results.common_patients = whole(state.patients[holder])
        results.sites = {
            self.study.party(site): SiteCounts(
                rows=whole(state.rows[place]),
                patients=whole(state.patients[place]),
                offered=whole(state.offered[place]),
            )
            for place, site in enumerate(history.sites)
        }
        saved, split = (
            counts_by_name(self.study.outcome.groups, row) for row in state.trained[holder]
        )
        results.training_patients = TrainingPatients(saved=saved, split=split)


@dataclass(frozen=True)
class JointFigures:
    """The replies to `JointResults`, each as [party, ...]. Only the holder's have values."""

    summary: Array = unknown()
    cuts: Array = unknown()
    bins: Array = unknown()
    thresholds: Array = unknown()
    gain: Array = unknown()
    confusion: Array = unknown()
    classes: Array = unknown()
    loss: Array = unknown()
    kept_epoch: Array = unknown()
    alone: Array = unknown()


class ArmFigures(NamedTuple):
    """One arm's [value or error, metric], with the cuts and bins of its curves."""

    summary: Array
    cuts: Array
    bins: Array


class JointEvaluation(PartyMethod[JointFigures]):
    """Asks the holder how one model did."""

    kind = "joint_results"
    activity = "Testing {model}"
    requests = (JointResults,)

    def start(self, history: History) -> JointFigures:
        return JointFigures()

    def ask(self, state: JointFigures) -> Request | None:
        return None if state.summary.size else JointResults(stage=self.stage.name)

    def tell(self, state: JointFigures, answer: Arrays) -> JointFigures:
        return JointFigures(**answer)

    def publish(self, state: JointFigures, history: History, results: Results) -> None:
        study = self.study
        holder = self.holders_place(history)
        figures = JointFigures(**{name: array[holder, ...] for name, array in pack(state).items()})
        if not np.isnan(figures.thresholds).any():
            results.thresholds = publishing.thresholds(study, figures.thresholds)
        model = results.model(self.stage.model)
        model.type = study.models[self.stage.model].type
        self._publish_arms(figures, history, model)
        classes = study.outcome.groups
        model.confusion = {
            true: counts_by_name(classes, row)
            for true, row in zip(classes, figures.confusion, strict=True)
        }
        model.classes = {
            name: metrics.estimates(BY_CLASS, summary)
            for name, summary in zip(classes, figures.classes, strict=True)
        }
        training, validation = (line[~np.isnan(line)].tolist() for line in figures.loss)
        model.loss = {"training": training, "validation": validation}
        model.kept_epoch = whole(float(figures.kept_epoch))
        features = study.table_of(study.holder).features
        model.cautions = [
            f'"{name}" alone nearly gives the outcome (AUROC {area:.2f} for a class). If it is '
            "part of the diagnosis, or recorded after it, leave it out."
            for name, area in zip(features, figures.alone, strict=True)
            if area >= giveaways.THRESHOLD
        ]
        traffic = history.get(Traffic)
        part = list(study.models).index(self.stage.model)
        model.rounds = int(traffic.turns[part]) // 2
        model.train_seconds = float(traffic.seconds[part])

    def _publish_arms(self, figures: JointFigures, history: History, model: ModelResults) -> None:
        federated, local = map(ArmFigures, figures.summary, figures.cuts, figures.bins, strict=True)
        arms = {"federated": federated}
        if "local" in self.study.validation.compare:
            arms["local"] = local
            model.gain = self._scopes(metrics.estimates(GAINS, figures.gain))
        if history.pooled:
            arms |= history.pooled(self.stage.model)
        model.metrics = {
            name: self._scopes(metrics.estimates(METRICS, arm.summary))
            for name, arm in arms.items()
        }
        model.curves = {
            name: publishing.curves(self.study, arm.cuts, arm.bins)
            for name, arm in arms.items()
            if not np.isnan(arm.bins).any()
        }

    def _scopes(self, estimates: Estimates) -> Scopes:
        """The three scopes are one here, since one party has every outcome."""
        return Scopes(all=estimates, within=estimates, sites={self.study.holder: estimates})
