"""Requests that settle which sites and subgroups have enough test patients for results."""

import numpy as np

from fedcohort_core.arrays import Shapes
from fedcohort_core.protocol.request import Request
from fedcohort_core.protocol.stages import Stage
from fedcohort_core.study.study import Study


class TestedClasses(Request):
    """Asks whether the site has a test patient of each class.

    untested: [class], whether its patients are too few to split, and so stay in training.
    """

    sends = "blinded counts, which tell only whether any site has a test patient of each class"
    untested: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {"present": (len(study.outcome.groups),)}


class ShowsResults(Request):
    """Asks whether the site has enough test patients of each class to show results of its own.

    present: [class], whether the federation has a test patient of it.
    """

    release = "each"
    sends = "whether the site has enough test patients for results of its own"
    present: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {"shows": ()}


class SmallSites(Request):
    """Asks whether the sites that show no results, and those that do, have enough patients."""

    sends = "blinded counts, which tell only whether the small sites together have enough patients"
    min_cell: int

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        classes = (len(study.outcome.groups),)
        return {"with_every_class": (), "hidden": classes, "shown": classes}


class SubgroupCells(Request):
    """Asks whether each subgroup has enough of each class, and differs enough from the others.

    blend: whether the sites that show no results are in the totals.
    """

    sends = "blinded counts, which tell only whether each subgroup has enough test patients"
    min_cell: int
    blend: bool

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        groups = len(study.subgroups)
        return {"cells": (groups, len(study.outcome.groups)), "apart": (2, groups, groups)}


class Remainders(Request):
    """Asks about each partition's remainder: the test patients in none of its shown subgroups.

    shown: [subgroup] flags.
    """

    sends = "the shown subgroups' sizes, and blinded counts of the test patients outside them"
    min_cell: int
    shown: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        partitions = len(study.validation.subgroups)
        return {
            "sizes": (len(study.subgroups),),
            "remainder": (2, partitions),
            "cells": (partitions, len(study.outcome.groups)),
        }


class SetCoverage(Request):
    """Tells the site which sites and subgroups the totals cover. The fields are `Coverage`'s."""

    sends = "an empty receipt for the sites and subgroups that the totals cover"
    blend: bool
    has_within: bool
    shown_subgroups: np.ndarray
    takes_remainder: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {}
