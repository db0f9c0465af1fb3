"""The design of a horizontal study: describe and standardise, then fit and test each model."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from fedcohort_core.arrays import Array
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method
from fedcohort_core.results.report import StudyReport
from fedcohort_core.results.results import ModelResults, Results, Totals
from fedcohort_core.saved.saved_model import SavedModel
from fedcohort_core.settings import Settings
from fedcohort_core.site.rows import Rows
from fedcohort_core.site.splits import stratified_roles
from fedcohort_core.study.encoding import Scaling
from fedcohort_core.study.study import MAX_SUBGROUPS, MAX_TERMS, Arm, Study
from fedcohort_strategies.prepare import totals
from fedcohort_strategies.prepare.census import TrainingCensus
from fedcohort_strategies.prepare.coverage import Cover
from fedcohort_strategies.prepare.oddities import SiteOutlierCheck
from fedcohort_strategies.prepare.quantiles import Quantiles, TableQuartiles
from fedcohort_strategies.prepare.standardise import Standardise
from fedcohort_strategies.prepare.table_one import TableOne
from fedcohort_strategies.registry import MODELS, OUTCOMES


class HorizontalDesign(Study):
    """Sites with the same columns train together on secure sums, and test on their own rows."""

    outcome_kinds = OUTCOMES
    model_families: ClassVar[Mapping[str, type[Settings]]] = MODELS

    def methods(self) -> list[Method[Any]]:
        methods = self.preparation()
        for model in self.models:
            methods += [*self.fitting(model), *self.testing(model)]
        return methods

    def preparation(self) -> list[Method[Any]]:
        """The methods that come before any model, and leave the sites their scaling."""
        return [TrainingCensus(self), *self.description(), Quantiles(self), Standardise(self)]

    def description(self) -> list[Method[Any]]:
        """The methods that settle who is in the results, and describe those patients."""
        methods: list[Method[Any]] = [Cover(self)]
        if self.report.table_one:
            methods += [TableQuartiles(self), TableOne(self)]
        return [*methods, SiteOutlierCheck(self)]

    def fitting(self, model: str) -> Iterator[Method[Any]]:
        """The methods that fit one model."""
        return self.models[model].fitting(self, model)

    def testing(self, model: str) -> Iterator[Method[Any]]:
        """The methods that test one model."""
        return self.outcome.evaluation(self, model, self.models[model].learning_curve(self, model))

    def arms(self, model: str) -> list[Arm]:
        is_wanted: dict[Arm, bool] = {
            "federated": True,
            "local": "local" in self.validation.compare,
            "pooled": self.has_pooled_arm and self.simulated,
            "personalised": self.models[model].is_personalised,
            "left_out": self.validation.leave_one_site_out,
        }
        return [arm for arm in is_wanted if is_wanted[arm]]

    def draw_roles(self, rows: Rows, secret: bytes, place: int = 0) -> Array:
        return stratified_roles(self, rows, secret, place)

    def saved_model(self, name: str, parameters: Array, scaling: Scaling) -> SavedModel:
        return SavedModel.of(self, name, parameters, scaling).rounded(scaling.rows[0])

    def complete(self, history: History, results: Results) -> None:
        if not self.report.table_one:
            results.table_one = None
        results.totals = results.totals or self.totals(results)
        for name in self.models:
            results.model(name).type = self.models[name].type
            self.publish_origin(name, history, results.model(name))

    def publish_origin(self, name: str, history: History, results: ModelResults) -> None:
        """Add to a model's results how it was made, and what that took."""
        fitting = [
            release
            for release in history.plan.values()
            if release.stage.fits_model and release.stage.model == name
        ]
        costs = [history.costs[stage] for stage in {release.stage.name for release in fitting}]
        results.strategy = self.models[name].strategy_name
        results.rounds = sum(cost.exchanges for cost in costs)
        results.train_seconds = sum(cost.seconds for cost in costs)
        results.bytes_sent = history.bytes_sent(fitting)
        self.models[name].publish(self, name, history, results)

    def totals(self, results: Results) -> Totals:
        return totals.totals(self, results)

    def report_on(self, results: Results) -> StudyReport:
        # Imported here because the plotting library takes half a second.
        from fedcohort_strategies.designs.horizontal.report import HorizontalReport

        return HorizontalReport(self, results, self.outcome.report(self, results))

    @property
    def heavy_modules(self) -> list[str]:
        return sorted({module for model in self.models.values() for module in model.heavy_modules})

    @property
    def exposures(self) -> list[str]:
        exposures = ["leave_one_site_out"] if self.validation.leave_one_site_out else []
        for name, model in self.models.items():
            exposures += model.exposures(name)
        return exposures

    def objections(self) -> Iterator[str]:
        yield from self.privacy_objections()
        yield from super().objections()
        if not self.encoding.terms:
            yield f"the features make 0 terms; 1 to {MAX_TERMS} are allowed."
        if len(self.subgroups) > MAX_SUBGROUPS:
            yield f"there are {len(self.subgroups)} subgroups; the limit is {MAX_SUBGROUPS}."
        for name, model in self.models.items():
            yield from model.objections(self, name)

    def privacy_objections(self) -> Iterator[str]:
        """The settings that don't go with having, or not having, a [privacy] table."""
        has_fill = any(feature.fill is not None for feature in self.features.values())
        if has_fill or any(model.needs_privacy for model in self.models.values()):
            yield "fill, clip and the private strategies need a [privacy] table."
