"""Data that float32 cannot represent, and results that it cannot compute, with x64 off."""

import pickle
import warnings
from fractions import Fraction
from functools import partial

import jax
import numpy as np
import pytest
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import cdist, pdist

import discjax as dj
from discjax.core import validation
from discjax.kernels import Gaussian, Linear, Polynomial

pytestmark = pytest.mark.slow

UNIX_TIME = 1_700_000_000
RNG = np.random.default_rng(0)
SOURCE, TARGET = RNG.normal(size=(12, 2)), RNG.normal(0.5, 0.8, size=(8, 2))
LABELS = np.sin(2 * SOURCE[:, 0])
to_fractions = np.vectorize(Fraction, otypes=[object])


def compute_exact_difference(source, target, weights=None):
    """Compute M(z) in rational arithmetic."""
    source, target = (to_fractions(np.asarray(x, float)) for x in (source, target))
    weights = to_fractions(np.ones(len(source)) if weights is None else np.asarray(weights, float))
    moment = (source.T * weights) @ source / weights.sum()
    return (target.T @ target / len(target) - moment).astype(float)


def compute_exact_discrepancy(source, target, weights=None):
    return np.linalg.norm(compute_exact_difference(source, target, weights), 2)


def compute_gaussian_gram(x, y, bandwidth):
    return np.exp(-((cdist(x, y) / bandwidth) ** 2) / 2)


def compute_gaussian_discrepancy(source, target, weights, bandwidth):
    rows = np.vstack([source, target])
    weights = np.asarray(weights, float)
    signed = np.r_[-weights / weights.sum(), np.full(len(target), 1 / len(target))]
    return np.abs(np.linalg.eigvals(compute_gaussian_gram(rows, rows, bandwidth) * signed)).max()


def predict_exactly(compute_gram, x, y, test_rows, regularization=1e-3):
    """Solve the optimality conditions of kernel ridge regression by rational elimination."""
    gram, cross = (to_fractions(compute_gram(rows, x)) for rows in (x, test_rows))
    penalty = np.diag([Fraction(regularization) * len(x)] * len(x))
    ones = np.ones((len(x), 1), object)
    system = np.block([[gram + penalty, ones, to_fractions(y)[:, None]], [ones.T, 0, 0]])
    for index in range(len(system)):
        pivot = system[index] / system[index, index]
        system -= np.outer(system[:, index], pivot)
        system[index] = pivot
    return (cross @ system[:-1, -1] + system[-1, -1]).astype(float)


def compute_polynomial_gram(x, y, degree=1, offset=0):
    return (to_fractions(x) @ to_fractions(y).T + offset) ** degree


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: UNIX_TIME + x,
        lambda x: UNIX_TIME * 10**9 + x,
        lambda x: np.uint64(2**63) + x.astype(np.uint64),
        lambda x: jax.device_put(np.int32(UNIX_TIME + x)),
        lambda x: np.where(x < 4, 1e-60 * x, 1e60 * (1 + 1e-14 * x)),
    ],
    ids=["seconds", "nanoseconds", "uint64", "device int32", "clusters"],
)
def test_thresholds_depend_only_on_the_order(transform):
    source, target = transform(np.array([0, 1, 5])), transform(np.array([0, 0, 1, 2]))
    assert float(dj.threshold_discrepancy(source, target)) == pytest.approx(1 / 3)
    result = dj.minimize_threshold_discrepancy(source, target)
    assert result.weights.dtype == np.float32
    assert (result.weights.tolist(), result.value) == ([0.5, 0.5, 0], 0.25)


