"""Reads text with commas, semicolons, tabs or bars, strictly and with every cell as text."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedcohort_client.tables.mapping import SiteMapping
from fedcohort_client.tables.suffixes import COMPRESSIONS
from fedcohort_client.tables.table import HEADER_WITHIN, Table, Wanted
from fedcohort_client.tables.typed import blank_rows
from fedcohort_core.arrays import Array
from fedcohort_core.errors import InputError

MAX_LINE = 2**22
_SEPARATORS = ",;\t|"


class Header(NamedTuple):
    """A file's header, with the separator that it shows.

    lines_above: the number of lines before the first patient's row.
    """

    lines_above: int
    separator: str
    cells: list[str]


@dataclass
class _SkippedRows:
    """The rows that Arrow skipped for having another number of cells than the header.

    numbers: of all of them. ragged: those that aren't empty.
    """

    numbers: list[int] = field(default_factory=list)
    ragged: list[Any] = field(default_factory=list)


def read(path: Path, wanted: Wanted) -> Table:
    """Read the wanted columns of a delimited file, which may be compressed."""
    with reading(wanted.name, wanted.mapping):
        return _read(path, wanted)


def not_text(name: object, mapping: SiteMapping) -> InputError:
    """Make the error for a file that cannot be decoded in the mapping's encoding."""
    return InputError(
        f"{name} is not {mapping.encoding.upper()} text. Give its encoding in a mapping, such as "
        '"cp1252" or "utf-16", or save it as UTF-8.'
    )


@contextmanager
def reading(name: object, mapping: SiteMapping) -> Iterator[None]:
    """Raise InputError for whatever cannot be decoded or parsed in the block."""
    try:
        yield
    except (UnicodeError, csv.Error, pa.ArrowInvalid) as error:
        # Arrow quotes a ragged row that it cannot decode with the replacement character.
        if isinstance(error, UnicodeError) or "UTF8" in str(error) or "\ufffd" in str(error):
            raise not_text(name, mapping) from None
        encoding = mapping.encoding.upper()
        raise InputError(f"{name} cannot be read as CSV in {encoding}: {error}.") from None


def text_of(path: Path, mapping: SiteMapping, errors: str = "strict") -> io.TextIOWrapper:
    """Open a file as text in the mapping's encoding. errors: as for `open`."""
    return io.TextIOWrapper(_stream(path), mapping.encoding, errors, newline="")


def _stream(path: Path) -> Any:
    """Open the file's bytes, decompressed if its suffix says so in either letter case."""
    return pa.input_stream(path, COMPRESSIONS.get(path.suffix.lower()))


def _lines(path: Path, wanted: Wanted, errors: str = "replace") -> Iterator[str]:
    """Yield the file's lines, refusing one that is too long.

    errors: as for `open`. A byte that can't be decoded matters only in a wanted column.
    """
    with text_of(path, wanted.mapping, errors) as file:
        for line in iter(lambda: file.readline(MAX_LINE), ""):
            if len(line) == MAX_LINE:
                raise InputError(f"{wanted.name} has a line of more than {MAX_LINE:,} characters.")
            yield line.removeprefix("\ufeff")


def find_header(path: Path, wanted: Wanted) -> Header:
    """Find the early row, and the separator, that name the most of the required columns."""
    mapped_header = wanted.mapping.header
    best: Header | None = None
    best_merit = 0
    lines = list(islice(_lines(path, wanted), HEADER_WITHIN))
    for above, line in enumerate(lines):
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True):
            reader = csv.reader(lines[above:], delimiter=separator, skipinitialspace=True)
            try:
                cells = next(reader, [])
            except csv.Error:
                continue
            if mapped_header and line.strip(_SEPARATORS + " \r\n"):
                return Header(above, separator, mapped_header)
            merit = wanted.named_in(cells)
            # A title that is just a column's name has no other cell.
            if merit and len(cells) > 1:
                merit += 1
            if merit > best_merit:
                best = Header(above + reader.line_num, separator, cells)
                best_merit = merit
        if best_merit > len(wanted.keys):
            break
    if best is None or wanted.named_in(best.cells) < len(wanted.keys) or wanted.optional is None:
        # If these lines cannot be decoded, that is the likelier reason for a name to be absent.
        list(islice(_lines(path, wanted, "strict"), HEADER_WITHIN))
    if best is None:
        raise wanted.no_header()
    return best


