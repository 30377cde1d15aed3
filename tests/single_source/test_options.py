"""Tolerances, max_steps, init, history and progress."""

import warnings

import jax
import numpy as np
import pytest

import discjax as dj
from tests import problems, sdp
from tests.checks import (
    assert_converged,
    assert_valid_certificate,
    copy_to_host,
    record_lowerings,
    solve_problem,
)
from tests.problems import SMALL_SHAPE, replace_entry

pytestmark = pytest.mark.slow

PROBLEM = problems.make_shifted(0, max_weight_ratio=10)
HISTORY_SIZE = 500

# Giving every option in every call keeps these tests on one compiled program.
OPTIONS = {
    "rtol": 1e-6,
    "atol": 0.0,
    "max_steps": 10_000,
    "init": PROBLEM.reference,
    "history": HISTORY_SIZE,
}


def solve_with_options(problem=PROBLEM, **changes):
    options = OPTIONS | changes
    result = solve_problem(problem, np.float64, **options)
    assert_valid_certificate(problem, result, rtol=options["rtol"], atol=options["atol"])
    return result


def test_looser_tolerances_stop_sooner():
    tight = solve_with_options()
    for loose in [solve_with_options(rtol=0.2), solve_with_options(rtol=0.0, atol=0.5)]:
        assert loose.converged
        assert loose.num_steps < tight.num_steps
    assert tight.converged


def test_unreachable_tolerance_ends_with_a_small_gap():
    result = solve_with_options(rtol=0.0)
    assert result.gap <= 1e-6 * result.value


@pytest.mark.parametrize("max_steps", [0, 1, 2])
def test_max_steps_returns_valid_bounds(max_steps):
    result = solve_with_options(max_steps=max_steps, rtol=1e-12)
    assert result.status == dj.Status.MAX_STEPS
    assert result.num_steps <= max_steps
    assert result.value <= result.initial_value * (1 + 1e-12)
    sdp.assert_bounds_contain_optimum(PROBLEM, result)


def test_warns_only_when_not_converged():
    arguments = PROBLEM.make_arguments(np.float64) | OPTIONS
    with jax.enable_x64(True):
        with pytest.warns(dj.ConvergenceWarning):
            assert not dj.minimize_discrepancy(**arguments | {"max_steps": 1}).converged
        with warnings.catch_warnings():
            warnings.simplefilter("error", dj.ConvergenceWarning)
            assert dj.minimize_discrepancy(**arguments).converged


def test_result_is_no_worse_than_init():
    best = solve_with_options()
    resumed = solve_with_options(init=5 * best.weights, max_steps=1)
    assert resumed.value <= best.value * (1 + 1e-9)


def test_infeasible_init_reaches_the_optimum():
    result = solve_with_options(init=np.eye(SMALL_SHAPE[0])[3])
    assert result.converged
    sdp.assert_bounds_contain_optimum(PROBLEM, result)


def test_init_gives_no_weight_to_a_masked_row():
    problem = problems.make_shifted(0, (25, 30, 5), max_weight_ratio=10).pad_to_shape(
        fill_value=np.nan
    )
    assert solve_with_options(problem, init=np.ones(SMALL_SHAPE[0])).converged


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("init", replace_entry(PROBLEM.reference, 3, np.nan)),
        ("init", replace_entry(PROBLEM.reference, 3, -0.1)),
        ("init", 0 * PROBLEM.reference),
        ("rtol", -1e-3),
        ("rtol", np.nan),
        ("atol", -1e-3),
        ("atol", np.nan),
        ("max_steps", -1),
    ],
)
def test_invalid_options_raise_and_name_the_argument(name, value):
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        solve_with_options(**{name: value})


def test_history_records_valid_bounds_and_is_padded_with_nan():
    result = solve_with_options()
    step, value, lower = result.history.step, result.history.value, result.history.lower_bound
    assert step.shape == value.shape == lower.shape == (HISTORY_SIZE,)
    check_count = np.isfinite(value).sum()
    assert 2 <= check_count < HISTORY_SIZE
    assert np.all(np.isnan([value[check_count:], lower[check_count:]]))
    assert np.all(np.diff(step[:check_count]) > 0)
    assert step[check_count - 1] <= result.num_steps
    optimum, tolerance = sdp.compute_optimum(PROBLEM), sdp.ACCURACY * sdp.compute_scale(PROBLEM)
    assert np.all(lower[:check_count] <= optimum + tolerance)
    assert np.all(value[:check_count] >= optimum - tolerance)
    assert value[check_count - 1] == pytest.approx(result.value, abs=tolerance)


def test_new_data_and_numbers_do_not_recompile():
    solve_with_options()
    other = problems.make_weighted(1, (33, 21, 4), max_weight_ratio=3).pad_to_shape()
    with record_lowerings() as events:
        result = solve_with_options(
            other, rtol=1e-2, atol=1e-4, max_steps=5000, init=other.reference
        )
        assert events == []
        jax.jit(lambda x: x + 1)(0.0)
        assert len(events) == 1, "the listener must detect a new program"
    assert result.converged


def test_progress_is_shown_only_on_request(capfd):
    problem = problems.make_shifted(0)
    solve_problem(problem)
    capfd.readouterr()  # XLA may log while it compiles or loads a program.
    solve_problem(problem)
    jax.effects_barrier()
    assert "".join(capfd.readouterr()) == ""

    # A history shorter than the run shares this program, and must not change the result either.
    result = dj.minimize_discrepancy(**problem.make_arguments(np.float32), progress=True, history=2)
    jax.effects_barrier()
    assert "".join(capfd.readouterr()).strip()
    assert_converged(problem, copy_to_host(result))
    assert result.history.value.shape == (2,)
    assert np.all(np.isfinite(result.history.value))
