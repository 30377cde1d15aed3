"""The smoothing G_p of half the squared spectral norm, and the derivatives of both norms.

Reference: Nesterov, "Smoothing technique and its applications in semidefinite optimization", 2007.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from discjax.core.devices import jit_with_sharding
from discjax.core.linalg import (
    BoolScalar,
    Scalar,
    SquareMatrix,
    Vector,
    all_finite,
    compose_from_spectrum,
    compute_safe_sqrt,
    compute_spectral_norm,
    divide_or_zero,
    eigh,
    inner,
    mask_with_nan,
    matmul,
    symmetrize,
)
from discjax.core.precision import check_range, preserve_precision
from discjax.core.validation import ArrayLike, order_by_names, validate_float_arrays, validate_shape

_SPECTRAL_ORDER = 2.0**20  # the p that approximates the spectral norm


@preserve_precision
def trace_power(matrix: ArrayLike, p: ArrayLike) -> Array:
    """Compute ``G_p(M) = tr(M^2p)^(1/p) / 2``, between ``||M||^2 / 2`` and ``d^(1/p)`` times that.

    No power overflows, and the gradient is correct at M = 0 and at repeated eigenvalues.

    Parameters
    ----------
    matrix : array, shape (d, d)
        Its symmetric part is used.
    p : number
        At least 1. It may be fractional and traced.

    Returns
    -------
    array, shape ()
        NaN if the matrix is not finite or p is not a finite number of at least 1.

    Examples
    --------
    >>> import discjax as dj
    >>> round(float(dj.trace_power([[3.0, 0.0], [0.0, -1.0]], 1024)), 4)
    4.5
    """
    (matrix,) = validate_float_arrays(matrix=order_by_names("matrix", matrix))
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.size == 0:
        raise ValueError(f"matrix must be square and not empty, but its shape is {matrix.shape}")
    p = validate_shape("p", p, (), matrix.dtype)
    return check_range(_compute_checked_trace_power(matrix, p), matrix)


@jit_with_sharding()
def _compute_checked_trace_power(matrix: SquareMatrix, p: Scalar) -> Scalar:
    is_valid = all_finite(matrix) & is_valid_order(p)
    return mask_with_nan(is_valid, _compute_trace_power(symmetrize(matrix), p))


def is_valid_order(p: Scalar) -> BoolScalar:
    """Test whether G_p is defined and convex."""
    return (p >= 1) & jnp.isfinite(p)


def compute_matrix_norm(matrix: SquareMatrix, p: Scalar | None) -> Scalar:
    """Compute the Schatten 2p-norm of a symmetric matrix, or its spectral norm if `p` is None.

    Unlike `compute_spectral_norm`, it has a second derivative where smaller eigenvalues repeat.
    """
    if p is None:
        return _compute_twice_differentiable_norm(matrix)
    return compute_safe_sqrt(2 * _compute_trace_power(matrix, p))


def compute_curvature_factor(matrix: SquareMatrix, norm: Scalar, p: Scalar | None) -> SquareMatrix:
    """Compute a constant C such that bordering `matrix` by a small B adds ``||B C||^2`` to `norm`.

    Its columns are the eigenvectors, each times the square root of the norm's derivative in that
    eigenvalue divided by the eigenvalue.
    """
    order = jnp.asarray(_SPECTRAL_ORDER if p is None else p, norm.dtype)
    matrix, norm, order = lax.stop_gradient((matrix, norm, order))
    values, vectors = eigh(matrix)
    ratios = _compute_gradient_ratios(values, order)
    return vectors * jnp.sqrt(divide_or_zero(ratios, norm))[None, :]


def compute_gradient_spectrum(values: Vector, p: Scalar) -> Vector:
    """Compute the eigenvalues of the gradient of G_p, whose eigenvectors are those of M."""
    return values * _compute_gradient_ratios(values, p)


def _compute_gradient_ratios(values: Vector, p: Scalar) -> Vector:
    """Compute ``(|l| / norm)^(2p - 2)`` for each eigenvalue l of M."""
    maximum = lax.stop_gradient(jnp.max(jnp.abs(values)))
    ratios = divide_or_zero(jnp.abs(values), maximum)
    # Unlike `**`, this vectorizes. The logarithm of 0 would have no derivative.
    powers = jnp.exp((2 * p - 2) * jnp.log(jnp.where(ratios > 0, ratios, 1)))
    total = jnp.maximum(inner(powers, ratios**2), 0.5)  # at least 1, unless M is 0
    return jnp.where((ratios > 0) | (p == 1), powers, 0) * total ** (1 / p - 1)


def _compute_schatten_norm(values: Vector, p: Scalar) -> Scalar:
    """Compute the 2p-norm of the eigenvalues."""
    maximum = lax.stop_gradient(jnp.max(jnp.abs(values)))
    ratios = jnp.where(maximum > 0, divide_or_zero(jnp.abs(values), maximum), 1)
    return maximum * jnp.sum(ratios ** (2 * p)) ** (0.5 / p)


@jax.custom_jvp
def _compute_trace_power(matrix: SquareMatrix, p: Scalar) -> Scalar:
    norm = _compute_schatten_norm(eigh(matrix)[0], p)
    return norm * (norm / 2)


@_compute_trace_power.defjvp
def _differentiate_trace_power(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Scalar, Scalar]:
    matrix, p = primals
    values = eigh(matrix)[0]
    norm, norm_tangent = jax.jvp(lambda p: _compute_schatten_norm(values, p), (p,), (tangents[1],))
    value = norm * (norm / 2)
    return value, inner(compute_smooth_gradient(matrix, p), tangents[0]) + norm * norm_tangent


@jax.custom_jvp
def compute_smooth_gradient(matrix: SquareMatrix, p: Scalar) -> SquareMatrix:
    """Compute the gradient of G_p at a symmetric matrix."""
    values, vectors = eigh(matrix)
    return compose_from_spectrum(compute_gradient_spectrum(values, p), vectors)


@compute_smooth_gradient.defjvp
def _differentiate_smooth_gradient(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[SquareMatrix, SquareMatrix]:
    """Use divided differences, since eigenvectors have NaN derivatives at repeated eigenvalues."""
    matrix, p = primals
    values, vectors = eigh(matrix)
    tangent = matmul(vectors.T, matmul(tangents[0], vectors))
    gradients, gradient_tangents = jax.jvp(
        compute_gradient_spectrum, (values, p), (jnp.diag(tangent), tangents[1])
    )

    # Between close eigenvalues the divided difference is the derivative at their midpoint.
    gaps = values[:, None] - values[None, :]
    midpoints = jnp.abs(values[:, None] + values[None, :]) / 2
    is_close = p * jnp.abs(gaps) <= jnp.finfo(values.dtype).eps ** (1 / 3) * midpoints
    norm = _compute_schatten_norm(values, p)
    derivatives = (2 * p - 1) * divide_or_zero(midpoints, norm) ** (2 * p - 2)
    quotients = divide_or_zero(gradients[:, None] - gradients[None, :], gaps)
    quotients = jnp.where(is_close, derivatives, quotients)
    is_diagonal = jnp.eye(len(values), dtype=bool)
    rotated = jnp.where(is_diagonal, jnp.diag(gradient_tangents), quotients * tangent)
    return compose_from_spectrum(gradients, vectors), matmul(vectors, matmul(rotated, vectors.T))


@jax.custom_jvp
def _compute_twice_differentiable_norm(matrix: SquareMatrix) -> Scalar:
    return compute_spectral_norm(matrix)


def _decompose_projector(matrix: SquareMatrix) -> tuple[Vector, Vector, SquareMatrix]:
    """Compute the eigenvalues, the spectral norm's gradient in them, and the eigenvectors."""
    values, vectors = eigh(matrix)
    return values, jax.grad(lambda values: jnp.max(jnp.abs(values)))(values), vectors


@jax.custom_jvp
def _compute_projector(matrix: SquareMatrix) -> SquareMatrix:
    """Compute the spectral norm's gradient, or a subgradient if the top eigenvalue is repeated."""
    return compose_from_spectrum(*_decompose_projector(matrix)[1:])


@_compute_projector.defjvp
def _differentiate_projector(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[SquareMatrix, SquareMatrix]:
    values, gradients, vectors = _decompose_projector(*primals)
    quotients = divide_or_zero(
        gradients[:, None] - gradients[None, :], values[:, None] - values[None, :]
    )
    # The norm has no second derivative where the top eigenvalue is repeated.
    quotients = mask_with_nan(jnp.count_nonzero(gradients) == 1, quotients)
    rotated = quotients * matmul(vectors.T, matmul(tangents[0], vectors))
    return compose_from_spectrum(gradients, vectors), matmul(vectors, matmul(rotated, vectors.T))


_compute_twice_differentiable_norm.defjvps(
    lambda tangent, _, matrix: inner(_compute_projector(matrix), tangent)
)
