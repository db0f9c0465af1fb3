"""Reads a layout's files as views `raw_TABLE` of trimmed text, by the rules for any table."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.csv

from fedcohort_client.cohort import sql
from fedcohort_client.cohort.database import Database
from fedcohort_client.cohort.layouts import Layout
from fedcohort_client.cohort.reading.folder import Folder
from fedcohort_client.tables import delimited, numbers
from fedcohort_client.tables.mapping import SiteMapping, column_key
from fedcohort_client.tables.table import HEADER_WITHIN, Wanted
from fedcohort_core.errors import InputError
from fedcohort_core.study.dictionary import label

_EMPTY = *numbers.USUAL_MISSING, "null", "nan", "n/a", "\\N", "NaT", "None", "<NA>"
_PATIENT_COLUMNS = "patient_id", "subject_id", "person_id"
# The columns that pandas writes with ".0" when one of their cells is empty.
_WHOLE_NUMBERS = r".*_id(_\d)?|itemid|.*_of_birth|anchor_.*|seq_num|icd_version|.*_flag|primary"
# Athena separates the vocabulary's cells by tabs, and never quotes them.
_VOCABULARY = "concept", "concept_relationship", "concept_ancestor"


class Source(NamedTuple):
    """One file, as DuckDB is to read it.

    query: the SQL for its rows.
    columns: the SQL for each column, by its `column_key`, which several may share.
    text: the columns that are not stored as numbers.
    """

    query: str
    columns: dict[str, list[str]]
    text: set[str]
    semicolons: bool = False


class RawTables:
    """Makes the views of a folder's tabular files.

    sources: each file that was read, by its table's name.
    """

    def __init__(self, database: Database, folder: Folder, mapping: SiteMapping) -> None:
        self._database = database
        self._folder = folder
        self._mapping = mapping
        self._empty = [*_EMPTY, *map(label, mapping.missing)]
        self.sources: dict[str, Source] = {}

    def read(self, layout: Layout, site: str | None) -> None:
        """Make the layout's views. site: a column of the patients' table."""
        mimic_loinc = pyarrow.csv.read_csv(
            Path(__file__).parents[1] / "data" / "mimic-loinc.csv",
            convert_options=pyarrow.csv.ConvertOptions(column_types={"itemid": pa.string()}),
        )
        self._database.connection.register("mimic_loinc", mimic_loinc)
        for table, columns in layout.tables.items():
            wanted = {column.rstrip("?"): column for column in columns.split()}
            if table == layout.sources["patients"]:
                wanted["site"] = column_key(site) if site else "?"
            self._add_view(table, wanted)
        with self._folder.reading(self._folder.path):
            self._database.execute(layout.sql)

    def refuse_broken_rows(self) -> None:
        """Raise InputError for the first row so far that is neither empty nor well formed."""
        if not self._database.rows("FROM duckdb_tables() WHERE table_name = 'reject_errors'"):
            return
        broken = r"""SELECT file_path, line, error_type::TEXT, error_message
            FROM reject_errors JOIN reject_scans USING (scan_id, file_id)
            WHERE regexp_matches(csv_line, '[^\s,;|"]') ORDER BY ALL LIMIT 1"""
        for link, line, kind, message in self._database.rows(broken):
            path = self._folder.original(link)
            if "ENCODING" in kind or "UNICODE" in kind:
                raise delimited.not_text(path, self._mapping)
            raise InputError(f"{path}, row {line}: {message} Check its quotes and separators.")

    def _add_view(self, table: str, wanted: dict[str, str]) -> None:
        """Make `raw_TABLE`. wanted: the file's column for each of the view's, "?" if optional."""
        name = table.rstrip("?")
        folder = self._folder
        source = Source("(SELECT 1 WHERE false)", {}, set())
        if path := folder.tables.get(name):
            required = [column for column in wanted.values() if not column.endswith("?")]
            is_parquet = path.suffix.lower() == ".parquet"
            source = self._parquet(path) if is_parquet else self._text(path, name, required)
            self.sources[name] = source
        elif not table.endswith("?"):
            raise InputError(f"{folder.path} has no table {name}, as .csv, .csv.gz or .parquet.")
        cells = []
        for alias, column in wanted.items():
            matches = source.columns.get(column.rstrip("?") or "?", [])
            if path and not matches and not column.endswith("?"):
                raise InputError(f'{path} has no column "{column}".')
            if len(matches) > 1:
                raise InputError(f'{path} has {len(matches)} columns called "{alias}". Keep one.')
            cells.append(f"{self._cell(alias, matches)} AS {sql.name(alias)}")
        self._database.execute(
            f"CREATE VIEW raw_{name} AS SELECT {', '.join(cells)} FROM {source.query}"
        )

    def _cell(self, name: str, matches: list[str]) -> str:
        """Write the SQL for a view's column, from the file's column that matches it, if any."""
        if not matches:
            return "NULL::TEXT"
        (column,) = matches
        if name in _PATIENT_COLUMNS and self._mapping.id_digits:
            return f"patient_identifier(trimmed({column}))"
        if re.fullmatch(_WHOLE_NUMBERS, name):
            return f"whole({column})"
        return f"trimmed({column})"

    def _parquet(self, path: Path) -> Source:
        query = f"read_parquet({self._folder.for_duckdb(path)}, hive_partitioning = false)"
        with self._folder.reading(path):
            described = self._database.rows(f"DESCRIBE FROM {query}")
        columns: dict[str, list[str]] = {}
        for name, *_ in described:
            text = f"{sql.name(name)}::TEXT"
            cell = f"CASE WHEN NOT {sql.one_of(text, self._empty)} THEN {text} END"
            columns.setdefault(column_key(name), []).append(cell)
        text_columns = {column_key(name) for name, kind, *_ in described if kind == "VARCHAR"}
        return Source(query, columns, text_columns)

    def _text(self, path: Path, table: str, required: list[str]) -> Source:
        encoding_only = SiteMapping(encoding=self._mapping.encoding)
        with self._folder.reading(path), delimited.reading(path, self._mapping):
            above, separator, header = delimited.find_header(
                path, Wanted(str(path), required, (), encoding_only)
            )
            readable = path if self._is_plain(path) else self._plain_copy(path)
        columns: dict[str, list[str]] = {}
        for place, name in enumerate(header):
            columns.setdefault(column_key(name), []).append(f"column{place}")
        types = ", ".join(f"column{place}: 'VARCHAR'" for place in range(len(header)))
        quote = sql.text("" if table in _VOCABULARY and separator == "\t" else '"')
        query = f"""read_csv(
            {self._folder.for_duckdb(readable)}, auto_detect = false, header = false,
            columns = {{{types}}}, skip = {above}, delim = {sql.text(separator)}, quote = {quote},
            escape = {quote}, nullstr = [{", ".join(map(sql.text, self._empty))}],
            max_line_size = {delimited.MAX_LINE}, hive_partitioning = false,
            store_rejects = true)"""
        return Source(query, columns, set(columns), semicolons=separator == ";")

    def _is_plain(self, path: Path) -> bool:
        """Whether the file is UTF-8, and its title, header and first rows have one line end.

        DuckDB takes the first line's end for all, and finds no row below a title with another.
        """
        with delimited.text_of(path, self._mapping, "replace") as text:
            for _ in range(HEADER_WITHIN + 1):
                text.readline(delimited.MAX_LINE)
            has_mixed_line_ends = isinstance(text.newlines, tuple)
        return self._mapping.is_utf8 and not has_mixed_line_ends

    def _plain_copy(self, path: Path) -> Path:
        """Copy the file as UTF-8, with each line ended by a line feed."""
        copy = self._folder.scratch / f"{path.stem}.csv"
        with (
            delimited.text_of(path, self._mapping) as text,
            copy.open("w", encoding="utf-8", newline="") as file,
        ):
            text.reconfigure(newline=None)
            shutil.copyfileobj(text, file)
        return copy
