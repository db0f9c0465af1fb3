"""Counts for the steward what an export cannot give the study, and refuses a broken export."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from fedcohort_client.cohort import sql
from fedcohort_client.cohort.database import Database
from fedcohort_client.cohort.diagnoses import CODE_KEY
from fedcohort_client.cohort.events import AT_LEAST, BELOW, NEGATIVE, POSITIVE, says
from fedcohort_client.cohort.lab_results import Units
from fedcohort_core.cohort.definition import (
    Ccs,
    Cohort,
    Death,
    Diagnosis,
    Encounter,
    Lab,
    Measurement,
)
from fedcohort_core.errors import InputError

_TABLE_OF = {Death: "deaths", Diagnosis: "diagnoses", Encounter: "encounters", Lab: "labs"}


class _NumericUse(NamedTuple):
    """The tests that a threshold or a feature reads as numbers, and the units that it accepts."""

    loinc: list[str]
    accepted: dict[str, float]


def count(database: Database, cohort: Cohort, units: Units) -> None:
    """Count every shortfall, and make `unmapped(id, codes, units)` with each patient's share."""
    lab_events = [event for event in cohort.events.values() if isinstance(event, Lab)]
    thresholds = [
        _NumericUse(event.loinc, by_unit)
        for event in lab_events
        for by_unit in (event.at_least, event.below)
        if by_unit
    ]
    measurements = [
        _NumericUse(feature.loinc, feature.units)
        for feature in cohort.features.values()
        if isinstance(feature, Measurement)
    ]
    converted = [units.in_accepted(use.loinc, use.accepted) for use in thresholds + measurements]
    _find_unknown_units(database, cohort, converted)
    _count_unmapped(database, cohort)
    _count_inexact_results(database, thresholds, measurements)
    _count_undecided_results(database, thresholds, units)
    _count_tests(database, cohort)
    _count_events_without_rows(database, cohort)
    _count_unknown_words(database, [event for event in lab_events if event.equals])
    _count_unmarked(database, cohort)


def _count_unmapped(database: Database, cohort: Cohort) -> None:
    has_categories = any(isinstance(feature, Ccs) for feature in cohort.features.values())
    database.execute(
        f"""CREATE TABLE unmapped AS
        SELECT id, sum(codes)::INT AS codes, sum(units)::INT AS units FROM (
            SELECT id, 1 AS codes, 0 AS units FROM diagnoses
            SEMI JOIN (FROM known_codes WHERE category IS NULL) ON key = {CODE_KEY}
            WHERE {has_categories} OR snomed IS NULL
            UNION ALL SELECT id, 0, 1 FROM odd_units) GROUP BY ALL"""
    )
    database.count_in("diagnoses", "codes with no CCS category", "SELECT sum(codes) FROM unmapped")
    database.count_in("labs", "results in an unknown unit", "SELECT sum(units) FROM unmapped")


def _count_inexact_results(
    database: Database, thresholds: list[_NumericUse], measurements: list[_NumericUse]
) -> None:
    numeric_tests = [code for use in thresholds + measurements for code in use.loinc]
    database.count_in(
        "labs",
        "results that are not numbers",
        f"""SELECT count(*) FROM results
        WHERE {sql.one_of("loinc", numeric_tests)} AND number IS NULL""",
    )
    feature_tests = [code for use in measurements for code in use.loinc]
    database.count_in(
        "labs",
        'results such as "<1", which a feature takes as their limit',
        f"""SELECT count(*) FROM results WHERE {sql.one_of("loinc", feature_tests)}
        AND number IS NOT NULL AND comparator IS NOT NULL""",
    )


def _count_undecided_results(
    database: Database, thresholds: list[_NumericUse], units: Units
) -> None:
    is_undecided = f"comparator IS NOT NULL AND NOT ({AT_LEAST}) AND NOT ({BELOW})"
    counts = []
    for use in thresholds:
        converted = units.in_accepted(use.loinc, use.accepted)
        counts.append(f"coalesce((SELECT countif({is_undecided}) FROM ({converted})), 0)")
    database.count_in(
        "labs",
        'results such as ">3", which may or may not meet a threshold, and so do not',
        f"SELECT {' + '.join(counts) or 0}",
    )


