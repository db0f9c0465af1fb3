"""The requests of FedMA. The method gives the shapes of their replies."""

import numpy as np

from fedcohort_core.protocol.request import Request


class HiddenLayer(Request):
    """Asks a site to train on top of the layers matched so far, and to send its next layer.

    weights: [replicate, parameter], matched so far.
    maps: [site, replicate, layer, neuron], the shared neuron to which each was matched.
    """

    release = "each"
    sends = "one hidden layer of this site's own model"
    weights: np.ndarray
    maps: np.ndarray


class OutputLayer(Request):
    """Asks a site to train the output layer on the matched layers, and to send its share of it.

    The fields are those of `HiddenLayer`.
    """

    sends = "the output layer of this site's model, weighted by its share of each class"
    weights: np.ndarray
    maps: np.ndarray
