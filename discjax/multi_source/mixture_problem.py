"""The convex problem of both mixture fits: its construction, certificate and derivatives.

With the mixture Q of the sources Q_i, the tilt is the distribution over the rows in proportion to
``mass (P / Q)^(alpha - 1)``. The objective's negative gradient is the mean of ``Q_i / Q`` under it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from discjax.core.blocks import map_blocks, reduce_blocks
from discjax.core.derivatives import LinearSolver, attach_implicit_derivatives, make_singular_term
from discjax.core.linalg import (
    BoolScalar,
    Indices,
    RowMask,
    RowVector,
    Scalar,
    all_finite,
    cholesky,
    divide_or_zero,
    inner,
    mask_with_nan,
    matmul,
    matvec,
    outer,
    select_tree,
)
from discjax.core.log_space import (
    WeightedValues,
    compute_exponential_mean,
    compute_tilted_weights,
    log_or_minus_infinity,
)
from discjax.core.optimize import compute_rounding_damping
from discjax.core.status import Conditions
from discjax.multi_source.inputs import (
    INVALID_SAMPLE_WEIGHTS_MESSAGE,
    Distribution,
    RowsBySources,
    SolverOptions,
    SourceMask,
    SourceMatrix,
    SourcesByRows,
    SourceVector,
    are_valid_logs,
)

MAX_SMOOTH_RATE = 100  # from this rate on, the tilt comes from the interior-point method's duals
MISSING_TARGET_MESSAGE = (
    "alpha must be 1 when the target's density is unknown, since no other order is consistent. "
    "Pass log_target, the target's log-density at each sample (dj.cross_fit_log_sources estimates "
    "it if the target is given as one more domain), or use alpha=1, whose value is a cross-entropy"
)


class MixturePoint(NamedTuple):
    """Mixture weights, and the results of one pass over the rows at those weights."""

    weights: SourceVector
    negative_gradient: SourceVector
    value: Scalar | None = None
    effective_size: Scalar | None = None


class TiltedSums(NamedTuple):
    """Sums over some rows under the unnormalized tilt, divided by ``exp(log_scale)``."""

    log_scale: Scalar
    total: Scalar
    squared_total: Scalar  # the sum of the squared tilt, divided by ``exp(2 log_scale)``
    moment: SourceVector | SourceMatrix

    @classmethod
    def from_block(
        cls, terms: WeightedValues, rate: Scalar, compute_moment: Callable[[RowVector], Array]
    ) -> "TiltedSums":
        """Sum over one block of rows. `compute_moment` takes the block's unnormalized tilt."""

        def compute_tilt() -> tuple[RowVector, Scalar]:
            logs = terms.log_weights + rate * terms.values
            log_scale = jnp.max(logs, initial=jnp.finfo(logs.dtype).min)
            return jnp.exp(logs - log_scale), log_scale

        # Order 1 needs no exponentials.
        tilt, log_scale = lax.cond(
            rate == 0, lambda: (terms.weights, jnp.zeros_like(rate)), compute_tilt
        )
        moment = compute_moment(tilt)
        return cls(log_scale, jnp.sum(tilt), inner(tilt, tilt), moment)

    def merge_sums(self, other: "TiltedSums") -> "TiltedSums":
        """Add the sums of two disjoint sets of rows."""
        log_scale = jnp.maximum(self.log_scale, other.log_scale)
        left, right = jnp.exp(self.log_scale - log_scale), jnp.exp(other.log_scale - log_scale)
        return TiltedSums(
            log_scale,
            left * self.total + right * other.total,
            left**2 * self.squared_total + right**2 * other.squared_total,
            left * self.moment + right * other.moment,
        )


