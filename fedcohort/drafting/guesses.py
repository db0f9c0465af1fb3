"""Guesses what a column is: the identifier, something to leave out, a number or a category."""

import math
import re
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from fedcohort.drafting.column import MOST_LEVELS, Column, as_written
from fedcohort_core.arrays import Array
from fedcohort_core.site.site import MIN_CELL

_MOST_CODES = 6
_FEW = 10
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


class Feature(NamedTuple):
    """A column as a study would read it.

    entry: its line in [features].
    values: [row] the number or the level's code, or NaN where the entry counts it as missing.
    """

    entry: dict[str, Any]
    values: Array


def _called(column: Column, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, " ".join(column.words)))


def choose_identifier(columns: list[Column]) -> Column | None:
    """Find the column that identifies patients, if there is one.

    The one with the fewest values is taken, since a visit's identifier would split a patient.
    """
    candidates = [
        column for column in columns if _called(column, _PATIENT) and column.distinct_count > _FEW
    ]
    if not candidates:
        candidates = list(filter(_may_identify_patients, columns))
    return min(candidates, key=lambda column: column.distinct_count, default=None)


def _may_identify_patients(column: Column) -> bool:
    """Whether it is an identifier, and not that of something that many patients share."""
    if _called(column, f"{_SITE}|{_PERSONAL}") or not _identifies(column):
        return False
    return (
        _called(column, "id|record")
        or _numbers_the_enrolled(column)
        or column.distinct_count > len(column.patient) / 2
    )


def _numbers_the_enrolled(column: Column) -> bool:
    """Whether it identifies patients, however often its values repeat.

    With few values, such a name belongs to a trial in a pooled table, or counts a patient's rows.
    """
    return _called(column, _ENROLLED) and column.distinct_count > 2 * _FEW


def _identifies(column: Column) -> bool:
    """Whether a column is an identifier of anything, by its name or by its values."""
    if _numbers_the_enrolled(column):
        return True
    has_many_values = column.distinct_count > _FEW
    if _called(column, f"{_PATIENT}|{_ID}") and (has_many_values or "id" in column.words):
        return True
    if column.distinct_count <= 2 * _FEW:
        return False
    if column.is_numeric:
        return _is_serial_number(column)
    filled_cells = int(np.sum(column.levels.codes >= 0))
    return column.distinct_count > 0.9 * filled_cells and not column.is_date


def _is_serial_number(column: Column) -> bool:
    values = column.values
    smallest = values[0]
    cells: Array = column.numbers.values[~np.isnan(column.numbers.values)]
    if not column.is_whole or (smallest < 1e4 and len(values) < 0.98 * len(cells)):
        return False
    if _called(column, f".* {_SERIAL}|.*(nummer|numero)"):
        return True
    seldom_repeats = len(values) > 0.98 * len(cells)
    counts_up = np.ptp(values) < 2 * len(values) or (np.diff(cells) > 0).all()
    # Measurements heap up in the middle of their range, and serial numbers don't.
    quartiles: Array = np.percentile(values, [25, 75])
    is_spread_evenly = smallest >= 1e5 and np.ptp(quartiles) > 0.4 * np.ptp(values)
    return bool(seldom_repeats and (counts_up or is_spread_evenly or smallest >= 1e8))


def objection(column: Column) -> str | None:
    """Say why a column must not be a feature, or return None if it may be."""
    has_fractions = column.is_numeric and not column.is_whole
    is_varied = column.distinct_count > _FEW and not has_fractions
    if _called(column, _SITE):
        return "it seems to name the site or the split"
    if _called(column, f"{_PERSON}|{_STAFF}") or (is_varied and _called(column, _PERSONAL)):
        return "it may identify a person"
    if _identifies(column):
        return "it looks like an identifier"
    if (is_varied and "date" in column.words) or (not column.is_numeric and column.is_date):
        return "it is a date, which may identify a patient"
    return None


def entry_of(column: Column) -> Feature | str:
    """Describe a column as a feature, or say why it cannot be one.

    A rare value leaves the same trace in the entry as an empty cell, so none is seen to exist.
    """
    is_converted = column.table.mapping.of(column.name).converts
    if column.is_numeric and (is_converted or not _is_coded(column)):
        return _number(column)
    return _category(column)


