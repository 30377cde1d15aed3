"""The mixture fit from samples, with enough rows for the working-set solver."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import discjax as dj
from tests.multi_source import oracles
from tests.multi_source.checks import (
    DTYPES,
    assert_invalid,
    assert_optimal,
    call_batch,
    call_in_dtype,
    call_unconverged,
    cast_floats,
)
from tests.problems import replace_entry

INF = np.inf
ROW_COUNT, SOURCE_COUNT = 5000, 4


def make_arguments(alpha, row_count=ROW_COUNT):
    rng = np.random.default_rng(0)
    x, means = (
        rng.normal(size=(row_count, 1, 2)),
        np.array([[1, 0], [-1, 0.5], [0, -1.2], [0.8, 1.5]]),
    )
    return {
        "log_sources": stats.norm.logpdf(x, means, 1.2).sum(axis=2),
        "alpha": alpha,
        "log_target": stats.norm.logpdf(x[:, 0]).sum(axis=1),
        "sample_weights": rng.uniform(0.5, 2, row_count),
    }


def make_oracle(arguments, dtype=np.float64):
    return oracles.MixtureOracle.from_samples(**cast_floats(arguments, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("alpha", [0.1, 0.5, 1.0, 2.0, 20.0, 5000.0, INF])
def test_agrees_with_an_independent_solver(alpha, dtype):
    result = call_in_dtype(dtype, dj.fit_mixture_from_samples, **make_arguments(alpha))
    assert result.weights.dtype == dtype
    assert_optimal(result, make_oracle(make_arguments(alpha), dtype))


@pytest.mark.parametrize("alpha", [0.5, 1.0, 2.0, 20.0])
def test_effective_size_is_that_of_the_tilt(alpha):
    result, problem = (
        call_in_dtype(np.float64, dj.fit_mixture_from_samples, **make_arguments(alpha)),
        make_oracle(make_arguments(alpha)),
    )
    logs = np.log(problem.masses) + (1 - alpha) * np.log(problem.ratios @ result.weights)
    assert result.effective_size == pytest.approx(1 / np.sum(special.softmax(logs) ** 2), rel=1e-6)


@pytest.mark.parametrize("alpha", [0.5, 1.0, 2.0, INF])
def test_converges_with_padding_row_offsets_and_an_empty_source(alpha):
    arguments = make_arguments(alpha)
    shifts = np.random.default_rng(1).uniform(-2e4, -1e4, ROW_COUNT)
    arguments["log_sources"] += shifts[:, None]
    arguments["log_target"] += shifts
    arguments["log_sources"][:, 1] = -INF
    for name, fill_value in [
        ("sample_weights", 0),
        ("log_sources", np.nan),
        ("log_target", np.nan),
    ]:
        arguments[name][::3] = fill_value
    result = call_in_dtype(np.float32, dj.fit_mixture_from_samples, **arguments)
    assert_optimal(result, make_oracle(arguments, np.float32))
    assert result.weights[1] == 0


@pytest.mark.parametrize("alpha", [1.0, INF])
def test_one_uncovered_sample_gives_an_infinite_value(alpha):
    arguments = make_arguments(alpha)
    arguments["log_sources"][4321] = -INF
    result = call_unconverged(
        np.float32, dj.Status.INFINITE, dj.fit_mixture_from_samples, **arguments
    )
    assert result.value == INF
    assert np.isfinite(result.weights).all()


INVALID_ENTRIES = [
    ("log_sources", np.nan),
    ("log_sources", INF),
    ("log_target", np.nan),
    ("log_target", -INF),
    ("sample_weights", -1),
    ("sample_weights", np.nan),
]


@pytest.mark.parametrize(("name", "entry"), INVALID_ENTRIES)
def test_one_invalid_entry_raises(name, entry):
    arguments = make_arguments(2.0)
    arguments[name].flat[4321] = entry
    with pytest.raises(ValueError, match=name):
        call_in_dtype(np.float32, dj.fit_mixture_from_samples, **arguments)


@pytest.mark.parametrize("other", ["log_target", "sample_weights"])
def test_transposed_array_raises(other):
    arguments = make_arguments(1.0, 30)
    with pytest.raises(ValueError, match=f"log_sources|{other}"):
        dj.fit_mixture_from_samples(arguments["log_sources"].T, **{other: arguments[other]})


def make_arguments_without_target(alpha=1.0):
    return {name: x for name, x in make_arguments(alpha, 30).items() if name != "log_target"}


def test_value_without_log_target_is_the_cross_entropy_at_any_row_offsets():
    arguments = make_arguments_without_target()
    problem = make_oracle(arguments | {"log_target": np.zeros(30)})
    shifts = np.random.default_rng(2).uniform(-2e4, -1e4, 30)
    shifted_arguments = arguments | {"log_sources": arguments["log_sources"] + shifts[:, None]}
    unshifted, shifted = (
        call_in_dtype(np.float64, dj.fit_mixture_from_samples, **a)
        for a in (arguments, shifted_arguments)
    )
    assert_optimal(unshifted, problem)
    assert shifted.converged
    assert shifted.gap <= 1e-8
    np.testing.assert_allclose(shifted.weights, unshifted.weights, atol=1e-7)
    assert shifted.value == pytest.approx(unshifted.value - problem.masses @ shifts, abs=1e-8)


@pytest.mark.parametrize("alpha", [0.5, 2.0, INF])
def test_order_other_than_one_requires_log_target(alpha):
    with pytest.raises(ValueError, match="log_target"):
        call_in_dtype(
            np.float64, dj.fit_mixture_from_samples, **make_arguments_without_target(alpha)
        )


def test_traced_order_without_log_target_is_reported_in_the_status():
    valid = make_arguments_without_target()
    low = valid | {"log_sources": valid["log_sources"] - 1e4}
    with_nan = valid | {"log_sources": replace_entry(valid["log_sources"], (3, 1), np.nan)}
    first, second, *invalid = call_batch(
        dj.fit_mixture_from_samples, [valid, low, make_arguments_without_target(2.0), with_nan]
    )
    assert_optimal(first, make_oracle(valid | {"log_target": np.zeros(30)}, np.float32))
    # The gap is absolute, though float32 cannot represent a value near 1e4 to that accuracy.
    problem = make_oracle(low | {"log_target": np.full(30, -1e4)}, np.float32)
    assert second.converged
    assert problem.compute_value(second.weights) == pytest.approx(
        problem.compute_optimum(), abs=1e-5
    )
    for result in invalid:
        assert_invalid(result)


@jax.jit
@jax.jacrev
def compute_jacobian(arguments):
    result = dj.fit_mixture_from_samples(**arguments, atol=1e-11)
    return jnp.append(result.weights, result.value)


@pytest.mark.parametrize("alpha", [0.5, 1.0, 2.0])
def test_gradient_in_a_zero_sample_weight_is_one_sided(alpha):
    arguments, values = make_arguments(alpha, 30), []
    for weight in (2e-3, 1e-3, 0):
        arguments["sample_weights"][0] = weight
        problem = make_oracle(arguments)
        values.append(np.append(problem.find_minimizer(), problem.compute_optimum()))
    actual = call_in_dtype(np.float64, compute_jacobian, arguments)["sample_weights"][:, 0]
    np.testing.assert_allclose(actual, np.array([-1, 4, -3]) @ values / 2e-3, 1e-3, 1e-4)


@pytest.mark.parametrize("name", ["log_sources", "log_target", "sample_weights"])
@pytest.mark.parametrize("alpha", [0.5, 1.0, 2.0, INF])
def test_gradients_of_value_and_weights_match_finite_differences(alpha, name):
    arguments = make_arguments(alpha, 30)
    arguments["sample_weights"][0], arguments["log_sources"][0] = 0, np.nan
    direction = np.random.default_rng(3).normal(size=arguments[name].shape)
    direction[0] = 0

    def compute_outputs(x):
        problem = make_oracle(arguments | {name: x})
        return np.append(problem.find_minimizer(), problem.compute_optimum())

    expected = oracles.compute_central_difference(
        compute_outputs, arguments[name], direction, step=1e-3
    )
    actual = np.tensordot(
        call_in_dtype(np.float64, compute_jacobian, arguments)[name], direction, direction.ndim
    )
    np.testing.assert_allclose(actual[:-1], expected[:-1], rtol=1e-3, atol=1e-4)
    assert actual[-1] == pytest.approx(expected[-1], rel=1e-3, abs=1e-7)
