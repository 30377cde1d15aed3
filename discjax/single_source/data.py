"""The source and target samples: validation, row weights, centering and scaling."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from discjax.core.blocks import (
    compute_scatter_matrix,
    map_blocks,
    materialize_table,
    reduce_rows,
    scale_rows,
    take_points,
)
from discjax.core.derivatives import attach_gradient
from discjax.core.devices import is_concrete
from discjax.core.frames import check_same_rows, get_column_names, get_labels
from discjax.core.linalg import (
    BoolScalar,
    Indices,
    Matrix,
    RowVector,
    Scalar,
    SquareMatrix,
    Vector,
    all_finite,
    cholesky,
    estimate_largest_eigenvalue,
    floor_to_power_of_two,
    identity_like,
    matmul,
    matvec,
    orthonormalize,
    symmetrize,
)
from discjax.core.precision import check_resolution, is_rounded, require_float64
from discjax.core.rows import (
    are_valid_weights,
    normalize_weights,
    zero_unsafe_entries,
)
from discjax.core.sparse import SparseRows, Table, sum_over_row_pairs
from discjax.core.status import Checks, Conditions
from discjax.core.validation import (
    ArrayLike,
    cast_array,
    choose_working_dtype,
    is_wide,
    order_by_names,
    validate_optional_shape,
    validate_shape,
    validate_table,
    validate_tables,
)
from discjax.kernels.functions import KernelLike, check_kernel_resolution
from discjax.single_source.moment_operator import (
    MomentOperator,
    Points,
    StreamedColumns,
    combine_centered_moments,
    compute_weighted_sums,
)
from discjax.single_source.smoothing import compute_curvature_factor, compute_matrix_norm

_MAX_MEAN_ERROR = 1e-5  # in standard deviations


class Moments(NamedTuple):
    """A target given by its mean and covariance instead of its rows.

    If they are a series and a frame, or were reduced from frames, they are aligned by name with the
    columns of a source frame.

    Attributes
    ----------
    mean : array, shape (d,)
    covariance : array, shape (d, d)
        Normalized by n, not n - 1: ``numpy.cov(x, rowvar=False, bias=True)``.
    """

    mean: ArrayLike
    covariance: ArrayLike


@jax.tree_util.register_pytree_node_class
class NamedMoments(Moments):
    """`Moments` with column names, which are static and are not a field of the tuple."""

    columns: tuple[Any, ...] = ()

    def tree_flatten(self) -> tuple[tuple[ArrayLike, ...], tuple[Any, ...]]:
        return tuple(self), self.columns

    @classmethod
    def tree_unflatten(cls, columns: tuple[Any, ...], fields: Any) -> Self:
        moments = cls(*fields)
        moments.columns = columns
        return moments

    def _replace(self, **changes: ArrayLike) -> Self:
        return self.tree_unflatten(self.columns, super()._replace(**changes))


class SamplePair(NamedTuple):
    """The caller's arrays in one float dtype. Their shapes are checked, and their values not."""

    source: Table
    target: Table | Moments
    source_weights: RowVector | None
    target_weights: RowVector | None

    @property
    def dimension(self) -> int:
        """The dimension to compute in: that of the points' span, if there are far more columns."""
        source_count, column_count = self.source.shape
        if isinstance(self.target, Moments):
            return column_count
        span_size = source_count + len(self.target) + 1
        return span_size if is_wide(span_size, column_count) else column_count


def validate_samples(
    source: ArrayLike,
    target: ArrayLike | Moments,
    source_weights: ArrayLike | None,
    target_weights: ArrayLike | None,
    *,
    weights_name: str = "weights",
    kernel: KernelLike | None = None,
) -> SamplePair:
    """Check and convert the arguments that every function of two samples takes."""
    check_same_rows(source=source, **{weights_name: source_weights})
    if isinstance(target, Moments):
        if target_weights is not None:
            raise ValueError("target_weights must be None if target is a Moments")
        labels = get_labels(target.mean) or get_labels(target.covariance)
        labels = labels or getattr(target, "columns", ())
        names = tuple(get_column_names(source)) or labels
        mean = order_by_names("the target's mean", target.mean, names, labels)
        covariance = order_by_names("the target's covariance", target.covariance, names, labels)
        source = validate_table("source", source)
        check_resolution("source", source)
        dtype = choose_working_dtype(source, mean, covariance)
        source = cast_array(source, dtype, allow_underflow=True)
        target = validate_moments(mean, covariance, source.shape[1], dtype)
    else:
        check_same_rows(target=target, target_weights=target_weights)
        tables = validate_tables(source=source, target=target)
        check_kernel_resolution(kernel, source, target)
        (source, target), dtype = tables, tables[0].dtype
        shape = (len(target),)
        target_weights = validate_optional_shape("target_weights", target_weights, shape, dtype)
    source_weights = validate_optional_shape(weights_name, source_weights, (len(source),), dtype)
    return SamplePair(source, target, source_weights, target_weights)


