"""The linear map from weights to second moments. Solvers read the data only through it."""

from abc import abstractmethod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, UInt32

from discjax.core.blocks import (
    GROUP_SIZE,
    StreamedTable,
    map_blocks,
    materialize_table,
    reduce_blocks,
    take_points,
)
from discjax.core.devices import is_sharded
from discjax.core.linalg import (
    Indices,
    IntScalar,
    Matrix,
    RowVector,
    SquareMatrix,
    Vector,
    apply_bit_function,
    inner,
    matmul,
    matvec,
    outer,
    sum_traces,
    symmetrize,
)
from discjax.core.size_buckets import pad_last_axis

type Points = Float[Array, "dimension point"]  # one point in each column
type PointBlocks = Float[Array, "*tile dimension point"]

_MAX_TILED_ENTRY_COUNT = 2**20  # a larger pass is limited by memory bandwidth, with tiles or not


class StreamedColumns(StreamedTable):
    """Points in columns, computed by block because they would take far more memory than stored."""

    @abstractmethod
    def project_onto(self, basis: Matrix) -> Points:
        """Compute ``basis.T @ columns``, for either sign of each point."""


class MomentOperator(NamedTuple):
    """The map ``z -> sum_i z_i M_i``, where ``M_i = x_i x_i' - center center'``.

    The points are ``x_i = center + columns[:, i]``. On the simplex the subtracted term cancels
    between source and target. Omitting it avoids cancellation under a large offset.
    """

    columns: Points | StreamedColumns
    center: Vector
    active_count: IntScalar | None = None  # the columns after this many are 0
    tiles: Float[Array, "tile dimension point"] | None = None  # see `add_tiles`

    @property
    def dense_columns(self) -> Points:
        """`columns` as an array, for an operator that is known to be small."""
        return materialize_table(self.columns, axis=-1)

    def add_tiles(self) -> "MomentOperator":
        """Store a copy of the columns as a batch of short tiles, for repeated passes.

        A product with a small result runs on one core, while a batch of products uses all cores.
        """
        columns = self.dense_columns
        if is_sharded(columns) or columns.size > _MAX_TILED_ENTRY_COUNT:
            return self
        return self._replace(tiles=jnp.moveaxis(_split_into_tiles(columns), 1, 0))

    def apply_forward(self, weights: RowVector) -> SquareMatrix:
        """Compute ``sum_i weights[i] M_i``."""
        return combine_centered_moments(*self.compute_centered_moments(weights), self.center)

    def compute_centered_moments(self, weights: RowVector) -> tuple[SquareMatrix, Vector]:
        """Compute the weighted second and first moments about the center."""
        if self.tiles is not None:
            sums = compute_weighted_sums(self.tiles, _split_into_tiles(weights))
            # Without the barrier, the compiler would merge the batch into one product.
            scatters, means = lax.optimization_barrier(sums)
            return jnp.sum(scatters, axis=0), jnp.sum(means, axis=0)
        return reduce_blocks(
            compute_weighted_sums,
            self.columns,
            weights,
            axis=-1,
            is_square=True,
            active_count=self.active_count,
        )

    def apply_adjoint(self, matrix: SquareMatrix) -> RowVector:
        """Compute the score ``<matrix, M_i>`` of each point."""
        linear_term = 2 * matvec(matrix, self.center)[:, None]

        def score_block(block: PointBlocks) -> Array:
            shift = jnp.broadcast_to(linear_term, block.shape)
            return jnp.sum((_multiply_blocks(matrix, block) + shift) * block, axis=-2)

        if self.tiles is not None:
            return score_block(self.tiles).ravel()[: self.columns.shape[1]]
        return map_blocks(score_block, self.columns, axis=-1, active_count=self.active_count)

    def compute_diagonal_scores(self, diagonal: Vector) -> RowVector:
        """Compute `apply_adjoint` of a diagonal matrix, for a small operator."""
        columns = self.dense_columns
        return jnp.sum(diagonal[:, None] * columns * (columns + 2 * self.center[:, None]), axis=0)

    def compute_squared_norms(self) -> RowVector:
        """Compute each point's squared distance from the center."""
        return map_blocks(lambda block: jnp.sum(block**2, axis=0), self.columns, axis=-1)

    def compute_hashes(self) -> UInt32[Array, " point"]:
        """Hash the bits of each point."""

        def hash_block(columns: Points) -> Array:
            words = lax.bitcast_convert_type(columns, jnp.uint32).reshape(*columns.shape, -1)
            positions = jnp.arange(len(columns), dtype=jnp.uint32)
            words += positions[:, None, None] * np.uint32(0x9E3779B9)
            for multiplier in (0x85EBCA6B, 0xC2B2AE35):  # MurmurHash3's finalizer
                words = (words ^ (words >> 16)) * np.uint32(multiplier)
            return jnp.sum(words ^ (words >> 16), axis=(0, 2), dtype=jnp.uint32)

        return map_blocks(lambda x: apply_bit_function(hash_block, x), self.columns, axis=-1)

    def select_points(self, indices: Indices) -> "MomentOperator":
        """Return the operator of the points at `indices`."""
        return MomentOperator(take_points(self.columns, indices, axis=-1), self.center)

    def truncate_points(self, point_count: int) -> "MomentOperator":
        """Return the operator of the first `point_count` points, for a small operator."""
        return MomentOperator(self.dense_columns[:, :point_count], self.center)

    def project_onto(self, basis: Matrix) -> "MomentOperator":
        """Return the operator of the points' coordinates along the columns of `basis`."""
        tiles = None
        if isinstance(self.columns, StreamedColumns):
            columns = self.columns.project_onto(basis)
        elif basis.shape[1] == 1:  # the CPU's matrix product is slow for a single row
            columns = matvec(self.columns.T, basis[:, 0])[None]
        else:
            tiles = None if self.tiles is None else _multiply_blocks(basis.T, self.tiles)
            columns = matmul(basis.T, self.columns)
        return MomentOperator(columns, matvec(basis.T, self.center), None, tiles)

    def multiply_moment(
        self, weights: RowVector, basis: Matrix, projected: "MomentOperator"
    ) -> Matrix:
        """Compute ``apply_forward(weights) @ basis`` from `projected`, in one thin product."""
        weighted = weights[None, :] * projected.dense_columns
        points = weighted + outer(projected.center, weights)
        transpose = jax.vjp(self.project_onto, basis)[1]
        return transpose(MomentOperator(points, jnp.sum(weighted, axis=1)))[0]

    def compute_schur_matrix(self, factors: Float[Array, "2 term size size"]) -> SquareMatrix:
        """Compute ``sum_k tr(M_i A_k M_j B_k)`` for all pairs of points.

        `factors` holds R with ``R'R = A_k``, and then R with ``R'R = B_k``. Each ``x_i x_i'`` has
        rank one, so the result is an elementwise product of Gram matrices. Built from factors,
        they stay positive semidefinite however ill-conditioned A and B are.
        """
        columns = matmul(factors, self.dense_columns[None, None])
        centers = matmul(factors, self.center[None, None, :, None])
        grams, cross = matmul(columns.mT, columns), matmul(centers.mT, columns)
        offsets = cross + cross.mT + jnp.sum(centers**2, axis=-2, keepdims=True)
        terms = (grams[0] + offsets[0]) * grams[1] + offsets[1] * grams[0]
        terms += cross[0].mT * cross[1] + cross[1].mT * cross[0]
        return sum(terms[1:], terms[0])


