"""Drafts a study from a table. A study is shared, so nothing particular to a patient goes in."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fedcohort.drafting.column import MISSING, Column, as_written
from fedcohort.drafting.guesses import Feature, choose_identifier, entry_of, objection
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
# A feature that reaches this AUROC alone is taken to be the outcome under another name.
_CERTAIN_GIVEAWAY = 0.98
_MOST_ROWS_SCORED = 100_000


@dataclass
class Draft:
    """A study file as it is being written, with what to tell the investigator about it.

    notes: for the investigator. Each is also a comment, unless it tells of a rare value.
    """

    lines: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def note(self, name: str, text: str) -> None:
        """Tell the investigator something about a column, and put it in the file as a comment."""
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
    non_feature_names = list(non_features.values())
    table = read_table(data, non_feature_names, None, mapping=mapping)
    _require_patients(table)
    if features is None:
        feature_names = [
            *table.repeated,
            *(name for name in table.columns if name not in non_feature_names),
        ]
    else:
        feature_names = named_features(features, table, non_features)
    study = _draft(
        table,
        non_feature_names,
        feature_names,
        positive,
        identifier,
        are_named=features is not None,
    )
    read_rows(study_from_toml(study.text, "The draft"), data, mapping=mapping)
    return study


def _require_patients(table: Table) -> None:
    """Refuse a table that lacks a named column, has no rows, or ends with a row of totals."""
    if table.absent or not len(table.lines):
        raise InputError("\n".join(table.absent) or f"{table.name} has no rows.")
    last_row = (str(cells[-1]).strip().lower() for cells in table.columns.values())
    if {"total", "totals", "sum"}.intersection(last_row):
        raise InputError(f"{table.name} ends with a row of totals. A mapping can say footer = 1.")


def _draft(
    table: Table,
    non_features: list[str],
    features: list[str],
    positive: list[str] | None,
    identifier: str | None,
    *,
    are_named: bool,
) -> Draft:
    """Write the study, from its name to its model.

    non_features: the outcome, and then any other column that an option gives a role.
    are_named: whether the investigator chose the features.
    """
    outcome = non_features[0]
    patient = np.arange(len(table.lines))
    marks = number_marks(table)
    columns = {name: Column(name, table, patient, marks) for name in table.columns}
    others = [column for name, column in columns.items() if name not in non_features]
    study = Draft(["# A draft. Check each range, level and comment before sharing it."])
    study.lines.append(f"name = {_toml(f'Predicting {outcome}')}")
    id_column = columns.get(identifier or "") or choose_identifier(others)
    if id_column:
        _add_identifier(study, id_column, columns.values())
    study.lines.append(f"missing = {_toml(list(MISSING))}")
    classes = _add_outcome(study, columns[outcome], positive)
    study.lines += ["", "[features]"]
    has_feature = False
    for name in features:
        if name in table.repeated:
            study.note(name, "is left out: two columns have that name")
        elif name in table.unreadable:
            study.confide(name, f"is left out: {table.unreadable[name].removesuffix('.')}")
        elif columns[name] is not id_column:
            has_feature |= _add_feature(study, columns[name], classes)
    if not has_feature:
        among = "in --features" if are_named else f"of {table.name}"
        raise InputError("\n".join([*study.notes, f"No column {among} can be a feature."]))
    study.lines += ["", "[models.logistic]", 'type = "logistic"']
    return study


def _add_identifier(study: Draft, id_column: Column, columns: Iterable[Column]) -> None:
    """Add the study's id, and have every column count patients by it in place of rows."""
    name = id_column.name
    codes = id_column.levels.codes
    is_blank = codes < 0
    if is_blank.any():
        study.note(name, "identifies patients but has gaps. Fill them, and make it the id")
    else:
        study.note(name, "is taken as the patients' identifier")
        study.lines.append(f"id = {_toml(name)}")
    patient = np.where(is_blank, codes.max() + 1, codes)
    for column in columns:
        column.patient = patient


