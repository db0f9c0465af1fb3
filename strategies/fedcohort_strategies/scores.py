"""A site's test rows under each arm's models. Nothing here leaves the site."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from fedcohort_core import metrics, stages
from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.encoding import Scaling
from fedcohort_core.metrics import MAX_LOGIT, TALLIES
from fedcohort_core.network import log_loss, log_odds, risk
from fedcohort_core.requests.testing import Calibrate
from fedcohort_core.site import Site
from fedcohort_core.splits import TEST
from fedcohort_core.stages import Kind, Stage
from fedcohort_core.study import Study
from fedcohort_strategies import calibration, personalise, ranks
from fedcohort_strategies.census import patients_by_class
from fedcohort_strategies.training import train_alone


@dataclass(frozen=True)
class Problem:
    """One replicate's test rows, for one class against the rest. Each array is [row].

    scores: that class's log-odds. loss, correct: of the prediction among all classes.
    """

    scores: Array
    truth: Array
    loss: Array
    correct: Array
    threshold: float

    def tally(self) -> list[float]:
        """In the order of TALLIES."""
        risks = risk(self.scores[:, None])[:, 0]
        flagged, brier = risks >= self.threshold, (risks - self.truth) ** 2
        hits = float(self.truth @ flagged)
        alarms, odds = flagged.sum() - hits, self.threshold / (1 - self.threshold)
        return [
            *(len(risks), self.truth.sum(), self.correct.sum(), hits, alarms, risks.sum()),
            *(self.loss.sum(), self.loss @ self.loss / MAX_LOGIT**2, brier.sum(), brier @ brier),
            *(hits - alarms * odds, (hits + alarms * odds**2) / MAX_LOGIT**2),
            *(self.scores.sum(), self.scores @ self.scores / MAX_LOGIT**2),
        ]


def problems_of(logits: Array, truth: Array, thresholds: Array) -> list[Problem]:
    """logits, truth: [row, output]. thresholds: [output]."""
    loss = np.minimum(log_loss(logits, truth), MAX_LOGIT)
    if logits.shape[1] == 1:
        scores, correct = logits, (logits[:, 0] > 0) == truth[:, 0]
    else:
        risks = np.clip(risk(logits), 1e-15, 1 - 1e-15)
        scores, correct = log_odds(risks), logits.argmax(1) == truth.argmax(1)
    scores = np.clip(scores, -MAX_LOGIT, MAX_LOGIT)
    return [Problem(scores[:, c], truth[:, c], loss, correct, t) for c, t in enumerate(thresholds)]


def thresholds(study: Study, scaling: Scaling) -> Array:
    """[replicate, output], from training rows alone.

    For a calibrated model the prevalence is the threshold that maximises Youden's index.
    """
    chosen = study.validation.threshold
    shares = scaling.prevalence[:, -study.outcome.outputs :]
    return np.clip(shares, 1e-6, 0.99) if chosen == "prevalence" else np.full(shares.shape, chosen)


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
    kept = {"thresholds": thresholds(study, trained.scaling), "saved": weights[0]}
    if stage.arm == "federated" and study.models[stage.model].personalise != "none":
        kept["weights"] = weights
    for replicate, own in zip(replicates, weights, strict=True):
        inputs = trained.inputs(replicate, site.roles[replicate] == TEST)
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
    """The problems of one arm or subgroup at one site."""

    def __init__(self, site: Site, stage: Stage) -> None:
        self._site, self._stage, study = site, stage, site.study
        left_out, self.outputs = stage.arm == "left_out", study.outcome.outputs
        self._replicates = [study.left_out[site.place]] if left_out else list(study.tested)
        kind: Kind = "private_evaluation" if study.privacy else "evaluation"
        self._source = replace(stage, kind=kind, arm="federated" if left_out else stage.arm)
        self._included = np.ones(len(site.rows), dtype=bool)
        if stage.kind == "subgroup":
            _, feature, low, high = study.subgroups[stage.part]
            values = site.rows.values[:, feature]
            self._included = (values >= low) & (values < high)
        tested = (site.roles[self._replicates] == TEST).any(axis=0)
        self.distinct_rows = int((tested & self._included).sum())
        self.patients = patients_by_class(site, tested & self._included)
        blend = bool(study.privacy or site.memory["census"]["blend"])
        self.in_totals = blend or site.rows.count_patients(tested) >= site.min_cell
        self.fewest = int(self.patients[site.scaling.classes[0] > 0].min())
        self.in_within = bool(self.fewest >= (1 if blend else site.min_cell))

    @classmethod
    def of(cls, site: Site, stage: Stage) -> TestRows:
        return site.cached("test rows", stage, lambda: cls(site, stage))

    @property
    def rows_a_patient(self) -> float:
        return max(self.distinct_rows / max(int(self.patients.sum()), 1), 1)

    @cached_property
    def problems(self) -> list[Problem]:
        site, found = self._site, []
        kept = {key: a for chunk in _kept(site, self._source) for key, a in chunk.items()}
        for replicate in self._replicates:
            rows = np.flatnonzero(site.roles[replicate] == TEST)
            chosen = self._included[rows]
            logits, truth = kept[str(replicate)][chosen], site.truth[rows[chosen]]
            found += problems_of(logits, truth, kept["thresholds"][replicate])
        return found

    @cached_property
    def tallies(self) -> Arrays:
        return tally(self.problems)

    def summary(self, form: Literal["exact", "outgoing"] = "exact") -> Array:
        """[value or error, metric] on this site's rows, with nothing withheld."""
        site, key = self._site, f"{self._stage.name}.summary"
        with suppress(KeyError):
            return site.memory[key][form]
        tallies = self.tallies | refinements(self.problems, self.tallies)
        site.memory[key] = found = metrics.summaries(
            site.study, tallies, self.rows_a_patient, site.min_cell
        )
        return found[form]


def tally(problems: list[Problem]) -> Arrays:
    columns = np.array([problem.tally() for problem in problems], dtype=float).T
    return dict(zip(TALLIES, columns, strict=True))


def derivatives(problems: list[Problem], centre: Array, spread: Array, line: Array) -> Array:
    """[problem, 7], for `calibration`."""
    each = zip(problems, centre, spread, line, strict=True)
    return np.array([calibration.derivatives(p.scores, p.truth, *own) for p, *own in each])


def refinements(problems: list[Problem], tallies: Arrays) -> Arrays:
    """The rank sums and calibration of problems whose scores are all in one place."""
    bins = [ranks.tied(problem.scores, problem.truth)[:2] for problem in problems]
    (centre, spread), line = location(tallies), calibration.initial(tallies)
    for _ in range(Calibrate.times):
        sums = derivatives(problems, centre, spread, line)
        line = calibration.moved(line, sums)
        if calibration.settled(sums):
            break
    return calibration.results(line, sums, spread) | {
        "rank_sum": np.array([ranks.midranks(rows) @ events for rows, events in bins]),
        "precision_sum": np.array([ranks.precision_sum(*own) for own in bins]),
    }


def location(tallies: Arrays) -> tuple[Array, Array]:
    """The mean and the standard deviation of each problem's scores."""
    rows = np.maximum(tallies["rows"], 1)
    centre = tallies["score"] / rows
    variance = tallies["score_squares"] * MAX_LOGIT**2 / rows - centre**2
    return centre, np.sqrt(np.maximum(variance, 1e-10))
