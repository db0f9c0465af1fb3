"""Calibration slope and intercept, by Newton's method on sums over test rows.

The slope is b in logit P(outcome) = a + b * score. The intercept is c in c + score, which tells
whether risks are too high or too low on the whole (Van Calster et al., 2019). A line is
[output, (a, b, c)], with a and b on the standardised score.
"""

from typing import NamedTuple

import numpy as np

from fedcohort_core.arrays import Array, Arrays
from fedcohort_strategies.outcomes.classes.loss import log_odds, risk

_TOLERANCE = 1e-4
_MAX_STEP = 3.0


class _Derivatives(NamedTuple):
    """The log-loss's first and second derivatives in a, b and c, in the order they are sent."""

    gradient_a: Array
    gradient_b: Array
    gradient_c: Array
    information_aa: Array
    information_ab: Array
    information_bb: Array
    information_cc: Array

    @property
    def determinant(self) -> Array:
        """The determinant of the information in a and b; NaN where that is singular."""
        return _positive(self.information_aa * self.information_bb - self.information_ab**2)


def initial(tallies: Arrays) -> Array:
    """The line from which the fit starts: a at the log-odds of an event, and b and c at zero."""
    prevalence = (tallies["positives"] + 0.5) / (tallies["rows"] + 1)
    return np.column_stack([log_odds(prevalence), np.zeros((len(prevalence), 2))])


def derivatives(scores: Array, truth: Array, centre: float, spread: float, line: Array) -> Array:
    """The seven sums over one output's rows that a Newton step from its `line` needs."""
    a, b, c = line
    standardised = (scores - centre) / spread
    logits = np.stack([a + b * standardised, c + scores])
    risks = risk(logits[..., None])[..., 0]
    slope_residuals, intercept_residuals = risks - truth
    slope_variances, intercept_variances = risks * (1 - risks)
    sums = _Derivatives(
        gradient_a=slope_residuals.sum(),
        gradient_b=slope_residuals @ standardised,
        gradient_c=intercept_residuals.sum(),
        information_aa=slope_variances.sum(),
        information_ab=slope_variances @ standardised,
        information_bb=slope_variances @ standardised**2,
        information_cc=intercept_variances.sum(),
    )
    return np.array(sums)


def step(sums: Array) -> Array:
    """Newton's change to the line; NaN where it is undetermined.

    sums: [output, 7], the `derivatives` of all rows.
    """
    total = _Derivatives(*sums.T)
    # Cramer's rule, for the two equations in a and b.
    numerator_a = total.information_ab * total.gradient_b - total.information_bb * total.gradient_a
    numerator_b = total.information_ab * total.gradient_a - total.information_aa * total.gradient_b
    determinant = total.determinant
    change_a = numerator_a / determinant
    change_b = numerator_b / determinant
    change_c = -total.gradient_c / _positive(total.information_cc)
    return np.column_stack([change_a, change_b, change_c]).clip(-_MAX_STEP, _MAX_STEP)


def settled(sums: Array) -> bool:
    """Whether every step that can be taken is too small to matter."""
    return not (np.abs(step(sums)) > _TOLERANCE).any()


def moved(line: Array, sums: Array) -> Array:
    """The line after one step. What is undetermined stays where it is."""
    return np.asarray(line + np.nan_to_num(step(sums)))


def results(line: Array, sums: Array, spread: Array) -> Arrays:
    """Each output's slope and intercept on the score's own scale, with their variances.

    They are NaN where the fit didn't settle, as under separation. line: after its last move.
    """
    total = _Derivatives(*sums.T)
    _, b, c = line.T
    is_steady = np.abs(step(sums)) <= 100 * _TOLERANCE
    _, b_is_steady, c_is_steady = is_steady.T
    return {
        "slope": np.where(b_is_steady, b / spread, np.nan),
        "slope_variance": total.information_aa / total.determinant / spread**2,
        "intercept": np.where(c_is_steady, c, np.nan),
        "intercept_variance": 1 / _positive(total.information_cc),
    }


def _positive(values: Array) -> Array:
    return np.where(values > 1e-6, values, np.nan)
