"""Weighted kernel ridge regression, with derivatives at weights of 0.

Reference: Saunders, Gammerman and Vovk, "Ridge regression learning algorithm in dual variables",
1998.
"""

import math
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Float

from discjax.core.blocks import (
    compute_scatter_matrix,
    map_rows,
    materialize_table,
    reduce_rows,
    scale_rows,
    take_points,
)
from discjax.core.devices import is_concrete, jit_with_sharding
from discjax.core.frames import ColumnNames, check_same_rows, select_columns
from discjax.core.linalg import (
    Matrix,
    RowVector,
    Scalar,
    SquareMatrix,
    Vector,
    all_finite,
    cholesky,
    divide_or_zero,
    floor_to_power_of_two,
    inner,
    make_gaussian_sketch,
    mask_with_nan,
    matmul,
)
from discjax.core.precision import (
    check_resolution,
    preserve_precision,
    require_float64,
    require_float64_if,
)
from discjax.core.rows import sanitize_masked_rows
from discjax.core.sparse import Table, compute_row_max_norms, has_sparse_table
from discjax.core.status import (
    Checks,
    ConvergenceWarning,
    Status,
    compute_final_status,
    fill_nan_if_invalid,
    raise_on_failure,
)
from discjax.core.validation import (
    ArrayLike,
    cast_array,
    check_factorization_fits,
    choose_working_dtype,
    to_dense_table,
    to_real_array,
    validate_optional_shape,
    validate_shape,
    validate_static_int,
    validate_table,
)
from discjax.kernels.embedding import check_gram_subsample
from discjax.kernels.functions import (
    Function,
    Kernel,
    KernelLike,
    Linear,
    Polynomial,
    as_kernel,
    check_kernel_resolution,
)
from discjax.kernels.low_rank import (
    NOISE_MULTIPLE,
    Monomials,
    Nystrom,
    count_monomials,
    fit_nystrom,
    validate_rank,
)
from discjax.single_source.data import WeightedRows

_BLOCK_ENTRY_COUNT = 2**22
_FIT_MATRIX_COUNT = 4  # the peak memory of a fit, in square matrices of its dimension
_SAMPLED_ROW_COUNT = 256
_ADVICE = "raise regularization, or center and scale the columns"
_MAX_RELATIVE_ERROR = 2e-4  # of the predictions, as a fraction of the labels' mean deviation


class KernelRidge(NamedTuple):
    """A fitted model, ``(features(x) - centre) @ coefficients + offset``.

    Attributes
    ----------
    coefficients : array, shape (p,) or (p, c)
        One for each feature of `basis`.
    centre : array, shape (p,)
    offset : array, shape () or (c,)
        The weighted means of the features and of the labels; 0 without an intercept.
    kernel : Kernel
        With its bandwidth resolved.
    basis : array of shape (m, d), Nystrom, Monomials or None
        The source of the features: the kernel's values against these rows, a low-rank map, the
        monomials of a polynomial kernel, or the columns themselves.
    status : array
        ``CONVERGED``; ``STALLED`` if rounding may change the predictions by over about 0.1% of the
        labels' mean deviation, or makes them NaN; or ``INVALID_INPUT`` with NaN in every float.
    columns : ColumnNames
        The names of the columns of x, if it was a data frame.
    """

    coefficients: Array
    centre: Array
    offset: Array
    kernel: Kernel
    basis: Table | Nystrom | Monomials | None
    status: Array
    columns: ColumnNames = ColumnNames()

    @preserve_precision
    def predict(self, x: ArrayLike) -> Array:
        """Predict the labels of the rows of x.

        Parameters
        ----------
        x : array, shape (n, d)
            If the model was fitted on a data frame, the columns of one are selected by name.

        Returns
        -------
        array, shape (n,) or (n, c)
            NaN at a row that is not finite.
        """
        x = select_columns("x", x, self.columns)
        table = validate_table("x", x)
        shape = len(table), _get_column_count(self)
        if table.shape != shape:
            raise ValueError(f"x must have shape {shape}, but its shape is {table.shape}")
        if self.centre.dtype == np.float64 and not jax.config.jax_enable_x64:
            require_float64("the model was fitted in float64")
        check_kernel_resolution(self.kernel, x)
        dtype = choose_working_dtype(self.centre)
        return _predict_labels(self, cast_array(table, dtype, allow_underflow=True))


