"""Finds the wanted columns in a header, and holds them before any is given the study's type."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import pyarrow as pa

from fedcohort_client.tables.mapping import NO_MAPPING, SiteMapping, column_key
from fedcohort_core.arrays import Array
from fedcohort_core.errors import InputError

HEADER_WITHIN = 100
MAX_BYTES = 2**34
MAX_COLUMNS = 20_000
MAX_CELLS = 2**31
# The search for a similar name is slow in a wide table.
_MOST_HINTS = 20


@dataclass(frozen=True)
class Table:
    """The columns that were read from a file or a data frame.

    columns: by the study's names; Arrow arrays of text as written, or of numbers if stored so.
    lines: [row] where a person would find each row, counting from 1.
    absent: a message for each required column that isn't there.
    labels: for a column of codes that the file names, the name of each.
    unread: the header's other names.
    repeated: names that were passed over since two columns have them.
    unreadable: for each column that was passed over since it cannot be read, the reason.
    semicolons: whether they separate its cells, as where a point may mark thousands.
    """

    name: str
    columns: dict[str, Any]
    lines: Array
    absent: list[str]
    mapping: SiteMapping = NO_MAPPING
    labels: dict[str, dict[Any, str]] = field(default_factory=dict)
    repeated: Sequence[str] = ()
    semicolons: bool = False
    unread: Sequence[str] = ()
    unreadable: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Wanted:
    """The columns to read from a table, and the rules by which a header names them.

    Nothing is said of an optional column that is absent, so it is also matched by a header that
    differs only in its spaces and punctuation, if just one does.

    name: what to call the table in messages.
    optional: None for every column that has a name of its own.
    """

    name: str
    required: Sequence[str]
    optional: Sequence[str] | None
    mapping: SiteMapping
    _repeated: list[str] = field(default_factory=list)
    _unread: list[str] = field(default_factory=list)
    _unreadable: dict[str, str] = field(default_factory=dict)

    @cached_property
    def keys(self) -> set[str]:
        """The names that a header would give the required columns, as `column_key` has them."""
        return {self._key(column) for column in self.required if not self.mapping.of(column).absent}

    def named_in(self, cells: Sequence[object]) -> int:
        """Count the required columns that a row's cells name."""
        return len(self.keys.intersection(map(column_key, cells)))

    def no_header(self) -> InputError:
        """Make the error for a table in which no row names the required columns."""
        return InputError(
            f"{self.name} is empty, or none of its first {HEADER_WITHIN} rows is a header with "
            f'the study\'s columns, such as "{min(self.keys, default="")}". A mapping can give the '
            "export's own names, its encoding, or a header that it lacks."
        )

    def require_within_limits(self, rows: int, columns: int) -> None:
        """Refuse a table with too many columns or cells."""
        if columns > MAX_COLUMNS:
            raise InputError(f"{self.name} has {columns:,} columns; the limit is {MAX_COLUMNS:,}.")
        if rows * columns > MAX_CELLS:
            raise InputError(f"{self.name} has more cells than the limit of {MAX_CELLS:,}.")

    def locate(self, header: Sequence[object]) -> tuple[dict[str, int], list[str]]:
        """Return each wanted column's position, and a message for each absent required one."""
        self.require_within_limits(0, len(header))
        positions_of_key: dict[str, list[int]] = {}
        for position, cell in enumerate(header):
            positions_of_key.setdefault(column_key(cell), []).append(position)
        optional = self.mapping.columns if self.optional is None else self.optional
        named = [*self.required, *optional]
        claimed_keys = {*map(self._key, named), *map(column_key, named)}
        unclaimed = [
            str(header[positions[0]]).strip()
            for key, positions in positions_of_key.items()
            if key not in claimed_keys
        ]
        located, absent = self._locate_named(named, positions_of_key, unclaimed)
        if self.optional is None:
            for name in filter(None, unclaimed):
                positions = positions_of_key[column_key(name)]
                if len(positions) == 1:
                    located[name] = positions[0]
                else:
                    self._repeated.append(name)
        used = set(located.values())
        self._unread.extend(
            str(cell).strip() for position, cell in enumerate(header) if position not in used
        )
        return located, absent

    def _locate_named(
        self, named: list[str], positions_of_key: dict[str, list[int]], unclaimed: list[str]
    ) -> tuple[dict[str, int], list[str]]:
        """Locate the columns that are wanted by name. unclaimed: the header's other names."""
        located: dict[str, int] = {}
        absent: list[str] = []
        column_at: dict[int, str] = {}
        for column in named:
            if self.mapping.of(column).absent:
                continue
            heading = self.mapping.of(column).name or column
            positions = positions_of_key.get(self._key(column), [])
            if not positions and column not in self.required and self.optional is not None:
                alike = [name for name in unclaimed if _letters(name) == _letters(heading) != ""]
                if len(alike) == 1:
                    positions = positions_of_key[column_key(alike[0])]
            if len(positions) > 1:
                raise InputError(
                    f'{self.name} has {len(positions)} columns called "{heading}". Keep one.'
                )
            if positions:
                other = column_at.setdefault(positions[0], column)
                if column_key(other) != column_key(column):
                    raise InputError(
                        f'The mapping gives "{heading}" to both "{other}" and "{column}".'
                    )
                located[column] = positions[0]
            elif column in self.required:
                hint = _hint(heading, unclaimed) if len(absent) < _MOST_HINTS else ""
                absent.append(f'{self.name} has no column "{heading}".{hint}')
        return located, absent

    def leave_out(self, column: str, problem: str) -> None:
        """Refuse a column that cannot be read, or only warn if it was not asked for by name."""
        message = f'{self.name}, column "{column}": {problem}'
        if self.optional is not None or column in self.required:
            raise InputError(message) from None
        self._unreadable[column] = problem
        logging.getLogger("fedcohort").warning("%s It is left out.", message)

    def table(self, columns: dict[str, Any], lines: Array, absent: list[str]) -> Table:
        """Make the table, with an empty column for each that the mapping says the site lacks."""
        lacking = (column for column in self.required if self.mapping.of(column).absent)
        empty = {
            column: pa.chunked_array([pa.nulls(len(lines), pa.string())]) for column in lacking
        }
        return Table(
            self.name,
            columns | empty,
            lines,
            absent,
            self.mapping,
            repeated=self._repeated,
            unread=self._unread,
            unreadable=self._unreadable,
        )

    def _key(self, column: str) -> str:
        return column_key(self.mapping.of(column).name or column)


def _hint(heading: str, unclaimed: list[str]) -> str:
    nearest = get_close_matches(heading, unclaimed, n=1)
    return f' Is it "{nearest[0]}"? A mapping can say so.' if nearest else ""


def _letters(name: str) -> str:
    """Drop a name's spaces and punctuation, so that "Patient ID" is "patient_id"."""
    return re.sub(r"[\s_.-]", "", column_key(name))
