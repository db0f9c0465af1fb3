"""Exact logistic regression, ridge, LASSO and elastic net, from summed gradients.

`bfgs` does the fitting. Differences between Hessians give away rows, so a model asks for just two.
The first, in `gram`, starts the curvature of every replicate. The second gives the saved model's
standard errors through `information`, and is seen by nobody.

If some patient has several rows, the covariance is the sandwich of Liang and Zeger (1986):
inverse(H) M inverse(H), where M sums the products of each patient's gradient.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, cast

import numpy as np

from fedcohort_core.arrays import Array, Arrays, unknown
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method, Releases, as_usual
from fedcohort_core.protocol.request import Request
from fedcohort_core.results.results import ModelResults, Results
from fedcohort_core.results.wording import listed
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import FOLDS, TEST
from fedcohort_core.study.study import Study
from fedcohort_strategies.dense import balance
from fedcohort_strategies.dense.settings import Training
from fedcohort_strategies.dense.steps import TrainingSet
from fedcohort_strategies.dense.trainer import Trainer
from fedcohort_strategies.regression import coefficients, derivatives, gram, inference, information
from fedcohort_strategies.regression.bfgs import Search
from fedcohort_strategies.regression.coefficients import Uncertainty
from fedcohort_strategies.regression.l1_path import ChosenL1, L1Path
from fedcohort_strategies.regression.requests import (
    Diagonal,
    Gradient,
    Gram,
    Hessian,
    PatientGradients,
)

_TOLERANCE = 2e-8
# The most numbers of curvature that the coordinator holds for one chunk of replicates.
CURVATURE_VALUES = 2**24

# The steps after the fit. The last two are taken only if the loss is flat in some direction.
HESSIAN, PATIENT_GRADIENTS, VARIANCES, SECOND_HESSIAN, FLAT_SHARES, DONE = range(6)


@dataclass(frozen=True)
class Fit(Search):
    """The search for a chunk's weights, and then what is known of the saved model's errors.

    rows: the training rows of the saved model.
    ratios: [replicate, class], how often the rows of each class count.
    task: the next step after the fit.
    covariance, projection: in the secret basis of `information`, until their diagonals are known.
        The projection is on the flat directions, and empty if there are none.
    pads: for the next of them to be sent.
    is_clustered: whether some patient has several rows.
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
        """Whether there is a ridge or a LASSO penalty."""
        return bool(self.l2 or self.l1.any())


class Penalised(Protocol):
    """The key that a model needs, beyond those of `Training`, to be fitted by `Newton`."""

    l1: float | Literal["auto"]


