"""Training in which no patient's gradient is longer than a bound (Abadi et al., 2016).

Each row's gradient is clipped, and a patient's rows share one patient's weight.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.site.randomness import Randomness
from fedcohort_core.site.splits import TEST
from fedcohort_strategies.dense.kernel import Batches, Noise
from fedcohort_strategies.dense.learner import DenseLearner, deal, in_batches, one_thread
from fedcohort_strategies.dense.steps import Steps, TrainingSet

if TYPE_CHECKING:
    from fedcohort_strategies.designs.private.budget import Spend

_BATCH = 512


class PrivateLearner(DenseLearner):
    """A learner in which each patient's gradient is clipped."""

    def clipped_gradient(self, weights: Array, replicates: range, clip: float) -> Array:
        """The sum of the training patients' clipped gradients, with no noise yet.

        weights: [replicate, parameter], as is the result.
        """
        rows = [np.flatnonzero(self._site.roles[replicate] != TEST) for replicate in replicates]
        epoch = in_batches(max(map(len, rows)), _BATCH)
        total = np.zeros(weights.shape)
        with one_thread():
            for block, _ in self._blocks([epoch] * len(rows)):
                dealt_rows = deal((rows[member] for member in block), epoch, evenly=False)
                slabs = self._weighted([replicates[member] for member in block], dealt_rows)
                stack = self._stack(len(block), epoch.batch_size)
                total[block] = stack.gradient(weights[block], slabs, clip)
        return total

    def noisy_steps(
        self,
        weights: Array,
        replicates: range,
        steps: Steps,
        spend: Spend,
        clip: float,
        batch: float,
        randomness: Randomness,
    ) -> Array:
        """The weights after DP-SGD on Poisson samples of patients.

        batch: the expected size of a sample, which is a public number.
        """
        step_count = steps.epochs * round(1 / spend.rate)
        trained = weights.astype(np.float32)
        deviation = spend.multiplier * clip
        noise = Noise(clip, batch, lambda size: deviation * randomness.normal((size,)))
        with one_thread():
            for member, replicate in enumerate(replicates):
                dealt_rows = self._sampled(replicate, step_count, spend.rate, randomness)
                trained[[member]] = self._stack(1, dealt_rows.shape[-1]).train(
                    trained[[member]],
                    self._weighted([replicate], dealt_rows),
                    optimizer=steps.optimizer,
                    learning_rate=steps.learning_rate,
                    decay=steps.decay(self._total[[replicate]]),
                    noise=noise,
                )
        return trained

    def _sampled(self, replicate: int, steps: int, rate: float, randomness: Randomness) -> Array:
        """The rows of a Poisson sample of patients for each step, as [step, 1, row].

        They are padded with -1. A step may be empty, and is then noise alone.
        """
        training = np.flatnonzero(self._site.roles[replicate] != TEST)
        patient = self._site.rows.patient[training]
        by_patient = np.argsort(patient, kind="stable")
        _, first_rows, row_counts = np.unique(
            patient[by_patient], return_index=True, return_counts=True
        )
        patients = len(first_rows)
        drawn_pairs = randomness.poisson_sample(steps * patients, rate)
        step_of_draw, drawn_patients = np.divmod(drawn_pairs, patients or 1)
        rows_a_draw: Array = row_counts[drawn_patients]
        step_of_row = step_of_draw.repeat(rows_a_draw)
        positions: Array = first_rows[drawn_patients].repeat(rows_a_draw) + _places(rows_a_draw)
        rows_a_step = np.bincount(step_of_row, minlength=steps)
        # A multiple of 16, so that few sizes of stack are needed.
        batch_size = (rows_a_step.max() // 16 + 1) * 16
        dealt_rows = np.full((steps, 1, batch_size), -1)
        dealt_rows[step_of_row, 0, _places(rows_a_step)] = training[by_patient[positions]]
        return dealt_rows

    def _weighted(self, replicates: list[int], dealt_rows: Array) -> Iterator[Batches]:
        """The batches of the dealt rows, in which a patient's rows together weigh 1."""
        row_weights = self._site.rows.shares[dealt_rows] * (dealt_rows >= 0)
        return self._slabs(
            list(map(TrainingSet, replicates)), dealt_rows, row_weights.astype(np.float32)
        )


def _places(sizes: Array) -> Array:
    """Each item's place, from 0, within consecutive runs of these sizes."""
    run_starts: Array = sizes.cumsum() - sizes
    return np.asarray(np.arange(sizes.sum()) - run_starts.repeat(sizes))
