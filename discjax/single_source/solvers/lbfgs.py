"""L-BFGS on a low-rank factor of the witness.

With ``U = V diag(signs) V'`` the method maximizes, over V without constraints,

    <U, M0> - max over feasible z of (sum_i z_i x_i'U x_i - proximal(z)) - ||V||_F^4 / 2

which is the dual of minimizing ``||M(z)||^2 / 2 + proximal(z)``. Moving the proximal center to the
maximizer z makes this an augmented Lagrangian method. The factorization is that of Burer and
Monteiro, "A nonlinear programming algorithm for solving semidefinite programs via low-rank
factorization", Mathematical Programming 95, 2003.

While the optimum may be 0, dense coordinates drop the quartic term and update the entries of U.
That is the dual of projecting the start onto ``M(z) = 0``, and gives the most uniform optimum.
"""

import math
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax

from discjax.core.feasible_set import Multipliers
from discjax.core.linalg import (
    BoolScalar,
    IntScalar,
    Matrix,
    RowVector,
    Scalar,
    SquareMatrix,
    Vector,
    bound_spectral_norm,
    cholesky,
    compose_from_spectrum,
    divide_or_zero,
    eigh,
    identity_like,
    inner,
    invert_triangular,
    make_gaussian_sketch,
    matmul,
    matvec,
    orthonormalize,
    outer,
    select_tree,
    sum_traces,
    symmetrize,
)
from discjax.core.optimize import CurvaturePairs, Preconditioner
from discjax.core.size_buckets import pad_last_axis
from discjax.core.solver_loop import PrimalDualBounds, StallCounter, StepResult, StoppingCriteria
from discjax.core.validation import validate_static_int
from discjax.single_source.moment_operator import add_limited_offset, combine_centered_moments
from discjax.single_source.problem import Problem

GROWN_RANK = 96
_INITIAL_RANK = 16
_STEPS_PER_CHECK = 6
_MAX_MULTIPLIER_PASS_COUNT = 8
_INITIAL_PROXIMAL_WEIGHT = 0.002  # relative to the initial norm, when the lower bound is 0
# The gap ratio is the search's part of the gap divided by the proximal term's part.
_MAX_RECENTERING_GAP_RATIO = 10
_MIN_GROWTH_GAP_RATIO = 20
_MAX_PROJECTION_STALL_COUNT = 18
_MIN_AXIS_COUNT = 64
_SHIFT_COUNT = 3
_MIN_INITIAL_COLUMN_NORM = 0.03  # relative to that of the leading eigenvector's column


class LowRankLBFGSState(NamedTuple):
    """The search on the current objective, and the start of the search after a projection."""

    objective: "_DualObjective"
    search: "_SearchState"
    initial_factor: Matrix
    initial_proximal_weight: Scalar
    best_weights: RowVector
    best_value: Scalar
    stall_counter: StallCounter


