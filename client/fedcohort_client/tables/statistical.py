"""Reads SAS, SPSS and Stata files, with the names that they give their codes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import pyreadstat

from fedcohort_client.tables import typed
from fedcohort_client.tables.table import Table, Wanted
from fedcohort_core.errors import InputError

_READERS: dict[str, Any] = {
    ".sas7bdat": pyreadstat.read_sas7bdat,
    ".xpt": pyreadstat.read_xport,
    ".sav": pyreadstat.read_sav,
    ".zsav": pyreadstat.read_sav,
    ".dta": pyreadstat.read_dta,
}

# What Python raises when pyreadstat makes a date outside the years 1 to 9999.
_DATE_ERRORS = (OverflowError, ValueError)
_FILE_ERRORS = (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError)
_BAD_DATE = "it is formatted as dates, and has one outside the years 1 to 9999."
_BAD_TEXT = "its text cannot be decoded. A mapping can give the file's encoding."

type _Load = Callable[..., tuple[Any, Any]]


def read(path: Path, wanted: Wanted) -> Table:
    """Read the wanted columns of a statistical package's file, without its empty rows."""
    mapping = wanted.mapping
    encoding = mapping.encoding if "encoding" in mapping.model_fields_set else None
    load = partial(_READERS[path.suffix.lower()], path, encoding=encoding)
    try:
        _, metadata = load(metadataonly=True)
        wanted.require_within_limits(metadata.number_rows or 0, metadata.number_columns)
        header = metadata.column_names
        positions, absent = wanted.locate(header)
        columns = _columns(load, header, positions, wanted)
        rows = len(next(iter(columns.values()), []))
        all_columns = chain(columns.values(), _undecoded(load)) if columns else ()
        is_blank = typed.blank_rows(all_columns, rows)
    except _FILE_ERRORS as error:
        raise InputError(
            f"{wanted.name} cannot be read: {error}. If it is the text, a mapping can give its "
            "encoding."
        ) from None
    labels_by_heading = metadata.variable_value_labels
    labels = {name: labels_by_heading.get(header[positions[name]], {}) for name in columns}
    return replace(typed.without(is_blank, columns, wanted, absent), labels=labels)


def _columns(
    load: _Load, header: list[str], positions: dict[str, int], wanted: Wanted
) -> dict[str, Any]:
    """Load the columns at these positions.

    pyreadstat doesn't say which column failed, so after a failure each half is tried alone.
    """
    if not positions:
        return {}
    try:
        frame, metadata = load(usecols=list({header[position] for position in positions.values()}))
    except (*_FILE_ERRORS, *_DATE_ERRORS) as error:
        names = list(positions)
        is_text = isinstance(error, UnicodeError) or "encoding" in str(error)
        if isinstance(error, _FILE_ERRORS) and not is_text:
            raise
        if len(names) == 1:
            wanted.leave_out(names[0], _BAD_TEXT if is_text else _BAD_DATE)
            return {}
        middle = len(names) // 2
        columns: dict[str, Any] = {}
        for half in (names[:middle], names[middle:]):
            columns |= _columns(load, header, {name: positions[name] for name in half}, wanted)
        return columns
    single_precision = (
        name for name, kind in metadata.readstat_variable_types.items() if kind == "float"
    )
    frame = frame.astype(
        {name: "float32" for name in single_precision if frame[name].dtype.kind == "f"}
    )
    return {
        name: typed.from_series(frame[header[position]]) for name, position in positions.items()
    }


def _undecoded(load: _Load) -> Iterator[Any]:
    """Yield every column, only to tell an empty row from a patient's.

    It is read as Latin-1, in which any byte is a letter.
    """
    frame, _ = load(encoding="latin1", disable_datetime_conversion=True)
    for _, series in frame.items():
        yield typed.from_series(series)
