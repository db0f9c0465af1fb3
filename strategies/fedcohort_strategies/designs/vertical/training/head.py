"""The holder's part of the network: an MLP on its table, the interactive layer, and the top layer.

Its weights are stacked by replicate. A layer is [replicate, input + 1, neuron], the biases last.
"""

from itertools import pairwise

import numpy as np
import torch

from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.site.splits import generator
from fedcohort_strategies.designs.vertical.study import Vertical


def initial(model: Vertical, terms: int, outputs: int, seeds: list[bytes]) -> Arrays:
    """The layers before training, under their depths: uniform weights (He et al., 2015).

    The first layer starts small, as the partner's weights do, or it would drown them.
    seeds: one for each replicate.
    """
    widths = [terms, *model.hidden, model.width, outputs]
    layers = {}
    for depth, (inputs, neurons) in enumerate(pairwise(widths)):
        bound = np.sqrt(6 / max(inputs, 1)) * (1 if depth else 0.3)
        draws = (generator(seed, "head", depth) for seed in seeds)
        slopes = np.stack([draw.uniform(-bound, bound, (inputs, neurons)) for draw in draws])
        biases = np.zeros((len(seeds), 1, neurons))
        layers[str(depth)] = np.concatenate([slopes, biases], axis=1)
    return layers


def logits(layers: Arrays, inputs: Array, partner: Array) -> Array:
    """The network's logits, [replicate, row, output].

    inputs: [replicate, row, term].
    partner: what the partner's components add to the interactive layer, [replicate, row, unit].
    """
    return _forward(_tensors(layers), torch.tensor(inputs), torch.tensor(partner)).numpy()


def losses(row_logits: torch.Tensor, outcome: Array, chance_kept: float) -> torch.Tensor:
    """Each row's log-loss, allowing for randomised response: [replicate, row].

    chance_kept: the chance that a label is not one drawn at random.
    """
    if row_logits.shape[-1] == 1:
        row_logits = torch.cat([torch.zeros_like(row_logits), row_logits], dim=-1)
    log_risks = row_logits.log_softmax(dim=-1)
    log_likelihood = log_risks.gather(-1, torch.tensor(outcome)[..., None])[..., 0]
    if chance_kept < 1:
        classes = row_logits.shape[-1]
        if_kept = chance_kept * log_likelihood.exp()
        if_drawn = (1 - chance_kept) / classes
        return -(if_kept + if_drawn).log()
    return -log_likelihood


def descend(
    layers: Arrays,
    inputs: Array,
    partner: Array,
    outcome: Array,
    row_weight: Array,
    *,
    chance_kept: float,
    rate: float,
    decay: Array,
) -> tuple[Arrays, Array, Array]:
    """Take one step of gradient descent on a batch.

    Returns the new layers, the step at `partner`, and [replicate] the loss before the step.
    """
    layer_tensors = [tensor.requires_grad_() for tensor in _tensors(layers)]
    partner_tensor = torch.tensor(partner, requires_grad=True)
    row_logits = _forward(layer_tensors, torch.tensor(inputs), partner_tensor)
    row_losses = losses(row_logits, outcome, chance_kept)
    loss = (row_losses * torch.tensor(row_weight)).sum(dim=1)
    *layer_gradients, partner_gradient = torch.autograd.grad(
        loss.sum(), [*layer_tensors, partner_tensor]
    )
    new_layers = {}
    for depth, gradient in enumerate(layer_gradients):
        old_layer = layers[str(depth)]
        new_layer = old_layer - rate * gradient.numpy()
        # The biases, in the last line, have no penalty.
        new_layer[:, :-1] += old_layer[:, :-1] * (decay - 1)
        new_layers[str(depth)] = new_layer
    return new_layers, rate * partner_gradient.numpy(), loss.detach().numpy()


def _tensors(layers: Arrays) -> list[torch.Tensor]:
    return [torch.tensor(layers[str(depth)]) for depth in range(len(layers))]


def _forward(
    layers: list[torch.Tensor], inputs: torch.Tensor, partner: torch.Tensor
) -> torch.Tensor:
    *bottom, interactive, top = layers
    hidden = inputs
    for layer in bottom:
        hidden = _dense(layer, hidden).tanh()
    joint = (_dense(interactive, hidden) + partner).tanh()
    return _dense(top, joint)


def _dense(layer: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    slopes = layer[:, :-1]
    biases = layer[:, -1:]
    return inputs @ slopes + biases