class MixtureProblem(NamedTuple):
    """Minimize the exponential mean of ``offsets - log(weights @ densities)`` over the simplex."""

    densities: SourcesByRows  # scaled to about 1 in each row; 0 for a removed source
    offsets: RowVector  # the target's log-density, in the scale of its row
    mass: RowVector  # the weight of each row in the mean
    log_mass: RowVector
    rate: Scalar  # alpha - 1
    source_mask: SourceMask

    @property
    def uniform_weights(self) -> SourceVector:
        """Equal weights on the unmasked sources."""
        ones = self.source_mask.astype(self.rate.dtype)
        return ones / jnp.sum(ones)

    def compute_mixture_density(self, weights: SourceVector) -> RowVector:
        """Compute the mixture's density in each row."""
        return map_blocks(lambda block: matvec(block.T, weights), self.densities, axis=-1)

    def compute_log_ratios(self, mixture: RowVector) -> RowVector:
        """Compute the log-ratio of the target's density to the density `mixture`."""
        return self.offsets - jnp.log(mixture)

    def compute_value(self, mixture: RowVector) -> Scalar:
        """Compute the objective at the density `mixture`."""
        return compute_exponential_mean(self._make_terms(mixture), self.rate).value

    def compute_tilt(self, mixture: RowVector) -> RowVector:
        """Compute the weight of each row in the objective's gradient."""
        return compute_tilted_weights(self._make_terms(mixture), self.rate)

    def resolve_tilt(self, mixture: RowVector, tilt: RowVector) -> RowVector:
        """Return `tilt`, or compute the exact tilt if `tilt` is all zeros."""
        return lax.cond(jnp.any(tilt > 0), lambda: tilt, lambda: self.compute_tilt(mixture))

    def sum_densities(self, row_weights: RowVector) -> SourceVector:
        """Compute ``densities @ row_weights``. With ``tilt / mixture`` it is minus the gradient."""
        return reduce_blocks(matvec, self.densities, row_weights, axis=-1)

    def evaluate_point(self, weights: SourceVector) -> MixturePoint:
        """Compute the negative gradient, in one pass."""
        return MixturePoint(weights, self._compute_tilted_moment(weights, _sum_ratios))

    def compute_hessian(self, point: MixturePoint) -> SourceMatrix:
        """Compute the Hessian, in one pass."""
        second_moment = self._compute_tilted_moment(point.weights, _sum_ratio_products)
        return _assemble_hessian(second_moment, point.negative_gradient, self.rate)

    def compute_dual_gap(self, mixture: RowVector, tilt: RowVector) -> Scalar:
        """Bound the suboptimality of `mixture` with any distribution `tilt`, above order 1.

        At high orders rounding dominates the exact tilt, and at infinity it does not exist. Another
        tilt adds its relative entropy to the gap, by the Donsker-Varadhan formula.
        """
        terms = self._make_terms(mixture)
        row_mask = tilt > 0
        entropy = jnp.sum(tilt * (log_or_minus_infinity(tilt) - self.log_mass), where=row_mask)
        slacks = compute_exponential_mean(terms, self.rate).value - terms.values
        tilt_gap = inner(tilt, jnp.where(row_mask, slacks, 0)) + entropy / self.rate
        return jnp.maximum(tilt_gap, 0) + compute_gradient_gap(self.sum_densities(tilt / mixture))

    def take_rows(self, indices: Indices) -> "MixtureProblem":
        """Restrict the problem to the rows at `indices`."""
        rows = Distribution.from_values(self.log_mass[indices], log_space=True)
        return self._replace(
            densities=self.densities[:, indices],
            offsets=self.offsets[indices],
            mass=rows.mass,
            log_mass=rows.log_mass,
        )

    def _make_terms(self, mixture: RowVector) -> WeightedValues:
        return WeightedValues(self.mass, self.log_mass, self.compute_log_ratios(mixture))

    def _compute_tilted_moment(
        self, weights: SourceVector, sum_rows: Callable[[Array, Array, Array], Array]
    ) -> SourceVector | SourceMatrix:
        def sum_block(
            densities: SourcesByRows, offsets: RowVector, mass: RowVector, log_mass: RowVector
        ) -> TiltedSums:
            mixture = matvec(densities.T, weights)
            terms = WeightedValues(mass, log_mass, offsets - jnp.log(mixture))
            return TiltedSums.from_block(terms, self.rate, partial(sum_rows, densities, mixture))

        arrays = self.densities, self.offsets, self.mass, self.log_mass
        sums = reduce_blocks(sum_block, *arrays, axis=-1, combine=TiltedSums.merge_sums)
        return sums.moment / sums.total


