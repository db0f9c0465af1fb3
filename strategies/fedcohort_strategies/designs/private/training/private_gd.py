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
_QUIET = 0.0015
_LEAST_CLIP = 0.2
_WANDER = 0.25
_STABLE = 3.0


class PrivateDescent(PrivateTrainer):
    request = NoisyGradient

    def shares(self, sites: Array) -> Array:
        return site_shares(self.study, sites, self._noise * self._length)

    def clip(self, state: Descent) -> float:
        fraction = min(max(_QUIET / self._noisiness(state), _LEAST_CLIP), 1)
        return self.model.clip or fraction * self._length

    def tell(self, state: Descent, answer: Arrays) -> Descent:
        clip, slope = self.clip(state), self.network.slopes
        gradient = clip * answer["change"] + (self.model.l2 or 0) * slope * state.weights
        # The rate at which noise alone would carry a weight as far as _WANDER.
        calm = _WANDER * (1 - _MOMENTUM) / (self.most_rounds * clip * self._noisiness(state))
        rate = self.model.learning_rate or min(calm, _STABLE / self._length**2)
        return self.moved(
            state, _MOMENTUM * state.velocity - rate * gradient / state.patients[:, None]
        )

    def answer(self, request: Request, site: Site) -> Arrays:
        assert isinstance(request, NoisyGradient)
        learner = self.private_learner(site)
        total = learner.clipped_gradient(request.weights, self.stage.replicates, request.clip)
        return {"change": total / request.clip}

    @property
    def _length(self) -> float:
        """Of a typical row's inputs."""
        return math.sqrt(self.network.widths[0] + 1)

    @property
    def _noise(self) -> float:
        """One site's noise on its sum in units of the clip, averaged over all rounds."""
        from fedcohort_strategies.designs.private import budget

        return budget.multiplier(self.study, self.kind, 1)

    def _noisiness(self, state: Descent) -> float:
        """The same for the federation's mean gradient."""
        return total_noise(self.study, self._noise, state.shares) / float(state.patients[0])
