"""Exact logistic regression, ridge, LASSO and elastic net, from summed gradients.

`bfgs` does the fitting. Differences between Hessians give away rows, so a model asks for just two.
The first, in `gram`, starts the curvature of every replicate. The second gives the saved model's
standard errors through `information`, and is seen by nobody.

If some patient has several rows, the covariance is the sandwich of Liang and Zeger (1986):
inverse(H) M inverse(H), where M sums the products of each patient's gradient.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedcohort_core.arrays import Array, Arrays, unknown
from fedcohort_core.protocol import stages
from fedcohort_core.protocol.method import Run, Trainer
from fedcohort_core.protocol.request import Request
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST
from fedcohort_core.study.encoding import Scaling
from fedcohort_strategies.dense.settings import Logistic
from fedcohort_strategies.dense.steps import TrainingSet
from fedcohort_strategies.regression import coefficients, gram, inference, information, logistic
from fedcohort_strategies.regression.bfgs import Search
from fedcohort_strategies.regression.l1_path import L1Path
from fedcohort_strategies.regression.requests import (
    Diagonal,
    Gradient,
    Gram,
    Hessian,
    PatientGradients,
)

_TOLERANCE = 2e-8

# The steps after the fit. The last two are taken only if the loss is flat in some direction.
HESSIAN, PATIENT_GRADIENTS, VARIANCES, SECOND_HESSIAN, FLAT_SHARES, DONE = range(6)


@dataclass(frozen=True)
class Fit(Search):
    """
    rows: of the saved model. ratios: [replicate, class]. task: the next step after the fit.
    covariance, projection: in the secret basis of `information`, until their diagonals are known.
        The projection is on the flat directions, and empty if there are none.
    pads: for the next of them to be sent.
    is_collinear: whether the flat directions are flat at constant risk too.
    variances, flat_shares: [parameter], the two diagonals.
    """

    rows: float = 1
    ratios: Array = unknown()
    task: int = HESSIAN
    covariance: Array = unknown()
    projection: Array = unknown()
    pads: Array = unknown()
    is_clustered: bool = False
    is_collinear: bool = False
    variances: Array = unknown()
    flat_shares: Array = unknown()

    @property
    def is_penalised(self) -> bool:
        return bool(self.l2 or self.l1.any())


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
        if self.stage.replicates.start or not self.study.sites or state.task == DONE:
            return None
        return self._ask_about_errors(state)

    def _ask_about_errors(self, state: Fit) -> Request:
        stage, weights = self.stage.name, self.weights(state)[0]
        estimated = self._estimated(state, weights)
        if state.task == HESSIAN:
            return Hessian(stage=stage, weights=weights, estimated=estimated)
        if state.task == PATIENT_GRADIENTS:
            return PatientGradients(stage=stage, weights=weights, estimated=estimated)
        if state.task == SECOND_HESSIAN:
            # A penalised fit needs only new pads, so it asks for the same matrix again.
            weights = weights if state.is_penalised else np.zeros(weights.shape)
            return Hessian(stage=stage, round=1, weights=weights, estimated=estimated)
        is_second = state.task == FLAT_SHARES
        return Diagonal(
            stage=stage,
            round=int(is_second),
            padded=information.padded(
                state.projection if is_second else state.covariance, state.pads
            ),
            estimated=estimated,
            in_units=state.is_penalised or not is_second,
        )

    def tell(self, state: Fit, answer: Arrays) -> Fit:
        if "gram" in answer:
            return replace(state, gram=gram.from_total(answer["gram"], state.rows))
        if "gradient" in answer:
            return state.heard(answer).stepped(state.moving)
        nothing, onward = np.empty(0), replace(state, task=state.task + 1)
        if state.task == HESSIAN:
            return _with_hessian(state, answer)
        if state.task == PATIENT_GRADIENTS:
            patients = float(answer["patients"])
            middle = (
                logistic.from_upper(answer["products"]) * state.rows * patients / (patients - 1)
            )
            return replace(onward, covariance=state.covariance @ middle @ state.covariance)
        if state.task == VARIANCES:
            variances = answer["diagonal"].clip(0) * information.scale_of(state.covariance)
            task = SECOND_HESSIAN if state.projection.size else DONE
            return replace(state, task=task, variances=variances, covariance=nothing, pads=nothing)
        if state.task == SECOND_HESSIAN:
            if state.is_penalised:
                return replace(onward, pads=answer["pad"], is_collinear=True)
            _, projection = inference.inverted(logistic.from_upper(answer["information"]), None)
            if projection.size:
                onward = replace(onward, projection=projection, is_collinear=True)
            return replace(onward, pads=answer["pad"])
        shares = answer["diagonal"].clip(0) * information.scale_of(state.projection)
        return replace(onward, flat_shares=shares, projection=nothing, pads=nothing)

    def answer(self, request: Request, site: Site) -> Arrays:
        if isinstance(request, Gram):
            return {"gram": gram.own_part(site)}
        if isinstance(request, Hessian | PatientGradients):
            return self._matrix(request, site)
        if isinstance(request, Diagonal):
            directions = np.eye(len(request.estimated))
            if request.in_units:
                directions, _ = coefficients.unit_directions(
                    self.study, site.scaling, request.estimated
                )
            return {"diagonal": information.diagonal(site, request, directions)}
        assert isinstance(request, Gradient)
        members = [TrainingSet(replicate) for replicate in self.stage.replicates]
        return logistic.derivatives(site, site.counts(self.stage.model), members, request.weights)

    def _matrix(self, request: Hessian | PatientGradients, site: Site) -> Arrays:
        """The penalty is in both, so that independent rows would give either the same errors."""
        assert isinstance(self.model, Logistic)
        estimated, is_hessian = request.estimated, isinstance(request, Hessian)
        summed = logistic.hessian if is_hessian else logistic.patient_gradient_products
        matrix = summed(site, request.weights) * np.outer(estimated, estimated)
        if site.place == 0:
            matrix += np.diag(self.model.l2 * self.network.slopes)
            matrix += inference.anchor(self.study, estimated)
        rotated, training = information.rotated(site, request.stage, matrix), site.roles[0] != TEST
        patients = site.rows.count_patients(training)
        if not is_hessian:
            # For each row of the federation, so that it stays within the range of a secure sum.
            return {"products": rotated / site.scaling.rows[0], "patients": np.array(patients)}
        repeated_rows = np.array(training.sum() - patients)
        return {
            "information": rotated,
            "pad": information.pad(site, request, len(matrix)),
            "has_repeated_rows": site.blinding(*request.exchange).at_least(repeated_rows, 1),
        }

    def current(self, state: Fit) -> Array:
        return self.corrected(state.weights, state.ratios) if state.round else state.trial

    def check(self, state: Fit) -> None:
        if state.flat_shares.size and not state.is_penalised:
            inference.refuse_undetermined(
                self.study, self.stage.model, state.flat_shares, collinear=state.is_collinear
            )

    def describe(self, state: Fit, weights: Array, scaling: Scaling) -> dict[str, Any]:
        errors, kind = None, None
        # Resampled or weighted rows give estimates that vary more than any Hessian here tells.
        if self.model.balance == "none":
            estimated = self._estimated(state, weights)
            _, lengths = coefficients.unit_directions(self.study, scaling, estimated)
            errors = np.sqrt(state.variances) * lengths
            kind = "clustered" if state.is_clustered else "model"
        described = coefficients.describe(
            self.study,
            self.stage.model,
            weights,
            scaling,
            errors=errors,
            collinear=inference.is_undetermined(state.flat_shares, len(weights)),
        )
        return {"l1": float(f"{state.l1[0]:.6g}"), "standard_errors": kind} | described

    def _estimated(self, state: Fit, weights: Array) -> Array:
        """[parameter]: false where the saved model's weight is fixed at zero."""
        return np.asarray(state.free[0] & ((weights != 0) | ~state.slope | (state.l1[0] == 0)))

    def cautions(self, state: Fit) -> list[str]:
        cautions = []
        if np.abs(state.step).max() >= 1e-5:
            cautions.append(
                "The fit had not converged when its rounds ran out. Raise rounds or l2."
            )
        if state.flat_shares.size:
            cautions.append(inference.collinearity(self.study, state.flat_shares))
        return cautions


def _with_hessian(state: Fit, answer: Arrays) -> Fit:
    hessian = logistic.from_upper(answer["information"])
    covariance, projection = inference.inverted(hessian, state.l2 if state.is_penalised else None)
    is_clustered = bool(answer["has_repeated_rows"] > 0)
    return replace(
        state,
        task=PATIENT_GRADIENTS if is_clustered else VARIANCES,
        curvature=np.empty(0),
        covariance=covariance,
        projection=projection,
        pads=answer["pad"],
        is_clustered=is_clustered,
    )
