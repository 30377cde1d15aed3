"""The types of discrepancy minimization: its inputs, the solvers' problem, and the result."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from discjax.core.devices import run_if
from discjax.core.feasible_set import FeasibleSet, WeightConstraints
from discjax.core.linalg import (
    Indices,
    IntScalar,
    Matrix,
    RowVector,
    Scalar,
    SquareMatrix,
    Vector,
    compose_from_spectrum,
    compute_spectral_norm,
    divide_or_zero,
    eigh,
    estimate_largest_eigenvalue,
    inner,
    make_gaussian_sketch,
    matmul,
    orthonormalize,
    sum_traces,
    symmetrize,
)
from discjax.core.size_buckets import pad_last_axis
from discjax.core.solver_loop import History, PrimalDualBounds
from discjax.kernels.functions import Kernel
from discjax.single_source.data import SamplePair, StandardizedSamples, to_scaled_units
from discjax.single_source.moment_operator import MomentOperator

_SKETCH_SIZE = 48
# The fraction of the value, or of the smallest column variance, that may count as rounding error.
_MAX_ERROR_FRACTION = 0.01


class DiscrepancyInputs(NamedTuple):
    """The traced arguments of `minimize_discrepancy`, with checked shapes and unchecked values."""

    samples: SamplePair
    constraints: WeightConstraints
    init: RowVector | None
    rtol: Scalar
    atol: Scalar | None
    max_steps: IntScalar
    gram_rounding: Scalar | None = None  # increases the default `atol`


class Witness(NamedTuple):
    """The symmetric matrix ``U = vectors diag(values) vectors'`` that proves a lower bound.

    Its nuclear norm is at most 1, so ``||M(z)|| >= <U, M(z)>`` for every z, and the optimum is at
    least ``<U, M0> - max over feasible z of sum_i z_i x_i' U x_i``.

    Attributes
    ----------
    values : array, shape (r,)
        Their absolute values sum to 1, or to 0 when the lower bound is 0.
    vectors : array, shape (d, r)
    """

    values: Array
    vectors: Array

    @classmethod
    def along(cls, values: Vector, vectors: Matrix) -> "Witness":
        """Scale the given eigenvalues to a nuclear norm of 1."""
        return cls(divide_or_zero(values, jnp.sum(jnp.abs(values))), vectors)

    @property
    def matrix(self) -> Array:
        """U, of shape (d, d)."""
        return compose_from_spectrum(self.values, self.vectors)


class DiscrepancyResult(NamedTuple):
    """Weights for the source, and a certificate of how close to optimal they are.

    Attributes
    ----------
    weights : array, shape (m,)
        Non-negative, summing to 1, and satisfying the constraints.
    value : array
        ``||M(weights)||_2``.
    lower_bound : array
        No feasible weights have a smaller value.
    upper_bound : array
        Equal to `value`, unless the features come from a kernel's values. Then it bounds the full
        kernel's discrepancy at `weights`, including the errors of rounding and truncation.
    witness : Witness
        Proves `lower_bound`. With a kernel it is in the coordinates of `kernels.features`. It has
        no derivative.
    initial_value : array
        The discrepancy at the normalized `source_weights`.
    gap, tolerance : arrays
        ``value - lower_bound``, and ``rtol * value + atol``.
    status : int32 array
        A code of `Status`.
    converged : bool array
        Whether every number is finite and ``gap <= tolerance``.
    num_steps : int32 array
        Gradient steps plus Newton steps.
    effective_size : array
        ``1 / sum(weights^2)``.
    history : History
        `step`, `value` and `lower_bound` at each check, padded with NaN. It has no derivative.
    kernel : Kernel or None
        The kernel used, with its bandwidth resolved.
    """

    weights: Array
    value: Array
    lower_bound: Array
    upper_bound: Array
    witness: Witness
    initial_value: Array
    gap: Array
    tolerance: Array
    status: Array
    converged: Array
    num_steps: Array
    effective_size: Array
    history: History
    kernel: Kernel | None = None


class Problem(NamedTuple):
    """The minimization of ``||target_moment - operator.apply_forward(z)||_2`` over the feasible z.

    `outlier_ratios` is the one definition of an outlier row that every solver uses.
    """

    operator: MomentOperator
    target_moment: SquareMatrix
    feasible_set: FeasibleSet
    squared_norms: RowVector  # of the operator's columns
    typical_squared_norm: Scalar  # a mean of them that is robust to outliers

    @classmethod
    def from_samples(cls, samples: StandardizedSamples, feasible_set: FeasibleSet) -> "Problem":
        """Build the problem, and compute the norms of the source's rows."""
        norms = samples.operator.compute_squared_norms()
        minimum = 100 * jnp.finfo(norms.dtype).tiny ** 0.5
        geometric_mean = jnp.exp(jnp.nan_to_num(jnp.mean(jnp.log(norms), where=norms > 0)))
        clipped = jnp.minimum(norms, 1e4 * geometric_mean)
        typical = inner(feasible_set.reference, clipped**0.25) ** 4
        return cls(samples.operator, samples.target_moment, feasible_set, norms, typical + minimum)

    @property
    def shape(self) -> tuple[int, int]:
        """The row count m and the column count d."""
        return len(self.squared_norms), len(self.target_moment)

    @property
    def row_scale(self) -> Scalar:
        """The squared norm of a typical row, of the source or of the target."""
        return jnp.maximum(self.typical_squared_norm, sum_traces(self.target_moment))

    @property
    def outlier_ratios(self) -> RowVector:
        """Each row's squared norm over the outlier threshold ``100 * row_scale``, or at least 1."""
        return jnp.maximum(self.squared_norms / (100 * self.row_scale), 1)

    def regularize_squared_norms(self, fraction: float = 0.1) -> RowVector:
        """Add a `fraction` of the typical squared norm to each row's, so that none is 0."""
        return self.squared_norms + fraction * self.typical_squared_norm

    def downweight_outliers(self, weights: RowVector) -> RowVector:
        """Reduce each outlier's weight until it contributes as much as a row at the threshold."""
        weights /= self.outlier_ratios
        return weights / jnp.sum(weights)

    def compute_score_margins(self, tolerance: Scalar, value: Scalar) -> RowVector:
        """Compute how far below the other rows' scores a solver should keep each outlier's.

        An outlier magnifies any error in the witness. These margins absorb such errors, and reduce
        the lower bound by a small fraction of `tolerance`.
        """
        eps = jnp.finfo(tolerance.dtype).eps
        margin = jnp.maximum(0.1 * tolerance / (self.row_scale + value), 4 * eps)
        return jnp.where(self.outlier_ratios > 1, margin * self.squared_norms, 0)

    def compute_difference(self, weights: RowVector) -> SquareMatrix:
        """Compute M(z), for `weights` that sum to 1."""
        return self.target_moment - self.operator.apply_forward(weights)

    def compute_value(self, weights: RowVector) -> Scalar:
        """Compute ``||M(z)||_2``."""
        return compute_spectral_norm(self.compute_difference(weights))

    def compute_lower_bound(
        self, witness: SquareMatrix, scores: RowVector, *, is_exact: bool = True
    ) -> Scalar:
        """Compute the bound that a `witness` of nuclear norm at most 1 proves, from its `scores`.

        Unless `is_exact`, the bound is a weaker one that needs no iteration.
        """
        # An outlier's score is a small difference of large terms, so add its rounding error.
        rounding = jnp.finfo(scores.dtype).eps * jnp.linalg.norm(witness) * self.squared_norms
        compute_support = (
            FeasibleSet.evaluate_support_function
            if is_exact
            else FeasibleSet.bound_support_function
        )
        bound = inner(witness, self.target_moment)
        bound -= compute_support(self.feasible_set, scores + rounding)
        return jnp.where(jnp.all(jnp.isfinite(scores)), bound, jnp.nan)

    def decompose_witness(self, matrix: SquareMatrix) -> tuple[Witness, RowVector]:
        """Compute the eigendecomposition of `matrix` at a nuclear norm of 1, and its scores.

        A large matrix of low rank is decomposed in a random sketch of its range (Halko, Martinsson
        and Tropp, "Finding structure with randomness", 2011).
        """

        def decompose_fully(_: object) -> tuple[Witness, RowVector]:
            witness = Witness.along(*eigh(matrix))
            return witness, self.operator.apply_adjoint(witness.matrix)

        dimension = len(matrix)
        if dimension <= 4 * _SKETCH_SIZE:
            return decompose_fully(None)
        sketch = make_gaussian_sketch(dimension, _SKETCH_SIZE, matrix.dtype)
        basis = orthonormalize(matmul(matrix, sketch))
        projected = matmul(basis.T, matmul(matrix, basis))
        values, rotation = Witness.along(*eigh(projected))
        vectors = matmul(basis, rotation)
        scores = self.operator.project_onto(vectors).compute_diagonal_scores(values)
        witness = Witness(pad_last_axis(values, dimension), pad_last_axis(vectors, dimension))
        residual = jnp.linalg.norm(matrix - matmul(basis, matmul(projected, basis.T)))
        has_high_rank = residual > 100 * jnp.finfo(matrix.dtype).eps * jnp.linalg.norm(matrix)
        return run_if(has_high_rank, decompose_fully, (witness, scores))

    def make_bounds(
        self,
        weights: RowVector,
        value: Scalar,
        witness: SquareMatrix,
        scores: RowVector,
        *,
        spectrum: Vector | None = None,
    ) -> PrimalDualBounds:
        """Pair `weights` and their `value` with the bound that `witness` proves, or with 0.

        Given its eigenvalues as `spectrum`, the witness is first scaled to a nuclear norm of 1.
        """
        if spectrum is not None:
            norm = jnp.sum(jnp.abs(spectrum))
            witness, scores = divide_or_zero(witness, norm), divide_or_zero(scores, norm)
        lower_bound = jnp.maximum(self.compute_lower_bound(witness, scores), 0)
        return PrimalDualBounds(weights, value, witness, lower_bound)

    def compute_initial_bounds(self, weights: RowVector) -> PrimalDualBounds:
        """Compute the bounds at `weights`, with the leading eigenvector of M(z) as the witness."""
        values, vectors = eigh(self.compute_difference(weights))
        index = jnp.argmax(jnp.abs(values))[None]
        sign, vector = jnp.sign(values[index]), vectors[:, index]
        witness = compose_from_spectrum(sign, vector)
        scores = self.operator.project_onto(vector).compute_diagonal_scores(sign)
        lower_bound = jnp.maximum(self.compute_lower_bound(witness, scores, is_exact=False), 0)
        return PrimalDualBounds(weights, jnp.max(jnp.abs(values)), witness, lower_bound)

    def project_onto(self, basis: Matrix) -> "Problem":
        """Express the problem along the orthonormal columns of `basis`, keeping `squared_norms`."""
        target_moment = symmetrize(matmul(basis.T, matmul(self.target_moment, basis)))
        operator = self.operator.project_onto(basis)
        return self._replace(operator=operator, target_moment=target_moment)

    def freeze_other_rows(
        self, indices: Indices, frozen_weights: RowVector
    ) -> tuple["Problem", Scalar]:
        """Return the problem on `indices` once the others have `frozen_weights`, and the mass left.

        Its weights and values are this problem's divided by that mass.
        """
        feasible_set, mass = self.feasible_set.freeze_other_rows(indices, frozen_weights)
        target_moment = self.compute_difference(frozen_weights) / mass
        return self.select_rows(indices, feasible_set)._replace(target_moment=target_moment), mass

    def select_rows(self, indices: Indices, feasible_set: FeasibleSet) -> "Problem":
        """Return the problem of matching the same target with only the rows at `indices`."""
        operator, norms = self.operator.select_points(indices), self.squared_norms[indices]
        return self._replace(operator=operator, feasible_set=feasible_set, squared_norms=norms)


