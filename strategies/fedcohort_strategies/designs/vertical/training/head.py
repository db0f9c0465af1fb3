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
    """The first layer starts small, as the partner's weights do, or it would drown them."""
    shapes = [*pairwise([terms, *model.hidden, model.width]), (model.width, outputs)]
    layers = {}
    for depth, (inputs, neurons) in enumerate(shapes):
        bound = np.sqrt(6 / max(inputs, 1)) * (1 if depth else 0.3)
        draws = (generator(seed, "head", depth) for seed in seeds)
        slopes = np.stack([draw.uniform(-bound, bound, (inputs, neurons)) for draw in draws])
        layers[str(depth)] = np.pad(slopes, ((0, 0), (0, 1), (0, 0)))
    return layers


def logits(layers: Arrays, inputs: Array, partner: Array) -> Array:
    """inputs: [replicate, row, term]. partner: [replicate, row, unit]. Gives [..., output]."""
    return _forward(_tensors(layers), torch.tensor(inputs), torch.tensor(partner)).numpy()


def losses(found: torch.Tensor, outcome: Array, kept: float) -> torch.Tensor:
    """[replicate, row]. kept: the chance that a label is not one drawn at random."""
    if found.shape[-1] == 1:
        found = torch.cat([torch.zeros_like(found), found], dim=-1)
    likelihood = found.log_softmax(dim=-1).gather(-1, torch.tensor(outcome)[..., None])[..., 0]
    if kept < 1:
        return -(kept * likelihood.exp() + (1 - kept) / found.shape[-1]).log()
    return -likelihood


def descend(
    layers: Arrays,
    inputs: Array,
    partner: Array,
    outcome: Array,
    weight: Array,
    *,
    kept: float,
    rate: float,
    decay: Array,
) -> tuple[Arrays, Array, Array]:
    """One step. Returns the new layers, the step at `partner`, and [replicate] the loss."""
    tensors = [tensor.requires_grad_() for tensor in _tensors(layers)]
    joined = torch.tensor(partner, requires_grad=True)
    each = losses(_forward(tensors, torch.tensor(inputs), joined), outcome, kept)
    loss = (each * torch.tensor(weight)).sum(dim=1)
    *steps, step = (rate * g.numpy() for g in torch.autograd.grad(loss.sum(), [*tensors, joined]))
    moved = {}
    for depth, change in enumerate(steps):
        moved[str(depth)] = layer = layers[str(depth)] - change
        layer[:, :-1] += layers[str(depth)][:, :-1] * (decay - 1)
    return moved, step, loss.detach().numpy()


def _tensors(layers: Arrays) -> list[torch.Tensor]:
    return [torch.tensor(layers[str(depth)]) for depth in range(len(layers))]


def _forward(
    layers: list[torch.Tensor], inputs: torch.Tensor, partner: torch.Tensor
) -> torch.Tensor:
    def dense(layer: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return values @ layer[:, :-1] + layer[:, -1:]

    *bottom, interactive, top = layers
    for layer in bottom:
        inputs = dense(layer, inputs).tanh()
    return dense(top, (dense(interactive, inputs) + partner).tanh())
