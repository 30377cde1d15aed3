"""second_moment, quadratic_forms, moment_difference and discrepancy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import discjax as dj
from tests import oracles, problems
from tests.checks import use_precision
from tests.problems import DTYPES, LARGE_SHAPE, SMALL_SHAPE, replace_entry

PROBLEM = problems.make_weighted(0).round_to_dtype(np.float32)
SOURCE, TARGET, WEIGHTS, TARGET_WEIGHTS = PROBLEM.make_arguments(np.float32).values()


def evaluate_discrepancy(problem, dtype=np.float32):
    source, target, weights, target_weights = problem.make_arguments(dtype).values()
    with use_precision(dtype):
        value = dj.discrepancy(source, target, weights, target_weights=target_weights)
    assert value.dtype == dtype
    return float(value)


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["uniform", "weighted"])
def test_second_moment_is_the_weighted_mean_of_outer_products(weights):
    outer = PROBLEM.source[:, :, None] * PROBLEM.source[:, None, :]
    expected = np.average(outer, axis=0, weights=weights)
    np.testing.assert_allclose(dj.second_moment(SOURCE, weights), expected, atol=2e-6)


def test_quadratic_forms_match_numpy():
    matrix = (
        np.random.default_rng(0).normal(size=(SMALL_SHAPE[2], SMALL_SHAPE[2])).astype(np.float32)
    )
    expected = np.einsum("ij,jk,ik->i", PROBLEM.source, matrix, PROBLEM.source)
    np.testing.assert_allclose(dj.quadratic_forms(SOURCE, matrix), expected, atol=2e-5)


def test_moment_difference_defaults_to_uniform_weights():
    uniform = problems.from_samples(SOURCE, TARGET)
    expected = oracles.compute_moment_difference(uniform, uniform.source_weights)
    np.testing.assert_allclose(dj.moment_difference(SOURCE, TARGET), expected, atol=1e-5)


def test_moment_difference_normalizes_only_the_target_weights():
    normalized = PROBLEM.target_weights / PROBLEM.target_weights.sum()
    expected = (PROBLEM.target.T * normalized) @ PROBLEM.target
    expected -= (PROBLEM.source.T * PROBLEM.source_weights) @ PROBLEM.source
    actual = dj.moment_difference(SOURCE, TARGET, WEIGHTS, target_weights=TARGET_WEIGHTS)
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("offset", [0, 1e2, 1e5])
def test_discrepancy_is_the_spectral_norm(offset, dtype):
    problem = PROBLEM.map_samples(lambda x: x + offset).round_to_dtype(dtype)
    error = evaluate_discrepancy(problem, dtype) - oracles.compute_discrepancy(problem)
    assert abs(error) <= oracles.compute_max_default_atol(problem, dtype)


def test_identical_samples_with_a_year_column_have_zero_discrepancy():
    sample = replace_entry(SOURCE, np.s_[:, 0], 2020)
    problem = problems.from_samples(sample, sample[::-1])
    assert evaluate_discrepancy(problem) <= oracles.compute_max_default_atol(problem, np.float32)


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_discrepancy_scales_by_the_square(scale):
    value = evaluate_discrepancy(PROBLEM.map_samples(lambda x: scale * x))
    assert value / scale**2 == pytest.approx(oracles.compute_discrepancy(PROBLEM), rel=1e-5)


def test_top_eigenvector_orthogonal_to_ones():
    assert float(dj.discrepancy([[1, -1], [-1, 1]], [[0, 0]])) == pytest.approx(2)


def test_moments_replace_a_target_sample():
    moments = dj.Moments(*map(np.float32, oracles.compute_target_moments(PROBLEM)))
    value = dj.discrepancy(SOURCE, moments, WEIGHTS)
    assert float(value) == pytest.approx(oracles.compute_discrepancy(PROBLEM), rel=1e-5)
    difference = dj.moment_difference(SOURCE, moments, WEIGHTS / WEIGHTS.sum())
    np.testing.assert_allclose(
        difference, oracles.compute_moment_difference(PROBLEM, WEIGHTS), atol=1e-5
    )


@pytest.mark.parametrize(
    ("dtype", "entry"),
    [
        (np.bool_, 1),
        (np.int8, 100),
        (np.uint8, 200),
        (np.int32, 2**20),
        (np.int64, 2**40),
        (np.float16, 1000),
        (jnp.bfloat16, 255),
    ],
)
def test_narrow_input_is_widened_before_squaring(dtype, entry):
    source, target = np.full((3, 1), entry, dtype), np.zeros((2, 1), dtype)
    for value in [dj.second_moment(source)[0, 0], dj.discrepancy(source, target)]:
        assert value.dtype == np.float32
        assert float(value) == pytest.approx(float(entry) ** 2, rel=1e-6)


@pytest.mark.parametrize("fill_value", [np.nan, np.inf, 1e30])
def test_rows_of_weight_zero_are_ignored(fill_value):
    problem = problems.make_weighted(0, (25, 20, 5)).round_to_dtype(np.float32)
    padded = problem.pad_to_shape(fill_value=fill_value)
    assert evaluate_discrepancy(padded) == pytest.approx(
        oracles.compute_discrepancy(problem), rel=1e-5
    )
    moment = dj.second_moment(np.float32(padded.source), np.float32(padded.source_weights))
    expected = (problem.source.T * problem.reference) @ problem.source
    np.testing.assert_allclose(moment, expected, atol=2e-6)


@pytest.mark.parametrize("shape", [SMALL_SHAPE, LARGE_SHAPE], ids=["small", "large"])
@pytest.mark.parametrize("name", ["source", "target", "source_weights", "target_weights"])
@pytest.mark.parametrize("invalid", [np.nan, np.inf])
def test_discrepancy_of_non_finite_values_is_nan(invalid, name, shape):
    problem = problems.make_shifted(0, shape)
    assert np.isnan(
        evaluate_discrepancy(
            problem.replace(**{name: replace_entry(getattr(problem, name), 17, invalid)})
        )
    )


@pytest.mark.parametrize(
    "weights", [replace_entry(WEIGHTS, 3, -0.1), -WEIGHTS, 0 * WEIGHTS], ids=["one", "all", "zero"]
)
def test_negative_or_all_zero_weights_give_nan(weights):
    assert np.all(np.isnan(dj.second_moment(SOURCE, weights)))
    assert np.isnan(dj.discrepancy(SOURCE, TARGET, weights))
    assert np.isnan(dj.discrepancy(TARGET, SOURCE, target_weights=weights))
    assert np.all(np.isnan(dj.moment_difference(TARGET, SOURCE, target_weights=weights)))


def test_nan_invalidates_only_its_batch_element():
    sources = np.stack([SOURCE, replace_entry(SOURCE, (3, 1), np.nan)])
    valid, invalid = jax.jit(jax.vmap(dj.discrepancy, (0, None)))(sources, TARGET)
    expected = oracles.compute_discrepancy(problems.from_samples(SOURCE, TARGET))
    assert float(valid) == pytest.approx(expected, rel=1e-5)
    assert np.isnan(invalid)


@pytest.mark.parametrize("function", [dj.discrepancy, dj.moment_difference])
@pytest.mark.parametrize(
    ("arguments", "error", "name"),
    [
        ((SOURCE, TARGET[:, :1]), ValueError, "target"),
        ((SOURCE[:, :1], TARGET), ValueError, "source"),
        ((SOURCE[:0], TARGET), ValueError, "source"),
        ((SOURCE, TARGET[:0]), ValueError, "target"),
        ((SOURCE, TARGET, WEIGHTS[:1]), ValueError, "weights"),
        ((SOURCE * 1j, TARGET), TypeError, "source"),
    ],
)
def test_invalid_arguments_raise(function, arguments, error, name):
    with pytest.raises(error, match=name):
        function(*arguments)


def test_passes_in_blocks_match_numpy_under_vmap_and_grad():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(2, 13_000, 64)).astype(np.float32)  # three blocks and a remainder
    weights = rng.random(13_000, np.float32)
    cotangent = rng.normal(size=(64, 64)).astype(np.float32)

    def compute_moment_and_gradients(rows):
        moment, transpose = jax.vjp(dj.second_moment, rows, weights)
        return moment, *transpose(cotangent)

    moments, by_rows, by_weights = jax.jit(jax.vmap(compute_moment_and_gradients))(rows)
    x, total = rows.astype(float), weights.sum(dtype=float)
    normalized = weights[:, None] / total
    forms = np.sum(x @ cotangent * x, axis=2)
    np.testing.assert_allclose(moments, x.swapaxes(1, 2) @ (normalized * x), atol=2e-6)
    np.testing.assert_allclose(by_rows, normalized * x @ (cotangent + cotangent.T), atol=1e-7)
    np.testing.assert_allclose(by_weights, (forms - forms @ normalized) / total, atol=1e-7)
