-- MIMIC-IV gives an age in one year, not a birthday, so everyone is born on 1 January.
CREATE VIEW patients_view AS
SELECT subject_id AS patient_id, gender AS sex, site,
    coalesce(
        (try_cast(anchor_year AS INT) - try_cast(anchor_age AS INT)) || '-01-01',
        anchor_year || ' less ' || anchor_age
    ) AS birth
FROM raw_patients;

-- A death in hospital has its time in the admission. `dod` has only the date, and may be empty.
CREATE VIEW deaths_view AS
SELECT subject_id AS patient_id, dod AS "time" FROM raw_patients WHERE dod IS NOT NULL
UNION ALL
SELECT subject_id, deathtime FROM raw_admissions WHERE deathtime IS NOT NULL
UNION ALL
SELECT subject_id, dischtime FROM raw_admissions
ANTI JOIN (SELECT subject_id FROM raw_patients WHERE dod IS NOT NULL) USING (subject_id)
WHERE deathtime IS NULL AND hospital_expire_flag = '1';

CREATE VIEW encounters_view AS
SELECT hadm_id AS encounter_id, subject_id AS patient_id, admittime AS "time", dischtime AS ended,
    'inpatient' AS kind
FROM raw_admissions;

-- Its diagnoses have no date, and so take that of the discharge, when they were coded.
CREATE VIEW diagnoses_view AS
SELECT subject_id AS patient_id, hadm_id AS encounter_id, 'icd' || icd_version AS "system",
    icd_code AS code, (seq_num = '1')::TEXT AS "primary"
FROM raw_diagnoses_icd;

-- A result beyond the assay's limit is often only in the comments, and "___" is a removed text.
CREATE VIEW labs_view AS
SELECT subject_id AS patient_id, charttime AS "time", coalesce(site_map.loinc, usual.loinc) AS loinc,
    valuenum AS "value", valueuom AS unit,
    coalesce(
        nullif("value", '___'), nullif(regexp_extract(comments, '^[<>]=? ?\d+(\.\d+)?'), '')
    ) AS written
FROM raw_labevents
LEFT JOIN (SELECT itemid, max(loinc) AS loinc FROM raw_lab_loinc GROUP BY ALL) site_map
    USING (itemid)
LEFT JOIN mimic_loinc usual USING (itemid);
