"""Using a saved model. It needs neither torch nor Flower."""

import logging
import os
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np

from fedcohort.classifier import Classifier
from fedcohort_client.table_output import require_writable, risk_table, write_table
from fedcohort_client.tables import as_source, read_table
from fedcohort_client.tables.conversion import Converter
from fedcohort_client.tables.mapping import Given, column_key, read_mapping
from fedcohort_client.tables.table import Table
from fedcohort_core.arrays import Array
from fedcohort_core.saved.saved_model import MISIMPUTES, SavedModel
from fedcohort_core.study.study import Study
from fedcohort_strategies.studies import load_saved_model

_NAME_IT = "A mapping can give its name, or say that it is absent."


class Model(Classifier):
    """A saved model that holds all its weights, and so predicts from one table."""

    def __init__(self, saved: SavedModel, mapping: Given = None) -> None:
        super().__init__(saved.study, saved.name, list(saved.study.features))
        self._saved = saved
        self._mapping = read_mapping(mapping)
        self._mapping.require_known(saved.study.columns)

    def write_predictions(self, data: Any, out: Path) -> int:
        study = self._saved.study
        out = Path(out)
        require_writable(out, Path(data) if isinstance(data, str) else data)
        table = self._read(data, optional=[study.id] if study.id else [])
        write_table(out, risk_table(study, _identifiers(study, table), self._risks_of(table)))
        return len(table.lines)

    def to_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write the model as ONNX, in the study's spellings and units whatever the mapping."""
        from fedcohort_core import files
        from fedcohort_core.saved import onnx_model

        if self._saved.may_misimpute:
            logging.getLogger("fedcohort").warning(MISIMPUTES)
        files.create(Path(path), onnx_model.to_onnx(self._saved))

    def _risks(self, data: Any) -> Array:
        return self._risks_of(self._read(data))

    def _read(self, data: Any, optional: Sequence[str] = ()) -> Table:
        study = self._saved.study
        if isinstance(data, np.ndarray) and data.shape[1:] == (len(study.features),):
            import pandas as pd

            data = pd.DataFrame(data, columns=list(study.features))
        return read_table(as_source(data), list(study.features), optional, mapping=self._mapping)

    def _risks_of(self, table: Table) -> Array:
        converter = Converter(self._saved.study, table)
        values = converter.values()
        converter.raise_problems()
        if rows := self._saved.count_misimputed(values):
            logging.getLogger("fedcohort").warning(
                "%s Rows with such a gap: %s of %s.", MISIMPUTES, f"{rows:,}", f"{len(values):,}"
            )
        return self._saved.predictions(values)


def _identifiers(study: Study, table: Table) -> Any:
    """The table's identifiers. Without them it is None, with a warning unless that is expected."""
    if not study.id or table.mapping.of(study.id).absent:
        return None
    if study.id in table.columns:
        return table.columns[study.id]
    name = table.mapping.of(study.id).name or study.id
    unread = {column_key(column): column for column in table.unread}
    nearest = get_close_matches(column_key(name), unread, n=1)
    hint = f'Is it "{unread[nearest[0]]}"? A mapping can say so.' if nearest else _NAME_IT
    logging.getLogger("fedcohort").warning(
        '%s has no column "%s", so the risks have no identifiers, and follow the order of its rows '
        "that aren't empty. %s",
        table.name,
        name,
        hint,
    )
    return None


def load_model(path: str | os.PathLike[str], mapping: Any = None) -> Classifier:
    """Load a saved model, to predict with.

    path: a run's models/NAME folder. mapping: of the tables that it will be given.
    """
    from fedcohort.joint_model import JointModel

    shares = JointModel.shares_in(Path(path))
    return JointModel(shares, mapping) if shares else Model(load_saved_model(Path(path)), mapping)
