"""A trained model with its preprocessing, stored as JSON and safetensors. It runs in NumPy."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from fedcohort_core import arrays
from fedcohort_core.arrays import Array
from fedcohort_core.disclosure import blur
from fedcohort_core.errors import InputError
from fedcohort_core.saved import cards
from fedcohort_core.study.encoding import Scaling, standardise
from fedcohort_core.study.study import Study
from fedcohort_strategies.dense.network import risk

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
    """weights: [parameter]. The rest is the saved replicate's part of `Scaling`.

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
        """weights: [parameter], of replicate 0.

        An exact mean or spread gives away how many patients it is over, so both are rounded. The
        first layer makes up for that, and only a value that is imputed feels it.
        """
        mean, factor = scaling.mean[0], scaling.factor[0]
        if not (study.privacy or study.external):
            spread = 1 / np.where(factor > 0, factor, 1)
            step = 2 ** np.ceil(np.log2(_PATIENTS_A_STEP * spread / scaling.rows[0]))
            weights = weights.astype(float)
            first_layer = study.network(name).layers(weights)[0]
            slopes = first_layer[:, :-1] * factor
            mean, factor = np.rint(mean / step) * step, blur(factor, 2)
            first_layer[:, -1] += slopes @ (mean - scaling.mean[0])
            first_layer[:, :-1] = slopes / np.where(factor > 0, factor, 1)
        prevalence = blur(scaling.prevalence[0].clip(0), 2)
        learnt = mean, factor, scaling.quantiles[0], prevalence
        return cls(study, name, weights, *learnt, scaling.imputes_built_terms)

    @property
    def scaling(self) -> Scaling:
        """Of one replicate, whose classes have the prevalence but not the size."""
        classes = self.prevalence * 1e6
        learnt = self.mean[None], self.factor[None], self.quantiles[None], classes[None]
        return Scaling(*learnt, imputes_built_terms=self.imputes_built_terms)

    @property
    def may_misimpute(self) -> bool:
        return self.imputes_built_terms and bool(self.study.encoding.is_built.any())

    def count_misimputed(self, values: Array) -> int:
        """The rows whose risk is affected by `imputes_built_terms`. values: [row, feature]."""
        if not self.may_misimpute:
            return 0
        return int(self.study.encoding.lacks_a_part(values, self.quantiles).sum())

    def risk(self, values: Array) -> Array:
        """values: [row, feature]. Returns [row, output]."""
        return risk(self.logits(values))

    def logits(self, values: Array) -> Array:
        network, encode = self.study.network(self.name), self.study.encoding.encode
        size = max(1, _SLAB_VALUES // max(network.widths))
        logits, weights = np.empty((len(values), network.widths[-1])), self.weights.astype(float)
        fill = None if self.imputes_built_terms else self.mean
        for start in range(0, len(values), size):
            terms = encode(values[start : start + size], self.quantiles, mean=fill)
            inputs = standardise(terms, self.mean, self.factor)
            logits[start : start + size] = network.logits(weights, inputs)
        return logits

    def save(self, folder: Path) -> None:
        study, tensors = self.study, {name: getattr(self, name) for name in _TENSORS}
        terms, widths = study.encoding.terms, study.network(self.name).widths
        facts: dict[str, Any] = {"name": self.name, "terms": terms, "widths": widths}
        if self.imputes_built_terms:
            facts["format"] = 1
        cards.write(folder / _CARD, study, tensors, **facts)

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not (folder / _CARD).is_file():
            raise InputError(f"{folder} is not a saved model. Give a run's models/NAME folder.")
        with cards.reading(folder / _CARD) as (facts, study, tensors):
            terms, classes = len(study.encoding.terms), len(study.outcome.groups)
            weights, quantiles = study.network(facts["name"]).size, len(study.encoding.targets)
            sizes = zip(_TENSORS, (weights, terms, terms, quantiles, classes), strict=True)
            if arrays.shapes_of(tensors) != {name: (size,) for name, size in sizes}:
                raise ValueError(f"{cards.WEIGHTS} does not fit {_CARD}")
            return cls(study, facts["name"], **tensors, imputes_built_terms=facts["format"] == 1)
