"""The requests of FedMA. The method gives the shapes of their replies."""

import numpy as np

from fedcohort_core.protocol.request import Request


class HiddenLayer(Request):
    """weights: [replicate, parameter], matched so far. maps: [site, replicate, layer, neuron]."""

    release = "each"
    sends = "one hidden layer of this site's own model"
    weights: np.ndarray
    maps: np.ndarray


class OutputLayer(Request):
    """As `HiddenLayer`."""

    sends = "the output layer of this site's model, weighted by its share of each class"
    weights: np.ndarray
    maps: np.ndarray
