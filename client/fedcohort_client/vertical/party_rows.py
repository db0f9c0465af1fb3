"""A party's own columns of a vertical study, with its scans."""

import re
import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedcohort_client.tables import Source, read_table
from fedcohort_client.tables.conversion import Converter
from fedcohort_client.tables.mapping import NO_MAPPING, SiteMapping
from fedcohort_client.tables.table import Table
from fedcohort_core.arrays import Array
from fedcohort_core.errors import InputError
from fedcohort_core.study.dictionary import label, spelling
from fedcohort_strategies.designs.vertical.party import SEPARATOR, PartyRows
from fedcohort_strategies.designs.vertical.study import Scan, VerticalStudy

MAX_ROWS = 1_000_000


def read_party(
    study: VerticalStudy,
    party: str,
    source: Source,
    name: str = "data",
    mapping: SiteMapping = NO_MAPPING,
) -> PartyRows:
    """Read a party's columns and scans. To predict, it reads no outcome and drops no row."""
    party_study = study.table_of(party)
    labelled = party == study.holder and not study.predicts
    scans = list(study.scans) if party == study.partner else []
    linking = [study.id, study.visit] if study.visit else [study.id]
    columns = party_study.columns if labelled else party_study.features
    wanted = list(dict.fromkeys([*linking, *columns, *scans]))
    mapping.require_known(study.columns)
    if scans and isinstance(source, Path) and source.is_dir():
        table = _listed(source, scans[0], study.scans[scans[0]], wanted)
    else:
        table = read_table(source, wanted, name=name, mapping=mapping)
    if len(table.lines) > MAX_ROWS:
        raise InputError(f"{table.name} has over {MAX_ROWS:,} rows, a vertical study's limit.")
    converter = Converter(party_study, table)
    rows = converter.rows()
    identifiers = converter.texts(study.id, required=mapping.of(study.id).absent)
    visits = converter.texts(study.visit, required=True) if study.visit else []
    converter.raise_problems()
    if labelled and study.privacy and (rows.outcome != rows.first.outcome[rows.patient]).any():
        raise InputError(
            f"{table.name}: [privacy] needs all rows of a patient to have one outcome."
        )
    mapped_identifiers = mapping.identifiers(pa.array(identifiers, pa.string())).to_pylist()
    keys = [unicodedata.normalize("NFKC", text).casefold() for text in mapped_identifiers]
    for row, visit in enumerate(visits):
        keys[row] += SEPARATOR + label(spelling(visit))
    paths = _paths(study, source, converter.texts(scans[0])) if scans else []
    complete = study.preprocessing.incomplete_rows == "drop" and not study.predicts
    is_usable = rows.usable(complete=complete)
    if complete and paths:
        is_usable = is_usable & np.array([path is not None for path in paths])
    usable = np.flatnonzero(is_usable)
    if scans and not study.predicts and not any(paths):
        raise InputError(f'{table.name}: no row names a scan in the column "{scans[0]}".')
    taken = rows.take(usable)
    party_rows = PartyRows(
        taken.values,
        taken.outcome,
        taken.patient,
        taken.test,
        excluded=len(rows) - len(usable),
        keys=[keys[row] for row in usable],
        identifiers=[identifiers[row] for row in usable],
    )
    return _with_scans(party_rows, study.scans[scans[0]], paths, usable) if scans else party_rows


def guess_party(study: VerticalStudy, source: Source, mapping: SiteMapping) -> str:
    """Guess whose table this is: the party of whose columns it has the larger share."""
    if isinstance(source, Path) and source.is_dir():
        return study.partner
    present = read_table(source, [study.id], study.columns, mapping=mapping).columns.keys()

    def share_present(party: str) -> float:
        return len(present & study.parties[party]) / len(study.parties[party])

    return max(study.parties, key=share_present)


def _paths(study: VerticalStudy, source: Source, cells: list[str]) -> list[Path | None]:
    """Find each row's scan, relative to the table's folder. A missing cell gives None."""
    folder = Path()
    if isinstance(source, Path):
        folder = source if source.is_dir() else source.parent
    absent = set(map(spelling, ["", *study.missing]))
    return [
        None if spelling(cell) in absent else folder / cell.replace("\\", "/") for cell in cells
    ]


def _with_scans(rows: PartyRows, scan: Scan, paths: list[Path | None], usable: Array) -> PartyRows:
    # Imported here so that a party with a table alone needs no nibabel.
    from fedcohort_client.vertical.scans import read_scans

    paths = [paths[row] for row in usable]
    return replace(rows, images=read_scans(scan, paths), scanned=np.array(list(map(bool, paths))))


def _listed(folder: Path, column: str, scan: Scan, wanted: list[str]) -> Table:
    """The files that fit the scan's pattern, as a table with a column for each {name} in it."""
    if not scan.files:
        raise InputError(
            f'{folder} is a folder, but "{column}" has no files pattern. Give a table.'
        )
    parts = re.split(r"\{(.+?)\}", scan.files)
    literals = (re.escape(text).replace(r"\*", "[^/]*") for text in parts[::2])
    placeholders = parts[1::2]
    pattern = re.compile("(?:.*/)?" + "([^/]+)".join(literals), re.IGNORECASE)
    paths = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    matches = [match for path in paths if (match := pattern.fullmatch(path))]
    if not matches:
        raise InputError(f'No file in {folder} fits the pattern "{scan.files}".')
    # The whole match, which is group 0, is the scan's own column.
    columns = {
        name: pa.chunked_array([[match[group] for match in matches]])
        for group, name in enumerate([column, *placeholders])
    }
    absent = [
        f'The pattern "{scan.files}" has no {{{name}}}.' for name in wanted if name not in columns
    ]
    return Table(str(folder), columns, np.arange(len(matches)) + 1, absent)