def validate_moments(
    mean: ArrayLike, covariance: ArrayLike, column_count: int, dtype: np.dtype
) -> Moments:
    """Check the shapes and convert to `dtype`. Require float64 if that cannot resolve the mean."""
    moments = Moments(
        validate_shape("the target's mean", mean, (column_count,), dtype),
        validate_shape("the target's covariance", covariance, (column_count,) * 2, dtype),
    )
    if is_rounded(mean) and is_concrete(covariance):
        with np.errstate(invalid="ignore"):
            if exceeds_mean_tolerance(np.abs(moments.mean - mean), covariance):
                require_float64("float32 cannot resolve the target's mean")
    return moments


def exceeds_mean_tolerance(errors: ArrayLike, covariance: ArrayLike) -> bool:
    """Test whether a mean's `errors` matter. A constant column uses the largest deviation."""
    deviations = np.sqrt(np.abs(np.diag(np.asarray(covariance))))
    scales = np.where(deviations > 0, deviations, deviations.max())
    return bool(np.any(errors > _MAX_MEAN_ERROR * scales))


def make_sample_checks(
    name: str, dtype: np.dtype, has_valid_weights: BoolScalar, is_finite: BoolScalar
) -> Conditions:
    """Pair the two checks on the values of a sample with their error messages."""
    return {
        f"{name}_weights must be finite, non-negative and not all zero": has_valid_weights,
        f"{name} holds NaN or infinity in {dtype}": is_finite,
    }


class WeightedRows(NamedTuple):
    """Rows with normalized weights. A row of weight 0 may contain any value, including NaN."""

    rows: Table
    weights: RowVector
    has_valid_weights: BoolScalar
    is_uniform: bool = False

    @classmethod
    def from_weights(cls, rows: Table, weights: RowVector | None) -> "WeightedRows":
        """Normalize `weights`. None means uniform weights."""
        if weights is None:
            uniform = jnp.full(len(rows), 1 / len(rows), rows.dtype)
            return cls(rows, uniform, jnp.bool_(True), is_uniform=True)
        return cls(rows, normalize_weights(weights), are_valid_weights(weights))

    def make_checks(self, name: str, max_deviation: Scalar) -> Conditions:
        """Check the values, given the result of `compute_max_deviation`."""
        is_finite = max_deviation < jnp.inf
        return make_sample_checks(name, self.rows.dtype, self.has_valid_weights, is_finite)

    def compute_mean_and_max_deviation(self) -> tuple[Vector, Scalar]:
        """Compute the weighted mean and, within a factor 2, the maximum deviation from it.

        One pass measures both from one of the rows, which avoids cancellation under an offset.
        Both are treated as constants under differentiation.
        """
        table, weights = lax.stop_gradient((self.rows, self.weights))
        # The compiler can take seconds to find the first of many constant weights.
        first_index = jnp.zeros(1, int) if self.is_uniform else jnp.argmax(weights > 0)[None]
        origin = take_points(table, first_index, axis=0)[0]

        def measure_block(origin: Vector, rows: Matrix, weights: RowVector) -> tuple[Array, Array]:
            shift = jnp.sum(scale_rows(_compute_deviations(origin, rows, weights), weights), axis=0)
            return shift, _compute_max_deviation(origin, rows, weights)

        shift, max_deviation = reduce_rows(
            measure_block,
            origin,
            table,
            weights,
            combine=lambda left, right: (left[0] + right[0], jnp.maximum(left[1], right[1])),
        )
        return origin + shift, max_deviation

    def compute_max_deviation(self, center: Vector) -> Scalar:
        """Compute the largest absolute deviation of an entry from `center`; infinite on NaN."""
        arrays = lax.stop_gradient((center, self.rows, self.weights))
        return reduce_rows(_compute_max_deviation, *arrays, combine=jnp.maximum)

    def standardize_columns(
        self, center: Vector, scale: Scalar, zero_masked_rows: bool
    ) -> Points | StreamedColumns:
        """Compute ``(+-x - center) / scale`` in columns, with the signs of `_align_row_signs`."""
        if isinstance(self.rows, SparseRows):
            return _SparseColumns(self.rows, self.weights, center, scale, zero_masked_rows)
        standardize_block = partial(_standardize_columns, center, scale, zero_masked_rows)
        return map_blocks(standardize_block, self.rows, self.weights, axis=0)

    def compute_moments(
        self, center: Vector, scale: Scalar, *, align_signs: bool = False
    ) -> tuple[SquareMatrix, Vector]:
        """Compute the second and first moments of ``(x - center) / scale``."""

        def sum_block(
            transform: tuple[Vector, Scalar], rows: Matrix, weights: RowVector | None
        ) -> tuple[SquareMatrix, Vector]:
            rows = _align_row_signs(rows, transform[0]) if align_signs else rows
            rows = _standardize_rows(rows, weights, *transform)
            return compute_scatter_matrix(rows, weights), jnp.sum(scale_rows(rows, weights), axis=0)

        weights, divisor = (None, len(self.rows)) if self.is_uniform else (self.weights, 1)
        second, first = reduce_rows(sum_block, (center, scale), self.rows, weights, is_square=True)
        return second / divisor, first / divisor


