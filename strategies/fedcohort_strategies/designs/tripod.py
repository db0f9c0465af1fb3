"""The TRIPOD+AI checklist (Collins et al., BMJ 2024;385:e078378), by its item numbers."""

from fedcohort_core.results import names
from fedcohort_core.results.report import OutcomeReport
from fedcohort_core.results.results import Results
from fedcohort_core.results.sections import Table
from fedcohort_core.results.wording import listed

_YOURS = "For the authors"


def patients_by_class(results: Results) -> str:
    """A sentence on the saved model's training patients."""
    saved = results.training_patients.saved.items()
    counts = (f"{name}, {f'about {number:,}' if number else 'withheld'}" for name, number in saved)
    return f"The final model's patients by class: {'; '.join(counts)}."


def checklist(performance: OutcomeReport, answers: dict[str, str]) -> Table:
    """The whole checklist. answers: by item, those that depend on the design."""
    study = performance.study
    results = performance.results
    subgroups = "; ".join(names.subgroups(study).values())
    columns = [*study.features, *getattr(study, "scans", ())]
    predictors = [names.with_unit(study, column) for column in columns]
    items = [
        ("1", "Title", ""),
        ("2", "Abstract", ""),
        ("3a", "Clinical context and existing models", ""),
        ("3b", "Intended population, use and users", ""),
        ("3c", "Known health inequalities", ""),
        ("4", "Objectives", "Development, with internal validation."),
        ("5a", "Data sources", ""),
        ("5b", "Dates", ""),
        ("6a", "Setting and centres", ""),
        ("6b", "Eligibility", ""),
        ("6c", "Treatments", ""),
        (
            "7",
            "Data preparation",
            "Each site's values were checked against shared ranges and levels.",
        ),
        ("8a", "Outcome", f"{performance.definition()} Add its timing."),
        ("8b", "Who assessed the outcome", ""),
        ("8c", "Blinding of the outcome", ""),
        ("9a", "Choice of predictors", ""),
        ("9b", "Predictors", f"{listed(predictors, 30)}. Add how and when each was measured."),
        ("9c", "Who assessed the predictors", ""),
        ("10", "Sample size", ""),
        ("11", "Missing data", ""),
        ("12a", "Use of the data", ""),
        ("12b", "Handling of predictors", ""),
        ("12c", "Model building", ""),
        ("12d", "Heterogeneity: method", ""),
        ("12e", "Measures of performance", ""),
        ("12f", "Model updating: method", "None."),
        ("12g", "How predictions were made", "At each site, by the code of fedcohort predict."),
        ("13", "Class imbalance", "Classes were not rebalanced."),
        ("14", "Fairness", subgroups and f"Performance is reported for {subgroups}."),
        (
            "15",
            "Model output",
            performance.model_output(),
        ),
        ("16", "Training against test data", "The same sites, outcome and predictors."),
        ("17", "Ethical approval", ""),
        ("18a", "Funding", ""),
        ("18b", "Conflicts of interest", ""),
        ("18c", "Protocol", "The analysis is fixed by study.toml, beside this report."),
        ("18d", "Registration", ""),
        ("18e", "Data sharing", ""),
        ("18f", "Code sharing", f"fedcohort {results.version} (Apache-2.0) and study.toml."),
        ("19", "Patient and public involvement", ""),
        ("20a", "Flow of participants", "See Patients."),
        ("20b", "Characteristics", ""),
        ("20c", "Training and test characteristics", ""),
        ("21", "Numbers analysed", patients_by_class(results)),
        ("22", "The model in full", ""),
        ("23a", "Performance", "See each model's tables."),
        ("23b", "Heterogeneity: results", ""),
        ("24", "Model updating: results", "None."),
        ("25", "Interpretation", ""),
        ("26", "Limitations", "Start from What a reviewer will ask."),
        (
            "27a",
            "Poor or missing input in use",
            "Missing values are imputed, and invalid ones handled as in training.",
        ),
        ("27b", "What users must do", ""),
        ("27c", "Next steps", ""),
    ]
    rows = [[item, topic, answers.get(item, usual) or _YOURS] for item, topic, usual in items]
    return Table(["Item", "Topic", "From this run"], rows, 2)