class Newton(Trainer[Fit]):
    """Fits each replicate exactly, and then finds the saved model's standard errors."""

    heavy_modules = []

    def __init__(self, study: Study, model: str, replicates: range | None = None) -> None:
        super().__init__(study, model, replicates)
        self._l1 = cast(Penalised, self.model).l1
        self._l2 = self.model.l2 or 0

    @classmethod
    def require_suitable(cls, model: Training) -> None:
        if model.rounds is not None and model.rounds < 4:
            raise ValueError('strategy "newton" needs at least 4 rounds.')

    @classmethod
    def concerns(cls, model: Training) -> Iterator[str]:
        if cast(Penalised, model).l1:
            yield "The LASSO chose its terms on these data, so its intervals are too narrow."
        elif model.l2:
            yield f"Its odds ratios are shrunk by a ridge penalty, l2 = {model.l2:g}."
        if model.balance != "none":
            yield "It has no standard errors, since those of a balanced fit would be too small."

    @property
    def leaves_folds_out(self) -> bool:
        return self._l1 == "auto"

    @property
    def chunk_size(self) -> int:
        fits_a_replicate = FOLDS if self.leaves_folds_out else 1
        return CURVATURE_VALUES // (self.network.size**2 * fits_a_replicate)

    def with_helpers(self) -> Iterator[Method[Any]]:
        if self.leaves_folds_out:
            yield L1Path(self.study, self.stage.model, self.stage.replicates)
        yield self

    def releases(self) -> Releases:
        gradients: dict[type[Request], int] = {Gradient: self._most_gradients}
        if self.stage.replicates.start:
            return gradients
        first_matrix = {} if self.leaves_folds_out else as_usual(Gram)
        standard_errors = as_usual(Hessian, Diagonal)
        if self.study.id:
            standard_errors |= as_usual(PatientGradients)
        return first_matrix | gradients | standard_errors

    @property
    def _most_gradients(self) -> int:
        """The rounds left for gradients, after three for the first matrix and the errors."""
        return self.most_rounds - 3

    def start(self, history: History) -> Fit:
        model = self.stage.model
        scaling = history.scaling_of(model)
        free = derivatives.parameters_of(self.study, scaling.factor[self.stage.replicates] > 0)
        if self._l1 == "auto":
            l1 = history.get(ChosenL1, model).strengths
        else:
            l1 = np.full(len(free), self._l1)
        return Fit(
            free=free,
            slope=self.network.slopes,
            l1=l1,
            l2=self._l2,
            tolerance=_TOLERANCE,
            gram=gram.known(history, model),
            rows=float(scaling.rows[0]),
            ratios=self.ratios(scaling),
        )

    def conclude(self, state: Fit, history: History) -> None:
        super().conclude(state, history)
        history.put(gram.KnownGram(state.gram), self.stage.model)

    def ask(self, state: Fit) -> Request | None:
        stage = self.stage.name
        if not state.gram.size:
            return Gram(stage=stage)
        if state.round < self._most_gradients and (self.model.rounds or state.moving.any()):
            return Gradient(stage=stage, round=state.round, weights=state.trial)
        # Only the federation's saved model has standard errors.
        if self.stage.replicates.start or not self.study.sites or state.task == DONE:
            return None
        return self._ask_about_errors(state)

    def _ask_about_errors(self, state: Fit) -> Request:
        stage = self.stage.name
        weights = self.weights(state)[0]
        estimated = self._estimated(state, weights)
        if state.task == HESSIAN:
            return Hessian(stage=stage, weights=weights, estimated=estimated)
        if state.task == PATIENT_GRADIENTS:
            return PatientGradients(stage=stage, weights=weights, estimated=estimated)
        if state.task == SECOND_HESSIAN:
            # A penalised fit needs only new pads, so it asks for the same matrix again.
            weights = weights if state.is_penalised else np.zeros(weights.shape)
            return Hessian(stage=stage, round=1, weights=weights, estimated=estimated)
        is_projection = state.task == FLAT_SHARES
        matrix = state.projection if is_projection else state.covariance
        return Diagonal(
            stage=stage,
            round=1 if is_projection else 0,
            padded=information.padded(matrix, state.pads),
            estimated=estimated,
            in_units=state.is_penalised or not is_projection,
        )

    def tell(self, state: Fit, answer: Arrays) -> Fit:
        if "gram" in answer:
            return replace(state, gram=gram.from_total(answer["gram"], state.rows))
        if "gradient" in answer:
            return state.heard(answer, self.study.outcome.loss).stepped(state.moving)
        if state.task == HESSIAN:
            return _with_hessian(state, answer)
        if state.task == PATIENT_GRADIENTS:
            return _with_sandwich(state, answer)
        if state.task == VARIANCES:
            return _with_variances(state, answer)
        if state.task == SECOND_HESSIAN:
            return _with_second_hessian(state, answer)
        return _with_flat_shares(state, answer)

    def answer(self, request: Request, site: Site) -> Arrays:
        if isinstance(request, Gram):
            return {"gram": gram.site_part(site)}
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
        counts = balance.row_counts(site, self.stage.model, self.model)
        return derivatives.loss_and_gradient(site, counts, members, request.weights)

    def _matrix(self, request: Hessian | PatientGradients, site: Site) -> Arrays:
        """A site's part of the Hessian or of the patients' gradient products, secretly rotated.

        The penalty is in both, so that independent rows would give either the same errors.
        """
        estimated = request.estimated
        is_hessian = isinstance(request, Hessian)
        sum_over_rows = derivatives.hessian if is_hessian else derivatives.patient_gradient_products
        matrix = sum_over_rows(site, request.weights) * np.outer(estimated, estimated)
        if site.place == 0:
            matrix += np.diag(self._l2 * self.network.slopes)
            matrix += inference.anchor(self.study, estimated)
        rotated = information.rotated(site, request.stage, matrix)
        is_training = site.roles[0] != TEST
        patients = site.rows.count_patients(is_training)
        if not is_hessian:
            # For each row of the federation, so that it stays within the range of a secure sum.
            return {"products": rotated / site.scaling.rows[0], "patients": np.array(patients)}
        repeated_rows = np.array(is_training.sum() - patients)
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

    def describe(self, state: Fit, history: History, results: ModelResults) -> None:
        results.l1 = float(f"{state.l1[0]:.6g}")
        results.standard_errors = None
        errors = np.zeros(self.network.size)
        # Resampled or weighted rows give estimates that vary more than any Hessian here tells.
        if self.model.balance == "none":
            estimated = self._estimated(state, self.weights(state)[0])
            scaling = history.scaling_of(self.stage.model)
            _, lengths = coefficients.unit_directions(self.study, scaling, estimated)
            errors = np.sqrt(state.variances) * lengths
            results.standard_errors = "clustered" if state.is_clustered else "model"
        collinear = inference.is_undetermined(state.flat_shares, self.network.size)
        history.put(Uncertainty(errors, collinear), self.stage.model)

    def in_words(self, results: Results) -> str:
        penalties = []
        if self._l1:
            how = " chosen by five-fold cross-validation" if self._l1 == "auto" else ""
            penalties.append(f"an L1 penalty of {results.models[self.stage.model].l1:.3g}{how}")
        if self._l2:
            penalties.append(f"an L2 penalty of {self._l2:g}")
        return (
            f" with {listed(penalties) or 'no penalty'}, fitted from summed gradients by a "
            "quasi-Newton method, which gives the pooled solution."
        )

    def _estimated(self, state: Fit, weights: Array) -> Array:
        """Whether each weight of the saved model is estimated, and not fixed at zero."""
        is_zeroed_by_lasso = (weights == 0) & state.slope & (state.l1[0] != 0)
        return np.asarray(state.free[0] & ~is_zeroed_by_lasso)

    def cautions(self, state: Fit) -> list[str]:
        cautions = []
        if np.abs(state.step).max() >= 1e-5:
            cautions.append(
                "The fit had not converged when its rounds ran out. Raise rounds or l2."
            )
        if state.flat_shares.size:
            cautions.append(inference.collinearity(self.study, state.flat_shares))
        return cautions


