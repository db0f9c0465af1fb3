"""Keeps a workbook's memory in proportion to its filled cells, when some lie far from the rest.

An .xlsx workbook is copied in memory with its long runs of empty rows and columns shortened.
Any workbook that is still mostly empty is refused.
"""

import io
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedcohort_client.tables.sheet_extents import (
    Extent,
    column_index,
    column_letters,
    extents,
    extents_of_xls,
    is_sheet,
    whole_tags,
)
from fedcohort_core.arrays import Array
from fedcohort_core.errors import InputError

# A sheet may span this many cells, and as many more for each filled cell of the workbook.
MAX_AREA = 2**22
MAX_AREA_FOR_EACH_FILLED = 50
# Past this, a copy saves enough memory to be worth its time.
_WASTEFUL_AREA = 2**19
_WASTEFUL_AREA_FOR_EACH_FILLED = 4
# Shorter runs are left, since a table without a header may have empty columns of its own.
_LONGEST_STEP = 64
# A cell that has content, in three groups: the text up to its address, its column and its row.
_CELL = re.compile(rb"""(<(?:\w+:)?c\s(?:[^>]*?\s)??r=["'])([A-Z]+)(\d+)(?=[^>/]*>)""")
_CELL_WITHOUT_ADDRESS = re.compile(rb"<(?:\w+:)?c(?=[\s>])(?![^>]*\sr=)")


@dataclass(frozen=True)
class Axis:
    """The positions of the filled rows, or columns, in the user's workbook and in the copy.

    Both count from 0.
    """

    original: Array
    moved: Array

    @classmethod
    def shortened(cls, filled: set[int]) -> Axis:
        """Make the axis on which each long run of empty positions is cut short."""
        original: Array = np.array(sorted(filled | {0}))
        steps: Array = np.diff(original, prepend=0)
        shortened_steps: Array = np.minimum(steps, _LONGEST_STEP)
        return cls(original, np.cumsum(shortened_steps))

    def to_copy(self, positions: Array | list[int]) -> Array:
        """Find positions in the copy. An empty one stays between the same filled ones."""
        return _translated(positions, self.original, self.moved)

    def to_original(self, positions: Array | list[int]) -> Array:
        """Find the copy's positions in the user's workbook."""
        return _translated(positions, self.moved, self.original)


def _translated(positions: Array | list[int], old: Array, new: Array) -> Array:
    """Move each position with the filled one before it, as far as there is room after that."""
    before: Array = np.searchsorted(old, positions, side="right") - 1
    ends: Array = np.append(new[1:] - 1, np.iinfo(int).max)
    offsets: Array = positions - old[before]
    moved: Array = new[before] + offsets
    return moved.clip(max=ends[before])


_UNMOVED = Axis(np.array([0]), np.array([0]))


@dataclass(frozen=True)
class CompactWorkbook:
    """A workbook that is safe to load, and where its rows and columns came from."""

    source: Path | io.BytesIO
    rows: Axis = _UNMOVED
    columns: Axis = _UNMOVED


def compact(path: Path, name: str) -> CompactWorkbook:
    """Return the workbook, or a copy with its stray cells moved in.

    name: what to call it in messages.
    """
    if path.suffix.lower() == ".xls":
        _require_dense(extents_of_xls(path), name)
        return CompactWorkbook(path)
    with zipfile.ZipFile(path) as archive:
        sheets = [sheet for sheet in extents(archive) if sheet.filled]
        wasteful_area = _WASTEFUL_AREA + _WASTEFUL_AREA_FOR_EACH_FILLED * _filled(sheets)
        if any(sheet.area > wasteful_area for sheet in sheets) and _can_move_cells(archive):
            rows = Axis.shortened({row for sheet in sheets for row in sheet.rows})
            columns = Axis.shortened({column for sheet in sheets for column in sheet.columns})
            if max(_area_in_copy(sheet, rows, columns) for sheet in sheets) <= _limit(sheets):
                return CompactWorkbook(_copy(archive, rows, columns), rows, columns)
    _require_dense(sheets, name)
    return CompactWorkbook(path)


def _filled(sheets: list[Extent]) -> int:
    return sum(sheet.filled for sheet in sheets)


def _limit(sheets: list[Extent]) -> int:
    return MAX_AREA + MAX_AREA_FOR_EACH_FILLED * _filled(sheets)


def _require_dense(sheets: list[Extent], name: str) -> None:
    largest = max(sheets, key=lambda sheet: sheet.area, default=Extent())
    if largest.area <= _limit(sheets):
        return
    raise InputError(
        f"{name} has a sheet that reaches column {column_letters(max(largest.columns))} and row "
        f"{max(largest.rows) + 1:,}, but is almost empty, and would take too much memory. Delete "
        "the stray cells, which Ctrl+End leads to, or copy the table to a new workbook."
    )


def _can_move_cells(archive: zipfile.ZipFile) -> bool:
    """Whether it is an .xlsx workbook in which every cell has an address.

    A cell without an address follows the one before it, and would be parted from its row.
    """
    if "xl/workbook.xml" not in archive.namelist():
        return False
    for name in filter(is_sheet, archive.namelist()):
        with archive.open(name) as part:
            if any(map(_CELL_WITHOUT_ADDRESS.search, whole_tags(part))):
                return False
    return True


def _area_in_copy(sheet: Extent, rows: Axis, columns: Axis) -> int:
    top, bottom = rows.to_copy([min(sheet.rows), max(sheet.rows)])
    left, right = columns.to_copy([min(sheet.columns), max(sheet.columns)])
    return int((bottom - top + 1) * (right - left + 1))


def _copy(archive: zipfile.ZipFile, rows: Axis, columns: Axis) -> io.BytesIO:
    """Copy a workbook with new addresses for its cells. Merged ranges keep the original ones."""
    new_row = dict(zip(rows.original.tolist(), rows.moved.tolist(), strict=True))
    new_letters = {
        original: column_letters(moved).encode()
        for original, moved in zip(columns.original.tolist(), columns.moved.tolist(), strict=True)
    }

    def moved_cell(cell: re.Match[bytes]) -> bytes:
        start, letters, row = cell.groups()
        moved_letters = new_letters[column_index(letters)]
        moved_row = new_row[int(row) - 1] + 1
        return b"%b%b%d" % (start, moved_letters, moved_row)

    memory = io.BytesIO()
    with zipfile.ZipFile(memory, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as copy:
        for name in archive.namelist():
            with archive.open(name) as part, copy.open(name, "w") as written:
                for text in whole_tags(part):
                    written.write(_CELL.sub(moved_cell, text) if is_sheet(name) else text)
    memory.seek(0)
    return memory
