"""Limits, invalid values, shapes, dtypes and transformations."""

import inspect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from discjax import bounds
from tests.bounds.oracles import INF, compute_divergence, evaluate_lemma_1

pytestmark = pytest.mark.slow

NAN = np.nan

# By argument: a typical value, then extreme values, then invalid values.
LOSSES = [0.02, 0.05], [[0, 0], [0, 1e30]], [[-0.1, 0.1], [NAN, 0.1], [INF, 0.1]]
DIVERGENCE = 0.3, [0, 1e4, INF], [-0.1, NAN]
DIVERGENCES = [0.1, 0.2], [[0, INF]], [[-0.1, 0.1], [0.1, NAN]]
NON_NEGATIVE = 0.02, [0], [-0.1, NAN, INF]
POSITIVE = 1.5, [1e4], [0, NAN, INF]
COUNT = 9e3, [1, 1e12], [0, NAN]
MASSES = [0.2, 0.9], [[0, 1]], [[0, 0], [-1, 2], [NAN, 1], [INF, 1]]
ARGUMENT_VALUES = {
    "source_loss": (0.02, [0, 1e-20, 1], [-0.1, NAN]),
    "source_losses": LOSSES,
    "losses": LOSSES,
    "label_losses": LOSSES,
    "divergence": DIVERGENCE,
    "first": DIVERGENCE,
    "second": DIVERGENCE,
    "slack": (0.01, [0], [-0.1, NAN]),
    "divergences": DIVERGENCES,
    "true_to_approximate": DIVERGENCES,
    "approximate_to_true": DIVERGENCES,
    "alpha": (2.5, [1 + 1e-6, 5000, INF], [-1, NAN]),
    "max_loss": (2, [INF], [-1, NAN]),
    "weights": MASSES,
    "target": MASSES,
    "source": MASSES,
    "sources": (
        [[0.2, 0.6], [0.7, 0.5]],
        [[[0, 0], [1, 1]]],
        [[[0, 1], [0, 1]], [[-1, 1], [2, 1]]],
    ),
    "log_target": ([-1, -2], [[-1e4, 0]], [[NAN, 0], [-INF, 0]]),
    "log_sources": ([[-1, -2], [-3, -4]], [[[-INF, -INF], [0, -INF]]], [[[INF, 0], [0, 0]]]),
    "errors": ([1, 0], [[0, 0], [1, 1]], [[0.5, 0]]),
    "largest_shares": ([0.5, 0.9], [], [[0.5, 1.1]]),
    "rho": (1.5, [INF], [0, NAN]),
    "r": (1.5, [1, 5000, INF], [0, NAN]),
    "holder": (3, [1, INF], [0.5, NAN]),
    "beta": (1.5, [], [0, INF]),
    "power": (1.5, [1, 500], [0.5, INF]),
    "discrepancy": (0.01, [0, 1e10], [-0.1, NAN, INF]),
    "diagonal": LOSSES,
    "radius": POSITIVE,
    "regularization": (1.5, [1e-8], [0, NAN, INF]),
    "source_size": COUNT,
    "target_size": COUNT,
    "failure_probability": (0.05, [1e-30], [0, 1.5, NAN]),
    "source_complexity": NON_NEGATIVE,
    "target_complexity": NON_NEGATIVE,
    "best_target_loss": NON_NEGATIVE,
    "best_disagreement": NON_NEGATIVE,
    "label_difference": NON_NEGATIVE,
    "label_discrepancy": NON_NEGATIVE,
    "lipschitz": NON_NEGATIVE,
    "feature_norm": NON_NEGATIVE,
}
NON_VECTORIZED_NAMES = ["TightestOrder", "tightest_order", "label_discrepancy"]
VECTORIZED_NAMES = [name for name in bounds.__all__ if name not in NON_VECTORIZED_NAMES]


def compute_values_and_gradients(function, *batches, has_aux=False):
    mapped = jax.vmap(jax.value_and_grad(function, has_aux=has_aux))
    compiler_options = {"xla_backend_optimization_level": 0}  # compilation dominates the time
    return jax.device_get(jax.jit(mapped, compiler_options=compiler_options)(*batches))


