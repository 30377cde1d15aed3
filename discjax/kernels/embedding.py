"""The features of a source and a target under a kernel, and the checks on its Gram matrix."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from discjax.core.derivatives import attach_gradient
from discjax.core.devices import jit_with_sharding
from discjax.core.frames import check_same_rows
from discjax.core.linalg import (
    BoolScalar,
    Matrix,
    RowMask,
    RowVector,
    Scalar,
    SquareMatrix,
    Vector,
    all_finite,
    divide_or_zero,
    eigh,
    floor_to_power_of_two,
    get_eigh_tolerance,
    mask_with_nan,
    matmul,
    symmetrize,
)
from discjax.core.precision import is_rounded, preserve_precision, require_float64_if
from discjax.core.rows import make_row_mask, sanitize_masked_rows, subsample_rows
from discjax.core.sparse import (
    Table,
    compute_row_max_norms,
    drop_empty_columns,
    has_sparse_table,
    is_dense_table,
    stack_tables,
)
from discjax.core.status import Checks, Conditions, raise_on_failure
from discjax.core.validation import (
    ArrayLike,
    check_factorization_fits,
    is_wide,
    order_by_names,
    should_densify,
    to_dense_table,
    validate_float_arrays,
    validate_optional_shape,
    validate_static_int,
    validate_tables,
)
from discjax.kernels.functions import (
    DotProduct,
    Kernel,
    KernelLike,
    Linear,
    Radial,
    as_kernel,
    check_kernel_resolution,
    clamp_to_geometric_mean,
)
from discjax.kernels.low_rank import fit_nystrom, validate_rank

FACTORIZATION_MATRIX_COUNT = 6  # peak memory of a factorization, in copies of the Gram matrix

_NOT_FINITE_MESSAGE = "the kernel's values hold NaN or infinity"
_INDEFINITE_MESSAGE = "the kernel is not positive semi-definite on these rows"
_CHECKED_ROW_COUNT = 128
_MIN_ROUNDING_MULTIPLE = 1e4


class EmbeddedSample(NamedTuple):
    """One sample's features, all NaN if a check failed, and ``k(x, x)`` at its rows."""

    features: Matrix
    diagonal: RowVector

    @property
    def residuals(self) -> RowVector:
        """Each point's squared distance from the span of the features, plus its rounding error."""
        distances = jnp.maximum(self.diagonal - jnp.sum(self.features**2, axis=1), 0)
        return distances + 8 * jnp.finfo(distances.dtype).eps * self.diagonal


class Embedding(NamedTuple):
    """The features of both samples in one coordinate system."""

    source: EmbeddedSample
    target: EmbeddedSample
    gram: SquareMatrix | None  # of the stacked samples; None for low-rank features
    kernel: Kernel  # with its parameters resolved
    checks: Checks
    is_resolved: BoolScalar  # this and `variation` are from `_measure_variation`
    variation: Scalar


