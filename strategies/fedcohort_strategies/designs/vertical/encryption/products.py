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
DEGREE = 8192
PRIMES = [60, 60, 60]
SLOTS = DEGREE // 2
# A product is not rescaled. At this scale it leaves 2^21 for the value in the first two primes.
_SCALE = 2.0**49
_LARGEST_VALUE = 2.0**19
_LARGEST_MASK = 2.0**19
# Noise in a product depends on `left`. This much is added over it.
_FLOOD = 2.0**-24


def uniform(shape: tuple[int, ...], bound: float) -> Array:
    """Uniform numbers from -bound to bound, seeded by the operating system's generator."""
    fractions = Randomness(secrets.token_bytes(32)).uniform(math.prod(shape))
    return np.asarray((2 * fractions.reshape(shape) - 1) * bound)


class Key(Protocol):
    """The key holder's side of a product."""

    def public(self) -> Arrays:
        """What the other party needs to make its `Multiplier`."""

    def encrypt(self, right: Array, rows: int) -> Arrays:
        """Encrypt `right`, laid out for a `left` of so many rows."""

    def decrypt(self, product: Arrays, right: Array, rows: int) -> Array:
        """Read the product of what `encrypt` made from the same `right` and `rows`."""


class Multiplier(Protocol):
    """The other party's side of a product."""

    def multiply(self, left: Array, right: Arrays, offset: Array) -> Arrays:
        """Work out left @ right + offset, where `right` and the result are encrypted."""


