"""A logistic model in full: all that a reader needs to work out a patient's risk."""

from collections.abc import Iterator
from typing import Any

from fedcohort_core.results import names
from fedcohort_core.results.wording import listed
from fedcohort_core.study.dictionary import Number
from fedcohort_core.study.study import Study
from fedcohort_server.report.tables import Table

HARRELL = (
    "Splines are restricted cubic, on Harrell's basis as in R's rms. With knots t[1] to t[k], "
    "the term with j primes is ((x - t[j])₊³ - (x - t[k-1])₊³ (t[k] - t[j]) / (t[k] - t[k-1]) + "
    "(x - t[k])₊³ (t[k-1] - t[j]) / (t[k] - t[k-1])) / (t[k] - t[1])², where (u)₊ is u if u is "
    "positive, and otherwise zero."
)


def table(study: Study, model: dict[str, Any]) -> Table:
    shown, ratios = names.terms(study), model.get("odds_ratios", {})
    rows = [
        [
            shown.get(term, term),
            f"{found['estimate']:.6g}",
            f"{found['std_error']:.3g}" if found["std_error"] else "",
            _odds_ratio(ratios.get(term)),
        ]
        for term, found in model["coefficients"].items()
    ]
    header = ["Predictor", "Coefficient", "Standard error", "Odds ratio (95% interval)"]
    if imputed := model.get("imputed"):
        header.append("If missing")
        for row, term in zip(rows, model["coefficients"], strict=True):
            value = imputed.get(_without_class(study, term))
            row.append("" if value is None else f"{value:.6g}")
    return Table(header, rows, terms=list(model["coefficients"]))


def knots(study: Study, model: dict[str, Any]) -> Table:
    rows = [
        [names.with_unit(study, column), ", ".join(repr(k).removesuffix(".0") for k in points)]
        for column, points in model.get("knots", {}).items()
    ]
    return Table(["Spline", "Knots"], rows)


def notes(study: Study, model: dict[str, Any]) -> Iterator[str]:
    if study.outcome.outputs > 1:
        yield f'Each class is set against the class "{next(iter(study.outcome.groups))}".'
    shown, by_reason = names.terms(study), dict[str, dict[str, None]]()
    for key, reason in model.get("without_odds_ratio", {}).items():
        if (term := _without_class(study, key)) != "(intercept)":
            by_reason.setdefault(reason, {})[f'"{shown.get(term, term)}"'] = None
    for reason, terms in by_reason.items():
        each = "each of " if len(terms) > 1 else ""
        yield f"No odds ratio is given for {each}{listed(terms, 12)}, as {reason}."
    interacting = {study.encoding.terms[term] for pair in study.encoding.products for term in pair}
    with_ratios = dict.fromkeys(_without_class(study, key) for key in model.get("odds_ratios", {}))
    if conditional := [f'"{shown.get(term, term)}"' for term in with_ratios if term in interacting]:
        yield (
            f"The odds ratio of {listed(conditional, 12)} holds at the reference level of what it "
            "interacts with."
        )
    if model.get("imputed"):
        yield (
            'A term of a missing feature takes the value under "If missing". The feature is '
            "imputed first, and any spline and interaction terms are then built from it."
        )
    has_spline = any(isinstance(own, Number) and own.spline for own in study.features.values())
    if model.get("knots"):
        yield HARRELL
    elif has_spline and "knots" not in model:
        yield (
            "This run's spline terms are not on Harrell's basis, so this table cannot give a "
            "patient's risk. Use the saved model, or run the study again."
        )


def _without_class(study: Study, term: str) -> str:
    if study.outcome.outputs > 1:
        for group in sorted(study.outcome.groups, key=len, reverse=True):
            if term.startswith(f"{group}: "):
                return term.removeprefix(f"{group}: ")
    return term


def _odds_ratio(ratio: dict[str, float | None] | None) -> str:
    if not ratio or ratio["mean"] is None:
        return ""
    if ratio["low"] is None or ratio["high"] is None:
        return _digits(ratio["mean"])
    return f"{_digits(ratio['mean'])} ({_digits(ratio['low'])} to {_digits(ratio['high'])})"


def _digits(value: float) -> str:
    return f"{value:#.4g}".rstrip(".")
