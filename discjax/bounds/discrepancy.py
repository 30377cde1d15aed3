"""Bounds by discrepancy: on the target loss, on the estimation error and on a fitted hypothesis.

The statements follow Mohri's slides "Discrepancy and Adaptation". They are from Mansour, Mohri and
Rostamizadeh, "Domain Adaptation: Learning Bounds and Algorithms" (2009), and from Cortes and Mohri,
"Domain Adaptation in Regression" (2011).
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from discjax.bounds.arguments import NON_NEGATIVE, WEIGHTS, ArgumentSpec, vectorize_bound
from discjax.core.derivatives import (
    LinearSolver,
    attach_implicit_derivatives,
    attach_surrogate,
    make_pseudoinverse_solver,
    mark_infinite_gradient,
)
from discjax.core.linalg import (
    BoolScalar,
    Scalar,
    SquareMatrix,
    Vector,
    compute_safe_sqrt,
    divide_or_zero,
    eigh,
    floor_to_power_of_two,
    inner,
    mask_with_nan,
    matmul,
    matvec,
)
from discjax.core.log_space import clip_to_max_loss, compute_safe_product
from discjax.core.optimize import RootEvaluation, find_root, snap_to_zero
from discjax.core.precision import (
    can_retry_in_float64,
    check_resolution,
    preserve_precision,
    require_float64,
)
from discjax.core.rows import normalize_weights
from discjax.core.validation import ArrayLike
from discjax.single_source.moments import moment_difference

# The matrix, the right side, and whether the norm constraint is active.
type _LeastSquaresProblem = tuple[SquareMatrix, Vector, BoolScalar]
type _PrimalDualPoint = Float[Array, " primal_dual"]  # the solution, then its multiplier

# Rows of weight 0 may hold any value, and `moment_difference` gives NaN for other non-finite rows.
_SAMPLE = ArgumentSpec(lambda _: jnp.bool_(True), check_rounding=check_resolution)
# A residual below this fraction of the moments has lost half its float32 digits to cancellation.
_MIN_RELATIVE_RESIDUAL = 1e-3


@vectorize_bound()
def loss_difference(discrepancy: ArrayLike, *, radius: ArrayLike | None = None) -> Array:
    """Bound ``|L_P(h, g) - L_Q(h, g)|`` for any two hypotheses of the class: the papers' disc.

    With g the target's labeling function, this is the consistent case of the generalization
    bound. It holds for any loss.

    Parameters
    ----------
    discrepancy : array, shape (...)
        With a `radius`, the spectral norm that `discjax.discrepancy` returns. Without, the disc of
        the loss in question, as `threshold_discrepancy` returns it.
    radius : array, shape (...), optional
        Lambda. It selects the squared loss, and hypotheses of at most this norm.

    Returns
    -------
    array, shape (...)
        ``4 radius^2 discrepancy``, or without a radius the discrepancy itself.

    Examples
    --------
    >>> import discjax as dj
    >>> float(dj.bounds.loss_difference(dj.discrepancy([[1.0]], [[2.0]]), radius=1))
    12.0
    """
    return _compute_disc_factor(radius) * discrepancy


@vectorize_bound()
def adapted_loss(
    source_loss: ArrayLike,
    discrepancy: ArrayLike,
    *,
    best_target_loss: ArrayLike,
    best_disagreement: ArrayLike,
) -> Array:
    """Bound a hypothesis's loss on the target, for a loss that obeys the triangle inequality.

    ``L_P(h, f_P) <= L_Q(h, h_Q) + L_Q(h_Q, h_P) + disc + L_P(h_P, f_P)`` for any h, h_Q and h_P
    of the class. The slides take the best hypothesis of each domain for h_Q and h_P. The 0-1 and
    absolute losses qualify; for the squared loss use `adapted_squared_loss`.

    Parameters
    ----------
    source_loss : array, shape (...)
        ``L_Q(h, h_Q)``: against h_Q's predictions, not against the labels.
    discrepancy : array, shape (...)
        The disc of this loss, as `threshold_discrepancy` returns it. Not a spectral norm.
    best_target_loss : array, shape (...)
        ``L_P(h_P, f_P)``; 0 if the target's labeling function is in the class.
    best_disagreement : array, shape (...)
        ``L_Q(h_Q, h_P)``; 0 if one hypothesis is the best in both domains.

    Examples
    --------
    >>> import discjax as dj
    >>> float(dj.bounds.adapted_loss(0.125, 0.25, best_target_loss=0.125, best_disagreement=0))
    0.5
    """
    return source_loss + best_disagreement + discrepancy + best_target_loss


@vectorize_bound()
def adapted_squared_loss(
    source_loss: ArrayLike,
    discrepancy: ArrayLike,
    *,
    radius: ArrayLike,
    best_target_loss: ArrayLike,
    best_disagreement: ArrayLike,
) -> Array:
    """Bound a hypothesis's squared loss on the target, by the triangle inequality for its root.

    With ``x (+) y = (sqrt(x) + sqrt(y))^2``,
    ``L_P(h, f_P) <= ((L_Q(h, h_Q) (+) L_Q(h_Q, h_P)) + disc) (+) L_P(h_P, f_P)``.

    Parameters
    ----------
    source_loss, best_target_loss, best_disagreement
        As for `adapted_loss`.
    discrepancy : array, shape (...)
        The spectral norm that `discjax.discrepancy` returns.
    radius : array, shape (...)
        At least the norms of h and h_P.

    Examples
    --------
    >>> import discjax as dj
    >>> options = {"best_target_loss": 1, "best_disagreement": 0}
    >>> float(dj.bounds.adapted_squared_loss(1, 2, radius=1, **options))
    16.0
    """
    on_source = _add_square_roots(source_loss, best_disagreement)
    on_target = on_source + _compute_disc_factor(radius) * discrepancy
    bound = _add_square_roots(on_target, best_target_loss)
    # The square root of 0 has an infinite gradient, unless the other term of its sum is 0 too.
    is_target_singular = (on_target == 0) & (best_target_loss > 0)
    is_source_singular = (on_source > 0) | is_target_singular
    return (
        bound
        + mark_infinite_gradient(is_source_singular, source_loss, best_disagreement)
        + mark_infinite_gradient(bound > 0, best_target_loss)
        + mark_infinite_gradient(is_target_singular, discrepancy)
    )


@vectorize_bound(diagonal=NON_NEGATIVE.with_axes("n"))
def kernel_rademacher(diagonal: ArrayLike, *, radius: ArrayLike) -> Array:
    """Bound the empirical Rademacher complexity of a kernel's ball by ``radius sqrt(tr K) / n``.

    The complexity is ``E sup_h sum_i sigma_i h(x_i) / n``. It is at least ``1 / sqrt(2)`` of this.
    See Bartlett and Mendelson, "Rademacher and Gaussian Complexities: Risk Bounds and Structural
    Results" (2002).

    Parameters
    ----------
    diagonal : array, shape (..., n)
        ``K(x_i, x_i)`` at each point of the sample, as ``kernel.diagonal(x)`` returns it.
    radius : array, shape (...)
        The largest norm of a hypothesis.

    Examples
    --------
    >>> import discjax as dj
    >>> float(dj.bounds.kernel_rademacher([1.0, 1.0, 1.0, 1.0], radius=3))
    1.5
    """
    trace = jnp.sum(diagonal)
    bound = radius * compute_safe_sqrt(trace) / len(diagonal)
    return bound + mark_infinite_gradient(trace == 0, diagonal)


@vectorize_bound()
def population_discrepancy(
    discrepancy: ArrayLike,
    *,
    source_size: ArrayLike,
    target_size: ArrayLike,
    max_loss: ArrayLike,
    failure_probability: ArrayLike,
    radius: ArrayLike | None = None,
) -> Array:
    """Bound the discrepancy of two distributions from above by that of their samples.

    ``disc(P, Q) <= disc(Ph, Qh) + M sqrt((1/m + 1/n) log(1/delta) / 2)``, by Hoeffding's inequality
    at the two hypotheses that attain the left side. The samples must be independent and unweighted,
    and the class fixed beforehand: the bound does not cover weights from `minimize_discrepancy`.

    Parameters
    ----------
    discrepancy, radius
        As for `loss_difference`.
    source_size, target_size : arrays, shape (...)
        m and n, the numbers of points.
    max_loss : array, shape (...)
        M, the largest loss between two hypotheses. For the squared loss and ``K(x, x) <= R^2`` it
        is ``4 radius^2 R^2``.
    failure_probability : array, shape (...)
        delta, in (0, 1].

    Returns
    -------
    array, shape (...)
        In the units of `discrepancy`, so it can be passed to the other bounds as `discrepancy`.

    Examples
    --------
    >>> import discjax as dj
    >>> options = {"source_size": 1000, "target_size": 1000, "failure_probability": 0.05}
    >>> round(float(dj.bounds.population_discrepancy(0.1, max_loss=1, **options)), 4)
    0.1547
    """
    disc = _compute_disc_factor(radius) * discrepancy
    inverse_size = 1 / source_size + 1 / target_size
    relative_deviation = compute_safe_sqrt(inverse_size * -jnp.log(failure_probability) / 2)
    bound = clip_to_max_loss(max_loss, lambda loss: disc + loss * relative_deviation)
    singular_term = mark_infinite_gradient(bound < max_loss, 1 - failure_probability)
    return _convert_from_disc(bound, radius) + singular_term


@vectorize_bound(source_complexity=NON_NEGATIVE, target_complexity=NON_NEGATIVE)
def discrepancy_deviation(
    source_complexity: ArrayLike,
    target_complexity: ArrayLike,
    *,
    source_size: ArrayLike,
    target_size: ArrayLike,
    max_loss: ArrayLike,
    failure_probability: ArrayLike,
    power: ArrayLike = 2,
    radius: ArrayLike | None = None,
) -> Array:
    """Bound ``|disc(P, Q) - disc(Ph, Qh)|`` for the loss ``|x - y|^q``.

    The bound is ``4 q M^(1 - 1/q) (R_S + R_T) + 3 M sqrt(log(4/delta) / 2) (m^-1/2 + n^-1/2)``.
    For an upper bound alone, `population_discrepancy` is tighter.

    Parameters
    ----------
    source_complexity, target_complexity : arrays, shape (...)
        R_S and R_T, the class's empirical Rademacher complexities, as from `kernel_rademacher`.
    source_size, target_size, max_loss, failure_probability
        As for `population_discrepancy`.
    power : array, shape (...)
        q, at least 1.
    radius : array, shape (...), optional
        With it the result is in the units of the spectral norm, and `power` must be 2.

    Examples
    --------
    >>> import discjax as dj
    >>> options = {"source_size": 10**4, "target_size": 10**4, "failure_probability": 0.05}
    >>> round(float(dj.bounds.discrepancy_deviation(0.005, 0.005, max_loss=1, **options)), 4)
    0.1688
    """
    log_term = math.log(4) - jnp.log(failure_probability)  # a quotient's gradient would overflow
    relative_deviation = jnp.sqrt(log_term / 2) * (source_size**-0.5 + target_size**-0.5)
    complexity = source_complexity + target_complexity

    def compute_deviation(loss: Scalar) -> Scalar:
        lipschitz = power * loss ** (1 - 1 / power)
        return 4 * lipschitz * complexity + 3 * loss * relative_deviation

    bound = _convert_from_disc(clip_to_max_loss(max_loss, compute_deviation), radius)
    return bound if radius is None else mask_with_nan(power == 2, bound)


@vectorize_bound(label_difference=NON_NEGATIVE, lipschitz=NON_NEGATIVE)
def pointwise_lipschitz_difference(
    discrepancy: ArrayLike,
    label_difference: ArrayLike,
    *,
    lipschitz: ArrayLike,
    feature_norm: ArrayLike,
    regularization: ArrayLike,
    radius: ArrayLike | None = None,
) -> Array:
    """Bound ``|L(h'(x), y) - L(h(x), y)|`` at every point, for a convex Lipschitz loss.

    The bound is ``mu R sqrt((disc + mu eta) / lambda)``. Without an intercept, h minimizes
    ``sum_i z_i L(h(x_i), y_i) + lambda ||h||^2`` on the weighted source, and h' does so on the
    target. Both, and the target's labeling function f_P, must be in the class.

    Parameters
    ----------
    discrepancy, radius
        As for `loss_difference`, between the weighted source and the target's sample.
    label_difference : array, shape (...)
        eta, the weighted mean of ``|f_Q - f_P|`` over the source, or an upper bound. It is a
        difference of labels, not a loss.
    lipschitz : array, shape (...)
        mu, the loss's Lipschitz constant in each of its two arguments.
    feature_norm : array, shape (...)
        R, with ``K(x, x) <= R^2`` at the point in question.
    regularization : array, shape (...)
        lambda.

    Examples
    --------
    >>> import discjax as dj
    >>> options = {"lipschitz": 1, "feature_norm": 1, "regularization": 4}
    >>> float(dj.bounds.pointwise_lipschitz_difference(0.75, 0.25, **options))
    0.5
    """
    radicand = _compute_disc_factor(radius) * discrepancy + lipschitz * label_difference
    factor = lipschitz * feature_norm / jnp.sqrt(regularization)
    is_singular = (radicand == 0) & (factor > 0)
    bound = factor * compute_safe_sqrt(radicand)
    return bound + mark_infinite_gradient(is_singular, discrepancy, label_difference)


@vectorize_bound()
def ridge_distance(
    discrepancy: ArrayLike,
    label_discrepancy: ArrayLike,
    *,
    radius: ArrayLike,
    regularization: ArrayLike,
) -> Array:
    """Bound ``||h' - h||`` for kernel ridge regression without an intercept.

    The bound is ``(delta + 2 radius discrepancy) / lambda``, and at most ``2 radius``, where h is
    fitted to the weighted source and h' to the target. Times ``sqrt(K(x, x))`` it bounds the
    difference between their predictions at x.

    Parameters
    ----------
    discrepancy : array, shape (...)
        The spectral norm between the weighted source and the target's sample.
    label_discrepancy : array, shape (...)
        delta, from `label_discrepancy` at the same radius. It is 0 if one hypothesis of the class
        labels both samples.
    radius : array, shape (...)
        At least the norms of h and h'. ``max |y| / (2 sqrt(lambda))`` always is.
    regularization : array, shape (...)
        lambda, as given to `fit_kernel_ridge`.

    Examples
    --------
    >>> import discjax as dj
    >>> float(dj.bounds.ridge_distance(0.25, 0.5, radius=1, regularization=2))
    0.5
    """
    return _compute_ridge_distance(discrepancy, label_discrepancy, radius, regularization)


@vectorize_bound()
def pointwise_squared_difference(
    discrepancy: ArrayLike,
    label_discrepancy: ArrayLike,
    *,
    radius: ArrayLike,
    regularization: ArrayLike,
    feature_norm: ArrayLike,
    max_loss: ArrayLike,
) -> Array:
    """Bound ``|(h'(x) - y)^2 - (h(x) - y)^2|`` at every point, for kernel ridge regression.

    The bound is ``2 sqrt(M) R`` times `ridge_distance`. It never exceeds
    ``(R sqrt(M) / lambda) (delta + sqrt(delta^2 + 4 lambda disc))``, which is half the slides'.

    Parameters
    ----------
    discrepancy, label_discrepancy, radius, regularization
        As for `ridge_distance`.
    feature_norm : array, shape (...)
        R, with ``K(x, x) <= R^2`` at the point in question.
    max_loss : array, shape (...)
        M, at least the squared loss of h and of h' at that point.

    Returns
    -------
    array, shape (...)
        At most `max_loss`.

    Examples
    --------
    >>> import discjax as dj
    >>> options = {"radius": 1, "regularization": 2, "feature_norm": 1, "max_loss": 4}
    >>> float(dj.bounds.pointwise_squared_difference(0.25, 0.5, **options))
    2.0
    """
    distance = _compute_ridge_distance(discrepancy, label_discrepancy, radius, regularization)
    prediction_difference = feature_norm * distance
    return clip_to_max_loss(max_loss, lambda loss: 2 * jnp.sqrt(loss) * prediction_difference)


@preserve_precision
def label_discrepancy(
    source: ArrayLike,
    source_labels: ArrayLike,
    target: ArrayLike,
    target_labels: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    radius: ArrayLike,
    target_weights: ArrayLike | None = None,
) -> Array:
    """Compute delta, the difference between two labeled samples that no hypothesis explains.

    ``delta = min over ||h|| <= radius of ||E_Q[(h(x) - y) x] - E_P[(h(x) - y) x]||``.

    It is 0 if one hypothesis of the ball labels both samples. Computing it needs the target's
    labels. The result is the norm at a hypothesis of the ball, so an inexact search only raises it.

    Parameters
    ----------
    source, target : arrays, shapes (..., m, d) and (..., n, d)
        With a kernel, the features from `discjax.kernels.features`.
    source_labels, target_labels : arrays, shapes (..., m) and (..., n)
    weights, target_weights : arrays, shapes (..., m) and (..., n), optional
        Normalized here; uniform by default. Rows of weight 0 are ignored.
    radius : array, shape (...)

    Returns
    -------
    array, shape (...)
        NaN if a row of positive weight is not finite, or a weight or `radius` is out of range.

    Examples
    --------
    >>> import discjax as dj
    >>> round(float(dj.bounds.label_discrepancy([[1.0]], [2.0], [[2.0]], [4.0], radius=1)), 4)
    3.0
    """
    value, scale = _minimize_residual(
        source, source_labels, target, target_labels, weights, radius, target_weights
    )
    if can_retry_in_float64(value) and np.any(
        np.asarray(value) < _MIN_RELATIVE_RESIDUAL * np.asarray(scale)
    ):
        require_float64("float32 cannot resolve the residual")
    return value


def _compute_disc_factor(radius: Scalar | None) -> Scalar | float:
    """Return disc over the spectral norm. Differences of hypotheses have norms up to 2 `radius`."""
    return 1.0 if radius is None else 4 * radius**2


def _convert_from_disc(disc: Scalar, radius: Scalar | None) -> Scalar:
    """Convert disc to the units of the spectral norm, unless `radius` is None."""
    if radius is None:
        return disc
    return compute_safe_product(1 / jnp.asarray(_compute_disc_factor(radius)), disc)


def _add_square_roots(first: Scalar, second: Scalar) -> Scalar:
    """Compute ``(sqrt(first) + sqrt(second))^2``, with a gradient of 1 if the other term is 0."""
    return first + second + 2 * compute_safe_sqrt(first) * compute_safe_sqrt(second)


def _compute_ridge_distance(
    discrepancy: Scalar, delta: Scalar, radius: Scalar, regularization: Scalar
) -> Scalar:
    # With second moments C, and delta's minimizer g and residual e, the normal equations give
    # (lambda + C_P)(h' - h) = e + (C_Q - C_P)(h - g).
    return jnp.minimum((delta + 2 * radius * discrepancy) / regularization, 2 * radius)


@vectorize_bound(
    source=_SAMPLE.with_axes("md"),
    source_labels=_SAMPLE.with_axes("m"),
    target=_SAMPLE.with_axes("nd"),
    target_labels=_SAMPLE.with_axes("n"),
    weights=WEIGHTS.with_axes("m"),
    target_weights=WEIGHTS.with_axes("n"),
)
def _minimize_residual(
    source: ArrayLike,
    source_labels: ArrayLike,
    target: ArrayLike,
    target_labels: ArrayLike,
    weights: ArrayLike | None = None,
    radius: ArrayLike = 1.0,
    target_weights: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Return the minimal residual norm, and the scale of the moment differences."""
    moments = moment_difference(
        jnp.column_stack([source, source_labels]),
        jnp.column_stack([target, target_labels]),
        None if weights is None else normalize_weights(weights),
        target_weights=target_weights,
    )
    matrix, right_side = radius * moments[:-1, :-1], moments[:-1, -1]
    magnitude = jnp.maximum(jnp.max(jnp.abs(matrix)), jnp.max(jnp.abs(right_side)))
    scale = floor_to_power_of_two(magnitude)
    matrix, right_side = matrix / scale, right_side / scale
    solution, multiplier = _solve_in_unit_ball(*lax.stop_gradient((matrix, right_side)))
    norm = jnp.linalg.norm(lax.stop_gradient(matvec(matrix, solution) - right_side))
    norm = attach_surrogate(_compute_surrogate, norm, matrix, right_side, solution, multiplier)
    return scale * norm, scale


def _solve_in_unit_ball(matrix: SquareMatrix, right_side: Vector) -> tuple[Vector, Scalar]:
    """Minimize ``||matrix x - right_side||`` for ``||x|| <= 1``. Return x and the multiplier.

    It applies Newton's method to ``1 / ||x||``, which is nearly linear in the multiplier. See Moré
    and Sorensen, "Computing a Trust Region Step" (1983).
    """
    values, vectors = eigh(matrix)
    linear_term = values * matvec(vectors.T, right_side)

    def evaluate_multiplier(multiplier: Scalar, _: Vector) -> RootEvaluation[Array]:
        point = linear_term / (values**2 + multiplier)
        norm = jnp.linalg.norm(point)
        curvature = inner(point, point / (values**2 + multiplier))
        next_multiplier = multiplier + (norm - 1) * divide_or_zero(norm**2, curvature)
        return RootEvaluation(snap_to_zero(norm - 1), next_multiplier, point / jnp.maximum(norm, 1))

    minimum = jnp.asarray(jnp.finfo(right_side.dtype).eps ** 2, right_side.dtype)
    bracket = minimum, minimum + 2 * jnp.linalg.norm(linear_term)
    multiplier, point = find_root(evaluate_multiplier, bracket, minimum, linear_term)
    return matvec(vectors, point), multiplier


def _compute_surrogate(
    matrix: SquareMatrix, right_side: Vector, solution: Vector, multiplier: Scalar
) -> Scalar:
    """Compute a scalar that has the derivatives of the minimal residual norm."""
    eps = jnp.finfo(right_side.dtype).eps
    problem = matrix, right_side, multiplier > 2 * eps**2
    residual = lax.stop_gradient(matvec(matrix, solution) - right_side)
    squared_norm, point = inner(residual, residual), jnp.append(solution, multiplier)
    _, squared_norm = attach_implicit_derivatives(
        _compute_lagrangian, _make_kkt_solver, problem, point, squared_norm
    )
    # If one hypothesis labels both samples, the direction of the residual is rounding error.
    is_zero = squared_norm < len(right_side) * (16 * eps) ** 2
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, squared_norm)))


def _compute_lagrangian(problem: _LeastSquaresProblem, point: _PrimalDualPoint) -> Scalar:
    (matrix, right_side, is_active), x, multiplier = problem, point[:-1], point[-1]
    residual = matvec(matrix, x) - right_side
    return inner(residual, residual) + jnp.where(is_active, multiplier * (inner(x, x) - 1), 0)


def _make_kkt_solver(problem: _LeastSquaresProblem, point: _PrimalDualPoint) -> LinearSolver:
    (matrix, _, is_active), x, multiplier = problem, point[:-1], point[-1]
    normal = jnp.where(is_active, x, 0)[:, None]
    hessian = matmul(matrix, matrix) + multiplier * jnp.eye(len(x), dtype=x.dtype)
    blocks = [[hessian, normal], [normal.T, jnp.zeros_like(normal[:1])]]
    return make_pseudoinverse_solver(2 * jnp.block(blocks))
