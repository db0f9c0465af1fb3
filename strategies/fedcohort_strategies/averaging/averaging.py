"""Local training, then a mean weighted by n_k / N: what FedAvg and its variants share.

A variant changes `steps`, `local` or `update`.

Unless the study sets `rounds`, a logistic model runs until it is settled, as in `settling`, and a
network stops early. Each replicate of the network then has a twin, which starts from the same
weights and trains without the holdout rows. The replicate trains on all its training rows, and
keeps the weights of the round in which its twin did best on the holdout.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fedcohort_core.arrays import Array, Arrays, Shapes, unknown
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Releases
from fedcohort_core.protocol.request import Request
from fedcohort_core.protocol.secure_sum import OutOfRangeError
from fedcohort_core.protocol.stages import count_in_a_message
from fedcohort_core.results.results import ModelResults, Results
from fedcohort_core.results.wording import plural
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import FOLDS, HOLDOUT, generator
from fedcohort_core.study.encoding import Scaling
from fedcohort_strategies.averaging import settling
from fedcohort_strategies.averaging.requests import Update
from fedcohort_strategies.dense import balance
from fedcohort_strategies.dense.steps import GradientCorrection, Steps, TrainingSet, usual_steps
from fedcohort_strategies.dense.trainer import Trainer

# Training stops after this many local steps without progress.
_PATIENCE_IN_STEPS = 170
# The minimum of a loss on n rows is noisy, so a later round within 0.2 / sqrt(n) of it is kept.
_SLACK = 0.2
# A smaller fall in the holdout loss is still kept, but doesn't earn more rounds.
_PROGRESS = 1e-3
_LARGEST_SUMMAND = Update.words.limit - 1


@dataclass(frozen=True)
class Averages:
    """The coordinator's state between two rounds of averaging.

    weights: [member, parameter], the replicates and then any twins.
    ratios: [replicate, class], how often the rows of each class count.
    memory: whatever a variant carries from round to round.
    best, best_round: each replicate's weights that are kept, and the round that gave them.

    With early stopping, for each replicate:
    rows: its training rows.
    best_loss: its twin's lowest loss on the holdout.
    progress: the last round in which that loss fell by enough to earn more rounds.
    mark: the loss in that round.

    For a model that settles, `best` is the mean of the window that ended in `best_round`, and:
    window: the sum of the weights in the window so far.
    precision: about one over each weight's standard error.
    drift: the furthest that a weight moved between the last two windows, in standard errors.
    """

    round: int
    weights: Array
    ratios: Array
    rows: Array = unknown()
    best: Array = unknown()
    best_loss: Array = unknown()
    best_round: Array = unknown()
    progress: Array = unknown()
    mark: Array = unknown()
    memory: Array = unknown()
    window: Array = unknown()
    precision: Array = unknown()
    drift: Array = unknown()


class Averaging(Trainer[Averages]):
    """Trains at each site, and averages the results. It is FedAvg until a variant changes it.

    averaged: the arrays that `local` returns.
    patient_rounds: the fewest without progress after which training stops.
    rarity_power: a settling model's steps are longer by this power of 1 / (4 p (1 - p)), since a
        rare outcome flattens the loss. With the square root, its pace depends on the events alone.
    sends_memory: whether the sites get the state's memory with each request.
    """

    keys = frozenset({"local_epochs", "batch_size", "optimizer", "learning_rate", "site_fraction"})
    averaged: ClassVar[tuple[str, ...]] = ("weights",)

    patient_rounds = 12
    rarity_power = 0.5
    sends_memory = False

    def steps(self) -> Steps:
        """How each site trains in a round."""
        return Steps.of(self.model, penalised=self._stops_early)

    def local(self, request: Update, site: Site, members: Sequence[TrainingSet]) -> Arrays:
        """Do a site's part of a round. Each array is [member, parameter], and is averaged."""
        return {"weights": self.trained(request, site, members)}

    def update(self, state: Averages, means: Arrays) -> Averages:
        """Do the coordinator's part of a round: set the new weights, and any memory."""
        return replace(state, weights=means["weights"])

    def trained(
        self,
        request: Update,
        site: Site,
        members: Sequence[TrainingSet],
        correction: GradientCorrection = GradientCorrection(),
    ) -> Array:
        """The request's weights after this site's local epochs, as [member, parameter]."""
        learner = self.learner(site)
        steps = self.steps()
        if self._settles and not self.model.learning_rate and steps.optimizer == "sgd":
            classes = site.scaling.classes[:1]
            variance = settling.outcome_variance(classes * balance.ratios(self.model, classes))
            lengthening = float(4 * variance[0]) ** -self.rarity_power
            steps = replace(steps, learning_rate=steps.learning_rate * lengthening)
        to_send = bool(self.study.sites)
        return learner.train(
            request.weights, members, request.round, steps, correction, to_send=to_send
        )

    @property
    def leaves_folds_out(self) -> bool:
        return self._stops_early

    @property
    def chunk_size(self) -> int:
        members_a_replicate = 2 if self._stops_early else 1
        return count_in_a_message(self.network.size * members_a_replicate * len(self.averaged))

    def releases(self) -> Releases:
        return {Update: self.most_rounds}

    def reply_shape(self, request: type[Request]) -> Shapes:
        replicates = len(self.stage.replicates)
        members = 2 * replicates if self._stops_early else replicates
        shapes: Shapes = dict.fromkeys(self.averaged, (members, self.network.size))
        if self.model.site_fraction < 1:
            shapes["share"] = (members,)
        if self._stops_early:
            shapes["holdout_loss"] = (replicates,)
        return shapes

    def start(self, history: History) -> Averages:
        scaling = history.scaling_of(self.stage.model)
        weights = self.first_weights(scaling)
        if self._settles:
            return self._initial_to_settle(scaling, weights)
        if not self._stops_early:
            return Averages(round=0, weights=weights, ratios=self.ratios(scaling))
        round_zero = np.zeros(len(weights), dtype=int)
        infinite_loss = np.full(len(weights), np.inf)
        return Averages(
            round=0,
            weights=np.tile(weights, (2, 1)),
            ratios=self.ratios(scaling),
            rows=scaling.rows[self.stage.replicates],
            best=weights,
            best_loss=infinite_loss,
            best_round=round_zero,
            progress=round_zero,
            mark=infinite_loss,
        )

    def _initial_to_settle(self, scaling: Scaling, zeros: Array) -> Averages:
        replicates = self.stage.replicates
        ratios = self.ratios(scaling)
        intercepts = settling.first_intercepts(self.study, scaling.classes[replicates] * ratios)
        weights = self.network.shifted(zeros, intercepts)
        return Averages(
            round=0,
            weights=weights,
            ratios=ratios,
            best=weights,
            best_round=np.zeros(len(weights), dtype=int),
            window=np.zeros(weights.shape),
            precision=settling.precision(self.study, scaling, replicates),
            drift=np.full(len(weights), np.inf),
        )

    def ask(self, state: Averages) -> Request | None:
        if state.round >= self.most_rounds:
            return None
        if self._stops_early and not self._may_improve(state).any():
            return None
        if self._settles and (state.drift < settling.SETTLED).all():
            return None
        memory = state.memory if self.sends_memory else np.empty(0)
        return Update(
            stage=self.stage.name, round=state.round, weights=state.weights, memory=memory
        )

    def tell(self, state: Averages, answer: Arrays) -> Averages:
        if self._stops_early:
            state = _keep_best(state, answer["holdout_loss"], self._may_improve(state))
        share = np.maximum(answer["share"][:, None], 1e-12) if "share" in answer else 1
        answer = answer | {"weights": state.weights + answer["weights"] / share}
        state = self.update(state, answer)
        state = replace(state, round=state.round + 1, weights=state.weights.astype("f", copy=False))
        return _with_round_in_window(state) if self._settles else state

    def answer(self, request: Request, site: Site) -> Arrays:
        assert isinstance(request, Update)
        replicates = self.stage.replicates
        reply: Arrays = {}
        members = [TrainingSet(replicate) for replicate in replicates]
        share, federation_rows = site.cached("share", self.stage, lambda: self._share(site))
        if self._stops_early:
            twin_weights = request.weights[len(members) :]
            loss = self.learner(site).holdout_loss(twin_weights, replicates)
            # A site's holdout rows are a part of its share, so this too is a weighted mean.
            reply["holdout_loss"] = np.minimum(loss / federation_rows, share * _LARGEST_SUMMAND)
            members += [TrainingSet(replicate, HOLDOUT) for replicate in replicates]
            share = np.tile(share, 2)
        is_sampled = self._is_sampled(site, request.round)
        if self.model.site_fraction < 1:
            share = share * is_sampled
            reply["share"] = share
        site_reply = {"weights": request.weights}
        if is_sampled:
            site_reply = self.local(request, site, members)
        self.refuse_divergence(site_reply["weights"])
        site_reply["weights"] = site_reply["weights"] - request.weights
        for values in site_reply.values():
            if not (values.min() > -_LARGEST_SUMMAND and values.max() < _LARGEST_SUMMAND):
                raise OutOfRangeError
        for name, values in site_reply.items():
            reply[name] = values * share[:, None].astype(values.dtype)
        return reply

    def current(self, state: Averages) -> Array:
        return self.corrected(state.weights[: len(state.ratios)], state.ratios)

    def weights(self, state: Averages) -> Array:
        return self.corrected(state.best, state.ratios) if state.best.size else self.current(state)

    def describe(self, state: Averages, history: History, results: ModelResults) -> None:
        results.kept_round = int(state.best_round[0]) if state.best.size else state.round

    def in_words(self, results: Results) -> str:
        model = results.models[self.stage.model]
        steps = self.steps_in_words(model)
        # In results of format 1, a logistic model stopped early too.
        if self._stops_early or (self._settles and results.format == 1):
            of_rounds_run = f" of the {model.learning.rounds[-1]:,} run" if model.learning else ""
            return (
                f"{steps}. We kept the weights of round {model.kept_round:,}{of_rounds_run}, "
                "a round chosen on a fifth of the training rows."
            )
        if self._settles:
            return (
                f"{steps}, until its weights settled or the limit on rounds was reached. That took "
                f"{plural(model.kept_round or 0, 'round')}, and we kept the mean of the last "
                f"{settling.WINDOW} rounds' weights."
            )
        return super().in_words(results)

    def cautions(self, state: Averages) -> list[str]:
        if not self._settles or self.stage.replicates.start or state.drift[0] < settling.SETTLED:
            return []
        return [
            f"Its weights were still moving after {state.round} rounds, so they may fall short of "
            'the fit. Use strategy = "newton", which is exact.'
        ]

    def _share(self, site: Site) -> tuple[Array, Array]:
        """The site's share of the rows, n_k / N, and the federation's rows, N.

        Each is [replicate], with rows counted as often as balancing has them.
        """
        ratios = self.ratios(site.scaling)
        federation_classes = site.scaling.classes[self.stage.replicates]
        site_rows = (self.site_classes(site) * ratios).sum(axis=1)
        federation_rows = np.maximum((federation_classes * ratios).sum(axis=1), 1)
        return site_rows / federation_rows, federation_rows

    def _is_sampled(self, site: Site, round: int) -> bool:
        """Whether the site takes part in this round.

        It follows from the seed, which each site has, so the coordinator cannot pick whom to hear.
        """
        if self.model.site_fraction == 1 or not self.study.sites:
            return True
        draw = generator(b"", self.study.validation.seed, "sites", self.stage.model, round)
        taking_part = max(int(self.model.site_fraction * self.study.sites + 0.5), 1)
        return bool(draw.permutation(self.study.sites)[site.place] < taking_part)

    def _may_improve(self, state: Averages) -> Array:
        """Whether each replicate made progress recently enough to go on."""
        patience = np.maximum(_PATIENCE_IN_STEPS / usual_steps(state.rows), self.patient_rounds)
        return np.asarray(state.round - state.progress <= patience)

    @property
    def _stops_early(self) -> bool:
        """Whether it keeps the round in which a held-out fold did best."""
        return not (self.model.rounds or self.model.has_one_minimum)

    @property
    def _settles(self) -> bool:
        """Whether it takes steps until its weights stop moving."""
        return not (self.model.rounds or self._stops_early)


