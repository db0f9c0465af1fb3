"""A methods section, ready to paste."""

from fedcohort_core.results import names
from fedcohort_core.results.wording import Results, listed, plural, size, training_size
from fedcohort_core.study.dictionary import Category, Number, label
from fedcohort_core.study.study import Study
from fedcohort_server.report import captions, cohort_methods, model_methods


def paragraphs(study: Study, results: Results) -> list[str]:
    testing = [validation(study, results), coverage(results), measures(study, results)]
    testing += [heterogeneity(results), model_methods.updating(study)]
    data = [setting(study, results), outcome(study)]
    training = [model_methods.models(study, results)]
    if not study.external:
        data.append(preparation(study))
        training.append(model_methods.balancing(study))
    data.append(missing_data(study))
    cohort = [cohort_methods.eligibility(study, results)]
    parts = data, cohort, training, testing, [description(results)]
    return [" ".join(filter(None, sentences)) for sentences in parts]


def outcome(study: Study) -> str:
    groups = study.outcome.groups.items()
    classes = "; ".join(f"{name} was {listed(map(label, values), 12)}" for name, values in groups)
    if isinstance(study.outcome.classes, list):
        classes = f"its classes were {listed(study.outcome.groups, 20)}"
    column = f'the column "{study.outcome.column}"'
    if study.outcome.label:
        column = f'"{names.with_unit(study, study.outcome.column)}", from {column}'
    return f"The outcome was {column}: {classes}."


def setting(study: Study, results: Results) -> str:
    how = (
        "simulated federated learning on one machine"
        if results["simulated"]
        else "federated learning"
    )
    protection = f"summaries that rested on at least {results['min_cell']} patients"
    done = "validated the model" if study.external else "developed and validated the models"
    if cost := study.privacy:
        noise = "shared between the sites" if cost.noise == "shared" else "that each site added"
        protection = (
            f"all that they sent was ({cost.epsilon:g}, {cost.delta:g})-differentially private for "
            f"the addition or removal of one patient, by Gaussian noise {noise}"
        )
    sums = (
        "sums"
        if len(results["sites"]) == 1
        else "masked sums, of which only the total could be read,"
    )
    return (
        f"We {done} on {size(results)} from "
        f"{plural(len(results['sites']), 'site')}, by {how} with fedcohort {results['version']}. "
        f"Sites contributed {sums} and {protection}."
    )


def preparation(study: Study) -> str:
    rules, numbers = (
        study.preprocessing,
        {n: f for n, f in study.features.items() if isinstance(f, Number)},
    )
    steps = [f"There were {plural(len(study.features), 'candidate predictor')}."]
    if rules.outliers:
        fate = "set to them" if rules.outlier_action == "clip" else "treated as missing"
        low, high = rules.outliers
        steps.append(f"Numbers beyond percentiles {low:g} and {high:g} were {fate}.")
    if binned := [names.variable(study, n) for n, feature in numbers.items() if feature.bins]:
        steps.append(f"We grouped {listed(binned, 20)} into bands.")
    if curved := [names.variable(study, n) for n, feature in numbers.items() if feature.spline]:
        steps.append(f"We modelled {listed(curved, 20)} by restricted cubic splines.")
    if pairs := [[names.variable(study, n) for n in pair] for pair in rules.interactions]:
        steps.append(f"We added the interactions {listed(map(' by '.join, pairs), 20)}.")
    references = [
        f'"{label(feature.levels[0])}" for {names.variable(study, column)}'
        for column, feature in study.features.items()
        if isinstance(feature, Category) and feature.levels != [0, 1]
    ]
    if references:
        steps.append(f"As reference levels we took {listed(references, 20)}.")
    if study.privacy:
        return " ".join([*steps, "Predictors were scaled by declared ranges and noisy moments."])
    steps.append(
        "Numbers were standardised and categories coded as indicators. All preprocessing was "
        "fitted on the training rows of each split."
    )
    return " ".join(steps)


def missing_data(study: Study) -> str:
    rules = study.preprocessing
    if rules.incomplete_rows == "drop":
        return "Records with a missing predictor or outcome were excluded."
    steps = ["Missing values took the training mean, or the training frequencies of a category."]
    if study.noised:
        steps = ["Missing values took a declared constant, or else the noisy training mean."]
    if rules.impute == "knn" and not study.external:
        steps = [
            f"Missing values in training rows were imputed from the {rules.neighbours} nearest "
            "training rows at the same site, and in test rows by the training mean, as in use."
        ]
    if study.drops_rows:
        steps.append("Records with an unknown outcome were excluded.")
    if rules.max_missing < 1:
        steps.append(f"Predictors missing in over {rules.max_missing:.0%} of rows were dropped.")
    if rules.missing_indicators:
        steps.append("Indicators of missingness were added.")
    return " ".join(steps)


