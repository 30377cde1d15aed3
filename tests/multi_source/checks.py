"""Call wrappers and assertions shared by the multi-source tests."""

import warnings

import jax
import numpy as np
import pytest

import discjax as dj
from tests.checks import use_precision

DTYPES = [np.float32, np.float64]
ATOL = {np.float32: 1e-5, np.float64: 1e-8}


def get_epsilon(dtype):
    """Return a Python float, since `pytest.approx` takes no float32 tolerance."""
    return float(np.finfo(dtype).eps)


def cast_floats(tree, dtype):
    """Cast every float array to `dtype`, and leave Python numbers unchanged."""

    def cast_leaf(x):
        return x.astype(dtype) if isinstance(x, np.ndarray) and x.dtype.kind == "f" else x

    return jax.tree.map(cast_leaf, tree)


def call_in_dtype(dtype, function, *arguments, **options):
    """Call in `dtype`, and return NumPy arrays. An unexpected `ConvergenceWarning` fails."""
    with use_precision(dtype), warnings.catch_warnings():
        warnings.simplefilter("error", dj.ConvergenceWarning)
        return jax.device_get(
            function(*cast_floats(arguments, dtype), **cast_floats(options, dtype))
        )


def call_unconverged(dtype, status, function, **options):
    """Call a fit that must emit a `ConvergenceWarning` for `status`."""
    with use_precision(dtype), pytest.warns(dj.ConvergenceWarning, match=status.name):
        result = jax.device_get(function(**cast_floats(options, dtype)))
    assert result.status == status
    assert not result.converged
    return result


def call_batch(function, elements):
    """Evaluate a list of argument dictionaries in one jitted, vmapped float32 call."""
    batch = {name: np.array([element[name] for element in elements]) for name in elements[0]}
    results = call_in_dtype(np.float32, jax.jit(jax.vmap(lambda a: function(**a))), batch)
    return [jax.tree.map(lambda x, i=i: x[i], results) for i in range(len(elements))]


def assert_on_simplex(weights):
    assert np.all(weights >= 0)
    assert np.sum(weights, dtype=float) == pytest.approx(1, abs=8 * get_epsilon(weights.dtype))


def assert_valid_certificate(result, problem):
    """Assert that `value` matches `weights`, and `lower_bound` is below the oracle's optimum."""
    value, optimum = problem.compute_value(result.weights), problem.compute_optimum()
    rounding = 16 * get_epsilon(result.weights.dtype) * (1 + abs(value))
    assert_on_simplex(result.weights)
    assert result.value == pytest.approx(value, abs=rounding)
    assert result.lower_bound <= min(optimum, value) + rounding
    assert result.gap >= 0
    assert result.gap == pytest.approx(result.value - result.lower_bound, abs=rounding)
    return value, optimum, float(rounding)


def assert_optimal(result, problem):
    atol = ATOL[result.weights.dtype.type]
    assert dj.Status(int(result.status)) == dj.Status.CONVERGED
    assert result.converged
    assert result.gap <= atol
    value, optimum, rounding = assert_valid_certificate(result, problem)
    assert value == pytest.approx(optimum, abs=atol + rounding)


def assert_invalid(result):
    assert result.status == dj.Status.INVALID_INPUT
    assert not result.converged
    assert all(np.isnan(x).all() for x in jax.tree.leaves(result) if x.dtype.kind == "f")
