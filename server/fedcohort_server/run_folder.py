"""A run's folder. results.json is written last, and marks the run as finished."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedcohort_core import files
from fedcohort_core.errors import InputError
from fedcohort_core.results.results import Results
from fedcohort_core.study.study import Study
from fedcohort_server import page
from fedcohort_server.conduct import Findings
from fedcohort_server.earlier_results import migrated
from fedcohort_strategies.studies import read_study

RESULTS = "results.json"
STUDY = "study.toml"
REPORT = "report.html"
MODELS = "models"
_LOCK = ".lock"


def is_finished(out: Path) -> bool:
    """Whether the folder holds a finished run."""
    return (out / RESULTS).exists()


def refuse_if_finished(out: Path) -> None:
    """Raise InputError rather than overwrite a finished run."""
    if is_finished(out):
        raise InputError(f"{out} holds a finished run, which is never overwritten. Choose another.")


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Make the folder, and keep any other run out of it."""
    lock = FileLock(out / _LOCK, timeout=0)
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing to {out}.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}.") from None
    try:
        yield
    finally:
        (out / _LOCK).unlink(missing_ok=True)
        lock.release()


def refuse_foreign_study(out: Path, study_text: str) -> None:
    """Raise InputError rather than overwrite a different study file."""
    if (out / STUDY).exists() and (out / STUDY).read_text("utf-8-sig") != study_text:
        raise InputError(f"{out} already has a different {STUDY}. Choose another folder.")


def publish(out: Path, study: Study, study_text: str, findings: Findings) -> None:
    """Write a run's study, models, report and results."""
    files.write(out / STUDY, study_text)
    for name, model in findings.models(study).items():
        model.save(out / MODELS / name)
    if findings.results.models:
        write_report(out, study, findings.results)
    files.write_json(out / RESULTS, findings.results.to_json())


def write_report(out: Path, study: Study, results: Results) -> None:
    """Write the page, its tables and its figures."""
    for name, content in page.render(study, results, out.resolve().name).items():
        (out / name).parent.mkdir(exist_ok=True)
        files.write(out / name, content)


def read(out: Path) -> tuple[Study, Results]:
    """Read a finished run's study, and its results in the current format."""
    if not is_finished(out):
        raise InputError(f"{out} is not a finished run: it has no {RESULTS}.")
    study = read_study(out / STUDY)
    try:
        return study, migrated(json.loads((out / RESULTS).read_bytes()), study)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{out / RESULTS} cannot be read: {error}.") from None
