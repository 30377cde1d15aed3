"""Each solver that a user can select, run alone."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import discjax as dj
from discjax.core.solver_loop import StepResult
from tests import problems, sdp
from tests.checks import assert_converged, assert_valid_certificate, solve_problem
from tests.problems import ACTIVE_CONSTRAINTS, SMALL_SHAPE

pytestmark = pytest.mark.slow

ADAPTIVE = dj.solvers.AcceleratedGradient()
FIXED_POWER = dj.solvers.AcceleratedGradient(p=8)
INTERIOR_POINT = dj.solvers.InteriorPoint()
DUAL = dj.solvers.DualGradient()
LBFGS = dj.solvers.LowRankLBFGS()
SOLVERS = [ADAPTIVE, FIXED_POWER, INTERIOR_POINT, DUAL, LBFGS]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("solver", "rtol", "constraints"),
    [
        (ADAPTIVE, 1e-3, {}),
        *[(ADAPTIVE, 1e-3, constraints) for constraints in ACTIVE_CONSTRAINTS.values()],
        (INTERIOR_POINT, 1e-6, {}),
        *[(INTERIOR_POINT, 1e-6, constraints) for constraints in ACTIVE_CONSTRAINTS.values()],
        *[(LBFGS, 1e-6, constraints) for constraints in ACTIVE_CONSTRAINTS.values()],
        (DUAL, 1e-5, ACTIVE_CONSTRAINTS["fraction"]),
        (DUAL, 1e-5, ACTIVE_CONSTRAINTS["both"]),
    ],
    ids=str,
)
def test_converges_to_clarabels_optimum(solver, rtol, constraints, seed):
    problem = problems.make_weighted(seed, **constraints)
    result = solve_problem(problem, np.float64, solver=solver, rtol=rtol)
    assert_converged(problem, result, rtol=rtol)
    sdp.assert_bounds_contain_optimum(problem, result)


@pytest.mark.parametrize("constraints", ACTIVE_CONSTRAINTS.values(), ids=ACTIVE_CONSTRAINTS)
def test_a_fixed_power_comes_within_its_smoothing_factor(constraints):
    problem = problems.make_weighted(0, **constraints)
    result = solve_problem(problem, np.float64, solver=FIXED_POWER)
    assert_valid_certificate(problem, result)
    factor = SMALL_SHAPE[2] ** (1 / (2 * FIXED_POWER.p))
    assert result.value <= 1.001 * factor * sdp.compute_optimum(problem) < result.initial_value


def test_accelerated_gradient_reaches_an_optimum_of_zero():
    problem = problems.make_shifted(0, (40, 30, 2), shift=0.1).pad_to_shape()
    result = solve_problem(problem, np.float64, solver=ADAPTIVE)
    assert_converged(problem, result)
    assert result.value <= 1e-9


ILL_CONDITIONED_PROBLEMS = {
    "plain": problems.make_weighted(0),
    "optimum 0": problems.make_zero_optimum(0),
    "offset": problems.make_shifted(0).map_samples(lambda x: x + 1e4),
    "tiny": problems.make_shifted(0).map_samples(lambda x: 1e-15 * x),
    "all zero": problems.make_shifted(0).map_samples(np.zeros_like),
    "one row": problems.make_shifted(0, (1, 1, 5)).pad_to_shape(fill_value=np.nan),
    "few rows": problems.make_weighted(0, (3, 30, 4)).pad_to_shape(fill_value=np.inf),
}


@pytest.mark.parametrize("kind", ILL_CONDITIONED_PROBLEMS)
@pytest.mark.parametrize("solver", SOLVERS, ids=str)
def test_certificate_is_valid_in_float32(solver, kind):
    for constraints in [
        *ACTIVE_CONSTRAINTS.values(),
        {"min_effective_fraction": 1, "max_weight_ratio": 1},
    ]:
        problem = ILL_CONDITIONED_PROBLEMS[kind].replace(**constraints)
        result = solve_problem(problem, solver=solver, max_steps=300)
        assert_valid_certificate(problem, result)
        assert result.num_steps <= 300
        assert result.value <= result.initial_value + result.tolerance


@pytest.mark.parametrize("solver", SOLVERS, ids=str)
def test_nan_in_source_raises(solver):
    problem = problems.make_shifted(0, **ACTIVE_CONSTRAINTS["both"])
    problem = problem.replace(source=problems.replace_entry(problem.source, (3, 3), np.nan))
    with pytest.raises(ValueError, match="source"):
        solve_problem(problem, solver=solver, max_steps=300)


@pytest.mark.parametrize("solver", SOLVERS, ids=str)
def test_solvers_are_frozen_values_with_init_and_step(solver):
    assert {solver, dataclasses.replace(solver)} == {solver}
    assert callable(solver.init)
    assert callable(solver.step)
    with pytest.raises(dataclasses.FrozenInstanceError):
        solver.p = 2


def test_interior_point_swaps_frozen_rows_under_a_constraint():
    problem = problems.make_weighted(
        0, (200, 30, 5), min_effective_fraction=0.3, max_weight_ratio=6
    )
    result = solve_problem(problem, np.float64, solver=dj.solvers.InteriorPoint(working_set=64))
    assert_converged(problem, result)
    sdp.assert_bounds_contain_optimum(problem, result)


@pytest.mark.parametrize("options", [{"rank": 0}, {"max_stall_count": 0}], ids=str)
def test_invalid_lbfgs_option_raises(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        dj.solvers.LowRankLBFGS(**options)


@dataclasses.dataclass(frozen=True)
class FrankWolfe:
    """A solver that the package does not know: conditional gradient steps on the simplex."""

    def init(self, problem, best):
        return best.weights, jnp.zeros_like(best.value)

    def step(self, problem, state, best, criteria):
        weights, step_count = state
        bounds = problem.compute_initial_bounds(weights)
        scores = problem.operator.apply_adjoint(bounds.witness)
        index = jnp.argmax(jnp.where(problem.feasible_set.row_mask, scores, -jnp.inf))
        rate = 1 / (step_count + 2)
        weights = ((1 - rate) * weights).at[index].add(rate)
        return (weights, step_count + 1), StepResult(bounds, jnp.int32(1), jnp.bool_(False))


def test_solver_defined_outside_the_package_gets_a_certificate():
    # M = 4 - z, so the optimum is 3, and the second point has the weight 1 - 1 / (2 k) at step k.
    problem = problems.from_samples([[0], [1]], [[2]]).pad_to_shape()
    result = solve_problem(problem, solver=FrankWolfe(), rtol=0.01)
    assert_converged(problem, result, rtol=0.01)
    assert result.lower_bound == pytest.approx(3)
    assert result.weights[1] == pytest.approx(1 - 1 / (2 * result.num_steps))
