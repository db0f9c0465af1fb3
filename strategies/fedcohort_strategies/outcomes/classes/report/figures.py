"""The figures of an outcome of classes."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from fedcohort_core.results.drawing import (
    ARM_COLOURS,
    COLOURS,
    GREY,
    WIDTH,
    as_svg,
    intervals,
    rows_figure,
    shared_legend,
    short_labels,
)
from fedcohort_core.results.results import Curves, Estimate, ModelResults, Results, Scopes
from fedcohort_core.results.wording import arm_name
from fedcohort_core.study.study import Study
from fedcohort_strategies.outcomes.classes.metrics import METRICS

_LINE_STYLES = "-", "--", ":", "-."


@as_svg
def class_ratios(study: Study, results: Results) -> Figure | None:
    """A bar chart of each site's cases for each non-case, from Table 1's rounded counts."""
    if not results.table_one:
        return None
    sites = results.table_one[study.outcome.column].sites
    ratios = [_cases_a_non_case(list(cell.levels.values())) for cell in sites.values()]
    if not any(ratios):
        return None
    labels = [
        site if ratio else f"{site} (withheld)" for site, ratio in zip(sites, ratios, strict=True)
    ]
    figure, (panel,) = rows_figure(labels, panels=1, pitch=0.19)
    panel.barh(range(len(ratios)), ratios, height=0.6)
    panel.set_xlabel("Cases for each non-case")
    return figure


def _cases_a_non_case(class_counts: list[int | None]) -> float:
    """The ratio of two classes; 0 if there are more, or if either is empty or withheld."""
    if len(class_counts) != 2:
        return 0
    non_cases, cases = class_counts
    return cases / non_cases if cases and non_cases else 0


@as_svg
def forest(model: ModelResults) -> Figure | None:
    """A forest plot of the sites' AUROC, their gain from joining, and observed over expected."""
    federated = model.metrics["federated"]
    if not federated.within["auroc"]:
        return None
    labels = [
        site if estimates["auroc"] else f"{site} (withheld)"
        for site, estimates in federated.sites.items()
    ]
    labels.append("Mean within sites")
    if any(model.heterogeneity.get("federated", {}).values()):
        labels.append("A new site")

    def column(scopes: Scopes, metric: str, arm: str = "") -> list[Estimate | None]:
        at_sites = [estimates[metric] for estimates in scopes.sites.values()]
        at_a_new_site = model.heterogeneity.get(arm, {}).get(metric) if arm != "local" else None
        return [*at_sites, scopes.within[metric], at_a_new_site][: len(labels)]

    beside_federated = {"auroc": "local"}
    # A private study has no calibration.
    if federated.within["observed_expected"]:
        beside_federated["observed_expected"] = "personalised"
    panel_count = len(beside_federated) + (1 if model.gain else 0)
    figure, panels = rows_figure(labels, panel_count, pitch=0.27)
    outer_panels = [panels[0], panels[-1]]
    for panel, (metric, other_arm) in zip(outer_panels, beside_federated.items(), strict=False):
        shifts = {"federated": 0.0}
        if other_arm in model.metrics:
            shifts = {"federated": -0.17, other_arm: 0.17}
        for arm, shift in shifts.items():
            intervals(panel, column(model.metrics[arm], metric, arm), ARM_COLOURS[arm], arm, shift)
        panel.set_title(METRICS[metric].title)
        if metric == "observed_expected":
            panel.set_xlim(0, min(max(panel.get_xlim()[1], 2), 4))
            panel.axvline(1, color=GREY, linewidth=0.8)
    if model.gain:
        intervals(panels[1], column(model.gain, "auroc"), "#222222", "")
        panels[1].set_title("Federated minus local")
        panels[1].axvline(0, color=GREY, linewidth=0.8)
    shared_legend(figure, outer_panels, below=0.3)
    return figure


class _Line(NamedTuple):
    """One arm's or class's curves, and how they are drawn."""

    label: str
    colour: str
    curve: Curves
    style: str = "-"


