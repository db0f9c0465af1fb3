"""Generates raw records of people with diabetes, in the plain layout. No row is a real patient.

Sites differ in size and in how often complications occur. Each complication has three planted risk
factors, which are diagnosed in the first five years; all other diagnoses are noise.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedcohort_core.arrays import Array

# Each condition's ICD-9-CM and ICD-10-CM code.
PLANTED = {
    "eye": [("365.11", "H40.11X0"), ("401.9", "I10"), ("272.4", "E78.5")],
    "kidney": [("401.9", "I10"), ("428.0", "I50.9"), ("274.9", "M10.9")],
    "nerve": [("443.9", "I73.9"), ("303.90", "F10.20"), ("724.2", "M54.5")],
}
COMPLICATIONS = {
    "eye": ("250.50", "E11.319"),
    "kidney": ("250.40", "E11.21"),
    "nerve": ("250.60", "E11.40"),
}
NOISE = [
    *[("493.90", "J45.909"), ("530.81", "K21.9"), ("244.9", "E03.9"), ("311", "F32.9")],
    *[("465.9", "J06.9"), ("599.0", "N39.0"), ("715.90", "M19.90"), ("784.0", "R51")],
    *[("285.9", "D64.9"), ("427.31", "I48.91"), ("496", "J44.9"), ("692.9", "L25.9")],
    *[("V70.0", "Z00.00"), ("E885.9", "W01.0XXA"), ("786.50", "R07.9"), ("733.00", "M81.0")],
]
_DIABETES = "250.00", "E11.9"
_RISK_FACTORS = list(dict.fromkeys(factor for factors in PLANTED.values() for factor in factors))
_CONDITIONS = [_DIABETES, *NOISE, *_RISK_FACTORS, *COMPLICATIONS.values()]
_VISIT_KINDS = ["outpatient", "inpatient", "emergency"]
_NO_VISIT = -1
_YEAR = 365
_DAY = np.timedelta64(1, "D")


class _Visits(NamedTuple):
    """All patients' visits. Each field is [visit].

    day: counted from the onset of diabetes. kind: a place in _VISIT_KINDS.
    """

    patient: Array
    day: Array
    kind: Array


class _Diagnoses(NamedTuple):
    """Some diagnoses. Each field is [diagnosis], and `condition` is a place in _CONDITIONS."""

    patient: Array
    day: Array
    condition: Array
    visit: Array


def write(
    folder: Path, patients: int = 100_000, sites: int = 30, signal: float = 1.0, seed: int = 0
) -> None:
    """Write the records as Parquet files. `patients.parquet` has each one's site as "hospital".

    signal: what each risk factor adds to the log-odds of its complication.
    """
    rng = np.random.default_rng(seed)
    site_sizes = rng.lognormal(0, 0.7, sites)
    site = rng.choice(sites, patients, p=site_sizes / site_sizes.sum())
    onset = np.datetime64("2001-01-01") + rng.integers(0, 8 * _YEAR, patients) * _DAY
    days_followed = rng.integers(3 * _YEAR, 13 * _YEAR, patients)
    visits = _visits(rng, days_followed)
    diagnoses = [
        _routine_diagnoses(rng, visits, patients),
        *_planted_diagnoses(rng, site, sites, days_followed, signal),
    ]
    tested = np.flatnonzero(rng.random(patients) < 0.9).repeat(2)
    visit_dates = onset[visits.patient] + visits.day * _DAY
    tables: dict[str, dict[str, Any]] = {
        "patients": {
            "patient_id": np.arange(patients),
            "birth_date": onset - rng.integers(15 * _YEAR, 80 * _YEAR, patients) * _DAY,
            "sex": rng.choice(["F", "M"], patients),
            "death_date": pd.array([None] * patients, "string"),
            "hospital": np.array([f"Synthetic {number + 1:02}" for number in range(sites)])[site],
        },
        "encounters": {
            "encounter_id": np.arange(len(visit_dates)),
            "patient_id": visits.patient,
            "start": visit_dates,
            "end": visit_dates,
            "kind": pd.Categorical.from_codes(visits.kind, pd.Index(_VISIT_KINDS)),
        },
        "diagnoses": _diagnosis_columns(diagnoses, onset),
        "labs": {
            "patient_id": tested,
            "date": onset[tested] - np.resize([90, 0], len(tested)) * _DAY,
            "loinc": "4548-4",
            "value": rng.normal(7.8, 0.8, len(tested)).round(1),
            "unit": "%",
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, columns in tables.items():
        pd.DataFrame(columns).to_parquet(folder / f"{name}.parquet", index=False)


def _visits(rng: np.random.Generator, days_followed: Array) -> _Visits:
    visit_counts = rng.poisson(6 + 3.4 * days_followed / _YEAR)
    patient = np.arange(len(days_followed)).repeat(visit_counts)
    day = (rng.random(len(patient)) * days_followed[patient]).astype(int)
    kind = rng.choice(len(_VISIT_KINDS), len(day), p=[0.88, 0.06, 0.06])
    return _Visits(patient, day, kind)


def _routine_diagnoses(rng: np.random.Generator, visits: _Visits, patients: int) -> _Diagnoses:
    """Give each visit a diagnosis of diabetes, or of one of the patient's four other conditions."""
    count = len(visits.day)
    conditions_of_patient = rng.integers(1, 1 + len(NOISE), (patients, 4))
    other_condition = conditions_of_patient[visits.patient, rng.integers(0, 4, count)]
    is_for_diabetes = rng.random(count) < 0.4
    condition = np.where(is_for_diabetes, _CONDITIONS.index(_DIABETES), other_condition)
    return _Diagnoses(visits.patient, visits.day, condition, np.arange(count))


