"""The [models.NAME] tables of a study."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from fedcohort_core.settings import Settings

# A strategy is the module of its name in fedcohort_strategies.
Averaging = Literal["fedavg", "fedprox", "fedadam", "fedyogi"]
Stepwise = Literal[Averaging, "fedsgd", "scaffold", "private_gd", "private_fedavg"]
_AVERAGING = set(get_args(Averaging))
_LOCAL = _AVERAGING | {"scaffold", "fedma", "private_fedavg"}
# The settings that only some strategies have.
_STRATEGIES_WITH = {
    "local_epochs": _LOCAL | {"fedsgd"},
    "batch_size": _LOCAL,
    "optimizer": _LOCAL,
    "learning_rate": _LOCAL | {"fedsgd", "private_gd"},
    "site_fraction": _AVERAGING | {"fedsgd"},
    "mu": {"fedprox"},
    "server_learning_rate": {"fedadam", "fedyogi"},
    "matching": {"fedma"},
}


class Matching(Settings):
    variance: float = Field(
        1, gt=0, description="Of a site's neuron about the shared one. Less merges fewer."
    )
    prior_variance: float = Field(1, gt=0, description="Of the shared neurons.")
    gamma: float = Field(1, gt=0, description="More makes new neurons cheaper.")
    popularity: float = Field(1, ge=0, description="Of the prior for neurons that many sites use.")
    sweeps: int = Field(5, ge=0, le=100, description="Times that each site is matched again.")
    growth: float = Field(2, ge=1, le=100, description="How many times wider a layer may get.")


class Training(Settings):
    """The settings of strategies that train by gradient steps. None means "chosen for you"."""

    rounds: int | None = Field(
        None, ge=1, le=100_000, description="Run in full if set; else until converged, at most 300."
    )
    local_epochs: int = Field(
        1,
        ge=1,
        le=1_000,
        description="Passes over a site's rows in a round. FedMA chooses them unless given.",
    )
    batch_size: int | None = Field(
        None, ge=1, description="Rows in a step; by default, by the data's size."
    )
    optimizer: Literal["sgd", "adam"] = Field("sgd", description="Adam starts afresh each round.")
    learning_rate: float | None = Field(
        None, gt=0, description="By default 0.15, or 0.001 for Adam."
    )
    balance: Literal["none", "oversample", "undersample", "weights"] = Field(
        "none", description="Risks are recalibrated after it; coefficients get no standard errors."
    )
    class_weights: list[Annotated[float, Field(ge=1e-6, le=1e6)]] | None = Field(
        None, description='With "weights": one a class, in order. By default inverse prevalence.'
    )
    clip: float | None = Field(
        None,
        ge=1e-3,
        le=1e3,
        description="In a private study, the bound on one patient's contribution.",
    )
    site_fraction: float = Field(
        1, gt=0, le=1, description="The share of the sites that is sampled each round."
    )
    mu: float = Field(0.01, ge=0, description="FedProx's pull to the shared weights.")
    server_learning_rate: float | None = Field(
        None, gt=0, description="Of FedAdam and FedYogi; by default 0.02."
    )
    matching: Matching = Field(Matching(), description="FedMA's settings.")
    select: Literal["none", "bee_colony", "particle_swarm"] = Field(
        "none", description="Select features inside each split."
    )
    search: Literal["federation", "site"] = Field(
        "federation", description='"site" searches at each site and votes, as the paper does.'
    )
    personalise: Literal["none", "recalibrate", "fine_tune"] = Field(
        "none", description="Each site adapts a copy, and keeps it."
    )
    saved: str | None = Field(
        None, description="A saved model's folder at the coordinator, to test with no training."
    )

    @property
    def states_epochs(self) -> bool:
        """Whether the study gives `local_epochs`. If it doesn't, FedMA chooses them."""
        return "local_epochs" in self.model_fields_set

    @property
    def screens(self) -> bool:
        """Whether its features are selected from a logistic fit of the whole federation."""
        return self.select != "none" and self.search == "federation"

    @model_validator(mode="after")
    def _used_by_the_strategy(self) -> Self:
        strategy = getattr(self, "strategy", "")
        for key in sorted(self.model_fields_set & _STRATEGIES_WITH.keys()):
            if strategy not in _STRATEGIES_WITH[key]:
                others = ", ".join(sorted(_STRATEGIES_WITH[key]))
                raise ValueError(f'strategy "{strategy}" has no {key}. These do: {others}.')
        if self.search == "site" and self.select == "none":
            raise ValueError("search says where features are selected, so it needs select.")
        if strategy == "fedsgd" and self.local_epochs > 1:
            raise ValueError('strategy "fedsgd" takes one step a round, so remove local_epochs.')
        return self


class Logistic(Training):
    type: Literal["logistic"]
    strategy: Literal["newton", Stepwise] = Field("newton", description="How the sites train it.")
    l1: Annotated[float, Field(ge=0)] | Literal["auto"] = Field(
        0, description='The LASSO penalty, or "auto" for cross-validation. Needs "newton".'
    )
    l2: float = Field(1, ge=0, description="The ridge penalty.")

    @property
    def hidden(self) -> list[int]:
        return []

    @property
    def widths(self) -> list[int]:
        return []

    @model_validator(mode="after")
    def _newton_alone(self) -> Self:
        if self.strategy != "newton" and self.l1:
            raise ValueError(
                'l1 needs strategy = "newton", which has exact zeros but no private form.'
            )
        if self.strategy == "newton" and self.rounds is not None and self.rounds < 4:
            raise ValueError('strategy "newton" needs at least 4 rounds.')
        return self


class Mlp(Training):
    type: Literal["mlp"]
    strategy: Literal[Stepwise, "fedma"] = Field("fedavg", description="How the sites train it.")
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

    @model_serializer(mode="wrap")
    def _with_stated_epochs(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """To FedMA, `local_epochs = 1` is no restated default, so the study's digest keeps it."""
        table: dict[str, Any] = serialise(self)
        if self.strategy == "fedma" and self.states_epochs:
            table["local_epochs"] = self.local_epochs
        return table


Model = Logistic | Mlp
