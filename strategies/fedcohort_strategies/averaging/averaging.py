"""Local training, then a mean weighted by n_k / N: what FedAvg and its variants share.

A variant changes `steps`, `local` or `update`.

Unless the study sets `rounds`, a logistic model runs until it is settled, as in `settling`, and a
network stops early. Each replicate of the network then has a twin: a twin that
starts from the same weights and trains without the holdout rows. The replicate trains on all its
training rows, and keeps the weights of the round in which its twin did best on the holdout.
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
_PATIENT_STEPS = 170
# The minimum of a loss on n rows is noisy, so a later round within 0.2 / sqrt(n) of it is kept.
_SLACK = 0.2
# A smaller fall in the holdout loss is still kept, but doesn't earn more rounds.
_PROGRESS = 1e-3
_LARGEST = Update.words.limit - 1


@dataclass(frozen=True)
class Averages:
    """
    weights: [member, parameter], the replicates and then any twins. ratios: as in `Trainer`.
    memory: whatever a variant carries from round to round.
    With early stopping, for each replicate: its training `rows`, its `best` weights, its twin's
    `best_loss`, the `best_round`, the last round of `progress`, and the loss then, its `mark`.
    A model that settles has as `best` the mean of the window that ended in its `best_round`, and
    the sum of the `window` so far, its weights' `precision`, and its last `drift` between windows.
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
        return Steps.of(self.model, penalised=self._stops_early)

    def local(self, request: Update, site: Site, members: Sequence[TrainingSet]) -> Arrays:
        """A site's part of a round. Each array is [member, parameter], and is averaged."""
        return {"weights": self.trained(request, site, members)}

    def update(self, state: Averages, means: Arrays) -> Averages:
        """The coordinator's part: new weights, and any memory."""
        return replace(state, weights=means["weights"])

    def trained(
        self,
        request: Update,
        site: Site,
        members: Sequence[TrainingSet],
        correction: GradientCorrection = GradientCorrection(),
    ) -> Array:
        learner, steps = self.learner(site), self.steps()
        if self._settles and not self.model.learning_rate and steps.optimizer == "sgd":
            classes = site.scaling.classes[:1]
            variance = settling.outcome_variance(classes * balance.ratios(self.model, classes))
            longer = float(4 * variance[0]) ** -self.rarity_power
            steps = replace(steps, learning_rate=steps.learning_rate * longer)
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
        replicates, weights = self.stage.replicates, self.first_weights(scaling)
        if self._settles:
            return self._initial_to_settle(scaling, weights)
        if not self._stops_early:
            return Averages(0, weights, self.ratios(scaling))
        never, unseen = np.zeros(len(weights), dtype=int), np.full(len(weights), np.inf)
        both = np.tile(weights, (2, 1))
        return Averages(
            0,
            both,
            self.ratios(scaling),
            scaling.rows[replicates],
            weights,
            unseen,
            never,
            never,
            unseen,
        )

    def _initial_to_settle(self, scaling: Scaling, zeros: Array) -> Averages:
        replicates, ratios = self.stage.replicates, self.ratios(scaling)
        intercepts = settling.first_intercepts(self.study, scaling.classes[replicates] * ratios)
        weights = self.network.shifted(zeros, intercepts)
        return Averages(
            0,
            weights,
            ratios,
            best=weights,
            best_round=np.zeros(len(weights), dtype=int),
            window=np.zeros(weights.shape),
            precision=settling.precision(self.study, scaling, replicates),
            drift=np.full(len(weights), np.inf),
        )

    def ask(self, state: Averages) -> Request | None:
        if state.round >= self.most_rounds:
            return None
        if self._stops_early and not self._patient(state).any():
            return None
        if self._settles and (state.drift < settling.SETTLED).all():
            return None
        memory = state.memory if self.sends_memory else np.empty(0)
        return Update(
            stage=self.stage.name, round=state.round, weights=state.weights, memory=memory
        )

    def tell(self, state: Averages, answer: Arrays) -> Averages:
        if self._stops_early:
            state = _keep_best(state, answer["holdout_loss"], self._patient(state))
        share = np.maximum(answer["share"][:, None], 1e-12) if "share" in answer else 1
        answer = answer | {"weights": state.weights + answer["weights"] / share}
        state = self.update(state, answer)
        state = replace(state, round=state.round + 1, weights=state.weights.astype("f", copy=False))
        return _with_window(state) if self._settles else state

    def answer(self, request: Request, site: Site) -> Arrays:
        assert isinstance(request, Update)
        replicates, reply = self.stage.replicates, {}
        members = [TrainingSet(replicate) for replicate in replicates]
        share, total = site.cached("share", self.stage, lambda: self._share(site))
        if self._stops_early:
            twins = request.weights[len(members) :]
            loss = self.learner(site).holdout_loss(twins, replicates)
            # A site's holdout rows are a part of its share, so this too is a weighted mean.
            reply["holdout_loss"] = np.minimum(loss / total, share * _LARGEST)
            members += [TrainingSet(replicate, HOLDOUT) for replicate in replicates]
            share = np.tile(share, 2)
        sampled = self._sampled(site, request.round)
        if self.model.site_fraction < 1:
            reply["share"] = share = share * sampled
        local = self.local(request, site, members) if sampled else {"weights": request.weights}
        self.refuse_divergence(local["weights"])
        local["weights"] = local["weights"] - request.weights
        if not all(own.min() > -_LARGEST and own.max() < _LARGEST for own in local.values()):
            raise OutOfRangeError
        return reply | {name: own * share[:, None].astype(own.dtype) for name, own in local.items()}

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
            ran = f" of the {model.learning.rounds[-1]:,} run" if model.learning else ""
            return (
                f"{steps}. We kept the weights of round {model.kept_round:,}{ran}, a round "
                "chosen on a fifth of the training rows."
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
        """[replicate]: n_k / N and N, with rows counted as often as balancing has them."""
        ratios, classes = self.ratios(site.scaling), site.scaling.classes[self.stage.replicates]
        own, total = (
            (counts * ratios).sum(axis=1) for counts in (self.site_classes(site), classes)
        )
        return own / np.maximum(total, 1), np.maximum(total, 1)

    def _sampled(self, site: Site, round: int) -> bool:
        """From the seed, which each site has, so that the coordinator cannot pick whom to hear."""
        if self.model.site_fraction == 1 or not self.study.sites:
            return True
        draw = generator(b"", self.study.validation.seed, "sites", self.stage.model, round)
        taking_part = max(int(self.model.site_fraction * self.study.sites + 0.5), 1)
        return bool(draw.permutation(self.study.sites)[site.place] < taking_part)

    def _patient(self, state: Averages) -> Array:
        """[replicate]: whether it may still improve."""
        patience = np.maximum(_PATIENT_STEPS / usual_steps(state.rows), self.patient_rounds)
        return np.asarray(state.round - state.progress <= patience)

    @property
    def _stops_early(self) -> bool:
        """Whether it keeps the round in which a held-out fold did best."""
        return not (self.model.rounds or self.model.has_one_minimum)

    @property
    def _settles(self) -> bool:
        """Whether it takes steps until its weights stop moving."""
        return not (self.model.rounds or self._stops_early)


def _with_window(state: Averages) -> Averages:
    """A replicate that has settled keeps its weights, however long the others take."""
    window = state.window + state.weights
    if state.round % settling.WINDOW:
        return replace(state, window=window)
    mean, is_moving = (window / settling.WINDOW).astype("f"), state.drift >= settling.SETTLED
    drift = (np.abs(mean - state.best) * state.precision).max(axis=1)
    return replace(
        state,
        window=np.zeros(window.shape),
        best=np.where(is_moving[:, None], mean, state.best),
        best_round=np.where(is_moving, state.round, state.best_round),
        drift=np.where(is_moving, drift, state.drift),
    )


def _keep_best(state: Averages, loss: Array, patient: Array) -> Averages:
    """loss: [replicate], of the twins' weights as they were sent out."""
    better = patient & (loss <= state.best_loss * (1 + _SLACK / np.sqrt(state.rows / FOLDS)))
    progressed = patient & (loss < state.mark * (1 - _PROGRESS))
    return replace(
        state,
        best=np.where(better[:, None], state.weights[: len(loss)], state.best),
        best_loss=np.where(better, np.minimum(loss, state.best_loss), state.best_loss),
        best_round=np.where(better, state.round, state.best_round),
        progress=np.where(progressed, state.round, state.progress),
        mark=np.where(progressed, loss, state.mark),
    )
