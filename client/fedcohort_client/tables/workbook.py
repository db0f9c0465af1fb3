"""Reads Excel and OpenDocument workbooks, from the sheet whose header names the study's columns."""

import re
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple
from xml.parsers.expat import ExpatError

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum

from fedcohort_client.tables.mapping import column_key
from fedcohort_client.tables.stray_cells import CompactWorkbook, compact
from fedcohort_client.tables.table import HEADER_WITHIN, Table, Wanted
from fedcohort_client.tables.typed import text
from fedcohort_core.errors import InputError

MAX_UNPACKED = 2**31
# A formula whose result is empty text has the type "str".
_BARE_FORMULA = rb'<c (?![^>]*t="str")[^>]*><f>[^<]*</f>(<v ?/>|<v></v>)?</c>'


class _Candidate(NamedTuple):
    """A sheet that may be the table, with its header.

    named: how many of the required columns the header names.
    above: the number of rows before the first patient's.
    """

    named: int
    above: int
    header: list[Any]
    sheet: CalamineSheet


def read(path: Path, wanted: Wanted) -> Table:
    """Read the wanted columns of a workbook, with every cell as text."""
    suffix = path.suffix.lower()
    decimal = wanted.mapping.decimal
    try:
        _require_small(path, wanted.name)
        compacted = compact(path, wanted.name)
        with CalamineWorkbook.from_object(compacted.source) as book:
            _, above, header, sheet = _choose(book, wanted, merges=suffix != ".ods")
            wanted.require_within_limits(sheet.height, sheet.width)
            rows = sheet.to_python()[above:]
    except OverflowError:
        raise InputError(
            f"{wanted.name} has a cell that is formatted as a duration, and is too large for one. "
            "Format its column as numbers, or save the sheet as CSV."
        ) from None
    except (CalamineError, zipfile.BadZipFile, zlib.error, ExpatError) as error:
        raise InputError(
            f"{wanted.name} cannot be read as a workbook: {error}. If it is text, name it .csv."
        ) from None
    if rows and len(rows[0]) != len(header):
        raise InputError(
            f"{wanted.name} has {len(rows[0])} columns, but the header has {len(header)}."
        )
    positions, absent = wanted.locate(header)
    patient_rows = _patients_rows(rows, header, wanted.mapping.footer)
    if suffix != ".ods":
        _unmerge(rows, sheet, above, positions, compacted)
    cells = {
        name: [text(rows[row][position], decimal) for row in patient_rows]
        for name, position in positions.items()
    }
    empty_columns = [name for name, texts in cells.items() if texts and not any(texts)]
    if empty_columns and suffix in (".xlsx", ".xlsm") and _has_bare_formulas(path):
        raise InputError(
            f'{wanted.name}: "{empty_columns[0]}" is empty, and the workbook has formulas that '
            "were never worked out. Open it in a spreadsheet, and save it."
        )
    columns = {name: pa.chunked_array([texts], pa.string()) for name, texts in cells.items()}
    top, _ = sheet.start or (0, 0)
    lines = compacted.rows.to_original(np.array(patient_rows, int) + above + top) + 1
    return wanted.table(columns, lines, absent)


def _require_small(path: Path, name: str) -> None:
    if path.suffix.lower() != ".xls":
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED:
                raise InputError(f"{name} unpacks to over the limit of {MAX_UNPACKED >> 30} GB.")


def _patients_rows(rows: list[list[Any]], header: list[Any], footer: int) -> list[int]:
    """Find the rows before the footer that have a cell under the header, not just beside it."""

    def has_content(cells: list[Any]) -> bool:
        return any(cell != "" and text(cell, None) for cell in cells)

    filled = [index for index, row in enumerate(rows) if has_content(row)]
    named = [position for position, cell in enumerate(header) if cell != ""]
    under_header = slice(min(named, default=0), max(named, default=len(header)) + 1)
    before_footer = filled[: max(len(filled) - footer, 0)]
    return [index for index in before_footer if has_content(rows[index][under_header])]


def _choose(book: CalamineWorkbook, wanted: Wanted, *, merges: bool) -> _Candidate:
    """Choose the sheet that the mapping names, or else the one that names the most columns."""
    names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if mapped_sheet := wanted.mapping.sheet:
        matching = [name for name in names if column_key(name) == column_key(mapped_sheet)]
        if not matching:
            raise InputError(
                f'{wanted.name} has no sheet "{mapped_sheet}". It has {", ".join(names)}.'
            )
        names = matching
    candidates = []
    for name in names:
        sheet = book.get_sheet_by_name(name, load_merged_cells=merges)
        if candidate := _with_header(sheet, wanted):
            candidates.append(candidate)
    if not candidates:
        raise wanted.no_header()
    most_named = max(candidate.named for candidate in candidates)
    first, *others = (candidate for candidate in candidates if candidate.named == most_named)
    if others:
        raise InputError(
            f'{wanted.name}: the sheets "{first.sheet.name}" and "{others[0].sheet.name}" both fit '
            "the study. Give the sheet in a mapping."
        )
    return first


def _with_header(sheet: CalamineSheet, wanted: Wanted) -> _Candidate | None:
    """Find a sheet's header, unless it is empty or no early row names a required column."""
    rows = sheet.to_python(nrows=HEADER_WITHIN)
    if not rows:
        return None
    if mapped_header := wanted.mapping.header:
        return _Candidate(wanted.named_in(mapped_header), 0, mapped_header, sheet)
    best_row = max(range(len(rows)), key=lambda row: _merit(wanted, rows[row]))
    named = wanted.named_in(rows[best_row])
    return _Candidate(named, best_row + 1, rows[best_row], sheet) if named else None


def _merit(wanted: Wanted, cells: list[Any]) -> tuple[int, bool]:
    """Rank a row as a header. Among equals the fuller wins, as a title may be a column's name."""
    return wanted.named_in(cells), sum(cell != "" for cell in cells) > 1


def _unmerge(
    rows: list[list[Any]],
    sheet: CalamineSheet,
    above: int,
    positions: dict[str, int],
    compacted: CompactWorkbook,
) -> None:
    """Copy each value that is merged down a wanted column into all of its rows."""
    top, left = sheet.start or (0, 0)
    first_patient_row = top + above
    # [range, first or last cell, row or column]
    merged = np.array(sheet.merged_cell_ranges, int).reshape(-1, 2, 2)
    down_a_column = merged[merged[:, 0, 1] == merged[:, 1, 1]]
    spans = compacted.rows.to_copy(down_a_column[:, :, 0])
    columns = compacted.columns.to_copy(down_a_column[:, 0, 1])
    for (first, last), column in zip(spans.tolist(), columns.tolist(), strict=True):
        position = column - left
        if first >= first_patient_row and position in positions.values():
            block = rows[first - first_patient_row : last - first_patient_row + 1]
            for row in block:
                row[position] = block[0][position]


def _has_bare_formulas(path: Path) -> bool:
    """Whether some formula has no stored value.

    A program that writes a formula may leave its value to a spreadsheet.
    """
    with zipfile.ZipFile(path) as archive:
        sheets = (name for name in archive.namelist() if name.startswith("xl/worksheets/"))
        return any(re.search(_BARE_FORMULA, archive.read(name)) for name in sheets)
