"""Text with commas, semicolons, tabs or bars, parsed strictly and as text."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedcohort_client.tables.mapping import SiteMapping
from fedcohort_client.tables.suffixes import COMPRESSIONS
from fedcohort_client.tables.table import HEADER_WITHIN, Table, Wanted
from fedcohort_client.tables.typed import blank_rows
from fedcohort_core.errors import InputError

MAX_LINE = 2**22
_SEPARATORS = ",;\t|"


def read(path: Path, wanted: Wanted) -> Table:
    with reading(wanted.name, wanted.mapping):
        return _read(path, wanted)


def not_text(name: object, mapping: SiteMapping) -> InputError:
    return InputError(
        f"{name} is not {mapping.encoding.upper()} text. Give its encoding in a mapping, such as "
        '"cp1252" or "utf-16", or save it as UTF-8.'
    )


@contextmanager
def reading(name: object, mapping: SiteMapping) -> Iterator[None]:
    """What cannot be decoded or parsed in the block is the user's input."""
    try:
        yield
    except (UnicodeError, csv.Error, pa.ArrowInvalid) as error:
        # Arrow quotes a ragged row that it cannot decode with the replacement character.
        if isinstance(error, UnicodeError) or "UTF8" in str(error) or "\ufffd" in str(error):
            raise not_text(name, mapping) from None
        encoding = mapping.encoding.upper()
        raise InputError(f"{name} cannot be read as CSV in {encoding}: {error}.") from None


def text_of(path: Path, mapping: SiteMapping, errors: str = "strict") -> io.TextIOWrapper:
    """errors: as for `open`."""
    return io.TextIOWrapper(_stream(path), mapping.encoding, errors, newline="")


def _stream(path: Path) -> Any:
    """The file's bytes, decompressed if its suffix says so in either letter case."""
    return pa.input_stream(path, COMPRESSIONS.get(path.suffix.lower()))


def _lines(path: Path, wanted: Wanted, errors: str = "replace") -> Iterator[str]:
    """errors: as for `open`. A byte that can't be decoded matters only in a wanted column."""
    with text_of(path, wanted.mapping, errors) as file:
        for line in iter(lambda: file.readline(MAX_LINE), ""):
            if len(line) == MAX_LINE:
                raise InputError(f"{wanted.name} has a line of more than {MAX_LINE:,} characters.")
            yield line.removeprefix("\ufeff")


def find_header(path: Path, wanted: Wanted) -> tuple[int, str, list[str]]:
    """The lines before the first row, the separator, and the header's cells."""
    best, named, given = None, 0, wanted.mapping.header
    lines = list(islice(_lines(path, wanted), HEADER_WITHIN))
    for above, line in enumerate(lines):
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True):
            reader = csv.reader(lines[above:], delimiter=separator, skipinitialspace=True)
            try:
                cells = next(reader, [])
            except csv.Error:
                continue
            if given and line.strip(_SEPARATORS + " \r\n"):
                return above, separator, given
            # A title that is just a column's name has no other cell.
            if (count := wanted.named_in(cells)) and (count := count + (len(cells) > 1)) > named:
                best, named = (above + reader.line_num, separator, cells), count
        if named > len(wanted.keys):
            break
    if best is None or wanted.named_in(best[2]) < len(wanted.keys) or wanted.optional is None:
        # If these lines cannot be decoded, that is the likelier reason for a name to be absent.
        list(islice(_lines(path, wanted, "strict"), HEADER_WITHIN))
    if best is None:
        raise wanted.no_header()
    return best


def _read(path: Path, wanted: Wanted) -> Table:
    above, separator, header = find_header(path, wanted)
    (found, absent), skipped, ragged = wanted.locate(header), list[int](), list[Any]()
    parts, blanks, rows = [], [], 0

    def lines(count: int) -> Any:
        numbers = np.arange(count + len(skipped)) + above + 1
        return np.setdiff1d(numbers, skipped, assume_unique=True)[:count]

    if not any(islice(_lines(path, wanted), above, above + 1)):
        raise InputError(f"{wanted.name} has no rows.")
    used = set(found.values())
    types = [pa.string() if at in used else pa.binary() for at in range(len(header))]
    # Text is the quicker to test for emptiness, and its first column usually settles the matter.
    text_first = sorted(range(len(header)), key=lambda at: at not in used)
    for batch in _batches(path, wanted, above, separator, types, skipped, ragged):
        if (at := _swallowed(batch, separator)) >= 0:
            raise InputError(
                f"{wanted.name}, row {lines(rows + at + 1)[-1]}: a cell opens a quote that runs on "
                "over later rows. Close the quote, or remove it."
            )
        wanted.require_within_limits(rows := rows + len(batch), len(header))
        blanks.append(blank := blank_rows(map(batch.column, text_first), len(batch)))
        own = batch.select(list(found.values()))
        parts.append(own.filter(~blank) if blank.any() else own)
    if not parts:
        raise InputError(f"{wanted.name} has no rows.")
    kept = lines(rows)[~np.concatenate(blanks)]
    if footer := wanted.mapping.footer:
        start = min(sorted([*kept[-footer:], *(row.number for row in ragged)])[-footer:], default=0)
        if ragged and ragged[0].number < start:
            raise _ragged(wanted, ragged[0], len(header))
        kept = kept[kept < start]
    columns = dict(zip(found, pa.Table.from_batches(parts)[: len(kept)].columns, strict=True))
    return replace(wanted.table(columns, kept, absent), semicolons=separator == ";")


def _batches(
    path: Path,
    wanted: Wanted,
    above: int,
    separator: str,
    types: list[Any],
    skipped: list[int],
    ragged: list[Any],
) -> Iterator[Any]:
    """skipped: gains the number of each row of another length. ragged: those that aren't empty."""
    names, footer = [str(index) for index in range(len(types))], wanted.mapping.footer

    def on_ragged_row(row: Any) -> str:
        skipped.append(row.number)
        if row.text.strip(separator + " \t"):
            ragged.append(row)
        return "error" if len(ragged) > footer else "skip"

    try:
        yield from pyarrow.csv.open_csv(
            _stream(path),
            pyarrow.csv.ReadOptions(
                skip_rows=above,
                column_names=names,
                encoding=wanted.mapping.encoding,
                block_size=MAX_LINE,
                # Only with one thread does Arrow number the rows.
                use_threads=False,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_ragged_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict(zip(names, types, strict=True))),
        )
    except pa.ArrowInvalid:
        if len(ragged) <= footer:
            raise
        raise _ragged(wanted, ragged[0], len(types)) from None


def _ragged(wanted: Wanted, row: Any, columns: int) -> InputError:
    return InputError(
        f"{wanted.name}, row {row.number}: it has {row.actual_columns} cells, but the header has "
        f"{columns}. Check its quotes and separators. If it is a footer, a mapping can skip it."
    )


def _swallowed(batch: Any, separator: str) -> int:
    """The first row with a cell that holds a line break and then what looks like a row; else -1."""
    row = rf"[\r\n]([^\r\n]*[{separator}]){{{min(batch.num_columns - 1, 500)}}}"
    for column in batch.columns:
        # The search is dear, and hardly any column has a line break.
        text = (column.buffers()[2] or pa.py_buffer(b"")).to_pybytes()
        if b"\n" in text or b"\r" in text:
            at = int(pc.index(pc.match_substring_regex(column, row), True).as_py())
            if at >= 0:
                return at
    return -1
