"""Results of an earlier format, read as today's. The file itself is never changed."""

from pathlib import Path
from typing import Any

import numpy as np

from fedcohort_core.study.study import Study
from fedcohort_server.results import FORMAT
from fedcohort_strategies.regression import coefficients

# Format 1 interpolated each curve at these points.
_GRID = [point / 100 for point in range(101)]


def migrated(results: dict[str, Any], study_file: Path) -> dict[str, Any]:
    if results["format"] == 1:
        for name, model in results["models"].items():
            if "coefficients" in model:
                model |= _equation(Study.read(study_file), name, results)
            if "selected" in model:
                model["search"] = "site"
            for curve in (own for arm in model["curves"].values() for own in arm.values()):
                curve |= {"thresholds": _GRID[:-1], "false_positive_rate": _GRID, "recall": _GRID}
        return results
    if results["format"] != FORMAT:
        raise ValueError(f"it has format {results['format']}; this release reads 1 to {FORMAT}")
    return results


def _equation(study: Study, model: str, results: dict[str, Any]) -> dict[str, Any]:
    """Format 1 gave a spline in the basis that is fitted.

    Its coefficients can be turned into Harrell's, but their standard errors cannot.
    """
    features, stored = list(study.features), results["models"][model]["coefficients"]
    quantiles = np.array(
        [results["quantiles"][features[at]][f"{100 * p:.4g}"] for at, p in study.encoding.targets]
    )
    positions = coefficients.positions(study)
    fitted = np.zeros(max(positions.values()) + 1)
    is_stored = np.zeros(len(fitted), dtype=bool)
    for term, coefficient in stored.items():
        fitted[positions[term]], is_stored[positions[term]] = coefficient["estimate"], True
    one_class = coefficients.to_harrells_basis(study.encoding, quantiles)
    change = np.kron(np.eye(study.outcome.outputs), one_class)
    published = {}
    for term, at in positions.items():
        if np.array_equal(change[at], np.arange(len(fitted)) == at) and term in stored:
            published[term] = stored[term]
        elif change[at, is_stored].any():
            published[term] = {"estimate": float(change[at] @ fitted), "std_error": None}
    has_errors = any(coefficient["std_error"] for coefficient in published.values())
    return {
        "coefficients": published,
        "knots": coefficients.knots(study, quantiles),
        "standard_errors": "model" if has_errors else None,
        **coefficients.odds_ratios(study, model, published, collinear=set()),
    }
