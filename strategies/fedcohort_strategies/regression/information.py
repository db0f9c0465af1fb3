"""The diagonal of a function of the Hessian, such as its inverse, with nobody seeing the Hessian.

A cell of the Hessian can be one patient's. So the sites rotate it by a matrix Q from their shared
key, and the coordinator works out a function G of Q'HQ, which is Q'f(H)Q. Only the sites can turn
G back, but they must not see it either. Each therefore sends a random pad of its own, and is sent G
under the sum of the pads. It takes off its own, turns the rest back, and sends the diagonal. Those
add up to the diagonal of f(H).
"""

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.protocol.request import Request
from fedcohort_core.protocol.secure_sum import ONE
from fedcohort_core.site.randomness import Randomness
from fedcohort_core.site.site import Site
from fedcohort_strategies.regression.derivatives import from_upper, to_upper
from fedcohort_strategies.regression.requests import Diagonal

# The largest entry of G as it is sent, and of a pad. Both fit a secure sum of a thousand sites.
_LARGEST_ENTRY = 2.0**8
_LARGEST_PAD = 2.0**18


def rotated(site: Site, stage: str, matrix: Array) -> Array:
    """The upper triangle of a site's part of a matrix, in the secret basis."""
    rotation = _rotation(site, stage, len(matrix))
    return to_upper(rotation.T @ matrix @ rotation)


def pad(site: Site, request: Request, size: int) -> Array:
    """A random upper triangle, on the grid of a secure sum, which only this site can derive.

    Each round has its own, since two matrices under one pad would show their difference.
    """
    randomness = Randomness(site.secret, "pad", site.shared_key, request.stage, request.round)
    uniform = randomness.uniform(size * (size + 1) // 2)
    entries: Array = (2 * uniform - 1) * _LARGEST_PAD
    return np.asarray(np.rint(entries * ONE) / ONE)


def scale_of(function: Array) -> float:
    """The number by which G is divided on its way, and by which its diagonal is multiplied back."""
    return float(np.abs(function).max() / _LARGEST_ENTRY)


def padded(function: Array, pads: Array) -> Array:
    """The upper triangle of G as the sites are sent it: scaled, and under the sum of their pads."""
    return np.asarray(to_upper(function) / scale_of(function) + pads)


def diagonal(site: Site, request: Diagonal, directions: Array) -> Array:
    """A site's part of d'f(H)d for each direction d.

    directions: [direction, parameter], each of length 1.
    """
    size = directions.shape[1]
    site_part = from_upper(request.padded / site.study.sites - pad(site, request, size))
    rotated_directions = directions @ _rotation(site, request.stage, size)
    products: Array = (rotated_directions @ site_part) * rotated_directions
    return np.asarray(products.sum(axis=1))


def _rotation(site: Site, stage: str, size: int) -> Array:
    return site.cached("rotation", stage, lambda: site.blinding(stage, "rotation").rotation(size))
