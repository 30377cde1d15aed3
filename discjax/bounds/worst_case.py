"""The largest 0-1 loss of any target within a given Rényi divergence of the source.

Lemma and theorem numbers are those of Mansour, Mohri and Rostamizadeh, "Multiple Source Adaptation
and the Rényi Divergence" (2009).
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from discjax.bounds.arguments import PROBABILITY, WEIGHTS, ArgumentSpec, vectorize_bound
from discjax.bounds.transfer import compute_log_inflation, transfer_loss
from discjax.core.derivatives import mark_infinite_gradient
from discjax.core.linalg import Scalar, divide_or_zero
from discjax.core.log_space import compute_safe_product, log_or_minus_infinity, multiply_by_exp
from discjax.core.optimize import RootEvaluation, find_root
from discjax.core.rows import normalize_weights
from discjax.core.validation import ArrayLike
from discjax.multi_source.renyi import renyi_divergence


@vectorize_bound(source_loss=PROBABILITY)
def attainable_loss(source_loss: ArrayLike, divergence: ArrayLike, alpha: ArrayLike) -> Array:
    """Compute a 0-1 loss that some target within `divergence` attains (Theorem 6, corrected).

    ``(exp((alpha - 1) delta) - 1)^(1/alpha) eps^(1 - 1/alpha)``, clipped to between eps and 1.
    No bound in terms of eps and delta alone can be lower.

    Parameters
    ----------
    source_loss : array, shape (...)
        eps, the error rate on the source Q.
    divergence : array, shape (...)
        delta, the limit on ``D_alpha(P || Q)``.
    alpha : array, shape (...)
        In (1, inf].

    Examples
    --------
    >>> import discjax as dj
    >>> round(float(dj.bounds.attainable_loss(0.01, 1.0, 2)), 4)
    0.1311
    """
    return _compute_attainable_loss(source_loss, divergence, alpha)


@vectorize_bound(source_loss=PROBABILITY)
def worst_case_loss(source_loss: ArrayLike, divergence: ArrayLike, alpha: ArrayLike) -> Array:
    """Compute the largest 0-1 loss of any target within `divergence` (Theorem 6, made exact).

    It is the largest p with ``D_alpha((p, 1 - p) || (eps, 1 - eps)) <= delta``, and lies between
    `attainable_loss` and `target_loss`. It also bounds any other loss with values in [0, 1].

    Parameters
    ----------
    source_loss, divergence, alpha
        As for `attainable_loss`.

    Returns
    -------
    array, shape (...)
        Found by bisection, and differentiated implicitly.

    Examples
    --------
    >>> import discjax as dj
    >>> round(float(dj.bounds.worst_case_loss(0.01, 1.0, 2)), 4)
    0.1404
    """
    return _compute_worst_case_loss(source_loss, divergence, alpha)


@vectorize_bound(
    source=WEIGHTS.with_axes("n"),
    errors=ArgumentSpec(lambda errors: (errors == 0) | (errors == 1), "n", sets_dtype=False),
)
def worst_case_distribution(
    source: ArrayLike,
    errors: ArrayLike,
    divergence: ArrayLike,
    alpha: ArrayLike,
    *,
    exact: bool = True,
) -> Array:
    """Construct the target within `divergence` with the largest 0-1 loss (Theorem 6's proof).

    ``P = p Q(. | error) + (1 - p) Q(. | no error)``, where p is `worst_case_loss`.

    Parameters
    ----------
    source : array, shape (..., n)
        Q as probabilities or counts, normalized here.
    errors : bool array, shape (..., n)
        True where the hypothesis misclassifies. If all are false, the result is Q.
    divergence, alpha
        As for `attainable_loss`.
    exact : bool
        False takes p from `attainable_loss`, as the paper does. It is static.

    Returns
    -------
    array, shape (..., n)

    Examples
    --------
    >>> import discjax as dj
    >>> target = dj.bounds.worst_case_distribution([1, 1, 2], [True, False, False], 0.5, 2)
    >>> [round(mass, 3) for mass in target.tolist()]
    [0.599, 0.134, 0.267]
    """
    masses, error_mask = normalize_weights(source), errors == 1
    error_mass, correct_mass = jnp.sum(masses, where=error_mask), jnp.sum(masses, where=~error_mask)
    source_loss = jnp.where(correct_mass > 0, jnp.minimum(error_mass, 1), 1)
    singular_term = _mark_zero_loss(
        source_loss, divergence, alpha, jnp.where(error_mask, source, 1)
    )
    # At a loss of 0, the gradient in `source` comes from `singular_term` alone.
    is_singular = (source_loss == 0) & (divergence > 0) & (alpha < jnp.inf)
    compute_loss = _compute_worst_case_loss if exact else _compute_attainable_loss
    loss = compute_loss(jnp.where(is_singular, 0, source_loss), divergence, alpha)
    loss = jnp.where(jnp.any(error_mask), loss + singular_term, 0)
    # At an infinite divergence, the target can have mass on errors outside the source's support.
    uniform_on_errors = divide_or_zero(errors, jnp.sum(errors))
    given_error = jnp.where(error_mass > 0, divide_or_zero(masses, error_mass), uniform_on_errors)
    given_correct = divide_or_zero(masses, correct_mass)
    return jnp.where(error_mask, loss * given_error, (1 - loss) * given_correct)


def _compute_attainable_loss(loss: Scalar, divergence: Scalar, alpha: Scalar) -> Scalar:
    one = jnp.ones_like(loss)
    exponent = compute_safe_product(jnp.where(alpha == jnp.inf, 1, alpha - 1), divergence)
    # The logarithm of this loss over Lemma 1's upper bound.
    log_ratio = compute_safe_product(1 / alpha, log_or_minus_infinity(-jnp.expm1(-exponent)))
    log_factor = compute_log_inflation(loss, divergence, alpha, one) + log_ratio
    bound = multiply_by_exp(loss, jnp.maximum(log_factor, 0), one)
    return bound + _mark_zero_loss(loss, divergence, alpha, loss)


def _compute_worst_case_loss(loss: Scalar, divergence: Scalar, alpha: Scalar) -> Scalar:
    # Lemma 1 is exact at order infinity, for a loss of 0, and wherever it reaches 1.
    upper_bound = transfer_loss(loss, divergence, alpha, jnp.ones_like(loss))
    is_regular = (alpha < jnp.inf) & (loss > 0) & (divergence < -jnp.log(loss))
    needs_root = is_regular & (divergence > 0)
    root = _invert_bernoulli_divergence(
        jnp.where(needs_root, loss, 0.5),
        jnp.where(needs_root, divergence, 0.25),
        jnp.where(needs_root, alpha, 2),
    )
    closed_form = jnp.where((divergence == 0) & (alpha < jnp.inf), loss, upper_bound)
    closed_form += _mark_zero_loss(loss, divergence, alpha, loss)
    closed_form += mark_infinite_gradient(is_regular, divergence)
    return jnp.where(needs_root, root, closed_form)


def _mark_zero_loss(loss: Scalar, divergence: Scalar, alpha: Scalar, argument: Array) -> Scalar:
    """Return 0, with an infinite gradient in `argument` where a `loss` of 0 is singular."""
    is_singular = (loss == 0) & (divergence > 0) & (divergence < jnp.inf) & (alpha < jnp.inf)
    return mark_infinite_gradient(is_singular, argument)


def _invert_bernoulli_divergence(loss: Scalar, divergence: Scalar, alpha: Scalar) -> Scalar:
    """Find the p above `loss` with ``D_alpha((p, 1 - p) || (loss, 1 - loss)) = divergence``."""
    one = jnp.ones_like(loss)

    def compute_residual(log_factor: Scalar) -> Scalar:
        log_target = _make_log_bernoulli(multiply_by_exp(loss, log_factor, one))
        log_source = _make_log_bernoulli(loss)
        return divergence - renyi_divergence(log_target, log_source, alpha, log_space=True)

    def bisect_residual(residual: Callable[[Array], Array], maximum: Scalar) -> Scalar:
        def evaluate_point(point: Scalar, aux: None) -> RootEvaluation[None]:
            return RootEvaluation(residual(point), jnp.full_like(point, jnp.nan), aux)

        return find_root(evaluate_point, (jnp.zeros_like(maximum), maximum), maximum / 2, None)[0]

    def solve_tangent(linearization: Callable[[Array], Array], tangent: Scalar) -> Scalar:
        return divide_or_zero(tangent, linearization(jnp.ones_like(tangent)))

    max_log_factor = compute_log_inflation(loss, divergence, alpha, one)
    log_factor = lax.custom_root(compute_residual, max_log_factor, bisect_residual, solve_tangent)
    return multiply_by_exp(loss, log_factor, one)


def _make_log_bernoulli(p: Scalar) -> Float[Array, "2"]:
    """Return ``log (p, 1 - p)``. Derivatives through logarithms stay finite for the smallest p."""
    return jnp.stack([jnp.log(p), log_or_minus_infinity(1 - p)])
