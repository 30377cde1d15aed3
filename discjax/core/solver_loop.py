"""The loop that runs every certified solver, with its bounds, history and progress bar."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array, lax

from discjax.core.linalg import (
    BoolScalar,
    IntScalar,
    Scalar,
    select_tree,
)

# Stop below the tolerance, because the final certificate is recomputed and rounds differently.
_TOLERANCE_FRACTION = 0.9


class PrimalDualBounds(NamedTuple):
    """Feasible weights that attain `value`, and a witness that proves `lower_bound`."""

    weights: Any  # an array, or a pytree that holds one
    value: Scalar
    witness: Any
    lower_bound: Scalar

    @property
    def gap(self) -> Scalar:
        """The duality gap: an upper bound on the suboptimality of the weights."""
        return self.value - self.lower_bound

    def merge_bounds(self, other: "PrimalDualBounds") -> "PrimalDualBounds":
        """Keep the lower `value` and the higher `lower_bound`. NaN in `other` is ignored."""
        upper = select_tree(other.value < self.value, other, self)
        lower = select_tree(other.lower_bound >= self.lower_bound, other, self)
        return PrimalDualBounds(upper.weights, upper.value, lower.witness, lower.lower_bound)


class StoppingCriteria(NamedTuple):
    """The tolerances and the step limit of a solve."""

    rtol: Scalar
    atol: Scalar
    max_steps: IntScalar

    def compute_tolerance(self, value: Scalar) -> Scalar:
        """Compute the largest gap that counts as converged at this `value`."""
        return self.rtol * jnp.abs(value) + self.atol


class StepResult(NamedTuple):
    """The result of `Solver.step`."""

    bounds: PrimalDualBounds
    step_count: IntScalar  # at least 1
    terminated: BoolScalar  # whether further steps cannot make progress


@runtime_checkable
class Solver(Protocol):
    """An iterative solver. `run_solver` keeps its best bounds and decides when to stop."""

    def init(self, problem: Any, best: PrimalDualBounds) -> Any:
        """Make the initial state from the best known bounds."""

    def step(
        self, problem: Any, state: Any, best: PrimalDualBounds, criteria: StoppingCriteria
    ) -> tuple[Any, StepResult]:
        """Run at least one iteration, and at most ``criteria.max_steps``."""


class History(NamedTuple):
    """The best value and lower bound at each check, padded with NaN.

    If there are more checks than entries, the last entry holds the latest check.
    """

    step: Array
    value: Array
    lower_bound: Array


class SolverProgress(NamedTuple):
    """The best bounds and the step count of a solve. Each solver continues from the last one."""

    best: PrimalDualBounds
    num_steps: IntScalar
    history: History
    check_count: IntScalar

    @classmethod
    def from_bounds(cls, best: PrimalDualBounds, history: int) -> "SolverProgress":
        """Start at step 0, with a capacity of `history` checks."""
        padding = jnp.full(history, jnp.nan, best.value.dtype)
        return cls(
            best, jnp.int32(0), History(padding, padding, padding), jnp.int32(0)
        ).append_history()

    def append_history(self) -> "SolverProgress":
        """Append the current step count and bounds to the history."""
        size = len(self.history.step)
        if size == 0:
            return self
        index = jnp.minimum(self.check_count, size - 1)
        entry = (
            self.num_steps.astype(self.best.value.dtype),
            self.best.value,
            self.best.lower_bound,
        )
        columns = (column.at[index].set(x) for column, x in zip(self.history, entry, strict=True))
        return self._replace(history=History(*columns), check_count=self.check_count + 1)

    def replace_last_check(self) -> "SolverProgress":
        """Overwrite the latest entry of the history with the current step count and bounds."""
        if len(self.history.step) == 0:
            return self
        return self._replace(check_count=self.check_count - 1).append_history()

    def should_continue(self, criteria: StoppingCriteria) -> BoolScalar:
        """Whether the gap exceeds the tolerance and steps remain. False if the gap is NaN."""
        is_open = self.best.gap > _TOLERANCE_FRACTION * criteria.compute_tolerance(self.best.value)
        return is_open & (self.num_steps < criteria.max_steps)


type Observer = Callable[[SolverProgress], None]


class _LoopState(NamedTuple):
    progress: SolverProgress
    state: Any
    terminated: Array


def run_solver(
    solver: Solver,
    problem: Any,
    criteria: StoppingCriteria,
    progress: SolverProgress,
    observer: Observer | None,
) -> SolverProgress:
    """Continue `progress` with `solver` until `criteria` are met or the solver terminates."""

    def run_step(loop: _LoopState) -> _LoopState:
        progress = loop.progress
        remaining = criteria._replace(max_steps=criteria.max_steps - progress.num_steps)
        state, step_result = solver.step(problem, loop.state, progress.best, remaining)
        progress = progress._replace(
            best=progress.best.merge_bounds(step_result.bounds),
            num_steps=progress.num_steps + step_result.step_count,
        ).append_history()
        if observer is not None:
            observer(progress)
        return _LoopState(progress, state, step_result.terminated)

    def run_loop(progress: SolverProgress) -> SolverProgress:
        first = _LoopState(progress, solver.init(problem, progress.best), jnp.bool_(False))
        return lax.while_loop(
            lambda loop: loop.progress.should_continue(criteria) & ~loop.terminated, run_step, first
        ).progress

    return lax.cond(
        progress.should_continue(criteria), run_loop, lambda progress: progress, progress
    )


class StallCounter(NamedTuple):
    """Counts the steps since the gap last decreased by a given factor."""

    best_gap: Scalar
    stall_count: IntScalar

    @classmethod
    def from_gap(cls, gap: Array) -> "StallCounter":
        """Start counting from this gap."""
        return cls(gap, jnp.int32(0))

    def record_gap(
        self, gap: Scalar, increment: IntScalar | int = 1, *, factor: float = 0.9
    ) -> "StallCounter":
        """Reset the count if `gap` is below ``factor * best_gap``, or else add `increment`."""
        return select_tree(
            gap < factor * self.best_gap,
            self.from_gap(gap),
            self._replace(stall_count=self.stall_count + increment),
        )


class ProgressBar:
    """Shows the steps, value and gap of each solve that a compiled program runs."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._bar: Any = None

    def report_progress(
        self,
        progress: SolverProgress,
        *,
        convert: Callable[[Array], Array],
        is_last: Array | bool = False,
    ) -> None:
        """Update the bar. `convert` maps the value and the gap to the caller's units."""
        value, gap = map(convert, (progress.best.value, progress.best.gap))
        jax.debug.callback(self._update_bar, progress.num_steps, value, gap, is_last)

    def _update_bar(self, steps: Array, value: Array, gap: Array, is_last: Array) -> None:
        from tqdm.auto import tqdm  # slow to import, and seldom needed

        if self._bar is None:
            self._bar = tqdm(desc=self._label, unit=" steps")
        self._bar.set_postfix(value=f"{value:.6g}", gap=f"{gap:.2g}", refresh=False)
        self._bar.update(int(steps) - self._bar.n)
        if is_last:
            self._bar.close()
            self._bar = None
