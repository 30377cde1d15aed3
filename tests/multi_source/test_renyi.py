"""Rényi entropies and divergences of discrete distributions."""

import jax
import numpy as np
import pytest
from scipy import stats

import discjax as dj
from tests.checks import record_lowerings
from tests.multi_source import oracles
from tests.multi_source.checks import DTYPES, call_in_dtype
from tests.problems import replace_entry

INF = np.inf
ORDERS = np.array([0, 1e-6, 0.1, 0.5, 1 - 1e-6, 1, 1 + 1e-6, 1.01, 2, 20, 1000, 5000, INF])
SHAPE = (6, 12)


def make_distributions(family):
    """Make rows of p and q, and return whether they are logarithms."""
    rng = np.random.default_rng(0)
    logs = rng.normal(size=(2, *SHAPE))
    p, q = np.exp(logs)
    p_zeros, q_zeros = rng.random((2, *SHAPE)) < 0.3
    p_zeros[:, 0] = q_zeros[:, 0] = False
    is_odd = np.arange(SHAPE[1]) % 2
    pairs = {
        "probabilities": (p / p.sum(1, keepdims=True), q / q.sum(1, keepdims=True)),
        "peaked": (p**6, q**6),
        "counts": (np.ceil(1e5 * p), np.ceil(10 * q)),
        "zeros in p": (p * ~p_zeros, q),
        "zeros in q": (p, q * ~p_zeros),
        "zeros in both": (p * ~p_zeros, q * ~q_zeros),
        "shared zeros": (p * ~p_zeros, q * ~p_zeros),
        "disjoint": (p * is_odd, q * (1 - is_odd)),
        "point mass": (p * np.eye(*SHAPE), q),
        "logs near -1e4": logs - 1e4,
        "logs with zeros": np.where([p_zeros, p_zeros & q_zeros], -INF, logs),
        "logs far apart": logs - 1e4 * np.array([p_zeros, q_zeros]),
    }
    return (*pairs[family], family.startswith("logs"))


FAMILIES = [
    *("probabilities", "peaked", "counts", "zeros in p", "zeros in q", "zeros in both"),
    *("shared zeros", "disjoint", "point mass"),
    *("logs near -1e4", "logs with zeros", "logs far apart"),
]


