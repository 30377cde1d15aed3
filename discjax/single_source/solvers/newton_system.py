"""Newton's equations for the central path, reduced to the weights and the bound t.

The program is ``min t`` subject to ``S1 = t I - M(z)`` and ``S2 = t I + M(z)`` being positive
semidefinite. Their duals Y1 and Y2 give the witness ``Y1 - Y2``. The direction is that of Helmberg,
Rendl, Vanderbei and Wolkowicz, "An interior-point method for semidefinite programming", 1996.

Conjugate gradients solve the equations, preconditioned by one of two factorizations: with a row for
each point, or with a row for each entry of M.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Float

from discjax.core.blocks import reduce_blocks
from discjax.core.devices import iterate_at_most, iterate_while
from discjax.core.feasible_set import ConstraintValues, FeasibleSet
from discjax.core.linalg import (
    BoolScalar,
    IntScalar,
    Matrix,
    RowMask,
    RowVector,
    Scalar,
    SquareMatrix,
    Vector,
    add_scaled,
    cholesky,
    eigh,
    identity_like,
    inner,
    invert_triangular,
    matmul,
    matvec,
    outer,
    select_tree,
    sum_traces,
    symmetrize,
)
from discjax.core.size_buckets import SizeBuckets, pad_last_axis
from discjax.single_source.moment_operator import MomentOperator, Points
from discjax.single_source.problem import Problem

type MatrixPair = Float[Array, "2 size size"]  # one for each sign of M(z)

MIN_DAMPING = 8  # of the factored system's diagonal, in machine epsilons
_MAX_PREDICTOR_ITERATION_COUNT = 4
_MAX_CORRECTOR_ITERATION_COUNT = 60
_WOODBURY_REFINEMENT_COUNT = 2
_WOODBURY_DAMPING_FACTOR = 8  # without it, float32 stalls two to four times as often
_MAX_WOODBURY_ENTRY_COUNT = 2500  # of the upper triangle of M
_MAX_WOODBURY_FEATURE_COUNT = 2**29
_MIN_WOODBURY_ROW_COUNT = 1024  # up to this, Cholesky is affordable and more accurate in float32


def stack_both_signs(matrix: SquareMatrix) -> MatrixPair:
    """Stack `matrix` and its negative."""
    return jnp.array([1, -1], matrix.dtype)[:, None, None] * matrix[None]


def is_woodbury_cheaper(problem: Problem) -> bool:
    """Test whether to use `WoodburyPreconditioner`, which needs a constraint to spread weight."""
    row_count, column_count = problem.shape
    entry_count = column_count * (column_count + 1) // 2
    return (
        not problem.feasible_set.is_simplex
        and entry_count <= _MAX_WOODBURY_ENTRY_COUNT
        and row_count * entry_count <= _MAX_WOODBURY_FEATURE_COUNT
        and row_count > max(3 * entry_count, _MIN_WOODBURY_ROW_COUNT)
    )


class Cone(NamedTuple):
    """The slacks of all the inequalities, or their dual variables."""

    matrices: MatrixPair  # of ``t I - M(z)`` and ``t I + M(z)``
    scalars: ConstraintValues

    @property
    def lower(self) -> RowVector:
        """The part for ``z >= 0``."""
        return self.scalars.lower

    def replace_lower(self, lower: RowVector) -> "Cone":
        """Return a copy with another part for ``z >= 0``."""
        return self._replace(scalars=self.scalars._replace(lower=lower))


class Iterate(NamedTuple):
    """A primal point and a dual point inside the cone. They need not be feasible."""

    slack: Cone  # its `lower` part is z; masked rows have a slack of 1 and a dual of 0
    bound: Scalar  # t
    dual: Cone
    primal_residual: SquareMatrix  # the matrix that the slacks describe, minus M(z)

    @property
    def gap(self) -> Scalar:
        """The duality gap."""
        return jax.tree.reduce(jnp.add, jax.tree.map(inner, self.slack, self.dual))

    @property
    def witness(self) -> SquareMatrix:
        """``Y1 - Y2``, scaled to a nuclear norm of at most 1."""
        return (self.dual.matrices[0] - self.dual.matrices[1]) / sum_traces(self.dual.matrices)

    def get_weights(self, feasible_set: FeasibleSet) -> RowVector:
        """Return z, with 0 on the masked rows."""
        return jnp.where(feasible_set.row_mask, self.slack.lower, 0)


class Direction(NamedTuple):
    """A direction of the primal point, and the direction of the dual that it induces."""

    slack: Cone
    bound: Scalar
    dual: Cone


class Pivots(NamedTuple):
    """Statistics of the rows, from the pivots of a Cholesky factorization."""

    influence: RowVector  # in [0, 1]: how much a row constrains the witness, given the earlier rows
    active_count: Scalar  # the total influence, minus the part that is due to damping
    relative_damping: Scalar  # its mean fraction of a pivot: about the relative error of a solve
    is_current: BoolScalar  # whether they describe the current rows

    @classmethod
    def from_weights(cls, weights: RowVector) -> "Pivots":
        """Make placeholder statistics, for rows of this number and dtype."""
        zero = jnp.zeros((), weights.dtype)
        return cls(jnp.zeros_like(weights), zero, zero, jnp.bool_(False))

    @classmethod
    def from_squares(
        cls, squares: RowVector, barrier: RowVector, damping: RowVector, row_mask: RowMask
    ) -> "Pivots":
        """Compute them from the squared pivots, and the `barrier` and `damping` terms in those."""
        influence, relative = jnp.where(row_mask, 1 - barrier / squares, 0), damping / squares
        active_count = jnp.sum(jnp.maximum(influence - 2 * relative, 0), where=row_mask)
        return cls(influence, active_count, jnp.mean(relative, where=row_mask), jnp.bool_(True))


class Workspace(NamedTuple):
    """How many leading rows to factor and, if that can change, a buffer for the largest factor."""

    buckets: SizeBuckets
    buffer: Vector | None  # reused, since padding each factor to the largest size would be slow


class _DualResidual(NamedTuple):
    weights: RowVector
    bound: Scalar

    def compute_inner_product(self, weights: RowVector, bound: Scalar) -> Scalar:
        return inner(self.weights, weights) + self.bound * bound


class _ConjugateGradientState(NamedTuple):
    solution: Direction
    residual: _DualResidual
    search_weights: RowVector
    search_bound: Scalar
    residual_norm: Scalar  # squared, in the preconditioner's metric; infinite at first
    remaining_count: IntScalar  # of iterations


class _BarrierHessian(NamedTuple):
    """The parts of the barrier's Hessian."""

    slacks: MatrixPair  # S1 and S2
    duals: MatrixPair  # Y1 and Y2
    diagonal: RowVector
    normal: RowVector | None  # of a nonlinear constraint, which adds its outer product