def _with_round_in_window(state: Averages) -> Averages:
    """Add the round's weights to the window, and close the window if it is full.

    A replicate that has settled keeps its weights, however long the others take.
    """
    window = state.window + state.weights
    if state.round % settling.WINDOW:
        return replace(state, window=window)
    mean = (window / settling.WINDOW).astype("f")
    is_moving = state.drift >= settling.SETTLED
    drift = (np.abs(mean - state.best) * state.precision).max(axis=1)
    return replace(
        state,
        window=np.zeros(window.shape),
        best=np.where(is_moving[:, None], mean, state.best),
        best_round=np.where(is_moving, state.round, state.best_round),
        drift=np.where(is_moving, drift, state.drift),
    )


def _keep_best(state: Averages, loss: Array, may_improve: Array) -> Averages:
    """Keep the weights of each replicate whose twin did about as well as it ever has.

    loss: [replicate], of the twins' weights as they were sent out.
    """
    holdout_rows = state.rows / FOLDS
    tolerated_loss = state.best_loss * (1 + _SLACK / np.sqrt(holdout_rows))
    is_kept = may_improve & (loss <= tolerated_loss)
    has_progressed = may_improve & (loss < state.mark * (1 - _PROGRESS))
    return replace(
        state,
        best=np.where(is_kept[:, None], state.weights[: len(loss)], state.best),
        best_loss=np.where(is_kept, np.minimum(loss, state.best_loss), state.best_loss),
        best_round=np.where(is_kept, state.round, state.best_round),
        progress=np.where(has_progressed, state.round, state.progress),
        mark=np.where(has_progressed, loss, state.mark),
    )