@pytest.mark.parametrize("name", VECTORIZED_NAMES)
def test_gradients_and_extreme_and_invalid_values_under_jit_and_vmap(name):
    function = getattr(bounds, name)
    names = [key for key in inspect.signature(function).parameters if key in ARGUMENT_VALUES]
    static = {"num_sources": 2} if name == "uniform_mixture_divergence" else {}
    if name == "discrepancy_deviation":
        names.remove("radius")  # it requires power=2
    typical = {key: np.array(ARGUMENT_VALUES[key][0], float) for key in names}
    differentiable = [key for key in names if key != "errors"]
    steps = {
        key: np.cumsum(typical[key]).reshape(typical[key].shape) * 3e-3 for key in differentiable
    }
    steps = {
        key: step * np.arange(1, step.size + 1).reshape(step.shape) for key, step in steps.items()
    }
    perturbed = [
        typical | {key: typical[key] + sign * steps[key]}
        for key in differentiable
        for sign in [1, -1]
    ]
    invalid = [typical | {key: value} for key in names for value in ARGUMENT_VALUES[key][2]]
    choices = [[typical[key], *ARGUMENT_VALUES[key][1]] for key in names]
    extreme = [dict(zip(names, values, strict=True)) for values in itertools.product(*choices)]
    cases = perturbed + invalid + extreme

    def compute_first_output(arguments):
        return jnp.ravel(jax.tree.leaves(function(**arguments, **static))[-1])[0]

    batch = {key: np.array([case[key] for case in cases], np.float32) for key in names}
    values, gradients = compute_values_and_gradients(compute_first_output, batch)
    extreme_start = len(perturbed + invalid)  # the typical case is the first of the extreme ones

    assert values.dtype == np.float32
    assert np.isnan(values[len(perturbed) : extreme_start]).all()
    assert np.all(values[extreme_start:] >= 0)
    assert np.all(
        values[extreme_start:] <= batch.get("max_loss", np.full(len(cases), INF))[extreme_start:]
    )
    for index, key in enumerate(differentiable):
        assert not np.isnan(gradients[key][extreme_start:]).any(), key
        central_difference = (values[2 * index] - values[2 * index + 1]) / 2
        assert_allclose(
            np.sum(gradients[key][extreme_start] * steps[key]),
            central_difference,
            1e-2,
            3e-7,
            err_msg=key,
        )


def test_limits_of_lemma_1():
    loss, divergence, alpha, max_loss, expected = np.transpose(
        [
            (0, INF, 2, 3, 3),
            (0, INF, INF, 3, 3),
            (0, 1e4, 2, 3, 0),
            (0, 1, 2, INF, 0),
            (0.1, 1, 2, INF, INF),
            (0.1, 1, INF, INF, 0.1 * np.e),
            (1e-30, 100, INF, INF, 1e-30 * np.exp(100)),
            (1e-30, 100, 2, 1e30, np.exp(50)),
            (5, 0, 2, 3, 3),
            (0, 0, 2, 0, 0),
            (0.04, -1e-7, 2, 1, 0.2),
            (0.1, 1, 1, 1, NAN),
            (0.1, 1, 0.5, 1, NAN),
        ]
    )
    assert_allclose(
        bounds.target_loss(loss, divergence, alpha, max_loss=max_loss), expected, rtol=2e-5
    )


def test_target_outside_the_sources_support_gives_max_loss_at_zero_source_loss():
    assert bounds.smallest_rho([1, 1], [[1, 1], [0, 0]], 2) == INF
    assert bounds.r_norm_loss([0, 0], INF, 2) == INF
    assert bounds.any_hypothesis_loss([0, 0], INF, 2, max_loss=3) == 3
    assert bounds.target_loss_from_pointwise([0, 0], INF, 2, max_loss=3) == 3


def test_large_pointwise_losses_do_not_overflow():
    assert_allclose(bounds.target_loss_from_pointwise([1e30, 1e30], 0, 1.001), 1e30, rtol=2e-5)


def test_worst_case_distribution_at_source_loss_0_and_1():
    errors = [[0, 0, 0], [1, 1, 0], [0, 0, 1], [0, 0, 1]]
    actual = bounds.worst_case_distribution([1, 3, 0], errors, [INF, 1, 1, INF], 2, exact=False)
    assert_allclose(actual, [[0.25, 0.75, 0]] * 3 + [[0, 0, 1]], rtol=1e-6)


def test_worst_case_matches_the_closed_form_at_order_2_in_float64():
    eps, divergence = (
        np.array([1e-200, 1e-9, 0.01, 0.9])[:, None],
        np.array([0, 1e-12, 0.05, 3, 800]),
    )
    with np.errstate(over="ignore"):
        expected = np.minimum(eps + np.sqrt(np.expm1(divergence) * eps * (1 - eps)), 1)
    with jax.enable_x64(True):
        assert_allclose(bounds.worst_case_loss(eps, divergence, 2), expected, rtol=1e-12)