@preserve_precision
def fit_kernel_ridge(
    x: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    kernel: KernelLike | None = None,
    regularization: ArrayLike = 1e-3,
    rank: int | None = None,
    fit_intercept: bool = True,
) -> KernelRidge:
    """Minimize ``sum_i z_i ||h(x_i) + b - y_i||^2 + regularization ||h||^2``.

    Parameters
    ----------
    x : array, shape (m, d)
    y : array, shape (m,) or (m, c)
        A row whose labels are all masked is ignored.
    weights : array, shape (m,), optional
        z, normalized here; uniform by default. Rows of weight 0 are ignored, even if they are NaN.
    kernel : Kernel or function of two points, optional
        Linear by default. A bandwidth of None is chosen from the rows that have weight, so after
        `minimize_discrepancy` pass its ``result.kernel``.
    regularization : positive number
        lambda. It is scikit-learn's ``alpha`` divided by the sum of its ``sample_weight``.
    rank : int, optional
        Static. Restrict h to the span of this many landmarks, in time and memory linear in m.
        The fit is exact by default, and if the kernel has no more explicit features than this.
    fit_intercept : bool
        Static. Whether to fit b, which is not penalized. The bounds of `discjax.bounds` assume not.

    Returns
    -------
    KernelRidge
        Differentiable in the data, the weights (at 0 too), the kernel's parameters and lambda.

    Raises
    ------
    ValueError
        If the fit exceeds the memory, with a `rank` to try, or float64 cannot factor its system.
        Also on NaN, infinite or out-of-range values, which under `jit` or `vmap` give
        ``INVALID_INPUT`` and NaN instead.

    Warns
    -----
    ConvergenceWarning
        If an eager fit is ``STALLED`` in float64 too.

    Examples
    --------
    >>> import discjax as dj
    >>> model = dj.fit_kernel_ridge([[0], [2], [9]], [1, 5, 0], [1, 1, 0], regularization=3)
    >>> model.predict([[1], [3]]).round(4).tolist()
    [3.0, 4.0]
    """
    check_same_rows(x=x, y=y, weights=weights)
    kernel = Linear() if kernel is None else as_kernel(kernel)
    inputs = _validate_ridge_inputs(x, y, weights, kernel, regularization)
    row_count, feature_count = len(inputs.x), _count_explicit_features(kernel, inputs.x)
    if rank is not None:
        is_full_rank = validate_static_int("rank", rank, minimum=1) >= (feature_count or np.inf)
        rank = None if is_full_rank else validate_rank(rank, row_count)
    size = row_count if rank or not feature_count else min(row_count, feature_count)
    check_factorization_fits(size, inputs.x, matrix_count=_FIT_MATRIX_COUNT, rank=rank)
    if isinstance(kernel, Polynomial) and feature_count and not rank:
        check_factorization_fits(row_count, inputs.x, matrix_count=_FIT_MATRIX_COUNT, rank=size)

    model, checks = _fit_model(inputs, rank, bool(fit_intercept))
    is_stalled = is_concrete(model) and np.asarray(model.status) == Status.STALLED
    require_float64_if(is_stalled, model.coefficients)
    raise_on_failure(checks)
    if is_stalled:
        message = f"fit_kernel_ridge is STALLED, inaccurate in {model.centre.dtype}; {_ADVICE}"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return model._replace(columns=ColumnNames.from_table(x))


class _RidgeInputs(NamedTuple):
    x: Table
    y: Float[Array, " row *output"]
    weights: RowVector | None
    kernel: Kernel
    regularization: Scalar


