"""SAS, SPSS and Stata files, with the names that they give their codes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pyreadstat

from fedcohort_client.tables import typed
from fedcohort_client.tables.table import Table, Wanted
from fedcohort_core.errors import InputError

_READERS: dict[str, Any] = {
    ".sas7bdat": pyreadstat.read_sas7bdat,
    ".xpt": pyreadstat.read_xport,
    ".sav": pyreadstat.read_sav,
    ".zsav": pyreadstat.read_sav,
    ".dta": pyreadstat.read_dta,
}


def read(path: Path, wanted: Wanted) -> Table:
    reader, mapping = _READERS[path.suffix.lower()], wanted.mapping
    encoding = mapping.encoding if "encoding" in mapping.model_fields_set else None
    try:
        _, facts = reader(path, metadataonly=True, encoding=encoding)
        wanted.require_within_limits(facts.number_rows or 0, facts.number_columns)
        frame, facts = reader(path, encoding=encoding)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise InputError(
            f"{wanted.name} cannot be read: {error}. If it is the text, a mapping can give its encoding."
        ) from None
    singles = (name for name, kind in facts.readstat_variable_types.items() if kind == "float")
    frame = frame.astype({name: "float32" for name in singles if frame[name].dtype.kind == "f"})
    found, absent = wanted.locate(header := list(frame.columns))
    columns = {name: typed.from_series(frame.iloc[:, at]) for name, at in found.items()}
    blank = typed.blank_rows((typed.from_series(frame[name]) for name in header), len(frame))
    labels = {name: facts.variable_value_labels.get(header[at], {}) for name, at in found.items()}
    return replace(typed.without(blank, columns, wanted, absent), labels=labels)
