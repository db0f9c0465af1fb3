"""Small raw records written by hand, in each layout."""

import gzip
import json
from datetime import datetime, timedelta

import pandas as pd

import synthetic
from fedcohort_client.cohort.build import build
from fedcohort_client.tables.mapping import read_mapping

COLUMNS = {
    "patients": "patient_id birth_date sex death_date",
    "encounters": "encounter_id patient_id start end kind",
    "diagnoses": "patient_id encounter_id date system code primary",
    "labs": "patient_id date loinc value unit",
}
MIMIC_ITEMS = {"4548-4": 50852, "2345-7": 50931, "2160-0": 50912, "777-3": 51265}
OPERATORS = {"<": 4171756, "<=": 4171754, ">=": 4171755, ">": 4172704}
START = datetime(2005, 3, 1)


def day(number):
    return None if number is None else (START + timedelta(days=number)).isoformat(" ")


def declared(preset="diabetes-kidney", models=None, **changes):
    cohort = {"preset": preset, **changes}
    return {"name": "records", "cohort": cohort, "models": models or {"m": synthetic.LOGISTIC}}


def built(folder, *given, mapping=None, **changes):
    """The cohort and the trace, each by patient."""
    cohort = synthetic.parse(declared(*given, **changes)).cohort
    built_cohort = build(cohort, folder, mapping=read_mapping(mapping))
    return [
        table.to_pandas().set_index("patient_id")
        for table in (built_cohort.table, built_cohort.trace)
    ]


class Records:
    """Days are counted from START. Each call adds to the last patient."""

    def __init__(self):
        self.rows = {table: [] for table in COLUMNS}

    def patient(self, name, born="1950-01-01", died=None, visits=25, last=3000):
        self.name = name
        self.rows["patients"].append((name, born, "F", day(died)))
        for visit in range(visits):
            self.visit(last if visit == visits - 1 else visit)
        return self

    def visit(self, start, kind="outpatient", stay=0):
        number = len(self.rows["encounters"])
        end = None if stay is None else day(start + stay)
        self.rows["encounters"].append((number, self.name, day(start), end, kind))
        return self

    def code(self, when, code, kind=None, primary=1, system=None):
        if kind:
            self.visit(when, kind)
        number = len(self.rows["encounters"]) - 1 if kind else None
        system = system or ("icd9" if code[0].isdigit() else "icd10")
        self.rows["diagnoses"].append((self.name, number, day(when), system, code, primary))
        return self

    def lab(self, when, loinc="4548-4", value=7.0, unit="%"):
        self.rows["labs"].append((self.name, day(when), loinc, value, unit))
        return self

    def diabetic(self, *given, **options):
        """Enters on day 10, so the index is day 1836 and seven years end on day 2566."""
        return self.patient(*given, **options).lab(0).lab(10)

    def frames(self):
        return {
            t: pd.DataFrame(r, columns=COLUMNS[t].split(), dtype=object)
            for t, r in self.rows.items()
        }


def write(folder, frames, ending=".csv"):
    folder.mkdir(exist_ok=True)
    for name, frame in frames.items():
        if ending == ".parquet":
            frame.astype("string").to_parquet(folder / f"{name}.parquet")
        else:
            frame.to_csv(folder / f"{name}{ending}", index=False)
    return folder


def renamed(frame, **columns):
    return pd.DataFrame(
        {new: frame[old] if isinstance(old, str) else old for new, old in columns.items()}
    )


def limits(labs):
    """Each result's comparator and number."""
    return labs.value.astype(str).str.extract(r"^(?P<comparator>[<>]=?)?(?P<number>[\d.]+)$")


def as_mimic(frames):
    p, e, d, labs = frames.values()
    born = p.birth_date.str[:4].astype(int)
    return {
        "patients": renamed(
            p,
            subject_id="patient_id",
            gender="sex",
            anchor_age=2005 - born,
            anchor_year=2005,
            dod="death_date",
        ),
        "admissions": renamed(
            e, subject_id="patient_id", hadm_id="encounter_id", admittime="start", dischtime="end"
        ),
        "diagnoses_icd": renamed(
            d,
            subject_id="patient_id",
            hadm_id="encounter_id",
            seq_num=2 - d.primary,
            icd_code=d.code.str.replace(".", ""),
            icd_version=d.system.str[3:],
        ),
        "labevents": renamed(
            labs,
            subject_id="patient_id",
            itemid=labs.loinc.map(MIMIC_ITEMS),
            charttime="date",
            value="value",
            valuenum=limits(labs).number,
            valueuom="unit",
        ),
    }


def as_omop(frames):
    p, e, d, labs = frames.values()
    kinds = e.kind.map({"inpatient": 9201, "outpatient": 9202, "emergency": 9203})
    return {
        "death": renamed(
            p.dropna(subset="death_date"), person_id="patient_id", death_date="death_date"
        ),
        "PERSON": renamed(
            p, person_id="patient_id", gender_concept_id=8532, year_of_birth=p.birth_date.str[:4]
        ),
        "visit_occurrence": renamed(
            e,
            visit_occurrence_id="encounter_id",
            person_id="patient_id",
            visit_concept_id=kinds,
            visit_start_date="start",
            visit_end_date="end",
        ),
        "condition_occurrence": renamed(
            d,
            person_id="patient_id",
            condition_concept_id=0,
            condition_start_date="date",
            condition_status_concept_id=d.primary.map({1: 32902, 0: 32908}),
            visit_occurrence_id="encounter_id",
            condition_source_value="code",
        ),
        "measurement": renamed(
            labs,
            person_id="patient_id",
            measurement_concept_id=0,
            measurement_date="date",
            value_as_number=limits(labs).number,
            operator_concept_id=limits(labs).comparator.map(OPERATORS).astype("Int64"),
            measurement_source_value="loinc",
            unit_source_value="unit",
        ),
    }


