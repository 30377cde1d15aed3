"""Every public function under jit, vmap, grad and jvp, in both precisions, and on accelerators.

Compilation dominates the time, so each case builds three programs and one test makes every check.
"""

import inspect
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import discjax as dj
from tests.checks import record_lowerings
from tests.grid.cases import HOST_FUNCTIONS, make_axis_rows
from tests.grid.lowering import export_for_accelerators, find_violations
from tests.grid.multi_source_cases import BOUNDS, MULTI_SOURCE
from tests.grid.single_source_cases import KERNELS, SINGLE_SOURCE
from tests.grid.solver_cases import SOLVER

pytestmark = pytest.mark.filterwarnings("error::discjax.ConvergenceWarning")

CASES = SOLVER + SINGLE_SOURCE + KERNELS + MULTI_SOURCE + BOUNDS
TOLERANCES = {np.float64: 1e-8, np.float32: 1e-4}


class Derivatives(NamedTuple):
    outputs: np.ndarray
    tangents: np.ndarray  # of each output along a direction, in forward mode
    gradient: dict  # of the outputs' `project_outputs`, in reverse mode


def project_outputs(outputs):
    """Reduce the outputs to a scalar. An unweighted sum would be constant for weights."""
    return (outputs * np.cos(np.arange(outputs.size)).astype(outputs.dtype)).sum()


def call_eagerly(case, point, tolerance=1e-8):
    return np.concatenate([np.ravel(np.asarray(x)) for x in case(point, tolerance)])


def call_traced(case, point, tolerance):
    return jnp.concatenate([jnp.ravel(x) for x in case(point, tolerance)])


# A `jax.grad` beside a `jax.jvp` would compile each solver twice. Either of these gives both modes
# from one solve; the first runs in float64 and the second in float32.
def differentiate_by_jvp(case, point, direction, tolerance):
    def compute_tangent(direction):
        actual = jax.jvp(partial(call_traced, case, tolerance=tolerance), (point,), (direction,))
        return project_outputs(actual[1]), actual

    gradient, actual = jax.grad(compute_tangent, has_aux=True)(direction)
    return Derivatives(*actual, gradient)


def differentiate_by_linearize(case, point, direction, tolerance):
    """The steps that `jax.grad` takes."""
    outputs, forward = jax.linearize(partial(call_traced, case, tolerance=tolerance), point)
    backward = jax.linear_transpose(lambda direction: project_outputs(forward(direction)), point)
    return Derivatives(outputs, forward(direction), *backward(jnp.ones((), outputs.dtype)))


def make_directions(case, point):
    """A direction for each argument, on that argument's scale. No weight moves below 0."""
    rng = np.random.default_rng(0)
    directions = {name: np.abs(x).max() * rng.normal(size=x.shape) for name, x in point.items()}
    for name in case.nonnegative:
        directions[name] = np.where(point[name] == 0, np.abs(directions[name]), directions[name])
    return directions


def make_batch(case, dtype):
    """All the case's points, each with a direction and a tolerance."""
    elements = [(point, make_directions(case, point), TOLERANCES[dtype]) for point in case.points]
    return jax.tree.map(lambda *leaves: np.array(leaves, dtype), *elements)


def unbatch(batched):
    batched = jax.device_get(batched)
    return [jax.tree.map(lambda x, i=i: x[i], batched) for i in range(len(batched.outputs))]


def compute_difference(case, point, direction):
    """The central difference, or the forward one of the same order where a weight is 0."""
    step = case.solver_step if case.is_solver else 1e-6

    def evaluate(offset):
        perturbed = {name: np.asarray(point[name] + offset * x) for name, x in direction.items()}
        return call_eagerly(case, point | perturbed)

    if any(np.any(point[name] == 0) for name in case.nonnegative if name in direction):
        return (4 * evaluate(step) - evaluate(2 * step) - 3 * evaluate(0)) / (2 * step)
    return (evaluate(step) - evaluate(-step)) / (2 * step)


def assert_close(actual, expected, tolerance, label, min_scale=0.0):
    """Agreement relative to the largest entry, and no NaN."""
    slack = tolerance * (np.abs(expected).max() + min_scale)
    assert_allclose(actual, expected, rtol=0, atol=slack, equal_nan=False, err_msg=label)


