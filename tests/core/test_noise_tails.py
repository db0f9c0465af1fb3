"""Gaussian noise has no largest value. One that had would break delta at a large epsilon."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special, stats

from fedcohort_core.site import randomness
from fedcohort_core.site.randomness import Randomness

LOWEST, MIDDLE, HIGHEST = 0, 2**63, 2**64 - 1


def stream(*words):
    source = io.BytesIO(np.array(words, "<u8").tobytes())
    return SimpleNamespace(update=lambda zeros: source.read(len(zeros)))


@pytest.mark.parametrize(("end", "sign"), [(LOWEST, -1), (HIGHEST, 1)])
def test_extreme_bits_give_noise_far_beyond_eight_standard_deviations(end, sign):
    source = Randomness(b"secret")
    source._stream, source._tail_stream = stream(end), stream(*[LOWEST] * 9, MIDDLE)
    # Ten draws in the tail of 2^-20, and then one half, make a chance of 2^-201.
    assert source.normal((1,))[0] == pytest.approx(sign * stats.norm.isf(2.0**-201))


def test_the_tails_are_normal(monkeypatch):
    monkeypatch.setattr(randomness, "_TAIL", 0.25)
    assert stats.kstest(Randomness(b"secret").normal((40_000,)), "norm").pvalue > 0.01


def test_other_draws_keep_their_values():
    source, size = Randomness(b"secret"), 2**21
    drawn = np.concatenate([source.normal((size,)), source.normal((size,))])
    plain = special.ndtri(Randomness(b"secret").uniform(2 * size))
    in_tail = np.abs(plain) > stats.norm.isf(2.0**-20)
    assert in_tail[:size].any()
    np.testing.assert_array_equal(drawn != plain, in_tail)
