"""One batch of the paper's layer (32 patients, 10 by 10): ours, against FATE's steps in Paillier.

Both include the gradient for the partner's encoder. The Paillier side is given every advantage:
the key holder uses the Chinese remainder theorem, and no ciphertext is re-randomised.
"""

import secrets
import time

import gmpy2
import numpy as np

from fedcohort_strategies.designs.vertical.conversation import converse
from fedcohort_strategies.designs.vertical.encryption.products import PublicKey, SecretKey, uniform
from fedcohort_strategies.designs.vertical.training.layer import SHARE, HolderLayer, PartnerLayer

ONE = 2**23
RNG = np.random.default_rng(0)
H, W, D = RNG.normal(size=(32, 10)), RNG.normal(size=(10, 10)), RNG.normal(size=(32, 10))


class Paillier:
    def __init__(self):
        self.p, self.q = (gmpy2.next_prime(secrets.randbits(1024) | 3 << 1022) for _ in "pq")
        self.n = self.p * self.q
        self.square, self._join = self.n**2, gmpy2.invert(self.p**2, self.q**2)
        self._unscale = gmpy2.invert(-self.q, self.p)

    def encrypt(self, values):
        def one(value):
            r = secrets.randbelow(int(self.n))
            low, high = (pow(r, self.n % (f * (f - 1)), f**2) for f in (self.p, self.q))
            noise = low + self.p**2 * ((high - low) * self._join % self.q**2)
            return (1 + round(value * ONE) * self.n) * noise % self.square

        return np.frompyfunc(one, 1, 1)(values)

    def decrypt(self, cells):
        """Modulo one prime alone, which holds any value here."""

        def one(cell):
            value = (pow(cell, self.p - 1, self.p**2) - 1) // self.p * self._unscale % self.p
            return int(value - self.p if value > self.p // 2 else value) / ONE**2

        return np.frompyfunc(one, 1, 1)(cells).astype(float)

    def product(self, cells, plain, offset):
        encrypted_product = np.empty(offset.shape, object)
        for row, column in np.ndindex(offset.shape):
            total = 1 + round(offset[row, column] * ONE**2) * self.n
            for cell, value in zip(cells[row], plain[:, column], strict=True):
                total = total * pow(cell, round(value * ONE), self.square) % self.square
            encrypted_product[row, column] = total
        return encrypted_product


def paillier(key):
    e, first, second = (RNG.uniform(-1024, 1024, a.shape) for a in (W, D, W))
    h = key.encrypt(H)
    forward = key.decrypt(key.product(h, W - e, first)) + H @ e - first
    weights = key.decrypt(key.product(h.T, D, second)) - second
    back = key.decrypt(key.product(key.encrypt(e), D.T, (W - e) @ D.T))
    np.testing.assert_allclose(forward, H @ W, atol=1e-2)
    np.testing.assert_allclose(weights, H.T @ D, atol=1e-2)
    np.testing.assert_allclose(back, W @ D.T, atol=1e-2)


def ours(keys):
    e, decay = uniform((1, 10, 10), SHARE), np.ones((1, 1, 1))

    def holder(line):
        layer = HolderLayer(line, keys[0], W - e)
        forward = yield from layer.forward(32)
        yield from layer.backward(D[None], decay, feedback=True)
        return forward, layer.share + e

    def partner(line):
        layer = PartnerLayer(line, keys[1], e)
        yield from layer.forward(H[None])
        return (yield from layer.backward(H[None], decay, last=True, feedback=True))

    (forward, weights), back = converse(holder, partner)
    for computed, expected in ((forward, H @ W), (weights, W - H.T @ D), (back, D @ W.T)):
        np.testing.assert_allclose(computed[0], expected, atol=1e-4)


if __name__ == "__main__":
    secret, seconds = SecretKey(), []
    for run, key in ((paillier, Paillier()), (ours, (secret, PublicKey(secret.public())))):
        times = []
        for _ in range(5):
            start = time.perf_counter()
            run(key)
            times.append(time.perf_counter() - start)
        seconds.append(np.median(times))
        print(f"{run.__name__}: {seconds[-1]:.3f} s a batch")
    print(f"ratio: {seconds[0] / seconds[1]:.0f}")
