"""What a strategy tells a learner. It needs no torch, so the coordinator can import it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from fedcohort_core.arrays import Array

if TYPE_CHECKING:
    from fedcohort_strategies.dense.settings import Training


_LEARNING_RATES = {"sgd": 0.15, "adam": 0.001}


class TrainingSet(NamedTuple):
    """One model of a stack: a replicate's training rows, less one fold unless `without` is 0."""

    replicate: int
    without: int = 0


class GradientCorrection(NamedTuple):
    """A change to every step's gradient: + pull * w + push; and none for the first `frozen`.

    push: [member, parameter]
    """

    pull: float = 0.0
    push: Array | None = None
    frozen: int = 0


@dataclass(frozen=True)
class Steps:
    """How to train locally. With N the federation's training rows:

    batch_size: None makes an epoch `usual_steps` at every site.
    l2: None is 0.4 sqrt(N): a sparsity penalty must grow at that rate to hold off noise.
    balanced: whether the model's `balance` applies.
    """

    epochs: int
    batch_size: int | None
    optimizer: str
    learning_rate: float
    l2: float | None
    balanced: bool = True

    @classmethod
    def of(cls, model: Training, *, penalised: bool = False) -> Steps:
        """The steps that a model's keys ask for.

        penalised: whether an `l2` that the model doesn't set is the usual one, or 0.
        """
        rate = model.learning_rate or _LEARNING_RATES[model.optimizer]
        l2 = model.l2 if penalised else model.l2 or 0
        return cls(
            epochs=model.local_epochs,
            batch_size=model.batch_size,
            optimizer=model.optimizer,
            learning_rate=rate,
            l2=l2,
        )

    def decay(self, rows: Array) -> Array:
        """The penalty on a mean loss, for each N in `rows`."""
        return np.asarray((0.4 * np.sqrt(rows) if self.l2 is None else self.l2) / rows)


def usual_steps(rows: Array) -> Array:
    """An epoch's steps, by the federation's rows. Few, or small sites that differ drift apart."""
    return np.asarray(np.ceil(2 + np.sqrt(rows) / 5))


class Learner(Protocol):
    """What the averaging strategies need of a model at a site. Weights are [member, parameter]."""

    def train(
        self,
        weights: Array,
        members: Sequence[TrainingSet],
        round: int,
        steps: Steps,
        correction: GradientCorrection = ...,
        *,
        to_send: bool = False,
    ) -> Array:
        """The weights after each member's local epochs.

        to_send: whether they will leave the site, so that no change may rest on a few patients.
        """

    def gradient(self, weights: Array, members: Sequence[TrainingSet]) -> Array:
        """The gradient of the mean loss on each member's rows, with no penalty."""

    def holdout_loss(self, weights: Array, replicates: range) -> Array:
        """Each replicate's summed loss on the fold that early stopping sets aside."""
