"""Restricted cubic splines: the basis that is fitted, and Harrell's, which is published.

Harrell's term j, for knots t_1 to t_k (Regression Modeling Strategies, section 2.4.5), is

    [(x - t_j)+^3 - (x - t_{k-1})+^3 (t_k - t_j) / (t_k - t_{k-1})
                  + (x - t_k)+^3 (t_{k-1} - t_j) / (t_k - t_{k-1})] / (t_k - t_1)^2.
"""

import numpy as np

from fedcohort_core.arrays import Array


def terms(column: Array, knots: Array) -> Array:
    """The non-linear terms that are fitted for a number. column: [row, 1]. Returns [row, term]."""
    knots, span, (intercept, slope), cubic = basis(knots)
    past_knots = (column - knots) / span
    line: Array = intercept + past_knots[:, :1] * slope
    cubes: Array = np.maximum(past_knots, 0) ** 3
    return np.asarray(line + cubes @ cubic)


def basis(knots: Array) -> tuple[Array, float, Array, Array]:
    """The non-linear terms of a restricted cubic spline, in the number's own units.

    Returns the distinct knots, their span, and how the terms are made of a value's distances past
    them in spans: [1 or the first distance, term], and [cube of a positive distance, term].

    Each term is zero at every knot but one inner knot. The usual truncated cubes span the same
    curves, but are so nearly collinear that a rounded Hessian cannot tell them apart.
    """
    term_count = len(knots) - 2
    knots = np.unique(knots)
    span = float(knots[-1] - knots[0]) or 1.0
    # Where knots coincide, the terms that are left over stay zero.
    coefficients = np.zeros((2 + len(knots), term_count))
    if len(knots) > 2:
        positions: Array = (knots - knots[0]) / span
        restricted = _linear_beyond_last_knot(positions)
        cubes: Array = np.maximum(positions[:, None] - positions, 0) ** 3
        powers_at_knots = np.column_stack([np.ones_like(positions), positions, cubes])
        one_at_each_knot: Array = np.linalg.inv(powers_at_knots @ restricted)
        peak_height = np.diff(knots).min()
        peaks = one_at_each_knot[:, 1:-1] * peak_height
        coefficients[:, : len(knots) - 2] = restricted @ peaks
    return knots, span, coefficients[:2], coefficients[2:]


def in_harrells_terms(knots: Array) -> Array:
    """Each fitted term as a combination of the published ones.

    Returns [1, the number, and then Harrell's terms; fitted term].
    """
    knots, span, (intercept, slope), cubic = basis(knots)
    term_count = cubic.shape[1]
    made_of = np.zeros((2 + term_count, term_count))
    made_of[0] = intercept - slope * knots[0] / span
    made_of[1] = slope / span
    # A restricted sum of cubes is fixed by its weights on all but the last two.
    made_of[2 : len(knots)] = cubic[:-2] / span
    return made_of


def _linear_beyond_last_knot(positions: Array) -> Array:
    """The curves 1, x and Harrell's terms, for knots at `positions` from 0 to 1.

    Returns [1, x, and then the cube past each knot; curve].
    """
    earlier_knots = positions[:-2]
    last_but_one = positions[-2]
    last_interval = 1 - last_but_one
    curves = np.eye(2 + len(positions), len(positions))
    curves[-2, 2:] = (earlier_knots - 1) / last_interval
    curves[-1, 2:] = (last_but_one - earlier_knots) / last_interval
    return curves
