"""Kernel mean matching, against the quadratic program solved by Clarabel."""

import clarabel
import jax
import numpy as np
import pytest
from scipy import sparse

import discjax as dj
from tests import oracles, problems, sdp
from tests.checks import assert_converged, assert_valid_certificate, solve_problem
from tests.problems import ACTIVE_CONSTRAINTS

SOLVER = dj.solvers.Frobenius()

# M(z) = diag(3 - 4 z_1, 1 + z_1). The Frobenius minimizer is z_1 = 11/17, the spectral one 2/5.
DISTINCT_MINIMIZERS = problems.from_samples(np.diag([2.0, 1.0]), np.diag(np.sqrt([6.0, 4.0])))


def compute_min_difference(problem):
    """Compute M(z) at the minimum of ``z'Jz - 2 b'z``. It is unique, though z need not be."""
    x, u, m = problem.source, problem.reference, len(problem.source)
    target = problem.target
    linear = (x @ target.T) ** 2 @ oracles.normalize_weights(problem.target_weights).astype(float)
    blocks = [
        (np.ones((1, m)), [1.0], clarabel.ZeroConeT(1)),
        (-np.eye(m), np.zeros(m), clarabel.NonnegativeConeT(m)),
    ]
    if problem.max_weight_ratio is not None:
        blocks.append((np.eye(m), problem.max_weight_ratio * u, clarabel.NonnegativeConeT(m)))
    if problem.min_effective_fraction is not None:
        radius = np.append(problem.min_effective_fraction**-0.5, np.zeros(m))
        rows = np.vstack([np.zeros(m), np.diag(u**-0.5)])
        blocks.append((rows, radius, clarabel.SecondOrderConeT(m + 1)))
    matrices, vectors, cones = zip(*blocks, strict=True)
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.max_threads = 1
    solution = clarabel.DefaultSolver(
        sparse.csc_matrix(np.triu((x @ x.T) ** 2)),
        -linear,
        sparse.csc_matrix(np.vstack(matrices)),
        np.concatenate(vectors),
        list(cones),
        settings,
    ).solve()
    assert str(solution.status) == "Solved"
    return oracles.compute_moment_difference(problem, np.array(solution.x))


def assert_minimizes_frobenius_norm(problem, result, rtol):
    assert_valid_certificate(problem, result, rtol=rtol)
    actual, expected = (
        oracles.compute_moment_difference(problem, result.weights),
        compute_min_difference(problem),
    )
    assert np.linalg.norm(actual) == pytest.approx(np.linalg.norm(expected), rel=rtol)
    # The minimizer is a projection, so a norm within rtol puts M(z) this close to it.
    assert np.linalg.norm(actual - expected) <= np.sqrt(2 * rtol) * np.linalg.norm(expected)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "constraints", [{}, *ACTIVE_CONSTRAINTS.values()], ids=["simplex", *ACTIVE_CONSTRAINTS]
)
def test_agrees_with_clarabel(constraints, seed):
    problem = problems.make_weighted(seed, **constraints)
    result = solve_problem(problem, np.float64, solver=SOLVER, rtol=1e-6)
    assert_minimizes_frobenius_norm(problem, result, 1e-6)
    sdp.assert_bounds_contain_optimum(problem, result)
    assert result.status == dj.Status.STALLED
    assert result.lower_bound >= result.value / np.sqrt(problems.SMALL_SHAPE[2])
    assert result.num_steps < 2000  # the Frobenius certificate ended it, not the stall limit


@pytest.mark.parametrize("seed", range(3))
def test_minimizes_frobenius_norm_in_float32(seed):
    problem = problems.make_weighted(seed)
    assert_minimizes_frobenius_norm(problem, solve_problem(problem, solver=SOLVER), 1e-3)


@pytest.mark.parametrize("dtype", problems.DTYPES)
def test_an_optimum_of_zero_converges(dtype):
    problem = problems.make_zero_optimum(0)
    assert_converged(problem, solve_problem(problem, dtype, solver=SOLVER))


def test_rows_of_weight_zero_are_removed():
    problem = problems.make_weighted(0, (12, 20, 5), **ACTIVE_CONSTRAINTS["both"])
    padded = problem.pad_to_shape(fill_value=np.nan)
    result = solve_problem(padded, np.float64, solver=SOLVER, rtol=1e-6)
    assert_valid_certificate(padded, result, rtol=1e-6)
    assert result.value == pytest.approx(
        oracles.compute_spectral_norm(compute_min_difference(problem)), rel=1e-3
    )


def test_returns_final_iterate_at_max_steps():
    problem = problems.make_weighted(0)
    result = solve_problem(problem, np.float64, solver=SOLVER, max_steps=7)
    assert_valid_certificate(problem, result)
    assert (result.status, result.num_steps) == (dj.Status.MAX_STEPS, 7)
    assert result.value < result.initial_value


def test_returns_initial_weights_when_their_spectral_norm_is_lower():
    problem = DISTINCT_MINIMIZERS
    assert np.diag(compute_min_difference(problem)) == pytest.approx([7 / 17, 28 / 17], rel=1e-6)
    result = solve_problem(problem.pad_to_shape(), np.float64, solver=SOLVER)
    assert result.weights[:2] == pytest.approx([0.5, 0.5])
    assert result.value == pytest.approx(result.initial_value)


def test_returns_final_iterate_when_earlier_iterate_has_lower_spectral_norm():
    # From z_1 = 0.01 the descent to 11/17 passes the spectral minimizer, 2/5.
    problem = DISTINCT_MINIMIZERS.replace(source_weights=np.array([0.01, 0.99])).pad_to_shape()
    result = solve_problem(problem, np.float64, solver=SOLVER, rtol=1e-9)
    assert result.weights[0] == pytest.approx(11 / 17, rel=1e-4)


def test_memory_is_linear_in_the_rows():
    sample = jax.ShapeDtypeStruct((100_003, 4), np.float32)
    program = jax.jit(lambda x: dj.minimize_discrepancy(x, x, solver=SOLVER)).lower(sample)
    assert "100003x100003" not in program.as_text()
