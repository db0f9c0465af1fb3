"""A logistic fit with every feature, about which subsets of the features can be scored."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.protocol import stages
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method, Releases
from fedcohort_core.protocol.request import Request
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST, generator
from fedcohort_core.study.study import Study
from fedcohort_strategies.dense.network import linear_network
from fedcohort_strategies.dense.settings import training_of
from fedcohort_strategies.dense.steps import TrainingSet
from fedcohort_strategies.regression import derivatives, gram, newton
from fedcohort_strategies.regression.bfgs import Search
from fedcohort_strategies.regression.requests import Gradient, Gram
from fedcohort_strategies.selection import bee_colony, particle_swarm
from fedcohort_strategies.selection.subsets import Quadratic

SEARCHES = {"bee_colony": bee_colony.search, "particle_swarm": particle_swarm.search}
_RIDGE = 1.0
_TOLERANCE = 1e-6
_MOST_ROUNDS = 100


@dataclass(frozen=True)
class FullFit(Search):
    """The search for a chunk's fits with every feature. rows: those of the saved model."""

    rows: float = 1


class Screened(NamedTuple):
    """The features chosen so far, [replicate, feature], and the matrix that chunks start from."""

    chosen: Array
    gram: Array


class Screening(Method[FullFit]):
    """Fits a chunk of replicates on every feature, and searches for each one's best subset."""

    kind = "screening"
    activity = "Selecting features for {model}"
    fits_model = True

    def releases(self) -> Releases:
        if self.stage.replicates.start:
            return {Gradient: _MOST_ROUNDS}
        return {Gram: 1, Gradient: _MOST_ROUNDS}

    def start(self, history: History) -> FullFit:
        scaling = history.scaling
        earlier = history.find(Screened, self.stage.model)
        free = derivatives.parameters_of(self.study, scaling.factor[self.stage.replicates] > 0)
        return FullFit(
            free=free,
            slope=linear_network(self.study).slopes,
            l1=np.zeros(len(free)),
            l2=_RIDGE,
            tolerance=_TOLERANCE,
            gram=earlier.gram if earlier else np.empty(0),
            rows=float(scaling.rows[0]),
        )

    def ask(self, state: FullFit) -> Request | None:
        if not state.gram.size:
            return Gram(stage=self.stage.name)
        if state.round == _MOST_ROUNDS or not state.moving.any():
            return None
        return Gradient(stage=self.stage.name, round=state.round, weights=state.trial)

    def tell(self, state: FullFit, answer: Arrays) -> FullFit:
        if "gram" in answer:
            return replace(state, gram=gram.from_total(answer["gram"], state.rows))
        return state.heard(answer, self.study.outcome.loss).stepped(state.moving)

    def answer(self, request: Request, site: Site) -> Arrays:
        if isinstance(request, Gram):
            return {"gram": gram.site_part(site)}
        assert isinstance(request, Gradient)
        members = [TrainingSet(replicate) for replicate in self.stage.replicates]
        return derivatives.loss_and_gradient(site, site.roles != TEST, members, request.weights)

    def conclude(self, state: FullFit, history: History) -> None:
        study = self.study
        model = self.stage.model
        earlier = history.find(Screened, model)
        chosen = list(earlier.chosen) if earlier else []
        search = SEARCHES[training_of(study, model).select]
        for member, replicate in enumerate(self.stage.replicates):
            objective = Quadratic(
                study,
                weights=state.weights[member],
                curvature=state.curvature[member],
                loss=float(state.loss[member]),
                classes=history.scaling.classes[replicate],
            )
            draw = generator(b"", study.validation.seed, "selection", model, replicate)
            chosen.append(search(objective, draw))
        history.put(Screened(np.array(chosen), state.gram), model)


def screenings(study: Study, model: str) -> list[Screening]:
    """The screenings of all the study's replicates, each of a size whose curvatures fit."""
    chunk_size = newton.CURVATURE_VALUES // linear_network(study).size ** 2
    chunks = stages.in_chunks(range(study.replicates), chunk_size)
    return [Screening(study, model, chunk) for chunk in chunks]
