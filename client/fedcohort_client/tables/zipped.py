"""Unpacks a zip file that holds one table, for as long as the table is being read."""

import lzma
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath

from fedcohort_client.cohort.scratch import scratch_folder
from fedcohort_client.tables.signatures import refuse_misnamed
from fedcohort_client.tables.suffixes import COMPRESSIONS, READERS, TEXT
from fedcohort_core.errors import InputError

MAX_UNPACKED = 2**32
_NAMES_SHOWN = 5
_ENCRYPTED = 0x1
# What macOS and Office leave beside a file, and the notes that come with a data set.
_LITTER = re.compile(r"(^|/)(__MACOSX/|\.[^./]|~\$)")
_NOTES = re.compile(r"(read.?me|licen[cs]e|sha\d+sums)(\.txt)?", re.IGNORECASE)


def holds_one_table(path: Path) -> bool:
    """Whether a zip file is a single table. One with FHIR's .ndjson files is raw records."""
    with _opened(path) as archive:
        members = _members(archive)
    return len(_tables(members)) == 1 and {".ndjson", ".jsonl"}.isdisjoint(map(_suffix, members))


def only_table(path: Path) -> zipfile.ZipInfo:
    """Find the one table in a zip file, and refuse a zip file with several or with none."""
    with _opened(path) as archive:
        members = _members(archive)
    tables = _tables(members)
    if len(tables) > 1:
        raise InputError(
            f"{path} holds {len(tables)} tables: {_listed(tables)}. Unzip it, and give one of them."
        )
    if not tables:
        raise InputError(f"{path} holds no table. It has {_listed(members) or 'no files'}.")
    return tables[0]


@contextmanager
def unpacked(path: Path) -> Iterator[tuple[Path, str]]:
    """Yield the one table as a temporary file, and what to call it in messages."""
    member = only_table(path)
    name = f"{path}/{member.filename}"
    if member.flag_bits & _ENCRYPTED:
        raise InputError(f"{path} has a password. Unzip it first.")
    if member.file_size > MAX_UNPACKED:
        raise InputError(
            f"{path} unpacks to over the limit of {MAX_UNPACKED >> 30} GB. Unzip it first."
        )
    with scratch_folder() as scratch:
        if member.file_size > shutil.disk_usage(scratch).free:
            raise InputError(f"{scratch.parent} has no room to unpack {path}. Unzip it first.")
        # Only the suffix is taken from the archive, so no name in it can lead out of the folder.
        copy = scratch / f"table{_path(member).suffix}"
        # zipfile reads no more than the declared size, and fails if the checksum then differs.
        with _opened(path) as archive, archive.open(member) as packed, copy.open("wb") as file:
            shutil.copyfileobj(packed, file)
        yield copy, name


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    refuse_misnamed(path, str(path))
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except NotImplementedError:
        raise InputError(
            f"{path} is compressed in a way that is not read. Unzip it first."
        ) from None
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, UnicodeError) as error:
        raise InputError(f"{path} is damaged, or is not a zip file: {error}.") from None


def _members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    return [
        member
        for member in archive.infolist()
        if not member.filename.endswith(("/", "\\")) and not _LITTER.search(str(_path(member)))
    ]


def _tables(members: list[zipfile.ZipInfo]) -> list[zipfile.ZipInfo]:
    return [
        member
        for member in members
        if _suffix(member) in (*READERS, *TEXT) and not _NOTES.fullmatch(_path(member).name)
    ]


def _path(member: zipfile.ZipInfo) -> PurePosixPath:
    """Return a member's path, in which some Windows programs separate folders by backslashes."""
    return PurePosixPath(PureWindowsPath(member.filename).as_posix())


def _suffix(member: zipfile.ZipInfo) -> str:
    """Return the suffix in lower case, apart from any that says how the file is compressed."""
    path = _path(member)
    if path.suffix.lower() in COMPRESSIONS:
        path = path.with_suffix("")
    return path.suffix.lower()


def _listed(members: list[zipfile.ZipInfo]) -> str:
    names = ", ".join(member.filename for member in members[:_NAMES_SHOWN])
    more = len(members) - _NAMES_SHOWN
    return f"{names} and {more:,} more" if more > 0 else names
