"""The kept patients' features. Every window ends before the index."""

from typing import Any

import numpy as np
import pyarrow as pa

from fedcohort_client.cohort import sql
from fedcohort_client.cohort.database import Database
from fedcohort_client.cohort.diagnoses import CODE_KEY
from fedcohort_client.cohort.lab_results import Units
from fedcohort_client.cohort.rules import age_at
from fedcohort_core.cohort.definition import (
    Ccs,
    Cohort,
    Demographic,
    History,
    Measurement,
    Windowed,
)
from fedcohort_core.cohort.expansion import ccs_categories


def table(database: Database, cohort: Cohort, units: Units) -> Any:
    """An Arrow table of patient_id, index_date, outcome and the features, by identifier."""
    database.execute(
        """CREATE TABLE kept AS SELECT row_number() OVER (ORDER BY id) - 1 AS place, *
        FROM trace WHERE excluded_by IS NULL"""
    )
    own = 'SELECT patient_id, "index"::DATE AS index_date, outcome FROM kept ORDER BY place'
    start = database.arrow(own)
    columns = dict(zip(start.column_names, start.columns, strict=True))
    for name, source in cohort.features.items():
        if isinstance(source, Ccs):
            flags = _ccs(database, source, len(start))
            columns |= {f"{name}_{c}": line for c, line in flags.items() if c not in source.without}
        else:
            columns[name] = database.arrow(f"{_query(source, units)} ORDER BY place").column(0)
    return pa.table(columns)


def _window(source: Windowed) -> str:
    end = sql.name(source.until)
    start = f"{end} - to_seconds({round(source.lookback_days * 86400)})"
    # What has only a date is in a window that starts during that day.
    return f'"time" < {end} AND ("time" >= {start} OR "time" = ({start})::DATE)'


def _query(source: Demographic | History | Measurement, units: Units) -> str:
    if isinstance(source, Demographic):
        return f"SELECT {age_at(sql.name('index')) if source.type == 'age' else 'sex'} FROM kept"
    if isinstance(source, History):
        value = "count(*)" if source.type == "count" else "1"
        rows = f"events WHERE {sql.one_of('event', source.events)}"
        result = "coalesce(found, 0)"
    else:
        # Two results at one time are taken in order of size, so that the rows' order is no matter.
        pick = "min" if source.pick == "first" else "max"
        value = f"""{pick}({{'moment': "time", 'result': converted * given}}).result"""
        rows = f"({units.in_accepted(source.loinc, source.units)}) WHERE given IS NOT NULL"
        result = "found"
    return f"""SELECT {result} FROM kept LEFT JOIN (
        SELECT id, {value} AS found FROM kept JOIN (FROM {rows}) USING (id)
        WHERE {_window(source)} GROUP BY id) USING (id)"""


def _ccs(database: Database, source: Ccs, patients: int) -> dict[int, Any]:
    held = database.connection.execute(
        f"""SELECT DISTINCT place, category FROM diagnoses JOIN kept USING (id)
        JOIN known_codes ON key = {CODE_KEY} WHERE category IS NOT NULL AND {_window(source)}"""
    ).fetchnumpy()
    categories = ccs_categories()
    known = np.isin(held["category"], categories)
    flags = np.zeros((len(categories), patients), np.int8)
    flags[np.searchsorted(categories, held["category"][known]), held["place"][known]] = 1
    return dict(zip(categories, flags, strict=True))