@as_svg
def curves(model: ModelResults) -> Figure | None:
    """The ROC, precision-recall, calibration and decision curves of each arm.

    With more than two classes, they are the federated model's for each class.
    """
    federated = model.curves["federated"]
    # A single bin would draw the diagonal of a useless model, whatever the AUROC.
    if not any(len(curve.predicted) > 1 for curve in federated.values()):
        return None
    is_by_class = len(federated) > 1
    lines = _lines_by_class(federated) if is_by_class else _lines_by_arm(model)
    figure = Figure((WIDTH - 1, 6.2))
    spacing = {"hspace": 0.36, "wspace": 0.28, "left": 0.05, "right": 1, "top": 1, "bottom": 0}
    (roc, recall), (calibration, decision) = figure.subplots(2, 2, gridspec_kw=spacing)
    for line in lines:
        curve = line.curve
        style: dict[str, Any] = {
            "color": line.colour,
            "linestyle": line.style,
            "marker": "o",
            "markersize": 3 if len(curve.roc) < 40 else 0,
        }
        roc_points = sorted([(0, 0), *zip(curve.false_positive_rate, curve.roc, strict=True)])
        roc.plot(*zip(*roc_points, strict=True), label=line.label, **style)
        recall.plot(curve.recall, curve.precision_recall, **style)
        calibration.plot(curve.predicted, curve.observed, **style)
        decision.plot(curve.thresholds, curve.net_benefit, **style)
    highest_risk = max(max(*line.curve.predicted, *line.curve.observed, 0.01) for line in lines)
    risk_limit = min(1.1 * highest_risk, 1.01)
    prevalence = max(line.curve.treat_all[0] for line in lines)
    if not is_by_class:
        risks = np.linspace(0, 0.99, 100)
        treat_all = prevalence - (1 - prevalence) * risks / (1 - risks)
        decision.plot(risks, treat_all, ":", color=GREY, label="treat everyone")
    for panel in (roc, calibration):
        panel.axline((0, 0), slope=1, color=GREY, linewidth=0.8)
    decision.axhline(0, color=GREY, linewidth=0.8)
    unit_square = {"xlim": (0, 1), "ylim": (0, 1.01)}
    roc.set(title="ROC", xlabel="1 - specificity", ylabel="Sensitivity", **unit_square)
    recall.set(title="Precision-recall", xlabel="Sensitivity", ylabel="Precision", **unit_square)
    calibration.set(title="Calibration", xlabel="Predicted risk", ylabel="Observed share")
    calibration.set(xlim=(0, risk_limit), ylim=(0, risk_limit))
    decision.set(title="Decision curve", xlabel="Threshold risk", ylabel="Net benefit")
    benefit_limits = -0.1 * prevalence - 1e-3, 1.05 * prevalence + 1e-3
    decision.set(xlim=(0, min(risk_limit, 0.95)), ylim=benefit_limits)
    shared_legend(figure, [roc, decision], below=0.55)
    return figure


def _lines_by_class(by_class: dict[str, Curves]) -> list[_Line]:
    labels = short_labels([f"class {name}" for name in by_class])
    return [
        _Line(labels[index], COLOURS[index % len(COLOURS)], curve)
        for index, curve in enumerate(by_class.values())
    ]


def _lines_by_arm(model: ModelResults) -> list[_Line]:
    """The first arm's line is solid, and the others' are dashed."""
    lines: list[_Line] = []
    for arm, by_class in model.curves.items():
        for curve in by_class.values():
            style = "--" if lines else "-"
            lines.append(_Line(arm_name(arm), ARM_COLOURS[arm], curve, style))
    return lines


@as_svg
def learning(study: Study, results: Results) -> Figure | None:
    """Each model's learning curves, against rounds, local epochs and bytes sent."""
    traced = {name: model.learning for name, model in results.models.items() if model.learning}
    if not traced:
        return None
    figure = Figure((WIDTH - 0.6, 4.6))
    spacing = {"wspace": 0.3, "hspace": 0.5, "left": 0.05, "right": 1, "top": 1, "bottom": 0}
    panels = figure.subplots(2, 3, gridspec_kw=spacing).ravel()
    titles = {"auroc": "AUROC within sites", "log_loss": "Log-loss", "accuracy": "Accuracy"}
    views = [
        *((metric, "Rounds") for metric in titles),
        ("accuracy", "Local epochs"),
        ("accuracy", "kB from a site"),
    ]
    for panel, (metric, axis) in zip(panels, views, strict=False):
        for place, (name, curve) in enumerate(traced.items()):
            style = _LINE_STYLES[place // len(COLOURS) % len(_LINE_STYLES)]
            epochs = study.models[name].count_epochs_a_round(results.models[name])
            spent = {
                "Rounds": np.array(curve.rounds),
                "Local epochs": np.array(curve.rounds) * epochs,
                "kB from a site": np.maximum(curve.bytes_sent, 1) / 1000,
            }
            panel.semilogx(spent[axis], np.array(getattr(curve, metric), float), style)
        panel.set(title=titles[metric], xlabel=axis)
        _set_plain_log_ticks(panel)
    panels[-1].set_axis_off()
    lines = panels[0].get_lines()
    panels[-1].legend(lines, short_labels(list(traced)), loc="upper left", borderaxespad=0)
    return figure


def _set_plain_log_ticks(panel: Axes) -> None:
    low, high = panel.get_xlim()
    multiples = (1, 2, 5) if high < 30 * low else (1,)
    panel.xaxis.set_major_locator(LogLocator(subs=multiples, numticks=5))
    panel.xaxis.set_minor_locator(NullLocator())
    panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.7g}"))