class AbsoluteTolerance(NamedTuple):
    """The `atol` that a solver can reach in its dtype, and the `atol` that convergence requires."""

    reachable: Scalar
    min_variance: Scalar  # among the target's columns; infinite if `reachable` always suffices

    @classmethod
    def from_atol(cls, atol: Scalar) -> "AbsoluteTolerance":
        """Use `atol` for both."""
        return cls(atol, jnp.full_like(atol, jnp.inf))

    @classmethod
    def from_problem(
        cls,
        problem: Problem,
        samples: StandardizedSamples,
        initial_value: Scalar,
        gram_rounding: Scalar | None,
    ) -> "AbsoluteTolerance":
        """Compute the default: above the rounding error of M(z), and below any column's variance.

        `gram_rounding` marks kernel features, whose variances set no limit.
        """
        variance = estimate_largest_eigenvalue(samples.covariance)
        limits, row_norm = jnp.finfo(initial_value.dtype), problem.typical_squared_norm
        fraction, min_fraction = (1e-5, 1e-5) if limits.bits == 32 else (1e-10, 1e-14)
        offset = jnp.linalg.norm(problem.operator.center)
        # Good weights reduce the source's moment to the target's, however large it starts.
        maximum = jnp.maximum(offset**2 + variance, fraction * row_norm)
        # If outliers dominate the initial value, a typical entry's square replaces it.
        is_inflated = (initial_value > maximum) & jnp.any(problem.outlier_ratios > 1)
        typical = jnp.where(is_inflated, row_norm / problem.shape[1], initial_value)
        magnitude = jnp.maximum(variance, jnp.minimum(typical, maximum))
        rounding = 4 * limits.eps * offset * jnp.sqrt(variance)
        if gram_rounding is not None:  # its square root is the error of a value near 0
            gram_rounding = to_scaled_units(gram_rounding, samples.scale)
            rounding += jnp.sqrt(gram_rounding * (offset**2 + variance)) / 2
            return cls.from_atol(fraction * magnitude + rounding)
        min_variance = _compute_min_variance(samples)
        atol = _MAX_ERROR_FRACTION * min_variance / 2
        atol = jnp.clip(atol, min_fraction * magnitude, fraction * magnitude)
        return cls(atol + rounding, min_variance)

    def compute_required(self, value: Scalar) -> Scalar:
        """Compute the `atol` of a result with this `value`. A larger gap could hide a column."""
        limit = _MAX_ERROR_FRACTION * jnp.maximum(self.min_variance, value)
        return jnp.minimum(self.reachable, limit)


def _compute_min_variance(samples: StandardizedSamples) -> Scalar:
    """Compute the minimum variance among the target's columns that are not constant."""
    variances, means, basis = jnp.diag(samples.covariance), samples.operator.center, samples.basis
    if basis is not None:
        variances = jnp.sum(matmul(basis, samples.covariance) * basis, axis=1)
        means = matmul(basis, means)
    # A constant column's variance is the rounding error of its mean, which NumPy sums row by row.
    mean_error = max(8 * float(jnp.finfo(means.dtype).eps), 1e-10)
    is_varying = variances > (mean_error * means) ** 2
    return jnp.min(variances, where=is_varying, initial=jnp.inf)
