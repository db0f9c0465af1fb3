"""What the coordinator knows while it tests an arm, and what it decides may be shown."""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from fedcohort_core.arrays import Array, Arrays, unknown
from fedcohort_core.disclosure import BLEND_SITES
from fedcohort_strategies.outcomes.classes import (
    metrics,
    risk_bins,
)
from fedcohort_strategies.outcomes.classes.metrics import METRICS, TALLIES, Family
from fedcohort_strategies.outcomes.classes.problems import location, sound_families

# The families that count predictions, so that a site may have to hide them.
COUNTED = [Family.ACCURACY, Family.THRESHOLD]


class Step(IntEnum):
    """The exchanges that test an arm, in order. SCORE and CALIBRATE may take several rounds."""

    SCORE = 0
    SOUND = 1
    CELLS = 2
    TALLY = 3
    PAIRS = 4
    RANGES = 5
    BINS = 6
    CALIBRATE = 7
    WITHIN = 8
    SITES = 9
    DONE = 10


@dataclass(frozen=True)
class Assessment:
    """What the coordinator has learnt so far of how one arm or subgroup does on the test rows.

    covered: [site], whether it is in the totals. tested, thresholds: [output].
    weights: [replicate, parameter] to send, if any. round: within the step.
    hiding: [family], how many covered sites hide it.
    families, site_families: [family], whether the totals, and the sites' own results, have it.
    group_families: the same for each subgroup and each partition's remainder, taken alone.
    tallies: [tally, output]. pairs: [all or ordered, output]. line: as in `calibration`.
    cuts, bins: as in `risk_bins`. overall, within: [value or error, metric].
    sites: [value or error, site, metric]. A result stays empty if the test rows are too few.
    """

    min_cell: int
    covered: Array
    tested: Array
    thresholds: Array
    weights: Array = unknown()
    step: int = Step.SCORE
    round: int = 0
    rows_a_patient: float = 1
    hiding: Array = unknown()
    families: Array = unknown()
    site_families: Array = unknown()
    group_families: Array = unknown()
    tallies: Array = unknown()
    pairs: Array = unknown()
    cuts: Array = unknown()
    bins: Array = unknown()
    line: Array = unknown()
    overall: Array = unknown()
    within: Array = unknown()
    sites: Array = unknown()

    @property
    def totals(self) -> Arrays:
        """The tallies by name, each [output]."""
        return dict(zip(TALLIES, self.tallies, strict=True))

    @property
    def grid(self) -> Array:
        """The risks at which the curves' bins may be cut, as [output, cell - 1]."""
        return risk_bins.grid(*location(self.totals), self.thresholds)


def with_families(state: Assessment, answer: Arrays) -> Assessment:
    """Decide which families of metrics rest on enough patients, given the answer to `Cells`."""
    sound = sound_families(answer["enough"] > 0, answer["occupied"] > 0, state.tested)
    site_families = np.ones(len(Family), dtype=bool)
    for hiding_group, family in enumerate(COUNTED, start=1):
        is_blended = state.hiding[family] >= BLEND_SITES and sound[hiding_group, family]
        site_families[family] = state.hiding[family] == 0 or is_blended
    return replace(
        state,
        step=Step.TALLY if state.covered.any() else Step.SITES,
        families=sound[0],
        site_families=site_families,
        group_families=sound[1 + len(COUNTED) :],
    )


def allowed_within(state: Assessment) -> Array:
    """Which metrics may be averaged within sites, as [metric]."""
    # A mean of the sites' shares is one more equation in the counts of a site that hides them.
    families = state.families.copy()
    families[Family.THRESHOLD] &= state.hiding[Family.THRESHOLD] == 0
    return metrics.of_families(METRICS, families)


def without_counts(summary: Array) -> Array:
    """Round the values to three decimals, and the errors up to a power of the root of two.

    More digits would tell a reader the subgroup's events, and so those of the patients beside it.
    """
    values = summary[0].round(3)
    errors = summary[1]
    is_relative = np.array([metric.scale == "positive" for metric in METRICS.values()])
    unit = np.where(is_relative & (values > 0), values, 1)
    half_octaves: Array = np.ceil(2 * np.log2(errors / unit))
    return np.stack([values, unit * 2 ** (half_octaves / 2)])


def with_within(state: Assessment, within: Array) -> Assessment:
    """Where one site has all the test rows, its own results are exact, and are those of all."""
    is_exact = np.isfinite(within) & (state.covered.sum() == 1)
    return replace(state, within=within, overall=np.where(is_exact, within, state.overall))


def average_precision(state: Assessment) -> Array:
    """Each output's average precision; all NaN unless the bins fix every tested class's closely."""
    undetermined = np.full(len(state.tested), np.nan)
    if not state.bins.size:
        return undetermined
    values = undetermined.copy()
    for output in np.flatnonzero(state.tested):
        least, most = risk_bins.average_precision_bounds(state.bins[output])
        if most - least > 2 * risk_bins.PRECISION_TOLERANCE:
            return undetermined
        values[output] = (least + most) / 2
    return values
