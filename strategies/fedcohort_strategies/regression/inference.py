"""Whether a logistic model's coefficients are determined, and their covariance if they are."""

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.errors import InputError
from fedcohort_core.study.study import Study

# Along a direction with less curvature than this, a weight's standard error is 20 or more.
_FLAT = 2.5e-3
# Under a penalty, a direction is flat if the rows add less than this to the penalty's curvature.
_FLAT_BUT_FOR_THE_PENALTY = 1e-5
# A coefficient with less of its length in the flat directions is there only by rounding.
_ROUNDING = 1e-7


def inverted(information: Array, l2: float | None) -> tuple[Array, Array]:
    """The inverse but for the flat directions, and the projection on those; empty if none is.

    l2: the ridge penalty that is in the matrix, or None if the fit has no penalty of any kind.
    """
    eigenvalues: Array
    eigenvectors: Array
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    is_flat: Array = eigenvalues < _FLAT
    if l2 is not None:
        is_flat = np.abs(eigenvalues - l2) < _FLAT_BUT_FOR_THE_PENALTY
    curved_directions: Array = eigenvectors[:, ~is_flat]
    curvatures: Array = eigenvalues[~is_flat].clip(1e-8)
    inverse: Array = (
        (curved_directions / curvatures) @ curved_directions.T
        if curved_directions.size
        else np.eye(len(eigenvalues))
    )
    flat_directions: Array = eigenvectors[:, is_flat]
    return inverse, flat_directions @ flat_directions.T if flat_directions.size else np.empty(0)


def is_undetermined(flat_shares: Array, coefficients: int) -> Array:
    """Whether the data leave each coefficient undetermined.

    flat_shares: how much of each lies in the flat directions, or empty if there are none.
    """
    return flat_shares > _ROUNDING if flat_shares.size else np.zeros(coefficients, dtype=bool)


def collinearity(study: Study, flat_shares: Array) -> str:
    """The caution that names the collinear terms of a penalised fit."""
    terms = _quoted(study, is_undetermined(flat_shares, len(flat_shares)))
    return (
        f"The terms {terms} are duplicated or collinear. Only the penalty shares their effect out "
        "among them, so they have no odds ratios. Remove one of them."
    )


def _quoted(study: Study, flags: Array) -> str:
    """The quoted names of the terms whose parameters are flagged, up to eight."""
    names = np.resize(np.array([*study.encoding.terms, "(intercept)"]), len(flags))
    involved = [f'"{name}"' for name in dict.fromkeys(names[flags])]
    return ", ".join(involved[:8]) + (" and others" if involved[8:] else "")


def refuse_undetermined(study: Study, model: str, share: Array, *, collinear: bool) -> None:
    """Raise the error that names the terms which an unpenalised fit cannot determine.

    share: [parameter], how much of each lies in the flat directions.
    """
    terms = _quoted(study, share > 0.05 * share.max())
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


def anchor(study: Study, estimated: Array) -> Array:
    """Curvature that makes the Hessian invertible, and changes no coefficient's variance.

    It lies along each parameter that is fixed, and where all classes' weights move together.
    """
    outputs = study.outcome.outputs
    along_fixed = np.diag(~estimated * 1.0)
    if outputs == 1:
        return along_fixed
    along_all_classes = np.diag(estimated.reshape(outputs, -1).all(axis=0))
    return np.asarray(along_fixed + np.kron(np.ones((outputs, outputs)), along_all_classes))
