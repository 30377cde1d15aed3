"""Array shape aliases, full-precision linear algebra and pytree arithmetic."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Integer

type Scalar = Float[Array, ""]
type BoolScalar = Bool[Array, ""]
type IntScalar = Integer[Array, ""]
type Vector = Float[Array, " size"]
type Matrix = Float[Array, "row column"]
type SquareMatrix = Float[Array, "size size"]
type SquareMatrices = Float[Array, "*batch size size"]
type RowVector = Float[Array, " row"]  # one entry per row of a table
type RowMask = Bool[Array, " row"]
type Indices = Integer[Array, " selected"]

_TPU_JACOBI_TOLERANCE = 1e-6  # JAX passes this to a TPU's `eigh` for every dtype


def matmul(left: Array, right: Array) -> Array:
    """Multiply matrices at full precision. Accelerators would round float32 to 8 or 11 bits."""
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)


def matvec(matrix: Matrix, vector: Vector) -> Vector:
    """Multiply by a vector as a sum, which fuses and avoids a slow CPU kernel in JAX 0.12."""
    return jnp.sum(matrix * vector[None, :], axis=1)


def inner(left: Array, right: Array) -> Scalar:
    """Compute the inner product of two arrays of one shape."""
    return jnp.sum(left * right)


def outer(left: Vector, right: Vector) -> Matrix:
    """Compute the outer product of two vectors."""
    return left[:, None] * right[None, :]


def symmetrize(matrix: SquareMatrices) -> SquareMatrices:
    """Take the symmetric part over the last two axes."""
    return (matrix + matrix.mT) / 2


def eigh(matrix: SquareMatrices) -> tuple[Array, SquareMatrices]:
    """Compute the eigenvalues and eigenvectors of a symmetric matrix from its lower triangle."""
    vectors, values = lax.linalg.eigh(matrix, symmetrize_input=False)
    return values, vectors


def get_eigh_tolerance(dtype: np.dtype) -> Scalar:
    """Get the relative size of the off-diagonal entries that `eigh` may leave."""
    return lax.platform_dependent(
        tpu=lambda: jnp.asarray(_TPU_JACOBI_TOLERANCE, dtype),
        default=lambda: jnp.asarray(jnp.finfo(dtype).eps, dtype),
    )


def cholesky(matrix: SquareMatrices) -> SquareMatrices:
    """Compute the lower Cholesky factor, or NaN if the matrix is not positive definite."""
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def invert_triangular(factors: SquareMatrices) -> SquareMatrices:
    """Invert each lower triangular matrix."""
    return lax.linalg.triangular_solve(factors, identity_like(factors), left_side=True, lower=True)


def identity_like(matrices: SquareMatrices) -> SquareMatrices:
    """Make identity matrices in the shape of `matrices`."""
    return jnp.broadcast_to(jnp.eye(matrices.shape[-1], dtype=matrices.dtype), matrices.shape)


def sum_traces(matrices: SquareMatrices) -> Scalar:
    """Sum the traces of all the matrices."""
    return inner(matrices, identity_like(matrices))


def bound_spectral_norm(matrices: SquareMatrices, squaring_count: int) -> Array:
    """Bound the norm of each symmetric matrix from above, by matrix products alone.

    This is the Schatten norm of order ``p = 2^(squaring_count + 1)``. It exceeds the spectral norm
    by a factor of about ``k^(1/p)``, where k eigenvalues are nearly the largest.
    """

    def square_power(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        power, log_bound = carry
        norm = jnp.sqrt(jnp.sum(power**2, axis=(-2, -1), keepdims=True)) + tiny
        power /= norm
        return matmul(power, power), log_bound + jnp.log(norm) * jnp.exp2(-index.astype(norm.dtype))

    tiny = jnp.finfo(matrices.dtype).tiny
    start = matrices, jnp.zeros_like(matrices[..., :1, :1])
    return jnp.exp(lax.fori_loop(0, squaring_count + 1, square_power, start)[1][..., 0, 0])


def orthonormalize(columns: Matrix) -> Matrix:
    """Find orthonormal columns whose span contains `columns`, which may be linearly dependent."""
    return jnp.linalg.qr(columns)[0]


def make_gaussian_sketch(row_count: int, column_count: int, dtype: np.dtype) -> Matrix:
    """Make a fixed Gaussian matrix, whose image approximates the leading eigenvectors of a map."""
    return jnp.asarray(np.random.default_rng(0).standard_normal((row_count, column_count)), dtype)


def compose_from_spectrum(values: Vector, vectors: Matrix) -> SquareMatrix:
    """Compute ``vectors diag(values) vectors'``."""
    return matmul(vectors * values[None, :], vectors.T)


