"""Converts a result to a unit that the study accepts.

Units are read as in UCUM (Schadow and McDonald, 2017), but in any letter case and with the
spellings that laboratories use. Only a change of scale is made. Mass against moles, equivalents
against moles and a percentage against a ratio each depend on the analyte, so nothing cancels.
"""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from fedcohort_client.tables.mapping import SiteMapping

_PREFIXES = {"": 1, "k": 1e3, "h": 1e2, "d": 1e-1, "c": 1e-2, "m": 1e-3, "u": 1e-6, "mc": 1e-6}
_PREFIXES |= {"n": 1e-9, "p": 1e-12, "f": 1e-15}
# Each unit that takes a prefix, with what it measures and its size.
_METRIC = {
    "g": ("mass", 1),
    "l": ("volume", 1),
    "m": ("length", 1),
    "s": ("time", 1),
    "mol": ("substance", 1),
    "eq": ("equivalents", 1),
    "osm": ("osmoles", 1),
    "u": ("enzyme activity", 1),
    "kat": ("enzyme activity", 6e7),
    "iu": ("international units", 1),
    "pa": ("pressure", 1),
    "mhg": ("pressure", 133_322),
}
_ATOMS = {
    prefix + symbol: (quantity, scale * size)
    for prefix, scale in _PREFIXES.items()
    for symbol, (quantity, size) in _METRIC.items()
} | {
    "min": ("time", 60),
    **dict.fromkeys(("h", "hr"), ("time", 3_600)),
    "d": ("time", 86_400),
    **dict.fromkeys(("lb_av", "lb", "lbs"), ("mass", 453.59237)),
    **dict.fromkeys(("in_i", "in"), ("length", 0.0254)),
    "mm3": ("volume", 1e-6),
    **dict.fromkeys(("units", "unit"), ("enzyme activity", 1)),
}
_COUNTS = {"": 1, "1": 1, "cells": 1, "beats": 1, "breaths": 1, "k": 1e3, "thou": 1e3}
# The multiplier and the addend that give degrees Celsius.
_TEMPERATURES = {
    **dict.fromkeys(("cel", "degc", "°c"), (1.0, 0.0)),
    **dict.fromkeys(("degf", "°f"), (5 / 9, -160 / 9)),
}
_MOST_TERMS = 8
_POWER_OF_TEN = r"[x\N{MULTIPLICATION SIGN}]?10[*^e](-?\d\d?)"


class Conversion(NamedTuple):
    """The way to an accepted unit: a result times `multiply`, plus `add`, is in that unit."""

    accepted: str
    multiply: float = 1
    add: float = 0


class _Size(NamedTuple):
    """What is measured above and below the line, and the way to that quantity's base unit."""

    quantities: tuple[tuple[str, ...], ...]
    multiply: float
    add: float = 0


def key(unit: str) -> str:
    """Spell a unit without letter case and spaces, and with u for either spelling of micro."""
    raised = re.sub("(?<=10)(?=[⁰¹²³⁴⁵⁶⁷⁸⁹])", "*", unit)
    folded = unicodedata.normalize("NFKC", raised).casefold()
    return "".join(folded.split()).replace("\N{GREEK SMALL LETTER MU}", "u")


def conversion(
    unit: str, loinc: str, accepted: Iterable[str], mapping: SiteMapping
) -> Conversion | None:
    """Find the way from a test's unit to an accepted one, if there is any.

    The site's mapping has the first word, and then an accepted unit of the same spelling.
    """
    entries = [
        entry
        for site_unit, listed in mapping.units.items()
        for entry in listed
        if key(site_unit) == key(unit) and (loinc in entry.loinc or not entry.loinc)
    ]
    if not entries:
        return _by_size(unit, list(accepted))
    # An entry for this test comes before one for all tests.
    mapped = max(entries, key=lambda entry: bool(entry.loinc))
    if onward := _by_size(mapped.unit, list(accepted)):
        add = mapped.add * onward.multiply + onward.add
        return Conversion(onward.accepted, mapped.multiply * onward.multiply, add)
    return None


def _by_size(unit: str, accepted: list[str]) -> Conversion | None:
    """Convert to the accepted unit that measures the same thing and is nearest in size."""
    for target in accepted:
        if key(target) == key(unit):
            return Conversion(target)
    if not key(unit):
        return None
    size = _size(unit)
    conversions = []
    for target in accepted:
        target_size = _size(target)
        if target_size.quantities == size.quantities:
            multiply = size.multiply / target_size.multiply
            add = (size.add - target_size.add) / target_size.multiply
            conversions.append(Conversion(target, multiply, add))
    return min(conversions, key=lambda option: abs(math.log(option.multiply)), default=None)


def _size(unit: str) -> _Size:
    text = re.sub(r"[\[\]]", "", key(unit))
    if text in _TEMPERATURES:
        return _Size((("temperature",),), *_TEMPERATURES[text])
    # An annotation is only a remark, unless it is all there is, or changes the scale.
    text = re.sub(r"\{(?![^}]*log)[^\d}]*\}", "", text) or text
    if text.startswith("/"):
        text = f"1{text}"
    terms = re.findall(r"(^|[./])((?:\{.*?\}|[^./])*)", text)
    above: list[str] = []
    below: list[str] = []
    multiply = 1.0
    for operator, term in terms[:_MOST_TERMS]:
        quantity, size = _term(term)
        multiply = multiply / size if operator == "/" else multiply * size
        side = below if operator == "/" else above
        if quantity:
            side.append(quantity)
    return _Size((tuple(sorted(above)), tuple(sorted(below))), multiply)


def _term(term: str) -> tuple[str, float]:
    """Return what one term of a unit measures, and its size. An unknown one measures itself."""
    if power := re.fullmatch(_POWER_OF_TEN, term):
        exponent = max(min(int(power[1]), 24), -24)
        return "", 10.0**exponent
    if term in _COUNTS:
        return "", _COUNTS[term]
    multiple = re.fullmatch(r"(?P<times>[1-9]\d{0,3})(?P<atom>\D+)", term)
    if multiple and multiple["atom"] in _ATOMS:
        quantity, size = _ATOMS[multiple["atom"]]
        return quantity, int(multiple["times"]) * size
    return _ATOMS.get(term, (term, 1))
