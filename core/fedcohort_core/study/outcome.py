"""What a kind of outcome must supply. `fedcohort_strategies.registry` lists the kinds."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from pydantic import Field

from fedcohort_core.arrays import Array
from fedcohort_core.settings import Settings

if TYPE_CHECKING:
    from fedcohort_core.protocol.method import Method
    from fedcohort_core.results.report import OutcomeReport
    from fedcohort_core.results.results import Results
    from fedcohort_core.saved.onnx_model import Graph
    from fedcohort_core.site.rows import Rows
    from fedcohort_core.study.model import CurvePoints
    from fedcohort_core.study.study import Study


class NullFit(NamedTuple):
    """The best model that has intercepts alone, from which a regression starts.

    intercepts: [member, output]. gradient: the same, of the loss along the intercepts.
    loss: [member].
    curvature: [member, output, output], of the summed loss, in units of one row's at a score of 0.
    """

    intercepts: Array
    gradient: Array
    loss: Array
    curvature: Array


class Loss(Protocol):
    """What a regression minimises: a sum over a site's rows, as a function of their scores."""

    def with_gradient(self, scores: Array, truth: Array) -> tuple[Array, Array]:
        """Each row's loss, [member, row], and its gradient in the scores.

        scores and the gradient: [member, output, row]. truth: [output, row].
        """

    def add_hessian(self, total: Array, inputs: Array, scores: Array) -> None:
        """Add these rows' second derivatives in a linear model's parameters to `total`.

        inputs: [row, input], which it may overwrite. scores: [row, output].
        """

    def null_fit(self, loss: Array, gradient: Array) -> NullFit:
        """Fit the intercepts, from the summed loss and its gradient in them at scores of zero.

        loss: [member]. gradient: [member, output].
        """


class Outcome(Settings, ABC):
    """The `outcome` of a study: what is predicted, and how a prediction of it is judged."""

    column: str = Field(min_length=1, description="The column to predict.")

    # Each kind declares these keys itself, since their order is part of a study's digest.
    if TYPE_CHECKING:
        unknown: Literal["error", "drop"]
        label: str | None
        unit: str | None

    @property
    @abstractmethod
    def groups(self) -> dict[str, list[Any]]:
        """The strata by name, each with the values of the column that put a row in it.

        Splits are stratified by them, and each needs `min_cell` patients for a result to be shown.
        """

    @property
    @abstractmethod
    def outputs(self) -> int:
        """How many scores a model gives each row."""

    @property
    @abstractmethod
    def loss(self) -> Loss:
        """What a regression of this outcome minimises."""

    @abstractmethod
    def truth(self, rows: Rows) -> Array:
        """What the scores are judged against, as [row, output]."""

    @abstractmethod
    def evaluation(
        self, study: Study, model: str, curve: CurvePoints | None
    ) -> Iterator[Method[Any]]:
        """The methods that test a model in each arm, and draw its learning curve if it has one."""

    @property
    @abstractmethod
    def prediction_names(self) -> list[str]:
        """The columns that `predict` writes."""

    @abstractmethod
    def predictions(self, scores: Array) -> Array:
        """What `predict` writes for those scores. It takes [row, output] to [row, column]."""

    @abstractmethod
    def onnx_predictions(self, graph: Graph, scores: str) -> str:
        """Add `predictions` to an ONNX graph, and return the name of their node."""

    @abstractmethod
    def report(self, study: Study, results: Results) -> OutcomeReport:
        """The parts of the report, and of the terminal's summary, that tell of performance."""
