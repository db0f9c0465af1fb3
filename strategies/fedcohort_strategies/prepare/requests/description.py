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
    """Asks how many rows the site analyses, and how many it dropped."""

    release = "each"
    counts = ("excluded",)
    sends = "the number of rows, and of incomplete rows that were dropped"

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {"rows": (), "excluded": ()}


class Attrition(Request):
    """Asks how many patients each rule of the cohort removed at the site."""

    release = "each"
    counts = ("removed",)
    sends = "rounded counts of the patients that each rule removed, and of unmapped codes and units"

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        assert study.cohort
        return {"removed": (len(study.cohort.steps) + len(UNMAPPED),)}


class Headcount(Request):
    """Asks for the training patients of each replicate, and whether any row is a test row."""

    sends = "the number of training patients, in all and in each class"

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        classes = len(study.outcome.groups)
        return {"trained": (len(stage.replicates), classes), "patients": (), "tested": ()}


class BandVotes(Request):
    """Asks in which band each feature's spread and missing share fall at the site."""

    sends = "for each feature, a vote for the coarse band of its spread and of its missing share"

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {"sites": (2, len(study.features), BANDS)}


class Compare(Request):
    """Gives the site all the votes, so that it can tell whether it is unlike the others.

    sites: [kind, feature, band], the total of the `BandVotes`.
    """

    sends = "an empty receipt for the other sites' votes"
    sites: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {}


class SiteTable(Request):
    """Asks for the site's own column of Table 1."""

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
    """Asks which levels, and which ranges of each number, have enough patients to be counted.

    grid: [number, bin - 1], from which `shared_bins` are made.
    """

    sends = "blinded counts, which tell only whether a level or a range has enough patients"
    min_cell: int
    grid: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        cells, numbers = table_shape(study)
        halves = shared_bins.count_halves(TABLE_BINS)
        return {"occupied": (cells,), "common": (cells,), "halves": (numbers, halves)}


class TableTotals(Request):
    """Asks for the counts behind Table 1's column of all sites together.

    common: [cell] flags. cuts: [number, bin - 1], padded with infinity.
    """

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
    """Asks for the site's terms of the statistics that test whether the sites differ.

    shares: [cell] of each level in the federation. cuts: as in `TableTotals`.
    ranks: [number, bin], centred.
    """

    sends = "the site's share of each chi-square and Kruskal-Wallis statistic"
    shares: np.ndarray
    cuts: np.ndarray
    ranks: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {"statistic": (len(study.features) + 1,), "sites": (len(study.features) + 1,)}


def table_shape(study: Study) -> tuple[int, int]:
    """Count Table 1's cells (the levels of all categories and of the outcome) and its numbers."""
    categories = [feature for feature in study.features.values() if isinstance(feature, Category)]
    cells = sum(len(category.levels) for category in categories) + len(study.outcome.groups)
    numbers = len(study.features) - len(categories)
    return cells, numbers
