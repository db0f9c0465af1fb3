"""The report of a private study."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from fedcohort_core.results.drawing import WIDTH, as_svg, shared_legend, short_labels
from fedcohort_core.results.report import OutcomeReport
from fedcohort_core.results.results import Estimate, Results, TradeoffPoint
from fedcohort_core.results.sections import (
    Block,
    Drawing,
    NamedTable,
    Paragraph,
    Section,
    Summary,
    Table,
    main_section,
    note,
)
from fedcohort_core.results.wording import estimate, plural
from fedcohort_core.study.study import Study
from fedcohort_strategies.designs import reporting
from fedcohort_strategies.designs.horizontal import concerns, patients, statements
from fedcohort_strategies.designs.horizontal.report import (
    PERCENTAGES,
    HorizontalReport,
    about_patients,
)
from fedcohort_strategies.outcomes.classes.metrics import METRICS
from fedcohort_strategies.outcomes.classes.report import tables
from fedcohort_strategies.outcomes.classes.report.report import ClassesReport
from fedcohort_strategies.outcomes.classes.report.tables import Column


class NoisyClassesReport(ClassesReport):
    """The account of results that come from one noisy histogram."""

    compared = {
        "AUROC, all rows": Column("auroc", "all"),
        "AUPRC, all rows": Column("auprc", "all"),
        "Accuracy, all rows": Column("accuracy", "all"),
    }

    def headline(self, name: str) -> str:
        """The result on all rows. The mean within sites covers only those the noise spared."""
        return self.headline_on_all_rows(name, "to rise above the noise")

    def withheld_site_note(self) -> str:
        return (
            "A dash is swamped by noise, or has no private form. Each steward has their own exact "
            "results."
        )

    def withheld_count_note(self) -> str:
        return ""

    def coverage_of_the_mean(self, *, is_a_site_withheld: bool) -> str:
        if is_a_site_withheld:
            return "It covers only the sites shown, so prefer the result on all rows."
        return ""

    def measures(self) -> str:
        return (
            "Performance was estimated from noisy counts of test patients by class and band of "
            f"risk, with a threshold of {self.threshold_in_words()}. The 95% intervals include "
            "the noise."
        )

    def summary(self) -> Summary:
        headline = Column("auroc", "all")
        table = tables.for_terminal(self.results, "AUROC (95% interval)", headline, ["accuracy"])
        return Summary(
            table, ["These are on all sites' test rows together, and include the noise."]
        )


class PrivateReport(HorizontalReport):
    """The horizontal report, with the guarantee and without what has no private form."""

    counts_are = "carry noise."

    def __init__(self, study: Study, results: Results, performance: OutcomeReport) -> None:
        super().__init__(study, results, performance)
        assert study.privacy
        assert results.privacy
        self._budget = study.privacy
        self._spent = results.privacy

    def answer(self) -> list[str]:
        simulated = ", were this not a simulation" if self.results.simulated else ""
        return [
            self.opening(f"Trained on {self.training_size()}"),
            "All that left each site is differentially private for each patient, with epsilon "
            f"{self._budget.epsilon:g} and delta {self._budget.delta:g}{simulated}.",
            "Whether joining helped is known at each site alone, and was not sent.",
        ]

    def size(self) -> str:
        return about_patients(self.totals.patients)

    def data_concerns(self) -> Iterator[str]:
        yield from concerns.scarcity(self.study, self.results)
        yield "Calibration is not measured, and clipping can bias risks. Check it at each site."
        yield "AUROC comes from a few bands of risk, with an allowance for the order within them."

    def count_splits(self) -> int:
        return 1

    def dropped_rows(self) -> str:
        return ""

    def table_one(self) -> list[Block]:
        noise = note(
            "Counts carry noise, so they may not add up. A dash is swamped by that noise. "
            "Quartiles are interpolated within bands of the declared range."
        )
        table = patients.table_one(self.study, self.results, with_tests=False)
        return [NamedTable("table-1", table), noise, note(PERCENTAGES)]

    def comparison(self) -> Iterator[Section]:
        yield from super().comparison()
        if points := self._spent.tradeoff:
            caption = (
                "What-if runs, scored on the test rows without noise: the mean and the middle 95% "
                "of the repeats."
            )
            blocks: list[Block] = [
                Drawing("tradeoff", _tradeoff_figure(points), caption),
                NamedTable("tradeoff", _tradeoff_table(points)),
            ]
            yield main_section("Accuracy against epsilon", "tradeoff", blocks)

    def releases(self) -> list[Block]:
        sites = self._spent.sites.items()
        rows = [[name, f"{spent.epsilon:.4g}", f"{spent.delta:g}"] for name, spent in sites]
        return [
            *super().releases(),
            Paragraph("Every number in these messages carried noise."),
            NamedTable("privacy", Table(["Site", "Epsilon spent", "Delta"], rows)),
        ]

    def protection(self) -> str:
        whose_noise = (
            "shared between the sites" if self.study.shares_noise else "that each site added"
        )
        return (
            f"all that they sent was ({self._budget.epsilon:g}, {self._budget.delta:g})-"
            "differentially private for the addition or removal of one patient, by Gaussian noise "
            f"{whose_noise}"
        )

    def preparation(self) -> str:
        scaling = "Predictors were scaled by declared ranges and noisy moments."
        return f"{statements.predictors(self.study)} {scaling}"

    def missing_data(self) -> str:
        imputation = "Missing values took a declared constant, or else the noisy training mean."
        return reporting.missing_data(self.study, imputation)

    def fitting(self, name: str) -> str:
        model = self.results.models[name]
        return (
            f", trained by the private form of the {model.strategy} strategy for "
            f"{plural(model.kept_round or 0, 'round')}, with clipping at {model.clip:.2g}."
        )

    def random_splits(self) -> str:
        chance = self.study.validation.test_fraction
        return (
            f"A keyed hash made each patient a test patient with chance {chance:.0%}. The final "
            f"model was trained on the others, {self.training_size()}."
        )

    def site_comparison(self) -> str:
        return ""


def _tradeoff_table(points: list[TradeoffPoint]) -> Table:
    rows = [
        [name, f"{point.epsilon or math.inf:g}", *map(estimate, point.models[name].values())]
        for name in points[0].models
        for point in points
    ]
    return Table(["Model", "Epsilon", "AUROC", "Accuracy"], rows, 2)


@as_svg
def _tradeoff_figure(points: list[TradeoffPoint]) -> Figure:
    figure = Figure((WIDTH - 1, 2.5))
    spacing = {"wspace": 0.25, "left": 0.05, "right": 1, "top": 1, "bottom": 0}
    panels = figure.subplots(1, 2, gridspec_kw=spacing)
    places = np.arange(len(points))
    models = list(points[0].models)
    no_estimate = Estimate(mean=math.nan, low=math.nan, high=math.nan)
    for panel, metric in zip(panels, ("auroc", "accuracy"), strict=True):
        for name, short_name in zip(models, short_labels(models), strict=True):
            values = [point.models[name][metric] or no_estimate for point in points]
            means = [value.mean for value in values]
            lows = [value.low for value in values]
            highs = [value.high for value in values]
            (line,) = panel.plot(places, means, marker="o", markersize=4, label=short_name)
            panel.fill_between(places, lows, highs, color=line.get_color(), alpha=0.15, linewidth=0)
        ticks = [f"{point.epsilon:g}" if point.epsilon else "none" for point in points]
        panel.set_xticks(places, ticks)
        panel.set(title=METRICS[metric].title, xlabel="Epsilon")
    shared_legend(figure, panels[:1], below=0.55)
    return figure
