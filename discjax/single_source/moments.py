"""The public functions of second moments: M(z), its norms, and the moments of streamed rows."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from discjax.core.blocks import compute_scatter_matrix, map_rows, reduce_rows, take_points
from discjax.core.devices import is_concrete, jit_with_sharding
from discjax.core.frames import check_same_columns, check_same_rows, get_column_names
from discjax.core.linalg import (
    BoolScalar,
    Matrix,
    RowVector,
    Scalar,
    SquareMatrix,
    Vector,
    all_finite,
    floor_to_power_of_two,
    mask_with_nan,
    matmul,
    outer,
    symmetrize,
)
from discjax.core.precision import (
    MIN_ACCURATE_MAGNITUDE,
    check_range,
    check_resolution,
    is_rounded,
    narrow_result,
    preserve_precision,
    require_float64,
    require_float64_if,
)
from discjax.core.rows import zero_unsafe_entries
from discjax.core.sparse import Table
from discjax.core.status import fill_nan_if_invalid
from discjax.core.validation import (
    ArrayLike,
    cast_array,
    check_square_fits,
    choose_working_dtype,
    order_by_names,
    validate_optional_shape,
    validate_shape,
    validate_table,
    validate_tables,
)
from discjax.kernels.embedding import Embedding
from discjax.kernels.functions import KernelLike
from discjax.single_source.data import (
    Moments,
    NamedMoments,
    SamplePair,
    StandardizedSamples,
    WeightedRows,
    exceeds_mean_tolerance,
    standardize_samples,
    to_original_units,
    validate_moments,
    validate_samples,
)
from discjax.single_source.kernel_features import attach_gram_gradient, map_to_features
from discjax.single_source.smoothing import is_valid_order

_MAX_RELATIVE_ERROR = 1e-3  # of a float32 result, by a pessimistic estimate
_SAMPLED_ROW_COUNT = 32


@preserve_precision
def discrepancy(
    source: ArrayLike,
    target: ArrayLike | Moments,
    weights: ArrayLike | None = None,
    *,
    target_weights: ArrayLike | None = None,
    kernel: KernelLike | None = None,
) -> Array:
    """Compute ``||M(z)||_2``, the discrepancy between two samples under the squared loss.

    For linear hypotheses of norm at most ``radius``, the papers' disc is ``4 radius^2`` times this.
    Reference: Mansour, Mohri and Rostamizadeh, "Domain adaptation: learning bounds and
    algorithms", 2009.

    Parameters
    ----------
    source : array, shape (m, d)
    target : array, shape (n, d), or Moments
    weights, target_weights : arrays, shapes (m,) and (n,), optional
        Normalized here; uniform by default. Rows of weight 0 are ignored.
    kernel : optional
        One of `discjax.kernels`, or a JAX function of two points. It is exact: for many rows,
        pass ``kernels.features(kernel, source, target, rank=rank)`` as the samples instead.

    Returns
    -------
    array, shape ()
        NaN if a row is not finite, a weight is negative or not finite, all weights of a sample are
        0, or the kernel is not positive semidefinite.

    Examples
    --------
    >>> import discjax as dj
    >>> float(dj.discrepancy([[1, -1], [-1, 1]], [[0, 0]]))
    2.0
    """
    samples = validate_samples(source, target, weights, target_weights, kernel=kernel)
    return _ensure_accuracy(*_compute_discrepancy(*map_to_features(samples, kernel), None))


@preserve_precision
def smooth_discrepancy(
    source: ArrayLike,
    target: ArrayLike | Moments,
    weights: ArrayLike | None = None,
    *,
    p: ArrayLike,
    target_weights: ArrayLike | None = None,
    kernel: KernelLike | None = None,
) -> Array:
    """Compute ``sqrt(2 G_p(M(z)))``, the Schatten 2p-norm of M(z), as a smooth training loss.

    It lies between `discrepancy` and ``d^(1/2p)`` times it, and its gradient acts on all the large
    eigenvalues at once. p = 1 gives the Frobenius norm; 2 to 8 suits gradient descent.

    Parameters
    ----------
    source, target, weights, target_weights, kernel
        As for `discrepancy`.
    p : number
        At least 1. It may be traced.

    Returns
    -------
    array, shape ()
        NaN where `discrepancy` is, and if p is not a finite number of at least 1.

    Examples
    --------
    >>> import discjax as dj
    >>> round(float(dj.smooth_discrepancy([[1, 0], [0, 1]], [[0, 0]], p=1)), 4)
    0.7071
    """
    samples = validate_samples(source, target, weights, target_weights, kernel=kernel)
    p = validate_shape("p", p, (), samples.source.dtype)
    return _ensure_accuracy(*_compute_discrepancy(*map_to_features(samples, kernel), p))


@jit_with_sharding()
def _compute_discrepancy(
    samples: SamplePair, embedding: Embedding | None, p: Scalar | None
) -> tuple[Scalar, BoolScalar]:
    standardized = standardize_samples(samples)
    norm = standardized.compute_discrepancy(p)
    is_valid = standardized.is_valid if p is None else standardized.is_valid & is_valid_order(p)
    value = mask_with_nan(is_valid, to_original_units(norm, standardized.scale))
    weights = samples.source_weights, samples.target_weights
    value = attach_gram_gradient(value, embedding, *weights, p=p)
    return value, _is_inaccurate(standardized, norm, has_gram=embedding is not None)


@preserve_precision
def moment_difference(
    source: ArrayLike,
    target: ArrayLike | Moments,
    weights: ArrayLike | None = None,
    *,
    target_weights: ArrayLike | None = None,
) -> Array:
    """Compute ``M(z) = M0 - sum_i z_i x_i x_i'``, where M0 is the target's second moment.

    Parameters
    ----------
    source, target, target_weights
        As for `discrepancy`.
    weights : array, shape (m,), optional
        z, uniform by default. Only this function uses them as given, neither normalized nor
        required to be positive, so that the derivative in ``z_i`` is ``-x_i x_i'``.

    Returns
    -------
    array, shape (d, d)
        NaN if a row or a weight is not finite, or `target_weights` are negative or all 0.

    Examples
    --------
    >>> import discjax as dj
    >>> dj.moment_difference([[1.0]], [[2.0]]).tolist()
    [[3.0]]
    """
    samples = validate_samples(source, target, weights, target_weights)
    check_square_fits(samples.source)
    return _ensure_accuracy(*_compute_moment_difference(samples))


@jit_with_sharding()
def _compute_moment_difference(samples: SamplePair) -> tuple[SquareMatrix, BoolScalar]:
    standardized = standardize_samples(samples, as_given=True)
    difference, center = standardized.compute_difference(), standardized.operator.center
    error: Scalar | float = 0.0
    if samples.source_weights is not None:
        difference += (1 - jnp.sum(samples.source_weights)) * outer(center, center)
        error = jnp.finfo(center.dtype).eps * jnp.sum(center**2)  # from rounding that sum
    is_inaccurate = _is_inaccurate(standardized, jnp.linalg.norm(difference), error=error)
    is_valid = standardized.is_valid
    return mask_with_nan(is_valid, to_original_units(difference, standardized.scale)), is_inaccurate


def _is_inaccurate(
    samples: StandardizedSamples,
    norm: Scalar,
    *,
    has_gram: bool = False,
    error: Scalar | float = 0.0,
) -> BoolScalar:
    """Test whether this `norm` of the scaled M(z) is lost to cancellation or is out of range."""
    eps, variances = jnp.finfo(norm.dtype).eps, jnp.diag(samples.covariance)
    offset, deviation = jnp.linalg.norm(samples.operator.center), jnp.sqrt(jnp.sum(variances))
    error += 4 * eps * deviation * (jnp.sqrt(jnp.max(variances)) + offset)
    # Rounding the input shifts each mean, but the errors of the rows average out.
    mean_error = 1.0 if samples.target is None else jnp.linalg.norm(samples.weights)
    error += eps * offset**2 * mean_error
    if has_gram:  # its rounding error adds to the square of the norm
        magnitude = offset**2 + jnp.linalg.norm(samples.covariance)
        error += eps * (offset**2 + deviation**2) * magnitude / (4 * norm)
    value = to_original_units(norm, samples.scale)
    is_in_range = (value > MIN_ACCURATE_MAGNITUDE) & (value < jnp.inf)
    return samples.is_valid & ~(is_in_range & (error <= _MAX_RELATIVE_ERROR * norm))


def _ensure_accuracy(result: Array, is_inaccurate: BoolScalar) -> Array:
    """Restart in float64 if `is_inaccurate`, and return `result` in the caller's dtype."""
    require_float64_if(is_inaccurate, result)
    return narrow_result(result)


