"""The study's lab results as numbers or words, by the rules for any table, and in its units."""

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
    """Makes `results(id, time, loinc, number, comparator, words, meaning, unit)`.

    source: of the labs' table; None for FHIR, whose numbers are JSON's.
    """
    file = database.names["labs"]
    mangled = f"regexp_matches(loinc, {sql.text(_CODE_AS_DATE)})"
    for (code,) in database.rows(f"FROM (SELECT DISTINCT loinc FROM labs) WHERE {mangled} LIMIT 1"):
        raise InputError(
            f'{file}: a spreadsheet has turned a LOINC code into the date "{code}". Export the '
            "codes again, as text."
        )
    is_text = (
        source is not None
        and source.text & _NUMBER_COLUMNS >= source.columns.keys() & _NUMBER_COLUMNS
    )
    marks = numbers.Marks(semicolons=bool(source and source.semicolons))
    _read_column(database, "value", mapping.decimal if is_text else ".", marks, mapping)
    _read_column(database, "written", mapping.decimal, marks, mapping)
    words = 'lower(coalesce(written, "value"))'
    if respelt := [
        f"WHEN {sql.text(own.lower())} THEN {sql.text(to.lower())}"
        for own, to in mapping.results.items()
    ]:
        words = f"CASE {words} {' '.join(respelt)} ELSE {words} END"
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
    """Makes `COLUMN_readings(cell, number, comparator, doubtful)`, of its distinct cells."""
    distinct = f'SELECT DISTINCT "{column}" FROM labs WHERE "{column}" IS NOT NULL'
    cells = database.arrow(distinct).column(0).cast(pa.string())
    if column == "value" and pc.any(pc.match_substring(cells, "\n")).as_py():
        raise InputError(
            f"{database.names['labs']}: a result opens a quote that runs on over later rows. "
            "Close the quote, or remove it."
        )
    parsed = numbers.parse(cells, set(map(spelling, mapping.missing)), decimal, marks)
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
    """The conversions from each unit that the site's results have."""

    def __init__(self, database: Database, mapping: SiteMapping) -> None:
        numeric = "SELECT DISTINCT loinc, unit FROM results WHERE number IS NOT NULL ORDER BY ALL"
        self._pairs, self._mapping = database.rows(numeric), mapping

    def in_accepted(self, loinc: Iterable[str], accepted: dict[str, float]) -> str:
        """A query for those tests' numeric results.

        It adds `converted`, the number in an accepted unit, and `given`, the study's number for
        that unit. Both are NULL if there is no such unit.
        """
        tests, rows = (
            set(loinc),
            ["(NULL::TEXT, NULL::TEXT, NULL::DOUBLE, NULL::DOUBLE, NULL::DOUBLE)"],
        )
        for code, unit in (pair for pair in self._pairs if pair[0] in tests):
            if own := units.conversion(unit, code, accepted, self._mapping):
                factors = (
                    f"{float(n)!r}::DOUBLE" for n in (own.multiply, own.add, accepted[own.accepted])
                )
                rows.append(f"({sql.text(code)}, {sql.text(unit)}, {', '.join(factors)})")
        # Rounding keeps 1.26 g/L from falling just short of 126 mg/dL.
        return f"""SELECT *, CASE WHEN multiply = 1 AND addend = 0 THEN number
                ELSE round(number * multiply + addend, 10) END AS converted
            FROM results
            LEFT JOIN (VALUES {", ".join(rows)}) known(loinc, unit, multiply, addend, given)
                USING (loinc, unit)
            WHERE number IS NOT NULL AND {sql.one_of("loinc", sorted(tests))}"""
