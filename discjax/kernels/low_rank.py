"""Feature maps of low dimension: Nystrom features, and the monomials of a polynomial kernel."""

import itertools
import math
from collections import Counter
from functools import reduce
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Bool, Float, Integer

from discjax.core.devices import jit_with_sharding
from discjax.core.linalg import (
    IntScalar,
    Matrix,
    RowMask,
    RowVector,
    SquareMatrix,
    floor_to_power_of_two,
    matmul,
    matvec,
)
from discjax.core.rows import make_sampling_keys, subsample_rows
from discjax.core.sparse import Table
from discjax.core.validation import validate_static_int
from discjax.kernels.functions import Kernel, Polynomial, clamp_to_geometric_mean

NOISE_MULTIPLE = 64  # a residual below this many roundings of k(x, x) is never a pivot
_MIN_CANDIDATE_COUNT = 2048
_CANDIDATES_PER_LANDMARK = 8


class Nystrom(NamedTuple):
    """The projection of a kernel's features onto the span of the landmarks' features.

    The kernel minus the inner products of these features is positive semi-definite. See Williams
    and Seeger, "Using the Nyström Method to Speed Up Kernel Machines" (2001).

    Attributes
    ----------
    kernel : Kernel
        With its parameters resolved.
    landmarks : array, shape (rank, d)
    used : bool array
        False once the earlier landmarks span the rows up to rounding. Those features are 0.
    factor : array
        The Cholesky factor of the used landmarks' Gram matrix, padded with the identity.
    """

    kernel: Kernel
    landmarks: Table
    used: Bool[Array, " rank"]
    factor: Float[Array, "rank rank"]

    def transform(self, x: Table) -> Float[Array, "row rank"]:
        """Compute the features of a validated table."""
        cross_gram = jnp.where(self.used[None, :], self.kernel.compute_gram(x, self.landmarks), 0)
        return solve_triangular(self.factor.astype(cross_gram.dtype), cross_gram.T, lower=True).T


class Monomials(NamedTuple):
    """The explicit features of a polynomial kernel, which avoid rounding its Gram matrix.

    Attributes
    ----------
    factors : int array
        The indices of the columns that each monomial multiplies. Column d is the constant 1.
    units : array
        Powers of two that first multiply the columns, so that no product overflows.
    """

    factors: Integer[Array, "monomial degree"]
    units: Float[Array, " column"]

    @classmethod
    def from_kernel(cls, kernel: Polynomial, rows: Matrix) -> tuple[Self, Float[Array, " size"]]:
        """Return the monomials f, and the c for which ``k(x, y) = sum_j c_j f_j(x) f_j(y)``."""
        degree, column_count = kernel.degree, rows.shape[1]
        factors = list(itertools.combinations_with_replacement(range(column_count + 1), degree))
        multinomials = [
            math.factorial(degree) / math.prod(map(math.factorial, Counter(columns).values()))
            for columns in factors
        ]
        scale, offset = (jnp.asarray(x, rows.dtype) for x in (kernel.scale, kernel.offset))
        units = jnp.full(column_count, floor_to_power_of_two(jnp.sqrt(scale)))
        indices = np.array(factors, np.int32)
        products = jnp.prod(jnp.append(scale / units**2, offset)[indices], axis=1)
        return cls(jnp.asarray(indices), units), products * jnp.asarray(multinomials, rows.dtype)

    def transform(self, x: Matrix) -> Float[Array, "row monomial"]:
        """Compute the monomials of each row of `x`."""
        columns = jnp.pad(x * self.units[None, :], ((0, 0), (0, 1)), constant_values=1)
        return reduce(jnp.multiply, (columns[:, indices] for indices in self.factors.T))


def count_monomials(kernel: Polynomial, column_count: int) -> int:
    """Return the dimension of the kernel's feature space."""
    return math.comb(column_count + kernel.degree, kernel.degree)


def validate_rank(rank: int | None, row_count: int) -> int | None:
    """Validate the option `rank`, and clip it to `row_count`."""
    return None if rank is None else min(validate_static_int("rank", rank, minimum=1), row_count)