def validation(study: Study, results: Results) -> str:
    rules = study.validation
    if study.external:
        return (
            "The model and its preprocessing were applied unchanged, and every row was a test row."
        )
    if rules.split:
        steps = [
            f"Each site marked its test rows beforehand, {split_column(study)}. The final model "
            f"saw none of them, and was trained on {training_size(study, results)}."
        ]
    elif study.privacy:
        steps = [
            f"A keyed hash made each patient a test patient with chance {rules.test_fraction:.0%}.",
            f"The final model was trained on the others, {training_size(study, results)}.",
        ]
    else:
        steps = [
            f"Each site held out {rules.test_fraction:.0%} of its patients, stratified by outcome, "
            f"in {plural(rules.repeats, 'random split')}; the final model used all rows."
        ]
    arms = next(iter(results["models"].values()))["metrics"]
    others = {"local": "at each site alone", "pooled": "on the pooled rows"}
    if compared := [where for arm, where in others.items() if arm in arms]:
        steps.append(f"The same models were trained {listed(compared)}, on the same splits.")
    if rules.leave_one_site_out:
        steps.append("Each site was also scored by a model trained on all the others.")
    return " ".join(steps)


def split_column(study: Study) -> str:
    assert study.validation.split
    values = " or ".join(f'"{label(value)}"' for value in study.validation.split.test)
    return f'by {values} in the column "{study.validation.split.column}"'


def coverage(results: Results) -> str:
    left_out = results.get("sites_left_out_of_all")
    if not left_out:
        return ""
    if len(left_out) == len(results["sites"]):
        return "There were too few test patients in a class for performance to be reported."
    return f"Performance leaves out {listed(left_out, 40)}, with too few test patients in a class."


def threshold(study: Study, results: Results) -> str:
    if study.validation.threshold != "prevalence":
        return f"{study.validation.threshold:.10g}"
    risks = captions.thresholds(study, results)
    return "the prevalence in the training rows" + (f" ({risks})" if risks else "")


def measures(study: Study, results: Results) -> str:
    if study.noised:
        return (
            "Performance was estimated from noisy counts of test patients by class and band of "
            f"risk, with a threshold of {threshold(study, results)}. The 95% intervals include "
            "the noise."
        )
    sentences = [
        "We measured discrimination (AUROC, average precision), calibration (slope, intercept, "
        "observed over expected), the Brier score and net benefit. Sensitivity, specificity, "
        f"precision, F1 and net benefit used a threshold of {threshold(study, results)}."
    ]
    if study.outcome.outputs > 1:
        sentences.append("Each class was set against the rest, and the results averaged.")
    reuse = ", allowing for their reuse across splits" if len(study.tested) > 1 else ""
    sentences.append(f"The 95% intervals reflect the sampling of patients{reuse}.")
    if any("gain" in model for model in results["models"].values()):
        sentences.append("Differences in AUROC used DeLong's paired variance.")
    return " ".join(sentences)


def heterogeneity(results: Results) -> str:
    """A meta-analysis needs three sites with results, so many a study has none."""
    pooled = [
        analysis["sites"]
        for model in results["models"].values()
        for arm in model["heterogeneity"].values()
        for analysis in arm.values()
        if analysis
    ]
    if not pooled:
        return ""
    sites = "sites"
    if max(pooled) < len(results["sites"]):
        sites = f"the {max(pooled)} of the {len(results['sites'])} sites that had results"
    return (
        f"Differences between {sites} were summarised by random-effects meta-analysis, with a 95% "
        "prediction interval for a new site."
    )


def description(results: Results) -> str:
    if not results["table_one"] or "privacy" in results:
        return ""
    tests = (
        "Sites were compared by chi-square tests for categories and Kruskal-Wallis tests for "
        "binned numbers, with Bonferroni's correction. "
    )
    rounding = "To protect patients, counts were rounded to the nearest 5 and small ones withheld."
    if any(row["test"] for row in results["table_one"].values()):
        return tests + rounding
    return rounding
