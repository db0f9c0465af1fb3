"""Measures how far each sheet of a workbook reaches, without loading it.

calamine holds a sheet as a full rectangle, at 32 bytes for each cell, empty or not. So one stray
cell far from the table can take more memory than the machine has.
"""

import re
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO
from xml.parsers import expat

import olefile

# The column and row in the address of an .xlsx cell that has content.
_XLSX_ADDRESS = re.compile(rb"""r=["']([A-Z]+)(\d+)(?=[^>/]*+>)""")
_CHUNK = 2**22
# The kinds of record in [MS-XLSB]: BrtRowHdr, and BrtCellRk to BrtFmlaError.
_XLSB_ROW = 0
_XLSB_CELLS = range(2, 12)
# The kinds in [MS-XLS]. The cells are Formula, MulRk, LabelSst, Number, Label, BoolErr and RK.
_XLS_BEGIN = 0x809
_XLS_PASSWORD = 0x2F
_XLS_RUN_OF_NUMBERS = 0xBD
_XLS_CELLS = {0x06, 0xBD, 0xFD, 0x203, 0x204, 0x205, 0x27E}
_ODS_TABLE = "urn:oasis:names:tc:opendocument:xmlns:table:1.0 "
_ODS_VALUE_TYPE = "urn:oasis:names:tc:opendocument:xmlns:office:1.0 value-type"


@dataclass
class Extent:
    """The rows and columns of a sheet that hold anything, counted from 0, and its filled cells."""

    rows: set[int] = field(default_factory=set)
    columns: set[int] = field(default_factory=set)
    filled: int = 0

    @property
    def area(self) -> int:
        """The number of cells in the smallest rectangle around the filled ones."""
        if not self.filled:
            return 0
        return (max(self.rows) - min(self.rows) + 1) * (max(self.columns) - min(self.columns) + 1)


def extents(archive: zipfile.ZipFile) -> list[Extent]:
    """Measure each sheet of an .xlsx, .xlsm, .xlsb or .ods file."""
    sheets = []
    for name in archive.namelist():
        if name == "content.xml":
            with archive.open(name) as part:
                sheets += _OdsScan(part).extents
        elif is_sheet(name):
            with archive.open(name) as part:
                sheets.append(_of_xlsb(part.read()) if name.endswith(".bin") else _of_xlsx(part))
    return sheets


def extents_of_xls(path: Path) -> list[Extent]:
    """Measure each sheet of an .xls file. calamine is left to refuse any other file."""
    if not olefile.isOleFile(str(path)):
        return []
    with olefile.OleFileIO(str(path)) as file:
        streams = [name for name in ("Workbook", "Book") if file.exists(name)]
        records = file.openstream(streams[0]).read() if streams else b""
    sheets = [Extent()]
    offset = 0
    # A record is its kind, its size and its content, which for a cell starts with its address.
    while offset + 8 <= len(records):
        kind, size, row, column = struct.unpack_from("<4H", records, offset)
        if kind == _XLS_PASSWORD:
            return []
        if kind == _XLS_BEGIN:
            sheets.append(Extent())
        elif kind in _XLS_CELLS:
            # A run takes six bytes for each number, and six for where it starts and ends.
            width = size // 6 - 1 if kind == _XLS_RUN_OF_NUMBERS else 1
            sheets[-1].rows.add(row)
            sheets[-1].columns.update((column, column + width - 1))
            sheets[-1].filled += width
        offset += 4 + size
    return sheets


def is_sheet(part: str) -> bool:
    """Whether a part of an Excel workbook holds a sheet's cells."""
    return bool(re.fullmatch(r"xl/worksheets/(?!binaryIndex)[^/]+\.(xml|bin)", part))


def whole_tags(part: IO[bytes]) -> Iterator[bytes]:
    """Yield XML in pieces of a few megabytes, none of which ends inside a tag."""
    rest = b""
    while chunk := part.read(_CHUNK):
        text = rest + chunk
        end = text.rfind(b">") + 1 or len(text)
        yield text[:end]
        rest = text[end:]
    yield rest


def column_index(letters: bytes) -> int:
    """Turn a column's letters into its position, counted from 0, so that AA is 26."""
    number = 0
    for letter in letters:
        number = number * 26 + letter - ord("A") + 1
    return number - 1


def column_letters(index: int) -> str:
    """Turn a column's position, counted from 0, into its letters."""
    before, last = divmod(index, 26)
    return (column_letters(before - 1) if before else "") + chr(ord("A") + last)


def _of_xlsx(part: IO[bytes]) -> Extent:
    extent = Extent()
    for text in whole_tags(part):
        cells = _XLSX_ADDRESS.findall(text)
        extent.columns.update(map(column_index, {letters for letters, _ in cells}))
        extent.rows.update(int(row) - 1 for row in {row for _, row in cells})
        extent.filled += len(cells)
    return extent


def _of_xlsb(part: bytes) -> Extent:
    """Measure a binary sheet.

    A record is its kind, its size and its content, which starts with the row or the column.
    """
    extent = Extent()
    row = 0
    offset = 0
    while offset < len(part):
        kind, offset = _variable_integer(part, offset)
        size, offset = _variable_integer(part, offset)
        if kind == _XLSB_ROW:
            row = int.from_bytes(part[offset : offset + 4], "little")
        elif kind in _XLSB_CELLS:
            extent.rows.add(row)
            extent.columns.add(int.from_bytes(part[offset : offset + 4], "little"))
            extent.filled += 1
        offset += size
    return extent


def _variable_integer(part: bytes, start: int) -> tuple[int, int]:
    """Read an integer of up to four seven-bit bytes, and return the offset after it too."""
    value = 0
    for count, byte in enumerate(part[start : start + 4]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    return value, start + 4


class _OdsScan:
    """Measures the sheets of an OpenDocument workbook.

    They give no addresses, but say how often each row and cell repeats. Of a repeated cell, only
    the first and last row and column are noted.
    """

    def __init__(self, part: IO[bytes]) -> None:
        self.extents = [Extent()]
        self._rows = range(0)
        self._column = 0
        parser = expat.ParserCreate(namespace_separator=" ")
        parser.StartElementHandler = self._start
        parser.ParseFile(part)

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        match tag.removeprefix(_ODS_TABLE):
            case "table":
                self.extents.append(Extent())
                self._rows = range(0)
            case "table-row":
                height = int(attributes.get(f"{_ODS_TABLE}number-rows-repeated", 1))
                self._rows = range(self._rows.stop, self._rows.stop + height)
                self._column = 0
            case "table-cell" | "covered-table-cell":
                width = int(attributes.get(f"{_ODS_TABLE}number-columns-repeated", 1))
                if _ODS_VALUE_TYPE in attributes:
                    extent = self.extents[-1]
                    extent.rows.update((self._rows.start, self._rows.stop - 1))
                    extent.columns.update((self._column, self._column + width - 1))
                    # A value filled down a whole column is not a million real cells.
                    extent.filled += width
                self._column += width
