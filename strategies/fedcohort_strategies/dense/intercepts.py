"""Refitting a model's output intercepts to the training rows as they are, by Newton's method.

After balancing, this makes expected events equal observed ones even where the model is penalised
or stopped early, for which the correction by class ratios alone falls short.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedcohort_core.arrays import Array, Arrays, Shapes
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.request import Request
from fedcohort_core.protocol.stages import Stage
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST
from fedcohort_core.study.study import Study
from fedcohort_strategies.dense.settings import network_of
from fedcohort_strategies.outcomes.classes.loss import risk


class Shift(Request):
    """weights: [replicate, parameter]. shift: [replicate, output], to add to their logits."""

    times = 12
    sends = "expected less observed events in the training rows, to recalibrate after balancing"
    weights: np.ndarray
    shift: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        shape = len(stage.replicates), study.outcome.outputs
        return {"gradient": shape, "curvature": (*shape, shape[1])}


@dataclass(frozen=True)
class Shifts:
    """weights: [replicate, parameter]. shift: [replicate, output]. prior: its precision."""

    weights: Array
    shift: Array
    prior: float
    round: int = 0
    settled: bool = False


class Intercepts(Method[Shifts]):
    """Shifts a trained model's logits until it expects as many events as there are."""

    kind = "intercepts"
    activity = "Training {model}"
    fits_model = True
    requests = (Shift,)

    def start(self, history: History) -> Shifts:
        return self.initial(history.parameters(self.stage.model, self.stage.replicates))

    def initial(self, weights: Array, prior: float = 1e-3) -> Shifts:
        """The state that refits those weights, with a normal prior of that precision on a shift."""
        return Shifts(weights, np.zeros((len(weights), self.study.outcome.outputs)), prior)

    def shifted(self, state: Shifts) -> Array:
        """The weights with their refitted intercepts, as [replicate, parameter]."""
        return network_of(self.study, self.stage.model).shifted(state.weights, state.shift)

    def conclude(self, state: Shifts, history: History) -> None:
        history.set_parameters(self.stage.model, self.stage.replicates, self.shifted(state))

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
        network, replicates = network_of(self.study, self.stage.model), self.stage.replicates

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