def _add_outcome(study: Draft, column: Column, positive: list[str] | None) -> Array:
    """Add the study's outcome, and return [row] the class, or -1 for a row that has none."""
    name = column.name
    levels, codes = column.levels
    if len(levels) > MAX_CLASSES:
        raise InputError(
            f'"{name}" has over {MAX_CLASSES} values. An outcome has 2 to {MAX_CLASSES} classes; '
            "numbers and times to an event are out of scope."
        )
    groups = _levels_of_each_class(study, column, positive)
    class_of_value = {
        spelling(value): number for number, group in enumerate(groups) for value in group
    }
    class_of_level = [class_of_value.get(spelling(level), -1) for level in levels]
    # The code of a missing cell is -1, which takes the last place.
    classes = np.array([*class_of_level, -1])[codes]
    patients = [column.count(classes == number) for number in range(len(groups))]
    if len(groups) < 2 or min(patients) < MIN_CELL:
        raise InputError(
            f'"{name}" needs two classes of at least {MIN_CELL} patients each. Its common values '
            f"are {_toml(column.common_levels)}, and --positive can join rarer ones into one class."
        )
    if len(groups) == 2:
        negatives, positives = groups
        entry = {"column": name, "positive": positives, "negative": negatives}
        study.note(name, f"counts {_toml(positives)} as positive; --positive can choose others")
    else:
        entry = {"column": name, "classes": [value for group in groups for value in group]}
    if (classes < 0).any():
        entry["unknown"] = "drop"
        study.note(name, "may be empty or have a value not listed here. Such rows are dropped")
    if rare := int(np.sum((classes < 0) & (codes >= 0))):
        study.confide(name, f"has a rare value in {rare:,} of those rows. --positive can keep it")
    study.lines.append(f"outcome = {_toml(entry)}")
    return classes


def _levels_of_each_class(
    study: Draft, column: Column, positive: list[str] | None
) -> list[list[Any]]:
    """Group the outcome's levels into classes, with the likely negative class first."""
    levels = column.common_levels
    if positive:
        positives = _as_listed(study, column.name, positive, levels)
        return [[level for level in levels if level not in positives], positives]
    if column.is_numeric:
        levels.sort(key=lambda level: str(spelling(level)).zfill(20))
    else:
        levels.sort(key=lambda level: spelling(level) not in _NEGATIVE)
    return [[level] for level in levels]


def _as_listed(study: Draft, name: str, typed: list[str], common: list[Any]) -> list[Any]:
    """Return the values that the user typed, each once, and a common one as the table spells it.

    Whether one is rare or absent makes no difference, so that the study does not tell.
    """
    common_by_spelling = {spelling(level): level for level in common}
    if uncommon := [value for value in typed if spelling(value) not in common_by_spelling]:
        study.confide(name, f"has {_toml(uncommon)} in few rows or none. Check the spelling")
    typed_by_spelling = {spelling(value): as_written(value) for value in typed}
    return [common_by_spelling.get(key, value) for key, value in typed_by_spelling.items()]


def _add_feature(study: Draft, column: Column, classes: Array) -> bool:
    """Add a column's line or a note on why it has none, and return whether it is a feature."""
    name = column.name
    feature = objection(column) or entry_of(column)
    if isinstance(feature, str):
        study.note(name, f"is left out: {feature}")
        return False
    entry, values = feature
    auroc = _auroc_alone(feature, classes)
    is_giveaway = auroc >= _CERTAIN_GIVEAWAY
    if auroc >= giveaways.THRESHOLD:
        fate = "is left out: it" if is_giveaway else "may have to go: it"
        study.note(name, f"{fate} alone nearly gives the outcome away (AUROC {auroc:.2f})")
    if "invalid" in entry:
        study.note(name, "counts a cell as missing if it is empty or does not fit this entry")
        if unfit := int(np.sum(_is_filled(column, entry) & np.isnan(values))):
            study.confide(
                name,
                f"has a rare level, an extreme or text in {unfit:,} of its cells. To keep those, "
                "map them or widen its entry",
            )
    if "missing" in entry:
        study.note(name, f"has the codes {_toml(entry['missing'])}, taken to mean missing")
    line = f"{_toml(name)} = {_toml(entry)}"
    study.lines.append(f"# {line}" if is_giveaway else line)
    return not is_giveaway


def _auroc_alone(feature: Feature, classes: Array) -> float:
    """Measure how well a feature tells the outcome, by its values or by where it is missing."""
    rows = np.flatnonzero(classes >= 0)
    if len(rows) > _MOST_ROWS_SCORED:
        rows = np.random.default_rng(0).choice(rows, _MOST_ROWS_SCORED, replace=False)
    values = feature.values[rows]
    is_missing = np.isnan(values).astype(float)
    return max(
        giveaways.strength(values, classes[rows], is_category="levels" in feature.entry),
        giveaways.strength(is_missing, classes[rows], is_category=True),
    )


def _is_filled(column: Column, entry: dict[str, Any]) -> Array:
    """Whether each row's cell is neither empty nor a listed code for a missing value."""
    if "levels" in entry:
        return column.levels.codes >= 0
    cells = column.numbers.values
    is_gap = np.isnan(cells) | np.isin(cells, entry.get("missing", []))
    return np.asarray(column.numbers.wordy | ~is_gap)


def _toml(value: Any) -> str:
    """Write a value as TOML on one line. JSON's strings, numbers and lists are TOML's too."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
