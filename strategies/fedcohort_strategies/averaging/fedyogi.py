"""FedYogi (Reddi et al., 2021): FedAdam with v <- v - (1 - b2) d^2 sign(v - d^2)."""

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_strategies.averaging.fedadam import B2, FedAdam


class FedYogi(FedAdam):
    """`FedAdam` whose second moment changes by addition, so that it falls more slowly."""

    def second_moment(self, previous: Array, squared_change: Array) -> Array:
        return np.asarray(previous - (1 - B2) * squared_change * np.sign(previous - squared_change))
