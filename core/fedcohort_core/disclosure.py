"""The rules for what leaves a site in the clear."""

from collections.abc import Collection

import numpy as np

from fedcohort_core.arrays import Array, Arrays, Shapes

# A count just above min_cell is withheld too. Otherwise a row total, less a rounded count, could
# leave min_cell - 1 as the only value that a withheld one can have.
MARGIN = 3
# Results of sites that show none may be in a total only if there are so many such sites. With
# fewer, the total less the others' results would give one away, at least to the second.
BLEND_SITES = 3


def resting_on(patients: Array | int, /, **arrays: Array) -> Arrays:
    """Pair each value of a clear reply with the patients that it rests on, for the exit gate.

    Each array becomes [value or patients, ...].
    """
    return {
        name: np.stack(np.broadcast_arrays(array, patients)).astype(float)
        for name, array in arrays.items()
    }


def supported(shapes: Shapes) -> Shapes:
    """The shapes that a clear reply has after `resting_on`, and before `disclose`."""
    return {name: (2, *shape) for name, shape in shapes.items()}


def disclose(reply: Arrays, min_cell: int, counts: Collection[str]) -> Arrays:
    """Withhold, as NaN, each value that rests on too few patients.

    reply: from `resting_on`. counts: the arrays that are parts of a breakdown, and so are rounded.
    """
    disclosed = {}
    for name, (values, patients) in reply.items():
        if name in counts:
            disclosed[name] = rounded(values, patients, min_cell)
        else:
            disclosed[name] = np.where(patients >= min_cell, values, np.nan)
    return disclosed


def rounded(counts: Array, patients: Array, min_cell: int) -> Array:
    """Round a breakdown's counts to the nearest 5, or to NaN where the patients are too few."""
    nearest_five: Array = np.rint(counts / 5) * 5
    return np.where(patients >= min_cell + MARGIN, nearest_five, np.nan)


def blur(values: Array, digits: int) -> Array:
    """Round to a few significant digits, since an exact standard error gives away its counts."""
    blurred = [float(f"{value:.{digits}g}") for value in values.ravel().tolist()]
    return np.array(blurred).reshape(values.shape)
