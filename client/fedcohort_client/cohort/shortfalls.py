"""What the export cannot give the study: counted for the steward, or refused if it is broken."""

import re
from collections.abc import Iterator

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


def count(database: Database, cohort: Cohort, units: Units) -> None:
    """Also makes `unmapped(id, codes, units)`."""
    labs = [own for own in cohort.events.values() if isinstance(own, Lab)]
    thresholds = [
        (own.loinc, by_unit) for own in labs for by_unit in (own.at_least, own.below) if by_unit
    ]
    measured = [
        (own.loinc, own.units) for own in cohort.features.values() if isinstance(own, Measurement)
    ]
    _find_unknown_units(
        database, cohort, [units.in_accepted(*own) for own in thresholds + measured]
    )
    has_categories = any(isinstance(own, Ccs) for own in cohort.features.values())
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
    numeric = sql.one_of("loinc", (code for loinc, _ in thresholds + measured for code in loinc))
    as_features = sql.one_of("loinc", (code for loinc, _ in measured for code in loinc))
    for what, rows in {
        "results that are not numbers": f"results WHERE {numeric} AND number IS NULL",
        'results such as "<1", which a feature takes as their limit': (
            f"results WHERE {as_features} AND number IS NOT NULL AND comparator IS NOT NULL"
        ),
    }.items():
        database.count_in("labs", what, f"SELECT count(*) FROM {rows}")
    undecided = f"comparator IS NOT NULL AND NOT ({AT_LEAST}) AND NOT ({BELOW})"
    each = [f"(SELECT countif({undecided}) FROM ({units.in_accepted(*own)}))" for own in thresholds]
    database.count_in(
        "labs",
        'results such as ">3", which may or may not meet a threshold, and so do not',
        f"SELECT {' + '.join(f'coalesce({own}, 0)' for own in each) or 0}",
    )
    _count_tests(database, cohort)
    _count_events_without_rows(database, cohort)
    _count_unknown_words(database, [event for event in labs if event.equals])
    _count_unmarked(database, cohort)


def _count_tests(database: Database, cohort: Cohort) -> None:
    tests = dict(database.rows("SELECT loinc, count(*) FROM labs GROUP BY ALL"))
    others = tests.keys() - cohort.loinc
    local = {code for code in others if not re.fullmatch(r"\d{1,7}-\d", code or "")}
    readers = *cohort.events.items(), *cohort.features.items()
    unseen = [
        name
        for name, own in readers
        if isinstance(own, Lab | Measurement) and tests.keys().isdisjoint(own.loinc)
    ]
    for what, number in {
        "results with no LOINC code": sum(tests[code] for code in local),
        "results of tests that the study doesn't use": sum(tests[code] for code in others - local),
        f"of the study's tests with no result at all ({', '.join(unseen)})": len(unseen),
    }.items():
        database.count_in("labs", what, f"SELECT {number}")


def _count_events_without_rows(database: Database, cohort: Cohort) -> None:
    """An event in an empty table happens to nobody, which may be true or a failed export."""
    for kind in (Death, Diagnosis, Encounter):
        table = _TABLE_OF[kind]
        if not database.rows(f"FROM {table} LIMIT 1"):
            events = sum(isinstance(event, kind) for event in cohort.used_events)
            what = f"of the study's events that nobody can have, since no {table} are recorded"
            database.count_in(table, what, f"SELECT {events}")


def _count_unknown_words(database: Database, events: list[Lab]) -> None:
    """A result that no event names, and that is neither positive nor negative, may be respelt."""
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
    """Makes the view `odd_units`. converted: a query for each use of a numeric result."""
    unknown = [f"SELECT loinc, unit FROM ({own}) WHERE given IS NULL" for own in converted]
    pairs = " UNION ".join(["SELECT loinc, unit FROM results WHERE false", *unknown])
    database.execute(
        f"""CREATE TABLE odd_units AS SELECT id, loinc, unit FROM results
        SEMI JOIN ({pairs}) USING (loinc, unit) WHERE number IS NOT NULL"""
    )
    commonest = "SELECT count(*), loinc, unit FROM odd_units GROUP BY ALL ORDER BY ALL DESC LIMIT 1"
    for rows, loinc, unit in database.rows(commonest) if cohort.unknown_units == "error" else ():
        raise InputError(
            f"{database.names['labs']}: {rows:,} results of LOINC {loinc} have the unknown unit "
            f'"{unit[:40]}". Add it under [units] in a mapping, or to the study. Or set '
            'unknown_units = "count" to leave them out.'
        )


def _count_unmarked(database: Database, cohort: Cohort) -> None:
    """Where the study asks for a primary diagnosis or a kind of visit, some row must say so."""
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
    """Why no patient could have the outcome. absent: the tables that have no file.

    A site may truly have no deaths, and says so by a table of deaths with no rows.
    """
    for table in sorted({_TABLE_OF[type(cohort.events[name])] for name in cohort.outcome.events}):
        name = database.names[table]
        if table in absent:
            yield f"The outcome is read from the table {name}, which the export lacks."
        elif table != "deaths" and not database.number(f"SELECT count(*) FROM {table}"):
            yield f"The outcome is read from {name}, of which the export has no usable row."
