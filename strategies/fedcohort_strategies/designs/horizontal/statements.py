"""The sentences of the methods section that are the same in every horizontal study."""

from fedcohort_core.results import names
from fedcohort_core.results.results import Results
from fedcohort_core.results.wording import listed, plural
from fedcohort_core.study.dictionary import Category, Number, label
from fedcohort_core.study.study import Study
from fedcohort_strategies.prepare.standardise import UNTESTED


def predictors(study: Study) -> str:
    """How the predictors became terms."""
    preprocessing = study.preprocessing
    numbers = {
        name: feature for name, feature in study.features.items() if isinstance(feature, Number)
    }
    sentences = [f"There were {plural(len(study.features), 'candidate predictor')}."]
    if preprocessing.outliers:
        fate = "set to them" if preprocessing.outlier_action == "clip" else "treated as missing"
        low, high = preprocessing.outliers
        sentences.append(f"Numbers beyond percentiles {low:g} and {high:g} were {fate}.")
    if binned := [names.variable(study, name) for name, feature in numbers.items() if feature.bins]:
        sentences.append(f"We grouped {listed(binned, 20)} into bands.")
    if splined := [
        names.variable(study, name) for name, feature in numbers.items() if feature.spline
    ]:
        sentences.append(f"We modelled {listed(splined, 20)} by restricted cubic splines.")
    if pairs := [
        [names.variable(study, name) for name in pair] for pair in preprocessing.interactions
    ]:
        sentences.append(f"We added the interactions {listed(map(' by '.join, pairs), 20)}.")
    references = [
        f'"{label(feature.levels[0])}" for {names.variable(study, column)}'
        for column, feature in study.features.items()
        if isinstance(feature, Category) and feature.levels != [0, 1]
    ]
    if references:
        sentences.append(f"As reference levels we took {listed(references, 20)}.")
    return " ".join(sentences)


def balancing(study: Study) -> str:
    """Whether, and for which models, the classes were rebalanced."""
    balanced = [
        f'{way} for "{name}"'
        for name, model in study.models.items()
        if (way := model.balancing_in_words())
    ]
    if not balanced:
        return "Classes were not rebalanced."
    return (
        f"Classes were balanced in training rows ({listed(balanced, 30)}), and the intercepts then "
        "refitted to the unbalanced training rows."
    )


def updating(study: Study) -> str:
    """What each site did to its own copies of the models, if anything."""
    updates = [
        f'{verb} "{name}"'
        for name, model in study.models.items()
        if (verb := model.updating_in_words())
    ]
    return f"On its own training rows, each site {listed(updates, 20)}." if updates else ""


def baselines(study: Study, results: Results) -> str:
    """Which other arms were trained for comparison."""
    sentences = []
    arms = next(iter(results.models.values())).metrics
    places = {"local": "at each site alone", "pooled": "on the pooled rows"}
    if compared := [where for arm, where in places.items() if arm in arms]:
        sentences.append(f"The same models were trained {listed(compared)}, on the same splits.")
    if study.validation.leave_one_site_out:
        sentences.append("Each site was also scored by a model trained on all the others.")
    return " ".join(sentences)


def untested_terms(study: Study, results: Results) -> str:
    """Which of the saved model's terms no test split had, if any."""
    titles = names.terms(study)
    untested = [
        f'"{titles.get(term, term)}"'
        for term, reason in results.omitted_terms.items()
        if reason.startswith(UNTESTED)
    ]
    if not untested:
        return ""
    return (
        f"The final model includes {listed(untested, 20)}, but the models that were tested did "
        "not, so the reported performance does not assess that part of it."
    )


def coverage(results: Results) -> str:
    """Which sites the results leave out, if any."""
    left_out = results.sites_left_out_of_all
    if not left_out:
        return ""
    if len(left_out) == len(results.sites):
        return "There were too few test patients in a class for performance to be reported."
    return f"Performance leaves out {listed(left_out, 40)}, with too few test patients in a class."


def heterogeneity(results: Results) -> str:
    """How the sites were meta-analysed. That needs three with results, so it may be nothing."""
    site_counts = [
        analysis.sites
        for model in results.models.values()
        for arm in model.heterogeneity.values()
        for analysis in arm.values()
        if analysis
    ]
    if not site_counts:
        return ""
    sites = "sites"
    if max(site_counts) < len(results.sites):
        sites = f"the {max(site_counts)} of the {len(results.sites)} sites that had results"
    return (
        f"Differences between {sites} were summarised by random-effects meta-analysis, with a 95% "
        "prediction interval for a new site."
    )


def site_comparison(results: Results) -> str:
    """How Table 1 was tested and rounded, if there is one."""
    if not results.table_one:
        return ""
    rounding = "To protect patients, counts were rounded to the nearest 5 and small ones withheld."
    if not any(row.test.name for row in results.table_one.values()):
        return rounding
    return (
        "Sites were compared by chi-square tests for categories and Kruskal-Wallis tests for "
        f"binned numbers, with Bonferroni's correction. {rounding} A P value that could reveal a "
        "withheld count was bounded from the counts shown, or withheld."
    )
