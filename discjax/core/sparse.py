"""Sparse storage, and every operation on a table that depends on whether it is dense or sparse."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Integer

from discjax.core.blocks import StreamedTable, map_rows
from discjax.core.derivatives import attach_gradient
from discjax.core.linalg import Indices, RowMask, RowVector, matmul
from discjax.core.size_buckets import round_up_size

type PairwiseMatrix = Float[Array, "left right"]  # an entry for each pair of rows of two tables

_BLOCK_ENTRY_COUNT = 2**23
_UNROLLED_COLUMN_COUNT = 16


class SparseEntries(NamedTuple):
    """The stored entries in coordinate format, sorted by row. Padding has the value 0."""

    rows: Integer[Array, " entry"]
    columns: Integer[Array, " entry"]
    values: Float[Array, " entry"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseRows(StreamedTable):
    """A sparse table in a variant of CSR format, whose arrays may be NumPy's or JAX's.

    Row i has the `counts[i]` entries of `values` from index `starts[i]`, in distinct `columns`.
    """

    values: Any
    columns: Any
    starts: Any
    counts: Any
    column_count: int = field(metadata={"static": True})
    max_row_length: int = field(metadata={"static": True})  # an upper bound on `counts`

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.starts), self.column_count

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, indices: Array | slice) -> "SparseRows":
        """Select rows without copying. Repeated indices must come last, and may lose entries."""
        return replace(self, starts=self.starts[indices], counts=self.counts[indices])

    def __truediv__(self, divisor: Array) -> "SparseRows":
        return replace(self, values=self.values / divisor)

    def astype(self, dtype: np.dtype) -> "SparseRows":
        """Cast the values to `dtype`."""
        return replace(self, values=self.values.astype(dtype))

    def mask_rows(self, keep_mask: RowMask) -> "SparseRows":
        """Remove the entries of the rows outside `keep_mask`."""
        return replace(self, counts=jnp.where(keep_mask, self.counts, 0))

    def materialize_points(self, indices: Indices) -> Float[Array, "selected column"]:
        rows, columns, values = self[indices].get_entries()
        return (
            jnp.zeros((len(indices), self.column_count), self.dtype).at[rows, columns].add(values)
        )

    def get_entries(self) -> SparseEntries:
        """Return the entries, padded to a length that depends only on static shapes."""
        capacity = min(len(self) * self.max_row_length, len(self.values))
        rows = jnp.repeat(jnp.arange(len(self)), self.counts, total_repeat_length=capacity)
        ends, indices = jnp.cumsum(self.counts), jnp.arange(capacity, dtype=self.counts.dtype)
        storage_indices = indices + (self.starts + self.counts - ends)[rows]
        values = jnp.where(indices < ends[-1], self.values[storage_indices], 0)
        return SparseEntries(rows, self.columns[storage_indices], values)


Table = Array | SparseRows


def is_sparse_matrix(value: Any) -> bool:
    """Return whether `value` is a SciPy or JAX sparse matrix."""
    return hasattr(value, "todense")


def to_scipy(matrix: Any) -> Any:
    """Convert a concrete sparse matrix, or a result of `to_sparse_rows`, to SciPy's CSR format."""
    from scipy import sparse  # slow to import, and programs with dense data never need it

    if isinstance(matrix, SparseRows):
        offsets = np.append(0, np.cumsum(np.asarray(matrix.counts)))
        values, columns = (np.asarray(x)[: offsets[-1]] for x in (matrix.values, matrix.columns))
        return sparse.csr_array((values, columns, offsets), matrix.shape)
    if hasattr(matrix, "tocsr"):
        return matrix.tocsr()
    with jax.enable_x64(matrix.dtype.itemsize == 8), jax.ensure_compile_time_eval():
        matrix = _to_flat_bcoo(matrix)
    values, indices = np.asarray(matrix.data), np.asarray(matrix.indices)
    is_stored = np.all(indices < matrix.shape, axis=1)  # padding is out of range
    values = values[is_stored].astype(np.promote_types(values.dtype, np.float32))
    return sparse.csr_array((values, tuple(indices[is_stored].T)), matrix.shape)


def _to_flat_bcoo(matrix: Any) -> Any:
    matrix = matrix.to_bcoo() if hasattr(matrix, "to_bcoo") else matrix
    return matrix.update_layout(n_batch=0, n_dense=0)