def assert_matches_eager_calls(case, point, actual):
    outputs, direction = call_eagerly(case, point), make_directions(case, point)
    assert outputs.dtype == actual.outputs.dtype == np.float64
    assert_close(actual.outputs, outputs, 1e-7 if case.is_solver else 1e-11, "jit and vmap")
    check_close = partial(
        assert_close,
        tolerance=1e-3 if case.is_solver else 1e-6,
        min_scale=np.abs(outputs).max() / 100,
    )
    check_close(actual.tangents, compute_difference(case, point, direction), label="jvp")
    for name, tangent in direction.items():
        expected = project_outputs(compute_difference(case, point, {name: tangent}))
        check_close(np.sum(actual.gradient[name] * tangent), expected, label=f"grad in {name}")


def assert_precisions_agree(case, point, single, double):
    assert {x.dtype for x in jax.tree.leaves(single)} == {np.dtype(np.float32)}
    assert_close(single.outputs, double.outputs, 1e-3 if case.is_solver else 2e-5, "float32")
    size = np.abs(double.outputs).max() / 100
    check_close = partial(assert_close, tolerance=2e-2 if case.is_solver else 1e-3)
    # The terms of a derivative along one direction may cancel, but their errors do not.
    terms = sum(
        np.abs(double.gradient[name] * x).sum() for name, x in make_directions(case, point).items()
    )
    check_close(
        single.tangents,
        double.tangents,
        label="float32 jvp",
        min_scale=terms / double.tangents.size,
    )
    for name, x in point.items():
        actual, expected = (result.gradient[name] * np.abs(x).max() for result in (single, double))
        check_close(actual, expected, label=f"float32 grad in {name}", min_scale=size)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_transformations(case):
    program = jax.jit(jax.vmap(partial(differentiate_by_linearize, case)))
    singles = unbatch(program(*make_batch(case, np.float32)))
    assert find_violations(export_for_accelerators(program, *make_batch(case, np.float32))) == []

    with jax.enable_x64(True):
        doubles = unbatch(
            jax.jit(jax.vmap(partial(differentiate_by_jvp, case)))(*make_batch(case, np.float64))
        )
        call_eagerly(case, case.points[1], tolerance=2e-8)  # tight enough to compile every stage
        with record_lowerings() as programs:
            for point, double in zip(case.points, doubles, strict=True):
                assert_matches_eager_calls(case, point, double)
    assert programs == [], "new data and a new tolerance must not compile"

    for point, single, double in zip(case.points, singles, doubles, strict=True):
        assert_precisions_agree(case, point, single, double)
    for name in set(case.points[0]) - set(case.zero_gradient):
        gradients = [double.gradient[name] for double in doubles]
        assert np.abs(gradients).max() > 1e-8, f"the test needs a point at which {name} matters"


def test_at_a_repeated_largest_eigenvalue_the_gradient_is_a_subgradient():
    """M is a multiple of the identity, and every positive W of trace 1 attains its norm."""
    source = np.float32(make_axis_rows(1.0, 1.0, 1.0))
    gradient = np.asarray(jax.grad(dj.discrepancy)(source, 2 * source))
    witness = -3 * gradient[:3]  # the derivative of -x'Wx / 6 is -Wx / 3
    assert_allclose(gradient[3:], -gradient[:3], atol=1e-6, equal_nan=False)
    assert np.trace(witness) == pytest.approx(1, rel=1e-5)
    assert np.linalg.eigvalsh(witness).min() > -1e-6


def is_record(member):
    """Whether it is a result, status or warning, or an abstract base class."""
    kinds = tuple | int | Warning
    return inspect.isclass(member) and (issubclass(member, kinds) or inspect.isabstract(member))


def test_every_public_function_is_in_the_grid_or_runs_on_the_host():
    public = {
        f"{module.__name__}.{name}".removeprefix("discjax.")
        for module in (dj, dj.kernels, dj.bounds)
        for name in module.__all__
        if callable(member := getattr(module, name)) and not is_record(member)
    }
    assert {case.name for case in CASES} == public - HOST_FUNCTIONS
    assert public > HOST_FUNCTIONS
