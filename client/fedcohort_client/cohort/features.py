"""Works out the features of the included patients. Every window ends before the index."""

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
    """Make an Arrow table of patient_id, index_date, outcome and the features, by identifier."""
    database.execute(
        """CREATE TABLE included AS SELECT row_number() OVER (ORDER BY id) - 1 AS place, *
        FROM trace WHERE excluded_by IS NULL"""
    )
    patients = database.arrow(
        'SELECT patient_id, "index"::DATE AS index_date, outcome FROM included ORDER BY place'
    )
    columns = dict(zip(patients.column_names, patients.columns, strict=True))
    for name, source in cohort.features.items():
        if isinstance(source, Ccs):
            for category, flags in _ccs_flags(database, source, len(patients)).items():
                if category not in source.without:
                    columns[f"{name}_{category}"] = flags
        else:
            columns[name] = database.arrow(f"{_query(source, units)} ORDER BY place").column(0)
    return pa.table(columns)


def _window(source: Windowed) -> str:
    """Write the SQL for whether a row's time is in a feature's window."""
    end = sql.name(source.until)
    start = f"{end} - to_seconds({round(source.lookback_days * 86400)})"
    # What has only a date is in a window that starts during that day.
    return f'"time" < {end} AND ("time" >= {start} OR "time" = ({start})::DATE)'


def _query(source: Demographic | History | Measurement, units: Units) -> str:
    """Write the query for one feature, with a row for each included patient."""
    if isinstance(source, Demographic):
        column = age_at(sql.name("index")) if source.type == "age" else "sex"
        return f"SELECT {column} FROM included"
    if isinstance(source, History):
        aggregate = "count(*)" if source.type == "count" else "1"
        rows = f"events WHERE {sql.one_of('event', source.events)}"
        feature = "coalesce(summary, 0)"
    else:
        # Two results at one time are taken in order of size, so that the rows' order is no matter.
        pick = "min" if source.pick == "first" else "max"
        aggregate = f"""{pick}({{'moment': "time", 'result': converted * study_number}}).result"""
        rows = f"({units.in_accepted(source.loinc, source.units)}) WHERE study_number IS NOT NULL"
        feature = "summary"
    return f"""SELECT {feature} FROM included LEFT JOIN (
        SELECT id, {aggregate} AS summary FROM included JOIN (FROM {rows}) USING (id)
        WHERE {_window(source)} GROUP BY id) USING (id)"""


def _ccs_flags(database: Database, source: Ccs, patients: int) -> dict[int, Any]:
    """For each CCS category, return [patient] whether it was diagnosed in the window."""
    diagnosed = database.connection.execute(
        f"""SELECT DISTINCT place, category FROM diagnoses JOIN included USING (id)
        JOIN known_codes ON key = {CODE_KEY} WHERE category IS NOT NULL AND {_window(source)}"""
    ).fetchnumpy()
    categories = ccs_categories()
    is_listed = np.isin(diagnosed["category"], categories)
    category_index = np.searchsorted(categories, diagnosed["category"][is_listed])
    patient_index = diagnosed["place"][is_listed]
    flags = np.zeros((len(categories), patients), np.int8)
    flags[category_index, patient_index] = 1
    return dict(zip(categories, flags, strict=True))
