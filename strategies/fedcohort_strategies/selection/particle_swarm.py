"""Binary particle swarm optimisation (Kennedy and Eberhart, 1997).

v <- w v + 2 r1 (own best - x) + 2 r2 (swarm's best - x); a feature is on with chance sigmoid(v).
"""

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_strategies.selection.subsets import Objective, budget

PARTICLES = 20
_MAX_VELOCITY = 6.0


def search(objective: Objective, draw: np.random.Generator) -> Array:
    """Search for the subset of features with the lowest objective. Returns [feature] flags."""
    shape = PARTICLES, objective.features
    subsets = draw.random(shape) < 0.5
    velocity = np.zeros(shape)
    particle_best = subsets.copy()
    best_values = objective(subsets)
    iterations = budget(objective.features) // PARTICLES - 1
    for inertia in np.linspace(1.0, 0.9, iterations):
        position = subsets.astype(float)
        swarm_best = particle_best[best_values.argmin()]
        cognitive_pull = draw.random(shape) * (particle_best - position)
        social_pull = draw.random(shape) * (swarm_best - position)
        velocity = inertia * velocity + 2 * (cognitive_pull + social_pull)
        velocity = velocity.clip(-_MAX_VELOCITY, _MAX_VELOCITY)
        chance_on = 1 / (1 + np.exp(-velocity))
        subsets = draw.random(shape) < chance_on
        values = objective(subsets)
        is_no_worse = values <= best_values
        particle_best[is_no_worse] = subsets[is_no_worse]
        best_values = np.minimum(values, best_values)
    return objective.best()
