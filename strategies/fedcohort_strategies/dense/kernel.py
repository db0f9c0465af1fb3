"""The stacked kernel: gradient steps for many replicates of one dense network at once.

The backward pass is written out, because autograd's bookkeeping costs more than the arithmetic at
these sizes. Activations are [replicate, neuron + 1, row] with a last line of ones, which makes each
layer and its bias one batched product. A layer's delta is the loss's gradient at its neurons,
before their ReLU: [replicate, neuron, row].
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from fedcohort_core import devices
from fedcohort_core.arrays import Array
from fedcohort_strategies.dense.network import Network
from fedcohort_strategies.dense.steps import GradientCorrection

_relu_backward = torch.ops.aten.threshold_backward.grad_input


@dataclass(frozen=True)
class Batches:
    """The rows of several consecutive steps, gathered at once into a slab.

    inputs: [step, replicate, row, term + 1], the last column being ones.
    outcome: [step, replicate, output, row], 1 for the row's class.
    weight: [step, replicate, 1, row], each row's share of the step's loss.
    patients: [step, replicate, row, 1], each row's share of its patient, if those are counted.
    """

    inputs: Array
    outcome: Array
    weight: Array
    patients: Array | None = None


@dataclass(frozen=True)
class Noise:
    """What makes a step private, as in DP-SGD (Abadi et al., 2016).

    The gradient becomes (the sum of rows' gradients clipped to `clip` + draw(size)) / `batch`.
    """

    clip: float
    batch: float
    draw: Callable[[int], Array]


class _ForwardViews(NamedTuple):
    """What the forward pass uses at one hidden layer. neurons: the activation without its ones."""

    weights: Tensor
    neurons: Tensor
    activation: Tensor


class _BackwardViews(NamedTuple):
    """What the backward pass uses to carry the next layer's delta back to one hidden layer."""

    multiply: Callable[..., Tensor]
    outgoing_weights: Tensor
    next_delta: Tensor
    delta: Tensor
    neurons: Tensor


class Stack:
    """The weights, gradients and activations of `replicates` networks, for one size of batch.

    All buffers and views are made here, so that a step has only arithmetic to do.
    """

    def __init__(self, network: Network, replicates: int, batch: int) -> None:
        self._network = network
        self._is_binary = network.widths[-1] == 1
        self._device = device = devices.chosen()
        hidden_widths = network.widths[1:-1]

        # Layer by layer, so that each layer of all replicates is contiguous.
        self._weights = torch.zeros(replicates * network.size, device=device)
        self._gradient = torch.zeros_like(self._weights)
        self._layers = self._layer_views(self._weights, replicates)
        self._layer_gradients = self._layer_views(self._gradient, replicates)

        self._activations = [
            torch.ones(replicates, width + 1, batch, device=device) for width in hidden_widths
        ]
        self._activations_by_row = [activation.mT for activation in self._activations]
        delta_sizes = [replicates * width * batch for width in network.widths[1:]]
        self._all_deltas = torch.zeros(sum(delta_sizes), device=device)
        self._deltas = [
            part.view(replicates, -1, batch) for part in torch.split(self._all_deltas, delta_sizes)
        ]
        self._output_delta = self._deltas[-1]
        # For each hidden neuron, the patients whose rows have moved it since `_load`.
        self._movers = [torch.zeros(replicates, width, 1, device=device) for width in hidden_widths]

        depths = range(len(hidden_widths))
        self._forward = [self._forward_views(depth) for depth in depths]
        self._backward = [self._backward_views(depth) for depth in reversed(depths)]

    @torch.inference_mode()
    def train(
        self,
        weights: Array,
        slabs: Iterable[Batches],
        *,
        optimizer: str,
        learning_rate: float,
        decay: Array,
        noise: Noise | None = None,
        correction: GradientCorrection = GradientCorrection(),
    ) -> Array:
        """Take a step on each batch, with a fresh optimiser, and return the new weights.

        weights: [replicate, parameter]. decay: [replicate], on all weights but the biases.
        """
        self._load(weights)
        penalty = push = frozen_gradient = None
        if decay.any() or correction.pull:
            penalty = self._penalty(decay).add_(correction.pull)
        if correction.push is not None:
            push = self._stacked(correction.push)
        if correction.frozen:
            frozen_gradient = self._gradient[: correction.frozen * len(weights)]
        adam = _Adam(self._weights, self._gradient) if optimizer == "adam" else None
        clip = noise.clip if noise else None
        for inputs, outcome, row_weight, patients in _steps(slabs, self._device):
            self._differentiate(inputs, outcome, row_weight, clip)
            if patients is not None:
                self._count_movers(patients)
            if noise:
                self._gradient.add_(self._gradient.new_tensor(noise.draw(len(self._gradient))))
                self._gradient.div_(noise.batch)
            if penalty is not None:
                self._gradient.addcmul_(self._weights, penalty)
            if push is not None:
                self._gradient.add_(push)
            if frozen_gradient is not None:
                frozen_gradient.zero_()
            if adam:
                adam.step(learning_rate)
            else:
                self._weights.add_(self._gradient, alpha=-learning_rate)
        return _by_replicate(self._layers)

    @torch.inference_mode()
    def gradient(self, weights: Array, slabs: Iterable[Batches], clip: float | None) -> Array:
        """The weighted sum of rows' gradients, each clipped if asked: [replicate, parameter]."""
        self._load(weights)
        total = np.zeros(weights.shape)
        for inputs, outcome, row_weight, patients in _steps(slabs, self._device):
            self._differentiate(inputs, outcome, row_weight, clip)
            if patients is not None:
                self._count_movers(patients)
            total += _by_replicate(self._layer_gradients)
        return total

    @torch.inference_mode()
    def loss(self, weights: Array, slabs: Iterable[Batches]) -> Array:
        """The weighted sum of rows' log-losses in each replicate."""
        self._load(weights)
        total = np.zeros(len(weights))
        for inputs, outcome, row_weight, _ in _steps(slabs, self._device):
            logits = self._logits(inputs)
            normaliser = softplus(logits) if self._is_binary else logits.logsumexp(1, keepdim=True)
            true_class_logit = (logits * outcome).sum(1, keepdim=True)
            losses = (normaliser - true_class_logit) * row_weight
            total += losses.sum((1, 2), dtype=torch.float64).cpu().numpy()
        return total

    def moved_by_few(self, fewest: float) -> Array:
        """Flag the weights of each hidden neuron that some patients moved, but too few.

        A neuron that fires for one patient changes by a multiple of that patient's inputs.
        Returns [replicate, parameter].
        """
        replicates = len(self._output_delta)
        flags = np.zeros((replicates, self._network.size), dtype=bool)
        layers = self._network.layers(flags)
        for movers, incoming, outgoing in zip(self._movers, layers, layers[1:], strict=False):
            patients = movers.cpu().numpy()
            is_few = (patients > 0) & (patients < fewest - 1e-3)
            incoming |= is_few
            outgoing[..., :-1] |= is_few.mT
        return flags

    def _count_movers(self, patients: Tensor) -> None:
        """Add to each hidden neuron the patients whose rows moved it in this step.

        It overwrites the deltas, so it comes after the gradients are taken.
        """
        self._all_deltas.ne_(0)
        for movers, has_moved in zip(self._movers, self._deltas, strict=False):
            movers.baddbmm_(has_moved, patients)

    def _logits(self, inputs: Tensor) -> Tensor:
        """Run the forward pass. The logits are left in the buffer of the output's delta."""
        layer_input = inputs.mT
        for weights, neurons, activation in self._forward:
            torch.bmm(weights, layer_input, out=neurons)
            layer_input = activation.relu_()
        return torch.bmm(self._layers[-1], layer_input, out=self._output_delta)

    def _differentiate(
        self, inputs: Tensor, outcome: Tensor, row_weight: Tensor, clip: float | None
    ) -> None:
        """Run both passes on one batch, and leave the result in `_gradient`."""
        logits = self._logits(inputs)
        risks = logits.sigmoid_() if self._is_binary else logits.copy_(logits.softmax(1))
        output_delta = risks.sub_(outcome)
        # A row that is clipped is weighted afterwards, so that the bound is on its own gradient.
        if clip is None:
            output_delta.mul_(row_weight)
        for multiply, outgoing_weights, next_delta, delta, neurons in self._backward:
            multiply(outgoing_weights, next_delta, out=delta)
            _relu_backward(delta, neurons, 0, grad_input=delta)
        layer_inputs = inputs, *self._activations_by_row
        if clip is not None:
            self._clip(layer_inputs, row_weight, clip)
        for delta, layer_input, gradient in zip(
            self._deltas, layer_inputs, self._layer_gradients, strict=True
        ):
            torch.bmm(delta, layer_input, out=gradient)

    def _clip(self, layer_inputs: tuple[Tensor, ...], row_weight: Tensor, clip: float) -> None:
        """Scale the deltas so that no row's gradient is longer than `clip`, and weight them.

        A row's gradient in a layer is an outer product, whose length is a product of lengths
        (Goodfellow, 2015).
        """
        squared_lengths = torch.zeros_like(row_weight[:, 0])
        for delta, layer_input in zip(self._deltas, layer_inputs, strict=True):
            squared_lengths.addcmul_(delta.square().sum(1), layer_input.square().sum(2))
        clip_over_length = squared_lengths.rsqrt_().mul_(clip)
        shrinkage = clip_over_length.clamp_(max=1).nan_to_num_(0)
        scale = shrinkage[:, None] * row_weight
        # A row that overflows must count for nothing, not spoil the sum and so give itself away.
        for delta in self._deltas:
            delta.mul_(scale).nan_to_num_(0, 0, 0)
        for activation in self._activations:
            activation.nan_to_num_(0, 0, 0)

    def _load(self, weights: Array) -> None:
        self._fill(self._layers, weights)
        for movers in self._movers:
            movers.zero_()

    def _stacked(self, values: Array) -> Tensor:
        """Lay out [replicate, parameter] values as the weights are."""
        flat = torch.empty_like(self._weights)
        self._fill(self._layer_views(flat, len(values)), values)
        return flat

    def _fill(self, layers: list[Tensor], values: Array) -> None:
        writable = np.require(values, requirements="W")
        for layer, layer_values in zip(layers, self._network.layers(writable), strict=True):
            layer.copy_(torch.from_numpy(layer_values))

    def _penalty(self, decay: Array) -> Tensor:
        """Each weight's decay, which is zero for a bias."""
        penalty = torch.zeros_like(self._weights)
        for layer in self._layer_views(penalty, len(decay)):
            layer[:, :, :-1] = layer.new_tensor(decay)[:, None, None]
        return penalty

    def _layer_views(self, flat: Tensor, replicates: int) -> list[Tensor]:
        """View a buffer as its layers, each [replicate, neuron, input + 1]."""
        shapes = self._network.shapes
        sizes = [replicates * neurons * inputs for neurons, inputs in shapes]
        parts = torch.split(flat, sizes)
        return [part.view(replicates, *shape) for part, shape in zip(parts, shapes, strict=True)]

    def _forward_views(self, depth: int) -> _ForwardViews:
        activation = self._activations[depth]
        return _ForwardViews(self._layers[depth], activation[:, :-1], activation)

    def _backward_views(self, depth: int) -> _BackwardViews:
        next_layer = self._layers[depth + 1]
        next_width = next_layer.shape[1]
        return _BackwardViews(
            # From a single neuron the product is an outer one, at which bmm is slow.
            multiply=torch.bmm if next_width > 1 else torch.mul,
            outgoing_weights=next_layer[:, :, :-1].mT,
            next_delta=self._deltas[depth + 1],
            delta=self._deltas[depth],
            neurons=self._activations[depth][:, :-1],
        )


def _steps(
    slabs: Iterable[Batches], device: str
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor | None]]:
    """Yield each step's part of the fields of `Batches`, moved to the device a slab at a time."""
    for slab in slabs:
        inputs = torch.from_numpy(slab.inputs).to(device)
        outcome = torch.from_numpy(slab.outcome).to(device)
        row_weight = torch.from_numpy(slab.weight).to(device)
        patients: Iterable[Tensor | None]
        if slab.patients is None:
            patients = [None] * len(inputs)
        else:
            patients = torch.from_numpy(slab.patients).to(device)
        yield from zip(inputs, outcome, row_weight, patients, strict=True)


def _by_replicate(layers: list[Tensor]) -> Array:
    """Copy a buffer's layers into one [replicate, parameter] array."""
    return np.concatenate([layer.flatten(1).cpu().numpy() for layer in layers], axis=1)


class _Adam:
    """Adam (Kingma and Ba, 2015), by torch's fused kernel.

    It avoids `torch.optim`, whose import and wrappers cost more than a step.
    """

    def __init__(self, weights: Tensor, gradient: Tensor) -> None:
        self._weights = weights
        self._gradient = gradient
        self._first_moment = torch.zeros_like(weights)
        self._second_moment = torch.zeros_like(weights)
        self._steps = weights.new_zeros(())

    def step(self, learning_rate: float) -> None:
        """Move the weights in place, by the gradient as it is now."""
        torch._fused_adam_(
            [self._weights],
            [self._gradient],
            [self._first_moment],
            [self._second_moment],
            max_exp_avg_sqs=[],
            state_steps=[self._steps.add_(1)],
            lr=learning_rate,
            beta1=0.9,
            beta2=0.999,
            weight_decay=0.0,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )
