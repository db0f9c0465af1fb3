"""Restricted cubic splines: the basis that is fitted, and Harrell's, which is published.

Harrell's term j, for knots t_1 to t_k (Regression Modeling Strategies, section 2.4.5), is

    [(x - t_j)+^3 - (x - t_{k-1})+^3 (t_k - t_j) / (t_k - t_{k-1})
                  + (x - t_k)+^3 (t_{k-1} - t_j) / (t_k - t_{k-1})] / (t_k - t_1)^2.
"""

import numpy as np

from fedcohort_core.arrays import Array


def terms(column: Array, knots: Array) -> Array:
    """column: [row, 1]. Returns [row, term], the non-linear terms that are fitted."""
    knots, unit, linear, cubic = basis(knots)
    beyond = (column - knots) / unit
    return np.asarray(linear[0] + beyond[:, :1] * linear[1] + np.maximum(beyond, 0) ** 3 @ cubic)


def basis(knots: Array) -> tuple[Array, float, Array, Array]:
    """The non-linear terms of a restricted cubic spline, in the number's own units.

    Returns the distinct knots, their span, and how the terms are made of a value's distances past
    them in spans: [1 or the first distance, term], and [cube of a positive distance, term].

    Each term is zero at every knot but one inner knot. The usual truncated cubes span the same
    curves, but are so nearly collinear that a rounded Hessian cannot tell them apart.
    """
    terms, knots = len(knots) - 2, np.unique(knots)
    span, mix = float(knots[-1] - knots[0]) or 1.0, np.zeros((2 + len(knots), terms))
    if len(knots) > 2:
        at, restricted = (knots - knots[0]) / span, np.eye(2 + len(knots), len(knots))
        restricted[-2:, 2:] = np.stack([at[:-2] - 1, at[-2] - at[:-2]]) / (1 - at[-2])
        powers = np.column_stack([np.ones_like(at), at, np.maximum(at[:, None] - at, 0) ** 3])
        peaks = np.linalg.inv(powers @ restricted)[:, 1:-1] * np.diff(knots).min()
        mix[:, : len(knots) - 2] = restricted @ peaks
    return knots, span, mix[:2], mix[2:]


def in_harrells_terms(knots: Array) -> Array:
    """[1, the number, and then Harrell's terms; fitted term]: what each fitted term is made of."""
    knots, span, linear, cubic = basis(knots)
    # A restricted sum of cubes is fixed by its weights on all but the last two.
    made_of = np.zeros((2 + cubic.shape[1], cubic.shape[1]))
    made_of[0] = linear[0] - linear[1] * knots[0] / span
    made_of[1] = linear[1] / span
    made_of[2 : len(knots)] = cubic[:-2] / span
    return made_of
