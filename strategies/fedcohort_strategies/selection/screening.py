"""A logistic fit with every feature, about which subsets of the features can be scored."""

from dataclasses import dataclass, replace

import numpy as np

from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.plan import SCREENING_ROUNDS
from fedcohort_core.protocol.request import Request
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST
from fedcohort_core.study.encoding import Scaling
from fedcohort_strategies.dense.steps import TrainingSet
from fedcohort_strategies.regression import gram, logistic
from fedcohort_strategies.regression.bfgs import Search
from fedcohort_strategies.regression.requests import Gradient, Gram

_RIDGE, _TOLERANCE = 1.0, 1e-6


@dataclass(frozen=True)
class FullFit(Search):
    """rows: of the saved model."""

    rows: float = 1


class Screening(Method[FullFit]):
    def initial(self, scaling: Scaling, start: Array) -> FullFit:
        """start: the `gram` of the first chunk of replicates; empty if this is the first."""
        free = logistic.parameters_of(self.study, scaling.factor[self.stage.replicates] > 0)
        slope, no_l1 = self.study.logistic_network.slopes, np.zeros(len(free))
        return FullFit(free, slope, no_l1, _RIDGE, _TOLERANCE, start, rows=float(scaling.rows[0]))

    def ask(self, state: FullFit) -> Request | None:
        if not state.gram.size:
            return Gram(stage=self.stage.name)
        if state.round == SCREENING_ROUNDS or not state.moving.any():
            return None
        return Gradient(stage=self.stage.name, round=state.round, weights=state.trial)

    def tell(self, state: FullFit, answer: Arrays) -> FullFit:
        if "gram" in answer:
            return replace(state, gram=gram.from_total(answer["gram"], state.rows))
        return state.heard(answer).stepped(state.moving)

    def answer(self, request: Request, site: Site) -> Arrays:
        if isinstance(request, Gram):
            return {"gram": gram.own_part(site)}
        assert isinstance(request, Gradient)
        members = [TrainingSet(replicate) for replicate in self.stage.replicates]
        return logistic.derivatives(site, site.roles != TEST, members, request.weights)
