"""Renyi entropy and divergence of every order: discrete, estimated from samples, and Gaussian.

Each discrete measure has a fast path for well-scaled input, and a stable path for all other input
and for derivatives.

Reference: van Erven and Harremoes, "Renyi divergence and Kullback-Leibler divergence", IEEE
Transactions on Information Theory 60, 2014.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Bool, Float

from discjax.core.blocks import map_blocks, reduce_blocks
from discjax.core.derivatives import attach_gradient, make_singular_term
from discjax.core.devices import jit_with_sharding
from discjax.core.frames import check_same_rows
from discjax.core.linalg import (
    RowVector,
    Scalar,
    SquareMatrix,
    Vector,
    all_finite,
    cholesky,
    compose_from_spectrum,
    eigh,
    floor_to_power_of_two,
    inner,
    invert_triangular,
    is_in_safe_range,
    mask_with_nan,
    matmul,
    select_tree,
    symmetrize,
)
from discjax.core.log_space import (
    SERIES_RADIUS,
    ControlVariate,
    WeightedValues,
    clamp_negative_rounding,
    compute_exp_remainder,
    compute_exponential_mean,
    compute_log1p_ratio,
    compute_tilted_weights,
)
from discjax.core.precision import (
    MAX_RELATIVE_ERROR,
    MIN_ACCURATE_MAGNITUDE,
    can_retry_in_float64,
    check_resolution,
    is_rounded,
    narrow_result,
    preserve_precision,
    verify_in_float64,
)
from discjax.core.status import fill_nan_if_invalid
from discjax.core.validation import (
    ArrayLike,
    cast_array,
    choose_working_dtype,
    to_real_array,
    validate_optional_shape,
    validate_shape,
)
from discjax.multi_source.inputs import DOMINANT_MASS, Distribution, align_labels, to_log_array

type _Values = Float[Array, "..."]
type _Masses = Float[Array, "... row"]  # the leading axes broadcast
type _Orders = Float[Array, "... 1"]  # with as many axes as the masses

# Rounding the masses by eps changes a divergence D by about eps sqrt(D).
_MIN_RESOLVED_DIVERGENCE = 1e-3


class DivergenceEstimate(NamedTuple):
    """A divergence estimated from samples, and the effective sample size of the estimate.

    Attributes
    ----------
    value : array
        The estimate, clipped below at 0. Above order 1 it has a negative bias.
    effective_size : array
        The effective sample size. Below a few dozen, `value` is unreliable.
    """

    value: Array
    effective_size: Array


@preserve_precision
def renyi_entropy(
    p: ArrayLike,
    alpha: ArrayLike,
    *,
    axis: int = -1,
    base: ArrayLike | None = None,
    log_space: bool = False,
) -> Array:
    """Compute ``H_alpha(P) = log(sum P^alpha) / (1 - alpha)``, or its limit at 1 or infinity.

    Parameters
    ----------
    p : array
        Probabilities or counts along `axis`, which need not be normalized.
    alpha : number or array
        The order, in [0, inf]. It may be traced, and broadcasts against the other axes.
    axis : int
    base : number, optional
        The base of the logarithm: 2 gives bits. The default gives nats.
    log_space : bool
        Whether `p` holds natural logarithms.

    Returns
    -------
    array
        The entropies, with `axis` removed. NaN for a negative order, and for masses that are
        negative, not finite or all 0.

    Examples
    --------
    >>> import discjax as dj
    >>> round(float(dj.renyi_entropy([2, 1, 1], 1, base=2)), 5)
    1.5
    """
    return _validate_and_evaluate({"p": p}, alpha, axis, base, log_space)


@preserve_precision
def renyi_divergence(
    p: ArrayLike,
    q: ArrayLike,
    alpha: ArrayLike,
    *,
    axis: int = -1,
    base: ArrayLike | None = None,
    log_space: bool = False,
) -> Array:
    """Compute ``D_alpha(P || Q) = log(sum P^alpha Q^(1 - alpha)) / (alpha - 1)``, or its limit.

    Order 0 gives ``-log Q(P > 0)``, order 1 the Kullback-Leibler divergence, and infinity
    ``log max P / Q``. The result keeps its relative accuracy for nearly equal distributions.

    Parameters
    ----------
    p, q : arrays
        Probabilities or counts along `axis`, which need not be normalized. Other axes broadcast.
        Series and frames are aligned by label, and a missing label has mass 0.
    alpha, axis, base, log_space
        As for `renyi_entropy`.

    Returns
    -------
    array
        The divergences, with `axis` removed. Infinite if P has mass outside the support of Q (below
        order 1, only if the supports are disjoint). NaN as for `renyi_entropy`.

    Examples
    --------
    >>> import discjax as dj
    >>> round(float(dj.renyi_divergence([1, 0], [1, 3], 2, base=2)), 5)
    2.0
    """
    return _validate_and_evaluate({"p": p, "q": q}, alpha, axis, base, log_space)


@preserve_precision
def renyi_divergence_from_samples(
    log_p: ArrayLike,
    log_q: ArrayLike,
    alpha: ArrayLike,
    *,
    sample_weights: ArrayLike | None = None,
    base: ArrayLike | None = None,
) -> DivergenceEstimate:
    """Estimate ``D_alpha(P || Q)`` from both log-densities at samples from P.

    The variance is finite only if ``D_(2 alpha - 1)`` is. At order infinity the estimate is only
    a lower bound.

    Parameters
    ----------
    log_p, log_q : arrays, shape (n,)
        The result depends only on their difference.
    alpha : number
        The order, in [0, inf].
    sample_weights : array, shape (n,), optional
        Samples of weight 0 are ignored.
    base : number, optional
        As for `renyi_entropy`.

    Returns
    -------
    DivergenceEstimate
        NaN if `log_p` is not finite, `log_q` is NaN or +inf, or another argument is out of range.

    Examples
    --------
    >>> import discjax as dj
    >>> estimate = dj.renyi_divergence_from_samples([0.0, 0.0], [-1.0, -3.0], 1)
    >>> float(estimate.value), float(estimate.effective_size)
    (2.0, 2.0)
    """
    check_same_rows(log_p=log_p, log_q=log_q, sample_weights=sample_weights)
    log_p, log_q = to_log_array("log_p", log_p), to_log_array("log_q", log_q)
    _check_vector_shape("log_p", log_p)

    def evaluate_in_dtype(dtype: np.dtype) -> tuple[DivergenceEstimate, Scalar]:
        return _estimate_divergence(
            cast_array(log_p, dtype),
            validate_shape("log_q", log_q, log_p.shape, dtype),
            validate_shape("alpha", alpha, (), dtype),
            validate_optional_shape("sample_weights", sample_weights, log_p.shape, dtype),
            validate_optional_shape("base", base, (), dtype),
        )

    estimate, unclipped = evaluate_in_dtype(choose_working_dtype(log_p, log_q))
    if can_retry_in_float64(estimate) and abs(float(unclipped)) < _MIN_RESOLVED_DIVERGENCE:
        verify_in_float64(estimate.value, lambda dtype: evaluate_in_dtype(dtype)[0].value)
    return narrow_result(estimate)


@preserve_precision
def gaussian_renyi_divergence(
    mean_p: ArrayLike,
    covariance_p: ArrayLike,
    mean_q: ArrayLike,
    covariance_q: ArrayLike,
    alpha: ArrayLike,
    *,
    base: ArrayLike | None = None,
) -> Array:
    """Compute ``D_alpha(P || Q)`` in closed form, for multivariate normal P and Q.

    Reference: Gil, Alajaji and Linder, "Renyi divergence measures for commonly used univariate
    continuous distributions", Information Sciences 249, 2013.

    Parameters
    ----------
    mean_p, mean_q : arrays, shape (d,)
    covariance_p, covariance_q : arrays, shape (d, d)
        Positive definite matrices.
    alpha : number
        The order, in [0, inf].
    base : number, optional
        As for `renyi_entropy`.

    Returns
    -------
    array, shape ()
        Infinite if ``alpha covariance_q + (1 - alpha) covariance_p`` is not positive definite. NaN
        if a mean is not finite, a covariance is not positive definite or `alpha` is negative.

    Examples
    --------
    >>> import discjax as dj
    >>> round(float(dj.gaussian_renyi_divergence([0], [[1]], [3], [[1]], 2)), 4)
    9.0
    """
    arguments = {
        "mean_p": (mean_p, "d"),
        "covariance_p": (covariance_p, "dd"),
        "mean_q": (mean_q, "d"),
        "covariance_q": (covariance_q, "dd"),
    }
    aligned = align_labels(arguments)
    arrays = {name: to_real_array(name, x) for name, x in zip(arguments, aligned, strict=True)}
    _check_vector_shape("mean_p", arrays["mean_p"])
    shapes = {name: arrays["mean_p"].shape * len(axes) for name, (_, axes) in arguments.items()}

    def evaluate_in_dtype(dtype: np.dtype) -> tuple[Scalar, Scalar]:
        return _compute_gaussian_divergence(
            *(validate_shape(name, x, shapes[name], dtype) for name, x in arrays.items()),
            validate_shape("alpha", alpha, (), dtype),
            validate_optional_shape("base", base, (), dtype),
        )

    value, relative_error = evaluate_in_dtype(choose_working_dtype(*arrays.values()))
    if not can_retry_in_float64(value):
        check_resolution("mean_p and mean_q", arrays["mean_p"], arrays["mean_q"])
    elif not float(relative_error) < MAX_RELATIVE_ERROR:
        verify_in_float64(value, lambda dtype: evaluate_in_dtype(dtype)[0])
    return narrow_result(value)


def _check_vector_shape(name: str, array: ArrayLike) -> None:
    if array.ndim != 1 or array.size == 0:
        raise ValueError(f"{name} must be a non-empty vector, but its shape is {array.shape}")


def _convert_to_base(nats: _Values, base: Scalar | None) -> _Values:
    """Convert `nats` to logarithms in `base`; NaN unless it is positive, finite and not 1."""
    if base is None:
        return nats
    return mask_with_nan((base > 0) & (base != 1) & (base < jnp.inf), nats / jnp.log(base))


def _validate_and_evaluate(
    distributions: dict[str, ArrayLike],
    alpha: ArrayLike,
    axis: int,
    base: ArrayLike | None,
    log_space: bool,
) -> Array:
    """Validate the arguments, and compute the entropy of one array or the divergence of two."""
    is_table = any(len(getattr(x, "shape", ())) > 1 for x in distributions.values())
    aligned = align_labels(
        {name: (value, "ij") for name, value in distributions.items()},
        support="i" if is_table and axis in (0, -2) else "j",
        log_space=log_space,
    )
    arrays = list(map(to_log_array if log_space else to_real_array, distributions, aligned))
    ndim = max(array.ndim for array in arrays)
    shapes = " and ".join(
        f"{name} has shape {x.shape}" for name, x in zip(distributions, arrays, strict=True)
    )
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is out of range: {shapes}")
    axis = axis % ndim - ndim
    lengths = {array.shape[axis] if array.ndim >= -axis else 0 for array in arrays}
    if len(lengths) > 1 or 0 in lengths:
        raise ValueError(f"the lengths along axis {axis} must be equal and not 0, but {shapes}")
    alpha = to_real_array("alpha", alpha)
    try:
        np.broadcast_shapes(alpha.shape, *(tuple(np.delete(x.shape, axis)) for x in arrays))
    except ValueError:
        raise ValueError(f"cannot broadcast: alpha has shape {alpha.shape} and {shapes}") from None

    def evaluate_in_dtype(dtype: np.dtype) -> _Values:
        return _evaluate_along_axis(
            [cast_array(array, dtype) for array in arrays],
            cast_array(alpha, dtype),
            validate_optional_shape("base", base, (), dtype),
            axis,
            bool(log_space),
        )

    values = evaluate_in_dtype(choose_working_dtype(*arrays))
    is_verifiable = any(map(is_rounded, arrays)) and can_retry_in_float64(values)
    if is_verifiable and _may_be_inaccurate(np.asarray(values), arrays, axis, log_space):
        verify_in_float64(values, evaluate_in_dtype)
    return narrow_result(values)


def _may_be_inaccurate(
    values: np.ndarray, arrays: list[ArrayLike], axis: int, log_space: bool
) -> bool:
    """Return whether a value is small, but not the exact 0 of a point mass or of equal masses."""
    is_entropy = len(arrays) == 1
    small_mask = values < (MIN_ACCURATE_MAGNITUDE if is_entropy else _MIN_RESOLVED_DIVERGENCE)
    if not small_mask.any():
        return False
    shape = (*values.shape, arrays[0].shape[axis])
    p, *others = (
        np.broadcast_to(np.moveaxis(np.asarray(x), axis, -1), shape)[small_mask] for x in arrays
    )
    if is_entropy:
        return bool(np.any(np.sum(p > (-np.inf if log_space else 0), axis=-1) > 1))
    return not np.array_equal(p, others[0])


@jit_with_sharding(3, 4)
def _evaluate_along_axis(
    arrays: list[_Values], alpha: _Values, base: Scalar | None, axis: int, log_space: bool
) -> _Values:
    """Evaluate the fast path, and fall back to the stable path where its value is not finite."""
    compute_fast: Callable[..., _Values] = _compute_divergence_fast
    compute_stable: Callable[..., Scalar] = _compute_divergence_stable
    if len(arrays) == 1:
        compute_fast, compute_stable = _compute_entropy_fast, _compute_entropy_stable

    def evaluate_fast_path(*operands: _Values) -> _Values:
        *masses, orders = operands
        return compute_fast(orders, *(map(_exponentiate_logs, masses) if log_space else masses))

    @partial(jnp.vectorize, signature="(n)," * len(arrays) + "(one)->()")
    def evaluate_stable_path(*vectors: Float[Array, " _"]) -> Scalar:
        *masses, orders = vectors
        return compute_stable(orders[0], *masses, log_space)

    @custom_vmap
    def evaluate_with_fallback(*operands: _Values) -> _Values:
        values = _map_batch_blocks(evaluate_fast_path, operands)
        is_finite = jnp.isfinite(values)
        return lax.cond(
            jnp.all(is_finite),
            lambda: values,
            lambda: jnp.where(is_finite, values, evaluate_stable_path(*operands)),
        )

    @evaluate_with_fallback.def_vmap
    def evaluate_batch(_: int, is_batched: list[bool], *operands: _Values) -> tuple[_Values, bool]:
        """Treat the mapped axis as a batch axis, since a batched `cond` runs both branches."""
        batched = (x if flag else x[None] for x, flag in zip(operands, is_batched, strict=True))
        return evaluate_with_fallback(*batched), True

    operands = [*(jnp.moveaxis(array, axis, -1) for array in arrays), alpha[..., None]]
    ndim = max(operand.ndim for operand in operands)
    operands = [lax.broadcast_to_rank(operand, ndim) for operand in operands]
    values = evaluate_with_fallback(*lax.stop_gradient(operands))
    return _convert_to_base(attach_gradient(values, evaluate_stable_path(*operands)), base)


def _map_batch_blocks(function: Callable[..., _Values], operands: tuple[_Values, ...]) -> _Values:
    """Apply `function` to blocks of the last batch axis, along which some operands broadcast."""
    batched_indices = [i for i, x in enumerate(operands) if x.ndim > 1 and x.shape[-2] > 1]
    if not batched_indices:
        return function(*operands)

    def apply_to_block(*blocks: _Values) -> _Values:
        blocks_by_index = dict(zip(batched_indices, blocks, strict=True))
        return function(*(blocks_by_index.get(i, x) for i, x in enumerate(operands)))

    return map_blocks(apply_to_block, *(operands[i] for i in batched_indices), axis=-2)


def _exponentiate_logs(logs: _Masses) -> _Masses:
    """Compute masses proportional to ``exp(logs)``, with NaN for those close to underflow."""
    shifted = logs - jnp.max(logs, axis=-1, keepdims=True)
    min_log = jnp.log(jnp.finfo(logs.dtype).tiny) * 0.7
    return mask_with_nan((shifted > min_log) | (logs == -jnp.inf), jnp.exp(shifted))


def _compute_entropy_fast(alpha: _Orders, p: _Masses) -> _Values:
    """Evaluate the definition at order 1 or far from 1. Return NaN where it is inaccurate."""
    total, order = jnp.sum(p, axis=-1, keepdims=True), alpha[..., 0]
    is_supported = is_in_safe_range(total[..., 0]) & jnp.all(p >= 0, axis=-1) & (order >= 0.5)
    tiny = jnp.finfo(p.dtype).tiny

    def sum_terms(compute_term: Callable[[_Masses], _Masses]) -> tuple[_Values, _Values]:
        """Sum the terms except that of a dominant mass. Also return its logarithm, or -inf."""
        # A dominant mass rounds to 1, so its logarithm must come from the sum of the others.
        mass = jnp.where(p > DOMINANT_MASS * total, 0, p / total)
        remainder = jnp.sum(mass, axis=-1)
        term_sum = jnp.sum(compute_term(mass), axis=-1)
        return term_sum, jnp.where(remainder < 0.5, jnp.log1p(-remainder), -jnp.inf)

    def compute_shannon() -> _Values:
        value, log_dominant = sum_terms(lambda mass: mass * jnp.log(jnp.maximum(mass, tiny)))
        value += jnp.where(log_dominant > -jnp.inf, jnp.exp(log_dominant) * log_dominant, 0)
        return jnp.broadcast_to(-value, is_supported.shape)

    def compute_general() -> _Values:
        term_sum, log_dominant = sum_terms(lambda mass: jnp.exp(alpha * jnp.log(mass)))
        power_sum = term_sum + jnp.exp(order * log_dominant)
        excess = term_sum + jnp.expm1(order * log_dominant)
        log_total = jnp.where(power_sum > 0.75, jnp.log1p(excess), jnp.log(power_sum))
        is_accurate = (jnp.abs(order - 1) >= 0.5) & (power_sum > tiny**0.5)
        return mask_with_nan(is_accurate, log_total / (1 - order))

    value = lax.cond(jnp.all(alpha == 1), compute_shannon, compute_general)
    return mask_with_nan(is_supported, clamp_negative_rounding(value))


def _compute_entropy_stable(alpha: Scalar, p: RowVector, log_space: bool) -> Scalar:
    """Compute the entropy of one distribution, accurately at every order."""
    masses = Distribution.from_values(p, log_space).refine_dominant_mass()
    is_low_order = alpha < 0.5
    terms = masses.attach_values(masses.log_mass)
    value = -compute_exponential_mean(terms, jnp.where(is_low_order, 0, alpha - 1)).value

    # At low orders P^(alpha - 1) can overflow, so sum P^alpha relative to its largest term.
    order, max_index = jnp.where(is_low_order, alpha, 0), jnp.argmax(masses.log_mass)
    log_max = masses.log_mass[max_index]
    other_mask = masses.support_mask.at[max_index].set(False)
    powers = jnp.exp(order * jnp.where(other_mask, masses.log_mass - log_max, 0))
    log_total = order * log_max + jnp.log1p(jnp.sum(powers, where=other_mask))
    value = jnp.where(is_low_order, log_total / (1 - order), value)
    if not log_space:
        value += jnp.sum(make_singular_term(p, jnp.where((p == 0) & (alpha <= 1), jnp.inf, 0)))
    return mask_with_nan(masses.is_valid & (alpha >= 0), clamp_negative_rounding(value))


def _compute_divergence_fast(alpha: _Orders, p: _Masses, q: _Masses) -> _Values:
    """Compute divergences in two passes. The value is not finite where it would be inaccurate."""
    p_total, q_total = (jnp.sum(x, axis=-1, keepdims=True) for x in (p, q))
    rate, scale = alpha - 1, _choose_relative_scale(p_total, q_total)

    def sum_terms(compute_terms: Callable[[_Masses, _Masses, _Masses], _Masses]) -> _Values:
        def sum_block(p: _Masses, q: _Masses) -> _Values:
            p_mass, q_mass, excess = _normalize_pair(
                p, q, p_total, q_total, p_total * scale - q_total
            )
            # Exclude masses that are negative or have underflowed.
            is_regular = ((p_mass > 0) | (p == 0)) & ((q_mass > 0) | (q == 0))
            terms = compute_terms(p_mass, q_mass, excess)
            return jnp.sum(mask_with_nan(is_regular, terms), axis=-1)

        return jnp.broadcast_to(reduce_blocks(sum_block, p, q, axis=-1), shape)

    def compute_order_one(p_mass: _Masses, q_mass: _Masses, excess: _Masses) -> _Masses:
        log_ratio = _compute_log_ratio(p_mass, q_mass, excess, p_mass > 0)
        return _compute_relative_entropy_terms(p_mass, log_ratio, excess)

    def compute_order_two(p_mass: _Masses, q_mass: _Masses, excess: _Masses) -> _Masses:
        return jnp.where(excess == 0, 0, excess * (excess / q_mass))

    def compute_general(p_mass: _Masses, q_mass: _Masses, excess: _Masses) -> _Masses:
        log_ratio = _compute_log_ratio(p_mass, q_mass, excess, p_mass > 0)
        exponent = rate * log_ratio
        series = p_mass * log_ratio * exponent * compute_exp_remainder(exponent)
        direct = p_mass * (jnp.exp(exponent) - 1) * (1 / rate) - excess
        is_small = jnp.abs(exponent) < SERIES_RADIUS
        series += _compute_relative_entropy_terms(p_mass, log_ratio, excess)
        return jnp.where(is_small, series, direct)

    # Orders 1 and 2 need no exponential, and order 2 needs no logarithm.
    branch_index = jnp.where(jnp.all(alpha == 1), 0, jnp.where(jnp.all(alpha == 2), 1, 2))
    shape = jnp.broadcast_shapes(alpha.shape[:-1], p.shape[:-1], q.shape[:-1])
    branches = (compute_order_one, compute_order_two, compute_general)
    mean = lax.switch(branch_index, [partial(sum_terms, branch) for branch in branches])

    log1p_argument = rate[..., 0] * mean
    is_in_range = is_in_safe_range(p_total) & is_in_safe_range(q_total)
    is_accurate = (is_in_range & (alpha >= 0.5) & (alpha < 1000))[..., 0] & (log1p_argument > -0.5)
    # The rounding of the totals, and of exponentiated logarithms, would dominate a tiny mean.
    is_accurate &= (mean > 100 * jnp.finfo(mean.dtype).eps) | (mean == 0)
    return mask_with_nan(is_accurate, mean * compute_log1p_ratio(log1p_argument))


def _compute_divergence_stable(
    alpha: Scalar, p: RowVector, q: RowVector, log_space: bool
) -> Scalar:
    """Compute the divergence of one pair of distributions, accurately at every order."""
    singular_term = 0 if log_space else _make_zero_mass_term(alpha, p, q)
    # The sum is the same at (p, q, alpha) and (q, p, 1 - alpha), and accurate for orders over 1/2.
    is_swapped = alpha < 0.5
    p, q = select_tree(is_swapped, (q, p), (p, q))
    first, second = (Distribution.from_values(x, log_space).refine_dominant_mass() for x in (p, q))
    is_shared = first.support_mask & second.support_mask
    log_ratio = jnp.where(is_shared, first.log_mass, 0) - jnp.where(is_shared, second.log_mass, 0)
    if log_space:
        # For nearly equal logarithms, subtracting before normalizing is exact.
        difference = jnp.where(is_shared, p, 0) - jnp.where(is_shared, q, 0)
        is_nearly_equal = jnp.all(
            (first.support_mask == second.support_mask) & (jnp.abs(difference) < SERIES_RADIUS)
        )
        difference = jnp.where(is_nearly_equal, difference, 0)
        difference -= lax.stop_gradient(difference[jnp.argmax(second.mass)])
        difference -= jnp.log1p(inner(second.mass, jnp.expm1(difference)))
        log_ratio = jnp.where(is_nearly_equal & is_shared, difference, log_ratio)
        is_small = is_shared & (jnp.abs(log_ratio) < SERIES_RADIUS)
        argument = jnp.where(is_small, log_ratio, 0)
        series = second.mass * argument * (1 + argument * compute_exp_remainder(argument))
        excess = jnp.where(is_small, series, first.mass - second.mass)
    else:
        p, q = p / floor_to_power_of_two(jnp.max(p)), q / floor_to_power_of_two(jnp.max(q))
        p_total, q_total = jnp.sum(p), jnp.sum(q)
        total_difference = jnp.sum(p * _choose_relative_scale(p_total, q_total) - q)
        p_mass, q_mass, excess = _normalize_pair(p, q, p_total, q_total, total_difference)
        # The logarithm of the quotient is more accurate, but its derivative squares tiny masses.
        log_quotient = _compute_log_ratio(*lax.stop_gradient((p_mass, q_mass, excess)), is_shared)
        limits = jnp.finfo(p_mass.dtype)
        is_normal = jnp.minimum(p_mass, q_mass) > limits.tiny / limits.eps
        log_ratio = attach_gradient(jnp.where(is_normal, log_quotient, log_ratio), log_ratio)

    control = ControlVariate(excess, _compute_relative_entropy_terms(first.mass, log_ratio, excess))
    terms = first.attach_values(jnp.where(is_shared, log_ratio, jnp.inf))
    mean = compute_exponential_mean(terms, jnp.where(is_swapped, -alpha, alpha - 1), control)
    value = jnp.where(is_swapped, mean.log_total / jnp.where(is_swapped, alpha - 1, 1), mean.value)
    is_valid = first.is_valid & second.is_valid & (alpha >= 0)
    return mask_with_nan(is_valid, clamp_negative_rounding(value) + singular_term)


def _make_zero_mass_term(alpha: Scalar, p: RowVector, q: RowVector) -> Scalar:
    """Make a 0 that has the divergence's infinite one-sided derivatives at masses of 0."""
    p_gradient = jnp.where(
        q > 0, jnp.where(alpha <= 1, -jnp.inf, 0), jnp.where(alpha >= 1, jnp.inf, 0)
    )
    q_gradient = jnp.where((q == 0) & (p > 0) & (alpha > 0) & (alpha < 1), -jnp.inf, 0)
    p_terms = make_singular_term(p, jnp.where(p == 0, p_gradient, 0))
    return jnp.sum(p_terms + make_singular_term(q, q_gradient))


