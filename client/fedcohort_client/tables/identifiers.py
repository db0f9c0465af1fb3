"""Restores identifiers that a program took for numbers, in tables and in raw records alike.

Leading zeros are part of an identifier, so 007 and 7 are different patients.
"""

from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

# What is still written so after `restored` has lost digits.
DESTROYED = r"^\d([.,]\d+)?[eE]\+\d\d?$"
ROUNDED = "an identifier that a spreadsheet has rounded"
EXPORT_AGAIN = "Export the identifiers again, as text."

_WITH_ZERO_DECIMALS = r"^(-?\d{1,15})[.,]00?$"
_IN_THOUSANDS = r"^[1-9]\d{0,2}(,\d{3})+$"


def restored(cells: Any) -> Any:
    """Rewrite Arrow text with 1000 in place of 1000.0, 1,000 and 1e+03."""
    cells = pc.replace_substring_regex(cells, _WITH_ZERO_DECIMALS, r"\1")
    is_grouped = pc.match_substring_regex(cells, _IN_THOUSANDS)
    cells = pc.if_else(is_grouped, pc.replace_substring(cells, ",", ""), cells)
    has_exponent = pc.match_substring_regex(cells, DESTROYED)
    with_exponent = pc.unique(cells.filter(has_exponent))
    if not len(with_exponent):
        return cells
    in_full = pa.array(map(_in_full, with_exponent.to_pylist()), cells.type)
    return pc.coalesce(in_full.take(pc.index_in(cells, with_exponent)), cells)


def _in_full(cell: str) -> str:
    """Write a number without its exponent, if that can be done exactly.

    R and Python write a small e, and drop only zeros. A spreadsheet drops any digits.
    """
    number = Decimal(cell.replace(",", "."))
    is_exact = number < 2**53 and ("e" in cell or number.as_tuple().exponent == 0)
    return str(int(number)) if is_exact and number == int(number) else cell