def compute_gradient_gap(negative_gradient: SourceVector) -> Scalar:
    """Bound the suboptimality by ``log max negative_gradient``, from convexity and homogeneity."""
    is_finite = all_finite(negative_gradient)
    return jnp.where(is_finite, jnp.abs(jnp.log(jnp.max(negative_gradient))), jnp.inf)


def compute_scaled_gram(densities: SourcesByRows, scales: RowVector) -> SourceMatrix:
    """Compute the Gram matrix of the sources, with each row multiplied by its entry of `scales`."""
    scaled = densities * scales[None, :]
    return matmul(scaled, scaled.T)


def _sum_ratios(densities: SourcesByRows, mixture: RowVector, tilt: RowVector) -> SourceVector:
    return matvec(densities, tilt / mixture)


def _sum_ratio_products(
    densities: SourcesByRows, mixture: RowVector, tilt: RowVector
) -> SourceMatrix:
    return compute_scaled_gram(densities, jnp.sqrt(tilt) / mixture)


def _assemble_hessian(
    second_moment: SourceMatrix, first_moment: SourceVector, rate: Scalar
) -> SourceMatrix:
    """Compute the objective's Hessian from the moments of ``Q_i / Q`` under the tilt."""
    return (rate + 1) * second_moment - rate * outer(first_moment, first_moment)


class _DensityTable(NamedTuple):
    """The source and target densities in all rows, including masked and uncovered rows."""

    densities: SourcesByRows  # scaled to about 1 in each row; 1 in a masked or uncovered row
    log_scales: RowVector  # of each row's divisor; -inf in a masked or uncovered row
    rows: Distribution
    log_target: RowVector
    conditions: Conditions


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DiscreteInputs:
    """The target and source distributions on one finite set of points."""

    target: RowVector
    sources: RowsBySources
    log_space: bool = field(metadata={"static": True})

    def tabulate_densities(self, source_mask: SourceMask, keep_zero_rows: bool) -> _DensityTable:
        """Normalize the target and each source."""
        target = Distribution.from_values(self.target, self.log_space)
        row_mask = target.support_mask | keep_zero_rows
        if self.log_space:
            logs = jnp.where(source_mask[None, :], self.sources, -jnp.inf)
            is_valid, max_logs = are_valid_logs(logs), lax.stop_gradient(jnp.max(logs, axis=0))
            has_mass = max_logs > -jnp.inf
            shifted = logs - jnp.where(has_mass, max_logs, 0)[None, :]
            totals = reduce_blocks(lambda rows: jnp.sum(jnp.exp(rows), axis=0), shifted, axis=0)
            logs = shifted - jnp.log(jnp.where(has_mass, totals, 1))[None, :]
            densities, log_scales = _scale_log_densities(logs, row_mask, source_mask)
        else:
            totals, is_valid = compute_source_totals(self.sources, source_mask)
            densities, log_scales = _scale_densities(self.sources, row_mask, totals)
        rule = "hold no NaN or +inf" if self.log_space else "be non-negative, with a finite sum"
        conditions = {
            f"target must {rule}, and have a positive mass": target.is_valid,
            f"sources must {rule}": is_valid,
        }
        return _DensityTable(densities, log_scales, target, target.log_mass, conditions)


