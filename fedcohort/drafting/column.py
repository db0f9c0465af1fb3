"""What one column of a table holds, before any study says what it is."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedcohort_client.tables import numbers
from fedcohort_client.tables.conversion import distinct
from fedcohort_client.tables.table import Table
from fedcohort_core.arrays import Array
from fedcohort_core.study.dictionary import label, spelling

MISSING = *numbers.USUAL_MISSING, "-"
_EMPTY = set(map(spelling, ["", *MISSING]))
MOST_LEVELS = 50
_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}|\d{1,2}[- ]?[a-z]{3,9}[- ]?\d{2,4}$", re.I)


@dataclass
class Column:
    """patient: [row]. marks: of the whole table."""

    name: str
    table: Table
    patient: Array
    marks: numbers.Marks

    @cached_property
    def words(self) -> list[str]:
        return re.findall(r"[a-z]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", self.name).lower())

    @cached_property
    def missing(self) -> set[str | float]:
        mapping = self.table.mapping
        return _EMPTY | set(map(spelling, [*mapping.missing, *mapping.of(self.name).missing]))

    @cached_property
    def numbers(self) -> numbers.Numbers:
        cells, decimal = self.table.columns[self.name], self.table.mapping.decimal
        return numbers.parse(cells, self.missing, decimal, self.marks)

    @cached_property
    def _labels(self) -> dict[Any, str]:
        """The file's names for its codes, unless they name only some, such as a scale's ends."""
        if not (labels := self.table.labels.get(self.name)):
            return {}
        codes = set(map(spelling, distinct(self.table.columns[self.name])[0])) - self.missing
        return labels if codes <= set(map(spelling, labels)) else {}

    @cached_property
    def levels(self) -> tuple[list[Any], Array]:
        """Each value in its commonest spelling, the commonest first; and [row] which, or -1."""
        cells, index = distinct(self.table.columns[self.name])
        for renamed in (self._labels, self.table.mapping.of(self.name).levels):
            if names := {spelling(old): label(new) for old, new in (renamed or {}).items()}:
                cells = [names.get(spelling(cell), cell) for cell in cells]
        counts, keys = np.bincount(index, minlength=len(cells)), list(map(_key, cells))
        rows, spelt = Counter[str | float](), dict[str | float, str]()
        for at in np.argsort(-counts, kind="stable"):
            # Both are codes for a missing value, unless they are a test's result and sodium.
            if (
                keys[at] not in self.missing
                or cells[at] == "Na"
                or (cells[at] == "-" and "+" in cells)
            ):
                rows[keys[at]] += int(counts[at])
                spelt.setdefault(keys[at], cells[at])
        place = {key: at for at, (key, _) in enumerate(rows.most_common())}
        codes = np.array([place.get(key, -1) for key in keys], dtype=int)
        return [
            spelt[key] if _is_code(spelt[key]) else as_written(spelt[key]) for key in place
        ], codes[index]

    @cached_property
    def patients(self) -> Array:
        """[level]"""
        levels, codes = self.levels
        pairs = np.sort((codes + 1) * len(codes) + self.patient)
        pairs = pairs[np.append(True, np.diff(pairs) > 0)]
        return np.bincount(pairs // len(codes), minlength=len(levels) + 1)[1:]

    @cached_property
    def is_numeric(self) -> bool:
        cells, respelt = self.table.columns[self.name], self.table.mapping.of(self.name).levels
        if (respelt or self._labels) and len(self.levels[0]) <= MOST_LEVELS:
            return False
        if (
            pa.types.is_string(cells.type)
            and not pc.any(pc.match_substring_regex(cells, r"\d")).as_py()
        ):
            return False
        known, wordy = np.sum(~np.isnan(self.numbers.values)), self.numbers.wordy.sum()
        return bool(known > 4 * wordy or (known > wordy and len(self.values) > MOST_LEVELS))

    @cached_property
    def values(self) -> Array:
        """A numeric column's distinct ones."""
        present = pa.array(self.numbers.values, from_pandas=True).drop_null()
        return np.sort(np.asarray(pc.unique(present)))

    def count(self, rows: Array) -> int:
        """The patients among those rows."""
        return int(np.count_nonzero(np.bincount(self.patient[rows])))

    @property
    def is_whole(self) -> bool:
        return bool((self.values == np.rint(self.values)).all())

    @property
    def kinds(self) -> int:
        return len(self.values if self.is_numeric else self.levels[0])

    @property
    def is_date(self) -> bool:
        common = self.levels[0][:20]
        return sum(bool(_DATE.match(str(value))) for value in common) > len(common) / 2


def _is_code(cell: str) -> bool:
    """As ICD-9 has them, where 250.0 and 250.00 differ."""
    return bool(re.fullmatch(r"\d{3}\.\d\d?", cell))


def _key(cell: str) -> str | float:
    return cell if _is_code(cell) else spelling(cell)


def as_written(cell: str) -> Any:
    """A number or a flag as TOML has them, unless that would change its spelling."""
    if cell.lower() in ("true", "false"):
        return cell.lower() == "true"
    if isinstance(number := spelling(cell), float) and not re.match(r"-?0\d", cell):
        return int(number) if number.is_integer() else number
    return cell