def to_sparse_rows(matrix: Any) -> SparseRows:
    """Copy a SciPy or JAX sparse matrix to `SparseRows`, summing duplicate entries."""
    row_count, column_count = matrix.shape
    if hasattr(matrix, "tocsr"):
        matrix = matrix.tocsr(copy=True)
        matrix.sum_duplicates()
        # Rounding the sizes up lets similar matrices share a compiled program.
        padding = 0, round_up_size(matrix.nnz) - matrix.nnz
        values = np.pad(matrix.data, padding)
        columns = np.pad(matrix.indices.astype(np.int32), padding)
        offsets = matrix.indptr.astype(np.int32)
    else:
        matrix = _to_flat_bcoo(matrix)
        matrix = matrix.sum_duplicates(nse=max(matrix.nse, 1), remove_zeros=False)  # also sorts
        rows, columns = matrix.indices.astype(jnp.int32).T
        values = matrix.data
        offsets = jnp.searchsorted(rows, jnp.arange(row_count + 1, dtype=jnp.int32))
    counts = offsets[1:] - offsets[:-1]
    try:
        max_row_length = min(round_up_size(int(counts.max())), column_count)
    except jax.errors.ConcretizationTypeError:
        max_row_length = column_count
    return SparseRows(values, columns, offsets[:-1], counts, column_count, max_row_length)


def drop_empty_columns(source: Table, target: Table) -> tuple[SparseRows, SparseRows]:
    """Remove the columns in which neither table stores an entry, unless indices are traced."""
    source, target = as_sparse_rows(source), as_sparse_rows(target)
    try:
        tables = [(table, np.asarray(table.columns)) for table in (source, target)]
        stored = [columns[: np.asarray(table.counts).sum()] for table, columns in tables]
    except jax.errors.TracerArrayConversionError:
        return source, target
    used_columns = np.unique(np.concatenate(stored))
    source, target = (
        replace(
            table,
            columns=used_columns.searchsorted(columns).astype(np.int32),
            column_count=max(len(used_columns), 1),
        )
        for table, columns in tables
    )
    return source, target


def as_sparse_rows(table: Table) -> SparseRows:
    """Convert a dense table to `SparseRows` that store every entry."""
    if isinstance(table, SparseRows):
        return table
    row_count, column_count = table.shape
    columns = jnp.tile(jnp.arange(column_count, dtype=jnp.int32), row_count)
    starts = column_count * jnp.arange(row_count, dtype=jnp.int32)
    counts = jnp.full_like(starts, column_count)
    return SparseRows(table.ravel(), columns, starts, counts, column_count, column_count)


def stack_tables(top: Table, bottom: Table) -> Table:
    """Concatenate the rows of two tables. The result is sparse if either table is."""
    if not has_sparse_table(top, bottom):
        return jnp.concatenate([jnp.asarray(top), jnp.asarray(bottom)])
    top, bottom = as_sparse_rows(top), as_sparse_rows(bottom)
    max_row_length = max(top.max_row_length, bottom.max_row_length)
    bottom = replace(bottom, starts=bottom.starts + len(top.values), max_row_length=max_row_length)
    return jax.tree.map(jnp.append, replace(top, max_row_length=max_row_length), bottom)


def is_dense_table(table: Table) -> TypeGuard[Array]:
    """Return whether `table` is an array."""
    return not isinstance(table, SparseRows)


def has_sparse_table(*tables: Table) -> bool:
    """Return whether any of the tables is `SparseRows`."""
    return any(isinstance(table, SparseRows) for table in tables)


def sum_over_rows(term: Callable[[Array], Array], table: Table) -> RowVector:
    """Sum `term` over the entries of each row. `term` must map 0 to 0."""
    if not isinstance(table, SparseRows):
        return jnp.sum(term(table), axis=1)
    rows, _, values = table.get_entries()
    return jax.ops.segment_sum(term(values), rows, len(table), indices_are_sorted=True)