@dataclass(frozen=True)
class LowRankLBFGS:
    """L-BFGS on a low-rank factor of the witness, which is the default under either constraint.

    A step costs two products of the data with the factor, and has no factorization and no loop
    that depends on the data. Where `min_effective_fraction` is active it takes 6 to 100 steps. It
    supports both constraints, and is slow where neither is active and the optimum is far below the
    initial value.

    Parameters
    ----------
    rank : int, optional
        The factor has twice this many columns, divided between the two signs of the witness. By
        default it has full rank on up to 64 columns. Beyond, the rank starts at 16, and grows to 96
        if that does not converge.
    max_stall_count : int
        The maximum number of steps without halving the gap.

    Examples
    --------
    >>> import discjax as dj
    >>> options = {"min_effective_fraction": 0.8, "solver": dj.solvers.LowRankLBFGS()}
    >>> result = dj.minimize_discrepancy([[0], [1]], [[2]], **options)
    >>> [round(weight, 3) for weight in result.weights.tolist()]
    [0.25, 0.75]
    """

    rank: int | None = None
    max_stall_count: int = field(default=400, kw_only=True)

    on_stall: ClassVar[str] = "raise rank or max_stall_count, or use the default solver"
    max_dense_column_count: ClassVar[int] = 64
    stops_after_projection: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.rank is not None:
            validate_static_int("rank", self.rank, minimum=1)
        validate_static_int("max_stall_count", self.max_stall_count, minimum=1)

    def estimates_value(self, column_count: int) -> bool:
        """Test whether steps on this many columns only estimate the norm, never forming M(z)."""
        return column_count > max(self.max_dense_column_count, 2 * self._choose_rank(column_count))

    def _choose_rank(self, column_count: int) -> int:
        full_rank = _choose_full_rank(column_count)
        is_narrow = column_count <= self.max_dense_column_count
        return min(self.rank or (full_rank if is_narrow else _INITIAL_RANK), full_rank)

    def init(self, problem: Problem, best: PrimalDualBounds) -> LowRankLBFGSState:
        """Center the proximal term on the best weights, and start from the spectrum of their M."""
        row_count, column_count = problem.shape
        rank, is_dense = self._choose_rank(column_count), not self.estimates_value(column_count)
        if is_dense:  # some optimal witness has a rank r with r (r + 1) / 2 <= m + 1 (Pataki, 1998)
            rank = min(rank, _choose_full_rank(math.isqrt(2 * row_count + 2)))
        weights = problem.downweight_outliers(best.weights)
        coordinates = _DualCoordinates.from_weights(
            problem, weights, best.witness, None if is_dense else 2 * rank
        )
        bound_ratio = jnp.minimum(best.lower_bound / best.value, 0.99)
        factor, signs = coordinates.compute_initial_factor(2 * rank, bound_ratio)
        if is_dense:
            factor = pad_last_axis(factor, max(column_count, 2 * rank))
        norm, is_projection = coordinates.initial_norm, jnp.bool_(self.stops_after_projection)
        if is_dense and not self.stops_after_projection:
            is_projection = (best.lower_bound <= 0) & ~coordinates.has_positive_optimum()
        proximal_weight = _INITIAL_PROXIMAL_WEIGHT * (1 - bound_ratio) ** 2 * norm
        first_weight = jnp.where(is_projection, norm, proximal_weight)
        objective = _DualObjective(coordinates, signs, is_projection, weights, first_weight)
        difference = jnp.zeros_like(problem.target_moment if is_dense else factor)
        search = _start_search(jnp.where(is_projection, 0, factor), difference, weights)
        value = jnp.full_like(norm, jnp.inf)
        counter = StallCounter.from_gap(value)
        return LowRankLBFGSState(
            objective, search, factor, proximal_weight, weights, value, counter
        )

    def step(
        self,
        problem: Problem,
        state: LowRankLBFGSState,
        best: PrimalDualBounds,
        criteria: StoppingCriteria,
    ) -> tuple[LowRankLBFGSState, StepResult]:
        """Take a few steps under one preconditioner, compute the gap, and update the objective."""
        objective, initial_norm = state.objective, state.objective.coordinates.initial_norm
        if self.stops_after_projection:  # a constant lets the compiler drop the factor's code
            objective = objective._replace(is_projection=jnp.bool_(True))
        value = jnp.minimum(state.best_value, jnp.minimum(best.value, initial_norm))
        tolerance = criteria.compute_tolerance(value)
        margins = problem.compute_score_margins(tolerance, value)
        precondition = objective.make_preconditioner(state.search.point, criteria.atol)

        def take_step(_: IntScalar, search: _SearchState) -> _SearchState:
            point, pairs, step_size, step_count = search
            direction = pairs.apply_inverse_hessian(point.gradient, precondition)
            is_allowed = step_count < criteria.max_steps
            step = jnp.where((step_size > 0) & is_allowed, -step_size * direction, 0)
            trial = objective.evaluate_point(point.parameters + step, point, margins)
            # In float32, directional derivatives stay accurate after differences of values cancel.
            before, after = inner(step, point.gradient), inner(step, trial.gradient)
            is_accepted = (after <= -0.9 * before) | ((step_size < 1e-3) & jnp.isfinite(after))
            gradient_difference = trial.gradient - point.gradient
            pairs = pairs.append_pair(step, gradient_difference, precondition, is_accepted)
            reduction = jnp.fmin(jnp.fmax(before / (before - after), 0.1), 0.5)
            step_size = jnp.where(is_accepted, 1, reduction * step_size)
            step_count += is_allowed.astype(jnp.int32)
            point = select_tree(is_accepted, trial, point)
            return _SearchState(point, pairs, step_size, step_count)

        search = state.search._replace(step_count=jnp.int32(0))
        search = lax.fori_loop(0, _STEPS_PER_CHECK, take_step, search)
        point = search.point
        bounds, proximal_gap = objective.compute_bounds(point, margins, tolerance)
        lower_bound = jnp.fmax(bounds.lower_bound, best.lower_bound)
        has_improved = bounds.value < state.best_value
        best_weights = jnp.where(has_improved, bounds.weights, state.best_weights)
        best_value = jnp.fmin(bounds.value, state.best_value)
        # A projection converges in the preconditioner's norm, while its gap can oscillate.
        residual = inner(point.gradient, precondition(point.gradient))
        error = jnp.where(objective.is_projection, residual, best_value - lower_bound)
        counter = state.stall_counter.record_gap(error, search.step_count, factor=0.5)
        terminated = ~objective.is_projection & (counter.stall_count >= self.max_stall_count)

        objective, has_changed = objective.update_proximal_term(point, bounds.gap, proximal_gap)
        search = search._replace(step_size=jnp.where(has_changed, 0, search.step_size))
        result = StepResult(bounds, search.step_count, terminated)
        state = state._replace(
            objective=objective,
            search=search,
            best_weights=best_weights,
            best_value=best_value,
            stall_counter=counter,
        )
        if objective.coordinates.is_dense:
            # Rounding alone can make the bound slightly positive.
            is_infeasible = bounds.lower_bound > tolerance / 10
            has_failed = is_infeasible | (counter.stall_count >= _MAX_PROJECTION_STALL_COUNT)
            if self.stops_after_projection:
                return state, result._replace(terminated=has_failed)
            return _end_projection(state, objective.is_projection & has_failed), result

        # An estimate from below could displace better weights, so only the last one is reported.
        has_converged = bounds.value - lower_bound < 0.8 * criteria.compute_tolerance(bounds.value)
        is_last = terminated | (search.step_count >= criteria.max_steps)
        bounds = bounds._replace(
            weights=jnp.where(has_converged, bounds.weights, best_weights),
            value=jnp.where(has_converged, bounds.value, jnp.where(is_last, best_value, jnp.inf)),
        )
        return state, result._replace(bounds=bounds)


