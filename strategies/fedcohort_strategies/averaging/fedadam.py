"""FedAdam (Reddi et al., 2021): the coordinator takes an Adam step along the mean change d.

m <- b1 m + (1 - b1) d,    v <- b2 v + (1 - b2) d^2,    w <- w + rate * m / (sqrt(v) + tau).
"""

from dataclasses import replace

import numpy as np

from fedcohort_core.arrays import Array, Arrays
from fedcohort_strategies.averaging.averaging import Averages, Averaging

B1 = 0.9
B2 = 0.99
TAU = 1e-3
_USUAL_SERVER_RATE = 0.02


class FedAdam(Averaging):
    """`Averaging` in which the coordinator treats the mean change as a gradient for Adam.

    The state's memory is [first or second moment, member, parameter].
    """

    keys = Averaging.keys | {"server_learning_rate"}

    patient_rounds = 25

    def update(self, state: Averages, means: Arrays) -> Averages:
        change = means["weights"] - state.weights
        first_moment, second_moment = state.memory if state.memory.size else (0.0, TAU**2)
        first_moment = B1 * first_moment + (1 - B1) * change
        second_moment = self.second_moment(np.asarray(second_moment), change**2)
        rate = self.model.server_learning_rate or _USUAL_SERVER_RATE
        step = rate * first_moment / (np.sqrt(second_moment) + TAU)
        memory = np.stack([first_moment, second_moment])
        return replace(state, weights=state.weights + step, memory=memory)

    def second_moment(self, previous: Array, squared_change: Array) -> Array:
        """The paper's v after this round: a running mean of the squared changes."""
        return np.asarray(B2 * previous + (1 - B2) * squared_change)