@preserve_precision
def second_moment(x: ArrayLike, weights: ArrayLike | None = None) -> Array:
    """Compute the weighted mean of ``x_i x_i'``.

    Parameters
    ----------
    x : array, shape (n, d)
    weights : array, shape (n,), optional
        Normalized here; uniform by default. Rows of weight 0 are ignored.

    Returns
    -------
    array, shape (d, d)
        NaN if a weight is negative, all are 0, or a row is not finite.

    Examples
    --------
    >>> import discjax as dj
    >>> dj.second_moment([[1, 0], [0, 2]]).tolist()
    [[0.5, 0.0], [0.0, 2.0]]
    """
    x, weights = _validate_weighted_table("x", x, weights)
    return check_range(_compute_second_moment(x, weights), x)


def _validate_weighted_table(
    name: str, rows: ArrayLike, weights: ArrayLike | None
) -> tuple[Table, Array | None]:
    """Check and convert a table whose second moment will be computed, and its weights."""
    check_same_rows(**{name: rows}, weights=weights)
    (table,) = validate_tables(**{name: rows})
    check_square_fits(table)
    return table, validate_optional_shape("weights", weights, (len(table),), table.dtype)


@jit_with_sharding()
def _compute_second_moment(x: Table, weights: RowVector | None) -> SquareMatrix:
    sample = WeightedRows.from_weights(x, weights)
    weights, divisor = (None, len(x)) if weights is None else (sample.weights, 1)

    def sum_block(_: None, rows: Matrix, weights: RowVector | None) -> SquareMatrix:
        return compute_scatter_matrix(zero_unsafe_entries(rows, weights), weights) / divisor

    moment = symmetrize(reduce_rows(sum_block, None, x, weights, is_square=True))
    return mask_with_nan(sample.has_valid_weights & all_finite(moment), moment)


