"""Many penalised regressions at once, from their losses and gradients alone.

Each member minimises loss + l2/2 |w|^2 + l1 |w|_1 by BFGS (Nocedal and Wright, 2006, chapters 6
and 18). With g the gradient of the smooth part, s a step and y the change in g over it:

    s = argmin g's + s'Bs/2 + l1 |w + s|_1,    B <- B + yy'/(s'y) - Bss'B/(s'Bs),

with Powell's damping, and a limit on the step that shrinks whenever the objective fails to fall.
The last step is taken whole, so the LASSO's zeros are exact (Lee, Sun and Saunders, 2014).
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedcohort_core.arrays import Array, Arrays, unknown
from fedcohort_core.study.outcome import Loss
from fedcohort_strategies.regression import lasso
from fedcohort_strategies.regression.derivatives import floored

# Below this the fixed point of secure sums, 2^-32 a site, starts to show.
_GRADIENT_TOLERANCE = 1e-8
_FIRST_RADIUS, _MAX_RADIUS = 4.0, 64.0


@dataclass(frozen=True)
class Search:
    """
    free: [member, parameter], false for a term left out. slope: [parameter], false for intercepts.
    l1, loss (smooth part), radius: [member]. round: gradients received.
    gram: [input, input], the Hessian of an average row at risk 1/2; empty until known.
    weights, gradient, step: [member, parameter]. A member whose step is zero has converged.
    curvature: [member, parameter, parameter].
    """

    free: Array
    slope: Array
    l1: Array
    l2: float
    tolerance: float
    gram: Array
    round: int = 0
    weights: Array = unknown()
    gradient: Array = unknown()
    step: Array = unknown()
    loss: Array = unknown()
    radius: Array = unknown()
    curvature: Array = unknown()

    @property
    def trial(self) -> Array:
        """Where the next gradient is wanted."""
        return self.weights + self.step if self.round else np.zeros(self.free.shape)

    @property
    def moving(self) -> Array:
        """[member]"""
        return np.asarray(self.step.any(axis=1)) if self.round else np.ones(len(self.free), bool)

    def heard(self, answer: Arrays, loss: Loss) -> Self:
        """After the loss and gradient at `trial`, but with no next step yet."""
        moved = self._advance(answer) if self.round else self._begin(answer, loss)
        return replace(moved, round=self.round + 1)

    def stepped(self, members: Array) -> Self:
        """With the next step of `members`, [member] flags. The others stay where they are."""
        weights, step = self.weights.copy(), np.zeros(self.weights.shape)
        curvature, gradient = self.curvature[members], self.gradient[members]
        # Under separation the curvature vanishes along some direction, and must stay invertible.
        diagonal = np.arange(len(self.slope))
        curvature[:, diagonal, diagonal] += 1e-12 * (1 + curvature.max(axis=(1, 2)))[:, None]
        penalty = self.l1[members, None] * self.slope
        full = lasso.step(curvature, gradient, weights[members], penalty)
        length = np.abs(full).max(axis=1, initial=0)
        slack = np.abs(curvature @ full[..., None]).max(axis=(1, 2), initial=0)
        going = (length > self.tolerance) & (slack > _GRADIENT_TOLERANCE)
        scale = np.minimum(1, self.radius[members] / np.maximum(length, self.tolerance))
        step[members] = full * (going * scale)[:, None]
        weights[members] += full * (~going & (length < 1e-3))[:, None]
        return replace(self, weights=weights, step=step)

    def _begin(self, answer: Arrays, loss: Loss) -> Self:
        """Move to the fit of the intercepts alone.

        Inputs are centred, so the slopes have the same gradient there as at zero.
        """
        gradient = answer["gradient"] * self.free
        intercepts = ~self.slope
        null_fit = loss.null_fit(answer["loss"], gradient[:, intercepts])
        weights = np.zeros(gradient.shape)
        weights[:, intercepts] = null_fit.intercepts
        gradient[:, intercepts] = null_fit.gradient
        return replace(
            self,
            weights=weights,
            gradient=gradient,
            step=np.zeros(gradient.shape),
            loss=null_fit.loss,
            radius=np.full(len(gradient), _FIRST_RADIUS),
            curvature=self._first_curvature(null_fit.curvature),
        )

    def _first_curvature(self, of_scores: Array) -> Array:
        """The Hessian if every row had the same curvature. of_scores: as in `NullFit`."""
        curvature: Array = np.kron(of_scores, floored(self.gram, 1e-7)[None])
        curvature *= self.free[:, :, None] & self.free[:, None, :]
        diagonal = np.arange(len(self.slope))
        curvature[:, diagonal, diagonal] += np.where(self.free, self.l2 * self.slope, 1)
        return curvature

    def _advance(self, answer: Arrays) -> Self:
        trial, ridge = self.trial, self.l2 * self.slope
        loss = answer["loss"] + (ridge * trial**2).sum(axis=1) / 2
        gradient = answer["gradient"] * self.free + ridge * trial
        rise = loss - self.loss + self.l1 * ((np.abs(trial) - np.abs(self.weights)) @ self.slope)
        # Near the minimum the fall in loss is smaller than the rounding of its sum.
        better = self.moving & (rise <= 1e-7 + 1e-12 * self.loss)
        shrunk = np.where(self.moving, np.abs(self.step).max(axis=1) / 2, self.radius)
        return replace(
            self,
            weights=np.where(better[:, None], trial, self.weights),
            gradient=np.where(better[:, None], gradient, self.gradient),
            loss=np.where(better, loss, self.loss),
            radius=np.where(better, np.minimum(2 * self.radius, _MAX_RADIUS), shrunk),
            curvature=self._updated(gradient - self.gradient),
        )

    def _updated(self, change: Array) -> Array:
        """The curvature that explains each member's change of gradient over its step."""
        curvature = self.curvature.copy()
        for member in np.flatnonzero(self.moving):
            matrix, s, y = curvature[member], self.step[member], change[member]
            expected = matrix @ s
            predicted, found = s @ expected, s @ y
            if not predicted > 0:
                continue
            if self.round == 1:
                # Risks spread out as the fit improves, which flattens the loss in every direction.
                ratio = np.clip(found / predicted, 0.2, 5)
                matrix *= ratio
                expected, predicted = expected * ratio, predicted * ratio
            if found < 0.2 * predicted:
                share = 0.8 * predicted / (predicted - found)
                y, found = share * y + (1 - share) * expected, 0.2 * predicted
            matrix += np.outer(y, y / found) - np.outer(expected, expected / predicted)
        return curvature
