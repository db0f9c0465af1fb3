"""A logistic model as it is published: in the features' own units, with splines as in R's rms."""

import math
from typing import NamedTuple

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.protocol.history import History
from fedcohort_core.results.results import Coefficient, ModelResults, OddsRatio
from fedcohort_core.study import splines
from fedcohort_core.study.encoding import Encoding, Scaling
from fedcohort_core.study.study import Study
from fedcohort_strategies.outcomes.classes.metrics import Z

INTERCEPT = "(intercept)"
COLLINEAR = "it is collinear with other terms"
NOT_EXACT = 'the model was trained by steps, which only approach the fit of strategy = "newton"'
# Beyond this, the exponential of a coefficient is too large for a number.
_LARGEST_LOG = 700.0


def to_units(study: Study, scaling: Scaling) -> Array:
    """The map from the saved model's weights to its coefficients, as [coefficient, parameter].

    With more than two classes, each class is set against the first, whose own rows are zero.
    """
    factor = scaling.factor[0]
    outputs = study.outcome.outputs
    one_class: Array = np.diag(np.append(factor, 1.0))
    one_class[-1, :-1] = -scaling.mean[0] * factor
    one_class = to_harrells_basis(study.encoding, scaling.quantiles[0]) @ one_class
    if outputs == 1:
        return np.asarray(one_class)
    against_first_class: Array = np.eye(outputs) - np.eye(outputs)[0]
    return np.kron(against_first_class, one_class)


def to_harrells_basis(encoding: Encoding, quantiles: Array) -> Array:
    """The map of one class's coefficients, intercept last, from the fitted splines to Harrell's."""
    change_of_basis = np.eye(len(encoding.terms) + 1)
    for spline in encoding.splines:
        published_terms = [-1, *range(spline.start - 1, spline.terms.stop)]
        change_of_basis[published_terms, spline.terms] = splines.in_harrells_terms(
            spline.at(quantiles)
        )
    return change_of_basis


def unit_directions(study: Study, scaling: Scaling, estimated: Array) -> tuple[Array, Array]:
    """The rows of `to_units` on the estimated parameters, at length 1 or 0, and their lengths."""
    rows = to_units(study, scaling) * estimated
    lengths = np.linalg.norm(rows, axis=1)
    return rows / np.where(lengths > 0, lengths, 1)[:, None], lengths


class Uncertainty(NamedTuple):
    """What an exact fit knows of its saved model's coefficients. Each array is [coefficient].

    errors: their standard errors, 0 where there is none. collinear: whether each is undetermined.
    """

    errors: Array
    collinear: Array


def publish(study: Study, model: str, history: History, results: ModelResults) -> None:
    """Add the saved model's equation to its results.

    With more than two classes, each later class is set against the first, as "class: term".
    """
    encoding = study.encoding
    scaling = history.scaling_of(model)
    weights = history.parameters(model)[0]
    conversion = to_units(study, scaling)
    estimates = conversion @ weights
    uncertainty = history.find(Uncertainty, model)
    errors, collinear = uncertainty or (np.zeros(len(weights)), np.zeros(len(weights), bool))
    results.coefficients = {
        name: Coefficient(
            estimate=float(estimates[place]),
            std_error=None if collinear[place] else float(f"{errors[place]:.6g}") or None,
        )
        for name, place in positions(study).items()
        if conversion[place].any()
    }
    undetermined = {name for name, place in positions(study).items() if collinear[place]}
    publish_odds_ratios(study, results, undetermined, is_exact=uncertainty is not None)
    saved = study.saved_model(model, weights, scaling)
    results.knots = knots(study, saved.quantiles)
    is_imputed = ~encoding.is_built & [bool(term.features) for term in encoding.made_of]
    results.imputed = {
        encoding.terms[term]: float(saved.mean[term])
        for term in np.flatnonzero(is_imputed & (saved.factor > 0))
    }


def positions(study: Study) -> dict[str, int]:
    """Each coefficient's place by its name, with each class's intercept first."""
    names = [*study.encoding.terms, INTERCEPT]
    outputs = study.outcome.outputs
    intercept = len(names) - 1
    prefixes = {0: ""}
    if outputs > 1:
        groups = list(study.outcome.groups)
        prefixes = {output: f"{groups[output]}: " for output in range(1, outputs)}
    return {
        prefix + names[term]: output * len(names) + term
        for output, prefix in prefixes.items()
        for term in [intercept, *range(intercept)]
    }


def knots(study: Study, quantiles: Array) -> dict[str, list[float]]:
    """The knots of each feature's spline. Knots that were learnt at the same value count once."""
    features = list(study.features)
    return {
        features[spline.feature]: np.unique(spline.at(quantiles)).astype(float).tolist()
        for spline in study.encoding.splines
    }


def publish_odds_ratios(
    study: Study, results: ModelResults, collinear: set[str], *, is_exact: bool
) -> None:
    """Add the odds ratios that mean something, and for each other term why it has none."""
    terms = len(study.encoding.terms)
    reasons = _reasons_for_none(study)
    results.odds_ratios = {}
    results.without_odds_ratio = {}
    for name, position in positions(study).items():
        term = position % (terms + 1)
        if name not in results.coefficients or term == terms:
            continue
        estimate = results.coefficients[name].estimate
        error = results.coefficients[name].std_error
        if not is_exact:
            results.without_odds_ratio[name] = NOT_EXACT
        elif name in collinear:
            results.without_odds_ratio[name] = COLLINEAR
        elif term in reasons:
            results.without_odds_ratio[name] = reasons[term]
        elif abs(estimate) + Z * (error or 0) > _LARGEST_LOG:
            results.without_odds_ratio[name] = (
                "one unit of it is far more than its patients differ by"
            )
        else:
            results.odds_ratios[name] = OddsRatio(
                mean=math.exp(estimate),
                low=math.exp(estimate - Z * error) if error else None,
                high=math.exp(estimate + Z * error) if error else None,
            )


def _reasons_for_none(study: Study) -> dict[int, str]:
    """Why each term has no odds ratio, as far as the study alone tells."""
    encoding = study.encoding
    reasons = {}
    for pair in encoding.products:
        for term, other in (pair, pair[::-1]):
            if encoding.is_number[other]:
                reasons[term] = f'it is the effect where "{encoding.terms[other]}" is 0'
    for spline in encoding.splines:
        for term in range(spline.start - 1, spline.terms.stop):
            reasons[term] = "it is a term of a spline"
    return reasons
