"""What a restart in float64 returns, and what a traced call does instead."""

import jax
import numpy as np
import pandas as pd
import pytest

import discjax as dj

GRID = np.linspace(-15, 15, 3001)
P, Q = np.exp(-(GRID**2) / 2), np.exp(-((GRID - 1) ** 2) / 2)


def test_a_number_in_the_range_of_float32_is_a_jax_array():
    divergence = dj.renyi_divergence(P, Q, 1)
    assert isinstance(divergence, jax.Array)
    assert divergence.dtype == np.float32
    assert divergence == pytest.approx(0.5, rel=1e-5)


def test_a_traced_call_warns_of_a_constant_that_it_rounds():
    with pytest.warns(RuntimeWarning, match="underflows float32"):
        jax.eval_shape(lambda alpha: dj.renyi_divergence(P, Q, alpha), 1.0)


@pytest.mark.filterwarnings("ignore:an argument underflows")
def test_a_tracer_inside_a_callable_keeps_the_program_in_float32():
    def compute_bound(loss):
        def evaluate(alpha):
            divergence = dj.renyi_divergence([1, 1e-50], [1, 1e-50], alpha)
            return dj.bounds.target_loss(loss, divergence + 0.1 * alpha, alpha, max_loss=1)

        return dj.bounds.tightest_order(evaluate).value

    orders = np.linspace(1.01, 50, 100_000)
    expected = np.min((0.01 * np.exp(0.1 * orders)) ** (1 - 1 / orders))
    assert jax.jit(compute_bound)(0.01) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("levels", [[0.0, 1.0], [0, 1], [False, True]], ids=str)
def test_counts_of_zeros_and_ones_are_aligned_by_label(levels):
    p, q = (pd.Series(np.repeat(levels, counts)).value_counts() for counts in ([3, 1], [1, 3]))
    assert dj.renyi_divergence(p, q, 1) == pytest.approx(0.5 * np.log(3), rel=1e-4)


def test_an_object_array_of_times_raises():
    with pytest.raises(TypeError, match="times"):
        dj.second_moment(np.array([[np.datetime64(1, "ns"), 1.0]], object))
