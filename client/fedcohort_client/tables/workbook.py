"""Excel and OpenDocument workbooks. The sheet is the one whose header names the study's columns."""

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
_BARE = rb'<c (?![^>]*t="str")[^>]*><f>[^<]*</f>(<v ?/>|<v></v>)?</c>'


class _Candidate(NamedTuple):
    """named: how many of the wanted columns. above: the rows before the first patient's."""

    named: int
    above: int
    header: list[Any]
    sheet: CalamineSheet


def read(path: Path, wanted: Wanted) -> Table:
    suffix, decimal = path.suffix.lower(), wanted.mapping.decimal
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
    found, absent = wanted.locate(header)
    kept = _patients_rows(rows, header, wanted.mapping.footer)
    if suffix != ".ods":
        _unmerge(rows, sheet, above, found, compacted)
    cells = {name: [text(rows[row][at], decimal) for row in kept] for name, at in found.items()}
    empty = [name for name, own in cells.items() if own and not any(own)]
    if empty and suffix in (".xlsx", ".xlsm") and _has_bare_formulas(path):
        raise InputError(
            f'{wanted.name}: "{empty[0]}" is empty, and the workbook has formulas that were never '
            "worked out. Open it in a spreadsheet, and save it."
        )
    columns = {name: pa.chunked_array([own], pa.string()) for name, own in cells.items()}
    lines = compacted.rows.to_original(np.array(kept, int) + above + (sheet.start or (0,))[0]) + 1
    return wanted.table(columns, lines, absent)


def _require_small(path: Path, name: str) -> None:
    if path.suffix.lower() != ".xls":
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED:
                raise InputError(f"{name} unpacks to over the limit of {MAX_UNPACKED >> 30} GB.")


def _patients_rows(rows: list[list[Any]], header: list[Any], footer: int) -> list[int]:
    """The rows before the footer that have a cell under the header. One beside it is a stray."""

    def has_content(cells: list[Any]) -> bool:
        return any(cell != "" and text(cell, None) for cell in cells)

    filled = [at for at, row in enumerate(rows) if has_content(row)]
    named = [at for at, cell in enumerate(header) if cell != ""]
    under_header = slice(min(named, default=0), max(named, default=len(header)) + 1)
    before_footer = filled[: max(len(filled) - footer, 0)]
    return [at for at in before_footer if has_content(rows[at][under_header])]


def _choose(book: CalamineWorkbook, wanted: Wanted, *, merges: bool) -> _Candidate:
    names = [own.name for own in book.sheets_metadata if own.typ == SheetTypeEnum.WorkSheet]
    chosen, given = wanted.mapping.sheet, wanted.mapping.header
    if chosen and column_key(chosen) not in map(column_key, names):
        raise InputError(f'{wanted.name} has no sheet "{chosen}". It has {", ".join(names)}.')
    found = []
    for name in (name for name in names if column_key(name) == column_key(chosen or name)):
        sheet = book.get_sheet_by_name(name, load_merged_cells=merges)
        rows = enumerate(sheet.to_python(nrows=HEADER_WITHIN), start=1)
        # Among equals the fuller row, since a title may be just a column's name.
        best = max(rows, key=lambda own: _merit(wanted, own[1]), default=None)
        if best and (given or wanted.named_in(best[1])):
            above, header = (0, given) if given else best
            found.append(_Candidate(wanted.named_in(header), above, header, sheet))
    if not found:
        raise wanted.no_header()
    first, *others = (own for own in found if own.named == max(own.named for own in found))
    if others:
        raise InputError(
            f'{wanted.name}: the sheets "{first.sheet.name}" and "{others[0].sheet.name}" both fit '
            "the study. Give the sheet in a mapping."
        )
    return first


def _merit(wanted: Wanted, cells: list[Any]) -> tuple[int, bool]:
    return wanted.named_in(cells), sum(cell != "" for cell in cells) > 1


def _unmerge(
    rows: list[list[Any]],
    sheet: CalamineSheet,
    above: int,
    found: dict[str, int],
    compacted: CompactWorkbook,
) -> None:
    """A value merged down a column is that of each of its rows."""
    top, left = sheet.start or (0, 0)
    # [range, first or last cell, row or column]
    merged = np.array(sheet.merged_cell_ranges, int).reshape(-1, 2, 2)
    down_a_column = merged[merged[:, 0, 1] == merged[:, 1, 1]]
    spans = compacted.rows.to_copy(down_a_column[:, :, 0])
    columns = compacted.columns.to_copy(down_a_column[:, 0, 1])
    for (first, last), start in zip(spans.tolist(), columns.tolist(), strict=True):
        if first >= top + above and start - left in found.values():
            block = rows[first - top - above : last - top - above + 1]
            for row in block:
                row[start - left] = block[0][start - left]


def _has_bare_formulas(path: Path) -> bool:
    """A program that writes a formula may leave its value to a spreadsheet."""
    with zipfile.ZipFile(path) as archive:
        sheets = (name for name in archive.namelist() if name.startswith("xl/worksheets/"))
        return any(re.search(_BARE, archive.read(name)) for name in sheets)
