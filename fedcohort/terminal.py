"""What the commands show: messages, progress and the table of results."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

if TYPE_CHECKING:
    from fedcohort_core.protocol.stages import Stage
    from fedcohort_server import driver

# No markup, so that users' text stays text.
out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def printable(text: str) -> str:
    """Without the control characters by which a name could take over a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def show(lines: Iterable[str]) -> None:
    for line in lines:
        out.print(printable(line))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else None
        err.print(printable(self.format(record)), style=style)


def show_messages(level: int, *, timed: bool = False) -> None:
    handler, log = _Handler(), logging.getLogger("fedcohort")
    if timed:
        handler.setFormatter(logging.Formatter("%(asctime)s  %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(min(level, log.level or level))


@contextmanager
def progress_bars() -> Iterator[driver.Progress]:
    """A bar for each stage on a terminal, and a line for each in a log."""
    tasks: dict[str, TaskID] = {}
    made: dict[str, dict[str, int]] = {}
    bars = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.completed:>4.0f} exchanges"),
        TimeElapsedColumn(),
        console=err,
        disable=not err.is_terminal,
        refresh_per_second=4,
    )

    def update(stage: Stage, done: int, total: int | None) -> None:
        if (activity := stage.activity) not in tasks:
            tasks[activity] = bars.add_task(activity, total=total)
            if bars.disable:
                err.print(f"{activity}.")
        made.setdefault(activity, {})[stage.name] = done
        earlier = sum(made[activity].values()) - done
        bars.update(tasks[activity], completed=earlier + done, total=earlier + (total or done + 10))

    with bars:
        yield update


def show_results(results: dict[str, Any], folder: Path) -> None:
    from fedcohort_server.report.reading import leakage, omissions
    from fedcohort_strategies.outcomes.classes.metrics import METRICS

    vertical = "holder" in results
    scope, title, shown = "within", "AUROC within sites", ["auroc", "accuracy", "log_loss"]
    if vertical:
        scope, title, shown = "all", "AUROC (95% interval)", ["accuracy", "log_loss"]
    elif "privacy" in results:
        scope, title, shown = "all", "AUROC (95% interval)", ["accuracy"]
    table = Table(
        Column("Model", overflow="fold"),
        "Arm",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        padding=(0, 0, 0, 1),
    )
    table.add_column(title, no_wrap=True)
    for name in shown:
        table.add_column(METRICS[name].title, justify="right")
    for name, model in results["models"].items():
        for arm, scopes in model["metrics"].items():
            area = scopes[scope]["auroc"]
            table.add_row(
                name if arm == "federated" else "",
                arm,
                "{mean:.3f} ({low:.3f} to {high:.3f})".format(**area) if area else "withheld",
                *(f"{v['mean']:.3f}" if (v := scopes["all"][m]) else "withheld" for m in shown),
            )
    out.print(table, soft_wrap=False)
    if vertical:
        out.print(f"Local is {results['holder']} alone.")
    elif scope == "all":
        out.print("These are on all sites' test rows together, and include the noise.")
    else:
        out.print(
            "Compare arms within sites (95% interval). The other columns are on all test rows."
        )
    if privacy := results.get("privacy"):
        most = max(privacy["sites"].values(), key=lambda site: float(site["epsilon"]))
        out.print(f"Spent at each site: epsilon {most['epsilon']:.3g}, delta {most['delta']:g}.")
    notes = [
        *results["notes"],
        *omissions(results, {}),
    ]
    for name, model in results["models"].items():
        notes += [f"{name}: {caution}" for caution in (*leakage(model), *model["cautions"])]
    show([*(f"Note: {note}" for note in notes), f"Report: {folder / 'report.html'}"])
