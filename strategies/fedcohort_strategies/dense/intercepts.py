"""Refitting a model's output intercepts to the training rows as they are, by Newton's method.

After balancing, this makes expected events equal observed ones even where the model is penalised
or stopped early, for which the correction by class ratios alone falls short.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.request import Request
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST
from fedcohort_strategies.dense.network import risk
from fedcohort_strategies.regression.requests import Shift


@dataclass(frozen=True)
class Shifts:
    """weights: [replicate, parameter]. shift: [replicate, output]. prior: its precision."""

    weights: Array
    shift: Array
    prior: float
    round: int = 0
    settled: bool = False


class Intercepts(Method[Shifts]):
    def initial(self, weights: Array, prior: float = 1e-3) -> Shifts:
        return Shifts(weights, np.zeros((len(weights), self.study.outcome.outputs)), prior)

    def ask(self, state: Shifts) -> Request | None:
        if state.settled or state.round == Shift.times:
            return None
        name = self.stage.name
        return Shift(stage=name, round=state.round, weights=state.weights, shift=state.shift)

    def tell(self, state: Shifts, answer: Arrays) -> Shifts:
        gradient = answer["gradient"] + state.prior * state.shift
        curvature = answer["curvature"] + state.prior * np.eye(gradient.shape[1])
        step = np.linalg.solve(curvature, gradient[..., None])[..., 0].clip(-1, 1)
        settled = bool(np.abs(step).max() < 1e-4)
        return replace(state, shift=state.shift - step, round=state.round + 1, settled=settled)

    def answer(self, request: Request, site: Site) -> Arrays:
        assert isinstance(request, Shift)
        network, replicates = self.study.network(self.stage.model), self.stage.replicates

        def score() -> list[tuple[Array, Array]]:
            found = []
            for replicate, weights in zip(replicates, request.weights.astype(float), strict=True):
                training = site.roles[replicate] != TEST
                logits = network.logits(weights, site.inputs(replicate, training))
                found.append((logits, site.truth[training].sum(axis=0)))
            return found

        gradient, curvature = [], []
        scored = site.cached("training logits", self.stage, score)
        for (logits, observed), shift in zip(scored, request.shift, strict=True):
            risks = risk(logits + shift)
            gradient.append(risks.sum(axis=0) - observed)
            curvature.append(np.diag(risks.sum(axis=0)) - risks.T @ risks)
        return {"gradient": np.array(gradient), "curvature": np.array(curvature)}
