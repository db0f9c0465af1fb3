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
    """The mean of each key's rows, [key, feature], in which NaN is missing.

    values: [row, feature]. key: [row], or -1 to leave the row out.
    """
    # The extra line collects the rows of key -1.
    sums = np.zeros((keys + 1, values.shape[1]))
    counts = np.zeros(sums.shape)
    np.add.at(sums, key, np.nan_to_num(values))
    np.add.at(counts, key, ~np.isnan(values))
    means: Array = sums / np.where(counts, counts, np.nan)
    return means[:-1]


def moments(values: Array) -> tuple[Array, Array]:
    """Each feature's mean, and one over its standard deviation, or 0 if it is constant.

    values: [row, feature]. A missing value takes the mean.
    """
    observed: Array = (~np.isnan(values)).sum(axis=0)
    mean: Array = np.nansum(values, axis=0) / np.maximum(observed, 1)
    deviations: Array = np.nan_to_num(values - mean)
    variance: Array = np.square(deviations).sum(axis=0) / max(len(values), 1)
    spread: Array = np.sqrt(variance)
    varies = spread > 1e-9 * np.abs(mean)
    return mean, 1 / np.where(varies, spread, np.inf)


def principal(inputs: Array, most: int) -> tuple[Array, Array]:
    """The variances and axes of up to `most` principal components, the largest first.

    inputs: [row, feature], centred. The axes are [feature, axis].
    """
    size = inputs.shape[1]
    covariance = inputs.T @ inputs / max(len(inputs), 1)
    variances, axes = linalg.eigh(covariance, subset_by_index=[max(size - most, 0), size - 1])
    # An axis has no sign of its own, and the library's choice of one can vary.
    leading_features = np.abs(axes).argmax(axis=0)
    axes *= np.sign(axes[leading_features, np.arange(axes.shape[1])])
    return np.maximum(variances[::-1], 0), axes[:, ::-1]


def fit(
    values: Array, scan_features: int, most: int, draw: np.random.Generator
) -> tuple[Array, Array]:
    """Learn the mean, and the projection from features to components: [feature, component].

    values: [training key, feature], with the scan's features first. The scan and the table each
    keep up to `most` components of their own, and only the table's terms are standardised.
    """
    mean, factor = moments(values)
    factor[:scan_features] = 1
    inputs = np.nan_to_num(values - mean) * factor
    block_edges = sorted({0, scan_features, values.shape[1]})
    whitened_axes = []
    for start, end in pairwise(block_edges):
        variances, axes = principal(inputs[:, start:end], most)
        varies = variances > 1e-9 * variances[0]
        spreads: Array = np.sqrt(np.where(varies, variances, np.inf))
        whitened_axes.append(axes / spreads)
    projection = factor[:, None] * linalg.block_diag(*whitened_axes)
    rotation = stats.ortho_group.rvs(projection.shape[1], random_state=draw)
    return mean, projection @ rotation


def project(values: Array, mean: Array, projection: Array) -> Array:
    """Turn [replicate, key, feature] values into components, clipped to the `LIMIT`."""
    centred: Array = np.nan_to_num(values - mean[:, None])
    return np.asarray(np.clip(centred @ projection, -LIMIT, LIMIT))
