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
    """Asks a site for the derivatives of its loss with respect to a shift of the logits.

    weights: [replicate, parameter].
    shift: [replicate, output], to add to their logits.
    """

    times = 12
    sends = "expected less observed events in the training rows, to recalibrate after balancing"
    weights: np.ndarray
    shift: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        replicates = len(stage.replicates)
        outputs = study.outcome.outputs
        return {"gradient": (replicates, outputs), "curvature": (replicates, outputs, outputs)}


@dataclass(frozen=True)
class Shifts:
    """The coordinator's state while it refits the intercepts.

    weights: [replicate, parameter], as trained.
    shift: [replicate, output], what has been added to the logits so far.
    prior: the precision of a normal prior on the shift.
    """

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
        no_shift = np.zeros((len(weights), self.study.outcome.outputs))
        return Shifts(weights=weights, shift=no_shift, prior=prior)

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
        newton_step: Array = np.linalg.solve(curvature, gradient[..., None])
        step = newton_step[..., 0].clip(-1, 1)
        settled = bool(np.abs(step).max() < 1e-4)
        return replace(state, shift=state.shift - step, round=state.round + 1, settled=settled)

    def answer(self, request: Request, site: Site) -> Arrays:
        assert isinstance(request, Shift)
        network = network_of(self.study, self.stage.model)
        replicates = self.stage.replicates

        def score_training_rows() -> list[tuple[Array, Array]]:
            by_replicate = []
            for replicate, weights in zip(replicates, request.weights.astype(float), strict=True):
                is_training = site.roles[replicate] != TEST
                logits = network.logits(weights, site.inputs(replicate, is_training))
                by_replicate.append((logits, site.truth[is_training].sum(axis=0)))
            return by_replicate

        gradient = []
        curvature = []
        logits_and_events = site.cached("training logits", self.stage, score_training_rows)
        for (logits, observed_events), shift in zip(logits_and_events, request.shift, strict=True):
            risks = risk(logits + shift)
            gradient.append(risks.sum(axis=0) - observed_events)
            curvature.append(np.diag(risks.sum(axis=0)) - risks.T @ risks)
        return {"gradient": np.array(gradient), "curvature": np.array(curvature)}
