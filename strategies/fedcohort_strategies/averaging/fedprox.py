"""FedProx (Li et al., 2020): each site minimises its loss + mu/2 |w - w_shared|^2."""

from collections.abc import Sequence

from fedcohort_core.arrays import Arrays
from fedcohort_core.site.site import Site
from fedcohort_strategies.averaging.averaging import Averaging
from fedcohort_strategies.averaging.requests import Update
from fedcohort_strategies.dense.steps import GradientCorrection, TrainingSet


class FedProx(Averaging):
    """`Averaging` whose local steps are pulled towards the shared weights."""

    keys = Averaging.keys | {"mu"}

    def local(self, request: Update, site: Site, members: Sequence[TrainingSet]) -> Arrays:
        correction = GradientCorrection(pull=self.model.mu, push=-self.model.mu * request.weights)
        return {"weights": self.trained(request, site, members, correction)}
