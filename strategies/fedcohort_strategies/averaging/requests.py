"""The request of every averaging strategy."""

import numpy as np

from fedcohort_core.protocol.request import Request
from fedcohort_core.protocol.secure_sum import NARROW


class Update(Request):
    """Asks a site to train from the shared weights, and to send its share of the change.

    weights: [member, parameter], the replicates, then their twins if the model stops early.
    memory: whatever else of its state the strategy sends.
    """

    sends = "the change in the model's weights, and its loss on held-out training rows"
    words = NARROW
    weights: np.ndarray
    memory: np.ndarray