class SampleInputs(NamedTuple):
    """Log-densities at samples from the target."""

    log_sources: RowsBySources
    log_target: RowVector | None
    sample_weights: RowVector | None

    def tabulate_densities(self, source_mask: SourceMask, keep_zero_rows: bool) -> _DensityTable:
        """Exponentiate the log-densities, without normalizing them."""
        rows = Distribution.from_sample_weights(self.sample_weights, self.log_sources[:, 0])
        log_target = jnp.zeros_like(rows.mass) if self.log_target is None else self.log_target
        row_mask = rows.support_mask
        if keep_zero_rows:  # except padding rows that hold NaN or +inf
            is_valid = jnp.all(self.log_sources < jnp.inf, axis=1, where=source_mask[None, :])
            row_mask |= is_valid & jnp.isfinite(log_target)
        densities, log_scales = _scale_log_densities(self.log_sources, row_mask, source_mask)
        conditions = {
            INVALID_SAMPLE_WEIGHTS_MESSAGE: rows.is_valid,
            "log_sources must hold no NaN or +inf": are_valid_logs(log_scales),
            "log_target must be finite": jnp.all(jnp.isfinite(log_target) | ~row_mask),
        }
        return _DensityTable(densities, log_scales, rows, log_target, conditions)


class MixtureInputs(NamedTuple):
    """The traced arguments of a mixture fit. Their shapes are checked, but not their values."""

    data: DiscreteInputs | SampleInputs
    alpha: Scalar
    source_mask: SourceMask
    options: SolverOptions

    @property
    def has_target_density(self) -> bool:
        """Whether the target's density is known, so that the value is a divergence."""
        return isinstance(self.data, DiscreteInputs) or self.data.log_target is not None


def build_problem(
    inputs: MixtureInputs, *, keep_zero_rows: bool = False
) -> tuple[MixtureProblem, Scalar, Conditions]:
    """Build the problem on the rows that a source covers, and the conditions on the data.

    The divergence is the problem's value plus the returned constant, which is +inf if no mixture
    has a finite divergence. `keep_zero_rows` keeps the rows of mass 0, which a derivative needs.
    """
    table = inputs.data.tabulate_densities(inputs.source_mask, keep_zero_rows)
    rows, rate = table.rows, inputs.alpha - 1
    is_covered = table.log_scales > -jnp.inf
    is_uncovered = rows.support_mask & ~is_covered
    covered = Distribution.from_values(jnp.where(is_covered, rows.log_mass, -jnp.inf), True)
    has_mass = reduce_blocks(matvec, table.densities, is_covered.astype(rate.dtype), axis=-1) > 0
    source_mask = jnp.where(jnp.any(has_mass), has_mass, inputs.source_mask)

    conditions = table.conditions
    if not inputs.has_target_density:
        conditions = conditions | {MISSING_TARGET_MESSAGE: rate == 0}

    offsets = jnp.where(is_covered, table.log_target - table.log_scales, 0)
    # Any constant is valid. This one puts the dominant rows near 0, which minimizes rounding.
    center = lax.stop_gradient(compute_exponential_mean(covered.attach_values(offsets), rate).value)
    mass, log_mass = covered.mass, covered.log_mass
    log_total = jax.nn.logsumexp(rows.log_mass, where=is_covered)
    if keep_zero_rows:  # the logarithm of 0 has no derivative, so add these masses directly
        zeros = jnp.where(is_covered & ~rows.support_mask, rows.mass, 0)
        zeros *= jnp.exp(-jnp.maximum(log_total, jnp.log(jnp.finfo(rate.dtype).tiny) / 2))
        log_factor = jnp.log1p(jnp.sum(zeros))
        mass, log_mass = (mass + zeros) * jnp.exp(-log_factor), log_mass - log_factor
        log_total += log_factor
    uncovered_mass = jnp.sum(rows.mass, where=~is_covered & (rate < 0))
    log_total = jnp.where(
        uncovered_mass < 0.5, jnp.log1p(-jnp.minimum(uncovered_mass, 0.5)), log_total
    )
    is_infinite = ~jnp.any(is_covered) | (jnp.any(is_uncovered) & (rate >= 0))
    problem = MixtureProblem(table.densities, offsets - center, mass, log_mass, rate, source_mask)
    constant = jnp.where(is_infinite, jnp.inf, center + divide_or_zero(log_total, rate))
    return problem, constant, conditions


