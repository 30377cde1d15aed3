"""General optimization algorithms: root finding, FISTA, L-BFGS and interior-point steps."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Bool, Float

from discjax.core.linalg import (
    BoolScalar,
    IntScalar,
    Scalar,
    SquareMatrix,
    Vector,
    add_scaled,
    all_finite,
    cholesky,
    inner,
    matmul,
    matvec,
    select_tree,
    subtract_trees,
)

_MAX_EVALUATION_COUNT = 200
_CURVATURE_DECAY = 0.9
_PAIR_COUNT = 6
_MAX_QUADRATIC_STEP_COUNT = 40

type Preconditioner = Callable[[Array], Array]


class RootEvaluation[Aux](NamedTuple):
    """A decreasing scalar function, evaluated at one point."""

    residual: Scalar  # exactly 0 within the caller's tolerance
    next_point: Scalar  # for example, the result of a Newton step
    aux: Aux  # passed to the next evaluation, and returned from the last


class _RootSearchState[Aux](NamedTuple):
    point: Scalar
    lower: Scalar
    upper: Scalar
    aux: Aux
    step_count: IntScalar
    is_done: BoolScalar


def find_root[Aux](
    evaluate: Callable[[Scalar, Aux], RootEvaluation[Aux]],
    bracket: tuple[Scalar, Scalar],
    start: Scalar,
    aux: Aux,
) -> tuple[Scalar, Aux]:
    """Find a root by the steps that `evaluate` proposes, bisecting if one leaves the bracket."""

    def run_step(state: _RootSearchState[Aux]) -> _RootSearchState[Aux]:
        residual, proposal, aux = evaluate(state.point, state.aux)
        lower = jnp.where(residual > 0, state.point, state.lower)
        upper = jnp.where(residual < 0, state.point, state.upper)
        point = jnp.where((lower < proposal) & (proposal < upper), proposal, lower / 2 + upper / 2)
        is_new = (lower < point) & (point < upper) & (proposal != state.point)
        is_done = ~(is_new & (jnp.abs(residual) > 0) & (state.step_count < _MAX_EVALUATION_COUNT))
        point = jnp.where(is_done, state.point, point)
        return _RootSearchState(point, lower, upper, aux, state.step_count + 1, is_done)

    start = jnp.clip(start, *bracket)
    state = _RootSearchState(start, *bracket, aux, jnp.int32(0), jnp.bool_(False))
    state = lax.while_loop(lambda state: ~state.is_done, run_step, state)
    return state.point, state.aux


def snap_to_zero(residual: Scalar, scale: Scalar | float = 1.0) -> Scalar:
    """Replace `residual` with 0 if it is within the rounding error at this `scale`."""
    return jnp.where(jnp.abs(residual) <= 4 * jnp.finfo(residual.dtype).eps * scale, 0, residual)


class FistaPoint(NamedTuple):
    """A point x and its image K x. Extrapolating both saves a pass over the data."""

    position: Array
    image: Array


class FistaState(NamedTuple):
    """The state of `run_fista`."""

    current: FistaPoint
    previous: FistaPoint
    curvature: Scalar  # the inverse step size
    steps_since_restart: Scalar

    @classmethod
    def from_point(cls, point: FistaPoint, curvature: Scalar) -> "FistaState":
        """Start at `point` with no momentum."""
        return cls(point, point, curvature, jnp.zeros_like(curvature))


class FistaObjective(NamedTuple):
    """A function ``f(K x)`` of an affine map K, and the projection onto its domain."""

    compute_gradient: Callable[[Array], Array]  # of f, at an image
    project_step: Callable[[Array, Array, Scalar], FistaPoint]  # position, gradient, curvature
    metric: Array | float  # the diagonal metric of the projection


def run_fista(objective: FistaObjective, state: FistaState, step_count: IntScalar) -> FistaState:
    """Run accelerated projected gradient steps, with backtracking and adaptive restart.

    References: Beck and Teboulle, "A fast iterative shrinkage-thresholding algorithm for linear
    inverse problems", 2009; O'Donoghue and Candes, "Adaptive restart for accelerated gradient
    schemes", 2015.
    """

    def run_step(_: IntScalar, state: FistaState) -> FistaState:
        current, previous, curvature, count = state
        extrapolated = add_scaled(current, count / (count + 3), subtract_trees(current, previous))
        gradient = objective.compute_gradient(extrapolated.image)
        trial = objective.project_step(extrapolated.position, gradient, curvature)
        step = subtract_trees(trial, extrapolated)
        weighted_step = objective.metric * step.position

        # In float32, differences of gradients are far more accurate than differences of values.
        step_curvature = inner(objective.compute_gradient(trial.image) - gradient, step.image)
        squared_norm = inner(weighted_step, step.position)
        needs_restart = inner(weighted_step, trial.position - current.position) < 0
        decreased = jnp.where(step_curvature > 0, _CURVATURE_DECAY * curvature, curvature)
        accepted = FistaState(trial, current, decreased, jnp.where(needs_restart, 0, count + 1))
        increased = jnp.clip(1.2 * step_curvature / squared_norm, 1.5 * curvature, 100 * curvature)
        rejected = state._replace(curvature=jnp.fmax(increased, 1.5 * curvature))
        is_accepted = (step_curvature <= curvature * squared_norm) | (squared_norm == 0)
        return select_tree(is_accepted, accepted, rejected)

    return lax.fori_loop(jnp.zeros_like(step_count), step_count, run_step, state)


class CurvaturePairs(NamedTuple):
    """The L-BFGS approximation of an inverse Hessian. Pairs are oldest first, and 0 if unused.

    Unlike the two-loop recursion, the compact form takes a fixed number of products. Reference:
    Byrd, Nocedal and Schnabel, "Representations of quasi-Newton matrices and their use in limited
    memory methods", 1994.
    """

    steps: Float[Array, "pair parameter"]
    gradient_changes: Float[Array, "pair parameter"]
    inverse_triangle: SquareMatrix  # the inverse upper triangle of steps @ gradient_changes.T
    curvatures: Vector  # the diagonal of that product
    scale: Scalar  # of the preconditioner

    @classmethod
    def from_parameters(cls, parameters: Array) -> "CurvaturePairs":
        """Make an empty history for parameters of this size and dtype."""
        dtype = parameters.dtype
        vectors = jnp.zeros((_PAIR_COUNT, parameters.size), dtype)
        triangle = jnp.zeros((_PAIR_COUNT, _PAIR_COUNT), dtype)
        return cls(vectors, vectors, triangle, triangle[0], jnp.ones((), dtype))

    def apply_inverse_hessian(self, gradient: Array, precondition: Preconditioner) -> Array:
        """Multiply `gradient` by the approximation that starts from `precondition`."""
        shape, gradient = gradient.shape, gradient.ravel()
        first = matvec(self.inverse_triangle, matvec(self.steps, gradient))
        residual = gradient - matvec(self.gradient_changes.T, first)
        direction = self.scale * precondition(residual.reshape(shape)).ravel()
        excess = self.curvatures * first - matvec(self.gradient_changes, direction)
        second = matvec(self.inverse_triangle.T, excess)
        return (direction + matvec(self.steps.T, second)).reshape(shape)

    def append_pair(
        self, step: Array, gradient_change: Array, precondition: Preconditioner, is_valid: Array
    ) -> "CurvaturePairs":
        """Replace the oldest pair, if the new one `is_valid` and has positive curvature."""
        curvature = inner(step, gradient_change)
        scale = curvature / inner(gradient_change, precondition(gradient_change))
        steps = jnp.concatenate([self.steps[1:], step.reshape(1, -1)])
        changes = jnp.concatenate([self.gradient_changes[1:], gradient_change.reshape(1, -1)])
        is_last = jnp.arange(_PAIR_COUNT) == _PAIR_COUNT - 1
        triangle = jnp.pad(self.inverse_triangle[1:, 1:], (0, 1))
        column = jnp.where(is_last, 1, -matvec(triangle, matvec(steps, changes[-1]))) / curvature
        triangle = jnp.where(is_last[None, :], column[:, None], triangle)
        curvatures = jnp.append(self.curvatures[1:], curvature)
        appended = CurvaturePairs(steps, changes, triangle, curvatures, scale)
        return select_tree(is_valid & (scale > 0) & (scale < jnp.inf), appended, self)


def compute_max_step[Tree](point: Tree, direction: Tree) -> Scalar:
    """Compute the longest step along `direction` that keeps the entries of `point` non-negative."""
    rates = jax.tree.map(lambda x, d: jnp.max(-d / x, where=x > 0, initial=0), point, direction)
    return 1 / jnp.abs(jnp.max(jnp.stack(jax.tree.leaves(rates))))


def compute_step_length[Tree](point: Tree, direction: Tree, fraction: float) -> Scalar:
    """Compute a step length of at most 1 that goes this `fraction` of the way to the boundary."""
    return jnp.minimum(1, fraction * compute_max_step(point, direction))


def compute_target_gap(
    gap: Scalar, predicted_gap: Scalar, min_gap: Scalar, exponent: Scalar | int
) -> Scalar:
    """Compute the duality gap on the central path that a corrector step targets.

    Reference: Mehrotra, "On the implementation of a primal-dual interior point method", SIAM
    Journal on Optimization 2, 1992.
    """
    centering = jnp.clip(predicted_gap / gap, 0, 1) ** exponent
    return jnp.maximum(centering * gap, jnp.minimum(min_gap, gap))


def compute_rounding_damping(diagonal: Vector) -> Vector:
    """Compute the diagonal shift that keeps a semidefinite matrix's Cholesky factor finite."""
    return 4 * len(diagonal) ** 0.5 * jnp.finfo(diagonal.dtype).eps * diagonal


