"""The sentences and tables that the reports of all designs share."""

from collections.abc import Mapping

from fedcohort_core.results.report import OutcomeReport
from fedcohort_core.results.results import Results
from fedcohort_core.results.sections import NamedTable, Summary, Table
from fedcohort_core.results.wording import count, listed
from fedcohort_core.study.dictionary import label
from fedcohort_core.study.study import Study

TEST_EVENTS = 100
IMPRECISE = f"With under {TEST_EVENTS} events, every estimate of performance is imprecise."


def omissions(results: Results, titles: Mapping[str, str]) -> list[str]:
    """The terms left out, in one sentence for each reason. titles: other names for terms."""
    by_reason: dict[str, list[str]] = {}
    for term, reason in results.omitted_terms.items():
        by_reason.setdefault(reason, []).append(f'"{titles.get(term, term)}"')
    return [f"Left out: {listed(terms, 12)}; {reason}." for reason, terms in by_reason.items()]


def with_notes(summary: Summary, performance: OutcomeReport) -> Summary:
    """The terminal's summary, followed by any privacy spent and by every note and caution."""
    results = performance.results
    lines = list(summary.lines)
    if spent := results.privacy:
        most = max(spent.sites.values(), key=lambda site: site.epsilon)
        lines.append(f"Spent at each site: epsilon {most.epsilon:.3g}, delta {most.delta:g}.")
    notes = [*results.notes, *omissions(results, {})]
    for name, model in results.models.items():
        notes += [
            f"{name}: {caution}" for caution in (*performance.warnings(name), *model.cautions)
        ]
    return Summary(summary.table, lines + [f"Note: {text}" for text in notes])


def releases(results: Results) -> NamedTable:
    """The table of what left each site."""
    forms = {
        "sum": "masked" if len(results.sites) > 1 else "in the clear",
        "each": "in the clear",
        "relay": "sealed",
    }
    rows = [
        [sent.model or "all", sent.what, forms[sent.form], count(sent.messages), count(sent.bytes)]
        for sent in results.releases
    ]
    return NamedTable(
        "releases", Table(["For model", "What", "Form", "Messages", "Bytes"], rows, 3)
    )


def split_column(study: Study) -> str:
    """How a fixed split marks its test rows, as the end of a sentence."""
    assert study.validation.split
    values = " or ".join(f'"{label(value)}"' for value in study.validation.split.test)
    return f'by {values} in the column "{study.validation.split.column}"'


MEAN_IMPUTATION = (
    "Missing values took the training mean, or the training frequencies of a category."
)


def missing_data(study: Study, imputation: str = MEAN_IMPUTATION) -> str:
    """The methods section's sentences on missing values. imputation: how they were filled."""
    rules = study.preprocessing
    if rules.incomplete_rows == "drop":
        return "Records with a missing predictor or outcome were excluded."
    steps = [imputation]
    if study.drops_rows:
        steps.append("Records with an unknown outcome were excluded.")
    if rules.max_missing < 1:
        steps.append(f"Predictors missing in over {rules.max_missing:.0%} of rows were dropped.")
    if rules.missing_indicators:
        steps.append("Indicators of missingness were added.")
    return " ".join(steps)
