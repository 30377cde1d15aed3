"""Many more rows than a working set holds, and than the 4096 from which `max` has dropped NaN."""

import numpy as np
import pytest

import discjax as dj
from tests import oracles, problems, sdp
from tests.checks import assert_converged, assert_known_optimum, solve_problem
from tests.problems import LARGE_SHAPE, replace_entry

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("dtype", "rtol", "constraints"),
    [
        (np.float32, 1e-3, {}),
        (np.float64, 1e-6, {}),
        (np.float32, 1e-3, {"max_weight_ratio": 5}),
        (np.float32, 1e-3, {"max_weight_ratio": 500}),
        (np.float32, 1e-3, {"min_effective_fraction": 0.25, "max_weight_ratio": 8}),
    ],
    ids=str,
)
def test_default_solver_converges(dtype, rtol, constraints, seed):
    problem = problems.make_weighted(seed, LARGE_SHAPE, shift=2, **constraints)
    assert_converged(problem, solve_problem(problem, dtype, rtol=rtol), rtol=rtol)


def test_agrees_with_clarabel():
    problem = problems.make_shifted(2, LARGE_SHAPE, shift=2)
    result = solve_problem(problem, np.float64, rtol=1e-6)
    assert_converged(problem, result, rtol=1e-6)
    assert result.lower_bound > 0
    sdp.assert_bounds_contain_optimum(problem, result)


@pytest.mark.parametrize("min_fraction", [0.02, 0.5])
def test_newton_steps_in_the_entries_of_m_agree_with_clarabel(min_fraction):
    problem = problems.make_weighted(0, (1100, 50, 4), shift=2, min_effective_fraction=min_fraction)
    problem = problem.map_samples(lambda x: x * [10, 1, 1, 0.3])
    result = solve_problem(problem, solver=dj.solvers.InteriorPoint())
    assert_converged(problem, result)
    assert result.num_steps < 40
    sdp.assert_bounds_contain_optimum(problem, result)


@pytest.mark.parametrize("dtype", problems.DTYPES)
def test_optimum_of_zero(dtype):
    problem = problems.make_zero_optimum(0, LARGE_SHAPE)
    assert_known_optimum(problem, solve_problem(problem, dtype), 0)


def test_finds_the_one_row_that_matches():
    problem = problems.make_shifted(0, LARGE_SHAPE)
    point = np.full(LARGE_SHAPE[2], 4.0)
    problem = problem.replace(
        source=replace_entry(problem.source, 4321, point),
        target=np.tile(point, (LARGE_SHAPE[1], 1)),
    )
    result = solve_problem(problem)
    assert_known_optimum(problem, result, 0)
    assert result.weights[4321] > 0.999


def test_one_hot_columns_and_duplicate_rows():
    # The one-hot columns sum to the constant one, so the data has a null space.
    def encode_columns(x):
        numbers = np.round(x[:, 3:5], 1)
        return np.column_stack([np.eye(3)[x[:, :3].argmax(axis=1)], numbers, np.ones(len(x))])

    problem = problems.make_shifted(0, LARGE_SHAPE, shift=2).map_samples(encode_columns)
    assert_converged(problem, solve_problem(problem))


@pytest.mark.parametrize("row_count", [3, 2000])
def test_padding_never_enters_the_working_set(row_count):
    problem = problems.make_shifted(0, (row_count, 100, 6), shift=2).pad_to_shape(
        LARGE_SHAPE, fill_value=np.nan
    )
    assert_converged(problem, solve_problem(problem))


@pytest.mark.parametrize("name", ["source", "target", "source_weights", "target_weights"])
@pytest.mark.parametrize("non_finite", [np.nan, np.inf, -np.inf])
def test_one_non_finite_entry_raises(non_finite, name):
    problem = problems.make_shifted(0, LARGE_SHAPE)
    array = getattr(problem, name)
    for index in [0, array.size // 2, array.size - 1]:
        invalid = replace_entry(array, np.unravel_index(index, array.shape), non_finite)
        with pytest.raises(ValueError, match=rf"\b{name}\b"):
            solve_problem(problem.replace(**{name: invalid}))


@pytest.mark.parametrize("seed", range(3))
def test_rows_are_exchanged_without_restarts(seed):
    # Random rows are a poor start, and solving again after each swap would take over 30 steps.
    problem = problems.make_shifted(seed, LARGE_SHAPE, shift=2)
    result = solve_problem(problem, solver=dj.solvers.InteriorPoint())
    assert_converged(problem, result)
    assert result.num_steps <= 22


def test_the_working_set_grows_until_the_optimum_fits():
    problem = problems.make_shifted(0, (1500, 1500, 24), shift=0.25)
    result = solve_problem(problem, solver=dj.solvers.InteriorPoint())
    assert_converged(problem, result)
    assert np.sum(result.weights > 1e-4 * result.weights.max()) > 152  # the size that it starts at


def test_rows_of_large_norm_do_not_stall_float32():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        scales = rng.lognormal(0, 1.5, 14)
        source, target = rng.lognormal(size=(1500, 14)), rng.lognormal(0.5, 1.1, (500, 14))
        source[:5] *= 100
        problem = problems.from_samples(source * scales, target * scales)
        # The rounding error of float32. The default would continue in float64 for small columns.
        atol = 1e-5 * oracles.compute_spectral_norm(np.cov(problem.target.T))
        assert_converged(problem, solve_problem(problem, atol=atol), atol=atol)
