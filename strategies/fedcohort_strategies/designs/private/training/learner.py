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
        """weights: [replicate, parameter]. Returns the sum over training patients, noise-free."""
        rows = [np.flatnonzero(self._site.roles[replicate] != TEST) for replicate in replicates]
        epoch = in_batches(max(map(len, rows)), _BATCH)
        total = np.zeros(weights.shape)
        with one_thread():
            for block, _ in self._blocks([epoch] * len(rows)):
                index = deal((rows[at] for at in block), epoch, evenly=False)
                slabs = self._weighted([replicates[at] for at in block], index)
                total[block] = self._stack(len(block), epoch[1]).gradient(
                    weights[block], slabs, clip
                )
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
        """DP-SGD on Poisson samples of patients. batch: their expected size, a public number."""
        count, trained = steps.epochs * round(1 / spend.rate), weights.astype(np.float32)
        sd = spend.multiplier * clip
        noise = Noise(clip, batch, lambda size: sd * randomness.normal((size,)))
        with one_thread():
            for at, replicate in enumerate(replicates):
                index = self._sampled(replicate, count, spend.rate, randomness)
                trained[[at]] = self._stack(1, index.shape[-1]).train(
                    trained[[at]],
                    self._weighted([replicate], index),
                    optimizer=steps.optimizer,
                    learning_rate=steps.learning_rate,
                    decay=steps.decay(self._total[[replicate]]),
                    noise=noise,
                )
        return trained

    def _sampled(self, replicate: int, steps: int, rate: float, randomness: Randomness) -> Array:
        """[step, 1, row], padded with -1. A step may be empty, and is then noise alone."""
        training = np.flatnonzero(self._site.roles[replicate] != TEST)
        patient = self._site.rows.patient[training]
        order = np.argsort(patient, kind="stable")
        _, first, sizes = np.unique(patient[order], return_index=True, return_counts=True)
        step, drawn = np.divmod(
            randomness.poisson_sample(steps * len(first), rate), len(first) or 1
        )
        step = step.repeat(sizes[drawn])
        rows = training[order[first[drawn].repeat(sizes[drawn]) + _places(sizes[drawn])]]
        each = np.bincount(step, minlength=steps)
        index = np.full((steps, 1, (each.max() // 16 + 1) * 16), -1)
        index[step, 0, _places(each)] = rows
        return index

    def _weighted(self, replicates: list[int], index: Array) -> Iterator[Batches]:
        weight = self._site.rows.shares[index] * (index >= 0)
        return self._slabs(list(map(TrainingSet, replicates)), index, weight.astype(np.float32))


def _places(sizes: Array) -> Array:
    """0, 1, ... within each of consecutive runs of these sizes."""
    return np.asarray(np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes))
