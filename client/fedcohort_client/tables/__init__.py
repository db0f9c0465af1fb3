"""Reads a site's export, in any of the forms that hospitals save, as the study's columns."""

import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from fedcohort_client.tables import typed, zipped
from fedcohort_client.tables.mapping import NO_MAPPING, SiteMapping
from fedcohort_client.tables.signatures import refuse_misnamed
from fedcohort_client.tables.suffixes import READERS
from fedcohort_client.tables.table import MAX_BYTES, Table, Wanted
from fedcohort_core.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

type Source = Path | pd.DataFrame


def read_table(
    source: Source,
    required: Sequence[str],
    optional: Sequence[str] | None = (),
    name: str = "data",
    mapping: SiteMapping = NO_MAPPING,
) -> Table:
    """Read the wanted columns of a file or a data frame.

    optional: the columns to read if they are there, or None for every other column.
    name: what to call a data frame in messages.
    """
    if not isinstance(source, Path):
        return typed.from_frame(source, Wanted(name, required, optional, mapping))
    if source.suffix.lower() == ".zip":
        with zipped.unpacked(source) as (copy, name_in_zip):
            return _read_file(copy, Wanted(name_in_zip, required, optional, mapping))
    return _read_file(source, Wanted(str(source), required, optional, mapping))


def _read_file(path: Path, wanted: Wanted) -> Table:
    form = READERS.get(path.suffix.lower(), "delimited")
    reader = import_module(f"{__name__}.{form}")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{wanted.name} is larger than the limit of {MAX_BYTES >> 30} GB.")
        table: Table = reader.read(path, wanted)
    except InputError:
        refuse_misnamed(path, wanted.name)
        raise
    except OSError as error:
        refuse_misnamed(path, wanted.name)
        raise InputError(f"Cannot read {wanted.name}: {error.strerror or error}.") from None
    return table


def as_source(data: pd.DataFrame | str | os.PathLike[str]) -> Source:
    """Return what a user passed as a path or a data frame, and refuse anything else."""
    if isinstance(data, str | os.PathLike):
        return Path(data)
    if not hasattr(data, "iloc") or data.ndim != 2:
        raise InputError(f"Expected a data frame or a file's path, not {type(data).__name__}.")
    return data