class _QuadraticIterate(NamedTuple):
    displacement: Vector  # ``weights - origin``, accumulated separately to avoid cancellation
    weights: Vector
    duals: Vector
    sum_multiplier: Scalar


def minimize_quadratic(
    hessian: SquareMatrix,
    gradient: Vector,
    origin: Vector,
    mask: Bool[Array, " size"],
    accuracy: Scalar,
) -> Vector:
    """Minimize ``gradient'd + d'hessian d / 2`` over ``origin + d`` on the masked simplex.

    Mehrotra's predictor-corrector method runs to a duality gap of `accuracy`. It accepts a
    singular Hessian, divides weight evenly between duplicates, and returns positive weights.
    """
    ones = mask.astype(origin.dtype)
    unmasked_count = jnp.sum(ones)
    hessian = jnp.where(mask[:, None] & mask[None, :], hessian, 0)
    damping = compute_rounding_damping(jnp.diagonal(hessian))

    def compute_gradient(displacement: Vector) -> Vector:
        return jnp.where(mask, gradient + matmul(hessian, displacement), 0)

    def run_step(carry: tuple[_QuadraticIterate, IntScalar]) -> tuple[_QuadraticIterate, IntScalar]:
        iterate, step_count = carry
        displacement, weights, duals, sum_multiplier = iterate
        barrier_diagonal = jnp.where(mask, duals / weights + damping, 1)
        factor = (cholesky(hessian + jnp.diag(barrier_diagonal)), True)
        residual = ones * sum_multiplier - compute_gradient(displacement)
        solved_ones, predictor = cho_solve(factor, jnp.stack([ones, residual], axis=1)).T

        def apply_direction(solved: Vector, target: Vector) -> tuple[_QuadraticIterate, Vector]:
            """Compute the next iterate, and the second-order term of its complementarity."""
            multiplier = -(jnp.sum(solved) + jnp.sum(displacement)) / jnp.sum(solved_ones)
            primal = solved + multiplier * solved_ones
            dual = target - duals - duals / weights * primal
            length = compute_step_length((weights, duals), (primal, dual), 0.995)
            direction = _QuadraticIterate(primal, primal, dual, multiplier)
            return add_scaled(iterate, length, direction), length * primal * dual

        trial, second_order = apply_direction(predictor, jnp.zeros_like(ones))
        gap, predicted_gap = inner(weights, duals), inner(trial.weights, trial.duals)
        mu = compute_target_gap(gap, predicted_gap, accuracy / 4, 3) / unmasked_count
        centering_target = ones * (mu - second_order) / weights
        trial, _ = apply_direction(cho_solve(factor, residual + centering_target), centering_target)
        failed = iterate, jnp.int32(_MAX_QUADRATIC_STEP_COUNT)
        return select_tree(all_finite(trial.weights), (trial, step_count + 1), failed)

    def should_continue(carry: tuple[_QuadraticIterate, IntScalar]) -> BoolScalar:
        iterate, step_count = carry
        is_open = inner(iterate.weights, iterate.duals) > accuracy
        return is_open & (step_count < _MAX_QUADRATIC_STEP_COUNT)

    # The start is primal and dual feasible, so the gap alone measures progress. A small `accuracy`
    # implies a good `origin`, so it stays closer to that.
    uniform_fraction = jnp.clip(accuracy**0.5, 1e-4, 0.5)
    weights = (1 - uniform_fraction) * origin + uniform_fraction * ones / unmasked_count
    gradients = compute_gradient(weights - origin)
    minimum = jnp.min(gradients, where=mask, initial=jnp.inf)
    multiplier = minimum - (inner(weights, gradients - minimum) + accuracy / 4)
    start = _QuadraticIterate(
        weights - origin, jnp.where(mask, weights, 1), ones * (gradients - multiplier), multiplier
    )
    weights = lax.while_loop(should_continue, run_step, (start, jnp.int32(0)))[0].weights
    return ones * weights / inner(ones, weights)
