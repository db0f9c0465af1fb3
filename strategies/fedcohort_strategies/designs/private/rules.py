"""What a private study assumes of its models, and the settings that have no private form."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from fedcohort_strategies.dense.settings import Training, training_of
from fedcohort_strategies.models.dense import PRIVATE_STRATEGIES

if TYPE_CHECKING:
    from fedcohort_core.study.study import Study

MAX_SAMPLED_EPSILON = 20


def with_default_strategy(model: Any) -> Any:
    """A private study's model table, with the strategy that suits its other settings."""
    if not isinstance(model, Mapping) or "strategy" in model:
        return model
    keys_of_local_steps = model.keys() & {"batch_size", "local_epochs", "optimizer"}
    return {**model, "strategy": "fedavg" if keys_of_local_steps else "private_gd"}


def models_of(study: Study) -> dict[str, Training]:
    """A private study's models by name. All are made of dense layers."""
    return {name: training_of(study, name) for name in study.models}


def count_rounds(model: Training) -> int:
    """The rounds that a private model runs. They are fixed beforehand, since each costs privacy."""
    return model.rounds or (60 if model.strategy == "private_gd" else 20)


def objections(study: Study) -> Iterator[str]:
    """Each release that has no private form, with the way out."""
    preprocessing = study.preprocessing
    validation = study.validation
    assert study.privacy
    if study.encoding.targets:
        yield "quantiles: remove outliers, and give bins and spline as lists of points"
    if preprocessing.impute == "knn":
        yield 'impute = "knn", by which one patient moves others: give features a fill instead'
    if study.cohort and study.cohort.min_cases:
        yield "min_cases, since leaving tells of a site's count: set it to 0"
    if preprocessing.max_missing < 1:
        yield "max_missing: leave sparse features out of the study instead"
    if validation.leave_one_site_out or validation.subgroups:
        yield "leave_one_site_out and subgroups: remove them, or try them in a simulation without"
    for name, model in models_of(study).items():
        if model.strategy not in (*PRIVATE_STRATEGIES, "fedavg"):
            yield f'strategy "{model.strategy}" of "{name}": remove the strategy'
        if model.balance != "none":
            yield f'balance of "{name}", by which one patient counts as many: remove it'
        if model.select != "none" or model.site_fraction < 1:
            yield f'select or site_fraction of "{name}": remove it'
        if model.personalise != "none":
            yield f'personalise of "{name}": remove it, and recalibrate the saved model at home'
        if model.strategy == "fedavg" and study.privacy.noise == "shared":
            yield f'local steps of "{name}" under shared noise: use strategy = "private_gd"'
        if (
            model.strategy == "fedavg"
            and model.batch_size
            and study.privacy.epsilon > MAX_SAMPLED_EPSILON
        ):
            yield f'batch_size of "{name}" at an epsilon above {MAX_SAMPLED_EPSILON}: remove it'
