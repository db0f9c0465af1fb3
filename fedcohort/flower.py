"""A study's model as a strategy for another Flower app."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flwr.app import Array as FlowerArray
from flwr.app import ArrayRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result
from threadpoolctl import threadpool_limits

from fedcohort.classifier import Classifier
from fedcohort.prediction import Model
from fedcohort.simulation import FilePath
from fedcohort_core.errors import InputError
from fedcohort_core.protocol.handshake import Hello
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.plan import plan
from fedcohort_core.study.study import Study
from fedcohort_server.deployment import deployed
from fedcohort_server.driver import Driver
from fedcohort_server.secure_grid import SecureSumGrid
from fedcohort_strategies.designs.horizontal.design import HorizontalDesign
from fedcohort_strategies.flower import MethodStrategy
from fedcohort_strategies.studies import read_study


class ModelStrategy(MethodStrategy[Any]):
    """Fits one model of a study, with one exchange in each of Flower's rounds.

    `start` first has the sites agree keys, and count and standardise their patients.
    """

    def __init__(self, study: FilePath, model: str, kit: FilePath, out: FilePath) -> None:
        self._paths = Path(study), Path(kit), Path(out)
        self._name = model
        self._study = _trainable(read_study(Path(study)), model)
        self._pending: list[Method[Any]] = []
        self._history: History | None = None
        self.request = None

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int | None = None,
        *options: Any,
        **named_options: Any,
    ) -> Result:
        """Fit the model on the nodes of that grid, and return its parameters among the arrays.

        initial_arrays: not used, since the first weights follow from the study's seed.
        num_rounds: by default, as many as the study's plan allows. The fit may need fewer.
        """
        with deployed(*self._paths) as coordinator, threadpool_limits(1):
            assert coordinator.checkpoints
            self._study = study = _trainable(coordinator.study, self._name)
            hello = Hello(run=coordinator.checkpoints.record.run, study=study.canonical)
            secure = SecureSumGrid(grid, coordinator.federation, plan(study), hello)
            driver = Driver(secure, None, lambda *_: None)
            self._history = driver.new_history()
            for method in study.preparation():
                driver.run(method, self._history)
            self._pending = list(study.fitting(self._name))
            most_rounds = sum(sum(method.releases().values()) for method in self._pending)
            self._begin_next(self._history)
            rounds = num_rounds or most_rounds
            return super().start(secure, ArrayRecord(), rounds, *options, **named_options)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """The arrays come with the fit's last round, as "parameters": [replicate, parameter]."""
        if self.request is None:
            return None, None
        assert self._history
        super().aggregate_train(server_round, replies)
        while self.request is None:
            self.method.conclude(self.state, self._history)
            if not self._pending:
                parameters = self._history.parameters(self._name)
                return ArrayRecord({"parameters": FlowerArray(parameters)}), None
            self._begin_next(self._history)
        return None, None

    def _begin_next(self, history: History) -> None:
        method = self._pending.pop(0)
        super().__init__(method, method.start(history))

    @property
    def model(self) -> Classifier:
        """The fitted model with its preprocessing, as `fedcohort.load_model` would return it."""
        history = self._history
        if history is None or self.request is not None:
            raise InputError(
                f'The fit of "{self._name}" has not ended. Call start, and leave out num_rounds to '
                "give it all the rounds that it needs."
            )
        parameters = history.parameters(self._name)[0]
        return Model(self._study.saved_model(self._name, parameters, history.scaling))


def strategy(study: FilePath, model: str, *, kit: FilePath, out: FilePath) -> ModelStrategy:
    """The Flower strategy that fits one model of a study file.

    kit: the coordinator's. out: a folder for the run's name, which the sites remember.
    """
    return ModelStrategy(study, model, kit, out)


def _trainable(study: Study, model: str) -> HorizontalDesign:
    study.require_supernodes()
    assert isinstance(study, HorizontalDesign)
    if model not in study.models:
        raise InputError(f'The study has no model "{model}". It has {", ".join(study.models)}.')
    if not any(study.fitting(model)):
        raise InputError(f'The model "{model}" is a saved one, so there is nothing to fit.')
    return study