def coded(system, code):
    return {"coding": [{"system": system, "code": code}]}


def instant(text, zone="-05:00"):
    """FHIR writes a day alone, or a time with its zone."""
    if pd.isna(text):
        return None
    return text[:10] if text.endswith("00:00:00") else text.replace(" ", "T") + zone


def as_fhir(frames):
    """A list of resources."""
    patients, encounters, diagnoses, labs = frames.values()
    classes = {"inpatient": "IMP", "outpatient": "AMB", "emergency": "EMER"}
    systems = {
        "icd9": "http://hl7.org/fhir/sid/icd-9-cm",
        "icd10": "http://hl7.org/fhir/sid/icd-10-cm",
    }
    primary = diagnoses[diagnoses.primary == 1].groupby("encounter_id").groups
    resources = []

    def add(kind, number, row, **fields):
        if kind != "Patient":
            fields["subject"] = {"reference": f"Patient/{row.patient_id}"}
        given = {name: value for name, value in fields.items() if value}
        resources.append({"resourceType": kind, "id": str(number), **given})

    for row in patients.itertuples():
        facts = {"gender": "female", "birthDate": row.birth_date}
        add("Patient", row.patient_id, row, deceasedDateTime=instant(row.death_date), **facts)
    for row in encounters.itertuples():
        ranked = [
            {"condition": {"reference": f"Condition/{number}"}, "rank": 1}
            for number in primary.get(row.encounter_id, [])
        ]
        period = {"start": instant(row.start), "end": instant(row.end)}
        facts = {"status": "finished", "class": {"code": classes[row.kind]}}
        add("Encounter", row.encounter_id, row, period=period, diagnosis=ranked, **facts)
    for row in diagnoses.itertuples():
        visit = None if row.encounter_id is None else {"reference": f"Encounter/{row.encounter_id}"}
        code = coded(systems[row.system], row.code)
        add("Condition", row.Index, row, code=code, encounter=visit, recordedDate=instant(row.date))
    for row in labs.join(limits(labs)).itertuples():
        quantity = {
            "value": float(row.number),
            "system": "http://unitsofmeasure.org",
            "code": row.unit,
        }
        if pd.notna(row.comparator):
            quantity["comparator"] = row.comparator
        facts = {"status": "final", "code": coded("http://loinc.org", row.loinc)}
        add(
            "Observation",
            row.Index,
            row,
            effectiveDateTime=instant(row.date),
            valueQuantity=quantity,
            **facts,
        )
    return resources


def write_fhir(folder, resources):
    """The kinds are mixed in two files, whose names say nothing."""
    folder.mkdir(exist_ok=True)
    lines = [json.dumps(resource) + "\n" for resource in resources]
    (folder / "1.ndjson").write_text("".join(lines[::2]))
    (folder / "2.NDJSON.gz").write_bytes(gzip.compress("".join(lines[1::2]).encode()))
    return folder


ADMISSIONS = {
    "events": {
        "admission": {"type": "encounter", "kinds": ["inpatient"]},
        "discharge": {"type": "encounter", "kinds": ["inpatient"], "at": "end"},
        "death": {"type": "death"},
        "diabetes": {"type": "diagnosis", "icd9": ["250"], "icd10": ["E08-E13"]},
        "failure": {"type": "diagnosis", "icd9": ["428"], "icd10": ["I50"], "kinds": ["inpatient"]},
        "cancer": {"type": "diagnosis", "icd9": ["140-208"]},
        "high": {"type": "lab", "loinc": ["2160-0"], "at_least": {"mg/dL": 4}},
        "low": {"type": "lab", "loinc": ["2160-0"], "below": {"mg/dL": 0.5}},
    },
    "entry": {"any": {"admitted": {"events": ["admission"]}}},
    "index": {"hours": 36},
    "outcome": {
        "events": ["death"],
        "since": "entry",
        "horizon_days": 7,
        "settled_by": ["discharge"],
    },
    "features": {
        "age": {"type": "age"},
        "before": {"type": "history", "events": ["diabetes", "failure"], "until": "entry"},
        **{
            name: {"type": "history", "events": [name]}
            for name in ("diabetes", "failure", "cancer", "high", "low")
        },
        "creatinine": {
            "type": "lab",
            "loinc": ["2160-0"],
            "units": {"mg/dL": 1, "umol/L": 0.0113},
            "range": [0, 30],
            "lookback_days": 1.5,
        },
        "platelets": {"type": "lab", "loinc": ["777-3"], "units": {"/uL": 1}, "range": [0, 2e6]},
    },
}


def admissions(folder, mapping=None, **changes):
    """The cohort of ADMISSIONS, each patient's exclusion, and the counts."""
    cohort = synthetic.parse(declared() | {"cohort": ADMISSIONS | changes}).cohort
    built_cohort = build(cohort, folder, mapping=read_mapping(mapping))
    table, trace = (
        arrow_table.to_pandas().set_index("patient_id")
        for arrow_table in (built_cohort.table, built_cohort.trace)
    )
    return table, trace.excluded_by.dropna().to_dict(), built_cohort.counts


def admitted(*names, **options):
    """Each is in hospital from noon on day 0 to noon on day 10."""
    records = Records()
    for name in names:
        records.patient(name, visits=0, **options).visit(0.5, "inpatient", 10)
    return records
