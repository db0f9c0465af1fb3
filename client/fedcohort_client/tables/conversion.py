"""A table's cells as the study's types, with every problem reported at once."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedcohort_client.tables import identifiers, numbers
from fedcohort_client.tables.table import Table
from fedcohort_core.arrays import Array
from fedcohort_core.errors import InputError
from fedcohort_core.protocol.secure_sum import MAX_SITES
from fedcohort_core.site.rows import Rows
from fedcohort_core.study.dictionary import Category, Number, label, spelling
from fedcohort_core.study.study import Study

_MISSING, _UNKNOWN = -1, -2
_SHOWN = 5
# Columns that fill a cache line of a row.
_TOGETHER = 8


class Converter:
    """counts: the cells that were not read as they stand, by what they are."""

    def __init__(self, study: Study, table: Table) -> None:
        self._study, self._table = study, table
        self._problems = list(table.absent)
        self._length = len(table.lines)
        self.counts: dict[str, int] = {}

    def raise_problems(self) -> None:
        if self._problems:
            raise InputError("\n".join(self._problems))

    def finish(self) -> None:
        """Raise any problems, or else give the table's memory back."""
        self.raise_problems()
        self._table.columns.clear()
        pa.default_memory_pool().release_unused()

    def values(self) -> Array:
        """[row, feature]"""
        features = list(self._study.features.items())
        values = np.empty((self._length, len(features)))
        for start in range(0, len(features), _TOGETHER):
            block = [self._feature(*entry) for entry in features[start : start + _TOGETHER]]
            values[:, start : start + _TOGETHER] = np.transpose(block)
        return values

    def _feature(self, name: str, feature: Number | Category) -> Array:
        if name not in self._table.columns:
            return np.full(self._length, np.nan)
        if isinstance(feature, Number):
            return self._numbers(name, feature)
        return self._levels(name, feature)

    def rows(self, site: Array | None = None, *, allow_empty: bool = False) -> Rows:
        """site: [row], where one table holds several sites, whose identifiers may coincide."""
        if not self._length and not allow_empty:
            self._problems.append(f"{self._table.name} has no rows.")
        patient, identifier = self._patients(site)
        rows = Rows(
            self.values(),
            self._outcome(),
            patient,
            self._test(),
            identity=self._identity(),
            identifier=identifier,
        )
        straddles = rows.by_patient(rows.test) & rows.by_patient(~rows.test)
        self._report(
            self._study.id or "",
            straddles[patient],
            "of a patient who has both training and test rows",
            "Give each patient one split.",
        )
        return rows

    def sites(self, column: str) -> tuple[list[str], Array]:
        """The sites' names, each in its most common spelling, and [row] which one."""
        if column not in self._table.columns:
            return [], np.zeros(self._length, dtype=int)
        cells, index = self._cells(column)
        self._report(column, np.array([not c for c in cells], bool)[index], "empty", "Name a site.")
        names: dict[str, str] = {}
        for cell, _ in Counter(dict(zip(cells, np.bincount(index), strict=True))).most_common():
            names.setdefault(cell.casefold(), cell)
        if len(names) > MAX_SITES:
            raise InputError(f'"{column}" names {len(names):,} sites; the limit is {MAX_SITES:,}.')
        if len(names) > max(self._length / 3, 10):
            raise InputError(
                f'"{column}" has {len(names):,} values in {self._length:,} rows, so it looks like '
                "an identifier and not a column of sites."
            )
        place = {key: at for at, key in enumerate(names)}
        return list(names.values()), np.array([place[c.casefold()] for c in cells], int)[index]

    def texts(self, column: str, *, required: bool = False) -> list[str]:
        """[row], trimmed."""
        if column not in self._table.columns:
            return []
        cells, index = self._cells(column)
        if required:
            empty = np.array([not cell for cell in cells], bool)[index]
            self._report(column, empty, "missing", "Give every row one.")
        return [cells[at] for at in index]

    def _outcome(self) -> Array:
        """[row] the class, or -1."""
        column, groups = self._study.outcome.column, self._study.outcome.groups
        if column not in self._table.columns:
            return np.zeros(self._length, dtype=int)
        codes = self._codes(column, [value for group in groups.values() for value in group], [])
        drops = self._study.outcome.unknown == "drop"
        if not drops and self._study.preprocessing.incomplete_rows != "drop":
            self._report(
                column,
                codes == _MISSING,
                "missing",
                'Leave these rows out, or give the outcome unknown = "drop" in the study.',
            )
        self._report(
            column,
            (codes == _UNKNOWN) & (not drops),
            "in no class of the study's outcome",
            "Respell them in a mapping, or list them in the study.",
        )
        classes = np.repeat(np.arange(len(groups)), [len(group) for group in groups.values()])
        return np.where(codes < 0, -1, classes[codes])

    def _test(self) -> Array:
        split = self._study.validation.split
        if not split or split.column not in self._table.columns:
            return np.zeros(self._length, dtype=bool)
        codes = self._codes(split.column, split.test, [])
        self._report(split.column, codes == _MISSING, "missing", "Give every row a split.")
        return codes >= 0

    @property
    def _identifies(self) -> bool:
        """False at a site that says it has no identifiers, where each row is then a patient."""
        column = self._study.id or ""
        return column in self._table.columns and not self._table.mapping.of(column).absent

    def _patients(self, site: Array | None) -> tuple[Array, Array]:
        """[row] the patient, numbered in order of first appearance, and the identifier's hash."""
        column = self._study.id
        if not column or not self._identifies:
            return np.arange(self._length), np.empty(0)
        cells, index = self._identifiers(column)
        is_rounded = pc.match_substring_regex(pa.array(cells, pa.string()), identifiers.DESTROYED)
        self._report(
            column, np.asarray(is_rounded)[index], identifiers.ROUNDED, identifiers.EXPORT_AGAIN
        )
        listed = *self._study.missing, *self._table.mapping.missing
        absent = {"", *(value for value in listed if isinstance(value, str))}
        empty = np.array([cell in absent for cell in cells], bool)[index]
        self._report(column, empty, "missing", "Give every row an identifier.")
        patient = pa.array([cell.casefold() for cell in cells], pa.string()).dictionary_encode()
        code = patient.indices.to_numpy().astype(np.int64)[index]
        identifier = _text_hashes(patient.dictionary)[code]
        if site is not None:
            code += site * len(cells)
        numbered = pa.array(code).dictionary_encode().indices.to_numpy()
        return np.asarray(numbered, dtype=np.int64), identifier

    def _identity(self) -> Array:
        column = self._study.id
        if not (self._study.privacy and column and self._identifies):
            return np.empty(0)
        cells, index = self._identifiers(column)
        digests = (hashlib.blake2b(c.casefold().encode(), digest_size=8).digest() for c in cells)
        return np.asarray(np.frombuffer(b"".join(digests), "<u8")[index])

    def _identifiers(self, column: str) -> tuple[list[str], Array]:
        cells, index = distinct(self._table.columns[column])
        return self._table.mapping.identifiers(pa.array(cells, pa.string())).to_pylist(), index

    def _levels(self, name: str, feature: Category) -> Array:
        codes = self._codes(name, feature.levels, feature.missing)
        if feature.invalid == "error":
            levels = ", ".join(map(label, feature.levels[:12]))
            self._report(
                name,
                codes == _UNKNOWN,
                f"not among the levels {levels}{', ...' if feature.levels[12:] else ''}",
                'Respell them in a mapping, add the level, or set invalid = "missing".',
            )
        elif unknown := int(np.sum(codes == _UNKNOWN)):
            self.counts[f"{name}: unknown levels, which count as missing"] = unknown
        return np.where(codes < 0, np.nan, codes)

    def _missing(self, name: str, listed: Sequence[Any]) -> set[str | float]:
        mapping = self._table.mapping
        every = "", *self._study.missing, *mapping.missing, *mapping.of(name).missing, *listed
        return set(map(spelling, every))

    def _codes(self, name: str, listed: Sequence[Any], missing: Sequence[Any]) -> Array:
        """[row]: the place in `listed` of the cell, or of the name that the file gives its code."""
        match, own = _matcher(listed, self._missing(name, missing)), self._table.mapping.of(name)
        if own.converts:
            self._problems.append(f'"{name}" is not a number, so map its levels instead of a unit.')
        respelt, targets = _matcher(list(own.levels), set()), list(own.levels.values())
        named = {spelling(code): text for code, text in self._table.labels.get(name, {}).items()}
        cells, index = self._cells(name)
        codes, doubtful = [], []
        for cell in cells:
            readings = [cell, named.get(spelling(cell), cell)]
            mapped = [label(targets[at]) for at in map(respelt, readings) if at >= 0]
            found = set(map(match, mapped[:1] or readings))
            codes.append(max(found))
            doubtful.append(len(found - {_UNKNOWN}) > 1)
        self._report(
            name,
            np.array(doubtful, bool)[index],
            "one level by its code and another by the file's name for that code",
            "Say which under levels in a mapping.",
        )
        return np.asarray(np.array(codes, dtype=int)[index])

    def _cells(self, name: str) -> tuple[list[str], Array]:
        cells, index = distinct(self._table.columns[name])
        if name == self._study.id and (digits := self._table.mapping.id_digits):
            cells = [cell.zfill(digits) if cell.isdigit() else cell for cell in cells]
        return cells, index

    @cached_property
    def _marks(self) -> numbers.Marks:
        return number_marks(self._table)

    def _numbers(self, name: str, feature: Number) -> Array:
        mapping, (low, high) = self._table.mapping, feature.range
        column, own = self._table.columns[name], mapping.of(name)
        if own.levels:
            (cells, index), respelt = distinct(column), _matcher(list(own.levels), set())
            targets = list(map(label, own.levels.values()))
            cells = [targets[at] if (at := respelt(cell)) >= 0 else cell for cell in cells]
            column = pa.chunked_array([pa.array(cells, pa.string()).take(index)])
        missing = self._missing(name, feature.missing)
        values, wordy, doubtful, comparators = numbers.parse(
            column, missing, mapping.decimal, self._marks
        )
        if limits := int(np.sum(comparators >= 0)):
            self.counts[f'{name}: results such as "<1", which count as their limit'] = limits
        if own.converts:
            values = values * own.multiply + own.add
        outside = (values < low) | (values > high)
        self._report(name, doubtful, numbers.DOUBTFUL, numbers.SAY_WHICH_MARK)
        if feature.invalid == "missing" and (invalid := int(np.sum(wordy | outside))):
            self.counts[f"{name}: texts and values out of range, which count as missing"] = invalid
        if feature.invalid == "error":
            self._report(
                name,
                wordy,
                "text where a number belongs",
                'Correct them, list them under missing, or set invalid = "missing".',
            )
            self._report(
                name,
                outside,
                f"outside {low:g} to {high:g}",
                'Correct them, convert their unit in a mapping, or set invalid = "missing".',
            )
        return np.where(outside, np.nan, values) if outside.any() else values

    def _report(self, name: str, wrong: Array, what: str, advice: str) -> None:
        if not (count := int(wrong.sum())):
            return
        at = np.flatnonzero(wrong)[:_SHOWN]
        rows = ", ".join(map(str, self._table.lines[at])) + (", ..." if count > _SHOWN else "")
        cell = self._table.columns[name][at[0]].as_py()
        first = "" if cell is None else str(cell)[:40]
        example = f'; the first is "{first}"' if first.strip() else ""
        values, where = (f"{count:,} values are", "rows") if count > 1 else ("1 value is", "row")
        self._problems.append(
            f'{self._table.name}, column "{name}": {values} {what} ({where} {rows}{example}). '
            + advice
        )


