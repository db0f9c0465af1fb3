"""Columns that come with types of their own, made to read as their text would."""

from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedcohort_client.tables.table import Table, Wanted
from fedcohort_core.arrays import Array

if TYPE_CHECKING:
    import pandas as pd

# Spaces as bytes, with the no-break space of UTF-8.
_SPACES = r"^(\s|\xc2\xa0)*$"


class UnreadableColumnError(Exception):
    """A column holds something other than numbers or text. The message says what."""


def from_frame(frame: pd.DataFrame, wanted: Wanted) -> Table:
    found, absent = wanted.locate(list(frame.columns))
    columns = readable(
        found, lambda at: from_series(frame.iloc[:, at], wanted.mapping.decimal), wanted
    )
    return wanted.table(columns, np.arange(1, len(frame) + 1), absent)


def readable(found: dict[str, int], read: Callable[[int], Any], wanted: Wanted) -> dict[str, Any]:
    """The found columns that can be read. read: gives the column at a position."""
    columns = {}
    for name, at in found.items():
        try:
            columns[name] = read(at)
        except UnreadableColumnError as error:
            wanted.leave_out(name, str(error))
    return columns


def text(cell: object, decimal: str | None) -> str:
    """A number among texts is written with their decimal mark."""
    if not isinstance(cell, float | Decimal):
        return str(cell).strip()
    whole = float(cell).is_integer() and abs(float(cell)) < 2**53
    return f"{cell:.0f}" if whole else str(cell).replace(".", decimal or ".")


def from_series(series: pd.Series[Any], decimal: str | None = None) -> Any:
    if series.dtype == object and decimal == ",":
        series = series.map(lambda cell: text(cell, decimal), na_action="ignore")
    cells = series if series.dtype.kind in "biuf" else series.astype("string")
    return plain(pa.table({"cells": pa.array(cells, from_pandas=True)})["cells"])


def plain(column: Any) -> Any:
    """Text, whole numbers, doubles or flags, with null for a missing cell."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_decimal(column.type) and column.type.scale:
        column = column.cast(pa.string()).cast(pa.float64())
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
        # By way of its shortest text, a single-precision 0.1 stays 0.1.
        column = (
            column if column.type == pa.float64() else column.cast(pa.string()).cast(pa.float64())
        )
        values = column.fill_null(0).to_numpy()
        whole = (values == np.rint(values)).all() and np.abs(values).max(initial=0) < 2**53
        return column.cast(pa.int64()) if whole else column
    if pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
        return column
    try:
        cells = column.cast(pa.string())
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        raise UnreadableColumnError(f"it holds {column.type}, not numbers or text.") from None
    try:
        cells.validate(full=True)
    except pa.ArrowInvalid:
        raise UnreadableColumnError("its text is not UTF-8.") from None
    return cells


def undecoded(column: Any) -> Any:
    """A column that the study doesn't use, with any text as bytes, since it may be malformed."""
    is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
    return column.cast(pa.large_binary()) if is_text else column


def blank_rows(columns: Iterable[Any], rows: int) -> Array:
    """[row]: whether every cell is empty. Columns are taken only while that is in doubt."""
    blank = np.ones(rows, dtype=bool)
    for column in columns:
        empty = pc.is_null(column, nan_is_null=True)
        if pa.types.is_string(column.type):
            empty = pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(True)
        elif pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
            empty = pc.match_substring_regex(column, _SPACES).fill_null(True)
        if not (blank := blank & np.asarray(empty)).any():
            break
    return blank


def without(blank: Array, columns: dict[str, Any], wanted: Wanted, absent: list[str]) -> Table:
    kept = {name: own.filter(~blank) if blank.any() else own for name, own in columns.items()}
    return wanted.table(kept, np.flatnonzero(~blank) + 1, absent)
