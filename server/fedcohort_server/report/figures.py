"""The report's figures."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from fedcohort_core.results import names
from fedcohort_core.results.drawing import (
    ARM_COLOURS,
    COLOURS,
    GREY,
    WIDTH,
    as_svg,
    intervals,
    rows_figure,
    short_labels,
)
from fedcohort_core.results.wording import Results, arm_name, count, plural, size
from fedcohort_core.study.study import Study
from fedcohort_server.report.tables import local_epochs
from fedcohort_strategies.outcomes.classes.metrics import METRICS

MOST_TERMS = 40


@as_svg
def flow(study: Study, results: Results) -> Figure:
    trained, sites = results["training_patients"], results["sites"]

    def by_class(counts: dict[str, int | None]) -> str:
        classes = zip(short_labels(list(counts), 24), counts.values(), strict=True)
        return "\n".join(f"{name}: {count(patients)}" for name, patients in classes)

    top = f"{size(results).capitalize()} analysed at {plural(len(sites), 'site')}"
    if study.drops_rows and not study.privacy:
        dropped = sum(site["excluded"] or 0 for site in sites.values())
        top += f"\nafter dropping about {dropped:,} incomplete rows"
    validation = study.validation
    tested = f"{validation.test_fraction:.0%} of each site's\npatients, in\n"
    tested = (
        "the rows that\neach site marked"
        if validation.split
        else tested + plural(1 if study.privacy else validation.repeats, "split")
    )
    boxes = [
        f"Training patients in a split\n{by_class(trained['split'])}",
        f"Test patients\n{tested}",
        f"Patients of the saved model\n{by_class(trained['saved'])}",
    ]
    # The panel's vertical unit is 1.9 inches, and it grows downwards by a line for each class.
    bottom = -0.085 * max(len(trained["saved"]) - 3, 0)
    figure = Figure((WIDTH, 1.9 * (1 - bottom)))
    panel = figure.add_axes((0, 0, 1, 1), frameon=False, xticks=[], yticks=[])
    box = {"boxstyle": "round,pad=0.6", "facecolor": "#f3f4f6", "edgecolor": GREY}
    for x, text in zip((0.17, 0.5, 0.83), boxes, strict=True):
        panel.plot([0.5, 0.5, x, x], [0.85, 0.62, 0.62, 0.45], color=GREY, linewidth=1)
        panel.text(x, 0.46, text, ha="center", va="top", bbox=box)
    panel.text(0.5, 0.8, top, ha="center", va="bottom", bbox=box)
    panel.set(xlim=(0, 1), ylim=(bottom, 1))
    return figure


@as_svg
def class_ratios(study: Study, results: Results) -> Figure | None:
    """Cases for each non-case, from Table 1's rounded counts."""
    sites = results["table_one"][study.outcome.column]["sites"]
    counts = [list(own["levels"].values()) for own in sites.values()]
    ratios = [own[1] / own[0] if len(own) == 2 and all(own) else 0 for own in counts]
    if not any(ratios):
        return None
    labels = [
        site if ratio else f"{site} (withheld)" for site, ratio in zip(sites, ratios, strict=True)
    ]
    figure, (panel,) = rows_figure(labels, 1, 0.19)
    panel.barh(range(len(ratios)), ratios, height=0.6)
    panel.set_xlabel("Cases for each non-case")
    return figure


@as_svg
def forest(model: dict[str, Any]) -> Figure | None:
    arms, spread = model["metrics"], model["heterogeneity"]
    if not arms["federated"]["within"]["auroc"]:
        return None

    def column(found: dict[str, Any], metric: str, arm: str = "") -> list[Any]:
        new = spread.get(arm, {}).get(metric) if arm != "local" else None
        own = [*(site[metric] for site in found["sites"].values()), found["within"][metric], new]
        return own[: len(labels)]

    sites = arms["federated"]["sites"]
    labels = [site if found["auroc"] else f"{site} (withheld)" for site, found in sites.items()]
    labels.append("Mean within sites")
    if any(spread.get("federated", {}).values()):
        labels.append("A new site")
    beside = {"auroc": "local"}
    # A private study has no calibration.
    if arms["federated"]["within"]["observed_expected"]:
        beside["observed_expected"] = "personalised"
    figure, panels = rows_figure(labels, len(beside) + ("gain" in model), 0.27)
    for panel, (metric, other) in zip((panels[0], panels[-1]), beside.items(), strict=False):
        drawn = [arm for arm in ("federated", other) if arm in arms]
        for arm, shift in zip(drawn, (-0.17, 0.17) if other in arms else (0,), strict=True):
            intervals(panel, column(arms[arm], metric, arm), ARM_COLOURS[arm], arm, shift)
        panel.set_title(METRICS[metric].title)
        if metric == "observed_expected":
            panel.set_xlim(0, min(max(panel.get_xlim()[1], 2), 4))
            panel.axvline(1, color=GREY, linewidth=0.8)
    if "gain" in model:
        intervals(panels[1], column(model["gain"], "auroc"), "#222222", "")
        panels[1].set_title("Federated minus local")
        panels[1].axvline(0, color=GREY, linewidth=0.8)
    _legend(figure, [panels[0], panels[-1]], below=0.3)
    return figure


