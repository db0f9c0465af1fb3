"""Expands a study that names a preset into one that spells everything out."""

import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from fedcohort_core.cohort.definition import Ccs, Cohort, Measurement

_PRESETS = Path(__file__).with_name("presets")
_FLAG = {"type": "category", "levels": [0, 1]}
_TYPES: dict[str, dict[str, Any]] = {
    "age": {"type": "number", "range": [0, 120], "invalid": "missing"},
    "sex": {"type": "category", "levels": ["Female", "Male"]},
    "count": {"type": "number", "range": [0, 100_000]},
    "history": _FLAG,
}


def with_preset(cohort: Any) -> Any:
    """Lay a [cohort] table over its preset's, which may itself name a preset."""
    if not isinstance(cohort, Mapping) or "preset" not in cohort:
        return cohort
    known = sorted(path.stem for path in _PRESETS.glob("*.toml"))
    if cohort["preset"] not in known:
        raise ValueError(f"there is no preset {cohort['preset']!r}. There are {', '.join(known)}.")
    preset = tomllib.loads((_PRESETS / f"{cohort['preset']}.toml").read_text("utf-8"))["cohort"]
    overrides = {key: value for key, value in cohort.items() if key != "preset"}
    return _merged(with_preset(preset), overrides)


def dictionary(cohort: Cohort) -> dict[str, Any]:
    """Write the study's id, outcome and features, as the cohort's table has them."""
    features: dict[str, Any] = {}
    for name, source in cohort.features.items():
        if isinstance(source, Ccs):
            for category in ccs_categories():
                if category not in source.without:
                    features[f"{name}_{category}"] = _FLAG
        elif isinstance(source, Measurement):
            features[name] = {"type": "number", "range": source.range, "invalid": "missing"}
        else:
            features[name] = _TYPES[source.type]
    outcome = {"column": "outcome", "positive": [1], "negative": [0]}
    return {"id": "patient_id", "outcome": outcome, "features": features}


@cache
def ccs_categories() -> list[int]:
    """List the numbers of the CCS categories of diagnoses, in order."""
    lines = (_PRESETS / "ccs-categories.tsv").read_text("utf-8").splitlines()
    return [int(line.split("\t")[0]) for line in lines]


def _merged(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge tables key by key. `false` removes a table, and one of another type replaces it."""
    merged = dict(base)
    for key, value in overrides.items():
        inherited = base.get(key)
        if not isinstance(inherited, Mapping):
            merged[key] = value
        elif value is False:
            del merged[key]
        elif isinstance(value, Mapping) and value.get(
            "type", inherited.get("type")
        ) == inherited.get("type"):
            merged[key] = _merged(inherited, value)
        else:
            merged[key] = value
    return merged
