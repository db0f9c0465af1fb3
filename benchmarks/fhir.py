"""Time and memory of `fedcohort cohort` on a synthetic FHIR export, at sizes ten times apart."""

import tempfile
from pathlib import Path

import duckdb

from fedcohort.examples import synthetic_records
from measure import FEDCOHORT, measure

STUDY = 'name = "size"\ncohort = { preset = "diabetes-kidney" }\nmodels.m = { type = "logistic" }\n'
SUBJECT = "{'reference': 'Patient/' || patient_id} AS subject"
RESOURCES = {
    "patients": """'Patient' AS resourceType, patient_id::TEXT AS id, birth_date::DATE AS birthDate,
        if(sex = 'F', 'female', 'male') AS gender""",
    "encounters": f"""'Encounter' AS resourceType, encounter_id::TEXT AS id, 'finished' AS status,
        {SUBJECT}, {{'start': moment("start"), 'end': moment("end")}} AS period,
        {{'system': 'http://terminology.hl7.org/CodeSystem/v3-ActCode',
        'code': CASE kind WHEN 'inpatient' THEN 'IMP' WHEN 'emergency' THEN 'EMER' ELSE 'AMB' END
        }} AS class""",
    "diagnoses": f"""'Condition' AS resourceType, uuid() AS id, {SUBJECT},
        {{'reference': 'Encounter/' || encounter_id}} AS encounter, moment("date") AS recordedDate,
        concept('http://hl7.org/fhir/sid/icd-' || "system"[4:] || '-cm', code) AS code""",
    "labs": f"""'Observation' AS resourceType, uuid() AS id, 'final' AS status, {SUBJECT},
        moment("date") AS effectiveDateTime, concept('http://loinc.org', loinc) AS code,
        {{'value': "value", 'system': 'http://unitsofmeasure.org', 'code': unit}}
        AS valueQuantity""",
}
duckdb.execute("""
    CREATE MACRO moment(day) AS day::DATE || 'T09:30:00-05:00';
    CREATE MACRO concept(url, code) AS {'coding': [{'system': url, 'code': code}]}""")

for patients in (2_800, 28_000):
    with tempfile.TemporaryDirectory() as name:
        folder, resources = Path(name), 0
        synthetic_records.write(folder / "tables", patients)
        (export := folder / "export").mkdir()
        for table, fields in RESOURCES.items():
            rows = f"SELECT {fields} FROM '{folder}/tables/{table}.parquet'"
            resources += duckdb.execute(f"COPY ({rows}) TO '{export}/{table}.ndjson'").fetchone()[0]
        (folder / "study.toml").write_text(STUDY)
        arguments = folder / "study.toml", export, "--out", folder / "cohort.csv"
        cost = measure([*FEDCOHORT, "cohort", *arguments])
        print(f"{resources:,} resources: {cost.seconds:.1f} s, {cost.gigabytes:.2f} GB")