def test_thresholds_compare_traced_integers_and_mixed_dtypes_exactly():
    source, target = np.int32(UNIX_TIME + np.array([0, 1, 5])), np.int32(UNIX_TIME + np.arange(4))
    result = jax.jit(dj.minimize_threshold_discrepancy)(source, target)
    assert result.weights.tolist() == [0.25, 0.75, 0]
    assert dj.threshold_discrepancy(2**60 + np.arange(1, 4), np.full(4, 2.0**60)) == 1
    assert np.isnan(dj.threshold_discrepancy([0, 1, np.inf], np.arange(4)))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (SOURCE + UNIX_TIME, TARGET + UNIX_TIME),
        (SOURCE * 1e-25, TARGET * 1e-25),
        (np.float32(SOURCE * 1e25), np.float32(TARGET * 1e25)),
        (SOURCE * 1e100, TARGET * 1e100),
        (np.tile(TARGET[:4], (3, 1)), np.tile(TARGET[:4], (2, 1)) * (1 + 1e-7)),
    ],
    ids=["offset", "underflow", "overflow", "huge", "cancellation"],
)
def test_moment_functions_match_rational_arithmetic(source, target):
    expected = compute_exact_difference(source, target)
    assert_allclose(dj.moment_difference(source, target), expected, rtol=1e-5)
    assert_allclose(dj.discrepancy(source, target), np.linalg.norm(expected, 2), rtol=1e-5)
    frobenius = np.hypot.reduce(expected.ravel())
    assert_allclose(dj.smooth_discrepancy(source, target, p=1), frobenius, rtol=1e-5)
    rows = np.float64(source)
    assert_allclose(dj.second_moment(source), rows.T @ rows / 12, rtol=1e-5)
    assert_allclose(dj.quadratic_forms(source, np.eye(2)), np.sum(rows**2, axis=1), rtol=1e-5)
    assert_allclose(Linear().diagonal(source), np.sum(rows**2, axis=1), rtol=1e-5)


def test_cancellation_keeps_the_result_a_float32_jax_array():
    value = dj.discrepancy(np.tile(TARGET[:4], (3, 1)), np.tile(TARGET[:4], (2, 1)))
    assert isinstance(value, jax.Array)
    assert value.dtype == np.float32
    assert value < 1e-14


def test_quadratic_forms_of_a_difference_between_years():
    years = np.round(20_200 + 3 * SOURCE)
    forms = dj.quadratic_forms(years, np.array([[1, -1], [-1, 1]]) / 3)
    assert_allclose(forms, (years[:, 0] - years[:, 1]) ** 2 / 3, atol=1e-5)


def test_trace_power_and_simplex_projection_outside_float32():
    assert_allclose(dj.trace_power(np.diag([3e-25, -4e-25]), 1), 12.5e-50, rtol=1e-6)
    assert dj.project_simplex([1e9 + 1, 1e9 + 0.5, 0]).tolist() == [0.75, 0.25, 0]


@pytest.mark.parametrize("chunk_count", [1, 8])
@pytest.mark.parametrize(("offset", "scale"), [(UNIX_TIME, 1), (0, 1e-25), (0, 1e25), (0, 1)])
def test_moments_of_a_one_shot_generator(offset, scale, chunk_count):
    source, target = offset + scale * SOURCE, offset + scale * TARGET
    moments = dj.reduce_to_moments(chunk for chunk in np.split(target, chunk_count))
    assert (moments.mean.dtype == np.float32) == ((offset, scale) == (0, 1))
    assert_allclose(moments.covariance, np.cov((target - offset).T, bias=True), rtol=1e-5)
    expected = compute_exact_discrepancy(source, target)
    assert_allclose(dj.discrepancy(source, moments), expected, rtol=1e-5)


