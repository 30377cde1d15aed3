"""The solvers of the mixture problem: Newton's method, and an interior-point method."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float32

from discjax.core.blocks import reduce_blocks
from discjax.core.linalg import (
    BoolScalar,
    Indices,
    IntScalar,
    RowVector,
    Scalar,
    add_scaled,
    all_finite,
    cholesky,
    divide_or_zero,
    inner,
    is_in_safe_range,
    mask_with_nan,
    matmul,
    matvec,
    outer,
    select_tree,
)
from discjax.core.log_space import WeightedValues
from discjax.core.optimize import (
    compute_rounding_damping,
    compute_step_length,
    compute_target_gap,
    minimize_quadratic,
)
from discjax.core.rows import make_sampling_keys
from discjax.core.solver_loop import (
    PrimalDualBounds,
    SolverProgress,
    StallCounter,
    StepResult,
    StoppingCriteria,
    run_solver,
)
from discjax.multi_source.inputs import (
    RowsBySources,
    SourceMask,
    SourceMatrix,
    SourcesByRows,
    SourceVector,
    normalize_unmasked,
)
from discjax.multi_source.mixture_problem import (
    MAX_SMOOTH_RATE,
    DiscreteInputs,
    MixtureInputs,
    MixturePoint,
    MixtureProblem,
    SampleInputs,
    TiltedSums,
    build_problem,
    compute_gradient_gap,
    compute_scaled_gram,
    compute_source_totals,
)

_SUBSAMPLE_GAP = 3e-3  # about the sampling error of a subsample
_MIN_WORKING_SET_RATE = 1e5  # above this rate, the tilt is concentrated on few rows
_MAX_TRANSPOSED_SOURCE_COUNT = 16  # up to this many sources, a transposed block is faster
_MAX_BACKTRACK_COUNT = 12


class MixtureSolution(NamedTuple):
    """Mixture weights, and the tilt that certifies them: all zeros if that is the exact tilt."""

    weights: SourceVector
    tilt: RowVector


def solve_problem(
    problem: MixtureProblem,
    criteria: StoppingCriteria,
    init: SourceVector | None,
    step_count: IntScalar,
) -> SolverProgress:
    """Find a `MixtureSolution`, after `step_count` earlier steps.

    Newton's method runs at low orders, and a working set at very high ones. The interior-point
    method on all rows closes any gap that remains.
    """
    progress = _choose_start(problem, init)._replace(num_steps=step_count)
    newton_criteria = enable_steps_if(problem.rate < MAX_SMOOTH_RATE, criteria)
    progress = run_solver(_Newton(), problem, newton_criteria, progress, None)
    solution = MixtureSolution(progress.best.weights.weights, jnp.zeros_like(problem.mass))
    progress = progress._replace(best=_make_bounds(solution, progress.best.gap))
    source_count, row_count = problem.densities.shape
    working_set = _WorkingSet(row_count=8 * source_count + 256)
    if 2 * working_set.row_count < row_count:
        set_criteria = enable_steps_if(problem.rate > _MIN_WORKING_SET_RATE, criteria)
        progress = run_solver(working_set, problem, set_criteria, progress, None)
    return run_solver(_InteriorPoint(), problem, criteria, progress, None)


def solve_streamed_problem(
    problem: "StreamedProblem", criteria: StoppingCriteria, init: SourceVector | None
) -> SolverProgress:
    """Find a `MixturePoint` by quasi-Newton steps, from `init` or from the subsample's optimum."""
    subsample = problem.subsample
    loose_criteria = criteria._replace(atol=jnp.maximum(criteria.atol, _SUBSAMPLE_GAP))

    def start_from_subsample() -> SolverProgress:
        start = _choose_start(subsample, None)
        best, step_count, *_ = run_solver(_Newton(), subsample, loose_criteria, start, None)
        return _start_from_weights(problem, best.weights.weights)._replace(num_steps=step_count)

    if init is None:
        progress = start_from_subsample()
    else:
        warm = _start_from_weights(problem, _move_to_interior(init, problem.source_mask))
        progress = lax.cond(warm.best.gap < 10 * _SUBSAMPLE_GAP, lambda: warm, start_from_subsample)
    quasi_newton = _Newton(use_bfgs=True, max_stall_count=3)
    return run_solver(quasi_newton, problem, criteria, progress, None)


