"""Custom derivative rules: for solutions, at singular points, and where none exists."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from discjax.core.linalg import (
    SquareMatrix,
    compose_from_spectrum,
    eigh,
    matvec,
)

# Maps the product with the Lagrangian's Hessian, and a right-hand side, to the solution.
type LinearSolver = Callable[[Callable[[Array], Array], Array], Array]


def forbid_derivative[Tree](outputs: Tree, inputs: Any, message: str) -> Tree:
    """Return `outputs`, and make their derivative in `inputs` an error instead of a silent 0.

    Reverse mode raises `message` at run time, if a cotangent that is not 0 reaches `outputs`.
    Forward mode computes the tangents of used and unused outputs alike, so there they are infinite:
    NaN would trip `jax.debug_nans` in a program that never reads them.
    """
    inputs = [x for x in jax.tree.leaves(inputs) if _is_float(x)]
    return jax.tree.map(lambda x: _forbid_leaf(message, x, inputs) if _is_float(x) else x, outputs)


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jnp.floating)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _forbid_leaf(message: str, output: Array, inputs: list[Array]) -> Array:
    return output


@partial(_forbid_leaf.defjvp, symbolic_zeros=True)
def _differentiate_forbidden_leaf(
    message: str, primals: tuple[Any, Any], tangents: Any
) -> tuple[Array, Array]:
    output = _forbid_leaf(message, *primals)
    sums = [jnp.sum(x) for x in jax.tree.leaves(tangents) if not isinstance(x, SymbolicZero)]

    def raise_if_used(is_used: np.ndarray) -> np.ndarray:
        if np.any(is_used):
            raise NotImplementedError(message)
        return is_used

    def transpose_solve(_: object, cotangent: Array) -> Array:
        is_used = jnp.any(cotangent != 0)
        is_used = jax.pure_callback(raise_if_used, is_used, is_used, vmap_method="expand_dims")
        return cotangent * is_used.astype(cotangent.dtype)

    # A linear solve is the one public operation that takes a transpose rule and supports vmap.
    dependency = jnp.zeros_like(output) + sum(x.astype(output.dtype) for x in sums)
    return output, lax.custom_linear_solve(
        lambda x: x, dependency, lambda _, x: jnp.full_like(x, jnp.inf), transpose_solve
    )


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def attach_implicit_derivatives(
    lagrangian: Callable[[Any, Array], Array],
    make_solver: Callable[[Any, Array], LinearSolver],
    parameters: Any,
    point: Array,
    value: Array,
) -> tuple[Array, Array]:
    """Differentiate a stationary `point` and its `value` by the implicit function theorem."""
    return point, value


@attach_implicit_derivatives.defjvp
def _differentiate_stationary_point(
    lagrangian: Callable[[Any, Array], Array],
    make_solver: Callable[[Any, Array], LinearSolver],
    primals: tuple[Any, Array, Array],
    tangents: tuple[Any, Array, Array],
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    # The recursion makes the point move in a higher derivative.
    point, value = attach_implicit_derivatives(lagrangian, make_solver, *primals)
    parameters, gradient = primals[0], jax.grad(lagrangian, 1)
    _, value_tangent = jax.jvp(lambda x: lagrangian(x, point), (parameters,), tangents[:1])
    _, gradient_tangent = jax.jvp(lambda x: gradient(x, point), (parameters,), tangents[:1])
    _, hessian = jax.linearize(partial(gradient, parameters), point)
    solve = make_solver(*lax.stop_gradient((parameters, point)))
    point_tangent = lax.custom_linear_solve(hessian, -gradient_tangent, solve, symmetric=True)
    return (point, value), (point_tangent, value_tangent)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def attach_surrogate[Tree](surrogate: Callable[..., Tree], outputs: Tree, *inputs: Any) -> Tree:
    """Return `outputs` with the derivatives of ``surrogate(*inputs)``, which is traced lazily."""
    return outputs


@attach_surrogate.defjvp
def _differentiate_surrogate(
    surrogate: Callable[..., Any], primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Any, Any]:
    return attach_surrogate(surrogate, *primals), jax.jvp(surrogate, primals[1:], tangents[1:])[1]


def make_singular_term(x: Array, gradients: Array) -> Array:
    """Make zeros whose derivatives in `x` are `gradients`, each 0 or infinite.

    A large finite number replaces infinity, which the chain rule would turn into NaN wherever a
    softmax or a mask holds that entry at 0.
    """
    limit = jnp.finfo(x.dtype).max ** 0.25
    gradients = jnp.clip(lax.stop_gradient(gradients).astype(x.dtype), -limit, limit)
    singular = jnp.where(gradients == 0, 0, x)
    return gradients * (singular - lax.stop_gradient(singular))


def make_pseudoinverse_solver(matrix: SquareMatrix) -> LinearSolver:
    """Make a solver that returns the minimum-norm solution for a symmetric `matrix`."""
    values, vectors = eigh(jnp.nan_to_num(matrix))
    threshold = 4 * len(values) ** 0.5 * jnp.finfo(values.dtype).eps * jnp.max(jnp.abs(values))
    inverse = compose_from_spectrum(jnp.where(jnp.abs(values) > threshold, 1 / values, 0), vectors)
    return lambda _, right: matvec(inverse, right)


@jax.custom_jvp
def attach_gradient(value: Array, surrogate: Array) -> Array:
    """Return `value` with the derivatives of `surrogate`, whose own value is never used."""
    return value


attach_gradient.defjvps(None, lambda tangent, *_: tangent)


def mark_infinite_gradient(condition: Array, *arguments: Array) -> Array:
    """Make zeros whose gradient in each argument of 0 is infinite where `condition` holds.

    It takes a bound's own arguments: the chain rule would multiply the infinity by 0.
    """
    terms = (make_singular_term(x, jnp.where(condition & (x == 0), jnp.inf, 0)) for x in arguments)
    return jnp.stack([x if condition.ndim else jnp.sum(x) for x in terms]).sum(axis=0)
