"""The default solver's results, on problems that share one shape."""

import numpy as np
import pytest

from tests import oracles, problems, sdp
from tests.checks import (
    assert_converged,
    assert_known_optimum,
    assert_valid_certificate,
    solve_problem,
)
from tests.problems import CONSTRAINTS, DTYPES, SMALL_SHAPE, replace_entry

each_dtype = pytest.mark.parametrize("dtype", DTYPES)
each_feasible_set = pytest.mark.parametrize("constraints", CONSTRAINTS.values(), ids=CONSTRAINTS)


@each_feasible_set
@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-3), (np.float64, 1e-6)])
@pytest.mark.parametrize("generate", [problems.make_shifted, problems.make_weighted])
@pytest.mark.parametrize("seed", range(3))
def test_agrees_with_clarabel(seed, generate, dtype, rtol, constraints):
    problem = generate(seed, **constraints)
    result = solve_problem(problem, dtype, rtol=rtol)
    assert_converged(problem, result, rtol=rtol)
    sdp.assert_bounds_contain_optimum(problem, result)


@each_dtype
@pytest.mark.parametrize("target_scale", [0.1, 2.0, 10.0], ids=["below", "inside", "above"])
def test_one_dimension_matches_closed_form(target_scale, dtype):
    rng = np.random.default_rng(0)
    source = rng.uniform(1, 3, (20, 1)) * rng.choice([-1, 1], (20, 1))
    problem = problems.from_samples(source, target_scale * rng.normal(size=(30, 1)))
    problem = problem.pad_to_shape().round_to_dtype(dtype)
    assert_known_optimum(
        problem, solve_problem(problem, dtype), oracles.compute_one_dimensional_optimum(problem)
    )


@each_dtype
@pytest.mark.parametrize("target_scale", [0.01, 0.3, 2.0, 30.0])
def test_orthogonal_sources_match_closed_form(target_scale, dtype):
    rng, d = np.random.default_rng(0), SMALL_SHAPE[2]
    rotation, _ = np.linalg.qr(rng.normal(size=(d, d)))
    a, b = rng.uniform(1, 4, d), target_scale * rng.uniform(0, 1, d)
    source, target = np.sqrt(a)[:, None] * rotation, np.sqrt(d * b)[:, None] * rotation
    problem = problems.from_samples(source, target).pad_to_shape()
    assert_known_optimum(
        problem, solve_problem(problem, dtype), oracles.compute_orthogonal_optimum(a, b)
    )


def test_top_eigenvector_orthogonal_to_ones():
    problem = problems.from_samples([[1, -1], [-1, 1]], [[0, 0]]).pad_to_shape()
    assert_known_optimum(problem, solve_problem(problem), 2)


@each_dtype
@each_feasible_set
@pytest.mark.parametrize("offset", [0, 2020])
def test_identical_samples_keep_uniform_weights(offset, constraints, dtype):
    rng = np.random.default_rng(0)
    sample = rng.normal(size=SMALL_SHAPE[1:]) + offset
    problem = problems.from_samples(sample, rng.permutation(sample), **constraints).pad_to_shape()
    result = solve_problem(problem, dtype)
    assert_known_optimum(problem, result, 0)
    np.testing.assert_allclose(result.weights, problem.reference, rtol=1e-5)


def test_identical_weighted_samples_keep_their_weights():
    problem = problems.make_weighted(0, (30, 30, 5))
    problem = problem.replace(target=problem.source, target_weights=7 * problem.source_weights)
    problem = problem.pad_to_shape()
    np.testing.assert_allclose(solve_problem(problem).weights, problem.reference, rtol=1e-5)


