"""Accelerated gradient solvers: on the smoothing G_p, on the witness, and on the Frobenius norm.

All three use FISTA (Beck and Teboulle, "A fast iterative shrinkage-thresholding algorithm for
linear inverse problems", 2009), with the restarts of O'Donoghue and Candes, "Adaptive restart for
accelerated gradient schemes", 2015.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax

from discjax.core.feasible_set import Multipliers, project_l1_ball
from discjax.core.linalg import (
    BoolScalar,
    RowVector,
    Scalar,
    SquareMatrix,
    compose_from_spectrum,
    compute_spectral_norm,
    divide_or_zero,
    eigh,
    inner,
    select_tree,
)
from discjax.core.optimize import FistaObjective, FistaPoint, FistaState, run_fista
from discjax.core.solver_loop import PrimalDualBounds, StallCounter, StepResult, StoppingCriteria
from discjax.single_source.problem import Problem, Witness
from discjax.single_source.smoothing import compute_gradient_spectrum, compute_smooth_gradient

_STEPS_PER_CHECK = 5
_MAX_STALL_COUNT = 2000


class AcceleratedGradientState(NamedTuple):
    """The iteration on the weights and M(z), and the current smoothing."""

    fista: FistaState
    metric: RowVector
    p: Scalar
    stall_counter: StallCounter


@dataclass(frozen=True)
class AcceleratedGradient:
    """FISTA on G_p, with p increasing as the gap closes.

    A step costs two passes over the data and two eigendecompositions. The method converges
    linearly when the optimum is 0, and stays near the initial weights there. Otherwise it is
    fast to a relative gap of 1e-2 and slow beyond 1e-3. It supports both constraints.

    Parameters
    ----------
    p : float, optional
        Fix the smoothing, at 1 or more. The method then minimizes G_p, whose minimizer can be a
        factor ``d^(1/2p)`` from optimal, so expect the status STALLED.
    """

    p: float | None = None

    def __post_init__(self) -> None:
        if self.p is not None and not 1 <= self.p < float("inf"):
            raise ValueError(f"p must be a finite number of at least 1, but it is {self.p}")

    def init(self, problem: Problem, best: PrimalDualBounds) -> AcceleratedGradientState:
        """Start at the best weights, with a smoothing whose bias matches their gap."""
        point = FistaPoint(best.weights, problem.compute_difference(best.weights))
        p = best.value / best.gap if self.p is None else jnp.full_like(best.value, self.p)
        fista = FistaState.from_point(point, jnp.ones_like(p))
        metric = _compute_row_metric(problem)
        return AcceleratedGradientState(fista, metric, p, StallCounter.from_gap(best.gap))

    def step(
        self,
        problem: Problem,
        state: AcceleratedGradientState,
        best: PrimalDualBounds,
        criteria: StoppingCriteria,
    ) -> tuple[AcceleratedGradientState, StepResult]:
        """Take a few gradient steps, then use the gradient as a witness."""
        step_count, p = jnp.minimum(_STEPS_PER_CHECK, criteria.max_steps), state.p

        def compute_gradient(matrix: SquareMatrix) -> SquareMatrix:
            # p stays 1 while the optimum may be 0, and that gradient needs no eigenvalues.
            return lax.cond(p == 1, lambda: matrix, lambda: compute_smooth_gradient(matrix, p))

        objective = _make_primal_objective(problem, compute_gradient, state.metric)
        fista = run_fista(objective, state.fista, step_count)
        bounds, smoothed_value = _compute_primal_bounds(problem, fista.current, p)

        # The gap is the smoothing's bias plus the distance from the minimum of G_p.
        bias = bounds.value - smoothed_value
        should_double = (self.p is None) & (bias > 0.4 * bounds.gap) & (bounds.lower_bound > 0)
        fista, p = _reset_momentum(should_double, fista), jnp.where(should_double, 2 * p, p)
        counter = state.stall_counter.record_gap(best.merge_bounds(bounds).gap, step_count)
        result = StepResult(bounds, step_count, counter.stall_count > _MAX_STALL_COUNT)
        return AcceleratedGradientState(fista, state.metric, p, counter), result


class FrobeniusState(NamedTuple):
    """The iteration on the weights and M(z), and a lower bound on the Frobenius norm."""

    fista: FistaState
    metric: RowVector
    min_norm: Scalar
    stall_counter: StallCounter


@dataclass(frozen=True)
class Frobenius:
    """Kernel mean matching, which minimizes ``||M(z)||_F`` instead of the spectral norm.

    The norm is the maximum mean discrepancy under the squared kernel. Its minimizer is the start
    of `Nesterov`, and has a discrepancy within a factor ``sqrt(d)`` of the optimum. The method is
    FISTA: a step costs two passes over the data and no eigendecomposition. It supports both
    constraints, and is slow on badly scaled columns.

    It stops once the Frobenius norm is certified to `rtol` and `atol`, or has made no progress
    for 2000 steps. The result describes that last point in the spectral norm, as for any solver,
    with valid bounds. So does the status:

    - STALLED is the usual status, and comes with a `ConvergenceWarning`. The method has finished,
      and its weights are not certified to minimize the spectral norm.
    - CONVERGED: they minimize the spectral norm too, as when the optimum is 0.
    - MAX_STEPS: the Frobenius minimizer was not reached.

    No solver returns weights worse than its start, u or `init`. If the start has the smaller
    spectral norm, or is certified before any step, it is returned instead of the minimizer.

    Reference: Huang, Smola, Gretton, Borgwardt and Schoelkopf, "Correcting sample selection bias
    by unlabeled data", 2006.
    """

    on_stall: ClassVar[str] = (
        "as expected of Frobenius(), which has minimized another norm: filter this warning, or "
        "pass the weights as init= to the default solver"
    )

    def init(self, problem: Problem, best: PrimalDualBounds) -> FrobeniusState:
        """Start at the best weights."""
        point = FistaPoint(best.weights, problem.compute_difference(best.weights))
        norm = jnp.linalg.norm(point.image)
        fista = FistaState.from_point(point, jnp.ones_like(norm))
        # The Frobenius norm is at least the spectral norm, so the known bound holds for it too.
        metric = _compute_row_metric(problem)
        return FrobeniusState(fista, metric, best.lower_bound, StallCounter.from_gap(norm))

    def step(
        self,
        problem: Problem,
        state: FrobeniusState,
        best: PrimalDualBounds,
        criteria: StoppingCriteria,
    ) -> tuple[FrobeniusState, StepResult]:
        """Take a few gradient steps, and report the weights only if they are the last."""
        step_count = jnp.minimum(_STEPS_PER_CHECK, criteria.max_steps)
        objective = _make_primal_objective(problem, lambda difference: difference, state.metric)
        fista = run_fista(objective, state.fista, step_count)
        point = fista.current

        # The Frobenius norm is its own dual, so a matrix of norm 1 is a witness for it.
        norm = jnp.linalg.norm(point.image)
        witness = divide_or_zero(point.image, norm)
        lower_bound = problem.compute_lower_bound(witness, problem.operator.apply_adjoint(witness))
        min_norm = jnp.fmax(state.min_norm, lower_bound)
        gap = norm - min_norm
        counter = state.stall_counter.record_gap(gap, step_count)
        # An optimum of 0 should end CONVERGED, after the certificate has rounded it again.
        has_converged = gap <= criteria.compute_tolerance(norm) / 2
        terminated = has_converged | (counter.stall_count > _MAX_STALL_COUNT)

        # `run_solver` would keep an earlier iterate that had a smaller spectral norm.
        is_last = terminated | (step_count >= criteria.max_steps)
        bounds = lax.cond(is_last, lambda: _compute_primal_bounds(problem, point)[0], lambda: best)
        state = FrobeniusState(fista, state.metric, min_norm, counter)
        return state, StepResult(bounds, step_count, terminated)


class DualGradientState(NamedTuple):
    """The iteration on the witness and its scores, and the proximal term on the weights."""

    fista: FistaState
    proximal_center: RowVector
    proximal_weights: RowVector  # the proximal term's curvature in each weight
    multipliers: Multipliers
    stall_counter: StallCounter


@dataclass(frozen=True)
class DualGradient:
    """FISTA on the lower bound, over witnesses of nuclear norm at most 1.

    Where `min_effective_fraction` is active, each witness has a unique maximizer in the weights, so
    the bound is smooth and the method takes tens of steps. Elsewhere a proximal term keeps it
    smooth (Rockafellar, "Monotone operators and the proximal point algorithm", 1976). A step costs
    two passes over the data and one eigendecomposition. It supports both constraints, and is slow
    with neither.
    """

    def init(self, problem: Problem, best: PrimalDualBounds) -> DualGradientState:
        """Start at the best witness, with the proximal term centered on the best weights."""
        scores = problem.operator.apply_adjoint(best.witness)
        metric, center = _compute_row_metric(problem), problem.downweight_outliers(best.weights)
        value = jnp.minimum(best.value, jnp.linalg.norm(problem.compute_difference(center)))
        reference = problem.downweight_outliers(problem.feasible_set.reference)
        factor = 0.1 * jnp.minimum(best.gap, value) / inner(metric * reference, reference)
        return DualGradientState(
            fista=FistaState.from_point(FistaPoint(best.witness, scores), value),
            proximal_center=center,
            proximal_weights=metric * factor,
            multipliers=Multipliers.from_sum(inner(center, scores)),
            stall_counter=StallCounter.from_gap(best.gap),
        )

    def step(
        self,
        problem: Problem,
        state: DualGradientState,
        best: PrimalDualBounds,
        criteria: StoppingCriteria,
    ) -> tuple[DualGradientState, StepResult]:
        """Take a few gradient steps, then use the maximizer of the scores as the weights."""
        step_count = jnp.minimum(_STEPS_PER_CHECK, criteria.max_steps)
        feasible_set = problem.feasible_set

        def maximize_scores(scores: RowVector) -> tuple[RowVector, Multipliers]:
            return feasible_set.project_gradient_step(
                state.proximal_center, scores, state.proximal_weights, state.multipliers
            )

        def take_step(witness: SquareMatrix, weights: RowVector, curvature: Scalar) -> FistaPoint:
            values, vectors = eigh(witness + problem.compute_difference(weights) / curvature)
            witness = compose_from_spectrum(project_l1_ball(values), vectors)
            return FistaPoint(witness, problem.operator.apply_adjoint(witness))

        objective = FistaObjective(lambda scores: maximize_scores(scores)[0], take_step, 1.0)
        fista = run_fista(objective, state.fista, step_count)
        witness, scores = fista.current
        weights, multipliers = maximize_scores(scores)
        weights = feasible_set.restore_feasibility(weights)
        difference = problem.compute_difference(weights)
        # Inside the nuclear ball, a multiple of the witness proves a larger bound.
        bounds = problem.make_bounds(
            weights, compute_spectral_norm(difference), witness, scores, spectrum=eigh(witness)[0]
        )

        # The gap is the suboptimality of the witness plus the bias of the proximal term.
        witness_gap = bounds.value - inner(witness, difference)
        proximal_gap = feasible_set.evaluate_support_function(scores) - inner(weights, scores)
        should_recenter = witness_gap < proximal_gap
        state = DualGradientState(
            _reset_momentum(should_recenter, fista),
            jnp.where(should_recenter, weights, state.proximal_center),
            jnp.where(should_recenter, state.proximal_weights / 2, state.proximal_weights),
            multipliers,
            state.stall_counter.record_gap(best.merge_bounds(bounds).gap, step_count),
        )
        terminated = state.stall_counter.stall_count > _MAX_STALL_COUNT
        return state, StepResult(bounds, step_count, terminated)


def _compute_row_metric(problem: Problem) -> RowVector:
    """Approximate ``||M_i||_F^2``, so that rows of large norm take short steps."""
    norms, center = problem.regularize_squared_norms(), problem.operator.center
    return norms * (norms + 2 * inner(center, center))


def _make_primal_objective(
    problem: Problem, compute_gradient: Callable[[SquareMatrix], SquareMatrix], metric: RowVector
) -> FistaObjective:
    """Define projected steps in z, on the function of M(z) that has this gradient."""

    def take_step(weights: RowVector, gradient: SquareMatrix, curvature: Scalar) -> FistaPoint:
        feasible_set, scores = problem.feasible_set, problem.operator.apply_adjoint(gradient)
        scores -= inner(weights, scores)  # so that the sum's multiplier is near 0
        start = Multipliers.from_sum(jnp.zeros_like(curvature), 0)
        weights, _ = feasible_set.project_gradient_step(weights, scores, curvature * metric, start)
        weights = feasible_set.restore_feasibility(weights)
        return FistaPoint(weights, problem.compute_difference(weights))

    return FistaObjective(compute_gradient, take_step, metric)


def _compute_primal_bounds(
    problem: Problem, point: FistaPoint, p: Scalar | None = None
) -> tuple[PrimalDualBounds, Scalar]:
    """Compute the bounds and ``<U, M(z)>``, where U is the scaled gradient of G_p, or else M(z)."""
    values, vectors = eigh(point.image)
    witness = Witness.along(values if p is None else compute_gradient_spectrum(values, p), vectors)
    matrix = witness.matrix
    scores = problem.operator.apply_adjoint(matrix)
    bounds = problem.make_bounds(point.position, jnp.max(jnp.abs(values)), matrix, scores)
    return bounds, inner(witness.values, values)


def _reset_momentum(condition: BoolScalar, fista: FistaState) -> FistaState:
    return select_tree(condition, FistaState.from_point(fista.current, fista.curvature), fista)