def _choose_relative_scale(p_total: _Values, q_total: _Values) -> _Values:
    """Choose the power of two that brings `p_total` close to `q_total`."""
    return floor_to_power_of_two(1.5 * q_total / p_total)


def _normalize_pair(
    p: _Masses, q: _Masses, p_total: _Values, q_total: _Values, total_difference: _Values
) -> tuple[_Masses, _Masses, _Masses]:
    """Compute P, Q and the excess P - Q, given the sum `total_difference` of ``p * scale - q``.

    The subtraction precedes the normalization, so it is exact for nearly equal masses.
    """
    scale = _choose_relative_scale(p_total, q_total)
    q_mass = q * (1 / q_total)
    excess = ((p * scale - q) - total_difference * q_mass) * (1 / (p_total * scale))
    return p * (1 / p_total), q_mass, excess


def _compute_log_ratio(
    p_mass: _Masses, q_mass: _Masses, excess: _Masses, mask: Bool[Array, "... row"]
) -> _Masses:
    """Compute ``log(P / Q)`` to full relative accuracy with one logarithm; 0 outside `mask`."""
    is_close = jnp.abs(excess) < q_mass / 2
    quotient = jnp.where(is_close, excess, p_mass) / q_mass
    ratio = jnp.where(is_close, 1 + quotient, quotient)
    rounding_correction = jnp.where(is_close, (quotient - (ratio - 1)) * (2 - ratio), 0)
    return jnp.where(mask, jnp.log(ratio) + rounding_correction, 0)


