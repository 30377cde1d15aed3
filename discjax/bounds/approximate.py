"""Bounds for a rule that uses approximations Qh_i of the source densities Q_i.

Lemma and theorem numbers are those of Mansour, Mohri and Rostamizadeh, "Multiple Source Adaptation
and the Rényi Divergence" (2009).
"""

import jax.numpy as jnp
from jax import Array

from discjax.bounds.arguments import DEFAULT_SPECS, DIFFERENCE, make_exponent_spec, vectorize_bound
from discjax.bounds.transfer import transfer_loss
from discjax.core.linalg import Scalar
from discjax.core.log_space import compute_exponential_mean, compute_safe_product
from discjax.core.validation import ArrayLike
from discjax.multi_source.inputs import Distribution, SourceVector


@vectorize_bound(
    divergences=DIFFERENCE.with_axes("k"), alpha=make_exponent_spec(lambda alpha: alpha >= 0)
)
def mixture_divergence(
    divergences: ArrayLike, alpha: ArrayLike = jnp.inf, *, weights: ArrayLike | None = None
) -> Array:
    """Bound the divergence between two mixtures with the same weights (Lemma 11).

    ``D_alpha(Q_mu || R_mu) <= log(sum mu_i exp((alpha - 1) D_i)) / (alpha - 1) <= max D_i``.

    Parameters
    ----------
    divergences : array, shape (..., k)
        ``D_i = D_alpha(Q_i || R_i)``.
    alpha : array, shape (...)
        Their order, in [0, inf]. It matters only with `weights`; the default holds at any order.
    weights : array, shape (..., k), optional
        mu, normalized here. Without them the result is ``max D_i``, valid for every mu.

    Examples
    --------
    >>> import discjax as dj
    >>> round(float(dj.bounds.mixture_divergence([1.0, 5.0], 1, weights=[3, 1])), 4)
    2.0
    """
    if weights is None:
        return jnp.max(divergences)
    mixture = Distribution.from_values(weights)
    # With no finite term the mean is the logarithm of 0, whose gradient would be NaN.
    has_finite_term = jnp.any((mixture.mass > 0) & (divergences < jnp.inf))
    terms = mixture.attach_values(jnp.where(has_finite_term, divergences, 0))
    return jnp.where(has_finite_term, compute_exponential_mean(terms, alpha - 1).value, jnp.inf)


@vectorize_bound(first=DIFFERENCE, second=DIFFERENCE)
def chained_divergence(
    first: ArrayLike, second: ArrayLike, alpha: ArrayLike, *, holder: ArrayLike = 2.0
) -> Array:
    """Bound the divergence from P to R through an intermediate Q (Lemma 12, corrected).

    ``D_alpha(P || R) <= (alpha - 1/u) / (alpha - 1) D_a(P || Q) + D_b(Q || R)``, where a and b are
    the `chained_orders`: ``2 alpha`` and ``2 alpha - 1`` by default. The paper omits the factor.

    Parameters
    ----------
    first, second : arrays, shape (...)
        ``D_a(P || Q)`` and ``D_b(Q || R)``.
    alpha : array, shape (...)
        The order of the result, in (1, inf].
    holder : array, shape (...)
        u, the exponent in Hölder's inequality, in [1, inf]. Raising it raises a and lowers b.

    Examples
    --------
    Unit normals with means 0, 1 and 3 attain the bound.

    >>> import discjax as dj
    >>> float(dj.bounds.chained_divergence(2.0, 6.0, 2))
    9.0
    """
    return _chain_divergences(first, second, alpha, holder)


@vectorize_bound(alpha=DEFAULT_SPECS["alpha"]._replace(sets_dtype=True))
def chained_orders(alpha: ArrayLike, *, holder: ArrayLike = 2.0) -> tuple[Array, Array]:
    """Compute the orders ``u alpha`` and ``(u alpha - 1)/(u - 1)`` of Lemma 12's divergences.

    Parameters
    ----------
    alpha, holder
        As for `chained_divergence`.

    Returns
    -------
    pair of arrays, shape (...)

    Examples
    --------
    >>> import discjax as dj
    >>> [float(order) for order in dj.bounds.chained_orders(2)]
    [4.0, 3.0]
    """
    is_finite = alpha < jnp.inf
    alpha = jnp.where(is_finite, alpha, 2)
    second_order = alpha + (alpha - 1) / jnp.where(holder > 1, holder - 1, 1)
    return (
        jnp.where(is_finite, compute_safe_product(alpha, holder), jnp.inf),
        jnp.where(is_finite & (holder > 1), second_order, jnp.inf),
    )


@vectorize_bound()
def approximate_mixture_divergence(
    divergence: ArrayLike,
    alpha: ArrayLike,
    *,
    true_to_approximate: ArrayLike,
    holder: ArrayLike = 2.0,
) -> Array:
    """Bound the divergence to the nearest approximate mixture (Corollary 15, corrected).

    ``min D_alpha(P || Qh_mu) <= (alpha - 1/2) / (alpha - 1) D + max D_(2 alpha - 1)(Q_i || Qh_i)``.

    Parameters
    ----------
    divergence : array, shape (...)
        ``D = D_(2 alpha)(P || Q_mu)`` for any mixture of the true sources. Its order is not alpha.
    alpha : array, shape (...)
        In (1, inf].
    true_to_approximate : array, shape (..., k)
        ``D_(2 alpha - 1)(Q_i || Qh_i)``.
    holder : array, shape (...)
        As for `chained_divergence`. The two orders above are then the `chained_orders`.

    Examples
    --------
    >>> import discjax as dj
    >>> float(dj.bounds.approximate_mixture_divergence(1.0, 2, true_to_approximate=[0.25, 0.5]))
    2.0
    """
    return _chain_divergences(divergence, jnp.max(true_to_approximate), alpha, holder)


