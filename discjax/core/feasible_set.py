"""The probability simplex and the optional constraints on weights.

This is the only module that tests which constraints are present. It supplies projections and
support functions to the gradient methods, slacks and barrier terms to the interior-point method,
and Lagrangian terms to the derivatives.

Throughout, z holds the weights, u the reference weights, and ``w = z / u`` their ratios.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from discjax.core.devices import iterate_at_most, iterate_while, jit_with_sharding
from discjax.core.linalg import (
    BoolScalar,
    Indices,
    IntScalar,
    RowMask,
    RowVector,
    Scalar,
    Vector,
    add_scaled,
    all_finite,
    divide_or_zero,
    inner,
    mask_with_nan,
    select_tree,
)
from discjax.core.optimize import RootEvaluation, compute_max_step, find_root, snap_to_zero
from discjax.core.precision import is_rounded, preserve_precision
from discjax.core.rows import normalize_weights
from discjax.core.status import Conditions
from discjax.core.validation import (
    ArrayLike,
    cast_array,
    choose_working_dtype,
    to_real_array,
    validate_optional_shape,
)

_JOINT_PASS_COUNT = 5
_MAX_PASS_COUNT = 1000
_MAX_UNCHECKED_RESIDUAL = 3e-3
# Barrier weights, relative to 1 for the objective's cone. Giving every row the weight of one
# eigenvalue, as is usual, takes up to four times as many steps.
_BOUNDS_BARRIER_WEIGHT = 0.25
_CHI_SQUARED_BARRIER_WEIGHT = 0.3


@preserve_precision
def project_simplex(v: ArrayLike) -> Array:
    """Compute the nearest non-negative vector that sums to 1, along the last axis.

    Parameters
    ----------
    v : array, shape (..., m)

    Returns
    -------
    array, shape (..., m)
        NaN for each vector that contains NaN or infinity.

    Examples
    --------
    >>> import discjax as dj
    >>> dj.project_simplex([1.0, 0.5, -1.0]).tolist()
    [0.75, 0.25, 0.0]
    """
    v = to_real_array("v", v)
    if v.ndim == 0 or v.shape[-1] == 0:
        raise ValueError(f"v must have a non-empty last axis, but its shape is {v.shape}")
    dtype = choose_working_dtype(v)
    if is_rounded(v):  # only the differences from the largest entry matter
        with np.errstate(invalid="ignore", over="ignore"):
            v = np.subtract(v, v.max(axis=-1, keepdims=True), dtype=np.float64)
    return _project_vectors(cast_array(v, dtype, allow_underflow=True))


@jit_with_sharding()
def _project_vectors(vectors: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
    return jnp.vectorize(_project_vector, signature="(m)->(m)")(vectors)


def _project_vector(vector: Vector) -> Vector:
    # Entries 1 below the largest get no weight, so clipping them only prevents overflow.
    values = jnp.maximum(vector - lax.stop_gradient(jnp.max(vector)), -2)
    threshold = _find_simplex_threshold(lax.stop_gradient(values), jnp.full((), -1, vector.dtype))
    # One more Newton step gives the threshold its derivative.
    support = values > threshold
    excess = jnp.sum(values - threshold, where=support) - 1
    threshold += excess / jnp.sum(support, dtype=vector.dtype)
    return mask_with_nan(
        all_finite(vector), jnp.where(support & (values >= threshold), values - threshold, 0)
    )


def project_l1_ball(vector: Vector) -> Vector:
    """Compute the nearest vector whose absolute values sum to at most 1."""
    magnitudes = jnp.abs(vector)
    threshold = _find_simplex_threshold(magnitudes, jnp.zeros_like(magnitudes[0]))
    return jnp.sign(vector) * jnp.maximum(magnitudes - jnp.maximum(threshold, 0), 0)


def _find_simplex_threshold(values: Vector, initial_threshold: Scalar) -> Scalar:
    """Find the threshold at which ``maximum(values - threshold, 0)`` sums to 1, without sorting.

    The sum is piecewise linear in the threshold, so Newton's method ends exactly, in a few passes.
    Reference: Cominetti, Mascarenhas and Silva, "A Newton's method for the continuous quadratic
    knapsack problem", 2014.
    """

    def evaluate_excess(threshold: Scalar, _: None) -> RootEvaluation[None]:
        excess = jnp.sum(jnp.maximum(values - threshold, 0)) - 1
        support_size = jnp.sum(values >= threshold, dtype=values.dtype)
        return RootEvaluation(snap_to_zero(excess), threshold + excess / support_size, None)

    maximum = jnp.max(values)
    return find_root(evaluate_excess, (maximum - 2, maximum), initial_threshold, None)[0]


class WeightConstraints(NamedTuple):
    """The constraints of a call, by their public keywords. An absent constraint is None."""

    min_effective_fraction: Scalar | None
    max_weight_ratio: Scalar | None

    @classmethod
    def from_arguments(cls, dtype: np.dtype, **arguments: ArrayLike | None) -> "WeightConstraints":
        """Check the shapes of the caller's keyword arguments, and convert them to `dtype`."""
        return cls(*(validate_optional_shape(x, arguments[x], (), dtype) for x in cls._fields))

    def make_checks(self) -> Conditions:
        """Check the values. Each key is the error message of its check."""
        fraction, checks = self.min_effective_fraction, {}
        if fraction is not None:
            checks["min_effective_fraction must be in (0, 1]"] = (fraction > 0) & (fraction <= 1)
        if self.max_weight_ratio is not None:
            checks["max_weight_ratio must be at least 1"] = self.max_weight_ratio >= 1
        return checks

    def make_feasible_set(self, reference: RowVector) -> "FeasibleSet":
        """Build the feasible set around the normalized `reference` weights."""
        fraction, max_ratio = self
        inactive_limit = _compute_inactive_limit(reference)
        if max_ratio is not None:  # clipping permits an infinite max_weight_ratio
            max_ratio = jnp.minimum(max_ratio, inactive_limit)
        if fraction is None:
            return FeasibleSet(reference, None, max_ratio)
        # The divergence is at most max_ratio - 1, and a far larger limit would cause cancellation.
        limit = inactive_limit if max_ratio is None else 2 * (max_ratio - 1)
        return FeasibleSet(reference, jnp.minimum((1 - fraction) / fraction, limit), max_ratio)


