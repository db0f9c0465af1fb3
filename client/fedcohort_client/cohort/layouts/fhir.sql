-- FHIR R4. `all_resources` has the fields that `bulk_export` reads, of every line.

-- A later export may have a newer version of the same resource.
CREATE TABLE versions AS
SELECT "type", id, arg_max(rowid, coalesce(updated, '-infinity')) AS newest FROM all_resources
WHERE id IS NOT NULL GROUP BY ALL HAVING count(*) > 1;

CREATE VIEW judged_resources AS
SELECT r.*, CASE
    WHEN r.rowid <> newest THEN 'repeated or earlier versions'
    WHEN status IN ('entered-in-error', 'refuted') THEN 'entered in error or refuted'
    WHEN status IN ('cancelled', 'planned') THEN 'cancelled or only planned'
END AS skipped
FROM all_resources r LEFT JOIN versions USING ("type", id);

CREATE VIEW resources AS FROM judged_resources WHERE skipped IS NULL;

-- Calendar days are the hospital's. A time in another zone than that of most encounters is moved
-- there, unless it is only summer time. A year or a month alone is not read here.
CREATE MACRO minutes_east(t) AS CASE
    WHEN t LIKE '%T%Z' THEN 0
    WHEN t LIKE '%T%' AND t[-6] IN ('+', '-')
        THEN (60 * try_cast(t[-5:-4] AS INT) + try_cast(t[-2:] AS INT)) * (t[-6] || '1')::INT END;
SET VARIABLE home = (
    SELECT minutes_east("time") AS minutes FROM resources WHERE minutes IS NOT NULL GROUP BY ALL
    ORDER BY countif("type" = 'Encounter') DESC, count(*) DESC, minutes LIMIT 1
);
CREATE MACRO at_home(t) AS CASE
    WHEN regexp_full_match(t, '\d{4}(-\d\d)?') THEN NULL
    WHEN abs(minutes_east(t) - getvariable('home')) > 60
        THEN coalesce((moment(t) + to_minutes(getvariable('home') - minutes_east(t)))::TEXT, t)
    ELSE t END;

CREATE MACRO first_day(t) AS
    CASE strlen(t) WHEN 4 THEN t || '-01-01' WHEN 7 THEN t || '-01' ELSE t END;

CREATE VIEW patients_view AS
SELECT id AS patient_id, gender AS sex, organisation AS site, first_day(birth) AS birth
FROM resources WHERE "type" = 'Patient';

CREATE VIEW deaths_view AS
SELECT id AS patient_id, at_home("time") AS "time" FROM resources
WHERE "type" = 'Patient' AND (is_deceased OR "time" IS NOT NULL);

-- A part of an encounter, such as intensive care, is no admission or discharge of its own. It makes
-- the whole an inpatient stay.
CREATE TABLE fhir_encounters AS
WITH classed AS (
    SELECT id, patient, part_of, "time", ended, status, primary_conditions, CASE
        WHEN class IN ('IMP', 'ACUTE', 'NONAC', 'SS', 'OBSENC') THEN 'inpatient'
        WHEN class IN ('AMB', 'VR', 'PRENC') THEN 'outpatient'
        WHEN class = 'EMER' THEN 'emergency' END AS kind
    FROM resources WHERE "type" = 'Encounter'
), promoted AS (
    SELECT * REPLACE (
        CASE WHEN id IN (SELECT part_of FROM classed WHERE kind = 'inpatient') THEN 'inpatient'
            ELSE kind END AS kind)
    FROM classed
)
SELECT part.*, CASE WHEN part.kind IS NULL OR part.kind = whole.kind THEN whole.id END AS within
FROM promoted part LEFT JOIN promoted whole ON whole.id = part.part_of;

CREATE VIEW encounters_view AS
SELECT id AS encounter_id, patient AS patient_id, at_home("time") AS "time",
    at_home(ended) AS ended, kind,
    status IN ('arrived', 'triaged', 'in-progress', 'onleave') AS is_open
FROM fhir_encounters WHERE within IS NULL;

CREATE VIEW diagnoses_view AS
SELECT patient_id, encounter_id, "time", snomed, "primary", icd.code,
    CASE WHEN regexp_matches(icd."system", 'icd-?9|\.6\.103$') THEN 'icd9'
        WHEN icd."system" IS NOT NULL THEN 'icd10' END AS "system"
FROM (
    SELECT c.patient AS patient_id, coalesce(e.within, c.encounter, ranked.encounter) AS encounter_id,
        -- An onset in some year or month is when it was recorded, if that was then.
        coalesce(
            at_home(c."time"),
            CASE WHEN c."time" IS NULL OR starts_with(c.recorded, c."time") THEN at_home(c.recorded) END,
            first_day(c."time"), first_day(c.recorded)
        ) AS "time",
        list_filter(codings, lambda entry: regexp_matches(entry."system", 'snomed|\.6\.96$'))[1].code AS snomed,
        (ranked.condition IS NOT NULL)::TEXT AS "primary",
        unnest(at_least_one(list_filter(
            codings, lambda entry: regexp_matches(entry."system", 'icd-?(9|10)|113883\.6\.(103|90|3)$')
        ))) AS icd
    FROM resources c
    LEFT JOIN (SELECT id, within FROM fhir_encounters) e ON e.id = c.encounter
    LEFT JOIN (
        SELECT condition, min(encounter) AS encounter FROM (
            SELECT unnest(primary_conditions) AS condition, coalesce(within, id) AS encounter
            FROM fhir_encounters
        ) GROUP BY ALL
    ) ranked ON ranked.condition = c.id
    WHERE c."type" = 'Condition'
);

CREATE VIEW labs_view AS
SELECT patient_id, "time", unnest(at_least_one(result.loinc)) AS loinc, result."value",
    result.written, result.comparator, result.meaning, result.unit
FROM (
    SELECT patient AS patient_id, at_home("time") AS "time", unnest(results) AS result
    FROM resources WHERE "type" = 'Observation'
);
