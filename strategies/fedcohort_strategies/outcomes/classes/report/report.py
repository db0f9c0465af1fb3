"""The account of how well a study's models predicted an outcome of classes."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, ClassVar, cast

from fedcohort_core.results import names
from fedcohort_core.results.report import OutcomeReport
from fedcohort_core.results.results import Estimate
from fedcohort_core.results.sections import (
    Block,
    Drawing,
    NamedTable,
    Paragraph,
    Section,
    Summary,
    note,
)
from fedcohort_core.results.wording import listed, sentences
from fedcohort_core.study.dictionary import label
from fedcohort_strategies.outcomes.classes.metrics import output_classes
from fedcohort_strategies.outcomes.classes.report import figures, readings, tables
from fedcohort_strategies.outcomes.classes.report.tables import Column

if TYPE_CHECKING:
    from fedcohort_strategies.outcomes.classes.outcome import Classes


_EFFORT_NOTE = (
    "The last accuracy is that of the last round run. The saved model may keep an earlier round's "
    "weights, or a mean of the last rounds'. Bytes are for one split, whereas "
    '<a href="#releases">What left each site</a> counts them all.'
)


class ClassesReport(OutcomeReport):
    """The report on exact results. A design whose results are of another sort changes parts of it.

    compared: the columns of the table of all models, by title.
    """

    compared: ClassVar[Mapping[str, Column]] = {
        "AUROC within sites": Column("auroc", "within"),
        "AUROC, all rows": Column("auroc", "all"),
        "AUPRC within sites": Column("auprc", "within"),
        "Brier score, all rows": Column("brier", "all"),
    }

    def headline(self, name: str) -> str:
        if area := self.results.models[name].metrics["federated"].within["auroc"]:
            return self._predicts("within a site", area)
        return self.headline_on_all_rows(name, "for a result to be shown")

    def headline_on_all_rows(self, name: str, too_few_for: str) -> str:
        """The headline by the AUROC on all rows.

        too_few_for: ends the sentence if there is no such AUROC.
        """
        if not (area := self.results.models[name].metrics["federated"].all["auroc"]):
            return f"has too few test patients {too_few_for}."
        if self.results.sites_left_out_of_all:
            return self._predicts("on the sites' rows together", area)
        return self._predicts("over all sites", area)

    def _predicts(self, scope: str, area: Estimate) -> str:
        outcome = names.outcome(self.study)
        words = f'predicts "{outcome}" with an AUROC {scope} of {readings.auroc(area)}.'
        if left_out := len(self.results.sites_left_out_of_all):
            sites = len(self.results.sites)
            words += (
                f" That rests on {sites - left_out} of the {sites} sites, which have enough in "
                "each class."
            )
        return words

    def joining(self, name: str) -> str:
        return readings.joining(self.results.models[name])

    def calibration(self, name: str) -> str:
        return readings.calibration(self.results.models[name])

    def elsewhere(self, name: str) -> str:
        return readings.elsewhere(self.results.models[name])

    def warnings(self, name: str) -> Iterator[str]:
        return readings.leakage(self.results.models[name])

    def concerns(self, name: str) -> Iterator[str]:
        return readings.miscalibration(self.results.models[name])

    def patient_figures(self) -> list[Block]:
        ratios = figures.class_ratios(self.study, self.results)
        return [Drawing("class-ratios", ratios, "The ratio of the classes at each site.")]

    def comparison(self) -> list[Block]:
        study = self.study
        results = self.results
        advice = ""
        if "local" in next(iter(results.models.values())).metrics:
            advice = (
                "Compare arms within sites: on all rows, a local model gets credit for knowing its "
                "own site's prevalence, which helps no doctor."
            )
        effort = tables.effort(study, results)
        blocks: list[Block] = [
            NamedTable("comparison", tables.comparison(results, self.compared)),
            note(self.intervals_note(), advice),
            Drawing(
                "learning",
                figures.learning(study, results),
                "Learning curves of the federated models, on the test rows of up to ten splits. "
                "They steered no training. Accuracy is rounded, to 0.01 unless the test rows are "
                "few.",
            ),
            NamedTable("effort", effort),
        ]
        if effort:
            blocks.append(Paragraph(_EFFORT_NOTE, is_note=True, is_markup=True))
        return blocks

    def intervals_note(self) -> str:
        """What the figures of the comparison are, and what their intervals are about."""
        subject = "Results" if len(self.study.tested) == 1 else "Means over the test splits,"
        return f"{subject} with 95% intervals for new patients."

    def sections(self, name: str) -> Iterator[Section]:
        model = self.results.models[name]
        yield self._by_site(name)
        if spread := tables.heterogeneity(model):
            explanation = note(
                "The random-effects mean weights the sites shown more equally than the mean within "
                "sites does, and pools AUROC as a logit and observed over expected as a logarithm. "
                "So the two means differ."
            )
            blocks: list[Block] = [NamedTable(f"{name}-heterogeneity", spread), explanation]
            yield Section("How sites differ", blocks, f"{name}.heterogeneity")
        yield self._on_all_rows(name)
        if within := tables.performance(model, "within"):
            blocks = [NamedTable(f"{name}-within", within), note(self.within_note(name))]
            yield Section("Within sites", blocks, f"{name}.within")
        if model.subgroups:
            yield self._subgroups(name)

    def _by_site(self, name: str) -> Section:
        model = self.results.models[name]
        caption = (
            "Results by site with 95% intervals. For a new site, if there are three to go by, it "
            "is a random-effects prediction interval."
        )
        blocks: list[Block] = [
            Drawing(f"{name}-sites", figures.forest(model), caption),
            NamedTable(f"{name}-sites", tables.sites(model)),
            NamedTable(f"{name}-sites-all-metrics", tables.every_site_metric(model), on_page=False),
            note(self.withheld_site_note(), self.within_note(name)),
        ]
        return Section("Did joining help?" if model.gain else "By site", blocks, f"{name}.sites")

    def _on_all_rows(self, name: str) -> Section:
        model = self.results.models[name]
        source = "From" if len(self.study.tested) == 1 else "Over all splits, from"
        caption = (
            f"{source} bins of at least {self.results.min_cell} patients. Straight lines join the "
            "points, so with few bins the ROC curve has less area than the AUROC."
        )
        left_out = ", ".join(self.results.sites_left_out_of_all)
        blocks: list[Block] = [
            Drawing(f"{name}-curves", figures.curves(model), caption),
            NamedTable(f"{name}-all", tables.performance(model, "all")),
            note(
                self.flagging_note(),
                left_out and f"These rows leave out {left_out}.",
                self.withheld_count_note(),
            ),
        ]
        return Section("On all test rows", blocks, f"{name}.all")

    def _subgroups(self, name: str) -> Section:
        results = self.results
        notes = [
            f"A dash is withheld: it rests on fewer than {results.min_cell} patients, here or "
            "after a subtraction."
        ]
        if results.subgroups_with_remainder:
            notes.append(
                f'"A few others" are the fewer than {results.min_cell} test patients who are in no '
                "other shown subgroup of that feature."
            )
        table = tables.subgroups(self.study, results, results.models[name])
        blocks: list[Block] = [NamedTable(f"{name}-subgroups", table), note(*notes)]
        return Section("Subgroups", blocks, f"{name}.subgroups", link=f"Subgroups: {name}")

    def withheld_site_note(self) -> str:
        """Why a site may have a dash for a result."""
        return (
            f"A dash is withheld: the site has fewer than {self.results.min_cell} test patients in "
            "a class, or fewer than its own policy asks. Its steward has the result."
        )

    def withheld_count_note(self) -> str:
        """Why a metric that counts predictions may be missing. Format 1 withheld none."""
        if self.results.thresholds is None:
            return ""
        return (
            "A metric that counts predictions is withheld if a count would rest on fewer than "
            f"{self.results.min_cell} patients, here or after a subtraction."
        )

    def within_note(self, name: str) -> str:
        """Which sites the mean within sites covers."""
        federated = self.results.models[name].metrics["federated"]
        if not federated.within["auroc"]:
            return ""
        is_a_site_withheld = not all(site["auroc"] for site in federated.sites.values())
        weighting = "The mean within sites weights each site by its test rows."
        return sentences(
            weighting, self.coverage_of_the_mean(is_a_site_withheld=is_a_site_withheld)
        )

    def coverage_of_the_mean(self, *, is_a_site_withheld: bool) -> str:
        """What the mean within sites does about the sites that show no result."""
        if left_out := self.results.sites_left_out_of_all:
            return f"It leaves out {listed(left_out, 12)}."
        if is_a_site_withheld and self.results.format > 1:
            return "It includes the withheld sites, except where they have no value."
        return ""

    def flagging_note(self) -> str:
        """From which risk a patient counts as flagged."""
        if self.results.format == 1 and self.study.validation.threshold == "prevalence":
            rule = "Each arm flags a patient from the prevalence in its own training rows."
        elif risks := self._thresholds():
            rule = f"Every arm flags a patient from a risk of {risks}."
        else:
            rule = (
                "A patient is flagged from a risk equal to the class's share of the training rows."
            )
        return f"{rule} Accuracy goes by the likeliest class."

    def _thresholds(self) -> str:
        """Each class's threshold, such as '0.25 for the class "positive"'; or "" if unknown."""
        risks = self.results.thresholds or {}
        declared = self.study.validation.threshold
        if not risks and declared != "prevalence":
            risks = dict.fromkeys(output_classes(self.study), declared)
        return listed((f'{risk:.10g} for the class "{name}"' for name, risk in risks.items()), 20)

    def threshold_in_words(self) -> str:
        """The threshold, as the methods section gives it."""
        if self.study.validation.threshold != "prevalence":
            return f"{self.study.validation.threshold:.10g}"
        risks = self._thresholds()
        return "the prevalence in the training rows" + (f" ({risks})" if risks else "")

    def definition(self) -> str:
        outcome = cast("Classes", self.study.outcome)
        if isinstance(outcome.classes, list):
            classes = f"its classes were {listed(outcome.groups, 20)}"
        else:
            groups = outcome.groups.items()
            classes = "; ".join(
                f"{name} was {listed(map(label, values), 12)}" for name, values in groups
            )
        column = f'the column "{outcome.column}"'
        if outcome.label:
            column = f'"{names.with_unit(self.study, outcome.column)}", from {column}'
        return f"The outcome was {column}: {classes}."

    def measures(self) -> str:
        words = [
            "We measured discrimination (AUROC, average precision), calibration (slope, intercept, "
            "observed over expected), the Brier score and net benefit. Sensitivity, specificity, "
            f"precision, F1 and net benefit used a threshold of {self.threshold_in_words()}."
        ]
        if self.study.outcome.outputs > 1:
            words.append("Each class was set against the rest, and the results averaged.")
        reuse = ", allowing for their reuse across splits" if len(self.study.tested) > 1 else ""
        words.append(f"The 95% intervals reflect the sampling of patients{reuse}.")
        if any(model.gain for model in self.results.models.values()):
            words.append("Differences in AUROC used DeLong's paired variance.")
        return " ".join(words)

    def model_output(self) -> str:
        return f"Probabilities; the threshold is {self.threshold_in_words()}."

    def summary(self) -> Summary:
        table = tables.for_terminal(
            self.results,
            title="AUROC within sites",
            headline=Column("auroc", "within"),
            others=["auroc", "accuracy", "log_loss"],
        )
        advice = "Compare arms within sites (95% interval). The other columns are on all test rows."
        return Summary(table, [advice])
