"""The encoder that turns a scan's three slices into features: ResNet-18 (He et al., 2016)."""

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError
from timm.models.resnet import resnet18

from fedcohort_core import devices
from fedcohort_core.arrays import Array, Arrays, shapes_of
from fedcohort_core.errors import InputError
from fedcohort_strategies.designs.vertical import weights

FEATURES = 512
_PIXELS_AT_ONCE = 8 * 224**2
# ImageNet's, on which the weights were trained.
_CHANNEL_MEANS = [0.485, 0.456, 0.406]
_CHANNEL_SPREADS = [0.229, 0.224, 0.225]


class Encoder:
    """A ResNet-18 without its classifier, with the weights in `state` or else random ones.

    Batch norms keep their stored statistics, so that no scan's features depend on another's.
    """

    def __init__(self, state: Arrays | None = None, seed: int = 0) -> None:
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            # By default timm zeroes the last scale of each block, which would leave an untrained
            # encoder with only its shortcuts.
            network = resnet18(num_classes=0, zero_init_last=False)
        self.network = network.eval().to(devices.chosen(), memory_format=torch.channels_last)
        if state:
            tensors = {name: torch.tensor(array) for name, array in state.items()}
            self.network.load_state_dict(tensors)

    @classmethod
    def named(cls, name: str, seed: int) -> Encoder:
        """The encoder that a study names: "untrained", or the one with ImageNet's weights."""
        untrained = cls(seed=seed)
        if name == "untrained":
            return untrained
        try:
            stored = safetensors.numpy.load_file(weights.path())
        except SafetensorError as error:
            raise InputError(f"{weights.path()} is damaged: {error}.") from None
        state = {name: array for name, array in stored.items() if not name.startswith("fc.")}
        if shapes_of(state) != shapes_of(untrained.state()):
            raise InputError(f"{weights.path()} does not hold the weights of a ResNet-18.")
        return cls(state)

    def state(self) -> Arrays:
        """A copy of the weights, from which the same encoder can be built."""
        tensors = self.network.state_dict()
        return {name: tensor.cpu().numpy().copy() for name, tensor in tensors.items()}

    def features(self, images: Array) -> Array:
        """Encode scans as [scan, feature]. images: [scan, channel, height, width], 0 to 255."""
        with torch.no_grad():
            parts = [self._forward(images[run]).cpu().numpy() for run in _runs(images)]
        return np.concatenate([np.empty((0, FEATURES)), *parts])

    def backward(self, images: Array, gradient: Array) -> None:
        """Carry a [scan, feature] gradient back to the weights, and add it to theirs.

        The forward pass is redone, to keep memory bounded.
        """
        for run in _runs(images):
            features = self._forward(images[run])
            torch.autograd.backward(features, features.new_tensor(gradient[run]))

    def descend(self, fall: float) -> None:
        """Step down the accumulated gradient, so far that the loss would `fall` by that much.

        No fixed rate would suit, as whitening magnifies the gradient by the scans' own factor.
        """
        gradients = {
            parameter: parameter.grad
            for parameter in self.network.parameters()
            if parameter.grad is not None
        }
        squared_length = sum(float(gradient.square().sum()) for gradient in gradients.values())
        if squared_length:
            with torch.no_grad():
                for parameter, gradient in gradients.items():
                    parameter.sub_(gradient, alpha=fall / squared_length)
        self.network.zero_grad()

    def _forward(self, images: Array) -> torch.Tensor:
        pixels = torch.tensor(images, device=devices.chosen()) / 255
        mean = pixels.new_tensor(_CHANNEL_MEANS)[:, None, None]
        spread = pixels.new_tensor(_CHANNEL_SPREADS)[:, None, None]
        inputs = ((pixels - mean) / spread).contiguous(memory_format=torch.channels_last)
        features: torch.Tensor = self.network(inputs)
        return features


def _runs(images: Array) -> list[slice]:
    """Slices of the scans that are small enough to go through the network at once."""
    size = max(1, _PIXELS_AT_ONCE // images.shape[-1] ** 2)
    return [slice(start, start + size) for start in range(0, len(images), size)]
