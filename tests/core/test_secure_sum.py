import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fedcohort_core.protocol import secure_sum
from fedcohort_core.protocol.secure_sum import Masks, OutOfRangeError, from_fixed, to_fixed


def federation(sites):
    private = {f"site{index}": secure_sum.new_key() for index in range(sites)}
    public = {name: secure_sum.public_key(key) for name, key in private.items()}
    return [Masks(name, key, public) for name, key in private.items()]


@settings(max_examples=12)
@given(sites=st.integers(2, 100), size=st.integers(1, 50), seed=st.integers(0, 999))
@example(sites=2, size=40_000, seed=0)
@example(sites=100, size=3, seed=0)
def test_a_sum_is_exact_in_any_order_of_arrival(sites, size, seed):
    rng, shapes = np.random.default_rng(seed), {"x": (size,)}
    values = rng.uniform(-1, 1, (sites, size)) * 2.0 ** rng.integers(-30, 32, size) / sites
    replies = []
    for masks, site_values in zip(federation(sites), values, strict=True):
        replies.append(to_fixed({"x": site_values}, shapes, sites))
        masks.apply(replies[-1], b"exchange")
    exact = [sum(round(value * 2**32) for value in column) for column in values.T.tolist()]
    for _ in range(2):
        total = np.sum([replies[at] for at in rng.permutation(sites)], axis=0)
        assert total.view(np.int64).tolist() == exact
    np.testing.assert_allclose(
        from_fixed(total, shapes)["x"], values.sum(axis=0), rtol=1e-12, atol=sites * 2.0**-32
    )


@given(sites=st.integers(1, 100), excess=st.floats(1, 1e200), sign=st.sampled_from([-1, 1]))
def test_overflow_is_an_error(sites, excess, sign):
    with pytest.raises(OutOfRangeError):
        to_fixed({"x": np.array([0, sign * excess * (2**31 / sites)])}, {"x": (2,)}, sites)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_an_error(value):
    with pytest.raises(OutOfRangeError):
        to_fixed({"x": np.array([1, value])}, {"x": (2,)}, 2)


@given(sites=st.integers(2, 1000), sign=st.sampled_from([-1, 1]))
def test_the_largest_values_allowed_do_not_wrap(sites, sign):
    value = sign * 2**31 / sites * (1 - 1e-15)
    total = to_fixed({"x": np.array([value])}, {"x": (1,)}, sites) * np.uint64(sites)
    assert from_fixed(total, {"x": (1,)})["x"][0] == pytest.approx(sign * 2**31)


def test_masks_differ_between_exchanges_and_along_a_reply():
    masks, first, second = federation(2)[0], *np.zeros((2, 50_000), np.uint64)
    masks.apply(first, b"one")
    masks.apply(second, b"two")
    assert len({*first.tolist(), *second.tolist()}) == 100_000


def test_widened_sums_keep_tiny_values():
    values = np.array([[1e-24, 3.0 + 1e-15], [2e-24, -3.0]])
    shapes = {"x": (secure_sum.LIMBS, 2)}
    total = sum(to_fixed({"x": secure_sum.widen(site_values)}, shapes, 2) for site_values in values)
    decoded_sum = secure_sum.narrow(from_fixed(total, shapes)["x"])
    np.testing.assert_allclose(decoded_sum, [math.fsum(column) for column in values.T], rtol=1e-14)


@given(sites=st.integers(2, 30), seed=st.integers(0, 1000))
def test_a_weighted_mean_in_narrow_words_is_exact_to_their_last_bit(sites, seed):
    rng, shapes, form = np.random.default_rng(seed), {"x": (7,)}, secure_sum.NARROW
    parts = rng.dirichlet(np.ones(sites))[:, None] * rng.choice([-127, 127, 1e-3], (sites, 7))
    keys = {str(site): secure_sum.new_key() for site in range(sites)}
    public, total = (
        {n: secure_sum.public_key(key) for n, key in keys.items()},
        np.zeros(7, form.dtype),
    )
    for (name, key), part in zip(keys.items(), parts, strict=True):
        words = secure_sum.to_fixed({"x": part}, shapes, sites, form)
        secure_sum.Masks(name, key, public).apply(words, b"exchange")
        total += words
    expected = np.rint(parts * form.one).sum(axis=0) / form.one
    np.testing.assert_array_equal(secure_sum.from_fixed(total, shapes, form)["x"], expected)
    with pytest.raises(secure_sum.OutOfRangeError):
        secure_sum.to_fixed({"x": np.full(7, 128.0)}, shapes, sites, form)
