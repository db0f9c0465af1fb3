"""Feature selection in each replicate, on its training rows.

By default the coordinator searches, scoring subsets about the federation's `screening` fit. With
search = "site", each site searches on its own rows, as in Yaqoob et al. (2022), and a feature is
kept if sites with half of the voting rows chose it. A site with fewer than five training rows in
its second commonest class abstains.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedcohort_core.arrays import Array, Arrays, unknown
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method, Releases, as_usual
from fedcohort_core.protocol.request import Request
from fedcohort_core.results.results import Results
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import FOLDS, TEST, generator
from fedcohort_strategies.dense.settings import training_of
from fedcohort_strategies.selection.requests import Selected, Vote
from fedcohort_strategies.selection.screening import SEARCHES, Screened
from fedcohort_strategies.selection.subsets import Discriminant

_MOST_ROWS = 2_000


@dataclass(frozen=True)
class Ballot:
    """The features that each replicate could use, and those that were chosen.

    available: [replicate, feature], true if some term of the feature is not left out.
    chosen: [replicate, feature], empty until the sites have voted.
    told: whether the sites have been sent the choice.
    """

    available: Array
    chosen: Array = unknown()
    told: bool = False


class Selection(Method[Ballot]):
    """Settles each replicate's features, by screening or by a vote, and tells the sites."""

    kind = "selection"
    activity = "Selecting features for {model}"
    fits_model = True

    def releases(self) -> Releases:
        if training_of(self.study, self.stage.model).screens:
            return as_usual(Selected)
        return as_usual(Vote, Selected)

    def start(self, history: History) -> Ballot:
        """The features are already chosen, unless the sites are to vote on them."""
        available = (history.scaling.factor > 0) @ self.study.encoding.uses.T
        screened = history.find(Screened, self.stage.model)
        return Ballot(available, screened.chosen & available) if screened else Ballot(available)

    def terms(self, state: Ballot) -> Array:
        """Whether all the features that a term needs were chosen, as [replicate, term]."""
        lacks_a_feature = ~state.chosen @ self.study.encoding.uses
        return np.asarray(~lacks_a_feature)

    def ask(self, state: Ballot) -> Request | None:
        if not state.chosen.size:
            return Vote(stage=self.stage.name)
        return None if state.told else Selected(stage=self.stage.name, terms=self.terms(state))

    def tell(self, state: Ballot, answer: Arrays) -> Ballot:
        if not answer:
            return replace(state, told=True)
        votes = np.where(state.available, answer["votes"], -1)
        votes_needed = np.minimum(answer["voters"] / 2, votes.max(axis=1))
        return replace(state, chosen=state.available & (votes >= votes_needed[:, None]))

    def answer(self, request: Request, site: Site) -> Arrays:
        model = self.stage.model
        uses = self.study.encoding.uses
        if isinstance(request, Selected):
            site.memory[f"selected.{model}"] = {"terms": request.terms}
            site.forget("learner")
            return {}
        search = SEARCHES[training_of(self.study, model).select]
        votes = np.zeros((len(site.roles), len(uses)))
        voters = np.zeros(len(site.roles))
        for replicate, role in enumerate(site.roles):
            draw = generator(site.secret, self.study.validation.seed, "selection", model, replicate)
            training = np.flatnonzero(role != TEST)
            rows = np.sort(draw.permutation(training)[:_MOST_ROWS])
            outcome = site.rows.outcome[rows]
            class_rows: Array = np.bincount(outcome, minlength=2)
            second_commonest_rows = np.sort(class_rows)[-2]
            if second_commonest_rows >= FOLDS and np.ptp(role[rows]):
                inputs = site.inputs(replicate, rows)
                classes = site.scaling.classes[replicate]
                objective = Discriminant(
                    inputs, outcome, folds=role[rows], uses=uses, classes=classes
                )
                voters[replicate] = len(training)
                votes[replicate] = search(objective, draw) * len(training)
        return {"votes": votes, "voters": voters}

    def conclude(self, state: Ballot, history: History) -> None:
        factor = history.scaling.factor * self.terms(state)
        history.model_scalings[self.stage.model] = replace(history.scaling, factor=factor)

    def publish(self, state: Ballot, history: History, results: Results) -> None:
        features = list(self.study.features)
        model = results.model(self.stage.model)
        model.selected = [features[index] for index in np.flatnonzero(state.chosen[0])]
        model.search = training_of(self.study, self.stage.model).search
        shares = state.chosen[self.study.tested].mean(axis=0).round(3).tolist()
        model.selection_frequency = dict(zip(features, shares, strict=True))
