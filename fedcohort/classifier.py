"""What every trained model offers, in the form of a frozen scikit-learn classifier."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Self, cast

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.errors import InputError
from fedcohort_core.study.study import Study
from fedcohort_strategies.outcomes.classes.outcome import Classes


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
