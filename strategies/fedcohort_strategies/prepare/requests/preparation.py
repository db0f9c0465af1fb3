"""Requests from which each replicate learns its preprocessing."""

import numpy as np

from fedcohort_core.arrays import Shapes
from fedcohort_core.protocol.request import Request
from fedcohort_core.protocol.secure_sum import LIMBS
from fedcohort_core.protocol.stages import Stage
from fedcohort_core.site.splits import FOLDS
from fedcohort_core.study.dictionary import Number
from fedcohort_core.study.study import Study

SECTIONS = 8


def quantile_targets(study: Study, stage: Stage) -> list[tuple[int, float]]:
    """Each (feature, probability) to search for. Quartiles come last, and set the precision."""
    wanted = study.encoding.targets
    if stage.kind == "table_quantiles":
        features = enumerate(study.features.values())
        numbers = [index for index, feature in features if isinstance(feature, Number)]
        wanted = [(index, quartile) for index in numbers for quartile in (0.25, 0.5, 0.75)]
    searched = sorted({feature for feature, _ in wanted})
    return [*wanted, *((feature, quartile) for feature in searched for quartile in (0.25, 0.75))]


class ValueCounts(Request):
    """Asks how many patients have a value, from which each quantile's rank follows."""

    sends = "the number of patients with a value of each number whose quantiles are wanted"

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {"total": (len(stage.replicates), len(quantile_targets(study, stage)))}


class CountsBelowCuts(Request):
    """Asks whether the patients at or below each trial point reach a quantile's rank.

    low, high, rank: [replicate, target]. The trial points divide the bracket into sections.
    """

    wire_name = "Below"
    times = 14
    sends = "blinded counts, which tell only on which side of a trial point a quantile lies"
    low: np.ndarray
    high: np.ndarray
    rank: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        targets = len(quantile_targets(study, stage))
        return {"reached": (len(stage.replicates), targets, SECTIONS - 1)}


def count_parts(study: Study) -> int:
    """Count the parts of a replicate's rows in which a term needs enough holders.

    They are its training rows, its test rows, all rows, and each fold if any is left out.
    """
    if any(model.leaves_folds_out(study, name) for name, model in study.models.items()):
        return 3 + FOLDS
    return 3


class TermPatientCounts(Request):
    """Asks whether enough patients hold each term, and for the training rows of each class.

    quantiles: [replicate, target].
    """

    wire_name = "Holders"
    sends = "training rows by class, and blinded counts that tell only whether a term is rare"
    min_cell: int
    quantiles: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        replicates = len(stage.replicates)
        limited_features = len(study.features) if study.preprocessing.max_missing < 1 else 0
        return {
            "classes": (replicates, len(study.outcome.groups)),
            "observed": (replicates, limited_features),
            "holders": (replicates, count_parts(study), len(study.encoding.terms)),
        }


class References(Request):
    """Asks whether enough patients are in each reference: with none of a group's common terms.

    common: [replicate, term] flags.
    """

    sends = "blinded counts, which tell only whether a reference level is rare"
    min_cell: int
    quantiles: np.ndarray
    common: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        encoding = study.encoding
        parts = len(stage.replicates), count_parts(study)
        return {
            "references": (*parts, len(encoding.groups) + len(encoding.nested)),
            "occupied": (*parts, len(encoding.nested)),
        }


class Sums(Request):
    """Asks for the counts and the sums from which each term's mean follows.

    kept: [replicate, term], the terms to add up. mean: the same shape, but empty in round 0.
    Round 1 is for the terms of splines and interactions, which are built from imputed values.
    """

    sends = "each term's count and sum over the training rows"
    quantiles: np.ndarray
    kept: np.ndarray
    mean: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        shape = len(stage.replicates), len(study.encoding.terms)
        return {"observed": shape, "sums": (LIMBS, *shape)}


class Squares(Request):
    """Asks for the sums of squares about the mean, from which each number's spread follows.

    kept: [replicate, term], the terms to add up. mean: [replicate, term].
    """

    sends = "each number's sum of squares about the federation's mean"
    quantiles: np.ndarray
    kept: np.ndarray
    mean: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {"squares": (LIMBS, len(stage.replicates), len(study.encoding.terms))}


class SetScaling(Request):
    """Tells the site the means and spreads to standardise with. The fields are `Scaling`'s."""

    wire_name = "Adopt"
    sends = "an empty receipt for the federation's means and spreads"
    mean: np.ndarray
    factor: np.ndarray
    quantiles: np.ndarray
    classes: np.ndarray
    divisible: np.ndarray
    imputes_built_terms: bool

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {}
