"""The 0-1 loss in one dimension, against every interval and against a linear program."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog

import discjax as dj


def enumerate_intervals(source, target):
    """Compute the masks of the source points and of the target points in each interval."""
    ends = np.unique(np.concatenate([source, target]))
    low, high = (ends[index][:, None] for index in np.triu_indices(len(ends)))
    return [(low <= x) & (x <= high) for x in (source, target)]


def compute_by_enumeration(source, target, weights, target_weights):
    in_source, in_target = enumerate_intervals(source, target)
    masses = in_source @ weights / weights.sum(), in_target @ target_weights / target_weights.sum()
    return np.abs(masses[0] - masses[1]).max()


def minimize_by_linear_program(source, target, target_weights):
    in_source, in_target = enumerate_intervals(source, target)
    mass = in_target @ target_weights / target_weights.sum()
    signed = np.concatenate([1.0 * in_source, -1.0 * in_source])
    cost = np.append(np.zeros(len(source)), 1)
    inequalities = np.column_stack([signed, -np.ones(len(signed))])
    return linprog(cost, inequalities, np.concatenate([mass, -mass]), [1 - cost], [1]).fun


def minimize_case(source, target, weights, target_weights):
    return dj.minimize_threshold_discrepancy(
        source, target, source_weights=weights, target_weights=target_weights
    )


def evaluate_case(source, target, weights, target_weights):
    return dj.threshold_discrepancy(source, target, weights, target_weights=target_weights)


@jax.jit
@jax.vmap
def evaluate_and_minimize(*case):
    return evaluate_case(*case), minimize_case(*case)


@pytest.fixture(scope="module")
def padded_cases():
    """Draw cases, half with ties, padded with NaN, infinities and finite numbers."""
    rng = np.random.default_rng(0)
    points, weights = rng.normal(size=(2, 80, 9)) * 2, rng.uniform(0.1, 3, (2, 80, 9))
    points[:, :40] = points[:, :40].round()
    padding = rng.uniform(size=weights.shape) < rng.uniform(0, 0.9, (2, 80, 1))
    padding[..., 4] = False
    points[padding] = rng.choice([np.nan, np.inf, -np.inf, 0, 0.5], padding.sum())
    weights[padding] = 0
    return np.float32([*points, *weights])


def test_exact_with_ties_and_padding_under_jit_and_vmap(padded_cases):
    values, results = jax.device_get(evaluate_and_minimize(*padded_cases))
    assert results.converged.all()
    assert (results.weights >= 0).all()
    assert (results.weights[padded_cases[2] == 0] == 0).all()
    assert_allclose(results.weights.sum(axis=1), 1, atol=1e-6)
    assert_allclose(results.initial_value, values, atol=1e-6)
    assert_allclose(results.gap, 0, atol=1e-6)
    for index, (source, target, u, v) in enumerate(np.float64(padded_cases).swapaxes(0, 1)):
        weights = results.weights[index][u > 0]
        source, target, u, v = source[u > 0], target[v > 0], u[u > 0], v[v > 0]
        optimum = minimize_by_linear_program(source, target, v)
        assert_allclose(values[index], compute_by_enumeration(source, target, u, v), atol=1e-6)
        assert_allclose(results.value[index], optimum, atol=1e-6)
        assert_allclose(compute_by_enumeration(source, target, weights, v), optimum, atol=1e-6)


def test_tied_points_divide_mass_in_proportion_to_their_weights():
    case = [-0.0, 0, 1], [0, 0, 1], [1, 2, 5], [1, 2, 1]
    result = minimize_case(*np.pad(np.float32(case), ((0, 0), (0, 6))))
    assert_allclose(result.weights[:3], [0.25, 0.5, 0.25], rtol=1e-6)
    assert_allclose(result.effective_size, 8 / 3, rtol=1e-6)
    assert result.lower_bound == 0


def test_long_sums_are_accurate():
    source, target = np.arange(300_000) % 2, (np.arange(300_000) % 3).clip(0, 1)
    result = dj.minimize_threshold_discrepancy(source[:, None], target[:, None])
    assert_allclose([result.initial_value, result.value], [1 / 6, 0], atol=2e-6)


def test_gradient_in_the_weights():
    def compute_value(weights):
        return dj.threshold_discrepancy([0.0, 3.0, 1.5], [0.0, 1.0, 2.0, 3.0], weights)

    # The interval [1, 2] attains the maximum: 1/2 - z_3 / sum(z).
    assert_allclose(jax.grad(compute_value)(np.float32([1, 1, 0])), [0, 0, -0.5], atol=1e-6)


@pytest.mark.parametrize(
    ("argument", "value", "message"),
    [
        (0, np.nan, "source holds NaN"),
        (1, np.inf, "target holds NaN"),
        (2, -1, "source_weights must be"),
        (3, np.nan, "target_weights must be"),
    ],
)
def test_invalid_value_invalidates_only_its_batch_element(padded_cases, argument, value, message):
    batch = padded_cases.copy()
    batch[argument, 0, 4] = value
    values, result = jax.device_get(evaluate_and_minimize(*batch))
    assert result.status[:2].tolist() == [dj.Status.INVALID_INPUT, dj.Status.CONVERGED]
    assert np.isnan(result.weights[:2]).all(axis=1).tolist() == [True, False]
    assert np.isnan(values[:2]).tolist() == [True, False]
    with pytest.raises(ValueError, match=message):
        minimize_case(*batch[:, 0])


@pytest.mark.parametrize("source", [np.ones((3, 2)), np.ones((1, 3)), [], 1.0])
def test_wrong_shapes_raise(source):
    with pytest.raises(ValueError, match="source must have a non-empty shape"):
        dj.threshold_discrepancy(source, [1.0])


def test_float64_separates_close_points():
    with jax.enable_x64(True):
        assert dj.threshold_discrepancy([1.0], [1 + 1e-12]) == 1
