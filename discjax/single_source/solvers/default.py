"""The choice of solver stages. Each stage runs only if the previous ones leave the gap open."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp

from discjax.core.linalg import BoolScalar, IntScalar
from discjax.core.solver_loop import PrimalDualBounds, Solver, StepResult, StoppingCriteria
from discjax.single_source.problem import Problem
from discjax.single_source.solvers.interior_point import InteriorPoint
from discjax.single_source.solvers.lbfgs import GROWN_RANK, LowRankLBFGS, LowRankLBFGSState
from discjax.single_source.solvers.working_set import (
    choose_initial_size,
    choose_working_set_size,
    has_few_rows,
)

# Steps without halving the gap, after which the next stage is likely to be faster than L-BFGS.
_MAX_STALL_COUNT = 60
_ROW_SELECTION_STEP_COUNT = 12
# On more rows per slot of the working set, those steps cost more than the Newton steps they save.
_MAX_ROWS_PER_SLOT = 32


def plan_stages(solver: Solver | None, problem: Problem) -> tuple[Solver, ...]:
    """List the stages of the caller's `solver`: by default L-BFGS, then `InteriorPoint`."""
    row_count, column_count = problem.shape
    if isinstance(solver, LowRankLBFGS):
        return _plan_rank_growth(solver, column_count)
    if solver is not None:
        return (solver,)
    if problem.feasible_set.is_simplex and column_count <= _Projection.max_dense_column_count:
        if has_few_rows(problem) or row_count > _MAX_ROWS_PER_SLOT * choose_initial_size(problem):
            return _Projection(rank=1), InteriorPoint()
        return _RowSelection(rank=8), InteriorPoint()
    is_dense = column_count <= LowRankLBFGS.max_dense_column_count
    if is_dense and choose_working_set_size(problem) == row_count:
        return LowRankLBFGS(max_stall_count=_MAX_STALL_COUNT), InteriorPoint()
    return *_plan_rank_growth(LowRankLBFGS(), column_count), InteriorPoint()


def _plan_rank_growth(solver: LowRankLBFGS, column_count: int) -> tuple[Solver, ...]:
    if solver.rank is not None or column_count <= solver.max_dense_column_count:
        return (solver,)
    max_stall_count = min(solver.max_stall_count, 2 * _MAX_STALL_COUNT)
    return replace(solver, max_stall_count=max_stall_count), replace(solver, rank=GROWN_RANK)


@dataclass(frozen=True)
class _Projection(LowRankLBFGS):
    """L-BFGS that converges to the most uniform optimum if that is 0, and otherwise stops early."""

    max_dense_column_count: ClassVar[int] = 160
    stops_after_projection: ClassVar[bool] = True


class _RowSelectionState(NamedTuple):
    lbfgs: LowRankLBFGSState
    step_count: IntScalar  # since the projection ended


@dataclass(frozen=True)
class _RowSelection(_Projection):
    """The projection, then a few steps under an effective size of half the first working set.

    That constraint makes the dual smooth, and the rows that keep weight under it are nearly those
    of the optimum. Starting on them saves up to half of the Newton steps.
    """

    stops_after_projection: ClassVar[bool] = False

    def init(self, problem: Problem, best: PrimalDualBounds) -> Any:
        lbfgs = super().init(_limit_effective_size(problem, jnp.bool_(False)), best)
        return _RowSelectionState(lbfgs, jnp.int32(0))

    def step(
        self, problem: Problem, state: Any, best: PrimalDualBounds, criteria: StoppingCriteria
    ) -> tuple[Any, StepResult]:
        objective = state.lbfgs.objective
        coordinates, is_active = objective.coordinates, ~objective.is_projection
        constrained = _limit_effective_size(coordinates.problem, is_active)
        objective = objective._replace(coordinates=coordinates._replace(problem=constrained))
        lbfgs = state.lbfgs._replace(objective=objective)
        lbfgs, (bounds, step_count, _) = super().step(problem, lbfgs, best, criteria)
        # A lower bound under the constraint does not hold without it.
        bounds = bounds._replace(lower_bound=jnp.where(is_active, -jnp.inf, bounds.lower_bound))
        total_count = state.step_count + jnp.where(is_active, step_count, 0)
        result = StepResult(bounds, step_count, total_count >= _ROW_SELECTION_STEP_COUNT)
        return _RowSelectionState(lbfgs, total_count), result


def _limit_effective_size(problem: Problem, is_active: BoolScalar) -> Problem:
    size = choose_initial_size(problem) / 2
    return problem._replace(feasible_set=problem.feasible_set.limit_effective_size(size, is_active))