class NewtonSystem(NamedTuple):
    """The equations at an iterate, with a factorization of a damped copy."""

    problem: Problem
    iterate: Iterate
    inverses: MatrixPair  # of S1 and S2
    preconditioner: "CholeskyPreconditioner | WoodburyPreconditioner"

    @classmethod
    def from_iterate(
        cls, problem: Problem, iterate: Iterate, damping: Scalar, workspace: Workspace
    ) -> "NewtonSystem":
        """Build the equations and factor them. The factor is NaN if `damping` is too small."""
        slack, dual = iterate.slack, iterate.dual
        # The few curvatures along the slacks' null vectors can grow until their rounding errors
        # exceed the rest. After a failure the preconditioner lowers them, which damping cannot do.
        eps, mu = jnp.finfo(damping.dtype).eps, iterate.gap / (2 * problem.shape[1])
        relative_shift = jnp.minimum(200 * eps * iterate.bound / mu, 0.1)
        shift = jnp.where(damping > MIN_DAMPING * eps, relative_shift * iterate.bound, 0)
        shifted = slack.matrices + shift * identity_like(slack.matrices)
        factors = cholesky(jnp.stack([slack.matrices, shifted, dual.matrices]))
        inverse_factors = invert_triangular(factors[:2])
        inverses, shifted_inverses = matmul(inverse_factors.mT, inverse_factors)

        terms = problem.feasible_set.compute_barrier_hessian(slack.scalars, dual.scalars)
        hessian = _BarrierHessian(slack.matrices, dual.matrices, *terms)
        if is_woodbury_cheaper(problem):
            by_entry = WoodburyPreconditioner.from_hessian(problem, hessian, damping)
            return cls(problem, iterate, inverses, by_entry)
        factors = jnp.stack([inverse_factors[1], factors[2].mT])
        by_row = CholeskyPreconditioner.from_hessian(
            problem, hessian, factors, shifted_inverses, damping, workspace
        )
        return cls(problem, iterate, inverses, by_row)

    def compute_dual_direction(self, direction: Cone, dual: Cone) -> Cone:
        """Compute ``-slack^-1 direction dual``, which keeps ``slack dual`` constant."""
        matrices = -symmetrize(matmul(self.inverses, matmul(direction.matrices, dual.matrices)))
        parts = self.iterate.slack.scalars, direction.scalars, dual.scalars
        return Cone(matrices, jax.tree.map(lambda x, dx, y: -dx * y / x, *parts))

    def solve_direction(
        self,
        target: Cone,
        warm_start: Direction,
        margins: RowVector,
        tolerance: Scalar,
        is_corrector: BoolScalar | bool,
    ) -> Direction:
        """Find the direction for which ``target + direction.dual`` is dual feasible.

        Conjugate gradients run on the undamped equations. One iteration suffices until float32 can
        no longer represent the system's smallest eigenvalues.
        """
        row_tolerances = tolerance * self.problem.outlier_ratios

        def run_iteration(state: _ConjugateGradientState) -> _ConjugateGradientState:
            weights, bound = self.preconditioner.apply_inverse(state.residual)
            norm = state.residual.compute_inner_product(weights, bound)
            momentum = norm / state.residual_norm
            search = self._expand_direction(
                weights + momentum * state.search_weights, bound + momentum * state.search_bound
            )
            weights, bound = search.slack.lower, search.bound
            product = self._compute_residual(search.dual, weights, 0)
            length = -norm / product.compute_inner_product(weights, bound)
            residual = add_scaled(state.residual, length, product)
            # NaN from the factor must reach the caller. A later breakdown only ends the search.
            is_valid = (length > 0) | (state.residual_norm == jnp.inf)
            solution = add_scaled(state.solution, length, search)
            solution = select_tree(is_valid, solution, state.solution)
            should_continue = (length > 0) & jnp.any(jnp.abs(residual.weights) > row_tolerances)
            remaining = jnp.where(should_continue, state.remaining_count - 1, 0)
            return _ConjugateGradientState(solution, residual, weights, bound, norm, remaining)

        max_count = jnp.where(
            is_corrector, _MAX_CORRECTOR_ITERATION_COUNT, _MAX_PREDICTOR_ITERATION_COUNT
        ).astype(jnp.int32)
        weights, bound = warm_start.slack.lower, warm_start.bound
        residual = self._compute_residual(add_scaled(target, 1, warm_start.dual), weights, margins)
        residual = residual._replace(bound=residual.bound - 1)
        norm = tolerance + jnp.inf
        state = _ConjugateGradientState(warm_start, residual, weights, bound, norm, max_count)
        loop = partial(iterate_while, untested_count=1)
        if is_corrector is False:  # known while tracing, so the loop needs no test
            loop = partial(iterate_at_most, _MAX_PREDICTOR_ITERATION_COUNT)
        return loop(lambda state: state.remaining_count > 0, run_iteration, state).solution

    def _compute_residual(
        self, dual: Cone, direction: RowVector, margins: RowVector | int
    ) -> _DualResidual:
        """Compute the Lagrangian's gradient at `dual`, minus the multiplier of ``sum(z) = 1``."""
        feasible_set, iterate = self.problem.feasible_set, self.iterate
        scores = self.problem.operator.apply_adjoint(dual.matrices[0] - dual.matrices[1])
        gradient = feasible_set.add_dual_gradient(
            scores + margins, iterate.slack.scalars, iterate.dual.scalars, dual.scalars, direction
        )
        gradient -= inner(iterate.get_weights(feasible_set), gradient)
        gradient = jnp.where(feasible_set.row_mask, gradient, 0)
        return _DualResidual(gradient, sum_traces(dual.matrices))

    def _expand_direction(self, weights: RowVector, bound: Scalar) -> Direction:
        """Compute the directions of the slacks and duals from those of z and t."""
        slack, feasible_set = self.iterate.slack, self.problem.feasible_set
        # Remove the rounding error of the sum.
        weights -= jnp.sum(weights) * self.iterate.get_weights(feasible_set)
        matrices = bound * identity_like(slack.matrices)
        matrices += stack_both_signs(self.problem.operator.apply_forward(weights))
        primal = Cone(matrices, feasible_set.compute_slack_direction(slack.scalars, weights))
        return Direction(primal, bound, self.compute_dual_direction(primal, self.iterate.dual))