def _compute_relative_entropy_terms(
    p_mass: _Masses, log_ratio: _Masses, excess: _Masses
) -> _Masses:
    """Compute ``P log(P / Q) - (P - Q)``, which is never negative."""
    is_small = (jnp.abs(log_ratio) < SERIES_RADIUS) & (p_mass > 0)
    argument = jnp.where(is_small, log_ratio, 0)
    series = p_mass * argument**2 * compute_exp_remainder(-argument)
    return jnp.where(is_small, series, p_mass * log_ratio - excess)


@jit_with_sharding()
def _estimate_divergence(
    log_p: RowVector,
    log_q: RowVector,
    alpha: Scalar,
    weights: RowVector | None,
    base: Scalar | None,
) -> tuple[DivergenceEstimate, Scalar]:
    """Compute the estimate, and also its value in nats before the clipping at 0."""
    rows = Distribution.from_sample_weights(weights, log_p)
    is_valid_row = (jnp.isfinite(log_p) & (log_q < jnp.inf)) | ~rows.support_mask
    is_valid = rows.is_valid & jnp.all(is_valid_row) & (alpha >= 0)
    rate, masses = alpha - 1, None if weights is None else rows.mass

    def make_terms(masses: RowVector | None, log_ratios: RowVector) -> WeightedValues:
        return Distribution.from_sample_weights(masses, log_ratios).attach_values(log_ratios)

    def reduce_block(log_p: RowVector, log_q: RowVector, masses: RowVector | None) -> Vector:
        """Reduce a block to one equivalent sample: its total mass and its exponential mean."""
        mass = len(log_p) if masses is None else jnp.sum(masses)
        mean = compute_exponential_mean(make_terms(masses, log_p - log_q), rate).value
        return jnp.stack([jnp.full_like(mean, mass), mean])

    def merge_blocks(*blocks: Vector) -> Vector:
        masses, means = jnp.stack(blocks, axis=1)
        return reduce_block(means, jnp.zeros_like(means), masses)

    blockwise = reduce_blocks(reduce_block, log_p, log_q, masses, axis=0, combine=merge_blocks)
    value = attach_gradient(lax.stop_gradient(blockwise), reduce_block(log_p, log_q, masses))[1]
    tilt = compute_tilted_weights(make_terms(masses, log_p - log_q), rate)
    effective_size = jnp.where(value == jnp.inf, 0, 1 / inner(tilt, tilt))
    clipped = _convert_to_base(jnp.where(value < 0, 0, value), base)
    return fill_nan_if_invalid(is_valid, DivergenceEstimate(clipped, effective_size)), value


