"""What a column seems to be: the identifier, something to leave out, a number or a category."""

import math
import re
from statistics import NormalDist
from typing import Any

import numpy as np

from fedcohort.drafting.column import MOST_LEVELS, Column, as_written
from fedcohort_core.arrays import Array
from fedcohort_core.site.site import MIN_CELL

_MOST_CODES, _FEW = 6, 10
# A range reaches this many standard deviations from the median.
_DEVIATIONS = 6
_CONSTANT = "it is empty, or nearly constant"
_SENTINELS = -9999, -999, -99, -9, -1, 99, 999, 9999, 99999
# Each is matched against a whole name, as its words in lower case.
_SERIAL = "(id|no|nr|num|number|code|key)"
_PATIENT = (
    rf"(patient|pat|pt|subject|subj|participant|person) ?{_SERIAL}?|mrn|pid|usubjid|nhs {_SERIAL}"
)
# A study's or a registry's own name for a patient, or for a stay that has several rows.
_ENROLLED = (
    "(.* )?(patient|subject|participant|record|case|study|registry|chart|enrol?lment|screening"
    f"|randomi[sz]ation|member|client|resident|respondent|individual|donor|child) ?{_SERIAL}"
    "|(encounter|admission|hadm|stay|icustay) ?id"
)
_ID = rf"(.* )?(id|mrn|identifier|uuid)|unnamed|(record|case|encounter|accession) ?{_SERIAL}?"
_PERSON = "((patient|full|first|last|given|family) ?)?name|(.* )?surname"
_STAFF = "(attending|doctor|physician|surgeon|nurse|clinician|provider)( name)?"
_PERSONAL = "(.* )?(name|ssn|email|phone|telephone|address|zip|zipcode|postcode|dob)( .*)?"
_PLACE = "site|hospital|centre|center|clinic|institution|dataset|split|fold"
_SITE = rf"(study )?({_PLACE})( {_SERIAL}| name)?"


def _called(column: Column, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, " ".join(column.words)))


def choose_identifier(columns: list[Column]) -> Column | None:
    """A patient's before a visit's, which would split a patient."""
    patients = [c for c in columns if _called(c, _PATIENT) and c.kinds > _FEW]
    others = (c for c in columns if not _called(c, f"{_SITE}|{_PERSONAL}") and _identifies(c))
    candidates = (
        c
        for c in others
        if _called(c, "id|record") or _numbers_the_enrolled(c) or c.kinds > len(c.patient) / 2
    )
    return min(patients or candidates, key=lambda column: column.kinds, default=None)


def _numbers_the_enrolled(column: Column) -> bool:
    """Whether it identifies patients, however often its values repeat.

    With few values, such a name belongs to a trial in a pooled table, or counts a patient's rows.
    """
    return _called(column, _ENROLLED) and column.kinds > 2 * _FEW


def _identifies(column: Column) -> bool:
    if _numbers_the_enrolled(column):
        return True
    if _called(column, f"{_PATIENT}|{_ID}") and (column.kinds > _FEW or "id" in column.words):
        return True
    if column.kinds <= 2 * _FEW:
        return False
    if not column.is_numeric:
        return column.kinds > 0.9 * int(np.sum(column.levels[1] >= 0)) and not column.is_date
    values, rows = column.values, column.numbers.values[~np.isnan(column.numbers.values)]
    if not column.is_whole or (values[0] < 1e4 and column.kinds < 0.98 * len(rows)):
        return False
    counts_up = np.ptp(values) < 2 * len(values) or (np.diff(rows) > 0).all()
    # Measurements heap up in the middle of their range, and serial numbers don't.
    even = values[0] >= 1e5 and np.ptp(np.percentile(values, [25, 75])) > 0.4 * np.ptp(values)
    numbered = _called(column, f".* {_SERIAL}|.*(nummer|numero)")
    return bool(
        numbered or (len(values) > 0.98 * len(rows) and (counts_up or even or values[0] >= 1e8))
    )


def objection(column: Column) -> str | None:
    many = column.kinds > _FEW and not (column.is_numeric and not column.is_whole)
    if _called(column, _SITE):
        return "it seems to name the site or the split"
    if _called(column, f"{_PERSON}|{_STAFF}") or (many and _called(column, _PERSONAL)):
        return "it may identify a person"
    if _identifies(column):
        return "it looks like an identifier"
    if (many and "date" in column.words) or (not column.is_numeric and column.is_date):
        return "it is a date, which may identify a patient"
    return None


