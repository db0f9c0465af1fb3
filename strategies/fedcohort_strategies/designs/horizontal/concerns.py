"""What a statistical reviewer would ask about the data of a horizontal study."""

from collections.abc import Iterator

from fedcohort_core.results import names
from fedcohort_core.results.results import Results
from fedcohort_core.results.wording import listed
from fedcohort_core.study.study import Study
from fedcohort_strategies.designs import reporting

_EVENTS_A_TERM = 10


def odd_sites(study: Study, results: Results) -> Iterator[str]:
    """The features in which some site is unlike the others."""
    for kind, columns in results.odd_features.items():
        if quoted := listed(f'"{names.variable(study, column)}"' for column in columns):
            yield f"The {kind} of {quoted} is odd at some site, whose steward was told."


def scarcity(study: Study, results: Results) -> Iterator[str]:
    """The ways in which there was too little to train on."""
    events = min(number or results.min_cell for number in results.training_patients.saved.values())
    terms = len(study.encoding.terms)
    if events < _EVENTS_A_TERM * terms:
        yield (
            f"Too few events: about {events:,} training patients in the rarest class for {terms} "
            f"candidate terms, under {_EVENTS_A_TERM} a term. Expect overfitting."
        )
    if study.cohort and (sites_left_out := results.sites_with_too_few_cases):
        sites = listed(sites_left_out, 40)
        yield f"Left out, with fewer than {study.cohort.min_cases} cases: {sites}."
    if events < reporting.TEST_EVENTS:
        yield reporting.IMPRECISE
    columns = [column for column, row in (results.table_one or {}).items() if row.all.absent_sites]
    if absent := [f'"{names.variable(study, column)}"' for column in columns]:
        yield (
            f"Absent at a whole site: {listed(absent)}. It is imputed for every patient there, so "
            "its effect is learnt from the other sites alone."
        )


def analysis(study: Study, results: Results) -> Iterator[str]:
    """The ways in which the analysis flatters the models."""
    models = results.models.values()
    if any(model.coefficients for model in models):
        table = results.table_one
        has_gaps = not table or any(row.all.missing != 0 for row in table.values())
        if has_gaps and study.preprocessing.incomplete_rows == "keep":
            yield "Standard errors ignore imputation, so they are too small."
        is_unclustered = any(model.standard_errors == "model" for model in models)
        if study.id and is_unclustered and not study.validation.split and _repeats_rows(results):
            yield "Standard errors treat a patient's rows as independent, so they are too small."
    if study.preprocessing.incomplete_rows == "drop":
        yield "Only complete rows are analysed, which is biased if sicker patients are tested more."
    if not study.validation.leave_one_site_out:
        yield "No site is new to the model. leave_one_site_out would test it at one that is."


def shown_rows(results: Results) -> int:
    """The rows of the sites that show theirs."""
    return sum(site.rows or 0 for site in results.sites.values())


def _repeats_rows(results: Results) -> bool:
    """Whether there are more rows than patients, by more than rounding explains."""
    patients = sum(number or 0 for number in results.training_patients.saved.values())
    return shown_rows(results) > 1.05 * patients + 30
