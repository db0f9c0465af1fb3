"""Noise on the update that a site sends (Vaid et al., 2021), here clipped and so accounted for.

One patient can change a site's whole update, so the noise is as large as the update itself, however
many patients there are. It is here to reproduce that paper; `private_gd` is far more accurate.
"""

import numpy as np

from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.protocol.request import Request
from fedcohort_core.site.site import Site
from fedcohort_strategies.dense.steps import Steps, TrainingSet
from fedcohort_strategies.designs.private.requests import NoisyUpdate
from fedcohort_strategies.designs.private.training.trainer import Descent, PrivateTrainer


class PrivateFedAvg(PrivateTrainer):
    """Averages the sites' changes from ordinary local training, each clipped and with noise."""

    request = NoisyUpdate

    def shares(self, sites: Array) -> Array:
        """Each site's n_k / N; but shared noise covers every site only if all count alike."""
        return np.ones(len(sites)) if self.study.shares_noise else sites / sites.sum()

    def clip(self, state: Descent) -> float:
        return self.model.clip or 2 / self.most_rounds

    def tell(self, state: Descent, answer: Arrays) -> Descent:
        return self.moved(state, answer["change"] * self.clip(state) / state.shares.sum())

    def answer(self, request: Request, site: Site) -> Arrays:
        assert isinstance(request, NoisyUpdate)
        members = list(map(TrainingSet, self.stage.replicates))
        learner = self.learner(site)
        trained = learner.train(request.weights, members, request.round, Steps.of(self.model))
        # An error would tell the coordinator that this site's patients made the weights diverge.
        change = np.nan_to_num(trained - request.weights, posinf=0, neginf=0).astype(float)
        length = np.linalg.norm(change, axis=1, keepdims=True)
        return {"change": change / np.maximum(length, request.clip)}
