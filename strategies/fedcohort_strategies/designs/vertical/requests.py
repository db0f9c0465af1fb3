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
    """Hands a party the other's letter, and asks for its next.

    The reply holds the party's own "letter", whether it is "done", and the "model" it is on.

    letter: the other party's last, sealed. Round 0 has none, and starts a conversation.
    """

    release = "relay"
    times = 2**31
    sends = "letters to the other party, which the coordinator passes on and cannot read"
    letter: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {}


class Overlap(Request):
    """Asks a party how many patients it has, and how many both have.

    In the reply, "offered" is the party's own patients, and "trained" is the training patients, as
    [saved model or a split, class].
    """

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
    """Asks the holder for a model's results. The partner withholds every value.

    The reply's arms are federated and local. Its "loss" is [training or validation, epoch], and its
    "alone" is each feature's highest AUROC for a class.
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
