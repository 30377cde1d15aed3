"""trace_power, which is G_p = trace(M^2p)^(1/p) / 2, and smooth_discrepancy."""

import jax
import numpy as np
import pytest

import discjax as dj
from tests import oracles, problems
from tests.checks import use_precision
from tests.problems import DTYPES, replace_entry

PROBLEM = problems.make_shifted(0).round_to_dtype(np.float32)
SOURCE, TARGET = np.float32(PROBLEM.source), np.float32(PROBLEM.target)
COLUMN_COUNT = SOURCE.shape[1]

SPECTRA = {
    "distinct": [-3.0, -1.0, 0.5, 2.0, 2.9],
    "repeated": [2.0, 2.0, 2.0, -1.0, -1.0],
    "opposite": [2.0, -2.0, 1.0, 0.0, 0.0],
    "rank one": [0.0, 0.0, 0.0, 0.0, -4.0],
}

value_and_gradient = jax.value_and_grad(dj.trace_power)


def make_symmetric_matrix(eigenvalues):
    rotation, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(COLUMN_COUNT, COLUMN_COUNT)))
    matrix = (rotation * eigenvalues) @ rotation.T
    return (matrix + matrix.T) / 2


def assert_matches_numpy(matrix, p):
    with use_precision(matrix.dtype):
        value, gradient = jax.device_get(value_and_gradient(matrix, p))
    expected_value, expected_gradient = oracles.compute_trace_power(matrix, p)
    eps = float(np.finfo(matrix.dtype).eps)
    assert value.dtype == gradient.dtype == matrix.dtype
    assert float(value) == pytest.approx(expected_value, rel=50 * eps, abs=0)
    # Raising to the power 2p multiplies the rounding error of the eigenvalues by as much.
    tolerance = (50 + 20 * p) * eps * oracles.compute_spectral_norm(matrix)
    np.testing.assert_allclose(gradient, expected_gradient, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("p", [1, 2.5, 8, 1024])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_value_and_gradient(spectrum, p, dtype):
    assert_matches_numpy(make_symmetric_matrix(SPECTRA[spectrum]).astype(dtype), p)


@pytest.mark.parametrize("scale", [1e-15, 1e-3, 1e3, 1e15])
def test_high_powers_neither_overflow_nor_underflow(scale):
    assert_matches_numpy(np.float32(scale * make_symmetric_matrix(SPECTRA["distinct"])), 1024)


@pytest.mark.parametrize("p", [1, 8, 1024])
def test_multiple_of_the_identity(p):
    identity = np.eye(COLUMN_COUNT, dtype=np.float32)
    value, gradient = value_and_gradient(-3 * identity, p)
    assert float(value) == pytest.approx(4.5 * COLUMN_COUNT ** (1 / p), rel=1e-5)
    np.testing.assert_allclose(gradient, -3 * COLUMN_COUNT ** (1 / p - 1) * identity, atol=1e-5)


@pytest.mark.parametrize("p", [1, 8, 1024])
def test_zero_matrix(p):
    value, gradient = value_and_gradient(np.zeros((COLUMN_COUNT, COLUMN_COUNT), np.float32), p)
    assert value == 0
    np.testing.assert_array_equal(gradient, 0)


def test_p_may_be_traced():
    matrix, powers = np.float32(make_symmetric_matrix(SPECTRA["distinct"])), [1.0, 4.0, 64.0]
    values = jax.jit(jax.vmap(dj.trace_power, (None, 0)))(matrix, np.float32(powers))
    np.testing.assert_allclose(
        values, [oracles.compute_trace_power(matrix, p)[0] for p in powers], 1e-5
    )


@pytest.mark.parametrize("non_finite", [np.nan, np.inf])
def test_non_finite_entry_gives_nan(non_finite):
    matrix = replace_entry(np.eye(COLUMN_COUNT, dtype=np.float32), (2, 2), non_finite)
    assert np.isnan(dj.trace_power(matrix, 8))


def test_non_square_matrix_raises():
    with pytest.raises(ValueError, match="matrix"):
        dj.trace_power(SOURCE, 8)


def test_gradient_in_the_weights_is_minus_the_quadratic_forms():
    z = np.float32(np.random.default_rng(0).dirichlet(np.ones(len(SOURCE))))
    z = replace_entry(z, 0, 0) / z[1:].sum()  # A row of weight zero has a derivative too.
    gradient = jax.grad(lambda z: dj.trace_power(dj.moment_difference(SOURCE, TARGET, z), 4))(z)
    _, matrix_gradient = oracles.compute_trace_power(
        oracles.compute_moment_difference(PROBLEM, z), 4
    )
    expected = -np.einsum("ij,jk,ik->i", PROBLEM.source, matrix_gradient, PROBLEM.source)
    np.testing.assert_allclose(gradient, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("p", [1, 8, 1024])
def test_smooth_discrepancy_is_the_schatten_norm(p):
    weights = np.float32(np.random.default_rng(0).uniform(1, 5, len(SOURCE)))
    value = float(dj.smooth_discrepancy(SOURCE, TARGET, weights, p=p))
    smoothed, _ = oracles.compute_trace_power(
        oracles.compute_moment_difference(PROBLEM, weights), p
    )
    assert value == pytest.approx(np.sqrt(2 * smoothed), rel=1e-5)
    ratio = value / oracles.compute_discrepancy(PROBLEM, weights)
    assert 1 - 1e-5 <= ratio <= COLUMN_COUNT ** (1 / (2 * p)) + 1e-5


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_smooth_discrepancy_is_finite_where_its_square_is_out_of_range(scale):
    value = float(dj.smooth_discrepancy(scale * SOURCE, scale * TARGET, p=8))
    smoothed, _ = oracles.compute_trace_power(
        oracles.compute_moment_difference(PROBLEM, PROBLEM.reference), 8
    )
    assert value / scale**2 == pytest.approx(np.sqrt(2 * smoothed), rel=1e-5)


def test_smooth_discrepancy_gradient_matches_finite_differences():
    def compute_expected(source):
        matrix = oracles.compute_moment_difference(
            PROBLEM.replace(source=source), PROBLEM.reference
        )
        return np.sqrt(2 * oracles.compute_trace_power(matrix, 8)[0])

    step = 1e-5 * np.random.default_rng(0).normal(size=SOURCE.shape)
    with jax.enable_x64(True):
        gradient = jax.grad(dj.smooth_discrepancy)(PROBLEM.source, PROBLEM.target, p=8)
    difference = (
        compute_expected(PROBLEM.source + step) - compute_expected(PROBLEM.source - step)
    ) / 2
    assert np.sum(np.asarray(gradient) * step) == pytest.approx(difference, rel=1e-6)


def test_smooth_discrepancy_has_a_gradient_at_zero():
    zeros = np.zeros_like(SOURCE)
    value, gradient = jax.value_and_grad(dj.smooth_discrepancy)(zeros, zeros, p=8)
    assert value == 0
    np.testing.assert_array_equal(gradient, 0)