@preserve_precision
def quadratic_forms(x: ArrayLike, matrix: ArrayLike) -> Array:
    """Compute ``x_i' matrix x_i`` for each row. This is the adjoint of `second_moment`.

    Parameters
    ----------
    x : array, shape (n, d)
    matrix : array, shape (d, d)

    Returns
    -------
    array, shape (n,)

    Examples
    --------
    >>> import discjax as dj
    >>> dj.quadratic_forms([[1, 0], [0, 2]], [[1, 0], [0, -1]]).tolist()
    [1.0, -4.0]
    """
    matrix = order_by_names("matrix", matrix, tuple(get_column_names(x)))
    x = validate_table("x", x)
    check_resolution("x", x)
    x = cast_array(x, choose_working_dtype(x, matrix), allow_underflow=True)
    matrix = validate_shape("matrix", matrix, (x.shape[1],) * 2, x.dtype)
    forms, is_inaccurate = _compute_quadratic_forms(x, matrix)
    return _ensure_accuracy(check_range(forms, x, matrix), is_inaccurate)


@jit_with_sharding()
def _compute_quadratic_forms(x: Table, matrix: SquareMatrix) -> tuple[RowVector, BoolScalar]:
    def compute_forms(matrix: SquareMatrix, rows: Matrix) -> RowVector:
        return jnp.sum(matmul(rows, matrix) * rows, axis=1)

    forms = map_rows(compute_forms, matrix, x)
    indices = jnp.arange(0, len(x), -(-len(x) // _SAMPLED_ROW_COUNT))
    magnitudes = compute_forms(jnp.abs(matrix), jnp.abs(take_points(x, indices, axis=0)))
    errors = jnp.finfo(x.dtype).eps * magnitudes
    return forms, jnp.sum(errors) > _MAX_RELATIVE_ERROR * jnp.sum(jnp.abs(forms[indices]))


def reduce_to_moments(chunks: Iterable[ArrayLike | tuple[ArrayLike, ArrayLike]]) -> Moments:
    """Compute the mean and covariance of rows that arrive in chunks, to pass as a target.

    One chunk is in memory at a time. Each new chunk shape compiles a small program. The chunks are
    merged pairwise, as in Chan, Golub and LeVeque, "Algorithms for computing the sample variance:
    analysis and recommendations", 1983.

    Parameters
    ----------
    chunks : iterable of arrays of shape (n_i, d), or of tuples ``(rows, weights)``
        Dense or sparse. Weights are on one scale across the chunks, and 1 by default.

    Returns
    -------
    Moments
        NaN if a row is not finite, a weight is negative, or all weights are 0. They keep the
        column names of data frames, and are NumPy float64 arrays if float32 cannot represent them.

    Examples
    --------
    >>> import discjax as dj
    >>> mean, covariance = dj.reduce_to_moments([[[0.0], [2.0]], [[4.0], [6.0]]])
    >>> mean.tolist(), covariance.tolist()
    ([3.0], [[5.0]])
    """
    # One entry for each set bit of the chunk count, so that rounding grows as its logarithm.
    stack: list[_PartialSums] = []
    names: list[object] = []
    for number, chunk in enumerate(chunks, start=1):
        rows, weights = chunk if isinstance(chunk, tuple) else (chunk, None)
        names = names or get_column_names(rows)
        check_same_columns({"earlier chunks": names, f"chunk {number}": get_column_names(rows)})
        sums = _sum_chunk(rows, weights)
        if stack and len(sums.origin) != len(stack[0].origin):
            raise ValueError(
                f"chunk {number} has {len(sums.origin)} columns, but the first had "
                f"{len(stack[0].origin)}"
            )
        for _ in range((number & -number).bit_length() - 1):
            sums = _merge_sums(stack.pop(), sums)
        stack.append(jax.block_until_ready(sums))  # or pending chunks would accumulate in memory
    if not stack:
        raise ValueError("chunks is empty")
    total = stack.pop()
    while stack:
        total = _merge_sums(stack.pop(), total)
    moments = _convert_to_moments(total)
    return NamedMoments.tree_unflatten(tuple(names), moments) if names else moments


class _PartialSums(NamedTuple):
    """Weighted sums over `_get_divisor(mass)`, which are linear in the weights even at mass 0."""

    mass: Scalar
    origin: Vector  # a constant near the mean, which avoids cancellation under an offset
    shift: Vector  # the sum of the rows minus the origin
    scatter: SquareMatrix  # the sum of their outer products


# An iterator cannot be read twice, so each of these three steps restarts in float64 on its own.
@preserve_precision
def _sum_chunk(rows: ArrayLike, weights: ArrayLike | None) -> _PartialSums:
    return _check_sum_accuracy(_compute_sums(*_validate_weighted_table("chunk", rows, weights)))


@preserve_precision
def _merge_sums(first: _PartialSums, second: _PartialSums) -> _PartialSums:
    if is_rounded(first.origin) or is_rounded(second.origin):
        require_float64("float32 cannot represent the moments of a chunk")
    dtype = choose_working_dtype(first.origin, second.origin)
    first, second = jax.tree.map(lambda x: cast_array(x, dtype), (first, second))
    return _check_sum_accuracy(_add_sums(first, second))


@preserve_precision
def _convert_to_moments(total: _PartialSums) -> Moments:
    if not is_rounded(total.origin):
        return _normalize_sums(total)
    # One chunk, such as a single row, can need float64 although the total does not.
    mean, covariance = total.origin + total.shift, total.scatter - outer(total.shift, total.shift)
    moments = validate_moments(mean, covariance, len(mean), choose_working_dtype(mean))
    return fill_nan_if_invalid(total.mass > 0, moments)


def _check_sum_accuracy(sums: _PartialSums) -> _PartialSums:
    """Return `sums`, or require float64 if the mean is unresolved or the rest is out of range."""
    if sums.origin.dtype == np.float32 and is_concrete(sums):
        mass, origin, shift, covariance = map(np.asarray, sums)
        errors = np.abs(origin + shift) * np.finfo(np.float32).eps / 2
        variance = np.max(np.diag(covariance))
        is_out_of_range = np.inf in (mass, variance) or 0 < variance < MIN_ACCURATE_MAGNITUDE
        is_inaccurate = is_out_of_range or exceeds_mean_tolerance(errors, covariance)
        require_float64_if(is_inaccurate, sums.origin)
    return sums


def _get_divisor(mass: Scalar) -> Scalar:
    return lax.stop_gradient(jnp.where(mass > 0, mass, 1))


@jit_with_sharding()
def _compute_sums(table: Table, weights: RowVector | None) -> _PartialSums:
    rows, mass = WeightedRows.from_weights(table, None), jnp.full((), len(table), table.dtype)
    if weights is not None:
        mass = mask_with_nan(jnp.all(weights >= 0), jnp.sum(weights))
        rows = rows._replace(weights=weights / _get_divisor(mass), is_uniform=False)
    origin, max_deviation = rows.compute_mean_and_max_deviation()
    origin = zero_unsafe_entries(origin[None, :], mass[None])[0]  # at mass 0 it is the first row
    scale = floor_to_power_of_two(jnp.where(max_deviation > 0, max_deviation, 1))
    scatter, shift = rows.compute_moments(origin, scale)
    return _PartialSums(mass, origin, shift * scale, symmetrize(scatter) * scale * scale)


@jit_with_sharding()
def _add_sums(first: _PartialSums, second: _PartialSums) -> _PartialSums:
    mass = first.mass + second.mass
    divisor = _get_divisor(mass)
    start = jnp.where(first.mass < second.mass, second.origin, first.origin)
    mean_shift = sum(x.mass / divisor * (x.origin - start) for x in (first, second))
    origin = lax.stop_gradient(start + mean_shift)

    def recenter_sums(sums: _PartialSums) -> tuple[Vector, SquareMatrix]:
        offset, factor = sums.origin - origin, _get_divisor(sums.mass) / divisor
        shift, offset_sum = factor * sums.shift, sums.mass / divisor * offset
        scatter = factor * sums.scatter + symmetrize(outer(2 * shift + offset_sum, offset))
        return shift + offset_sum, scatter

    return _PartialSums(mass, origin, *map(jnp.add, recenter_sums(first), recenter_sums(second)))


@jit_with_sharding()
def _normalize_sums(total: _PartialSums) -> Moments:
    factor = _get_divisor(total.mass) / total.mass  # 1, with the derivative of the normalization
    shift = factor * total.shift
    covariance = factor * total.scatter - outer(shift, shift)
    return fill_nan_if_invalid(total.mass > 0, Moments(total.origin + shift, covariance))
