"""SAS, SPSS and Stata files, with the names that they give their codes."""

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
    mapping = wanted.mapping
    encoding = mapping.encoding if "encoding" in mapping.model_fields_set else None
    load = partial(_READERS[path.suffix.lower()], path, encoding=encoding)
    try:
        _, facts = load(metadataonly=True)
        wanted.require_within_limits(facts.number_rows or 0, facts.number_columns)
        found, absent = wanted.locate(header := facts.column_names)
        columns = _columns(load, header, found, wanted)
        rows = len(next(iter(columns.values()), []))
        every = chain(columns.values(), _undecoded(load)) if columns else ()
        blank = typed.blank_rows(every, rows)
    except _FILE_ERRORS as error:
        raise InputError(
            f"{wanted.name} cannot be read: {error}. If it is the text, a mapping can give its "
            "encoding."
        ) from None
    labels = {name: facts.variable_value_labels.get(header[found[name]], {}) for name in columns}
    return replace(typed.without(blank, columns, wanted, absent), labels=labels)


def _columns(
    load: _Load, header: list[str], found: dict[str, int], wanted: Wanted
) -> dict[str, Any]:
    """The found columns. pyreadstat doesn't say which one failed, so a failure is halved."""
    if not found:
        return {}
    try:
        frame, facts = load(usecols=list({header[at] for at in found.values()}))
    except (*_FILE_ERRORS, *_DATE_ERRORS) as error:
        names = list(found)
        is_text = isinstance(error, UnicodeError) or "encoding" in str(error)
        if isinstance(error, _FILE_ERRORS) and not is_text:
            raise
        if len(names) == 1:
            wanted.leave_out(names[0], _BAD_TEXT if is_text else _BAD_DATE)
            return {}
        first, second = (
            _columns(load, header, {name: found[name] for name in half}, wanted)
            for half in (names[: len(names) // 2], names[len(names) // 2 :])
        )
        return first | second
    singles = (name for name, kind in facts.readstat_variable_types.items() if kind == "float")
    frame = frame.astype({name: "float32" for name in singles if frame[name].dtype.kind == "f"})
    return {name: typed.from_series(frame[header[at]]) for name, at in found.items()}


def _undecoded(load: _Load) -> Iterator[Any]:
    """Every column, only to tell an empty row from a patient's. Any byte is a letter in Latin-1."""
    frame, _ = load(encoding="latin1", disable_datetime_conversion=True)
    for _, series in frame.items():
        yield typed.from_series(series)
