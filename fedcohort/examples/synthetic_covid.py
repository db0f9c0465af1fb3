"""Generates synthetic admissions with COVID-19. No row is a real patient.

The five sites have the sizes, deaths and median ages of Table 1 in Vaid et al., JMIR Medical
Informatics 2021;9(1):e24207. Everything else is made up: a hidden severity moves the vital signs
and laboratory values, and with age and a few conditions decides who dies.
"""

import numpy as np
import pandas as pd

# Rows, deaths within 7 days, median age.
SITES = {
    "Synthetic A": (611, 148, 72.5),
    "Synthetic B": (1644, 118, 63.3),
    "Synthetic C": (749, 93, 69.8),
    "Synthetic D": (540, 124, 68.1),
    "Synthetic E": (485, 27, 66.3),
}
# Prevalence, and effect on the log-odds of death.
CONDITIONS = {
    "myocardial_infarction": (0.015, 0.3),
    "ards": (0.01, 0.6),
    "thromboembolism": (0.006, 0),
    "asthma": (0.05, 0),
    "atrial_fibrillation": (0.06, 0.2),
    "cancer": (0.08, 0.3),
    "kidney_disease": (0.11, 0.4),
    "copd": (0.04, 0.3),
    "viral_hepatitis": (0.01, 0),
    "coronary_disease": (0.11, 0.2),
    "diabetes": (0.21, 0.2),
    "heart_failure": (0.07, 0.3),
    "hiv": (0.016, 0),
    "hypertension": (0.31, 0),
    "brain_haemorrhage": (0.003, 0),
    "liver_disease": (0.02, 0.2),
    "obesity": (0.08, 0.2),
    "sleep_apnoea": (0.02, 0),
    "stroke": (0.01, 0.2),
}
# Median, standard deviation of the logarithm, correlation with severity, share missing.
MEASUREMENTS = {
    "heart_rate": (88, 0.18, 0.3, 0.01),
    "respiratory_rate": (20, 0.2, 0.5, 0.01),
    "systolic_pressure": (128, 0.15, -0.15, 0.01),
    "diastolic_pressure": (72, 0.16, -0.2, 0.01),
    "temperature": (37.3, 0.02, 0.1, 0.02),
    "oxygen_saturation": (94, 0.035, -0.5, 0.02),
    "albumin": (3.1, 0.16, -0.35, 0.1),
    "alt": (32, 0.7, 0.1, 0.12),
    "anion_gap": (12, 0.25, 0.4, 0.05),
    "ast": (43, 0.65, 0.3, 0.12),
    "bilirubin": (0.6, 0.5, 0.1, 0.12),
    "calcium": (8.3, 0.07, -0.2, 0.05),
    "chloride": (103, 0.05, 0.1, 0.05),
    "creatinine": (1.0, 0.6, 0.35, 0.04),
    "crp": (110, 0.8, 0.45, 0.25),
    "glucose": (125, 0.4, 0.2, 0.04),
    "haemoglobin": (12.8, 0.15, 0, 0.03),
    "ldh": (420, 0.45, 0.45, 0.27),
    "lymphocytes": (1.0, 0.5, -0.3, 0.15),
    "platelets": (215, 0.38, -0.1, 0.03),
    "potassium": (4.2, 0.14, 0.15, 0.06),
    "sodium": (138, 0.035, 0.15, 0.04),
    "urea": (19, 0.7, 0.45, 0.04),
    "white_cells": (7.6, 0.45, 0.3, 0.03),
    "d_dimer": (1.5, 0.9, 0.35, 0.4),
    "troponin": (0.03, 1.1, 0.35, 0.45),
}


def generate(seed: int = 0) -> pd.DataFrame:
    """Generate one table of all five sites' admissions, with a row for each patient."""
    rng = np.random.default_rng(seed)
    sites = [_site(rng, name, *facts) for name, facts in SITES.items()]
    return pd.concat(sites, ignore_index=True)


def _site(
    rng: np.random.Generator, name: str, rows: int, deaths: int, median_age: float
) -> pd.DataFrame:
    severity = rng.normal(size=rows)
    ages = rng.normal(median_age, 15, rows).clip(18, 104).round()
    races = ["White", "Black", "Asian", "Other", "Unknown"]
    ethnicities = ["Non-Hispanic", "Hispanic", "Unknown"]
    columns = {
        "hospital": np.full(rows, name),
        "age": ages,
        "sex": rng.choice(["Female", "Male"], rows, p=[0.43, 0.57]),
        "race": rng.choice(races, rows, p=rng.dirichlet([10, 11, 2, 14, 2])),
        "ethnicity": rng.choice(ethnicities, rows, p=rng.dirichlet([24, 10, 6])),
    }
    danger = 1.1 * severity + 0.045 * ages + 0.25 * (columns["sex"] == "Male")
    danger += 0.3 * severity * (ages > 75) + rng.logistic(size=rows)
    for condition, (prevalence, effect) in CONDITIONS.items():
        columns[condition] = (rng.random(rows) < prevalence * ages / 67).astype(int)
        danger += effect * columns[condition]
    for test, (median, spread, correlation, share_missing) in MEASUREMENTS.items():
        noise = np.sqrt(1 - correlation**2) * rng.normal(size=rows)
        site_shift = rng.normal(0, 0.1)
        z_score = correlation * severity + noise + site_shift
        values = median * np.exp(spread * z_score.clip(-4, 4))
        if test == "oxygen_saturation":
            values = values.clip(max=100)
        decimals = 2 - int(np.floor(np.log10(median)))
        columns[test] = np.where(rng.random(rows) < share_missing, np.nan, values.round(decimals))
    least_fatal_danger = np.sort(danger)[-deaths]
    columns["died_7d"] = (danger >= least_fatal_danger).astype(int)
    return pd.DataFrame(columns)
