"""The report of a horizontal study. The private and the external design change parts of it."""

from collections.abc import Iterator

from fedcohort_core.results import names
from fedcohort_core.results.report import OutcomeReport, StudyReport
from fedcohort_core.results.results import CountsByName, Results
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
from fedcohort_core.results.wording import listed, plural, sentences
from fedcohort_core.study.study import Study
from fedcohort_strategies.designs import reporting, tripod
from fedcohort_strategies.designs.horizontal import cohort_methods, concerns, patients, statements

PERCENTAGES = (
    "A percentage is of the column's patients, or of the variable's counts together if those come "
    "to more."
)
_BYTES_NOTE = (
    "Bytes are those of the numbers alone. <code>fedcohort audit</code> at a site shows more, "
    "since it also counts each message's header, receipts, the handshake, and any message that "
    "was sent again."
)


class HorizontalReport(StudyReport):
    """The patients, the outcome's account of each model, and what left each site.

    achievement: what the methods section says that the study did.
    counts_are: how the flow figure's counts differ from the true ones.
    """

    achievement = "developed and validated the models"
    counts_are = "by class are rounded to the nearest 5."

    def __init__(self, study: Study, results: Results, performance: OutcomeReport) -> None:
        self.study = study
        self.results = results
        self.performance = performance
        self.first_model = next(iter(results.models))
        totals = results.totals or study.totals(results)
        assert totals
        results.totals = self.totals = totals

    def answer(self) -> list[str]:
        return [
            self.opening(f"Trained on {self.training_size()}"),
            self.performance.joining(self.first_model),
            self.performance.elsewhere(self.first_model),
        ]

    def opening(self, data: str) -> str:
        """The first sentence of the answer. data: what the model was trained or tested on."""
        sites = plural(len(self.results.sites), "site")
        name = self.first_model
        return f'{data} at {sites}, the model "{name}" {self.performance.headline(name)}'

    def size(self) -> str:
        """All that was analysed, for training and for testing."""
        if self.totals.rows:
            return f"{self.totals.rows:,} records"
        if not self.totals.patients and (shown := concerns.shown_rows(self.results)):
            return f"over {shown:,} records"
        return about_patients(self.totals.patients)

    def training_size(self) -> str:
        """What the saved model was trained on."""
        if 0 not in self.study.tested:
            return self.size()
        if self.results.training_rows:
            return f"about {self.results.training_rows:,} records"
        return about_patients(self.totals.training_patients)

    def concerns(self) -> list[str]:
        models_by_concern: dict[str, list[str]] = {}
        for name, model in self.results.models.items():
            of_this_model = [
                *self.performance.warnings(name),
                *model.cautions,
                *self.performance.concerns(name),
                *self.fitting_concerns(name),
            ]
            for concern in of_this_model:
                models_by_concern.setdefault(concern, []).append(name)
        return [
            *concerns.odd_sites(self.study, self.results),
            *self.data_concerns(),
            *(f"{', '.join(models)}: {concern}" for concern, models in models_by_concern.items()),
            *reporting.omissions(self.results, names.terms(self.study)),
            *self.results.notes,
        ]

    def data_concerns(self) -> Iterator[str]:
        """What a reviewer would ask about the data and their use."""
        yield from concerns.scarcity(self.study, self.results)
        yield from concerns.analysis(self.study, self.results)

    def fitting_concerns(self, name: str) -> Iterator[str]:
        """What a reviewer would ask about how one model was fitted."""
        return self.study.models[name].concerns(self.results.models[name])

    def sections(self) -> Iterator[Section]:
        results = self.results
        yield main_section("Patients", "patients", self.flow())
        if results.attrition:
            yield self._attrition(results.attrition)
        if results.table_one:
            yield Section("Table 1", self.table_one(), "table-1", link="Table 1")
        yield from self.comparison()
        for name, model in self.study.models.items():
            yield main_section(f"Model: {name}", f"model-{name}")
            yield from self.performance.sections(name)
            yield from model.sections(self.study, name, results.models[name])
        yield main_section("What left each site", "releases", self.releases())

    def flow(self) -> list[Block]:
        """The flow figure, and each site's rows where Table 1 doesn't tell enough of them."""
        results = self.results
        validation = self.study.validation
        analysed = f"{self.size().capitalize()} analysed at {plural(len(results.sites), 'site')}"
        tested = "the rows that\neach site marked"
        if not validation.split:
            splits = plural(self.count_splits(), "split")
            tested = f"{validation.test_fraction:.0%} of each site's\npatients, in\n{splits}"
        caption = f"The flow of patients. Counts {self.counts_are}"
        if results.distinct_training_patients:
            caption += " A patient whose rows have several classes counts in each."
        figure = patients.flow(results, analysed + self.dropped_rows(), tested)
        blocks: list[Block] = [Drawing("flow", figure, caption)]
        if self.study.drops_rows or not results.table_one:
            blocks.append(NamedTable("flow", patients.rows_by_site(results)))
        return blocks

    def count_splits(self) -> int:
        """How many random splits the flow figure speaks of."""
        return self.study.validation.repeats

    def dropped_rows(self) -> str:
        """The flow figure's line on the incomplete rows that were dropped, if any are."""
        if not self.study.drops_rows:
            return ""
        dropped = sum(site.excluded or 0 for site in self.results.sites.values())
        return f"\nafter dropping about {dropped:,} incomplete rows"

    def _attrition(self, removed: dict[str, CountsByName]) -> Section:
        explanation = note(
            "The patients that each rule removed, in order, and then rows whose code or unit was "
            "not recognised. Counts are rounded to the nearest 5, and a dash is withheld or zero."
        )
        table = NamedTable("attrition", patients.attrition(self.results, removed))
        blocks = [table, explanation, *self.performance.patient_figures()]
        return Section("Attrition", blocks, "attrition", link="Attrition")

    def table_one(self) -> list[Block]:
        """Table 1 with its notes."""
        rounding = [
            "Counts are rounded to the nearest 5, so they may not add up. A dash is withheld: it "
            f"rests on about {self.results.min_cell} patients or fewer, or could give such a count "
            "away. P compares the sites, by chi-square or Kruskal-Wallis test with Bonferroni's "
            "correction. Where it could give a withheld count away, it is a range or a dash."
        ]
        if not self.totals.rows:
            rounding.append(
                "A site's size is withheld, so the patients of all sites are added up from rounded "
                "counts."
            )
        percentages = [PERCENTAGES]
        if self.study.id and not self.study.cohort:
            percentages.append(
                "A patient with several rows is described by the first, outcome and all."
            )
        table = patients.table_one(self.study, self.results, with_tests=True)
        return [NamedTable("table-1", table), note(*rounding), note(*percentages)]

    def comparison(self) -> Iterator[Section]:
        """The sections that set all models side by side."""
        yield main_section("Models compared", "comparison", self.performance.comparison())

    def releases(self) -> list[Block]:
        """What left each site."""
        return [
            Paragraph(
                "Of a masked message the coordinator can read only the total over all sites. No "
                "row, identifier or score was sent."
            ),
            reporting.releases(self.results),
            Paragraph(_BYTES_NOTE, is_note=True, is_markup=True),
        ]

    def methods(self) -> list[str]:
        study = self.study
        results = self.results
        return [
            sentences(
                self.setting(),
                self.performance.definition(),
                self.preparation(),
                self.missing_data(),
            ),
            cohort_methods.eligibility(study, results),
            sentences(self.models(), self.balancing()),
            sentences(
                self.validation(),
                statements.untested_terms(study, results),
                statements.coverage(results),
                self.performance.measures(),
                statements.heterogeneity(results),
                statements.updating(study),
            ),
            self.site_comparison(),
        ]

    def setting(self) -> str:
        """The methods section's first sentences: on what, how, and under which protection."""
        results = self.results
        how = "federated learning"
        if results.simulated:
            how = "simulated federated learning on one machine"
        sums = "masked sums, of which only the total could be read,"
        if len(results.sites) == 1:
            sums = "sums"
        return (
            f"We {self.achievement} on {self.size()} from {plural(len(results.sites), 'site')}, by "
            f"{how} with fedcohort {results.version}. Sites contributed {sums} and "
            f"{self.protection()}."
        )

    def protection(self) -> str:
        """What protected all that was not masked, as the end of a sentence."""
        return f"summaries that rested on at least {self.results.min_cell} patients"

    def preparation(self) -> str:
        """How the predictors were coded and scaled."""
        return (
            f"{statements.predictors(self.study)} Numbers were standardised and categories coded "
            "as indicators. All preprocessing was fitted on the training rows of each split."
        )

    def missing_data(self) -> str:
        """How missing values were handled."""
        preprocessing = self.study.preprocessing
        if preprocessing.impute == "mean":
            return reporting.missing_data(self.study)
        return reporting.missing_data(
            self.study,
            f"Missing values in training rows were imputed from the {preprocessing.neighbours} "
            "nearest training rows at the same site, and in test rows by the training mean, as in "
            "use.",
        )

    def models(self) -> str:
        """What each model was, and how it was made."""
        return " ".join(
            f'The model "{name}" was {model.kind_in_words(self.study)}{self.fitting(name)}'
            for name, model in self.study.models.items()
        )

    def fitting(self, name: str) -> str:
        """How one model was made, as the end of the sentence that says what it was."""
        return self.study.models[name].fitting_in_words(self.study, name, self.results)

    def balancing(self) -> str:
        """Whether the classes were rebalanced."""
        return statements.balancing(self.study)

    def validation(self) -> str:
        """Which rows tested the models, and against what."""
        if self.study.validation.split:
            splitting = (
                f"Each site marked its test rows beforehand, {reporting.split_column(self.study)}. "
                f"The final model saw none of them, and was trained on {self.training_size()}."
            )
        else:
            splitting = self.random_splits()
        return sentences(splitting, statements.baselines(self.study, self.results))

    def random_splits(self) -> str:
        """How the test rows were drawn, where no column marks them."""
        validation = self.study.validation
        return (
            f"Each site held out {validation.test_fraction:.0%} of its patients, stratified by "
            f"outcome, in {plural(validation.repeats, 'random split')}; the final model used all "
            "rows."
        )

    def site_comparison(self) -> str:
        """How Table 1 was tested and rounded."""
        return statements.site_comparison(self.results)

    def checklist(self) -> Table:
        return tripod.checklist(self.performance, self.checklist_answers())

    def checklist_answers(self) -> dict[str, str]:
        """The answers that depend on the design, by item."""
        results = self.results
        updating = statements.updating(self.study)
        return {
            "6a": f"{plural(len(results.sites), 'site')}: {listed(results.sites, 12)}.",
            "6b": cohort_methods.eligibility(self.study, results),
            "10": f"There were {self.size()}. Add how that was decided.",
            "11": self.missing_data(),
            "12a": self.validation(),
            "12b": self.preparation(),
            "12c": self.models(),
            "12d": statements.heterogeneity(results),
            "12e": self.performance.measures(),
            "12f": updating or "None.",
            "13": self.balancing(),
            "20b": "See Table 1." if results.table_one else "",
            "21": f"{tripod.patients_by_class(results)} In all, {self.training_size()}.",
            "22": f"{listed(f'models/{name}' for name in results.models)}, beside this report.",
            "23b": "See each model's results by site.",
            "24": "See the personalised arm." if updating else "None.",
        }

    def summary(self) -> Summary:
        return reporting.with_notes(self.performance.summary(), self.performance)


def about_patients(patients: int | None) -> str:
    """A number of patients that is rounded or noisy, or that is not known at all."""
    return f"about {patients:,} patients" if patients else "an uncertain number of patients"