def _compute_inactive_limit(reference: RowVector) -> Scalar:
    """Compute a number above every ratio and every chi-squared divergence on the simplex."""
    return 2 / jnp.min(reference, where=reference > 0, initial=1)


class Multipliers(NamedTuple):
    """The Lagrange multipliers of the constraints that couple the rows."""

    sum: Scalar  # of ``sum(z) = 1``
    chi_squared: Scalar  # of ``(chi_squared(z) - max_chi_squared) / 2 <= 0``

    @classmethod
    def from_sum(cls, sum_multiplier: Scalar, curvature: Scalar | float = jnp.inf) -> "Multipliers":
        """Make multipliers with this `curvature`. As a warm start, infinity means unknown."""
        return cls(sum_multiplier, jnp.full_like(sum_multiplier, curvature))

    @property
    def curvature(self) -> Scalar:
        """The curvature that the constraints add to the Lagrangian, in each ratio."""
        return self.chi_squared


class ConstraintValues(NamedTuple):
    """A slack, dual variable or barrier weight for each inequality. An absent one is None.

    The interior-point method reads z from the slack `lower`, so a positive lower bound needs a
    field of its own.
    """

    lower: RowVector  # of ``z >= 0``
    upper: RowVector | None  # of ``z <= upper_bounds``
    chi_squared: Scalar | None


class InequalityMultipliers(NamedTuple):
    """The Lagrange multipliers of the optional constraints at an optimum, or their tangents."""

    chi_squared: Scalar
    upper_bounds: RowVector

    def make_warm_start(self) -> Multipliers:
        """Make a warm start for scores whose weighted mean is 0."""
        return Multipliers(jnp.zeros_like(self.chi_squared), self.chi_squared)


class ConstraintTerms(NamedTuple):
    """The optional constraints' terms in the optimality conditions, or their tangents."""

    chi_squared_excess: Scalar  # over its limit
    max_weight_ratio: Scalar


