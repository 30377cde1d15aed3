"""Algorithm 2 of the slides: Nesterov's method on G_p, in the Frobenius geometry of M(z).

References: Cortes and Mohri, "Domain adaptation in regression", 2011; Nesterov, "Smooth
minimization of non-smooth functions", 2005.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax

from discjax.core.linalg import (
    IntScalar,
    RowVector,
    Scalar,
    SquareMatrix,
    compose_from_spectrum,
    eigh,
    inner,
)
from discjax.core.optimize import minimize_quadratic
from discjax.core.solver_loop import PrimalDualBounds, StepResult, StoppingCriteria
from discjax.core.validation import validate_static_int
from discjax.single_source.problem import DiscrepancyResult, Problem
from discjax.single_source.smoothing import compute_gradient_spectrum

_MAX_ROW_COUNT = 4096


class NesterovState(NamedTuple):
    """The iteration before step k. The comments give the slides' symbols."""

    hessian: SquareMatrix  # J
    p: Scalar
    start: RowVector  # u_0
    iterate: RowVector  # u_k
    output: RowVector  # v_(k-1), to which the convergence rate applies; u_0 at first
    gradient_sum: SquareMatrix  # of (i + 1) / 2 times the gradient in M at u_i, over i < k
    step_count: IntScalar  # k


