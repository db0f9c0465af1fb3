"""The product of one party's matrices with the other's encrypted ones, under CKKS.

The key holder encrypts `right`: [replicate, inner, column]. The other party multiplies it by its
`left`: [replicate, row, inner], adds an offset, and returns it. The key holder reads
left @ right + offset, and the other party reads nothing.

Slots are packed across replicates, columns, and a tile of rows by inner indices. No rotation is
needed: tiles are added as ciphertexts, and the terms within a tile are added after decryption,
under masks that sum to zero.
"""

import math
import secrets
from functools import reduce
from operator import iadd
from typing import NamedTuple, Protocol

import numpy as np
import tenseal

from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.protocol.secure_sum import OutOfRangeError
from fedcohort_core.site.randomness import Randomness

# 180 of the 218 bits that 128-bit security allows at this degree; SEAL refuses anything weaker.
DEGREE, PRIMES = 8192, [60, 60, 60]
SLOTS = DEGREE // 2
# A product is not rescaled. At this scale it leaves 2^21 for the value in the first two primes.
_SCALE, _LARGEST, _MASK = 2.0**49, 2.0**19, 2.0**19
# Noise in a product depends on `left`. This much is added over it.
_FLOOD = 2.0**-24


def uniform(shape: tuple[int, ...], bound: float) -> Array:
    """Within -bound to bound, from the operating system's generator."""
    fractions = Randomness(secrets.token_bytes(32)).uniform(math.prod(shape))
    return np.asarray((2 * fractions.reshape(shape) - 1) * bound)


class Key(Protocol):
    def public(self) -> Arrays: ...
    def encrypt(self, right: Array, rows: int) -> Arrays: ...
    def decrypt(self, product: Arrays, right: Array, rows: int) -> Array: ...


class Multiplier(Protocol):
    def multiply(self, left: Array, right: Arrays, offset: Array) -> Arrays: ...


class Tiling(NamedTuple):
    """A ciphertext's slots are [inner in the tile, row in the tile, replicate, column]."""

    inner: int
    rows: int

    @classmethod
    def best(cls, rows: int, inner: int, lanes: int) -> Tiling:
        """The fewest ciphertexts, where a multiplication costs a quarter of sending one."""

        def cost(tiling: Tiling) -> float:
            up, down = math.ceil(inner / tiling.inner), math.ceil(rows / tiling.rows)
            return up + down + up * down / 4

        room = SLOTS // lanes
        return min((cls(n, min(room // n, rows)) for n in range(1, min(inner, room) + 1)), key=cost)


class SecretKey:
    """Made afresh for each conversation, and never stored."""

    def __init__(self) -> None:
        self._context = tenseal.context(
            tenseal.SCHEME_TYPE.CKKS, DEGREE, coeff_mod_bit_sizes=PRIMES, n_threads=1
        )

    def public(self) -> Arrays:
        data = self._context.serialize(save_galois_keys=False, save_relin_keys=False)
        return {"key": np.frombuffer(data, np.uint8)}

    def encrypt(self, right: Array, rows: int) -> Arrays:
        """rows: of the `left` that it will meet."""
        _require_within(right, _LARGEST)
        tiling = Tiling.best(rows, right.shape[1], right[:, 0].size)
        tiles = _tiles(right.transpose(1, 0, 2), tiling.inner)
        slots = (np.repeat(tile[:, None], tiling.rows, axis=1) for tile in tiles)
        return _packed([tenseal.ckks_vector(self._context, _list(s), _SCALE) for s in slots])

    def decrypt(self, product: Arrays, right: Array, rows: int) -> Array:
        """[replicate, row, column]"""
        replicates, inner, columns = right.shape
        tiling = Tiling.best(rows, inner, replicates * columns)
        slots = np.array([vector.decrypt() for vector in _unpacked(self._context, product)])
        sums = slots.reshape(len(slots), tiling.inner, -1).sum(axis=1)
        return np.asarray(sums.reshape(-1, replicates, columns)[:rows].transpose(1, 0, 2))


class PublicKey:
    def __init__(self, public: Arrays) -> None:
        self._context = tenseal.context_from(public["key"].tobytes(), n_threads=1)
        self._context.auto_rescale = self._context.auto_relin = False

    def multiply(self, left: Array, right: Arrays, offset: Array) -> Arrays:
        """offset: [replicate, row, column]"""
        _require_within(offset, _LARGEST)
        replicates, rows, columns = offset.shape
        tiling = Tiling.best(rows, left.shape[2], replicates * columns)
        shape, vectors, products = (
            (*tiling, replicates, columns),
            _unpacked(self._context, right),
            [],
        )
        by_row = (_tiles(part.transpose(1, 0, 2), tiling.rows) for part in (left, offset))
        for block, shift in zip(*by_row, strict=True):
            wide = uniform(shape, _MASK / 2)
            mask = wide - np.roll(wide, 1, axis=0) + uniform(shape, _FLOOD)
            mask[0] += shift
            # Freshly encrypted: a plain mask would leave the product's randomness as it was.
            fresh = tenseal.ckks_vector(self._context, _list(mask), _SCALE**2)
            tiles = _tiles(block.transpose(2, 0, 1), tiling.inner)
            terms = (
                vector * _list(np.broadcast_to(tile[..., None], shape))
                for vector, tile in zip(vectors, tiles, strict=True)
                # SEAL refuses a product with zeros alone.
                if np.abs(tile).max() > 1e-9
            )
            products.append(reduce(iadd, terms, fresh))
        return _packed(products)


class Clear:
    """The same products with no encryption, for the arms that pool the data."""

    def public(self) -> Arrays:
        return {}

    def encrypt(self, right: Array, rows: int) -> Arrays:
        _require_within(right, _LARGEST)
        return {"right": right}

    def multiply(self, left: Array, right: Arrays, offset: Array) -> Arrays:
        return {"product": left @ right["right"] + offset}

    def decrypt(self, product: Arrays, right: Array, rows: int) -> Array:
        return product["product"]


def _require_within(values: Array, bound: float) -> None:
    if not np.abs(values).max(initial=0) < bound:
        raise OutOfRangeError


def _tiles(values: Array, size: int) -> Array:
    """The first axis as [tile, size], filled up with zeros."""
    padding = [(0, -len(values) % size), *[(0, 0)] * (values.ndim - 1)]
    return np.pad(values, padding).reshape(-1, size, *values.shape[1:])


def _list(values: Array) -> list[float]:
    return list(values.ravel().tolist())


def _packed(vectors: list[tenseal.CKKSVector]) -> Arrays:
    return {str(at): np.frombuffer(v.serialize(), np.uint8) for at, v in enumerate(vectors)}


def _unpacked(context: tenseal.Context, packed: Arrays) -> list[tenseal.CKKSVector]:
    parts = (packed[str(at)].tobytes() for at in range(len(packed)))
    return [tenseal.ckks_vector_from(context, part) for part in parts]