def sum_over_row_pairs(term: Callable[[Array, Array], Array], x: Table, y: Table) -> PairwiseMatrix:
    """Compute ``sum_k term(x[i, k], y[j, k])`` for two tables, of which at least one is sparse.

    `term` must be symmetric, and 0 if either argument is 0.
    """
    if not isinstance(x, SparseRows) or (isinstance(y, SparseRows) and len(y) > len(x)):
        return sum_over_row_pairs(term, y, x).T
    rows, columns, values = x.get_entries()
    block_size = min(max(_BLOCK_ENTRY_COUNT // max(x.column_count, len(values)), 1), len(y))

    @jax.checkpoint
    def sum_against_block(indices: Indices) -> Float[Array, "selected row"]:
        block = y.materialize_points(indices) if isinstance(y, SparseRows) else y[indices]
        terms = term(values[:, None], block.T[columns])
        return jax.ops.segment_sum(terms, rows, len(x), indices_are_sorted=True).T

    indices = jnp.minimum(jnp.arange(-(-len(y) // block_size) * block_size), len(y) - 1)
    blocks = lax.map(sum_against_block, indices.reshape(-1, block_size))
    return blocks.reshape(-1, len(x))[: len(y)].T


def compute_inner_products(x: Table, y: Table) -> PairwiseMatrix:
    """Compute ``x @ y.T``."""
    if is_dense_table(x) and is_dense_table(y):
        return matmul(x, y.T)
    return sum_over_row_pairs(jnp.multiply, x, y)


def sum_over_differences(term: Callable[[Array], Array], x: Table, y: Table) -> PairwiseMatrix:
    """Compute ``sum_k term(x[i, k] - y[j, k])``, for an even, non-negative `term` that is 0 at 0.

    Equal rows give exactly 0, and a common offset of dense rows causes no cancellation.
    """
    if isinstance(x, SparseRows) or isinstance(y, SparseRows):
        # Start from the sum for disjoint rows, and correct it in the columns that both rows use.
        disjoint_sums = sum_over_rows(term, x)[:, None] + sum_over_rows(term, y)[None, :]
        corrections = sum_over_row_pairs(lambda a, b: term(a - b) - term(a) - term(b), x, y)
        return flush_rounding_to_zero(disjoint_sums + corrections, disjoint_sums)

    def add_columns(total: PairwiseMatrix, columns: tuple[Array, Array]) -> tuple[Array, None]:
        # The unrolled terms fuse into one vectorized loop over the pairs.
        for left, right in zip(*columns, strict=True):
            total += term(left[:, None] - right[None, :])
        return total, None

    block_count = -(-x.shape[1] // _UNROLLED_COLUMN_COUNT)
    padding = (0, -x.shape[1] % block_count), (0, 0)
    blocks = tuple(jnp.pad(rows.T, padding).reshape(block_count, -1, len(rows)) for rows in (x, y))
    # With the checkpoint, a gradient does not store every difference.
    return lax.scan(jax.checkpoint(add_columns), jnp.zeros((len(x), len(y)), x.dtype), blocks)[0]


def flush_rounding_to_zero(distances: PairwiseMatrix, magnitudes: PairwiseMatrix) -> PairwiseMatrix:
    """Set `distances` within the rounding error of `magnitudes` to 0, keeping their derivatives."""
    is_rounding_error = distances < 8 * jnp.finfo(distances.dtype).eps * magnitudes
    return attach_gradient(jnp.where(is_rounding_error, 0, distances), distances)


def replace_masked_rows(rows: Table, row_mask: RowMask) -> Table:
    """Replace each row outside `row_mask` by the first row inside it, or by zeros if sparse."""
    if isinstance(rows, SparseRows):
        return rows.mask_rows(row_mask)
    return jnp.where(row_mask[:, None], rows, rows[jnp.argmax(row_mask)][None, :])


def compute_row_max_norms(rows: Table, origin: Array | int | None = None) -> RowVector:
    """Compute each row's max-norm distance from row `origin`; infinity if the row contains NaN.

    The distance is from 0 by default, and always for sparse rows, which have no common offset.
    """
    if isinstance(rows, SparseRows):
        row_indices, _, values = rows.get_entries()
        magnitudes = jnp.where(jnp.isnan(values), jnp.inf, jnp.abs(values))
        return jnp.maximum(jax.ops.segment_max(magnitudes, row_indices, len(rows)), 0)

    def compute_block_norms(center: Array | None, block: Array) -> RowVector:
        magnitudes = jnp.abs(block if center is None else block - center[None, :])
        return jnp.max(jnp.where(jnp.isnan(magnitudes), jnp.inf, magnitudes), axis=1)

    return map_rows(compute_block_norms, None if origin is None else rows[origin], rows)
