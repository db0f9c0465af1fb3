"""The report's tables."""

import csv
import io
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fedcohort_core.results import names
from fedcohort_core.results.wording import WITHHELD, Results, arm_name, count, estimate
from fedcohort_core.spreadsheets import FIGURES, FORMULA
from fedcohort_core.study.study import Study
from fedcohort_strategies.outcomes.classes.metrics import METRICS


@dataclass(frozen=True)
class Table:
    """
    labels: how many columns name a row, and so repeat when a wide table is cut into parts.
    terms: each row's key in the results, which only the CSV file has.
    """

    header: list[str]
    rows: list[list[str]]
    labels: int = 1
    terms: list[str] | None = None

    def __bool__(self) -> bool:
        return bool(self.rows)

    def parts(self, width: int = 6) -> Iterator[Table]:
        columns = len(self.header) - self.labels
        size = math.ceil(columns / math.ceil(columns / width))
        for start in range(self.labels, len(self.header), size):
            lines = [
                row[: self.labels] + row[start : start + size] for row in [self.header, *self.rows]
            ]
            yield Table(lines[0], lines[1:], self.labels)

    def csv(self) -> str:
        """With a byte-order mark, by which spreadsheets know UTF-8."""
        text, lines = io.StringIO(), [self.header, *self.rows]
        if self.terms:
            lines = [[key, *line] for key, line in zip(["Term", *self.terms], lines, strict=True)]
        csv.writer(text).writerows(map(_inert, line) for line in lines)
        return "\ufeff" + text.getvalue()


def _inert(cell: str) -> str:
    """An apostrophe before a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if re.match(FORMULA, cell) and not re.match(FIGURES, cell) else cell


def comparison(results: Results) -> Table:
    shown = {
        "AUROC within sites": ("within", "auroc"),
        "AUROC, all rows": ("all", "auroc"),
        "AUPRC within sites": ("within", "auprc"),
        "Brier score, all rows": ("all", "brier"),
    }
    if "privacy" in results:
        titles = {"auroc": "AUROC", "auprc": "AUPRC", "accuracy": "Accuracy"}
        shown = {f"{title}, all rows": ("all", metric) for metric, title in titles.items()}
    rows = [
        [name, arm_name(arm), *(estimate(found[scope][key]) for scope, key in shown.values())]
        for name, model in results["models"].items()
        for arm, found in model["metrics"].items()
    ]
    return Table(["Model", "Arm", *shown], rows, 2)


def flow(results: Results) -> Table:
    sites = results["sites"].items()
    rows = [[name, count(site["rows"]), count(site["excluded"])] for name, site in sites]
    return Table(["Site", "Rows analysed", "Incomplete rows dropped"], rows)


def performance(model: dict[str, Any], scope: str) -> Table:
    arms = model["metrics"]
    rows = [
        [metric.title, *(estimate(found[scope][name]) for found in arms.values())]
        for name, metric in METRICS.items()
        if any(found[scope][name] for found in arms.values())
    ]
    bounds = [_precision_bounds(model["curves"].get(arm, {})) for arm in arms]
    if scope == "all" and any(bounds) and not all(own["all"]["auprc"] for own in arms.values()):
        rows.insert(1, ["AUPRC lies between", *(own or WITHHELD for own in bounds)])
    return Table(["Metric", *(arm_name(arm).capitalize() for arm in arms)], rows)


def _precision_bounds(curves: dict[str, Any]) -> str:
    """Of a model of two classes; otherwise empty."""
    bounds = [curve["auprc_between"] for curve in curves.values() if "auprc_between" in curve]
    return "{:.3f} and {:.3f}".format(*bounds[0]) if len(bounds) == 1 else ""


def sites(model: dict[str, Any]) -> Table:
    arms = model["metrics"]
    columns = {f"AUROC, {arm_name(arm)}": (found, "auroc", "") for arm, found in arms.items()}
    if "gain" in model:
        columns["Federated minus local"] = model["gain"], "auroc", "+"
    for arm in (arm for arm in arms if arm in ("federated", "personalised")):
        if arms[arm]["within"]["observed_expected"]:
            columns[f"Observed / expected, {arm}"] = arms[arm], "observed_expected", ""
    if "personal_gain" in model:
        columns["Personalising: change in AUROC"] = model["personal_gain"], "auroc", "+"
        columns["Personalising: change in log-loss"] = model["personal_gain"], "log_loss", "+"
    rows = [
        [
            site,
            *(estimate(found["sites"][site][key], sign) for found, key, sign in columns.values()),
        ]
        for site in arms["federated"]["sites"]
    ]
    within = [estimate(found["within"][key], sign) for found, key, sign in columns.values()]
    return Table(["Site", *columns], [*rows, ["Mean within sites", *within]])


def every_site_metric(model: dict[str, Any]) -> Table:
    """For the CSV file only."""
    rows = [
        [site, arm, metric, *(str(value[key]) if value else "" for key in ("mean", "low", "high"))]
        for arm, found in model["metrics"].items()
        for site, own in found["sites"].items()
        for metric, value in own.items()
    ]
    return Table(["site", "arm", "metric", "mean", "low", "high"], rows, 3)


def heterogeneity(model: dict[str, Any]) -> Table:
    total = len(model["metrics"]["federated"]["sites"])
    rows = [
        [
            METRICS[metric].title,
            arm_name(arm),
            "{smallest:.2f} to {largest:.2f} ({sites} of {total} sites)".format(
                **found, total=total
            ),
            f"{found['mean']:.2f}",
            f"{found['low']:.2f} to {found['high']:.2f}",
        ]
        for arm, metrics in model["heterogeneity"].items()
        for metric, found in metrics.items()
        if found and arm not in ("local", "pooled")
    ]
    return Table(["Metric", "Arm", "Range", "Random-effects mean", "At a new site, 95%"], rows, 2)


def subgroups(study: Study, results: Results, model: dict[str, Any]) -> Table:
    shown, rows = ("auroc", "sensitivity", "specificity", "observed_expected"), []
    for key, name in names.subgroups(study).items():
        others = ", with a few others" if key in results.get("subgroups_with_remainder", []) else ""
        rows.append([name + others, *(estimate(model["subgroups"][key][m]) for m in shown)])
    return Table(["Subgroup", *(METRICS[metric].title for metric in shown)], rows)


def releases(results: Results) -> Table:
    forms = {
        "sum": "masked" if len(results["sites"]) > 1 else "in the clear",
        "each": "in the clear",
        "relay": "sealed",
    }
    rows = [
        [r["model"] or "all", r["what"], forms[r["form"]], count(r["messages"]), count(r["bytes"])]
        for r in results["releases"]
    ]
    return Table(["For model", "What", "Form", "Messages", "Bytes"], rows, 3)


def spent(results: Results) -> Table:
    sites = results["privacy"]["sites"].items()
    rows = [[name, f"{site['epsilon']:.4g}", f"{site['delta']:g}"] for name, site in sites]
    return Table(["Site", "Epsilon spent", "Delta"], rows)


def tradeoff(points: list[dict[str, Any]]) -> Table:
    rows = [
        [name, f"{point['epsilon'] or math.inf:g}", *map(estimate, point["models"][name].values())]
        for name in points[0]["models"]
        for point in points
    ]
    return Table(["Model", "Epsilon", "AUROC", "Accuracy"], rows, 2)


def selection(study: Study, model: dict[str, Any]) -> Table:
    often = sorted(model.get("selection_frequency", {}).items(), key=lambda item: -item[1])
    rows = [
        [names.variable(study, n), f"{share:.0%}", "yes" if n in model["selected"] else "no"]
        for n, share in often
    ]
    return Table(["Feature", "Splits that chose it", "In the saved model"], rows)


def target_accuracy(study: Study, results: Results) -> float:
    """The study's; or a point below the best that any model ends with."""
    ends = [m["learning"]["accuracy"][-1] for m in results["models"].values() if m["learning"]]
    return study.report.target_accuracy or round(max(ends, default=0.0) - 0.01, 3)


