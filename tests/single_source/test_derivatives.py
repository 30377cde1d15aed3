"""Derivatives of a solve's weights, and second derivatives of its value, against differences."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse
from numpy.testing import assert_allclose

import discjax as dj

pytestmark = pytest.mark.slow

ROW_COUNT, COLUMN_COUNT, STEP = 60, 4, 3e-4
# The target's mean and standard deviation, min_effective_fraction and max_weight_ratio.
REGIMES = {
    "fraction": (0.5, 1.3, 0.6, 1e3),
    "both": (0.5, 1.3, 0.5, 2.5),
    "ratio": (0.5, 2.0, 1e-3, 2.5),
    "inactive": (0.5, 2.0, 1e-3, 1e3),
    "optimum of 0": (0.1, 0.8, 1e-3, 1e3),
}


def make_point(regime, variant="generic", shape=(ROW_COUNT, COLUMN_COUNT), seed=4):
    """Draw arguments, and a direction in which the solution is differentiable."""
    rng = np.random.default_rng(seed)
    mean, deviation, min_fraction, max_ratio = REGIMES[regime]
    point = {
        "source": rng.normal(size=shape),
        "target": rng.normal(mean, deviation, shape),
        "source_weights": rng.uniform(0.5, 1.5, shape[0]),
        "target_weights": rng.uniform(0.5, 1.5, shape[0]),
        "min_effective_fraction": np.array(min_fraction),
        "max_weight_ratio": np.array(max_ratio),
    }
    direction = {name: np.abs(x).mean() * rng.normal(size=x.shape) for name, x in point.items()}
    if variant == "duplicates":
        for arguments in (point, direction):
            arguments["source"][30:] = arguments["source"][:30]
    elif variant == "weights of 0":
        for name in ("source_weights", "target_weights"):
            point[name][:15], direction[name][:15] = 0, np.abs(direction[name][:15])
    elif variant == "repeated eigenvalues":  # of M and of the witness, by symmetry
        for name in ("source", "target"):
            # A rotation by 90 degrees of the first two columns, in which the samples differ most.
            rows = point[name][:15] * ([2, 2, 1, 1] if name == "target" else 1)
            rotation = np.array([[0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
            rotated = [rows @ np.linalg.matrix_power(rotation, count) for count in range(4)]
            point[name], point[f"{name}_weights"] = np.concatenate(rotated), np.ones(ROW_COUNT)
    elif variant == "offset":
        point["source"][:, 0] += 20
        point["target"][:, 0] += 20
    return point, direction


def solve_point(point, tolerance=1e-12, **options):
    if "bandwidth" in point:
        point = dict(point)
        options["kernel"] = dj.kernels.Gaussian(point.pop("bandwidth"))
    return dj.minimize_discrepancy(**point, **options, rtol=tolerance, atol=tolerance)


@partial(jax.jit, static_argnames="rank")
def compute_derivatives(point, direction, rank=None):
    """Compute the weights, the upper bound and the value's derivative, each with its derivative."""

    def compute_outputs(point):
        result, tangent = jax.jvp(partial(solve_point, rank=rank), (point,), (direction,))
        outputs = result.weights, result.upper_bound, tangent.value
        return outputs, (tangent.weights, tangent.upper_bound)

    outputs, tangents, first = jax.jvp(compute_outputs, (point,), (direction,), has_aux=True)
    return outputs, (*first, tangents[2])


def assert_matches_differences(point, direction, **options):
    def evaluate_step(step):
        moved = {name: x + step * direction[name] for name, x in point.items()}
        return jax.device_get(compute_derivatives(moved, direction, **options))

    is_one_sided = np.any(point["source_weights"] == 0)
    steps, stencil = ((0, 1, 2), (-3, 4, -1)) if is_one_sided else ((0, -1, 1), (0, -1, 1))
    with jax.enable_x64(True):
        (start, tangents), (middle, _), (end, _) = (evaluate_step(STEP * step) for step in steps)
    assert np.abs(tangents[0]).max() > 1e-3
    for actual, *values in zip(tangents, start, middle, end, strict=True):
        expected = np.tensordot(stencil, values, axes=1) / (2 * STEP)
        atol = 5e-3 * np.abs(expected).max() + 1e-7
        assert_allclose(actual, expected, rtol=0, atol=atol, equal_nan=False)


@pytest.mark.parametrize("variant", ["generic", "duplicates", "weights of 0", "offset"])
@pytest.mark.parametrize("regime", REGIMES)
def test_constrained_derivatives_match_differences(regime, variant):
    point, direction = make_point(regime, variant)
    if (regime, variant) == ("inactive", "weights of 0"):
        direction["source_weights"][:15] = 0  # any positive weight would admit the row at once
    assert_matches_differences(point, direction)


def test_repeated_eigenvalues_of_the_witness():
    point, direction = make_point("fraction", "repeated eigenvalues")
    with jax.enable_x64(True):
        values = np.sort(np.abs(solve_point(point).witness.values))
    assert np.any((values[1:] > 0.01) & (np.diff(values) < 1e-5))
    assert_matches_differences(point, direction)


