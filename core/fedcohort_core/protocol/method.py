"""A method: a sequence of exchanges, as a Flower strategy whose whole state is one value."""

import logging
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
from flwr.app import Array as FlowerArray
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedcohort_core import arrays
from fedcohort_core.arrays import Array, Arrays, Record
from fedcohort_core.protocol import envelope
from fedcohort_core.protocol.request import Request
from fedcohort_core.protocol.secure_sum import OutOfRangeError
from fedcohort_core.protocol.stages import Stage
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST, generator
from fedcohort_core.study.encoding import Scaling
from fedcohort_core.study.study import Study
from fedcohort_strategies.dense import balance

# Inputs are standardised, so no fit that is going well has a weight near this.
_MAX_WEIGHT = 1e4


class Method[S: Record](Strategy):
    """`ask` and `tell` run at the coordinator and `answer` at a site. None holds any state.

    The grid must be a `SecureSumGrid`, which turns the sites' replies into one. Under Flower's
    `Strategy.start`, the arrays are the state, made by `to_record`.
    """

    def __init__(self, study: Study, stage: Stage) -> None:
        self.study, self.stage = study, stage

    @abstractmethod
    def ask(self, state: S) -> Request | None:
        """The next exchange, or None when done."""

    @abstractmethod
    def tell(self, state: S, answer: Arrays) -> S:
        """answer: the total of a "sum" request, or [site, ...] of an "each" request."""

    @abstractmethod
    def answer(self, request: Request, site: Site) -> Arrays: ...

    def exchange(self, state: S, request: Request, grid: Grid) -> S:
        return self._hear(state, grid.send_and_receive(_to_all(request, grid)))

    def to_record(self, state: S) -> ArrayRecord:
        self._kind = type(state)
        return ArrayRecord({name: FlowerArray(a) for name, a in arrays.pack(state).items()})

    def from_record(self, record: ArrayRecord) -> S:
        return arrays.unpack(self._kind, {name: a.numpy() for name, a in record.items()})

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._asked = self.from_record(arrays)
        request = self.ask(self._asked)
        return _to_all(request, grid) if request else []

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        return self.to_record(self._hear(self._asked, replies)) if replies else None, None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Evaluation is a method of its own."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def summary(self) -> None:
        logging.getLogger("flwr").info("Stage %s of %s", self.stage.name, self.study.name)

    def _hear(self, state: S, replies: Iterable[Message]) -> S:
        (total,) = replies
        return self.tell(state, arrays.from_bytes(envelope.body_of(total)))


class Run(Protocol):
    """Takes a method from a state to its end: a coordinator's driver, or `fit_alone`."""

    def __call__[S: Record](self, method: Method[S], state: S, /) -> S: ...


class Trainer[S: Record](Method[S]):
    """A method that fits one model's weights, for the replicates of its stage."""

    def __init__(self, study: Study, stage: Stage) -> None:
        super().__init__(study, stage)
        self.model, self.network = study.models[stage.model], study.network(stage.model)

    @abstractmethod
    def initial(self, scaling: Scaling, first: S | None = None) -> S:
        """first: the final state of the model's first chunk of replicates, if this is another."""

    @abstractmethod
    def current(self, state: S) -> Array:
        """[replicate, parameter]: the weights of this round, corrected for any balancing."""

    def weights(self, state: S) -> Array:
        """The same, of the round that is kept."""
        return self.current(state)

    def fit(self, run: Run, scaling: Scaling, first: S | None) -> S:
        return run(self, self.initial(scaling, first))

    def first_weights(self, scaling: Scaling) -> Array:
        """[replicate, parameter], with none from a term that is left out."""
        labels = b"", self.study.validation.seed, self.stage.model
        replicates = self.stage.replicates
        weights = np.stack([self.network.initial(generator(*labels, r)) for r in replicates])
        self.network.layers(weights)[0][..., :-1] *= scaling.factor[replicates, None] > 0
        return weights

    def own_classes(self, site: Site) -> Array:
        """[replicate, class]: the site's training rows."""
        training = (site.rows.outcome[site.roles[r] != TEST] for r in self.stage.replicates)
        classes = len(self.study.outcome.groups)
        return np.array([np.bincount(outcome, minlength=classes) for outcome in training])

    def refuse_divergence(self, weights: Array) -> None:
        if not (weights.max() < _MAX_WEIGHT and weights.min() > -_MAX_WEIGHT):
            raise OutOfRangeError

    def ratios(self, scaling: Scaling) -> Array:
        """[replicate, class]: how often the rows of each class count."""
        return balance.ratios(self.model, scaling.classes[self.stage.replicates])

    def corrected(self, weights: Array, ratios: Array) -> Array:
        return balance.corrected(self.network, weights, ratios)

    def check(self, state: S) -> None:
        """Raise InputError if the shared model cannot be had. A baseline carries on regardless."""

    def describe(self, state: S, weights: Array, scaling: Scaling) -> dict[str, Any]:
        """What the results say of the saved model, whose weights and final state these are."""
        return {}

    def cautions(self, state: S) -> list[str]:
        """What a reader of the results should know about this fit."""
        return []


def fit_alone[S: Record](method: Method[S], state: S, site: Site) -> S:
    """The same method with one site and no network."""
    while request := method.ask(state):
        answer = method.answer(request, site)
        if request.release == "each":
            # The values of the only site, without the patients that they rest on.
            answer = {name: array[:1] for name, array in answer.items()}
        state = method.tell(state, answer)
    return state


def _to_all(request: Request, grid: Grid) -> list[Message]:
    return envelope.address(request, list(grid.get_node_ids()))