def _with_sandwich(state: Fit, answer: Arrays) -> Fit:
    """Cluster the covariance by patient, with the usual correction for few patients."""
    patients = float(answer["patients"])
    products = derivatives.from_upper(answer["products"]) * state.rows
    middle = products * patients / (patients - 1)
    return replace(state, task=VARIANCES, covariance=state.covariance @ middle @ state.covariance)


def _with_variances(state: Fit, answer: Arrays) -> Fit:
    """Keep the covariance's diagonal in place of the matrix."""
    return replace(
        state,
        task=SECOND_HESSIAN if state.projection.size else DONE,
        variances=answer["diagonal"].clip(0) * information.scale_of(state.covariance),
        covariance=np.empty(0),
        pads=np.empty(0),
    )


def _with_second_hessian(state: Fit, answer: Arrays) -> Fit:
    """Tell collinearity, which is flat at constant risk too, from separation, which is not."""
    state = replace(state, task=FLAT_SHARES, pads=answer["pad"])
    if state.is_penalised:
        return replace(state, is_collinear=True)
    _, projection = inference.inverted(derivatives.from_upper(answer["information"]), None)
    if projection.size:
        return replace(state, projection=projection, is_collinear=True)
    return state


def _with_flat_shares(state: Fit, answer: Arrays) -> Fit:
    """Keep the projection's diagonal in place of the matrix."""
    return replace(
        state,
        task=DONE,
        flat_shares=answer["diagonal"].clip(0) * information.scale_of(state.projection),
        projection=np.empty(0),
        pads=np.empty(0),
    )


def _with_hessian(state: Fit, answer: Arrays) -> Fit:
    """Invert the Hessian, and find the directions in which it is flat."""
    hessian = derivatives.from_upper(answer["information"])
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