def _read(path: Path, wanted: Wanted) -> Table:
    header = find_header(path, wanted)
    width = len(header.cells)
    positions, absent = wanted.locate(header.cells)
    if not any(islice(_lines(path, wanted), header.lines_above, header.lines_above + 1)):
        raise InputError(f"{wanted.name} has no rows.")
    used = set(positions.values())
    types = [pa.string() if position in used else pa.binary() for position in range(width)]
    # Text is the quicker to test for emptiness, and its first column usually settles the matter.
    text_first = sorted(range(width), key=lambda position: position not in used)
    skipped = _SkippedRows()
    filled_batches = []
    blanks = []
    rows = 0
    for batch in _batches(path, wanted, header, types, skipped):
        bad_row = _first_unclosed_quote(batch, header.separator)
        if bad_row >= 0:
            line = _line_numbers(rows + bad_row + 1, header, skipped)[-1]
            raise InputError(
                f"{wanted.name}, row {line}: a cell opens a quote that runs on "
                "over later rows. Close the quote, or remove it."
            )
        rows += len(batch)
        wanted.require_within_limits(rows, width)
        is_blank = blank_rows(map(batch.column, text_first), len(batch))
        blanks.append(is_blank)
        selected = batch.select(list(positions.values()))
        filled_batches.append(selected.filter(~is_blank) if is_blank.any() else selected)
    if not filled_batches:
        raise InputError(f"{wanted.name} has no rows.")
    lines = _line_numbers(rows, header, skipped)[~np.concatenate(blanks)]
    if wanted.mapping.footer:
        lines = _before_footer(lines, skipped.ragged, wanted, width)
    patients = pa.Table.from_batches(filled_batches)[: len(lines)]
    columns = dict(zip(positions, patients.columns, strict=True))
    return replace(wanted.table(columns, lines, absent), semicolons=header.separator == ";")


def _line_numbers(rows: int, header: Header, skipped: _SkippedRows) -> Array:
    """Say where a person would find each of the first rows that were read, counting from 1."""
    numbers = np.arange(rows + len(skipped.numbers)) + header.lines_above + 1
    return np.setdiff1d(numbers, skipped.numbers, assume_unique=True)[:rows]


def _before_footer(lines: Array, ragged: list[Any], wanted: Wanted, width: int) -> Array:
    """Drop the footer's line numbers. Only the footer may have ragged rows."""
    footer = wanted.mapping.footer
    last_lines = sorted([*lines[-footer:], *(row.number for row in ragged)])
    footer_start = min(last_lines[-footer:], default=0)
    if ragged and ragged[0].number < footer_start:
        raise _ragged(wanted, ragged[0], width)
    return np.asarray(lines[lines < footer_start])


def _batches(
    path: Path, wanted: Wanted, header: Header, types: list[Any], skipped: _SkippedRows
) -> Iterator[Any]:
    """Yield the rows as Arrow batches, and add each row of another length to `skipped`."""
    names = [str(position) for position in range(len(types))]
    footer = wanted.mapping.footer
    ragged = skipped.ragged

    def on_ragged_row(row: Any) -> str:
        skipped.numbers.append(row.number)
        if row.text.strip(header.separator + " \t"):
            ragged.append(row)
        return "error" if len(ragged) > footer else "skip"

    try:
        yield from pyarrow.csv.open_csv(
            _stream(path),
            pyarrow.csv.ReadOptions(
                skip_rows=header.lines_above,
                column_names=names,
                encoding=wanted.mapping.encoding,
                block_size=MAX_LINE,
                # Only with one thread does Arrow number the rows.
                use_threads=False,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=header.separator,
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


def _first_unclosed_quote(batch: Any, separator: str) -> int:
    """Find the first row in which a cell has a line break and then a likely row, or else -1."""
    separators = min(batch.num_columns - 1, 500)
    swallowed_row = rf"[\r\n]([^\r\n]*[{separator}]){{{separators}}}"
    for column in batch.columns:
        # The search is dear, and hardly any column has a line break.
        _, _, characters = column.buffers()
        text = (characters or pa.py_buffer(b"")).to_pybytes()
        if b"\n" in text or b"\r" in text:
            row = int(pc.index(pc.match_substring_regex(column, swallowed_row), True).as_py())
            if row >= 0:
                return row
    return -1
