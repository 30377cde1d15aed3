"""Algorithm 2 of the slides, against its theorem and Clarabel's optimum."""

import jax
import numpy as np
import pytest
from jax import lax

import discjax as dj
from discjax.core.feasible_set import FeasibleSet
from discjax.single_source.data import SamplePair, standardize_samples
from discjax.single_source.problem import Problem
from tests import oracles, problems, sdp
from tests.checks import assert_converged, assert_valid_certificate, solve_problem, use_precision
from tests.problems import SMALL_SHAPE

EPSILON = 0.1
SOLVER = dj.solvers.Nesterov(EPSILON)
RANK = SMALL_SHAPE[2]
P, STEP_COUNT = SOLVER.order(RANK), SOLVER.step_count(RANK)
CERTIFYING_RTOL = EPSILON / (1 + EPSILON)

CASES = {
    "plain": problems.make_weighted(0),
    "mild": problems.make_shifted(1, shift=0.3),
    "offset": problems.make_shifted(2).map_samples(lambda x: x + 3),
    "badly scaled": problems.make_shifted(3).map_samples(lambda x: x * np.logspace(-1, 1, RANK)),
    "few rows": problems.make_weighted(4, (6, 30, 5)).pad_to_shape(fill_value=np.nan),
    "duplicates": problems.make_shifted(5).map_samples(lambda x: np.repeat(x[::2], 2, axis=0)),
}


@jax.jit
def _run_iterations(samples, p, start):
    standardized = standardize_samples(samples, zero_masked_rows=True)
    problem = Problem.from_samples(standardized, FeasibleSet(standardized.weights))
    best = problem.compute_initial_bounds(standardized.weights)
    first = SOLVER.init(problem, best)
    start = jax.numpy.where(start.any(), start, first.start)

    def run_step(state, _):
        state, _ = SOLVER.step(problem, state, best, None)
        return state, state.output

    return start, lax.scan(
        run_step, first._replace(p=p, start=start, iterate=start), length=STEP_COUNT
    )[1]


def compute_iterates(problem, p=P, start=(0.0,)):
    """Compute u_0 and every v_k. `minimize_discrepancy` returns only the best of them."""
    start = np.pad(start, (0, SMALL_SHAPE[0] - len(start)))
    with use_precision(np.float64):
        samples = SamplePair(**problem.make_arguments(np.float64))
        return jax.device_get(_run_iterations(samples, np.float64(p), start))


@pytest.mark.parametrize("p", [2, P, 200])
@pytest.mark.parametrize("kind", CASES)
def test_every_iterate_meets_the_proven_rate(kind, p):
    problem = CASES[kind]
    values = np.array(
        [oracles.compute_discrepancy(problem, v) for v in compute_iterates(problem, p)[1]]
    )
    k = np.arange(STEP_COUNT)
    rate = RANK ** (1 / p) + 4 * (2 * p - 1) * (RANK - 1) / ((k + 1) * (k + 2))
    assert np.all((values / sdp.compute_optimum(problem)) ** 2 <= rate)


def test_equal_rows_get_equal_weights():
    last = compute_iterates(CASES["duplicates"])[1][-1]
    np.testing.assert_allclose(last[::2], last[1::2], atol=1e-4)


@pytest.mark.parametrize("kind", CASES)
def test_the_start_minimizes_the_frobenius_norm(kind):
    start = compute_iterates(CASES[kind])[0]
    difference = oracles.compute_moment_difference(CASES[kind], start)
    row_mask = CASES[kind].source_weights > 0
    source = CASES[kind].source[row_mask]
    scores = np.sum((source @ difference) * source, axis=1)
    assert scores.max() - start[row_mask] @ scores <= 1e-9 * np.sum(difference**2)


def run_reference_loop(diagonal, start, p):
    """Yield the v_k for sources e1 and e2 and a diagonal M0, where a proximal step projects."""

    def project_pair(z):
        first = np.clip((1 + z[0] - z[1]) / 2, 0, 1)
        return np.array([first, 1 - first])

    iterate, total = start, 0
    for k in range(STEP_COUNT):
        values = diagonal - iterate
        norm = np.linalg.norm(values, 2 * p)
        descent = values * np.abs(values / norm) ** (2 * p - 2) / (2 * p - 1)
        total = total + (k + 1) / 2 * descent
        output = project_pair(iterate + descent)
        iterate = (2 * project_pair(start + total) + (k + 1) * output) / (k + 3)
        yield output


