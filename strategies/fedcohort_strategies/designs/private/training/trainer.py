"""What the private strategies share: one noisy change a round, for a fixed number of rounds."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.protocol import stages
from fedcohort_core.protocol.method import Trainer
from fedcohort_core.protocol.request import Request
from fedcohort_core.study.encoding import Scaling
from fedcohort_core.study.study import Study
from fedcohort_strategies.regression import coefficients

_FULL_SHARE = 5.0


@dataclass(frozen=True)
class Descent:
    """
    weights, velocity, mean: [replicate, parameter]; the mean is over the later half of the rounds.
    shares: [site]. patients: [replicate], noisy.
    """

    round: int
    weights: Array
    velocity: Array
    mean: Array
    shares: Array
    patients: Array


def site_shares(study: Study, sites: Array, noise: float) -> Array:
    """sites: [site] noisy sizes. noise: on one site's sum, in patients.

    A site adds all its noise however few its patients, so a very small one counts for less.
    """
    if study.shares_noise:
        return np.ones(len(sites))
    return np.asarray(np.minimum(sites / min(_FULL_SHARE * noise, sites.max()), 1))


def total_noise(study: Study, noise: float, shares: Array) -> float:
    return noise * (1 if study.shares_noise else float(np.linalg.norm(shares)))


class PrivateTrainer(Trainer[Descent]):
    request: ClassVar[type[Request]]

    @abstractmethod
    def shares(self, sites: Array) -> Array:
        """sites: [site] noisy sizes. Returns the weight of each site's reply."""

    @abstractmethod
    def clip(self, state: Descent) -> float: ...

    def initial(self, scaling: Scaling, first: Descent | None = None) -> Descent:
        weights, shares = self.first_weights(scaling).astype(float), self.shares(scaling.sites)
        counted = scaling.rows[self.stage.replicates] * np.average(shares, weights=scaling.sites)
        return Descent(0, weights, np.zeros(weights.shape), weights, shares, counted)

    def ask(self, state: Descent) -> Request | None:
        if state.round == self.rounds:
            return None
        given = {"weights": state.weights.astype(np.float32), "shares": state.shares}
        settings = {"stage": self.stage.name, "round": state.round, "clip": self.clip(state)}
        return self.request.model_validate(settings | given)

    def moved(self, state: Descent, velocity: Array) -> Descent:
        """Averaging the later rounds cancels much of their noise."""
        weights, averaged = state.weights + velocity, max(state.round + 1 - self.rounds // 2, 1)
        mean = state.mean + (weights - state.mean) / averaged
        return Descent(state.round + 1, weights, velocity, mean, state.shares, state.patients)

    def current(self, state: Descent) -> Array:
        return state.mean

    def describe(self, state: Descent, weights: Array, scaling: Scaling) -> dict[str, Any]:
        found = coefficients.describe(self.study, self.stage.model, weights, scaling)
        return {"kept_round": state.round, "clip": round(self.clip(state), 4)} | found

    @property
    def rounds(self) -> int:
        return stages.most_rounds(self.study, self.stage.model)