def evaluate_with_oracle(function, oracle, arrays, dtype, log_space=False):
    """Evaluate `function` and `oracle` at the same rounded inputs, with one row per order."""
    arrays, orders = [x.astype(dtype) for x in arrays], ORDERS.astype(dtype)
    values = call_in_dtype(dtype, function, *arrays, orders[:, None], log_space=log_space)
    assert values.dtype == dtype
    rows = list(zip(*arrays, strict=True))
    return values, np.array([[oracle(*row, alpha, log_space) for row in rows] for alpha in orders])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_divergence_agrees_with_mpmath(family, dtype):
    p, q, log_space = make_distributions(family)
    values, expected = evaluate_with_oracle(
        dj.renyi_divergence, oracles.compute_divergence, (p, q), dtype, log_space
    )
    eps = np.finfo(dtype).eps
    np.testing.assert_allclose(values, expected, rtol=64 * eps, atol=8 * eps)
    assert np.all(values >= 0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_entropy_agrees_with_mpmath(family, dtype):
    p, _, log_space = make_distributions(family)
    values, expected = evaluate_with_oracle(
        dj.renyi_entropy, oracles.compute_entropy, (p,), dtype, log_space
    )
    eps = np.finfo(dtype).eps
    np.testing.assert_allclose(values, expected, rtol=64 * eps, atol=8 * eps)


@pytest.mark.parametrize("log_space", [False, True])
@pytest.mark.parametrize(("dtype", "distance"), [(np.float32, 1e-3), (np.float64, 1e-8)])
def test_nearly_equal_distributions_keep_relative_accuracy(dtype, distance, log_space):
    logs, noise = np.random.default_rng(1).normal(size=(2, *SHAPE))
    pair = [x if log_space else np.exp(x) for x in (logs, logs + distance * noise)]
    values, expected = evaluate_with_oracle(
        dj.renyi_divergence, oracles.compute_divergence, pair, dtype, log_space
    )
    # The value is of order distance^2, and one rounding of the input changes it by eps * distance.
    np.testing.assert_allclose(
        values, expected, rtol=16 * np.finfo(dtype).eps / distance, atol=1e-40
    )


# Values from the tests and manual of dit (James, Ellison and Crutchfield, 2018) and, at order
# infinity, in the tests of Distances.jl (JuliaStats).
PUBLISHED_DIVERGENCES_IN_BITS = [
    ([0, 1, 0], [0.5, 0.5, 0], 0.5, 1),
    ([0.5, 0.5, 0], [1, 0, 0], 0.5, 1),
    ([0, 1, 0], [1, 0, 0], 0.5, INF),
    *[(p, p, a, 0) for p in ([0.5, 0.5, 0], [1 / 3] * 3, [0.4, 0.6, 0]) for a in (0, 0.5, 1, 2)],
    ([0, 0.5, 0.5], [0, 1, 0], INF, INF),
    ([0, 1, 0], [0, 0.5, 0.5], INF, 1),
]
BINOMIAL = stats.binom.pmf(np.arange(16), 15, 0.4)
PUBLISHED_ENTROPIES_IN_BITS = [
    *[((np.arange(16) < 2**b) / 2**b, a, b) for b in (2, 3) for a in (0, 0.5, 1, 2, 5, INF)],
    (BINOMIAL, 0, 4),
    (BINOMIAL, 1, 2.9688513169509623),
    (BINOMIAL, 2, 2.7607270851693615),
    (BINOMIAL, 3, 2.6611840717104625),
    (BINOMIAL, INF, 2.275104563096674),
]


def transpose_table(table):
    return [np.array(column, float) for column in zip(*table, strict=True)]


def test_published_divergences():
    p, q, orders, bits = transpose_table(PUBLISHED_DIVERGENCES_IN_BITS)
    values = call_in_dtype(np.float64, dj.renyi_divergence, p, q, orders, base=2)
    np.testing.assert_allclose(values, bits, rtol=0, atol=1e-12)


def test_published_entropies_and_their_divergences_from_uniform():
    p, orders, bits = transpose_table(PUBLISHED_ENTROPIES_IN_BITS)
    entropies = call_in_dtype(np.float64, dj.renyi_entropy, p, orders, base=2)
    divergences = call_in_dtype(np.float64, dj.renyi_divergence, p, np.ones(16), orders, base=2)
    np.testing.assert_allclose(entropies, bits, rtol=0, atol=1e-12)
    np.testing.assert_allclose(divergences, 4 - bits, rtol=0, atol=1e-12)


def test_entropy_of_a_fair_coin_does_not_decrease_with_the_order():
    values = call_in_dtype(np.float32, dj.renyi_entropy, np.ones(2), ORDERS)
    np.testing.assert_allclose(values, np.log(2), rtol=1e-6)


def test_integer_counts_along_another_axis():
    p, q = np.random.default_rng(2).integers(1, 50, (2, 5, 3))
    expected = [oracles.compute_divergence(a, b, 2) for a, b in zip(p.T, q.T, strict=True)]
    np.testing.assert_allclose(dj.renyi_divergence(p, q, 2, axis=0), expected, rtol=1e-5)
    np.testing.assert_allclose(
        dj.renyi_entropy(p, 2, axis=0), [oracles.compute_entropy(a, 2) for a in p.T], rtol=1e-5
    )


@pytest.mark.parametrize("size", [12, 5000])  # Long reductions have been known to drop NaN.
def test_invalid_value_gives_nan_only_in_its_row(size):
    valid = np.random.default_rng(3).uniform(1, 2, size)
    invalid = [replace_entry(valid, 1, entry) for entry in (-0.1, np.nan, INF)] + [0 * valid]
    rows, orders = np.array([valid, *invalid]), np.array([0, 0.5, 1, 2, INF, -1, np.nan])[:, None]
    valid_rows = np.broadcast_to(valid, rows.shape)
    expected = (np.arange(len(rows)) > 0) | ~(orders >= 0)
    for values in (
        call_in_dtype(np.float32, dj.renyi_entropy, rows, orders),
        call_in_dtype(np.float32, dj.renyi_divergence, rows, valid_rows, orders),
        call_in_dtype(np.float32, dj.renyi_divergence, valid_rows, rows, orders),
    ):
        np.testing.assert_array_equal(np.isnan(values), expected)


def test_different_lengths_raise():
    with pytest.raises(ValueError, match=r"\b3\b"):
        dj.renyi_divergence(np.ones(3), np.ones(4), 2)


def test_jit_and_vmap_over_the_order():
    p, q, _ = make_distributions("zeros in p")
    mapped = jax.jit(jax.vmap(dj.renyi_divergence, (None, None, 0)))
    expected = [oracles.compute_divergence(p[0], q[0], alpha) for alpha in ORDERS]
    np.testing.assert_allclose(
        call_in_dtype(np.float32, mapped, p[0], q[0], ORDERS), expected, rtol=1e-5
    )


def test_new_order_or_data_does_not_recompile():
    p, q = np.random.default_rng(4).random((2, 7), np.float32)
    with record_lowerings() as first:
        dj.renyi_divergence(p, q, 2.0), dj.renyi_entropy(p, 2.0)
    with record_lowerings() as later:
        for alpha in (0.0, 0.3, 1.0, INF):
            dj.renyi_divergence(q, p, alpha), dj.renyi_entropy(q, alpha)
    assert first
    assert later == []


GRADIENTS = {
    "divergence": jax.jit(jax.grad(dj.renyi_divergence, (0, 1, 2))),
    "entropy": jax.jit(jax.grad(dj.renyi_entropy, (0, 1))),
    "logs": jax.jit(jax.grad(lambda *a: dj.renyi_divergence(*a, log_space=True), (0, 1, 2))),
}


@pytest.mark.parametrize("alpha", [0.1, 0.5, 1 - 1e-6, 1.0, 1 + 1e-6, 2.0, 5000.0, INF])
@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients_match_finite_differences(name, alpha):
    rng = np.random.default_rng(5)
    p, q = rng.uniform(0.2, 2, (2, 6))
    p[0] = p[1] = q[1] = 0
    with np.errstate(divide="ignore"):
        point, oracle = {
            "divergence": ([p, q, alpha], oracles.compute_divergence),
            "entropy": ([p, alpha], oracles.compute_entropy),
            "logs": (
                [np.log(p), np.log(q), alpha],
                lambda *a: oracles.compute_divergence(*a, True),
            ),
        }[name]
    gradients = call_in_dtype(np.float64, GRADIENTS[name], *point)
    for i, gradient in enumerate(gradients):
        direction = rng.normal(size=np.shape(point[i])) * (point[i] != 0)
        expected = oracles.compute_central_difference(
            lambda x, i=i: oracle(*point[:i], x, *point[i + 1 :]), point[i], direction
        )
        assert not np.isnan(gradient).any()
        actual = np.sum(np.where(direction != 0, gradient, 0) * direction)
        assert actual == pytest.approx(expected, rel=1e-5, abs=1e-9)


@pytest.mark.parametrize("alpha", [0.5, 1.0, 2.0, 5000.0])
def test_gradient_vanishes_at_equal_distributions(alpha):
    p = np.random.default_rng(6).uniform(0.2, 2, 6)
    gradients = call_in_dtype(np.float64, GRADIENTS["divergence"], p, p, alpha)
    np.testing.assert_allclose(np.hstack(gradients), 0, atol=1e-11)


@pytest.mark.parametrize("alpha", [0.3, 0.7, 1.0])
def test_gradient_in_a_zero_mass_is_singular_up_to_order_one(alpha):
    p, q = np.random.default_rng(7).uniform(0.2, 2, (2, 6))
    p[0] = 0
    assert call_in_dtype(np.float64, GRADIENTS["entropy"], p, alpha)[0][0] > 1e70
    assert call_in_dtype(np.float64, GRADIENTS["divergence"], p, q, alpha)[0][0] < -1e70
    if alpha < 1:
        assert call_in_dtype(np.float64, GRADIENTS["divergence"], q, p, alpha)[1][0] < -1e70


def test_gradient_through_an_underflowed_softmax_is_that_of_the_other_logits():
    gradient = jax.grad(lambda logits: dj.renyi_entropy(jax.nn.softmax(logits), 1))
    variance = np.e / (1 + np.e) ** 2
    actual = gradient(np.float32([0, 1, -120]))
    np.testing.assert_allclose(actual, [variance, -variance, 0], atol=1e-6)


def test_gradient_in_a_zero_of_p_matches_a_forward_difference_at_order_two():
    p, q = np.random.default_rng(7).uniform(0.2, 2, (2, 6))
    p[0], step = 0, 1e-7
    expected = (
        oracles.compute_divergence(replace_entry(p, 0, step), q, 2)
        - oracles.compute_divergence(p, q, 2)
    ) / step
    gradient = call_in_dtype(np.float64, GRADIENTS["divergence"], p, q, 2.0)[0]
    assert gradient[0] == pytest.approx(expected, rel=1e-5)
