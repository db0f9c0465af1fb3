"""The outcome that is one of several classes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, model_validator

from fedcohort_core.arrays import Array
from fedcohort_core.protocol.method import Method
from fedcohort_core.results.report import OutcomeReport
from fedcohort_core.results.results import Results
from fedcohort_core.site.rows import Rows
from fedcohort_core.study.dictionary import Value, Values, Wording, label, require_distinct
from fedcohort_core.study.model import CurvePoints
from fedcohort_core.study.outcome import Loss, Outcome
from fedcohort_core.study.study import Study
from fedcohort_strategies.outcomes.classes.evaluate import Evaluate, EvaluateSubgroup
from fedcohort_strategies.outcomes.classes.gain import Gain
from fedcohort_strategies.outcomes.classes.learning import LearningCurves
from fedcohort_strategies.outcomes.classes.loss import LogLoss, risk, targets

if TYPE_CHECKING:
    from fedcohort_core.saved.onnx_model import Graph


MAX_CLASSES = 20


class Classes(Outcome):
    """An outcome that is one of 2 to 20 classes. It is the kind of a study that names none."""

    type: Literal["classes"] = "classes"
    positive: Values | None = Field(None, description="The values that are events.")
    negative: Values | None = Field(None, description="The values that are not.")
    classes: list[Value] | dict[str, Values] | None = Field(
        None,
        description="Instead of those two: values, or named groups. The first is the reference.",
    )
    unknown: Literal["error", "drop"] = Field(
        "error", description="For a row whose outcome is missing or not listed."
    )
    label: Wording | None = Field(None, description="What the report calls it.")
    unit: Wording | None = Field(None, description="For the report. It converts nothing.")

    @property
    def groups(self) -> dict[str, list[Any]]:
        """Each class's values by its name. The first class is the reference."""
        if isinstance(self.classes, list):
            return {label(value): [value] for value in self.classes}
        return self.classes or {"negative": self.negative or [], "positive": self.positive or []}

    @property
    def outputs(self) -> int:
        """A model's logits: one for two classes, and otherwise one a class."""
        return len(self.groups) if len(self.groups) > 2 else 1

    @property
    def loss(self) -> Loss:
        return LogLoss()

    def truth(self, rows: Rows) -> Array:
        return targets(rows.outcome, self.outputs)

    def evaluation(
        self, study: Study, model: str, curve: CurvePoints | None
    ) -> Iterator[Method[Any]]:
        arms = study.arms(model)
        for arm in arms:
            # The left-out arm is one test set: each site's rows under the model that never saw it.
            yield Evaluate(study, model, range(1) if arm == "left_out" else study.tested, arm)
        for arm in arms:
            if arm in ("local", "personalised"):
                yield Gain(study, model, study.tested, arm)
        for subgroup in range(len(study.subgroups)):
            yield EvaluateSubgroup(study, model, subgroup)
        if curve:
            yield LearningCurves(study, model, curve)

    @property
    def prediction_names(self) -> list[str]:
        return ["risk"] if self.outputs == 1 else [f"risk_{name}" for name in self.groups]

    def predictions(self, scores: Array) -> Array:
        return risk(scores)

    def onnx_predictions(self, graph: Graph, scores: str) -> str:
        return graph("Sigmoid" if self.outputs == 1 else "Softmax", scores)

    def report(self, study: Study, results: Results) -> OutcomeReport:
        # Imported here because the plotting library takes half a second.
        from fedcohort_strategies.outcomes.classes.report.report import ClassesReport

        return ClassesReport(study, results)

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if not bool(self.positive) == bool(self.negative) == (self.classes is None):
            raise ValueError("give both positive and negative, or else classes.")
        if self.classes is not None and not 2 <= len(self.classes) <= MAX_CLASSES:
            raise ValueError(f"there must be 2 to {MAX_CLASSES} classes.")
        values = [value for group in self.groups.values() for value in group]
        require_distinct(self.classes if isinstance(self.classes, list) else values, "the outcome")
        return self
