"""Bounds for a norm-bounded target, for which ``P <= rho (sum Q_i^r)^(1/r)`` everywhere.

Definition, lemma and theorem numbers are those of Mansour, Mohri and Rostamizadeh, "Multiple Source
Adaptation and the Rényi Divergence" (2009).
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from discjax.bounds.arguments import ArgumentSpec, make_exponent_spec, vectorize_bound
from discjax.core.derivatives import make_singular_term
from discjax.core.linalg import RowVector, Scalar, divide_or_zero, mask_with_nan
from discjax.core.log_space import compute_clipped_exp, compute_log_norm, multiply_by_exp
from discjax.core.precision import check_log_resolution
from discjax.core.validation import ArrayLike, validate_static_int
from discjax.multi_source.inputs import Distribution, are_valid_logs


# These specifications accept both masses and logarithms; `Distribution` completes the checks.
@vectorize_bound(
    support="n",
    target=ArgumentSpec(are_valid_logs, "n"),
    sources=ArgumentSpec(are_valid_logs, "nk"),
)
def smallest_rho(
    target: ArrayLike, sources: ArrayLike, r: ArrayLike, *, log_space: bool = False
) -> Array:
    """Compute the smallest rho for which the target is (rho, r)-norm-bounded (Definition 7).

    ``rho = max over x of P(x) / (sum Q_i(x)^r)^(1/r)``.

    Parameters
    ----------
    target : array, shape (..., n)
    sources : array, shape (..., n, k)
        Probabilities or counts; the target and each column are normalized here. A series and a
        frame are aligned by label, and a missing label has mass 0.
    r : array, shape (...)
        The order of the norm, in (0, inf].
    log_space : bool
        Whether `target` and `sources` hold natural logarithms.

    Returns
    -------
    array, shape (...)
        Infinite if the target has mass where no source has any.

    Examples
    --------
    >>> import discjax as dj
    >>> round(float(dj.bounds.smallest_rho([1, 0], [[1, 1], [3, 1]], float("inf"))), 4)
    2.0
    """
    make_distribution = partial(Distribution.from_values, log_space=log_space)
    singular_term = make_singular_term(sources, jnp.where((sources == 0) & (r < 1), jnp.inf, 0))
    target, sources = make_distribution(target), jax.vmap(make_distribution)(sources.T)
    # For r <= 1 the norm has a non-zero derivative in a mass of 0, which logarithms would lose.
    zero_masses = jnp.where(sources.support_mask | (r > 1), 0, sources.mass + singular_term.T)
    zero_fraction = divide_or_zero(jnp.sum(zero_masses, axis=0), jnp.sum(sources.mass, axis=0))
    rho = _compute_max_ratio(target.log_mass - jnp.log1p(zero_fraction), sources.log_mass.T, r)
    return mask_with_nan(target.is_valid & jnp.all(sources.is_valid), rho)


@vectorize_bound(
    log_target=ArgumentSpec(jnp.isfinite, "n", check_rounding=check_log_resolution),
    log_sources=ArgumentSpec(are_valid_logs, "nk", check_rounding=check_log_resolution),
)
def smallest_rho_from_samples(log_target: ArrayLike, log_sources: ArrayLike, r: ArrayLike) -> Array:
    """Maximize the ratio of `smallest_rho` over a sample from the target (Definition 7).

    The sample can miss the maximum, so this is only a lower bound on rho.

    Parameters
    ----------
    log_target : array, shape (..., n)
    log_sources : array, shape (..., n, k)
        Log-densities at the sampled points, not normalized. Only their differences matter.
    r : array, shape (...)
        In (0, inf].

    Returns
    -------
    array, shape (...)
        NaN if an entry of `log_target` is not finite, or one of `log_sources` is NaN or +inf.

    Examples
    --------
    >>> import discjax as dj
    >>> round(float(dj.bounds.smallest_rho_from_samples([-3.0], [[-3.0, -3.0]], 1)), 4)
    0.5
    """
    return _compute_max_ratio(log_target, log_sources, r)


@vectorize_bound(r=make_exponent_spec(lambda r: r >= 1))
def r_norm_loss(
    source_losses: ArrayLike, rho: ArrayLike, r: ArrayLike, *, max_loss: ArrayLike = jnp.inf
) -> Array:
    """Bound the loss of `combine_r_norm` on a norm-bounded target (Theorem 8).

    ``L_P <= rho sum eps_i``, for a convex loss. That is at most the paper's ``rho k eps``.

    Parameters
    ----------
    source_losses : array, shape (..., k)
        eps_i, the loss of each hypothesis on its own source.
    rho : array, shape (...)
        At least `smallest_rho` at the same r.
    r : array, shape (...)
        The order of the rule and the norm, in [1, inf]. Below 1 the theorem is false, giving NaN.
    max_loss : array, shape (...)
        The result never exceeds it.

    Examples
    --------
    >>> import discjax as dj
    >>> round(float(dj.bounds.r_norm_loss([0.1, 0.3], 0.75, 2)), 4)
    0.3
    """
    del r  # It only decides whether the theorem applies.
    return multiply_by_exp(jnp.sum(source_losses), jnp.log(rho), max_loss)


@vectorize_bound()
def uniform_mixture_divergence(rho: ArrayLike, r: ArrayLike, *, num_sources: int) -> Array:
    """Bound the divergence from a norm-bounded target to the uniform mixture (Lemma 9, corrected).

    ``D_alpha(P || Q_u) <= log(c k rho)`` at every order alpha, with ``c = k^max(0, 1/r - 1)``.

    Parameters
    ----------
    rho : array, shape (...)
        At least `smallest_rho` at the same r.
    r : array, shape (...)
        The order of the norm, in (0, inf]. The lemma calls it r - 1.
    num_sources : int
        k. It is static.

    Examples
    --------
    >>> import discjax as dj
    >>> round(float(dj.bounds.uniform_mixture_divergence(1.0, 2, num_sources=2)), 4)
    0.6931
    """
    source_count = validate_static_int("num_sources", num_sources, minimum=1)
    return jnp.maximum(_compute_log_domination(rho, r, source_count) + math.log(source_count), 0)


@vectorize_bound()
def any_hypothesis_loss(
    source_losses: ArrayLike, rho: ArrayLike, r: ArrayLike, *, max_loss: ArrayLike = jnp.inf
) -> Array:
    """Bound one hypothesis's loss on a norm-bounded target (Theorem 10, corrected and sharpened).

    ``L_P(h) <= c rho sum L_Qi(h)`` with ``c = k^max(0, 1/r - 1)``, for any non-negative loss.

    Parameters
    ----------
    source_losses : array, shape (..., k)
        The loss of the same hypothesis on each source.
    rho, r
        As for `uniform_mixture_divergence`.
    max_loss : array, shape (...)
        The result never exceeds it.

    Examples
    --------
    >>> import discjax as dj
    >>> round(float(dj.bounds.any_hypothesis_loss([0.1, 0.3], 0.25, 0.5)), 4)
    0.2
    """
    log_factor = _compute_log_domination(rho, r, len(source_losses))
    return multiply_by_exp(jnp.sum(source_losses), log_factor, max_loss)


def _compute_max_ratio(
    log_target: RowVector, log_sources: Float[Array, "row source"], r: Scalar
) -> Scalar:
    """Maximize ``P / (sum Q_i^r)^(1/r)`` over the support of P."""
    log_ratios = log_target - compute_log_norm(log_sources, r)
    log_ratios = jnp.where(log_target > -jnp.inf, log_ratios, -jnp.inf)
    return compute_clipped_exp(jnp.max(log_ratios), jnp.full_like(r, jnp.inf))


def _compute_log_domination(rho: Scalar, r: Scalar, source_count: int) -> Scalar:
    """Compute ``log(c rho)``, where ``P <= c rho sum Q_i`` because ``||Q||_r <= c ||Q||_1``."""
    return jnp.log(rho) + jnp.where(r < 1, 1 / r - 1, 0) * math.log(source_count)
