"""How much noise a stage's totals carry, and which counts rise above it."""

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.stages import Stage

# A metric with this much noise is swamped, as is a count within so many deviations of zero.
MOST_NOISE = 0.1
DEVIATIONS = 2


def noise_in(history: History, stage: Stage) -> float:
    """The standard deviation that one site's exit gate adds to each number of the stage."""
    return max(release.noise for release in history.releases_of(stage))


def shown(counts: Array, noise: Array | float) -> Array:
    """Noisy counts as whole numbers, with NaN for those that noise of that size swamps."""
    return np.where(counts > DEVIATIONS * noise, np.rint(counts), np.nan)