def local_epochs(study: Study, name: str, model: dict[str, Any]) -> int:
    """Passes over a site's rows in one round."""
    return int(model.get("local_epochs", study.models[name].local_epochs))


def effort(study: Study, results: Results) -> Table:
    """What each model takes to reach the target, for one split."""
    target, rows = target_accuracy(study, results), []
    for name, model in results["models"].items():
        if curve := model["learning"]:
            at = next((at for at, value in enumerate(curve["accuracy"]) if value >= target), None)
            needed = ["not reached", "", ""]
            if at is not None:
                rounds, sent = curve["rounds"][at], curve["bytes_sent"][at]
                needed = list(map(count, (rounds, rounds * local_epochs(study, name, model), sent)))
            rows.append(
                [
                    name,
                    model["strategy"],
                    f"{curve['accuracy'][-1]:.{2 if 'accuracy_step' in curve else 3}f}",
                    count(curve["rounds"][-1]),
                    count(model["kept_round"]) if "kept_round" in model else "last",
                    *needed,
                ]
            )
    reached = [f"Rounds to {target:g}", "Local epochs by then", "Bytes from a site by then"]
    return Table(
        ["Model", "Strategy", "Last accuracy", "Rounds run", "Round kept", *reached], rows, 2
    )


def attrition(results: Results) -> Table:
    sites = results["attrition"]
    steps = [step.replace("_", " ").capitalize() for step in next(iter(sites.values()))]
    rows = [
        [site, *map(count, own.values()), count(results["sites"][site]["rows"])]
        for site, own in sites.items()
    ]
    return Table(["Site", *steps, "Kept"], rows)