def number_marks(table: Table) -> numbers.Marks:
    """What the columns that were read show of the table's decimal mark."""
    return numbers.marks_of(table.columns.values(), semicolons=table.semicolons)


def distinct(column: Any) -> tuple[list[str], Array]:
    """A column's distinct cells as trimmed text, and [row] which one."""
    coded = column.combine_chunks().dictionary_encode("encode")
    cells = coded.dictionary.cast(pa.string()).fill_null("")
    cells = pc.replace_substring_regex(cells, r'^\s+"(.*)"\s*$', r"\1")
    return pc.utf8_trim_whitespace(cells).to_pylist(), coded.indices.to_numpy()


def _text_hashes(texts: Any) -> Array:
    """[text]: a 64-bit hash of each Arrow string, as a fixed random linear form of its bytes.

    Sites store what they derive from it, so it must stay the same from release to release.
    """
    lengths = pc.binary_length(texts).to_numpy()
    if not lengths.any():
        return np.zeros(len(texts), np.uint64)
    starts, data = lengths.cumsum() - lengths, np.frombuffer(texts.buffers()[2], np.uint8)
    factors = np.frombuffer(hashlib.shake_128(b"identifier").digest(8 * int(lengths.max())), "<u8")
    hashes, longer = np.zeros(len(texts), np.uint64), np.arange(len(texts))
    for place, factor in enumerate(factors):
        longer = longer[lengths[longer] > place]
        hashes[longer] += data[starts[longer] + place] * factor
    return hashes


def _matcher(listed: Sequence[Any], missing: set[str | float]) -> Callable[[str], int]:
    """Gives a cell's place in `listed`: matched exactly if possible, and else by `spelling`."""
    exact = {label(value).strip().casefold(): code for code, value in enumerate(listed)}
    loose, spellings = dict.fromkeys(missing, _MISSING), Counter(map(spelling, listed))
    for code, value in enumerate(listed):
        loose[spelling(value)] = code if spellings[spelling(value)] == 1 else _UNKNOWN
    return lambda cell: exact.get(cell.strip().casefold(), loose.get(spelling(cell), _UNKNOWN))
