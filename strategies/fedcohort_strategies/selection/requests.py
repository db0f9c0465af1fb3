"""The requests by which a model's features are selected."""

import numpy as np

from fedcohort_core.arrays import Shapes
from fedcohort_core.protocol.request import Request
from fedcohort_core.protocol.stages import Stage
from fedcohort_core.study.study import Study


class Vote(Request):
    """Asks a site to search for the best features on its own rows."""

    sends = "the features that this site's search chose, weighted by its training rows"

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        replicates = len(stage.replicates)
        return {"votes": (replicates, len(study.features)), "voters": (replicates,)}


class Selected(Request):
    """Tells the sites which terms each replicate may use. terms: [replicate, term]."""

    sends = "an empty receipt for the features that were selected"
    terms: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {}
