"""A primal-dual interior-point method, with one loop and the same operations in every step.

The step is the predictor and corrector of Mehrotra, "On the implementation of a primal-dual
interior point method", SIAM Journal on Optimization 2, 1992.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from discjax.core.devices import dispatch_by_platform, iterate_at_most, run_if, update_where
from discjax.core.linalg import (
    BoolScalar,
    RowVector,
    Scalar,
    Vector,
    add_scaled,
    bound_spectral_norm,
    cholesky,
    identity_like,
    select_tree,
    subtract_trees,
)
from discjax.core.optimize import compute_max_step, compute_target_gap
from discjax.core.size_buckets import SizeBuckets
from discjax.core.solver_loop import PrimalDualBounds, StallCounter, StepResult, StoppingCriteria
from discjax.core.validation import validate_static_int
from discjax.single_source.problem import DiscrepancyResult, Problem
from discjax.single_source.solvers.newton_system import (
    MIN_DAMPING,
    Cone,
    Direction,
    Iterate,
    NewtonSystem,
    Pivots,
    Workspace,
    is_woodbury_cheaper,
    stack_both_signs,
)
from discjax.single_source.solvers.working_set import (
    FrozenRows,
    WorkingSet,
    choose_working_set_size,
    distribute_among_duplicates,
    has_few_rows,
)

_MIN_GAP_FRACTION = 0.25  # of the tolerance: no step targets a smaller duality gap
_MAX_STALL_COUNT = 5
_MAX_BACKTRACK_COUNT = 12


class InteriorPointState(NamedTuple):
    """The iterate, and the rows that it is on unless it is on all."""

    iterate: Iterate
    rows: WorkingSet | FrozenRows | None
    pivots: Pivots
    damping: Scalar
    stall_counter: StallCounter
    needs_restart: BoolScalar
    gap: Scalar  # between t and the best lower bound
    buffer: Vector | None  # of the `Workspace`


@dataclass(frozen=True)
class InteriorPoint:
    """A primal-dual interior-point method that uses the rank-one structure.

    It takes 10 to 30 steps to any accuracy, however the columns are scaled, and a step on k rows
    costs about ``k^3 / 3 + 8 k^2 d``. Without constraints it works on little more than the rows
    that the optimum uses, and exchanges them between steps.

    It supports both constraints, but they spread the weight over many rows. With up to 70 columns
    it therefore takes all the rows, at about ``m d^4 / 4`` a step. Otherwise it solves on a
    working set, swaps rows and repeats.

    Parameters
    ----------
    working_set : int, optional
        The maximum number of rows to work on. The default is about ``d^2`` and at most 4096; with a
        constraint, a source of up to 2048 rows is used in full.
    """

    working_set: int | None = None

    def __post_init__(self) -> None:
        if self.working_set is not None:
            validate_static_int("working_set", self.working_set, minimum=8)

    def is_limited_by_rounding(self, result: DiscrepancyResult) -> bool:
        """Return True: in exact arithmetic this method does not stall."""
        return True

    def init(self, problem: Problem, best: PrimalDualBounds) -> InteriorPointState:
        """Choose the rows from the best weights and witness. The first step sets the iterate."""
        row_count = problem.shape[0]
        size = min(self.working_set or choose_working_set_size(problem), row_count)
        rows: WorkingSet | FrozenRows | None = None
        if problem.feasible_set.is_simplex and (size < row_count or not has_few_rows(problem)):
            rows = WorkingSet.from_bounds(problem, best, size)
        elif size < row_count:
            rows = FrozenRows.from_bounds(problem, best, size)
        shapes = jax.eval_shape(_make_initial_iterate, problem if rows is None else rows.problem)
        iterate = jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype), shapes)
        pivots = Pivots.from_weights(iterate.slack.lower)
        infinity = jnp.full_like(best.value, jnp.inf)
        counter = StallCounter.from_gap(infinity)
        buffer = None
        if isinstance(rows, WorkingSet) and len(rows.buckets.sizes) > 1:
            buffer = jnp.full(size**2, best.value)  # the compiler would hoist and copy a constant
        return InteriorPointState(
            iterate, rows, pivots, infinity, counter, jnp.bool_(True), infinity, buffer
        )

    def step(
        self,
        problem: Problem,
        state: InteriorPointState,
        best: PrimalDualBounds,
        criteria: StoppingCriteria,
    ) -> tuple[InteriorPointState, StepResult]:
        """Take one Newton step, and compute the bounds that its weights and witness achieve."""
        tolerance = criteria.compute_tolerance(best.value)
        state = _prepare_step(problem, state, tolerance)
        rows, size = state.rows, len(state.iterate.slack.lower)
        subproblem = problem if rows is None else rows.problem
        mass = rows.mass if isinstance(rows, FrozenRows) else 1
        buckets = (
            rows.buckets if isinstance(rows, WorkingSet) else SizeBuckets.from_range(size, size)
        )
        iterate, pivots, buffer = _take_newton_step(
            subproblem,
            state.iterate,
            Workspace(buckets, state.buffer),
            state.damping,
            margins=subproblem.compute_score_margins(tolerance / mass, best.value / mass),
            min_gap=_MIN_GAP_FRACTION * jnp.minimum(tolerance, best.gap) / mass,
        )

        witness, weights = iterate.witness, iterate.get_weights(subproblem.feasible_set)
        scores = problem.operator.apply_adjoint(witness)
        weights = weights if rows is None else rows.expand_weights(weights)
        weights = problem.feasible_set.restore_feasibility(weights)
        value = mass * (iterate.bound + jnp.linalg.norm(iterate.primal_residual))
        bounds = problem.make_bounds(weights, value, witness, scores)
        gap = mass * iterate.bound - jnp.fmax(bounds.lower_bound, best.lower_bound)
        # At first the lower bound is 0, and only the duality gap shows progress.
        counter = state.stall_counter.record_gap(jnp.abs(gap) + mass * iterate.gap)
        is_stalled, restart = counter.stall_count >= _MAX_STALL_COUNT, jnp.bool_(False)

        damping = jnp.where(pivots.is_current, state.damping, 8 * state.damping)
        if isinstance(rows, FrozenRows):  # the rows are unchanged, so their influence is averaged
            influence = 0.7 * state.pivots.influence + 0.3 * pivots.influence
            pivots = pivots._replace(influence=influence)
        previous_pivots = state.pivots._replace(is_current=pivots.is_current)
        pivots = select_tree(pivots.is_current, pivots, previous_pivots)
        if isinstance(rows, WorkingSet):
            margins = problem.compute_score_margins(tolerance, best.value)
            rows = rows.update_reduced_costs(problem, iterate, scores + margins)
            restart = rows.needs_restart(iterate, gap, counter.stall_count)
        elif isinstance(rows, FrozenRows):
            restart = rows.needs_restart(mass * iterate.gap, bounds.gap, tolerance, is_stalled)
            arguments = problem, pivots.influence, weights, scores, best.merge_bounds(bounds).gap
            rows = run_if(restart, lambda rows: rows.exchange_rows(*arguments), rows)
        # Finding duplicates among all the rows of a large problem would gather a sharded sample.
        if not isinstance(rows, FrozenRows) and not is_woodbury_cheaper(problem):
            indices = jnp.arange(size) if rows is None else rows.indices
            distribute = partial(distribute_among_duplicates, problem, indices)
            has_converged = best.merge_bounds(bounds).gap <= tolerance
            bounds = bounds._replace(weights=update_where(has_converged, distribute, weights))
        state = InteriorPointState(iterate, rows, pivots, damping, counter, restart, gap, buffer)
        return state, StepResult(bounds, jnp.int32(1), is_stalled & ~restart)


def _prepare_step(
    problem: Problem, state: InteriorPointState, tolerance: Scalar
) -> InteriorPointState:
    """Exchange the rows of a working set, and reset the iterate if ``state.needs_restart``."""
    rows, iterate, restart = state.rows, state.iterate, state.needs_restart
    if isinstance(rows, WorkingSet):
        rows, iterate = rows.exchange_rows(
            problem, iterate, state.pivots, state.gap, tolerance, restart
        )
    subproblem, counter = problem if rows is None else rows.problem, state.stall_counter
    return state._replace(
        iterate=update_where(restart, lambda _: _make_initial_iterate(subproblem), iterate),
        rows=rows,
        damping=jnp.where(restart, MIN_DAMPING * jnp.finfo(tolerance.dtype).eps, state.damping),
        stall_counter=counter._replace(best_gap=jnp.where(restart, jnp.inf, counter.best_gap)),
    )


def _make_initial_iterate(problem: Problem) -> Iterate:
    """Build an iterate near the central path."""
    feasible_set, reference = problem.feasible_set, problem.feasible_set.reference
    # No row of large norm should dominate, as far as the constraints allow.
    weights = jnp.where(feasible_set.row_mask, 1 / problem.regularize_squared_norms(1.0), 0)
    weights /= jnp.sum(weights)
    for fallback in (problem.downweight_outliers(reference), reference):
        weights = jnp.where(feasible_set.is_strictly_interior(weights), weights, fallback)
    difference = problem.compute_difference(weights)
    bound = 1.2 * bound_spectral_norm(difference, 1)
    signed = stack_both_signs(difference)
    slack = Cone(bound * identity_like(signed) - signed, feasible_set.compute_slacks(weights))
    cone_degree = 2 * problem.shape[1]
    barrier, _ = feasible_set.compute_barrier_weights(cone_degree)
    scalars = jax.tree.map(lambda x, y: bound / cone_degree * x / y, barrier, slack.scalars)
    dual = Cone(identity_like(signed) / cone_degree, scalars)
    return Iterate(slack, bound, dual, jnp.zeros_like(difference))


class _PhaseState(NamedTuple):
    """The input and output of the predictor and of the corrector."""

    centering_target: Cone  # the dual that a full step would reach at a constant slack
    direction: Direction
    step_fraction: Scalar  # of the distance to the boundary
    trial: Iterate


def _take_newton_step(
    problem: Problem,
    iterate: Iterate,
    workspace: Workspace,
    damping: Scalar,
    margins: RowVector,
    min_gap: Scalar,
) -> tuple[Iterate, Pivots, Vector | None]:
    """Take a predictor-corrector step. The iterate is unchanged if `damping` is too small.

    Staying at `min_gap` spends further steps on dual feasibility, which float32 loses below it.
    """
    system, gap = NewtonSystem.from_iterate(problem, iterate, damping, workspace), iterate.gap
    barrier, degree = problem.feasible_set.compute_barrier_weights(2 * problem.shape[1])
    central = Cone(system.inverses, jax.tree.map(jnp.divide, barrier, iterate.slack.scalars))
    corrector_tolerance = jnp.maximum(gap / 10, min_gap)

    def run_phase(is_corrector: BoolScalar | bool, state: _PhaseState) -> _PhaseState:
        target = state.centering_target
        tolerance = jnp.where(is_corrector, corrector_tolerance, gap)
        direction = system.solve_direction(
            target, state.direction, margins, tolerance, is_corrector
        )
        dual_direction = subtract_trees(add_scaled(target, 1, direction.dual), iterate.dual)
        trial, length = _move_iterate(system, direction, dual_direction, state.step_fraction)
        mu = compute_target_gap(gap, trial.gap, min_gap, jnp.maximum(2, 3 * length**2)) / degree
        second_order = system.compute_dual_direction(direction.slack, dual_direction)
        target = add_scaled(second_order, mu, central)
        return _PhaseState(target, direction, 0.85 + 0.13 * length, trial)

    zero = jax.tree.map(jnp.zeros_like, iterate)
    primal = zero.slack._replace(matrices=stack_both_signs(iterate.primal_residual))
    warm_start = Direction(primal, zero.bound, system.compute_dual_direction(primal, iterate.dual))
    # A loop compiles the phase once. Without one, an accelerator's predictor waits for no test.
    trial = dispatch_by_platform(
        _PhaseState(zero.dual, warm_start, zero.bound + 1, iterate),
        cpu=partial(lax.fori_loop, 0, 2, lambda index, state: run_phase(index == 1, state)),
        default=lambda state: run_phase(True, run_phase(False, state)),
    ).trial
    is_factored = jnp.isfinite(trial.gap)
    pivots = system.preconditioner.pivots._replace(is_current=is_factored)
    buffer = None if workspace.buffer is None else system.preconditioner.factor
    return select_tree(is_factored, trial, iterate), pivots, buffer


def _move_iterate(
    system: NewtonSystem, direction: Direction, dual_direction: Cone, step_fraction: Scalar
) -> tuple[Iterate, Scalar]:
    """Take the longest primal step and dual step. Also return the shorter of the two lengths."""
    slack, bound, dual, primal_residual = system.iterate
    feasible_set, primal_direction = system.problem.feasible_set, direction.slack
    max_primal = feasible_set.compute_max_slack_step(slack.scalars, primal_direction.scalars)
    max_lengths = jnp.stack([max_primal, compute_max_step(dual.scalars, dual_direction.scalars)])
    primal_length, dual_length = step_fraction * _backtrack_until_definite(
        jnp.stack([slack.matrices, dual.matrices]),
        jnp.stack([primal_direction.matrices, dual_direction.matrices]),
        jnp.minimum(max_lengths, 1 / step_fraction),
    )
    slack = Cone(
        slack.matrices + primal_length * primal_direction.matrices,
        feasible_set.move_slacks(slack.scalars, primal_length, primal_direction.scalars),
    )
    moved = Iterate(
        slack,
        bound + primal_length * direction.bound,
        add_scaled(dual, dual_length, dual_direction),
        (1 - primal_length) * primal_residual,
    )
    return moved, jnp.minimum(primal_length, dual_length)


def _backtrack_until_definite(
    matrices: Float[Array, "pair 2 size size"],
    directions: Float[Array, "pair 2 size size"],
    max_lengths: Float[Array, " pair"],
) -> Float[Array, " pair"]:
    """Find step lengths that keep each pair of matrices positive definite, or else 0.

    A few trial factorizations cost a fraction of the eigenvalues that would give the exact lengths,
    and their results hold in floating point.
    """

    def try_lengths(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        lengths, is_definite, reduction = state
        lengths = jnp.where(is_definite, lengths, reduction * lengths)
        factors = cholesky(matrices + lengths[:, None, None, None] * directions)
        return lengths, jnp.all(jnp.isfinite(factors[:, :, -1, -1]), axis=1), 0.9 * reduction

    start = max_lengths, jnp.zeros(max_lengths.shape, bool), jnp.ones((), max_lengths.dtype)
    lengths, is_definite, _ = iterate_at_most(
        _MAX_BACKTRACK_COUNT, lambda state: ~jnp.all(state[1]), try_lengths, start
    )
    return jnp.where(is_definite, lengths, 0)
