"""Scored test rows, and the tallies that follow from them. Nothing here leaves a site as it is."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.site import ranks
from fedcohort_core.study.study import Study
from fedcohort_strategies.outcomes.classes import calibration
from fedcohort_strategies.outcomes.classes.loss import log_loss, log_odds, risk
from fedcohort_strategies.outcomes.classes.metrics import (
    MAX_LOGIT,
    METRICS,
    Family,
    summarise,
    threshold_tallies,
)
from fedcohort_strategies.outcomes.classes.requests import Calibrate

# Of the cells that `count_cells` gives, this one may also be empty.
UNUSUAL = 2


@dataclass(frozen=True)
class OneVsRestScores:
    """Test rows, for one class against the rest. Each array is [row].

    scores: that class's log-odds. loss, correct: of the prediction among all classes.
    predicted: the likeliest class. patient: whose row it is.
    """

    scores: Array
    truth: Array
    loss: Array
    correct: Array
    predicted: Array
    patient: Array
    threshold: float

    @classmethod
    def joined(cls, problems: list[Self]) -> Self:
        """The rows of several splits, one after another."""
        names = "scores", "truth", "loss", "correct", "predicted", "patient"
        columns = {name: np.concatenate([getattr(p, name) for p in problems]) for name in names}
        return cls(**columns, threshold=problems[0].threshold)

    @cached_property
    def risks(self) -> Array:
        return risk(self.scores[:, None])[:, 0]

    @property
    def flagged(self) -> Array:
        return np.asarray(self.risks >= self.threshold)

    def tally(self) -> dict[str, float]:
        brier = (self.risks - self.truth) ** 2
        hits = float(self.truth @ self.flagged)
        false_alarms = self.flagged.sum() - hits
        return {
            "rows": len(self.scores),
            "positives": self.truth.sum(),
            "expected": self.risks.sum(),
            "score": self.scores.sum(),
            "score_squares": self.scores @ self.scores / MAX_LOGIT**2,
            "loss": self.loss.sum(),
            "loss_squares": self.loss @ self.loss / MAX_LOGIT**2,
            "brier": brier.sum(),
            "brier_squares": brier @ brier,
            "correct": self.correct.sum(),
            **threshold_tallies(hits, false_alarms, self.threshold),
        }

    def count_patients(self, chosen: Array) -> int:
        return int(np.count_nonzero(np.bincount(self.patient[chosen])))


def one_vs_rest(
    logits: Array, truth: Array, thresholds: Array, patient: Array | None = None
) -> list[OneVsRestScores]:
    """One for each output. logits, truth: [row, output]. thresholds: [output]. patient: [row]."""
    loss = np.minimum(log_loss(logits, truth), MAX_LOGIT)
    if logits.shape[1] == 1:
        scores, predicted, actual = logits, (logits[:, 0] > 0).astype(int), truth[:, 0]
    else:
        scores = log_odds(np.clip(risk(logits.astype(float)), 1e-15, 1 - 1e-15))
        predicted, actual = logits.argmax(axis=1), truth.argmax(axis=1)
    scores = np.clip(scores, -MAX_LOGIT, MAX_LOGIT)
    shared = loss, predicted == actual, predicted
    patient = np.arange(len(logits)) if patient is None else patient
    return [
        OneVsRestScores(scores[:, output], truth[:, output], *shared, patient, threshold)
        for output, threshold in enumerate(thresholds)
    ]


@dataclass(frozen=True)
class Splits:
    """problems: [split][output]"""

    problems: list[list[OneVsRestScores]]

    def __len__(self) -> int:
        return len(self.problems)

    @cached_property
    def by_output(self) -> list[list[OneVsRestScores]]:
        return [list(splits) for splits in zip(*self.problems, strict=True)]

    @cached_property
    def joined(self) -> list[OneVsRestScores]:
        """For each output, the rows of all splits."""
        return [OneVsRestScores.joined(splits) for splits in self.by_output]

    @cached_property
    def tallies(self) -> Arrays:
        """Those that add up over sites, each [output], as means over the splits."""
        each = [problem.tally() for problem in self.joined]
        return {name: np.array([own[name] for own in each]) / len(self) for name in each[0]}

    def derivatives(self, centre: Array, spread: Array, line: Array) -> Array:
        """[output, 7], for `calibration`, as means over the splits."""
        each = zip(self.joined, centre, spread, line, strict=True)
        sums = [calibration.derivatives(p.scores, p.truth, *place) for p, *place in each]
        return np.array(sums) / len(self)

    @cached_property
    def all_tallies(self) -> Arrays:
        """The tallies with the ranks and the calibration, which are exact where all scores are."""
        (centre, spread), line = location(self.tallies), calibration.initial(self.tallies)
        for _ in range(Calibrate.times):
            sums = self.derivatives(centre, spread, line)
            line = calibration.moved(line, sums)
            if calibration.settled(sums):
                break
        ranked = [[ranks.tally(p.scores, p.truth) for p in splits] for splits in self.by_output]
        means = dict(zip(ranks.RankTally._fields, np.mean(ranked, axis=1).T, strict=True))
        return self.tallies | calibration.results(line, sums, spread) | means

    def summary(self, study: Study, rows_a_patient: float) -> Array:
        """Every metric on these rows with nothing withheld, as [value or error, metric]."""
        return summarise(study, METRICS, self.all_tallies, rows_a_patient, len(self))

    def count_cells(self, commonest: int) -> Array:
        """[cell]: the distinct patients behind each count of predictions.

        First come the right predictions, the wrong ones, and those of a class other than the
        commonest, which accuracy less that class's share would single out. Each output's
        confusion table follows.
        """
        first = self.joined[0]
        chosen = [first.correct, ~first.correct, first.predicted != commonest]
        for problem in self.joined:
            positive, flagged = problem.truth > 0, problem.flagged
            chosen += [a & b for a in (positive, ~positive) for b in (flagged, ~flagged)]
        return np.array([first.count_patients(rows) for rows in chosen])


def sound_families(enough: Array, occupied: Array, tested: Array) -> Array:
    """[..., family]: whether each of its cells has enough patients.

    enough: [..., cell] flags. occupied: [...], whether the cell UNUSUAL has any patient.
    tested: [output], whether its class has test patients.
    """
    sound = np.ones((*enough.shape[:-1], len(Family)), dtype=bool)
    accuracy, tables = np.split(enough, [UNUSUAL + 1], axis=-1)
    is_hidden = accuracy[..., UNUSUAL] | ~occupied
    sound[..., Family.ACCURACY] = accuracy[..., :UNUSUAL].all(axis=-1) & is_hidden
    sound[..., Family.THRESHOLD] = tables[..., tested.repeat(4)].all(axis=-1)
    return sound


def sound_at_one_site(cells: Array, min_cell: int, tested: Array) -> Array:
    """`sound_families` where the patients in each cell, [cell], are known exactly."""
    return sound_families(cells >= min_cell, np.asarray(cells[UNUSUAL] > 0), tested)


def location(tallies: Arrays) -> tuple[Array, Array]:
    """The mean and the standard deviation of each output's scores."""
    rows = np.maximum(tallies["rows"], 1e-9)
    centre = tallies["score"] / rows
    variance = tallies["score_squares"] * MAX_LOGIT**2 / rows - centre**2
    return centre, np.sqrt(np.maximum(variance, 1e-10))
