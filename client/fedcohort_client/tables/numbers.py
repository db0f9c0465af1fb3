"""Reads a column's numbers, however its text writes them, in tables and in raw records alike.

Spaces and apostrophes can only mark thousands. Most cells with a comma or a point show which is the
decimal mark. Those that don't, such as 1,234 and 1.234, go by the other cells of their column, then
by the table's other columns, and are otherwise in doubt.
"""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedcohort_core.arrays import Array

# The ways in which databases, spreadsheets and statistical programs write an empty cell.
USUAL_MISSING = "?", "NA", "N/A", "#N/A", "NaN", "NULL", "."
COMPARATORS = "<", "<=", ">=", ">"
DOUBTFUL = "written with a comma or point that could mark decimals or thousands"
SAY_WHICH_MARK = 'Say which mark is the decimal one in a mapping, as decimal = "," or ".".'

_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$"
_LIMIT = r"^(?P<comparator><=|>=|<|>)\s*[+-]?[.,]?\d"
_SPACE = "[ '\N{RIGHT SINGLE QUOTATION MARK}\\p{Zs}]"
_SIGNS = {
    "\N{MINUS SIGN}": "-",
    "\N{LESS-THAN OR EQUAL TO}": "<=",
    "\N{GREATER-THAN OR EQUAL TO}": ">=",
}
_SAMPLE_ROWS = 1_000


class Numbers(NamedTuple):
    """A column read as numbers. Each field is [row].

    values: NaN if missing or `wordy`.
    wordy: whether the cell is text where a number belongs.
    doubtful: whether its comma or point could be read two ways.
    comparators: the place in COMPARATORS of a result such as "<1.0", whose value is 1; else -1.
    """

    values: Array
    wordy: Array
    doubtful: Array
    comparators: Array


class Marks(NamedTuple):
    """Whether some cell shows that the decimal mark is a comma, or that it is a point.

    semicolons: whether they separate the table's cells, as where a point may mark thousands.
    """

    comma: bool = False
    point: bool = False
    semicolons: bool = False


def marks_of(columns: Iterable[Any], *, semicolons: bool) -> Marks:
    """Find what the first rows of a table's columns show of its decimal mark."""
    shown = []
    for column in columns:
        if pa.types.is_string(column.type):
            text, _ = _tidied(column[:_SAMPLE_ROWS])
            shown.append(_shown_marks(text))
    return Marks(
        comma=any(marks.comma for marks in shown),
        point=any(marks.point for marks in shown),
        semicolons=semicolons,
    )


def parse(
    column: Any, missing: Collection[str | float], decimal: str | None, table: Marks
) -> Numbers:
    """Read an Arrow column as numbers.

    missing: the cells that mean "missing", as `spelling` gives them.
    decimal: the decimal mark, if the site has said.
    table: what the whole table shows of that mark.
    """
    wordy = np.zeros(len(column), dtype=bool)
    doubtful = np.zeros(len(column), dtype=bool)
    comparators = np.full(len(column), -1, dtype=np.int8)
    if pa.types.is_string(column.type):
        may_group_by_points = decimal == "," or (not decimal and _suggests_commas(table))
        plain = None if may_group_by_points else _plain(column)
        if plain is None:
            text, comparators = _tidied(column, [cell for cell in missing if isinstance(cell, str)])
            if decimal is None:
                text, doubtful = _with_likely_marks(text, table)
            else:
                text = _with_decimal_mark(text, decimal)
            is_valid = pc.match_substring_regex(text, _NUMBER).fill_null(True)
            plain = pc.if_else(is_valid, text, None)
            wordy = ~np.asarray(is_valid)
        column = plain
    values: Array = column.cast(pa.float64(), safe=False).to_numpy()
    if codes := [code for code in missing if isinstance(code, float)]:
        values = np.where(np.isin(values, codes) & (comparators < 0), np.nan, values)
    return Numbers(values, wordy, doubtful, np.where(wordy, -1, comparators))


def _suggests_commas(table: Marks) -> bool:
    return not table.point and (table.comma or table.semicolons)


