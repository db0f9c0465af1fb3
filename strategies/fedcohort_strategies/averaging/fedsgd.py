"""FedSGD (McMahan et al., 2017): each round is one gradient step on all of every site's rows."""

import sys
from dataclasses import replace

from fedcohort_strategies.averaging.averaging import Averaging
from fedcohort_strategies.dense.settings import Training
from fedcohort_strategies.dense.steps import Steps

# With no noise from batches, a step can be longer.
_LEARNING_RATE = 0.5


class FedSgd(Averaging):
    """`Averaging` with one batch of all a site's rows."""

    keys = Averaging.keys - {"batch_size", "optimizer"}

    patient_rounds = 40
    rarity_power = 0.85

    def steps(self) -> Steps:
        rate = self.model.learning_rate or _LEARNING_RATE
        return replace(super().steps(), batch_size=sys.maxsize, learning_rate=rate)

    @classmethod
    def require_suitable(cls, model: Training) -> None:
        if model.local_epochs > 1:
            raise ValueError('strategy "fedsgd" takes one step a round, so remove local_epochs.')