@as_svg
def curves(model: dict[str, Any]) -> Figure | None:
    """Each arm's; or, with more than two classes, the federated model's for each class."""
    shared = model["curves"]["federated"]
    # A single bin would draw the diagonal of a useless model, whatever the AUROC.
    if not any(len(curve["predicted"]) > 1 for curve in shared.values()):
        return None
    if len(shared) > 1:
        classes = zip(short_labels([f"class {n}" for n in shared]), shared.values(), strict=True)
        lines = [(name, COLOURS[at % 7], curve) for at, (name, curve) in enumerate(classes)]
    else:
        arms = model["curves"].items()
        lines = [(arm_name(arm), ARM_COLOURS[arm], c) for arm, own in arms for c in own.values()]
    figure = Figure((WIDTH - 1, 6.2))
    spacing = {"hspace": 0.36, "wspace": 0.28, "left": 0.05, "right": 1, "top": 1, "bottom": 0}
    (roc, recall), (calibration, decision) = figure.subplots(2, 2, gridspec_kw=spacing)
    for at, (label, colour, own) in enumerate(lines):
        style: dict[str, Any] = {
            "color": colour,
            "linestyle": "--" if at and len(shared) == 1 else "-",
        }
        style |= {"marker": "o", "markersize": 3 if len(own["roc"]) < 40 else 0}
        points = sorted([(0, 0), *zip(own["false_positive_rate"], own["roc"], strict=True)])
        roc.plot(*zip(*points, strict=True), label=label, **style)
        recall.plot(own["recall"], own["precision_recall"], **style)
        calibration.plot(own["predicted"], own["observed"], **style)
        decision.plot(own["thresholds"], own["net_benefit"], **style)
    top = min(1.1 * max(max(*own["predicted"], *own["observed"], 0.01) for *_, own in lines), 1.01)
    prevalence = max(own["treat_all"][0] for *_, own in lines)
    if len(shared) == 1:
        risks = np.linspace(0, 0.99, 100)
        treat_all = prevalence - (1 - prevalence) * risks / (1 - risks)
        decision.plot(risks, treat_all, ":", color=GREY, label="treat everyone")
    for panel in (roc, calibration):
        panel.axline((0, 0), slope=1, color=GREY, linewidth=0.8)
    decision.axhline(0, color=GREY, linewidth=0.8)
    whole = {"xlim": (0, 1), "ylim": (0, 1.01)}
    roc.set(title="ROC", xlabel="1 - specificity", ylabel="Sensitivity", **whole)
    recall.set(title="Precision-recall", xlabel="Sensitivity", ylabel="Precision", **whole)
    calibration.set(title="Calibration", xlabel="Predicted risk", ylabel="Observed share")
    calibration.set(xlim=(0, top), ylim=(0, top))
    decision.set(title="Decision curve", xlabel="Threshold risk", ylabel="Net benefit")
    decision.set(
        xlim=(0, min(top, 0.95)), ylim=(-0.1 * prevalence - 1e-3, 1.05 * prevalence + 1e-3)
    )
    _legend(figure, [roc, decision], below=0.55)
    return figure