class FeasibleSet(NamedTuple):
    """Weights on the simplex with ``chi_squared(z) <= max_chi_squared``, ``w <= max_weight_ratio``.

    Rows whose `reference` is 0 are masked. The chi-squared divergence is ``sum((z - u)^2 / u)``,
    which equals ``sum(z^2 / u) - 1`` and avoids its cancellation.
    """

    reference: RowVector
    max_chi_squared: Scalar | None = None
    max_weight_ratio: Scalar | None = None

    @property
    def row_mask(self) -> RowMask:
        """The rows that may have positive weight."""
        return self.reference > 0

    @property
    def is_simplex(self) -> bool:
        """Whether there is no optional constraint. It selects code that skips their terms."""
        return self.max_chi_squared is None and self.max_weight_ratio is None

    @property
    def is_polyhedral(self) -> bool:
        """Whether every constraint is linear."""
        return self.max_chi_squared is None

    @property
    def upper_bounds(self) -> RowVector | None:
        """The maximum weight of each row."""
        ratio = self.max_weight_ratio
        return None if ratio is None else jnp.minimum(ratio * self.reference, 2)

    def compute_relative_deviation(self, weights: RowVector) -> RowVector:
        """Compute ``z / u - 1``, which is half the gradient of the chi-squared divergence."""
        return divide_or_zero(weights - self.reference, self.reference)

    def compute_chi_squared(self, weights: RowVector) -> Scalar:
        """Compute the chi-squared divergence of `weights` from the reference."""
        return inner(weights - self.reference, self.compute_relative_deviation(weights))

    def compute_max_score(self, scores: RowVector) -> Scalar:
        """Compute the maximum of `scores` over the unmasked rows."""
        return jnp.max(scores, where=self.row_mask, initial=-jnp.inf)

    def restore_feasibility(self, weights: RowVector) -> RowVector:
        """Normalize `weights`, then shrink them toward the reference until the constraints hold."""
        weights = jnp.where(self.row_mask, jnp.clip(weights, 0, self.upper_bounds), 0)
        weights = weights / jnp.sum(weights)
        if self.is_simplex:
            return weights
        # Shrinking returns weight to outliers, so violations by a rounding error are accepted.
        factor, rounding = jnp.ones((), weights.dtype), 24 * jnp.finfo(weights.dtype).eps
        if self.max_chi_squared is not None:
            chi_squared, limit = self.compute_chi_squared(weights), self.max_chi_squared
            is_violated = chi_squared > limit + rounding * _compute_rounding_scale(limit)
            factor = jnp.where(is_violated, jnp.sqrt(limit / chi_squared), factor)
        if self.max_weight_ratio is not None:
            deviation = jnp.max(self.compute_relative_deviation(weights))
            limit = self.max_weight_ratio - 1
            is_violated = deviation > limit + jnp.minimum(rounding * self.max_weight_ratio, limit)
            factor = jnp.where(is_violated, jnp.minimum(factor, limit / deviation), factor)
        return factor * weights + (1 - factor) * self.reference

    def make_initial_weights(self, init: RowVector) -> RowVector:
        """Make the caller's `init` feasible, whatever its scale and its masked entries."""
        return self.restore_feasibility(normalize_weights(jnp.where(self.row_mask, init, 0)))

    def limit_effective_size(self, min_size: float, is_active: BoolScalar) -> "FeasibleSet":
        """Constrain a simplex to about `min_size` rows, or inactively unless `is_active`."""
        row_count = jnp.sum(self.row_mask, dtype=self.reference.dtype)
        limit = jnp.where(is_active, row_count / min_size, _compute_inactive_limit(self.reference))
        return self._replace(max_chi_squared=limit)

    # Projections and support functions, for the gradient methods and the certificate.

    def project_gradient_step(
        self,
        origin: RowVector,
        scores: RowVector,
        curvatures: RowVector,
        warm_start: Multipliers,
        max_pass_count: int | None = None,
    ) -> tuple[RowVector, Multipliers]:
        """Maximize ``scores'z - sum(curvatures (z - origin)^2) / 2`` over the set.

        With `max_pass_count` no loop depends on the data, and the result is inexact: slightly,
        since the last Newton step is not checked, or more if `warm_start` is poor.
        """
        bracket = self._bracket_multipliers(scores + curvatures * (origin - self.reference))
        final_residual = 0 if max_pass_count is None else _MAX_UNCHECKED_RESIDUAL
        step = _ProximalStep(self, origin, scores, curvatures, bracket, final_residual)
        start = jax.tree.map(jnp.clip, warm_start, *bracket)
        state = _MultiplierSearchState(start, *bracket, jnp.int32(0), jnp.bool_(False))
        loop = iterate_while if max_pass_count is None else partial(iterate_at_most, max_pass_count)
        multipliers = loop(lambda state: ~state.is_done, step.refine_multipliers, state).multipliers
        return step.compute_weights(multipliers)[0], multipliers

    def _bracket_multipliers(self, thresholds: RowVector) -> tuple[Multipliers, Multipliers]:
        """Bracket both multipliers, given the sum multiplier at which each row has weight u."""
        minimum = jnp.min(thresholds, where=self.row_mask, initial=jnp.inf)
        maximum = self.compute_max_score(thresholds)
        zero, limits = jnp.zeros_like(minimum), jnp.finfo(minimum.dtype)
        if self.max_chi_squared is None:
            return Multipliers(minimum, zero), Multipliers(maximum, zero)
        negligible = zero + limits.eps**3
        sufficient = (maximum - minimum) / jnp.sqrt(self.max_chi_squared + limits.eps**2)
        sufficient = jnp.clip(sufficient, negligible, limits.max**0.6)
        return Multipliers(minimum, negligible), Multipliers(maximum, sufficient)

    def compute_multipliers(self, scores: RowVector) -> Multipliers:
        """Compute the multipliers at the feasible weights that maximize ``scores'z``."""
        max_score = self.compute_max_score(scores)
        if self.is_simplex:
            return Multipliers.from_sum(max_score, 0)
        scores = scores - max_score
        # On a polyhedron the maximizer needs a negligible curvature to be unique.
        negligible = float(jnp.finfo(scores.dtype).eps) ** 3
        curvatures = divide_or_zero(negligible if self.is_polyhedral else 0.0, self.reference)
        warm_start = Multipliers.from_sum(inner(self.reference, scores))
        _, multipliers = self.project_gradient_step(self.reference, scores, curvatures, warm_start)
        return multipliers._replace(sum=multipliers.sum + max_score)

    def estimate_curvature(self, multipliers: Multipliers, score_deviation: Scalar) -> Scalar:
        """Return ``multipliers.curvature``, or an estimate while it is an infinite warm start."""
        if self.max_chi_squared is None:
            return multipliers.curvature
        estimate = score_deviation * lax.rsqrt(self.max_chi_squared + 1e-9)
        return jnp.where(multipliers.curvature == jnp.inf, estimate, multipliers.curvature)

    def evaluate_support_function(
        self, scores: RowVector, multipliers: Multipliers | None = None
    ) -> Scalar:
        """Compute the maximum of ``scores'z``. Inexact `multipliers` give an upper bound on it."""
        offset, curvature = self.compute_multipliers(scores) if multipliers is None else multipliers
        reduced_costs = jnp.where(self.row_mask, scores - offset, 0)
        if self.max_chi_squared is None:
            upper = self.upper_bounds
            return offset if upper is None else offset + inner(upper, jnp.maximum(reduced_costs, 0))
        max_deviation = None if self.max_weight_ratio is None else self.max_weight_ratio - 1
        deviations = jnp.clip(reduced_costs / curvature, -1, max_deviation)
        terms = reduced_costs * (1 + deviations) - curvature * deviations**2 / 2
        return offset + curvature * self.max_chi_squared / 2 + inner(self.reference, terms)

    def bound_support_function(self, scores: RowVector) -> Scalar:
        """Bound the support function by Cauchy-Schwarz, exactly if only u is feasible."""
        bound, ratio = self.compute_max_score(scores), self.max_weight_ratio
        # The chi-squared divergence is at most max_weight_ratio - 1.
        limits = [self.max_chi_squared, None if ratio is None else ratio - 1]
        mean = inner(self.reference, scores)
        variance = inner(self.reference, (scores - mean) ** 2)
        for limit in limits:
            if limit is not None:
                bound = jnp.fmin(bound, mean + jnp.sqrt(limit * variance))
        return bound

    def find_free_rows(self, weights: RowVector) -> RowMask:
        """Find the rows whose inexact `weights` are strictly between their bounds."""
        upper = self.upper_bounds
        return (weights > 0) & (weights < (1 if upper is None else 0.999 * upper))

    # Subproblems on some of the rows, for the working sets.

    def freeze_other_rows(
        self, indices: Indices, frozen_weights: RowVector
    ) -> tuple["FeasibleSet", Scalar]:
        """Return the set on `indices` once the others have `frozen_weights`, and the mass left."""
        mass = 1 - jnp.sum(frozen_weights)
        reference_mass = jnp.sum(self.reference[indices])
        max_chi_squared = max_weight_ratio = None
        if self.max_chi_squared is not None:
            frozen_term = inner(frozen_weights, divide_or_zero(frozen_weights, self.reference))
            budget = 1 + self.max_chi_squared - frozen_term
            max_chi_squared = budget * reference_mass / mass**2 - 1
        if self.max_weight_ratio is not None:
            max_weight_ratio = self.max_weight_ratio * reference_mass / mass
        reference = self.reference[indices] / reference_mass
        return FeasibleSet(reference, max_chi_squared, max_weight_ratio), mass

    def lift_multipliers(self, local: Multipliers, indices: Indices, mass: Scalar) -> Multipliers:
        """Map the multipliers of a set from `freeze_other_rows` back to this set's reference."""
        ratio = jnp.sum(self.reference[indices]) / mass
        return Multipliers(local.sum - local.chi_squared * (1 - ratio), local.chi_squared * ratio)

    def compute_reduced_costs(
        self, weights: RowVector, scores: RowVector, multipliers: Multipliers
    ) -> RowVector:
        """Compute the derivative of the Lagrangian in each weight."""
        deviations = self.compute_relative_deviation(weights)
        return scores - multipliers.sum - multipliers.chi_squared * deviations

    def compute_max_decrease(self, weights: RowVector) -> RowVector:
        """Compute the distance of each weight from its lower bound, which is 0."""
        return weights

    def compute_max_increase(self, weights: RowVector, default: RowVector) -> RowVector:
        """Compute the distance of each weight from its upper bound, or `default` if it has none."""
        upper = self.upper_bounds
        return default if upper is None else upper - weights

    # Slacks and barrier terms, for the interior-point method. The slack of ``z >= 0`` is z.

    def is_strictly_interior(self, weights: RowVector) -> BoolScalar:
        """Test whether `weights` keep over half of the reference's slack in each constraint."""
        is_interior = jnp.bool_(True)
        if self.max_chi_squared is not None:
            is_interior &= self.compute_chi_squared(weights) < 0.5 * self.max_chi_squared
        if self.max_weight_ratio is not None:
            deviation = jnp.max(self.compute_relative_deviation(weights))
            is_interior &= deviation < 0.5 * (self.max_weight_ratio - 1)
        return is_interior

    def compute_slacks(self, weights: RowVector) -> ConstraintValues:
        """Compute the slack of each inequality. Masked rows get a slack of 1."""
        upper, limit = self.upper_bounds, self.max_chi_squared
        return ConstraintValues(
            jnp.where(self.row_mask, weights, 1),
            None if upper is None else jnp.where(self.row_mask, upper - weights, 1),
            None if limit is None else limit - self.compute_chi_squared(weights),
        )

    def compute_barrier_weights(self, cone_degree: int) -> tuple[ConstraintValues, float]:
        """Compute each inequality's barrier weight, and the total with the objective's cone."""
        ones = self.row_mask.astype(self.reference.dtype)
        by_row = _BOUNDS_BARRIER_WEIGHT * cone_degree * ones / jnp.sum(ones)
        weights, total = ConstraintValues(by_row, None, None), 1 + _BOUNDS_BARRIER_WEIGHT
        if self.max_weight_ratio is not None:
            weights, total = weights._replace(upper=by_row), total + _BOUNDS_BARRIER_WEIGHT
        if self.max_chi_squared is not None:
            weight = jnp.asarray(_CHI_SQUARED_BARRIER_WEIGHT * cone_degree, ones.dtype)
            weights = weights._replace(chi_squared=weight)
            total += _CHI_SQUARED_BARRIER_WEIGHT
        return weights, cone_degree * total

    def compute_barrier_hessian(
        self, slack: ConstraintValues, dual: ConstraintValues
    ) -> tuple[RowVector, RowVector | None]:
        """Compute the barrier's Hessian as a diagonal, and a vector whose outer product adds."""
        diagonal, normal = jnp.where(self.row_mask, dual.lower / slack.lower, 1), None
        if dual.upper is not None and slack.upper is not None:
            diagonal += dual.upper / slack.upper
        if dual.chi_squared is not None and slack.chi_squared is not None:
            factor = 2 * jnp.sqrt(dual.chi_squared / slack.chi_squared)
            normal = factor * self.compute_relative_deviation(slack.lower)
            diagonal += divide_or_zero(2 * dual.chi_squared, self.reference)
        return diagonal, normal

    def add_dual_gradient(
        self,
        gradient: RowVector,
        slack: ConstraintValues,
        dual: ConstraintValues,
        new_dual: ConstraintValues,
        direction: RowVector,
    ) -> RowVector:
        """Add the constraints' gradient at `new_dual`, linearized along the weights' direction."""
        gradient += new_dual.lower
        if new_dual.upper is not None:
            gradient -= new_dual.upper
        if new_dual.chi_squared is not None and dual.chi_squared is not None:
            gradient -= 2 * new_dual.chi_squared * self.compute_relative_deviation(slack.lower)
            gradient -= 2 * dual.chi_squared * divide_or_zero(direction, self.reference)
        return gradient

    def compute_slack_direction(
        self, slack: ConstraintValues, direction: RowVector
    ) -> ConstraintValues:
        """Compute the derivative of the slacks along a `direction` of the weights."""
        deviations = self.compute_relative_deviation(slack.lower)
        return ConstraintValues(
            direction,
            None if slack.upper is None else -direction,
            None if slack.chi_squared is None else -2 * inner(deviations, direction),
        )

    def compute_max_slack_step(
        self, slack: ConstraintValues, direction: ConstraintValues
    ) -> Scalar:
        """Compute the longest step of `move_slacks` that keeps every slack non-negative."""
        length = compute_max_step(slack, direction)
        if slack.chi_squared is None or direction.chi_squared is None:
            return length
        quadratic = self._compute_quadratic_term(direction.lower)
        root = jnp.sqrt(direction.chi_squared**2 + 4 * quadratic * slack.chi_squared)
        return jnp.fmin(length, 2 * slack.chi_squared / (root - direction.chi_squared))

    def move_slacks(
        self, slack: ConstraintValues, length: Scalar, direction: ConstraintValues
    ) -> ConstraintValues:
        """Compute the exact slacks after a step of this `length`."""
        slack = add_scaled(slack, length, direction)
        if slack.chi_squared is None:
            return slack
        quadratic = self._compute_quadratic_term(direction.lower)
        return slack._replace(chi_squared=slack.chi_squared - length**2 * quadratic)

    def _compute_quadratic_term(self, direction: RowVector) -> Scalar:
        """Compute the coefficient of the squared step length in the chi-squared divergence."""
        return inner(direction, divide_or_zero(direction, self.reference))

    # Lagrangian terms, for the derivatives of an optimum.

    def recover_multipliers(
        self, weights: RowVector, scores: RowVector
    ) -> tuple[RowVector, InequalityMultipliers]:
        """Compute the ratios, of masked rows too, and the multipliers at optimal `weights`."""
        offset, curvature = self.compute_multipliers(scores)
        reduced_costs = scores - offset
        masked_ratios = self.clip_masked_ratios(1 + reduced_costs / curvature)
        ratios = 1 + self.compute_relative_deviation(weights)
        ratios = jnp.where(self.row_mask, ratios, masked_ratios)
        by_row = jnp.zeros_like(ratios)
        if self.max_weight_ratio is not None:
            by_row = jnp.maximum(reduced_costs - curvature * (self.max_weight_ratio - 1), 0)
        return ratios, InequalityMultipliers(curvature, by_row)

    def add_lagrangian_terms(
        self, total: Scalar, ratios: RowVector, multipliers: InequalityMultipliers
    ) -> Scalar:
        """Add the terms of the Lagrangian that depend on the reference or on the limits."""
        if self.max_chi_squared is not None:
            chi_squared = inner(self.reference, ratios**2 - 1)
            total -= multipliers.chi_squared * (chi_squared + self.max_chi_squared) / 2
        if self.max_weight_ratio is not None:
            total -= self.max_weight_ratio * inner(self.reference, multipliers.upper_bounds)
        return total

    def compute_constraint_terms(
        self, ratios: RowVector, active_set: "ActiveSet"
    ) -> tuple[RowVector, ConstraintTerms]:
        """Compute the weights and the constraint terms as functions of this set's fields."""
        excess = max_ratio = jnp.zeros_like(active_set.curvature)
        if self.max_weight_ratio is not None:
            max_ratio = self.max_weight_ratio
            ratios = jnp.where(active_set.upper_mask, max_ratio, ratios)
        if self.max_chi_squared is not None:
            excess = inner(self.reference, (ratios - 1) ** 2) - self.max_chi_squared
        return self.reference * ratios, ConstraintTerms(excess, max_ratio)

    def classify_ratios(self, ratios: RowVector) -> tuple[RowMask, RowMask]:
        """Find the ratios at their upper bound, and those strictly between their bounds."""
        margin = jnp.finfo(ratios.dtype).eps ** (2 / 3)
        max_ratio = jnp.inf if self.max_weight_ratio is None else self.max_weight_ratio
        upper_mask = ratios >= (1 - margin) * max_ratio
        return upper_mask, (ratios > margin) & ~upper_mask

    def clip_masked_ratios(self, ratios: RowVector) -> RowVector:
        """Clip the ratios of masked rows. An unbounded ratio has no derivative, and becomes 0."""
        ratios = jnp.clip(ratios, 0, self.max_weight_ratio)
        return jnp.where(ratios < jnp.finfo(ratios.dtype).eps ** -0.5, ratios, 0)