def compute_source_totals(
    sources: RowsBySources, source_mask: SourceMask
) -> tuple[SourceVector, BoolScalar]:
    """Sum each unmasked source, and check that it is non-negative with a finite total."""

    def sum_block(rows: RowsBySources) -> SourceVector:
        return jnp.sum(mask_with_nan(rows >= 0, rows), axis=0)

    totals = jnp.where(source_mask, reduce_blocks(sum_block, sources, axis=0), 0)
    return totals, jnp.all(totals < 1 / jnp.finfo(totals.dtype).tiny)


def _scale_densities(
    sources: RowsBySources, row_mask: RowMask, totals: SourceVector
) -> tuple[SourcesByRows, RowVector]:
    """Divide each source by its total and then each row by its sum, whose logarithm is returned."""

    def scale_block(rows: RowsBySources, row_mask: RowMask) -> tuple[SourcesByRows, RowVector]:
        masses = jnp.where(totals[:, None] > 0, rows.T, 0)
        factors = divide_or_zero(1.0, totals)[:, None]
        # Scale up a row in the tails first, or its densities would underflow.
        threshold = jnp.finfo(rows.dtype).tiny ** 0.5
        is_tail = jnp.sum(masses * factors, axis=0) < threshold
        tail_factors = jnp.where(is_tail, 1 / threshold, 1).astype(rows.dtype)
        densities = (masses * tail_factors[None, :]) * factors
        sums = lax.stop_gradient(jnp.where(row_mask, jnp.sum(densities, axis=0), 0))
        scaled = densities * divide_or_zero(1.0, sums)[None, :]
        log_sums = jnp.log(sums) + jnp.where(is_tail, jnp.log(threshold), 0)
        return jnp.where(sums[None, :] > 0, scaled, 1), log_sums

    return map_blocks(scale_block, sources, row_mask, axis=0)


def _scale_log_densities(
    log_sources: RowsBySources, row_mask: RowMask, source_mask: SourceMask
) -> tuple[SourcesByRows, RowVector]:
    """Exponentiate each row minus its maximum. Also return the maxima, +inf in a row with NaN."""

    def scale_block(rows: RowsBySources, row_mask: RowMask) -> tuple[SourcesByRows, RowVector]:
        logs = jnp.where(source_mask[:, None] & row_mask[None, :], rows.T, -jnp.inf)
        maxima = lax.stop_gradient(jnp.max(jnp.where(jnp.isnan(logs), jnp.inf, logs), axis=0))
        return jnp.exp(jnp.where(maxima[None, :] > -jnp.inf, logs - maxima[None, :], 0)), maxima

    return map_blocks(scale_block, log_sources, row_mask, axis=0)


def compute_surrogate(
    inputs: MixtureInputs, weights: SourceVector, tilt: RowVector
) -> tuple[SourceVector, Scalar, Scalar]:
    """Compute arrays that have the derivatives of the optimal weights, value and effective size.

    The derivatives follow from the optimality conditions, by the implicit function theorem.
    """
    weights, tilt = lax.stop_gradient((weights, tilt))
    problem, constant, _ = build_problem(inputs, keep_zero_rows=True)
    # A row of mass 0 can lie outside the mixture's support.
    is_covered = matmul(weights, problem.densities) > 0
    problem = problem._replace(
        densities=jnp.where(is_covered[None, :], problem.densities, 1),
        source_mask=problem.source_mask & (weights > 0),
    )
    problem = _smooth_problem(problem, weights, tilt)
    if isinstance(inputs.data, DiscreteInputs) and not inputs.data.log_space:
        problem, singular_gradient = _mark_zero_masses(problem, weights, inputs.data)
        constant += jnp.sum(make_singular_term(inputs.data.target, singular_gradient))
    weights, value = attach_implicit_derivatives(
        _evaluate_objective, _make_linear_solver, problem, weights, jnp.zeros_like(constant)
    )
    tilt = problem.compute_tilt(matmul(weights, problem.densities))
    return weights, constant + value, 1 / inner(tilt, tilt)


