"""The accelerator's programs against float64 NumPy: `pytest -m accelerator tests/accelerator`.

These need no pytest plugin, and nothing beyond JAX, jaxtyping, NumPy and SciPy. On a GPU or TPU
the samples are wide enough for products to use the matrix units, whose TF32 or bfloat16 would fail.
A CPU runs the same programs under `accelerator_path`, on smaller samples.
"""

import jax
import numpy as np
import pytest

import discjax as dj
from tests import oracles, problems
from tests.checks import (
    assert_converged,
    assert_invalid,
    assert_valid_certificate,
    copy_to_host,
    solve_problem,
)
from tests.problems import CONSTRAINTS, replace_entry

pytestmark = [pytest.mark.accelerator, pytest.mark.slow]

IS_CPU = jax.default_backend() == "cpu"
SHAPE = (384, 256, 8) if IS_CPU else (5000, 4500, 32)
PROBLEM = problems.make_shifted(0, SHAPE).round_to_dtype(np.float32)
SOURCE, TARGET = np.float32(PROBLEM.source), np.float32(PROBLEM.target)


@pytest.fixture(autouse=True)
def device():
    """JAX's default device, which is an accelerator wherever there is one."""
    with dj.accelerator_path(IS_CPU):
        yield jax.devices()[0]


def assert_close(actual, expected, tolerance=2e-5):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def test_products_keep_float32_precision(device):
    expected = oracles.compute_moment_difference(PROBLEM, PROBLEM.reference)
    difference = dj.moment_difference(SOURCE, TARGET)
    assert difference.devices() == {device}
    assert_close(difference, expected)
    # With few rows the rounding errors of reduced precision cannot average out.
    assert_close(dj.second_moment(SOURCE[:32]), PROBLEM.source[:32].T @ PROBLEM.source[:32] / 32)
    forms = np.sum((PROBLEM.source @ expected) * PROBLEM.source, axis=1)
    assert_close(dj.quadratic_forms(SOURCE, np.float32(expected)), forms)
    assert_close(dj.discrepancy(SOURCE, TARGET), oracles.compute_spectral_norm(expected))


@pytest.mark.parametrize("p", [2, 1024])
def test_trace_power_and_its_gradient(p):
    matrix = np.float32(oracles.compute_moment_difference(PROBLEM, PROBLEM.reference))
    value, gradient = jax.value_and_grad(dj.trace_power)(matrix, p)
    expected_value, expected_gradient = oracles.compute_trace_power(matrix, p)
    assert_close(value, expected_value)
    assert_close(gradient, expected_gradient, 1e-4)


def test_project_simplex():
    v = np.float32(1e-2 * np.random.default_rng(0).normal(size=100_000))
    descending = np.sort(v.astype(float))[::-1]
    threshold = np.max((np.cumsum(descending) - 1) / np.arange(1, len(v) + 1))
    assert_close(dj.project_simplex(v), np.maximum(v - threshold, 0))


@pytest.mark.parametrize("constraints", CONSTRAINTS.values(), ids=CONSTRAINTS)
def test_default_solver_in_float32(constraints):
    problem = PROBLEM.replace(**constraints)
    assert_converged(problem, solve_problem(problem))


def test_default_solver_in_float64(device):
    if device.platform == "tpu":
        pytest.skip("TPUs have no native float64")
    assert_converged(PROBLEM, solve_problem(PROBLEM, np.float64, rtol=1e-6), rtol=1e-6)


@pytest.mark.parametrize(
    "solver",
    [dj.solvers.AcceleratedGradient(), dj.solvers.InteriorPoint(), dj.solvers.DualGradient()],
    ids=str,
)
def test_each_solver(solver):
    problem = problems.make_shifted(
        0, (64, 64, 6) if IS_CPU else (256, 256, 16), **CONSTRAINTS["both"]
    )
    assert_converged(problem, solve_problem(problem, solver=solver, rtol=1e-2), rtol=1e-2)


def test_optimum_of_zero():
    problem = problems.make_shifted(0, SHAPE, shift=0.05)
    assert_converged(problem, solve_problem(problem))


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_extreme_scales(scale):
    problem = PROBLEM.map_samples(lambda x: scale * x)
    assert_converged(problem, solve_problem(problem))


def test_bounds_are_valid_with_a_year_column():
    problem = PROBLEM.map_samples(lambda x: replace_entry(x, np.s_[:, 0], 2020))
    assert_valid_certificate(problem, solve_problem(problem))


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
def test_one_non_finite_entry_raises(invalid_value):
    with pytest.raises(ValueError, match="source"):
        solve_problem(
            PROBLEM.replace(source=replace_entry(PROBLEM.source, (-63, 7), invalid_value))
        )


def test_invalid_batch_element_does_not_affect_the_others():
    batch = [
        problems.make_shifted(seed, (32, 32, 4) if IS_CPU else (128, 128, 8)) for seed in range(16)
    ]
    sources = replace_entry(np.float32([problem.source for problem in batch]), (5, 0, 0), np.nan)
    targets = np.float32([problem.target for problem in batch])
    results = jax.device_get(jax.jit(jax.vmap(dj.minimize_discrepancy))(sources, targets))
    for i, problem in enumerate(batch):
        result = copy_to_host(jax.tree.map(lambda x, i=i: x[i], results))
        if i == 5:
            assert_invalid(result)
        else:
            assert_converged(problem, result)
