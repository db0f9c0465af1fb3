-- OMOP CDM 5.3 and 5.4.
CREATE TABLE concepts AS
SELECT concept_id, max(concept_code) AS code, max(vocabulary_id) AS vocabulary FROM raw_concept
WHERE vocabulary_id IN ('ICD9CM', 'ICD10CM', 'ICD10', 'ICD10GM', 'ICD10CN', 'SNOMED', 'LOINC', 'UCUM')
GROUP BY ALL;

-- For a condition recorded in SNOMED: the broadest ICD code that maps to it and to nothing else.
-- A combination code also maps to a complication, which the patient may not have.
CREATE TABLE icd_of_snomed AS
SELECT standard, arg_min(code, rank) AS code, arg_min(vocabulary, rank) AS vocabulary FROM (
    SELECT min(concept_id_2) AS standard, code, vocabulary,
        (vocabulary = 'ICD9CM', length(code), code) AS rank
    FROM raw_concept_relationship JOIN concepts ON concept_id = concept_id_1
    WHERE relationship_id = 'Maps to' AND invalid_reason IS NULL AND vocabulary LIKE 'ICD%'
    GROUP BY code, vocabulary HAVING count(DISTINCT concept_id_2) = 1
) GROUP BY ALL;

CREATE OR REPLACE VIEW snomed_family AS
SELECT a.code AS ancestor, d.code AS descendant FROM raw_concept_ancestor
JOIN concepts a ON a.concept_id = ancestor_concept_id AND a.vocabulary = 'SNOMED'
JOIN concepts d ON d.concept_id = descendant_concept_id AND d.vocabulary = 'SNOMED';

-- A kind of visit has all the concepts that roll up to it. The commonest need no vocabulary.
CREATE TABLE visit_kinds AS
WITH known(concept, kind, rank) AS (
    SELECT unnest(['9201', '262', '8717', '32037', '581379']), 'inpatient', 1
    UNION ALL SELECT unnest(['9203', '8870']), 'emergency', 2
    UNION ALL SELECT unnest(['9202', '8756', '581477']), 'outpatient', 3
)
SELECT concept, arg_min(kind, rank) AS kind FROM (
    FROM known
    UNION ALL
    SELECT descendant_concept_id, kind, rank + 3
    FROM raw_concept_ancestor JOIN known ON concept = ancestor_concept_id
) GROUP BY ALL;

CREATE VIEW patients_view AS
SELECT person_id AS patient_id, site,
    year_of_birth || '-' || coalesce(nullif(month_of_birth, '0'), '1')
        || '-' || coalesce(nullif(day_of_birth, '0'), '1') AS birth,
    CASE gender_concept_id WHEN '8507' THEN 'male' WHEN '8532' THEN 'female' END AS sex
FROM raw_person;

CREATE VIEW deaths_view AS
SELECT person_id AS patient_id, death_datetime AS "time", death_date AS "day" FROM raw_death;

CREATE VIEW periods_view AS
SELECT person_id AS patient_id, observation_period_start_date AS "time",
    observation_period_end_date AS ended
FROM raw_observation_period;

-- The type 32220 is "Still patient", whose end is the day of the export.
CREATE VIEW encounters_view AS
SELECT visit_occurrence_id AS encounter_id, person_id AS patient_id, kind,
    visit_start_datetime AS "time", visit_start_date AS "day",
    visit_end_datetime AS ended, visit_end_date AS end_day,
    visit_type_concept_id = '32220' AS is_open
FROM raw_visit_occurrence LEFT JOIN visit_kinds ON concept = visit_concept_id;

CREATE VIEW diagnoses_view AS
SELECT person_id AS patient_id, visit_occurrence_id AS encounter_id,
    condition_start_datetime AS "time", condition_start_date AS "day",
    CASE WHEN stated_system = 'either' THEN 'icd9 or icd10'
        WHEN coalesce(stated_system, mapped.vocabulary) = 'ICD9CM' THEN 'icd9'
        WHEN coalesce(stated_system, mapped.vocabulary) LIKE 'ICD10%' THEN 'icd10' END AS "system",
    CASE WHEN stated_system IS NULL THEN mapped.code ELSE written END AS code,
    coalesce(standard.code, CASE WHEN regexp_full_match(written, '\d{6,18}') THEN written END) AS snomed,
    coalesce(
        condition_status_concept_id IN ('32902', '32901', '32903')
        OR condition_type_concept_id IN ('44786627', '38000183', '38000199'), false
    )::TEXT AS "primary"
FROM (
    SELECT c.*, upper(coalesce(source.code, condition_source_value)) AS written,
        -- Without a source concept the code's shape decides. ICD-9's E codes are E000 to E030 and
        -- E800 to E999, so only those, undotted, and the V codes can be either.
        CASE
            WHEN source.vocabulary LIKE 'ICD%' THEN source.vocabulary
            WHEN source.vocabulary IS NOT NULL THEN NULL
            WHEN regexp_full_match(written, '\d{2,5}|\d{1,3}[.,]\d{0,2}|E\d{3}\.\d') THEN 'ICD9CM'
            WHEN regexp_full_match(written, 'E(0[0-2]\d|030|[89]\d\d)\d?|V\d\d\.?\d{0,2}') THEN 'either'
            WHEN regexp_full_match(written, '[A-Z]\d[0-9A-Z]\.?[0-9A-Z]{0,4}[*+!†-]?([\s;|/].*)?') THEN 'ICD10CM'
        END AS stated_system
    FROM raw_condition_occurrence c
    LEFT JOIN concepts source ON source.concept_id = condition_source_concept_id
)
LEFT JOIN (SELECT * FROM concepts WHERE vocabulary = 'SNOMED') standard ON standard.concept_id = condition_concept_id
LEFT JOIN icd_of_snomed mapped ON mapped.standard = condition_concept_id;

CREATE VIEW labs_view AS
SELECT person_id AS patient_id, measurement_date AS "day",
    CASE WHEN regexp_full_match(measurement_time, '\d\d?:\d\d(:\d\d)?')
            AND (measurement_datetime IS NULL OR measurement_datetime LIKE '%00:00:00')
        THEN measurement_date || ' ' || measurement_time ELSE measurement_datetime END AS "time",
    coalesce(test.code, source.code, measurement_source_value) AS loinc,
    value_as_number AS "value", value_source_value AS written,
    CASE operator_concept_id WHEN '4171756' THEN '<' WHEN '4171754' THEN '<='
        WHEN '4171755' THEN '>=' WHEN '4172704' THEN '>' END AS comparator,
    CASE WHEN value_as_concept_id IN ('9191', '4126681', '45884084', '45877985') THEN 'positive'
        WHEN value_as_concept_id IN ('9189', '9190', '45878583', '45880296') THEN 'negative'
    END AS meaning,
    coalesce(unit.code, unit_source_value) AS unit
FROM raw_measurement
LEFT JOIN (SELECT * FROM concepts WHERE vocabulary = 'LOINC') test ON test.concept_id = measurement_concept_id
LEFT JOIN (SELECT * FROM concepts WHERE vocabulary = 'LOINC') source ON source.concept_id = measurement_source_concept_id
LEFT JOIN (SELECT * FROM concepts WHERE vocabulary = 'UCUM') unit ON unit.concept_id = unit_concept_id;