def stack_signed_weights(source: WeightedRows, target: WeightedRows) -> RowVector:
    """Concatenate the coefficients of the source's and then the target's points in M(z)."""
    return jnp.concatenate([-source.weights, target.weights])


class StandardizedSamples(NamedTuple):
    """Both samples minus the target's mean, in units of `scale`."""

    operator: MomentOperator  # of the source
    source: WeightedRows  # in the caller's units
    target: WeightedRows | None  # in the caller's units; None if the target is a `Moments`
    target_moment: SquareMatrix  # M0, minus the same ``center center'`` as the operator's matrices
    covariance: SquareMatrix  # of the target
    scale: Scalar
    checks: Conditions
    basis: Matrix | None  # the orthonormal basis of the coordinates, unless they are the caller's

    @property
    def weights(self) -> RowVector:
        """The source's weights."""
        return self.source.weights

    @property
    def is_valid(self) -> BoolScalar:
        """Whether every check passed."""
        return Checks.from_conditions(self.checks).is_valid

    def replace_weights(self, weights: RowVector) -> "StandardizedSamples":
        """Return the samples with other source weights, in the same coordinates."""
        return self._replace(source=self.source._replace(weights=weights, is_uniform=False))

    def compute_difference(self) -> SquareMatrix:
        """Compute M(z) at `weights`. For one pass, centering by block beats storing the columns."""
        if self.basis is not None:
            return self.target_moment - self.operator.apply_forward(self.weights)
        center = self.operator.center
        moments = self.source.compute_moments(center * self.scale, self.scale, align_signs=True)
        return self.target_moment - combine_centered_moments(*moments, center)

    def compute_discrepancy(self, p: Scalar | None = None) -> Scalar:
        """Compute the spectral norm of M(z), or its Schatten 2p-norm, with two derivatives."""
        difference = self.compute_difference()
        norm = compute_matrix_norm(difference, p)
        if self.basis is None:
            return norm
        factor = compute_curvature_factor(difference, norm, p)
        curvature_term = jnp.sum(matmul(self.compute_off_span_block(), factor) ** 2)
        return attach_gradient(norm, norm + curvature_term)

    def compute_off_span_block(self) -> Matrix:
        """Compute ``(I - BB') M(z) B`` for the constant `basis` B of wide rows.

        Its value is 0. Its derivative in the rows rotates the eigenvectors out of the span of B,
        which completes the second derivative of a norm of M(z).
        """
        assert self.basis is not None
        assert self.target is not None
        weights = lax.stop_gradient(stack_signed_weights(self.source, self.target))
        tables = [materialize_table(x.rows, axis=0) for x in (self.source, self.target)]
        rows = zero_unsafe_entries(jnp.concatenate(tables) / self.scale, weights)
        constant_rows, basis = lax.stop_gradient((rows, self.basis))
        coordinates = scale_rows(matmul(constant_rows, basis), weights)
        product = matmul((rows - constant_rows).T, coordinates)
        return product - matmul(basis, matmul(basis.T, product))