@jit_with_sharding(2)
def fit_nystrom(kernel: Kernel, rows: Table, rank: int, row_mask: RowMask) -> Nystrom:
    """Choose `rank` landmarks from a subsample of the rows in `row_mask`, for a resolved kernel.

    The choice is deterministic, and derivatives treat it as constant.
    """
    candidate_count = max(_MIN_CANDIDATE_COUNT, _CANDIDATES_PER_LANDMARK * rank)
    candidates, is_sampled = subsample_rows(rows, row_mask, candidate_count)
    pivots, is_used, columns = _compute_pivoted_cholesky(kernel, candidates, is_sampled, rank)
    landmarks = candidates[pivots]
    pair_mask = is_used[:, None] & is_used[None, :]
    factor = jnp.where(pair_mask, jnp.tril(columns[pivots]), jnp.eye(rank, dtype=columns.dtype))
    gram = jnp.where(pair_mask, kernel.compute_gram(landmarks, landmarks), 0)
    return Nystrom(kernel, landmarks, is_used, _attach_cholesky_derivative(gram, factor))


def _compute_pivoted_cholesky(
    kernel: Kernel, rows: Table, row_mask: RowMask, rank: int
) -> tuple[Integer[Array, " rank"], Bool[Array, " rank"], Float[Array, "row rank"]]:
    """Return the pivots, whether each exceeds the rounding error, and the factor's columns.

    This is a variant of Chen, Epperly, Tropp and Webber, "Randomly Pivoted Cholesky: Practical
    Approximation of a Kernel Matrix with Few Entry Evaluations" (2022).
    """
    diagonal = jnp.where(row_mask, lax.stop_gradient(kernel.compute_diagonal(rows)), 0)
    min_residuals = NOISE_MULTIPLE * jnp.finfo(diagonal.dtype).eps * jnp.abs(diagonal)
    scales = clamp_to_geometric_mean(diagonal)

    def eliminate_pivot(
        carry: tuple[Matrix, RowVector], step: IntScalar
    ) -> tuple[tuple[Matrix, RowVector], tuple[IntScalar, Bool[Array, ""]]]:
        columns, residuals = carry
        priority = jnp.where(residuals > min_residuals, residuals, 0)
        pivot = _sample_pivot(priority, scales, step)
        is_used = priority[pivot] > 0
        column = lax.stop_gradient(kernel.compute_gram(rows[pivot[None]], rows)[0])
        column = (column - matvec(columns, columns[pivot])).at[pivot].set(residuals[pivot])
        column = jnp.where(is_used, column / jnp.sqrt(residuals[pivot]), 0)
        residuals = (residuals - column**2).at[pivot].set(0)
        return (columns.at[:, step].set(column), residuals), (pivot, is_used)

    initial_carry = jnp.zeros((len(rows), rank), diagonal.dtype), diagonal
    (columns, _), (pivots, is_used) = lax.scan(eliminate_pivot, initial_carry, jnp.arange(rank))
    return pivots, is_used, columns


def _sample_pivot(residuals: RowVector, scales: RowVector, seed: IntScalar) -> IntScalar:
    """Sample a row in proportion to its residual, since greedy pivoting would select outliers.

    A pivot amplifies rounding by the inverse of its relative residual. So a row is excluded below
    0.01 of the largest relative residual, and its scale counts only above 0.3 of it.
    """
    relative_residuals = residuals / scales
    relative_residuals /= jnp.max(relative_residuals)
    priority = relative_residuals * jnp.where(relative_residuals > 0.3, scales / jnp.min(scales), 1)
    priority = jnp.where(relative_residuals > 0.01, priority, 0)
    return jnp.argmax(make_sampling_keys(priority, scales, seed))


@jax.custom_jvp
def _attach_cholesky_derivative(gram: SquareMatrix, factor: SquareMatrix) -> SquareMatrix:
    """Return `factor` as a function of `gram`. Factoring `gram` again could fail by rounding."""
    return factor


@_attach_cholesky_derivative.defjvp
def _differentiate_cholesky(
    primals: tuple[SquareMatrix, SquareMatrix], tangents: tuple[SquareMatrix, SquareMatrix]
) -> tuple[SquareMatrix, SquareMatrix]:
    """Apply the rule of Murray, "Differentiation of the Cholesky Decomposition" (2016)."""
    factor = _attach_cholesky_derivative(*primals)
    left_solution = solve_triangular(factor, tangents[0], lower=True)
    whitened = solve_triangular(factor, left_solution.T, lower=True)
    return factor, matmul(factor, (jnp.tril(whitened) + jnp.tril(whitened, -1)) / 2)
