"""Finds the files of raw records, in a folder or a zip file."""

import glob
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from fedcohort_client.cohort import sql
from fedcohort_client.cohort.layouts import FHIR, TABULAR, Layout
from fedcohort_core.errors import InputError

MAX_UNZIPPED = 2**36
_TABLE_ENDINGS = ".csv", ".csv.gz", ".tsv", ".tsv.gz", ".parquet"
_RESOURCE_ENDINGS = ".ndjson", ".ndjson.gz", ".jsonl", ".jsonl.gz"
_TABLE_NAMES = {table.rstrip("?") for layout in TABULAR for table in layout.tables}


class Folder:
    """The files of one export of raw records.

    tables: by their names in lower case.
    resources: the files of a FHIR export.
    """

    def __init__(self, path: Path, scratch: Path) -> None:
        self.path = path
        self.scratch = scratch
        self._links: dict[Path, Path] = {}
        files = _records_in(path) or _unzipped(path, scratch)
        self.resources = [file for file in files if _is_resources(file)]
        self.tables: dict[str, Path] = {}
        for file in files:
            if (name := _table_name(file)) and self.tables.setdefault(name, file) != file:
                raise InputError(f"{self.tables[name]} and {file} are the same table. Keep one.")

    @property
    def layout(self) -> Layout:
        """FHIR if there are resources, and else the layout with the most tables present."""

        def tables_present(layout: Layout) -> int:
            return len(self.tables.keys() & layout.sources.values())

        layout = max(TABULAR, key=tables_present)
        if self.resources and tables_present(layout) > 2:
            raise InputError(f"{self.path} has both tables and a FHIR export. Keep one of them.")
        return FHIR if self.resources else layout

    def for_duckdb(self, path: Path) -> str:
        """Link to a file, and return the link's name as SQL.

        DuckDB would read brackets in the file's own name as a pattern.
        """
        ending = ".gz" if path.suffix.lower() == ".gz" else ""
        link = self.scratch / f"link-{len(self._links)}-{ending}"
        link.symlink_to(path.resolve())
        self._links[link] = path
        return sql.text(glob.escape(str(link)))

    def original(self, link: str) -> Path:
        """Return the file behind a link that `for_duckdb` made."""
        return self._links[Path(link)]

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """Raise InputError for whatever DuckDB cannot read in the block."""
        try:
            yield
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
        except (
            duckdb.InvalidInputException,
            duckdb.IOException,
            duckdb.ConversionException,
        ) as error:
            # DuckDB's possible fixes are options that the user cannot set.
            complaint, _, _ = str(error).partition("Possible")
            cause = " ".join(complaint.split())
            if "reached an invalid state" in cause:
                cause = "some lines end as on Windows and others as on Linux. Save it again."
            for link, original in self._links.items():
                cause = cause.replace(str(link), original.name)
            raise InputError(f"{path} cannot be read: {cause[:400]}") from None


def _table_name(path: Path) -> str | None:
    name = path.name.lower()
    stems = (name.removesuffix(ending) for ending in _TABLE_ENDINGS if name.endswith(ending))
    return next((stem for stem in stems if stem in _TABLE_NAMES), None)


def _is_resources(path: Path) -> bool:
    """Whether it is a FHIR file, and not macOS's hidden record of another file's attributes."""
    return path.name.lower().endswith(_RESOURCE_ENDINGS) and not path.name.startswith(".")


def _is_records(path: Path) -> bool:
    return bool(_table_name(path)) or _is_resources(path)


def _records_in(folder: Path) -> list[Path]:
    """List the records in the folder itself, and in MIMIC's hosp/."""
    return sorted(filter(_is_records, [*folder.glob("*"), *folder.glob("hosp/*")]))


def _unzipped(path: Path, scratch: Path) -> list[Path]:
    """Extract the records of a zip file, or of the only one in a folder."""
    archives = [path] if path.is_file() else list(path.glob("*.zip"))
    not_records = InputError(f"{path} is not a folder of OMOP, MIMIC-IV, FHIR or plain records.")
    if len(archives) != 1 or not zipfile.is_zipfile(archives[0]):
        raise not_records
    (zip_file,) = archives
    try:
        with zipfile.ZipFile(zip_file) as archive:
            members = [
                member for member in archive.infolist() if _is_records(Path(member.filename))
            ]
            if not members:
                raise not_records
            if sum(member.file_size for member in members) > MAX_UNZIPPED:
                raise InputError(f"{zip_file} holds over {MAX_UNZIPPED >> 30} GB. Unzip it first.")
            return [Path(archive.extract(member, scratch / "unzipped")) for member in members]
    except (zipfile.BadZipFile, RuntimeError) as error:
        raise InputError(f"{zip_file} cannot be unzipped: {error}.") from None