def standardize_samples(
    samples: SamplePair,
    *,
    as_given: bool = False,
    zero_masked_rows: bool = False,
    basis: Matrix | None = None,
) -> StandardizedSamples:
    """Center and scale both samples, so that no offset causes cancellation and no square overflows.

    `as_given` keeps the caller's coordinates and source weights. Source rows of weight 0 are kept,
    so that their weights have derivatives, unless `zero_masked_rows`. Wide rows are expressed in
    `basis`, or else in a basis of their span.
    """
    source, target = WeightedRows.from_weights(samples.source, samples.source_weights), None
    if as_given and (weights := samples.source_weights) is not None:
        source = WeightedRows(samples.source, weights, all_finite(weights))
    if isinstance(samples.target, Moments):
        center, covariance = samples.target
        target_deviation = jnp.sqrt(jnp.max(jnp.abs(covariance)))
        is_finite = all_finite(center) & all_finite(covariance)
        checks = {"the target's Moments hold NaN or infinity": is_finite}
    else:
        target = WeightedRows.from_weights(samples.target, samples.target_weights)
        # Any center gives the same M(z).
        center, target_deviation = target.compute_mean_and_max_deviation()
        checks = target.make_checks("target", target_deviation)
    source_deviation = source.compute_max_deviation(center)
    checks |= source.make_checks("source", source_deviation)

    limits = jnp.finfo(center.dtype)
    resolution = limits.eps * jnp.max(jnp.abs(center))
    # An outlier in the source must not make the other rows' fourth powers underflow.
    deviation = jnp.maximum(source_deviation / 1024, target_deviation)
    scale = floor_to_power_of_two(jnp.maximum(deviation, resolution))
    columns = source.standardize_columns(center, scale, zero_masked_rows)
    operator = MomentOperator(columns, center / scale)
    if target is None:
        covariance = moment = symmetrize(to_scaled_units(covariance, scale))
        constant = lax.stop_gradient(covariance)
        rounding = limits.eps**0.5 * estimate_largest_eigenvalue(constant) + limits.tiny**0.5
        factor = cholesky(constant + rounding * identity_like(constant))
        checks["the target's covariance must be positive semidefinite"] = all_finite(factor)
    elif not as_given and samples.dimension < len(center):
        rows = materialize_table(target.rows, axis=0)  # wide sparse rows arrive as kernel features
        target_columns = _standardize_rows(rows, target.weights, center, scale).T
        points = [operator.center[:, None], operator.dense_columns, target_columns]
        if basis is None:  # it spans the eigenvectors of M(z), so a constant one gives the gradient
            basis = orthonormalize(lax.stop_gradient(jnp.concatenate(points, axis=1)))
        operator = operator.project_onto(basis)
        covariance, mean = compute_weighted_sums(matmul(basis.T, target_columns), target.weights)
        moment = combine_centered_moments(covariance, mean, operator.center)
    else:
        covariance, mean = target.compute_moments(center, scale)
        moment = combine_centered_moments(covariance, mean, operator.center)
    return StandardizedSamples(operator, source, target, moment, covariance, scale, checks, basis)


def to_original_units(quadratic: Array, scale: Scalar) -> Array:
    """Multiply by the square of `scale`, which itself may overflow."""
    return lax.optimization_barrier(quadratic * scale) * scale


def to_scaled_units(quadratic: Array, scale: Scalar) -> Array:
    """Divide by the square of `scale`, which itself may overflow."""
    return lax.optimization_barrier(quadratic / scale) / scale


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _SparseColumns(StreamedColumns):
    """Sparse rows that are standardized by block, since centering makes them dense."""

    rows: SparseRows
    weights: RowVector
    center: Vector
    scale: Scalar
    zero_masked_rows: bool = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.shape[1], len(self.rows)

    def materialize_points(self, indices: Indices) -> Points:
        rows, weights = self.rows.materialize_points(indices), self.weights[indices]
        return _standardize_columns(self.center, self.scale, self.zero_masked_rows, rows, weights)

    def project_onto(self, basis: Matrix) -> Points:
        rows = self.rows.mask_rows(self.weights != 0)
        products = sum_over_row_pairs(jnp.multiply, rows, basis.T).T
        offsets = jnp.where(self.weights[None, :] != 0, matvec(basis.T, self.center)[:, None], 0)
        return (products - offsets) / self.scale


def _standardize_rows(
    rows: Matrix, weights: RowVector | None, center: Vector, scale: Scalar
) -> Matrix:
    return zero_unsafe_entries((rows - center[None, :]) / scale, weights)


def _standardize_columns(
    center: Vector, scale: Scalar, zero_masked_rows: bool, rows: Matrix, weights: RowVector
) -> Points:
    columns = _standardize_rows(_align_row_signs(rows, center), weights, center, scale).T
    return jnp.where(weights[None, :] != 0, columns, 0) if zero_masked_rows else columns


def _align_row_signs(rows: Matrix, center: Vector) -> Matrix:
    """Negate each row whose negative is nearer to `center`. Both signs give the same ``x x'``."""
    direction = center / floor_to_power_of_two(jnp.max(jnp.abs(center)))
    return jnp.where(matvec(rows, direction)[:, None] < 0, -rows, rows)


def _compute_deviations(center: Vector, rows: Matrix, weights: RowVector) -> Matrix:
    return jnp.where(weights[:, None] != 0, rows - center[None, :], 0)


def _compute_max_deviation(center: Vector, rows: Matrix, weights: RowVector) -> Scalar:
    distances = jnp.abs(_compute_deviations(center, rows, weights))
    return jnp.max(jnp.where(distances < jnp.inf, distances, jnp.inf))
