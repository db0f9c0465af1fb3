"""Requests that count and describe the patients."""

import numpy as np

from fedcohort_core.arrays import Shapes
from fedcohort_core.cohort.definition import UNMAPPED
from fedcohort_core.protocol.request import Request
from fedcohort_core.protocol.stages import Stage
from fedcohort_core.site import shared_bins
from fedcohort_core.study.dictionary import Category
from fedcohort_core.study.study import Study

BANDS = 40
TABLE_BINS = 64


class SiteSize(Request):
    release = "each"
    counts = ("excluded",)
    sends = "the number of rows, and of incomplete rows that were dropped"

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {"rows": (), "excluded": ()}


class Attrition(Request):
    release = "each"
    counts = ("removed",)
    sends = "rounded counts of the patients that each rule removed, and of unmapped codes and units"

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        assert study.cohort
        return {"removed": (len(study.cohort.steps) + len(UNMAPPED),)}


class Headcount(Request):
    sends = "the number of training patients, in all and in each class"

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        classes = len(study.outcome.groups)
        return {"trained": (len(stage.replicates), classes), "patients": (), "tested": ()}


class BandVotes(Request):
    sends = "for each feature, a vote for the coarse band of its spread and of its missing share"

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {"sites": (2, len(study.features), BANDS)}


class Compare(Request):
    """sites: the total of the votes."""

    sends = "an empty receipt for the other sites' votes"
    sites: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {}


class SiteTable(Request):
    release = "each"
    counts = ("levels", "missing")
    sends = "the site's column of Table 1: rounded counts, and each number's quartiles"

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        cells, numbers = table_shape(study)
        return {
            "patients": (),
            "levels": (cells,),
            "missing": (len(study.features),),
            "quartiles": (numbers, 3),
        }


class TableCells(Request):
    """grid: [number, cell - 1], from which `shared_bins` are made."""

    sends = "blinded counts, which tell only whether a level or a range has enough patients"
    min_cell: int
    grid: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        cells, numbers = table_shape(study)
        halves = shared_bins.count_halves(TABLE_BINS)
        return {"occupied": (cells,), "common": (cells,), "halves": (numbers, halves)}


class TableTotals(Request):
    """common: [cell] flags. cuts: [number, bin - 1], padded with infinity."""

    sends = "the counts of each common level, of missing values, and in bins of min_cell or more"
    common: np.ndarray
    cuts: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        cells, numbers = table_shape(study)
        features = (len(study.features),)
        return {
            "levels": (cells,),
            "missing": features,
            "holding": features,
            "bins": (numbers, TABLE_BINS),
        }


class Contrasts(Request):
    """shares: [cell] of each level in the federation. cuts. ranks: [number, bin], centred."""

    sends = "the site's share of each chi-square and Kruskal-Wallis statistic"
    shares: np.ndarray
    cuts: np.ndarray
    ranks: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {"statistic": (len(study.features) + 1,), "sites": (len(study.features) + 1,)}


def table_shape(study: Study) -> tuple[int, int]:
    """The levels of all categories and of the outcome; and the numbers."""
    levels = [len(f.levels) for f in study.features.values() if isinstance(f, Category)]
    return sum(levels) + len(study.outcome.groups), len(study.features) - len(levels)