def _planted_diagnoses(
    rng: np.random.Generator, site: Array, sites: int, days_followed: Array, signal: float
) -> list[_Diagnoses]:
    """Diagnose the risk factors, and later the complications that they make more likely."""
    patients = len(site)
    has_factor = {factor: rng.random(patients) < 0.25 for factor in _RISK_FACTORS}
    diagnoses = []
    for factor in _RISK_FACTORS:
        day = rng.integers(0, np.minimum(days_followed, 5 * _YEAR))
        diagnoses.append(_outside_visits(has_factor[factor], day, factor))
    for complication, codes in COMPLICATIONS.items():
        excess_factors = sum(has_factor[factor] - 0.25 for factor in PLANTED[complication])
        log_odds = rng.normal(-2.1, 0.3, sites)[site] + signal * excess_factors
        day = rng.integers(4 * _YEAR + 180, 8 * _YEAR, patients)
        develops_it = log_odds + rng.logistic(size=patients) > 0
        diagnoses.append(_outside_visits(develops_it & (day < days_followed), day, codes))
    return diagnoses


def _outside_visits(is_diagnosed: Array, day: Array, codes: tuple[str, str]) -> _Diagnoses:
    """Diagnose one condition in the chosen patients, at no visit. Both arrays are [patient]."""
    patient = np.flatnonzero(is_diagnosed)
    condition = np.full(len(patient), _CONDITIONS.index(codes))
    return _Diagnoses(patient, day[patient], condition, np.full(len(patient), _NO_VISIT))


def _diagnosis_columns(diagnoses: list[_Diagnoses], onset: Array) -> dict[str, Any]:
    """Lay out the table of diagnoses, coded in ICD-10 from when the United States adopted it."""
    patient, day, condition, visit = map(np.concatenate, zip(*diagnoses, strict=True))
    date = onset[patient] + day * _DAY
    is_icd10 = (date >= np.datetime64("2015-10-01")).astype(int)
    all_codes = pd.Index([code for codes in _CONDITIONS for code in codes])
    return {
        "patient_id": patient,
        "encounter_id": pd.Series(visit, dtype="Int64").mask(visit == _NO_VISIT),
        "date": date,
        "system": pd.Categorical.from_codes(is_icd10, pd.Index(["icd9", "icd10"])),
        "code": pd.Categorical.from_codes(2 * condition + is_icd10, all_codes),
        "primary": (visit != _NO_VISIT).astype(int),
    }
