"""The requests of a private study. In each reply a patient counts once, however many rows."""

import math

import numpy as np
from pydantic import Field

from fedcohort_core.arrays import Shapes
from fedcohort_core.protocol.request import Request
from fedcohort_core.protocol.stages import Stage
from fedcohort_core.study.study import Study
from fedcohort_strategies.dense.settings import network_of
from fedcohort_strategies.prepare.requests.description import table_shape

NUMBER_BINS = 12
RISK_BINS = 24


class Bounded(Request):
    """A reply that one patient can move by no more than 1, in Euclidean length."""

    @classmethod
    def sensitivity(cls, study: Study) -> float:
        return 1.0


class NoisyCounts(Bounded):
    """Asks a site for its noisy numbers of training and test patients in each class."""

    release = "each"
    sends = "the numbers of training and test patients in each class, with noise"

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {"patients": (len(stage.replicates), 2, len(study.outcome.groups))}


class Sizes(Request):
    """Tells the sites each other's noisy sizes.

    patients: [site, replicate, training or test, class], as the sites released them.
    """

    sends = "an empty receipt for the sites' noisy sizes"
    patients: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {}


class NoisyTable(Request):
    """Asks a site for its noisy counts in the cells of Table 1."""

    release = "each"
    sends = "counts of each level, of missing values and in bands of each number, with noise"

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        cells, numbers = table_shape(study)
        return {
            "levels": (cells,),
            "missing": (len(study.features),),
            "bins": (numbers, NUMBER_BINS),
        }

    @classmethod
    def sensitivity(cls, study: Study) -> float:
        return math.sqrt(len(study.features) + 1)


class Weighted(Bounded):
    """A request whose noisy reply each site multiplies by its own share. shares: [site]."""

    shares: np.ndarray

    def share(self, place: int) -> float:
        return float(self.shares[place])


class NoisyMoments(Weighted):
    """Asks a site for noisy sums of its terms, and of their distances from their centres.

    mean, factor: [replicate, term], as known so far.
    """

    times = 2
    sends = "each term's clipped sum, and sum of distances from its centre, with noise"
    mean: np.ndarray
    factor: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        shape = len(stage.replicates), len(study.encoding.terms)
        return {"sums": shape, "distances": shape}


class Settle(Request):
    """Tells the sites the final centres and scales. mean, factor: [replicate, term]."""

    sends = "an empty receipt for the final centres and scales"
    mean: np.ndarray
    factor: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {}


class _Training(Weighted):
    """Asks a site for a noisy change to the weights, [replicate, parameter].

    The reply is in units of `clip`, as is its noise.
    """

    weights: np.ndarray
    clip: float = Field(gt=1e-6, lt=1e6)

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {"change": (len(stage.replicates), network_of(study, stage.model).size)}


class NoisyGradient(_Training):
    """Asks a site for the noisy sum of its patients' clipped gradients."""

    sends = "the sum of the patients' clipped gradients, with noise"


class NoisyUpdate(_Training):
    """Asks a site to train without noise, and then to clip the whole change and add noise."""

    sends = "the change in the weights from local training, clipped, with noise"

    @classmethod
    def sensitivity(cls, study: Study) -> float:
        """Twice the clip, since one patient can turn the whole change around."""
        return 2.0


class NoisySteps(_Training):
    """Asks a site for the change from steps of DP-SGD, each of which has its own noise."""

    sends = "the change in the weights from local steps on clipped, noisy gradients"
    noised_in_steps = True


class SharedHistogram(Request):
    """Asks the sites for the noisy total of their test patients by class and band of risk.

    edges: [replicate, output, bin - 1] log-odds, padded with infinity.
    """

    sends = "test patients by class and band of risk, with noise"
    edges: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {"patients": (len(stage.replicates), study.outcome.outputs, 2, RISK_BINS + 2)}

    @classmethod
    def sensitivity(cls, study: Study) -> float:
        return math.sqrt(study.outcome.outputs)


class NoisyHistogram(SharedHistogram):
    """Asks each site for its own histogram.

    With the site's whole noise it needs no mask, and so gives results by site as well.
    """

    release = "each"
