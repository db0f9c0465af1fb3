"""Results of an earlier format, read as today's. The file itself is never changed."""

from typing import Any

import numpy as np

from fedcohort_core.results.results import FORMAT, Coefficient, ModelResults, Results
from fedcohort_core.study.study import Study
from fedcohort_strategies.regression import coefficients

# Format 1 interpolated each curve at these points.
_GRID = [point / 100 for point in range(101)]


def migrated(stored: dict[str, Any], study: Study) -> Results:
    """The results in a results.json of any released format."""
    if stored["format"] == FORMAT:
        return Results.model_validate(stored)
    if stored["format"] != 1:
        raise ValueError(f"it has format {stored['format']}; this release reads 1 to {FORMAT}")
    for stored_model in stored["models"].values():
        for curve in (curve for arm in stored_model["curves"].values() for curve in arm.values()):
            curve |= {"thresholds": _GRID[:-1], "false_positive_rate": _GRID, "recall": _GRID}
    results = Results.model_validate(stored)
    for model in results.models.values():
        if model.coefficients:
            _to_harrells_basis(study, model, results.quantiles)
        if model.selected is not None:
            model.search = "site"
    return results


def _to_harrells_basis(
    study: Study, model: ModelResults, percentiles: dict[str, dict[str, float]]
) -> None:
    """Format 1 gave a spline in the basis that is fitted.

    Its coefficients can be turned into Harrell's, but their standard errors cannot.
    """
    features = list(study.features)
    quantiles = np.array(
        [
            percentiles[features[index]][f"{100 * share:.4g}"]
            for index, share in study.encoding.targets
        ]
    )
    positions = coefficients.positions(study)
    fitted = np.zeros(max(positions.values()) + 1)
    is_stored = np.zeros(len(fitted), dtype=bool)
    for term, coefficient in model.coefficients.items():
        fitted[positions[term]] = coefficient.estimate
        is_stored[positions[term]] = True
    one_class = coefficients.to_harrells_basis(study.encoding, quantiles)
    change = np.kron(np.eye(study.outcome.outputs), one_class)
    published = {}
    for term, place in positions.items():
        is_unchanged = np.array_equal(change[place], np.arange(len(fitted)) == place)
        if is_unchanged and term in model.coefficients:
            published[term] = model.coefficients[term]
        elif change[place, is_stored].any():
            published[term] = Coefficient(estimate=float(change[place] @ fitted), std_error=None)
    model.coefficients = published
    model.knots = coefficients.knots(study, quantiles)
    has_errors = any(coefficient.std_error for coefficient in published.values())
    model.standard_errors = "model" if has_errors else None
    coefficients.publish_odds_ratios(study, model, set(), is_exact=model.strategy == "newton")
