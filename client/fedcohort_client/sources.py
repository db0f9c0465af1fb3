"""A site's rows, from a table or from a folder of raw records."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedcohort_client.tables import Source, read_table
from fedcohort_client.tables.conversion import Converter
from fedcohort_client.tables.mapping import NO_MAPPING, SiteMapping
from fedcohort_client.tables.table import Table
from fedcohort_client.tables.zipped import holds_one_table, only_table
from fedcohort_client.vertical.party_rows import read_party
from fedcohort_core.arrays import Array
from fedcohort_core.errors import InputError
from fedcohort_core.site.rows import Rows
from fedcohort_core.study.study import Study
from fedcohort_strategies.designs.vertical.study import VerticalStudy


def read_rows(
    study: Study,
    source: Source,
    name: str = "data",
    *,
    site: str = "",
    mapping: SiteMapping = NO_MAPPING,
) -> Rows:
    """One site's rows. site: its name, which in a vertical study says what columns it has."""
    if isinstance(study, VerticalStudy):
        return read_party(study, study.party(site), source, name, mapping)
    mapping.require_known(study.columns)
    if _is_records(source):
        (rows,) = _from_records(study, source, None, mapping).values()
        return rows
    converter = Converter(study, read_table(source, study.columns, name=name, mapping=mapping))
    rows = converter.rows()
    converter.finish()
    rows = _analysed(study, rows, source if isinstance(source, Path) else name)
    return replace(rows, counts=converter.counts)


def read_sites(
    study: Study, source: Source, column: str, mapping: SiteMapping = NO_MAPPING
) -> dict[str, Rows]:
    """The rows by the site that `column` names; in raw records, a column of the patients' table."""
    if _is_records(source):
        return _from_records(study, source, column, mapping)
    mapping.require_known(columns := list(dict.fromkeys([*study.columns, column])))
    converter = Converter(study, read_table(source, columns, mapping=mapping))
    names, site = converter.sites(column)
    rows = converter.rows(site)
    converter.finish()
    parts = zip(names, _parts(site, len(names)), strict=True)
    return {name: _analysed(study, rows.take(part), f"Site {name}") for name, part in parts}


def version(source: Path) -> object:
    """Changes whenever the file does, or any file of the folder."""
    paths = sorted([*source.glob("*"), *source.glob("hosp/*")]) if source.is_dir() else [source]
    endings = ".csv", ".tsv", ".ndjson", ".jsonl", ".gz", ".parquet", ".zip"
    tables = (path for path in paths if path == source or path.suffix.lower() in endings)
    return tuple(
        (status.st_mtime_ns, status.st_size, status.st_ino) for status in map(Path.stat, tables)
    )


def _is_records(source: Source) -> bool:
    if not isinstance(source, Path):
        return False
    return source.is_dir() or (source.suffix.lower() == ".zip" and not holds_one_table(source))


def _from_records(
    study: Study, folder: Any, column: str | None, mapping: SiteMapping
) -> dict[str, Rows]:
    # Imported here so that a study of tables needs no DuckDB.
    from fedcohort_client.cohort.build import attrition, build

    if study.cohort is None:
        if folder.is_file():
            only_table(folder)
        raise InputError(f"{folder} is not a table, and the study has no [cohort] for records.")
    built = build(study.cohort, folder, column, mapping)
    if built.lacking:
        raise InputError(f"{folder}: {' '.join(built.lacking)}")
    names, site = [""], np.zeros(len(built.trace), dtype=int)
    if column:
        everyone = Table(str(folder), {column: built.trace["site"]}, np.arange(len(site)) + 1, [])
        converter = Converter(study, everyone)
        names, site = converter.sites(column)
        converter.raise_problems()
    own = dict(zip(built.table.column_names, built.table.columns, strict=True))
    absent = [f'The cohort has no column "{name}".' for name in study.columns if name not in own]
    converter = Converter(
        study, Table(f"The cohort of {folder}", own, np.arange(len(built.table)) + 1, absent)
    )
    rows = converter.rows(allow_empty=study.cohort.min_cases > 0)
    converter.raise_problems()
    # Each row is a patient, even where two identifiers differ only in letter case.
    rows = replace(rows, patient=np.arange(len(rows)))
    kept = site[built.trace["excluded_by"].is_null().to_numpy()]
    return {
        name: replace(
            _analysed(study, rows.take(part), name or folder),
            attrition=attrition(study.cohort, built.trace.take(everybody)),
            counts=built.counts | converter.counts,
        )
        for name, part, everybody in zip(
            names, _parts(kept, len(names)), _parts(site, len(names)), strict=True
        )
    }


def _parts(site: Array, sites: int) -> list[Array]:
    """Each site's row numbers."""
    return np.split(
        np.argsort(site, kind="stable"), np.cumsum(np.bincount(site, minlength=sites))[:-1]
    )


def _analysed(study: Study, rows: Rows, source: object) -> Rows:
    if not study.drops_rows or not len(rows):
        return rows
    usable = rows.usable(complete=study.preprocessing.incomplete_rows == "drop")
    if not usable.any():
        gaps = np.append(np.isnan(rows.values).sum(axis=0), np.sum(rows.outcome < 0) + 0.5)
        raise InputError(
            f"{source} has no complete row, and the study drops the others. The column missing "
            f'most often is "{[*study.features, study.outcome.column][gaps.argmax()]}".'
        )
    return replace(
        rows.take(usable), excluded=int(np.sum(~usable)), position=np.flatnonzero(usable)
    )
