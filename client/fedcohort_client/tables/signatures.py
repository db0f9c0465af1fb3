"""Tells what a file is by its first bytes, to explain why it cannot be read as its name says."""

import zipfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from fedcohort_client.tables.suffixes import COMPRESSIONS
from fedcohort_core.errors import InputError


class _Form(NamedTuple):
    """A form of file. suffixes: those under which it is read, the usual one first."""

    description: str
    suffixes: tuple[str, ...] = ()
    advice: str = "Unpack it first."


_ZIP = _Form("a zip file", (".zip",))
_SAVE_THE_TABLE = "Save the table as .xlsx or .csv."
# Each signature with the offset at which it stands.
_SIGNATURES = {
    (0, b"PK\x03\x04"): _ZIP,
    (0, b"\xd0\xcf\x11\xe0"): _Form("an Excel 97 workbook, or one with a password", (".xls",)),
    (0, b"PAR1"): _Form("a Parquet file", (".parquet", ".pq")),
    (0, b"$FL2"): _Form("an SPSS file", (".sav", ".zsav")),
    (0, b"$FL3"): _Form("an SPSS file", (".zsav", ".sav")),
    (0, b"<stata_dta>"): _Form("a Stata file", (".dta",)),
    (0, b"HEADER RECORD*******LIB"): _Form("a SAS transport file", (".xpt",)),
    (12, b"\xc2\xea\x81\x60\xb3\x14\x11\xcf"): _Form("a SAS data set", (".sas7bdat",)),
    (0, b"\x1f\x8b"): _Form("compressed with gzip", (".gz",)),
    (4, b"1AY&SY"): _Form("compressed with bzip2", (".bz2",)),
    (0, b"\x28\xb5\x2f\xfd"): _Form("compressed with Zstandard", (".zst",)),
    (0, b"\xfd7zXZ\x00"): _Form("compressed with xz"),
    (0, b"7z\xbc\xaf\x27\x1c"): _Form("a 7-Zip archive"),
    (0, b"Rar!\x1a\x07"): _Form("a RAR archive"),
    (257, b"ustar"): _Form("a tar archive"),
    (0, b"%PDF-"): _Form("a PDF document", advice=_SAVE_THE_TABLE),
    (0, b"SQLite format 3\x00"): _Form("an SQLite database", advice=_SAVE_THE_TABLE),
}
# A workbook is a zip file too, and is known by one of its parts.
_WORKBOOKS = {
    "xl/workbook.xml": _Form("an Excel workbook", (".xlsx", ".xlsm")),
    "xl/workbook.bin": _Form("an Excel binary workbook", (".xlsb",)),
    "content.xml": _Form("an OpenDocument workbook", (".ods",)),
}
_HEAD_BYTES = 512


def refuse_misnamed(path: Path, name: str) -> None:
    """Refuse a file that is not what its suffix says. name: what to call it in the message."""
    suffix = path.suffix.lower()
    # The reader's own message is better for a file that cannot be opened or is damaged.
    with suppress(OSError, zipfile.BadZipFile):
        if not path.is_file() or (form := _form_of_file(path)) is None:
            return
        if not form.suffixes:
            raise InputError(f"{name} is {form.description}, which is not read. {form.advice}")
        if suffix not in form.suffixes:
            raise InputError(f"{name} is {form.description}. End its name with {form.suffixes[0]}.")
        if suffix in COMPRESSIONS:
            with pa.input_stream(path, COMPRESSIONS[suffix]) as stream:
                inner = _form_of(stream.read(_HEAD_BYTES))
            if inner:
                raise InputError(
                    f"{name} is {form.description}, and what it holds is not text. Unpack it first."
                )


def _form_of_file(path: Path) -> _Form | None:
    with path.open("rb") as file:
        form = _form_of(file.read(_HEAD_BYTES))
    if form is not _ZIP:
        return form
    with zipfile.ZipFile(path) as archive:
        parts = archive.namelist()
    return next((workbook for part, workbook in _WORKBOOKS.items() if part in parts), _ZIP)


def _form_of(head: bytes) -> _Form | None:
    matches = (
        form
        for (offset, signature), form in _SIGNATURES.items()
        if head.startswith(signature, offset)
    )
    return next(matches, None)
