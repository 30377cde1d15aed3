"""Stable log-sum-exp, and arithmetic whose gradients are free of NaN at 0 and infinity.

The exponential mean ``log(sum_i w_i exp(rate v_i)) / rate`` is accurate at every rate from 0 to
infinity. Every Renyi entropy and divergence of order alpha is such a mean, at a rate of alpha - 1.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from discjax.core.linalg import Scalar, Vector

SERIES_RADIUS = 0.25


class WeightedValues(NamedTuple):
    """Weights that sum to 1, and the values to average.

    A value of weight 0 is ignored, but if it is finite, that weight has its one-sided derivative.
    """

    weights: Vector
    log_weights: Vector  # finite even where the weights underflow
    values: Vector  # each finite or +inf


class ControlVariate(NamedTuple):
    """Terms that sum to 0. Subtracting them avoids cancellation in a small mean."""

    terms: Vector
    remainder: Vector  # ``weights * values - terms``, computed accurately


class ExponentialMean(NamedTuple):
    """The mean, and the logarithm in its numerator, which it does not determine at a rate of 0."""

    value: Scalar
    log_total: Scalar


def compute_exponential_mean(
    terms: WeightedValues, rate: Scalar, control: ControlVariate | None = None
) -> ExponentialMean:
    """Compute the exponential mean: the weighted mean at a rate of 0, the maximum at infinity."""
    support_mask = terms.log_weights > -jnp.inf
    is_regular = jnp.isfinite(terms.values)
    values = jnp.where(is_regular, terms.values, 0)
    is_max_limit = rate > 1 / jnp.finfo(rate.dtype).eps
    rate = jnp.where(is_max_limit, 1, rate)
    exponents = rate * values

    # Far from 1 the total is a log-sum-exp. Near 1, ``total - 1`` is summed directly.
    max_log = _find_max_exponent(terms, exponents)
    shift = jnp.where((jnp.abs(max_log) > 30) & (max_log > -jnp.inf), max_log, 0)
    powers = _compute_powers(terms, exponents, shift)
    total = jnp.sum(powers)
    is_near_one = (shift == 0) & (total > 0.5)

    is_small = is_regular & (jnp.abs(exponents) < SERIES_RADIUS)
    linear = terms.weights * values
    series_argument = jnp.where(is_small, exponents, 0)
    higher_order = linear * series_argument * compute_exp_remainder(series_argument)
    if control is None:
        series_sum = jnp.sum(jnp.where(is_small, higher_order + linear, 0))
    else:
        series_sum = jnp.sum(jnp.where(is_small, higher_order + control.remainder, -control.terms))
    direct_sum = jnp.sum(jnp.where(is_small, 0, powers - terms.weights))

    excess = jnp.where(is_near_one, rate * series_sum + direct_sum, 0)
    log_total = jnp.where(is_near_one, _compute_log1p(excess), shift + log_or_minus_infinity(total))
    divisor = jnp.where(total > 0, jnp.where(rate == 0, 1, rate), -1)  # a constant beside log 0
    value = jnp.where(
        is_near_one,
        (series_sum + direct_sum / divisor) * compute_log1p_ratio(excess),
        log_total / divisor,
    )

    maximum = jnp.max(jnp.where(support_mask, terms.values, -jnp.inf))
    return ExponentialMean(
        jnp.where(is_max_limit | ((maximum == jnp.inf) & (rate >= 0)), maximum, value), log_total
    )


def compute_tilted_weights(terms: WeightedValues, rate: Scalar) -> Vector:
    """Compute the gradient of the mean in the values: weights proportional to ``w exp(rate v)``."""
    is_regular = jnp.isfinite(terms.values)
    maximum = jnp.max(
        terms.values, where=is_regular & (terms.log_weights > -jnp.inf), initial=-jnp.inf
    )
    shifted = jnp.where(is_regular, terms.values - lax.stop_gradient(maximum), 0)
    exponents = jnp.minimum(rate, jnp.finfo(rate.dtype).max) * shifted
    powers = _compute_powers(terms, exponents, _find_max_exponent(terms, exponents))
    return powers / jnp.sum(powers)


def _find_max_exponent(terms: WeightedValues, exponents: Array) -> Array:
    is_regular = jnp.isfinite(terms.values) & (terms.log_weights > -jnp.inf)
    return lax.stop_gradient(
        jnp.max(jnp.where(is_regular, terms.log_weights + exponents, -jnp.inf))
    )


def _compute_powers(terms: WeightedValues, exponents: Vector, shift: Scalar) -> Vector:
    """Compute ``weights * exp(exponents - shift)``, keeping the derivative in a weight of 0."""
    support_mask, limit = terms.log_weights > -jnp.inf, math.log(jnp.finfo(shift.dtype).max) / 2
    logs = jnp.where(support_mask, terms.log_weights, 0) + exponents - shift
    logs = jnp.where(jnp.isfinite(terms.values), jnp.minimum(logs, limit), -jnp.inf)
    return jnp.where(support_mask, 1, terms.weights) * jnp.exp(logs)


def compute_exp_remainder(x: Array) -> Array:
    """Compute ``(exp(x) - 1 - x) / x^2`` by its Taylor series, for ``|x| < SERIES_RADIUS``."""
    term_count = 6 if x.dtype == jnp.float32 else 11
    total = jnp.zeros_like(x)
    for power in reversed(range(term_count)):
        total = total * x + 1 / math.factorial(power + 2)
    return total


def compute_log1p_ratio(x: Array) -> Array:
    """Compute ``log(1 + x) / x``, with the limits of its value and gradient at 0."""
    is_small = jnp.abs(x) < jnp.finfo(x.dtype).eps ** 0.25
    series_argument, safe = jnp.where(is_small, x, 0), jnp.where(is_small, 1, x)
    return jnp.where(
        is_small,
        1 - series_argument * (1 / 2 - series_argument * (1 / 3 - series_argument / 4)),
        _compute_log1p(safe) / safe,
    )


def _compute_log1p(x: Array) -> Array:
    """Compute ``log(1 + x)``. XLA's `log1p` has errors of up to 100 ulp near -0.4."""
    return jnp.where(x < -0.25, jnp.log(1 + x), jnp.log1p(x))


