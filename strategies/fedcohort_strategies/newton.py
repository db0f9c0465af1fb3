"""Exact logistic regression, ridge, LASSO and elastic net, from summed gradients.

`bfgs` does the fitting. Differences between Hessians give away rows, so a model asks for just two.
The first, in `gram`, starts the curvature of every replicate. The second gives the saved model's
standard errors through `information`, and is seen by nobody.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedcohort_core import stages
from fedcohort_core.arrays import Array, Arrays, unknown
from fedcohort_core.encoding import Scaling
from fedcohort_core.model_settings import Logistic
from fedcohort_core.requests import Request
from fedcohort_core.requests.training import Diagonal, Gradient, Gram, Hessian
from fedcohort_core.site import Site
from fedcohort_core.steps import Member
from fedcohort_strategies import gram, inference, information, logistic
from fedcohort_strategies.bfgs import Search
from fedcohort_strategies.l1_path import L1Path
from fedcohort_strategies.method import Run, Trainer

_TOLERANCE = 2e-8


@dataclass(frozen=True)
class Fit(Search):
    """
    rows: of the saved model. ratios: [replicate, class]. hessians: how many have come.
    function, pads: the matrix whose diagonal is wanted, and its pads, as in `information`.
    is_flat: whether that matrix projects on flat directions, and is not the inverse.
    is_collinear: whether those directions are flat at constant risk too.
    """

    rows: float = 1
    ratios: Array = unknown()
    hessians: int = 0
    function: Array = unknown()
    pads: Array = unknown()
    is_flat: bool = False
    is_collinear: bool = False
    diagonal: Array = unknown()


class Newton(Trainer[Fit]):
    def initial(self, scaling: Scaling, first: Fit | None = None) -> Fit:
        assert isinstance(self.model, Logistic)
        free = logistic.parameters_of(self.study, scaling.factor[self.stage.replicates] > 0)
        slope = self.network.slopes
        l1 = np.full(len(free), 0.0 if self.model.l1 == "auto" else self.model.l1)
        start, ratios = first.gram if first else np.empty(0), self.ratios(scaling)
        rows = float(scaling.rows[0])
        return Fit(free, slope, l1, self.model.l2, _TOLERANCE, start, rows=rows, ratios=ratios)

    def fit(self, run: Run, scaling: Scaling, first: Fit | None) -> Fit:
        state = self.initial(scaling, first)
        if stages.tunes_l1(self.study, self.stage.model):
            tuner = L1Path(self.study, replace(self.stage, kind="tuning"))
            path = run(tuner, tuner.initial(state, scaling))
            state = replace(state, l1=tuner.chosen(path), gram=path.gram)
        return run(self, state)

    def ask(self, state: Fit) -> Request | None:
        stage = self.stage.name
        if not state.gram.size:
            return Gram(stage=stage)
        if state.round < stages.most_rounds(self.study, self.stage.model) - 3 and (
            self.model.rounds or state.moving.any()
        ):
            return Gradient(stage=stage, round=state.round, weights=state.trial)
        # Only the federation's saved model has standard errors.
        if self.stage.replicates.start or not self.study.sites or state.diagonal.size:
            return None
        weights = self.weights(state)[0]
        estimated = self._estimated(state, weights)
        if not state.hessians:
            return Hessian(stage=stage, weights=weights, estimated=estimated)
        if state.is_flat and state.hessians == 1:
            return Hessian(stage=stage, round=1, weights=0 * weights, estimated=estimated)
        padded = information.padded(state.function, state.pads)
        return Diagonal(stage=stage, padded=padded, estimated=estimated, in_units=not state.is_flat)

    def tell(self, state: Fit, answer: Arrays) -> Fit:
        if "gram" in answer:
            return replace(state, gram=gram.from_total(answer["gram"], state.rows))
        if "information" in answer:
            return self._with_hessian(state, answer)
        if "diagonal" in answer:
            diagonal = answer["diagonal"].clip(0) * information.scale_of(state.function)
            return replace(state, diagonal=diagonal, function=np.empty(0), pads=np.empty(0))
        return state.heard(answer).stepped(state.moving)

    def _with_hessian(self, state: Fit, answer: Arrays) -> Fit:
        hessian = logistic.from_upper(answer["information"])
        state = replace(state, hessians=state.hessians + 1, curvature=np.empty(0))
        is_penalised = state.l2 or state.l1.any()
        if not is_penalised and (flat := inference.flat_directions(hessian)).size:
            state = replace(state, function=flat @ flat.T, is_collinear=state.is_flat, is_flat=True)
        elif not state.is_flat:
            state = replace(state, function=np.linalg.inv(logistic.floored(hessian, 1e-8)))
        return replace(state, pads=answer["pad"])

    def answer(self, request: Request, site: Site) -> Arrays:
        assert isinstance(self.model, Logistic)
        if isinstance(request, Gram):
            return {"gram": gram.own_part(site)}
        if isinstance(request, Hessian):
            estimated = request.estimated
            hessian = logistic.hessian(site, request.weights) * np.outer(estimated, estimated)
            if site.place == 0:
                hessian += np.diag(self.model.l2 * self.network.slopes)
                hessian += inference.anchor(self.study, estimated)
            return information.rotated(site, request.stage, hessian)
        if isinstance(request, Diagonal):
            directions = np.eye(len(request.estimated))
            if request.in_units:
                directions, _ = inference.unit_directions(
                    self.study, site.scaling, request.estimated
                )
            return {
                "diagonal": information.diagonal(site, request.stage, request.padded, directions)
            }
        assert isinstance(request, Gradient)
        members = [Member(replicate) for replicate in self.stage.replicates]
        return logistic.derivatives(site, site.counts(self.stage.model), members, request.weights)

    def current(self, state: Fit) -> Array:
        return self.corrected(state.weights, state.ratios) if state.round else state.trial

    def check(self, state: Fit) -> None:
        if state.is_flat and state.diagonal.size:
            inference.refuse_undetermined(
                self.study, self.stage.model, state.diagonal, collinear=state.is_collinear
            )

    def describe(self, state: Fit, weights: Array, scaling: Scaling) -> dict[str, Any]:
        errors = None
        # Resampled or weighted rows give estimates that vary more than any Hessian here tells.
        if self.model.balance == "none":
            estimated = self._estimated(state, weights)
            _, lengths = inference.unit_directions(self.study, scaling, estimated)
            errors = np.sqrt(state.diagonal) * lengths
        found = inference.coefficients(self.study, weights, errors, scaling)
        return {"l1": float(f"{state.l1[0]:.6g}"), "coefficients": found}

    def _estimated(self, state: Fit, weights: Array) -> Array:
        """[parameter]: false where the saved model's weight is fixed at zero."""
        return np.asarray(state.free[0] & ((weights != 0) | ~state.slope | (state.l1[0] == 0)))

    def cautions(self, state: Fit) -> list[str]:
        if np.abs(state.step).max() < 1e-5:
            return []
        return ["The fit had not converged when its rounds ran out. Raise rounds or l2."]
