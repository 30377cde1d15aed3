"""Helpers that run a solver and verify each field of its result in NumPy."""

import contextlib
import types
import warnings

import jax
import numpy as np
import pytest

import discjax as dj
from tests import oracles

_SCALAR_FIELDS = (
    "value",
    "lower_bound",
    "upper_bound",
    "initial_value",
    "gap",
    "tolerance",
    "effective_size",
)


def use_precision(dtype):
    """Return a context in which JAX computes in `dtype`."""
    return jax.enable_x64(np.dtype(dtype) == np.float64)


def copy_to_host(result):
    """Copy a result into Python numbers and NumPy arrays, which outlive `use_precision`."""
    return types.SimpleNamespace(
        **{name: float(getattr(result, name)) for name in _SCALAR_FIELDS},
        dtype=result.weights.dtype,
        input_dtype=result.weights.dtype,
        weights=np.asarray(result.weights, float),
        witness=jax.device_get(result.witness),
        history=jax.device_get(result.history),
        status=dj.Status(int(result.status)),
        converged=bool(result.converged),
        num_steps=int(result.num_steps),
    )


def solve_problem(problem, dtype=np.float32, *, allow_float64=False, **options):
    """Solve without the warning on non-convergence: the caller checks the status.

    Unless `allow_float64` is set, a float32 solve must not need to continue in float64.
    """
    with use_precision(dtype), warnings.catch_warnings():
        warnings.simplefilter("ignore", dj.ConvergenceWarning)
        result = copy_to_host(dj.minimize_discrepancy(**problem.make_arguments(dtype), **options))
    assert result.dtype == dtype or allow_float64
    result.input_dtype = dtype
    return result


def assert_feasible(problem, result):
    weights, tolerance = result.weights, oracles.RELATIVE_ROUNDING[result.dtype]
    assert weights.shape == problem.source_weights.shape
    assert np.all(weights >= 0)
    assert weights.sum() == pytest.approx(1, rel=tolerance, abs=0)
    row_mask = problem.source_weights > 0
    assert np.all(weights[~row_mask] == 0)
    ratios = weights[row_mask] / problem.reference[row_mask]
    if problem.min_effective_fraction is not None:
        assert weights[row_mask] @ ratios <= (1 + tolerance) / problem.min_effective_fraction
    if problem.max_weight_ratio is not None:
        assert ratios.max() <= (1 + tolerance) * problem.max_weight_ratio
    assert result.effective_size == pytest.approx(1 / np.sum(weights**2), rel=10 * tolerance)


def assert_valid_certificate(problem, result, *, rtol=1e-3, atol=None):
    """Verify each field to within the default atol, whether or not the solver converged."""
    problem = problem.round_to_dtype(result.input_dtype)
    max_atol = oracles.compute_max_default_atol(problem, result.dtype)
    rounding = oracles.RELATIVE_ROUNDING[result.dtype]
    assert result.status in {dj.Status.CONVERGED, dj.Status.MAX_STEPS, dj.Status.STALLED}
    assert np.all(np.isfinite([getattr(result, name) for name in _SCALAR_FIELDS]))
    assert_feasible(problem, result)

    assert abs(result.value - oracles.compute_discrepancy(problem, result.weights)) <= max_atol
    assert abs(result.initial_value - oracles.compute_discrepancy(problem)) <= max_atol
    assert result.upper_bound == result.value

    values, vectors = result.witness
    assert vectors.shape == (problem.source.shape[1], len(values))
    witness_bound = oracles.compute_witness_bound(problem, values, vectors)
    assert 0 <= result.lower_bound <= witness_bound + max_atol
    nuclear_norm = np.abs(values).sum()
    assert nuclear_norm == pytest.approx(1, rel=rounding) or nuclear_norm == result.lower_bound == 0

    assert abs(result.gap - (result.value - result.lower_bound)) <= rounding * result.value
    if atol is None:
        assert result.tolerance >= rtol * result.value * (1 - rounding)
        assert result.tolerance <= (rtol * result.value + max_atol) * 1.001
    else:
        assert result.tolerance == pytest.approx(rtol * result.value + atol, rel=rounding, abs=0)
    assert result.converged == (result.status == dj.Status.CONVERGED)
    assert result.converged == (result.gap <= result.tolerance)


def assert_converged(problem, result, **tolerances):
    assert_valid_certificate(problem, result, **tolerances)
    assert result.status == dj.Status.CONVERGED


def assert_known_optimum(problem, result, optimum):
    """Assert that the result converged, and that its bounds contain `optimum`."""
    assert_converged(problem, result)
    tolerance = oracles.compute_max_default_atol(problem, result.dtype)
    assert result.lower_bound - tolerance <= optimum <= result.value + tolerance


def assert_invalid(result):
    assert result.status == dj.Status.INVALID_INPUT
    assert not result.converged
    assert np.all(np.isnan(result.weights))
    assert np.all(np.isnan([result.value, result.lower_bound, result.upper_bound, result.gap]))


@contextlib.contextmanager
def record_lowerings():
    """Yield a list with an entry for each program that JAX lowers, cached on disk or not."""
    events = []

    def record_event(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
