"""Reads lab results as numbers or words, and converts them to the study's units."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedcohort_client.cohort import sql, units
from fedcohort_client.cohort.database import Database
from fedcohort_client.cohort.reading.raw_tables import Source
from fedcohort_client.tables import numbers
from fedcohort_client.tables.mapping import SiteMapping
from fedcohort_core.errors import InputError
from fedcohort_core.study.dictionary import spelling

_NUMBER_COLUMNS = {"value", "valuenum", "value_as_number"}
# A spreadsheet shows the code 4548-4 as Apr-48, or as the first of April 4548.
_CODE_AS_DATE = r"^[A-Za-z]{3}[- ]\d\d(\d\d)?$|^\d{4}-\d\d-01\b|^\d\d?[/.]\d\d?[/.]\d{4}$"


def read(database: Database, source: Source | None, mapping: SiteMapping) -> None:
    """Make `results(id, time, loinc, number, comparator, words, meaning, unit)`.

    source: of the labs' table; None for FHIR, whose numbers are JSON's.
    """
    file = database.names["labs"]
    is_date = f"regexp_matches(loinc, {sql.text(_CODE_AS_DATE)})"
    for (code,) in database.rows(f"FROM (SELECT DISTINCT loinc FROM labs) WHERE {is_date} LIMIT 1"):
        raise InputError(
            f'{file}: a spreadsheet has turned a LOINC code into the date "{code}". Export the '
            "codes again, as text."
        )
    is_text = source is not None and source.columns.keys() & _NUMBER_COLUMNS <= source.text
    marks = numbers.Marks(semicolons=bool(source and source.semicolons))
    _read_column(database, "value", mapping.decimal if is_text else ".", marks, mapping)
    _read_column(database, "written", mapping.decimal, marks, mapping)
    words = 'lower(coalesce(written, "value"))'
    if mapping.results:
        respellings = " ".join(
            f"WHEN {sql.text(site_words.lower())} THEN {sql.text(study_words.lower())}"
            for site_words, study_words in mapping.results.items()
        )
        words = f"CASE {words} {respellings} ELSE {words} END"
    database.execute(
        f"""CREATE TABLE results AS
        SELECT id, "time", loinc, coalesce(unit, '') AS unit, meaning,
            coalesce(v.number, w.number) AS number,
            coalesce(labs.comparator, v.comparator, w.comparator) AS comparator,
            {words} AS words,
            CASE WHEN v.number IS NULL THEN w.doubtful ELSE v.doubtful END AS doubtful
        FROM labs
        LEFT JOIN value_readings v ON v.cell = "value"
        LEFT JOIN written_readings w ON w.cell = written
        WHERE is_wanted(loinc)"""
    )
    ((doubtful, example),) = database.rows("SELECT count(doubtful), min(doubtful) FROM results")
    if doubtful:
        raise InputError(
            f'{file}: {doubtful:,} results are {numbers.DOUBTFUL}, such as "{example}". '
            + numbers.SAY_WHICH_MARK
        )


def _read_column(
    database: Database, column: str, decimal: str | None, marks: numbers.Marks, mapping: SiteMapping
) -> None:
    """Make `COLUMN_readings(cell, number, comparator, doubtful)` of a column's distinct cells."""
    distinct = f'SELECT DISTINCT "{column}" FROM labs WHERE "{column}" IS NOT NULL'
    cells = database.arrow(distinct).column(0).cast(pa.string())
    if column == "value" and pc.any(pc.match_substring(cells, "\n")).as_py():
        raise InputError(
            f"{database.names['labs']}: a result opens a quote that runs on over later rows. "
            "Close the quote, or remove it."
        )
    parsed = numbers.parse(cells, set(map(spelling, mapping.missing)), decimal, marks)
    # A cell with no comparator has -1, which takes the last place.
    comparators = pa.array([*numbers.COMPARATORS, None], pa.string())
    database.add_table(
        f"{column}_readings",
        {
            "cell": cells,
            "number": pa.array(parsed.values, mask=~np.isfinite(parsed.values)),
            "comparator": comparators.take(parsed.comparators % len(comparators)),
            "doubtful": pc.if_else(parsed.doubtful, cells, None),
        },
    )


class Units:
    """Converts the site's numeric results from each unit that they have."""

    def __init__(self, database: Database, mapping: SiteMapping) -> None:
        numeric = "SELECT DISTINCT loinc, unit FROM results WHERE number IS NOT NULL ORDER BY ALL"
        self._tests_and_units = database.rows(numeric)
        self._mapping = mapping

    def in_accepted(self, loinc: Iterable[str], accepted: dict[str, float]) -> str:
        """Write a query for those tests' numeric results, in the units that the study accepts.

        accepted: the study's number for each unit, which is a threshold or a factor.

        The query adds `converted`, the result in an accepted unit, and `study_number`, the study's
        number for that unit. Both are NULL if there is no such unit.
        """
        tests = set(loinc)
        # This row sets the columns' types, and keeps the list from being empty.
        rows = ["(NULL::TEXT, NULL::TEXT, NULL::DOUBLE, NULL::DOUBLE, NULL::DOUBLE)"]
        for test, unit in self._tests_and_units:
            if test not in tests:
                continue
            if conversion := units.conversion(unit, test, accepted, self._mapping):
                terms = conversion.multiply, conversion.add, accepted[conversion.accepted]
                doubles = ", ".join(f"{float(term)!r}::DOUBLE" for term in terms)
                rows.append(f"({sql.text(test)}, {sql.text(unit)}, {doubles})")
        # Rounding keeps 1.26 g/L from falling just short of 126 mg/dL.
        return f"""SELECT *, CASE WHEN multiply = 1 AND addend = 0 THEN number
                ELSE round(number * multiply + addend, 10) END AS converted
            FROM results
            LEFT JOIN (VALUES {", ".join(rows)}) known(loinc, unit, multiply, addend, study_number)
                USING (loinc, unit)
            WHERE number IS NOT NULL AND {sql.one_of("loinc", sorted(tests))}"""
