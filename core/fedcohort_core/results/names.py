"""What a reader sees in place of the names of columns, terms and subgroups."""

from itertools import product

from fedcohort_core.study.dictionary import Category, Number, bands, label
from fedcohort_core.study.outcome import Outcome
from fedcohort_core.study.study import Study


def variable(study: Study, column: str) -> str:
    """The label of a feature or of the outcome, or else its column's name."""
    described = _described(study, column)
    return (described and described.label) or column


def with_unit(study: Study, column: str) -> str:
    """The label of a feature or of the outcome, with its unit in brackets if it has one."""
    described = _described(study, column)
    name = variable(study, column)
    return f"{name} ({described.unit})" if described and described.unit else name


def outcome(study: Study) -> str:
    """The outcome's name. A cohort's column is always "outcome", so its events say more."""
    if study.cohort and not study.outcome.label:
        return " or ".join(study.cohort.outcome.events)
    return variable(study, study.outcome.column)


def subgroups(study: Study) -> dict[str, str]:
    """Each subgroup's name by its key, such as "Age (years): <65" for "age=<65"."""
    columns = list(study.features)
    names = {}
    for subgroup in study.subgroups:
        column = columns[subgroup.feature]
        level = subgroup.name.removeprefix(f"{column}=")
        names[subgroup.name] = f"{with_unit(study, column)}: {level}"
    return names


def terms(study: Study) -> dict[str, str]:
    """Each term's name by its key in the results, with the level that it is set against."""
    by_feature = {column: _terms_of(study, column) for column in study.features}
    names = {"(intercept)": "(intercept)"}
    for left, right in study.preprocessing.interactions:
        pairs = product(by_feature[left].items(), by_feature[right].items())
        for (left_term, left_name), (right_term, right_name) in pairs:
            names[f"{left_term}:{right_term}"] = f"{left_name} \N{MULTIPLICATION SIGN} {right_name}"
    if study.preprocessing.missing_indicators:
        names |= {f"{name} missing": f"{variable(study, name)} missing" for name in study.features}
    for feature_terms in by_feature.values():
        names |= feature_terms
    if study.outcome.outputs == 1:
        return names
    return names | {
        f"{group}: {term}": f"Class {group}, {name}"
        for group in study.outcome.groups
        for term, name in names.items()
    }


def _terms_of(study: Study, column: str) -> dict[str, str]:
    """Name one feature's terms, by their keys in the results."""
    feature = study.features[column]
    name = with_unit(study, column)
    if isinstance(feature, Category):
        levels = list(map(label, feature.levels))
    elif isinstance(feature.bins, int):
        levels = [f"Q{place + 1}" for place in range(feature.bins)]
    elif feature.bins:
        levels = bands(feature.bins)
    else:
        knots = len(feature.spline) if isinstance(feature.spline, list) else feature.spline or 0
        suffixes = ["'" * order for order in range(1, knots - 1)]
        return {column: name} | {
            column + suffix: variable(study, column) + suffix for suffix in suffixes
        }
    return {f"{column}={level}": f"{name}: {level} vs {levels[0]}" for level in levels[1:]}


def _described(study: Study, column: str) -> Number | Category | Outcome | None:
    """The study's entry for a column. A scan has none among the features."""
    return study.outcome if column == study.outcome.column else study.features.get(column)
