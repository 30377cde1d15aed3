"""The optimality conditions of discrepancy minimization, linearized at a solution.

With ratios ``w = z / u``, scores ``s_i = x_i'U x_i`` and the constraints' curvature k, they are

    w = clip(1 + (s - threshold) / k, 0, max_weight_ratio)        U = projection of U + M(z) / t

where t is the value and the projection is onto the unit ball of the nuclear norm. Eliminating dw
leaves a positive semidefinite system in dU, which conjugate gradients solve. Its curvature in U is
a matrix of divided differences (Sun and Sun, "Semismooth matrix-valued functions", Mathematics of
Operations Research 27, 2002), so repeated eigenvalues need no special case.

At an optimum of 0 the solver returns the feasible z nearest to its initial weights. Then k is 1,
and U is the unconstrained multiplier of ``M(z) = 0``.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.linalg import cho_solve
from jax.scipy.sparse.linalg import cg

from discjax.core.blocks import COUNTED_BLOCK_SIZE
from discjax.core.devices import update_where
from discjax.core.feasible_set import (
    ActiveSet,
    ConstraintTerms,
    FeasibleSet,
    InequalityMultipliers,
)
from discjax.core.linalg import (
    BoolScalar,
    Matrix,
    RowVector,
    Scalar,
    SquareMatrix,
    Vector,
    all_finite,
    cholesky,
    divide_or_zero,
    eigh,
    identity_like,
    inner,
    matmul,
    matvec,
    outer,
    select_tree,
    symmetrize,
)
from discjax.core.size_buckets import SizeBuckets, pad_last_axis
from discjax.single_source.data import StandardizedSamples
from discjax.single_source.moment_operator import MomentOperator, add_limited_offset
from discjax.single_source.problem import Witness
from discjax.single_source.solvers.newton_system import stack_both_signs

# A Newton step that leaves a larger residual started too far from the optimum, and is rejected.
_MAX_RESIDUAL = 0.1
_MAX_ITERATION_COUNT = 20_000
# The weight of U relative to M / t in the projection. Any weight gives the same derivative at an
# exact solution. At an inexact one, it lets U's small eigenvalue on a large column count as active.
_WITNESS_WEIGHT = 10
_MAX_FACTOR_SIZE = 2560
# Added to each slack in the preconditioner. A smaller one makes Woodbury's identity cancel.
_SLACK_SHIFT = 0.2


class Solution(NamedTuple):
    """A primal-dual optimum in the coordinates of `StandardizedSamples`, or its tangent."""

    weights: RowVector
    ratios: RowVector  # w, which is defined for rows of weight 0 too
    witness: SquareMatrix  # U
    multipliers: InequalityMultipliers
    basis: Matrix | None


class Perturbation(NamedTuple):
    """The tangents of the terms of the optimality conditions, at fixed U and fixed free ratios."""

    difference: SquareMatrix  # of M(z)
    scores: RowVector
    weights: RowVector
    constraints: ConstraintTerms


class Linearization(NamedTuple):
    """The linear map from a `Perturbation` to the tangent of the `Solution`."""

    solution: Solution
    is_zero: BoolScalar  # whether the optimum is 0
    operator: MomentOperator
    active_set: ActiveSet
    system: "_WitnessSystem"

    @classmethod
    def from_solution(
        cls,
        samples: StandardizedSamples,
        feasible_set: FeasibleSet,
        solution: Solution,
        initial_ratios: RowVector,
        relative_gap: Scalar,
    ) -> "Linearization":
        """Linearize at `solution`. A `relative_gap` of 1 means an optimum of 0."""
        is_zero, eps = relative_gap >= 1, jnp.finfo(relative_gap.dtype).eps
        # The weights solve a problem that is regularized this much as well as they solve their own.
        damping = jnp.maximum(jnp.where(is_zero, 0, relative_gap), eps**0.45)
        first = _identify_active_set(samples, feasible_set, solution, damping, is_zero)
        operator, active_set, projected = samples.operator, first.active_set, first.solution
        compute_response = active_set.compute_weight_tangent

        # At an optimum of 0, fit the multiplier of M(z) = 0 to the ratios: it is not returned.
        # Under an active nonlinear constraint, the same solve is a Newton step.
        offsets = jnp.where(is_zero & active_set.free_mask, solution.ratios - initial_ratios, 0)
        weights = projected.weights + compute_response(operator.apply_adjoint(projected.witness))
        is_curved = active_set.is_curved
        residual = jnp.where(is_curved, samples.target_moment - operator.apply_forward(weights), 0)
        step = first.system.solve_tangent(
            residual + operator.apply_forward(compute_response(offsets))
        )
        step_scores, last = operator.apply_adjoint(step), first
        if not feasible_set.is_polyhedral:
            # The step takes a row or eigenvalue that was misidentified across its bound.
            refined = projected._replace(
                weights=weights + compute_response(step_scores), witness=projected.witness + step
            )
            second = _identify_active_set(samples, feasible_set, refined, damping, is_zero)
            # The length of the proximal step is the residual of the optimality conditions.
            distance = jnp.sum(jnp.abs(second.solution.weights - refined.weights))
            distance += jnp.linalg.norm(second.solution.witness - refined.witness)
            is_accepted = is_curved & (distance < _MAX_RESIDUAL)
            last, solution = select_tree(is_accepted, (second, second.solution), (first, solution))

        # Extend the ratios and the active set to the rows of weight 0.
        row_mask = feasible_set.row_mask
        threshold = active_set.compute_multiplier_tangents(step_scores - offsets)[1].sum
        masked_ratios = feasible_set.clip_masked_ratios(initial_ratios + step_scores - threshold)
        ratios = jnp.where(is_zero & ~row_mask, masked_ratios, solution.ratios)
        upper_mask, free_mask = feasible_set.classify_ratios(ratios)
        active_set = last.active_set._replace(
            upper_mask=jnp.where(row_mask, last.active_set.upper_mask, upper_mask),
            free_mask=jnp.where(row_mask, last.active_set.free_mask, free_mask),
        )
        witness = jnp.where(is_zero, step, solution.witness)
        solution = solution._replace(ratios=ratios, witness=witness)
        return last._replace(solution=solution, active_set=active_set)

    def compute_tangent(self, perturbation: Perturbation) -> Solution:
        """Compute the tangent of the solution, except for that of its basis."""
        difference, scores, weights, terms = perturbation
        active_set, mass = self.active_set, jnp.sum(weights)
        direct = active_set.compute_weight_tangent(scores, mass, terms)
        witness = self.system.solve_tangent(difference - self.operator.apply_forward(direct))
        scores += self.operator.apply_adjoint(witness)
        ratios, multipliers = active_set.compute_ratio_tangents(
            scores, mass, terms, self.solution.multipliers, self.is_zero
        )
        weights += active_set.free_reference * ratios
        return Solution(weights, ratios, jnp.where(self.is_zero, 0, witness), multipliers, None)


def _identify_active_set(
    samples: StandardizedSamples,
    feasible_set: FeasibleSet,
    solution: Solution,
    damping: Scalar,
    is_zero: BoolScalar,
) -> Linearization:
    """Linearize after a proximal step, which puts each row and eigenvalue on or off its bound."""
    operator, reference = samples.operator, feasible_set.reference
    difference = samples.target_moment - operator.apply_forward(solution.weights)
    value = jnp.where(is_zero, 1, inner(solution.witness, difference))
    scores = jnp.where(is_zero, 0, operator.apply_adjoint(solution.witness))
    step_curvature = value / (1 + feasible_set.compute_chi_squared(solution.weights))
    weights, multipliers = feasible_set.project_gradient_step(
        solution.weights,
        scores - inner(solution.weights, scores),
        divide_or_zero(step_curvature, reference),
        solution.multipliers.make_warm_start(),
    )
    is_curved = ~is_zero & (multipliers.curvature > damping * step_curvature)
    curvature = jnp.where(is_zero, 1, jnp.maximum(multipliers.curvature, damping * step_curvature))
    ratios = divide_or_zero(weights, reference)
    ratios = jnp.where(is_zero | ~feasible_set.row_mask, solution.ratios, ratios)
    active_set = ActiveSet.from_ratios(feasible_set, ratios, curvature, is_curved)

    # At an optimum of 0 any axes are valid, and those that whiten the rows converge fastest.
    center, eps = operator.center, jnp.finfo(value.dtype).eps
    deviations = jnp.sqrt(jnp.abs(jnp.diag(samples.covariance)) + eps * center**2)
    scales = jnp.where(is_zero, divide_or_zero(1.0, deviations), 1)
    moment = add_limited_offset(samples.covariance * outer(scales, scales), center * scales)
    spectrum, vectors = eigh(
        jnp.where(is_zero, moment, difference / value + _WITNESS_WEIGHT * solution.witness)
    )
    clipped = jnp.clip(spectrum, -1, 1)
    spectra = _Spectra(value, clipped, (spectrum - clipped) / _WITNESS_WEIGHT, is_zero)
    system = _WitnessSystem.from_spectra(
        operator, active_set, scales[:, None] * vectors, spectra, damping, feasible_set.is_simplex
    )
    witness = Witness.along(jnp.where(is_zero, 0, spectra.witness), vectors).matrix
    projected = solution._replace(weights=weights, ratios=ratios, witness=witness)
    return Linearization(projected, is_zero, operator, active_set, system)


class _Spectra(NamedTuple):
    """The eigenvalues of M(z) and U after the proximal step."""

    value: Scalar  # t, or 1 at an optimum of 0
    difference: Vector  # of M(z) / t
    witness: Vector
    is_zero: BoolScalar


class _WitnessSystem(NamedTuple):
    """The system in dU, along axes that make its curvature diagonal, scaled to a unit diagonal."""

    axes: SquareMatrix
    operator: MomentOperator  # along the axes, with the free rows first
    active_set: ActiveSet  # in that order
    curvatures: SquareMatrix
    scales: SquareMatrix  # 0 on the entries that stay 0
    normal: SquareMatrix  # of the nuclear ball, with a Frobenius norm of 1
    rtol: Scalar
    preconditioner: "_RowPreconditioner | None"

    @classmethod
    def from_spectra(
        cls,
        operator: MomentOperator,
        active_set: ActiveSet,
        axes: SquareMatrix,
        spectra: _Spectra,
        damping: Scalar,
        is_simplex: bool,
    ) -> "_WitnessSystem":
        """Build the system. `damping` is relative to the value."""
        value, clipped, excess, is_zero = spectra
        eps = jnp.finfo(value.dtype).eps
        curvatures = value * divide_or_zero(*(x[:, None] - x[None, :] for x in (clipped, excess)))
        curvatures = jnp.where(is_zero, eps ** (2 / 3), curvatures + damping * value)
        is_active = is_zero | (excess != 0)

        # With the free rows first, a CPU skips the others.
        row_count = len(active_set.free_mask)
        padded_count = row_count + -row_count % COUNTED_BLOCK_SIZE
        active_set, indices, free_count = active_set.gather_free_rows(padded_count)
        operator = operator.select_points(indices).project_onto(axes)
        operator = operator._replace(active_count=free_count)
        reference = active_set.free_reference
        free_mass = jnp.sum(reference)
        variances = divide_or_zero(matvec(operator.dense_columns**2, reference), free_mass)
        squares = outer(variances, variances) + 2 * symmetrize(outer(operator.center**2, variances))
        diagonal = curvatures + 2 * squares * free_mass / active_set.curvature
        scales = jnp.where(is_active[:, None] | is_active[None, :], diagonal**-0.5, 0)
        normal = jnp.where(is_zero, 0, scales * jnp.diag(jnp.sign(excess)))
        normal = divide_or_zero(normal, jnp.linalg.norm(normal))
        # The weights amplify the residual by 1 / k.
        relative_curvature = jnp.where(is_zero, 1, active_set.curvature / (free_mass * value))
        rtol = jnp.sqrt(damping) / 40 * jnp.minimum(relative_curvature, 1)
        preconditioner = None
        if is_simplex:
            preconditioner = _RowPreconditioner.from_spectra(operator, active_set, spectra)
        return cls(axes, operator, active_set, curvatures, scales, normal, rtol, preconditioner)

    def solve_tangent(self, difference: SquareMatrix) -> SquareMatrix:
        """Solve for the tangent of U that a tangent `difference` of M(z) causes."""

        def project_tangent(matrix: SquareMatrix) -> SquareMatrix:
            return symmetrize(matrix) - self.normal * inner(self.normal, matrix)

        def apply_system(matrix: SquareMatrix) -> SquareMatrix:
            projected = project_tangent(matrix)
            tangent = self.scales * projected
            weights = self.active_set.compute_weight_tangent(self.operator.apply_adjoint(tangent))
            moment = self.operator.apply_forward(weights)
            product = project_tangent(self.scales * (self.curvatures * tangent + moment))
            # The identity on the complement keeps rounding errors there from growing.
            return product + (matrix - projected)

        def apply_preconditioner(matrix: SquareMatrix) -> SquareMatrix:
            if (preconditioner := self.preconditioner) is None:
                return matrix

            def apply_inverse(matrix: SquareMatrix) -> SquareMatrix:
                projected = project_tangent(matrix)
                unscaled = divide_or_zero(projected, self.scales)
                solved = preconditioner.apply_inverse(self.operator, unscaled)
                return project_tangent(divide_or_zero(solved, self.scales)) + (matrix - projected)

            return update_where(preconditioner.is_used, apply_inverse, matrix)

        rotated = matmul(self.axes.T, matmul(difference, self.axes))
        solution, _ = cg(
            apply_system,
            project_tangent(self.scales * rotated),
            tol=self.rtol,
            maxiter=_MAX_ITERATION_COUNT,
            M=apply_preconditioner,
        )
        return matmul(self.axes, matmul(self.scales * project_tangent(solution), self.axes.T))


class _RowPreconditioner(NamedTuple):
    """Woodbury's identity over the free rows, which are few without a constraint."""

    inverse_curvatures: SquareMatrix
    row_scales: RowVector  # the square root of each weight's derivative in its score
    factor: SquareMatrix
    is_used: BoolScalar

    @classmethod
    def from_spectra(
        cls, operator: MomentOperator, active_set: ActiveSet, spectra: _Spectra
    ) -> "_RowPreconditioner":
        """Factor the free rows' Schur matrix, unless there are too many or the optimum is 0."""
        free_mask, dimension = active_set.free_mask, len(spectra.witness)
        free_count = jnp.sum(free_mask, dtype=jnp.int32)
        # Some optimum uses at most d (d + 1) / 2 + 1 rows, and an inexact one a few more.
        max_size = min(len(free_mask), dimension * (dimension + 1) // 2 + 64, _MAX_FACTOR_SIZE)
        is_used = ~spectra.is_zero & (free_count <= max_size)
        # Two Kronecker products approximate the curvatures, as in the interior-point method.
        slacks = 1 + _SLACK_SHIFT - stack_both_signs(jnp.diag(spectra.difference))
        left = identity_like(slacks) / slacks
        right = 2 * jnp.maximum(stack_both_signs(jnp.diag(spectra.witness / spectra.value)), 0)
        row_scales = jnp.sqrt(active_set.free_reference[:max_size] / active_set.curvature)

        def compute_factor(size: int) -> SquareMatrix:
            factors = jnp.sqrt(jnp.stack([left, right]))
            matrix = operator.truncate_points(size).compute_schur_matrix(factors)
            matrix *= outer(row_scales[:size], row_scales[:size])
            # Without this damping, cancellation would make the preconditioner indefinite.
            matrix += identity_like(matrix) * (1 + jnp.finfo(matrix.dtype).eps ** 0.6 * matrix)
            return jnp.eye(max_size, dtype=matrix.dtype).at[:size, :size].set(cholesky(matrix))

        buckets = SizeBuckets.from_range(min(max_size, 256), max_size)
        buckets = buckets.select_bucket(jnp.where(is_used, free_count, 0))
        factor = buckets.call_with_size(compute_factor)
        inverses = symmetrize(matmul(jnp.sum(left, axis=1).T, jnp.sum(right, axis=1)))
        return cls(inverses, row_scales, factor, is_used & all_finite(factor))

    def apply_inverse(self, operator: MomentOperator, residual: SquareMatrix) -> SquareMatrix:
        """Approximately invert the unscaled system."""
        scores, scales = operator.apply_adjoint(self.inverse_curvatures * residual), self.row_scales
        weights = scales * cho_solve((self.factor, True), scales * scores[: len(scales)])
        moment = operator.apply_forward(pad_last_axis(weights, len(scores)))
        return self.inverse_curvatures * (residual - moment)
