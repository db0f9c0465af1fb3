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
_FIRST_RADIUS = 4.0
_MAX_RADIUS = 64.0


@dataclass(frozen=True)
class Search:
    """The state of a quasi-Newton search for every member's minimum.

    free: [member, parameter], false for a term left out.
    slope: [parameter], false for intercepts, which have no penalty.
    l1: [member], the LASSO's penalty.
    tolerance: the length of step below which a member has converged.
    gram: [input, input], the Hessian of an average row at risk 1/2; empty until known.
    round: the gradients received.
    weights, gradient, step: [member, parameter]. A member whose step is zero has converged.
    loss: [member], the smooth part of the objective.
    radius: [member], the furthest that any weight may move in the next step.
    curvature: B, [member, parameter, parameter].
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
        """Whether each member has yet to converge."""
        return np.asarray(self.step.any(axis=1)) if self.round else np.ones(len(self.free), bool)

    def heard(self, answer: Arrays, loss: Loss) -> Self:
        """The search once it has the loss and gradient at `trial`, but no next step yet."""
        moved = self._advance(answer) if self.round else self._begin(answer, loss)
        return replace(moved, round=self.round + 1)

    def stepped(self, members: Array) -> Self:
        """The search with a next step for the flagged members. The others stay where they are."""
        weights = self.weights.copy()
        step = np.zeros(self.weights.shape)
        curvature = self.curvature[members]
        gradient = self.gradient[members]
        # Under separation the curvature vanishes along some direction, and must stay invertible.
        diagonal = np.arange(len(self.slope))
        curvature[:, diagonal, diagonal] += 1e-12 * (1 + curvature.max(axis=(1, 2)))[:, None]
        penalty = self.l1[members, None] * self.slope
        full_step = lasso.step(curvature, gradient, weights[members], penalty)
        length = np.abs(full_step).max(axis=1, initial=0)
        gradient_change = np.abs(curvature @ full_step[..., None]).max(axis=(1, 2), initial=0)
        is_moving = (length > self.tolerance) & (gradient_change > _GRADIENT_TOLERANCE)
        shortening = np.minimum(1, self.radius[members] / np.maximum(length, self.tolerance))
        step[members] = full_step * (is_moving * shortening)[:, None]
        takes_last_step = ~is_moving & (length < 1e-3)
        weights[members] += full_step * takes_last_step[:, None]
        return replace(self, weights=weights, step=step)

    def _begin(self, answer: Arrays, loss: Loss) -> Self:
        """Move to the fit of the intercepts alone.

        Inputs are centred, so the slopes have the same gradient there as at zero.
        """
        gradient = answer["gradient"] * self.free
        is_intercept = ~self.slope
        null_fit = loss.null_fit(answer["loss"], gradient[:, is_intercept])
        weights = np.zeros(gradient.shape)
        weights[:, is_intercept] = null_fit.intercepts
        gradient[:, is_intercept] = null_fit.gradient
        return replace(
            self,
            weights=weights,
            gradient=gradient,
            step=np.zeros(gradient.shape),
            loss=null_fit.loss,
            radius=np.full(len(gradient), _FIRST_RADIUS),
            curvature=self._first_curvature(null_fit.curvature),
        )

    def _first_curvature(self, score_curvature: Array) -> Array:
        """The Hessian if every row had the same curvature. score_curvature: as in `NullFit`."""
        curvature: Array = np.kron(score_curvature, floored(self.gram, 1e-7)[None])
        curvature *= self.free[:, :, None] & self.free[:, None, :]
        diagonal = np.arange(len(self.slope))
        curvature[:, diagonal, diagonal] += np.where(self.free, self.l2 * self.slope, 1)
        return curvature

    def _advance(self, answer: Arrays) -> Self:
        """Move each member to its trial weights if its objective fell, or shrink its radius."""
        trial = self.trial
        ridge = self.l2 * self.slope
        loss = answer["loss"] + (ridge * trial**2).sum(axis=1) / 2
        gradient = answer["gradient"] * self.free + ridge * trial
        l1_norm_change: Array = (np.abs(trial) - np.abs(self.weights)) @ self.slope
        rise = loss - self.loss + self.l1 * l1_norm_change
        # Near the minimum the fall in loss is smaller than the rounding of its sum.
        is_better = self.moving & (rise <= 1e-7 + 1e-12 * self.loss)
        shrunk_radius = np.where(self.moving, np.abs(self.step).max(axis=1) / 2, self.radius)
        return replace(
            self,
            weights=np.where(is_better[:, None], trial, self.weights),
            gradient=np.where(is_better[:, None], gradient, self.gradient),
            loss=np.where(is_better, loss, self.loss),
            radius=np.where(is_better, np.minimum(2 * self.radius, _MAX_RADIUS), shrunk_radius),
            curvature=self._updated(gradient - self.gradient),
        )

    def _updated(self, gradient_change: Array) -> Array:
        """The curvature that explains each member's change of gradient over its step."""
        curvature = self.curvature.copy()
        for member in np.flatnonzero(self.moving):
            matrix = curvature[member]
            step = self.step[member]
            observed_change = gradient_change[member]
            predicted_change = matrix @ step
            predicted_curvature = step @ predicted_change
            observed_curvature = step @ observed_change
            if not predicted_curvature > 0:
                continue
            if self.round == 1:
                # Risks spread out as the fit improves, which flattens the loss in every direction.
                ratio = np.clip(observed_curvature / predicted_curvature, 0.2, 5)
                matrix *= ratio
                predicted_change = predicted_change * ratio
                predicted_curvature = predicted_curvature * ratio
            # Powell's damping keeps the matrix positive definite.
            if observed_curvature < 0.2 * predicted_curvature:
                damping = 0.8 * predicted_curvature / (predicted_curvature - observed_curvature)
                observed_change = damping * observed_change + (1 - damping) * predicted_change
                observed_curvature = 0.2 * predicted_curvature
            update = np.outer(observed_change, observed_change / observed_curvature)
            update -= np.outer(predicted_change, predicted_change / predicted_curvature)
            matrix += update
        return curvature
