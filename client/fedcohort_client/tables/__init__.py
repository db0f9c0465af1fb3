"""A site's export, in any of the forms that hospitals save, as the study's columns."""

import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from fedcohort_client.tables import typed
from fedcohort_client.tables.mapping import NO_MAPPING, SiteMapping
from fedcohort_client.tables.table import MAX_BYTES, Table, Wanted
from fedcohort_core.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

type Source = Path | pd.DataFrame

# The module that reads each kind of file; any other is delimited text.
_READERS = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "workbook"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".sas7bdat", ".xpt", ".sav", ".zsav", ".dta"), "statistical"),
}


def read_table(
    source: Source,
    required: Sequence[str],
    optional: Sequence[str] | None = (),
    name: str = "data",
    mapping: SiteMapping = NO_MAPPING,
) -> Table:
    """optional: None for every other column. name: what to call a data frame in messages."""
    if not isinstance(source, Path):
        return typed.from_frame(source, Wanted(name, required, optional, mapping))
    reader = import_module(f"{__name__}.{_READERS.get(source.suffix.lower(), 'delimited')}")
    try:
        if source.stat().st_size > MAX_BYTES:
            raise InputError(f"{source} is larger than the limit of {MAX_BYTES >> 30} GB.")
        table: Table = reader.read(source, Wanted(str(source), required, optional, mapping))
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror or error}.") from None
    return table


def as_source(data: pd.DataFrame | str | os.PathLike[str]) -> Source:
    if isinstance(data, str | os.PathLike):
        return Path(data)
    if not hasattr(data, "iloc") or data.ndim != 2:
        raise InputError(f"Expected a data frame or a file's path, not {type(data).__name__}.")
    return data
