"""Kernel classes, as pytrees whose parameters may be traced, and their pairwise distances."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from discjax.core.devices import is_concrete, jit_with_sharding
from discjax.core.linalg import (
    RowMask,
    RowVector,
    Scalar,
    Vector,
    floor_to_power_of_two,
    mask_with_nan,
    matmul,
)
from discjax.core.precision import (
    check_range,
    is_float64_required,
    is_rounded,
    preserve_precision,
    require_float64,
    stack_strided_rows,
)
from discjax.core.rows import make_row_mask, subsample_rows
from discjax.core.sparse import (
    PairwiseMatrix,
    Table,
    compute_inner_products,
    compute_row_max_norms,
    flush_rounding_to_zero,
    has_sparse_table,
    is_dense_table,
    is_sparse_matrix,
    replace_masked_rows,
    sum_over_differences,
    sum_over_rows,
)
from discjax.core.status import Conditions
from discjax.core.validation import (
    ArrayLike,
    check_result_fits,
    to_dense_table,
    to_real_array,
    validate_float_arrays,
    validate_shape,
    validate_static_int,
    validate_tables,
)

_FUNCTION_INPUT_NAME = "the input of a kernel function"
_BLOCK_ENTRY_COUNT = 2**21
_MAX_DIFFERENCE_COLUMN_COUNT = 64  # above this, a matrix product computes distances faster
_MEDIAN_ROW_COUNT = 256
_MAX_ROUNDING_ERROR = 2e-5  # of an entry, relative to the kernel's length scale
_SAMPLED_ROW_COUNT = 64


class Kernel(ABC):
    """A symmetric positive semi-definite function k of two points.

    A subclass is a frozen dataclass of its parameters, registered with
    `jax.tree_util.register_dataclass`, that implements `compute_gram` and `compute_diagonal`.
    These and `resolve_parameters` run inside compiled programs, on validated tables of one dtype.
    `gram`, `diagonal` and `resolve` validate their arguments and then call them.
    """

    ignores_zero_columns: ClassVar[bool] = False
    """Whether columns of zeros can be added or removed without changing the kernel's values."""

    @preserve_precision
    def gram(self, x: ArrayLike, y: ArrayLike) -> Array:
        """Compute ``k(x_i, y_j)``, of shape (len(x), len(y))."""
        tables = validate_tables(x=x, y=y)
        check_result_fits(len(tables[0]), len(tables[1]), tables[0], "use features with a rank")
        check_kernel_resolution(self, x, y)
        return check_range(_compute_gram(self, *tables), *tables)

    @preserve_precision
    def diagonal(self, x: ArrayLike) -> Array:
        """Compute ``k(x_i, x_i)``, of shape (len(x),)."""
        (table,) = validate_tables(x=x)
        return check_range(_compute_diagonal(self, table), table)

    @preserve_precision
    def resolve(self, rows: ArrayLike, present: Array | None = None) -> Self:
        """Choose each parameter that is None from the `rows` in the boolean mask `present`."""
        if all(parameter is not None for parameter in vars(self).values()):
            return self
        (table,) = validate_tables(rows=rows)
        check_kernel_resolution(self, rows)
        return _resolve_parameters(self, table, present)

    def checks(self) -> Conditions:
        """Return whether each check on the parameters' values passes, by error message."""
        return {}

    @abstractmethod
    def compute_gram(self, x: Table, y: Table) -> PairwiseMatrix:
        """Compute `gram` without validation. A table may be sparse: see `to_dense_table`."""

    @abstractmethod
    def compute_diagonal(self, x: Table) -> RowVector:
        """Compute `diagonal` without validation."""

    def resolve_parameters(self, rows: Table, row_mask: RowMask) -> Self:
        """Compute `resolve` without validation."""
        return self


type KernelLike = Kernel | Callable[[Array, Array], Array]


