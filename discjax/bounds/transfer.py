"""Bounds on the target loss by source losses and a Rényi divergence, and the best order for one.

Lemma and theorem numbers are those of Mansour, Mohri and Rostamizadeh, "Multiple Source Adaptation
and the Rényi Divergence" (2009).
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jaxtyping import Float

from discjax.bounds.arguments import (
    NON_NEGATIVE,
    POSITIVE,
    WEIGHTS,
    make_exponent_spec,
    vectorize_bound,
)
from discjax.core.derivatives import mark_infinite_gradient
from discjax.core.linalg import Scalar, Vector, inner, mask_with_nan
from discjax.core.log_space import (
    compute_clipped_exp,
    compute_exponential_mean,
    compute_log_norm,
    compute_safe_product,
    log_or_minus_infinity,
    multiply_by_exp,
)
from discjax.core.precision import preserve_precision
from discjax.core.rows import normalize_weights
from discjax.core.validation import ArrayLike, choose_working_dtype, validate_shape
from discjax.multi_source.inputs import Distribution, SourceVector

type _PerSource = Float[Array, "*source"]  # a scalar, or one entry per source

# `tightest_order` searches log(alpha - 1). Each round's grid spans two steps of the previous grid.
_MIN_LOG_ORDER, _MAX_LOG_ORDER = math.log(1e-4), math.log(1e6)
_GRID_SIZE = 17
_ROUND_COUNT = 5
_FINAL_SPACING = (_MAX_LOG_ORDER - _MIN_LOG_ORDER) / 2 * (2 / (_GRID_SIZE - 1)) ** _ROUND_COUNT


@vectorize_bound()
def target_loss(
    source_loss: ArrayLike, divergence: ArrayLike, alpha: ArrayLike, *, max_loss: ArrayLike
) -> Array:
    """Bound any hypothesis's loss on P by its loss on Q (Lemma 1, second form).

    ``L_P <= (exp(D) L_Q)^(1 - 1/alpha) M^(1/alpha)``, which at order infinity is ``exp(D) L_Q``.

    Parameters
    ----------
    source_loss : array, shape (...)
        L_Q, or an upper bound on it.
    divergence : array, shape (...)
        ``D = D_alpha(P || Q)`` in nats. It may be infinite.
    alpha : array, shape (...)
        The order, in (1, inf].
    max_loss : array, shape (...)
        M, the largest loss at any point. It may be infinite, which is useful at order infinity.

    Returns
    -------
    array, shape (...)
        At most `max_loss`, and equal to it at an infinite divergence, even for a loss of 0.

    Examples
    --------
    >>> import discjax as dj
    >>> round(float(dj.bounds.target_loss(0.04, 0.0, 2, max_loss=1)), 4)
    0.2
    """
    return transfer_loss(source_loss, divergence, alpha, max_loss, source_loss)


@vectorize_bound(losses=NON_NEGATIVE.with_axes("n"), weights=WEIGHTS.with_axes("n"))
def target_loss_from_pointwise(
    losses: ArrayLike,
    divergence: ArrayLike,
    alpha: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    max_loss: ArrayLike = jnp.inf,
) -> Array:
    """Bound any hypothesis's loss on P by its loss at each point of Q (Lemma 1, first form).

    ``L_P <= (exp(D) E_Q[L^(1/g)])^g`` with ``g = 1 - 1/alpha``. It is never above `target_loss`,
    and needs no `max_loss`.

    Parameters
    ----------
    losses : array, shape (..., n)
        The loss at each point. At a sample from Q the result is an estimate of the bound.
    divergence, alpha, max_loss
        As for `target_loss`.
    weights : array, shape (..., n), optional
        Q, normalized here; uniform by default.

    Examples
    --------
    >>> import discjax as dj
    >>> round(float(dj.bounds.target_loss_from_pointwise([1.0, 7.0], 0.0, 2)), 4)
    5.0
    """
    exponent = 1 - 1 / alpha
    rows = Distribution.from_sample_weights(weights, losses)
    has_loss = jnp.any(rows.support_mask & (losses > 0))
    log_losses = jnp.where(has_loss, log_or_minus_infinity(losses), 0)
    mean = compute_exponential_mean(rows.attach_values(log_losses), 1 / exponent).value
    log_norm = jnp.where(has_loss, mean, -jnp.inf)
    log_bound = log_norm + compute_safe_product(exponent, divergence)
    log_bound = jnp.where(divergence == jnp.inf, jnp.inf, log_bound)
    # Unlike the logarithmic form, the linear one has the right gradient at a loss of 0.
    linear_bound = multiply_by_exp(inner(rows.mass, losses), divergence, max_loss)
    return jnp.where(alpha == jnp.inf, linear_bound, compute_clipped_exp(log_bound, max_loss))


@vectorize_bound()
def known_target_loss(
    source_losses: ArrayLike,
    divergence: ArrayLike,
    alpha: ArrayLike,
    *,
    max_loss: ArrayLike,
    weights: ArrayLike | None = None,
) -> Array:
    """Bound the distribution-weighted rule's loss on a known target (Theorem 2).

    ``L_P <= (exp(D) eps)^(1 - 1/alpha) M^(1/alpha)``, for a loss that is convex in the prediction.
    The rule is `combine` with ``eta=0``. To cover smoothing, use `unknown_target_loss` with
    ``slack=eta * max_loss``.

    Parameters
    ----------
    source_losses : array, shape (..., k)
        eps_i, the loss of each hypothesis on its own source.
    divergence : array, shape (...)
        ``D = D_alpha(P || Q_lambda)`` at the rule's weights, as `fit_mixture` returns it.
    alpha, max_loss
        As for `target_loss`.
    weights : array, shape (..., k), optional
        lambda, normalized here. eps is ``sum lambda_i eps_i``, or by default ``max eps_i``.

    Examples
    --------
    >>> import discjax as dj
    >>> bound = dj.bounds.known_target_loss([0.01, 0.13], 0.0, 2, max_loss=1, weights=[3, 1])
    >>> round(float(bound), 4)
    0.2
    """
    return _bound_known_target(source_losses, weights, divergence, alpha, max_loss)


@vectorize_bound()
def mixture_target_loss(source_losses: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """Bound the distribution-weighted rule's loss on its own mixture (Corollary 3).

    ``L_P <= sum lambda_i eps_i <= max eps_i`` when ``P = Q_lambda``, for a convex loss.

    Parameters
    ----------
    source_losses, weights
        As for `known_target_loss`.

    Examples
    --------
    >>> import discjax as dj
    >>> float(dj.bounds.mixture_target_loss([1.0, 5.0], weights=[3, 1]))
    2.0
    """
    return _pool_losses(source_losses, weights)


@vectorize_bound()
def unknown_target_loss(
    source_losses: ArrayLike,
    divergence: ArrayLike,
    alpha: ArrayLike,
    *,
    slack: ArrayLike,
    max_loss: ArrayLike,
    weights: ArrayLike | None = None,
) -> Array:
    """Bound the robust mixture's loss on any target (Theorem 5).

    ``L_P <= (exp(D) (eps + delta))^(1 - 1/alpha) M^(1/alpha)``, for a convex loss. It assumes that
    the rule uses the true densities. If they are estimates, give `target_loss` the held-out
    ``value`` of `fit_robust_mixture` instead.

    Parameters
    ----------
    source_losses, alpha, max_loss, weights
        As for `known_target_loss`.
    divergence : array, shape (...)
        ``D = D_alpha(P || Q_mu)`` for any mixture; the nearest gives the best bound.
    slack : array, shape (...)
        delta: ``eta * max_loss + gap``, with the gap that `fit_robust_mixture` returns.

    Examples
    --------
    >>> import discjax as dj
    >>> bound = dj.bounds.unknown_target_loss([0.01, 0.03], 0.0, 2, slack=0.01, max_loss=1)
    >>> round(float(bound), 4)
    0.2
    """
    loss = _pool_losses(source_losses, weights) + slack
    return transfer_loss(loss, divergence, alpha, max_loss, source_losses, slack)


@vectorize_bound(beta=make_exponent_spec(POSITIVE.is_valid))
def differing_labels_loss(
    source_losses: ArrayLike,
    divergence: ArrayLike,
    alpha: ArrayLike,
    *,
    label_losses: ArrayLike,
    max_loss: ArrayLike,
    weights: ArrayLike | None = None,
    largest_shares: ArrayLike | None = None,
    beta: ArrayLike = 1.0,
) -> Array:
    """Bound the distribution-weighted rule's loss when labels differ (Theorems 16 and 17).

    ``L_P <= beta (T + S)``, where T is `known_target_loss` and ``S = sum s_i delta_i``, at most
    the paper's ``k delta``. The loss must be convex in both arguments jointly, and satisfy
    ``L(a, c) <= beta (L(a, b) + L(b, c))``.

    Parameters
    ----------
    source_losses : array, shape (..., k)
        The loss of each hypothesis on its own source, against that source's labels.
    divergence, alpha, max_loss, weights
        As for `known_target_loss`. A source of weight 0 adds nothing to S.
    label_losses : array, shape (..., k)
        ``delta_i = L_P(f_i, f)``. The smaller ``E_P[w_i L(f_i, f)]`` is also valid, where
        ``w_i = lambda_i Q_i / Q_lambda``; in that case omit `largest_shares`.
    largest_shares : array, shape (..., k), optional
        s_i, the largest w_i at any point of the target; 1 by default.
    beta : array, shape (...)
        1, the triangle inequality, gives Theorem 16. For a power of a distance, such as the
        squared loss, `differing_labels_power_loss` is sharper.

    Examples
    --------
    >>> import discjax as dj
    >>> bound = dj.bounds.differing_labels_loss(
    ...     [0.01, 0.04], 0.0, 2, label_losses=[0.02, 0.03], max_loss=1
    ... )
    >>> round(float(bound), 4)
    0.25
    """
    transfer_term = _bound_known_target(source_losses, weights, divergence, alpha, max_loss)
    label_term = _sum_label_losses(label_losses, weights, largest_shares)
    return jnp.minimum(compute_safe_product(beta, transfer_term + label_term), max_loss)


@vectorize_bound()
def differing_labels_power_loss(
    source_losses: ArrayLike,
    divergence: ArrayLike,
    alpha: ArrayLike,
    *,
    power: ArrayLike,
    label_losses: ArrayLike,
    max_loss: ArrayLike,
    weights: ArrayLike | None = None,
    largest_shares: ArrayLike | None = None,
) -> Array:
    """Sharpen `differing_labels_loss` for the loss ``|a - b|^q`` (Theorem 17).

    ``L_P <= (T^(1/q) + S^(1/q))^q`` by Minkowski's inequality. That is never above the theorem's
    ``2^(q - 1) (T + S)``.

    Parameters
    ----------
    source_losses, divergence, alpha, label_losses, max_loss, weights, largest_shares
        As for `differing_labels_loss`.
    power : array, shape (...)
        q, finite and at least 1; 2 for the squared loss.

    Examples
    --------
    >>> import discjax as dj
    >>> bound = dj.bounds.differing_labels_power_loss(
    ...     [0.04], 0.0, float("inf"), power=2, label_losses=[0.01], max_loss=1
    ... )
    >>> round(float(bound), 4)
    0.09
    """
    transfer_term = _bound_known_target(source_losses, weights, divergence, alpha, max_loss)
    terms = jnp.stack([transfer_term, _sum_label_losses(label_losses, weights, largest_shares)])
    bound = compute_clipped_exp(compute_log_norm(log_or_minus_infinity(terms), 1 / power), max_loss)
    is_linear = (power == 1) | jnp.all(terms == 0)
    for term, losses in zip(terms, (source_losses, label_losses), strict=True):
        bound += mark_infinite_gradient((term == 0) & (bound < max_loss), losses)
    return jnp.where(is_linear, jnp.minimum(jnp.sum(terms), max_loss), bound)


def transfer_loss(
    loss: _PerSource, divergence: _PerSource, alpha: Scalar, max_loss: Scalar, *loss_terms: Array
) -> _PerSource:
    """Evaluate Lemma 1. At a `loss` of 0, the gradient in its `loss_terms` is infinite."""
    bound = multiply_by_exp(
        loss, compute_log_inflation(loss, divergence, alpha, max_loss), max_loss
    )
    is_singular = (loss == 0) & (alpha < jnp.inf) & (bound < max_loss)
    return bound + mark_infinite_gradient(is_singular, *loss_terms) if loss_terms else bound


def compute_log_inflation(
    loss: _PerSource, divergence: _PerSource, alpha: Scalar, max_loss: Scalar
) -> _PerSource:
    """Compute ``log(bound / loss)`` for Lemma 1, before the bound is clipped to `max_loss`."""
    is_interior = (loss > 0) & (loss < max_loss)
    log_max_loss, log_loss = (jnp.log(jnp.where(is_interior, x, 1)) for x in (max_loss, loss))
    divergence_term = compute_safe_product(1 - 1 / alpha, divergence)
    return divergence_term + compute_safe_product(1 / alpha, log_max_loss - log_loss)


def _pool_losses(losses: SourceVector, weights: SourceVector | None) -> Scalar:
    """Return the weighted mean loss, or without `weights` the maximum, which bounds every mean."""
    return jnp.max(losses) if weights is None else inner(normalize_weights(weights), losses)


def _bound_known_target(
    losses: SourceVector,
    weights: SourceVector | None,
    divergence: Scalar,
    alpha: Scalar,
    max_loss: Scalar,
) -> Scalar:
    """Evaluate Theorem 2."""
    return transfer_loss(_pool_losses(losses, weights), divergence, alpha, max_loss, losses)


def _sum_label_losses(
    label_losses: SourceVector, weights: SourceVector | None, largest_shares: SourceVector | None
) -> Scalar:
    """Bound the target loss of the combined labeling function."""
    if largest_shares is not None:
        label_losses = largest_shares * label_losses
    return jnp.sum(label_losses, where=None if weights is None else weights > 0)


class TightestOrder(NamedTuple):
    """The result of `tightest_order`: the minimizing order, and the bound at that order.

    Attributes
    ----------
    alpha : array
        It may be infinite. Its derivative is implicit, and 0 at an end of the search range.
    value : array
    """

    alpha: Scalar
    value: Scalar


@preserve_precision
def tightest_order(bound: Callable[[Array], ArrayLike]) -> TightestOrder:
    """Minimize a bound over the orders from 1 + 1e-4 to 1e6 and infinity, preferred in a tie.

    It refines a grid, in 91 evaluations. The logarithm of Lemma 1's bound is convex in
    ``1 / alpha``, so for fixed distributions this finds the minimum. For a bound with several
    local minima the result is still a valid bound.

    Parameters
    ----------
    bound : function
        Maps a traced order to one number; it must recompute the divergence at that order. Orders
        at which it gives NaN are skipped.

    Returns
    -------
    TightestOrder
        NaN if the bound is NaN at every order.

    Examples
    --------
    Between unit normals whose means are 1 apart, the divergence is ``alpha / 2``.

    >>> import discjax as dj
    >>> best = dj.bounds.tightest_order(
    ...     lambda alpha: dj.bounds.target_loss(0.01, alpha / 2, alpha, max_loss=1)
    ... )
    >>> round(float(best.alpha), 1), round(float(best.value), 4)
    (3.0, 0.1261)
    """
    dtype = choose_working_dtype(jax.eval_shape(lambda alpha: jnp.asarray(bound(alpha)), 2.0))
    max_float = jnp.finfo(dtype).max

    def evaluate_bound(alpha: Scalar) -> ArrayLike:
        return validate_shape("the bound", bound(alpha), (), dtype)

    def refine_grid(interval: Vector, _: None) -> tuple[Vector, Scalar]:
        grid = jnp.linspace(interval[0], interval[1], _GRID_SIZE, dtype=dtype)
        orders = jnp.append(1 + jnp.exp(grid), jnp.full(1, jnp.inf, dtype))
        values = lax.stop_gradient(lax.map(evaluate_bound, orders))
        # Rank an infinite bound before NaN.
        values = jnp.where(jnp.isnan(values), jnp.inf, jnp.minimum(values, max_float))
        best = jnp.argmin(values[:-1])
        neighbors = jnp.clip(jnp.stack([best - 1, best + 1]), 0, _GRID_SIZE - 1)
        # Parabolic interpolation makes the order a smooth function of the bound's parameters.
        left, right = values[neighbors] - values[best]
        offset = (left - right) / (left + right) * (grid[1] - grid[0]) / 2
        is_interior = (best > 0) & (best < _GRID_SIZE - 1) & (left + right < max_float / 2)
        vertex = 1 + jnp.exp(grid[best] + jnp.where(is_interior & (left + right > 0), offset, 0))
        return grid[neighbors], jnp.where(values[-1] <= values[best], jnp.inf, vertex)

    interval = jnp.array([_MIN_LOG_ORDER, _MAX_LOG_ORDER], dtype)
    _, orders = lax.scan(refine_grid, interval, length=_ROUND_COUNT)
    # `jax.closure_convert` would leave traced integers and booleans in the closure.
    program = jax.make_jaxpr(evaluate_bound)(orders[-1])
    function = partial(_call_jaxpr, program.jaxpr)
    alpha = _attach_order_derivative(function, orders[-1], program.consts)
    value = function(alpha, *program.consts)
    return TightestOrder(mask_with_nan(~jnp.isnan(value), alpha), value)


def _call_jaxpr(jaxpr: Any, alpha: Scalar, *parameters: Any) -> Any:
    return jaxpr_as_fun(ClosedJaxpr(jaxpr, parameters))(alpha)[0]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attach_order_derivative(bound: Callable[..., Array], alpha: Scalar, parameters: Any) -> Scalar:
    """Return the minimizer `alpha` of `bound` as a function of `parameters`."""
    return alpha


@_attach_order_derivative.defjvp
def _differentiate_order(
    bound: Callable[..., Array], primals: tuple[Scalar, Any], tangents: tuple[Scalar, Any]
) -> tuple[Scalar, Scalar]:
    """Differentiate the condition that `bound` is equal at two close orders around its minimum.

    Unlike a zero derivative, that condition also holds at a minimum that is not smooth.
    """
    alpha, parameters = _attach_order_derivative(bound, *primals), primals[1]
    step = max(_FINAL_SPACING, float(jnp.finfo(alpha.dtype).eps) ** 0.25)
    log_order = jnp.log(alpha - 1)
    is_interior = (log_order > _MIN_LOG_ORDER + step) & (log_order < _MAX_LOG_ORDER - step)

    def compute_difference(center: Scalar, parameters: Any) -> Scalar:
        orders = 1 + (center - 1) * jnp.exp(jnp.array([step, -step], alpha.dtype))
        above, below = lax.map(lambda order: bound(order, *parameters), orders)
        return above - below

    _, curvature = jax.jvp(
        lambda x: compute_difference(x, parameters), (alpha,), (jnp.ones_like(alpha),)
    )
    _, tangent = jax.jvp(partial(compute_difference, alpha), (parameters,), tangents[1:])
    has_derivative = is_interior & (curvature > 0)
    return alpha, jnp.where(has_derivative, -tangent / jnp.where(has_derivative, curvature, 1), 0)