def test_start_in_the_slides_violates_the_guarantee():
    diagonal, optimum = np.array([0.9001, 0.1001]), 1e-4
    problem = problems.from_samples(np.eye(2), np.diag(np.sqrt(2 * diagonal))).pad_to_shape()
    slides_start = np.array([0.5, 0.5])  # minimizes u'Ju
    assert SOLVER.order(2) <= 8
    assert SOLVER.step_count(2) <= 50

    outputs = compute_iterates(problem, 8, slides_start)[1]
    np.testing.assert_allclose(
        outputs[:, :2], list(run_reference_loop(diagonal, slides_start, 8)), atol=1e-8
    )
    assert oracles.compute_discrepancy(problem, outputs[50]) / optimum == pytest.approx(
        65.9, abs=0.05
    )
    corrected = compute_iterates(problem, 8)[1]
    assert oracles.compute_discrepancy(problem, corrected[50]) / optimum == pytest.approx(
        1, abs=1e-6
    )


@pytest.mark.parametrize("epsilon", [1e-3, 0.1, 1, 50])
@pytest.mark.parametrize("rank", [1, 2, 3, 30, 4000])
def test_parameters_bound_the_rate_by_the_factor(epsilon, rank):
    solver = dj.solvers.Nesterov(epsilon)
    p, step_count = solver.order(rank), solver.step_count(rank)
    rate = rank ** (1 / p) + 4 * (2 * p - 1) * (rank - 1) / (step_count * (step_count + 1))
    assert p >= 1
    assert rate <= (1 + epsilon) ** 2


def test_the_parameters_are_the_documented_ones():
    assert pytest.approx(11 * np.log(5)) == P
    assert STEP_COUNT == 81


@pytest.mark.parametrize("kind", CASES)
def test_the_last_iterate_is_within_the_factor(kind):
    last = compute_iterates(CASES[kind])[1][-1]
    assert oracles.compute_discrepancy(CASES[kind], last) <= (1 + EPSILON) * sdp.compute_optimum(
        CASES[kind]
    )


@pytest.mark.parametrize("kind", CASES)
def test_float32_reaches_the_factor_within_the_step_count(kind):
    problem = CASES[kind]
    result = solve_problem(problem, solver=SOLVER, rtol=0.0)
    assert_valid_certificate(problem, result, rtol=0)
    sdp.assert_bounds_contain_optimum(problem, result)
    assert result.value <= (1 + EPSILON) * sdp.compute_optimum(problem)
    assert result.num_steps <= STEP_COUNT


def test_status_reports_each_stopping_reason():
    problem = CASES["mild"]
    certified = solve_problem(problem, solver=SOLVER, rtol=CERTIFYING_RTOL)
    assert_converged(problem, certified, rtol=CERTIFYING_RTOL)
    assert certified.num_steps < STEP_COUNT
    complete = solve_problem(problem, solver=SOLVER)
    assert (complete.status, complete.num_steps) == (dj.Status.STALLED, STEP_COUNT)
    truncated = solve_problem(problem, solver=SOLVER, max_steps=3)
    assert (truncated.status, truncated.num_steps) == (dj.Status.MAX_STEPS, 3)


DEGENERATE_PROBLEMS = {
    "optimum 0": problems.make_zero_optimum(0),
    "all zero": problems.make_shifted(0).map_samples(np.zeros_like),
    "one row": problems.make_shifted(0, (1, 1, 5)).pad_to_shape(fill_value=np.inf),
    "tiny": problems.make_shifted(0).map_samples(lambda x: 1e-15 * x),
}


@pytest.mark.parametrize("kind", DEGENERATE_PROBLEMS)
def test_degenerate_problems_converge(kind):
    result = solve_problem(DEGENERATE_PROBLEMS[kind], solver=SOLVER, rtol=CERTIFYING_RTOL)
    assert_converged(DEGENERATE_PROBLEMS[kind], result, rtol=CERTIFYING_RTOL)


@pytest.mark.parametrize(
    "constraint", [{"min_effective_fraction": 0.5}, {"max_weight_ratio": 2.0}], ids=str
)
def test_constraints_raise(constraint):
    with pytest.raises(ValueError, match="neither min_effective_fraction nor max_weight_ratio"):
        solve_problem(problems.make_shifted(0, **constraint), solver=SOLVER)


def test_too_many_rows_raise():
    with pytest.raises(ValueError, match="at most 4096 source rows, but there are 4097"):
        solve_problem(problems.make_shifted(0, (4097, 3, 2)), solver=SOLVER)


@pytest.mark.parametrize("epsilon", [0, -0.1, np.inf, np.nan])
def test_invalid_epsilon_raises(epsilon):
    with pytest.raises(ValueError, match="epsilon"):
        dj.solvers.Nesterov(epsilon)