class CholeskyPreconditioner(NamedTuple):
    """The Cholesky factor of the slightly damped equations."""

    factor: Vector  # of the weights' block, in column-major order at the front of a buffer
    buckets: SizeBuckets
    borders: Float[Array, "2 row"]  # the rows of t and of sum(z) = 1
    solved_borders: Float[Array, "2 row"]
    corner: Float[Array, "2 2"]  # their Schur complement
    pivots: Pivots

    @classmethod
    def from_hessian(
        cls,
        problem: Problem,
        hessian: _BarrierHessian,
        factors: Float[Array, "2 2 size size"],
        inverses: MatrixPair,
        damping: Scalar,
        workspace: Workspace,
    ) -> "CholeskyPreconditioner":
        """Factor the Hessian. `factors` holds R with ``R'R`` the slacks' inverses, then duals."""
        row_count, row_mask = problem.shape[0], problem.feasible_set.row_mask
        buckets, buffer = workspace
        products = symmetrize(matmul(inverses, hessian.duals))
        scores = problem.operator.apply_adjoint(products[0] - products[1])
        borders = jnp.stack([scores, row_mask.astype(damping.dtype)])

        def factor_rows(size: int) -> tuple[Vector, Matrix]:
            schur = problem.operator.truncate_points(size).compute_schur_matrix(factors)
            if hessian.normal is not None:
                schur += outer(hessian.normal, hessian.normal)
            damped = (1 + damping) * schur + hessian.diagonal[:size, None]
            damped = jnp.where(jnp.eye(size, dtype=bool), damped, schur)
            factor = cholesky(damped.T)  # LAPACK is column-major, so the transpose saves a copy
            solved = cho_solve((factor, True), borders[:, :size].T).T
            diagonals = jnp.stack([jnp.diagonal(factor) ** 2, jnp.diagonal(damped)])
            flat = factor.T.ravel()
            flat = flat if buffer is None else lax.dynamic_update_slice(buffer, flat, (0,))
            return flat, pad_last_axis(jnp.concatenate([solved, diagonals]), row_count)

        factor, by_row = buckets.call_with_size(factor_rows)
        solved, (squares, diagonal) = by_row[:2], by_row[2:]
        corner = (-matmul(borders, solved.T)).at[0, 0].add((1 + damping) * sum_traces(products))
        pivots = Pivots.from_squares(squares, hessian.diagonal, damping * diagonal, row_mask)
        return cls(factor, buckets, borders, solved, corner, pivots)

    def apply_inverse(self, residual: _DualResidual) -> tuple[RowVector, Scalar]:
        """Compute a direction of the weights that sums to 0, and a direction of t."""

        def solve_rows(size: int) -> RowVector:
            factor = self.factor[: size**2].reshape(size, size).T
            solution = cho_solve((factor, True), residual.weights[:size])
            return pad_last_axis(solution, len(residual.weights))

        weights = self.buckets.call_with_size(solve_rows)
        bound_residual = residual.bound - inner(self.borders[0], weights)
        sum_residual = -inner(self.borders[1], weights)
        (a, b), (_, c) = self.corner
        bound = (c * bound_residual - b * sum_residual) / (a * c - b * b)
        sum_multiplier = (a * sum_residual - b * bound_residual) / (a * c - b * b)
        weights -= bound * self.solved_borders[0]
        return weights - sum_multiplier * self.solved_borders[1], bound


