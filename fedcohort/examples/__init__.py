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
HEART_STUDY, HEART_DATA = _HERE / "heart-disease.toml", _HERE / "heart-disease.csv"
EXAMPLES = (
    *("heart-disease", "heart-methods", "heart-methods-cleveland"),
    *("covid-synthetic", "covid-synthetic-private", "diabetes-synthetic"),
    *("scans-synthetic", "oasis-2"),
)


def write(name: str, folder: Path) -> tuple[list[Path], list[str]]:
    """Put an example in `folder`. Returns its studies, and the options that name its data."""
    if name not in EXAMPLES:
        raise InputError(f'There is no example "{name}". There are {", ".join(EXAMPLES)}.')
    text = (_HERE / f"{name.removesuffix('-cleveland')}.toml").read_text("utf-8")
    outcomes = ("eye", "kidney", "nerve") if name.startswith("diabetes") else ("study",)
    studies = {
        folder / f"{own}.toml": text.replace("diabetes-kidney", f"diabetes-{own}")
        for own in outcomes
    }
    data = (folder / own for own in ("data.csv", "records", "clinic.csv", "imaging.csv", "scans"))
    for path in (*studies, *data):
        files.refuse_existing(path)
    if name == "scans-synthetic":
        study_from_toml(text, name).require_extra()
    for path, own in studies.items():
        files.create(path, own)
    return list(studies), _write_data(name, folder)


def _write_data(name: str, folder: Path) -> list[str]:
    def generator(module: str) -> Any:
        return import_module(f"{__name__}.{module}")

    data = folder / "data.csv"
    if name == "oasis-2":
        return ["--site=clinic=oasis_longitudinal_demographics.xlsx", "--site=imaging=OAS2_RAW"]
    if name == "scans-synthetic":
        generator("synthetic_scans").write(folder)
        return [f"--site={party}={folder / party}.csv" for party in ("clinic", "imaging")]
    if name == "diabetes-synthetic":
        generator("synthetic_records").write(data := folder / "records")
    elif name in ("heart-disease", "heart-methods"):
        shutil.copyfile(HEART_DATA, data)
    else:
        module = "dealt_cleveland" if name.startswith("heart") else "synthetic_covid"
        generator(module).generate().to_csv(data, index=False)
    return ["--data", str(data), "--site-column", "hospital"]


def unused(folder: Path) -> Path:
    """`folder`, or the first of folder-2, folder-3, ... that doesn't exist."""
    others = (folder.with_name(f"{folder.name}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([folder], others) if not path.exists())
