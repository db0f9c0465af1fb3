"""The exact minimum of a quadratic with an l1 penalty, for many members at once.

Sweeps of coordinate descent (Friedman, Hastie and Tibshirani, 2010) find which weights are zero
and the others' signs. Given those, the minimum solves a linear system.
"""

import numpy as np

from fedcohort_core.arrays import Array

_MAX_SWEEPS = 200
_TOLERANCE = 1e-10


def step(curvature: Array, gradient: Array, weights: Array, penalty: Array) -> Array:
    """The step s from weights w that minimises g's + s'Bs/2 + the sum of penalty * |w + s|.

    curvature: B, [member, parameter, parameter]. The others are [member, parameter].
    """
    if not penalty.any():
        return -_solve(curvature, gradient)
    point = weights.copy()
    # The members that have yet to reach their minimum. The other arrays shrink to those.
    members = np.arange(len(weights))
    for _ in range(_MAX_SWEEPS):
        start = weights[members]
        solved = _solve_with_signs(curvature, gradient, start, point[members], penalty)
        point[members] = solved
        slope = gradient + _multiply(curvature, solved - start)
        tolerance = _TOLERANCE * (1 + np.abs(gradient).max(axis=1))
        unfinished = _violation(solved, slope, penalty) > tolerance
        if not unfinished.any():
            break
        members = members[unfinished]
        curvature = curvature[unfinished]
        gradient = gradient[unfinished]
        penalty = penalty[unfinished]
        point[members] = _sweep(curvature, slope[unfinished], point[members], penalty)
    return np.asarray(point - weights)


def _violation(point: Array, slope: Array, penalty: Array) -> Array:
    """How far each member is from the Karush-Kuhn-Tucker conditions of a minimum."""
    if_nonzero: Array = np.abs(slope + penalty * np.sign(point))
    if_zero: Array = np.abs(slope) - penalty
    violations: Array = np.where(point != 0, if_nonzero, if_zero)
    return np.asarray(violations.max(axis=1))


def _solve_with_signs(
    curvature: Array, gradient: Array, start: Array, point: Array, penalty: Array
) -> Array:
    """Move towards the minimum with `point`'s zeros and signs, as far as those signs hold."""
    is_active = (point != 0) | (penalty == 0)
    slope = gradient + _multiply(curvature, point - start)
    penalised_slope = slope + penalty * np.sign(point)
    both_active = is_active[:, :, None] & is_active[:, None, :]
    system = np.where(both_active, curvature, np.eye(point.shape[1]))
    change = -_solve(system, penalised_slope * is_active) * is_active
    crosses_zero = (penalty > 0) & (point * (point + change) < 0)
    length_to_zero = np.divide(-point, change, out=np.ones(point.shape), where=crosses_zero)
    length = length_to_zero.min(axis=1, keepdims=True)
    stops_at_zero = crosses_zero & (length_to_zero == length)
    moved: Array = point + length * change
    return np.where(stops_at_zero, 0, moved)


def _sweep(curvature: Array, slope: Array, point: Array, penalty: Array) -> Array:
    """One pass of coordinate descent, which changes `point` and `slope` in place."""
    for parameter in range(point.shape[1]):
        column = curvature[:, parameter]
        diagonal = column[:, parameter]
        pull = point[:, parameter] * diagonal - slope[:, parameter]
        shrunk_size: Array = np.maximum(np.abs(pull) - penalty[:, parameter], 0)
        soft_thresholded: Array = np.sign(pull) * shrunk_size
        weight = soft_thresholded / diagonal
        slope += column * (weight - point[:, parameter])[:, None]
        point[:, parameter] = weight
    return point


def _multiply(matrices: Array, vectors: Array) -> Array:
    products: Array = matrices @ vectors[..., None]
    return products[..., 0]


def _solve(matrices: Array, vectors: Array) -> Array:
    solutions: Array = np.linalg.solve(matrices, vectors[..., None])
    return solutions[..., 0]