class Tiling(NamedTuple):
    """How many inner indices and how many rows share one ciphertext.

    A ciphertext's slots are [inner in the tile, row in the tile, replicate, column].
    """

    inner: int
    rows: int

    @classmethod
    def best(cls, rows: int, inner: int, lanes: int) -> Tiling:
        """The cheapest tiling, where a multiplication costs a quarter of sending a ciphertext.

        lanes: replicates times columns, the slots that each cell of a tile takes.
        """

        def cost(tiling: Tiling) -> float:
            sent = math.ceil(inner / tiling.inner)
            returned = math.ceil(rows / tiling.rows)
            multiplications = sent * returned
            return sent + returned + multiplications / 4

        cells = SLOTS // lanes
        tilings = (
            cls(inner=tile_inner, rows=min(cells // tile_inner, rows))
            for tile_inner in range(1, min(inner, cells) + 1)
        )
        return min(tilings, key=cost)


class SecretKey:
    """The `Key` of CKKS (Cheon et al., 2017). It is new for each conversation, and never stored."""

    def __init__(self) -> None:
        self._context = tenseal.context(
            tenseal.SCHEME_TYPE.CKKS, DEGREE, coeff_mod_bit_sizes=PRIMES, n_threads=1
        )

    def public(self) -> Arrays:
        """The public key, from which the other party makes a `PublicKey`."""
        data = self._context.serialize(save_galois_keys=False, save_relin_keys=False)
        return {"key": np.frombuffer(data, np.uint8)}

    def encrypt(self, right: Array, rows: int) -> Arrays:
        """Encrypt `right` a tile at a time, laid out for a `left` of so many rows."""
        _require_within(right, _LARGEST_VALUE)
        replicates, inner, columns = right.shape
        tiling = Tiling.best(rows, inner, replicates * columns)
        ciphertexts = []
        for tile in _tiles(right.transpose(1, 0, 2), tiling.inner):
            slots = np.repeat(tile[:, None], tiling.rows, axis=1)
            ciphertexts.append(tenseal.ckks_vector(self._context, _flat_list(slots), _SCALE))
        return _packed(ciphertexts)

    def decrypt(self, product: Arrays, right: Array, rows: int) -> Array:
        """Decrypt a product, and add up each tile's terms. Returns [replicate, row, column]."""
        replicates, inner, columns = right.shape
        tiling = Tiling.best(rows, inner, replicates * columns)
        slots = np.array([ciphertext.decrypt() for ciphertext in _unpacked(self._context, product)])
        sums = slots.reshape(len(slots), tiling.inner, -1).sum(axis=1)
        by_row = sums.reshape(-1, replicates, columns)[:rows]
        return np.asarray(by_row.transpose(1, 0, 2))


class PublicKey:
    """The `Multiplier` of CKKS, which can encrypt and multiply but not decrypt."""

    def __init__(self, public: Arrays) -> None:
        self._context = tenseal.context_from(public["key"].tobytes(), n_threads=1)
        self._context.auto_rescale = False
        self._context.auto_relin = False

    def multiply(self, left: Array, right: Arrays, offset: Array) -> Arrays:
        """Work out left @ right + offset under encryption. offset: [replicate, row, column]."""
        _require_within(offset, _LARGEST_VALUE)
        replicates, rows, columns = offset.shape
        tiling = Tiling.best(rows, left.shape[2], replicates * columns)
        slot_shape = tiling.inner, tiling.rows, replicates, columns
        ciphertexts = _unpacked(self._context, right)
        left_blocks = _tiles(left.transpose(1, 0, 2), tiling.rows)
        offset_blocks = _tiles(offset.transpose(1, 0, 2), tiling.rows)
        products = []
        for left_block, offset_block in zip(left_blocks, offset_blocks, strict=True):
            masked_offset = self._masked(offset_block, slot_shape)
            tiles = _tiles(left_block.transpose(2, 0, 1), tiling.inner)
            terms = (
                ciphertext * _flat_list(np.broadcast_to(tile[..., None], slot_shape))
                for ciphertext, tile in zip(ciphertexts, tiles, strict=True)
                # SEAL refuses a product with zeros alone.
                if np.abs(tile).max() > 1e-9
            )
            products.append(reduce(iadd, terms, masked_offset))
        return _packed(products)

    def _masked(self, offset: Array, slot_shape: tuple[int, ...]) -> tenseal.CKKSVector:
        """Encrypt a block of the offset, with masks that cancel over a tile's inner indices."""
        draws = uniform(slot_shape, _LARGEST_MASK / 2)
        zero_sum = draws - np.roll(draws, 1, axis=0)
        slots = zero_sum + uniform(slot_shape, _FLOOD)
        slots[0] += offset
        # Freshly encrypted: a plain mask would leave the product's randomness as it was.
        return tenseal.ckks_vector(self._context, _flat_list(slots), _SCALE**2)


class Clear:
    """Both `Key` and `Multiplier` with no encryption, for the arms that pool the data."""

    def public(self) -> Arrays:
        """Return nothing, since there is no key."""
        return {}

    def encrypt(self, right: Array, rows: int) -> Arrays:
        """Pass `right` on as it is, but refuse what the cipher would."""
        _require_within(right, _LARGEST_VALUE)
        return {"right": right}

    def multiply(self, left: Array, right: Arrays, offset: Array) -> Arrays:
        """Work out left @ right + offset."""
        return {"product": left @ right["right"] + offset}

    def decrypt(self, product: Arrays, right: Array, rows: int) -> Array:
        """Take the product out of its letter."""
        return product["product"]


def _require_within(values: Array, bound: float) -> None:
    if not np.abs(values).max(initial=0) < bound:
        raise OutOfRangeError


def _tiles(values: Array, size: int) -> Array:
    """Split the first axis into [tile, size], filling up the last tile with zeros."""
    padding = [(0, 0)] * values.ndim
    padding[0] = (0, -len(values) % size)
    return np.pad(values, padding).reshape(-1, size, *values.shape[1:])


def _flat_list(values: Array) -> list[float]:
    return list(values.ravel().tolist())


def _packed(ciphertexts: list[tenseal.CKKSVector]) -> Arrays:
    return {
        str(index): np.frombuffer(ciphertext.serialize(), np.uint8)
        for index, ciphertext in enumerate(ciphertexts)
    }


def _unpacked(context: tenseal.Context, packed: Arrays) -> list[tenseal.CKKSVector]:
    serialised = (packed[str(index)].tobytes() for index in range(len(packed)))
    return [tenseal.ckks_vector_from(context, data) for data in serialised]
