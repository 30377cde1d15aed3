"""The selection of rows for the interior-point method, when it cannot work on all of them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from discjax.core.blocks import COUNTED_BLOCK_SIZE
from discjax.core.devices import update_where
from discjax.core.feasible_set import FeasibleSet
from discjax.core.linalg import (
    BoolScalar,
    Indices,
    IntScalar,
    RowMask,
    RowVector,
    Scalar,
    Vector,
    divide_or_zero,
    inner,
    select_tree,
)
from discjax.core.rows import make_sampling_keys
from discjax.core.size_buckets import SizeBuckets
from discjax.core.solver_loop import PrimalDualBounds, StallCounter
from discjax.single_source.moment_operator import MomentOperator
from discjax.single_source.problem import Problem
from discjax.single_source.solvers.newton_system import Iterate, Pivots, is_woodbury_cheaper

_MAX_SIZE = 4096
_SLOTS_PER_ACTIVE_ROW = 1.35
_SLOTS_PER_REPLACED_ROW = 5  # limits the rows that one exchange replaces
_MAX_RESTART_COUNT = 10
_MAX_STALL_COUNT = 4
_GAP_REDUCTION_PER_ROUND = 0.02
_MAX_SPECULATIVE_RESIDUAL = 30  # times t: the limit for rows that may not be needed
_DAMPING_GROWTH = 250  # of the pivots' relative damping from one step to the next, with a margin


def choose_initial_size(problem: Problem) -> int:
    """Choose the size of the first working set. A step on fewer rows would be barely faster."""
    return min(6 * problem.shape[1] + 8, 192)


def has_few_rows(problem: Problem) -> bool:
    """Test whether a working set would save nothing."""
    return problem.shape[0] <= max(1.6 * choose_initial_size(problem), 128)


def choose_working_set_size(problem: Problem) -> int:
    """Choose the maximum row count. Some optimum uses at most ``d (d + 1) / 2 + 1`` rows."""
    row_count, column_count = problem.shape
    if is_woodbury_cheaper(problem) or has_few_rows(problem):
        return row_count
    size = column_count * (column_count + 1) + 64
    if not problem.feasible_set.is_simplex:  # the weight is then spread over many more rows
        size = row_count if row_count <= max(2048, 2 * size) else max(size, 384)
    return min(size, row_count, _MAX_SIZE)


class WorkingSet(NamedTuple):
    """Slots for rows on the plain simplex, filled from the front and exchanged before every step.

    An optimum uses few rows, and the witness identifies them long before convergence. They enter
    with a small weight. That changes M(z), and the next steps remove the primal residual.
    """

    indices: Indices
    problem: Problem  # on the slots; an empty slot is a masked row
    buckets: SizeBuckets
    reduced_costs: RowVector  # each row's score minus the sum's multiplier; -inf if it cannot enter
    was_rejected: BoolScalar  # refers to the last exchange
    restart_count: IntScalar
    seed: IntScalar

    @classmethod
    def from_bounds(cls, problem: Problem, best: PrimalDualBounds, size: int) -> "WorkingSet":
        """Make `size` empty slots, and costs that rank the rows for the first exchange."""
        buckets = SizeBuckets.from_range(choose_initial_size(problem), size)
        slot_count = size if len(buckets.sizes) == 1 else size + -size % COUNTED_BLOCK_SIZE
        zero, indices = jnp.int32(0), jnp.zeros(slot_count, jnp.int32)
        priorities = best.weights * problem.regularize_squared_norms()
        scores = problem.operator.apply_adjoint(best.witness)
        scores -= problem.feasible_set.compute_max_score(scores)
        costs = jnp.where(priorities > 0, priorities, scores)
        costs = jnp.where(problem.feasible_set.row_mask, costs, -jnp.inf)
        subproblem = _restrict_to_slots(problem, indices, jnp.zeros(slot_count, bool))
        return cls(indices, subproblem, buckets, costs, jnp.bool_(False), zero, zero)

    def expand_weights(self, weights: Vector) -> RowVector:
        """Map weights on the slots to weights on all the rows."""
        return jnp.zeros_like(self.reduced_costs).at[self.indices].add(weights)

    def update_reduced_costs(
        self, problem: Problem, iterate: Iterate, scores: RowVector
    ) -> "WorkingSet":
        """Compute every row's reduced cost from its score under the iterate's witness."""
        slots = self.problem.feasible_set
        multiplier = inner(iterate.get_weights(slots), scores[self.indices] + iterate.dual.lower)
        costs = jnp.where(problem.feasible_set.row_mask, scores - multiplier, -jnp.inf)
        used_indices = jnp.where(slots.row_mask, self.indices, len(scores))
        return self._replace(reduced_costs=costs.at[used_indices].set(-jnp.inf, mode="drop"))

    def needs_restart(self, iterate: Iterate, gap: Scalar, stall_count: IntScalar) -> BoolScalar:
        """Test whether only a restart on more rows can close `gap`, the gap on all the rows."""
        violation, residual = jnp.max(self.reduced_costs), jnp.linalg.norm(iterate.primal_residual)
        is_blocked = self.was_rejected & (gap > 3 * iterate.gap) & (violation > 2 * iterate.gap)
        # A stall near the optimum comes from rounding, unless the choice of rows explains it.
        is_recoverable = (violation > 0.3 * gap) | (residual > gap) | (gap > 0.1 * iterate.bound)
        is_stalled = is_recoverable & (stall_count >= _MAX_STALL_COUNT)
        return (is_blocked | is_stalled) & (self.restart_count <= _MAX_RESTART_COUNT)

    def exchange_rows(
        self,
        problem: Problem,
        iterate: Iterate,
        pivots: Pivots,
        gap: Scalar,
        tolerance: Scalar,
        restart: BoolScalar,
    ) -> tuple["WorkingSet", Iterate]:
        """Move violating rows into free slots, or into those of the least influential rows.

        Influence counts only what a row adds to those before it. Of many near-duplicates the first
        few therefore stay, and the witness cannot return to a region that they exclude. A `restart`
        adds slots and fills them, and leaves the iterate to the caller.
        """
        violation_count = _count_true(self.reduced_costs > tolerance / 10)
        should_exchange = restart | (pivots.is_current & (violation_count > 0))
        return update_where(
            should_exchange,
            lambda _: self._try_exchange(problem, iterate, pivots, gap, violation_count, restart),
            (self._replace(was_rejected=jnp.bool_(False)), iterate),
        )

    def _try_exchange(
        self,
        problem: Problem,
        iterate: Iterate,
        pivots: Pivots,
        gap: Scalar,
        violation_count: IntScalar,
        restart: BoolScalar,
    ) -> tuple["WorkingSet", Iterate]:
        """Exchange rows, and keep the result unless it adds too large a primal residual."""
        used_mask, costs = self.problem.feasible_set.row_mask, self.reduced_costs
        slot_count, used_count = len(used_mask), _count_true(used_mask)
        required_size = (_SLOTS_PER_ACTIVE_ROW * pivots.active_count).astype(jnp.int32) + 8
        is_full = jnp.minimum(required_size, used_count + violation_count) > self.buckets.size
        buckets = self.buckets.advance_bucket((restart & (used_count > 0)) | is_full)
        size = buckets.size
        free_count = size - used_count
        entering_count = jnp.where(
            restart,
            jnp.maximum(free_count, jnp.minimum(violation_count, size // 3)),
            jnp.minimum(violation_count, jnp.maximum(free_count, size // _SLOTS_PER_REPLACED_ROW)),
        )
        entering_count = jnp.minimum(entering_count, _count_true(costs > -jnp.inf))
        kept_count = jnp.minimum(used_count, size - entering_count)

        keys = _make_row_keys(problem, costs, costs, self.seed)
        candidates = lax.top_k(keys, buckets.sizes[-1])[1]
        influence = jnp.where(used_mask, pivots.influence, -1).astype(jnp.float32)
        ranked_slots = lax.top_k(influence, slot_count)[1]
        slots = jnp.arange(slot_count, dtype=jnp.int32)
        new_used_mask = slots < kept_count + entering_count
        origins = jnp.where(slots < kept_count, ranked_slots, slot_count + slots - kept_count)

        def gather_slots(kept: Array, entering: Array) -> Array:
            return jnp.where(new_used_mask, jnp.concatenate([kept, entering])[origins], 0)

        # A feasible dual would be minus the reduced cost, which is negative for a violating row.
        # These weights and duals leave entering rows as well centered as the others.
        weights, duals = iterate.slack.lower, iterate.dual.lower
        typical_dual = jnp.exp(jnp.mean(jnp.log(duals), where=used_mask))
        entering_duals = jnp.maximum(jnp.maximum(-costs, 0.3 * costs)[candidates], typical_dual)
        weights = gather_slots(weights, jnp.mean(weights * duals, where=used_mask) / entering_duals)
        weights /= jnp.sum(weights)
        indices = gather_slots(self.indices, candidates)
        subproblem = _restrict_to_slots(problem, indices, new_used_mask)
        slacks = iterate.slack.matrices
        trial = Iterate(
            iterate.slack.replace_lower(jnp.where(new_used_mask, weights, 1)),
            iterate.bound,
            iterate.dual.replace_lower(gather_slots(duals, entering_duals)),
            (slacks[1] - slacks[0]) / 2 - subproblem.compute_difference(weights),
        )

        # An inexact step leaves a fraction of the residual, and that must be below t.
        limit = jnp.maximum(1, 1 / (_DAMPING_GROWTH * pivots.relative_damping))
        # While the current rows may suffice, allow a smaller residual, and none after a restart.
        speculative_limit = jnp.minimum(limit, _MAX_SPECULATIVE_RESIDUAL)
        speculative_limit = jnp.where(self.restart_count > 1, 0, speculative_limit)
        limit = iterate.bound * jnp.where(gap < 1.001 * iterate.gap, speculative_limit, limit)
        is_accepted = jnp.linalg.norm(trial.primal_residual - iterate.primal_residual) < limit
        exchanged = self._replace(indices=indices, problem=subproblem, buckets=buckets)
        updated, iterate = select_tree(restart | is_accepted, (exchanged, trial), (self, iterate))
        updated = updated._replace(
            was_rejected=~is_accepted & ~restart,
            restart_count=self.restart_count + restart.astype(jnp.int32),
            seed=self.seed + 1,
        )
        return updated, iterate


class FrozenRows(NamedTuple):
    """A block of rows under a constraint, with the weights of all other rows held constant."""

    indices: Indices
    problem: Problem  # on the block
    frozen_weights: RowVector  # 0 at `indices`
    mass: Scalar  # the total weight of the block
    stall_counter: StallCounter  # of rounds
    seed: IntScalar

    @classmethod
    def from_bounds(cls, problem: Problem, best: PrimalDualBounds, size: int) -> "FrozenRows":
        """Choose rows whose weights are off their bounds, then those of least reduced cost."""
        feasible_set, weights = problem.feasible_set, best.weights
        scores = problem.operator.apply_adjoint(best.witness)
        max_decrease = feasible_set.compute_max_decrease(weights)
        max_increase = feasible_set.compute_max_increase(weights, max_decrease)
        distances = jnp.minimum(max_decrease, max_increase)
        multipliers = feasible_set.compute_multipliers(scores)
        costs = feasible_set.compute_reduced_costs(weights, scores, multipliers)
        priorities = distances * problem.regularize_squared_norms()
        indices = lax.top_k(_make_row_keys(problem, priorities, costs, jnp.int32(0)), size)[1]
        counter = StallCounter.from_gap(best.gap)
        return cls._from_indices(problem, indices, weights, counter, jnp.int32(1))

    @classmethod
    def _from_indices(
        cls,
        problem: Problem,
        indices: Indices,
        weights: RowVector,
        counter: StallCounter,
        seed: IntScalar,
    ) -> "FrozenRows":
        frozen_weights = weights.at[indices].set(0)
        subproblem, mass = problem.freeze_other_rows(indices, frozen_weights)
        return cls(indices, subproblem, frozen_weights, mass, counter, seed)

    def expand_weights(self, weights: Vector) -> RowVector:
        """Map weights on the block to weights on all the rows."""
        return self.frozen_weights.at[self.indices].set(self.mass * weights)

    def needs_restart(
        self, block_gap: Scalar, gap: Scalar, tolerance: Scalar, is_stalled: BoolScalar
    ) -> BoolScalar:
        """Test whether the block has closed its part of `gap`, and another round may close more."""
        counter = self.stall_counter
        required_gap = jnp.maximum(_GAP_REDUCTION_PER_ROUND * counter.best_gap, tolerance / 2)
        # Under a constraint all the weights must change, which takes a round for each block.
        max_round_count = _MAX_RESTART_COUNT + len(self.frozen_weights) // len(self.indices)
        is_solved = (is_stalled | (block_gap < required_gap)) & (gap > 1.5 * block_gap)
        return is_solved & (counter.stall_count < max_round_count)

    def exchange_rows(
        self,
        problem: Problem,
        influence: Vector,
        weights: RowVector,
        scores: RowVector,
        gap: Scalar,
    ) -> "FrozenRows":
        """Replace the least influential rows by rows whose weights can improve the Lagrangian."""
        feasible_set, size = problem.feasible_set, len(self.indices)
        multipliers = self.problem.feasible_set.compute_multipliers(scores[self.indices])
        multipliers = feasible_set.lift_multipliers(multipliers, self.indices, self.mass)
        costs = feasible_set.compute_reduced_costs(weights, scores, multipliers)
        max_increase = feasible_set.compute_max_increase(weights, feasible_set.reference)
        max_decrease = feasible_set.compute_max_decrease(weights)
        priorities = jnp.abs(costs) * jnp.where(costs > 0, max_increase, max_decrease)
        priorities = priorities.at[self.indices].set(0)

        entering_count = jnp.clip(_count_true(priorities > 0), size // 8, size // 2)
        ranked = self.indices[lax.top_k(influence.astype(jnp.float32), size)[1]]
        slots = jnp.arange(size, dtype=jnp.int32)
        keep_mask = (slots < size - entering_count) & feasible_set.row_mask[ranked]
        kept_keys = jnp.where(keep_mask, (1000 + size - slots).astype(jnp.float32), -jnp.inf)
        keys = _make_row_keys(problem, priorities, costs, self.seed).at[ranked].max(kept_keys)
        counter, indices = self.stall_counter.record_gap(gap), lax.top_k(keys, size)[1]
        return self._from_indices(problem, indices, weights, counter, self.seed + 1)


def distribute_among_duplicates(
    problem: Problem, indices: Indices, weights: RowVector
) -> RowVector:
    """Divide the weight of each row in `indices` among its duplicates, in proportion to u.

    M(z) does not change, and the weights become as uniform as the duplicates allow.
    """
    hashes, norms, size = problem.operator.compute_hashes(), problem.squared_norms, len(indices)
    sorted_hashes, sorted_indices = lax.sort_key_val(hashes[indices], indices)
    groups = jnp.minimum(jnp.searchsorted(sorted_hashes, hashes), size - 1)
    is_duplicate = (sorted_hashes[groups] == hashes) & (norms[sorted_indices[groups]] == norms)
    reference = problem.feasible_set.reference
    masses = jnp.where(is_duplicate[:, None], jnp.stack([weights, reference], axis=1), 0)
    totals = jax.ops.segment_sum(masses, groups, size)
    return jnp.where(is_duplicate, reference * divide_or_zero(*totals.T)[groups], weights)


def _make_row_keys(
    problem: Problem, priorities: RowVector, reduced_costs: RowVector, seed: IntScalar
) -> RowVector:
    """Make sort keys that sample rows of positive priority, then order the rest by reduced cost."""
    distances = jnp.abs(reduced_costs) / problem.regularize_squared_norms()
    keys = make_sampling_keys(priorities, distances, seed)
    return jnp.where(problem.feasible_set.row_mask & (reduced_costs > -jnp.inf), keys, -jnp.inf)


def _restrict_to_slots(problem: Problem, indices: Indices, used_mask: RowMask) -> Problem:
    reference = used_mask.astype(problem.target_moment.dtype)
    subproblem = problem.select_rows(indices, FeasibleSet(reference))
    columns = jnp.where(used_mask[None, :], subproblem.operator.dense_columns, 0)
    used_count = None if len(indices) % COUNTED_BLOCK_SIZE else _count_true(used_mask)
    return subproblem._replace(
        operator=MomentOperator(columns, problem.operator.center, used_count)
    )


def _count_true(mask: RowMask) -> IntScalar:
    return jnp.sum(mask, dtype=jnp.int32)