@each_dtype
@pytest.mark.parametrize(
    ("constraints", "weight"),
    [
        ({"min_effective_fraction": 0.8}, 0.75),
        ({"min_effective_fraction": 0.1}, 1),
        ({"max_weight_ratio": 1.2}, 0.6),
        ({"max_weight_ratio": 100}, 1),
        ({"min_effective_fraction": 0.8, "max_weight_ratio": 1.2}, 0.6),
        ({"min_effective_fraction": 0.8, "max_weight_ratio": 1.8}, 0.75),
    ],
)
def test_constraints_on_two_points(constraints, weight, dtype):
    # M = 4 - z, so the second point takes all the weight z that it may.
    problem = problems.from_samples([[0], [1]], [[2]], **constraints).pad_to_shape()
    assert_known_optimum(problem, solve_problem(problem, dtype), 4 - weight)


@each_dtype
@pytest.mark.parametrize("generate", [problems.make_shifted, problems.make_weighted])
@pytest.mark.parametrize(
    "constraints",
    [
        {"min_effective_fraction": 1},
        {"max_weight_ratio": 1},
        {"min_effective_fraction": 1, "max_weight_ratio": 3},
        {"min_effective_fraction": 0.2, "max_weight_ratio": 1},
    ],
    ids=str,
)
def test_constraint_of_one_leaves_only_the_reference(constraints, generate, dtype):
    problem = generate(0, (37, 30, 5), **constraints).pad_to_shape()
    result = solve_problem(problem, dtype)
    assert_converged(problem, result)
    np.testing.assert_allclose(
        result.weights, problem.reference, rtol=oracles.RELATIVE_ROUNDING[result.dtype]
    )


@each_dtype
@pytest.mark.parametrize(
    "constraints",
    [
        {"min_effective_fraction": 0.01},
        {"min_effective_fraction": 0.1},
        {"min_effective_fraction": 0.999},
        {"max_weight_ratio": 1.001},
        {"max_weight_ratio": 1e6},
    ],
    ids=str,
)
def test_constraints_near_their_limits(constraints, dtype):
    problem = problems.make_weighted(0, **constraints)
    result = solve_problem(problem, dtype)
    assert_converged(problem, result)
    sdp.assert_bounds_contain_optimum(problem, result)


@each_dtype
@each_feasible_set
@pytest.mark.parametrize("scale", [1e-15, 1e-4, 1e4, 1e15])
def test_scaling_changes_only_the_scale(scale, constraints, dtype):
    problem = problems.make_shifted(0, **constraints)
    scaled = problem.map_samples(lambda x: scale * x)
    result = solve_problem(scaled, dtype)
    assert_converged(scaled, result)
    optimum = sdp.compute_optimum(problem)
    assert result.value / scale**2 == pytest.approx(optimum, rel=1.1e-3)
    assert oracles.compute_discrepancy(problem, result.weights) == pytest.approx(
        optimum, rel=1.1e-3
    )


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_scale_of_the_weights_does_not_matter(scale):
    problem = problems.make_weighted(0, **CONSTRAINTS["both"])
    scaled = problem.replace(
        source_weights=scale * problem.source_weights,
        target_weights=scale * problem.target_weights,
    )
    assert_converged(problem, solve_problem(scaled))


@each_dtype
def test_one_column_far_larger_than_the_rest(dtype):
    problem = problems.make_shifted(0).map_samples(lambda x: x * [1e4, 1, 1, 1, 1])
    result = solve_problem(problem, dtype, allow_float64=True)
    assert_valid_certificate(problem, result)
    sdp.assert_bounds_contain_optimum(problem, result)


DISPLACEMENTS = {
    **{f"offset {c:g}": lambda x, c=c: x + c for c in [1e2, 1e3, 1e4, 1e5]},
    "one year": lambda x: replace_entry(x, np.s_[:, -1], 2020),
    "several years": lambda x: replace_entry(x, np.s_[:, -1], 2020 + np.round(x[:, -1])),
}
each_displacement = pytest.mark.parametrize("displace", DISPLACEMENTS.values(), ids=DISPLACEMENTS)


@each_dtype
@each_feasible_set
@each_displacement
def test_certificate_is_valid_far_from_the_origin(displace, constraints, dtype):
    problem = problems.make_shifted(0, **constraints).map_samples(displace)
    assert_valid_certificate(problem, solve_problem(problem, dtype, allow_float64=True))