def _count_tests(database: Database, cohort: Cohort) -> None:
    """Count the results that the study has no use for, and its tests that have no result."""
    results = dict(database.rows("SELECT loinc, count(*) FROM labs GROUP BY ALL"))
    unused = results.keys() - cohort.loinc
    not_loinc = {code for code in unused if not re.fullmatch(r"\d{1,7}-\d", code or "")}
    unseen = [
        name
        for name, reader in (*cohort.events.items(), *cohort.features.items())
        if isinstance(reader, Lab | Measurement) and results.keys().isdisjoint(reader.loinc)
    ]
    other_tests = unused - not_loinc
    counts = {
        "results with no LOINC code": sum(results[code] for code in not_loinc),
        "results of tests that the study doesn't use": sum(results[code] for code in other_tests),
        f"of the study's tests with no result at all ({', '.join(unseen)})": len(unseen),
    }
    for what, number in counts.items():
        database.count_in("labs", what, f"SELECT {number}")


def _count_events_without_rows(database: Database, cohort: Cohort) -> None:
    """Count the events whose table is empty, which may be true or may be a failed export."""
    for kind in (Death, Diagnosis, Encounter):
        table = _TABLE_OF[kind]
        if not database.rows(f"FROM {table} LIMIT 1"):
            events = sum(isinstance(event, kind) for event in cohort.used_events)
            what = f"of the study's events that nobody can have, since no {table} are recorded"
            database.count_in(table, what, f"SELECT {events}")


def _count_unknown_words(database: Database, events: list[Lab]) -> None:
    """Count the results in words that no event names, and that are not positive or negative."""
    if not events:
        return
    tests = sql.one_of("loinc", (code for event in events for code in event.loinc))
    unknown = f"""FROM results WHERE {tests} AND meaning IS NULL AND number IS NULL
        AND NOT {sql.one_of("words", sorted(POSITIVE | NEGATIVE))}
        AND NOT ({" OR ".join(map(says, events))})"""
    commonest = database.rows(
        f"SELECT words {unknown} GROUP BY ALL ORDER BY count(*) DESC, words LIMIT 5"
    )
    examples = ", ".join(f'"{words[:40]}"' for (words,) in commonest)
    what = (
        f"results in words that the study doesn't name, such as {examples} "
        "(see [results] in a mapping)"
    )
    database.count_in("labs", what, f"SELECT count(*) {unknown}")


def _find_unknown_units(database: Database, cohort: Cohort, converted: list[str]) -> None:
    """Make `odd_units`, of the results that cannot be converted, or refuse them.

    converted: a query for each use of a numeric result.
    """
    unknown = [f"SELECT loinc, unit FROM ({use}) WHERE study_number IS NULL" for use in converted]
    pairs = " UNION ".join(["SELECT loinc, unit FROM results WHERE false", *unknown])
    database.execute(
        f"""CREATE TABLE odd_units AS SELECT id, loinc, unit FROM results
        SEMI JOIN ({pairs}) USING (loinc, unit) WHERE number IS NOT NULL"""
    )
    if cohort.unknown_units != "error":
        return
    commonest = "SELECT count(*), loinc, unit FROM odd_units GROUP BY ALL ORDER BY ALL DESC LIMIT 1"
    for rows, loinc, unit in database.rows(commonest):
        raise InputError(
            f"{database.names['labs']}: {rows:,} results of LOINC {loinc} have the unknown unit "
            f'"{unit[:40]}". Add it under [units] in a mapping, or to the study. Or set '
            'unknown_units = "count" to leave them out.'
        )


def _count_unmarked(database: Database, cohort: Cohort) -> None:
    """Check that some row marks a primary diagnosis or a kind of visit, if the study asks."""
    events = cohort.used_events
    if any(isinstance(event, Diagnosis) and event.primary for event in events):
        database.count_in(
            "diagnoses",
            "rows, of which none is marked as primary, though the study asks for that",
            'SELECT count(*) FILTER (NOT EXISTS (FROM diagnoses WHERE "primary")) FROM diagnoses',
        )
    if any(isinstance(event, Diagnosis | Encounter) and event.kinds for event in events):
        ((visits, known),) = database.rows("SELECT count(*), count(kind) FROM encounters")
        if visits and not known:
            raise InputError(
                f"{database.names['encounters']}: no visit is known to be inpatient, outpatient or "
                "emergency, and the study asks for one of those."
            )


def lacking_outcomes(database: Database, cohort: Cohort, absent: set[str]) -> Iterator[str]:
    """Yield each reason why no patient could have the outcome.

    A site may truly have no deaths, and says so by a table of deaths with no rows.

    absent: the tables that have no file.
    """
    outcome_events = [cohort.events[name] for name in cohort.outcome.events]
    for table in sorted({_TABLE_OF[type(event)] for event in outcome_events}):
        name = database.names[table]
        if table in absent:
            yield f"The outcome is read from the table {name}, which the export lacks."
        elif table != "deaths" and not database.number(f"SELECT count(*) FROM {table}"):
            yield f"The outcome is read from {name}, of which the export has no usable row."