def _category(column: Column) -> Feature | str:
    levels, codes = column.levels
    if len(levels) > _FEW and all(re.match(r"-?[\d.,]+ ?\D+$", str(level)) for level in levels):
        return "its cells have a unit or a sign such as % after each number"
    listed = column.common_levels
    is_listed = _has_common_level(column)
    if len(listed) > MOST_LEVELS or is_listed.sum() < np.sum(codes >= 0) / 2:
        return "it has too many different values"
    if len(listed) < 2:
        return _CONSTANT
    if not any(isinstance(level, str) for level in listed):
        listed.sort()
    entry = {"type": "category", "levels": listed}
    if not is_listed.all():
        entry["invalid"] = "missing"
    return Feature(entry, np.where(is_listed, codes, np.nan))


def _has_common_level(column: Column) -> Array:
    """Whether each row has one of the common levels, as [row]."""
    # The code of a missing cell is -1, which takes the last place.
    is_common: Array = np.append(column.patients >= MIN_CELL, False)
    return np.asarray(is_common[column.levels.codes])


def _is_coded(column: Column) -> bool:
    """Whether a numeric column holds a few common codes, apart from a handful of patients."""
    if column.distinct_count >= _MOST_CODES + MIN_CELL:
        return False
    listed = column.common_levels
    has_fractions = any(isinstance(level, float) for level in listed)
    has_rare_level = (column.levels.codes >= 0) & ~_has_common_level(column)
    most_codes = 2 if has_fractions else _MOST_CODES
    return column.count(has_rare_level) < MIN_CELL and len(listed) <= most_codes


def _number(column: Column) -> Feature | str:
    unit = column.table.mapping.of(column.name)
    cells = column.numbers.values
    sentinels = _sentinels(column.values)
    values: Array = np.where(np.isin(cells, sentinels), np.nan, cells) * unit.multiply + unit.add
    is_known = ~np.isnan(values)
    if column.count(is_known) <= 2 * MIN_CELL:
        return "too few patients have it"
    ends = _range(values[is_known], column.patient[is_known])
    if ends is None:
        return _CONSTANT
    entry: dict[str, Any] = {"type": "number", "range": ends}
    common_sentinels = [code for code in sentinels if column.count(cells == code) >= MIN_CELL]
    if common_sentinels:
        entry["missing"] = common_sentinels
    low, high = ends
    values[(values < low) | (values > high)] = np.nan
    if (np.isnan(values) & ~np.isin(cells, common_sentinels)).any():
        entry["invalid"] = "missing"
    return Feature(entry, values)


def _sentinels(values: Array) -> list[int]:
    """Find the usual codes for a missing value, where they stand far from all the other values."""
    ordinary = values[~np.isin(values, _SENTINELS)]
    if len(ordinary) < 2:
        return []
    smallest = ordinary[0]
    span = np.ptp(ordinary)
    low = 0 if smallest >= _FEW else smallest - span
    high = ordinary[-1] + span
    return [code for code in _SENTINELS if code in values and not low <= code <= high]


def _range(values: Array, patient: Array) -> list[float] | None:
    """Choose round numbers well outside the data, or None if nearly all patients have one value.

    The ends are extrapolated from the tenth highest and the tenth lowest patient, as if the values
    were normal on either side of the median. So no rarer extreme can move them.
    """
    minimum_of_patient = np.full(patient.max() + 1, np.inf)
    maximum_of_patient = np.full(patient.max() + 1, -np.inf)
    np.minimum.at(minimum_of_patient, patient, values)
    np.maximum.at(maximum_of_patient, patient, values)
    low = float(np.partition(minimum_of_patient, MIN_CELL - 1)[MIN_CELL - 1])
    high = float(np.partition(maximum_of_patient, -MIN_CELL)[-MIN_CELL])
    if low >= high:
        return None
    median = float(np.clip(np.median(values), low, high))
    half_span = (high - low) / 2
    patients = np.isfinite(minimum_of_patient).sum()
    stretch = _DEVIATIONS / NormalDist().inv_cdf(1 - MIN_CELL / patients)
    reach_below = stretch * max(median - low, half_span)
    reach_above = stretch * max(high - median, half_span)
    step = 10.0 ** math.floor(math.log10((reach_below + reach_above) / 4))
    bottom = math.floor((median - reach_below) / step) * step
    top = math.ceil((median + reach_above) / step) * step
    if low >= 0:
        bottom = max(bottom, 0)
    return [as_written(f"{end:.12g}") for end in (bottom, top)]
