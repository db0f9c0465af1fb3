CREATE VIEW patients_view AS SELECT patient_id, birth_date AS birth, sex, site FROM raw_patients;

CREATE VIEW deaths_view AS
SELECT patient_id, death_date AS "time" FROM raw_patients WHERE NOT is_never(death_date);

CREATE VIEW encounters_view AS
SELECT encounter_id, patient_id, "start" AS "time", "end" AS ended, kind FROM raw_encounters;

CREATE VIEW diagnoses_view AS
SELECT patient_id, encounter_id, "date" AS "time", "system", code, "primary" FROM raw_diagnoses;

CREATE VIEW labs_view AS SELECT patient_id, "date" AS "time", loinc, "value", unit FROM raw_labs;