class ActiveSet(NamedTuple):
    """The active constraints at an optimum, and the derivative of the weights that they imply."""

    upper_mask: RowMask  # the rows at their upper bound
    free_mask: RowMask  # the rows strictly between their bounds
    free_reference: RowVector  # u on the free rows, and 0 on the others
    curvature: Scalar  # k, the regularized chi-squared multiplier
    mean_deviation: Scalar  # of ``w - 1`` over the free rows
    deviations: RowVector  # ``w - 1`` minus that mean; 0 if the chi-squared constraint is inactive

    @classmethod
    def from_ratios(
        cls, feasible_set: FeasibleSet, ratios: RowVector, curvature: Scalar, is_curved: BoolScalar
    ) -> "ActiveSet":
        """Classify the rows. `is_curved` says whether a nonlinear constraint is active."""
        upper_mask, free_mask = feasible_set.classify_ratios(ratios)
        reference = jnp.where(free_mask, feasible_set.reference, 0)
        mean = divide_or_zero(inner(reference, ratios - 1), jnp.sum(reference))
        deviations = jnp.where(is_curved, ratios - 1 - mean, 0)
        return cls(upper_mask, free_mask, reference, curvature, mean, deviations)

    @property
    def is_curved(self) -> BoolScalar:
        """Whether a nonlinear constraint is active."""
        return jnp.any(self.deviations != 0)

    def gather_free_rows(self, size: int) -> tuple["ActiveSet", Indices, IntScalar]:
        """Return the unmasked free rows padded to `size`, their indices, and their count."""
        (indices,) = jnp.nonzero(self.free_reference, size=size)
        free_count = jnp.sum(self.free_reference > 0, dtype=jnp.int32)
        mask = jnp.arange(size, dtype=jnp.int32) < free_count
        gathered = self._replace(
            upper_mask=jnp.zeros_like(mask),
            free_mask=mask,
            free_reference=jnp.where(mask, self.free_reference[indices], 0),
            deviations=jnp.where(mask, self.deviations[indices], 0),
        )
        return gathered, indices, free_count

    def compute_multiplier_tangents(
        self, scores: RowVector, mass: Scalar | float = 0.0, terms: ConstraintTerms | None = None
    ) -> tuple[RowVector, Multipliers]:
        """Compute the tangents of the reduced costs and multipliers that keep z feasible.

        The arguments are the tangents of the scores, of ``sum(z)`` and of the constraint terms.
        """
        reference, curvature = self.free_reference, self.curvature
        weighted = reference * self.deviations
        offset = divide_or_zero(inner(reference, scores) + curvature * mass, jnp.sum(reference))
        excess = 0.0 if terms is None else terms.chi_squared_excess
        excess = inner(weighted, scores) + curvature * (excess / 2 - self.mean_deviation * mass)
        tangents = Multipliers(offset, divide_or_zero(excess, inner(weighted, self.deviations)))
        return scores - tangents.sum - tangents.chi_squared * self.deviations, tangents

    def compute_weight_tangent(
        self, scores: RowVector, mass: Scalar | float = 0.0, terms: ConstraintTerms | None = None
    ) -> RowVector:
        """Compute the tangent of z, for the arguments of `compute_multiplier_tangents`."""
        reduced_costs, _ = self.compute_multiplier_tangents(scores, mass, terms)
        return self.free_reference * reduced_costs / self.curvature

    def compute_ratio_tangents(
        self,
        scores: RowVector,
        mass: Scalar,
        terms: ConstraintTerms,
        multipliers: InequalityMultipliers,
        is_zero: BoolScalar,
    ) -> tuple[RowVector, InequalityMultipliers]:
        """Compute the tangents of w and of `multipliers`. `is_zero` marks an optimum of 0."""
        reduced_costs, tangents = self.compute_multiplier_tangents(scores, mass, terms)
        ratios = jnp.where(self.free_mask, reduced_costs / self.curvature, 0)
        by_row = reduced_costs - multipliers.chi_squared * terms.max_weight_ratio
        by_row = jnp.where(self.upper_mask & ~is_zero, by_row, 0)
        ratios = jnp.where(self.upper_mask, terms.max_weight_ratio, ratios)
        return ratios, InequalityMultipliers(tangents.chi_squared, by_row)


