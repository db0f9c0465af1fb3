"""Writing a table to the file that a user has named, in the form that its suffix says."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from fedcohort_client.output_formats import FORMATS
from fedcohort_core import files
from fedcohort_core.arrays import Array
from fedcohort_core.errors import InputError
from fedcohort_core.study.study import Study


def require_writable(out: Path, source: Path | str) -> None:
    """Refuse, before any work is done, a file that cannot be written or that is an input."""
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give a file's name, such as {out / 'table.csv'}.")
    _ending(out)
    if not (out.exists() and isinstance(source, Path)):
        return
    if source.is_file() and out.samefile(source):
        raise InputError(f"{out} is the data file. Choose another.")
    if out.resolve().parent in (source.resolve(), source.resolve() / "hosp"):
        raise InputError(f"{out} exists among the records, and may be one of them. Choose another.")


def risk_table(study: Study, identifiers: Any, risks: Array) -> Any:
    """Make an Arrow table of the risks, after the patients' identifiers if there are any.

    identifiers: an Arrow array, or None. risks: [row, output], where NaN becomes an empty cell.
    """
    names = study.outcome.prediction_names
    columns = [pa.array(output_risks, from_pandas=True) for output_risks in risks.T]
    if identifiers is None:
        return pa.table(columns, names)
    return pa.table([identifiers, *columns], [study.id, *names])


def write_table(out: Path, table: Any) -> None:
    """Write an Arrow table in the form that the file's suffix says, or as CSV if it has none."""
    content = FORMATS[_ending(out)](table)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        files.write(out, content)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from None


def _ending(out: Path) -> str:
    """Find the key of FORMATS that a file's name ends with, or raise InputError."""
    if not out.suffix:
        return ".csv"
    for ending in FORMATS:
        if out.name.lower().endswith(ending):
            return ending
    *others, last = FORMATS
    raise InputError(
        f"{out}: a table is not written as {out.suffix}. End its name with {', '.join(others)} "
        f"or {last}."
    )
