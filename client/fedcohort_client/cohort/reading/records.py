"""Loads raw records into typed tables, and counts every row that is set aside.

The tables are patients, deaths, periods, encounters, diagnoses and labs. Patients are numbered as
`id`. Each but the first is a view of `all_TABLE`, without the rows that have no patient or date.
"""

from pathlib import Path

from duckdb.func import PythonUDFType
from duckdb.sqltypes import VARCHAR

from fedcohort_client.cohort import lab_results, sql
from fedcohort_client.cohort.database import Database
from fedcohort_client.cohort.layouts import FHIR
from fedcohort_client.cohort.reading import bulk_export, dates, linking, stays
from fedcohort_client.cohort.reading.folder import Folder
from fedcohort_client.cohort.reading.raw_tables import RawTables
from fedcohort_client.cohort.reading.typed_tables import MACROS, TABLES, Typed
from fedcohort_client.tables import identifiers
from fedcohort_client.tables.mapping import SiteMapping
from fedcohort_core.cohort.definition import Cohort
from fedcohort_core.errors import InputError

_WRITE_DATES = (
    " Export dates as year-month-day, with the year in full. If it stands for no date, list it "
    "under missing in a mapping."
)


class Records:
    """Loads one export into the database.

    absent: the tables that the export has no file for.
    """

    def __init__(self, database: Database, folder: Folder, mapping: SiteMapping) -> None:
        self._database = database
        self._folder = folder
        self._mapping = mapping
        self._layout = folder.layout
        self._raw = RawTables(database, folder, mapping)
        self._orders: dict[object, dates.Order | None] = {}
        self.absent: set[str] = set()

    def load(self, cohort: Cohort, site: str | None) -> None:
        """Make the typed tables and the study's lab results.

        site: a column of the patients' table.
        """
        database = self._database
        self._prepare(cohort)
        if self._layout is FHIR:
            bulk_export.read(database, self._folder, site)
        else:
            self._raw.read(self._layout, site)
        for table, typed in TABLES.items():
            source = self._layout.sources.get(table, "")
            path = self._folder.tables.get(source) if self._layout is not FHIR else None
            database.names[table] = path.name if path else source
            if not path and self._layout is not FHIR:
                self.absent.add(table)
            place = path or f"{self._folder.path}, {source}"
            with self._folder.reading(path or self._folder.path):
                self._load(table, typed, place)
            if table == "patients":
                linking.number_patients(database, place)
            else:
                linking.link(database, table, place)
        stays.place_in_time(database)
        self._count()
        lab_results.read(
            database, self._raw.sources.get(self._layout.sources["labs"]), self._mapping
        )

    def _prepare(self, cohort: Cohort) -> None:
        """Define the SQL functions and macros that the views use."""
        functions = {
            "restored": identifiers.restored,
            "patient_identifier": self._mapping.identifiers,
        }
        for name, function in functions.items():
            self._database.connection.create_function(
                name, function, [VARCHAR], VARCHAR, type=PythonUDFType.ARROW
            )
        dates.read_iso(self._database)
        self._database.execute(MACROS)
        self._database.execute(
            f"CREATE MACRO is_wanted(code) AS {sql.one_of('code', cohort.loinc)}"
        )

    def _load(self, table: str, typed: Typed, place: Path | str) -> None:
        """Make `all_TABLE`, or raise InputError for the first kind of fault in its cells."""
        database = self._database
        creation = self._creation(table, typed)
        database.execute(creation)
        self._raw.refuse_broken_rows()
        faults = f"""SELECT split_part(one, ':', 1)::INT AS kind, one[strpos(one, ':') + 1:] AS t
            FROM (SELECT unnest(string_split(faults, chr(31))) AS one FROM all_{table}
                WHERE faults <> '')"""
        # Other spellings are slow to try, so only a file that has some is read again for them.
        unread_dates = f"FROM ({faults}) WHERE kind < {len(typed.dates)}"
        if database.rows(f"{unread_dates} LIMIT 1"):
            earlier = self._orders.get(place)
            self._orders[place] = dates.read_others_too(database, unread_dates, place, earlier)
            database.execute(creation)
            dates.read_iso(database)
        names = [*(f"{date} that cannot be read" for date in typed.dates.values()), *typed.faults]
        by_kind = f"SELECT kind, count(*), min(t) FROM ({faults}) GROUP BY ALL ORDER BY ALL"
        for kind, rows, cell in database.rows(by_kind):
            advice = _WRITE_DATES if kind < len(typed.dates) else ""
            rows_have = "1 row has" if rows == 1 else f"{rows:,} rows have"
            raise InputError(f'{place}: {rows_have} {names[kind]}, such as "{cell[:40]}".{advice}')
        database.execute(f"ALTER TABLE all_{table} DROP COLUMN faults")

    def _creation(self, table: str, typed: Typed) -> str:
        """Write the statement that makes `all_TABLE`.

        Its column `faults` lists each cell at fault as KIND:CELL, where the kinds number the dates
        and then the other faults.
        """
        view = "(SELECT 1 WHERE false)"
        present = []
        if table in self._layout.sources:
            view = f"{table}_view"
            present = self._database.connection.sql(f"FROM {view}").columns
        fields = ", ".join(
            f'{_field(name) if name in present else "NULL::TEXT"} AS "{name}"'
            for name in ["patient_id", *typed.fields.split(), *typed.dates]
        )
        parsed = ", ".join(f'moment("{name}") AS "{name}"' for name in typed.dates)
        written = ", ".join(f'"{name}" AS written_{name}' for name in typed.dates)
        unread = (f'CASE WHEN "{name}" IS NULL THEN written_{name} END' for name in typed.dates)
        faults = ", ".join(
            f"'{kind}:' || replace({check}, chr(31), '')"
            for kind, check in enumerate([*unread, *typed.faults.values()])
        )
        rows = f"""SELECT patient_id, concat_ws(chr(31), {faults}) AS faults, {typed.columns}
            FROM (SELECT * REPLACE ({parsed}), {written} FROM (SELECT {fields} FROM {view}))"""
        if table != "patients":
            rows = linking.with_patient_numbers(rows)
        return f"CREATE OR REPLACE TABLE all_{table} AS {rows}"

    def _count(self) -> None:
        """Make the view of each table's usable rows, and count the others."""
        database = self._database
        for table in ("deaths", "periods", "encounters", "diagnoses", "labs"):
            known = f"FROM all_{table} WHERE id IS NOT NULL"
            database.execute(f'CREATE VIEW {table} AS {known} AND "time" IS NOT NULL')
            undated = "deaths with no date" if table == "deaths" else "rows with no date"
            database.count_in(table, undated, f'SELECT count(*) {known} AND "time" IS NULL')
            two_dates = "rows whose date and datetime disagree, which go by the date"
            database.count_in(table, two_dates, f"SELECT countif(has_two_dates) {known}")
        unknown = "SELECT countif(kind IS NULL) FROM encounters"
        database.count_in("encounters", "visits of unknown kind", unknown)


def _field(name: str) -> str:
    if name in ("ended", "end_day"):
        return f"CASE WHEN NOT is_never({name}) THEN {name} END"
    return sql.name(name)
