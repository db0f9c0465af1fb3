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
    def joined(cls, splits: list[Self]) -> Self:
        """The rows of several splits, one after another."""
        return cls(
            scores=np.concatenate([split.scores for split in splits]),
            truth=np.concatenate([split.truth for split in splits]),
            loss=np.concatenate([split.loss for split in splits]),
            correct=np.concatenate([split.correct for split in splits]),
            predicted=np.concatenate([split.predicted for split in splits]),
            patient=np.concatenate([split.patient for split in splits]),
            threshold=splits[0].threshold,
        )

    @cached_property
    def risks(self) -> Array:
        """Each row's predicted probability of the class."""
        return risk(self.scores[:, None])[:, 0]

    @property
    def flagged(self) -> Array:
        """Whether each row's risk reaches the threshold."""
        return np.asarray(self.risks >= self.threshold)

    def tally(self) -> dict[str, float]:
        """Add up the rows into each of the `metrics.TALLIES`."""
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
        """Count the distinct patients among some rows. chosen: [row] flags."""
        return int(np.count_nonzero(np.bincount(self.patient[chosen])))


def one_vs_rest(
    logits: Array, truth: Array, thresholds: Array, patient: Array | None = None
) -> list[OneVsRestScores]:
    """Set each output's class against the rest.

    logits, truth: [row, output]. thresholds: [output]. patient: [row], by default one a row.
    """
    loss = np.minimum(log_loss(logits, truth), MAX_LOGIT)
    if logits.shape[1] == 1:
        scores = logits
        predicted = (logits[:, 0] > 0).astype(int)
        actual = truth[:, 0]
    else:
        scores = log_odds(np.clip(risk(logits.astype(float)), 1e-15, 1 - 1e-15))
        predicted = logits.argmax(axis=1)
        actual = truth.argmax(axis=1)
    scores = np.clip(scores, -MAX_LOGIT, MAX_LOGIT)
    correct = predicted == actual
    patient = np.arange(len(logits)) if patient is None else patient
    return [
        OneVsRestScores(
            scores=scores[:, output],
            truth=truth[:, output],
            loss=loss,
            correct=correct,
            predicted=predicted,
            patient=patient,
            threshold=threshold,
        )
        for output, threshold in enumerate(thresholds)
    ]


@dataclass(frozen=True)
class Splits:
    """The scored test rows of every split. problems: [split][output]."""

    problems: list[list[OneVsRestScores]]

    def __len__(self) -> int:
        return len(self.problems)

    @cached_property
    def by_output(self) -> list[list[OneVsRestScores]]:
        """The same scored rows, as [output][split]."""
        return [list(splits) for splits in zip(*self.problems, strict=True)]

    @cached_property
    def joined(self) -> list[OneVsRestScores]:
        """For each output, the rows of all splits."""
        return [OneVsRestScores.joined(splits) for splits in self.by_output]

    @cached_property
    def tallies(self) -> Arrays:
        """The tallies that add up over sites, each [output], as means over the splits."""
        by_output = [scored.tally() for scored in self.joined]
        return {
            name: np.array([tallies[name] for tallies in by_output]) / len(self)
            for name in by_output[0]
        }

    def derivatives(self, centre: Array, spread: Array, line: Array) -> Array:
        """The sums for a step of `calibration`, as means over the splits. Returns [output, 7]."""
        sums = [
            calibration.derivatives(
                scored.scores, scored.truth, centre[output], spread[output], line[output]
            )
            for output, scored in enumerate(self.joined)
        ]
        return np.array(sums) / len(self)

    @cached_property
    def all_tallies(self) -> Arrays:
        """The tallies with the ranks and the calibration, which are exact where all scores are."""
        centre, spread = location(self.tallies)
        line = calibration.initial(self.tallies)
        for _ in range(Calibrate.times):
            sums = self.derivatives(centre, spread, line)
            line = calibration.moved(line, sums)
            if calibration.settled(sums):
                break
        rank_tallies = [
            [ranks.tally(split.scores, split.truth) for split in splits]
            for splits in self.by_output
        ]
        means = dict(zip(ranks.RankTally._fields, np.mean(rank_tallies, axis=1).T, strict=True))
        return self.tallies | calibration.results(line, sums, spread) | means

    def summary(self, study: Study, rows_a_patient: float) -> Array:
        """Every metric on these rows with nothing withheld, as [value or error, metric]."""
        return summarise(study, METRICS, self.all_tallies, rows_a_patient, len(self))

    def count_cells(self, commonest: int) -> Array:
        """Count the distinct patients behind each count of predictions. Returns [cell].

        First come the right predictions, the wrong ones, and those of a class other than the
        commonest, which accuracy less that class's share would single out. Each output's
        confusion table follows.
        """
        first = self.joined[0]
        cells = [first.correct, ~first.correct, first.predicted != commonest]
        for scored in self.joined:
            positive = scored.truth > 0
            flagged = scored.flagged
            cells += [
                positive & flagged,
                positive & ~flagged,
                ~positive & flagged,
                ~positive & ~flagged,
            ]
        return np.array([first.count_patients(rows) for rows in cells])


def sound_families(enough: Array, occupied: Array, tested: Array) -> Array:
    """Flag the families whose cells all have enough patients. Returns [..., family].

    enough: [..., cell] flags. occupied: [...], whether the cell UNUSUAL has any patient.
    tested: [output], whether its class has test patients.
    """
    sound = np.ones((*enough.shape[:-1], len(Family)), dtype=bool)
    right_and_wrong = enough[..., :UNUSUAL]
    confusion_tables = enough[..., UNUSUAL + 1 :]
    hides_the_unusual = enough[..., UNUSUAL] | ~occupied
    sound[..., Family.ACCURACY] = right_and_wrong.all(axis=-1) & hides_the_unusual
    sound[..., Family.THRESHOLD] = confusion_tables[..., tested.repeat(4)].all(axis=-1)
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