@as_svg
def odds_ratios(study: Study, model: dict[str, Any]) -> Figure | None:
    """The odds ratios that have an interval and are furthest from 1, in widths of it."""
    logarithms = {
        term: {end: math.log(ratio[end]) for end in ("mean", "low", "high")}
        for term, ratio in model.get("odds_ratios", {}).items()
        if ratio["low"] and ratio["high"] and ratio["low"] < ratio["high"]
    }
    strength = {
        term: abs(span["mean"]) / (span["high"] - span["low"])
        for term, span in logarithms.items()
        if abs(span["mean"]) < 9
    }
    strongest = sorted(strength, key=lambda term: -strength[term])[:MOST_TERMS]
    if not (shown := [term for term in strength if term in strongest]):
        return None
    labels = names.terms(study)
    figure, (panel,) = rows_figure([labels.get(term, term) for term in shown], 1, 0.21)
    figure.set_figwidth(WIDTH / 2)
    spans = [logarithms[term] for term in shown]
    intervals(panel, spans, COLOURS[0], "")
    panel.axvline(0, color=GREY, linewidth=0.8)
    low, high = np.clip(panel.get_xlim(), -9.5, 9.5)
    ratios = (0.5, 0.7, 1, 1.5, 2) if high - low < 2.5 else (0.1, 0.2, 0.5, 1, 2, 5, 10, 20)
    ticks = ratios if high - low < 7 else (0.001, 0.01, 0.1, 1, 10, 100, 1000)
    panel.set_xticks(np.log(ticks), [f"{tick:g}" for tick in ticks])
    panel.set(
        xlim=(low, high), xlabel="Odds ratio, for one unit of a number or against the reference"
    )
    return figure


@as_svg
def learning(study: Study, results: Results) -> Figure | None:
    traced = {name: model for name, model in results["models"].items() if model["learning"]}
    if not traced:
        return None
    figure = Figure((WIDTH - 0.6, 4.6))
    spacing = {"wspace": 0.3, "hspace": 0.5, "left": 0.05, "right": 1, "top": 1, "bottom": 0}
    panels = figure.subplots(2, 3, gridspec_kw=spacing).ravel()
    titles = {"auroc": "AUROC within sites", "log_loss": "Log-loss", "accuracy": "Accuracy"}
    views = [
        *((key, "Rounds") for key in titles),
        ("accuracy", "Local epochs"),
        ("accuracy", "kB from a site"),
    ]
    for panel, (key, axis) in zip(panels, views, strict=False):
        for at, (name, model) in enumerate(traced.items()):
            curve, style = model["learning"], ("-", "--", ":", "-.")[at // len(COLOURS) % 4]
            spent = {
                "Rounds": np.array(curve["rounds"]),
                "Local epochs": np.array(curve["rounds"]) * local_epochs(study, name, model),
                "kB from a site": np.maximum(curve["bytes_sent"], 1) / 1000,
            }
            panel.semilogx(spent[axis], np.array(curve[key], float), style)
        panel.set(title=titles[key], xlabel=axis)
        low, high = panel.get_xlim()
        multiples = (1, 2, 5) if high < 30 * low else (1,)
        panel.xaxis.set_major_locator(LogLocator(subs=multiples, numticks=5))
        panel.xaxis.set_minor_locator(NullLocator())
        panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.7g}"))
    panels[-1].set_axis_off()
    lines = panels[0].get_lines()
    panels[-1].legend(lines, short_labels(list(traced)), loc="upper left", borderaxespad=0)
    return figure


@as_svg
def tradeoff(points: list[dict[str, Any]]) -> Figure:
    figure = Figure((WIDTH - 1, 2.5))
    spacing = {"wspace": 0.25, "left": 0.05, "right": 1, "top": 1, "bottom": 0}
    panels, places = figure.subplots(1, 2, gridspec_kw=spacing), np.arange(len(points))
    for panel, (key, title) in zip(
        panels, {"auroc": "AUROC", "accuracy": "Accuracy"}.items(), strict=True
    ):
        models = list(points[0]["models"])
        for name, label in zip(models, short_labels(models), strict=True):
            own = [point["models"][name][key] or {} for point in points]
            mean, low, high = ([v.get(end, np.nan) for v in own] for end in ("mean", "low", "high"))
            (line,) = panel.plot(places, mean, marker="o", markersize=4, label=label)
            panel.fill_between(places, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        panel.set_xticks(places, [f"{p['epsilon']:g}" if p["epsilon"] else "none" for p in points])
        panel.set(title=title, xlabel="Epsilon")
    _legend(figure, panels[:1], below=0.55)
    return figure


def _legend(figure: Figure, panels: list[Axes], below: float) -> None:
    """One legend, `below` inches under the panels."""
    lines = {line.get_label(): line for panel in panels for line in panel.get_lines()}
    named = {str(label): line for label, line in lines.items() if not str(label).startswith("_")}
    place = 0.5, -below / figure.get_figheight()
    figure.legend(
        list(named.values()), list(named), loc="upper center", bbox_to_anchor=place, ncols=4
    )