class _MultiplierSearchState(NamedTuple):
    multipliers: Multipliers
    lower: Multipliers  # the bracket of `sum` is valid only at the current `chi_squared`
    upper: Multipliers
    pass_count: IntScalar
    is_done: BoolScalar


class _ProximalStep(NamedTuple):
    """The two equations for the multipliers of `project_gradient_step`, solved in one loop."""

    feasible_set: FeasibleSet
    origin: RowVector
    scores: RowVector
    curvatures: RowVector
    bracket: tuple[Multipliers, Multipliers]
    final_residual: float  # a Newton step from below this relative residual is the last

    def compute_weights(self, multipliers: Multipliers) -> tuple[RowVector, RowVector]:
        """Maximize the Lagrangian. Also return minus the derivative in ``multipliers.sum``."""
        feasible_set, reference = self.feasible_set, self.feasible_set.reference
        rates = divide_or_zero(reference, self.curvatures * reference + multipliers.chi_squared)
        reduced_costs = feasible_set.compute_reduced_costs(self.origin, self.scores, multipliers)
        unclipped = self.origin + rates * reduced_costs
        weights = jnp.clip(unclipped, 0, feasible_set.upper_bounds)
        return weights, jnp.where(weights == unclipped, rates, 0)

    def refine_multipliers(self, state: _MultiplierSearchState) -> _MultiplierSearchState:
        """Pass over the rows, then take a Newton step that is exact unless a row reaches a bound.

        The first passes update both multipliers. Later ones solve for `sum` before they update
        `chi_squared`, and bisect if a step leaves the bracket, which guarantees convergence.
        """
        offset, curvature = state.multipliers
        reference, limit = self.feasible_set.reference, self.feasible_set.max_chi_squared
        weights, rates = self.compute_weights(state.multipliers)
        terms = [weights, rates]
        if limit is not None:
            deviations = self.feasible_set.compute_relative_deviation(weights)
            terms.append(jnp.where(rates > 0, reference, 0))
            terms += [rates * deviations, rates * deviations**2, reference * deviations**2]
        mass, rate, *sums = jnp.sum(jnp.stack(terms), axis=1)

        residual = snap_to_zero(mass - 1)
        lower = state.lower._replace(sum=jnp.where(residual > 0, offset, state.lower.sum))
        upper = state.upper._replace(sum=jnp.where(residual < 0, offset, state.upper.sum))
        newton_offset = offset + residual / rate
        is_inside = (lower.sum < newton_offset) & (newton_offset < upper.sum)
        next_offset = jnp.where(is_inside, newton_offset, lower.sum / 2 + upper.sum / 2)
        eps = jnp.finfo(mass.dtype).eps
        updates_offset = jnp.abs(residual) > jnp.where(newton_offset == offset, eps**0.5, 0)
        updates_offset &= (lower.sum < next_offset) & (next_offset < upper.sum)
        is_final = is_inside & (jnp.abs(residual) < self.final_residual)
        offset_state = _MultiplierSearchState(
            Multipliers(jnp.where(updates_offset, next_offset, offset), curvature),
            lower,
            upper,
            state.pass_count + 1,
            ~updates_offset | is_final | (state.pass_count >= _MAX_PASS_COUNT),
        )
        if limit is None:
            return offset_state

        free_mass, first_moment, second_moment, chi_squared = sums
        mean_deviation = divide_or_zero(first_moment, rate)
        total_curvature = divide_or_zero(free_mass, rate)
        chi_squared += residual * (divide_or_zero(residual, free_mass) - 2 * mean_deviation)
        excess = snap_to_zero(chi_squared - limit, _compute_rounding_scale(limit))
        # This part of the divergence decreases as the inverse square of the total curvature.
        reducible = total_curvature * jnp.maximum(second_moment - mean_deviation * first_moment, 0)
        growth = jnp.where(reducible > excess, jnp.sqrt(reducible / (reducible - excess)), jnp.inf)

        is_joint = state.pass_count < _JOINT_PASS_COUNT
        is_exact = ~updates_offset & ~is_joint
        minimum = jnp.where(is_exact & (excess > 0), curvature, lower.chi_squared)
        maximum = jnp.where(is_exact & (excess < 0), curvature, upper.chi_squared)
        growth = jnp.where(is_joint, jnp.minimum(growth, 4), growth)
        proposed = jnp.clip(curvature + total_curvature * (growth - 1), minimum, maximum)
        initial_lower, initial_upper = self.bracket
        is_new = (proposed > minimum) | (proposed == initial_lower.chi_squared)
        is_new &= proposed < maximum
        is_accepted = (is_joint | is_new | (proposed == curvature)) & (rate > 0)
        proposed = jnp.where(is_accepted, proposed, jnp.sqrt(minimum) * jnp.sqrt(maximum))
        updates_curvature = is_exact | (is_joint & (is_inside | ~updates_offset))
        updates_curvature &= jnp.abs(excess) > 0
        # Below this curvature no representable offset could divide weight among tied rows.
        resolution = 2 * eps * jnp.abs(offset)
        proposed = jnp.maximum(proposed, 2 * resolution)
        updates_curvature &= jnp.abs(proposed - curvature) > 2 * eps * curvature + resolution
        updates_curvature &= state.pass_count < _MAX_PASS_COUNT
        next_offset = offset_state.multipliers.sum - mean_deviation * (proposed - curvature)
        curvature_state = _MultiplierSearchState(
            Multipliers(jnp.clip(next_offset, initial_lower.sum, initial_upper.sum), proposed),
            Multipliers(initial_lower.sum, minimum),
            Multipliers(initial_upper.sum, maximum),
            offset_state.pass_count,
            is_final & (jnp.abs(excess) < self.final_residual * limit),
        )
        return select_tree(updates_curvature, curvature_state, offset_state)


def _compute_rounding_scale(chi_squared: Scalar) -> Scalar:
    """Compute the rounding error of a chi-squared divergence, in machine epsilons."""
    return chi_squared + jnp.sqrt(chi_squared)
