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
    """One input of a model.

    features: those whose values it is made of; none for a missing-value indicator.
    bound: on its size, for a number; None for a 0/1 indicator.
    """

    name: str
    features: tuple[int, ...]
    bound: float | None = None


class Curve(NamedTuple):
    """The bins or the spline through which a number enters a model.

    start: the first of its `terms`.
    points: its declared cuts or knots, or else their places among the learnt quantiles.
    """

    feature: int
    start: int
    points: list[float] | slice
    is_spline: bool

    @property
    def is_learnt(self) -> bool:
        """Whether its cuts or knots are quantiles of the training rows."""
        return isinstance(self.points, slice)

    @property
    def terms(self) -> slice:
        """The terms of all bins but the first, or a spline's terms after its linear one."""
        points = self.points
        point_count = points.stop - points.start if isinstance(points, slice) else len(points)
        term_count = point_count - 2 if self.is_spline else point_count
        return slice(self.start, self.start + term_count)

    def at(self, quantiles: Array) -> Array:
        """The values of its cuts or knots, given all the learnt quantiles: [target]."""
        return quantiles[self.points] if isinstance(self.points, slice) else np.array(self.points)


class Encoding:
    """The terms that a study's features become, and the way to compute them.

    The features' own terms come first, then interactions, then missing-value indicators.

    made_of: each `Term`.
    terms: their names, such as "age", "sex=Male", "age'" (of a spline) and "age:sex=Male".
    groups: the indicator terms that exclude one another, such as a category's later levels.
    nested: for each term that enters an interaction, it and its products there.
    targets: the (feature, probability) of each quantile that must be learnt from training rows.
    source, level: for each of the features' own terms, its feature, and its level or 0.
    curves: bins and splines. products: the two terms of each interaction.
    uses: [feature, term]. A term goes if any feature that it tells of is not selected.
    is_built: [term], true for those of splines and interactions, which are built from others.
    is_number: [term], false for a 0/1 indicator.
    unit: [term] a power of two that bounds each, so that dividing by it loses nothing.
    """

    def __init__(self, features: Features, preprocessing: Preprocessing) -> None:
        self._preprocessing = preprocessing
        self.made_of: list[Term] = []
        self.groups: list[Array] = []
        self.targets: list[tuple[int, float]] = []
        self.curves: list[Curve] = []
        self.source: list[int] = []
        self.level: list[int] = []
        self.products: list[tuple[int, int]] = []
        self.nested: list[tuple[int, Array]] = []

        main_effects = {
            name: self._add_feature(index, name, features) for index, name in enumerate(features)
        }
        self._numbers = [
            index for index, feature in enumerate(features.values()) if isinstance(feature, Number)
        ]
        self._lower_limit_targets = self._learn_outlier_limits()
        for pair in preprocessing.interactions:
            self._add_interaction(pair, main_effects)
        if preprocessing.missing_indicators:
            for name in features:
                self._extend([Term(f"{name} missing", ())])

        self.terms = [term.name for term in self.made_of]
        self.uses = self._flag_uses(len(features))
        self.is_built = self._flag_built_terms()
        self.is_number = np.array([term.bound is not None for term in self.made_of])
        bounds = [0.5 if term.bound is None else term.bound for term in self.made_of]
        exponents: Array
        _, exponents = np.frexp(np.array(bounds))
        self.unit: Array = np.ldexp(1.0, exponents)

    @property
    def splines(self) -> list[Curve]:
        """The curves that are splines, and not bins."""
        return [curve for curve in self.curves if curve.is_spline]

    def lacks_a_part(self, values: Array, quantiles: Array) -> Array:
        """Whether each row misses a value from which a spline or an interaction is built."""
        is_part = self.uses[:, self.is_built].any(axis=1)
        parts = self._without_outliers(values, quantiles)[:, is_part]
        return np.asarray(np.isnan(parts).any(axis=1))

    def encode(
        self,
        values: Array,
        quantiles: Array,
        filled: Array | None = None,
        mean: Array | None = None,
    ) -> Array:
        """Compute each row's terms from its features. Returns [row, term]; NaN is missing.

        values: [row, feature], numbers and level codes. quantiles: [target].
        filled: the values with some gaps imputed.
        mean: [term]. With it, a missing value takes its mean before any term is built from it.
        """
        usable = self._without_outliers(values if filled is None else filled, quantiles)
        terms = self._feature_terms(usable, quantiles, mean)
        blocks = [terms]
        if self.products:
            lefts = [left for left, _ in self.products]
            rights = [right for _, right in self.products]
            blocks.append(
                _imputed(terms[:, lefts], mean, lefts) * _imputed(terms[:, rights], mean, rights)
            )
        if self._preprocessing.missing_indicators:
            blocks.append(np.isnan(values))
        return np.hstack(blocks) if len(blocks) > 1 else terms

    def limits(self, quantiles: Array) -> tuple[Array, Array]:
        """The lower and upper limits beyond which a value is an outlier, [feature] each."""
        low = np.full(len(self.uses), -np.inf)
        high = np.full(len(self.uses), np.inf)
        lower_targets = np.array(self._lower_limit_targets, dtype=int)
        low[self._numbers] = quantiles[lower_targets]
        high[self._numbers] = quantiles[lower_targets + 1]
        return low, high

    def _feature_terms(self, values: Array, quantiles: Array, mean: Array | None) -> Array:
        """The features' own terms: numbers, splines, and the indicators of levels and bins."""
        # Where each feature is its one term, a copy would only double a large table's memory.
        if self.source == list(range(values.shape[1])) and not self.curves:
            return values
        terms = values.take(self.source, axis=1)
        if any(self.level):
            level = np.array(self.level)
            np.copyto(terms, terms == level, where=(level > 0) & ~np.isnan(terms))
        for curve in self.curves:
            points = curve.at(quantiles)
            column = values[:, curve.feature, None]
            if curve.is_spline:
                linear_term = curve.start - 1
                terms[:, curve.terms] = splines.terms(_imputed(column, mean, [linear_term]), points)
            else:
                terms[:, curve.terms] = _bins(column, points, curve.is_learnt)
        return terms

    def _add_feature(self, index: int, name: str, features: Features) -> range:
        """Add a feature's own terms, and return those that enter its interactions."""
        feature = features[name]
        start = len(self.made_of)
        if isinstance(feature, Number):
            if feature.bins:
                terms = self._add_bins(index, name, feature.bins)
            else:
                terms = self._add_number(index, name, feature)
            self.level += [0] * len(terms)
        else:
            terms = [Term(f"{name}={label(level)}", (index,)) for level in feature.levels[1:]]
            self.level += range(1, len(terms) + 1)
        self.source += [index] * len(terms)
        self._extend(terms)
        if isinstance(feature, Number) and not feature.bins:
            # A spline interacts through its linear term alone.
            return range(start, start + 1)
        return range(start, start + len(terms))

    def _add_bins(self, index: int, name: str, bins: int | list[float]) -> list[Term]:
        """Add the curve of a binned number, and return the terms of all bins but the first."""
        cuts: list[float] | slice
        if isinstance(bins, int):
            cuts = self._learn(index, [cut / bins for cut in range(1, bins)])
            bin_names = [f"Q{number}" for number in range(1, bins + 1)]
        else:
            cuts = bins
            bin_names = bands(bins)
        self.curves.append(Curve(index, len(self.made_of), cuts, is_spline=False))
        return [Term(f"{name}={bin_name}", (index,)) for bin_name in bin_names[1:]]

    def _add_number(self, index: int, name: str, feature: Number) -> list[Term]:
        """Add the curve of a number's spline, if any, and return the number's terms."""
        bound = max(map(abs, feature.range))
        linear = Term(name, (index,), bound)
        if not feature.spline:
            return [linear]
        knots: list[float] | slice
        if isinstance(feature.spline, int):
            knot_count = feature.spline
            outer = _OUTER_KNOT[knot_count]
            knots = self._learn(index, np.linspace(outer, 1 - outer, knot_count).tolist())
        else:
            knot_count = len(feature.spline)
            knots = feature.spline
        self.curves.append(Curve(index, len(self.made_of) + 1, knots, is_spline=True))
        primed_names = [name + "'" * primes for primes in range(1, knot_count - 1)]
        return [linear, *(Term(primed, (index,), 8 * bound) for primed in primed_names)]

    def _add_interaction(self, pair: list[str], main_effects: dict[str, range]) -> None:
        """Add the product of each term of one feature with each term of the other."""
        for name in pair:
            if name not in main_effects:
                raise ValueError(f'the interaction names "{name}", which is not a feature.')
        lefts = main_effects[pair[0]]
        rights = main_effects[pair[1]]
        product_count = len(lefts) * len(rights)
        if len(self.products) + product_count > _MAX_INTERACTION_TERMS:
            raise ValueError(f"the interactions make over {_MAX_INTERACTION_TERMS} terms.")
        if product_count:
            places = len(self.made_of) + np.arange(product_count)
            table: Array = places.reshape(len(lefts), len(rights))
            self.nested += zip(lefts, table, strict=True)
            self.nested += zip(rights, table.T, strict=True)
        for left, right in product(lefts, rights):
            self.products.append((left, right))
            self._extend([_product_term(self.made_of[left], self.made_of[right])])

    def _extend(self, terms: list[Term]) -> None:
        """Append terms. If they are indicators, they make one group."""
        if terms and terms[0].bound is None:
            self.groups.append(len(self.made_of) + np.arange(len(terms)))
        self.made_of += terms

    def _learn(self, feature: int, probabilities: list[float]) -> slice:
        """Ask for quantiles of a feature, and return their places among the targets."""
        start = len(self.targets)
        self.targets += [(feature, probability) for probability in probabilities]
        return slice(start, len(self.targets))

    def _learn_outlier_limits(self) -> list[int]:
        """Ask for each number's two limits, and return the place of each lower one."""
        if not self._preprocessing.outliers:
            return []
        probabilities = [percentile / 100 for percentile in self._preprocessing.outliers]
        return [self._learn(feature, probabilities).start for feature in self._numbers]

    def _flag_uses(self, feature_count: int) -> Array:
        uses = np.zeros((feature_count, len(self.made_of)), dtype=bool)
        # A missing-value indicator lists no feature, but they come in the features' order.
        indicated_features = iter(range(feature_count))
        for index, term in enumerate(self.made_of):
            features = list(term.features) or [next(indicated_features)]
            uses[features, index] = True
        return uses

    def _flag_built_terms(self) -> Array:
        is_built = np.zeros(len(self.made_of), dtype=bool)
        first_product = len(self.source)
        is_built[first_product : first_product + len(self.products)] = True
        for curve in self.splines:
            is_built[curve.terms] = True
        return is_built

    def _without_outliers(self, values: Array, quantiles: Array) -> Array:
        if not self._lower_limit_targets:
            return values
        low, high = self.limits(quantiles)
        if self._preprocessing.outlier_action == "clip":
            return np.asarray(np.clip(values, low, high))
        return np.where((values < low) | (values > high), np.nan, values)


