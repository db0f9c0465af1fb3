"""Binary particle swarm optimisation (Kennedy and Eberhart, 1997).

v <- w v + 2 r1 (own best - x) + 2 r2 (swarm's best - x); a feature is on with chance sigmoid(v).
"""

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_strategies.selection.subsets import Objective, budget

PARTICLES = 20
_FASTEST = 6.0


def search(objective: Objective, draw: np.random.Generator) -> Array:
    """[feature]: the best subset found."""
    shape = PARTICLES, objective.features
    x, velocity = draw.random(shape) < 0.5, np.zeros(shape)
    best, best_value = x.copy(), objective(x)
    for inertia in np.linspace(1.0, 0.9, budget(objective.features) // PARTICLES - 1):
        pulls = np.stack([best, np.broadcast_to(best[best_value.argmin()], shape)]) - x.astype(
            float
        )
        velocity = inertia * velocity + 2 * (draw.random(pulls.shape) * pulls).sum(axis=0)
        velocity = velocity.clip(-_FASTEST, _FASTEST)
        x = draw.random(shape) < 1 / (1 + np.exp(-velocity))
        value = objective(x)
        best[value <= best_value], best_value = (
            x[value <= best_value],
            np.minimum(value, best_value),
        )
    return objective.best()