def log_or_minus_infinity(x: Array) -> Array:
    """Compute the logarithm, with a gradient of 0 rather than NaN at 0."""
    return jnp.where(x > 0, jnp.log(jnp.where(x > 0, x, 1)), -jnp.inf)


def clamp_negative_rounding(value: Array) -> Array:
    """Replace a negative rounding error with 0, without changing the gradient."""
    return value + lax.stop_gradient(jnp.where(value <= 0, -value, 0))


def compute_safe_product(factor: Array, value: Array) -> Array:
    """Multiply a finite, non-negative `factor` by `value`, with ``0 * inf = 0``."""
    is_finite = jnp.isfinite(value)
    limit = jnp.where(factor == 0, 0, value)
    return jnp.where(is_finite, factor * jnp.where(is_finite, value, 0), limit)


def clip_to_max_loss(max_loss: Array, bound: Callable[[Array], Array]) -> Array:
    """Compute ``min(bound(max_loss), max_loss)``, or `max_loss` itself if it is 0 or infinite."""
    is_regular = (max_loss > 0) & (max_loss < jnp.inf)
    return jnp.where(
        is_regular, jnp.minimum(bound(jnp.where(is_regular, max_loss, 1)), max_loss), max_loss
    )


def multiply_by_exp(loss: Array, log_factor: Array, maximum: Array) -> Array:
    """Compute ``min(loss exp(log_factor), maximum)``.

    An infinite factor gives `maximum` even for a loss of 0: the target can then lie where the
    loss was never measured.
    """
    log_largest = math.log(jnp.finfo(loss.dtype).max)
    log_product = log_or_minus_infinity(loss) + log_factor
    log_maximum = jnp.minimum(log_or_minus_infinity(maximum), log_largest)
    is_clipped = (log_factor == jnp.inf) | (log_product > log_maximum)
    # Multiplying is the more accurate, but the factor alone can overflow.
    is_direct = ~is_clipped & (log_factor < log_largest - 1)
    exponent = jnp.where(is_direct, log_factor, jnp.where(is_clipped, 0, log_product))
    product = jnp.where(is_direct, loss, 1) * jnp.exp(exponent)
    return jnp.where(is_clipped, maximum, jnp.minimum(product, maximum))


def compute_clipped_exp(log_value: Array, maximum: Array) -> Array:
    """Compute ``min(exp(log_value), maximum)``."""
    return multiply_by_exp(jnp.ones_like(log_value), log_value, maximum)


def compute_log_norm(logs: Array, order: Array) -> Array:
    """Compute ``log (sum x^order)^(1 / order)`` over the last axis from ``log x``; order > 0."""
    max_log = jnp.max(logs, axis=-1)
    is_regular = jnp.isfinite(max_log)
    support_mask = is_regular[..., None] & (logs > -jnp.inf)
    shifted = jnp.where(support_mask, logs - max_log[..., None], 0)
    powers = jnp.exp(jnp.where(order == jnp.inf, 0, order) * shifted)
    total = jnp.sum(jnp.where(support_mask, powers, 0), axis=-1)
    return max_log + jnp.log(jnp.where(is_regular, total, 1)) / order