def _evaluate_objective(problem: MixtureProblem, weights: SourceVector) -> Scalar:
    return problem.compute_value(matmul(weights, problem.densities))


def _smooth_problem(
    problem: MixtureProblem, weights: SourceVector, tilt: RowVector
) -> MixtureProblem:
    """Add constants to the offsets, so that the value is 0 and, at high orders, the tilt is `tilt`.

    Order infinity is replaced by a high order, at which only the active rows have weight.
    """
    frozen = lax.stop_gradient(problem)
    mixture = frozen.compute_mixture_density(weights)
    value = frozen.compute_value(mixture)
    residuals = frozen.compute_log_ratios(mixture) - value
    rate = jnp.minimum(problem.rate, jnp.finfo(value.dtype).eps ** -0.5)
    is_clipped = problem.rate > rate
    tilt = frozen.resolve_tilt(mixture, tilt)
    tilt = jnp.where(is_clipped & (tilt < -residuals), 0, tilt)
    shift = (jnp.log(tilt / jnp.sum(tilt)) - frozen.log_mass) / lax.stop_gradient(rate) - residuals
    is_shifted = (rate >= MAX_SMOOTH_RATE) & (frozen.log_mass > -jnp.inf)
    return select_tree(is_clipped, frozen, problem)._replace(
        densities=problem.densities,
        offsets=problem.offsets - value + jnp.where(is_shifted, shift, 0),
        rate=rate,
    )


def _mark_zero_masses(
    problem: MixtureProblem, weights: SourceVector, data: DiscreteInputs
) -> tuple[MixtureProblem, RowVector]:
    """Add the singular derivatives at target masses of 0 to `problem`, and return the value's.

    A mass p enters as ``p^alpha``, so above order 1 the derivatives at 0 are 0. At order 1 that of
    the value is infinite, and below order 1 also those of the weights.
    """
    is_covered = jnp.any(data.sources > 0, axis=1, where=problem.source_mask[None, :])
    is_zero, rate = data.target == 0, problem.rate
    is_singular = is_zero & is_covered & (rate <= 0)
    # Any log-ratio below the mean gives the correct signs.
    offsets = lax.stop_gradient(jnp.log(matmul(weights, problem.densities))) - 1
    term = make_singular_term(data.target, jnp.where(is_singular & (rate < 0), jnp.inf, 0))
    gradient = jnp.where(is_zero & ~is_covered & (rate >= 0), jnp.inf, 0)
    offsets = jnp.where(is_singular, offsets, problem.offsets)
    problem = problem._replace(offsets=offsets, mass=problem.mass + term)
    return problem, jnp.where(is_singular & (rate == 0), -jnp.inf, gradient)


def _make_linear_solver(problem: MixtureProblem, weights: SourceVector) -> LinearSolver:
    """Invert the Hessian on the face of the active sources. Duplicate sources get equal steps."""
    mixture, rate = problem.compute_mixture_density(weights), problem.rate
    tilt = problem.compute_tilt(mixture)
    negative_gradient = problem.sum_densities(tilt / mixture)
    is_active = problem.source_mask & (weights > 1 - negative_gradient)
    scales = jnp.sqrt(tilt) / mixture
    second_moment = reduce_blocks(compute_scaled_gram, problem.densities, scales, axis=-1)
    hessian = _assemble_hessian(second_moment, negative_gradient, rate)
    hessian = jnp.where(is_active[:, None] & is_active[None, :], hessian, 0)
    damping = compute_rounding_damping(jnp.diagonal(hessian) + jnp.abs(rate))
    factor = cholesky(hessian + jnp.diag(jnp.where(is_active, damping, 1)))
    inverse = cho_solve((factor, True), jnp.diag(is_active.astype(rate.dtype)))
    row_sums = jnp.sum(inverse, axis=1)
    inverse -= outer(row_sums, row_sums) / jnp.sum(row_sums)  # keeps the weights' sum at 1
    return lambda _, right_side: matvec(inverse, right_side)
