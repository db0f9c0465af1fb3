"""Drafting a study from a table. A study is shared, so nothing particular to a patient goes in."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fedcohort.drafting.column import MISSING, Column, as_written
from fedcohort.drafting.guesses import choose_identifier, entry_of, objection
from fedcohort.drafting.named_features import named_features
from fedcohort_client.sources import read_rows
from fedcohort_client.tables import read_table
from fedcohort_client.tables.conversion import number_marks
from fedcohort_client.tables.mapping import NO_MAPPING, SiteMapping
from fedcohort_client.tables.table import Table
from fedcohort_core import giveaways
from fedcohort_core.arrays import Array
from fedcohort_core.errors import InputError
from fedcohort_core.site.site import MIN_CELL
from fedcohort_core.study.dictionary import spelling
from fedcohort_strategies.outcomes.classes.outcome import MAX_CLASSES
from fedcohort_strategies.studies import study_from_toml

_NEGATIVE = (
    0.0,
    "-",
    "no",
    "nein",
    "non",
    "n",
    "negative",
    "neg",
    "absent",
    "none",
    "alive",
    "healthy",
    "control",
)
_CERTAIN, _SAMPLE = 0.98, 100_000


@dataclass
class Draft:
    """notes: for the investigator. Each is also a comment, unless it tells of a rare value."""

    lines: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def note(self, name: str, text: str) -> None:
        self.confide(name, text)
        self.lines.append(f"# {self.notes[-1]}")

    def confide(self, name: str, text: str) -> None:
        """Tell the investigator something that the shared file must not show."""
        self.notes.append(f"{_toml(name)} {text}.")

    @property
    def text(self) -> str:
        return "\n".join(self.lines) + "\n"


def draft(
    data: Path,
    outcome: str,
    *,
    features: list[str] | None = None,
    positive: list[str] | None = None,
    identifier: str | None = None,
    site_column: str | None = None,
    mapping: SiteMapping = NO_MAPPING,
) -> Draft:
    """Draft a study that predicts `outcome`, and check that it can read the table.

    features: comma-separated lists of the columns to draft as features; by default all.
    positive: the outcome's values that count as positive.
    """
    roles = {"outcome": outcome, "identifier": identifier, "site column": site_column}
    non_features = {role: name for role, name in roles.items() if name}
    given = list(non_features.values())
    table = read_table(data, given, None, mapping=mapping)
    _require_patients(table)
    if features is None:
        names = [*table.repeated, *(name for name in table.columns if name not in given)]
    else:
        names = named_features(features, table, non_features)
    found = _draft(table, given, names, positive, identifier, are_named=features is not None)
    read_rows(study_from_toml(found.text, "The draft"), data, mapping=mapping)
    return found


def _require_patients(table: Table) -> None:
    """Refuse a table that lacks a named column, has no rows, or ends with a row of totals."""
    if table.absent or not len(table.lines):
        raise InputError("\n".join(table.absent) or f"{table.name} has no rows.")
    last_row = (str(cells[-1]).strip().lower() for cells in table.columns.values())
    if {"total", "totals", "sum"}.intersection(last_row):
        raise InputError(f"{table.name} ends with a row of totals. A mapping can say footer = 1.")


def _draft(
    table: Table,
    given: list[str],
    features: list[str],
    positive: list[str] | None,
    identifier: str | None,
    *,
    are_named: bool,
) -> Draft:
    """given: the outcome, and any other column that is no feature."""
    outcome = given[0]
    rows, marks = np.arange(len(table.lines)), number_marks(table)
    columns = {name: Column(name, table, rows, marks) for name in table.columns}
    others = [columns[name] for name in columns if name not in given]
    found = Draft(["# A draft. Check each range, level and comment before sharing it."])
    found.lines.append(f"name = {_toml(f'Predicting {outcome}')}")
    if chosen := columns.get(identifier or "") or choose_identifier(others):
        _identify(found, chosen, columns.values())
    found.lines.append(f"missing = {_toml(list(MISSING))}")
    classes = _outcome(found, columns[outcome], positive)
    found.lines += ["", "[features]"]
    has_feature = False
    for name in features:
        if name in table.repeated:
            found.note(name, "is left out: two columns have that name")
        elif name in table.unreadable:
            found.confide(name, f"is left out: {table.unreadable[name].removesuffix('.')}")
        elif columns[name] is not chosen:
            has_feature |= _feature(found, columns[name], classes)
    if not has_feature:
        among = "in --features" if are_named else f"of {table.name}"
        raise InputError("\n".join([*found.notes, f"No column {among} can be a feature."]))
    found.lines += ["", "[models.logistic]", 'type = "logistic"']
    return found


def _identify(found: Draft, chosen: Column, columns: Iterable[Column]) -> None:
    """From here on, how rare a level is goes by patients."""
    if (blank := (codes := chosen.levels[1]) < 0).any():
        found.note(chosen.name, "identifies patients but has gaps. Fill them, and make it the id")
    else:
        found.note(chosen.name, "is taken as the patients' identifier")
        found.lines.append(f"id = {_toml(chosen.name)}")
    patient = np.where(blank, codes.max() + 1, codes)
    for column in columns:
        column.patient = patient


def _outcome(found: Draft, column: Column, positive: list[str] | None) -> Array:
    """[row]: the class, or -1."""
    (levels, codes), name = column.levels, column.name
    common = [level for level, n in zip(levels, column.patients, strict=True) if n >= MIN_CELL]
    if len(levels) > MAX_CLASSES:
        raise InputError(
            f'"{name}" has over {MAX_CLASSES} values. An outcome has 2 to {MAX_CLASSES} classes; '
            "numbers and times to an event are out of scope."
        )
    groups = [[level] for level in common]
    if positive:
        yes = _as_listed(found, name, positive, common)
        groups = [[level for level in common if level not in yes], yes]
    elif column.is_numeric:
        groups.sort(key=lambda group: str(spelling(group[0])).zfill(20))
    else:
        groups.sort(key=lambda group: spelling(group[0]) not in _NEGATIVE)
    place = {spelling(value): at for at, group in enumerate(groups) for value in group}
    classes = np.array([*(place.get(spelling(level), -1) for level in levels), -1])[codes]
    sizes = [column.count(classes == at) for at in range(len(groups))]
    if len(groups) < 2 or min(sizes) < MIN_CELL:
        raise InputError(
            f'"{name}" needs two classes of at least {MIN_CELL} patients each. Its common values '
            f"are {_toml(common)}, and --positive can join rarer ones into one class."
        )
    entry = {"column": name, "classes": [value for group in groups for value in group]}
    if len(groups) == 2:
        entry = {"column": name, "positive": groups[1], "negative": groups[0]}
        found.note(name, f"counts {_toml(groups[1])} as positive; --positive can choose others")
    if (classes < 0).any():
        entry["unknown"] = "drop"
        found.note(name, "may be empty or have a value not listed here. Such rows are dropped")
    if rare := int(np.sum((classes < 0) & (codes >= 0))):
        found.confide(name, f"has a rare value in {rare:,} of those rows. --positive can keep it")
    found.lines.append(f"outcome = {_toml(entry)}")
    return classes


def _as_listed(found: Draft, name: str, typed: list[str], common: list[Any]) -> list[Any]:
    """The values that the user typed. Whether one is rare or absent makes no difference."""
    spelt = {spelling(level): level for level in common}
    if uncommon := [own for own in typed if spelling(own) not in spelt]:
        found.confide(name, f"has {_toml(uncommon)} in few rows or none. Check the spelling")
    return list(
        {spelling(own): spelt.get(spelling(own), as_written(own)) for own in typed}.values()
    )


def _feature(found: Draft, column: Column, classes: Array) -> bool:
    """Add its line, or a note on why it has none."""
    described = objection(column) or entry_of(column)
    if isinstance(described, str):
        found.note(column.name, f"is left out: {described}")
        return False
    entry, values = described
    known = np.flatnonzero(classes >= 0)
    if len(known) > _SAMPLE:
        known = np.random.default_rng(0).choice(known, _SAMPLE, replace=False)
    area = max(
        giveaways.strength(values[known], classes[known], is_category="levels" in entry),
        giveaways.strength(np.isnan(values[known]) * 1.0, classes[known], is_category=True),
    )
    if area >= giveaways.THRESHOLD:
        fate = "is left out: it" if area >= _CERTAIN else "may have to go: it"
        found.note(column.name, f"{fate} alone nearly gives the outcome away (AUROC {area:.2f})")
    if "invalid" in entry:
        found.note(
            column.name, "counts a cell as missing if it is empty or does not fit this entry"
        )
        if unfit := int(np.sum(_is_filled(column, entry) & np.isnan(values))):
            found.confide(
                column.name,
                f"has a rare level, an extreme or text in {unfit:,} of its cells. To keep those, "
                "map them or widen its entry",
            )
    if "missing" in entry:
        found.note(column.name, f"has the codes {_toml(entry['missing'])}, taken to mean missing")
    found.lines.append("# " * (area >= _CERTAIN) + f"{_toml(column.name)} = {_toml(entry)}")
    return area < _CERTAIN


def _is_filled(column: Column, entry: dict[str, Any]) -> Array:
    """[row]: whether the cell is neither empty nor a listed code for a missing value."""
    if "levels" in entry:
        return column.levels[1] >= 0
    cells = column.numbers.values
    is_gap = np.isnan(cells) | np.isin(cells, entry.get("missing", []))
    return np.asarray(column.numbers.wordy | ~is_gap)


def _toml(value: Any) -> str:
    """On one line. JSON's strings, numbers and lists are TOML's too."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
