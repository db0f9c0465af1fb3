"""Declares the typed table that each of a layout's views becomes, and what a faulty row is."""

from typing import NamedTuple

from fedcohort_client.cohort import sql
from fedcohort_client.tables import identifiers

MACROS = f"""
CREATE MACRO other_than(t, known) AS CASE
    WHEN NOT list_contains(known, t) AND NOT list_contains(known, lower(t)) THEN t END;
-- Trimming and restoring are slow, so each is done only to a cell that may need it.
CREATE MACRO is_bare(t) AS
    t >= '#' AND t < chr(160) AND NOT ends_with(t, ' ') AND NOT ends_with(t, chr(160));
CREATE MACRO without_padding(t) AS nullif(trim(t, ' "' || chr(9) || chr(160)), '');
CREATE MACRO trimmed(t) AS CASE WHEN is_bare(t) THEN t ELSE without_padding(t) END;
CREATE MACRO whole(t) AS CASE
    WHEN contains(t, '.') OR contains(t, ',') OR contains(t, '+') THEN restored(without_padding(t))
    ELSE trimmed(t) END;
CREATE MACRO rounded(t) AS CASE
    WHEN contains(t, '+') AND regexp_matches(t, {sql.text(identifiers.DESTROYED)}) THEN t END;
-- Among one patient's encounters, letter case and leading zeros cannot matter.
CREATE MACRO encounter_key(t) AS CASE
    WHEN starts_with(t, '0') THEN hash(lower(ltrim(t, '0')))
    WHEN t IS NOT NULL THEN hash(lower(t)) END;
-- Where a date and its time are two fields that disagree, the date is the one that is required.
CREATE MACRO dated(instant, date) AS
    CASE WHEN instant::DATE <> date::DATE THEN date ELSE coalesce(instant, date) END;
-- Databases write such a date for an end that has not come.
CREATE MACRO is_never(t) AS contains(t, '-12-31') AND t[1:4] IN ('2099', '2999', '4712', '9999');
-- A time of midnight means that only the day is known.
CREATE MACRO is_day(t) AS t = t::DATE;
CREATE VIEW snomed_family AS SELECT '' AS ancestor, '' AS descendant WHERE false;
"""
_ICD9 = "'icd9', 'icd9cm', '9'"
_ICD10 = "'icd10', 'icd10cm', 'icd10gm', '10'"
_SYSTEM = """CASE WHEN "system" IN ('icd9', 'icd10') THEN "system"
    ELSE replace(replace(lower("system"), '-', ''), ' ', '') END"""
_YES = "'1', 'true', 'yes', 'y'"


class Typed(NamedTuple):
    """The recipe for one typed table.

    fields, dates: the view's, as in `layouts`. Each date has what a message calls it.
    columns: SQL over the fields, in which a date is a timestamp.
    faults: by what a message calls it, SQL that gives the cell at fault, or NULL.
    """

    fields: str
    dates: dict[str, str]
    columns: str
    faults: dict[str, str] = {}


_DATED = 'dated("time", "day") AS "time", "time"::DATE <> "day"::DATE AS has_two_dates'
_ENCOUNTER = {identifiers.ROUNDED: "rounded(encounter_id)"}

TABLES = {
    "patients": Typed(
        "sex site",
        {"birth": "a date of birth"},
        """birth::DATE AS birth, site, CASE WHEN lower(sex) IN ('f', 'female') THEN 'Female'
            WHEN lower(sex) IN ('m', 'male') THEN 'Male' END AS sex""",
        {
            identifiers.ROUNDED: "rounded(patient_id)",
            "a sex other than female, male, other or unknown": (
                "other_than(sex, ['f', 'female', 'm', 'male', 'o', 'other', 'u', 'unknown'])"
            ),
        },
    ),
    "encounters": Typed(
        "encounter_id kind is_open",
        {"time": "a start", "day": "a start", "ended": "an end", "end_day": "an end"},
        """encounter_key(encounter_id) AS encounter_id, dated("time", "day") AS "time",
        dated(ended, end_day) AS ended,
        "time"::DATE <> "day"::DATE OR ended::DATE <> end_day::DATE AS has_two_dates,
        try_cast(lower(kind) AS ENUM ('inpatient', 'emergency', 'outpatient')) AS kind,
        coalesce(is_open::BOOLEAN, false) AS is_open""",
        {
            **_ENCOUNTER,
            "a kind other than inpatient, outpatient or emergency": (
                "other_than(kind, ['inpatient', 'outpatient', 'emergency'])"
            ),
        },
    ),
    "deaths": Typed("", {"time": "a date of death", "day": "a date of death"}, _DATED),
    "periods": Typed(
        "",
        {"time": "a start", "ended": "an end"},
        '"time"::DATE AS "time", ended::DATE AS ended, false AS has_two_dates',
    ),
    "diagnoses": Typed(
        "encounter_id system code snomed primary",
        {"time": "a date", "day": "a date"},
        f"""encounter_key(encounter_id) AS encounter_id, {_DATED}, code, snomed,
        (CASE WHEN {_SYSTEM} IN ({_ICD9}) THEN 'icd9' WHEN {_SYSTEM} IN ({_ICD10}) THEN 'icd10'
            WHEN "system" IS NOT NULL THEN 'either' END)::ENUM ('icd9', 'icd10', 'either')
            AS "system",
        lower("primary") IN ({_YES}) AS "primary" """,
        {
            **_ENCOUNTER,
            "a system other than icd9 or icd10": (
                f"""CASE WHEN {_SYSTEM} NOT IN ({_ICD9}, {_ICD10}, 'icd9oricd10')
                THEN "system" END"""
            ),
            "a primary other than 0 or 1": (
                f"""other_than("primary", [{_YES}, '0', 'false', 'no', 'n'])"""
            ),
        },
    ),
    # The results of other tests than the study's show only that there was a contact.
    "labs": Typed(
        "loinc value written comparator meaning unit",
        {"time": "a date", "day": "a date"},
        f"""{_DATED}, loinc, """
        + ", ".join(
            f'CASE WHEN is_wanted(loinc) THEN "{name}" END AS "{name}"'
            for name in ("value", "written", "comparator", "meaning", "unit")
        ),
    ),
}
