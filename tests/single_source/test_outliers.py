"""One outlier, such as a sentinel for a missing value, must not degrade the result."""

from itertools import product

import jax
import numpy as np
import pandas as pd
import pytest

import discjax as dj

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
SOURCE, TARGET = RNG.normal(size=(3000, 5)), RNG.normal(0.8, 1.5, size=(100, 5))


@pytest.mark.parametrize(
    ("min_fraction", "outlier"), [*product([None, 0.25], [1e4, 1e6, 1e9]), (0.25, 1e5), (0.25, 1e7)]
)
@pytest.mark.parametrize("shift", [0, 1])
def test_outlier_does_not_raise_the_value_above_that_without_its_row(outlier, min_fraction, shift):
    source, target = SOURCE.copy(), TARGET + shift
    source[0, 0] = outlier
    weights = np.ones(len(source))
    options = {"source_weights": weights, "min_effective_fraction": min_fraction}
    result = dj.minimize_discrepancy(source, target, **options)
    without_outlier = dj.minimize_discrepancy(
        source, target, **options | {"source_weights": np.r_[0, weights[1:]]}
    )
    assert result.converged
    if (
        min_fraction is None and shift == 0
    ):  # the optimum is 0, so a solve may stop anywhere below this
        assert without_outlier.lower_bound == 0
        assert result.value <= result.tolerance <= without_outlier.tolerance
    else:
        assert without_outlier.lower_bound > 0
        assert result.value <= 1.003 * without_outlier.value


@pytest.mark.parametrize("side", ["weights", "target_weights"])
def test_a_weight_of_zero_has_the_gradient_of_a_tiny_one(side):
    def compute_loss(weights):
        return dj.smooth_discrepancy(SOURCE[:20], TARGET[:20], p=2, **{side: weights})

    at_zero, near_zero = (
        jax.grad(compute_loss)(np.r_[first, np.ones(19)]) for first in (0.0, 1e-9)
    )
    np.testing.assert_allclose(at_zero, near_zero, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("corner", [0.0, 1.0])
def test_the_frobenius_hessian_is_the_identity_at_a_singular_matrix(corner):
    direction = np.array([[1.0, 2.0], [2.0, 3.0]], np.float32)
    matrix = np.diag(np.float32([corner, 0]))
    _, tangent = jax.jvp(jax.grad(lambda m: dj.trace_power(m, 1)), (matrix,), (direction,))
    np.testing.assert_allclose(tangent, direction, rtol=1e-5)


def test_frames_with_reordered_columns_raise():
    source = pd.DataFrame(SOURCE[:5, :2], columns=["age", "height"])
    target = pd.DataFrame(TARGET[:5, :2], columns=["height", "age"])
    with pytest.raises(ValueError, match=r"same order.*height"):
        dj.discrepancy(source, target)
