"""The model family of the multilayer perceptron."""

from typing import Annotated, Any, Literal

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from fedcohort_core.results.wording import listed
from fedcohort_core.settings import choice_among
from fedcohort_core.study.study import Study
from fedcohort_strategies.averaging.strategies import AVERAGING
from fedcohort_strategies.dense.trainer import Trainer
from fedcohort_strategies.models.dense import PRIVATE_STRATEGIES, DenseModel
from fedcohort_strategies.models.mlp.fedma import FedMa

_TRAINERS: dict[str, type[Trainer[Any]]] = {**AVERAGING, "fedma": FedMa}


class Mlp(DenseModel):
    """A perceptron: hidden layers of rectified linear units, and then the outcome's scores."""

    trainers = _TRAINERS
    has_one_minimum = False

    type: Literal["mlp"]
    strategy: Annotated[str, choice_among([*AVERAGING, *PRIVATE_STRATEGIES, "fedma"])] = Field(
        "fedavg", description="How the sites train it."
    )
    hidden: list[Annotated[int, Field(ge=1)]] = Field(
        [40, 10], min_length=1, max_length=20, description="The widths of the hidden layers."
    )
    l2: float | None = Field(
        None, ge=0, description="By default 0.4 times the root of the rows, or 0 if rounds is set."
    )

    @property
    def widths(self) -> list[int]:
        """The hidden layers as they are laid out: FedMA's have room to grow."""
        growth = self.matching.growth if self.strategy == "fedma" else 1
        return [int(width * growth) for width in self.hidden]

    def architecture(self) -> dict[str, Any]:
        return {"hidden": self.widths}

    def kind_in_words(self, study: Study) -> str:
        return f"a perceptron with ReLU layers of {listed(map(str, self.hidden), 20)} units"

    @model_serializer(mode="wrap")
    def _with_stated_epochs(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """To FedMA, `local_epochs = 1` is no restated default, so the study's digest keeps it."""
        table: dict[str, Any] = serialise(self)
        if self.strategy == "fedma" and self.states_epochs:
            table["local_epochs"] = self.local_epochs
        return table
