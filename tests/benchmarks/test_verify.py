"""The verifier accepts only values and bounds that it recomputes."""

import numpy as np
import pytest

from benchmarks.problems.verify import AccuracyTarget, SolutionVerifier

# Sources 1 and 2 against a target of 3: the optimal weights are (0, 1), with value 9 - 4.
VERIFIER = SolutionVerifier(np.array([[1.0], [2.0]]), np.array([[3.0]]))
TARGET = AccuracyTarget(reference=5.0, rtol=1e-3, atol=VERIFIER.compute_default_atol("float32"))


@pytest.mark.parametrize("weights", [[0, 1], [0, 7], [-0.5, 1.5], [1e-4, 1]])
def test_optimal_weights_are_accepted_after_clipping_and_normalization(weights):
    assert TARGET.is_met_by(VERIFIER.compute_value(weights))


@pytest.mark.parametrize("weights", [[1, 1], [0.01, 1], [0, 0], [-1, -1], [np.nan, 1], [0, np.inf]])
def test_suboptimal_and_invalid_weights_are_rejected(weights):
    assert not TARGET.is_met_by(VERIFIER.compute_value(weights))


def test_negative_weights_cannot_give_value_below_optimum():
    assert VERIFIER.compute_value([-5 / 3, 8 / 3]) == pytest.approx(5)


def test_lower_bound_is_invariant_to_witness_scale():
    assert VERIFIER.compute_lower_bound([100.0], [[3.0]]) == pytest.approx(5)


@pytest.mark.parametrize("values", [[0.0], [np.nan], [-1.0]])
def test_zero_nan_or_negated_witness_gives_zero_bound(values):
    assert VERIFIER.compute_lower_bound(values, [[1.0]]) == 0
