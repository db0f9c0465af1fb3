"""FedAdam (Reddi et al., 2021): the coordinator takes an Adam step along the mean change d.

m <- b1 m + (1 - b1) d,    v <- b2 v + (1 - b2) d^2,    w <- w + rate * m / (sqrt(v) + tau).
"""

from dataclasses import replace

import numpy as np

from fedcohort_core.arrays import Array, Arrays
from fedcohort_strategies.averaging.averaging import Averages, Averaging

B1, B2, TAU = 0.9, 0.99, 1e-3
_RATE = 0.02


class FedAdam(Averaging):
    """The state's memory is [m or v, member, parameter]."""

    keys = Averaging.keys | {"server_learning_rate"}

    patient_rounds = 25

    def update(self, state: Averages, means: Arrays) -> Averages:
        change = means["weights"] - state.weights
        m, v = state.memory if state.memory.size else (0.0, TAU**2)
        m, v = B1 * m + (1 - B1) * change, self.second_moment(np.asarray(v), change**2)
        step = (self.model.server_learning_rate or _RATE) * m / (np.sqrt(v) + TAU)
        return replace(state, weights=state.weights + step, memory=np.stack([m, v]))

    def second_moment(self, v: Array, square: Array) -> Array:
        return np.asarray(B2 * v + (1 - B2) * square)
