"""What all strategies share: fitting a dense model's weights, a chunk of replicates at a time."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from fedcohort_core.arrays import Array, Record
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.secure_sum import OutOfRangeError
from fedcohort_core.protocol.stages import count_in_a_message, in_chunks
from fedcohort_core.results.results import ModelResults, Results
from fedcohort_core.results.wording import plural
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST, generator
from fedcohort_core.study.encoding import Scaling
from fedcohort_core.study.model import CurvePoints
from fedcohort_core.study.study import Study
from fedcohort_strategies.dense import balance
from fedcohort_strategies.dense.intercepts import Intercepts
from fedcohort_strategies.dense.settings import Training, training_of
from fedcohort_strategies.dense.steps import Learner

# Inputs are standardised, so no fit that is going well has a weight near this.
_MAX_WEIGHT = 1e4
_USUAL_MOST_ROUNDS = 300
_TRACED_REPLICATES = 10


class Trainer[State: Record](Method[State]):
    """A strategy: the method that fits one model's weights, for the replicates of its stage.

    keys: those of a model's table that only some strategies take, and this one does.
    exposure: its name, if it shows the coordinator a site's own model.
    heavy_modules: as in `Model`.
    """

    kind = "training"
    activity = "Training {model}"
    fits_model = True
    keys: ClassVar[frozenset[str]] = frozenset()
    exposure: ClassVar[str] = ""
    heavy_modules: ClassVar[list[str]] = ["fedcohort_strategies.dense.learner"]

    def __init__(self, study: Study, model: str, replicates: range | None = None) -> None:
        super().__init__(study, model, replicates)
        self.model = training_of(study, model)
        self.network = self.model.network(study)

    @abstractmethod
    def current(self, state: State) -> Array:
        """The weights of this round, [replicate, parameter], corrected for any balancing."""

    def weights(self, state: State) -> Array:
        """The weights of the round that is kept, in the same form as `current`."""
        return self.current(state)

    @classmethod
    def require_suitable(cls, model: Training) -> None:
        """Raises ValueError if the model gives a key a value that this strategy cannot use."""

    @classmethod
    def concerns(cls, model: Training) -> Iterator[str]:
        """What a statistical reviewer would ask about a model that this strategy fitted."""
        return iter(())

    def describe(self, state: State, history: History, results: ModelResults) -> None:
        """Add to the results what the final state of the first chunk says of the saved model."""

    def cautions(self, state: State) -> list[str]:
        """What a reader of the results should know about this fit."""
        return []

    def in_words(self, results: Results) -> str:
        """How the model was trained, as the rest of a sentence of the methods section."""
        model = results.models[self.stage.model]
        length = plural(self.model.rounds or model.kept_round or 0, "round")
        return f"{self.steps_in_words(model)}, for {length}."

    def steps_in_words(self, results: ModelResults) -> str:
        """The strategy and its local steps, as the start of `in_words`."""
        epochs = plural(self.model.count_epochs_a_round(results), "local epoch")
        return (
            f", trained by the {self.model.strategy} strategy with {epochs} of "
            f"{self.model.optimizer.upper()} a round"
        )

    @property
    def most_rounds(self) -> int:
        """The most exchanges that it makes for one chunk."""
        return self.model.rounds or _USUAL_MOST_ROUNDS

    @property
    def leaves_folds_out(self) -> bool:
        """Whether it also trains on each replicate's rows less a fold."""
        return False

    @property
    def chunk_size(self) -> int:
        """How many replicates it fits at once, so that messages and its state stay bounded."""
        return count_in_a_message(self.network.size)

    def with_helpers(self) -> Iterator[Method[Any]]:
        """The methods that fit this chunk: itself, after any that it starts from."""
        yield self

    def in_chunks(self) -> Iterator[Method[Any]]:
        """The methods that fit all the study's replicates by this strategy."""
        for chunk in in_chunks(range(self.study.replicates), self.chunk_size):
            yield from type(self)(self.study, self.stage.model, chunk).with_helpers()
            if self.model.balance != "none":
                yield Intercepts(self.study, self.stage.model, chunk)

    @cached_property
    def curve_points(self) -> CurvePoints | None:
        """Where the learning curve is traced, or None if a message could not hold one replicate.

        Each traced round is about 20% after the last, and the replicates are of the first chunk.
        """
        rounds = [1]
        while rounds[-1] < self.most_rounds:
            next_round = max(rounds[-1] + 1, round(rounds[-1] * 1.2))
            rounds.append(min(next_round, self.most_rounds))
        first_chunk = in_chunks(range(self.study.replicates), self.chunk_size)[0]
        tested = range(self.study.tested.start, min(self.study.tested.stop, first_chunk.stop))
        most_traced = min(count_in_a_message(self.network.size * len(rounds)), _TRACED_REPLICATES)
        if not tested[:most_traced]:
            return None
        return CurvePoints(
            replace(self.stage, replicates=first_chunk), tested[:most_traced], rounds
        )

    @property
    def expected_exchanges(self) -> int | None:
        return self.model.rounds

    def traced(self, state: State, exchanges: int, *, is_last: bool) -> Array | None:
        points = None if self.stage.replicates.start else self.curve_points
        if points and (is_last or exchanges in points.rounds):
            return self.current(state)[points.replicates].astype(np.float32)
        return None

    def conclude(self, state: State, history: History) -> None:
        history.set_parameters(self.stage.model, self.stage.replicates, self.weights(state))

    def publish(self, state: State, history: History, results: Results) -> None:
        model = results.model(self.stage.model)
        model.cautions = list(dict.fromkeys([*model.cautions, *self.cautions(state)]))
        if self.stage.replicates.start == 0:
            self.describe(state, history, model)

    def first_weights(self, scaling: Scaling) -> Array:
        """The seeded start, [replicate, parameter], with no weight from a term that is left out."""
        seed = self.study.validation.seed
        replicates = self.stage.replicates
        draws = (generator(b"", seed, self.stage.model, replicate) for replicate in replicates)
        weights = np.stack([self.network.initial(draw) for draw in draws])
        first_layer = self.network.layers(weights)[0]
        first_layer[..., :-1] *= scaling.factor[replicates, None] > 0
        return weights

    def learner(self, site: Site) -> Learner:
        """What takes the model's gradient steps on the site's rows."""
        return self.model.learner(site, self.stage.model)

    def site_classes(self, site: Site) -> Array:
        """The site's training rows, as [replicate, class]."""
        classes = len(self.study.outcome.groups)
        training = (site.roles[replicate] != TEST for replicate in self.stage.replicates)
        counts = [np.bincount(site.rows.outcome[rows], minlength=classes) for rows in training]
        return np.array(counts)

    def refuse_divergence(self, weights: Array) -> None:
        """Raises OutOfRangeError if any weight is absurd, or not a number."""
        if not (weights.max() < _MAX_WEIGHT and weights.min() > -_MAX_WEIGHT):
            raise OutOfRangeError

    def ratios(self, scaling: Scaling) -> Array:
        """How often the rows of each class count, as [replicate, class]."""
        return balance.ratios(self.model, scaling.classes[self.stage.replicates])

    def corrected(self, weights: Array, ratios: Array) -> Array:
        """The weights with the balancing taken out of their risks."""
        return balance.corrected(self.network, weights, ratios)
