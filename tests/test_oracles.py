"""The oracles agree with closed forms and with each other, so the other tests can rely on them."""

import numpy as np
import pytest
from scipy import optimize

from tests import oracles, problems, sdp


def test_moment_difference_matches_definition():
    problem = problems.make_weighted(0)
    z = np.random.default_rng(0).dirichlet(np.ones(len(problem.source)))
    target_weights = problem.target_weights / problem.target_weights.sum()
    expected = (problem.target.T * target_weights) @ problem.target
    expected -= (problem.source.T * z) @ problem.source
    np.testing.assert_allclose(
        oracles.compute_moment_difference(problem, 3 * z), expected, atol=1e-13
    )


@pytest.mark.parametrize(("target", "expected"), [(0.5, 0.75), (2.0, 0.0), (4.0, 7.0)])
def test_one_dimensional_optimum_matches_closed_form(target, expected):
    problem = problems.from_samples([[1], [-3]], [[target]])
    assert oracles.compute_one_dimensional_optimum(problem) == expected
    assert sdp.compute_optimum(problem) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("size", [0.05, 0.5, 3.0, 20.0])
def test_orthogonal_optimum_matches_clarabel(size):
    a, b = np.array([1.0, 2.0, 5.0]), size * np.array([1.0, 0.1, 2.0])
    problem = problems.from_samples(np.diag(np.sqrt(a)), np.diag(np.sqrt(3 * b)))
    assert sdp.compute_optimum(problem) == pytest.approx(
        oracles.compute_orthogonal_optimum(a, b), rel=1e-7
    )


@pytest.mark.parametrize(
    ("constraints", "weight"),
    [
        ({}, 1),
        ({"min_effective_fraction": 0.8}, 0.75),
        ({"max_weight_ratio": 1.2}, 0.6),
        ({"min_effective_fraction": 0.8, "max_weight_ratio": 1.2}, 0.6),
        ({"min_effective_fraction": 0.8, "max_weight_ratio": 1.8}, 0.75),
    ],
)
def test_constrained_optimum_on_two_points_matches_closed_form(constraints, weight):
    # M = 4 - z, where z is the second point's weight, and U = 1 is the best witness.
    problem = problems.from_samples([[0], [1]], [[2]], **constraints)
    assert sdp.compute_optimum(problem) == pytest.approx(4 - weight, rel=1e-8)
    assert oracles.compute_witness_bound(problem, [2.0], [[3.0]]) == pytest.approx(
        4 - weight, rel=1e-12
    )
    assert oracles.compute_witness_bound(problem, [-1.0], [[1.0]]) == 0


@pytest.mark.parametrize(
    ("min_fraction", "max_ratio"), [(0.3, None), (0.95, None), (None, 2.5), (0.6, 2.2)]
)
def test_support_agrees_with_a_general_optimizer(min_fraction, max_ratio):
    rng = np.random.default_rng(0)
    scores, reference = rng.normal(size=12), rng.dirichlet(np.full(12, 5))
    constraints = [{"type": "eq", "fun": lambda z: z.sum() - 1}]
    if min_fraction is not None:
        constraints.append(
            {"type": "ineq", "fun": lambda z: 1 / min_fraction - z @ (z / reference)}
        )
    best = optimize.minimize(
        lambda z: -scores @ z,
        reference,
        bounds=[(0, None if max_ratio is None else max_ratio * weight) for weight in reference],
        constraints=constraints,
        method="SLSQP",
        tol=1e-12,
    )
    assert oracles.evaluate_support_function(
        scores, reference, min_fraction, max_ratio
    ) == pytest.approx(-best.fun, rel=1e-7)


def test_trace_power_matches_definition():
    matrix = oracles.compute_moment_difference(
        problems.make_shifted(0), np.ones(problems.SMALL_SHAPE[0])
    )
    value, gradient = oracles.compute_trace_power(matrix, 3)
    trace = np.trace(np.linalg.matrix_power(matrix, 6))
    assert value == pytest.approx(trace ** (1 / 3) / 2)
    np.testing.assert_allclose(gradient, trace ** (-2 / 3) * np.linalg.matrix_power(matrix, 5))
