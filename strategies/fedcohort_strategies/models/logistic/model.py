"""The model family of logistic regression."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedcohort_core.protocol.history import History
from fedcohort_core.results.results import ModelResults
from fedcohort_core.results.sections import Section
from fedcohort_core.settings import choice_among
from fedcohort_core.study.study import Study
from fedcohort_strategies.averaging.strategies import AVERAGING
from fedcohort_strategies.dense.trainer import Trainer
from fedcohort_strategies.models.dense import PRIVATE_STRATEGIES, DenseModel
from fedcohort_strategies.regression import coefficients
from fedcohort_strategies.regression.newton import Newton

_TRAINERS: dict[str, type[Trainer[Any]]] = {"newton": Newton, **AVERAGING}


class Logistic(DenseModel):
    """Logistic regression: a dense model with no hidden layer, which has an equation to publish."""

    trainers = _TRAINERS
    has_one_minimum = True

    type: Literal["logistic"]
    strategy: Annotated[str, choice_among([*_TRAINERS, *PRIVATE_STRATEGIES])] = Field(
        "newton", description="How the sites train it."
    )
    l1: Annotated[float, Field(ge=0)] | Literal["auto"] = Field(
        0.0, description='The LASSO penalty, or "auto" for cross-validation. Needs "newton".'
    )
    l2: float = Field(1, ge=0, description="The ridge penalty.")

    @property
    def is_exact(self) -> bool:
        """Whether it is fitted to the minimum of its loss, and not by steps that approach it."""
        return self.strategy == "newton"

    @property
    def needs_curvature(self) -> bool:
        return self.is_exact or self.screens

    def kind_in_words(self, study: Study) -> str:
        if study.outcome.outputs > 1:
            return "multinomial logistic regression"
        return "logistic regression"

    def publish(self, study: Study, name: str, history: History, results: ModelResults) -> None:
        coefficients.publish(study, name, history, results)

    def sections(self, study: Study, name: str, results: ModelResults) -> Iterator[Section]:
        # Imported here because the plotting library takes half a second.
        from fedcohort_strategies.models.logistic import equation

        yield from super().sections(study, name, results)
        if results.coefficients:
            yield equation.section(study, name, results)

    @model_validator(mode="after")
    def _lasso_by_newton(self) -> Self:
        if self.l1 and not self.is_exact:
            raise ValueError(
                'l1 needs strategy = "newton", which has exact zeros but no private form.'
            )
        return self
