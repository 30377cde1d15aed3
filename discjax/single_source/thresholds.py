"""The discrepancy of the 0-1 loss over threshold classifiers, computed exactly by sorting.

Two thresholds disagree on an interval or on its complement, so the discrepancy is the largest
difference between the masses that the two samples give to an interval.

Reference: Mansour, Mohri and Rostamizadeh, "Domain adaptation: learning bounds and algorithms",
2009.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Real

from discjax.core.derivatives import attach_gradient, forbid_derivative
from discjax.core.devices import is_concrete, jit_with_sharding
from discjax.core.frames import check_same_rows
from discjax.core.linalg import (
    BoolScalar,
    Indices,
    RowMask,
    RowVector,
    Scalar,
    divide_or_zero,
    inner,
    mask_with_nan,
)
from discjax.core.precision import is_rounded, preserve_precision
from discjax.core.rows import are_valid_weights, normalize_weights
from discjax.core.status import (
    Checks,
    Conditions,
    compute_final_status,
    fill_nan_if_invalid,
    raise_or_warn_on_status,
)
from discjax.core.validation import (
    ArrayLike,
    choose_working_dtype,
    to_real_array,
    validate_float_arrays,
    validate_optional_shape,
)
from discjax.single_source.data import make_sample_checks

type _SortKeys = Real[Array, " row"]  # floats or integers, of which only the order matters


class ThresholdResult(NamedTuple):
    """The weights that minimize the threshold discrepancy.

    Attributes
    ----------
    weights : array, shape (m,)
        Non-negative, with a sum of 1.
    value : array
        The discrepancy, computed from `weights`.
    lower_bound : array
        The largest target mass strictly between neighboring source points, the two tails counting
        as one interval. No weights have a smaller value, and `value` equals it up to rounding.
    initial_value : array
        The discrepancy at `source_weights`.
    effective_size : array
        ``1 / sum(weights^2)``.
    status, converged, num_steps : arrays
        As for every solver. Valid input always converges, in 0 steps.
    """

    weights: Array
    value: Array
    lower_bound: Array
    initial_value: Array
    effective_size: Array
    status: Array
    converged: Array
    num_steps: Array

    @property
    def gap(self) -> Array:
        """``value - lower_bound``."""
        return self.value - self.lower_bound


@preserve_precision
def threshold_discrepancy(
    source: ArrayLike,
    target: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    target_weights: ArrayLike | None = None,
) -> Array:
    """Compute the discrepancy of the 0-1 loss over threshold classifiers: Kuiper's statistic.

    It is the largest difference between the samples' masses on an interval, and is the papers'
    disc itself, with no factor to apply. Only the order of the points matters.

    Parameters
    ----------
    source : array, shape (m,) or (m, 1)
    target : array, shape (n,) or (n, 1)
        They are compared exactly as given, including 64-bit integers.
    weights, target_weights : arrays, shapes (m,) and (n,), optional
        Normalized here; uniform by default. Points of weight 0 are ignored.

    Returns
    -------
    array, shape ()
        In [0, 1]. NaN if a point or a weight is not finite, a weight is negative, or all weights
        of a sample are 0.

    Examples
    --------
    >>> import discjax as dj
    >>> float(dj.threshold_discrepancy([0, 3], [0, 1, 2, 3]))
    0.5
    """
    samples = _validate_scalar_samples(source, target, weights, target_weights, "weights")
    return _compute_checked_statistic(*samples)


@preserve_precision
def minimize_threshold_discrepancy(
    source: ArrayLike,
    target: ArrayLike,
    *,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
) -> ThresholdResult:
    """Find the source weights that minimize `threshold_discrepancy`, exactly, by sorting.

    Each source point takes the target's mass from itself up to the next source point. The last
    also takes the mass below the first.

    Parameters
    ----------
    source, target, target_weights
        As for `threshold_discrepancy`.
    source_weights : array, shape (m,), optional
        A zero removes a point. Tied points share their mass in proportion to these.

    Returns
    -------
    ThresholdResult

    Raises
    ------
    ValueError
        On the values for which `threshold_discrepancy` is NaN. Under `jit` or `vmap` they give
        ``INVALID_INPUT`` and NaN instead.

    Notes
    -----
    The weights jump when a finite, untied point of source weight 0 is added. With such a point,
    their derivative in `source_weights` raises in reverse mode and is infinite in forward mode.

    Examples
    --------
    >>> import discjax as dj
    >>> result = dj.minimize_threshold_discrepancy([0, 1, 5], [0, 0, 1, 2])
    >>> result.weights.tolist(), float(result.value)
    ([0.5, 0.5, 0.0], 0.25)
    """
    result, checks = _minimize_statistic(
        *_validate_scalar_samples(source, target, source_weights, target_weights, "source_weights")
    )
    raise_or_warn_on_status("minimize_threshold_discrepancy", result, checks)
    return result


class _ScalarSample(NamedTuple):
    """Points on the real line and their masses, which need not sum to 1."""

    points: _SortKeys
    masses: RowVector
    is_finite: RowMask | None = None  # of each point, if `points` holds only their ranks

    @property
    def finite_mask(self) -> RowMask:
        return jnp.isfinite(self.points) if self.is_finite is None else self.is_finite

    def make_checks(self, name: str) -> Conditions:
        is_finite = jnp.all(jnp.where(self.masses > 0, self.finite_mask, True))
        has_valid_weights = are_valid_weights(self.masses)
        return make_sample_checks(name, self.masses.dtype, has_valid_weights, is_finite)


def _validate_scalar_samples(
    source: ArrayLike,
    target: ArrayLike,
    weights: ArrayLike | None,
    target_weights: ArrayLike | None,
    weights_name: str,
) -> tuple[_ScalarSample, _ScalarSample]:
    check_same_rows(source=source, **{weights_name: weights})
    check_same_rows(target=target, target_weights=target_weights)
    source, target = _validate_points("source", source), _validate_points("target", target)
    dtype = choose_working_dtype(source, target)
    source_keys, target_keys = _make_sort_keys(source, target)

    def make_sample(
        points: ArrayLike, keys: ArrayLike, name: str, weights: ArrayLike | None
    ) -> _ScalarSample:
        masses = validate_optional_shape(name, weights, (len(keys),), dtype)
        masses = jnp.ones_like(keys, dtype) if masses is None else masses
        is_ranked = keys.dtype.kind == "i" and points.dtype.kind not in "biu"
        is_finite: ArrayLike = np.isfinite(np.asarray(points)) if is_ranked else None
        return _ScalarSample(keys, masses, is_finite)

    return (
        make_sample(source, source_keys, weights_name, weights),
        make_sample(target, target_keys, "target_weights", target_weights),
    )


def _validate_points(name: str, value: ArrayLike) -> ArrayLike:
    points = to_real_array(name, value)
    if points.size == 0 or points.shape not in [(points.size,), (points.size, 1)]:
        raise ValueError(f"{name} must have a non-empty shape (n,) or (n, 1), not {points.shape}")
    return points.reshape(-1)


def _make_sort_keys(source: ArrayLike, target: ArrayLike) -> list[ArrayLike]:
    """Convert `source` and `target` to one dtype that JAX supports, keeping their joint order."""
    samples = [source, target]
    if not any(is_rounded(x) or x.dtype.kind in "iu" for x in samples):
        return validate_float_arrays(source=source, target=target)
    if not is_concrete(samples):
        is_exact = source.dtype == target.dtype and not any(map(is_rounded, samples))
        return samples if is_exact else validate_float_arrays(source=source, target=target)
    # NumPy would promote a 64-bit integer beside another dtype to float64, which rounds it.
    points = np.concatenate(samples, dtype=None if source.dtype == target.dtype else np.longdouble)
    ranks = np.unique(points, return_inverse=True)[1].astype(np.int32)
    return [ranks[: len(source)], ranks[len(source) :]]


def _check_values(source: _ScalarSample, target: _ScalarSample) -> Checks:
    return Checks.from_conditions(source.make_checks("source") | target.make_checks("target"))


@jit_with_sharding()
def _compute_checked_statistic(source: _ScalarSample, target: _ScalarSample) -> Scalar:
    is_valid = _check_values(source, target).is_valid
    return mask_with_nan(is_valid, _compute_kuiper_statistic(source, target))


def _compute_kuiper_statistic(source: _ScalarSample, target: _ScalarSample) -> Scalar:
    """Compute the range of the difference between the two distribution functions."""
    points = jnp.concatenate([source.points, target.points])
    masses = jnp.concatenate([-normalize_weights(source.masses), normalize_weights(target.masses)])
    order = jnp.argsort(points)
    return _compute_range(masses[order], points[order], order >= len(source.points))


def _accumulate_masses(signed_masses: RowVector, points: _SortKeys) -> RowVector:
    """Sum the masses before each sorted point, or give 0 at a tie, which no threshold separates."""
    return jnp.pad(jnp.where(points[:-1] != points[1:], jnp.cumsum(signed_masses)[:-1], 0), (1, 0))


@jax.custom_jvp
def _compute_range(signed_masses: RowVector, points: _SortKeys, target_mask: RowMask) -> Scalar:
    sums = _accumulate_masses(signed_masses, points)
    return jnp.minimum(jnp.max(sums) - jnp.min(sums), 1)


@_compute_range.defjvp
def _differentiate_range(
    primals: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]
) -> tuple[Scalar, Scalar]:
    """Sum the tangents over the cyclic interval in which the target most exceeds the source.

    At either end it includes the target's points of mass 0 and excludes the source's, as it would
    at any positive mass. That gives each of them its one-sided derivative.
    """
    signed_masses, points, target_mask = primals
    sums = _accumulate_masses(signed_masses, points)
    counts = jnp.pad(jnp.cumsum(signed_masses != 0), (1, 0))
    below, ranks = (counts[jnp.searchsorted(points, points, side=x)] for x in ("left", "right"))
    start, end = counts[jnp.argmin(sums)], counts[jnp.argmax(sums)]
    positions, length = (ranks - start) % counts[-1], (end - start) % counts[-1]
    is_at_end = (below == ranks) & ((positions == 0) | (positions == length))
    interval_mask = jnp.where(is_at_end, target_mask, (positions > 0) & (positions <= length))
    return _compute_range(*primals), jnp.sum(tangents[0], where=interval_mask)


@jit_with_sharding()
def _minimize_statistic(
    source: _ScalarSample, target: _ScalarSample
) -> tuple[ThresholdResult, Checks]:
    checks = _check_values(source, target)
    weights, lower_bound, has_jump = _compute_optimal_weights(source, target)
    message = (
        "minimize_threshold_discrepancy has no derivative in source_weights if one is 0, because "
        "the weights jump when that point is added: use jax.lax.stop_gradient, or pad with NaN"
    )
    # Adding 0 makes the error depend on the values.
    jump = forbid_derivative(jnp.zeros_like(weights), source.masses, message)
    weights += jnp.where(has_jump, jump, 0)
    lower_bound += jnp.where(has_jump, jump[0], 0)
    value = _compute_kuiper_statistic(_ScalarSample(source.points, weights), target)
    result = ThresholdResult(
        weights=weights,
        value=attach_gradient(value, lower_bound),
        lower_bound=lower_bound,
        initial_value=_compute_kuiper_statistic(source, target),
        effective_size=1 / inner(weights, weights),
        status=compute_final_status(checks.is_valid, checks.is_valid, jnp.bool_(False)),
        converged=checks.is_valid,
        num_steps=jnp.int32(0),
    )
    return fill_nan_if_invalid(checks.is_valid, result), checks


def _compute_optimal_weights(
    source: _ScalarSample, target: _ScalarSample
) -> tuple[RowVector, Scalar, BoolScalar]:
    """Compute the optimal weights, and the largest target mass strictly between source points.

    Also return whether a finite source point of mass 0 would split such an interval.
    """
    row_mask, dtype = source.masses > 0, source.points.dtype
    maximum = dtype.type(jnp.iinfo(dtype).max if jnp.issubdtype(dtype, jnp.integer) else np.inf)
    knots = jnp.sort(jnp.where(row_mask, source.points, maximum))
    last_index = jnp.sum(row_mask) - 1

    def find_knot_indices(points: _SortKeys) -> Indices:
        """Find the last knot at or below each point, cyclically."""
        indices = jnp.searchsorted(knots, points, side="right").astype(last_index.dtype) - 1
        return jnp.where(indices < 0, last_index, jnp.minimum(indices, last_index))

    def sum_by_knot(masses: RowVector, indices: Indices) -> RowVector:
        return jax.ops.segment_sum(masses, indices, num_segments=len(knots))

    source_knots, target_knots = find_knot_indices(source.points), find_knot_indices(target.points)
    is_knot = source.points == knots[source_knots]
    source_masses = jnp.where(is_knot, _divide_by_maximum(source.masses), 0)
    target_masses = _divide_by_maximum(target.masses)
    knot_masses = sum_by_knot(target_masses, target_knots)
    weights = knot_masses[source_knots]
    weights *= divide_or_zero(source_masses, sum_by_knot(source_masses, source_knots)[source_knots])
    is_between = target.points != knots[target_knots]
    interval_masses = sum_by_knot(jnp.where(is_between, target_masses, 0), target_knots)
    max_mass = jnp.max(interval_masses)
    # For the derivative: if all intervals are empty, any of them can become the largest.
    max_mass = jnp.where(max_mass > 0, max_mass, jnp.sum(interval_masses))
    has_jump = jnp.any(~is_knot & source.finite_mask)
    return normalize_weights(weights), max_mass / jnp.sum(knot_masses), has_jump


def _divide_by_maximum(masses: RowVector) -> RowVector:
    """Scale the largest mass to 1. Equal masses then have exact sums, however many there are."""
    masses = normalize_weights(masses)
    return masses / lax.stop_gradient(jnp.max(masses))
