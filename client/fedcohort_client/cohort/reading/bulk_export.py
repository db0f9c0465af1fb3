"""Reads a FHIR R4 bulk export into the table `all_resources`.

Each line names its kind of resource, so the files' names do not matter.
"""

import json

from fedcohort_client.cohort import sql
from fedcohort_client.cohort.database import Database
from fedcohort_client.cohort.layouts import FHIR
from fedcohort_client.cohort.reading.folder import Folder
from fedcohort_core.errors import InputError

SITE_FIELD = "managingOrganization"
MAX_LINE = 2**26

_TEXT = "VARCHAR"
_REFERENCE = {"reference": _TEXT}
_PERIOD = {"start": _TEXT, "end": _TEXT}
_CONCEPT = {"coding": [{"system": _TEXT, "code": _TEXT, "display": _TEXT}], "text": _TEXT}
_RESULT = {
    "code": _CONCEPT,
    "valueQuantity": dict.fromkeys(("value", "comparator", "unit", "system", "code"), _TEXT),
    "valueCodeableConcept": _CONCEPT,
    **dict.fromkeys(("valueString", "valueInteger", "valueBoolean"), _TEXT),
}
# A field of the same name but another shape, in another kind of resource, is read as empty.
_FIELDS = {
    **dict.fromkeys(("resourceType", "id", "status", "gender", "birthDate"), _TEXT),
    **dict.fromkeys(("deceasedDateTime", "onsetDateTime", "recordedDate"), _TEXT),
    **dict.fromkeys(("effectiveDateTime", "effectiveInstant", "issued"), _TEXT),
    **dict.fromkeys(("subject", "encounter", "partOf", SITE_FIELD), _REFERENCE),
    **dict.fromkeys(("period", "onsetPeriod", "effectivePeriod"), _PERIOD),
    "meta": {"lastUpdated": _TEXT},
    "deceasedBoolean": "BOOLEAN",
    "class": {"code": _TEXT},
    "diagnosis": [{"condition": _REFERENCE, "rank": "INTEGER"}],
    "verificationStatus": _CONCEPT,
    "component": [_RESULT],
    **_RESULT,
}
_MACROS = r"""
-- A reference may be relative, absolute, to one version, or a UUID.
CREATE MACRO referred(link, kind) AS CASE
    WHEN starts_with(link.reference, kind || '/') AND NOT contains(link.reference, '/_history/')
        THEN link.reference[strlen(kind) + 2:]
    ELSE regexp_replace(
        link.reference, '^(?:urn:uuid:|(?:.*/)?' || kind || '/)([^/]+)(?:/_history/.*)?$', '\1'
    ) END;
CREATE MACRO at_least_one(items) AS CASE WHEN len(items) > 0 THEN items ELSE [NULL] END;
CREATE MACRO has_code(concept, codes) AS
    list_has_any(list_transform(concept.coding, lambda entry: entry.code), codes);
CREATE MACRO result_of(r) AS {
    'loinc': [entry.code FOR entry IN r.code.coding
        IF regexp_matches(entry."system", 'loinc|3\.6\.1$')],
    'value': coalesce(r.valueQuantity."value", r.valueInteger),
    'comparator': r.valueQuantity.comparator,
    'unit': CASE WHEN r.valueQuantity."system" LIKE '%unitsofmeasure%'
        THEN coalesce(r.valueQuantity.code, r.valueQuantity.unit)
        ELSE coalesce(r.valueQuantity.unit, r.valueQuantity.code) END,
    'written': replace(
        coalesce(
            r.valueString, r.valueBoolean, r.valueCodeableConcept."text",
            r.valueCodeableConcept.coding[1].display, r.valueCodeableConcept.coding[1].code
        ), ' (qualifier value)', ''),
    'meaning': CASE
        WHEN has_code(r.valueCodeableConcept, ['260373001', '10828004', 'LA11882-0', 'LA6576-8'])
            THEN 'positive'
        WHEN has_code(r.valueCodeableConcept, ['260415000', '260385009', 'LA11883-8', 'LA6577-6'])
            THEN 'negative' END
};
"""
_COLUMNS = f"""
    coalesce(r.resourceType, '') AS "type", r.id,
    try_cast(r.meta.lastUpdated AS TIMESTAMPTZ) AS updated,
    CASE WHEN has_code(r.verificationStatus, ['refuted', 'entered-in-error']) THEN 'refuted'
        ELSE r.status END AS status,
    r.gender, r.birthDate AS birth, r.deceasedBoolean AS is_deceased,
    referred(r.{SITE_FIELD}, 'Organization') AS organisation,
    referred(r.subject, 'Patient') AS patient,
    CASE r.resourceType WHEN 'Condition' THEN referred(r.encounter, 'Encounter') END AS encounter,
    referred(r.partOf, 'Encounter') AS part_of, upper(r.class.code) AS class,
    [referred(entry.condition, 'Condition') FOR entry IN r.diagnosis IF entry.rank = 1]
        AS primary_conditions,
    coalesce(
        r.deceasedDateTime, r.period."start", r.onsetDateTime, r.onsetPeriod."start",
        r.effectiveDateTime, r.effectiveInstant, r.effectivePeriod."start", r.issued
    ) AS "time",
    r.period."end" AS ended, r.recordedDate AS recorded,
    CASE r.resourceType WHEN 'Condition'
        THEN [{{'system': lower(entry."system"), 'code': entry.code}} FOR entry IN r.code.coding]
    END AS codings,
    -- A panel with no result of its own is only its components.
    CASE r.resourceType WHEN 'Observation' THEN list_concat(
        [panel FOR panel IN [result_of(r)]
            IF r.component IS NULL OR coalesce(panel."value", panel.written) IS NOT NULL],
        [result_of(part) FOR part IN r.component]
    ) END AS results"""


def read(database: Database, folder: Folder, site: str | None) -> None:
    """Make the layout's views, and count the resources that are skipped."""
    if site and site.casefold() != SITE_FIELD.casefold():
        raise InputError(f'In a FHIR export, the column of sites is "{SITE_FIELD}", not "{site}".')
    files = ", ".join(folder.for_duckdb(path) for path in folder.resources)
    lines = f"read_ndjson_objects([{files}], maximum_object_size = {MAX_LINE})"
    fields = f"SELECT json_transform(json, {sql.text(json.dumps(_FIELDS))}) AS r FROM {lines}"
    is_wanted_kind = sql.one_of("r.resourceType", sorted({*FHIR.sources.values(), "Bundle"}))
    database.execute(_MACROS)
    with folder.reading(folder.path):
        resources = f"SELECT {_COLUMNS} FROM ({fields}) WHERE {is_wanted_kind}"
        database.execute(f"CREATE TABLE all_resources AS {resources}")
        database.execute(FHIR.sql)
    if database.number("""SELECT countif("type" = 'Bundle') FROM all_resources"""):
        raise InputError(f"{folder.path} has a Bundle. Export each resource as a line of its own.")
    if not database.number("""SELECT countif("type" = 'Patient') FROM resources"""):
        raise InputError(f"{folder.path} has no Patient resource.")
    skipped = """SELECT "type" || ': ' || skipped, count(*) FROM judged_resources
        WHERE skipped IS NOT NULL GROUP BY ALL ORDER BY ALL"""
    database.counts |= dict(database.rows(skipped))
    database.count(
        "Condition: onsets known only to the year or month",
        """SELECT countif("type" = 'Condition' AND strlen("time") < 10) FROM resources""",
    )
    database.count(
        "Encounter: parts of another encounter", "SELECT count(within) FROM fhir_encounters"
    )