def test_worst_case_stays_exact_where_lemma_1_rounds_to_1():
    assert_allclose(bounds.worst_case_loss(0.9999, 1e-20, 1.0001), 0.9999, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_result_has_the_dtype_of_the_losses(dtype):
    def compute_bound(alpha, max_loss=1.0):
        return bounds.known_target_loss(np.ones(2, dtype), 0.1, alpha, max_loss=max_loss)

    with jax.enable_x64(True):
        assert jax.eval_shape(compute_bound, np.float64(2), 1.0).dtype == dtype
        best = jax.eval_shape(lambda: bounds.tightest_order(compute_bound))
        assert best.alpha.dtype == best.value.dtype == dtype


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bounds.r_norm_loss(0.1, 1, 2), "source_losses must have"),
        (lambda: bounds.mixture_divergence([]), "non-empty"),
        (lambda: bounds.mixture_target_loss([1, 2], weights=[1]), "k differs"),
        (lambda: bounds.smallest_rho(np.ones(5), np.ones((2, 5)), 2), "n differs"),
        (lambda: bounds.target_loss([1, 2], [1, 2, 3], 2, max_loss=1), "do not broadcast"),
        (lambda: bounds.uniform_mixture_divergence(1, 2, num_sources=0), "at least 1"),
        (lambda: bounds.tightest_order(lambda alpha: jnp.ones(2)), "single number"),
    ],
)
def test_wrong_shapes_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_tightest_order_and_its_gradient_between_normals():
    def find_order(loss, distance):
        best = bounds.tightest_order(
            lambda alpha: bounds.target_loss(loss, alpha * distance**2 / 2, alpha, max_loss=1)
        )
        return best.value, best.alpha

    loss, distance = np.float32([0.01, 1e-8, 0.5, -1]), np.float32([1, 0.05, 1.1, 1])
    (value, alpha), gradient = compute_values_and_gradients(
        find_order, loss, distance, has_aux=True
    )
    assert np.isnan([value[-1], alpha[-1]]).all()
    loss, distance = loss[:-1], distance[:-1]
    best = np.sqrt(-2 * np.log(loss)) / distance
    expected = evaluate_lemma_1(loss, best * distance**2 / 2, best, 1)
    assert_allclose(alpha[:-1], best, rtol=1e-2)
    assert_allclose(value[:-1], expected, rtol=1e-5)
    assert_allclose(gradient[:-1], (1 - 1 / best) * expected / loss, rtol=1e-2)


def test_infinity_can_be_the_tightest_order():
    divergence = float(compute_divergence(np.array([0.5, 0.5]), np.array([0.4, 0.6]), INF))
    best = bounds.tightest_order(
        lambda alpha: bounds.target_loss(0.01, divergence, alpha, max_loss=1)
    )
    assert best.alpha == INF
    assert_allclose(best.value, 0.0125, rtol=1e-6)


MAX_GRADIENT = float(np.finfo(np.float32).max) ** 0.25  # reported for an infinite derivative


@pytest.mark.parametrize(
    ("bound", "expected"),
    [
        (lambda x: bounds.target_loss(x, 1.0, 2, max_loss=1), MAX_GRADIENT),
        (lambda x: bounds.target_loss(x, 1.0, INF, max_loss=1), np.e),
        (lambda x: bounds.kernel_rademacher([x, 0], radius=1), MAX_GRADIENT),
        (lambda x: bounds.target_loss_from_pointwise([2, 1], 0, 2, weights=[x, 1]), 1.5),
        (lambda x: bounds.smallest_rho([1, 1], [[x, 1], [1, 1]], 1), -2),
        (lambda x: bounds.label_discrepancy([[1.1]], [0.3], [[2.3]], [0.7 + x], radius=1), 0),
    ],
)
def test_one_sided_gradients_at_zero(bound, expected):
    assert jax.jit(jax.grad(bound))(0.0) == pytest.approx(expected, rel=1e-5)


def test_tightest_order_differentiates_at_a_nonsmooth_minimum():
    def find_order(crossing, factor):
        """The two branches cross at an order of 2 * crossing."""
        return jnp.stack(
            bounds.tightest_order(
                lambda a: jnp.maximum(crossing**2 / a, a / factor.astype(a.dtype))
            )
        )

    assert_allclose(jax.jacrev(jax.jit(find_order))(1.5, 4), [2, 0.5], rtol=2e-2)
