"""Builds a cohort from a folder of raw records, or from PostgreSQL."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow.compute as pc

from fedcohort_client.cohort import diagnoses, events, features, rules, shortfalls
from fedcohort_client.cohort.database import Database
from fedcohort_client.cohort.lab_results import Units
from fedcohort_client.cohort.reading.folder import Folder
from fedcohort_client.cohort.reading.records import Records
from fedcohort_client.cohort.scratch import scratch_folder
from fedcohort_client.tables.mapping import NO_MAPPING, SiteMapping
from fedcohort_core.arrays import Array
from fedcohort_core.cohort.definition import UNMAPPED, Cohort
from fedcohort_core.errors import InputError
from fedcohort_core.site.site import MIN_CELL

_SETTINGS = {
    # A hospital's software calls nobody but its coordinator.
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "memory_limit": "2GB",
    "preserve_insertion_order": False,
}


@dataclass(frozen=True)
class Built:
    """A site's cohort, with an account of the patients and rows that it leaves out.

    table: Arrow; patient_id, index_date, outcome and the features of each patient kept.
    trace: Arrow; patient_id, entry_date, excluded_by, site and unmapped counts of every patient.
    counts: rows read and set aside, by what they are.
    lacking: why no patient could have the outcome. Only a sample of a few patients is built so.
    """

    table: Any
    trace: Any
    counts: dict[str, int]
    lacking: list[str]


def build(
    cohort: Cohort,
    source: Path | str,
    site_column: str | None = None,
    mapping: SiteMapping = NO_MAPPING,
) -> Built:
    """Build a cohort from a site's raw records. What exceeds memory goes to disk.

    source: a folder, or a postgresql:// address.
    """
    with scratch_folder() as scratch:
        if isinstance(source, str):
            from fedcohort_client.cohort.reading import postgres

            source = postgres.export(source, scratch / "database")
            mapping = mapping.model_copy(update={"encoding": "utf-8", "decimal": None})
        config: dict[str, Any] = {**_SETTINGS, "temp_directory": str(scratch / "spill")}
        with duckdb.connect(config=config) as connection:
            connection.execute("SET enable_progress_bar = false")
            return _built(
                Database(connection), cohort, Folder(source, scratch), site_column, mapping
            )


def _built(
    database: Database,
    cohort: Cohort,
    folder: Folder,
    site_column: str | None,
    mapping: SiteMapping,
) -> Built:
    records = Records(database, folder, mapping)
    records.load(cohort, site_column)
    lacking = list(shortfalls.lacking_outcomes(database, cohort, records.absent))
    if lacking and database.number("SELECT count(*) FROM patients") >= MIN_CELL:
        raise InputError(f"{folder.path}: {' '.join(lacking)}")
    units = Units(database, mapping)
    diagnoses.match(database, cohort)
    shortfalls.count(database, cohort, units)
    events.find(database, cohort, units)
    rules.apply(database, cohort)
    unmapped_codes, unmapped_units = UNMAPPED
    trace = database.arrow(
        f"""SELECT patient_id, entry::DATE AS entry_date, excluded_by, site,
            coalesce(codes, 0) AS {unmapped_codes}, coalesce(units, 0) AS {unmapped_units}
        FROM trace LEFT JOIN unmapped USING (id) ORDER BY id"""
    )
    return Built(features.table(database, cohort, units), trace, database.counts, lacking)


def attrition(cohort: Cohort, trace: Any) -> Array:
    """Count the patients whom each step excludes, and then each kind of unmapped row.

    Returns [2, step or kind]: the counts, and the number of patients behind each.
    """
    removed = [pc.sum(pc.equal(trace["excluded_by"], step)).as_py() or 0 for step in cohort.steps]
    unmapped_rows = [trace[kind].to_numpy() for kind in UNMAPPED]
    counts = [*removed, *map(np.sum, unmapped_rows)]
    patients = [*removed, *map(np.count_nonzero, unmapped_rows)]
    return np.array([counts, patients], dtype=float)