@vectorize_bound()
def approximate_known_target_loss(
    source_losses: ArrayLike,
    divergence: ArrayLike,
    alpha: ArrayLike,
    *,
    true_to_approximate: ArrayLike,
    approximate_to_true: ArrayLike,
    max_loss: ArrayLike,
    holder: ArrayLike = 2.0,
) -> Array:
    """Bound the loss on a known target when the densities are approximate (Theorem 13, corrected).

    The rule's weights minimize ``D_alpha(P || Qh_mu)``, and the loss is convex. With
    ``g = 1 - 1/alpha`` and ``d = exp(D)``::

        L_P <= d_(2 alpha)(P || Q_mu)^(1 - 1/(2 alpha)) max d_(2 alpha - 1)(Q_i || Qh_i)^g
               max (eps_i d_alpha(Qh_i || Q_i))^(g^2) M^((1 + g) / alpha)

    The paper has g for the first exponent, which is false.

    Parameters
    ----------
    source_losses : array, shape (..., k)
        eps_i, the loss of each hypothesis on its true source.
    divergence, alpha, true_to_approximate, holder
        As for `approximate_mixture_divergence`.
    approximate_to_true : array, shape (..., k)
        ``D_alpha(Qh_i || Q_i)``.
    max_loss : array, shape (...)
        M.

    Examples
    --------
    >>> import discjax as dj
    >>> bound = dj.bounds.approximate_known_target_loss(
    ...     [1e-4], 0.2, 2, true_to_approximate=[0.1], approximate_to_true=[0.1], max_loss=1
    ... )
    >>> round(float(bound), 4)
    0.1252
    """
    loss = _bound_approximate_source_loss(source_losses, approximate_to_true, alpha, max_loss)
    divergence = _chain_divergences(divergence, jnp.max(true_to_approximate), alpha, holder)
    return transfer_loss(loss, divergence, alpha, max_loss)


@vectorize_bound()
def approximate_mixture_loss(
    source_losses: ArrayLike,
    alpha: ArrayLike,
    *,
    approximate_to_true: ArrayLike,
    slack: ArrayLike,
    max_loss: ArrayLike,
) -> Array:
    """Bound the robust mixture's loss on every mixture of the approximate sources (Theorem 14).

    ``L <= max (eps_i d_alpha(Qh_i || Q_i))^(1 - 1/alpha) M^(1/alpha) + delta``, for a convex loss.

    Parameters
    ----------
    source_losses, alpha, approximate_to_true, max_loss
        As for `approximate_known_target_loss`.
    slack : array, shape (...)
        delta: ``eta * max_loss + gap``, with the gap measured on the approximate sources.

    Examples
    --------
    >>> import discjax as dj
    >>> bound = dj.bounds.approximate_mixture_loss(
    ...     [0.01, 0.04], 2, approximate_to_true=[0.5, 0.0], slack=0.05, max_loss=1
    ... )
    >>> round(float(bound), 4)
    0.25
    """
    loss = _bound_approximate_source_loss(source_losses, approximate_to_true, alpha, max_loss)
    return jnp.minimum(loss + slack, max_loss)


@vectorize_bound()
def approximate_unknown_target_loss(
    source_losses: ArrayLike,
    divergence: ArrayLike,
    alpha: ArrayLike,
    *,
    approximate_to_true: ArrayLike,
    slack: ArrayLike,
    max_loss: ArrayLike,
) -> Array:
    """Bound the robust mixture's loss on any target, with approximate densities (Corollary 15).

    ``L_P <= (exp(D) L)^(1 - 1/alpha) M^(1/alpha)``, where L is `approximate_mixture_loss`.

    Parameters
    ----------
    source_losses, alpha, approximate_to_true, slack, max_loss
        As for `approximate_mixture_loss`.
    divergence : array, shape (...)
        ``D = D_alpha(P || Qh_mu)`` for any mixture of the approximate sources, or the bound on it
        from `approximate_mixture_divergence`.

    Examples
    --------
    >>> import discjax as dj
    >>> bound = dj.bounds.approximate_unknown_target_loss(
    ...     [0.01, 0.04], 0.0, 2, approximate_to_true=[0.5, 0.0], slack=0.05, max_loss=1
    ... )
    >>> round(float(bound), 4)
    0.5
    """
    loss = _bound_approximate_source_loss(source_losses, approximate_to_true, alpha, max_loss)
    return transfer_loss(loss + slack, divergence, alpha, max_loss, slack)


def _chain_divergences(first: Scalar, second: Scalar, alpha: Scalar, holder: Scalar) -> Scalar:
    """Evaluate Lemma 12, with the factor that the paper omits."""
    return compute_safe_product(1 + (1 - 1 / holder) / (alpha - 1), first) + second


def _bound_approximate_source_loss(
    losses: SourceVector, divergences: SourceVector, alpha: Scalar, max_loss: Scalar
) -> Scalar:
    """Bound the loss of every hypothesis on its own approximate source: the paper's eps-hat."""
    bounds = transfer_loss(losses, divergences, alpha, max_loss, losses)
    return bounds[jnp.argmax(bounds)]  # `max` would multiply an infinite tangent by 0
