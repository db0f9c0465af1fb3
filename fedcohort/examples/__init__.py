"""The studies and data that come with fedcohort."""

import itertools
import shutil
from importlib import import_module
from pathlib import Path
from typing import Any

from fedcohort_core import files
from fedcohort_core.errors import InputError
from fedcohort_strategies.studies import study_from_toml

_HERE = Path(__file__).parent
HEART_STUDY = _HERE / "heart-disease.toml"
HEART_DATA = _HERE / "heart-disease.csv"
EXAMPLES = (
    "heart-disease",
    "heart-methods",
    "heart-methods-cleveland",
    "covid-synthetic",
    "covid-synthetic-private",
    "diabetes-synthetic",
    "scans-synthetic",
    "oasis-2",
)


def write(name: str, folder: Path) -> tuple[list[Path], list[str]]:
    """Put an example in `folder`. Returns its studies, and the options that name its data."""
    if name not in EXAMPLES:
        raise InputError(f'There is no example "{name}". There are {", ".join(EXAMPLES)}.')
    text = (_HERE / f"{name.removesuffix('-cleveland')}.toml").read_text("utf-8")
    stems = ("eye", "kidney", "nerve") if name.startswith("diabetes") else ("study",)
    studies = {
        folder / f"{stem}.toml": text.replace("diabetes-kidney", f"diabetes-{stem}")
        for stem in stems
    }
    data_paths = (
        folder / file for file in ("data.csv", "records", "clinic.csv", "imaging.csv", "scans")
    )
    for path in (*studies, *data_paths):
        files.refuse_existing(path)
    if name == "scans-synthetic":
        study_from_toml(text, name).require_extra()
    for path, study_text in studies.items():
        files.create(path, study_text)
    return list(studies), _write_data(name, folder)


def _write_data(name: str, folder: Path) -> list[str]:
    """Write an example's data, unless it must be fetched. Returns the options that name it."""

    def generator(module: str) -> Any:
        return import_module(f"{__name__}.{module}")

    data = folder / "data.csv"
    if name == "oasis-2":
        return ["--site=clinic=oasis_longitudinal_demographics.xlsx", "--site=imaging=OAS2_RAW"]
    if name == "scans-synthetic":
        generator("synthetic_scans").write(folder)
        return [f"--site={party}={folder / party}.csv" for party in ("clinic", "imaging")]
    if name == "diabetes-synthetic":
        data = folder / "records"
        generator("synthetic_records").write(data)
    elif name in ("heart-disease", "heart-methods"):
        shutil.copyfile(HEART_DATA, data)
    else:
        module = "dealt_cleveland" if name.startswith("heart") else "synthetic_covid"
        generator(module).generate().to_csv(data, index=False)
    return ["--data", str(data), "--site-column", "hospital"]


def unused(folder: Path) -> Path:
    """Find the first of `folder`, folder-2, folder-3 and so on that doesn't exist."""
    others = (folder.with_name(f"{folder.name}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([folder], others) if not path.exists())
