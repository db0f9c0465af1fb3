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

_POINT, _CHUNK = 32, 256


class Blinder:
    """One party's scalar, fresh each time. Points are [point, byte]."""

    def __init__(self) -> None:
        self._scalar = rbcl.crypto_core_ristretto255_scalar_random()

    def blind(self, keys: Sequence[str]) -> Array:
        def blinded(key: str) -> bytes:
            digest = hashlib.sha512(b"fedcohort identifier " + key.encode()).digest()
            return self._multiplied(rbcl.crypto_core_ristretto255_from_hash(digest))

        return _points(blinded, keys)

    def blind_again(self, points: Array) -> Array:
        return _points(self._multiplied, listed(points))

    def _multiplied(self, point: bytes) -> bytes:
        return rbcl.crypto_scalarmult_ristretto255(self._scalar, point)  # type: ignore[no-any-return]


def listed(points: Array) -> list[bytes]:
    data = points.tobytes()
    return [data[start : start + _POINT] for start in range(0, len(data), _POINT)]


def _points[T](make: Callable[[T], bytes], items: Sequence[T]) -> Array:
    """On all cores, since libsodium runs without the interpreter's lock."""
    chunks = (items[start : start + _CHUNK] for start in range(0, len(items), _CHUNK))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        data = b"".join(pool.map(lambda chunk: b"".join(map(make, chunk)), chunks))
    return np.frombuffer(data, np.uint8).reshape(-1, _POINT)
