"""The tables of an outcome of classes."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from fedcohort_core.results import names
from fedcohort_core.results.results import Curves, Estimate, ModelResults, Results, Scopes
from fedcohort_core.results.sections import Table
from fedcohort_core.results.wording import WITHHELD, arm_name, count, estimate
from fedcohort_core.study.study import Study
from fedcohort_strategies.outcomes.classes.metrics import METRICS


class Column(NamedTuple):
    """A column of results: which metric, and on which scope of test rows."""

    metric: str
    scope: Literal["all", "within"]

    def of(self, scopes: Scopes) -> Estimate | None:
        """Its figure for one arm."""
        return (scopes.all if self.scope == "all" else scopes.within)[self.metric]


def comparison(
    results: Results, columns: Mapping[str, Column], arm_names: Mapping[str, str] | None = None
) -> Table:
    """Every model's arms side by side. columns: by title. arm_names: for any that has another."""
    rows = [
        [
            name,
            (arm_names or {}).get(arm, arm_name(arm)),
            *(estimate(column.of(scopes)) for column in columns.values()),
        ]
        for name, model in results.models.items()
        for arm, scopes in model.metrics.items()
    ]
    return Table(["Model", "Arm", *columns], rows, labels=2)


def for_terminal(results: Results, title: str, headline: Column, others: list[str]) -> Table:
    """Every model's arms, with the headline's interval and the other metrics on all rows."""
    rows = []
    for name, model in results.models.items():
        for arm, scopes in model.metrics.items():
            cells = [name if arm == "federated" else "", arm]
            headline_figure = headline.of(scopes)
            cells.append(estimate(headline_figure) if headline_figure else "withheld")
            for metric in others:
                figure = scopes.all[metric]
                cells.append(f"{figure.mean:.3f}" if figure else "withheld")
            rows.append(cells)
    header = ["Model", "Arm", title, *(METRICS[metric].title for metric in others)]
    return Table(header, rows, labels=2)


def performance(model: ModelResults, scope: Literal["all", "within"]) -> Table:
    """Every metric that some arm has on that scope."""
    arms = model.metrics
    rows = []
    for name, metric in METRICS.items():
        figures = [Column(name, scope).of(scopes) for scopes in arms.values()]
        if any(figures):
            rows.append([metric.title, *map(estimate, figures)])
    bounds = [_precision_bounds(model.curves.get(arm, {})) for arm in arms]
    if scope == "all" and any(bounds) and not all(scopes.all["auprc"] for scopes in arms.values()):
        rows.insert(1, ["AUPRC lies between", *(pair or WITHHELD for pair in bounds)])
    return Table(["Metric", *(arm_name(arm).capitalize() for arm in arms)], rows)


def _precision_bounds(curves: dict[str, Curves]) -> str:
    """The bounds on the average precision of a model of two classes; otherwise nothing."""
    bounds = [curve.auprc_between for curve in curves.values() if curve.auprc_between]
    return "{:.3f} and {:.3f}".format(*bounds[0]) if len(bounds) == 1 else ""


class _SiteColumn(NamedTuple):
    """A column of the table by site. sign: "+" for a difference, which shows its sign."""

    scopes: Scopes
    metric: str
    sign: str = ""

    def at_site(self, site: str) -> str:
        """The cell in that site's row."""
        return estimate(self.scopes.sites[site][self.metric], self.sign)

    def within_sites(self) -> str:
        """The cell in the row of the mean within sites."""
        return estimate(self.scopes.within[self.metric], self.sign)


