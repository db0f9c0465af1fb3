"""Blinding identifiers for private set intersection: Diffie-Hellman on ristretto255.

Each party hashes its identifiers to the group and multiplies them by its own secret scalar, and
then multiplies the other's. Only equal identifiers end as equal points (Meadows, 1986).
"""

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import rbcl

from fedcohort_core.arrays import Array

_POINT_BYTES = 32
_POINTS_A_TASK = 256


class Blinder:
    """Multiplies points by one party's secret scalar, which is fresh each time.

    An array of points is [point, byte].
    """

    def __init__(self) -> None:
        self._scalar = rbcl.crypto_core_ristretto255_scalar_random()

    def blind(self, keys: Sequence[str]) -> Array:
        """Hash this party's keys to points, and multiply them by the scalar."""

        def blinded(key: str) -> bytes:
            digest = hashlib.sha512(b"fedcohort identifier " + key.encode()).digest()
            return self._multiplied(rbcl.crypto_core_ristretto255_from_hash(digest))

        return _points(blinded, keys)

    def blind_again(self, points: Array) -> Array:
        """Multiply the points that the other party has blinded by this party's scalar."""
        return _points(self._multiplied, listed(points))

    def _multiplied(self, point: bytes) -> bytes:
        return rbcl.crypto_scalarmult_ristretto255(self._scalar, point)  # type: ignore[no-any-return]


def listed(points: Array) -> list[bytes]:
    """Each point of an array as bytes, which can be compared and looked up."""
    data = points.tobytes()
    return [data[start : start + _POINT_BYTES] for start in range(0, len(data), _POINT_BYTES)]


def _points[T](make: Callable[[T], bytes], items: Sequence[T]) -> Array:
    """Make a point of each item on all cores, since libsodium releases the interpreter's lock."""

    def make_chunk(start: int) -> bytes:
        return b"".join(map(make, items[start : start + _POINTS_A_TASK]))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        data = b"".join(pool.map(make_chunk, range(0, len(items), _POINTS_A_TASK)))
    return np.frombuffer(data, np.uint8).reshape(-1, _POINT_BYTES)
