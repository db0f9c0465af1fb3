"""From features to terms, the inputs of a model."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from fedcohort_core.arrays import Array, unknown
from fedcohort_core.study import splines
from fedcohort_core.study.dictionary import Features, Number, Preprocessing, bands, label

# Harrell's placing of knots (Regression Modeling Strategies, section 2.4.6), by the outermost one.
_OUTER_KNOT = {3: 0.1, 4: 0.05, 5: 0.05, 6: 0.05, 7: 0.025}
_MAX_INTERACTION_TERMS = 5_000


class Term(NamedTuple):
    """
    features: those whose values it is made of; none for a missing-value indicator.
    bound: on its size, for a number; None for a 0/1 indicator.
    """

    name: str
    features: tuple[int, ...]
    bound: float | None = None


class Curve(NamedTuple):
    """A number's bins or spline. points: declared ones, or the places of its quantiles."""

    feature: int
    start: int
    points: list[float] | slice
    is_spline: bool

    @property
    def is_learnt(self) -> bool:
        return isinstance(self.points, slice)

    @property
    def terms(self) -> slice:
        """Those of the later bins, or a spline's other than its linear one, which comes before."""
        points = self.points
        count = points.stop - points.start if isinstance(points, slice) else len(points)
        return slice(self.start, self.start + count - (2 if self.is_spline else 0))

    def at(self, quantiles: Array) -> Array:
        return quantiles[self.points] if isinstance(self.points, slice) else np.array(self.points)


class Encoding:
    """The terms of a dictionary.

    terms: their names, such as "age", "sex=Male", "age'" (of a spline) and "age:sex=Male".
    groups: the indicator terms that exclude one another, such as a category's later levels.
    nested: for each term that enters an interaction, it and its products there.
    targets: the (feature, probability) of each quantile that must be learnt from training rows.
    source, level: for each of the features' own terms, its feature, and its level or 0.
    curves: bins and splines. products: the two terms of each interaction.
    is_built: [term], true for those of splines and interactions, which are built from others.
    unit: [term] a power of two that bounds each, so that dividing by it loses nothing.
    """

    def __init__(self, features: Features, preprocessing: Preprocessing) -> None:
        self.made_of: list[Term] = []
        self.groups: list[Array] = []
        self.targets: list[tuple[int, float]] = []
        self._preprocessing, self.curves = preprocessing, list[Curve]()
        self.source: list[int] = []
        self.level: list[int] = []
        own = {name: self._add(at, name, features) for at, name in enumerate(features)}
        self._numbers = [at for at, f in enumerate(features.values()) if isinstance(f, Number)]
        self._limits = [
            self._learn(at, [p / 100 for p in preprocessing.outliers]).start
            for at in self._numbers
            if preprocessing.outliers
        ]
        self.products: list[tuple[int, int]] = []
        self.nested: list[tuple[int, Array]] = []
        for pair in preprocessing.interactions:
            self._add_interaction(pair, own)
        if preprocessing.missing_indicators:
            for name in features:
                self._extend([Term(f"{name} missing", ())])
        # [feature, term]: a term goes if any feature that it tells of is not selected.
        self.uses = np.zeros((len(features), len(self.made_of)), dtype=bool)
        indicators = iter(range(len(features)))
        for at, term in enumerate(self.made_of):
            self.uses[list(term.features or [next(indicators)]), at] = True
        self.terms = [term.name for term in self.made_of]
        self.is_built = np.zeros(len(self.terms), dtype=bool)
        self.is_built[len(self.source) : len(self.source) + len(self.products)] = True
        for curve in self.splines:
            self.is_built[curve.terms] = True
        self.is_number = np.array([term.bound is not None for term in self.made_of])
        bounds = [0.5 if term.bound is None else term.bound for term in self.made_of]
        self.unit: Array = np.ldexp(1.0, np.frexp(bounds)[1])

    @property
    def splines(self) -> list[Curve]:
        return [curve for curve in self.curves if curve.is_spline]

    def lacks_a_part(self, values: Array, quantiles: Array) -> Array:
        """[row]: whether a spline or an interaction is built from a value that is missing."""
        parts = self.uses[:, self.is_built].any(axis=1)
        return np.asarray(np.isnan(self._without_outliers(values, quantiles)[:, parts]).any(axis=1))

    def encode(
        self,
        values: Array,
        quantiles: Array,
        filled: Array | None = None,
        mean: Array | None = None,
    ) -> Array:
        """[row, term], in which NaN is missing.

        values: [row, feature], numbers and level codes. quantiles: [target].
        filled: the values with some gaps imputed.
        mean: [term]. With it, a missing value takes its mean before any term is built from it.
        """
        usable = self._without_outliers(values if filled is None else filled, quantiles)
        # Where each feature is its one term, a copy would only double a large table's memory.
        as_it_is = self.source == list(range(values.shape[1])) and not self.curves
        terms = usable if as_it_is else usable.take(self.source, axis=1)
        if any(self.level) and not as_it_is:
            level = np.array(self.level)
            np.copyto(terms, terms == level, where=(level > 0) & ~np.isnan(terms))
        for curve in self.curves:
            at, column = curve.at(quantiles), usable[:, curve.feature, None]
            if curve.is_spline:
                terms[:, curve.terms] = splines.terms(_imputed(column, mean, [curve.start - 1]), at)
            else:
                terms[:, curve.terms] = _bins(column, at, curve.is_learnt)
        parts = [terms]
        if self.products:
            left, right = map(list, zip(*self.products, strict=True))
            parts.append(
                _imputed(terms[:, left], mean, left) * _imputed(terms[:, right], mean, right)
            )
        if self._preprocessing.missing_indicators:
            parts.append(np.isnan(values))
        return np.hstack(parts) if parts[1:] else terms

    def limits(self, quantiles: Array) -> tuple[Array, Array]:
        """[feature] each: beyond them a value is an outlier."""
        low, high = np.full((2, len(self.uses)), [[-np.inf], [np.inf]])
        at = np.array(self._limits, dtype=int)
        low[self._numbers], high[self._numbers] = quantiles[at], quantiles[at + 1]
        return low, high

    def _add(self, index: int, name: str, features: Features) -> range:
        """Add a feature's own terms, and return those that enter its interactions."""
        feature, start = features[name], len(self.made_of)
        if not isinstance(feature, Number):
            terms = [Term(f"{name}={label(level)}", (index,)) for level in feature.levels[1:]]
        elif isinstance(feature.bins, int):
            points = self._learn(index, [at / feature.bins for at in range(1, feature.bins)])
            self.curves.append(Curve(index, start, points, False))
            terms = [Term(f"{name}=Q{at + 1}", (index,)) for at in range(1, feature.bins)]
        elif feature.bins:
            self.curves.append(Curve(index, start, feature.bins, False))
            terms = [Term(f"{name}={band}", (index,)) for band in bands(feature.bins)[1:]]
        else:
            bound = max(map(abs, feature.range))
            terms = [Term(name, (index,), bound)]
            if knots := feature.spline:
                count = knots if isinstance(knots, int) else len(knots)
                placed = np.linspace(_OUTER_KNOT[count], 1 - _OUTER_KNOT[count], count).tolist()
                at = self._learn(index, placed) if isinstance(knots, int) else knots
                self.curves.append(Curve(index, start + 1, at, True))
                terms += [Term(name + "'" * k, (index,), 8 * bound) for k in range(1, count - 1)]
        self.source += [index] * len(terms)
        self.level += [0] * len(terms) if isinstance(feature, Number) else range(1, len(terms) + 1)
        self._extend(terms)
        return range(start, start + (1 if terms and terms[0].bound is not None else len(terms)))

    def _add_interaction(self, pair: list[str], own: dict[str, range]) -> None:
        if unknown := [name for name in pair if name not in own]:
            raise ValueError(f'the interaction names "{unknown[0]}", which is not a feature.')
        if len(self.products) + len(own[pair[0]]) * len(own[pair[1]]) > _MAX_INTERACTION_TERMS:
            raise ValueError(f"the interactions make over {_MAX_INTERACTION_TERMS} terms.")
        lefts, rights = own[pair[0]], own[pair[1]]
        places = len(self.made_of) + np.arange(len(lefts) * len(rights))
        table: Array = places.reshape(len(lefts), len(rights))
        if table.size:
            self.nested += [*zip(lefts, table, strict=True), *zip(rights, table.T, strict=True)]
        for left, right in product(lefts, rights):
            a, b = self.made_of[left], self.made_of[right]
            bound = None if a.bound is b.bound is None else (a.bound or 1) * (b.bound or 1)
            self.products.append((left, right))
            self._extend([Term(f"{a.name}:{b.name}", a.features + b.features, bound)])

    def _extend(self, terms: list[Term]) -> None:
        if terms and terms[0].bound is None:
            self.groups.append(len(self.made_of) + np.arange(len(terms)))
        self.made_of += terms

    def _learn(self, feature: int, probabilities: list[float]) -> slice:
        self.targets += [(feature, probability) for probability in probabilities]
        return slice(len(self.targets) - len(probabilities), len(self.targets))

    def _without_outliers(self, values: Array, quantiles: Array) -> Array:
        if not self._limits:
            return values
        low, high = self.limits(quantiles)
        if self._preprocessing.outlier_action == "clip":
            return np.asarray(np.clip(values, low, high))
        return np.where((values < low) | (values > high), np.nan, values)


