"""Choosing l1 by five-fold cross-validation within each replicate's training rows.

Each fold's fit walks down a path of strengths, from the least that zeroes every weight, starting
each from the last. A replicate stops once its held-out loss has risen twice, and takes the best.
A term that few patients of some fold hold takes no part in the choice.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fedcohort_core.arrays import Array, Arrays, unknown
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method, Releases
from fedcohort_core.protocol.request import Request
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import FOLDS
from fedcohort_strategies.dense import balance
from fedcohort_strategies.dense.network import linear_network
from fedcohort_strategies.dense.settings import training_of
from fedcohort_strategies.dense.steps import TrainingSet
from fedcohort_strategies.regression import derivatives, gram
from fedcohort_strategies.regression.bfgs import Search
from fedcohort_strategies.regression.requests import Gradient, Gram

PATH = np.geomspace(1, 1e-3, 16)
_PATIENCE = 2
_MOST_ROUNDS = 400
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Path(Search):
    """The search of every fold of every replicate, and each replicate's place on the path.

    rows: the training rows of the saved model.
    strongest: [replicate], the penalty at which the path starts.
    level: [replicate], an index into `PATH`, or its length once the replicate has stopped.
    losses: [replicate, level], held out; infinite where not reached.
    """

    rows: float = 1
    strongest: Array = unknown()
    level: Array = unknown()
    losses: Array = unknown()


class ChosenL1(NamedTuple):
    """The penalty of each replicate of the chunk that is about to be fitted."""

    strengths: Array


class L1Path(Method[Path]):
    """Chooses the LASSO's penalty for each replicate of a chunk."""

    kind = "tuning"
    activity = "Choosing l1 for {model}"
    fits_model = True

    def releases(self) -> Releases:
        if self.stage.replicates.start:
            return {Gradient: _MOST_ROUNDS}
        return {Gram: 1, Gradient: _MOST_ROUNDS}

    def start(self, history: History) -> Path:
        model = self.stage.model
        replicates = self.stage.replicates
        scaling = history.scaling_of(model)
        usable = (scaling.factor[replicates] > 0) & scaling.divisible[replicates]
        free = derivatives.parameters_of(self.study, usable).repeat(FOLDS, axis=0)
        return Path(
            free=free,
            slope=linear_network(self.study).slopes,
            l1=np.zeros(len(free)),
            l2=training_of(self.study, model).l2 or 0,
            tolerance=_TOLERANCE,
            gram=gram.known(history, model),
            rows=float(scaling.rows[0]),
            level=np.zeros(len(replicates), int),
            losses=np.full((len(replicates), len(PATH)), np.inf),
        )

    def ask(self, state: Path) -> Request | None:
        if not state.gram.size:
            return Gram(stage=self.stage.name)
        if state.round == _MOST_ROUNDS or (state.level == len(PATH)).all():
            return None
        return Gradient(stage=self.stage.name, round=state.round, weights=state.trial)

    def tell(self, state: Path, answer: Arrays) -> Path:
        if "gram" in answer:
            return replace(state, gram=gram.from_total(answer["gram"], state.rows))
        is_first_gradient = not state.round
        was_moving = state.moving
        state = state.heard(answer, self.study.outcome.loss)
        if is_first_gradient:
            by_fold: Array = (state.gradient * state.slope).reshape(len(state.level), FOLDS, -1)
            # Each row is in the training rows of all folds but one.
            strongest = np.abs(by_fold.sum(axis=1)).max(axis=1) / (FOLDS - 1)
            return self._onward(replace(state, strongest=strongest), np.ones(len(strongest), bool))
        # A replicate none of whose folds moved has just been scored at its level's solution.
        is_scored = ~was_moving.reshape(-1, FOLDS).any(axis=1) & (state.level < len(PATH))
        holdout_loss: Array = answer["holdout"].reshape(-1, FOLDS).sum(axis=1)
        losses = state.losses.copy()
        losses[is_scored, state.level[is_scored]] = holdout_loss[is_scored]
        level = state.level + is_scored
        levels_past_best = state.level - losses.argmin(axis=1)
        level[is_scored & (levels_past_best >= _PATIENCE)] = len(PATH)
        state = replace(state, losses=losses, level=level)
        return self._onward(state, is_scored & (level < len(PATH)), was_moving)

    def answer(self, request: Request, site: Site) -> Arrays:
        if isinstance(request, Gram):
            return {"gram": gram.site_part(site)}
        assert isinstance(request, Gradient)
        counts = balance.row_counts(
            site, self.stage.model, training_of(self.study, self.stage.model)
        )
        members = [
            TrainingSet(replicate, fold)
            for replicate in self.stage.replicates
            for fold in range(1, FOLDS + 1)
        ]
        return derivatives.loss_and_gradient(site, counts, members, request.weights)

    def conclude(self, state: Path, history: History) -> None:
        best_level: Array = state.losses.argmin(axis=1)
        shares: Array = PATH[best_level]
        history.put(ChosenL1(state.strongest * shares), self.stage.model)
        history.put(gram.KnownGram(state.gram), self.stage.model)

    def _onward(self, state: Path, starting: Array, moving: Array | bool = False) -> Path:
        """Step the folds that are moving, and those of replicates that start a level."""
        strength = state.strongest * PATH[np.minimum(state.level, len(PATH) - 1)]
        l1 = (strength * (FOLDS - 1) / FOLDS).repeat(FOLDS)
        return replace(state, l1=l1).stepped(starting.repeat(FOLDS) | moving)