def test_mean_of_integer_chunks_is_accurate():
    chunks = [np.full((1, 2), 10**6 + index // 2, np.float32) for index in range(3)]
    assert_allclose(dj.reduce_to_moments(iter(chunks)).mean, 10**6 + 1 / 3, rtol=1e-13)


@pytest.mark.parametrize("bandwidth", [1.0, None])
def test_bandwidth_far_below_the_range(bandwidth):
    source, target = SOURCE + 1e8, TARGET + 1e8
    source[0] = 0
    kernel, rows = Gaussian(bandwidth), np.vstack([source, target])
    bandwidth = bandwidth or np.median(pdist(rows))
    expected = compute_gaussian_discrepancy(source, target, np.ones(12), bandwidth)
    assert_allclose(dj.discrepancy(source, target, kernel=kernel), expected, rtol=1e-5)
    gram = kernel.resolve(rows).gram(source, target)
    assert_allclose(gram, compute_gaussian_gram(source, target, bandwidth), atol=1e-7)


def test_sparse_distances_with_a_column_of_years():
    source, target = (np.float32(x + np.array([2020, 0])) for x in (SOURCE, TARGET))
    empty_columns = [sparse.csr_array((len(x), 2**17), dtype=np.float32) for x in (source, target)]
    tables = [sparse.hstack(pair) for pair in zip((source, target), empty_columns, strict=True)]
    expected = compute_gaussian_gram(source, target, 1)
    assert_allclose(Gaussian(1.0).gram(*tables), expected, atol=1e-7)
    assert_allclose(Gaussian(1.0).gram(*map(BCOO.from_scipy_sparse, tables)), expected, atol=1e-7)


@pytest.mark.parametrize("convert", [sparse.csr_array, BCOO.fromdense, jax.device_put])
@pytest.mark.parametrize("max_densified_count", [0, 2**24])
def test_sparse_and_device_input_keeps_an_offset(convert, max_densified_count, monkeypatch):
    monkeypatch.setattr(validation, "_MAX_DENSIFIED_ENTRY_COUNT", max_densified_count)
    source, target = SOURCE + UNIX_TIME, TARGET + UNIX_TIME
    with jax.enable_x64(True):
        tables = convert(source), convert(target)
    assert_allclose(dj.discrepancy(*tables), compute_exact_discrepancy(source, target), rtol=1e-5)


def test_device_integers_keep_an_offset():
    source, target = (np.int32(9 * x + UNIX_TIME) for x in (SOURCE, TARGET))
    actual = dj.discrepancy(jax.device_put(source), jax.device_put(target))
    assert_allclose(actual, compute_exact_discrepancy(source, target), rtol=1e-5)


def test_list_of_masked_rows_keeps_its_masks():
    rows = np.ma.masked_array(SOURCE, np.arange(24).reshape(12, 2) == 1)
    assert np.isnan(dj.second_moment(list(rows))).all()
    assert np.isnan(validation.to_real_array("x", [tuple(rows)])[0, 0, 1])
    times = np.ma.masked_array(2**60 + np.arange(4))
    assert dj.threshold_discrepancy(times[:3], times + 3) == 1


def test_features_of_a_float64_gram_matrix_keep_a_small_discrepancy():
    source, target = np.tile(TARGET[:4], (3, 1)), np.tile(TARGET[:4], (2, 1)) + 1e-5 * TARGET
    rows = np.vstack([source, target])
    features = dj.kernels.features_from_gram(compute_gaussian_gram(rows, rows, 1), 12)
    expected = compute_gaussian_discrepancy(source, target, np.ones(12), 1)
    assert_allclose(dj.discrepancy(*features), expected, rtol=1e-2)


@pytest.mark.parametrize(
    ("offset", "scale", "status"),
    [
        (0, 1, dj.Status.CONVERGED),
        ([2020, 0, 0], 1, dj.Status.STALLED),
        ([2020, 0, 0], [1, 1000, 1], dj.Status.STALLED),
        (0, [300, 1, 1], dj.Status.STALLED),
    ],
    ids=["ordinary", "years", "years and a large column", "large column"],
)
def test_truncation_that_an_offset_amplifies_is_stalled(offset, scale, status):
    rng = np.random.default_rng(0)
    source, target = (offset + rng.normal(x, size=(30, 3)) * scale for x in (0, 0.5))
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        result = dj.minimize_discrepancy(source, target, kernel=Linear(), rank=2)
    assert result.status == status
    assert compute_exact_discrepancy(source, target, result.weights) <= float(result.upper_bound)


def test_linear_kernel_of_full_rank_keeps_a_column_of_years():
    source, target = np.round(SOURCE * [2, 9] + [2020, 0]), np.round(TARGET * [2, 9] + [2020, 0])
    features = dj.kernels.features(Linear(), source, target, rank=10**9)
    assert_allclose(np.vstack(features), np.vstack([source, target]), rtol=0)


@pytest.mark.parametrize(("offset", "scale"), [([2020, 0], 1), (0, [3e4, 1])])
def test_low_rank_features_keep_the_small_column(offset, scale):
    source, target = (np.float32(x * scale + offset) for x in (SOURCE, TARGET))
    features = np.vstack(dj.kernels.features(Polynomial(1), source, target, rank=6))
    assert_allclose(pdist(features), pdist(np.vstack([source, target])), rtol=1e-5)


def test_upper_bound_covers_the_rounding_of_an_exact_kernel():
    source, target = np.float32(SOURCE), np.float32(SOURCE[:8] + 1e-4 * TARGET)
    weights = {"source_weights": np.ones(12), "target_weights": np.ones(8)}
    for bandwidth in (1.0, 3.0, 10.0):
        result = dj.minimize_discrepancy(source, target, kernel=Gaussian(bandwidth), **weights)
        achieved = compute_gaussian_discrepancy(source, target, result.weights, bandwidth)
        assert result.converged
        assert achieved <= result.upper_bound <= achieved + 3e-3


@pytest.mark.parametrize(
    ("transform", "labels"),
    [
        (lambda x: UNIX_TIME + x, LABELS),
        (lambda x: np.round(10**6 + 9 * x), LABELS),
        (lambda x: x, LABELS + 1e9),
        (lambda x: x, np.round(9 * LABELS) + 10**6),
        (lambda x: 2000 * x[:, 1:] + x * [1, 0], LABELS),
        (lambda x: 1e25 * x, LABELS),
    ],
    ids=["times", "integers", "label offset", "integer labels", "collinear", "huge"],
)
def test_linear_ridge_matches_rational_arithmetic(transform, labels):
    x, test_rows = transform(SOURCE), transform(TARGET) + 0.3
    model = pickle.loads(pickle.dumps(dj.fit_kernel_ridge(x, labels)))
    assert model.status == dj.Status.CONVERGED
    expected = predict_exactly(compute_polynomial_gram, x, labels, test_rows)
    assert_allclose(model.predict(test_rows), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (0, 1e3), ([2020, 0], 1)])
def test_polynomial_ridge_matches_rational_arithmetic(offset, scale):
    x, test_rows = offset + scale * SOURCE, offset + scale * TARGET
    model = dj.fit_kernel_ridge(x, LABELS, kernel=Polynomial(3, offset=2.0))
    expected = predict_exactly(
        partial(compute_polynomial_gram, degree=3, offset=2), x, LABELS, test_rows
    )
    assert_allclose(model.predict(test_rows), expected, atol=1e-4 * np.abs(expected).max())


def test_padding_does_not_hide_the_range_of_unix_times():
    x, labels = np.vstack([UNIX_TIME + SOURCE[:11], [0, 0]]), np.r_[LABELS[:11], 0]
    model = dj.fit_kernel_ridge(x, labels, np.arange(12) < 11)
    expected = predict_exactly(compute_polynomial_gram, x[:11], labels[:11], UNIX_TIME + TARGET)
    assert_allclose(model.predict(UNIX_TIME + TARGET), expected, atol=1e-5)


def test_gaussian_ridge_with_little_regularization():
    model = dj.fit_kernel_ridge(SOURCE, LABELS, kernel=Gaussian(20.0), regularization=1e-9)
    gram = partial(compute_gaussian_gram, bandwidth=20)
    expected = predict_exactly(gram, SOURCE, LABELS, TARGET, 1e-9)
    assert_allclose(model.predict(TARGET), expected, atol=1e-5)


def test_traced_ridge_reports_stalled_where_float32_is_inaccurate():
    batch = np.stack([SOURCE, *(scale * SOURCE[:, 1:] + SOURCE * [1, 0] for scale in (200, 2e4))])
    status = jax.jit(jax.vmap(lambda x: dj.fit_kernel_ridge(x, LABELS).status))(batch)
    assert status.tolist() == [dj.Status.CONVERGED, dj.Status.STALLED, dj.Status.STALLED]


def test_ridge_warns_where_float64_is_inaccurate():
    with pytest.warns(dj.ConvergenceWarning, match="STALLED, inaccurate in float64"):
        model = dj.fit_kernel_ridge(SOURCE + 1e15, LABELS)
    assert model.status == dj.Status.STALLED


def test_constants_that_need_float64_inside_a_transformation():
    x, test_rows = UNIX_TIME + SOURCE, UNIX_TIME + TARGET
    expected = predict_exactly(compute_polynomial_gram, x, LABELS, test_rows)
    predictions = jax.jit(lambda: dj.fit_kernel_ridge(x, LABELS).predict(test_rows))()
    assert_allclose(predictions, expected, atol=1e-5)
    assert jax.jit(lambda y: dj.fit_kernel_ridge(x, y).status)(LABELS) == dj.Status.STALLED
