"""Private gradient descent: one sum of clipped gradients a round, with momentum at the coordinator.

    v <- m v - rate * (clip * noisy sum + l2 w) / N,    w <- w + v.

The defaults follow from how large the noise is beside a mean gradient. With much noise they clip
hard and stay near the start; with little, they clip little and run to the minimum.
"""

import math

from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.protocol.request import Request
from fedcohort_core.site.site import Site
from fedcohort_strategies.designs.private.requests import NoisyGradient
from fedcohort_strategies.designs.private.training.trainer import (
    Descent,
    PrivateTrainer,
    site_shares,
    total_noise,
)

_MOMENTUM = 0.85
# With no more noise than this on a mean gradient, the clip is a typical row's whole length.
_QUIET = 0.0015
# The least clip, as a share of that length.
_LEAST_CLIP = 0.2
# How far the noise alone may carry a weight over all rounds.
_WANDER = 0.25
# The greatest rate, times the square of that length.
_STABLE = 3.0


class PrivateDescent(PrivateTrainer):
    """Descends along the noisy sum of all patients' clipped gradients, with momentum."""

    request = NoisyGradient

    def shares(self, sites: Array) -> Array:
        return site_shares(self.study, sites, self._noise * self._row_length)

    def clip(self, state: Descent) -> float:
        fraction = min(max(_QUIET / self._noisiness(state), _LEAST_CLIP), 1)
        return self.model.clip or fraction * self._row_length

    def tell(self, state: Descent, answer: Arrays) -> Descent:
        clip = self.clip(state)
        is_slope = self.network.slopes
        gradient = clip * answer["change"] + (self.model.l2 or 0) * is_slope * state.weights
        # The rate at which noise alone would carry a weight as far as _WANDER.
        wandering_rate = (
            _WANDER * (1 - _MOMENTUM) / (self.most_rounds * clip * self._noisiness(state))
        )
        rate = self.model.learning_rate or min(wandering_rate, _STABLE / self._row_length**2)
        velocity = _MOMENTUM * state.velocity - rate * gradient / state.patients[:, None]
        return self.moved(state, velocity)

    def answer(self, request: Request, site: Site) -> Arrays:
        assert isinstance(request, NoisyGradient)
        learner = self.private_learner(site)
        total = learner.clipped_gradient(request.weights, self.stage.replicates, request.clip)
        return {"change": total / request.clip}

    @property
    def _row_length(self) -> float:
        """The Euclidean length of a typical row's inputs."""
        return math.sqrt(self.network.widths[0] + 1)

    @property
    def _noise(self) -> float:
        """One site's noise on its sum in units of the clip, averaged over all rounds."""
        # Imported here because Opacus takes three seconds.
        from fedcohort_strategies.designs.private import budget

        return budget.multiplier(self.study, self.kind, 1)

    def _noisiness(self, state: Descent) -> float:
        """The noise on the federation's mean gradient, in the same units as `_noise`."""
        return total_noise(self.study, self._noise, state.shares) / float(state.patients[0])