def _imputed(columns: Array, mean: Array | None, terms: list[int]) -> Array:
    return columns if mean is None else np.where(np.isnan(columns), mean[terms], columns)


def _bins(column: Array, cuts: Array, learnt: bool) -> Array:
    """A quantile closes the bin below it, so that a heap of values at the minimum has its own."""
    band = cuts.searchsorted(column, side="left" if learnt else "right")
    return np.where(np.isnan(column), np.nan, band == np.arange(1, len(cuts) + 1))


@dataclass(frozen=True)
class Scaling:
    """What each replicate has learnt from its training rows, before any model.

    mean: [replicate, term], which a missing value takes.
    factor: [replicate, term]: 1/sd for a number, 1 for an indicator, 0 for a term left out.
    quantiles: [replicate, target]. classes: [replicate, class] rows in the whole federation.
    sites: in a private study, [site] noisy training patients.
    divisible: [replicate, term], whether each fold has enough holders for a model that leaves a
        fold out to use the term; empty if the study has no such model.
    imputes_built_terms: as in `SavedModel`.
    """

    mean: Array
    factor: Array
    quantiles: Array
    classes: Array
    sites: Array = unknown()
    divisible: Array = unknown()
    imputes_built_terms: bool = False

    @property
    def rows(self) -> Array:
        """[replicate]"""
        return np.asarray(np.maximum(self.classes.sum(axis=1), 1))

    @property
    def prevalence(self) -> Array:
        """[replicate, class]"""
        return np.asarray(self.classes / self.rows[:, None])


def standardise(terms: Array, mean: Array, factor: Array) -> Array:
    """terms: [row, term]. Indicators are centred too, which only moves the free intercept."""
    inputs: Array = terms - mean
    inputs *= factor
    np.copyto(inputs, 0.0, where=np.isnan(inputs))
    return inputs
