"""The sentences of the methods section on how each model was made."""

from typing import Any

from fedcohort_core.protocol import stages
from fedcohort_core.results.wording import Results, listed, plural
from fedcohort_core.study.study import Study
from fedcohort_strategies.dense.settings import Logistic

_STANDARD_ERRORS = {
    "model": "Its standard errors came from the inverse of the information matrix.",
    "clustered": "Its standard errors were clustered by patient, with the sandwich estimator.",
}
_AVERAGED_ROUNDS = 20


def models(study: Study, results: Results) -> str:
    return " ".join(_model(study, results, name) for name in results["models"])


def balancing(study: Study) -> str:
    used = [f'{m.balance} for "{name}"' for name, m in study.models.items() if m.balance != "none"]
    if not used:
        return "Classes were not rebalanced."
    return (
        f"Classes were balanced in training rows ({listed(used, 30)}), and the intercepts then "
        "refitted to the unbalanced training rows."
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


def _model(study: Study, results: Results, name: str) -> str:
    found, settings = results["models"][name], study.models[name]
    opening = f'The model "{name}" was {_kind(study, name)}'
    if study.external:
        return (
            f"{opening} on {plural(len(study.features), 'predictor')}, trained beforehand in the "
            f'study "{found["trained_in"]}" by the {found["strategy"]} strategy.'
        )
    sentences = [opening + _fitting(study, results, name)]
    if errors := found.get("standard_errors"):
        sentences.append(_STANDARD_ERRORS[errors])
    if settings.select != "none":
        where = "on a quadratic approximation of the federation's logistic log-likelihood"
        if found.get("search") == "site":
            where = "at each site and a weighted vote"
        search = settings.select.replace("_", " ")
        sentences.append(
            f"Within each split, its features were chosen by a {search} search {where}."
        )
    return " ".join(sentences)


def _kind(study: Study, name: str) -> str:
    if hidden := study.models[name].hidden:
        return f"a perceptron with ReLU layers of {listed(map(str, hidden), 20)} units"
    return "multinomial logistic regression" if study.outcome.outputs > 1 else "logistic regression"


def _fitting(study: Study, results: Results, name: str) -> str:
    found, settings = results["models"][name], study.models[name]
    if isinstance(settings, Logistic) and settings.strategy == "newton":
        return (
            f" with {_penalties(settings, found)}, fitted from summed gradients by a quasi-Newton "
            "method, which gives the pooled solution."
        )
    length = plural(settings.rounds or found["kept_round"], "round")
    if study.privacy:
        return (
            f", trained by the private form of the {settings.strategy} strategy for {length}, "
            f"with clipping at {found['clip']:.2g}."
        )
    epochs = plural(found.get("local_epochs", settings.local_epochs), "local epoch")
    training = (
        f", trained by the {settings.strategy} strategy with {epochs} of "
        f"{settings.optimizer.upper()} a round"
    )
    is_open_ended = isinstance(settings, Logistic) and not settings.rounds
    # In results of format 1, a logistic model stopped early too.
    if stages.stops_early(study, name) or (is_open_ended and results["format"] == 1):
        ran = f" of the {found['learning']['rounds'][-1]:,} run" if found["learning"] else ""
        return (
            f"{training}. We kept the weights of round {found['kept_round']:,}{ran}, a round "
            "chosen on a fifth of the training rows."
        )
    if is_open_ended:
        return (
            f"{training}, until its weights settled or the limit on rounds was reached. That took "
            f"{length}, and we kept the mean of the last {_AVERAGED_ROUNDS} rounds' weights."
        )
    return f"{training}, for {length}."


def _penalties(settings: Logistic, found: dict[str, Any]) -> str:
    penalties = []
    if settings.l1:
        chosen = " chosen by five-fold cross-validation" if settings.l1 == "auto" else ""
        penalties.append(f"an L1 penalty of {found['l1']:.3g}{chosen}")
    if settings.l2:
        penalties.append(f"an L2 penalty of {settings.l2:g}")
    return listed(penalties) or "no penalty"