class WoodburyPreconditioner(NamedTuple):
    """An inverse by Woodbury's identity, in time linear in the rows."""

    features: "_BarrierFeatures"
    inverse_diagonal: RowVector  # 0 on a masked row
    factor: SquareMatrix
    border: RowVector  # the row of t
    corner: Scalar

    @classmethod
    def from_hessian(
        cls, problem: Problem, hessian: _BarrierHessian, damping: Scalar
    ) -> "WoodburyPreconditioner":
        """Factor the capacitance matrix of the Hessian's low-rank part."""
        normal = jnp.zeros_like(hessian.diagonal) if hessian.normal is None else hessian.normal
        axes = eigh(hessian.slacks[0] - hessian.slacks[1])[1]
        slacks, duals = (jnp.sum(axes[None] * matmul(x, axes), axis=1) for x in hessian[:2])
        curvatures = 2 * symmetrize(matmul(1 / slacks.T, duals))
        first, second = duals / slacks
        corner = jnp.sum(first + second)
        # The root of ``I - w w'`` is ``I - c c'``. Here 1 - w'w is written without cancellation.
        remainder = jnp.sqrt(jnp.sum(4 * first * second / (first + second)) / corner)
        coupling = (first - second) / jnp.sqrt((first + second) * corner * (1 + remainder))
        upper, operator = np.triu_indices(len(axes)), problem.operator.project_onto(axes)
        scales = jnp.sqrt(curvatures - jnp.diag(jnp.diag(curvatures)) / 2)[upper]
        features = _BarrierFeatures(operator, scales, jnp.diag(coupling)[upper], normal)

        # The identity cancels where a row's diagonal is far below the square of its features.
        columns, center = operator.dense_columns, operator.center[:, None]
        squares = (columns + center) ** 2 + center**2
        feature_squares = jnp.sum(matmul(curvatures, squares) * columns**2, axis=0)
        diagonal = hessian.diagonal + _WOODBURY_DAMPING_FACTOR * damping * feature_squares
        inverse_diagonal = jnp.where(problem.feasible_set.row_mask, 1 / diagonal, 0)
        scatter = features.compute_scatter(inverse_diagonal)
        factor = cholesky(scatter + jnp.diag(1 + damping * jnp.diag(scatter)))
        border = operator.apply_adjoint(jnp.diag(first - second))
        return cls(features, inverse_diagonal, factor, border, corner)

    @property
    def pivots(self) -> Pivots:
        """A placeholder: every row is in use, so none needs a rank."""
        return Pivots.from_weights(self.inverse_diagonal)

    def apply_inverse(self, residual: _DualResidual) -> tuple[RowVector, Scalar]:
        """Compute a direction of the weights that sums to 0, and a direction of t."""

        def refine_solution(_: IntScalar, state: tuple[RowVector, Vector]) -> tuple[Array, Array]:
            weights, coefficients = state
            error = self.features.apply_transpose(weights) - coefficients
            update = cho_solve((self.factor, True), error)
            weights -= self._solve_diagonal(self.features.apply_matrix(update))
            return weights, coefficients + update

        # The identity subtracts nearly equal terms. Iterative refinement corrects that.
        right_side = residual.weights - self.border * (residual.bound / self.corner)
        start = self._solve_diagonal(right_side), jnp.zeros_like(self.factor[0])
        weights, _ = lax.fori_loop(0, _WOODBURY_REFINEMENT_COUNT, refine_solution, start)
        return weights, (residual.bound - inner(self.border, weights)) / self.corner

    def _solve_diagonal(self, right_side: RowVector) -> RowVector:
        """Solve with the diagonal alone, subject to a sum of 0."""
        inverse = self.inverse_diagonal
        return inverse * (right_side - inner(inverse, right_side) / jnp.sum(inverse))


