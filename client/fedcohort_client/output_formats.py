"""An Arrow table as the bytes of each form of file, with its text staying text in a spreadsheet."""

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

MAX_SHEET_ROWS, MAX_SHEET_COLUMNS, MAX_CELL_LENGTH = 2**20 - 1, 2**14, 2**15 - 1
# A spreadsheet shows a number from here on as 1E+11, and keeps only 15 of its digits.
_LONG_NUMBER = 10**11
_COLUMN_WIDTH = 14


def _delimited(table: Any, separator: str) -> bytes:
    """Text is quoted only if some of it needs to be."""
    columns = [_inert(own) if _is_text(own) else own for own in table.columns]
    names = _inert(pa.array(table.column_names))
    texts = [names, *filter(_is_text, columns)]
    pattern = f'[",{separator}\r\n]'
    special = any(pc.any(pc.match_substring_regex(own, pattern)).as_py() for own in texts)
    style, sink = "needed" if special else "none", pa.BufferOutputStream()
    options = pyarrow.csv.WriteOptions(
        delimiter=separator, quoting_style=style, quoting_header=style
    )
    pyarrow.csv.write_csv(pa.table(columns, names.to_pylist()), sink, options)
    return bytes(sink.getvalue())


def _gzipped(table: Any, separator: str) -> bytes:
    return gzip.compress(_delimited(table, separator), compresslevel=6)


def _parquet(table: Any) -> bytes:
    pyarrow.parquet.write_table(table, sink := pa.BufferOutputStream())
    return bytes(sink.getvalue())


def _workbook(table: Any) -> bytes:
    """Text is stored as text, so it needs no apostrophe to keep it from being a formula."""
    import xlsxwriter

    _require_room_in_sheet(len(table), table.num_columns)
    # Without in_memory, XlsxWriter would put the patients' rows in temporary files.
    options = {"in_memory": True, "default_date_format": "yyyy-mm-dd", "nan_inf_to_errors": True}
    with xlsxwriter.Workbook(sink := io.BytesIO(), options) as book:
        sheet = book.add_worksheet()
        sheet.freeze_panes(1, 0)
        sheet.set_column(0, table.num_columns - 1, _COLUMN_WIDTH)
        for at, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
            cells = column.cast(pa.string()) if _has_long_integers(column) else column
            for row, cell in enumerate([name, *cells.to_pylist()]):
                if not isinstance(cell, str):
                    sheet.write(row, at, cell)
                elif len(cell) > MAX_CELL_LENGTH:
                    raise InputError(
                        f'Row {row:,} of "{name}" is longer than the {MAX_CELL_LENGTH:,} '
                        "characters that a cell of a workbook holds. Write .csv or .parquet."
                    )
                elif cell:
                    sheet.write_string(row, at, cell)
    return sink.getvalue()


def _require_room_in_sheet(rows: int, columns: int) -> None:
    """XlsxWriter would drop the cells that don't fit, without a word."""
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
    return any(abs(end or 0) >= _LONG_NUMBER for end in pc.min_max(column).as_py().values())


def _inert(cells: Any) -> Any:
    """An apostrophe before a cell that a spreadsheet would run as a formula."""
    formula = pc.and_(
        pc.match_substring_regex(cells, FORMULA),
        pc.invert(pc.match_substring_regex(cells, FIGURES)),
    )
    return pc.if_else(formula, pc.binary_join_element_wise("'", cells, ""), cells)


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
