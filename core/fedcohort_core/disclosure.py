"""The rules for what leaves a site in the clear."""

from collections.abc import Collection

import numpy as np

from fedcohort_core.arrays import Array, Arrays, Shapes

# A count just above min_cell is withheld too. Otherwise a row total, less a rounded count, could
# leave min_cell - 1 as the only value that a withheld one can have.
MARGIN = 3


def resting_on(patients: Array | int, /, **arrays: Array) -> Arrays:
    """A clear reply as the exit gate wants it: each value with the patients that it rests on."""
    return {
        name: np.stack(np.broadcast_arrays(array, patients)).astype(float)
        for name, array in arrays.items()
    }


def supported(shapes: Shapes) -> Shapes:
    """The shapes of a clear reply before `disclose`."""
    return {name: (2, *shape) for name, shape in shapes.items()}


def disclose(reply: Arrays, min_cell: int, counts: Collection[str]) -> Arrays:
    """NaN for each value that rests on too few patients. `counts` are parts of a breakdown."""
    return {
        name: rounded(values, patients, min_cell)
        if name in counts
        else np.where(patients >= min_cell, values, np.nan)
        for name, (values, patients) in reply.items()
    }


def rounded(counts: Array, patients: Array, min_cell: int) -> Array:
    """A breakdown's counts to the nearest 5, or NaN."""
    return np.asarray(np.where(patients >= min_cell + MARGIN, np.rint(counts / 5) * 5, np.nan))


def merge_bins(counts: Array, least: float, most: int) -> Array:
    """counts: [bin]. Returns the first bin of each of up to `most` runs of at least `least` rows.

    The runs are finest at the top, where precision-recall and decision curves are decided.
    """
    above = np.cumsum(counts[::-1])
    starts, taken = [], 0.0
    for goal in above[-1] * (np.arange(1, most) / most) ** 1.5:
        if goal > taken:
            end = int(above.searchsorted(max(goal, taken + least)))
            if end >= len(above) or above[-1] - above[end] < least:
                break
            starts.append(len(counts) - 1 - end)
            taken = above[end]
    return np.array([0, *reversed(starts)])


def coarsen(values: Array, cases: float) -> Array:
    """Shares, rounded so far that a count among `cases` cannot be read back from them."""
    steps = np.array([0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.25])
    step = steps[min(int(steps.searchsorted(2.5 / max(cases, 1))), len(steps) - 1)]
    return np.asarray(np.round(np.rint(values / step) * step, 3))


def blur(values: Array, digits: int) -> Array:
    """To a few significant digits: an exact standard error gives away the counts behind it."""
    blurred = [float(f"{value:.{digits}g}") for value in values.ravel().tolist()]
    return np.array(blurred).reshape(values.shape)
