"""What the commands show: messages, progress and the table of results."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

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
    """Escape the control characters by which a name could take over a terminal."""
    return "".join(
        character if character.isprintable() or character == "\n" else repr(character)[1:-1]
        for character in text
    )


def show(lines: Iterable[str]) -> None:
    """Print lines to standard output, with their control characters escaped."""
    for line in lines:
        out.print(printable(line))


class _Handler(logging.Handler):
    """Prints log messages to standard error, with warnings in yellow."""

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else None
        err.print(printable(self.format(record)), style=style)


def show_messages(level: int, *, timed: bool = False) -> None:
    """Show fedcohort's log from this level up. timed: whether each line starts with the time."""
    handler = _Handler()
    log = logging.getLogger("fedcohort")
    if timed:
        handler.setFormatter(logging.Formatter("%(asctime)s  %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(min(level, log.level or level))


@contextmanager
def progress_bars() -> Iterator[driver.Progress]:
    """Show a run's progress: a bar for each activity on a terminal, or a line for each in a log."""
    tasks: dict[str, TaskID] = {}
    exchanges: dict[str, dict[str, int]] = {}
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
        exchanges.setdefault(activity, {})[stage.name] = done
        in_other_stages = sum(exchanges[activity].values()) - done
        # A stage of unknown length is shown as nearly done.
        expected = total or done + 10
        bars.update(
            tasks[activity], completed=in_other_stages + done, total=in_other_stages + expected
        )

    with bars:
        yield update


def show_results(folder: Path) -> None:
    """Show a finished run's table of models and arms, and its notes."""
    from fedcohort_server import run_folder

    study, results = run_folder.read(folder)
    summary = study.report_on(results).summary()
    model, arm, headline, *others = summary.table.header
    table = Table(
        Column(model, overflow="fold"),
        arm,
        Column(headline, no_wrap=True),
        *(Column(title, justify="right") for title in others),
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        padding=(0, 0, 0, 1),
    )
    for row in summary.table.rows:
        table.add_row(*row)
    out.print(table, soft_wrap=False)
    show([*summary.lines, f"Report: {folder / run_folder.REPORT}"])
