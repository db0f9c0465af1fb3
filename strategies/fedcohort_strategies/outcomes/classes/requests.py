"""Requests that test a model. Each total is over all repeats together."""

import numpy as np

from fedcohort_core.arrays import Shapes
from fedcohort_core.protocol.request import Request
from fedcohort_core.protocol.secure_sum import RAW
from fedcohort_core.protocol.stages import Stage
from fedcohort_core.site import shared_bins
from fedcohort_core.study.study import Study
from fedcohort_strategies.outcomes.classes.metrics import GAINS, METRICS, TALLIES

CURVE_CELLS = 128
ACCURACY_STEPS = 100


def count_cells(study: Study) -> int:
    """Count the cells of predictions: three for accuracy, and each output's confusion table."""
    return 3 + 4 * study.outcome.outputs


def rank_bins(stage: Stage) -> int:
    """The number of bins in each histogram of scores from which the AUROC follows.

    Ties within a bin average out over repeats, so more repeats need fewer bins.
    """
    return min(max(2**14 // len(stage.replicates), 2**7), 2**13)


class SoundCounts(Request):
    """Asks whether the site may show its own accuracy, and its own confusion table."""

    release = "each"
    sends = "whether the site's counts of predictions all rest on enough patients"

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {"sound": (2,)}


class Cells(Request):
    """Asks whether each count of predictions rests on enough patients, in several groups of them.

    The groups are all sites, those that hide their accuracy, and those that hide their confusion
    table. For the federated arm, each subgroup and each partition's remainder follow.
    """

    sends = "blinded counts, which tell only whether a count of predictions is small"
    min_cell: int

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        groups = 3
        if stage.arm == "federated":
            groups += len(study.subgroups) + len(study.validation.subgroups)
        return {"enough": (groups, count_cells(study)), "occupied": (groups,)}


class Tally(Request):
    """Asks for the sums over test rows from which most metrics follow.

    families: [family], which of the tallies may be sent.
    """

    sends = "counts of right and wrong predictions, and sums of losses, over all repeats together"
    families: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return dict.fromkeys(TALLIES, (study.outcome.outputs,)) | {"sizes": (2,)}


class Pairs(Request):
    """Asks for padded histograms, from which the AUROC's pairs of rows are counted.

    centre, spread: [output], of the federation's test scores.
    """

    sends = "histograms of scores under one-time pads, from which only the AUROC can be read"
    words = RAW
    centre: np.ndarray
    spread: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        outputs = study.outcome.outputs
        repeats = len(stage.replicates)
        ordered = dict.fromkeys(("left", "right"), (outputs, repeats * rank_bins(stage)))
        every = dict.fromkeys(("all.left", "all.right"), (outputs, repeats))
        return ordered | every | dict.fromkeys(("surplus", "all.surplus"), (outputs,))


class RiskRanges(Request):
    """Asks which ranges of risk have enough patients of each class to be bins of the curves.

    grid: [output, cell - 1] risks, from which `shared_bins` are made.
    """

    sends = "blinded counts, which tell only whether a range of risk has enough of each class"
    min_cell: int
    grid: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {"halves": (study.outcome.outputs, 2, shared_bins.count_halves(CURVE_CELLS))}


class RiskBins(Request):
    """Asks for the totals in each bin of risk, from which the curves are drawn.

    cuts: [output, cell - 1] risks, padded with infinity.
    """

    sends = "rows, outcomes and risks in bins that have min_cell or more of each class"
    cuts: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {"bins": (study.outcome.outputs, 3, CURVE_CELLS)}


class Calibrate(Request):
    """Asks for the derivatives that one Newton step of the calibration line needs.

    centre, spread: as in `Pairs`. line: [output, 3], as in `calibration`.
    """

    times = 15
    sends = "sums over the test rows that fit the calibration slope and intercept"
    centre: np.ndarray
    spread: np.ndarray
    line: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return {"derivatives": (study.outcome.outputs, 7)}


class Within(Request):
    """Asks for the site's part of the mean within sites.

    allowed: [result], whether it may be sent.
    """

    sends = "the site's results, weighted by its test rows"
    allowed: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return dict.fromkeys(("weight", "value", "variance"), (_results(stage),))


class SiteResults(Request):
    """Asks for the site's own results, in the clear.

    allowed: as in `Within`. The site withholds any that its own rules forbid, too.
    """

    release = "each"
    sends = "the site's results and their standard errors, as one summary of all repeats"
    allowed: np.ndarray

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        return dict.fromkeys(("value", "error"), (_results(stage),))


class Learning(Request):
    """Asks how the weights of earlier rounds do on the test rows, for the learning curves.

    weights: [traced round, replicate, parameter], for as many as were run.
    step: the multiple to which accuracy is rounded.
    """

    sends = "AUROC, loss and blinded accuracy on test rows, for the weights of some rounds"
    weights: np.ndarray
    step: float


def _results(stage: Stage) -> int:
    return len(GAINS if stage.kind == "gain" else METRICS)
