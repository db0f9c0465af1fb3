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
    """Search for the subset of features with the lowest objective. Returns [feature] flags."""
    colony = _Colony(objective, draw)
    for _ in range(_CYCLES_A_FEATURE * min(objective.features, 200)):
        if len(objective.known) >= budget(objective.features):
            break
        colony.send_employed_bees()
        colony.send_onlookers()
        colony.send_scout()
    return objective.best()


class _Colony:
    """The food sources of one search.

    positions: [source, feature]. values: [source], the objective there.
    failures: [source], the tries since each last improved.
    """

    def __init__(self, objective: Objective, draw: np.random.Generator) -> None:
        self._objective = objective
        self._draw = draw
        slices_in_order = np.tile(np.arange(SOURCES)[:, None], objective.features)
        slices = draw.permuted(slices_in_order, axis=0)
        self.positions = (slices + draw.random(slices.shape)) / SOURCES
        self.values = objective(self.positions > 0.5)
        self.failures = np.zeros(SOURCES, dtype=int)

    def send_employed_bees(self) -> None:
        """Try a point near every source."""
        self._forage(np.arange(SOURCES))

    def send_onlookers(self) -> None:
        """Try points near sources that are drawn by their fitness."""
        fitness = 1 / (1 + self.values)
        self._forage(self._draw.choice(SOURCES, SOURCES, p=fitness / fitness.sum()))

    def send_scout(self) -> None:
        """If the most-tried source is exhausted, fly it towards one that is no worse."""
        features = self._objective.features
        source = self.failures.argmax()
        if self.failures[source] <= features:
            return
        brighter = self._draw.choice(np.flatnonzero(self.values <= self.values[source]))
        direction = self.positions[brighter] - self.positions[source]
        attractiveness = np.exp(-np.mean(direction**2))
        flight = attractiveness * direction + self._draw.random(features) - 0.5
        self.positions[source] = np.clip(self.positions[source] + flight, 0, 1)
        self.values[source] = self._objective(self.positions[[source]] > 0.5)[0]
        self.failures[source] = 0

    def _forage(self, sources: Array) -> None:
        """Let each bee change one coordinate of its source. sources: [bee]."""
        coordinates = self._draw.integers(self._objective.features, size=SOURCES)
        partners = (sources + self._draw.integers(1, SOURCES, SOURCES)) % SOURCES
        phi = self._draw.uniform(-1, 1, SOURCES)
        best = self.positions[self.values.argmin(), coordinates]
        difference = self.positions[sources, coordinates] - self.positions[partners, coordinates]
        candidates = self.positions[sources]
        candidates[np.arange(SOURCES), coordinates] = np.clip(best + phi * difference, 0, 1)
        candidate_values = self._objective(candidates > 0.5)
        for source, candidate, value in zip(sources, candidates, candidate_values, strict=True):
            if value < self.values[source]:
                self.failures[source] = 0
            else:
                self.failures[source] += 1
            if value <= self.values[source]:
                self.positions[source] = candidate
                self.values[source] = value
