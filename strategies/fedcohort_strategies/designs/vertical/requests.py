"""The requests of a vertical study."""

import numpy as np

from fedcohort_core.arrays import Shapes
from fedcohort_core.protocol.request import Request
from fedcohort_core.protocol.stages import Stage
from fedcohort_core.study.study import Study
from fedcohort_strategies.designs.vertical.study import MOST_USUAL_EPOCHS, VerticalStudy
from fedcohort_strategies.outcomes.classes.metrics import BY_CLASS, GAINS, METRICS
from fedcohort_strategies.outcomes.classes.requests import CURVE_CELLS


class Turn(Request):
    """letter: the other party's last, sealed. Round 0 has none, and starts a conversation.

    The reply holds the party's own "letter", whether it is "done", and the "model" it is on.
    """

    release = "relay"
    times = 2**31
    sends = "letters to the other party, which the coordinator passes on and cannot read"
    letter: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {}


class Overlap(Request):
    """offered: the party's own patients. trained: [saved model or a split, class]."""

    release = "each"
    sends = "counts of the party's patients, of those in common, and of their classes"
    counts = "offered", "trained"

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {
            "rows": (),
            "patients": (),
            "offered": (),
            "trained": (2, len(study.outcome.groups)),
        }


class JointResults(Request):
    """The holder's; the partner withholds every value. Arms are federated and local.

    loss: [training or validation, epoch]. alone: [feature] its highest AUROC for a class.
    """

    release = "each"
    sends = "the model's performance, if this party holds the outcome"
    counts = ("confusion",)

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        assert isinstance(study, VerticalStudy)
        classes = len(study.outcome.groups)
        return {
            "summary": (2, 2, len(METRICS)),
            "cuts": (2, study.outcome.outputs, CURVE_CELLS - 1),
            "bins": (2, study.outcome.outputs, 3, CURVE_CELLS),
            "thresholds": (study.outcome.outputs,),
            "gain": (2, len(GAINS)),
            "confusion": (classes, classes),
            "classes": (classes, 2, len(BY_CLASS)),
            "loss": (2, study.models[stage.model].epochs or MOST_USUAL_EPOCHS),
            "kept_epoch": (),
            "alone": (len(study.table_of(study.holder).features),),
        }
