"""Choosing l1 by five-fold cross-validation within each replicate's training rows.

Each fold's fit walks down a path of strengths, from the least that zeroes every weight, starting
each from the last. A replicate stops once its held-out loss has risen twice, and takes the best.
A term that few patients of some fold hold takes no part in the choice.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedcohort_core.arrays import Array, Arrays, unknown
from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.plan import TUNING_ROUNDS
from fedcohort_core.protocol.request import Request
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import FOLDS
from fedcohort_core.study.encoding import Scaling
from fedcohort_strategies.dense.steps import TrainingSet
from fedcohort_strategies.regression import gram, logistic
from fedcohort_strategies.regression.bfgs import Search
from fedcohort_strategies.regression.requests import Gradient, Gram

PATH = np.geomspace(1, 1e-3, 16)
_PATIENCE = 2
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Path(Search):
    """
    rows: of the saved model. strongest, level: [replicate], the path's start and the place on it.
    losses: [replicate, level], held out; infinite where not reached.
    """

    rows: float = 1
    strongest: Array = unknown()
    level: Array = unknown()
    losses: Array = unknown()


class L1Path(Method[Path]):
    def initial(self, whole: Search, scaling: Scaling) -> Path:
        """whole: the start of the replicates' own fits."""
        divisible = logistic.parameters_of(self.study, scaling.divisible[self.stage.replicates])
        replicates, free = len(whole.free), (whole.free & divisible).repeat(FOLDS, axis=0)
        path = Path(free, whole.slope, np.zeros(len(free)), whole.l2, _TOLERANCE, whole.gram)
        losses = np.full((replicates, len(PATH)), np.inf)
        return replace(
            path, rows=float(scaling.rows[0]), level=np.zeros(replicates, int), losses=losses
        )

    def ask(self, state: Path) -> Request | None:
        if not state.gram.size:
            return Gram(stage=self.stage.name)
        if state.round == TUNING_ROUNDS or (state.level == len(PATH)).all():
            return None
        return Gradient(stage=self.stage.name, round=state.round, weights=state.trial)

    def tell(self, state: Path, answer: Arrays) -> Path:
        if "gram" in answer:
            return replace(state, gram=gram.from_total(answer["gram"], state.rows))
        first, moving, state = not state.round, state.moving, state.heard(answer)
        if first:
            pull = (state.gradient * state.slope).reshape(len(state.level), FOLDS, -1)
            strongest = np.abs(pull.sum(axis=1)).max(axis=1) / (FOLDS - 1)
            return self._onward(replace(state, strongest=strongest), np.ones(len(strongest), bool))
        # A replicate none of whose folds moved has just been scored at its level's solution.
        scored = ~moving.reshape(-1, FOLDS).any(axis=1) & (state.level < len(PATH))
        losses, level = state.losses.copy(), state.level + scored
        losses[scored, state.level[scored]] = answer["holdout"].reshape(-1, FOLDS).sum(1)[scored]
        level[scored & (state.level - losses.argmin(axis=1) >= _PATIENCE)] = len(PATH)
        state = replace(state, losses=losses, level=level)
        return self._onward(state, scored & (level < len(PATH)), moving)

    def answer(self, request: Request, site: Site) -> Arrays:
        if isinstance(request, Gram):
            return {"gram": gram.own_part(site)}
        assert isinstance(request, Gradient)
        members = [
            TrainingSet(r, fold) for r in self.stage.replicates for fold in range(1, FOLDS + 1)
        ]
        return logistic.derivatives(site, site.counts(self.stage.model), members, request.weights)

    def chosen(self, state: Path) -> Array:
        """[replicate]"""
        best: Array = state.losses.argmin(axis=1)
        shares: Array = PATH[best]
        return state.strongest * shares

    def _onward(self, state: Path, starting: Array, moving: Array | bool = False) -> Path:
        """Step the folds that are moving, and those of replicates that start a level."""
        strength = state.strongest * PATH[np.minimum(state.level, len(PATH) - 1)]
        l1 = (strength * (FOLDS - 1) / FOLDS).repeat(FOLDS)
        return replace(state, l1=l1).stepped(starting.repeat(FOLDS) | moving)
