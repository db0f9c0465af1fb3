"""The layout of a dense model's flat weights, and its forward pass in NumPy."""

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.study.study import Study


@dataclass(frozen=True)
class Network:
    """ReLU layers, then logits. With no hidden layer it is logistic regression.

    A layer is stored as [neuron, input + 1]: each neuron's incoming weights, then its bias.
    """

    widths: tuple[int, ...]

    @cached_property
    def shapes(self) -> list[tuple[int, int]]:
        """Each layer's neurons, and its inputs with one more for the bias."""
        return [(neurons, inputs + 1) for inputs, neurons in pairwise(self.widths)]

    @cached_property
    def size(self) -> int:
        """The number of parameters."""
        return sum(neurons * inputs for neurons, inputs in self.shapes)

    def layers(self, weights: Array) -> list[Array]:
        """A view of each layer of weights, [..., parameter], as [..., neuron, input + 1]."""
        views = []
        start = 0
        for shape in self.shapes:
            end = start + shape[0] * shape[1]
            views.append(weights[..., start:end].reshape(*weights.shape[:-1], *shape))
            start = end
        return views

    @cached_property
    def slopes(self) -> Array:
        """Whether each parameter is a slope, and not a bias."""
        is_slope = np.ones(self.size, dtype=bool)
        for layer in self.layers(is_slope):
            layer[:, -1] = False
        return is_slope

    def initial(self, generator: np.random.Generator) -> Array:
        """The starting weights: He's uniform ones and zero biases, or all zero if none is hidden.

        The first layer starts small, so that the network learns which features matter. At full size
        it starts as a random function of them all, which a few hundred rows cannot undo.
        """
        weights = np.zeros(self.size, np.float32)
        if len(self.widths) > 2:
            for depth, layer in enumerate(self.layers(weights)):
                slopes = layer[:, :-1]
                bound = np.sqrt(6 / slopes.shape[1]) * (1 if depth else 0.05)
                uniform = generator.random(slopes.shape, dtype=np.float32)
                slopes[:] = (2 * uniform - 1) * bound
        return weights

    def shifted(self, weights: Array, shift: Array) -> Array:
        """A copy of the weights with a shift added to the output layer's biases.

        weights: [replicate, parameter]. shift: [replicate, output].
        """
        weights = weights.copy()
        self.layers(weights)[-1][:, :, -1] += shift
        return weights

    def logits(self, weights: Array, inputs: Array) -> Array:
        """The network's scores for each row, as [row, output].

        weights: [parameter]. inputs: [row, term].
        """
        for depth, layer in enumerate(self.layers(weights)):
            if depth:
                np.maximum(inputs, 0, out=inputs)
            inputs = inputs @ layer[:, :-1].T
            inputs += layer[:, -1]
        return inputs


@cache
def network_with(*widths: int) -> Network:
    """The network of those widths. It is shared, so that its layout is worked out once."""
    return Network(widths)


def linear_network(study: Study) -> Network:
    """The layout of a regression on all the study's terms."""
    return network_with(len(study.encoding.terms), study.outcome.outputs)
