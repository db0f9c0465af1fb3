"""The command line: its commands, and how errors and signals become an exit status."""

import logging
import signal
import sys
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand

from fedcohort.commands import analysis, coordinator, models, steward
from fedcohort_core.errors import FedcohortError

app = typer.Typer(
    help="Train and validate a clinical prediction model across hospitals, on Flower.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class _Command(TyperCommand):
    """A command whose help shows square brackets as they were written."""

    def get_help(self, ctx: Any) -> str:
        """typer 0.20 escapes brackets for rich even when it writes plain help."""
        return super().get_help(ctx).replace("\\[", "[")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("fedcohort", version("fedcohort"))
        raise typer.Exit


@app.callback()
def _options(
    debug: Annotated[bool, Option("--debug", help="Show tracebacks and details.")] = False,
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


for command in (
    analysis.demo,
    analysis.example,
    analysis.init,
    analysis.simulate,
    analysis.report,
    analysis.download,
    models.predict,
    models.export,
    models.validate,
    coordinator.provision,
    coordinator.server,
    coordinator.health,
    steward.enrol,
    steward.cohort,
    steward.check,
    steward.client,
    steward.audit,
):
    app.command(cls=_Command)(command)


def main() -> None:
    """Run the command line. It exits with 0 if done, 2 if the input is wrong, and otherwise 1."""
    arguments = [argument for argument in sys.argv[1:] if argument != "--debug"]
    debug = len(arguments) < len(sys.argv) - 1
    if debug:
        logging.getLogger("fedcohort").setLevel(logging.DEBUG)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, _interrupt)
    try:
        app(arguments, prog_name="fedcohort")
    except (Exception, _Interrupted) as error:
        if debug:
            raise
        from fedcohort import terminal

        if isinstance(error, FedcohortError | OSError | _Interrupted):
            message = str(error)
        else:
            message = f"Unexpected {type(error).__name__}: {error}. --debug shows where."
        terminal.err.print(terminal.printable(message), style="red")
        sys.exit(error.exit_status if isinstance(error, FedcohortError) else 1)


class _Interrupted(BaseException):
    """A signal to stop. Unlike KeyboardInterrupt, typer doesn't turn it into a silent exit."""


def _interrupt(signal_number: int, _frame: object) -> None:
    raise _Interrupted(
        "Interrupted by Ctrl-C." if signal_number == signal.SIGINT else "Told to stop."
    )
