"""Calibration slope and intercept, by Newton's method on sums over test rows.

The slope is b in logit P(outcome) = a + b * score. The intercept is c in c + score, which tells
whether risks are too high or too low on the whole (Van Calster et al., 2019). A line is
[output, (a, b, c)], with a and b on the standardised score.
"""

import numpy as np

from fedcohort_core.arrays import Array, Arrays
from fedcohort_strategies.outcomes.classes.loss import log_odds, risk

_TOLERANCE = 1e-4
_MAX_STEP = 3.0


def initial(tallies: Arrays) -> Array:
    share = (tallies["positives"] + 0.5) / (tallies["rows"] + 1)
    return np.column_stack([log_odds(share), np.zeros((len(share), 2))])


def derivatives(scores: Array, truth: Array, centre: float, spread: float, line: Array) -> Array:
    """For one output: the gradient in a, b and c; then the information in aa, ab, bb and cc."""
    z = (scores - centre) / spread
    risks = risk(np.stack([line[0] + line[1] * z, line[2] + scores])[..., None])[..., 0]
    (sloped, shifted), (weight, own) = risks - truth, risks * (1 - risks)
    return np.array(
        [
            sloped.sum(),
            sloped @ z,
            shifted.sum(),
            weight.sum(),
            weight @ z,
            weight @ z**2,
            own.sum(),
        ]
    )


def step(sums: Array) -> Array:
    """sums: [output, 7]. Returns the change to the line; NaN where it is undetermined."""
    ga, gb, gc, aa, ab, bb, cc = sums.T
    determinant = _positive(aa * bb - ab**2)
    change = [(ab * gb - bb * ga) / determinant, (ab * ga - aa * gb) / determinant]
    return np.column_stack([*change, -gc / _positive(cc)]).clip(-_MAX_STEP, _MAX_STEP)


def settled(sums: Array) -> bool:
    return not (np.abs(step(sums)) > _TOLERANCE).any()


def moved(line: Array, sums: Array) -> Array:
    return np.asarray(line + np.nan_to_num(step(sums)))


def results(line: Array, sums: Array, spread: Array) -> Arrays:
    """line: after its last move. NaN where the fit didn't settle, as under separation."""
    aa, ab, bb, cc = sums.T[3:]
    steady = np.abs(step(sums)) <= 100 * _TOLERANCE
    return {
        "slope": np.where(steady[:, 1], line[:, 1] / spread, np.nan),
        "slope_variance": aa / _positive(aa * bb - ab**2) / spread**2,
        "intercept": np.where(steady[:, 2], line[:, 2], np.nan),
        "intercept_variance": 1 / _positive(cc),
    }


def _positive(values: Array) -> Array:
    return np.where(values > 1e-6, values, np.nan)
