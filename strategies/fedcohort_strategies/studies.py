"""Reading a study, or a saved model with its study, as the design that it calls for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedcohort_core.saved.saved_model import SavedModel
from fedcohort_core.settings import parse_toml, read_text
from fedcohort_core.study.study import Study
from fedcohort_strategies.designs.choice import design_of
from fedcohort_strategies.designs.vertical.share import Share


def study_from_table(table: Mapping[str, Any], source: str) -> Study:
    """The study of those tables. source: what an error calls them."""
    return design_of(table).from_table(table, source)


def study_from_toml(text: str, source: str) -> Study:
    """The study of a study file's text. source: what an error calls it."""
    return parse_toml(text, source, study_from_table)


def read_study(path: Path) -> Study:
    """The study in that file."""
    return study_from_toml(read_text(path), str(path))


def load_saved_model(folder: Path) -> SavedModel:
    """The model in a run's models/NAME folder."""
    return SavedModel.load(folder, _from_canonical)


def load_share(folder: Path) -> Share:
    """A party's share of a vertical model."""
    return Share.load(folder, _from_canonical)


def _from_canonical(table: Mapping[str, Any], source: str) -> Study:
    return design_of(table).from_canonical(table, source)
