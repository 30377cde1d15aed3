"""Where float32 cannot resolve a column, an eager solve continues in float64."""

import jax
import numpy as np
import pandas as pd
import pytest

import discjax as dj
from tests import oracles, problems, sdp
from tests.checks import assert_converged, solve_problem

pytestmark = pytest.mark.filterwarnings("error")


def scale_first_column(problem, scale):
    return problem.map_samples(lambda x: x * [scale, 1, 1, 1, 1])


def assert_small_columns_match(problem, weights):
    small_columns = problem.map_samples(lambda x: x[:, 1:])
    assert oracles.compute_discrepancy(small_columns, weights) < 0.05 * oracles.compute_discrepancy(
        small_columns
    )


@pytest.mark.parametrize("dtype", problems.DTYPES)
@pytest.mark.parametrize("scale", [300, 3e4, 3e5])
@pytest.mark.parametrize("seed", range(3))
def test_small_columns_are_matched_beside_a_large_column(seed, scale, dtype):
    problem = scale_first_column(problems.make_zero_optimum(seed), scale)
    result = solve_problem(problem, dtype, allow_float64=True)
    assert_converged(problem, result)
    assert_small_columns_match(problem, result.weights)


def test_column_scales_beyond_float64_give_stalled():
    problem = scale_first_column(problems.make_zero_optimum(0), 1e12)
    assert solve_problem(problem, np.float64).status == dj.Status.STALLED


def test_constant_column_with_rounding_noise_does_not_limit_atol():
    problem = problems.make_zero_optimum(0).map_samples(
        lambda x: x * [1, 1, 1, 1, 1e-13] + np.eye(5)[4]
    )
    assert_converged(problem, solve_problem(problem, np.float64))


def test_an_explicit_atol_is_used_as_given():
    problem = scale_first_column(problems.make_zero_optimum(0), 3e4)
    assert_converged(problem, solve_problem(problem, atol=1e6), atol=1e6)


@pytest.mark.parametrize("offset", [1e5, 1.7e9])
def test_the_value_describes_the_callers_float64_data(offset):
    problem = problems.make_shifted(0).map_samples(lambda x: x + offset * np.eye(5)[0])
    result = dj.minimize_discrepancy(**problem.make_arguments(np.float64))
    assert not jax.config.jax_enable_x64
    assert result.weights.dtype == np.float64
    assert result.value == pytest.approx(
        oracles.compute_discrepancy(problem, result.weights), rel=1e-3
    )


def test_an_optimum_of_zero_far_from_the_origin_has_its_true_value():
    problem = problems.make_zero_optimum(0).map_samples(lambda x: x + 1e5)
    result = dj.minimize_discrepancy(**problem.make_arguments(np.float64))
    # Uncentered moments would lose this value to rounding, even in float64.
    weights = result.weights / result.weights.sum()
    source, target, offset = problem.source - 1e5, problem.target - 1e5, np.full(5, 1e5)
    cross = np.outer(target.mean(axis=0) - weights @ source, offset)
    difference = target.T @ target / len(target) - (source.T * weights) @ source + cross + cross.T
    assert result.value == pytest.approx(
        oracles.compute_spectral_norm(difference), rel=0.01, abs=1e-9
    )
    assert result.value < 0.01


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_squares_outside_the_range_of_float32(scale):
    problem = problems.make_shifted(0)
    result = dj.minimize_discrepancy(
        **problem.map_samples(lambda x: scale * x).make_arguments(float)
    )
    assert float(result.value) / scale**2 == pytest.approx(sdp.compute_optimum(problem), rel=1.1e-3)


@pytest.mark.parametrize("scale", [100, 1e4])
@pytest.mark.parametrize("seed", range(3))
def test_algorithm_2_keeps_its_factor_on_badly_scaled_columns(seed, scale):
    problem = problems.make_shifted(seed, shift=0.5).map_samples(
        lambda x: x * np.geomspace(scale, 1, 5)
    )
    result = solve_problem(problem, solver=dj.solvers.Nesterov(0.1), allow_float64=True)
    reference = solve_problem(problem.round_to_dtype(np.float32), np.float64, rtol=1e-6)
    assert result.value <= 1.1 * reference.value + result.tolerance


@pytest.mark.slow
def test_a_traced_solve_stalls_and_solve_many_repeats_it():
    problem = scale_first_column(problems.make_zero_optimum(0), 3e4)
    offset = problems.make_shifted(0).map_samples(lambda x: x + 1e5)
    arguments = [problem.make_arguments(np.float32), offset.make_arguments(np.float64)]
    assert jax.jit(dj.minimize_discrepancy)(**arguments[0]).status == dj.Status.STALLED
    first, second = dj.solve_many(dj.minimize_discrepancy, arguments, progress=False)
    assert_small_columns_match(problem, first.weights)
    assert second.value == pytest.approx(
        oracles.compute_discrepancy(offset, second.weights), rel=1e-3
    )


@pytest.mark.slow
def test_solve_many_aligns_labeled_distributions():
    target = pd.Series({"b": 0.25, "a": 0.75})
    sources = pd.DataFrame(np.eye(2), index=["a", "b"])
    (result,) = dj.solve_many(dj.fit_mixture, [(target, sources, 2)], progress=False)
    np.testing.assert_allclose(result.weights, [0.75, 0.25], atol=5e-3)
