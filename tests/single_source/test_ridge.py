"""Kernel ridge regression, against scikit-learn and the normal equations in float64."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import polynomial_kernel, rbf_kernel

import discjax as dj
from discjax import kernels

LAMBDA = 0.02
GAUSSIAN = kernels.Gaussian(2.0)
UNOPTIMIZED = {"xla_backend_optimization_level": 0}  # compilation dominates these tests


def make_sample(column_count=3):
    """Draw 12 rows with two outputs, weights of which three are 0, and rows to predict."""
    rng = np.random.default_rng(column_count)
    x, test_rows = rng.normal(size=(12, column_count)), rng.normal(size=(5, column_count))
    y = np.sin(x[:, :2]) + 3 + 0.3 * rng.normal(size=(12, 2))
    return x, y, rng.uniform(1, 5, 12) * (np.arange(12) % 4 > 0), test_rows


def fit_ridge(x, y, weights, **options):
    return dj.fit_kernel_ridge(x, y, weights, **{"regularization": LAMBDA} | options)


def predict_by_bordered_system(gram, x, y, weights, test_rows, regularization=LAMBDA):
    """Predict from the optimality conditions in the coefficients and the intercept."""
    z = weights[:, None] / weights.sum()
    system = np.block([[z * gram(x, x) + regularization * np.eye(len(x)), z], [np.ones(len(x)), 0]])
    solution = np.linalg.solve(system, np.vstack([z * y, 0 * y[:1]]))
    return gram(test_rows, x) @ solution[:-1] + solution[-1]


def compute_gaussian_gram(x, y, bandwidth=2.0):
    return rbf_kernel(x, y, gamma=0.5 / bandwidth**2)


@pytest.mark.parametrize("column_count", [3, 20], ids=["primal", "dual"])
def test_linear_agrees_with_scikit_learn_despite_an_offset(column_count):
    x, y, weights, test_rows = make_sample(column_count)
    x, test_rows = (np.float64(np.float32(rows + 2020)) for rows in (x, test_rows))
    expected = Ridge(LAMBDA * weights.sum()).fit(x, y, weights)
    model = fit_ridge(x, y, weights)
    assert_allclose(model.coefficients, expected.coef_.T, atol=1e-5)
    assert_allclose(model.predict(test_rows), expected.predict(test_rows), atol=3e-4)


def test_kernel_agrees_with_scikit_learn_in_float64():
    x, y, weights, test_rows = make_sample()
    expected = KernelRidge(LAMBDA * weights.sum(), kernel="rbf", gamma=1 / 8)
    with jax.enable_x64(True):
        actual = fit_ridge(x, y[:, 0], weights, kernel=GAUSSIAN, fit_intercept=False).predict(
            test_rows
        )
        assert_allclose(actual, expected.fit(x, y[:, 0], weights).predict(test_rows), rtol=1e-11)


@pytest.mark.parametrize(
    ("options", "gram"),
    [
        ({}, lambda x, y: x @ y.T),
        ({"kernel": GAUSSIAN}, compute_gaussian_gram),
        ({"kernel": lambda x, y: (x @ y + 1) ** 2, "rank": 10}, None),
        ({"kernel": kernels.Polynomial(2), "rank": 10}, None),
    ],
    ids=["linear", "exact", "low rank", "monomials"],
)
def test_values_gradients_and_padding_under_jit_and_vmap(options, gram):
    x, y, weights, test_rows = make_sample(2 if gram is None else 3)
    gram = gram or (lambda x, y: polynomial_kernel(x, y, degree=2, gamma=1))  # of rank 6
    arguments = [x, y, weights, np.array(LAMBDA)]

    def sum_predictions(x, y, weights, regularization):
        model = fit_ridge(x, y, weights, regularization=regularization, **options)
        return model.predict(test_rows).sum(), model.status

    batch = [np.float32([argument] * 4) for argument in arguments]
    batch[0][1, ::4], batch[1][1, ::4] = [[np.nan], [np.inf], [1e30]], np.nan
    batch[0][2, ::4], batch[1][2, ::4] = 1e14, -1e14
    batch[1][3, 1] = np.nan
    differentiate = jax.vmap(jax.value_and_grad(sum_predictions, range(4), has_aux=True))
    (values, status), gradients = jax.device_get(
        jax.jit(differentiate, compiler_options=UNOPTIMIZED)(*batch)
    )

    def compute_expected(index=0, step=0):
        moved = [
            argument + step if i == index else argument for i, argument in enumerate(arguments)
        ]
        return predict_by_bordered_system(gram, *moved[:3], test_rows, moved[3]).sum()

    assert status.tolist() == [dj.Status.CONVERGED] * 3 + [dj.Status.INVALID_INPUT]
    assert_allclose(values, [compute_expected()] * 3 + [np.nan], rtol=1e-5)
    for index, gradient in enumerate(gradients):
        steps = 1e-6 * np.eye(gradient[0].size).reshape(-1, *gradient[0].shape)
        finite_differences = [
            (compute_expected(index, step) - compute_expected(index, -step)) / 2e-6
            for step in steps
        ]
        assert_allclose(
            gradient[0].ravel(), finite_differences, atol=1e-3 * np.abs(finite_differences).max()
        )
        assert np.isfinite(gradient[1]).all()


def test_forward_derivatives_in_the_bandwidth_and_a_weight_of_0():
    x, y, weights, test_rows = make_sample()

    def compute_actual(step):
        moved = weights.astype(np.float32) + step
        return fit_ridge(x, y, moved, kernel=kernels.Gaussian(2 + step)).predict(test_rows)

    def compute_expected(step):
        return predict_by_bordered_system(
            lambda x, y: compute_gaussian_gram(x, y, 2 + step), x, y, weights + step, test_rows
        )

    gradient = jax.jit(jax.jacfwd(compute_actual), compiler_options=UNOPTIMIZED)(0.0)
    assert_allclose(gradient, (compute_expected(1e-6) - compute_expected(-1e-6)) / 2e-6, atol=1e-4)


def test_padding_changes_no_default_bandwidth_on_wide_rows_far_from_it():
    x, y, weights, test_rows = make_sample(70)
    x, test_rows = (np.float64(np.float32(rows + 1e4)) for rows in (x, test_rows))
    x[4:], weights[4:] = 0, 0
    model = jax.jit(fit_ridge, compiler_options=UNOPTIMIZED)(
        x, y, weights, kernel=kernels.Gaussian()
    )
    bandwidth = np.median(np.linalg.norm(x[[1, 1, 2]] - x[[2, 3, 3]], axis=1))
    expected = predict_by_bordered_system(
        lambda x, y: compute_gaussian_gram(x, y, bandwidth), x, y, weights, test_rows
    )
    assert_allclose(model.kernel.bandwidth, bandwidth, rtol=1e-5)
    assert_allclose(model.predict(test_rows), expected, rtol=1e-5)


def test_a_low_rank_fit_is_near_the_exact_one():
    rng = np.random.default_rng(0)
    x, test_rows = (
        rng.normal(size=(300, 2)),
        rng.normal(size=(140_001, 2)),
    )  # two blocks, one padded
    y, test_rows[7] = np.sin(x[:, 0]), np.inf
    model = fit_ridge(x, y, None, kernel=GAUSSIAN, rank=32)
    actual = np.asarray(model.predict(test_rows))
    assert np.flatnonzero(np.isnan(actual)).tolist() == [7]
    exact = predict_by_bordered_system(
        compute_gaussian_gram, x, y[:, None], np.ones(300), test_rows[::1000]
    )
    assert_allclose(actual[::1000], exact[:, 0], atol=1e-3)


def test_duplicate_rows_do_not_change_the_regularization():
    # The slides' 1/m would give 1/11.
    model = dj.fit_kernel_ridge(
        np.ones((10, 1)), np.ones(10), regularization=1, fit_intercept=False
    )
    assert_allclose(model.coefficients, [0.5], rtol=1e-6)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"weights": -np.ones(12)}, "weights must be finite"),
        ({"weights": np.zeros(12)}, "weights must be finite"),
        ({"x": np.full((12, 3), np.inf)}, "x holds NaN"),
        ({"y": np.full((12, 2), np.nan)}, "y holds NaN"),
        ({"regularization": 0}, "regularization must be positive"),
        ({"kernel": kernels.Gaussian(0.0)}, "bandwidth must be positive"),
        ({"kernel": lambda x, y: -(x @ y), "rank": 2}, "positive semi-?definite"),
        ({"x": np.arange(36).reshape(12, 3) * 1e-3, "regularization": 1e-20}, "raise regulariz"),
        ({"x": np.ones((10**6, 1)), "y": np.ones(10**6), "weights": None}, "try rank="),
        ({"y": np.ones(11)}, r"y must have shape \(12,\)"),
        ({"weights": np.ones(11)}, r"weights must have shape \(12,\)"),
        ({"rank": 0}, "rank must be at least 1"),
    ],
)
def test_invalid_input_raises(overrides, message):
    x, y, weights, _ = make_sample()
    with pytest.raises(ValueError, match=message):
        fit_ridge(**{"x": x, "y": y, "weights": weights, "kernel": GAUSSIAN} | overrides)


def test_predicting_with_another_column_count_raises():
    with pytest.raises(ValueError, match=r"x must have shape \(1, 3\)"):
        fit_ridge(*make_sample()[:3], kernel=GAUSSIAN).predict([[1.0]])
