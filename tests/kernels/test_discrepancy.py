"""The discrepancy under a kernel. The solves share a few shapes, since each one compiles."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import discjax as dj
from discjax.kernels import Gaussian, Laplacian, Linear, Polynomial
from tests import oracles, sdp
from tests.checks import assert_feasible, assert_invalid, copy_to_host, use_precision
from tests.problems import Problem

pytestmark = pytest.mark.slow

M, N, RANK = 12, 8, 6
RNG = np.random.default_rng(0)
SOURCE = RNG.normal(size=(M, 2)).astype(np.float32)
TARGET = RNG.normal(0.5, 0.8, size=(N, 2)).astype(np.float32)
U, V = (RNG.uniform(0.5, 1.5, size).astype(np.float32) for size in (M, N))
CONSTRAINTS = {"min_effective_fraction": 0.7, "max_weight_ratio": 1.7}


def solve_with_kernel(kernel, source=SOURCE, target=TARGET, u=U, v=V, **options):
    return dj.minimize_discrepancy(
        source, target, source_weights=u, target_weights=v, kernel=kernel, **options
    )


def compute_discrepancy(kernel, source=SOURCE, target=TARGET, u=U, v=V):
    return dj.discrepancy(source, target, u, target_weights=v, kernel=kernel)


def make_problem(source, target, u=U, v=V, **constraints):
    return Problem(*(np.asarray(x, float) for x in (source, target, u, v)), **constraints)


def make_gaussian_problem(bandwidth, source=SOURCE, target=TARGET, u=U, v=V, **constraints):
    """Build the problem whose points are the rows of the Gram matrix's square root."""
    rows = np.vstack([source, target])
    values, vectors = np.linalg.eigh(np.exp(-((cdist(rows, rows) / float(bandwidth)) ** 2) / 2))
    root = (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T
    return make_problem(root[: len(source)], root[len(source) :], u, v, **constraints)


def compute_quadratic_features(x):
    x = np.column_stack([x.astype(float), np.ones(len(x))])
    return np.einsum("ni,nj->nij", x, x).reshape(len(x), -1)


def assert_certified_solution(problem, result):
    result = copy_to_host(result)
    assert result.converged
    assert_feasible(problem, result)
    slack = 1e-5 * sdp.compute_scale(problem)
    assert result.value == pytest.approx(
        oracles.compute_discrepancy(problem, result.weights), abs=slack
    )
    assert result.initial_value == pytest.approx(oracles.compute_discrepancy(problem), abs=slack)
    assert result.lower_bound - slack <= sdp.compute_optimum(problem) <= result.value + slack
    assert result.gap <= 1e-3 * result.value + 2e-4 * sdp.compute_scale(problem)


@pytest.mark.parametrize("constrained", [False, True])
def test_gaussian_agrees_with_the_square_root_sdp(constrained):
    result = solve_with_kernel(Gaussian(), **(CONSTRAINTS if constrained else {}))
    constraints = {"min_effective_fraction": 0.7, "max_weight_ratio": 1.7} if constrained else {}
    assert_certified_solution(make_gaussian_problem(result.kernel.bandwidth, **constraints), result)
    achieved = oracles.compute_discrepancy(
        make_gaussian_problem(result.kernel.bandwidth), result.weights
    )
    assert achieved <= result.upper_bound <= 1.01 * achieved

    features = dj.kernels.features(result.kernel, SOURCE, TARGET)
    witness_bound = oracles.compute_witness_bound(
        make_problem(*features, **constraints), *result.witness
    )
    assert witness_bound == pytest.approx(float(result.lower_bound), abs=1e-5)


def test_linear_kernel_equals_input_space():
    assert compute_discrepancy(Linear()) == compute_discrepancy(None)
    shapes = jax.eval_shape(solve_with_kernel, Linear())
    assert shapes.kernel == Linear()
    assert len(shapes.witness.vectors) == 2
    assert_certified_solution(make_problem(SOURCE, TARGET), solve_with_kernel(jnp.dot))


def test_polynomial_kernel_equals_its_explicit_features():
    explicit = compute_quadratic_features(SOURCE), compute_quadratic_features(TARGET)
    assert_certified_solution(make_problem(*explicit), solve_with_kernel(Polynomial(2)))
    difference = oracles.compute_moment_difference(make_problem(*explicit), U / U.sum())
    frobenius = dj.smooth_discrepancy(
        SOURCE, TARGET, U, target_weights=V, p=1, kernel=Polynomial(2)
    )
    assert float(frobenius) == pytest.approx(np.linalg.norm(difference), rel=1e-4)


def test_symmetry_and_the_triangle_inequality():
    samples = np.random.default_rng(1).normal(size=(10, 3, N, 2)) * [1, 2]

    def compute_distances(a, b, c):
        pairs = jnp.stack([a, b, a, b]), jnp.stack([b, a, c, c])
        return jax.vmap(functools.partial(dj.discrepancy, kernel=Laplacian(2.0)))(*pairs)

    ab, ba, ac, bc = np.asarray(jax.jit(jax.vmap(compute_distances))(*samples.swapaxes(0, 1))).T
    assert np.allclose(ab, ba, rtol=1e-5)
    assert np.all((ab > 0) & (np.abs(ac - bc) <= ab) & (ab <= ac + bc))


def test_gaussian_but_not_linear_kernel_distinguishes_x_from_minus_x():
    x = np.array([[0.6, 0.8]], np.float32)
    assert dj.discrepancy(x, -x, kernel=Linear()) == 0
    value = dj.discrepancy(x, -x, kernel=Gaussian(2.0))
    assert float(value) == pytest.approx(np.sqrt(1 - np.exp(-1)), rel=1e-5)


@pytest.mark.parametrize("jitter", [0, 1e-4])
def test_a_target_copied_from_the_source_converges(jitter):
    target = SOURCE[[0, 0, 1, 2, 3, 3, 3, 7]] + jitter * TARGET
    result = copy_to_host(solve_with_kernel(Gaussian(1.0), target=target))
    assert result.converged
    assert result.value < 3e-4
    expected = oracles.compute_discrepancy(
        make_gaussian_problem(1.0, target=target), result.weights
    )
    assert abs(result.value - expected) <= result.tolerance


@pytest.mark.parametrize(("offset", "factor"), [(1e4, 1), (0, 2.0**80), (0, 2.0**-80)])
def test_default_bandwidth_is_invariant_to_offset_and_scale(offset, factor):
    source, target = (np.round(x * 64) / 64 for x in (SOURCE, TARGET))
    transformed = compute_discrepancy(
        Gaussian(), source * factor + offset, target * factor + offset
    )
    assert float(transformed) == pytest.approx(
        float(compute_discrepancy(Gaussian(), source, target)), rel=1e-5
    )


@pytest.mark.parametrize("bandwidth", [0.3, 1.0, 3.0, 10.0])
def test_low_rank_bounds_hold_for_the_full_kernel(bandwidth):
    result = solve_with_kernel(Gaussian(bandwidth), rank=RANK)
    features = dj.kernels.features(Gaussian(bandwidth), SOURCE, TARGET, rank=RANK)
    assert_certified_solution(make_problem(*features), result)
    witness_bound = oracles.compute_witness_bound(make_problem(*features), *result.witness)
    assert result.lower_bound <= witness_bound + 1e-5

    full = make_gaussian_problem(bandwidth)
    assert result.lower_bound <= sdp.compute_optimum(full) + 1e-5
    assert result.value < result.upper_bound
    assert (
        oracles.compute_discrepancy(full, np.asarray(result.weights, float)) <= result.upper_bound
    )


def test_full_rank_gives_a_tight_upper_bound():
    result = solve_with_kernel(Polynomial(2), rank=RANK)
    assert_certified_solution(
        make_problem(compute_quadratic_features(SOURCE), compute_quadratic_features(TARGET)), result
    )
    assert result.value <= result.upper_bound <= 1.01 * result.value


@pytest.mark.parametrize("rank", [None, RANK])
def test_rows_of_weight_0_are_ignored_for_any_fill_value(rank):
    u, v = U * (np.arange(M) % 4 > 0), V * (np.arange(N) < 6)
    results = []
    for fill_value in [0, np.nan, np.inf, 1e30]:
        source, target = SOURCE.copy(), TARGET.copy()
        source[u == 0], target[v == 0] = fill_value, fill_value
        results.append(solve_with_kernel(Gaussian(), source, target, u, v, rank=rank))

    unpadded = SOURCE[u > 0], TARGET[v > 0]
    distances = cdist(np.vstack(unpadded), np.vstack(unpadded))
    features = dj.kernels.features(Gaussian(), *unpadded, rank=rank)
    expected = oracles.compute_discrepancy(make_problem(*features, u[u > 0], v[v > 0]))
    for result in results:
        assert result.converged
        assert float(result.kernel.bandwidth) == pytest.approx(np.median(distances[distances > 0]))
        assert float(result.initial_value) == pytest.approx(expected, rel=1e-4)
        assert np.allclose(result.weights, results[0].weights, atol=1e-6)
        assert float(result.upper_bound) == pytest.approx(float(results[0].upper_bound))


def compute_squared_distance(x, y):
    return jnp.sum((x - y) ** 2)


@pytest.mark.parametrize("rank", [None, RANK])
def test_invalid_values_raise_with_the_cause(rank):
    for cause, kernel, options in [
        ("not positive semi-definite", compute_squared_distance, {}),
        ("bandwidth must be positive", Gaussian(0.0), {}),
        ("offset must be finite and not negative", Polynomial(2, offset=-1.0), {}),
        (
            "kernel's values hold NaN or infinity",
            Polynomial(2),
            {"source": np.float64(SOURCE) * 1e100},
        ),
        ("target holds NaN", Gaussian(), {"target": TARGET * np.nan}),
        ("source_weights must be", Gaussian(), {"u": -U}),
    ]:
        with pytest.raises(ValueError, match=cause):
            solve_with_kernel(kernel, rank=rank, **options)


def test_incompatible_static_options_raise():
    with pytest.raises(ValueError, match="target is a Moments"):
        dj.minimize_discrepancy(SOURCE, dj.Moments(np.zeros(2), np.eye(2)), kernel=Gaussian())
    with pytest.raises(ValueError, match="rank=3 requires a kernel"):
        solve_with_kernel(None, rank=3)


def test_invalid_bandwidth_invalidates_only_its_batch_element():
    results = jax.jit(jax.vmap(lambda h: solve_with_kernel(Gaussian(h), rank=RANK)))(
        np.float32([1, 0])
    )
    valid, invalid = (jax.tree.map(lambda x, i=i: x[i], jax.device_get(results)) for i in range(2))
    assert valid.converged
    assert valid.value == pytest.approx(
        float(solve_with_kernel(Gaussian(1.0), rank=RANK).value), rel=2e-3
    )
    assert_invalid(copy_to_host(invalid))
    assert np.isnan(compute_discrepancy(Gaussian(-1.0)))


def assert_gradient_matches_differences(function, oracle, arguments, *, step=1e-6, rel=1e-6):
    """Compare the gradient with central differences, in a random direction for each argument."""
    arguments = [np.asarray(x, float) for x in arguments]
    with use_precision(np.float64):
        gradients = jax.jit(jax.grad(function, range(len(arguments))))(*arguments)
        for index, gradient in enumerate(gradients):
            direction = np.random.default_rng(index).normal(size=gradient.shape)
            forward, backward = (
                float(
                    oracle(
                        *(x + h * direction if i == index else x for i, x in enumerate(arguments))
                    )
                )
                for h in (step, -step)
            )
            derivative = np.sum(np.asarray(gradient) * direction)
            assert derivative == pytest.approx((forward - backward) / (2 * step), rel=rel)


def test_gradient_of_the_optimal_value():
    assert_gradient_matches_differences(
        lambda h, source, target: solve_with_kernel(Gaussian(h), source, target, rtol=1e-7).value,
        lambda *arguments: sdp.compute_optimum(make_gaussian_problem(*arguments)),
        (1.3, SOURCE, TARGET),
        step=1e-3,
        rel=2e-3,
    )


def test_gradient_through_a_singular_gram_matrix_with_padding():
    def compute_value(source, target, u):
        padded = jnp.concatenate([source, jnp.full((1, 2), jnp.nan)]), target
        return compute_discrepancy(Polynomial(2), *padded, jnp.append(u, 0))

    def compute_expected(source, target, u):
        problem = make_problem(
            compute_quadratic_features(source), compute_quadratic_features(target)
        )
        return oracles.compute_spectral_norm(
            oracles.compute_moment_difference(problem, u / u.sum())
        )

    assert_gradient_matches_differences(compute_value, compute_expected, (SOURCE, TARGET, U))


def test_gradient_through_landmarks_and_the_default_bandwidth():
    @jax.jit
    def compute_value(source, target):
        return dj.discrepancy(*dj.kernels.features(Gaussian(), source, target, rank=RANK))

    assert_gradient_matches_differences(compute_value, compute_value, (SOURCE, TARGET))


@pytest.mark.parametrize("p", [2.0, np.inf])
def test_float32_gradients_include_directions_below_rounding(p):
    source, target = np.random.default_rng(0).normal(size=(2, 100, 2)).astype(np.float32)
    rows = np.vstack([source, target + 0.5]).astype(float)

    def compute_expected(rows):
        gram = np.exp(-cdist(rows, rows, "sqeuclidean") / 8)
        return np.linalg.norm(np.linalg.eigvals(gram * np.repeat([-0.01, 0.01], 100)), 2 * p)

    function = dj.discrepancy if p == np.inf else functools.partial(dj.smooth_discrepancy, p=p)
    gradient = jax.grad(lambda x: function(x, target + 0.5, kernel=Gaussian(2.0)))(source)
    by_features = jax.grad(lambda x: function(*dj.kernels.features(Gaussian(2.0), x, target + 0.5)))
    assert np.abs(by_features(source) - gradient).max() < 1e-3 * np.abs(gradient).max()
    for row in np.argsort(np.abs(source[:, 0]))[[0, 50, -1]]:
        step = np.zeros_like(rows)
        step[row, 0] = 1e-4
        derivative = (compute_expected(rows + step) - compute_expected(rows - step)) / 2e-4
        assert gradient[row, 0] == pytest.approx(
            derivative, abs=2e-4 * float(np.abs(gradient).max())
        )


def test_numpy_kernel_raises_and_negative_bandwidth_gives_nan():
    with pytest.raises(TypeError, match=r"must use jax\.numpy"):
        compute_discrepancy(lambda x, y: np.exp(-(np.asarray(x - y) ** 2)).sum())
    assert np.isnan(Laplacian(-1.0).gram(SOURCE, TARGET)).all()


def test_low_rank_builds_no_array_much_larger_than_the_features():
    rows = jax.ShapeDtypeStruct((50_000, 20), np.float32)
    features = jax.jit(functools.partial(dj.kernels.features, Laplacian(), rank=256))
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", features.lower(rows, rows).as_text()))
    assert max(np.prod([float(n) for n in s.split("x")[:-1]]) for s in shapes) == 100_000 * 256
