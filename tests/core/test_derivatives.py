import jax
import jax.numpy as jnp
import numpy as np
import pytest

from discjax.core.derivatives import forbid_derivative

X = np.array([1.0, 2.0], np.float32)


@jax.jit
def compute_fields(x):
    constant = jax.lax.stop_gradient(3 * x)
    return jnp.sum(x**3), forbid_derivative(constant, x, "constant has no derivative")


def test_other_outputs_keep_their_derivatives_without_a_callback():
    gradient = jax.grad(lambda x: compute_fields(x)[0])
    np.testing.assert_allclose(gradient(X), 3 * X**2)
    np.testing.assert_allclose(jax.jacrev(gradient)(X), np.diag(6 * X))
    np.testing.assert_allclose(jax.jacfwd(gradient)(X), np.diag(6 * X))
    assert "callback" not in jax.jit(gradient).lower(X).as_text()


@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.jit, lambda f: lambda x: jax.vmap(f)(x[None])]
)
def test_reverse_mode_raises(transform):
    with pytest.raises(jax.errors.JaxRuntimeError, match="constant has no derivative"):
        jax.block_until_ready(transform(jax.grad(lambda x: compute_fields(x)[1][0]))(X))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cotangent_of_zero_is_accepted(dtype):
    with jax.enable_x64(dtype == np.float64):
        (gradient,) = jax.vjp(compute_fields, dtype(X))[1]((dtype(1), np.zeros(2, dtype)))
    np.testing.assert_allclose(gradient, 3 * X**2)


def test_forward_mode_gives_infinity():
    with jax.debug_nans(True):
        (_, values), (tangent, forbidden) = jax.jvp(compute_fields, (X,), (np.ones_like(X),))
    np.testing.assert_array_equal(values, 3 * X)
    assert tangent == 15
    assert np.isinf(forbidden).all()
