"""FedAvg in a private study: sites take DP-SGD steps (Abadi et al., 2016), then average."""

from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.protocol.request import Request
from fedcohort_core.site.site import Site
from fedcohort_strategies.dense.steps import Steps
from fedcohort_strategies.designs.private.requests import NoisySteps
from fedcohort_strategies.designs.private.training.trainer import Descent, PrivateTrainer


class DpSgd(PrivateTrainer):
    """Averages the sites' weights after local steps on clipped, noisy gradients."""

    request = NoisySteps

    def shares(self, sites: Array) -> Array:
        return sites / float(sites.sum())

    def clip(self, state: Descent) -> float:
        return self.model.clip or 1.0

    def tell(self, state: Descent, answer: Arrays) -> Descent:
        return self.moved(state, answer["change"] * self.clip(state))

    def answer(self, request: Request, site: Site) -> Arrays:
        # Imported here because Opacus takes three seconds.
        from fedcohort_strategies.designs.private import budget

        assert isinstance(request, NoisySteps)
        assert site.randomness
        site_patients = float(site.scaling.sites[site.place])
        spend = budget.local_steps(self.study, site_patients)[self.stage.model]
        trained = self.private_learner(site).noisy_steps(
            request.weights,
            self.stage.replicates,
            steps=Steps.of(self.model),
            spend=spend,
            clip=request.clip,
            batch=max(site_patients * spend.rate, 1),
            randomness=site.randomness,
        )
        return {"change": (trained - request.weights) / request.clip}
