"""Describes what one column of a table holds, before any study says what it is."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedcohort_client.tables import numbers
from fedcohort_client.tables.conversion import distinct
from fedcohort_client.tables.table import Table
from fedcohort_core.arrays import Array
from fedcohort_core.site.site import MIN_CELL
from fedcohort_core.study.dictionary import label, spelling

MISSING = *numbers.USUAL_MISSING, "-"
_EMPTY = set(map(spelling, ["", *MISSING]))
MOST_LEVELS = 50
_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}|\d{1,2}[- ]?[a-z]{3,9}[- ]?\d{2,4}$", re.I)


class Levels(NamedTuple):
    """A column's distinct values, and which of them each row has.

    values: each in its commonest spelling, the commonest first.
    codes: [row] the place in `values`, or -1 for a missing cell.
    """

    values: list[Any]
    codes: Array


@dataclass
class Column:
    """One column of a table, which is analysed only as far as it is asked about.

    patient: [row] the patient's number.
    marks: what the whole table shows of its decimal mark.
    """

    name: str
    table: Table
    patient: Array
    marks: numbers.Marks

    @cached_property
    def words(self) -> list[str]:
        """The words of the column's name in lower case, so that "PatientID" has two."""
        spaced = re.sub(r"([a-z])([A-Z])", r"\1 \2", self.name)
        return re.findall(r"[a-z]+", spaced.lower())

    @cached_property
    def missing(self) -> set[str | float]:
        """The cells that mean "missing" in this column, as `spelling` gives them."""
        mapping = self.table.mapping
        return _EMPTY | set(map(spelling, [*mapping.missing, *mapping.of(self.name).missing]))

    @cached_property
    def numbers(self) -> numbers.Numbers:
        """The cells read as numbers."""
        cells = self.table.columns[self.name]
        return numbers.parse(cells, self.missing, self.table.mapping.decimal, self.marks)

    @cached_property
    def _labels(self) -> dict[Any, str]:
        """The file's names for its codes, unless they name only some, such as a scale's ends."""
        if not (labels := self.table.labels.get(self.name)):
            return {}
        cells, _ = distinct(self.table.columns[self.name])
        codes = set(map(spelling, cells)) - self.missing
        return labels if codes <= set(map(spelling, labels)) else {}

    @cached_property
    def levels(self) -> Levels:
        """The cells read as categories, after the file's labels and the mapping rename them."""
        cells, cell_of_row = distinct(self.table.columns[self.name])
        for renaming in (self._labels, self.table.mapping.of(self.name).levels):
            if names := {spelling(old): label(new) for old, new in (renaming or {}).items()}:
                cells = [names.get(spelling(cell), cell) for cell in cells]
        rows_of_cell = np.bincount(cell_of_row, minlength=len(cells))
        keys = list(map(_key, cells))
        rows_of_level = Counter[str | float]()
        commonest_spelling: dict[str | float, str] = {}
        for index in np.argsort(-rows_of_cell, kind="stable"):
            cell = cells[index]
            key = keys[index]
            # Both are codes for a missing value, unless they are sodium and a test's result.
            is_real_value = cell == "Na" or (cell == "-" and "+" in cells)
            if key not in self.missing or is_real_value:
                rows_of_level[key] += int(rows_of_cell[index])
                commonest_spelling.setdefault(key, cell)
        code_of_key = {key: code for code, (key, _) in enumerate(rows_of_level.most_common())}
        code_of_cell = np.array([code_of_key.get(key, -1) for key in keys], dtype=int)
        spellings = [commonest_spelling[key] for key in code_of_key]
        values = [cell if _is_icd9_code(cell) else as_written(cell) for cell in spellings]
        return Levels(values, code_of_cell[cell_of_row])

    @cached_property
    def patients(self) -> Array:
        """The number of patients who have each level, as [level]."""
        levels, codes = self.levels
        rows = len(codes)
        # One integer stands for each pair of a level and a patient.
        pairs: Array = np.sort((codes + 1) * rows + self.patient)
        is_first: Array = np.append(True, np.diff(pairs) > 0)
        with_missing: Array = np.bincount(pairs[is_first] // rows, minlength=len(levels) + 1)
        return with_missing[1:]

    @property
    def common_levels(self) -> list[Any]:
        """The levels that enough patients have for a shared study to list them."""
        counted = zip(self.levels.values, self.patients, strict=True)
        return [level for level, patients in counted if patients >= MIN_CELL]

    @cached_property
    def is_numeric(self) -> bool:
        """Whether the cells are mostly numbers, and are not codes that have names."""
        cells = self.table.columns[self.name]
        has_named_codes = self.table.mapping.of(self.name).levels or self._labels
        if has_named_codes and len(self.levels.values) <= MOST_LEVELS:
            return False
        if pa.types.is_string(cells.type):
            has_digits = pc.any(pc.match_substring_regex(cells, r"\d")).as_py()
            if not has_digits:
                return False
        number_cells = np.sum(~np.isnan(self.numbers.values))
        text_cells = self.numbers.wordy.sum()
        if number_cells > 4 * text_cells:
            return True
        return bool(number_cells > text_cells and len(self.values) > MOST_LEVELS)

    @cached_property
    def values(self) -> Array:
        """The distinct numbers of a numeric column, in order."""
        present = pa.array(self.numbers.values, from_pandas=True).drop_null()
        return np.sort(np.asarray(pc.unique(present)))

    def count(self, rows: Array) -> int:
        """Count the patients among the chosen rows."""
        return int(np.count_nonzero(np.bincount(self.patient[rows])))

    @property
    def is_whole(self) -> bool:
        return bool((self.values == np.rint(self.values)).all())

    @property
    def distinct_count(self) -> int:
        """The number of different numbers, or else of different levels."""
        return len(self.values if self.is_numeric else self.levels.values)

    @property
    def is_date(self) -> bool:
        """Whether most of the commonest values are written as dates."""
        commonest = self.levels.values[:20]
        dates = sum(bool(_DATE.match(str(value))) for value in commonest)
        return dates > len(commonest) / 2


def _is_icd9_code(cell: str) -> bool:
    """Whether a cell is written as an ICD-9 code, where 250.0 and 250.00 differ."""
    return bool(re.fullmatch(r"\d{3}\.\d\d?", cell))


def _key(cell: str) -> str | float:
    return cell if _is_icd9_code(cell) else spelling(cell)


def as_written(cell: str) -> Any:
    """Return a cell as a TOML number or flag, unless that would change its spelling."""
    if cell.lower() in ("true", "false"):
        return cell.lower() == "true"
    if isinstance(number := spelling(cell), float) and not re.match(r"-?0\d", cell):
        return int(number) if number.is_integer() else number
    return cell
