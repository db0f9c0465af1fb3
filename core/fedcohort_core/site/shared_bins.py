"""Bins that each hold enough patients, chosen with no count from a finer histogram.

The bins are runs of the cells of a public grid, whose length is a power of two. The grid is halved
again and again, and the sites say of each half only whether they together have enough patients in
it. An interval is cut in the middle if both of its halves do. Between two neighbouring cuts there
is then always a whole half with enough.

A grid of G cells has 2 G - 2 halves. They are listed from the single cells to the two largest.
"""

import numpy as np

from fedcohort_core.arrays import Array


def count_halves(cells: int) -> int:
    """The number of halves, of every width, in a grid of so many cells."""
    return 2 * cells - 2


def sums_in_halves(counts: Array) -> Array:
    """The patients in each half, where each patient has one row.

    counts: [..., cell]. Returns [..., half].
    """
    sums_by_width = [counts]
    while counts.shape[-1] > 2:
        counts = counts[..., ::2] + counts[..., 1::2]
        sums_by_width.append(counts)
    return np.concatenate(sums_by_width, axis=-1)


def patients_in_halves(patient: Array, cell: Array, cells: int) -> Array:
    """The distinct patients in each half, where a patient may have several rows.

    patient, cell: [row]. Returns [half].
    """
    # With a patient and a cell in one number, halving it merges the cell with its neighbour.
    patient_cells = np.unique(patient.astype(np.int64) * cells + cell, sorted=False)
    patient_cells.sort()
    counts_by_width = []
    while cells > 1:
        counts_by_width.append(np.bincount(patient_cells % cells, minlength=cells))
        cells //= 2
        patient_cells = patient_cells // 2
        is_distinct = np.diff(patient_cells, prepend=-1) > 0
        patient_cells = patient_cells[is_distinct]
    return np.concatenate(counts_by_width)


def cuts(enough: Array) -> Array:
    """Whether a bin ends with each cell but the last.

    enough: [..., half], whether each has enough patients. Returns [..., cell - 1].
    """
    cells = enough.shape[-1] // 2 + 1
    is_cut = np.zeros((*enough.shape[:-1], cells - 1), dtype=bool)
    start = 0
    width = 1
    while width < cells:
        end = start + cells // width
        lower_halves = enough[..., start:end:2]
        upper_halves = enough[..., start + 1 : end : 2]
        is_cut[..., width - 1 :: 2 * width] = lower_halves & upper_halves
        start = end
        width *= 2
    return is_cut
