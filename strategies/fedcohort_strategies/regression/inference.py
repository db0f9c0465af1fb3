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
    values: Array
    vectors: Array
    values, vectors = np.linalg.eigh(information)
    is_flat: Array = values < _FLAT
    if l2 is not None:
        is_flat = np.abs(values - l2) < _FLAT_BUT_FOR_THE_PENALTY
    curved: Array = vectors[:, ~is_flat]
    curvatures: Array = values[~is_flat].clip(1e-8)
    inverse: Array = (curved / curvatures) @ curved.T if curved.size else np.eye(len(values))
    flat: Array = vectors[:, is_flat]
    return inverse, flat @ flat.T if flat.size else np.empty(0)


def is_undetermined(flat_shares: Array, coefficients: int) -> Array:
    """[coefficient] flags. flat_shares: how much of each lies in the flat directions, or empty."""
    return flat_shares > _ROUNDING if flat_shares.size else np.zeros(coefficients, dtype=bool)


def collinearity(study: Study, flat_shares: Array) -> str:
    """The caution for a penalised fit."""
    terms = _quoted(study, is_undetermined(flat_shares, len(flat_shares)))
    return (
        f"The terms {terms} are duplicated or collinear. Only the penalty shares their effect out "
        "among them, so they have no odds ratios. Remove one of them."
    )


def _quoted(study: Study, flags: Array) -> str:
    """flags: [parameter]"""
    names = np.resize(np.array([*study.encoding.terms, "(intercept)"]), len(flags))
    involved = [f'"{name}"' for name in dict.fromkeys(names[flags])]
    return ", ".join(involved[:8]) + (" and others" if involved[8:] else "")


def refuse_undetermined(study: Study, model: str, share: Array, *, collinear: bool) -> None:
    """share: [parameter], how much of each lies in the flat directions."""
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
    outputs, fixed = study.outcome.outputs, np.diag(~estimated * 1.0)
    if outputs == 1:
        return fixed
    together = np.diag(estimated.reshape(outputs, -1).all(axis=0))
    return np.asarray(fixed + np.kron(np.ones((outputs, outputs)), together))
