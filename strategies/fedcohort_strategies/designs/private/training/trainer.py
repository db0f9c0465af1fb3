"""What the private strategies share: one noisy change a round, for a fixed number of rounds."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Releases
from fedcohort_core.protocol.request import Request
from fedcohort_core.results.results import ModelResults
from fedcohort_core.site.site import Site
from fedcohort_core.study.study import Study
from fedcohort_strategies.dense.trainer import Trainer
from fedcohort_strategies.designs.private.rules import count_rounds

if TYPE_CHECKING:
    from fedcohort_strategies.designs.private.training.learner import PrivateLearner


# A site counts in full if its patients are this many times its noise.
_FULL_SHARE = 5.0


@dataclass(frozen=True)
class Descent:
    """The coordinator's state between two rounds of private training.

    weights: [replicate, parameter].
    velocity: their last change.
    mean: their mean over the later half of the rounds, which is the model that is kept.
    shares: [site], the weight of each site's reply.
    patients: [replicate], the noisy training patients, counted by those shares.
    """

    round: int
    weights: Array
    velocity: Array
    mean: Array
    shares: Array
    patients: Array


def site_shares(study: Study, sites: Array, noise: float) -> Array:
    """The weight of each site's reply, from 0 to 1.

    A site adds all its noise however few its patients, so a very small one counts for less.

    sites: [site] noisy sizes. noise: on one site's sum, in patients.
    """
    if study.shares_noise:
        return np.ones(len(sites))
    full_size = min(_FULL_SHARE * noise, sites.max())
    return np.asarray(np.minimum(sites / full_size, 1))


def total_noise(study: Study, noise: float, shares: Array) -> float:
    """The standard deviation of the noise on the sum of the sites' weighted replies."""
    return noise * (1 if study.shares_noise else float(np.linalg.norm(shares)))


class PrivateTrainer(Trainer[Descent]):
    """A strategy of a private study. request: the one kind that it makes."""

    request: ClassVar[type[Request]]

    @abstractmethod
    def shares(self, sites: Array) -> Array:
        """The weight of each site's reply. sites: [site] noisy sizes."""

    @abstractmethod
    def clip(self, state: Descent) -> float:
        """The bound on the length of what one patient, or one site, contributes."""

    def releases(self) -> Releases:
        return {self.request: self.most_rounds}

    def start(self, history: History) -> Descent:
        scaling = history.scaling
        weights = self.first_weights(scaling).astype(float)
        shares = self.shares(scaling.sites)
        patients = scaling.rows[self.stage.replicates] * np.average(shares, weights=scaling.sites)
        return Descent(
            round=0,
            weights=weights,
            velocity=np.zeros(weights.shape),
            mean=weights,
            shares=shares,
            patients=patients,
        )

    def ask(self, state: Descent) -> Request | None:
        if state.round == self.most_rounds:
            return None
        return self.request.model_validate(
            {
                "stage": self.stage.name,
                "round": state.round,
                "clip": self.clip(state),
                "weights": state.weights.astype(np.float32),
                "shares": state.shares,
            }
        )

    def private_learner(self, site: Site) -> PrivateLearner:
        """What works out the site's clipped gradients."""
        # Imported here so that the coordinator need not import torch.
        from fedcohort_strategies.designs.private.training.learner import PrivateLearner

        model = self.stage.model
        return site.cached(
            "private learner", model, lambda: PrivateLearner(site, model, self.model)
        )

    def moved(self, state: Descent, velocity: Array) -> Descent:
        """The state after the weights change by `velocity`.

        The later rounds are averaged, which cancels much of their noise.
        """
        weights = state.weights + velocity
        rounds_averaged = max(state.round + 1 - self.most_rounds // 2, 1)
        mean = state.mean + (weights - state.mean) / rounds_averaged
        return replace(state, round=state.round + 1, weights=weights, velocity=velocity, mean=mean)

    def current(self, state: Descent) -> Array:
        return state.mean

    def describe(self, state: Descent, history: History, results: ModelResults) -> None:
        results.kept_round = state.round
        results.clip = round(self.clip(state), 4)

    def traced(self, state: Descent, exchanges: int, *, is_last: bool) -> None:
        """A learning curve would cost privacy, so there is none."""

    @property
    def most_rounds(self) -> int:
        return count_rounds(self.model)
