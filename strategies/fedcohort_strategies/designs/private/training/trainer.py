"""What the private strategies share: one noisy change a round, for a fixed number of rounds."""

from abc import abstractmethod
from dataclasses import dataclass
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
    """A strategy of a private study. request: the one kind that it makes."""

    request: ClassVar[type[Request]]

    @abstractmethod
    def shares(self, sites: Array) -> Array:
        """sites: [site] noisy sizes. Returns the weight of each site's reply."""

    @abstractmethod
    def clip(self, state: Descent) -> float: ...

    def releases(self) -> Releases:
        return {self.request: self.most_rounds}

    def start(self, history: History) -> Descent:
        scaling = history.scaling
        weights, shares = self.first_weights(scaling).astype(float), self.shares(scaling.sites)
        counted = scaling.rows[self.stage.replicates] * np.average(shares, weights=scaling.sites)
        return Descent(0, weights, np.zeros(weights.shape), weights, shares, counted)

    def ask(self, state: Descent) -> Request | None:
        if state.round == self.most_rounds:
            return None
        given = {"weights": state.weights.astype(np.float32), "shares": state.shares}
        settings = {"stage": self.stage.name, "round": state.round, "clip": self.clip(state)}
        return self.request.model_validate(settings | given)

    def private_learner(self, site: Site) -> PrivateLearner:
        """What works out the site's clipped gradients."""
        # Imported here so that the coordinator need not import torch.
        from fedcohort_strategies.designs.private.training.learner import PrivateLearner

        model = self.stage.model
        return site.cached(
            "private learner", model, lambda: PrivateLearner(site, model, self.model)
        )

    def moved(self, state: Descent, velocity: Array) -> Descent:
        """Averaging the later rounds cancels much of their noise."""
        weights, averaged = (
            state.weights + velocity,
            max(state.round + 1 - self.most_rounds // 2, 1),
        )
        mean = state.mean + (weights - state.mean) / averaged
        return Descent(state.round + 1, weights, velocity, mean, state.shares, state.patients)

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
