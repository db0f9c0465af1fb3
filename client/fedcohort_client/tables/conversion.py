"""Converts a table's cells to the study's types, and reports every problem at once."""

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

_MISSING = -1
_UNKNOWN = -2
_ROWS_SHOWN = 5
_LEVELS_SHOWN = 12
# So many columns fill a cache line of a row.
_BLOCK_COLUMNS = 8


class Converter:
    """Converts one table for one study, collecting its problems until it is asked to raise them.

    counts: the cells that were not read as they stand, by what they are.
    """

    def __init__(self, study: Study, table: Table) -> None:
        self._study = study
        self._table = table
        self._problems = list(table.absent)
        self._length = len(table.lines)
        self.counts: dict[str, int] = {}

    def raise_problems(self) -> None:
        """Raise one InputError for all the problems so far, if there are any."""
        if self._problems:
            raise InputError("\n".join(self._problems))

    def finish(self) -> None:
        """Raise any problems, or else give the table's memory back."""
        self.raise_problems()
        self._table.columns.clear()
        pa.default_memory_pool().release_unused()

    def values(self) -> Array:
        """Convert the features to [row, feature] numbers or levels' codes, NaN where missing."""
        features = list(self._study.features.items())
        values = np.empty((self._length, len(features)))
        for start in range(0, len(features), _BLOCK_COLUMNS):
            block = slice(start, start + _BLOCK_COLUMNS)
            columns = [self._feature(name, feature) for name, feature in features[block]]
            values[:, block] = np.transpose(columns)
        return values

    def _feature(self, name: str, feature: Number | Category) -> Array:
        if name not in self._table.columns:
            return np.full(self._length, np.nan)
        if isinstance(feature, Number):
            return self._numbers(name, feature)
        return self._levels(name, feature)

    def rows(self, site: Array | None = None, *, allow_empty: bool = False) -> Rows:
        """Convert the features, outcome, split and identifiers to the study's rows.

        site: [row], where one table holds several sites, whose identifiers may coincide.
        """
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
        is_in_both_splits = rows.by_patient(rows.test) & rows.by_patient(~rows.test)
        self._report(
            self._study.id or "",
            is_in_both_splits[patient],
            "of a patient who has both training and test rows",
            "Give each patient one split.",
        )
        return rows

    def sites(self, column: str) -> tuple[list[str], Array]:
        """Return the sites' names, each in its most common spelling, and [row] which one."""
        if column not in self._table.columns:
            return [], np.zeros(self._length, dtype=int)
        cells, cell_of_row = self._cells(column)
        is_empty = np.array([not cell for cell in cells], bool)
        self._report(column, is_empty[cell_of_row], "empty", "Name a site.")
        rows_of_cell = Counter(dict(zip(cells, np.bincount(cell_of_row), strict=True)))
        names: dict[str, str] = {}
        for cell, _ in rows_of_cell.most_common():
            names.setdefault(cell.casefold(), cell)
        if len(names) > MAX_SITES:
            raise InputError(f'"{column}" names {len(names):,} sites; the limit is {MAX_SITES:,}.')
        if len(names) > max(self._length / 3, 10):
            raise InputError(
                f'"{column}" has {len(names):,} values in {self._length:,} rows, so it looks like '
                "an identifier and not a column of sites."
            )
        site_of_key = {key: site for site, key in enumerate(names)}
        site_of_cell = np.array([site_of_key[cell.casefold()] for cell in cells], int)
        return list(names.values()), site_of_cell[cell_of_row]

    def texts(self, column: str, *, required: bool = False) -> list[str]:
        """Return each row's cell as trimmed text, or nothing if the column is absent."""
        if column not in self._table.columns:
            return []
        cells, cell_of_row = self._cells(column)
        if required:
            is_empty = np.array([not cell for cell in cells], bool)[cell_of_row]
            self._report(column, is_empty, "missing", "Give every row one.")
        return [cells[index] for index in cell_of_row]

    def _outcome(self) -> Array:
        """Return [row] the class, or -1 for a row that has none."""
        column = self._study.outcome.column
        groups = self._study.outcome.groups
        if column not in self._table.columns:
            return np.zeros(self._length, dtype=int)
        codes = self._codes(column, [value for group in groups.values() for value in group], [])
        drops_unknown = self._study.outcome.unknown == "drop"
        if not drops_unknown and self._study.preprocessing.incomplete_rows != "drop":
            self._report(
                column,
                codes == _MISSING,
                "missing",
                'Leave these rows out, or give the outcome unknown = "drop" in the study.',
            )
        self._report(
            column,
            (codes == _UNKNOWN) & (not drops_unknown),
            "in no class of the study's outcome",
            "Respell them in a mapping, or list them in the study.",
        )
        class_of_code = np.repeat(np.arange(len(groups)), [len(group) for group in groups.values()])
        return np.where(codes < 0, -1, class_of_code[codes])

    def _test(self) -> Array:
        """Return [row] whether the study's split makes it a test row."""
        split = self._study.validation.split
        if not split or split.column not in self._table.columns:
            return np.zeros(self._length, dtype=bool)
        codes = self._codes(split.column, split.test, [])
        self._report(split.column, codes == _MISSING, "missing", "Give every row a split.")
        return codes >= 0

    @property
    def _identifies(self) -> bool:
        """Whether the site has identifiers. If it says it has none, each row is a patient."""
        column = self._study.id or ""
        return column in self._table.columns and not self._table.mapping.of(column).absent

    def _patients(self, site: Array | None) -> tuple[Array, Array]:
        """Return [row] the patient, numbered by first appearance, and the identifier's hash."""
        column = self._study.id
        if not column or not self._identifies:
            return np.arange(self._length), np.empty(0)
        cells, cell_of_row = self._identifiers(column)
        is_rounded = pc.match_substring_regex(pa.array(cells, pa.string()), identifiers.DESTROYED)
        self._report(
            column,
            np.asarray(is_rounded)[cell_of_row],
            identifiers.ROUNDED,
            identifiers.EXPORT_AGAIN,
        )
        listed = *self._study.missing, *self._table.mapping.missing
        missing_cells = {"", *(value for value in listed if isinstance(value, str))}
        is_empty = np.array([cell in missing_cells for cell in cells], bool)[cell_of_row]
        self._report(column, is_empty, "missing", "Give every row an identifier.")
        folded = pa.array([cell.casefold() for cell in cells], pa.string()).dictionary_encode()
        patient_key = folded.indices.to_numpy().astype(np.int64)[cell_of_row]
        identifier = _text_hashes(folded.dictionary)[patient_key]
        if site is not None:
            patient_key += site * len(cells)
        patient = pa.array(patient_key).dictionary_encode().indices.to_numpy()
        return np.asarray(patient, dtype=np.int64), identifier

    def _identity(self) -> Array:
        """Return [row] the identifier's cryptographic hash, which only a private study needs."""
        column = self._study.id
        if not (self._study.privacy and column and self._identifies):
            return np.empty(0)
        cells, cell_of_row = self._identifiers(column)
        digests = (
            hashlib.blake2b(cell.casefold().encode(), digest_size=8).digest() for cell in cells
        )
        return np.asarray(np.frombuffer(b"".join(digests), "<u8")[cell_of_row])

    def _identifiers(self, column: str) -> tuple[list[str], Array]:
        cells, cell_of_row = distinct(self._table.columns[column])
        restored = self._table.mapping.identifiers(pa.array(cells, pa.string()))
        return restored.to_pylist(), cell_of_row

    def _levels(self, name: str, feature: Category) -> Array:
        codes = self._codes(name, feature.levels, feature.missing)
        if feature.invalid == "error":
            levels = ", ".join(map(label, feature.levels[:_LEVELS_SHOWN]))
            if len(feature.levels) > _LEVELS_SHOWN:
                levels += ", ..."
            self._report(
                name,
                codes == _UNKNOWN,
                f"not among the levels {levels}",
                'Respell them in a mapping, add the level, or set invalid = "missing".',
            )
        elif unknown := int(np.sum(codes == _UNKNOWN)):
            self.counts[f"{name}: unknown levels, which count as missing"] = unknown
        return np.where(codes < 0, np.nan, codes)

    def _missing(self, name: str, listed: Sequence[Any]) -> set[str | float]:
        mapping = self._table.mapping
        cells = "", *self._study.missing, *mapping.missing, *mapping.of(name).missing, *listed
        return set(map(spelling, cells))

    def _codes(self, name: str, listed: Sequence[Any], missing: Sequence[Any]) -> Array:
        """Return [row] the place in `listed` of the cell, or of the file's name for its code."""
        code_of = _matcher(listed, self._missing(name, missing))
        entry = self._table.mapping.of(name)
        if entry.converts:
            self._problems.append(f'"{name}" is not a number, so map its levels instead of a unit.')
        place_in_mapping = _matcher(list(entry.levels), set())
        targets = list(entry.levels.values())
        labels = {spelling(code): text for code, text in self._table.labels.get(name, {}).items()}
        cells, cell_of_row = self._cells(name)
        codes = []
        is_doubtful = []
        for cell in cells:
            readings = [cell, labels.get(spelling(cell), cell)]
            places = [place for place in map(place_in_mapping, readings) if place >= 0]
            if places:
                readings = [label(targets[places[0]])]
            possible_codes = set(map(code_of, readings))
            codes.append(max(possible_codes))
            is_doubtful.append(len(possible_codes - {_UNKNOWN}) > 1)
        self._report(
            name,
            np.array(is_doubtful, bool)[cell_of_row],
            "one level by its code and another by the file's name for that code",
            "Say which under levels in a mapping.",
        )
        return np.asarray(np.array(codes, dtype=int)[cell_of_row])

    def _cells(self, name: str) -> tuple[list[str], Array]:
        cells, cell_of_row = distinct(self._table.columns[name])
        if name == self._study.id and (digits := self._table.mapping.id_digits):
            cells = [cell.zfill(digits) if cell.isdigit() else cell for cell in cells]
        return cells, cell_of_row

    @cached_property
    def _marks(self) -> numbers.Marks:
        return number_marks(self._table)

    def _numbers(self, name: str, feature: Number) -> Array:
        mapping = self._table.mapping
        entry = mapping.of(name)
        low, high = feature.range
        column = self._table.columns[name]
        if entry.levels:
            column = _respelt(column, entry.levels)
        missing = self._missing(name, feature.missing)
        values, wordy, doubtful, comparators = numbers.parse(
            column, missing, mapping.decimal, self._marks
        )
        if limits := int(np.sum(comparators >= 0)):
            self.counts[f'{name}: results such as "<1", which count as their limit'] = limits
        if entry.converts:
            values = values * entry.multiply + entry.add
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

    def _report(self, name: str, is_wrong: Array, what: str, advice: str) -> None:
        """Add a problem that names the first wrong rows of a column, if any row is wrong."""
        count = int(is_wrong.sum())
        if not count:
            return
        shown = np.flatnonzero(is_wrong)[:_ROWS_SHOWN]
        rows = ", ".join(map(str, self._table.lines[shown]))
        if count > _ROWS_SHOWN:
            rows += ", ..."
        cell = self._table.columns[name][shown[0]].as_py()
        first = "" if cell is None else str(cell)[:40]
        example = f'; the first is "{first}"' if first.strip() else ""
        values = f"{count:,} values are" if count > 1 else "1 value is"
        where = "rows" if count > 1 else "row"
        self._problems.append(
            f'{self._table.name}, column "{name}": {values} {what} ({where} {rows}{example}). '
            + advice
        )


