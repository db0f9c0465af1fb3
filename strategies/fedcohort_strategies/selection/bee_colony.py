"""The modified artificial bee colony (Panniem and Puphasuk, 2018; Yaqoob et al., 2022).

A food source is a point x in the unit cube, and has the features where x > 1/2. Sources start in
separate slices of each axis. With phi uniform on (-1, 1), a bee tries one coordinate d at

    v_d = best_d + phi (x_d - partner_d),

and keeps it if it is no worse. Employed bees try every source, and onlookers sources drawn by
fitness 1 / (1 + f). A source that stops improving flies, as a firefly, towards a better one.
"""

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_strategies.selection.subsets import Objective, budget

SOURCES = 20
_CYCLES_A_FEATURE = 15


def search(objective: Objective, draw: np.random.Generator) -> Array:
    """[feature]: the best subset found."""
    features, everyone = objective.features, np.arange(SOURCES)
    slices = draw.permuted(np.tile(everyone[:, None], features), axis=0)
    x = (slices + draw.random(slices.shape)) / SOURCES
    value, trials = objective(x > 0.5), np.zeros(SOURCES, dtype=int)

    def forage(sources: Array) -> None:
        axis, partner = (
            draw.integers(features, size=SOURCES),
            sources + draw.integers(1, SOURCES, SOURCES),
        )
        reach = draw.uniform(-1, 1, SOURCES) * (x[sources, axis] - x[partner % SOURCES, axis])
        tried = x[sources]
        tried[everyone, axis] = np.clip(x[value.argmin(), axis] + reach, 0, 1)
        for source, point, found in zip(sources, tried, objective(tried > 0.5), strict=True):
            trials[source] = 0 if found < value[source] else trials[source] + 1
            if found <= value[source]:
                x[source], value[source] = point, found

    for _ in range(_CYCLES_A_FEATURE * min(features, 200)):
        if len(objective.known) >= budget(features):
            break
        forage(everyone)
        fitness = 1 / (1 + value)
        forage(draw.choice(SOURCES, SOURCES, p=fitness / fitness.sum()))
        if trials[twin := trials.argmax()] > features:
            pull = x[draw.choice(np.flatnonzero(value <= value[twin]))] - x[twin]
            flight = np.exp(-np.mean(pull**2)) * pull + draw.random(features) - 0.5
            x[twin], trials[twin] = np.clip(x[twin] + flight, 0, 1), 0
            value[twin] = objective(x[[twin]] > 0.5)[0]
    return objective.best()
