"""Secure sums: fixed-point values under pairwise masks that cancel modulo a power of two.

Each pair of sites agrees a key by X25519 and HKDF. For each exchange both expand it by AES-CTR;
the site whose name sorts first adds the stream and the other subtracts it (Bonawitz et al., 2017,
without recovery from dropouts: a site that drops out is waited for).
"""

import hashlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedcohort_core.arrays import Array, Arrays, Shapes

ONE = 2.0**32
MAX_SITES = 1_000
LIMBS = 3
_LIMB = 2.0**52
_CACHED_WORDS = 2**14


class OutOfRangeError(ArithmeticError):
    """A value is not finite, or could overflow the total."""


class FixedPointFormat(NamedTuple):
    """How numbers are written as the integers, or words, that a secure sum adds.

    one: the word that stands for 1.
    of_a_mean: each site weights its values, which are in range, by its share, so no total can
        overflow.
    """

    dtype: np.dtype[Any]
    one: float
    of_a_mean: bool = False

    @property
    def limit(self) -> float:
        """The size of the largest total that this format can hold."""
        return 2.0 ** (8 * self.dtype.itemsize - 1) / self.one


WIDE = FixedPointFormat(np.dtype("<u8"), ONE)
# Half the bytes, for the rounds of training: a mean below 128, as fine as single precision at 1.
NARROW = FixedPointFormat(np.dtype("<u4"), 2.0**24, of_a_mean=True)
# Words that a site has padded itself, which are added as they are.
RAW = FixedPointFormat(np.dtype("<u8"), 1.0)


def to_fixed(arrays: Arrays, shapes: Shapes, sites: int, form: FixedPointFormat = WIDE) -> Array:
    """Write all arrays as one vector of words, in the order of `shapes`.

    Raises OutOfRangeError for a value that could overflow the total. It never clips one.
    """
    if form is RAW:
        return np.concatenate([arrays[name].ravel() for name in shapes], dtype=RAW.dtype)
    word_count = sum(arrays[name].size for name in shapes)
    words = np.empty(word_count, f"<i{form.dtype.itemsize}")
    site_limit = form.limit if form.of_a_mean else form.limit / sites
    limit = math.nextafter(site_limit, 0)
    start = 0
    for name in shapes:
        values = arrays[name].ravel()
        lowest = float(values.min(initial=0))
        highest = float(values.max(initial=0))
        if not -limit < lowest <= highest < limit:
            raise OutOfRangeError
        for offset in range(0, len(values), _CACHED_WORDS):
            piece = values[offset : offset + _CACHED_WORDS] * form.one
            words[start : start + len(piece)] = np.rint(piece, out=piece)
            start += len(piece)
    return words.view(form.dtype)


def from_fixed(total: Array, shapes: Shapes, form: FixedPointFormat = WIDE) -> Arrays:
    """Read a vector of words, such as a total of `to_fixed`'s, as arrays of those shapes."""
    values = total if form is RAW else total.view(f"<i{form.dtype.itemsize}") / form.one
    arrays = {}
    start = 0
    for name, shape in shapes.items():
        end = start + math.prod(shape)
        arrays[name] = values[start:end].reshape(shape)
        start = end
    return arrays


def widen(values: Array) -> Array:
    """Split values into limbs, so that their secure sum keeps 136 fractional bits, not 32.

    Each limb holds, magnified, what rounding left of the one before. Returns [limb, ...].
    """
    limbs = []
    for _ in range(LIMBS):
        limb = np.rint(values * ONE) / ONE
        limbs.append(limb)
        values = (values - limb) * _LIMB
    return np.stack(limbs)


def narrow(limbs: Array) -> Array:
    """Join the limbs that `widen` made, or a sum of such limbs, into values."""
    return np.asarray(sum(limb / _LIMB**depth for depth, limb in enumerate(limbs)))


def new_key() -> bytes:
    """A fresh X25519 private key."""
    return X25519PrivateKey.generate().private_bytes_raw()


def public_key(private: bytes) -> bytes:
    """The public key of an X25519 private key."""
    return X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()


def agree(private: bytes, public: bytes, purpose: bytes) -> bytes:
    """A key that only the owners of the two key pairs have."""
    private_key = X25519PrivateKey.from_private_bytes(private)
    shared_secret = private_key.exchange(X25519PublicKey.from_public_bytes(public))
    return HKDF(SHA256(), 32, salt=None, info=b"fedcohort " + purpose).derive(shared_secret)


def seal(message: bytes, private: bytes, public: bytes) -> bytes:
    """Encrypt for the owner of `public`. A key pair seals one message, so the nonce is fixed."""
    return AESGCM(agree(private, public, b"shared key")).encrypt(bytes(12), message, None)


def unseal(sealed: bytes, private: bytes, public: bytes) -> bytes:
    """Decrypt a message from `seal`.

    Raises InvalidTag unless the owner of `public` sealed it for the owner of `private`.
    """
    return AESGCM(agree(private, public, b"shared key")).decrypt(bytes(12), sealed, None)


class Masks:
    """One site's masks towards all the others."""

    def __init__(self, site: str, private: bytes, public_keys: Mapping[str, bytes]) -> None:
        self.sites = len(public_keys)
        self._pairs = []
        for other_site, public in public_keys.items():
            if other_site != site:
                both_keys = b"".join(public_keys[name] for name in sorted((site, other_site)))
                key = agree(private, public, b"mask" + both_keys)
                encryptor = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
                operation = np.add if site < other_site else np.subtract
                self._pairs.append((encryptor, operation))

    def apply(self, words: Array, exchange: bytes) -> None:
        """Mask `words` in place. `exchange` tells its request from all others of these keys."""
        # A 128-bit start that is as good as random, so no two exchanges' streams overlap.
        counter = hashlib.sha256(exchange).digest()[:16]
        for encryptor, _ in self._pairs:
            encryptor.reset_nonce(counter)
        # A piece at a time, so that all pairs' streams are added while it is in the cache.
        size = min(len(words), _CACHED_WORDS)
        zeros = memoryview(bytes(size * 8))
        buffer = bytearray(size * 8 + 16)
        stream = np.frombuffer(buffer, words.dtype)
        for start in range(0, len(words), _CACHED_WORDS):
            piece = words[start : start + _CACHED_WORDS]
            for encryptor, operation in self._pairs:
                encryptor.update_into(zeros[: piece.nbytes], buffer)
                operation(piece, stream[: len(piece)], out=piece)
