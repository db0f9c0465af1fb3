"""A trained model with its preprocessing, stored as JSON and safetensors. It runs in NumPy."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from fedcohort_core import arrays
from fedcohort_core.arrays import Array
from fedcohort_core.disclosure import blur
from fedcohort_core.errors import InputError
from fedcohort_core.saved import cards
from fedcohort_core.study.encoding import Scaling, standardise
from fedcohort_core.study.model import Model, Standardisation
from fedcohort_core.study.study import Study

_CARD = "model.json"
_TENSORS = "weights", "mean", "factor", "quantiles", "prevalence"
_SLAB_VALUES = 2**18
# A saved mean is rounded to a step that this many patients, each a spread away, would move it by.
_PATIENTS_A_STEP = 3

MISIMPUTES = (
    "This model was saved by fedcohort 0.1.0, whose risks can be far off where a feature of a "
    "spline or an interaction is missing. Train it again."
)


@dataclass(frozen=True)
class SavedModel:
    """A fitted model, with all that it needs to score a new patient.

    weights: [parameter]. The rest is the saved replicate's part of `Scaling`.
    prevalence: [class], to two digits.
    imputes_built_terms: true of a model of format 1, in which a spline's or an interaction's term
        takes its own mean when a value is missing, whatever the row's other values are.
    """

    study: Study
    name: str
    weights: Array
    mean: Array
    factor: Array
    quantiles: Array
    prevalence: Array
    imputes_built_terms: bool = False

    @classmethod
    def of(cls, study: Study, name: str, weights: Array, scaling: Scaling) -> Self:
        """Make the model from the weights of replicate 0, with its means and spreads unrounded."""
        return cls(
            study,
            name,
            weights,
            mean=scaling.mean[0],
            factor=scaling.factor[0],
            quantiles=scaling.quantiles[0],
            prevalence=blur(scaling.prevalence[0].clip(0), 2),
            imputes_built_terms=scaling.imputes_built_terms,
        )

    def rounded(self, rows: float) -> Self:
        """The model with means and spreads too coarse to tell how many patients they are over.

        rows: those that it was trained on. Its family may make up for the rounding, so that only
        a value that is imputed feels it.
        """
        spread = 1 / np.where(self.factor > 0, self.factor, 1)
        step = 2 ** np.ceil(np.log2(_PATIENTS_A_STEP * spread / rows))
        fitted = Standardisation(self.mean, self.factor)
        saved = Standardisation(np.rint(self.mean / step) * step, blur(self.factor, 2))
        weights = self.family.restandardised(self.study, self.weights.astype(float), fitted, saved)
        return replace(self, weights=weights, mean=saved.mean, factor=saved.factor)

    @property
    def family(self) -> Model:
        """Its table in the study, which knows what the weights mean."""
        return self.study.models[self.name]

    @property
    def scaling(self) -> Scaling:
        """Its preprocessing as one replicate's, whose classes have the prevalence but no size."""
        return Scaling(
            mean=self.mean[None],
            factor=self.factor[None],
            quantiles=self.quantiles[None],
            classes=self.prevalence[None] * 1e6,
            imputes_built_terms=self.imputes_built_terms,
        )

    @property
    def may_misimpute(self) -> bool:
        """Whether `imputes_built_terms` can affect any row."""
        return self.imputes_built_terms and bool(self.study.encoding.is_built.any())

    def count_misimputed(self, values: Array) -> int:
        """Count the rows whose risk `imputes_built_terms` affects. values: [row, feature]."""
        if not self.may_misimpute:
            return 0
        return int(self.study.encoding.lacks_a_part(values, self.quantiles).sum())

    def predictions(self, values: Array) -> Array:
        """What `predict` writes, [row, column], for the features' values, [row, feature]."""
        return self.study.outcome.predictions(self.scores(values))

    def scores(self, values: Array) -> Array:
        """The model's scores, [row, output], for the features' values, [row, feature]."""
        study = self.study
        slab_rows = max(1, _SLAB_VALUES // self.family.count_values_a_row(study))
        scores = np.empty((len(values), study.outcome.outputs))
        weights = self.weights.astype(float)
        fill = None if self.imputes_built_terms else self.mean
        for start in range(0, len(values), slab_rows):
            terms = study.encoding.encode(
                values[start : start + slab_rows], self.quantiles, mean=fill
            )
            inputs = standardise(terms, self.mean, self.factor)
            scores[start : start + slab_rows] = self.family.scores(study, weights, inputs)
        return scores

    def save(self, folder: Path) -> None:
        """Write it as a run's models/NAME folder."""
        tensors = {name: getattr(self, name) for name in _TENSORS}
        facts: dict[str, Any] = {"name": self.name, "terms": self.study.encoding.terms}
        facts |= self.family.card(self.study)
        if self.imputes_built_terms:
            facts["format"] = 1
        cards.write(folder / _CARD, self.study, tensors, **facts)

    @classmethod
    def load(cls, folder: Path, read_study: cards.StudyReader) -> Self:
        """Read a run's models/NAME folder."""
        if not (folder / _CARD).is_file():
            raise InputError(f"{folder} is not a saved model. Give a run's models/NAME folder.")
        with cards.reading(folder / _CARD, read_study) as (facts, study, tensors):
            expected = {
                "weights": (study.models[facts["name"]].count_parameters(study),),
                "mean": (len(study.encoding.terms),),
                "factor": (len(study.encoding.terms),),
                "quantiles": (len(study.encoding.targets),),
                "prevalence": (len(study.outcome.groups),),
            }
            if arrays.shapes_of(tensors) != expected:
                raise ValueError(f"{cards.WEIGHTS} does not fit {_CARD}")
            return cls(study, facts["name"], **tensors, imputes_built_terms=facts["format"] == 1)
