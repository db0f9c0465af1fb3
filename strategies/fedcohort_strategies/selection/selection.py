"""Feature selection in each replicate, on its training rows.

By default the coordinator searches, scoring subsets about the federation's `screening` fit. With
search = "site", each site searches on its own rows, as in Yaqoob et al. (2022), and a feature is
kept if sites with half of the voting rows chose it. A site with fewer than five training rows in
its second commonest class abstains.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedcohort_core.arrays import Array, Arrays, unknown
from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.request import Request
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import FOLDS, TEST, generator
from fedcohort_core.study.encoding import Scaling
from fedcohort_strategies.regression.requests import Selected, Vote
from fedcohort_strategies.selection import bee_colony, particle_swarm
from fedcohort_strategies.selection.screening import FullFit
from fedcohort_strategies.selection.subsets import Discriminant, Quadratic

SEARCHES = {"bee_colony": bee_colony.search, "particle_swarm": particle_swarm.search}
_MOST_ROWS = 2_000


@dataclass(frozen=True)
class Ballot:
    """available, chosen: [replicate, feature]; available if some term of it is not left out."""

    available: Array
    chosen: Array = unknown()
    told: bool = False


class Selection(Method[Ballot]):
    def initial(self, factor: Array) -> Ballot:
        return Ballot((factor > 0) @ self.study.encoding.uses.T)

    def searched(self, fit: FullFit, replicates: range, scaling: Scaling) -> Array:
        """[replicate, feature]: the best subset that the search finds about each fit."""
        study, model, chosen = self.study, self.stage.model, []
        for member, replicate in enumerate(replicates):
            about = fit.weights[member], fit.curvature[member], float(fit.loss[member])
            objective = Quadratic(study, *about, scaling.classes[replicate])
            draw = generator(b"", study.validation.seed, "selection", model, replicate)
            chosen.append(SEARCHES[study.models[model].select](objective, draw))
        return np.array(chosen)

    def terms(self, state: Ballot) -> Array:
        """[replicate, term]: those whose features were all chosen."""
        return np.asarray(~(~state.chosen @ self.study.encoding.uses))

    def ask(self, state: Ballot) -> Request | None:
        if not state.chosen.size:
            return Vote(stage=self.stage.name)
        return None if state.told else Selected(stage=self.stage.name, terms=self.terms(state))

    def tell(self, state: Ballot, answer: Arrays) -> Ballot:
        if not answer:
            return replace(state, told=True)
        votes = np.where(state.available, answer["votes"], -1)
        needed = np.minimum(answer["voters"] / 2, votes.max(axis=1))
        return replace(state, chosen=state.available & (votes >= needed[:, None]))

    def answer(self, request: Request, site: Site) -> Arrays:
        model, uses = self.stage.model, self.study.encoding.uses
        if isinstance(request, Selected):
            site.select(model, request.terms)
            return {}
        votes, voters = np.zeros((len(site.roles), len(uses))), np.zeros(len(site.roles))
        for replicate, role in enumerate(site.roles):
            draw = generator(site.secret, self.study.validation.seed, "selection", model, replicate)
            training = np.flatnonzero(role != TEST)
            rows = np.sort(draw.permutation(training)[:_MOST_ROWS])
            outcome = site.rows.outcome[rows]
            if np.sort(np.bincount(outcome, minlength=2))[-2] >= FOLDS and np.ptp(role[rows]):
                inputs, classes = site.inputs(replicate, rows), site.scaling.classes[replicate]
                objective = Discriminant(inputs, outcome, role[rows], uses, classes)
                voters[replicate] = len(training)
                votes[replicate] = SEARCHES[self.study.models[model].select](objective, draw) * len(
                    training
                )
        return {"votes": votes, "voters": voters}