@dataclass(frozen=True)
class Nesterov:
    """Algorithm 2 of the slides, which comes within a factor ``1 + epsilon`` of the optimum.

    It is a reference implementation: the default solver is far faster. Each step solves two
    quadratic programs on the simplex with the m x m Hessian ``J = (<M_i, M_j>)``, so it raises
    `ValueError` on more than 4096 source rows. It supports neither constraint. It starts at the
    minimizer of ``||M(z)||_F`` whatever `init` is; the slides' start does not have the guarantee.

    `epsilon` fixes the smoothing and the number of steps, through `order` and `step_count` of the
    number of columns. `rtol` and `atol` only decide when the certificate ends the run early:

    - CONVERGED: the gap is within the tolerance. Pass ``rtol=epsilon / (1 + epsilon)`` to stop as
      soon as the factor is certified.
    - STALLED: all the steps were taken, so the factor holds by the theorem, but the gap exceeds
      the tolerance. Expect this when `rtol` is far below `epsilon`. It can happen at any `rtol`,
      because the theorem does not cover the lower bound.
    - MAX_STEPS: `max_steps` was reached first, and only the result's own bounds hold.

    The theorem needs exact steps, and J contains fourth powers of the data. So an eager call that
    stalls in float32 without certifying the factor is repeated in float64.

    Parameters
    ----------
    epsilon : float
        The relative accuracy, above 0.

    Examples
    --------
    >>> import discjax as dj
    >>> solver = dj.solvers.Nesterov(0.1)
    >>> round(solver.order(20), 1), solver.step_count(20)
    (33.0, 219)
    """

    epsilon: float

    allows_padding: ClassVar[bool] = False  # the shape determines the parameters and the row limit

    def __post_init__(self) -> None:
        if not 0 < self.epsilon < math.inf:
            raise ValueError(f"epsilon must be a finite number above 0, but it is {self.epsilon}")
        object.__setattr__(self, "epsilon", float(self.epsilon))  # a NumPy scalar has a dtype

    def order(self, rank: int) -> float:
        """Compute ``p = max(1, (1 + epsilon) ln(r) / epsilon)``, for M(z) of rank at most r."""
        rank = validate_static_int("rank", rank, minimum=1)
        return max(1.0, (1 + self.epsilon) * math.log(rank) / self.epsilon)

    def step_count(self, rank: int) -> int:
        """Compute ``ceil(sqrt(8 r ln r) / epsilon)``, the step count that guarantees the factor."""
        rank = validate_static_int("rank", rank, minimum=1)
        return max(1, math.ceil(math.sqrt(8 * rank * math.log(rank)) / self.epsilon))

    def is_limited_by_rounding(self, result: DiscrepancyResult) -> bool:
        """Test whether a stalled `result` fails to certify the factor ``1 + epsilon``."""
        return float(result.value) > (1 + self.epsilon) * float(result.lower_bound)

    def init(self, problem: Problem, best: PrimalDualBounds) -> NesterovState:
        """Build J, and start at the Frobenius minimizer."""
        row_count, column_count = problem.shape
        if not problem.feasible_set.is_simplex:
            raise ValueError(
                "Nesterov supports neither min_effective_fraction nor max_weight_ratio: "
                "pass solver=None, or another solver"
            )
        if row_count > _MAX_ROW_COUNT:
            raise ValueError(
                f"Nesterov builds an m x m matrix and takes at most {_MAX_ROW_COUNT} source rows, "
                f"but there are {row_count}: pass solver=None, or another solver"
            )
        # Centering shifts every M_i equally, so this is J on differences of points of the simplex.
        identity = jnp.eye(column_count, dtype=best.value.dtype)[None]
        hessian = problem.operator.compute_schur_matrix(jnp.stack([identity, identity]))

        def minimize_frobenius(_: IntScalar, weights: RowVector) -> RowVector:
            difference = problem.compute_difference(weights)
            scores = problem.operator.apply_adjoint(difference)
            norm = jnp.linalg.norm(difference)
            return _take_proximal_step(problem, hessian, weights, scores, norm)

        # A proximal step on G_1 is exact. The second resolves a minimum far below the first norm.
        start = lax.fori_loop(0, 2, minimize_frobenius, problem.feasible_set.reference)
        p = jnp.full_like(best.value, self.order(column_count))
        gradient_sum = jnp.zeros_like(problem.target_moment)
        return NesterovState(hessian, p, start, start, start, gradient_sum, jnp.int32(0))

    def step(
        self,
        problem: Problem,
        state: NesterovState,
        best: PrimalDualBounds,
        criteria: StoppingCriteria,
    ) -> tuple[NesterovState, StepResult]:
        """Run one iteration. The gradient and the sum of the gradients are both witnesses."""
        k = state.step_count.astype(state.p.dtype)
        values, vectors = eigh(problem.compute_difference(state.iterate))
        value = jnp.max(jnp.abs(values))
        spectrum = compute_gradient_spectrum(values, state.p)
        gradient = compose_from_spectrum(spectrum, vectors)
        gradient_sum = state.gradient_sum + (k + 1) / 2 * gradient
        scores, score_sum = map(problem.operator.apply_adjoint, (gradient, gradient_sum))

        # v_k and w_k. A loop compiles their quadratic program once.
        origins = jnp.stack([state.iterate, state.start])
        linear_terms = jnp.stack([scores, score_sum]) / (2 * state.p - 1)
        output, dual_average = lax.map(
            lambda pair: _take_proximal_step(problem, state.hessian, pair[0], pair[1], value),
            (origins, linear_terms),
        )

        at_iterate = problem.make_bounds(state.iterate, value, gradient, scores, spectrum=spectrum)
        output_value, spectrum = problem.compute_value(output), eigh(gradient_sum)[0]
        at_output = problem.make_bounds(
            output, output_value, gradient_sum, score_sum, spectrum=spectrum
        )
        state = state._replace(
            iterate=(2 * dual_average + (k + 1) * output) / (k + 3),
            output=output,
            gradient_sum=gradient_sum,
            step_count=state.step_count + 1,
        )
        terminated = k + 1 >= float(self.step_count(problem.shape[1]))
        return state, StepResult(at_iterate.merge_bounds(at_output), jnp.int32(1), terminated)


def _take_proximal_step(
    problem: Problem, hessian: SquareMatrix, origin: RowVector, scores: RowVector, norm: Scalar
) -> RowVector:
    """Maximize ``scores'z - ||M(z) - M(origin)||_F^2 / 2``, to the rounding error of ``norm^2``."""
    limits = jnp.finfo(origin.dtype)
    accuracy = max(float(limits.eps), 1e-12) * jnp.maximum(norm, limits.eps) ** 2
    # In these units the search starts well inside the simplex, which a long step requires.
    return minimize_quadratic(
        hessian / accuracy,
        (inner(origin, scores) - scores) / accuracy,
        origin,
        problem.feasible_set.row_mask,
        jnp.ones_like(accuracy),
    )