@preserve_precision
def features(
    kernel: KernelLike,
    source: ArrayLike,
    target: ArrayLike,
    *,
    rank: int | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Compute features whose inner products are the kernel's values.

    The witness of a solve with the same arguments is expressed in these coordinates.

    Parameters
    ----------
    kernel : a kernel, or a JAX function of two points
    source, target : arrays, shapes (m, d) and (n, d)
    rank : int, optional
        Project onto the span of this many of the points, in time and memory linear in the rows.
    source_weights, target_weights : arrays, shapes (m,) and (n,), optional
        Only their zeros matter: those rows are padding, and change no other row's features.

    Returns
    -------
    arrays, shapes (m, r) and (n, r)
        r is m + n, or `rank` if that is less. The linear kernel returns the rows themselves,
        unless `rank` is below d or they are sparse and far wider than m + n. The features are NaN
        if a row is not finite, a parameter is out of range or the kernel is not positive
        semi-definite.

    Examples
    --------
    >>> import discjax as dj
    >>> source, target = dj.kernels.features(dj.kernels.Polynomial(2), [[1.0]], [[2.0]])
    >>> round(float((source * target).sum()), 3)
    9.0
    """
    check_same_rows(source=source, source_weights=source_weights)
    check_same_rows(target=target, target_weights=target_weights)
    tables = validate_tables(source=source, target=target)
    check_kernel_resolution(kernel, source, target)
    source, target = tables
    dtype = source.dtype
    source_weights = validate_optional_shape(
        "source_weights", source_weights, (len(source),), dtype
    )
    target_weights = validate_optional_shape(
        "target_weights", target_weights, (len(target),), dtype
    )
    if (rows := get_linear_features(kernel, source, target, rank)) is not None:
        return to_dense_table("source", rows[0]), to_dense_table("target", rows[1])
    embedding = embed_samples(kernel, source, target, source_weights, target_weights, rank=rank)
    return embedding.source.features, embedding.target.features


@preserve_precision
def features_from_gram(gram: ArrayLike, num_source: int) -> tuple[Array, Array]:
    """Compute source and target features from a precomputed Gram matrix.

    Parameters
    ----------
    gram : array, shape (m + n, m + n)
        The kernel's values among all the points, the source's first.
    num_source : int
        m, which is static.

    Returns
    -------
    arrays, shapes (m, m + n) and (n, m + n)
        Those of a float64 `gram` are float64: NumPy arrays, unless x64 is on.

    Raises
    ------
    ValueError
        On a wrong shape. Also if the matrix is not finite, symmetric and positive semi-definite,
        unless the call is being traced: then the features are NaN.

    Examples
    --------
    >>> import discjax as dj
    >>> source, target = dj.kernels.features_from_gram([[1.0, 2.0], [2.0, 4.0]], 1)
    >>> round(float(dj.discrepancy(source, target)), 3)
    3.0
    """
    unrounded_gram = order_by_names("gram", gram)
    (gram,) = validate_float_arrays(gram=unrounded_gram)
    if gram.ndim != 2 or gram.shape[0] != gram.shape[1]:
        raise ValueError(
            "gram must be square, with a row for each source point and then each target point, "
            f"but its shape is {gram.shape}"
        )
    if validate_static_int("num_source", num_source, minimum=1) >= len(gram):
        raise ValueError(
            f"num_source must be less than the {len(gram)} rows of gram, but it is {num_source}"
        )
    # The features would have the square root of the rounding error, unknown to any solver.
    require_float64_if(is_rounded(unrounded_gram), gram)
    check_factorization_fits(len(gram), gram, matrix_count=FACTORIZATION_MATRIX_COUNT)
    rows, checks = _embed_gram(gram)
    raise_on_failure(checks)  # a solver given NaN features could not report the cause
    return rows[:num_source], rows[num_source:]


def get_linear_features(
    kernel: KernelLike, source: Table, target: Table, rank: int | None
) -> tuple[Table, Table] | None:
    """Return the rows if they are their own features, which avoids rounding a Gram matrix.

    That requires a linear kernel at full rank. Wide sparse tables qualify only if they are small,
    or no longer wide, without their empty columns. In any other case, return None.
    """
    if not isinstance(kernel, Linear):
        return None
    if rank is not None and validate_static_int("rank", rank, minimum=1) < source.shape[1]:
        return None
    span_dimension = len(source) + len(target) + 1
    if not has_sparse_table(source, target) or not is_wide(span_dimension, source.shape[1]):
        return source, target
    source, target = drop_empty_columns(source, target)
    if should_densify(source.shape) and should_densify(target.shape):
        return to_dense_table("source", source), to_dense_table("target", target)
    return None if is_wide(span_dimension, source.shape[1]) else (source, target)


def embed_samples(
    kernel: KernelLike,
    source: Table,
    target: Table,
    source_weights: Array | None,
    target_weights: Array | None,
    *,
    rank: int | None,
    matrix_count: int = FACTORIZATION_MATRIX_COUNT,
) -> Embedding:
    """Compute the features of validated tables.

    Raise `ValueError` unless memory fits `matrix_count` square matrices as wide as the features.
    """
    kernel, row_count = as_kernel(kernel), len(source) + len(target)
    rank = validate_rank(rank, row_count)
    advice = "kernel=dj.kernels.Linear(), " if isinstance(kernel, Linear) else ""
    check_factorization_fits(row_count, source, matrix_count=matrix_count, rank=rank, advice=advice)
    if has_sparse_table(source, target) and kernel.ignores_zero_columns:
        source, target = drop_empty_columns(source, target)
    embedding, needs_float64 = _compute_embedding(
        kernel, source, target, source_weights, target_weights, rank
    )
    require_float64_if(needs_float64, embedding.source.features)
    return embedding


def check_gram_subsample(kernel: Kernel, rows: Table, row_mask: RowMask) -> Conditions:
    """Run the checks of `_factor_gram` on a subsample, in place of the whole Gram matrix."""
    sample, is_sampled = subsample_rows(lax.stop_gradient(rows), row_mask, _CHECKED_ROW_COUNT)
    return _factor_gram(kernel.compute_gram(sample, sample), is_sampled).checks


@jit_with_sharding()
def _embed_gram(gram: SquareMatrix) -> tuple[SquareMatrix, Checks]:
    # A caller's float64 matrix may have been computed or stored with float32 precision.
    factorization = _factor_gram(gram, jnp.ones(len(gram), bool), check_dtype=np.float32)
    checks = Checks.from_conditions(factorization.checks)
    return mask_with_nan(checks.is_valid, factorization.compute_features(gram)), checks


@jit_with_sharding(5)
def _compute_embedding(
    kernel: Kernel,
    source: Table,
    target: Table,
    source_weights: Float[Array, " source"] | None,
    target_weights: Float[Array, " target"] | None,
    rank: int | None,
) -> tuple[Embedding, BoolScalar]:
    """Return the embedding, and whether the inputs are valid but need more precision."""
    rows = stack_tables(source, target)
    row_mask = jnp.concatenate(
        [make_row_mask(source, source_weights), make_row_mask(target, target_weights)]
    )
    slices = {"source": slice(len(source)), "target": slice(len(source), None)}
    is_valid_row = (compute_row_max_norms(rows) < jnp.inf) | ~row_mask
    input_checks = {
        f"{name} holds NaN or infinity in {rows.dtype}": jnp.all(is_valid_row[indices])
        for name, indices in slices.items()
    }

    kernel = kernel.resolve_parameters(rows, row_mask)
    points = sanitize_masked_rows(rows, row_mask, kernel.compute_diagonal(rows))
    diagonal = kernel.compute_diagonal(points)
    if rank is None:
        gram = kernel.compute_gram(points, points)
        factorization = _factor_gram(gram, row_mask)
        features, gram_checks = factorization.compute_features(gram), factorization.checks
    else:
        gram, features = None, fit_nystrom(kernel, rows, rank, row_mask).transform(points)
        gram_checks = _check_low_rank_features(kernel, rows, row_mask, features, diagonal)

    is_resolved, variation = _measure_variation(kernel, rows, row_mask, features)
    is_resolved &= gram_checks[_NOT_FINITE_MESSAGE]
    input_checks |= kernel.checks()
    needs_float64 = Checks.from_conditions(input_checks).is_valid & ~is_resolved
    checks = Checks.from_conditions(input_checks | gram_checks)
    features = mask_with_nan(checks.is_valid, features)
    samples = [EmbeddedSample(features[indices], diagonal[indices]) for indices in slices.values()]
    embedding = Embedding(samples[0], samples[1], gram, kernel, checks, is_resolved, variation)
    return embedding, needs_float64


def _check_low_rank_features(
    kernel: Kernel, rows: Table, row_mask: RowMask, features: Matrix, diagonal: RowVector
) -> Conditions:
    """Check a subsample's Gram matrix, and that no feature's squared norm exceeds ``k(x, x)``."""
    checks = check_gram_subsample(kernel, rows, row_mask)
    squared_norms = jnp.where(row_mask, jnp.sum(features**2, axis=1), 0)
    diagonal = jnp.where(row_mask, diagonal, 0)
    tolerance = jnp.finfo(diagonal.dtype).eps ** (1 / 4) * clamp_to_geometric_mean(diagonal)
    checks[_NOT_FINITE_MESSAGE] &= all_finite(squared_norms) & all_finite(diagonal)
    checks[_INDEFINITE_MESSAGE] &= jnp.all(squared_norms <= diagonal + tolerance)
    return checks


def _measure_variation(
    kernel: Kernel, rows: Table, row_mask: RowMask, features: Matrix
) -> tuple[BoolScalar, Scalar]:
    """Return whether every column varies the kernel's values far above rounding, and that variance.

    An offset makes the features' variance small relative to ``k(x, x)``, and a column of large
    range leaves the others a small fraction of it. Overflow and underflow give False.
    """
    kernel, rows, features = lax.stop_gradient((kernel, rows, features))
    diagonal = jnp.where(row_mask, kernel.compute_diagonal(rows), 0)
    scale = floor_to_power_of_two(jnp.sqrt(jnp.max(diagonal)))
    weights = row_mask.astype(features.dtype) / jnp.sum(row_mask, dtype=features.dtype)
    mean = matmul(weights[None, :], jnp.where(row_mask[:, None], features, 0)) / scale
    mean_diagonal = jnp.sum(weights * (diagonal / scale / scale))
    fraction = min_fraction = 1 - jnp.sum(mean**2) / mean_diagonal
    # A bandwidth makes a column of small range irrelevant, and only `DotProduct` rules one out.
    if not isinstance(kernel, Radial) and is_dense_table(rows):
        ranges = jnp.max(rows, axis=0, where=row_mask[:, None], initial=-jnp.inf)
        ranges -= jnp.min(rows, axis=0, where=row_mask[:, None], initial=jnp.inf)
        min_fraction *= jnp.min(ranges / jnp.max(ranges), where=ranges > 0, initial=1) ** 2
    variation = (min_fraction if isinstance(kernel, DotProduct) else fraction) * mean_diagonal
    is_resolved = min_fraction > _MIN_ROUNDING_MULTIPLE * jnp.finfo(features.dtype).eps
    return is_resolved, variation * scale * scale


class _GramFactorization(NamedTuple):
    """The eigendecomposition of a Gram matrix K that is scaled to a diagonal of about 1."""

    scaled_gram: SquareMatrix
    scales: Vector  # the factor of each row and column
    eigenvectors: SquareMatrix
    roots: Vector  # the eigenvalues' square roots; 0 for an eigenvalue that is rounding error
    checks: Conditions

    def compute_features(self, cross_gram: Matrix) -> Matrix:
        """Compute the features of points from their kernel values against the rows of K.

        Equal points get equal features. The final rotation makes the coordinates a continuous
        function of K, so two programs that round K differently agree on them. Merging the two
        products would spread the rounding error of the smallest eigenvalues over all directions.
        """
        vectors, roots = self.eigenvectors, self.roots
        projected = matmul(cross_gram, self.scales[:, None] * vectors)
        diagonalized = matmul(vectors.T, matmul(self.scaled_gram, vectors))
        root, null = _compute_matrix_root(diagonalized, roots)
        surrogate = _solve_diagonal(projected - matmul(projected, null), root + null, roots)
        coordinates = attach_gradient(divide_or_zero(projected, roots[None, :]), surrogate)
        return matmul(coordinates, vectors.T)


def _factor_gram(
    gram: Float[Array, "row row"], row_mask: RowMask, *, check_dtype: type | None = None
) -> _GramFactorization:
    """Factor the rows and columns of `gram` in `row_mask`, and check that they are a kernel's.

    The checks allow for the rounding of `check_dtype`, by default that of `gram`.
    """
    gram = jnp.where(row_mask[:, None] & row_mask[None, :], gram, 0)
    # Without scaling, the rounding error of the largest row would exceed the other rows' values.
    scales = lax.rsqrt(clamp_to_geometric_mean(jnp.diag(gram)))
    scaled = gram * scales[:, None] * scales[None, :]
    is_finite = all_finite(scaled)
    values, vectors = eigh(lax.stop_gradient(jnp.where(is_finite, symmetrize(scaled), 0)))
    values, vectors = values[::-1], vectors[:, ::-1]

    eps = float(jnp.finfo(check_dtype or gram.dtype).eps)
    tolerance = eps ** (2 / 3) * jnp.max(jnp.abs(values))
    checks = {
        _NOT_FINITE_MESSAGE: is_finite,
        "the kernel is not symmetric": jnp.max(jnp.abs(scaled - scaled.T)) <= tolerance,
        _INDEFINITE_MESSAGE: values[-1] >= -tolerance,
    }
    # Rounding creates positive eigenvalues about as large as the negative ones.
    keep_mask = values > jnp.maximum(get_eigh_tolerance(gram.dtype) * values[0], -2 * values[-1])
    roots = jnp.sqrt(jnp.where(keep_mask, values, 0))
    scales = jnp.where(row_mask, scales, 0)
    return _GramFactorization(symmetrize(scaled), scales, vectors, roots, checks)


@jax.custom_jvp
def _compute_matrix_root(matrix: SquareMatrix, roots: Vector) -> tuple[SquareMatrix, SquareMatrix]:
    """Return the square root X of ``matrix = diag(roots^2)``, and its null-space projector N."""
    return jnp.diag(roots), jnp.diag((roots == 0).astype(roots.dtype))


@_compute_matrix_root.defjvp
def _differentiate_matrix_root(
    primals: tuple[SquareMatrix, Vector], tangents: tuple[SquareMatrix, Vector]
) -> tuple[tuple[SquareMatrix, SquareMatrix], tuple[SquareMatrix, SquareMatrix]]:
    """Differentiate ``XX = matrix`` and ``NX = 0`` at a constant rank, so that ``N dX N = 0``.

    Derivatives of eigenvectors would be NaN at repeated eigenvalues.
    """
    roots, (root, null) = primals[1], _compute_matrix_root(*primals)
    root_sums = roots[:, None] + roots[None, :]
    root_tangent = lax.custom_linear_solve(
        lambda x: matmul(root, x) + matmul(x, root) + matmul(null, matmul(x, null)),
        tangents[0],
        lambda _, x: x / jnp.where(root_sums > 0, root_sums, 1),
        symmetric=True,
    )
    off_diagonal = _solve_diagonal(matmul(null, root_tangent), root + null, roots)
    return (root, null), (root_tangent, -off_diagonal - off_diagonal.T)


def _solve_diagonal(rows: Matrix, matrix: SquareMatrix, roots: Vector) -> Matrix:
    """Compute ``rows @ inv(matrix)``, where `matrix` equals ``diag(roots)`` with 1 for each 0."""
    diagonal = jnp.where(roots > 0, roots, 1)[None, :]
    return lax.custom_linear_solve(
        lambda x: matmul(x, matrix), rows, lambda _, x: x / diagonal, symmetric=True
    )