def _choose_full_rank(witness_rank: int) -> int:
    """Choose a `rank` that represents any such witness. Either sign may use 3/4 of the columns."""
    return min(2 * witness_rank // 3 + 2, witness_rank)


class _DualPoint(NamedTuple):
    """The dual objective at one value of the parameters."""

    parameters: Matrix  # V or, in a projection, U; padded with columns of zeros
    gradient: Matrix  # of minus the objective
    difference: Matrix  # M(z) if dense, and otherwise M(z) V
    target_score: Scalar  # <U, M0>
    scores: RowVector
    weights: RowVector  # z
    multipliers: Multipliers  # `sum` is relative to the mean score under z


class _SearchState(NamedTuple):
    point: _DualPoint
    pairs: CurvaturePairs
    step_size: Scalar  # 0 evaluates the point again, after the objective has changed
    step_count: IntScalar


def _start_search(parameters: Matrix, difference: Matrix, weights: RowVector) -> _SearchState:
    zero = jnp.zeros((), parameters.dtype)
    multipliers = Multipliers.from_sum(zero)
    gradient, scores = jnp.zeros_like(parameters), jnp.zeros_like(weights)
    point = _DualPoint(parameters, gradient, difference, zero, scores, weights, multipliers)
    return _SearchState(point, CurvaturePairs.from_parameters(parameters), zero, jnp.int32(0))


def _end_projection(state: LowRankLBFGSState, condition: BoolScalar) -> LowRankLBFGSState:
    """Restart the search on the factor, if `condition` holds."""
    objective, counter, point = state.objective, state.stall_counter, state.search.point
    search = _start_search(state.initial_factor, point.difference, objective.proximal_center)
    is_projection = objective.is_projection & ~condition
    proximal_weight = jnp.where(condition, state.initial_proximal_weight, objective.proximal_weight)
    return state._replace(
        objective=objective._replace(is_projection=is_projection, proximal_weight=proximal_weight),
        search=select_tree(condition, search, state.search),
        stall_counter=counter._replace(best_gap=jnp.where(condition, jnp.inf, counter.best_gap)),
    )


class _DualObjective(NamedTuple):
    """The objective in the module's docstring, for one proximal term."""

    coordinates: "_DualCoordinates"
    signs: Vector
    is_projection: BoolScalar
    proximal_center: RowVector
    proximal_weight: Scalar

    @property
    def row_curvatures(self) -> RowVector:
        """The proximal term's curvature in each ratio ``z / u``. It grows with the row's norm."""
        problem = self.coordinates.problem
        relative_norms = jnp.maximum(0.5 * problem.squared_norms / problem.row_scale + 0.1, 1)
        scales = jnp.where(self.is_projection, problem.outlier_ratios, relative_norms)
        return (self.proximal_weight * scales) * scales  # the square alone may overflow

    def get_factor(self, parameters: Matrix) -> Matrix:
        """Return V, without the padding."""
        return parameters[:, : len(self.signs)]

    def compute_witness(self, parameters: Matrix) -> SquareMatrix:
        """Compute U, in these coordinates."""
        witness = compose_from_spectrum(self.signs, self.get_factor(parameters))
        if not self.coordinates.is_dense:
            return witness
        return jnp.where(self.is_projection, parameters[:, : len(parameters)], witness)

    def evaluate_point(
        self, parameters: Matrix, previous: _DualPoint, margins: RowVector
    ) -> _DualPoint:
        """Compute the gradient in two passes over the rows, warm-starting from `previous`."""
        coordinates, factor = self.coordinates, self.get_factor(parameters)
        problem, signs = coordinates.problem, self.signs[None, :]
        if coordinates.is_dense:
            witness = self.compute_witness(parameters)
            scores = problem.operator.apply_adjoint(witness)
            target_score = inner(witness, problem.target_moment)
        else:
            projected = problem.operator.project_onto(factor)
            target_product = matmul(problem.target_moment, factor)
            scores = projected.compute_diagonal_scores(self.signs)
            target_score = inner(target_product * signs, factor)

        squared_norm = inner(factor, factor)
        shifted_scores = scores + jnp.where(self.is_projection, 0, squared_norm) * margins
        shifted_scores -= inner(previous.weights, shifted_scores)
        weights, multipliers = problem.feasible_set.project_gradient_step(
            self.proximal_center,
            shifted_scores,
            divide_or_zero(self.row_curvatures, problem.feasible_set.reference),
            previous.multipliers,
            _MAX_MULTIPLIER_PASS_COUNT,
        )
        weights /= jnp.sum(weights)
        multipliers = multipliers._replace(sum=multipliers.sum - inner(weights, shifted_scores))

        if coordinates.is_dense:
            difference = problem.compute_difference(weights)
            product = matmul(difference, factor)
        else:
            source_product = problem.operator.multiply_moment(weights, factor, projected)
            difference = product = target_product - source_product
        gradient = 2 * (coordinates.initial_norm * squared_norm * factor - product * signs)
        if coordinates.is_dense:
            in_entries = pad_last_axis(-difference, parameters.shape[1])
            in_factor = pad_last_axis(gradient, parameters.shape[1])
            gradient = jnp.where(self.is_projection, in_entries, in_factor)
        return _DualPoint(
            parameters, gradient, difference, target_score, scores, weights, multipliers
        )

    def make_preconditioner(self, point: _DualPoint, atol: Scalar) -> Preconditioner:
        """Approximate the inverse Hessian at `point`."""
        coordinates, feasible_set = self.coordinates, self.coordinates.problem.feasible_set
        factor, column_count = self.get_factor(point.parameters), point.parameters.shape[1]
        factor_moment = coordinates.compute_factor_moment(factor * self.signs[None, :])
        score_deviation = jnp.linalg.norm(factor_moment)
        curvature = feasible_set.estimate_curvature(point.multipliers, score_deviation)
        curvature = jnp.where(self.is_projection, 0, curvature)
        # The derivative of the weights in the scores. Rows at a bound keep it positive.
        masses = jnp.where(feasible_set.find_free_rows(point.weights), 1, 1e-3)
        masses = masses * feasible_set.reference
        sensitivity = jnp.sum(masses / (self.row_curvatures + curvature))
        identity_curvature = 2 * coordinates.initial_norm * inner(factor, factor)
        precondition_factor = coordinates.make_factor_preconditioner(
            factor_moment, sensitivity, identity_curvature
        )
        if not coordinates.is_dense:
            return precondition_factor
        # Weights cannot change an entry along a null direction, so its gradient is rounding error.
        curvatures = coordinates.compute_entry_curvatures(sensitivity)
        norm = coordinates.initial_norm
        min_curvature = norm * (0.3 * jnp.maximum(atol / norm, jnp.finfo(norm.dtype).eps)) ** 2
        inverses = jnp.where(curvatures > min_curvature, 1 / curvatures, 0)
        inverses = pad_last_axis(inverses, column_count)
        return lambda x: jnp.where(
            self.is_projection,
            x * inverses,
            pad_last_axis(precondition_factor(self.get_factor(x)), column_count),
        )

    def estimate_value(self, point: _DualPoint, tolerance: Scalar) -> Scalar:
        """Estimate ``||M(z)||``: from above if dense, and else from below, on the factor's span."""
        limits = jnp.finfo(point.difference.dtype)
        squaring_count = round(0.7 * limits.nmant)
        if self.coordinates.is_dense:
            return bound_spectral_norm(point.difference, squaring_count)
        gram, norm = matmul(point.parameters.T, point.parameters), self.coordinates.initial_norm
        # Orthonormalizing magnifies the product's rounding error, by at most damping^-1/2.
        rounding = limits.eps * jnp.max(self.coordinates.second_moments)
        damping = jnp.clip((5 * rounding / tolerance) ** 2, 30 * limits.eps, 3e-3)
        gram += identity_like(gram) * (damping * gram + limits.eps**3)
        image = matmul(invert_triangular(cholesky(gram)), point.difference.T / norm)
        return norm * jnp.sqrt(bound_spectral_norm(matmul(image, image.T), squaring_count))

    def compute_bounds(
        self, point: _DualPoint, margins: RowVector, tolerance: Scalar
    ) -> tuple[PrimalDualBounds, Scalar]:
        """Compute the bounds at `point`, and the part of their gap due to the proximal term."""
        coordinates, problem = self.coordinates, self.coordinates.problem
        feasible_set, factor = problem.feasible_set, self.get_factor(point.parameters)
        witness, norm = self.compute_witness(point.parameters), inner(factor, factor)
        if coordinates.is_dense:
            norm = jnp.where(self.is_projection, jnp.sum(jnp.linalg.norm(witness, axis=0)), norm)
            witness = matmul(coordinates.axes, matmul(witness, coordinates.axes.T))
        weights = feasible_set.restore_feasibility(point.weights)
        correction = inner(jnp.abs(weights - point.weights), problem.outlier_ratios)
        value = self.estimate_value(point, tolerance) + coordinates.initial_norm * correction

        scores = point.scores / norm
        mean_score = inner(point.weights, scores)
        scores += jnp.finfo(norm.dtype).eps * problem.squared_norms
        support = feasible_set.compute_max_score(scores)
        if not feasible_set.is_simplex:
            # Any multipliers bound the support function. The first are exact if z is the proximal
            # center, and the second if the reference is.
            offset = point.multipliers.sum / norm + mean_score + inner(point.weights, margins)
            curvature = point.multipliers.curvature
            for total in (curvature, curvature + self.proximal_weight):
                multipliers = Multipliers.from_sum(offset, total / norm)
                bound = feasible_set.evaluate_support_function(scores, multipliers)
                support = jnp.fmin(support, bound)
        witness, lower_bound = witness / norm, point.target_score / norm - support
        return PrimalDualBounds(weights, value, witness, lower_bound), support - mean_score

    def update_proximal_term(
        self, point: _DualPoint, gap: Scalar, proximal_gap: Scalar
    ) -> tuple["_DualObjective", BoolScalar]:
        """Balance the two parts of `gap`. Also return whether the objective changed.

        A search that has nearly converged moves the center and lowers the weight. One that is far
        from it raises the weight, unless an active constraint already smooths the objective.
        """
        gap_ratio = jnp.maximum(gap - proximal_gap, 0) / jnp.maximum(proximal_gap, 0)
        should_recenter = gap_ratio < _MAX_RECENTERING_GAP_RATIO
        is_inactive = point.multipliers.curvature < 0.01 * self.proximal_weight
        should_grow = is_inactive & (gap_ratio > _MIN_GROWTH_GAP_RATIO)
        factor = jnp.where(should_grow, 10, jnp.clip(jnp.sqrt(gap_ratio), 0.2, 1))
        has_changed = ~self.is_projection & (should_recenter | should_grow)
        center = jnp.where(has_changed & should_recenter, point.weights, self.proximal_center)
        weight = jnp.where(has_changed, factor, 1) * self.proximal_weight
        return self._replace(proximal_center=center, proximal_weight=weight), has_changed


class _DualCoordinates(NamedTuple):
    """The principal axes of the rows: all of them if dense, and otherwise the leading ones.

    The Hessian of the smoothed dual in U is close to a multiple of ``S x S``, where S is the second
    moment of the rows. Both preconditioners are therefore diagonal along the eigenvectors of S.
    """

    problem: Problem  # along the axes if dense
    axes: Matrix
    variances: Vector  # along each axis and, unless dense, then along any other direction
    offsets: Vector  # the squares of the center's coordinates
    eigenvalues: Vector  # of the initial M(z), within the span of the axes
    eigenvectors: Matrix

    @classmethod
    def from_weights(
        cls, problem: Problem, weights: RowVector, witness: SquareMatrix, axis_count: int | None
    ) -> "_DualCoordinates":
        """Compute the axes of the target and the weighted source. `axis_count` is None if dense."""
        target_moment, column_count = problem.target_moment, problem.shape[1]
        if axis_count is None:
            problem = problem._replace(operator=problem.operator.add_tiles())
            projected, basis = problem, None
        else:
            axis_count = min(max(axis_count, _MIN_AXIS_COUNT), column_count)
            sketch = make_gaussian_sketch(column_count, axis_count, weights.dtype)
            operator = problem.operator
            image = operator.multiply_moment(weights, sketch, operator.project_onto(sketch))
            with_witness = target_moment + jnp.max(jnp.abs(target_moment)) * witness
            basis = orthonormalize(image + matmul(with_witness, sketch))
            projected = problem.project_onto(basis)
        center = projected.operator.center
        scatter, mean = projected.operator.compute_centered_moments(weights)
        difference = projected.target_moment - combine_centered_moments(scatter, mean, center)
        covariance = symmetrize(scatter + projected.target_moment) / 2
        moment = add_limited_offset(covariance, center)  # a large offset needs its own axis
        # With the largest columns first, the small columns' eigenvectors keep their accuracy.
        order = jnp.argsort(-jnp.diag(moment))
        (_, eigenvalues), vectors = eigh(jnp.stack([moment, difference])[:, order][:, :, order])
        axes, eigenvectors = jnp.zeros_like(vectors).at[:, order].set(vectors)
        offsets = matvec(axes.T, center) ** 2
        if basis is None:
            rotated, eigenvectors = problem.project_onto(axes), matmul(axes.T, eigenvectors)
            # Unlike the eigenvalues, these are accurate along a null direction of the rows.
            variances = jnp.diag(rotated.operator.compute_centered_moments(weights)[0])
            return cls(rotated, axes, variances, offsets, eigenvalues, eigenvectors)
        variances = jnp.abs(jnp.sum(axes * matmul(covariance, axes), axis=0))
        total = (inner(weights, problem.squared_norms) + sum_traces(target_moment)) / 2
        remainder = (total - jnp.sum(variances)) / max(column_count - len(axes), 1)
        variances = jnp.append(variances, jnp.maximum(remainder, jnp.min(variances) / 2))
        axes, eigenvectors = matmul(basis, axes), matmul(basis, eigenvectors)
        return cls(problem, axes, variances, jnp.append(offsets, 0), eigenvalues, eigenvectors)

    @property
    def is_dense(self) -> bool:
        """Whether a step forms the witness and M(z), rather than their products with the factor."""
        return len(self.variances) == self.axes.shape[1]

    @property
    def second_moments(self) -> Vector:
        """The diagonal of S, along the same directions as `variances`."""
        return self.variances + self.offsets

    @property
    def initial_norm(self) -> Scalar:
        """An estimate of the initial ``||M(z)||``, which is the unit of the witnesses."""
        return jnp.max(jnp.abs(self.eigenvalues))

    def has_positive_optimum(self) -> BoolScalar:
        """Test whether the initial M(z), as a witness, proves that the optimum is above 0."""
        witness = compose_from_spectrum(self.eigenvalues / self.initial_norm, self.eigenvectors)
        scores = self.problem.operator.apply_adjoint(witness)
        return self.problem.compute_lower_bound(witness, scores, is_exact=False) > 0

    def compute_initial_factor(
        self, column_count: int, bound_ratio: Scalar
    ) -> tuple[Matrix, Vector]:
        """Build a factor and its signs from the extreme eigenvectors of M(z).

        An eigenvalue below the lower bound, ``bound_ratio * initial_norm``, gets a small column.
        """
        values, value_count = self.eigenvalues / self.initial_norm, len(self.eigenvalues)
        used_count = min(value_count, column_count)
        positive_count = jnp.sum(values[-used_count:] > -values[:used_count], dtype=jnp.int32)
        # Signs can differ at the optimum, so each keeps at least a quarter of the columns.
        minimum = max(column_count // 4, column_count - value_count, 1)
        positive_count = positive_count * column_count // used_count
        positive_count = jnp.clip(positive_count, minimum, column_count - minimum)
        index = jnp.arange(column_count, dtype=jnp.int32)
        signs = jnp.where(index < positive_count, 1, -1).astype(values.dtype)
        chosen = jnp.where(index < positive_count, value_count - 1 - index, index - positive_count)
        excesses = (values[chosen] * signs - bound_ratio) / (1 - bound_ratio)
        squares = jnp.maximum(excesses, _MIN_INITIAL_COLUMN_NORM) ** 2
        squared_norm = bound_ratio + 0.4 * (1 - bound_ratio)
        column_norms = jnp.sqrt(squared_norm * squares / jnp.sum(squares))
        return self.eigenvectors[:, chosen] * column_norms[None, :], signs

    def compute_factor_moment(self, factor: Matrix) -> SquareMatrix:
        """Compute ``factor' S factor``."""
        moments = self.second_moments
        if self.is_dense:
            return matmul(factor.T * moments[None, :], factor)
        projected = matmul(self.axes.T, factor)
        leading = matmul(projected.T * (moments[:-1] - moments[-1])[None, :], projected)
        return leading + moments[-1] * matmul(factor.T, factor)

    def compute_entry_curvatures(self, sensitivity: Scalar) -> SquareMatrix:
        """Compute the Hessian's diagonal in the entries of a dense witness."""
        curvatures = outer(sensitivity * self.second_moments, self.variances)
        return 2 * (curvatures + outer(sensitivity * self.variances, self.offsets))

    def make_factor_preconditioner(
        self, factor_moment: SquareMatrix, sensitivity: Scalar, identity_curvature: Scalar
    ) -> Preconditioner:
        """Approximately invert ``X -> identity_curvature X + 4 sensitivity S X factor_moment``.

        That is about the Hessian in the factor. Each axis has its own shift of `factor_moment` to
        invert. Rounding the shifts to a few nodes replaces an eigendecomposition by as many small
        Cholesky factorizations.
        """
        shifts = 4 * sensitivity * self.second_moments / identity_curvature
        maximum = jnp.max(shifts)
        minimum = jnp.clip(1 / jnp.linalg.norm(factor_moment), jnp.min(shifts), maximum)
        positions = (jnp.arange(_SHIFT_COUNT, dtype=shifts.dtype) + 0.5) / _SHIFT_COUNT
        nodes = minimum * (maximum / minimum) ** positions
        identity, eps = identity_like(factor_moment), jnp.finfo(shifts.dtype).eps
        damped = factor_moment * (1 + 16 * eps * identity)
        roots = invert_triangular(cholesky(identity[None] + nodes[:, None, None] * damped[None]))
        inverses = matmul(roots.mT, roots) / identity_curvature
        ratios = nodes[:, None] / jnp.maximum(shifts, minimum)[None, :]
        distances = jnp.maximum(ratios, 1 / ratios)
        is_nearest = distances == jnp.min(distances, axis=0, keepdims=True)
        node_weights = jnp.where(is_nearest, jnp.sqrt(jnp.minimum(ratios, 1)), 0)[:, :, None]
        node_weights /= jnp.sum(is_nearest, axis=0, dtype=shifts.dtype)[None, :, None]
        if self.is_dense:
            return lambda x: jnp.sum(node_weights * matmul(x[None], inverses), axis=0)

        remainder = jnp.sum(node_weights[:, -1:] * inverses, axis=0)

        def apply_inverse(x: Matrix) -> Matrix:
            projected = matmul(self.axes.T, x)
            leading = jnp.sum(node_weights[:, :-1] * matmul(projected[None], inverses), axis=0)
            return matmul(x, remainder) + matmul(self.axes, leading - matmul(projected, remainder))

        return apply_inverse