@jit_with_sharding()
def _compute_gaussian_divergence(
    mean_p: Vector,
    covariance_p: SquareMatrix,
    mean_q: Vector,
    covariance_q: SquareMatrix,
    alpha: Scalar,
    base: Scalar | None,
) -> tuple[Scalar, Scalar]:
    """Compute the divergence, and an estimate of its relative rounding error."""
    # In coordinates where Q is standard normal, P has mean `shift` and covariance I - `difference`.
    factor_p, factor_q = cholesky(symmetrize(covariance_p)), cholesky(symmetrize(covariance_q))
    shift = solve_triangular(factor_q, mean_p - mean_q, lower=True)
    difference = solve_triangular(factor_q, symmetrize(covariance_q - covariance_p), lower=True)
    difference = symmetrize(solve_triangular(factor_q, difference.T, lower=True))
    log_determinant = 2 * jnp.sum(jnp.log(jnp.diagonal(factor_p) / jnp.diagonal(factor_q)))
    is_valid = all_finite(shift) & all_finite(difference)
    is_valid = is_valid & jnp.isfinite(log_determinant) & (alpha >= 0)

    is_infinite_order = alpha == jnp.inf
    rate = jnp.where(is_infinite_order, 0, alpha - 1)
    eigenvalues, eigenvectors = eigh(lax.stop_gradient(difference))
    eps, spectral_norm = jnp.finfo(eigenvalues.dtype).eps, jnp.max(jnp.abs(eigenvalues))
    # At order infinity, `shift` must be orthogonal to the null space of `difference`.
    tolerance = 8 * len(eigenvalues) * eps
    is_null = jnp.abs(eigenvalues) <= tolerance * spectral_norm
    is_shifted = jnp.abs(matmul(shift, eigenvectors)) > tolerance * jnp.linalg.norm(shift)
    is_bounded = jnp.where(is_null, ~is_shifted, eigenvalues > 0)
    is_finite = (alpha == 0) | jnp.all(
        jnp.where(is_infinite_order, is_bounded, rate * eigenvalues > -1)
    )

    identity = jnp.eye(len(eigenvalues), dtype=eigenvalues.dtype)
    nonsingular = difference + compose_from_spectrum(is_null.astype(identity.dtype), eigenvectors)
    interpolated = jnp.where(is_infinite_order, nonsingular, identity + rate * difference)
    factor = cholesky(jnp.where(is_finite, interpolated, identity))
    mahalanobis = inner(shift, cho_solve((factor, True), shift))
    mean_term = jnp.where(is_infinite_order, 1, alpha) * mahalanobis
    is_small_rate = jnp.abs(rate) * spectral_norm < eps ** (1 / 6)
    direct = 2 * jnp.sum(jnp.log(jnp.diagonal(factor))) / jnp.where(is_small_rate, 1, rate)
    series = _sum_log_determinant_series(difference, jnp.where(is_small_rate, rate, 0))
    interpolated_term = jnp.where(is_small_rate, series, direct)
    covariance_term = -log_determinant - jnp.where(is_infinite_order, 0, interpolated_term)
    # For similar covariances those two log-determinants cancel.
    is_similar = jnp.maximum(1, jnp.abs(rate)) * spectral_norm < SERIES_RADIUS
    series = jnp.where(
        is_infinite_order,
        -jnp.sum(jnp.log1p(-eigenvalues)),
        alpha * _sum_covariance_series(eigenvalues, rate),
    )
    accurate_term = jnp.where(is_similar, series, covariance_term)
    value = (mean_term + attach_gradient(accurate_term, covariance_term)) / 2
    value = attach_gradient(jnp.where(alpha == 0, 0, clamp_negative_rounding(value)), value)
    value = jnp.where(is_finite, value, jnp.inf)

    # Rounding is amplified by collinearity, by means that are large relative to the standard
    # deviations, by a value near 0, and by an order near that at which the integral diverges.
    amplification = (
        _compute_whitened_norm(factor_p, jnp.diagonal(covariance_p))
        + _compute_whitened_norm(factor_q, jnp.diagonal(covariance_q))
        + jnp.sqrt(_compute_whitened_norm(factor_q, mean_p**2 + mean_q**2))
    ) * (1 + lax.rsqrt(value))
    margin = jnp.min(jnp.abs(jnp.where(is_infinite_order, eigenvalues, 1 + rate * eigenvalues)))
    error = lax.stop_gradient(eps * amplification / jnp.minimum(margin, jnp.minimum(alpha, 1)))
    return fill_nan_if_invalid(is_valid, (_convert_to_base(value, base), error))


def _compute_whitened_norm(factor: SquareMatrix, squares: Vector) -> Scalar:
    """Compute the largest squared norm of a column of ``inverse(factor) diag(sqrt(squares))``."""
    return jnp.max(jnp.sum(invert_triangular(factor) ** 2, axis=0) * squares)


def _sum_covariance_series(eigenvalues: Vector, rate: Scalar) -> Scalar:
    """Sum ``(-log(1 - v) - log(1 + rate v) / rate) / (1 + rate)`` over small eigenvalues v."""
    term = total = jnp.zeros_like(eigenvalues)
    for degree in range(2, 14 if eigenvalues.dtype == jnp.float32 else 28):
        term = eigenvalues**degree - rate * eigenvalues * term
        total += term / degree
    return jnp.sum(total)


def _sum_log_determinant_series(matrix: SquareMatrix, rate: Scalar) -> Scalar:
    """Compute ``log det(I + rate matrix) / rate``, for a small ``rate matrix``."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    total = identity / 6
    for power in range(5, 0, -1):
        total = identity / power - matmul(rate * matrix, total)
    return inner(matrix, total)
