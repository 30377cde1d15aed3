"""minimize_discrepancy under jit, vmap and grad."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import discjax as dj
from tests import problems, sdp
from tests.checks import assert_converged, assert_invalid, copy_to_host, solve_problem
from tests.problems import CONSTRAINTS

pytestmark = pytest.mark.slow

PROBLEM = problems.make_weighted(0, **CONSTRAINTS["both"])
ARGUMENTS = PROBLEM.make_arguments(np.float32)

minimize_jitted = jax.jit(dj.minimize_discrepancy)


def solve_batch(elements, **options):
    """Solve a list of argument dictionaries in one vmapped call."""
    batch = {name: np.float32([element[name] for element in elements]) for name in elements[0]}
    results = jax.device_get(jax.vmap(lambda a: dj.minimize_discrepancy(**a, **options))(batch))
    return [copy_to_host(jax.tree.map(lambda x, i=i: x[i], results)) for i in range(len(elements))]


def test_jit_agrees_with_an_eager_call():
    result, eager = copy_to_host(minimize_jitted(**ARGUMENTS, rtol=1e-3)), solve_problem(PROBLEM)
    assert_converged(PROBLEM, result)
    assert result.value == pytest.approx(eager.value, abs=eager.tolerance)


@pytest.mark.parametrize(("name", "value"), problems.list_invalid_arguments(ARGUMENTS))
def test_jit_reports_invalid_values_in_the_status(name, value):
    assert_invalid(copy_to_host(minimize_jitted(**ARGUMENTS | {name: value}, rtol=1e-3)))


def test_a_value_too_large_for_the_dtype_never_converges():
    huge = PROBLEM.map_samples(lambda x: 1e25 * x)
    result = copy_to_host(minimize_jitted(**huge.make_arguments(np.float32), rtol=1e-3))
    assert result.status != dj.Status.CONVERGED
    assert not result.converged


def test_vmap_solves_batch_elements_independently():
    easy = PROBLEM.replace(min_effective_fraction=1)
    ragged = problems.make_weighted(
        1, (9, 4, 3), min_effective_fraction=0.3, max_weight_ratio=4
    ).pad_to_shape(fill_value=np.nan)
    tiny = problems.make_shifted(2, min_effective_fraction=0.2, max_weight_ratio=20).map_samples(
        lambda x: 1e-10 * x
    )
    valid = [easy, PROBLEM, ragged, tiny]
    invalid = [
        ARGUMENTS | {name: value} for name, value in problems.list_invalid_arguments(ARGUMENTS)
    ]
    results = solve_batch([problem.make_arguments(np.float32) for problem in valid] + invalid)
    for problem, result in zip(valid, results, strict=False):
        assert_converged(problem, result)
    for result in results[len(valid) :]:
        assert_invalid(result)
    # A finished element must not count the steps of the others.
    assert results[0].num_steps < results[1].num_steps


def test_batched_factorizations_do_not_deadlock():
    batch = [problems.make_shifted(seed, (60, 60, 12)) for seed in range(32)]
    elements = [problem.make_arguments(np.float32) for problem in batch]
    results = solve_batch(elements, solver=dj.solvers.InteriorPoint(), rtol=1e-2)
    for problem, result in zip(batch, results, strict=True):
        assert_converged(problem, result, rtol=1e-2)


@functools.cache
def compute_value_gradients(feasible_set):
    """Return a problem, and the gradient of its optimal value in each of its arguments."""
    problem = problems.make_weighted(0, **CONSTRAINTS[feasible_set])
    with jax.enable_x64(True):
        gradient = jax.grad(lambda a: dj.minimize_discrepancy(**a, rtol=1e-7).value)
        return problem, jax.device_get(gradient(problem.make_arguments(np.float64)))


@pytest.mark.parametrize(
    ("feasible_set", "argument"),
    [
        ("simplex", "source"),
        ("simplex", "target"),
        ("simplex", "target_weights"),
        ("both", "source"),
        ("both", "target"),
        ("both", "source_weights"),
        ("both", "target_weights"),
        ("both", "min_effective_fraction"),
        ("both", "max_weight_ratio"),
    ],
)
def test_gradient_of_the_value_matches_finite_differences(feasible_set, argument):
    problem, gradient = compute_value_gradients(feasible_set)
    point, h = getattr(problem, argument), 1e-3
    direction = np.random.default_rng(1).normal(size=np.shape(point))
    above, below = (
        sdp.compute_optimum(problem.replace(**{argument: point + s * direction})) for s in [h, -h]
    )
    derivative = (above - below) / (2 * h)
    assert abs(derivative) > 1e-3, "the test needs an argument with a nonzero derivative"
    assert np.sum(gradient[argument] * direction) == pytest.approx(derivative, rel=1e-2)


def test_gradient_is_zero_in_padding():
    problem = problems.make_shifted(0, (25, 20, 5)).pad_to_shape(fill_value=np.nan)
    arguments = problem.make_arguments(np.float32)

    def compute_outputs(source):
        result = dj.minimize_discrepancy(**arguments | {"source": source})
        return jnp.stack([result.value, jnp.sum(result.weights**2)])

    for gradient in np.asarray(jax.jacrev(compute_outputs)(arguments["source"])):
        assert np.all(np.isfinite(gradient))
        assert np.any(gradient[:25] != 0)
        np.testing.assert_array_equal(gradient[25:], 0)
