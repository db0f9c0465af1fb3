"""FedYogi (Reddi et al., 2021): FedAdam with v <- v - (1 - b2) d^2 sign(v - d^2)."""

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_strategies.averaging.fedadam import B2, FedAdam


class FedYogi(FedAdam):
    def second_moment(self, v: Array, square: Array) -> Array:
        return np.asarray(v - (1 - B2) * square * np.sign(v - square))
