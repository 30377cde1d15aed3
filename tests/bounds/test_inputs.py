"""Arguments that float32 cannot represent, and labeled arguments, with x64 off."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from discjax import bounds

NEARLY_ONE = 1 - 1e-9


@pytest.mark.parametrize(
    ("loss", "divergence", "alpha", "max_loss"),
    [(1e-40, 92.1, 2, 1), (1e-300, 1, 2, 1), (0.1, 0.5, 1 + 1e-9, 1), (0.1, 200, 2, 1e90)],
)
def test_target_loss_outside_float32(loss, divergence, alpha, max_loss):
    expected = (np.exp(divergence) * loss) ** (1 - 1 / alpha) * max_loss ** (1 / alpha)
    actual = bounds.target_loss(loss, divergence, alpha, max_loss=max_loss)
    assert_allclose(actual, expected, rtol=1e-7)


@pytest.mark.parametrize(
    ("discrepancy", "radius"), [(1e-30, 1e-10), (1e30, 1e-25), (1e-30, 1e25), (1e30, 1e10)]
)
def test_products_neither_underflow_nor_overflow(discrepancy, radius):
    actual = bounds.loss_difference(discrepancy, radius=radius)
    assert_allclose(actual, 4 * radius**2 * discrepancy, rtol=1e-7)


@pytest.mark.parametrize("discrepancy", [0.0, 0.1])
def test_ordinary_input_and_exact_zeros_stay_in_float32(discrepancy):
    result = bounds.loss_difference(discrepancy, radius=1.0)
    assert isinstance(result, jax.Array)
    assert result.dtype == np.float32


@pytest.mark.parametrize(("loss", "dtype"), [(1e-60, float), (2.0**-130, float), (2.0**-130, "f4")])
def test_one_tiny_loss_among_ordinary_ones(loss, dtype):
    losses = np.array([[loss], [0.1]], dtype)
    actual = bounds.differing_labels_loss(
        losses, -2 - np.log(loss), 2, label_losses=[0.1], max_loss=1
    )
    assert_allclose(actual, [np.exp(-1) + 0.1, 1], rtol=1e-6)


def test_failure_probability_near_one():
    actual = bounds.population_discrepancy(
        0.0, source_size=1, target_size=1, max_loss=1, failure_probability=NEARLY_ONE
    )
    assert_allclose(actual, np.sqrt(-np.log(NEARLY_ONE)), rtol=1e-7)


@pytest.mark.parametrize(("offset", "log_rho"), [(-1e9, 0.25), (0, -200)])
def test_rho_from_unrounded_logarithms(offset, log_rho):
    actual = bounds.smallest_rho_from_samples([offset + log_rho], [[offset, offset]], 1)
    assert_allclose(actual, np.exp(log_rho) / 2, rtol=1e-6)


def test_tightest_order_of_a_tiny_loss():
    best = bounds.tightest_order(lambda a: bounds.target_loss(1e-60, a / 2, a, max_loss=1))
    alpha = np.sqrt(-2 * np.log(1e-60))
    assert_allclose(best.value, (np.exp(alpha / 2) * 1e-60) ** (1 - 1 / alpha), rtol=1e-5)


@pytest.mark.parametrize(("x", "label_difference"), [(1.7e9, 0.5), (1.0, 1e-9)])
def test_label_discrepancy_of_nearly_equal_labels(x, label_difference):
    actual = bounds.label_discrepancy([[x]], [x], [[x]], [x + label_difference], radius=1)
    assert_allclose(actual, x * label_difference, rtol=1e-5)


def test_series_are_aligned_by_source():
    losses, weights = pd.Series({"a": 1.0, "b": 5.0}), pd.Series({"b": 1, "a": 3})
    assert bounds.mixture_target_loss(losses, weights=weights) == 2
    with pytest.raises(ValueError, match=r"lacks \['a'\] and adds \['c'\]"):
        bounds.mixture_target_loss(losses, weights=weights.rename({"a": "c"}))


def test_batch_axes_are_aligned():
    discrepancy, radius = pd.Series({"a": 1.0, "b": 2.0}), pd.Series({"b": 1.0, "a": 3.0})
    assert_allclose(bounds.loss_difference(discrepancy, radius=radius), [36, 8])


def test_label_missing_from_the_target_has_no_mass():
    sources = pd.DataFrame([[1, 1], [3, 1]], index=["a", "b"])
    assert_allclose(bounds.smallest_rho(pd.Series({"b": 1}), sources, np.inf), 4 / 3, rtol=1e-6)


def test_label_discrepancy_raises_on_conflicting_row_indexes():
    x = pd.DataFrame({"a": [1.0, 2.0]})
    with pytest.raises(ValueError, match="different indexes"):
        bounds.label_discrepancy(x, x["a"][::-1], x, x["a"], radius=1)
