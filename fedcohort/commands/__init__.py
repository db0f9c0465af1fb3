"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedcohort_core.errors import InputError

StudyFile = Annotated[Path, Argument(metavar="STUDY", help="The study file.")]
DataFile = Annotated[Path, Argument(metavar="DATA", help="A table, or a folder of raw records.")]
RunFolder = Annotated[Path, Option(metavar="DIR", help="The folder to write the run to.")]
Weights = Annotated[
    Path | None,
    Option(metavar="DIR", help="The encoder's weights, if not where download put them."),
]
Device = Annotated[
    str | None, Option(metavar="cuda", help="Train networks on a GPU. [default: cpu]")
]
SiteFiles = Annotated[
    list[str] | None, Option("--site", metavar="NAME=FILE", help="One site's table; repeat it.")
]
MappingFile = Annotated[
    Path | None, Option(metavar="FILE", help="How the table spells things. [default: the kit's]")
]
Mappings = Annotated[
    list[str] | None,
    Option(
        "--mapping", metavar="[NAME=]FILE", help="How a table spells things; repeat it by site."
    ),
]


def mappings_of(values: list[str] | None) -> dict[str, Path] | Path | None:
    """Parse the values of --mapping: one file for all sites, or a NAME=FILE for each."""
    if values and len(values) == 1 and ("=" not in values[0] or Path(values[0]).is_file()):
        return Path(values[0])
    return named_files("--mapping", values) if values else None


def use_weights(folder: Path | None) -> None:
    """Have this process and its workers look for an encoder's weights in `folder`, if given."""
    from fedcohort_strategies.designs.vertical.weights import VARIABLE

    if folder:
        os.environ[VARIABLE] = str(folder)


def named_files(option: str, values: list[str]) -> dict[str, Path]:
    """Parse an option's NAME=FILE values into files by name."""
    files = {}
    for value in values:
        name, _, file = value.rpartition("=") if value.startswith("=") else value.partition("=")
        if not (name and file) or name in files:
            raise InputError(f'{option} "{value}" must be NAME=FILE, with a name of its own.')
        files[name] = Path(file).expanduser()
    return files
