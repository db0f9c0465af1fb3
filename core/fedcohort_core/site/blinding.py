"""Totals from which the coordinator learns one fact, and not the numbers behind it.

A secure sum hides each site's part, but shows the total, which may rest on very few patients. The
sites therefore blind their parts with random numbers from their shared key, which the coordinator
lacks. A fellow site has the key, and is never sent a blinded total.

- A comparison is multiplied by a positive number of unknown size, so only its sign can be read.
- Two vectors are padded, so that only their inner product can be read (Beaver, 1991).
- A matrix is rotated, so that only the diagonal of a function of it can be read.
"""

import math

import numpy as np

from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.site.randomness import Randomness

# A multiplier's exponent of two. The lowest keeps half a patient above the rounding of a secure
# sum, and the highest keeps 2^27 patients within its range.
_LOWEST_EXPONENT = -23
_HIGHEST_EXPONENT = 4


class Blinding:
    """One site's view of the random numbers that all sites share for one exchange.

    Every site must make the same calls in the same order.
    """

    def __init__(self, shared_key: bytes, *labels: object, place: int, sites: int) -> None:
        self._random = Randomness(shared_key, "blinding", *labels)
        self._is_first = place == 0
        self._sites = max(sites, 1)

    def comparison(self, values: Array) -> Array:
        """This site's part of a total that has the sign of all sites' `values` added up."""
        highest = _HIGHEST_EXPONENT - math.log2(self._sites)
        uniform = self._random.uniform(values.size).reshape(values.shape)
        exponent = _LOWEST_EXPONENT + uniform * (highest - _LOWEST_EXPONENT)
        return np.asarray(values * 2**exponent)

    def at_least(self, counts: Array, least: Array | float) -> Array:
        """This site's part of a total that is positive if all sites' counts reach `least`."""
        # One site subtracts for all, and a little less, so that exactly `least` is positive.
        return self.comparison(counts - self._is_first * (least - 0.499))

    def factors(self, left: Array, right: Array) -> Arrays:
        """This site's part of the totals from which `inner_product` is worked out.

        left, right: [..., element] counts. All arithmetic is modulo 2^64, where a pad hides all.
        The "surplus" is what the pads add to the product of the two totals.
        """
        left = left.astype(np.uint64)
        right = right.astype(np.uint64)
        left_pad = self._random.words(left.size).reshape(left.shape)
        right_pad = self._random.words(left.size).reshape(left.shape)
        surplus = left_pad * right + left * right_pad
        if self._is_first:
            surplus += left_pad * right_pad
            left = left + left_pad
            right = right + right_pad
        return {"left": left, "right": right, "surplus": surplus.sum(axis=-1)}

    def rotation(self, size: int) -> Array:
        """An orthogonal matrix, drawn uniformly (Mezzadri, 2007)."""
        orthogonal, triangle = np.linalg.qr(self._random.normal((size, size)))
        return np.asarray(orthogonal * np.sign(np.diag(triangle)))


def inner_product(total: Arrays) -> Array:
    """The inner product of all sites' summed vectors, from the total of their `factors`."""
    padded_product = (total["left"] * total["right"]).sum(axis=-1)
    return np.asarray(padded_product - total["surplus"], dtype=float)