def _validate_ridge_inputs(
    x: ArrayLike, y: ArrayLike, weights: ArrayLike | None, kernel: Kernel, regularization: ArrayLike
) -> _RidgeInputs:
    rows, labels = validate_table("x", x), to_real_array("y", y)
    if labels.ndim not in (1, 2) or len(labels) != len(rows) or labels.size == 0:
        raise ValueError(
            f"y must have shape ({len(rows)},) or ({len(rows)}, c), not {labels.shape}"
        )
    check_kernel_resolution(kernel, x)
    dtype = choose_working_dtype(rows, labels)
    weights = validate_optional_shape("weights", weights, (len(rows),), dtype)
    if np.ma.is_masked(y):
        has_label = ~y.mask.reshape(len(rows), -1).all(axis=1)
        weights = has_label.astype(dtype) if weights is None else jnp.where(has_label, weights, 0)
    # Rows of weight 0 can contain any value, which would hide the range of the others.
    has_weights = weights is not None and is_concrete(weights)
    for name, array in [("x", rows), ("y", labels)]:
        if isinstance(array, np.ndarray) and has_weights:
            indices = np.flatnonzero(np.asarray(weights))
            array = array[indices[:: len(indices) // _SAMPLED_ROW_COUNT + 1]]
        check_resolution(name, array)
    rows, labels = (cast_array(array, dtype, allow_underflow=True) for array in (rows, labels))
    regularization = validate_shape("regularization", regularization, (), dtype)
    return _RidgeInputs(rows, labels, weights, kernel, regularization)


def _count_explicit_features(kernel: Kernel, x: Table) -> int | None:
    """Count the explicit features, or return None if the fit must use the kernel's values."""
    is_sparse, (row_count, column_count) = has_sparse_table(x), x.shape
    if isinstance(kernel, Polynomial) and not is_sparse:
        monomial_count = count_monomials(kernel, column_count)
        return monomial_count if monomial_count <= row_count else None
    is_wide_and_sparse = is_sparse and column_count > row_count
    return column_count if isinstance(kernel, Linear) and not is_wide_and_sparse else None


@jit_with_sharding(1, 2)
def _fit_model(
    inputs: _RidgeInputs, rank: int | None, fit_intercept: bool
) -> tuple[KernelRidge, Checks]:
    x, regularization = inputs.x, inputs.regularization
    _, weights, has_valid_weights, is_uniform = WeightedRows.from_weights(x, inputs.weights)
    row_mask = weights > 0
    kernel = inputs.kernel.resolve_parameters(x, row_mask)
    y = inputs.y.reshape(len(weights), -1)
    if not is_uniform:
        x = sanitize_masked_rows(x, row_mask, kernel.compute_diagonal(x))
        y = sanitize_masked_rows(y, row_mask)
    centering = _Centering.from_rows(y, weights, fit_intercept)
    labels = centering.subtract_mean(y)
    deviations = lax.stop_gradient(jnp.sum(weights[:, None] * jnp.abs(labels), axis=0))
    scales = floor_to_power_of_two(jnp.where(deviations > 0, deviations, 1))
    problem = _RidgeProblem(labels / scales[None, :], weights, regularization, fit_intercept)

    # A caller's function may be indefinite, which the penalty or a low rank would hide.
    is_function = isinstance(kernel, Function)
    kernel_checks = check_gram_subsample(kernel, x, row_mask) if is_function else kernel.checks()

    basis: Table | Nystrom | Monomials | None
    if rank is not None:
        basis = fit_nystrom(kernel, x, rank, row_mask)
        solution = problem.fit_nystrom(basis, x)
    elif _count_explicit_features(kernel, x) is None:
        basis, solution = x, problem.fit_gram(kernel.compute_gram(x, x))
    elif isinstance(kernel, Polynomial):
        basis, variances = Monomials.from_kernel(kernel, to_dense_table("x", x))
        solution = problem.fit_features(basis.transform(to_dense_table("x", x)), variances)
    else:
        basis, solution = None, problem.fit_features(x)
    coefficients = solution.coefficients * scales[None, :]
    errors = solution.errors + jnp.finfo(y.dtype).eps * jnp.abs(centering.mean) / scales
    is_finite = all_finite(coefficients)
    is_accurate = is_finite & jnp.all((errors <= _MAX_RELATIVE_ERROR) | (deviations == 0))

    input_checks = {
        "weights must be finite, non-negative and not all zero": has_valid_weights,
        f"x holds NaN or infinity in {x.dtype}": all_finite(compute_row_max_norms(x)),
        f"y holds NaN or infinity in {y.dtype}": all_finite(y),
        "regularization must be positive and finite": jnp.isfinite(regularization)
        & (regularization > 0),
        **kernel_checks,
    }
    is_valid, output_shape = Checks.from_conditions(input_checks).is_valid, inputs.y.shape[1:]
    model = KernelRidge(
        coefficients.reshape(-1, *output_shape),
        solution.center,
        centering.mean.reshape(output_shape),
        kernel,
        basis,
        compute_final_status(is_valid, is_accurate, jnp.bool_(False)),
    )
    model = fill_nan_if_invalid(is_valid, model)
    failure = f"the system overflows or is not positive definite in {x.dtype}; {_ADVICE}"
    return model, Checks.from_conditions(input_checks | {failure: is_finite})


def _get_column_count(model: KernelRidge) -> int:
    if isinstance(model.basis, Monomials):
        return len(model.basis.units)
    rows = model.basis.landmarks if isinstance(model.basis, Nystrom) else model.basis
    return (model.centre if rows is None else rows).shape[-1]


@jit_with_sharding()
def _predict_labels(model: KernelRidge, x: Table) -> Float[Array, " row *output"]:
    model = jax.tree.map(
        lambda a: jnp.asarray(a, x.dtype) if jnp.issubdtype(a.dtype, jnp.floating) else a, model
    )

    def predict_block(model: KernelRidge, rows: Table) -> Matrix:
        coefficients = model.coefficients.reshape(len(model.centre), -1)
        return matmul(_compute_features(model, rows) - model.centre[None, :], coefficients)

    if model.basis is None and not has_sparse_table(x):
        outputs = map_rows(predict_block, model, x)
    else:  # Blocks bound the memory that the kernel's values take. The last is padded.
        block_count = min(-(-len(x) * len(model.centre) // _BLOCK_ENTRY_COUNT), len(x))
        indices = jnp.minimum(jnp.arange(len(x) + -len(x) % block_count), len(x) - 1)
        predict_indices = jax.checkpoint(lambda indices: predict_block(model, x[indices]))
        outputs = lax.map(predict_indices, indices.reshape(block_count, -1))
    outputs = outputs.reshape(-1, model.offset.size)[: len(x)] + model.offset.reshape(1, -1)
    is_finite = compute_row_max_norms(x)[:, None] < jnp.inf
    return mask_with_nan(is_finite, outputs).reshape(len(x), *model.offset.shape)


def _compute_features(model: KernelRidge, x: Table) -> Matrix:
    if model.basis is None:
        return materialize_table(x, axis=0)
    if isinstance(model.basis, Monomials):
        return model.basis.transform(to_dense_table("x", x))
    if isinstance(model.basis, Nystrom):
        return model.basis.transform(x)
    # The second argument must have no rows of weight 0.
    return model.kernel.compute_gram(model.basis, x).T


class _Centering(NamedTuple):
    """The weighted mean of some rows. Subtracting it eliminates the intercept."""

    origin: Float[Array, "1 column"]  # one of the rows, which avoids cancellation under an offset
    shift: Float[Array, "1 column"]

    @classmethod
    def from_rows(cls, rows: Table, weights: RowVector, fit_intercept: bool) -> "_Centering":
        """Compute the mean, or use 0 if there is no intercept."""
        origin = lax.stop_gradient(take_points(rows, jnp.argmax(weights)[None], axis=0))
        if not fit_intercept:
            return cls(jnp.zeros_like(origin), jnp.zeros_like(origin))

        def sum_block(origin: Matrix, rows: Matrix, weights: RowVector) -> Matrix:
            return jnp.sum(scale_rows(rows - origin, weights), axis=0, keepdims=True)

        return cls(origin, reduce_rows(sum_block, origin, rows, weights))

    @property
    def mean(self) -> Vector:
        return (self.origin + self.shift)[0]

    def subtract_mean(self, rows: Matrix) -> Matrix:
        return rows - self.origin - self.shift


class _RidgeSolution(NamedTuple):
    coefficients: Matrix
    center: Vector  # the features' mean
    errors: Vector  # the estimated rounding error of each output's predictions


class _RidgeProblem(NamedTuple):
    """The part of a fit that is independent of the features."""

    labels: Matrix  # centered, and scaled to a magnitude of 1
    weights: RowVector
    regularization: Scalar
    fit_intercept: bool

    def fit_features(self, features: Table, variances: Vector | None = None) -> _RidgeSolution:
        """Solve the smaller of the primal and dual systems.

        The penalty on each coefficient is divided by its prior variance. `variances` requires at
        least as many rows as features.
        """
        centering = _Centering.from_rows(features, self.weights, self.fit_intercept)

        def sum_block(
            centering: _Centering, rows: Matrix, labels: Matrix, weights: RowVector
        ) -> tuple[SquareMatrix, Matrix]:
            rows = centering.subtract_mean(rows)
            moment = compute_scatter_matrix(rows, weights)
            return moment, matmul(scale_rows(labels, weights).T, rows).T

        if isinstance(features, Array) and features.shape[1] > len(features):
            centered = centering.subtract_mean(features)
            gram = matmul(centered, centered.T)
            duals = self._solve_dual(gram)
            coefficients = matmul(centered.T, duals)
            errors = self._estimate_dual_errors(jnp.diag(gram), duals)
        else:
            moment, cross = reduce_rows(
                sum_block, centering, features, self.labels, self.weights, is_square=True
            )
            variances = jnp.ones_like(moment[0]) if variances is None else variances
            coefficients, factor = _solve_weighted_system(
                moment, variances, self.regularization, variances[:, None] * cross
            )
            errors = jnp.finfo(moment.dtype).eps * _estimate_condition(factor)
        errors += _estimate_product_errors(centering.mean, coefficients)
        return _RidgeSolution(coefficients, centering.mean, errors)

    def fit_gram(self, gram: SquareMatrix) -> _RidgeSolution:
        """Solve the dual system. The features are the columns of `gram`."""
        by_column = _Centering.from_rows(gram, self.weights, self.fit_intercept)
        half_centered = by_column.subtract_mean(gram).T
        by_row = _Centering.from_rows(half_centered, self.weights, self.fit_intercept)
        duals = self._solve_dual(by_row.subtract_mean(half_centered))
        if self.fit_intercept:  # they sum to 0, up to rounding that 1 / regularization amplifies
            duals -= self.weights[:, None] * jnp.sum(duals, axis=0, keepdims=True)
        center = by_column.mean
        return _RidgeSolution(duals, center, self._estimate_dual_errors(jnp.diag(gram), duals))

    def fit_nystrom(self, basis: Nystrom, x: Table) -> _RidgeSolution:
        """Fit the Nystrom features of x, which have the rounding error of the kernel's values."""
        features = basis.transform(x)
        solution = self.fit_features(features)
        diagonal = basis.kernel.compute_diagonal(x)
        by_landmark = solve_triangular(basis.factor, solution.coefficients, lower=True, trans="T")
        errors = self._estimate_dual_errors(diagonal, by_landmark, jnp.sum(basis.factor**2, axis=1))
        # An unused landmark means that rounding truncated the basis, which may worsen the fit.
        predictions = matmul(features - solution.center[None, :], solution.coefficients)
        residuals = self.labels - predictions
        duals = self.weights[:, None] * residuals / self.regularization
        truncation = math.sqrt(NOISE_MULTIPLE) * self._estimate_dual_errors(diagonal, duals)
        errors += jnp.where(jnp.all(basis.used), 0, truncation)
        return solution._replace(errors=solution.errors + errors)

    def _solve_dual(self, gram: SquareMatrix) -> Matrix:
        right_side = self.weights[:, None] * self.labels
        return _solve_weighted_system(gram, self.weights, self.regularization, right_side)[0]

    def _estimate_dual_errors(
        self, diagonal: RowVector, duals: Matrix, basis_diagonal: Vector | None = None
    ) -> Vector:
        """Estimate ``E @ duals``, the change of labels equivalent to a Gram matrix's error E."""
        norms = jnp.sqrt(jnp.abs(diagonal))
        basis_norms = norms if basis_diagonal is None else jnp.sqrt(basis_diagonal)
        return inner(self.weights, norms) * _estimate_product_errors(basis_norms, duals)


def _estimate_condition(factor: SquareMatrix) -> Scalar:
    """Estimate the inverse's norm for ``factor @ factor.T`` at a unit diagonal, by iteration."""
    scaled = factor / jnp.linalg.norm(factor, axis=1, keepdims=True)
    image = cho_solve((scaled, True), make_gaussian_sketch(len(factor), 2, factor.dtype))
    return jnp.linalg.norm(cho_solve((scaled, True), image / jnp.linalg.norm(image)))


def _estimate_product_errors(row: Vector, matrix: Matrix) -> Vector:
    """Estimate the rounding error of ``row @ matrix``."""
    return jnp.finfo(row.dtype).eps * jnp.linalg.norm(row[:, None] * matrix, axis=0)


def _solve_weighted_system(
    gram: SquareMatrix, weights: Vector, shift: Scalar, right_side: Matrix
) -> tuple[Matrix, SquareMatrix]:
    """Solve ``(diag(weights) gram + shift I) x = right_side``; NaN unless positive definite.

    Also return the Cholesky factor of the symmetric form, in the weights' square roots. Those have
    no derivative at 0, so derivatives come from the system as it is written here.
    """
    matrix, roots, constant_shift = lax.stop_gradient((gram, jnp.sqrt(weights)[:, None], shift))
    symmetric = roots * matrix * roots.T
    factor = cholesky(symmetric + constant_shift * jnp.eye(len(gram), dtype=gram.dtype))
    inverse_roots = divide_or_zero(1.0, roots)

    def solve_forward(_: object, right_side: Matrix) -> Matrix:
        masked_part = jnp.where(roots == 0, right_side, 0) / constant_shift
        scaled = inverse_roots * right_side - roots * matmul(matrix, masked_part)
        return masked_part + roots * cho_solve((factor, True), scaled)

    def solve_transposed(_: object, right_side: Matrix) -> Matrix:
        scaled = cho_solve((factor, True), roots * right_side)
        masked_part = (right_side - matmul(matrix, roots * scaled)) / constant_shift
        return jnp.where(roots == 0, masked_part, inverse_roots * scaled)

    def apply_system(x: Matrix) -> Matrix:
        return weights[:, None] * matmul(gram, x) + shift * x

    solution = lax.custom_linear_solve(apply_system, right_side, solve_forward, solve_transposed)
    return solution, factor