class DotProduct(Kernel):
    """A kernel that is a function of ``x'y``."""

    ignores_zero_columns: ClassVar[bool] = True

    @abstractmethod
    def _transform_products(self, products: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Map inner products to the kernel's values."""

    def compute_gram(self, x: Table, y: Table) -> PairwiseMatrix:
        return self._transform_products(compute_inner_products(x, y))

    def compute_diagonal(self, x: Table) -> RowVector:
        return self._transform_products(sum_over_rows(jnp.square, x))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Linear(DotProduct):
    """The kernel ``x'y``, which is equivalent to using no kernel."""

    def _transform_products(self, products: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return products


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Polynomial(DotProduct):
    """The kernel ``(scale x'y + offset)^degree``.

    Attributes
    ----------
    degree : int
        At least 1, and static.
    scale : positive number
    offset : non-negative number
    """

    degree: int = field(default=2, metadata={"static": True})
    scale: ArrayLike = 1.0
    offset: ArrayLike = 1.0

    def __post_init__(self) -> None:
        validate_static_int("degree", self.degree, minimum=1)

    def checks(self) -> Conditions:
        scale, offset = validate_scalar("scale", self.scale), validate_scalar("offset", self.offset)
        is_valid_scale = (scale > 0) & jnp.isfinite(scale)
        is_valid_offset = (offset >= 0) & jnp.isfinite(offset)
        return {
            "the kernel's scale must be positive and finite": is_valid_scale,
            "the kernel's offset must be finite and not negative": is_valid_offset,
        }

    def _transform_products(self, products: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        scale = validate_scalar("scale", self.scale, products.dtype)
        offset = validate_scalar("offset", self.offset, products.dtype)
        return (scale * products + offset) ** self.degree


@dataclass(frozen=True)
class Radial(Kernel):
    """A kernel of the form ``exp(-(distance / bandwidth)^power / power)``."""

    bandwidth: ArrayLike | None = None
    ignores_zero_columns: ClassVar[bool] = True
    _power: ClassVar[int]

    @abstractmethod
    def _compute_distances(self, x: Table, y: Table) -> PairwiseMatrix:
        """Compute the pairwise distances, raised to `_power`."""

    def _compute_scaled_distances(self, x: Table, y: Table) -> PairwiseMatrix:
        """Compute the same for rows divided by about a bandwidth, where absolute error suffices."""
        return self._compute_distances(x, y)

    def checks(self) -> Conditions:
        if self.bandwidth is None:
            return {}
        bandwidth = validate_scalar("bandwidth", self.bandwidth)
        is_valid = (bandwidth > 0) & jnp.isfinite(bandwidth)
        return {"the kernel's bandwidth must be positive and finite": is_valid}

    def compute_gram(self, x: Table, y: Table) -> PairwiseMatrix:
        if self.bandwidth is None:
            raise ValueError("bandwidth is None: pass a bandwidth, or call kernel.resolve(rows)")
        bandwidth = validate_scalar("bandwidth", self.bandwidth, x.dtype)
        # Division by a power of two is exact, even for rows with a large common offset.
        scale = floor_to_power_of_two(bandwidth)
        distances = self._compute_scaled_distances(x / scale, y / scale)
        # The kernel underflows to 0 below this limit, and an infinite distance has NaN gradients.
        distances = jnp.where(distances > 1e4, 1e4, distances)
        scaled_bandwidth = mask_with_nan(bandwidth > 0, bandwidth / scale)
        return jnp.exp(-distances / (self._power * scaled_bandwidth**self._power))

    def compute_diagonal(self, x: Table) -> RowVector:
        return jnp.ones(len(x), x.dtype)

    def resolve_parameters(self, rows: Table, row_mask: RowMask) -> Self:
        if self.bandwidth is not None:
            return self
        rows = replace_masked_rows(rows, row_mask)
        return replace(self, bandwidth=self._compute_median_distance(rows, row_mask))

    def _compute_median_distance(self, rows: Table, row_mask: RowMask) -> Scalar:
        """Compute the median non-zero distance in a subsample, or 1 if all rows are equal."""
        sample, is_sampled = subsample_rows(rows, row_mask, _MEDIAN_ROW_COUNT)
        scale = floor_to_power_of_two(_compute_geometric_mean(compute_row_max_norms(sample, 0)))
        sample = sample / scale  # so that no square overflows

        left, right = jnp.triu_indices(len(sample))
        distances = self._compute_distances(sample, sample)[left, right]
        pair_mask = is_sampled[left] & is_sampled[right] & (distances > 0)
        pair_count = jnp.sum(pair_mask)
        sorted_indices = jnp.argsort(lax.stop_gradient(jnp.where(pair_mask, distances, jnp.inf)))
        median_indices = sorted_indices[jnp.stack([(pair_count - 1) // 2, pair_count // 2])]
        medians = jnp.where(pair_count > 0, distances[median_indices], 1)
        # If nearly all rows are duplicates, the subsample may contain no distinct pair.
        max_abs_deviation = jnp.max(compute_row_max_norms(rows, 0))
        fallback = jnp.where(max_abs_deviation > 0, max_abs_deviation, 1)
        return jnp.where(pair_count > 0, scale * jnp.mean(medians ** (1 / self._power)), fallback)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gaussian(Radial):
    """The kernel ``exp(-||x - y||^2 / (2 bandwidth^2))``.

    Attributes
    ----------
    bandwidth : positive number, optional
        By default the median of the non-zero distances among at most 256 of the rows.
    """

    _power: ClassVar[int] = 2

    def _compute_distances(self, x: Table, y: Table) -> PairwiseMatrix:
        return sum_over_differences(jnp.square, x, y)

    def _compute_scaled_distances(self, x: Table, y: Table) -> PairwiseMatrix:
        """Use a matrix product for wide rows. The error is a few roundings of 1 plus the result."""
        is_large = x.shape[1] > _MAX_DIFFERENCE_COLUMN_COUNT and len(x) > 1
        if not (is_large and is_dense_table(x) and is_dense_table(y)):
            return self._compute_distances(x, y)
        origin = jnp.nanmedian(lax.stop_gradient(y[:: -(-len(y) // 15)]), axis=0, keepdims=True)
        left, right = x - origin, y - origin
        norm_sums = jnp.sum(left**2, axis=1)[:, None] + jnp.sum(right**2, axis=1)[None, :]
        distances = flush_rounding_to_zero(norm_sums - 2 * matmul(left, right.T), norm_sums)
        # Close points far from the origin cancel, so their rows are recomputed from differences.
        cancellation_mask = ~jnp.all(norm_sums < 16 * (1 + distances), axis=1)

        @jax.checkpoint
        def correct_row(arguments: tuple[Array, Array, Array]) -> Vector:
            has_cancellation, row, row_distances = arguments
            return lax.cond(
                has_cancellation,
                lambda: self._compute_distances(row[None, :], y)[0],
                lambda: row_distances,
            )

        return lax.cond(
            jnp.any(cancellation_mask),
            lambda: lax.map(correct_row, (cancellation_mask, x, distances)),
            lambda: distances,
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Laplacian(Radial):
    """The kernel ``exp(-||x - y||_1 / bandwidth)``.

    Attributes
    ----------
    bandwidth : positive number, optional
        By default the median of the non-zero L1 distances among at most 256 of the rows.
    """

    _power: ClassVar[int] = 1

    def _compute_distances(self, x: Table, y: Table) -> PairwiseMatrix:
        # Unlike `jnp.abs`, this has a derivative of 0 where two entries are equal.
        return sum_over_differences(lambda t: t * lax.stop_gradient(jnp.sign(t)), x, y)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Function(Kernel):
    """A kernel that wraps a JAX function of two points. `as_kernel` constructs it."""

    function: Callable[[Array, Array], Array]

    def compute_gram(self, x: Table, y: Table) -> PairwiseMatrix:
        x, y = (to_dense_table(_FUNCTION_INPUT_NAME, table) for table in (x, y))

        def evaluate_row(row: Array) -> Vector:
            return jax.vmap(self._evaluate_pair, (None, 0))(row, y)

        block_size = max(1, _BLOCK_ENTRY_COUNT // max(y.size, 1))
        if block_size >= len(x):
            return jax.vmap(evaluate_row)(x)
        # With the checkpoint, a gradient does not store an array the size of y for each row.
        return lax.map(jax.checkpoint(evaluate_row), x, batch_size=block_size)

    def compute_diagonal(self, x: Table) -> RowVector:
        x = to_dense_table(_FUNCTION_INPUT_NAME, x)
        return jax.vmap(self._evaluate_pair)(x, x)

    def _evaluate_pair(self, x: Vector, y: Vector) -> Scalar:
        try:
            with jax.default_matmul_precision("highest"):  # for an `x @ y` inside the function
                value = self.function(x, y)
        except jax.errors.TracerArrayConversionError as error:
            raise TypeError(
                "a kernel function must use jax.numpy, not NumPy; for any other kernel, pass its "
                "Gram matrix to dj.kernels.features_from_gram"
            ) from error
        return validate_scalar("the kernel's value at two points", value, x.dtype)


def as_kernel(kernel: KernelLike) -> Kernel:
    """Return a `Kernel` unchanged, or wrap a function of two points in one.

    A plain function is static. The arguments bound by a `jax.tree_util.Partial` are traced.
    """
    if isinstance(kernel, Kernel):
        return kernel
    if isinstance(kernel, type) or not callable(kernel):
        raise TypeError(
            "kernel must be an instance such as dj.kernels.Gaussian(), or a JAX function of two "
            f"points, not {kernel!r}; for a Gram matrix, see dj.kernels.features_from_gram"
        )
    is_leaf = jax.tree_util.all_leaves([kernel])
    return Function(jax.tree_util.Partial(kernel) if is_leaf else kernel)


def validate_scalar(name: str, value: ArrayLike, dtype: np.dtype | None = None) -> Scalar:
    """Convert a kernel's parameter to a scalar of `dtype`, by default its own working dtype."""
    (array,) = validate_float_arrays(**{name: value})
    return jnp.asarray(validate_shape(name, array, (), array.dtype if dtype is None else dtype))


def check_kernel_resolution(kernel: KernelLike | None, *tables: ArrayLike) -> None:
    """Require float64 if rounding the caller's `tables` is significant on the kernel's scale.

    That scale is the bandwidth, or else a typical distance. Either can be far below the range of
    the rows.
    """
    if kernel is None or isinstance(kernel, Linear) or is_float64_required():
        return
    has_sparse_distances = isinstance(kernel, Radial) and any(map(is_sparse_matrix, tables))
    arrays = [
        x if is_sparse_matrix(x) else to_real_array("x", x)
        for x in tables
        if not has_sparse_table(x)
    ]
    arrays = [x for x in arrays if (is_sparse_matrix(x) and is_concrete(x)) or is_rounded(x)]
    if not arrays:
        return
    rows = stack_strided_rows(arrays, _SAMPLED_ROW_COUNT)
    rows = rows[np.isfinite(rows).all(axis=1)]
    bandwidth = getattr(kernel, "bandwidth", None)
    with np.errstate(all="ignore"):
        if bandwidth is None or not is_concrete(bandwidth):
            distances = np.linalg.norm(rows - np.roll(rows, len(rows) // 8 + 1, axis=0), axis=1)
            bandwidth = np.median(distances[distances > 0]) if distances.any() else np.inf
        error = np.max(np.abs(rows.astype(np.float32) - rows), initial=0)
        scale = np.min(np.asarray(to_real_array("bandwidth", bandwidth), float))
        if has_sparse_distances:  # each is a difference of the rows' squared norms
            error += np.finfo(np.float32).eps * np.max(rows**2, initial=0) / scale
    if 0 < _MAX_ROUNDING_ERROR * scale < error:
        require_float64("float32 cannot resolve the rows on the scale of the kernel")


def needs_gram_matrix(kernel: KernelLike | None, rank: int | None) -> bool:
    """Whether the features come from the full Gram matrix, and so have a column per point."""
    return kernel is not None and rank is None and not isinstance(kernel, Linear)


def clamp_to_geometric_mean(diagonal: RowVector) -> RowVector:
    """Raise each ``k(x, x)`` to at least the geometric mean, giving the scale of its rounding."""
    return jnp.maximum(diagonal, _compute_geometric_mean(diagonal))


def _compute_geometric_mean(values: Vector) -> Scalar:
    """Compute the geometric mean of the positive `values`, or 1 if there are none."""
    logarithms = jnp.log(jnp.where(values > 0, values, 1))
    return jnp.exp(jnp.nan_to_num(jnp.mean(logarithms, where=values > 0)))


@jit_with_sharding()
def _compute_gram(kernel: Kernel, x: Table, y: Table) -> PairwiseMatrix:
    return kernel.compute_gram(x, y)


@jit_with_sharding()
def _compute_diagonal(kernel: Kernel, x: Table) -> RowVector:
    return kernel.compute_diagonal(x)


@jit_with_sharding()
def _resolve_parameters[K: Kernel](kernel: K, rows: Table, row_mask: Array | None) -> K:
    return kernel.resolve_parameters(rows, make_row_mask(rows, row_mask))
