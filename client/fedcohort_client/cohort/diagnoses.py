"""Matches each diagnosis to the cohort's code sets, a CCS category and a kind of visit."""

import re
from typing import NamedTuple

import pyarrow as pa

from fedcohort_client.cohort import codes, sql
from fedcohort_client.cohort.database import Database
from fedcohort_core.cohort.definition import Cohort, Diagnosis
from fedcohort_core.errors import InputError

# Diagnoses join the table of their distinct codes by this, in which a NULL equals a NULL.
CODE_KEY = 'hash("system", code, snomed)'
_ICD10_IN_THE_UNITED_STATES = "2015-10-01"


class Coding(NamedTuple):
    """One code that some diagnosis has.

    key: the diagnosis's CODE_KEY. code: the ICD code, as `codes.plain` writes it.
    """

    key: int
    system: str
    code: str
    snomed: str


def match(database: Database, cohort: Cohort) -> None:
    """Make `known_codes(key, category)` and `coded(event, id, time, primary, kind)`."""
    _settle_systems(database)
    codings = _distinct_codings(database)
    keys = pa.array([coding.key for coding in codings], pa.uint64())
    categories = [codes.ccs_category(coding.system, coding.code) for coding in codings]
    database.add_table("known_codes", {"key": keys, "category": pa.array(categories, pa.int32())})
    events = {name: event for name, event in cohort.events.items() if isinstance(event, Diagnosis)}
    _add_code_sets(database, events, codings)
    database.execute(
        f"""CREATE TABLE coded AS
        SELECT event, d.id, d."time", "primary", kind, e.id IS NOT NULL AS is_linked
        FROM diagnoses d JOIN code_sets ON key = {CODE_KEY}
        LEFT JOIN (SELECT id, encounter_id, kind FROM encounters) e
            ON e.id = d.id AND e.encounter_id = d.encounter_id"""
    )
    _link_by_date(database, [name for name, event in events.items() if event.kinds])


def _distinct_codings(database: Database) -> list[Coding]:
    written = database.rows(f'SELECT DISTINCT {CODE_KEY}, "system", code, snomed FROM diagnoses')
    icd9 = [cell for _, system, cell, _ in written if system == "icd9" and cell]
    _refuse_lost_zeros(database, icd9)
    return [
        Coding(key, system, codes.plain(system, code), snomed)
        for key, system, cell, snomed in written
        for code in codes.split(cell)
    ]


def _add_code_sets(database: Database, events: dict[str, Diagnosis], codings: list[Coding]) -> None:
    """Make `code_sets(event, key)`, with a row for each code that counts as an event."""
    names = []
    keys = []
    for name, event in events.items():
        for key in _matching_keys(database, event, codings):
            names.append(name)
            keys.append(key)
    columns = {"event": pa.array(names, pa.string()), "key": pa.array(keys, pa.uint64())}
    database.add_table("code_sets", columns)


def _settle_systems(database: Database) -> None:
    """Give a code that could be of either system the one that the export has in that quarter."""
    if not database.number("""SELECT countif("system" = 'either') FROM diagnoses"""):
        return
    lead_of_icd10 = """countif("system" = 'icd10') - countif("system" = 'icd9')"""
    systems_used = database.rows(
        """SELECT DISTINCT "system" FROM diagnoses WHERE "system" <> 'either'"""
    )
    on_a_tie = (
        f"""CASE WHEN quarter < '{_ICD10_IN_THE_UNITED_STATES}' THEN 'icd9' ELSE 'icd10' END"""
    )
    if len(systems_used) == 1:
        ((only_system,),) = systems_used
        on_a_tie = sql.text(only_system)
    database.execute(
        f"""UPDATE all_diagnoses d
        SET "system" = CASE WHEN lead > 0 THEN 'icd10' WHEN lead < 0 THEN 'icd9'
            ELSE {on_a_tie} END
        FROM (
            SELECT date_trunc('quarter', "time") AS quarter, {lead_of_icd10} AS lead
            FROM diagnoses GROUP BY ALL)
        WHERE d."system" = 'either' AND date_trunc('quarter', d."time") = quarter"""
    )


def _refuse_lost_zeros(database: Database, icd9: list[str]) -> None:
    """Refuse ICD-9 codes that have lost their leading zeros, and have no dot to show it.

    Without a dot, 1882 may be 018.82 or 188.2.
    """
    short = [code for code in icd9 if re.fullmatch(r"\d\d?", code)]
    if short and any(re.fullmatch(r"\d{4,5}", code) for code in icd9):
        raise InputError(
            f'{database.names["diagnoses"]}: ICD-9 codes such as "{min(short)}" have lost their '
            "leading zeros, so those without a dot cannot be read. Export the codes again, as text."
        )


def _matching_keys(database: Database, event: Diagnosis, codings: list[Coding]) -> set[int]:
    spans = {"icd9": codes.spans(event.icd9), "icd10": codes.spans(event.icd10)}
    snomed_codes = set(event.snomed)
    if snomed_codes:
        is_listed = sql.one_of("ancestor", event.snomed)
        descendants = f"SELECT descendant FROM snomed_family WHERE {is_listed}"
        snomed_codes.update(code for (code,) in database.rows(descendants))
    return {
        key
        for key, system, code, snomed in codings
        if snomed in snomed_codes or (system and code and codes.matches(code, spans[system]))
    }


def _link_by_date(database: Database, events: list[str]) -> None:
    """Give a diagnosis of no known visit the kind of the visit that covers its day, a stay first.

    A visit with no end covers the later days only if it is a stay and the patient's last visit.
    """
    unlinked = f"NOT is_linked AND {sql.one_of('event', events)}"
    database.execute(
        f"""UPDATE coded c SET kind = visit.kind FROM (
            SELECT d.id, d."time", min(kind) AS kind
            FROM (SELECT DISTINCT id, "time" FROM coded WHERE {unlinked}) d
            JOIN encounters e ON e.id = d.id AND e."time"::DATE <= d."time"::DATE
            JOIN fates ON fates.id = d.id
            WHERE d."time"::DATE <= coalesce(ended, e."time")::DATE
                OR (ended IS NULL AND kind = 'inpatient' AND e."time" = last_encounter)
            GROUP BY ALL) visit
        WHERE {unlinked} AND c.id = visit.id AND c."time" = visit."time" """
    )
    database.count_in(
        "diagnoses",
        "diagnoses that the study wants from a kind of visit, but that are of no known kind",
        f"""SELECT count(DISTINCT (id, "time")) FROM coded
        WHERE kind IS NULL AND {sql.one_of("event", events)}""",
    )
