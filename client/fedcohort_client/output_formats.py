"""Writes an Arrow table in each form of file, so that its text stays text in a spreadsheet."""

import gzip
import io
from collections.abc import Callable
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from fedcohort_core.errors import InputError
from fedcohort_core.spreadsheets import FIGURES, FORMULA

MAX_SHEET_ROWS = 2**20 - 1
MAX_SHEET_COLUMNS = 2**14
MAX_CELL_LENGTH = 2**15 - 1
# A spreadsheet shows a number from here on as 1E+11, and keeps only 15 of its digits.
_LONG_NUMBER = 10**11
_COLUMN_WIDTH = 14


def _delimited(table: Any, separator: str) -> bytes:
    """Write delimited text, in which text is quoted only if some of it needs to be."""
    columns = [_inert(column) if _is_text(column) else column for column in table.columns]
    names = _inert(pa.array(table.column_names))
    texts = [names, *filter(_is_text, columns)]
    pattern = f'[",{separator}\r\n]'
    needs_quotes = any(
        pc.any(pc.match_substring_regex(column, pattern)).as_py() for column in texts
    )
    style = "needed" if needs_quotes else "none"
    sink = pa.BufferOutputStream()
    options = pyarrow.csv.WriteOptions(
        delimiter=separator, quoting_style=style, quoting_header=style
    )
    pyarrow.csv.write_csv(pa.table(columns, names.to_pylist()), sink, options)
    return bytes(sink.getvalue())


def _gzipped(table: Any, separator: str) -> bytes:
    return gzip.compress(_delimited(table, separator), compresslevel=6)


def _parquet(table: Any) -> bytes:
    sink = pa.BufferOutputStream()
    pyarrow.parquet.write_table(table, sink)
    return bytes(sink.getvalue())


def _workbook(table: Any) -> bytes:
    """Write a workbook. It stores text as text, so no formula needs an apostrophe before it."""
    import xlsxwriter

    _require_room_in_sheet(len(table), table.num_columns)
    # Without in_memory, XlsxWriter would put the patients' rows in temporary files.
    options = {"in_memory": True, "default_date_format": "yyyy-mm-dd", "nan_inf_to_errors": True}
    sink = io.BytesIO()
    with xlsxwriter.Workbook(sink, options) as book:
        sheet = book.add_worksheet()
        sheet.freeze_panes(1, 0)
        sheet.set_column(0, table.num_columns - 1, _COLUMN_WIDTH)
        named_columns = zip(table.column_names, table.columns, strict=True)
        for position, (name, column) in enumerate(named_columns):
            cells = column.cast(pa.string()) if _has_long_integers(column) else column
            for row, cell in enumerate([name, *cells.to_pylist()]):
                if not isinstance(cell, str):
                    sheet.write(row, position, cell)
                elif len(cell) > MAX_CELL_LENGTH:
                    raise InputError(
                        f'Row {row:,} of "{name}" is longer than the {MAX_CELL_LENGTH:,} '
                        "characters that a cell of a workbook holds. Write .csv or .parquet."
                    )
                elif cell:
                    sheet.write_string(row, position, cell)
    return sink.getvalue()


def _require_room_in_sheet(rows: int, columns: int) -> None:
    """Refuse a table too large for a sheet, whose other cells XlsxWriter would silently drop."""
    if rows > MAX_SHEET_ROWS or columns > MAX_SHEET_COLUMNS:
        raise InputError(
            f"A workbook holds {MAX_SHEET_ROWS:,} rows and {MAX_SHEET_COLUMNS:,} columns, and this "
            f"table has {rows:,} and {columns:,}. Write .csv or .parquet."
        )


def _is_text(column: Any) -> bool:
    return bool(pa.types.is_string(column.type))


def _has_long_integers(column: Any) -> bool:
    if not pa.types.is_integer(column.type):
        return False
    extremes = pc.min_max(column).as_py().values()
    return any(abs(extreme or 0) >= _LONG_NUMBER for extreme in extremes)


def _inert(cells: Any) -> Any:
    """Put an apostrophe before each cell that a spreadsheet would run as a formula."""
    is_formula = pc.and_(
        pc.match_substring_regex(cells, FORMULA),
        pc.invert(pc.match_substring_regex(cells, FIGURES)),
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", cells, ""), cells)


# By how a file's name ends.
FORMATS: dict[str, Callable[[Any], bytes]] = {
    ".csv": partial(_delimited, separator=","),
    ".tsv": partial(_delimited, separator="\t"),
    ".txt": partial(_delimited, separator=","),
    ".csv.gz": partial(_gzipped, separator=","),
    ".tsv.gz": partial(_gzipped, separator="\t"),
    ".parquet": _parquet,
    ".xlsx": _workbook,
}
