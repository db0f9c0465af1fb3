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
    """Read one site's rows.

    name: what errors call a source that isn't a file.
    site: the site's name, which in a vertical study says what columns it has.
    """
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
    """Read several sites' rows from one source, by the site that `column` names.

    In raw records, `column` is a column of the patients' table.
    """
    if _is_records(source):
        return _from_records(study, source, column, mapping)
    columns = list(dict.fromkeys([*study.columns, column]))
    mapping.require_known(columns)
    converter = Converter(study, read_table(source, columns, mapping=mapping))
    names, site_of_row = converter.sites(column)
    rows = converter.rows(site_of_row)
    converter.finish()
    by_site = zip(names, _rows_by_site(site_of_row, len(names)), strict=True)
    return {
        name: _analysed(study, rows.take(site_rows), f"Site {name}") for name, site_rows in by_site
    }


def version(source: Path) -> object:
    """A value that changes whenever the file does, or any table in the folder."""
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
    """Build the study's cohort from raw records, and divide it among the sites of `column`.

    Without a column there is one site, whose name is empty.
    """
    # Imported here so that a study of tables needs no DuckDB.
    from fedcohort_client.cohort.build import attrition, build

    if study.cohort is None:
        if folder.is_file():
            only_table(folder)
        raise InputError(f"{folder} is not a table, and the study has no [cohort] for records.")
    built = build(study.cohort, folder, column, mapping)
    if built.lacking:
        raise InputError(f"{folder}: {' '.join(built.lacking)}")
    names = [""]
    site_of_patient = np.zeros(len(built.trace), dtype=int)
    if column:
        lines = np.arange(len(built.trace)) + 1
        everyone = Table(str(folder), {column: built.trace["site"]}, lines, [])
        converter = Converter(study, everyone)
        names, site_of_patient = converter.sites(column)
        converter.raise_problems()
    columns = dict(zip(built.table.column_names, built.table.columns, strict=True))
    absent = [
        f'The cohort has no column "{name}".' for name in study.columns if name not in columns
    ]
    lines = np.arange(len(built.table)) + 1
    converter = Converter(study, Table(f"The cohort of {folder}", columns, lines, absent))
    rows = converter.rows(allow_empty=study.cohort.min_cases > 0)
    converter.raise_problems()
    # Each row is a patient, even where two identifiers differ only in letter case.
    rows = replace(rows, patient=np.arange(len(rows)))
    is_included = built.trace["excluded_by"].is_null().to_numpy()
    included_by_site = _rows_by_site(site_of_patient[is_included], len(names))
    screened_by_site = _rows_by_site(site_of_patient, len(names))
    return {
        name: replace(
            _analysed(study, rows.take(included), name or folder),
            attrition=attrition(study.cohort, built.trace.take(screened)),
            counts=built.counts | converter.counts,
        )
        for name, included, screened in zip(names, included_by_site, screened_by_site, strict=True)
    }


def _rows_by_site(site_of_row: Array, site_count: int) -> list[Array]:
    """List each site's row numbers."""
    in_site_order: Array = np.argsort(site_of_row, kind="stable")
    row_counts: Array = np.bincount(site_of_row, minlength=site_count)
    ends: Array = np.cumsum(row_counts)
    return np.split(in_site_order, ends[:-1])


def _analysed(study: Study, rows: Rows, source: object) -> Rows:
    """Leave out the incomplete rows that the study drops. source: what an error calls them."""
    if not study.drops_rows or not len(rows):
        return rows
    usable = rows.usable(complete=study.preprocessing.incomplete_rows == "drop")
    if not usable.any():
        feature_gaps: Array = np.isnan(rows.values).sum(axis=0)
        # The half makes the outcome win a tie.
        outcome_gaps = np.count_nonzero(rows.outcome < 0) + 0.5
        gaps: Array = np.append(feature_gaps, outcome_gaps)
        columns = [*study.features, study.outcome.column]
        raise InputError(
            f"{source} has no complete row, and the study drops the others. The column missing "
            f'most often is "{columns[gaps.argmax()]}".'
        )
    return replace(
        rows.take(usable), excluded=int(np.sum(~usable)), position=np.flatnonzero(usable)
    )
