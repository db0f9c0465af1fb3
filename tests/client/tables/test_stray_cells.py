"""Workbooks with a cell far from the table are read in little memory, or refused by name."""

import struct
import subprocess
import sys
import zipfile

import pandas as pd
import pytest

import synthetic
from exports import CLEAN, digest, zip_of
from fedcohort import InputError
from fedcohort_client.tables import read_table


def with_strays(path, frame, *addresses, merge=None, **options):
    with pd.ExcelWriter(path, engine="openpyxl") as book:
        frame.to_excel(book, sheet_name="Data", index=False, **options)
        for address in addresses:
            book.sheets["Data"][address] = "x"
        if merge:
            book.sheets["Data"].merge_cells(merge)
    return path


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux gives a process's own peak memory")
def test_a_stray_cell_costs_little_memory(tmp_path):
    path = with_strays(tmp_path / "a.xlsx", synthetic.patients(1000, 0), "XFD7")
    script = (
        "import pathlib, sys\n"
        "from fedcohort_client.tables import read_table\n"
        "assert len(read_table(pathlib.Path(sys.argv[1]), ['age']).lines) == 1000\n"
        "print(pathlib.Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0])"
    )
    kilobytes = int(subprocess.check_output([sys.executable, "-c", script, path]))
    # The full rectangle alone is 1,001 x 16,384 x 32 bytes, or 525 MB.
    assert kilobytes < 300_000


@pytest.mark.parametrize("stray", ["XFD1", "XFD9", "XFD1048576", "H1048576", "H50"])
def test_a_stray_cell_changes_nothing(tmp_path, stray):
    assert digest(with_strays(tmp_path / "a.xlsx", CLEAN, stray)) == digest(CLEAN)


def test_rows_keep_their_numbers_and_merged_cells_their_places(tmp_path):
    frame = CLEAN.assign(ward=["icu"] * 10 + ["medical"] * 30)
    options = {"merge": "GU302:GU311", "startrow": 300, "startcol": 200}
    path = with_strays(tmp_path / "a.xlsx", frame, "XFD302", "GS900000", **options)
    table = read_table(path, ["ward"])
    assert table.lines.tolist() == [*range(302, 342), 900_000]
    assert table.columns["ward"].to_pylist() == [*frame.ward, ""]


def test_a_stray_cell_on_another_sheet_changes_nothing(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx", engine="openpyxl") as book:
        CLEAN.to_excel(book, index=False)
        notes = book.book.create_sheet("Notes")
        notes["A1"] = notes["XFD1048576"] = "x"
    assert digest(path) == digest(CLEAN)


def test_cells_scattered_over_a_whole_sheet_are_refused(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx", engine="openpyxl") as book:
        CLEAN.to_excel(book, index=False)
        for step in range(1, 257):
            book.sheets["Sheet1"].cell(step * 100, step * 64, "x")
    with pytest.raises(InputError, match="column XFD and row 25,600"):
        digest(path)


def ods(path, gap):
    """Two ages, a cell `gap` rows and columns further on, and the empty cells that pad a sheet."""
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    empty = '<table:table-cell table:number-columns-repeated="{}"/>'
    row = '<table:table-row table:number-rows-repeated="{}">{}</table:table-row>'
    rows = [row.format(1, cell.format(text) + empty.format(16000)) for text in ("age", 50, 60)]
    rows += [
        row.format(gap, empty.format(16000)),
        row.format(1, empty.format(gap) + cell.format(1)),
    ]
    rows += [row.format(1_000_000, empty.format(16000))]
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    content = (
        f"<office:document-content {spaces}><office:body><office:spreadsheet>"
        '<table:table table:name="A">'
        f"{''.join(rows)}</table:table></office:spreadsheet></office:body></office:document-content>"
    )
    kind = "application/vnd.oasis.opendocument.spreadsheet"
    parts = {"mimetype": kind, "META-INF/manifest.xml": "<manifest/>", "content.xml": content}
    return zip_of(path, parts, zipfile.ZIP_STORED)


def test_an_opendocument_sheet_is_measured_by_its_filled_cells(tmp_path):
    assert read_table(ods(tmp_path / "a.ods", 2), ["age"]).columns["age"].to_pylist() == [
        "50",
        "60",
    ]
    # The stray cell is in the 2,601st column, which is CVA, and in row 3 + 2,600 + 1.
    with pytest.raises(InputError, match="column CVA and row 2,604"):
        read_table(ods(tmp_path / "a.ods", 2600), ["age"])


def test_a_binary_sheet_with_a_stray_cell_is_refused(tmp_path):
    def number_at(row, column):
        row_header = bytes([0, 17]) + struct.pack("<I13x", row)
        return row_header + bytes([5, 16]) + struct.pack("<I4xd", column, 1.0)

    begin_data, end_data = b"\x91\x01\x00", b"\x92\x01\x00"
    sheet = begin_data + number_at(0, 0) + number_at(999, 16383) + end_data
    path = zip_of(tmp_path / "a.xlsb", {"xl/workbook.bin": b"", "xl/worksheets/sheet1.bin": sheet})
    with pytest.raises(InputError, match="column XFD and row 1,000"):
        digest(path)


def compound_file(stream):
    """The least that [MS-CFB] allows: a sector table, a directory, and a stream of 8 sectors."""
    end, free = -2, -1
    header = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + struct.pack(
        "<16x5H6x10i", 0x3E, 3, 0xFFFE, 9, 6, 0, 1, 1, 0, 4096, end, 0, end, 0, 0
    )
    sectors = struct.pack("<10i", -3, end, *range(3, 10), end)

    def entry(name, kind, child, start, size):
        spelt = f"{name}\0".encode("utf-16-le")
        fields = len(spelt), kind, 1, free, free, child, start, size
        return struct.pack("<64sHBB3i36xiQ", spelt, *fields)

    directory = entry("Root Entry", 5, 1, end, 0) + entry("Workbook", 2, free, 2, 4096)
    tables = header.ljust(512, b"\xff") + sectors.ljust(512, b"\xff")
    return tables + directory.ljust(512, b"\0") + stream.ljust(4096, b"\0")


def test_an_excel_97_sheet_with_a_stray_cell_is_refused(tmp_path):
    begin = struct.pack("<2H16x", 0x809, 16)
    number = struct.pack("<4H2xd", 0x203, 14, 0, 0, 1.0)
    two_numbers = struct.pack("<4H12xH", 0xBD, 18, 65535, 254, 255)
    (path := tmp_path / "a.xls").write_bytes(compound_file(begin + number + two_numbers))
    with pytest.raises(InputError, match="column IV and row 65,536"):
        digest(path)
