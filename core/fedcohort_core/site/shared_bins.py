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
    return 2 * cells - 2


def sums_in_halves(counts: Array) -> Array:
    """[..., half], where each patient has one row. counts: [..., cell]."""
    levels = [counts]
    while levels[-1].shape[-1] > 2:
        levels.append(levels[-1][..., ::2] + levels[-1][..., 1::2])
    return np.concatenate(levels, axis=-1)


def patients_in_halves(patient: Array, cell: Array, cells: int) -> Array:
    """[half]: its distinct patients. patient, cell: [row]."""
    counts, pairs = [], np.unique(patient.astype(np.int64) * cells + cell, sorted=False)
    pairs.sort()
    while cells > 1:
        counts.append(np.bincount(pairs % cells, minlength=cells))
        pairs, cells = pairs // 2, cells // 2
        pairs = pairs[np.diff(pairs, prepend=-1) > 0]
    return np.concatenate(counts)


def cuts(enough: Array) -> Array:
    """[..., cell - 1]: whether a bin ends with that cell. enough: [..., half] flags."""
    cells = enough.shape[-1] // 2 + 1
    is_cut, start, width = np.zeros((*enough.shape[:-1], cells - 1), dtype=bool), 0, 1
    while width < cells:
        halves = enough[..., start : start + cells // width]
        is_cut[..., width - 1 :: 2 * width] = halves[..., ::2] & halves[..., 1::2]
        start, width = start + cells // width, 2 * width
    return is_cut