def number_marks(table: Table) -> numbers.Marks:
    """Find what the columns that were read show of the table's decimal mark."""
    return numbers.marks_of(table.columns.values(), semicolons=table.semicolons)


def distinct(column: Any) -> tuple[list[str], Array]:
    """Return a column's distinct cells as trimmed text, and [row] which one."""
    coded = column.combine_chunks().dictionary_encode("encode")
    cells = coded.dictionary.cast(pa.string()).fill_null("")
    cells = pc.replace_substring_regex(cells, r'^\s+"(.*)"\s*$', r"\1")
    return pc.utf8_trim_whitespace(cells).to_pylist(), coded.indices.to_numpy()


def _respelt(column: Any, levels: dict[str, Any]) -> Any:
    """Replace each cell that a mapping's `levels` lists by the study's spelling."""
    cells, cell_of_row = distinct(column)
    place_in_mapping = _matcher(list(levels), set())
    targets = list(map(label, levels.values()))
    respelt = []
    for cell in cells:
        place = place_in_mapping(cell)
        respelt.append(targets[place] if place >= 0 else cell)
    return pa.chunked_array([pa.array(respelt, pa.string()).take(cell_of_row)])


def _text_hashes(texts: Any) -> Array:
    """Hash each Arrow string to 64 bits, as a fixed random linear form of its bytes.

    Sites store what they derive from it, so it must stay the same from release to release.
    """
    lengths = pc.binary_length(texts).to_numpy()
    hashes = np.zeros(len(texts), np.uint64)
    if not lengths.any():
        return hashes
    starts = lengths.cumsum() - lengths
    _, _, characters = texts.buffers()
    all_bytes = np.frombuffer(characters, np.uint8)
    factors = np.frombuffer(hashlib.shake_128(b"identifier").digest(8 * int(lengths.max())), "<u8")
    unfinished = np.arange(len(texts))
    for place, factor in enumerate(factors):
        unfinished = unfinished[lengths[unfinished] > place]
        hashes[unfinished] += all_bytes[starts[unfinished] + place] * factor
    return hashes


def _matcher(listed: Sequence[Any], missing: set[str | float]) -> Callable[[str], int]:
    """Make a function that gives a cell's place in `listed`, or _MISSING or _UNKNOWN.

    A cell is matched exactly if possible, and else by `spelling`.
    """
    exact = {label(value).strip().casefold(): code for code, value in enumerate(listed)}
    loose = dict.fromkeys(missing, _MISSING)
    spellings = Counter(map(spelling, listed))
    for code, value in enumerate(listed):
        loose[spelling(value)] = code if spellings[spelling(value)] == 1 else _UNKNOWN
    return lambda cell: exact.get(cell.strip().casefold(), loose.get(spelling(cell), _UNKNOWN))
