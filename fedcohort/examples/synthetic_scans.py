"""Generates synthetic heads and a synthetic clinic table. No number here is from a person.

A hidden atrophy widens the ventricles and thins the cortex. The outcome follows from it and from
a memory score, so that neither party can do as well alone.
"""

from pathlib import Path

import nibabel
import numpy as np
import pandas as pd

from fedcohort_core.arrays import Array

_SHAPE = 40, 48, 32
_MILLIMETRES = 4.0


def write(folder: Path, patients: int = 240, seed: int = 0) -> None:
    """Write clinic.csv, imaging.csv and scans/. Each party has a tenth that the other lacks."""
    rng = np.random.default_rng(seed)
    subjects = [f"S{number:04}" for number in range(patients)]
    atrophy, memory = rng.normal(size=(2, patients))
    severity = 1.5 * atrophy - 1.2 * memory + rng.logistic(size=patients) / 2
    groups = np.array(["Healthy", "Impaired", "Demented"])
    clinic = pd.DataFrame(
        {
            "subject": subjects,
            "age": np.clip(76 + 2 * atrophy + rng.normal(0, 6, patients), 55, 99).round(),
            "sex": rng.choice(["F", "M"], patients),
            "memory_score": np.clip(24 + 2.5 * memory, 0, 30).round(),
            "group": groups[np.digitize(severity, [-0.6, 1])],
        }
    )
    (folder / "scans").mkdir(parents=True)
    tenth = patients // 10
    affine = np.diag([_MILLIMETRES, _MILLIMETRES, _MILLIMETRES, 1])
    imaging = []
    for patient in range(tenth, patients):
        for scan in range(rng.integers(1, 3)):
            file = f"scans/{subjects[patient]}-{scan + 1}.nii.gz"
            nibabel.save(nibabel.Nifti1Image(_head(atrophy[patient], rng), affine), folder / file)
            imaging.append({"subject": subjects[patient], "t1": file})
    clinic[:-tenth].to_csv(folder / "clinic.csv", index=False)
    pd.DataFrame(imaging).to_csv(folder / "imaging.csv", index=False)


def _head(atrophy: float, rng: np.random.Generator) -> Array:
    """Draw a noisy volume of a skull around a brain with two ventricles."""
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, size) for size in _SHAPE), indexing="ij")
    x = x + rng.normal(0, 0.01)
    y = y + rng.normal(0, 0.01)
    radius = np.sqrt(x**2 + y**2 + z**2 / 2)
    from_ventricle = np.sqrt(((np.abs(x) - 0.15) / 0.12) ** 2 + (y / 0.35) ** 2 + (z - 0.2) ** 2)
    ventricles = _inside(from_ventricle / 4 - 0.25 - atrophy / 20)
    brain = _inside(radius - 0.78 + 0.025 * atrophy) * (1 - ventricles)
    skull = _inside(np.abs(radius - 0.9) - 0.04)
    brightness: Array = 150 * brain + 220 * skull + rng.normal(8, 5, _SHAPE)
    return brightness.clip(0, 255).astype(np.uint8)


def _inside(distance: Array) -> Array:
    """Step softly from 1 to 0 where the signed distance from a surface passes zero."""
    return np.asarray(1 / (1 + np.exp(40 * distance)))
