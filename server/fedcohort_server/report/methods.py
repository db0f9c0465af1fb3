"""A methods section, ready to paste."""

from typing import Any

from fedcohort_core import stages
from fedcohort_core.dictionary import Number
from fedcohort_core.model_settings import Logistic
from fedcohort_core.study import Study
from fedcohort_server.heterogeneity import FEWEST_SITES
from fedcohort_server.report.wording import Results, listed, plural, size


def paragraphs(study: Study, results: Results) -> list[str]:
    testing = f"{validation(study, results)} {measures(study)} {heterogeneity(study, results)}"
    if study.external:
        first = f"{setting(study, results)} {missing_data(study)}"
        return [
            first,
            testing,
            description(results),
        ]
    return [
        f"{setting(study, results)} {preparation(study)} {missing_data(study)}",
        " ".join([*(model(study, n, m) for n, m in results["models"].items()), balancing(study)]),
        f"{testing} {updating(study)}",
        description(results),
    ]


def setting(study: Study, results: Results) -> str:
    how = (
        "simulated federated learning on one machine"
        if results["simulated"]
        else "federated learning"
    )
    protection = f"summaries that rested on at least {results['min_cell']} patients"
    done = "validated the model" if study.external else "developed and validated the models"
    if cost := study.privacy:
        protection = (
            f"all that they sent was ({cost.epsilon:g}, {cost.delta:g})-differentially private for "
            f"the addition or removal of one patient, by {cost.noise} Gaussian noise"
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
    if binned := [name for name, feature in numbers.items() if feature.bins]:
        steps.append(f"We grouped {listed(binned, 20)} into bands.")
    if curved := [name for name, feature in numbers.items() if feature.spline]:
        steps.append(f"We modelled {listed(curved, 20)} by restricted cubic splines.")
    if rules.interactions:
        steps.append(
            f"We added the interactions {listed(map(' by '.join, rules.interactions), 20)}."
        )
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


def model(study: Study, name: str, found: dict[str, Any]) -> str:
    if study.external:
        return f'The model "{name}" was trained in the study "{found["trained_in"]}".'
    search = study.models[name].select.replace("_", " ")
    where = "on a quadratic approximation of the federation's logistic log-likelihood"
    if found.get("search") == "site":
        where = "at each site and a weighted vote"
    selection = f" Within each split, its features were chosen by a {search} search {where}."
    return _fitting(study, name, found) + selection * (search != "none")


def _fitting(study: Study, name: str, found: dict[str, Any]) -> str:
    settings = study.models[name]
    kind = "multinomial logistic regression" if study.outcome.outputs > 1 else "logistic regression"
    if settings.hidden:
        kind = f"a perceptron with ReLU layers of {listed(map(str, settings.hidden), 20)} units"
    if isinstance(settings, Logistic) and settings.strategy == "newton":
        chosen = " chosen by five-fold cross-validation" * (settings.l1 == "auto")
        penalties = [f"an L1 penalty of {found['l1']:.3g}{chosen}"] * bool(settings.l1)
        penalties += [f"an L2 penalty of {settings.l2:g}"] * bool(settings.l2)
        return (
            f'The model "{name}" was {kind} with {listed(penalties) or "no penalty"}, fitted from '
            "summed gradients by a quasi-Newton method, which gives the pooled solution."
        )
    length = plural(settings.rounds or found["kept_round"], "round")
    if study.privacy:
        return (
            f'The model "{name}" was {kind}, trained by the private form of the '
            f"{settings.strategy} strategy for {length}, with clipping at {found['clip']:.2g}."
        )
    stopped = ", a number chosen on a fifth of the training rows" * stages.stops_early(study, name)
    epochs = plural(found.get("local_epochs", settings.local_epochs), "local epoch")
    return (
        f'The model "{name}" was {kind}, trained by the {settings.strategy} strategy with '
        f"{epochs} of {settings.optimizer.upper()} a round, "
        f"for {length}{stopped}."
    )


def balancing(study: Study) -> str:
    used = [f'{m.balance} for "{name}"' for name, m in study.models.items() if m.balance != "none"]
    if not used:
        return "Classes were not rebalanced."
    return (
        f"Classes were balanced in training rows ({listed(used, 30)}), and the intercepts then "
        "refitted to the unbalanced training rows."
    )


def validation(study: Study, results: Results) -> str:
    rules = study.validation
    if study.external:
        return (
            "The model and its preprocessing were applied unchanged, and every row was a test row."
        )
    if rules.split:
        steps = ["Each site marked its test rows beforehand, and the final model saw none of them."]
    elif study.privacy:
        steps = [
            f"A keyed hash made each patient a test patient with chance {rules.test_fraction:.0%}."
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


def threshold(study: Study) -> str:
    chosen = study.validation.threshold
    return "the prevalence in the training rows" if chosen == "prevalence" else f"{chosen:g}"


def measures(study: Study) -> str:
    if study.noised:
        return (
            "Performance was estimated from noisy counts of test patients by class and band of "
            f"risk, with a threshold of {threshold(study)}. The 95% intervals include the noise."
        )
    classes = " Each class was set against the rest, and the results averaged." * (
        study.outcome.outputs > 1
    )
    reuse = ", allowing for their reuse across splits" * (len(study.tested) > 1)
    paired = "local" in study.validation.compare and not study.external
    return (
        "We measured discrimination (AUROC, average precision), calibration (slope, intercept, "
        "observed over expected), the Brier score and net benefit. Sensitivity, specificity, "
        f"precision and F1 used a threshold of {threshold(study)}.{classes} The 95% intervals "
        f"reflect the sampling of patients{reuse}."
        + " Differences in AUROC used DeLong's paired variance."
        * paired
    )


def heterogeneity(study: Study, results: Results) -> str:
    if study.privacy or len(results["sites"]) < FEWEST_SITES:
        return ""
    return (
        "Differences between sites were summarised by random-effects meta-analysis, with a 95% "
        "prediction interval for a new site."
    )


def updating(study: Study) -> str:
    verbs = {
        "recalibrate": "recalibrated the intercept of",
        "fine_tune": "fine-tuned and recalibrated",
    }
    done = [
        f'{verbs[m.personalise]} "{n}"' for n, m in study.models.items() if m.personalise in verbs
    ]
    return f"On its own training rows, each site {listed(done, 20)}." if done else ""


def description(results: Results) -> str:
    if not results["table_one"] or "privacy" in results:
        return ""
    tests = (
        "Sites were compared by chi-square tests for categories and Kruskal-Wallis tests for "
        "binned numbers, with Bonferroni's correction. "
    )
    rounding = "To protect patients, counts were rounded to the nearest 5 and small ones withheld."
    return tests * (len(results["sites"]) > 1) + rounding
