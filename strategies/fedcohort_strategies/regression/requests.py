"""The requests of an exact regression."""

import numpy as np

from fedcohort_core.arrays import Shapes
from fedcohort_core.protocol.request import Request
from fedcohort_core.protocol.stages import Stage
from fedcohort_core.site.splits import FOLDS
from fedcohort_core.study.study import Study
from fedcohort_strategies.dense.network import linear_network


class Gram(Request):
    """Asks a site for its part of the matrix from which the curvature starts."""

    sends = "the loss's second derivatives at constant risk, but for those of few patients"

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        inputs = len(study.encoding.terms) + 1
        return {"gram": (inputs * (inputs + 1) // 2,)}


class Gradient(Request):
    """Asks a site for its loss and gradient at some weights.

    weights: [member, parameter]: the replicates or, in tuning, each one less each fold.
    """

    sends = "the loss and its gradient, summed over the training rows"
    weights: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        members = len(stage.replicates)
        parameters = linear_network(study).size
        if stage.kind == "tuning":
            members *= FOLDS
            return {"loss": (members,), "gradient": (members, parameters), "holdout": (members,)}
        return {"loss": (members,), "gradient": (members, parameters)}


class Hessian(Request):
    """Asks a site for the saved model's second derivatives, for its standard errors.

    weights, estimated: [parameter]. A second is asked for only to name undetermined terms.
    """

    times = 2
    sends = "the saved model's second derivatives under a secret rotation, and random numbers"
    weights: np.ndarray
    estimated: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        parameters = linear_network(study).size
        triangles: Shapes = dict.fromkeys(
            ("information", "pad"), (parameters * (parameters + 1) // 2,)
        )
        return triangles | {"has_repeated_rows": ()}


class PatientGradients(Request):
    """Asks a site for the middle of the sandwich that clusters standard errors by patient.

    The fields are those of `Hessian`. It is asked for only if some patient has several rows.
    """

    sends = "the products of each patient's gradient, summed, under a secret rotation"

    weights: np.ndarray
    estimated: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        parameters = linear_network(study).size
        return {"products": (parameters * (parameters + 1) // 2,), "patients": ()}


class Diagonal(Request):
    """Asks the sites to take a matrix out of their secret basis, and send only its diagonal.

    padded: the upper triangle of a matrix in the rotated basis, under the sites' pads.

    The pads are those of the `Hessian` of the same round.
    in_units: whether the diagonal is wanted for the published coefficients, or for the parameters.
    """

    times = 2
    sends = "a share of the standard errors, which holds nothing of the site's rows"
    padded: np.ndarray
    estimated: np.ndarray
    in_units: bool

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {"diagonal": (linear_network(study).size,)}
