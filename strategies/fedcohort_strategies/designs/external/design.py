"""The design of an external validation."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method, Releases, as_usual
from fedcohort_core.results.report import StudyReport
from fedcohort_core.results.results import ModelResults, Results
from fedcohort_core.saved.saved_model import MISIMPUTES, SavedModel
from fedcohort_core.site.rows import Rows
from fedcohort_core.site.splits import TEST
from fedcohort_core.study.encoding import Scaling
from fedcohort_core.study.study import Arm
from fedcohort_strategies.designs.horizontal.design import HorizontalDesign
from fedcohort_strategies.prepare import standardise
from fedcohort_strategies.prepare.census import Census
from fedcohort_strategies.prepare.requests.preparation import SetScaling
from fedcohort_strategies.prepare.standardise import Moments, Standardise

VALIDATION_KEYS = "subgroups", "threshold"


class AdoptSavedModel(Standardise):
    """Tells the sites the saved model's means and spreads, in place of learning any."""

    def releases(self) -> Releases:
        return as_usual(SetScaling)

    def start(self, history: History) -> Moments:
        assert history.saved
        scaling = history.saved.scaling
        is_used = scaling.factor > 0
        return Moments(
            history.min_cell,
            scaling.quantiles,
            step=standardise.ADOPT,
            classes=scaling.classes,
            common=is_used,
            present=is_used,
            mean=scaling.mean,
            factor=scaling.factor,
            imputes_built_terms=scaling.imputes_built_terms,
        )

    def conclude(self, state: Moments, history: History) -> None:
        super().conclude(state, history)
        assert history.saved
        (model,) = self.study.models
        history.set_parameters(model, range(1), history.saved.weights[None])

    def publish(self, state: Moments, history: History, results: Results) -> None:
        results.training_rows = None
        results.omitted_terms = {}
        results.quantiles = standardise.published_quantiles(self.study, state.quantiles[0])


class ExternalDesign(HorizontalDesign):
    """Sites test the one model that the key `saved` names, on all their rows."""

    def preparation(self) -> list[Method[Any]]:
        return [Census(self), *self.description(), AdoptSavedModel(self)]

    def fitting(self, model: str) -> Iterator[Method[Any]]:
        return iter(())

    def testing(self, model: str) -> Iterator[Method[Any]]:
        return self.outcome.evaluation(self, model, None)

    def arms(self, model: str) -> list[Arm]:
        return ["federated"]

    @property
    def has_pooled_arm(self) -> bool:
        return False

    @property
    def tested(self) -> range:
        return range(1)

    def draw_roles(self, rows: Rows, secret: bytes, place: int = 0) -> Array:
        return np.full((1, len(rows)), TEST, dtype=np.uint8)

    def saved_model(self, name: str, parameters: Array, scaling: Scaling) -> SavedModel:
        """Its means and spreads were rounded when it was first saved."""
        return SavedModel.of(self, name, parameters, scaling)

    def publish_origin(self, name: str, history: History, results: ModelResults) -> None:
        saved = history.saved
        assert saved
        results.strategy = saved.family.strategy_name
        results.trained_in = saved.study.name
        results.rounds = results.bytes_sent = 0
        results.train_seconds = 0
        if saved.may_misimpute:
            results.cautions.insert(0, MISIMPUTES)

    def report_on(self, results: Results) -> StudyReport:
        # Imported here because the plotting library takes half a second.
        from fedcohort_strategies.designs.external.report import ExternalReport

        return ExternalReport(self, results, self.outcome.report(self, results))

    @property
    def heavy_modules(self) -> list[str]:
        return []

    def objections(self) -> Iterator[str]:
        model, *others = self.models.values()
        training_keys = model.model_fields_set - {"type", "saved", *model.architecture()}
        splitting_keys = self.validation.model_fields_set - set(VALIDATION_KEYS)
        if self.privacy or others or training_keys or splitting_keys:
            yield (
                "a study of a saved model has that one model, with no settings for training, "
                "splitting or privacy. `fedcohort validate` writes one."
            )
        yield from super().objections()