def compute_weighted_sums(
    columns: PointBlocks, weights: Float[Array, "*tile point"]
) -> tuple[Array, Array]:
    """Compute ``sum_i w_i y_i y_i'`` and ``sum_i w_i y_i`` over the columns y."""
    weighted = columns * weights[..., None, :]
    return matmul(weighted, columns.mT), jnp.sum(weighted, axis=-1)


def combine_centered_moments(scatter: SquareMatrix, mean: Vector, center: Vector) -> SquareMatrix:
    """Compute the second moment minus ``center center'``, from the moments about `center`."""
    return symmetrize(scatter + 2 * outer(mean, center))


def add_limited_offset(covariance: SquareMatrix, center: Vector) -> SquareMatrix:
    """Add ``center center'``, scaled down if it would round the variances away."""
    factor = jnp.fmin(1, 1e4 * sum_traces(covariance) / inner(center, center))
    return covariance + factor * outer(center, center)


def _multiply_blocks(matrix: Matrix, blocks: PointBlocks) -> Array:
    """Compute ``matrix @ blocks``. Broadcasting stops the compiler from transposing a batch."""
    return matmul(jnp.broadcast_to(matrix, (*blocks.shape[:-2], *matrix.shape)), blocks)


def _split_into_tiles(array: Float[Array, "*batch point"]) -> Array:
    """Split the last axis in two, padding it with zeros."""
    tile_size = min(GROUP_SIZE, array.shape[-1])
    padded = pad_last_axis(array, array.shape[-1] + -array.shape[-1] % tile_size)
    return padded.reshape(*array.shape[:-1], -1, tile_size)
