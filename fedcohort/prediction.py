"""Using a saved model. It needs neither torch nor Flower."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self, cast

import numpy as np

from fedcohort_client.table_output import require_writable, risk_table, write_table
from fedcohort_client.tables import as_source, read_table
from fedcohort_client.tables.conversion import Converter
from fedcohort_client.tables.mapping import Given, column_key, read_mapping
from fedcohort_client.tables.table import Table
from fedcohort_core.arrays import Array
from fedcohort_core.errors import InputError
from fedcohort_core.saved.saved_model import MISIMPUTES, SavedModel
from fedcohort_core.study.study import Study
from fedcohort_strategies.outcomes.classes.outcome import Classes
from fedcohort_strategies.studies import load_saved_model

_NAME_IT = "A mapping can give its name, or say that it is absent."


class Classifier(ABC):
    """A trained model with its preprocessing. Each method takes a data frame or a file.

    It is a fitted scikit-learn classifier that is frozen: cloning and fitting leave it as it is.
    """

    def __init__(self, study: Study, name: str, features: list[str]) -> None:
        self._title = f"{name!r} of study {study.name!r}"
        classes = np.array(list(cast(Classes, study.outcome).classes or [0, 1]))
        # scikit-learn's scorers take the columns of `predict_proba` to be in sorted order.
        self._class_order = np.argsort(classes)
        self.classes_ = classes[self._class_order]
        self.feature_names_in_ = np.array(features, dtype=object)
        self.n_features_in_ = len(features)

    def __repr__(self) -> str:
        return f"<fedcohort model {self._title}>"

    def risk(self, data: Any) -> Array:
        """Predict the risk of the positive class, [row]; or of each, [row, class].

        Several classes are in the study's order.
        """
        risks = self._risks(data)
        return risks[:, 0] if risks.shape[1] == 1 else risks

    def predict_proba(self, data: Any) -> Array:
        """Predict each class's probability, [row, class], in the sorted order of `classes_`."""
        risk = self.risk(data)
        by_class = np.column_stack([1 - risk, risk]) if risk.ndim == 1 else risk
        return by_class[:, self._class_order]

    def predict(self, data: Any) -> Array:
        """Predict the likeliest of `classes_` for each row."""
        if np.isnan(risks := self.predict_proba(data)).any():
            raise InputError("Some patients have no risk, since one party doesn't have them.")
        return np.asarray(self.classes_[risks.argmax(axis=1)])

    def score(self, data: Any, y: Any) -> float:
        """Measure the accuracy against `y`, whose values are among `classes_`."""
        return float(np.mean(self.predict(data) == np.ravel(y)))

    def fit(self, data: Any = None, y: Any = None) -> Self:
        """Leave the model as it is, since it is frozen."""
        return self

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return no parameters, since a saved model has none to tune."""
        return {}

    def set_params(self, **params: Any) -> Self:
        """Refuse any parameter, since a saved model has none to tune."""
        if params:
            raise InputError(f"A saved model has no parameter to set, such as {min(params)}.")
        return self

    def __sklearn_clone__(self) -> Self:
        return self

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags

        inputs = InputTags(allow_nan=True, categorical=True, string=True)
        return Tags(
            "classifier",
            TargetTags(required=False),
            classifier_tags=ClassifierTags(),
            input_tags=inputs,
        )

    def to_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write the model as an ONNX file, if it has such a form."""
        raise InputError("A vertical model is shared between two parties, and has no ONNX form.")

    @abstractmethod
    def write_predictions(self, data: Any, out: Path) -> int:
        """Write the identifiers, if any, and the risks, as the suffix says. Returns the rows."""

    @abstractmethod
    def _risks(self, data: Any) -> Array:
        """Predict the risks, as [row, output]."""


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