def compute_spectral_norm(matrix: SquareMatrix) -> Scalar:
    """Compute the largest absolute eigenvalue of a symmetric matrix, or NaN if it is not finite."""
    return mask_with_nan(all_finite(matrix), jnp.max(jnp.abs(eigh(matrix)[0])))


def estimate_largest_eigenvalue(covariance: SquareMatrix) -> Scalar:
    """Estimate the norm of a positive semidefinite matrix from below, by power iteration."""

    def run_power_step(_: Array, image: Array) -> Array:
        image = divide_or_zero(image, jnp.max(jnp.abs(image)))
        return matvec(covariance, divide_or_zero(image, jnp.linalg.norm(image)))

    start = covariance[jnp.argmax(jnp.diag(covariance))]
    return jnp.linalg.norm(lax.fori_loop(0, 16, run_power_step, start))


def all_finite(array: Array) -> BoolScalar:
    """Whether no entry is NaN or infinite. Never rely on `max` for this: it can drop NaN."""
    return jnp.all(jnp.isfinite(array))


def is_in_safe_range(magnitude: Array) -> Array:
    """Whether the fourth power of a positive number neither overflows nor underflows."""
    limit = jnp.finfo(magnitude.dtype).max ** 0.25
    return (magnitude > 1 / limit) & (magnitude < limit)


def mask_with_nan(is_valid: Array, array: Array) -> Array:
    """Replace `array` with NaN where `is_valid` is False."""
    return jnp.where(is_valid, array, jnp.nan)


def divide_or_zero(numerator: Array | float, denominator: Array) -> Array:
    """Divide, giving 0 with a finite gradient where `denominator` is 0."""
    is_zero = denominator == 0
    return jnp.where(is_zero, 0, numerator / jnp.where(is_zero, 1, denominator))


def compute_safe_sqrt(value: Array) -> Array:
    """Compute the square root, with a gradient of 0 at 0 and at infinity."""
    is_singular = (value == 0) | (value == jnp.inf)
    return jnp.where(
        is_singular, lax.stop_gradient(value), jnp.sqrt(jnp.where(is_singular, 1, value))
    )


def floor_to_power_of_two(magnitude: Array) -> Array:
    """Round `magnitude` down to a power of two, so that dividing by it is exact."""

    def clear_mantissa(value: Array) -> Array:
        limits = jnp.finfo(value.dtype)
        # Its reciprocal must be a normal number too: compilers divide by multiplying with it.
        value = jnp.clip(value, limits.tiny, 1 / limits.tiny)
        exponent = lax.bitcast_convert_type(value, jnp.dtype(f"int{limits.bits}")) >> limits.nmant
        power = lax.bitcast_convert_type(exponent << limits.nmant, value.dtype)
        return power.astype(magnitude.dtype)

    return apply_bit_function(clear_mantissa, lax.stop_gradient(magnitude))


def apply_bit_function(function: Callable[[Array], Array], array: Array) -> Array:
    """Apply a `function` that bit-casts `array`. On a TPU it gets the float32 part.

    A TPU emulates float64 with the exponent range of float32, and has no IEEE bits to cast.
    """
    if array.dtype != np.float64:
        return function(array)
    return lax.platform_dependent(
        array, tpu=lambda array: function(array.astype(np.float32)), default=function
    )


def select_tree[Tree](condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    """Select between two pytrees without a branch, which would synchronize an accelerator."""
    return jax.tree.map(lambda left, right: jnp.where(condition, left, right), if_true, if_false)


def subtract_trees[Tree](left: Tree, right: Tree) -> Tree:
    """Compute ``left - right``."""
    return jax.tree.map(jnp.subtract, left, right)


def add_scaled[Tree](tree: Tree, factor: Array | float, direction: Tree) -> Tree:
    """Compute ``tree + factor * direction``."""
    return jax.tree.map(lambda leaf, step: leaf + factor * step, tree, direction)
