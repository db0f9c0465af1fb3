"""What the partner feeds the interactive layer: principal components, whitened and turned.

The turn is a rotation that only the partner knows, and gradient descent is indifferent to it. So
all that the holder could ever work out is a rotated copy.
"""

from itertools import pairwise

import numpy as np
from scipy import linalg, stats

from fedcohort_core.arrays import Array

# In standard deviations. A new patient far outside the training rows would overflow the cipher.
LIMIT = 12.0


def by_key(values: Array, key: Array, keys: int) -> Array:
    """values: [row, feature]. key: [row], or -1. The mean of each key's rows; NaN is missing."""
    sums, counts = np.zeros((2, keys + 1, values.shape[1]))
    np.add.at(sums, key, np.nan_to_num(values))
    np.add.at(counts, key, ~np.isnan(values))
    return np.asarray(sums / np.where(counts, counts, np.nan))[:-1]


def moments(values: Array) -> tuple[Array, Array]:
    """[feature] each: the mean, and one over the spread or 0. A missing value takes the mean."""
    mean = np.nansum(values, axis=0) / np.maximum((~np.isnan(values)).sum(axis=0), 1)
    spread = np.sqrt(np.square(np.nan_to_num(values - mean)).sum(axis=0) / max(len(values), 1))
    return mean, 1 / np.where(spread > 1e-9 * np.abs(mean), spread, np.inf)


def principal(inputs: Array, most: int) -> tuple[Array, Array]:
    """inputs: [row, feature], centred. The largest variances, and their axes: [feature, axis]."""
    size = inputs.shape[1]
    covariance = inputs.T @ inputs / max(len(inputs), 1)
    variances, axes = linalg.eigh(covariance, subset_by_index=[max(size - most, 0), size - 1])
    # An axis has no sign of its own, and the library's choice of one can vary.
    axes *= np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(axes.shape[1])])
    return np.maximum(variances[::-1], 0), axes[:, ::-1]


def fit(values: Array, scan: int, most: int, draw: np.random.Generator) -> tuple[Array, Array]:
    """values: [training key, feature], of which the first `scan` are a scan's.

    Returns the mean and the projection, [feature, component]. The scan and the table each keep
    their own components, and only the table's terms are standardised.
    """
    (mean, factor), blocks = moments(values), []
    factor[:scan] = 1
    inputs = np.nan_to_num(values - mean) * factor
    for start, end in pairwise(sorted({0, scan, values.shape[1]})):
        variances, axes = principal(inputs[:, start:end], most)
        blocks.append(axes / np.sqrt(np.where(variances > 1e-9 * variances[0], variances, np.inf)))
    projection = factor[:, None] * linalg.block_diag(*blocks)
    return mean, projection @ stats.ortho_group.rvs(projection.shape[1], random_state=draw)


def project(values: Array, mean: Array, projection: Array) -> Array:
    """values: [replicate, key, feature]. Returns [replicate, key, component]."""
    return np.asarray(np.clip(np.nan_to_num(values - mean[:, None]) @ projection, -LIMIT, LIMIT))
