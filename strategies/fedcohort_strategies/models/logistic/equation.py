"""A logistic model in full: all that a reader needs to work out a patient's risk."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from fedcohort_core.results import names
from fedcohort_core.results.drawing import COLOURS, GREY, WIDTH, as_svg, intervals, rows_figure
from fedcohort_core.results.results import Estimate, ModelResults, OddsRatio
from fedcohort_core.results.sections import Block, Drawing, NamedTable, Section, Table, note
from fedcohort_core.results.wording import listed
from fedcohort_core.study.dictionary import Number
from fedcohort_core.study.study import Study

_MOST_TERMS_DRAWN = 40
HARRELL = (
    "Splines are restricted cubic, on Harrell's basis as in R's rms. With knots t[1] to t[k], "
    "the term with j primes is ((x - t[j])₊³ - (x - t[k-1])₊³ (t[k] - t[j]) / (t[k] - t[k-1]) + "
    "(x - t[k])₊³ (t[k-1] - t[j]) / (t[k] - t[k-1])) / (t[k] - t[1])², where (u)₊ is u if u is "
    "positive, and otherwise zero."
)


def section(study: Study, name: str, model: ModelResults) -> Section:
    """The report's section on the model's coefficients and odds ratios."""
    caption = f"The saved model, with 95% intervals; up to {_MOST_TERMS_DRAWN} terms are drawn."
    blocks: list[Block] = [
        Drawing(f"{name}-odds-ratios", _forest(study, model), caption),
        NamedTable(f"{name}-odds-ratios", _coefficients(study, model)),
        *map(note, _notes(study, model)),
        NamedTable(f"{name}-knots", _knots(study, model)),
    ]
    return Section("Odds ratios", blocks, f"{name}.odds-ratios", link=f"Odds ratios: {name}")


def _coefficients(study: Study, model: ModelResults) -> Table:
    titles = names.terms(study)
    header = ["Predictor", "Coefficient", "Standard error", "Odds ratio (95% interval)"]
    rows = [
        [
            titles.get(term, term),
            f"{coefficient.estimate:.6g}",
            f"{coefficient.std_error:.3g}" if coefficient.std_error else "",
            _odds_ratio(model.odds_ratios.get(term)),
        ]
        for term, coefficient in model.coefficients.items()
    ]
    if model.imputed:
        header.append("If missing")
        for row, term in zip(rows, model.coefficients, strict=True):
            value = model.imputed.get(_without_class(study, term))
            row.append("" if value is None else f"{value:.6g}")
    return Table(header, rows, terms=list(model.coefficients))


def _knots(study: Study, model: ModelResults) -> Table:
    rows = [
        [names.with_unit(study, column), ", ".join(repr(knot).removesuffix(".0") for knot in knots)]
        for column, knots in (model.knots or {}).items()
    ]
    return Table(["Spline", "Knots"], rows)


def _notes(study: Study, model: ModelResults) -> Iterator[str]:
    if study.outcome.outputs > 1:
        yield f'Each class is set against the class "{next(iter(study.outcome.groups))}".'
    titles = names.terms(study)
    terms_by_reason: dict[str, dict[str, None]] = {}
    for key, reason in model.without_odds_ratio.items():
        if (term := _without_class(study, key)) != "(intercept)":
            terms_by_reason.setdefault(reason, {})[f'"{titles.get(term, term)}"'] = None
    for reason, terms in terms_by_reason.items():
        each = "each of " if len(terms) > 1 else ""
        yield f"No odds ratio is given for {each}{listed(terms, 12)}, as {reason}."
    interacting = {study.encoding.terms[term] for pair in study.encoding.products for term in pair}
    with_ratios = dict.fromkeys(_without_class(study, key) for key in model.odds_ratios)
    if conditional := [
        f'"{titles.get(term, term)}"' for term in with_ratios if term in interacting
    ]:
        yield (
            f"The odds ratio of {listed(conditional, 12)} holds at the reference level of what it "
            "interacts with."
        )
    if model.imputed:
        yield (
            'A term of a missing feature takes the value under "If missing". The feature is '
            "imputed first, and any spline and interaction terms are then built from it."
        )
    has_spline = any(
        isinstance(feature, Number) and feature.spline for feature in study.features.values()
    )
    if model.knots:
        yield HARRELL
    elif has_spline and model.knots is None:
        yield (
            "This run's spline terms are not on Harrell's basis, so this table cannot give a "
            "patient's risk. Use the saved model, or run the study again."
        )


@as_svg
def _forest(study: Study, model: ModelResults) -> Figure | None:
    """A plot of the odds ratios that have an interval and are furthest from 1, in widths of it."""
    logarithms = {
        term: Estimate(
            mean=math.log(ratio.mean), low=math.log(ratio.low), high=math.log(ratio.high)
        )
        for term, ratio in model.odds_ratios.items()
        if ratio.low and ratio.high and ratio.low < ratio.high
    }
    distance_from_one = {
        term: abs(log_ratio.mean) / (log_ratio.high - log_ratio.low)
        for term, log_ratio in logarithms.items()
        if abs(log_ratio.mean) < 9
    }
    strongest = sorted(distance_from_one, key=lambda term: -distance_from_one[term])[
        :_MOST_TERMS_DRAWN
    ]
    if not (shown := [term for term in distance_from_one if term in strongest]):
        return None
    labels = names.terms(study)
    figure, (panel,) = rows_figure([labels.get(term, term) for term in shown], 1, 0.21)
    figure.set_figwidth(WIDTH / 2)
    log_ratios = [logarithms[term] for term in shown]
    intervals(panel, log_ratios, COLOURS[0], "")
    panel.axvline(0, color=GREY, linewidth=0.8)
    low, high = np.clip(panel.get_xlim(), -9.5, 9.5)
    ticks = _ratio_ticks(high - low)
    panel.set_xticks(np.log(ticks), [f"{tick:g}" for tick in ticks])
    panel.set(
        xlim=(low, high), xlabel="Odds ratio, for one unit of a number or against the reference"
    )
    return figure


def _ratio_ticks(log_width: float) -> list[float]:
    """The odds ratios to mark on an axis that spans so much of their logarithm."""
    if log_width < 2.5:
        return [0.5, 0.7, 1, 1.5, 2]
    if log_width < 7:
        return [0.1, 0.2, 0.5, 1, 2, 5, 10, 20]
    return [0.001, 0.01, 0.1, 1, 10, 100, 1000]


def _without_class(study: Study, term: str) -> str:
    """The term's name without the "class: " that a multinomial model puts before it."""
    if study.outcome.outputs > 1:
        for group in sorted(study.outcome.groups, key=len, reverse=True):
            if term.startswith(f"{group}: "):
                return term.removeprefix(f"{group}: ")
    return term


def _odds_ratio(ratio: OddsRatio | None) -> str:
    if not ratio:
        return ""
    if ratio.low is None or ratio.high is None:
        return _digits(ratio.mean)
    return f"{_digits(ratio.mean)} ({_digits(ratio.low)} to {_digits(ratio.high)})"


def _digits(value: float) -> str:
    return f"{value:#.4g}".rstrip(".")
