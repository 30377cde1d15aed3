"""Second derivatives against differences of first ones and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import discjax as dj
from tests.checks import use_precision
from tests.grid.multi_source_cases import BOUNDS, MULTI_SOURCE
from tests.grid.test_grid import call_traced, make_directions, project_outputs

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("alpha", [1.0, 2.0])
def test_second_derivative_of_mixture_value_matches_finite_differences(alpha):
    def compute_value(t, alpha):
        target = jnp.array([0.3, 0.6, 0.1]).at[0].add(t)
        return dj.fit_mixture(target, [[0.1, 0.3], [0.8, 0.1], [0.1, 0.6]], alpha, atol=1e-12).value

    with use_precision(np.float64):
        compute_gradient = jax.grad(compute_value)
        difference = (compute_gradient(1e-4, alpha) - compute_gradient(-1e-4, alpha)) / 2e-4
        np.testing.assert_allclose(jax.jacfwd(compute_gradient)(0.0, alpha), difference, rtol=1e-4)


IMPLICIT_CASE_NAMES = {
    "fit_robust_mixture",
    "bounds.label_discrepancy",
    "bounds.tightest_order alpha",
}


@pytest.mark.parametrize(
    "case", [x for x in MULTI_SOURCE + BOUNDS if str(x) in IMPLICIT_CASE_NAMES], ids=str
)
def test_hessian_products_match_differences_of_gradients(case):
    @jax.jit
    def compute_gradient_and_product(point, direction):
        gradient = jax.grad(lambda point: project_outputs(call_traced(case, point, 1e-11)))
        return [ravel_pytree(x)[0] for x in jax.jvp(gradient, (point,), (direction,))]

    for point in case.points:
        direction, step = make_directions(case, point), 1e-3
        with use_precision(np.float64):
            results = np.array(
                [
                    compute_gradient_and_product(
                        {key: x + offset * direction[key] for key, x in point.items()}, direction
                    )
                    for offset in (0, step, 2 * step)
                ]
            )
        expected = np.array([-3, 4, -1]) @ results[:, 0] / (2 * step)
        np.testing.assert_allclose(
            results[0, 1], expected, atol=1e-3 * np.abs(expected).max(), equal_nan=False
        )


def test_gaussian_hessian_matches_the_closed_form():
    zero, identity = np.zeros(2, np.float32), np.eye(2, dtype=np.float32)

    def compute_divergence(mean, scale):
        return dj.gaussian_renyi_divergence(mean, scale * identity, zero, identity, 2)

    np.testing.assert_allclose(jax.hessian(compute_divergence)(zero, 1.0), 2 * identity, atol=1e-6)
    # In two dimensions the divergence is -log(s) - log(2 - s).
    np.testing.assert_allclose(
        jax.hessian(compute_divergence, 1)(zero, 0.8), 1 / 0.8**2 + 1 / 1.2**2, rtol=1e-5
    )


@pytest.mark.parametrize("alpha", [0.3, 1, 3])
@pytest.mark.parametrize("mask", [-1e30, np.finfo(np.float32).min])
def test_very_negative_logit_has_the_gradient_of_minus_infinity(alpha, mask):
    def sum_measures(p, q):
        return dj.renyi_divergence(p, q, alpha, log_space=True) + dj.renyi_entropy(
            p, alpha, log_space=True
        )

    q = np.float32([0, 0.5, 1])
    masked, absent = (
        jax.grad(sum_measures, (0, 1))(np.float32([0, 1, x]), q) for x in (mask, -np.inf)
    )
    np.testing.assert_allclose(masked, absent, atol=1e-6)