@pytest.mark.parametrize("variant", ["generic", "duplicates"])
@pytest.mark.parametrize("regime", ["inactive", "optimum of 0"])
def test_unconstrained_derivatives_match_differences(regime, variant):
    point, direction = make_point(regime, variant)
    # At an optimum of 0 the solution is the one nearest to `init`.
    point["init"], direction["init"] = point["target_weights"], direction["target_weights"][::-1]
    del point["min_effective_fraction"], point["max_weight_ratio"]
    assert_matches_differences(point, {name: direction[name] for name in point})


@pytest.mark.parametrize(("column_count", "rank"), [(80, None), (2, 5)], ids=["wide", "truncated"])
def test_derivatives_in_other_coordinates(column_count, rank):
    point, direction = make_point("fraction", shape=(8, column_count))
    if rank is not None:
        point["bandwidth"], direction["bandwidth"] = np.array(1.5), np.array(1.0)
    assert_matches_differences(point, direction, rank=rank)


@jax.jit
def pull_back(point, cotangent, tolerance):
    """Differentiate a weighted sum of the weights. Every other field gets a cotangent of 0."""

    def compute_floats(point):
        result = dj.minimize_discrepancy(**point, rtol=tolerance)
        return [x for x in jax.tree.leaves(result) if x.dtype == result.value.dtype]

    floats, transpose = jax.vjp(compute_floats, point)
    return transpose([cotangent, *map(jnp.zeros_like, floats[1:])])[0]


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("regime", ["fraction", "both"])
def test_default_float32_gradient_is_near_the_exact_one(regime, seed):
    point = make_point(regime, seed=seed)[0]
    losses = np.tanh(point["source"][:, 0])
    float32_gradient = pull_back(*jax.tree.map(np.float32, (point, losses, 1e-3)))
    with jax.enable_x64(True):
        for name, gradient in jax.device_get(float32_gradient).items():
            # Along the gradient, the exact derivative is its squared norm.
            direction = jax.tree.map(np.zeros_like, point) | {name: gradient.astype(float)}
            tangent = np.asarray(compute_derivatives(point, direction)[1][0])
            # The losses are of order 1, and the derivative in a scalar can cancel to nearly 0.
            norm = float(np.linalg.norm(gradient))
            assert tangent @ losses == pytest.approx(norm**2, rel=0.05, abs=5e-4 * norm)


@pytest.mark.parametrize(
    "edit",
    [
        lambda point: {"source": 0 * point["source"], "target": 0 * point["target"]},
        lambda point: {"target": point["source"], "target_weights": point["source_weights"]},
        lambda point: {"source": 0 * point["source"] + 1},
        lambda point: {
            name: point[name] * [1, 1, 0, 0] + [0, 0, 0, 7] for name in ("source", "target")
        },
        lambda point: {name: 1e12 * point[name] for name in ("source", "target")},
        lambda point: {"min_effective_fraction": 1.0},
        lambda point: {"max_weight_ratio": 1.0},
        lambda point: {"max_weight_ratio": np.inf},
        lambda point: {"source_weights": np.eye(ROW_COUNT)[0]},
    ],
)
@pytest.mark.parametrize("regime", ["fraction", "optimum of 0"])
def test_gradient_is_finite_on_degenerate_input(regime, edit):
    point = make_point(regime)[0]
    arguments = point | edit(point), np.tanh(point["source"][:, 0]), 1e-3
    gradient = pull_back(*jax.tree.map(np.float32, arguments))
    chex.assert_tree_all_finite(gradient)


def test_sparse_rows_and_moments_give_the_dense_gradient():
    point = jax.tree.map(np.float32, make_point("fraction")[0])
    losses, target = np.tanh(point["source"][:, 0]), point["target"]
    point["target_weights"] = np.ones(ROW_COUNT, np.float32)
    expected = pull_back(point, losses, np.float32(1e-3))["source_weights"]
    others = {
        "source": sparse.BCOO.fromdense(point["source"]),
        "target": dj.Moments(target.mean(axis=0), np.cov(target.T, bias=True).astype(np.float32)),
        "min_effective_fraction": point["min_effective_fraction"],
    }
    actual = jax.grad(
        lambda u: jnp.sum(dj.minimize_discrepancy(**others, source_weights=u).weights * losses)
    )(point["source_weights"])
    assert_allclose(actual, expected, atol=0.05 * np.abs(expected).max())


@pytest.mark.filterwarnings("ignore::discjax.ConvergenceWarning")
def test_missing_derivatives_raise():
    source, target = (np.float32(make_point("fraction")[0][name]) for name in ("source", "target"))
    options = {"solver": dj.solvers.Frobenius(), "max_steps": 5}

    def solve_scaled(scale):
        return dj.minimize_discrepancy(source, scale * target, **options)

    with pytest.raises(jax.errors.JaxRuntimeError, match="witness and the history"):
        jax.block_until_ready(jax.grad(lambda x: solve_scaled(x).witness.matrix[0, 0])(1.0))
    with pytest.raises(jax.errors.JaxRuntimeError, match="one derivative of its weights"):
        jax.block_until_ready(jax.grad(jax.grad(lambda x: solve_scaled(x).effective_size))(1.0))
