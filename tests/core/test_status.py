"""The status codes, and the warning or error that each one causes in a real solve."""

import warnings

import jax
import numpy as np
import pytest

import discjax as dj
from tests import problems

ARGUMENTS = problems.make_weighted(0).make_arguments(np.float32)
# These solves share one program, which is the cheapest to compile.
OPTIONS = {"solver": dj.solvers.Frobenius()}


def test_integer_codes_are_stable():
    # Results and pickles store the integers.
    assert {status.name: int(status) for status in dj.Status} == {
        "CONVERGED": 0,
        "MAX_STEPS": 1,
        "STALLED": 2,
        "INVALID_INPUT": 3,
        "INFINITE": 4,
    }


def test_converged_solve_does_not_warn():
    arguments = problems.make_zero_optimum(0).make_arguments(np.float32)
    with warnings.catch_warnings(action="error", category=dj.ConvergenceWarning):
        result = dj.minimize_discrepancy(**arguments, **OPTIONS)
    assert int(result.status) == 0
    assert result.num_steps > 0


def test_max_steps_warns_at_the_callers_line():
    message = "minimize_discrepancy did not converge: MAX_STEPS after 2 steps.*max_steps"
    with pytest.warns(dj.ConvergenceWarning, match=message) as records:
        result = dj.minimize_discrepancy(**ARGUMENTS, **OPTIONS, max_steps=2)
    assert int(result.status) == 1
    assert [x.filename for x in records if x.category is dj.ConvergenceWarning] == [__file__]


def test_stalled_solve_warns_with_the_solvers_advice():
    with pytest.warns(dj.ConvergenceWarning, match=r"STALLED after \d+ steps.*Frobenius\(\)"):
        result = dj.minimize_discrepancy(**ARGUMENTS, **OPTIONS)
    assert int(result.status) == 2


def test_invalid_input_raises_unless_traced():
    source, target = np.float32([0, np.nan]), np.float32([1, 2])
    with pytest.raises(ValueError, match=r"^source .* NaN or infinity"):
        dj.minimize_threshold_discrepancy(source, target)
    result = jax.jit(dj.minimize_threshold_discrepancy)(source, target)
    assert int(result.status) == 3
    assert np.isnan(result.weights).all()


@pytest.mark.slow
def test_infinite_divergence_warns():
    with pytest.warns(dj.ConvergenceWarning, match="INFINITE"):
        result = dj.fit_mixture([0.5, 0.25, 0.25], [[0.5, 0.25], [0.5, 0.75], [0, 0]], 2)
    assert int(result.status) == 4
