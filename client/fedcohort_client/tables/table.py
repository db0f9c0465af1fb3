"""The wanted columns of a table, before any is given the study's type."""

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
MAX_BYTES, MAX_COLUMNS, MAX_CELLS = 2**34, 20_000, 2**31


@dataclass(frozen=True)
class Table:
    """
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
    """name: the table's. optional: None for every column that has a name of its own.

    Nothing is said of an optional column that is absent, so it is also matched by a header that
    differs only in its spaces and punctuation, if just one does.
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
        """What a header would call the required columns."""
        return {self._key(column) for column in self.required if not self.mapping.of(column).absent}

    def named_in(self, cells: Sequence[object]) -> int:
        return len(self.keys.intersection(map(column_key, cells)))

    def no_header(self) -> InputError:
        return InputError(
            f"{self.name} is empty, or none of its first {HEADER_WITHIN} rows is a header with "
            f'the study\'s columns, such as "{min(self.keys, default="")}". A mapping can give the '
            "export's own names, its encoding, or a header that it lacks."
        )

    def require_within_limits(self, rows: int, columns: int) -> None:
        if columns > MAX_COLUMNS:
            raise InputError(f"{self.name} has {columns:,} columns; the limit is {MAX_COLUMNS:,}.")
        if rows * columns > MAX_CELLS:
            raise InputError(f"{self.name} has more cells than the limit of {MAX_CELLS:,}.")

    def locate(self, header: Sequence[object]) -> tuple[dict[str, int], list[str]]:
        """Each wanted column's position, and a message for each required one that is absent."""
        self.require_within_limits(0, len(header))
        places: dict[str, list[int]] = {}
        for index, cell in enumerate(header):
            places.setdefault(column_key(cell), []).append(index)
        named = [
            *self.required,
            *(self.mapping.columns if self.optional is None else self.optional),
        ]
        taken = {*map(self._key, named), *map(column_key, named)}
        spare = [str(header[at[0]]).strip() for key, at in places.items() if key not in taken]
        found, absent, read = {}, list[str](), dict[int, str]()
        for column in (column for column in named if not self.mapping.of(column).absent):
            at, own = places.get(self._key(column), []), self.mapping.of(column).name or column
            if not at and column not in self.required and self.optional is not None:
                alike = [name for name in spare if _letters(name) == _letters(own) != ""]
                at = places[column_key(alike[0])] if len(alike) == 1 else []
            if len(at) > 1:
                raise InputError(f'{self.name} has {len(at)} columns called "{own}". Keep one.')
            if at and column_key(other := read.setdefault(at[0], column)) != column_key(column):
                raise InputError(f'The mapping gives "{own}" to both "{other}" and "{column}".')
            if at:
                found[column] = at[0]
            elif column in self.required:
                nearest = get_close_matches(own, spare, n=1) if len(absent) < 20 else []
                hint = f' Is it "{nearest[0]}"? A mapping can say so.' if nearest else ""
                absent.append(f'{self.name} has no column "{own}".{hint}')
        if self.optional is None:
            found |= {n: at[0] for n in spare if n and len(at := places[column_key(n)]) == 1}
            self._repeated.extend(name for name in spare if name and name not in found)
        used = set(found.values())
        self._unread.extend(str(cell).strip() for at, cell in enumerate(header) if at not in used)
        return found, absent

    def leave_out(self, column: str, problem: str) -> None:
        """Refuse a column that cannot be read, or only warn if it was not asked for by name."""
        message = f'{self.name}, column "{column}": {problem}'
        if self.optional is not None or column in self.required:
            raise InputError(message) from None
        self._unreadable[column] = problem
        logging.getLogger("fedcohort").warning("%s It is left out.", message)

    def table(self, columns: dict[str, Any], lines: Array, absent: list[str]) -> Table:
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


def _letters(name: str) -> str:
    """A name without its spaces and punctuation, so that "Patient ID" is "patient_id"."""
    return re.sub(r"[\s_.-]", "", column_key(name))
