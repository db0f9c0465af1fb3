"""The stacked kernel: gradient steps for many replicates of one dense network at once.

The backward pass is written out, because autograd's bookkeeping costs more than the arithmetic at
these sizes. Activations are [replicate, neuron + 1, row] with a last line of ones, which makes each
layer and its bias one batched product.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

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
    """Consecutive steps' rows.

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
    """Makes a step private: (sum of rows' gradients clipped to `clip` + draw(size)) / `batch`."""

    clip: float
    batch: float
    draw: Callable[[int], Array]


class Stack:
    """The weights, gradients and activations of `replicates` networks, for one size of batch."""

    def __init__(self, network: Network, replicates: int, batch: int) -> None:
        self._network, self._binary = network, network.widths[-1] == 1
        self._device = device = devices.chosen()
        # Layer by layer, so that each layer of all replicates is contiguous.
        self._weights = torch.zeros(replicates * network.size, device=device)
        self._gradient = torch.zeros_like(self._weights)
        self._layers = self._views(self._weights, replicates)
        self._gradients = self._views(self._gradient, replicates)
        hidden = [
            torch.ones(replicates, width + 1, batch, device=device)
            for width in network.widths[1:-1]
        ]
        sizes = [replicates * width * batch for width in network.widths[1:]]
        self._all_deltas = torch.zeros(sum(sizes), device=device)
        deltas = [part.view(replicates, -1, batch) for part in torch.split(self._all_deltas, sizes)]
        # For each hidden neuron, the patients whose rows have moved it since `_load`.
        self._movers = [
            torch.zeros(replicates, width, 1, device=device) for width in network.widths[1:-1]
        ]
        self._delta = deltas[-1]
        self._deltas, self._hidden = deltas, hidden
        self._transposed = [activation.mT for activation in hidden]
        self._forward = [
            (layer, activation[:, :-1], activation)
            for layer, activation in zip(self._layers, hidden, strict=False)
        ]
        self._backward = [
            (
                deltas[depth + 1],
                # From a single neuron the product is an outer one, at which bmm is slow.
                torch.bmm if network.widths[depth + 2] > 1 else torch.mul,
                self._layers[depth + 1][:, :, :-1].mT,
                deltas[depth],
                hidden[depth][:, :-1],
            )
            for depth in reversed(range(len(hidden)))
        ]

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
        """Take a step on each batch, with a fresh optimiser.

        weights: [replicate, parameter]. decay: [replicate], on all weights but the biases.
        """
        self._load(weights)
        penalty = (
            self._penalty(decay).add_(correction.pull) if decay.any() or correction.pull else None
        )
        push = None if correction.push is None else self._stacked(correction.push)
        frozen = self._gradient[: correction.frozen * len(weights)] if correction.frozen else None
        update = _Adam(self._weights, self._gradient) if optimizer == "adam" else None
        for inputs, outcome, weight, *patients in _steps(slabs, self._device):
            self._differentiate(inputs, outcome, weight, noise.clip if noise else None)
            if patients:
                self._count_movers(*patients)
            if noise:
                self._gradient.add_(self._gradient.new_tensor(noise.draw(len(self._gradient))))
                self._gradient.div_(noise.batch)
            if penalty is not None:
                self._gradient.addcmul_(self._weights, penalty)
            if push is not None:
                self._gradient.add_(push)
            if frozen is not None:
                frozen.zero_()
            if update:
                update.step(learning_rate)
            else:
                self._weights.add_(self._gradient, alpha=-learning_rate)
        return _flat(self._layers)

    @torch.inference_mode()
    def gradient(self, weights: Array, slabs: Iterable[Batches], clip: float | None) -> Array:
        """[replicate, parameter]: the weighted sum of rows' gradients, each clipped if asked."""
        self._load(weights)
        total = np.zeros(weights.shape)
        for inputs, outcome, weight, *patients in _steps(slabs, self._device):
            self._differentiate(inputs, outcome, weight, clip)
            if patients:
                self._count_movers(*patients)
            total += _flat(self._gradients)
        return total

    @torch.inference_mode()
    def loss(self, weights: Array, slabs: Iterable[Batches]) -> Array:
        """[replicate]: the weighted sum of log-losses."""
        self._load(weights)
        total = np.zeros(len(weights))
        for inputs, outcome, weight in _steps(slabs, self._device):
            logits = self._logits(inputs)
            whole = softplus(logits) if self._binary else logits.logsumexp(1, keepdim=True)
            losses = (whole - (logits * outcome).sum(1, keepdim=True)) * weight
            total += losses.sum((1, 2), dtype=torch.float64).cpu().numpy()
        return total

    def moved_by_few(self, fewest: float) -> Array:
        """[replicate, parameter]: the weights of each hidden neuron that only a few patients moved.

        A neuron that fires for one patient changes by a multiple of that patient's inputs.
        """
        flags = np.zeros((len(self._delta), self._network.size), dtype=bool)
        layers = self._network.layers(flags)
        for movers, incoming, outgoing in zip(self._movers, layers, layers[1:], strict=False):
            patients = movers.cpu().numpy()
            is_few = (patients > 0) & (patients < fewest - 1e-3)
            incoming |= is_few
            outgoing[..., :-1] |= is_few.mT
        return flags

    def _count_movers(self, patients: Tensor) -> None:
        """It overwrites the deltas, so it comes after the gradients are taken."""
        self._all_deltas.ne_(0)
        for movers, delta in zip(self._movers, self._deltas, strict=False):
            movers.baddbmm_(delta, patients)

    def _logits(self, inputs: Tensor) -> Tensor:
        signal = inputs.mT
        for layer, neurons, activation in self._forward:
            torch.bmm(layer, signal, out=neurons)
            signal = activation.relu_()
        return torch.bmm(self._layers[-1], signal, out=self._delta)

    def _differentiate(
        self, inputs: Tensor, outcome: Tensor, weight: Tensor, clip: float | None
    ) -> None:
        logits = self._logits(inputs)
        risks = logits.sigmoid_() if self._binary else logits.copy_(logits.softmax(1))
        risks.sub_(outcome)
        if clip is None:
            risks.mul_(weight)
        for delta, multiply, slopes, earlier_delta, neurons in self._backward:
            multiply(slopes, delta, out=earlier_delta)
            _relu_backward(earlier_delta, neurons, 0, grad_input=earlier_delta)
        signals = inputs, *self._transposed
        if clip is not None:
            self._clip(signals, weight, clip)
        for delta, signal, gradient in zip(self._deltas, signals, self._gradients, strict=True):
            torch.bmm(delta, signal, out=gradient)

    def _clip(self, signals: tuple[Tensor, ...], weight: Tensor, clip: float) -> None:
        """A row's gradient in a layer is an outer product, whose length is a product of lengths."""
        squares = torch.zeros_like(weight[:, 0])
        for delta, signal in zip(self._deltas, signals, strict=True):
            squares.addcmul_(delta.square().sum(1), signal.square().sum(2))
        scale = squares.rsqrt_().mul_(clip).clamp_(max=1).nan_to_num_(0)[:, None] * weight
        # A row that overflows must count for nothing, not spoil the sum and so give itself away.
        for delta in self._deltas:
            delta.mul_(scale).nan_to_num_(0, 0, 0)
        for activation in self._hidden:
            activation.nan_to_num_(0, 0, 0)

    def _load(self, weights: Array) -> None:
        self._fill(self._layers, weights)
        for movers in self._movers:
            movers.zero_()

    def _stacked(self, values: Array) -> Tensor:
        flat = torch.empty_like(self._weights)
        self._fill(self._views(flat, len(values)), values)
        return flat

    def _fill(self, layers: list[Tensor], values: Array) -> None:
        writable = np.require(values, requirements="W")
        for layer, own in zip(layers, self._network.layers(writable), strict=True):
            layer.copy_(torch.from_numpy(own))

    def _penalty(self, decay: Array) -> Tensor:
        penalty = torch.zeros_like(self._weights)
        for layer in self._views(penalty, len(decay)):
            layer[:, :, :-1] = layer.new_tensor(decay)[:, None, None]
        return penalty

    def _views(self, flat: Tensor, replicates: int) -> list[Tensor]:
        shapes = self._network.shapes
        sizes = [replicates * neurons * inputs for neurons, inputs in shapes]
        parts = torch.split(flat, sizes)
        return [part.view(replicates, *shape) for part, shape in zip(parts, shapes, strict=True)]


def _steps(slabs: Iterable[Batches], device: str) -> Iterator[tuple[Tensor, ...]]:
    for slab in slabs:
        parts = [slab.inputs, slab.outcome, slab.weight]
        if slab.patients is not None:
            parts.append(slab.patients)
        yield from zip(*(torch.from_numpy(part).to(device) for part in parts), strict=True)


def _flat(layers: list[Tensor]) -> Array:
    return np.concatenate([layer.flatten(1).cpu().numpy() for layer in layers], axis=1)


class _Adam:
    """Torch's fused Adam without `torch.optim`, whose import and wrappers cost more than a step."""

    def __init__(self, weights: Tensor, gradient: Tensor) -> None:
        self._steps = weights.new_zeros(())
        moments = [torch.zeros_like(weights)], [torch.zeros_like(weights)]
        self._tensors = [weights], [gradient], *moments

    def step(self, learning_rate: float) -> None:
        torch._fused_adam_(
            *self._tensors,
            [],
            [self._steps.add_(1)],
            lr=learning_rate,
            beta1=0.9,
            beta2=0.999,
            weight_decay=0.0,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )
