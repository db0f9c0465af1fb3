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
    """To predict, the outcome isn't read and no row is dropped."""
    own, labelled = study.table_of(party), party == study.holder and not study.predicts
    scans = [column for column in study.scans if party == study.partner]
    linking = [study.id, *filter(None, [study.visit])]
    wanted = list(dict.fromkeys([*linking, *(own.columns if labelled else own.features), *scans]))
    mapping.require_known(study.columns)
    if scans and isinstance(source, Path) and source.is_dir():
        table = _listed(source, scans[0], study.scans[scans[0]], wanted)
    else:
        table = read_table(source, wanted, name=name, mapping=mapping)
    if len(table.lines) > MAX_ROWS:
        raise InputError(f"{table.name} has over {MAX_ROWS:,} rows, a vertical study's limit.")
    converter = Converter(own, table)
    rows = converter.rows()
    identifiers = converter.texts(study.id, required=mapping.of(study.id).absent)
    visits = converter.texts(study.visit, required=True) if study.visit else []
    converter.raise_problems()
    if labelled and study.privacy and (rows.outcome != rows.first.outcome[rows.patient]).any():
        raise InputError(
            f"{table.name}: [privacy] needs all rows of a patient to have one outcome."
        )
    plain = mapping.identifiers(pa.array(identifiers, pa.string())).to_pylist()
    keys = [unicodedata.normalize("NFKC", text).casefold() for text in plain]
    for row, visit in enumerate(visits):
        keys[row] += SEPARATOR + label(spelling(visit))
    paths = _paths(study, source, converter.texts(scans[0])) if scans else []
    complete = study.preprocessing.incomplete_rows == "drop" and not study.predicts
    scanned = np.array([bool(path) or not complete for path in paths] or True)
    kept = np.flatnonzero(rows.usable(complete=complete) & scanned)
    if scans and not study.predicts and not any(paths):
        raise InputError(f'{table.name}: no row names a scan in the column "{scans[0]}".')
    taken = rows.take(kept)
    found = PartyRows(
        *(taken.values, taken.outcome, taken.patient, taken.test, len(rows) - len(kept)),
        keys=[keys[row] for row in kept],
        identifiers=[identifiers[row] for row in kept],
    )
    return _with_scans(found, study.scans[scans[0]], paths, kept) if scans else found


def guess_party(study: VerticalStudy, source: Source, mapping: SiteMapping) -> str:
    """The party of whose columns a table has the larger share."""
    if isinstance(source, Path) and source.is_dir():
        return study.partner
    present = read_table(source, [study.id], study.columns, mapping=mapping).columns.keys()
    return max(study.parties, key=lambda n: len(present & study.parties[n]) / len(study.parties[n]))


def _paths(study: VerticalStudy, source: Source, cells: list[str]) -> list[Path | None]:
    folder = Path()
    if isinstance(source, Path):
        folder = source if source.is_dir() else source.parent
    absent = set(map(spelling, ["", *study.missing]))
    return [None if spelling(c) in absent else folder / c.replace("\\", "/") for c in cells]


def _with_scans(rows: PartyRows, scan: Scan, paths: list[Path | None], kept: Array) -> PartyRows:
    # Imported here so that a party with a table alone needs no nibabel.
    from fedcohort_client.vertical.scans import read_scans

    paths = [paths[row] for row in kept]
    return replace(rows, images=read_scans(scan, paths), scanned=np.array(list(map(bool, paths))))


def _listed(folder: Path, column: str, scan: Scan, wanted: list[str]) -> Table:
    """The files that fit the scan's pattern, as a table with a column for each {name} in it."""
    if not scan.files:
        raise InputError(
            f'{folder} is a folder, but "{column}" has no files pattern. Give a table.'
        )
    parts = re.split(r"\{(.+?)\}", scan.files)
    literals = (re.escape(text).replace(r"\*", "[^/]*") for text in parts[::2])
    pattern = re.compile("(?:.*/)?" + "([^/]+)".join(literals), re.IGNORECASE)
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    if not (found := list(filter(None, map(pattern.fullmatch, names)))):
        raise InputError(f'No file in {folder} fits the pattern "{scan.files}".')
    cells = {n: [match[at] for match in found] for at, n in enumerate([column, *parts[1::2]])}
    columns = {name: pa.chunked_array([own]) for name, own in cells.items()}
    absent = [f'The pattern "{scan.files}" has no {{{n}}}.' for n in wanted if n not in cells]
    return Table(str(folder), columns, np.arange(len(found)) + 1, absent)
