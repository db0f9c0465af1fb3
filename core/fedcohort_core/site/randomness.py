"""Cryptographic random numbers: AES-CTR under a key that only the site can derive."""

import hashlib
import hmac
import math
from collections import Counter

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedcohort_core.arrays import Array
from fedcohort_core.site.rows import Rows

# Within this distance of 0 or 1, a uniform number has too few digits left for a normal's tail.
_TAIL = 2.0**-20


class Randomness:
    """A stream of random numbers, the same for the same secret and labels, and else unrelated."""

    def __init__(self, secret: bytes, *labels: object) -> None:
        key = _key(secret, labels)
        self._stream = Cipher(key, modes.CTR(bytes(16))).encryptor()
        # The tails draw from the other half of the counter's range, so they move no other number.
        self._tail_stream = Cipher(key, modes.CTR(b"\x80" + bytes(15))).encryptor()

    def uniform(self, count: int) -> Array:
        """Uniform numbers strictly between 0 and 1."""
        return _uniform(self._stream.update(bytes(8 * count)))

    def normal(self, shape: tuple[int, ...]) -> Array:
        """Standard normal numbers with no largest value, which a small delta depends on."""
        # Imported here because `check` and `predict` have no use for SciPy.
        from scipy.special import ndtri

        uniform = self.uniform(math.prod(shape))
        normal = np.asarray(ndtri(uniform))
        in_tail = (uniform < _TAIL) | (uniform > 1 - _TAIL)
        for index in np.flatnonzero(in_tail):
            normal[index] = math.copysign(self._tail(), normal[index])
        return normal.reshape(shape)

    def words(self, count: int) -> Array:
        """Uniform unsigned integers of 64 bits."""
        return np.frombuffer(self._stream.update(bytes(8 * count)), "<u8")

    def poisson_sample(self, size: int, rate: float) -> Array:
        """The numbers below `size`, each taken independently with probability `rate`."""
        if rate >= 1:
            return np.arange(size)
        # The gaps between those taken are geometric, so a draw for each of them is enough.
        draws_at_once = int(size * rate * 1.1) + 16
        taken = np.array([-1])
        while taken[-1] < size:
            skipped = np.log(self.uniform(draws_at_once)) // math.log1p(-rate)
            strides = skipped.astype(np.int64) + 1
            taken = np.append(taken, taken[-1] + np.cumsum(strides))
        return taken[1 : taken.searchsorted(size)]

    def _tail(self) -> float:
        """The size of a normal number, given that the chance of a larger one is below `_TAIL`.

        That chance is then uniform below `_TAIL`, so it is drawn afresh at that scale, and again
        at the next scale for as long as it falls in the tail.
        """
        from scipy.special import ndtri_exp

        scales = 1
        while (uniform := _uniform(self._tail_stream.update(bytes(8)))[0]) < _TAIL:
            scales += 1
        log_chance = scales * math.log(_TAIL) + math.log(uniform)
        return -float(ndtri_exp(log_chance))


def patient_draws(rows: Rows, secret: bytes, replicates: int, *labels: object) -> Array:
    """A uniform number for each patient, from a keyed hash that no other patient can move.

    Returns [replicate, row], strictly between 0 and 1.
    """
    blocks = np.zeros((len(rows), 2), "<u8")
    blocks[:, 0] = rows.identity if rows.identity.size else _identity_from_contents(rows)
    # One AES block for each patient and replicate: a pseudorandom function, not an encryption.
    cipher = Cipher(_key(secret, labels), modes.ECB()).encryptor()
    draws = []
    for replicate in range(replicates):
        blocks[:, 1] = replicate
        two_for_each_row = _uniform(cipher.update(blocks.tobytes()))
        draws.append(two_for_each_row[::2])
    return np.array(draws)


def _identity_from_contents(rows: Rows) -> Array:
    """With no identifier, a patient is a row's values and how many equal rows came before it."""
    occurrences: Counter[bytes] = Counter()
    digests = []
    for row in np.column_stack([rows.values, rows.outcome]):
        content = row.tobytes()
        occurrences[content] += 1
        numbered_content = content + occurrences[content].to_bytes(8)
        digests.append(hashlib.blake2b(numbered_content, digest_size=8).digest())
    return np.frombuffer(b"".join(digests), "<u8")


def _key(secret: bytes, labels: tuple[object, ...]) -> algorithms.AES:
    return algorithms.AES(hmac.digest(secret, repr(("private", *labels)).encode(), "sha256"))


def _uniform(data: bytes) -> Array:
    """A number from the top 52 bits of each 8 bytes. Half a step keeps it off both 0 and 1."""
    return np.asarray(((np.frombuffer(data, "<u8") >> 12) + 0.5) * 2.0**-52)
