"""Matching each diagnosis to the cohort's code sets, a CCS category and a kind of visit."""

import re

import pyarrow as pa

from fedcohort_client.cohort import codes, sql
from fedcohort_client.cohort.database import Database
from fedcohort_core.cohort.definition import Cohort, Diagnosis
from fedcohort_core.errors import InputError

# Diagnoses join the table of their distinct codes by this, in which a NULL equals a NULL.
CODE_KEY = 'hash("system", code, snomed)'
_ICD10_IN_THE_UNITED_STATES = "2015-10-01"

type Coding = tuple[int, str, str, str]
"""The key, the ICD system, the plain ICD code and the SNOMED code."""


def match(database: Database, cohort: Cohort) -> None:
    """Makes `known_codes(key, category)` and `coded(event, id, time, primary, kind)`."""
    _settle_systems(database)
    written = database.rows(f'SELECT DISTINCT {CODE_KEY}, "system", code, snomed FROM diagnoses')
    _refuse_lost_zeros(
        database, [code for _, system, code, _ in written if system == "icd9" and code]
    )
    codings = [
        (key, system, codes.plain(system, code), snomed)
        for key, system, cell, snomed in written
        for code in codes.split(cell)
    ]
    categories = [codes.ccs_category(system, code) for _, system, code, _ in codings]
    keys = pa.array([key for key, *_ in codings], pa.uint64())
    database.add_table("known_codes", {"key": keys, "category": pa.array(categories, pa.int32())})
    events = {name: own for name, own in cohort.events.items() if isinstance(own, Diagnosis)}
    pairs = [
        (name, key) for name, own in events.items() for key in _matching(database, own, codings)
    ]
    names = pa.array([name for name, _ in pairs], pa.string())
    database.add_table(
        "code_sets", {"event": names, "key": pa.array([k for _, k in pairs], pa.uint64())}
    )
    database.execute(
        f"""CREATE TABLE coded AS
        SELECT event, d.id, d."time", "primary", kind, e.id IS NOT NULL AS is_linked
        FROM diagnoses d JOIN code_sets ON key = {CODE_KEY}
        LEFT JOIN (SELECT id, encounter_id, kind FROM encounters) e
            ON e.id = d.id AND e.encounter_id = d.encounter_id"""
    )
    _link_by_date(database, [name for name, own in events.items() if own.kinds])


def _settle_systems(database: Database) -> None:
    """A code that could be of either system is of the one that the export has in that quarter."""
    if not database.number("""SELECT countif("system" = 'either') FROM diagnoses"""):
        return
    lead = """countif("system" = 'icd10') - countif("system" = 'icd9')"""
    used = database.rows("""SELECT DISTINCT "system" FROM diagnoses WHERE "system" <> 'either'""")
    otherwise = (
        f"""CASE WHEN quarter < '{_ICD10_IN_THE_UNITED_STATES}' THEN 'icd9' ELSE 'icd10' END"""
    )
    if len(used) == 1:
        otherwise = sql.text(used[0][0])
    database.execute(
        f"""UPDATE all_diagnoses d
        SET "system" = CASE WHEN lead > 0 THEN 'icd10' WHEN lead < 0 THEN 'icd9'
            ELSE {otherwise} END
        FROM (
            SELECT date_trunc('quarter', "time") AS quarter, {lead} AS lead
            FROM diagnoses GROUP BY ALL)
        WHERE d."system" = 'either' AND date_trunc('quarter', d."time") = quarter"""
    )


def _refuse_lost_zeros(database: Database, icd9: list[str]) -> None:
    """With its dot a code shows its lost zeros. Without one, 1882 may be 018.82 or 188.2."""
    short = [code for code in icd9 if re.fullmatch(r"\d\d?", code)]
    if short and any(re.fullmatch(r"\d{4,5}", code) for code in icd9):
        raise InputError(
            f'{database.names["diagnoses"]}: ICD-9 codes such as "{min(short)}" have lost their '
            "leading zeros, so those without a dot cannot be read. Export the codes again, as text."
        )


def _matching(database: Database, event: Diagnosis, codings: list[Coding]) -> set[int]:
    within = {"icd9": codes.spans(event.icd9), "icd10": codes.spans(event.icd10)}
    family = set(event.snomed)
    if family:
        below = f"SELECT descendant FROM snomed_family WHERE {sql.one_of('ancestor', event.snomed)}"
        family.update(code for (code,) in database.rows(below))
    return {
        key
        for key, system, code, snomed in codings
        if snomed in family or (system and code and codes.matches(code, within[system]))
    }


def _link_by_date(database: Database, events: list[str]) -> None:
    """A diagnosis that names no known visit is of the visit that covers its day, a stay first.

    A visit with no end covers the later days only if it is a stay and the patient's last visit.
    """
    unlinked = f"NOT is_linked AND {sql.one_of('event', events)}"
    database.execute(
        f"""UPDATE coded c SET kind = found.kind FROM (
            SELECT d.id, d."time", min(kind) AS kind
            FROM (SELECT DISTINCT id, "time" FROM coded WHERE {unlinked}) d
            JOIN encounters e ON e.id = d.id AND e."time"::DATE <= d."time"::DATE
            JOIN fates ON fates.id = d.id
            WHERE d."time"::DATE <= coalesce(ended, e."time")::DATE
                OR (ended IS NULL AND kind = 'inpatient' AND e."time" = last_encounter)
            GROUP BY ALL) found
        WHERE {unlinked} AND c.id = found.id AND c."time" = found."time" """
    )
    database.count_in(
        "diagnoses",
        "diagnoses that the study wants from a kind of visit, but that are of no known kind",
        f"""SELECT count(DISTINCT (id, "time")) FROM coded
        WHERE kind IS NULL AND {sql.one_of("event", events)}""",
    )
