"""Requests that train a model."""

import numpy as np

from fedcohort_core.arrays import Shapes
from fedcohort_core.protocol import stages
from fedcohort_core.protocol.request import Request
from fedcohort_core.protocol.secure_sum import NARROW
from fedcohort_core.protocol.stages import Stage
from fedcohort_core.site.splits import FOLDS
from fedcohort_core.study.study import Study


class Gram(Request):
    sends = "the loss's second derivatives at constant risk, but for those of few patients"

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        inputs = len(study.encoding.terms) + 1
        return {"gram": (inputs * (inputs + 1) // 2,)}


class Gradient(Request):
    """weights: [member, parameter]: the replicates or, in tuning, each one less each fold."""

    sends = "the loss and its gradient, summed over the training rows"
    weights: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        members, parameters = len(stage.replicates), study.logistic_network.size
        if stage.kind == "tuning":
            members *= FOLDS
            return {"loss": (members,), "gradient": (members, parameters), "holdout": (members,)}
        return {"loss": (members,), "gradient": (members, parameters)}


class Hessian(Request):
    """weights, estimated: [parameter]. A second is asked for only to name undetermined terms."""

    times = 2
    sends = "the saved model's second derivatives under a secret rotation, and random numbers"
    weights: np.ndarray
    estimated: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        parameters = study.logistic_network.size
        triangles: Shapes = dict.fromkeys(
            ("information", "pad"), (parameters * (parameters + 1) // 2,)
        )
        return triangles | {"has_repeated_rows": ()}


class PatientGradients(Request):
    """The fields are those of `Hessian`. It is asked for only if some patient has several rows."""

    sends = "the products of each patient's gradient, summed, under a secret rotation"

    weights: np.ndarray
    estimated: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        parameters = study.logistic_network.size
        return {"products": (parameters * (parameters + 1) // 2,), "patients": ()}


class Diagonal(Request):
    """padded: the upper triangle of a matrix in the rotated basis, under the sites' pads.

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
        return {"diagonal": (study.logistic_network.size,)}


class Update(Request):
    """weights: [member, parameter]: the replicates, then their twins if the model stops early.

    memory: whatever else of its state the strategy sends.
    """

    sends = "the change in the model's weights, and its loss on held-out training rows"
    words = NARROW
    weights: np.ndarray
    memory: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        replicates, model = len(stage.replicates), study.models[stage.model]
        twins = stages.stops_early(study, stage.model)
        stack = replicates * (1 + twins), study.network(stage.model).size
        shapes: Shapes = {"weights": stack}
        if model.strategy == "scaffold":
            shapes["gradient"] = stack
        if model.site_fraction < 1:
            shapes["share"] = stack[:1]
        return shapes | {"holdout_loss": (replicates,)} if twins else shapes


class HiddenLayer(Request):
    """weights: [replicate, parameter], matched so far. maps: [site, replicate, layer, neuron]."""

    release = "each"
    sends = "one hidden layer of this site's own model"
    weights: np.ndarray
    maps: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        layers = zip(
            study.models[stage.model].hidden, study.network(stage.model).shapes, strict=False
        )
        return {"neurons": (len(stage.replicates), max(width * n for width, (_, n) in layers))}


class OutputLayer(Request):
    """As `HiddenLayer`."""

    sends = "the output layer of this site's model, weighted by its share of each class"
    weights: np.ndarray
    maps: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {"output": (len(stage.replicates), *study.network(stage.model).shapes[-1])}


class Vote(Request):
    sends = "the features that this site's search chose, weighted by its training rows"

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        replicates = len(stage.replicates)
        return {"votes": (replicates, len(study.features)), "voters": (replicates,)}


class Selected(Request):
    """terms: [replicate, term]"""

    sends = "an empty receipt for the features that were selected"
    terms: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {}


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
