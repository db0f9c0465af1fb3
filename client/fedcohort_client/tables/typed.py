"""Makes columns that come with types of their own read as their text would."""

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
    """Read the wanted columns of a data frame."""
    positions, absent = wanted.locate(list(frame.columns))
    columns = readable(
        positions,
        lambda position: from_series(frame.iloc[:, position], wanted.mapping.decimal),
        wanted,
    )
    return wanted.table(columns, np.arange(1, len(frame) + 1), absent)


def readable(
    positions: dict[str, int], read: Callable[[int], Any], wanted: Wanted
) -> dict[str, Any]:
    """Read each located column, and leave out or refuse one that cannot be read.

    read: gives the column at a position.
    """
    columns = {}
    for name, position in positions.items():
        try:
            columns[name] = read(position)
        except UnreadableColumnError as error:
            wanted.leave_out(name, str(error))
    return columns


def text(cell: object, decimal: str | None) -> str:
    """Write a cell as text. A number gets the decimal mark of the texts around it."""
    if not isinstance(cell, float | Decimal):
        return str(cell).strip()
    is_whole = float(cell).is_integer() and abs(float(cell)) < 2**53
    return f"{cell:.0f}" if is_whole else str(cell).replace(".", decimal or ".")


def from_series(series: pd.Series[Any], decimal: str | None = None) -> Any:
    """Convert a pandas column to a `plain` Arrow one."""
    if series.dtype == object and decimal == ",":
        series = series.map(lambda cell: text(cell, decimal), na_action="ignore")
    cells = series if series.dtype.kind in "biuf" else series.astype("string")
    return plain(pa.table({"cells": pa.array(cells, from_pandas=True)})["cells"])


def plain(column: Any) -> Any:
    """Cast an Arrow column to text, whole numbers, doubles or flags, with null where missing."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_decimal(column.type) and column.type.scale:
        column = column.cast(pa.string()).cast(pa.float64())
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
        if column.type != pa.float64():
            # By way of its shortest text, a single-precision 0.1 stays 0.1.
            column = column.cast(pa.string()).cast(pa.float64())
        values = column.fill_null(0).to_numpy()
        is_whole = (values == np.rint(values)).all() and np.abs(values).max(initial=0) < 2**53
        return column.cast(pa.int64()) if is_whole else column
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
    """Cast any text in a column that the study doesn't use to bytes, as it may be malformed."""
    is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
    return column.cast(pa.large_binary()) if is_text else column


def blank_rows(columns: Iterable[Any], rows: int) -> Array:
    """Return [row] whether every cell is empty. Columns are taken only while that is in doubt."""
    is_blank = np.ones(rows, dtype=bool)
    for column in columns:
        is_empty = pc.is_null(column, nan_is_null=True)
        if pa.types.is_string(column.type):
            is_empty = pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(True)
        elif pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
            is_empty = pc.match_substring_regex(column, _SPACES).fill_null(True)
        is_blank = is_blank & np.asarray(is_empty)
        if not is_blank.any():
            break
    return is_blank


def without(is_blank: Array, columns: dict[str, Any], wanted: Wanted, absent: list[str]) -> Table:
    """Make the table of these columns, without its blank rows."""
    if is_blank.any():
        columns = {name: column.filter(~is_blank) for name, column in columns.items()}
    return wanted.table(columns, np.flatnonzero(~is_blank) + 1, absent)