def sites(model: ModelResults) -> Table:
    """Each site's AUROC in each arm, its gains, and its observed over expected."""
    arms = model.metrics
    columns = {f"AUROC, {arm_name(arm)}": _SiteColumn(arms[arm], "auroc") for arm in arms}
    if model.gain:
        columns["Federated minus local"] = _SiteColumn(model.gain, "auroc", "+")
    for arm, scopes in arms.items():
        if arm in ("federated", "personalised") and scopes.within["observed_expected"]:
            columns[f"Observed / expected, {arm}"] = _SiteColumn(scopes, "observed_expected")
    if gain := model.personal_gain:
        columns["Personalising: change in AUROC"] = _SiteColumn(gain, "auroc", "+")
        columns["Personalising: change in log-loss"] = _SiteColumn(gain, "log_loss", "+")
    rows = [
        [site, *(column.at_site(site) for column in columns.values())]
        for site in arms["federated"].sites
    ]
    rows.append(["Mean within sites", *(column.within_sites() for column in columns.values())])
    return Table(["Site", *columns], rows)


def every_site_metric(model: ModelResults) -> Table:
    """Every metric of every site and arm, one a row. It is too long for the page."""
    rows = []
    for arm, scopes in model.metrics.items():
        for site, estimates in scopes.sites.items():
            for metric, figure in estimates.items():
                cells = ["", "", ""]
                if figure:
                    cells = [str(figure.mean), str(figure.low), str(figure.high)]
                rows.append([site, arm, metric, *cells])
    return Table(["site", "arm", "metric", "mean", "low", "high"], rows, labels=3)


def heterogeneity(model: ModelResults) -> Table:
    """How the sites' results spread, and what to expect at a new site."""
    total = len(model.metrics["federated"].sites)
    rows = [
        [
            METRICS[metric].title,
            arm_name(arm),
            f"{spread.smallest:.2f} to {spread.largest:.2f} ({spread.sites} of {total} sites)",
            f"{spread.mean:.2f}",
            f"{spread.low:.2f} to {spread.high:.2f}",
        ]
        for arm, by_metric in model.heterogeneity.items()
        for metric, spread in by_metric.items()
        if spread and arm not in ("local", "pooled")
    ]
    header = ["Metric", "Arm", "Range", "Random-effects mean", "At a new site, 95%"]
    return Table(header, rows, labels=2)


def subgroups(study: Study, results: Results, model: ModelResults) -> Table:
    """The main metrics of the federated arm in each subgroup."""
    shown = "auroc", "sensitivity", "specificity", "observed_expected"
    rows = []
    for key, name in names.subgroups(study).items():
        others = ", with a few others" if key in results.subgroups_with_remainder else ""
        rows.append([name + others, *(estimate(model.subgroups[key][metric]) for metric in shown)])
    return Table(["Subgroup", *(METRICS[metric].title for metric in shown)], rows)


def effort(study: Study, results: Results) -> Table:
    """What each model takes, for one split, to reach the study's target accuracy.

    Without one, the target is a point below the best accuracy that any model ends with.
    """
    traced = {name: model.learning for name, model in results.models.items() if model.learning}
    best = max((curve.accuracy[-1] for curve in traced.values()), default=0.0)
    target = study.report.target_accuracy or round(best - 0.01, 3)
    rows = []
    for name, curve in traced.items():
        model = results.models[name]
        reached = [point for point, accuracy in enumerate(curve.accuracy) if accuracy >= target]
        needed = ["not reached", "", ""]
        if reached:
            rounds = curve.rounds[reached[0]]
            epochs = rounds * study.models[name].count_epochs_a_round(model)
            needed = [count(rounds), count(epochs), count(curve.bytes_sent[reached[0]])]
        decimals = 2 if curve.accuracy_step else 3
        last_accuracy = f"{curve.accuracy[-1]:.{decimals}f}"
        rounds_run = count(curve.rounds[-1])
        round_kept = "last" if model.kept_round is None else count(model.kept_round)
        rows.append([name, model.strategy, last_accuracy, rounds_run, round_kept, *needed])
    header = ["Model", "Strategy", "Last accuracy", "Rounds run", "Round kept"]
    header += [f"Rounds to {target:g}", "Local epochs by then", "Bytes from a site by then"]
    return Table(header, rows, labels=2)