def entry_of(column: Column) -> tuple[dict[str, Any], Array] | str:
    """Its entry in [features] and [row] its values; or why it has none.

    A rare value leaves the same trace in the entry as an empty cell, so none is seen to exist.
    """
    if column.is_numeric and (
        column.table.mapping.of(column.name).converts or not _is_coded(column)
    ):
        return _number(column)
    (levels, codes), common = column.levels, column.patients >= MIN_CELL
    if len(levels) > _FEW and all(re.match(r"-?[\d.,]+ ?\D+$", str(level)) for level in levels):
        return "its cells have a unit or a sign such as % after each number"
    kept = np.append(common, False)[codes]
    if common.sum() > MOST_LEVELS or kept.sum() < np.sum(codes >= 0) / 2:
        return "it has too many different values"
    if common.sum() < 2:
        return _CONSTANT
    listed = [level for level, is_common in zip(levels, common, strict=True) if is_common]
    if not any(isinstance(level, str) for level in listed):
        listed.sort()
    entry = {"type": "category", "levels": listed}
    return entry | ({} if kept.all() else {"invalid": "missing"}), np.where(kept, codes, np.nan)


def _is_coded(column: Column) -> bool:
    """Whether a numeric column holds a few common codes, apart from a handful of patients."""
    if column.kinds >= _MOST_CODES + MIN_CELL:
        return False
    (levels, codes), common = column.levels, column.patients >= MIN_CELL
    listed = [level for level, is_common in zip(levels, common, strict=True) if is_common]
    has_fractions = any(isinstance(level, float) for level in listed)
    others = column.count(np.append(~common, False)[codes])
    return others < MIN_CELL and len(listed) <= (2 if has_fractions else _MOST_CODES)


def _number(column: Column) -> tuple[dict[str, Any], Array] | str:
    own, cells = column.table.mapping.of(column.name), column.numbers.values
    codes = _sentinels(column.values)
    values = np.where(np.isin(cells, codes), np.nan, cells) * own.multiply + own.add
    if column.count(known := ~np.isnan(values)) <= 2 * MIN_CELL:
        return "too few patients have it"
    if (ends := _range(values[known], column.patient[known])) is None:
        return _CONSTANT
    entry: dict[str, Any] = {"type": "number", "range": ends}
    if common_codes := [code for code in codes if column.count(cells == code) >= MIN_CELL]:
        entry["missing"] = common_codes
    values[(values < ends[0]) | (values > ends[1])] = np.nan
    if (np.isnan(values) & ~np.isin(cells, common_codes)).any():
        entry["invalid"] = "missing"
    return entry, values


def _sentinels(values: Array) -> list[int]:
    """The usual codes for a missing value, where they stand far from all the other values."""
    if len(rest := values[~np.isin(values, _SENTINELS)]) < 2:
        return []
    low, high = rest[0] - np.ptp(rest), rest[-1] + np.ptp(rest)
    low = min(rest[0] / 2, 0) if rest[0] >= _FEW else low
    return [code for code in _SENTINELS if code in values and not low <= code <= high]


def _range(values: Array, patient: Array) -> list[float] | None:
    """Round numbers well outside the data, or None if nearly all patients have one value.

    The ends are extrapolated from the tenth highest and the tenth lowest patient, as if the values
    were normal on either side of the median. So no rarer extreme can move them.
    """
    lowest, highest = np.full((2, patient.max() + 1), [[np.inf], [-np.inf]])
    np.minimum.at(lowest, patient, values)
    np.maximum.at(highest, patient, values)
    low = float(np.partition(lowest, MIN_CELL - 1)[MIN_CELL - 1])
    high = float(np.partition(highest, -MIN_CELL)[-MIN_CELL])
    if low >= high:
        return None
    median, half = float(np.clip(np.median(values), low, high)), (high - low) / 2
    stretch = _DEVIATIONS / NormalDist().inv_cdf(1 - MIN_CELL / np.isfinite(lowest).sum())
    below, above = stretch * max(median - low, half), stretch * max(high - median, half)
    step = 10.0 ** math.floor(math.log10((below + above) / 4))
    ends = math.floor((median - below) / step) * step, math.ceil((median + above) / step) * step
    return [
        as_written(f"{end:.12g}") for end in (max(ends[0], 0) if low >= 0 else ends[0], ends[1])
    ]
