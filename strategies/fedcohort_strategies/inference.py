"""A logistic model's coefficients in the features' own units, and whether they are determined."""

from typing import Any

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.encoding import Scaling
from fedcohort_core.errors import InputError
from fedcohort_core.study import Study

# Along a direction with less curvature than this, a weight's standard error is 20 or more.
_FLAT = 2.5e-3


def flat_directions(information: Array) -> Array:
    """[parameter, direction]: those along which the loss is hardly curved."""
    values, vectors = np.linalg.eigh(information)
    return np.asarray(vectors[:, values < _FLAT])


def refuse_undetermined(study: Study, model: str, share: Array, *, collinear: bool) -> None:
    """share: [parameter], how much of each lies in the flat directions."""
    names = np.resize(np.array([*study.encoding.terms, "(intercept)"]), len(share))
    involved = [f'"{name}"' for name in dict.fromkeys(names[share > 0.05 * share.max()])]
    terms = ", ".join(involved[:8]) + (" and others" if involved[8:] else "")
    if collinear:
        raise InputError(
            f'Model "{model}": the terms {terms} are duplicated or collinear, so with l2 = 0 '
            "their coefficients are undetermined. Remove one of them, or set l2 above 0."
        )
    raise InputError(
        f'Model "{model}": perfect separation. The terms {terms} predict some outcomes '
        "exactly, so with l2 = 0 their coefficients grow without limit. Check that no feature "
        "gives the outcome away, or set l2 above 0."
    )


def bare_coefficients(study: Study, model: str, weights: Array, scaling: Scaling) -> dict[str, Any]:
    """Of a logistic model trained by steps, which has no standard errors; none of a network."""
    if study.models[model].hidden:
        return {}
    return {"coefficients": coefficients(study, weights, None, scaling)}


def to_units(study: Study, scaling: Scaling) -> Array:
    """[coefficient, parameter]: the map from the saved model's weights to its coefficients.

    With more than two classes, each class is set against the first, whose own rows are zero.
    """
    factor, outputs = scaling.factor[0], study.outcome.outputs
    one_class = np.diag(np.append(factor, 1.0))
    one_class[-1, :-1] = -scaling.mean[0] * factor
    return np.kron(np.eye(outputs) - np.eye(outputs)[0], one_class) if outputs > 1 else one_class


def unit_directions(study: Study, scaling: Scaling, estimated: Array) -> tuple[Array, Array]:
    """`to_units` among the estimated parameters, as rows of length 1 or 0; and their lengths."""
    rows = to_units(study, scaling) * estimated
    lengths = np.linalg.norm(rows, axis=1)
    return rows / np.where(lengths > 0, lengths, 1)[:, None], lengths


def coefficients(
    study: Study, weights: Array, errors: Array | None, scaling: Scaling
) -> dict[str, dict[str, float | None]]:
    """The saved model's estimates and standard errors. errors: [coefficient], 0 if there is none.

    With more than two classes, each later class against the first, as "class: term".
    """
    names, outputs = [*study.encoding.terms, "(intercept)"], study.outcome.outputs
    estimates = (to_units(study, scaling) @ weights).reshape(outputs, -1)
    errors = np.zeros(estimates.shape) if errors is None else errors.reshape(outputs, -1)
    prefixes = [f"{group}: " for group in study.outcome.groups] if outputs > 1 else [""]
    return {
        prefixes[output] + names[term]: {
            "estimate": float(estimates[output, term]),
            "std_error": float(f"{errors[output, term]:.6g}") or None,
        }
        for output in (range(1, outputs) if outputs > 1 else [0])
        for term in [-1, *np.flatnonzero(scaling.factor[0])]
    }


def anchor(study: Study, estimated: Array) -> Array:
    """Curvature that makes the Hessian invertible, and changes no coefficient's variance.

    It lies along each parameter that is fixed, and where all classes' weights move together.
    """
    outputs, fixed = study.outcome.outputs, np.diag(~estimated * 1.0)
    if outputs == 1:
        return fixed
    together = np.diag(estimated.reshape(outputs, -1).all(axis=0))
    return np.asarray(fixed + np.kron(np.ones((outputs, outputs)), together))