class _BarrierFeatures(NamedTuple):
    """The matrix Phi for which the Hessian's low-rank part is ``Phi Phi'`` once t is eliminated.

    Near the central path the duals nearly commute with M(z). Along its eigenvectors each entry of
    M is then penalized independently, and t couples only the diagonal.
    """

    operator: MomentOperator  # along those eigenvectors
    scales: Vector  # of the upper triangle's entries
    coupling: Vector  # c, such that eliminating t multiplies the scaled entries by ``I - c c'``
    normal: RowVector

    def apply_transpose(self, weights: RowVector) -> Vector:
        """Compute ``Phi' weights``."""
        entries = self.operator.apply_forward(weights)[np.triu_indices(len(self.operator.center))]
        return self._map_entries(entries[:, None], inner(self.normal, weights)[None])[:, 0]

    def apply_matrix(self, vector: Vector) -> RowVector:
        """Compute ``Phi vector``."""
        entries = self.scales * (vector[:-1] - self.coupling * inner(self.coupling, vector[:-1]))
        size = len(self.operator.center)
        matrix = jnp.zeros((size, size), vector.dtype).at[np.triu_indices(size)].set(entries)
        return self.operator.apply_adjoint(symmetrize(matrix)) + vector[-1] * self.normal

    def compute_scatter(self, weights: RowVector) -> SquareMatrix:
        """Compute the weighted scatter matrix of the rows of Phi about their mean."""
        center = self.operator.center[:, None]
        mean = self.apply_transpose(weights) / jnp.sum(weights)
        left, right = np.triu_indices(len(center))

        def sum_block(columns: Points, weights: RowVector, normal: RowVector) -> SquareMatrix:
            entries = columns[left] * (columns + center)[right] + center[left] * columns[right]
            features = self._map_entries(entries, normal) - mean[:, None]
            features *= jnp.sqrt(weights)[None, :]
            return matmul(features, features.T)

        return reduce_blocks(sum_block, self.operator.columns, weights, self.normal, axis=-1)

    def _map_entries(self, entries: Matrix, normal: Vector) -> Matrix:
        """Map upper triangles, one in each column, and their parts along the normal to features."""
        scaled = self.scales[:, None] * entries
        coupled = scaled - outer(self.coupling, matvec(scaled.T, self.coupling))
        return jnp.concatenate([coupled, normal[None]])
