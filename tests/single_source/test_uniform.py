"""Where many weightings are optimal, the default returns a nearly most uniform one."""

import numpy as np
import pytest
from scipy import optimize

from tests import problems
from tests.checks import assert_converged, solve_problem

pytestmark = pytest.mark.slow

SHAPE = (800, 400, 6)


def compute_max_effective_size(problem):
    """Project uniform weights onto M(z) = 0, through the dual on whitened products of columns."""
    left, right = np.triu_indices(SHAPE[2])
    source, target = (x[:, left] * x[:, right] for x in (problem.source, problem.target))
    basis, singular_values, _ = np.linalg.svd(source - target.mean(axis=0), full_matrices=False)
    features = basis[:, singular_values > 1e-12 * singular_values[0]]

    def compute_weights(multipliers):
        return np.maximum(1 + features @ multipliers, 0)

    def evaluate_dual(multipliers):
        weights = compute_weights(multipliers)
        return weights @ weights / 2, features.T @ weights

    solution = optimize.minimize(evaluate_dual, np.zeros(features.shape[1]), jac=True, tol=1e-9)
    assert np.abs(solution.jac).max() < 1e-4
    weights = compute_weights(solution.x)
    return weights.sum() ** 2 / np.sum(weights**2)


def make_sparse_counts(rng):
    """Draw counts, with half of the source equal to the target."""
    target = rng.poisson(1.0, SHAPE[1:]) * (rng.random(SHAPE[1:]) < 0.4) * [1, 30, 1, 5, 1, 100]
    return np.r_[target, 1.5 * rng.permuted(target, axis=0)], target


def make_raw_columns(rng):
    source, target = rng.normal(size=SHAPE[::2]), rng.normal(0.2, 0.9, SHAPE[1:])
    return ((x + np.array([0, 5, 0, 300, 2, 0])) * [1, 3, 10, 1, 0.5, 2] for x in (source, target))


def make_one_hot_columns(rng):
    def draw_rows(row_count, probabilities):
        levels = np.eye(3)[rng.choice(3, row_count, p=probabilities)]
        return np.c_[levels, rng.normal(size=(row_count, 2)) * [1, 100], np.ones(row_count)]

    return draw_rows(SHAPE[0], [0.6, 0.3, 0.1]), draw_rows(SHAPE[1], [0.3, 0.4, 0.3])


@pytest.mark.parametrize("min_fraction", [None, 0.1])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("generate", [make_sparse_counts, make_raw_columns, make_one_hot_columns])
def test_optimum_of_zero_has_nearly_the_maximum_effective_size(generate, seed, min_fraction):
    problem = problems.from_samples(
        *generate(np.random.default_rng(seed)), min_effective_fraction=min_fraction
    )
    result = solve_problem(problem, allow_float64=True)  # the columns' scales differ by 100 or more
    assert_converged(problem, result)
    assert result.effective_size >= 0.9 * compute_max_effective_size(problem)


def test_duplicate_rows_have_equal_weights():
    problem = problems.make_shifted(0, (50, *SHAPE[1:]), shift=2)
    copied = problems.from_samples(np.tile(problem.source, (16, 1)), problem.target)
    result = solve_problem(copied)
    assert_converged(copied, result)
    assert result.lower_bound > 0
    weights = result.weights.reshape(16, 50)
    np.testing.assert_allclose(weights, np.tile(weights[0], (16, 1)), rtol=1e-5)
