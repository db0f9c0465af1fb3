"""The keys of a model made of dense layers, and what follows from its layers alone."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from fedcohort_core.arrays import Array
from fedcohort_core.settings import Settings
from fedcohort_core.site.site import Site
from fedcohort_core.study.model import Model, Standardisation
from fedcohort_core.study.study import Study
from fedcohort_strategies.dense.network import Network, network_with
from fedcohort_strategies.dense.steps import Learner

if TYPE_CHECKING:
    from fedcohort_core.saved.onnx_model import Graph


class Matching(Settings):
    """How FedMA matches the sites' neurons."""

    variance: float = Field(
        1, gt=0, description="Of a site's neuron about the shared one. Less merges fewer."
    )
    prior_variance: float = Field(1, gt=0, description="Of the shared neurons.")
    gamma: float = Field(1, gt=0, description="More makes new neurons cheaper.")
    popularity: float = Field(1, ge=0, description="Of the prior for neurons that many sites use.")
    sweeps: int = Field(5, ge=0, le=100, description="Times that each site is matched again.")
    growth: float = Field(2, ge=1, le=100, description="How many times wider a layer may get.")


class Training(Model):
    """The keys of a model that is trained by gradients. None means "chosen for you"."""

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

    # Each family declares these keys itself, since their order is part of a study's digest.
    if TYPE_CHECKING:
        strategy: str
        l2: float | None

    has_one_minimum: ClassVar[bool]
    """Whether its loss is convex, so that training aims at the minimum and need not stop early."""

    @property
    def widths(self) -> list[int]:
        """The hidden layers as they are laid out."""
        return []

    def network(self, study: Study) -> Network:
        """The layout of its weights."""
        return network_with(len(study.encoding.terms), *self.widths, study.outcome.outputs)

    def learner(self, site: Site, name: str) -> Learner:
        """What takes its gradient steps on the site's rows."""
        # Imported here so that only a site that takes gradient steps pays for importing torch.
        from fedcohort_strategies.dense.learner import DenseLearner

        return site.cached("learner", name, lambda: DenseLearner(site, name, self))

    @property
    def states_epochs(self) -> bool:
        """Whether the study gives `local_epochs`. If it doesn't, FedMA chooses them."""
        return "local_epochs" in self.model_fields_set

    @property
    def screens(self) -> bool:
        """Whether its features are selected from a logistic fit of the whole federation."""
        return self.select != "none" and self.search == "federation"

    def count_parameters(self, study: Study) -> int:
        return self.network(study).size

    def scores(self, study: Study, parameters: Array, inputs: Array) -> Array:
        return self.network(study).logits(parameters, inputs)

    def count_values_a_row(self, study: Study) -> int:
        return max(self.network(study).widths)

    def card(self, study: Study) -> dict[str, Any]:
        return {"widths": self.network(study).widths}

    def restandardised(
        self, study: Study, parameters: Array, fitted: Standardisation, saved: Standardisation
    ) -> Array:
        """The first layer takes up the change, so a row with no gap keeps its score."""
        parameters = parameters.copy()
        first_layer = self.network(study).layers(parameters)[0]
        slopes = first_layer[:, :-1] * fitted.factor
        first_layer[:, -1] += slopes @ (saved.mean - fitted.mean)
        first_layer[:, :-1] = slopes / np.where(saved.factor > 0, saved.factor, 1)
        return parameters

    def onnx_scores(self, graph: Graph, study: Study, parameters: Array, inputs: str) -> str:
        signal = inputs
        for depth, layer in enumerate(self.network(study).layers(parameters)):
            if depth:
                signal = graph("Relu", signal)
            signal = graph("Add", graph("MatMul", signal, layer[:, :-1].T), layer[:, -1])
        return signal


def training_of(study: Study, model: str) -> Training:
    """The keys of a model that is known to be made of dense layers."""
    settings = study.models[model]
    assert isinstance(settings, Training)
    return settings


def network_of(study: Study, model: str) -> Network:
    """The layout of the weights of a model that is known to be made of dense layers."""
    return training_of(study, model).network(study)
