"""Synthetic raw records of people with diabetes, in the plain layout. No row is a real patient.

Sites differ in size and in how often complications occur. Each complication has three planted risk
factors, which are diagnosed in the first five years; all other diagnoses are noise.
"""

from pathlib import Path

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
_YEAR = 365
_DAY = np.timedelta64(1, "D")


def write(
    folder: Path, patients: int = 100_000, sites: int = 30, signal: float = 1.0, seed: int = 0
) -> None:
    """Parquet files; `patients.parquet` names each one's site under "hospital"."""
    rng, everyone = np.random.default_rng(seed), np.arange(patients)
    sizes = rng.lognormal(0, 0.7, sites)
    site = rng.choice(sites, patients, p=sizes / sizes.sum())
    onset = np.datetime64("2001-01-01") + rng.integers(0, 8 * _YEAR, patients) * _DAY
    followed = rng.integers(3 * _YEAR, 13 * _YEAR, patients)

    visitor = everyone.repeat(rng.poisson(6 + 3.4 * followed / _YEAR))
    day = (rng.random(len(visitor)) * followed[visitor]).astype(int)
    kinds = pd.Categorical.from_codes(
        rng.choice(3, len(day), p=[0.88, 0.06, 0.06]),
        pd.Index(["outpatient", "inpatient", "emergency"]),
    )
    dates = onset[visitor] + day * _DAY

    factors = list(dict.fromkeys(code for own in PLANTED.values() for code in own))
    codes = [_DIABETES, *NOISE, *factors, *COMPLICATIONS.values()]
    chronic = rng.integers(1, 1 + len(NOISE), (patients, 4))[visitor, rng.integers(0, 4, len(day))]
    rows = [(visitor, day, np.where(rng.random(len(day)) < 0.4, 0, chronic), np.arange(len(day)))]
    has = {factor: rng.random(patients) < 0.25 for factor in factors}

    def diagnose(who: Array, days: Array, code: tuple[str, str]) -> None:
        rows.append(
            (
                everyone[who],
                days[who],
                np.full(who.sum(), codes.index(code)),
                np.full(who.sum(), -1),
            )
        )

    for factor in factors:
        diagnose(has[factor], rng.integers(0, np.minimum(followed, 5 * _YEAR)), factor)
    for complication, code in COMPLICATIONS.items():
        logit = rng.normal(-2.1, 0.3, sites)[site] + signal * sum(
            has[f] - 0.25 for f in PLANTED[complication]
        )
        when = rng.integers(4 * _YEAR + 180, 8 * _YEAR, patients)
        diagnose((logit + rng.logistic(size=patients) > 0) & (when < followed), when, code)
    patient, days, which, encounter = map(np.concatenate, zip(*rows, strict=True))
    diagnosed = onset[patient] + days * _DAY
    newer = (diagnosed >= np.datetime64("2015-10-01")).astype(int)
    spelt = pd.Index([own for pair in codes for own in pair])

    tested = everyone[rng.random(patients) < 0.9].repeat(2)
    tables = {
        "patients": {
            "patient_id": everyone,
            "birth_date": onset - rng.integers(15 * _YEAR, 80 * _YEAR, patients) * _DAY,
            "sex": rng.choice(["F", "M"], patients),
            "death_date": pd.array([None] * patients, "string"),
            "hospital": np.array([f"Synthetic {number + 1:02}" for number in range(sites)])[site],
        },
        "encounters": {
            "encounter_id": np.arange(len(day)),
            "patient_id": visitor,
            "start": dates,
            "end": dates,
            "kind": kinds,
        },
        "diagnoses": {
            "patient_id": patient,
            "encounter_id": pd.Series(encounter, dtype="Int64").mask(encounter < 0),
            "date": diagnosed,
            "system": pd.Categorical.from_codes(newer, pd.Index(["icd9", "icd10"])),
            "code": pd.Categorical.from_codes(2 * which + newer, spelt),
            "primary": (encounter >= 0).astype(int),
        },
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