@each_dtype
@each_displacement
def test_suboptimal_weights_never_converge_far_from_the_origin(displace, dtype):
    problem = problems.make_zero_optimum(0).map_samples(displace).round_to_dtype(dtype)
    result = solve_problem(problem, dtype, allow_float64=True)
    assert_valid_certificate(problem, result)
    value = oracles.compute_discrepancy(problem, result.weights)
    remaining_fraction = value / oracles.compute_discrepancy(problem)
    assert remaining_fraction < 1
    assert remaining_fraction < 1e-3 or not result.converged


@each_feasible_set
@pytest.mark.parametrize("fill_value", [np.nan, np.inf, -1e30])
def test_values_in_rows_of_weight_zero_are_ignored(fill_value, constraints):
    problem = problems.make_weighted(0, (25, 20, 4), **constraints)
    filled = problem.pad_to_shape(fill_value=fill_value)
    expected, actual = solve_problem(problem.pad_to_shape()), solve_problem(filled)
    assert_converged(filled, actual)
    np.testing.assert_array_equal(actual.weights, expected.weights)
    assert (actual.value, actual.lower_bound) == (expected.value, expected.lower_bound)


def reduce_rank(problem, rng):
    rank = rng.integers(1, 4)
    mixing = rng.normal(size=(rank, SMALL_SHAPE[2]))
    return problem.map_samples(lambda x: x[:, :rank] @ mixing)


def duplicate_rows(problem, rng):
    return problem.replace(
        source=problem.source[rng.integers(rng.integers(1, 9), size=SMALL_SHAPE[0])]
    )


def zero_random_rows(problem, rng):
    return problem.map_samples(lambda x: x * (rng.random((len(x), 1)) < 0.5))


def scale_random_rows(problem, rng):
    return problem.map_samples(lambda x: x * np.exp(rng.normal(size=(len(x), 1))))


def encode_one_hot(problem, rng):
    return problem.map_samples(lambda x: np.eye(SMALL_SHAPE[2])[x.argmax(axis=1)])


def make_resizer(source_count, target_count):
    shape = source_count, target_count, SMALL_SHAPE[2]
    return lambda problem, rng: problems.make_weighted(rng.integers(1000), shape).pad_to_shape()


DEGENERACIES = {
    "plain": lambda problem, rng: problem,
    "low rank": reduce_rank,
    "duplicates": duplicate_rows,
    "zero rows": zero_random_rows,
    "scaled rows": scale_random_rows,
    "one-hot": encode_one_hot,
    "zero source": lambda problem, rng: problem.replace(source=0 * problem.source),
    "zero target": lambda problem, rng: problem.replace(target=0 * problem.target),
    "all zero": lambda problem, rng: problem.map_samples(np.zeros_like),
    "m < d": make_resizer(3, 30),
    "m = 1": make_resizer(1, 30),
    "n = 1": make_resizer(40, 1),
    "m = n = 1": make_resizer(1, 1),
    "optimum 0": lambda problem, rng: problems.make_zero_optimum(rng.integers(1000)),
}


def make_degenerate_problem(kind, seed):
    """Draw a problem of this `kind`, at a random scale. `seed` also selects the feasible set."""
    rng = np.random.default_rng([seed, list(DEGENERACIES).index(kind)])
    problem = DEGENERACIES[kind](problems.make_weighted(rng.integers(1000)), rng)
    scale = 10 ** rng.uniform(-8, 8)
    return problem.map_samples(lambda x: scale * x).replace(
        min_effective_fraction=rng.uniform(0.05, 0.95) if seed & 1 else None,
        max_weight_ratio=rng.uniform(1.1, 8) if seed & 2 else None,
    )


@each_dtype
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", DEGENERACIES)
def test_degenerate_problems(kind, seed, dtype):
    problem = make_degenerate_problem(kind, seed)
    result = solve_problem(problem, dtype)
    assert_valid_certificate(problem, result)
    sdp.assert_bounds_contain_optimum(problem, result)
    assert result.converged