def enable_steps_if(condition: BoolScalar, criteria: StoppingCriteria) -> StoppingCriteria:
    """Return `criteria`, with `max_steps` set to 0 unless `condition` holds."""
    return criteria._replace(max_steps=jnp.where(condition, criteria.max_steps, 0))


type _StreamedSums = tuple[TiltedSums, Scalar, Scalar]  # also the sums of mass and mass * log-ratio


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StreamedProblem:
    """A fast path for many rows, which reads the unscaled input in blocks and copies none of it.

    On a CPU, writing a table of the input's size costs as much as several passes that only read it.
    This path supports well-scaled input at moderate orders. Other input makes a sum NaN or prevents
    convergence, and the caller then falls back to `solve_problem`.
    """

    sources: RowsBySources
    log_target: RowVector | None  # if None: unknown if `log_space` is set, else ``log(masses)``
    masses: RowVector | None
    source_factors: SourceVector  # they normalize the sources; 0 for a removed source
    subsample: MixtureProblem  # gives the start and the Hessian
    center: Scalar  # a typical log-ratio, subtracted to reduce rounding
    log_space: bool = field(metadata={"static": True})

    @classmethod
    def from_inputs(cls, inputs: MixtureInputs) -> "StreamedProblem | None":
        """Build the problem, or return None if `solve_problem` would be as fast."""
        data = inputs.data
        if isinstance(data, DiscreteInputs) and data.log_space:
            return None
        sources = data.sources if isinstance(data, DiscreteInputs) else data.log_sources
        row_count, source_count = sources.shape
        min_subsample_size = max(2**17 // source_count, 20 * source_count)
        stride = min(row_count // min_subsample_size, max(5, 200 // source_count), 16)
        if stride < 4:
            return None
        strided = jax.tree.map(lambda x: x[::stride], data)

        masses: Array | None
        if isinstance(data, DiscreteInputs):
            totals, is_valid = compute_source_totals(sources, inputs.source_mask)
            factors = mask_with_nan(is_valid, divide_or_zero(1.0, totals))
            logs = jnp.log(strided.sources * factors[None, :])
            strided = SampleInputs(logs, jnp.log(strided.target), strided.target)
            log_target, masses = None, data.target
        else:
            factors = inputs.source_mask.astype(sources.dtype)
            log_target, masses = data.log_target, data.sample_weights
        subsample, center, _ = build_problem(inputs._replace(data=strided))
        # A source without mass in the subsample can have mass in the other rows.
        subsample = subsample._replace(source_mask=factors > 0)
        log_space = isinstance(data, SampleInputs)
        return cls(sources, log_target, masses, factors, subsample, center, log_space)

    @property
    def source_mask(self) -> SourceMask:
        """The sources that may have weight."""
        return self.subsample.source_mask

    def evaluate_point(self, weights: SourceVector) -> MixturePoint:
        """Compute the negative gradient, the value and the effective size, in one pass."""

        def merge_blocks(left: _StreamedSums, right: _StreamedSums) -> _StreamedSums:
            return left[0].merge_sums(right[0]), left[1] + right[1], left[2] + right[2]

        arrays = self.sources, self.log_target, self.masses
        sums, mass, log_ratio_sum = reduce_blocks(
            partial(self._sum_block, weights), *arrays, axis=0, combine=merge_blocks
        )
        rate, factors = self.subsample.rate, self.source_factors
        mean = jnp.where(
            rate == 0, log_ratio_sum / mass, (sums.log_scale + jnp.log(sums.total / mass)) / rate
        )
        value = self.center + mean - (0 if self.log_space else jnp.log(mass))
        # Unnormalized masses and sources underflow in the sums unless their totals are in range.
        is_valid = is_in_safe_range(mass) & jnp.all(is_in_safe_range(factors) | (factors == 0))
        is_valid &= jnp.isfinite(value + log_ratio_sum)
        negative_gradient = mask_with_nan(is_valid, sums.moment / sums.total * factors)
        return MixturePoint(weights, negative_gradient, value, sums.total**2 / sums.squared_total)

    def compute_hessian(self, point: MixturePoint) -> SourceMatrix:
        """Approximate the Hessian by that of the subsample."""
        return self.subsample.compute_hessian(self.subsample.evaluate_point(point.weights))

    def _sum_block(
        self,
        weights: SourceVector,
        rows: RowsBySources,
        log_target: RowVector | None,
        masses: RowVector | None,
    ) -> _StreamedSums:
        is_transposed = rows.shape[1] <= _MAX_TRANSPOSED_SOURCE_COUNT
        block, source_axis, row_axis = (rows.T, 0, 1) if is_transposed else (rows, 1, 0)
        block = lax.optimization_barrier(block)
        mass = jnp.ones_like(rows[:, 0]) if masses is None else masses
        offsets = log_mass = jnp.log(mass)
        if self.log_space:
            max_logs = jnp.max(block, axis=source_axis)
            block = jnp.exp(block - jnp.expand_dims(max_logs, source_axis))
            offsets = -max_logs if log_target is None else log_target - max_logs

        scaled_weights = jnp.expand_dims(weights * self.source_factors, row_axis)
        mixture = jnp.sum(block * scaled_weights, axis=source_axis)
        limits = jnp.finfo(mixture.dtype)
        is_normal = (mixture > limits.tiny / limits.eps) & (mass > 0)
        mixture = jnp.where(mass == 0, 1, mask_with_nan(is_normal, mixture))
        log_ratios = jnp.where(mass == 0, 0, offsets - self.center - jnp.log(mixture))

        def sum_ratios(tilt: RowVector) -> SourceVector:
            return jnp.sum(block * jnp.expand_dims(tilt / mixture, source_axis), axis=row_axis)

        terms = WeightedValues(mass, log_mass, log_ratios)
        sums = TiltedSums.from_block(terms, self.subsample.rate, sum_ratios)
        return sums, jnp.sum(mass), inner(mass, log_ratios)


type _NewtonProblem = MixtureProblem | StreamedProblem


def _make_bounds(solution: MixturePoint | MixtureSolution, gap: Scalar) -> PrimalDualBounds:
    """Make bounds that rank solutions by gap: near the optimum, values differ only by rounding."""
    return PrimalDualBounds(solution, gap, None, jnp.zeros_like(gap))


def _start_from_weights(problem: _NewtonProblem, weights: SourceVector) -> SolverProgress:
    point = problem.evaluate_point(weights)
    gap = compute_gradient_gap(point.negative_gradient)
    return SolverProgress.from_bounds(_make_bounds(point, gap), 0)


def _choose_start(problem: MixtureProblem, init: SourceVector | None) -> SolverProgress:
    """Start from `init` if its gap is small, else from uniform weights.

    At a vertex of the simplex, the quadratic model can underestimate another source's weight.
    """
    is_smooth = problem.rate < MAX_SMOOTH_RATE
    cold = _start_from_weights(problem, problem.uniform_weights)
    # The negative gradient is at most 1 / weight, which bounds the gap at any order.
    max_gap = jnp.log(jnp.sum(problem.source_mask, dtype=problem.rate.dtype))
    gap = jnp.where(is_smooth, jnp.minimum(cold.best.gap, max_gap), max_gap)
    cold = cold._replace(best=_make_bounds(cold.best.weights, gap))
    if init is None:
        return cold
    warm = _start_from_weights(problem, _move_to_interior(init, problem.source_mask))
    return select_tree(is_smooth & (warm.best.gap < 0.5), warm, cold)


def _move_to_interior(weights: SourceVector, source_mask: SourceMask) -> SourceVector:
    weights = normalize_unmasked(weights, source_mask) + jnp.finfo(weights.dtype).eps ** 2
    return normalize_unmasked(weights, source_mask)


class _NewtonState(NamedTuple):
    point: MixturePoint
    hessian: SourceMatrix | None  # the BFGS approximation
    stall_counter: StallCounter


@dataclass(frozen=True)
class _Newton:
    """Newton's method: minimize the quadratic model over the simplex, then search along the line.

    Reference: Lee, Sun and Saunders, "Proximal Newton-type methods for minimizing composite
    functions", SIAM Journal on Optimization 24, 2014.
    """

    use_bfgs: bool = False  # compute the Hessian once, and then apply BFGS updates
    max_stall_count: int = 8

    def init(self, problem: _NewtonProblem, best: PrimalDualBounds) -> _NewtonState:
        """Start at the best point."""
        hessian = problem.compute_hessian(best.weights) if self.use_bfgs else None
        return _NewtonState(best.weights, hessian, StallCounter.from_gap(best.gap))

    def step(
        self,
        problem: _NewtonProblem,
        state: _NewtonState,
        best: PrimalDualBounds,
        criteria: StoppingCriteria,
    ) -> tuple[_NewtonState, StepResult]:
        """Take one Newton step."""
        point = state.point
        weights, negative_gradient, *_ = point
        min_accuracy = jnp.maximum(1e-3 * criteria.atol, jnp.finfo(weights.dtype).eps ** 1.5)
        # A tiny weight can make the certified gap far larger than the possible decrease.
        predicted_decrease = jnp.minimum(
            inner(weights, (negative_gradient - 1) ** 2),
            compute_gradient_gap(negative_gradient) ** 2,
        )
        accuracy = jnp.clip(1e-2 * predicted_decrease, min_accuracy, 1e-2)
        hessian = problem.compute_hessian(point) if state.hessian is None else state.hessian
        model_minimizer = minimize_quadratic(
            hessian, 1 - negative_gradient, weights, problem.source_mask, accuracy
        )
        next_point = _search_line(problem, point, model_minimizer, accuracy)
        gap = compute_gradient_gap(next_point.negative_gradient)
        stall_counter = state.stall_counter.record_gap(gap)
        terminated = (stall_counter.stall_count >= self.max_stall_count) | (gap == jnp.inf)
        next_hessian = _update_bfgs(hessian, point, next_point) if self.use_bfgs else None
        result = StepResult(_make_bounds(next_point, gap), jnp.int32(1), terminated)
        return _NewtonState(next_point, next_hessian, stall_counter), result


def _update_bfgs(hessian: SourceMatrix, start: MixturePoint, end: MixturePoint) -> SourceMatrix:
    step = end.weights - start.weights
    gradient_change = start.negative_gradient - end.negative_gradient
    predicted_change, curvature = matvec(hessian, step), inner(gradient_change, step)
    update = outer(gradient_change, gradient_change) / curvature
    update -= outer(predicted_change, predicted_change) / inner(predicted_change, step)
    return jnp.where((curvature > 0) & all_finite(update), hessian + update, hessian)


def _search_line(
    problem: _NewtonProblem, start: MixturePoint, end_weights: SourceVector, accuracy: Scalar
) -> MixturePoint:
    """Backtrack from `end_weights` until the directional derivative is below its size at `start`.

    Unlike values, derivatives need no logarithms and stay accurate near the optimum. They also
    diverge as a weight that some row needs tends to 0, from where a Newton step only doubles it.
    """
    direction = end_weights - start.weights
    descent_rate = inner(start.negative_gradient - 1, direction)
    tolerance = accuracy + 8 * jnp.finfo(direction.dtype).eps * jnp.sum(jnp.abs(direction))

    def should_backtrack(state: tuple[MixturePoint, IntScalar]) -> BoolScalar:
        point, trial_count = state
        derivative = inner(1 - point.negative_gradient, direction)
        is_accepted = derivative <= 0.8 * jnp.abs(descent_rate) + tolerance
        return (trial_count == 0) | (~is_accepted & (trial_count < _MAX_BACKTRACK_COUNT))

    def evaluate_trial(state: tuple[MixturePoint, IntScalar]) -> tuple[MixturePoint, IntScalar]:
        _, trial_count = state
        length = 0.85 ** (trial_count**2).astype(direction.dtype)
        weights = length * end_weights + (1 - length) * start.weights
        return problem.evaluate_point(weights), trial_count + 1

    return lax.while_loop(should_backtrack, evaluate_trial, (start, jnp.int32(0)))[0]


class _Iterate(NamedTuple):
    """Two complementary pairs of variables. For a removed source or row, the pair is (1, 0)."""

    weights: SourceVector
    reduced_costs: SourceVector
    slacks: RowVector
    duals: RowVector

    @property
    def complementarity(self) -> Scalar:
        return inner(self.weights, self.reduced_costs) + inner(self.slacks, self.duals)


type _PhaseState = tuple[SourceVector, RowVector, _Iterate]  # centering targets, and a trial point


class _InteriorPointState(NamedTuple):
    iterate: _Iterate
    offset_shift: Scalar  # subtracted from the offsets, so that the weights sum to about 1
    best_gap: Scalar
    stall_counter: StallCounter


@dataclass(frozen=True)
class _InteriorPoint:
    """A primal-dual interior-point method for high orders, up to infinity.

    Up to scale, the weights x and the row duals y satisfy ``A x >= b(y)`` and ``A'y <= 1`` with
    complementary slackness, where ``b(y) = (mass exp(rate offsets) / y)^(1 / alpha)``. At order
    infinity b is the target's density, and this is a linear program.
    """

    max_stall_count: int = 8

    def init(self, problem: MixtureProblem, best: PrimalDualBounds) -> _InteriorPointState:
        """Start at uniform weights, since `best` is usually too close to the boundary."""
        mixture = problem.compute_mixture_density(problem.uniform_weights)
        row_ones = (problem.log_mass > -jnp.inf).astype(mixture.dtype)
        tilt = (row_ones / jnp.sum(row_ones) + problem.compute_tilt(mixture)) / 2
        iterate = _Iterate(
            jnp.where(problem.source_mask, 2 * problem.uniform_weights, 1),
            problem.source_mask.astype(mixture.dtype),
            jnp.where(row_ones > 0, mixture, 1),
            tilt / mixture,
        )
        gap = jnp.full_like(problem.rate, jnp.inf)
        value = problem.compute_value(mixture)
        return _InteriorPointState(iterate, value, gap, StallCounter.from_gap(gap))

    def step(
        self,
        problem: MixtureProblem,
        state: _InteriorPointState,
        best: PrimalDualBounds,
        criteria: StoppingCriteria,
    ) -> tuple[_InteriorPointState, StepResult]:
        """Take one predictor-corrector step, and certify the new iterate."""
        problem = problem._replace(offsets=problem.offsets - state.offset_shift)
        # Below the complementarity that the certificate needs, rounding degrades the duals.
        min_gap = state.iterate.complementarity * criteria.atol / (4 * state.best_gap)
        iterate = _take_mehrotra_step(problem, state.iterate, min_gap)
        bounds = _certify_iterate(problem, iterate)
        error = jnp.minimum(bounds.gap, 1e3 * criteria.atol) + iterate.complementarity
        stall_counter = state.stall_counter.record_gap(error)
        best_gap = jnp.fmin(state.best_gap, bounds.gap)
        result = StepResult(bounds, jnp.int32(1), stall_counter.stall_count >= self.max_stall_count)
        return _InteriorPointState(iterate, state.offset_shift, best_gap, stall_counter), result


def _certify_iterate(problem: MixtureProblem, iterate: _Iterate) -> PrimalDualBounds:
    """Bound the gap with the exact tilt below order 2, and with the duals' tilt from there on."""
    weights = jnp.where(problem.source_mask, iterate.weights, 0)
    weights /= jnp.sum(weights)
    mixture = problem.compute_mixture_density(weights)
    tilt = iterate.duals * mixture / inner(iterate.duals, mixture)

    def use_exact_tilt() -> PrimalDualBounds:
        tilt = problem.compute_tilt(mixture)
        gap = compute_gradient_gap(problem.sum_densities(tilt / mixture))
        return _make_bounds(MixtureSolution(weights, tilt), gap)

    def use_dual_tilt() -> PrimalDualBounds:
        return _make_bounds(MixtureSolution(weights, tilt), problem.compute_dual_gap(mixture, tilt))

    return lax.cond(problem.rate < 1, use_exact_tilt, use_dual_tilt)


def _compute_inverse_factor(
    problem: MixtureProblem, scales: RowVector, barrier_diagonal: SourceVector
) -> SourceMatrix:
    """Compute W such that ``W'W`` inverts the scaled Gram matrix plus ``diag(barrier_diagonal)``.

    A Gram matrix squares the differences between similar sources, which rounding then loses.
    Forming it again in the coordinates of the first factor recovers them.

    Reference: Fukaya, Nakatsukasa, Yanagisawa and Yamamoto, "CholeskyQR2: a simple and
    communication-avoiding algorithm for computing a tall-skinny QR factorization", ScalA 2014.
    """

    def refine_factor(_: IntScalar, factor: SourceMatrix) -> SourceMatrix:
        def sum_block(densities: SourcesByRows, scales: RowVector) -> SourceMatrix:
            return compute_scaled_gram(matmul(factor, densities), scales)

        gram = reduce_blocks(sum_block, problem.densities, scales, axis=-1)
        gram += compute_scaled_gram(factor, jnp.sqrt(barrier_diagonal))
        gram += jnp.diag(compute_rounding_damping(jnp.diagonal(gram)))
        return solve_triangular(cholesky(gram), factor, lower=True)

    return lax.fori_loop(0, 2, refine_factor, jnp.eye(len(barrier_diagonal), dtype=scales.dtype))


def _take_mehrotra_step(problem: MixtureProblem, iterate: _Iterate, min_gap: Scalar) -> _Iterate:
    """Take a predictor-corrector step that targets a complementarity of at least `min_gap`."""
    weights, reduced_costs, slacks, duals = iterate
    dtype, row_mask = weights.dtype, problem.log_mass > -jnp.inf
    inverse_order = 1 / (problem.rate + 1)
    log_bounds = (1 - inverse_order) * problem.offsets
    log_bounds += inverse_order * (problem.log_mass - jnp.log(duals))
    lower_bounds = jnp.where(row_mask, jnp.exp(log_bounds), 0)  # b(y)
    constraint_residual = lower_bounds - problem.compute_mixture_density(weights)
    row_scaling = duals / (slacks + inverse_order * lower_bounds)

    barrier_diagonal = jnp.where(problem.source_mask, reduced_costs / weights, 1)
    inverse_factor = _compute_inverse_factor(problem, jnp.sqrt(row_scaling), barrier_diagonal)

    # The barrier weights of the rows have the same sum as those of the sources.
    source_ones, row_weights = problem.source_mask.astype(dtype), row_mask.astype(dtype)
    row_weights *= jnp.sum(source_ones) / jnp.sum(row_weights)

    def solve_phase(index: IntScalar, state: _PhaseState) -> _PhaseState:
        """Solve for the predictor at `index` 0, and for the corrector at 1."""
        cost_target, slack_target, _ = state

        def refine_steps(
            _: IntScalar, steps: tuple[SourceVector, RowVector]
        ) -> tuple[SourceVector, RowVector]:
            weight_step, dual_step = steps
            costs = cost_target - reduced_costs * weight_step / weights
            residual = source_ones * (problem.sum_densities(duals + dual_step) + costs - 1)
            correction = source_ones * matvec(inverse_factor.T, matvec(inverse_factor, residual))
            dual_step -= row_scaling * problem.compute_mixture_density(correction)
            return weight_step + correction, dual_step

        # Without iterative refinement of the corrector, the duals stay infeasible.
        solve_count = 1 + index * (3 if dtype == jnp.float32 else 1)
        steps = 0 * source_ones, row_scaling * (slack_target + constraint_residual)
        weight_step, dual_step = lax.fori_loop(0, solve_count, refine_steps, steps)
        cost_step = cost_target - reduced_costs * (1 + weight_step / weights)
        slack_step = jnp.where(row_mask, slack_target - slacks * (1 + dual_step / duals), 0)
        direction = _Iterate(weight_step, cost_step, slack_step, dual_step)
        length = compute_step_length(iterate, direction, 0.95)
        trial = add_scaled(iterate, length, direction)
        target_gap = compute_target_gap(iterate.complementarity, trial.complementarity, min_gap, 2)
        mu = target_gap / (2 * jnp.sum(source_ones))
        cost_target = (mu * source_ones - length * weight_step * cost_step) / weights
        slack_target = (mu * row_weights - length * slack_step * dual_step) / duals
        return cost_target, jnp.where(row_mask, slack_target, 0), trial

    trial = lax.fori_loop(0, 2, solve_phase, (0 * source_ones, 0 * row_weights, iterate))[2]
    return select_tree(jnp.isfinite(trial.complementarity), trial, iterate)


class _WorkingSetState(NamedTuple):
    indices: Indices
    round_count: IntScalar
    stall_counter: StallCounter


@dataclass(frozen=True)
class _WorkingSet:
    """The interior-point method on `row_count` rows, resampled to favor large log-ratios."""

    row_count: int
    max_stall_count: int = 4

    def init(self, problem: MixtureProblem, best: PrimalDualBounds) -> _WorkingSetState:
        """Sample the first working set."""
        mixture = problem.compute_mixture_density(best.weights.weights)
        log_ratios = problem.compute_log_ratios(mixture)
        keys = _make_row_keys(problem, log_ratios, inner(problem.mass, log_ratios), jnp.int32(0))
        indices = lax.top_k(keys, self.row_count)[1]
        return _WorkingSetState(indices, jnp.int32(0), StallCounter.from_gap(best.gap))

    def step(
        self,
        problem: MixtureProblem,
        state: _WorkingSetState,
        best: PrimalDualBounds,
        criteria: StoppingCriteria,
    ) -> tuple[_WorkingSetState, StepResult]:
        """Solve on the working set, then resample the half of it that has the smaller tilt."""
        indices, subproblem = state.indices, problem.take_rows(state.indices)
        max_gap = jnp.full_like(best.gap, jnp.finfo(best.gap.dtype).max)
        solution = MixtureSolution(subproblem.uniform_weights, subproblem.mass)
        progress = SolverProgress.from_bounds(_make_bounds(solution, max_gap), 0)
        criteria = criteria._replace(atol=criteria.atol / 2)
        progress = run_solver(_InteriorPoint(), subproblem, criteria, progress, None)
        weights, local_tilt = progress.best.weights
        mixture = problem.compute_mixture_density(weights)
        tilt = jnp.zeros_like(mixture).at[indices].set(local_tilt)
        gap = problem.compute_dual_gap(mixture, tilt)

        log_ratios, round_count = problem.compute_log_ratios(mixture), state.round_count + 1
        threshold = inner(local_tilt, log_ratios[indices])
        keys = _make_row_keys(problem, log_ratios, threshold, round_count)
        retained = indices[lax.top_k(local_tilt.astype(jnp.float32), self.row_count // 2)[1]]
        indices = lax.top_k(keys.at[retained].set(jnp.inf), self.row_count)[1]
        stall_counter = state.stall_counter.record_gap(gap)
        bounds = _make_bounds(MixtureSolution(weights, tilt), gap)
        terminated = stall_counter.stall_count >= self.max_stall_count
        state = _WorkingSetState(indices, round_count, stall_counter)
        return state, StepResult(bounds, progress.num_steps, terminated)


def _make_row_keys(
    problem: MixtureProblem, log_ratios: RowVector, threshold: Scalar, seed: IntScalar
) -> Float32[Array, " row"]:
    """Make sampling keys that favor each row by its squared excess over `threshold`."""
    excess = log_ratios - threshold
    keys = make_sampling_keys(excess * jnp.abs(excess), threshold - log_ratios, seed)
    return jnp.where(problem.log_mass > -jnp.inf, keys, -jnp.inf)