def _product_term(left: Term, right: Term) -> Term:
    is_indicator = left.bound is None and right.bound is None
    bound = None if is_indicator else (left.bound or 1) * (right.bound or 1)
    return Term(f"{left.name}:{right.name}", left.features + right.features, bound)


def _imputed(columns: Array, mean: Array | None, terms: list[int]) -> Array:
    return columns if mean is None else np.where(np.isnan(columns), mean[terms], columns)


def _bins(column: Array, cuts: Array, is_learnt: bool) -> Array:
    """The indicators of all bins but the first. column: [row, 1]. Returns [row, term]."""
    # A quantile closes the bin below it, so that a heap of values at the minimum has its own.
    band = cuts.searchsorted(column, side="left" if is_learnt else "right")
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
        """The federation's training rows in each replicate, and at least 1."""
        return np.asarray(np.maximum(self.classes.sum(axis=1), 1))

    @property
    def prevalence(self) -> Array:
        """Each class's share of the training rows: [replicate, class]."""
        return np.asarray(self.classes / self.rows[:, None])


def standardise(terms: Array, mean: Array, factor: Array) -> Array:
    """Centre and scale the terms, so that a missing one is zero. terms: [row, term].

    Indicators are centred too, which only moves the free intercept.
    """
    inputs: Array = terms - mean
    inputs *= factor
    np.copyto(inputs, 0.0, where=np.isnan(inputs))
    return inputs