def _plain(column: Any) -> Any:
    """Return the numbers, if every cell is empty or a finite number as Arrow writes it."""
    try:
        empty = pc.equal(column, "")
        filled = pc.if_else(empty, None, column) if pc.any(empty).as_py() else column
        numbers = filled.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    return numbers if pc.all(pc.is_finite(numbers), min_count=0).as_py() else None


def _tidied(column: Any, missing: Collection[str] = ()) -> tuple[Any, Array]:
    """Return the cells without comparators or thousands' spaces, and [row] the comparators."""
    # A space before a cell's quotes hides them from the parser.
    text = pc.utf8_lower(pc.utf8_trim(pc.utf8_trim_whitespace(column), '"'))
    text = pc.if_else(pc.is_in(text, pa.array(["", *missing], text.type)), None, text)
    comparators = np.full(len(text), -1, dtype=np.int8)
    if not _matches(text, r"[^\d.,-]").any():
        return text, comparators
    for sign, plain in _SIGNS.items():
        text = pc.replace_substring(text, sign, plain)
    written = pc.struct_field(pc.extract_regex(text, _LIMIT), "comparator")
    comparators[:] = pc.index_in(written, pa.array(COMPARATORS)).fill_null(-1)
    text = pc.if_else(comparators >= 0, pc.utf8_ltrim(text, "<>= "), text)
    is_spaced = _matches(text, rf"^[+-]?\d{{1,3}}({_SPACE}\d{{3}})+([.,]\d*)?$")
    return pc.if_else(is_spaced, pc.replace_substring_regex(text, _SPACE, ""), text), comparators


def _reads_with(text: Any, decimal: str) -> Array:
    """Whether each cell is a number with that decimal mark, grouped in thousands or in lakhs."""
    group = "[.]" if decimal == "," else ","
    grouped = rf"[1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d?({group}\d\d)+{group}\d{{3}}"
    return _matches(text, rf"^[+-]?(\d*|{grouped})([{decimal}]\d*)?(e[+-]?\d+)?$")


def _shown_marks(text: Any) -> Marks:
    with_comma = _reads_with(text, ",")
    with_point = _reads_with(text, ".")
    return Marks(
        comma=bool((with_comma & ~with_point).any()), point=bool((with_point & ~with_comma).any())
    )


def _with_decimal_mark(text: Any, decimal: str) -> Any:
    """Rewrite cells with a decimal point and no thousands marks, or as "?" if they can't be."""
    ungrouped = pc.replace_substring(text, "." if decimal == "," else ",", "")
    is_readable = _reads_with(text, decimal) | np.asarray(text.is_null())
    return pc.if_else(is_readable, pc.replace_substring(ungrouped, ",", "."), "?")


def _with_likely_marks(text: Any, table: Marks) -> tuple[Any, Array]:
    """Rewrite each cell by its likely decimal mark, and return [row] whether that is a guess."""
    with_comma = _reads_with(text, ",")
    with_point = _reads_with(text, ".")
    has_comma = _matches(text, ",")
    has_point = _matches(text, r"\.")
    is_ambiguous = with_comma & with_point & (has_comma | has_point)
    shows_comma = (with_comma & ~with_point).any()
    shows_point = (with_point & ~with_comma).any()
    if shows_comma != shows_point:
        takes_comma = is_ambiguous & shows_comma
        doubtful = np.zeros(len(text), dtype=bool)
    elif shows_comma and shows_point:
        takes_comma = has_comma
        doubtful = is_ambiguous
    else:
        is_comma_likely = table.comma and not table.point
        takes_comma = has_comma
        doubtful = is_ambiguous & np.where(has_comma, not is_comma_likely, _suggests_commas(table))
    takes_comma = np.where(is_ambiguous, takes_comma, with_comma)
    by_comma = _with_decimal_mark(text, ",")
    by_point = _with_decimal_mark(text, ".")
    return pc.if_else(takes_comma, by_comma, by_point), doubtful


def _matches(text: Any, pattern: str) -> Array:
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(False))
