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


def blur(values: Array, digits: int) -> Array:
    """To a few significant digits: an exact standard error gives away the counts behind it."""
    blurred = [float(f"{value:.{digits}g}") for value in values.ravel().tolist()]
    return np.array(blurred).reshape(values.shape)
