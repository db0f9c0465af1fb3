"""Declares the layouts of raw records: each one's tables, and SQL that views them all alike.

A layout makes these views of text, and may leave out any column that it has nothing for:

- patients_view: patient_id, birth, sex, site.
- deaths_view: patient_id, time, day. A row with neither is a death on an unknown date.
- periods_view: patient_id, time, ended. In such a period, all of a patient's events are recorded.
- encounters_view: encounter_id, patient_id, time, day, ended, end_day, kind, is_open.
- diagnoses_view: patient_id, encounter_id, time, day, system, code, snomed, primary.
- labs_view: patient_id, time, day, loinc, value, written, comparator, meaning, unit.

`day` is a separate field for the date, where a layout has one. `value` is the field for a number,
`written` the result as the source had it, and `meaning` the word for a coded result.
"""

from pathlib import Path
from typing import NamedTuple


class Layout(NamedTuple):
    """One way in which hospitals arrange their raw records.

    tables: each one's columns. A table or column that ends in "?" may be absent.
    sources: the table behind each view.
    """

    name: str
    tables: dict[str, str]
    sources: dict[str, str]

    @property
    def sql(self) -> str:
        """The statements that make the layout's views."""
        return Path(__file__).with_name(f"{self.name}.sql").read_text("utf-8")


PLAIN = Layout(
    "plain",
    {
        "patients": "patient_id birth_date sex death_date",
        "encounters": "encounter_id patient_id start end kind",
        "diagnoses": "patient_id encounter_id date system code primary",
        "labs": "patient_id date loinc value unit",
    },
    {
        "patients": "patients",
        "deaths": "patients",
        "encounters": "encounters",
        "diagnoses": "diagnoses",
        "labs": "labs",
    },
)
MIMIC = Layout(
    "mimic",
    {
        "patients": "subject_id gender anchor_age anchor_year dod",
        "admissions": "subject_id hadm_id admittime dischtime deathtime? hospital_expire_flag?",
        "diagnoses_icd": "subject_id hadm_id seq_num icd_code icd_version",
        "labevents": "subject_id itemid charttime value valuenum valueuom comments?",
        "lab_loinc?": "itemid loinc",
    },
    {
        "patients": "patients",
        "encounters": "admissions",
        "deaths": "admissions",
        "diagnoses": "diagnoses_icd",
        "labs": "labevents",
    },
)
OMOP = Layout(
    "omop",
    {
        "person": "person_id gender_concept_id year_of_birth month_of_birth? day_of_birth?",
        "visit_occurrence": (
            "visit_occurrence_id person_id visit_concept_id visit_start_date visit_end_date "
            "visit_start_datetime? visit_end_datetime? visit_type_concept_id?"
        ),
        "condition_occurrence": (
            "person_id condition_concept_id condition_start_date condition_start_datetime? "
            "condition_type_concept_id? condition_status_concept_id? visit_occurrence_id "
            "condition_source_value condition_source_concept_id?"
        ),
        "measurement": (
            "person_id measurement_concept_id measurement_date measurement_datetime? "
            "measurement_time? operator_concept_id? value_as_number value_as_concept_id? "
            "unit_concept_id? measurement_source_value? measurement_source_concept_id? "
            "unit_source_value? value_source_value?"
        ),
        "death?": "person_id death_date death_datetime?",
        "observation_period?": (
            "person_id observation_period_start_date observation_period_end_date"
        ),
        "concept?": "concept_id vocabulary_id concept_code",
        "concept_relationship?": "concept_id_1 concept_id_2 relationship_id invalid_reason?",
        "concept_ancestor?": "ancestor_concept_id descendant_concept_id",
    },
    {
        "patients": "person",
        "deaths": "death",
        "periods": "observation_period",
        "encounters": "visit_occurrence",
        "diagnoses": "condition_occurrence",
        "labs": "measurement",
    },
)
TABULAR = PLAIN, MIMIC, OMOP
FHIR = Layout(
    "fhir",
    {},
    {
        "patients": "Patient",
        "deaths": "Patient",
        "encounters": "Encounter",
        "diagnoses": "Condition",
        "labs": "Observation",
    },
)
