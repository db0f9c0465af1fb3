"""What logistic regression and the perceptron share as model families."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from pydantic import model_validator

from fedcohort_core.arrays import Array
from fedcohort_core.protocol.method import Method
from fedcohort_core.results import names
from fedcohort_core.results.results import ModelResults, Results
from fedcohort_core.results.sections import NamedTable, Section, Table
from fedcohort_core.site.site import Site
from fedcohort_core.study.model import CurvePoints
from fedcohort_core.study.study import MAX_TERMS, Study
from fedcohort_strategies.averaging.strategies import AVERAGING
from fedcohort_strategies.dense import personalise
from fedcohort_strategies.dense.network import linear_network
from fedcohort_strategies.dense.settings import Training
from fedcohort_strategies.dense.trainer import Trainer
from fedcohort_strategies.selection import screening
from fedcohort_strategies.selection.selection import Selection

# The strategies that only a private study can run, with the keys that each takes.
PRIVATE_STRATEGIES = {
    "private_gd": frozenset({"learning_rate"}),
    "private_fedavg": frozenset({"local_epochs", "batch_size", "optimizer", "learning_rate"}),
}
_STRATEGY_KEYS = frozenset().union(*(trainer.keys for trainer in AVERAGING.values()), {"matching"})
_STANDARD_ERRORS = {
    "model": "Its standard errors came from the inverse of the information matrix.",
    "clustered": "Its standard errors were clustered by patient, with the sandwich estimator.",
}
_UPDATING = {
    "none": "",
    "recalibrate": "recalibrated the intercept of",
    "fine_tune": "fine-tuned and recalibrated",
}


# A model's `type` key hides the built-in of that name inside its class.
type TrainerClass = type[Trainer[Any]]


class DenseModel(Training):
    """A model of dense layers, whose `strategy` names the trainer that fits it."""

    trainers: ClassVar[Mapping[str, TrainerClass]]

    @property
    def _trainer_class(self) -> TrainerClass:
        """A private strategy has the defaults here, as the private design supplies its own."""
        return self.trainers.get(self.strategy, Trainer)

    def trainer(self, study: Study, name: str) -> Trainer[Any]:
        """Its strategy, for all the study's replicates at once."""
        return self.trainers[self.strategy](study, name)

    def fitting(self, study: Study, name: str) -> Iterator[Method[Any]]:
        if self.screens:
            yield from screening.screenings(study, name)
        if self.select != "none":
            yield Selection(study, name)
        yield from self.trainer(study, name).in_chunks()

    def objections(self, study: Study, name: str) -> Iterator[str]:
        if self.class_weights and self.balance != "weights":
            yield f'class_weights of "{name}" needs balance = "weights".'
        if self.class_weights is not None and len(self.class_weights) != len(study.outcome.groups):
            yield f'class_weights of "{name}" needs one for each class, in order.'
        if self.needs_curvature and linear_network(study).size > MAX_TERMS + 1:
            yield f'"{name}" has more than {MAX_TERMS} terms times classes.'
        yield from super().objections(study, name)

    @property
    def needs_curvature(self) -> bool:
        """Whether fitting it holds a matrix of all its terms by all its terms."""
        return self.screens

    def exposures(self, name: str) -> Iterator[str]:
        if exposure := self._trainer_class.exposure:
            yield f'{exposure} in "{name}"'
        if self.search == "site":
            yield f'the vote on features in "{name}"'
        if self.site_fraction < 1:
            yield f'sampling sites in "{name}"'

    @property
    def strategy_name(self) -> str:
        return self.strategy

    @property
    def needs_privacy(self) -> bool:
        return bool(self.clip) or self.strategy in PRIVATE_STRATEGIES

    @property
    def heavy_modules(self) -> list[str]:
        if self.personalise == "fine_tune":
            return Trainer.heavy_modules
        return self._trainer_class.heavy_modules

    def leaves_folds_out(self, study: Study, name: str) -> bool:
        return self.trainer(study, name).leaves_folds_out

    def learning_curve(self, study: Study, name: str) -> CurvePoints | None:
        return self.trainer(study, name).curve_points

    @property
    def is_personalised(self) -> bool:
        return self.personalise != "none"

    def personalised(self, site: Site, name: str, shared: Array) -> Array:
        return personalise.weights(site, name, shared)

    def fitting_in_words(self, study: Study, name: str, results: Results) -> str:
        model = results.models[name]
        words = [self.trainer(study, name).in_words(results)]
        if model.standard_errors:
            words.append(_STANDARD_ERRORS[model.standard_errors])
        if self.select != "none":
            where = "on a quadratic approximation of the federation's logistic log-likelihood"
            if model.search == "site":
                where = "at each site and a weighted vote"
            search = self.select.replace("_", " ")
            words.append(
                f"Within each split, its features were chosen by a {search} search {where}."
            )
        return " ".join(words)

    def balancing_in_words(self) -> str:
        return "" if self.balance == "none" else self.balance

    def updating_in_words(self) -> str:
        return _UPDATING[self.personalise]

    def count_epochs_a_round(self, results: ModelResults) -> int:
        return results.local_epochs or self.local_epochs

    def concerns(self, results: ModelResults) -> Iterator[str]:
        return self._trainer_class.concerns(self)

    def sections(self, study: Study, name: str, results: ModelResults) -> Iterator[Section]:
        if results.selected is None:
            return
        by_frequency = sorted(results.selection_frequency.items(), key=lambda item: -item[1])
        rows = [
            [
                names.variable(study, feature),
                f"{share:.0%}",
                "yes" if feature in results.selected else "no",
            ]
            for feature, share in by_frequency
        ]
        table = Table(["Feature", "Splits that chose it", "In the saved model"], rows)
        yield Section(
            "Features selected", [NamedTable(f"{name}-selection", table)], f"{name}.selection"
        )

    @model_validator(mode="after")
    def _used_by_the_strategy(self) -> Self:
        keys_by_strategy = {
            name: trainer.keys for name, trainer in self.trainers.items()
        } | PRIVATE_STRATEGIES
        for key in sorted(self.model_fields_set & _STRATEGY_KEYS - keys_by_strategy[self.strategy]):
            takers = ", ".join(
                sorted(name for name, keys in keys_by_strategy.items() if key in keys)
            )
            advice = f"These do: {takers}." if takers else "Nor has any other for this type."
            raise ValueError(f'strategy "{self.strategy}" has no {key}. {advice}')
        if self.search == "site" and self.select == "none":
            raise ValueError("search says where features are selected, so it needs select.")
        self._trainer_class.require_suitable(self)
        return self
