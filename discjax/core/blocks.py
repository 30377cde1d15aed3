"""Map and reduce operations over many points, in blocks that fit in a CPU's cache.

Blocks also keep temporaries small, and limit the rounding error of float32 sums over millions of
points. Accelerators process whole arrays, since one large product is faster there.

A caller's array has a row per point (``axis=0``). A solver's has a column per point (``axis=-1``),
because loops along the long axis vectorize, which halves the time of a pass.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from discjax.core.derivatives import attach_gradient
from discjax.core.devices import dispatch_by_platform, vmap_sequentially_on_cpu
from discjax.core.linalg import (
    Indices,
    IntScalar,
    Matrix,
    RowVector,
    SquareMatrix,
    matmul,
    symmetrize,
)

GROUP_SIZE = 256  # the shortest block, and the length of the fastest products
COUNTED_BLOCK_SIZE = 128  # must divide the point count of a table with an `active_count`
_BLOCK_ENTRY_COUNT = 2**18
_MIN_BLOCK_COUNT = 3
_add_trees = partial(jax.tree.map, jnp.add)
_MIN_BLOCKWISE_ENTRY_COUNT = 2**13  # below this, vectorizing a batch is faster


class StreamedTable(ABC):
    """A table that computes each block on demand, and is never stored densely."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """The shape of the dense table."""

    @abstractmethod
    def materialize_points(self, indices: Indices) -> Matrix:
        """Compute the points at `indices` as a dense array."""


def take_points(table: Array | StreamedTable, indices: Indices, *, axis: int) -> Array:
    """Take the points at `indices` from a dense or streamed table."""
    if isinstance(table, StreamedTable):
        return table.materialize_points(indices)
    return table[indices] if axis == 0 else table[:, indices]


def materialize_table(table: Array | StreamedTable, *, axis: int) -> Array:
    """Convert a table that is known to be small to a dense array."""
    return (
        table.materialize_points(jnp.arange(table.shape[axis]))
        if isinstance(table, StreamedTable)
        else table
    )


def reduce_blocks[Output](
    function: Callable[..., Output],
    *arrays: Any,
    axis: int,
    combine: Callable[[Output, Output], Output] = _add_trees,
    is_square: bool = False,
    active_count: IntScalar | None = None,
) -> Output:
    """Compute ``function(*arrays)`` on blocks of points, and merge the outputs with `combine`.

    `is_square` marks an output with one row and column per feature, which is slow to accumulate and
    so gets longer blocks. Points past `active_count` must contribute 0; a CPU skips most of them.
    """

    def run_blockwise(block_size: int, point_count: int, *arrays: Any) -> Output:
        def add_block(index: Array, total: Output) -> Output:
            return combine(
                total, function(*_slice_block(arrays, index * block_size, block_size, axis))
            )

        # The remainder comes first, and is never empty.
        full_block_count = (point_count - 1) // block_size
        remainder = _slice_block(
            arrays, full_block_count * block_size, point_count - full_block_count * block_size, axis
        )
        if active_count is None:
            return lax.fori_loop(0, full_block_count, add_block, function(*remainder))
        zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *remainder))
        return lax.fori_loop(0, -(-active_count // block_size), add_block, zero)

    return _dispatch_pass(function, run_blockwise, arrays, axis, is_square, active_count)


def map_blocks[Output](
    function: Callable[..., Output], *arrays: Any, axis: int, active_count: IntScalar | None = None
) -> Output:
    """Compute ``function(*arrays)`` on blocks of points. Each point has a column of the output.

    Points past `active_count` must map to 0; a CPU skips most of them.
    """

    def run_blockwise(block_size: int, point_count: int, *arrays: Any) -> Output:
        def write_block(index: Array, outputs: Output) -> Output:
            # The last block overlaps the previous one.
            start = jnp.minimum(index * block_size, point_count - block_size)
            return jax.tree.map(
                lambda output, block: lax.dynamic_update_slice_in_dim(output, block, start, -1),
                outputs,
                function(*_slice_block(arrays, start, block_size, axis)),
            )

        shapes = jax.eval_shape(lambda: function(*_slice_block(arrays, 0, block_size, axis)))
        outputs = jax.tree.map(lambda x: jnp.zeros((*x.shape[:-1], point_count), x.dtype), shapes)
        return lax.fori_loop(
            0,
            -(-(point_count if active_count is None else active_count) // block_size),
            write_block,
            outputs,
        )

    return _dispatch_pass(function, run_blockwise, arrays, axis, False, active_count)


def _dispatch_pass[Output](
    function: Callable[..., Output],
    run_blockwise: Callable[..., Output],
    arrays: tuple[Any, ...],
    axis: int,
    is_square: bool,
    active_count: Array | None,
) -> Output:
    table = arrays[0]
    point_count = table.shape[axis]
    entries_per_point = max(math.prod(table.shape) // max(point_count, 1), 1)
    block_size = max(
        GROUP_SIZE, entries_per_point if is_square else 0, _BLOCK_ENTRY_COUNT // entries_per_point
    )
    block_size -= block_size % (
        GROUP_SIZE if is_square and axis == 0 and entries_per_point <= GROUP_SIZE else 16
    )
    if active_count is not None:
        assert point_count % COUNTED_BLOCK_SIZE == 0
        block_size = COUNTED_BLOCK_SIZE
    if isinstance(table, StreamedTable):
        return run_blockwise(min(block_size, point_count), point_count, *arrays)
    if point_count // block_size < _MIN_BLOCK_COUNT:
        return function(*arrays)
    return dispatch_by_platform(
        *arrays, cpu=partial(run_blockwise, block_size, point_count), default=function
    )


def _slice_block(
    arrays: tuple[Any, ...], start: Array | int, block_size: int, axis: int
) -> list[Array]:
    def slice_table(table: Array | StreamedTable) -> Array:
        if isinstance(table, StreamedTable):
            return table.materialize_points(start + jnp.arange(block_size))
        return lax.dynamic_slice_in_dim(table, start, block_size, axis)

    return jax.tree.map(
        slice_table, list(arrays), is_leaf=lambda node: isinstance(node, StreamedTable)
    )


def map_rows(function: Callable[..., Array], shared: Any, *tables: Any) -> Array:
    """Compute ``function(shared, *tables)`` in blocks. Each row has a row of the output."""

    def map_transposed(apply_to_rows: Callable[..., Array], *tables: Any) -> Array:
        return map_blocks(lambda *rows: apply_to_rows(*rows).T, *tables, axis=0).T

    return _run_row_pass(map_transposed, function, shared, tables)


def reduce_rows[Output](
    function: Callable[..., Output], shared: Any, *tables: Any, **options: Any
) -> Output:
    """Compute ``function(shared, *tables)`` in blocks, with the options of `reduce_blocks`."""
    return _run_row_pass(partial(reduce_blocks, axis=0, **options), function, shared, tables)


def _run_row_pass[Output](
    apply_to_blocks: Callable[..., Output],
    function: Callable[..., Output],
    shared: Any,
    tables: Any,
) -> Output:
    """Compute the value in blocks, and the derivative from whole arrays.

    Reverse mode through a loop would accumulate an array of the full size for every block.
    """

    def run_blockwise(inputs: tuple[Any, Any]) -> Output:
        return apply_to_blocks(partial(function, inputs[0]), *inputs[1])

    if isinstance(tables[0], StreamedTable):
        return run_blockwise((shared, tables))
    surrogate = function(shared, *tables)
    if tables[0].size < _MIN_BLOCKWISE_ENTRY_COUNT:
        return surrogate
    value = vmap_sequentially_on_cpu(run_blockwise)(lax.stop_gradient((shared, tables)))
    return jax.tree.map(attach_gradient, value, surrogate)


def scale_rows(rows: Matrix, weights: RowVector | None) -> Matrix:
    """Multiply each row by its weight. None means 1, and saves a copy."""
    return rows if weights is None else rows * weights[:, None]


@jax.custom_jvp
def compute_scatter_matrix(rows: Matrix, weights: RowVector | None) -> SquareMatrix:
    """Compute ``sum_i w_i x_i x_i'``. Its derivative in `rows` takes one product instead of two."""
    left = scale_rows(rows, weights)
    if len(rows) >= 8 * GROUP_SIZE and rows.shape[1] <= GROUP_SIZE:
        return dispatch_by_platform(
            left, rows, cpu=_multiply_in_groups, default=lambda x, y: matmul(x.T, y)
        )
    return matmul(left.T, rows)


@partial(compute_scatter_matrix.defjvp, symbolic_zeros=True)
def _differentiate_scatter_matrix(
    primals: tuple[Array, Any], tangents: tuple[Any, Any]
) -> tuple[Array, Array]:
    (rows, weights), value = primals, compute_scatter_matrix(*primals)
    tangent = jnp.zeros_like(value)
    if not isinstance(tangents[0], SymbolicZero):
        tangent += 2 * symmetrize(matmul(scale_rows(rows, weights).T, tangents[0]))
    if weights is not None and not isinstance(tangents[1], SymbolicZero):
        tangent += matmul(scale_rows(rows, tangents[1]).T, rows)
    return value, tangent


def _multiply_in_groups(left: Matrix, right: Matrix) -> SquareMatrix:
    """Compute ``left.T @ right`` as a batch of short products, which a CPU runs in parallel."""
    padding = (0, -len(left) % GROUP_SIZE), (0, 0)
    left, right = (jnp.pad(x, padding).reshape(-1, GROUP_SIZE, x.shape[1]) for x in (left, right))
    # Without the barrier, the compiler would join them into one product again.
    return jnp.sum(lax.optimization_barrier(matmul(left.mT, right)), axis=0)
