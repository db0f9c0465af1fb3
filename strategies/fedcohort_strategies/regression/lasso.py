"""The exact minimum of a quadratic with an l1 penalty, for many members at once.

Sweeps of coordinate descent (Friedman, Hastie and Tibshirani, 2010) find which weights are zero
and the others' signs. Given those, the minimum solves a linear system.
"""

import numpy as np

from fedcohort_core.arrays import Array

_MAX_SWEEPS = 200


def step(curvature: Array, gradient: Array, weights: Array, penalty: Array) -> Array:
    """argmin over s of g's + s'Bs/2 + sum of penalty * |w + s|. Vectors are [member, parameter]."""
    if not penalty.any():
        return np.asarray(-np.linalg.solve(curvature, gradient[..., None])[..., 0])
    point, open_ = weights.copy(), np.arange(len(weights))
    for _ in range(_MAX_SWEEPS):
        own = curvature[open_] if len(open_) < len(weights) else curvature
        start, level, slope = weights[open_], penalty[open_], gradient[open_]
        moved = _solved(own, slope, start, point[open_], level)
        residual = slope + (own @ (moved - start)[..., None])[..., 0]
        excess = np.where(
            moved != 0, np.abs(residual + level * np.sign(moved)), np.abs(residual) - level
        )
        unfinished = excess.max(axis=1) > 1e-10 * (1 + np.abs(slope).max(axis=1))
        point[open_], open_ = moved, open_[unfinished]
        if not len(open_):
            break
        point[open_] = _swept(own[unfinished], residual[unfinished], point[open_], penalty[open_])
    return np.asarray(point - weights)


def _solved(curvature: Array, gradient: Array, start: Array, point: Array, penalty: Array) -> Array:
    """Towards the minimum with `point`'s zeros and signs, as far as those signs hold."""
    active = (point != 0) | (penalty == 0)
    residual = (
        gradient + (curvature @ (point - start)[..., None])[..., 0] + penalty * np.sign(point)
    )
    system = np.where(active[:, :, None] & active[:, None, :], curvature, np.eye(point.shape[1]))
    change = -np.linalg.solve(system, (residual * active)[..., None])[..., 0] * active
    crossing = (penalty > 0) & (point * (point + change) < 0)
    reach = np.divide(-point, change, out=np.ones(point.shape), where=crossing)
    length = reach.min(axis=1, keepdims=True)
    return np.asarray(np.where(crossing & (reach == length), 0, point + length * change))


def _swept(curvature: Array, residual: Array, point: Array, penalty: Array) -> Array:
    for index in range(point.shape[1]):
        column = curvature[:, index]
        pull = point[:, index] * column[:, index] - residual[:, index]
        value = np.sign(pull) * np.maximum(np.abs(pull) - penalty[:, index], 0) / column[:, index]
        residual += column * (value - point[:, index])[:, None]
        point[:, index] = value
    return point
