import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.protocol import envelope
from fedcohort_core.protocol.envelope import Envelope
from fedcohort_core.protocol.request import Request


def test_an_array_travels_under_either_annotation():
    class Residuals(Request):
        weights: Array
        offsets: np.ndarray

    request = Residuals(stage="fit", weights=np.arange(3.0), offsets=np.ones(2))
    (message,) = envelope.address(request, [2])
    received = Envelope.read(message).open(Residuals)
    assert (received.weights.tolist(), received.offsets.tolist()) == ([0, 1, 2], [1, 1])
