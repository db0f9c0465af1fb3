"""ResNet-18 on a scan's three slices."""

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
_MEAN, _SPREAD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class Encoder:
    """Batch norms keep their stored statistics, so that no scan's features depend on another's."""

    def __init__(self, state: Arrays | None = None, seed: int = 0) -> None:
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            # By default timm zeroes the last scale of each block, which would leave an untrained
            # encoder with only its shortcuts.
            network = resnet18(num_classes=0, zero_init_last=False)
        self.network = network.eval().to(devices.chosen(), memory_format=torch.channels_last)
        if state:
            self.network.load_state_dict({n: torch.tensor(array) for n, array in state.items()})

    @classmethod
    def named(cls, name: str, seed: int) -> Encoder:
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
        return {name: own.cpu().numpy().copy() for name, own in self.network.state_dict().items()}

    def features(self, images: Array) -> Array:
        """images: [scan, channel, height, width] from 0 to 255. Returns [scan, feature]."""
        with torch.no_grad():
            parts = [self._forward(images[run]).cpu().numpy() for run in _runs(images)]
        return np.concatenate([np.empty((0, FEATURES)), *parts])

    def backward(self, images: Array, gradient: Array) -> None:
        """Accumulate gradient: [scan, feature]. The pass is redone, to keep memory bounded."""
        for run in _runs(images):
            features = self._forward(images[run])
            torch.autograd.backward(features, features.new_tensor(gradient[run]))

    def descend(self, fall: float) -> None:
        """Step down the accumulated gradient, so far that the loss would `fall` by that much.

        No fixed rate would suit, as whitening magnifies the gradient by the scans' own factor.
        """
        slopes = {own: own.grad for own in self.network.parameters() if own.grad is not None}
        if squares := sum(float(slope.square().sum()) for slope in slopes.values()):
            with torch.no_grad():
                for own, slope in slopes.items():
                    own.sub_(slope, alpha=fall / squares)
        self.network.zero_grad()

    def _forward(self, images: Array) -> torch.Tensor:
        pixels = torch.tensor(images, device=devices.chosen()) / 255
        mean, spread = (pixels.new_tensor(own)[:, None, None] for own in (_MEAN, _SPREAD))
        found: torch.Tensor = self.network(
            ((pixels - mean) / spread).contiguous(memory_format=torch.channels_last)
        )
        return found


def _runs(images: Array) -> list[slice]:
    size = max(1, _PIXELS_AT_ONCE // images.shape[-1] ** 2)
    return [slice(start, start + size) for start in range(0, len(images), size)]
