"""The robust mixture's minimax objective, its multistart search, and the solution's derivatives.

The variables are the logits of the mixture weights. The objective is not convex.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Integer, Real

from discjax.core.derivatives import (
    LinearSolver,
    attach_implicit_derivatives,
    forbid_derivative,
    make_pseudoinverse_solver,
)
from discjax.core.linalg import (
    BoolScalar,
    Indices,
    IntScalar,
    RowVector,
    Scalar,
    Vector,
    compose_from_spectrum,
    divide_or_zero,
    eigh,
    inner,
    matmul,
    matvec,
    select_tree,
    symmetrize,
)
from discjax.core.optimize import minimize_quadratic
from discjax.multi_source.combining import CombinedPredictions, SourcePredictions
from discjax.multi_source.inputs import SourceMask, SourceMatrix, SourcesByRows, SourceVector

type Labels = Real[Array, "row ..."]
type Loss = Callable[[CombinedPredictions, Labels], RowVector]

_LOGIT_RANGE = 60
_BATCH_COUNT = 6
_MAX_BATCH_SIZE = 54
_MAX_BALANCING_STEP_COUNT = 100
_SUBSAMPLE_ROWS_PER_SOURCE = 512
_UNRESOLVED_KINK_MESSAGE = (
    "fit_robust_mixture cannot differentiate weights, losses or gap here: the loss is piecewise "
    "linear, and the search has not resolved the kinks at the optimum. Use a smooth loss, "
    "or apply jax.lax.stop_gradient"
)


def _compute_squared_loss(predictions: CombinedPredictions, labels: Labels) -> RowVector:
    """Compute the squared error summed over outputs: the Brier score for class probabilities."""
    return _sum_outputs((predictions - _encode_labels(predictions, labels)) ** 2)


def _compute_absolute_loss(predictions: CombinedPredictions, labels: Labels) -> RowVector:
    """Compute the absolute error summed over outputs."""
    return _sum_outputs(jnp.abs(predictions - _encode_labels(predictions, labels)))


def _compute_cross_entropy(predictions: CombinedPredictions, labels: Labels) -> RowVector:
    """Compute the label's negative log-probability. One output is the probability of class 1."""
    targets = _encode_labels(predictions, labels)
    if predictions.ndim == 1:
        predictions, targets = (jnp.stack([1 - x, x], axis=1) for x in (predictions, targets))
    eps = jnp.finfo(predictions.dtype).eps
    is_valid = (jnp.abs(predictions - 0.5) <= 0.5 + jnp.sqrt(eps)) & (targets >= 0)
    # The guarantee needs a bounded loss, even if every source gives a label probability 0.
    logs = jnp.log(jnp.maximum(predictions, 1e-30))
    return _sum_outputs(jnp.where(is_valid, -targets * logs, jnp.nan))


LOSSES: dict[str, Loss] = {
    "squared": _compute_squared_loss,
    "absolute": _compute_absolute_loss,
    "cross_entropy": _compute_cross_entropy,
}


def _encode_labels(predictions: CombinedPredictions, labels: Labels) -> CombinedPredictions:
    """Convert `labels` to the shape of `predictions`. A class index out of range becomes NaN."""
    labels = labels.astype(predictions.dtype)
    if labels.shape == predictions.shape:
        return labels
    if labels.ndim != 1:
        raise ValueError(
            f"labels must have shape (n,) or that of one source's predictions {predictions.shape}, "
            f"but their shape is {labels.shape}"
        )
    one_hot = labels[:, None] == jnp.arange(predictions.shape[1], dtype=labels.dtype)[None, :]
    return jnp.where(jnp.any(one_hot, axis=1, keepdims=True), one_hot.astype(labels.dtype), jnp.nan)


def _sum_outputs(losses: CombinedPredictions) -> RowVector:
    return losses if losses.ndim == 1 else jnp.sum(losses, axis=1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RobustObjective:
    """Each source's loss, for the prediction ``z @ numerators / z @ densities`` at weights z."""

    numerators: SourcePredictions
    densities: SourcesByRows
    labels: Labels
    row_weights: SourcesByRows  # each row's weight in each source's loss
    source_mask: SourceMask
    loss: Loss = field(metadata={"static": True})

    def compute_weights(self, logits: SourceVector) -> SourceVector:
        """Compute the softmax of `logits`, clipped so that no weight underflows."""
        logits -= jnp.max(logits, where=self.source_mask, initial=-jnp.inf)
        powers = jnp.where(self.source_mask, jnp.exp(jnp.clip(logits, -_LOGIT_RANGE, 1)), 0)
        return powers / jnp.sum(powers)

    def combine_predictions(self, weights: SourceVector) -> tuple[CombinedPredictions, RowVector]:
        """Compute the combined predictions, and their denominators."""
        total = _sum_over_sources(weights, self.densities)
        scale = lax.stop_gradient(1 / total)  # the derivative of a quotient squares a tiny total
        output_axes = range(1, self.numerators.ndim - 1)
        scaled = _sum_over_sources(weights, self.numerators) * lax.expand_dims(scale, output_axes)
        return scaled / lax.expand_dims(total * scale, output_axes), total

    def apply_loss(self, combined: CombinedPredictions) -> RowVector:
        """Compute the loss of the predictions `combined` in each row."""
        losses = self.loss(combined, self.labels)
        if losses.shape != combined.shape[:1]:
            raise ValueError(
                f"loss must return one number per row, shape {combined.shape[:1]}, "
                f"not shape {losses.shape}"
            )
        return losses.astype(combined.dtype)

    def compute_losses(self, weights: SourceVector) -> SourceVector:
        """Compute each source's loss at `weights`."""
        return matvec(self.row_weights, self.apply_loss(self.combine_predictions(weights)[0]))

    def evaluate_logits(self, logits: SourceVector) -> SourceVector:
        """Compute each source's loss at the weights that `logits` give."""
        return self.compute_losses(self.compute_weights(logits))

    def compute_max_loss(self, losses: SourceVector) -> Scalar:
        """Compute the largest loss of an unmasked source, or infinity if one is NaN."""
        losses = jnp.where(jnp.isnan(losses), jnp.inf, losses)
        return jnp.max(losses, where=self.source_mask, initial=-jnp.inf)

    def estimate_rounding_error(self, weights: SourceVector, value: Scalar) -> Scalar:
        """Estimate the error in the losses from rounding the predictions, relative to `value`.

        It is infinite if a row's loss overflows, and large if `value` is near underflow.
        """
        combined, limits = self.combine_predictions(weights)[0], jnp.finfo(value.dtype)
        losses = self.apply_loss(combined)
        changes = (self.apply_loss(combined * (1 - limits.eps)) - losses) / value
        variances = matvec(self.row_weights**2, changes**2)  # the rows round independently
        error = jnp.sqrt(jnp.max(variances)) + limits.tiny**0.5 / jnp.abs(value)
        return jnp.where(jnp.any(jnp.isinf(losses)) | (value == 0), jnp.inf, error)

    def compute_derivatives(
        self, logits: SourceVector, multipliers: SourceVector
    ) -> tuple[SourceMatrix, SourceMatrix]:
        """Compute the Jacobian of the losses, and the Hessian of ``multipliers @ losses``.

        Automatic differentiation would pass over the table once for each source.
        """
        weights = self.compute_weights(logits)
        combined, total = self.combine_predictions(weights)
        min_logit = jnp.max(logits, where=self.source_mask, initial=-jnp.inf) - _LOGIT_RANGE
        free_weights = jnp.where(logits > min_logit, weights, 0)
        scales = self._add_output_axis(free_weights[:, None] * (1 / total)[None, :])
        posteriors = scales * self._add_output_axis(self.densities)
        tangents = scales * self.numerators - posteriors * combined[None]  # of `combined`, by logit

        compute_gradient = jax.grad(lambda combined: jnp.sum(self.apply_loss(combined)))
        loss_gradient, apply_loss_hessian = jax.linearize(compute_gradient, combined)
        row_gradients = jnp.sum(tangents * loss_gradient[None], axis=range(2, tangents.ndim))
        jacobian = matmul(self.row_weights, row_gradients.T)
        importance = self._add_output_axis(
            _sum_over_sources(multipliers, self.row_weights)[None, :]
        )
        products = jax.vmap(apply_loss_hessian)(tangents) - 2 * posteriors * loss_gradient[None]
        products = importance * products
        hessian = matmul(lax.collapse(tangents, 1), lax.collapse(products, 1).T)
        return jacobian, symmetrize(hessian) + jnp.diag(matmul(multipliers, jacobian))

    def subsample_rows(self, row_count: int, logits: SourceVector) -> "RobustObjective":
        """Approximate the objective by importance sampling of rows, exactly at `logits`."""
        predictions = divide_or_zero(self.numerators, self._add_output_axis(self.densities))
        # A convex loss is largest where one source has all the weight.
        losses = jax.vmap(self.apply_loss)(predictions)
        max_losses = jnp.max(losses, axis=0, where=self.densities > 0, initial=0)
        inverse_means = divide_or_zero(1.0, matvec(self.row_weights, max_losses))
        relative_losses = inverse_means[:, None] * max_losses[None, :]
        priority = jnp.sum(self.row_weights * (1 + relative_losses), axis=0)
        # Clip the priorities, so that each row of a small source is drawn only about once.
        priority = lax.fori_loop(
            0, 4, lambda _, x: jnp.minimum(x, jnp.sum(x) / row_count), priority
        )
        cumulative = jnp.cumsum(priority)
        quantiles = (np.arange(row_count) + np.random.default_rng(0).random(row_count)) / row_count
        indices = jnp.searchsorted(cumulative, quantiles.astype(cumulative.dtype) * cumulative[-1])
        expected_counts = priority[indices] * row_count / cumulative[-1]
        subsample = replace(
            self,
            numerators=self.numerators[:, indices],
            densities=self.densities[:, indices],
            labels=self.labels[indices],
            row_weights=self.row_weights[:, indices]
            * divide_or_zero(1.0, expected_counts)[None, :],
        )
        ratios = self.evaluate_logits(logits) / subsample.evaluate_logits(logits)
        correction = jnp.nan_to_num(ratios, nan=1, posinf=1)
        return replace(subsample, row_weights=subsample.row_weights * correction[:, None])

    def _add_output_axis(self, table: SourcesByRows) -> SourcePredictions:
        return lax.expand_dims(table, range(2, self.numerators.ndim))


def _sum_over_sources(weights: SourceVector, table: SourcePredictions) -> CombinedPredictions:
    return matmul(weights, lax.collapse(table, 1)).reshape(table.shape[1:])


class DescentState(NamedTuple):
    """The state of a local descent. A leading axis indexes several descents."""

    logits: Float[Array, "*batch source"]
    losses: Float[Array, "*batch source"]
    value: Float[Array, "*batch"]  # the largest loss
    multipliers: Float[Array, "*batch source"]  # the worst-case mixture of the sources
    damping: Float[Array, "*batch"]
    is_stationary: Bool[Array, "*batch"]
    step_count: Integer[Array, "*batch"]


class _StartBatches(NamedTuple):
    """Batches of starting points. The best point of each non-empty batch starts a descent."""

    logits: Float[Array, "*batch candidate source"]
    sizes: Integer[Array, "*batch"]  # the number of candidates in use
    is_relative: Bool[Array, "*batch"]  # whether `logits` are offsets from the best point so far

    @classmethod
    def from_logits(
        cls,
        logits: Float[Array, "batch candidate source"],
        sizes: Bool[Array, " batch"] | int,
        is_relative: bool = False,
    ) -> "_StartBatches":
        batch_count = len(logits)
        return cls(
            logits, jnp.full(batch_count, sizes, jnp.int32), jnp.full(batch_count, is_relative)
        )

    def append_batches(self, other: "_StartBatches") -> "_StartBatches":
        shape = len(self.logits), *other.logits.shape[1:]
        padded = self._replace(logits=jnp.broadcast_to(self.logits, shape))
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), padded, other)


def minimize_max_loss(
    objective: RobustObjective, start: SourceVector, rtol: Scalar, max_steps: IntScalar
) -> DescentState:
    """Descend from the point of equal losses, from fixed candidates, and from near the best point.

    With many rows the first two stages run on a subsample, and each minimum that they find starts a
    descent on all rows.
    """
    source_count, row_count = objective.densities.shape
    subsample_size = _SUBSAMPLE_ROWS_PER_SOURCE * source_count
    # A custom loss need not be convex, and may expect all the rows.
    use_subsample = row_count > 3 * subsample_size and objective.loss in LOSSES.values()
    approximation = objective.subsample_rows(subsample_size, start) if use_subsample else objective

    max_balancing_steps = jnp.minimum(max_steps // 2, _MAX_BALANCING_STEP_COUNT)
    balanced, step_count = _balance_losses(approximation, start, rtol, max_balancing_steps)
    candidates = jnp.asarray(_make_candidate_logits(source_count), start.dtype)
    batch_size = candidates.shape[1]
    batches = _StartBatches.from_logits(balanced[None, None], 1).append_batches(
        _StartBatches.from_logits(candidates.at[0, 0].set(start), batch_size)
    )
    if use_subsample:
        best, minima = _run_descents(approximation, batches, rtol, step_count, max_steps // 2)
        is_tied = jnp.abs(minima.value[:, None] - minima.value[None, :]) <= rtol * best.value
        is_distinct = ~jnp.any(jnp.tril(is_tied, -1), axis=1)
        batches = _StartBatches.from_logits(minima.logits[:, None], is_distinct)
        step_count = best.step_count
    # A kink in the loss can end a descent early.
    offsets = jnp.stack([candidates[0] / 5, candidates[1] / 20])
    batches = batches.append_batches(_StartBatches.from_logits(offsets, batch_size, True))
    return _run_descents(objective, batches, rtol, step_count, max_steps)[0]


def _balance_losses(
    objective: RobustObjective, logits: SourceVector, rtol: Scalar, max_steps: IntScalar
) -> tuple[SourceVector, IntScalar]:
    """Iterate toward Theorem 4's fixed point, by raising the weights of above-average losses."""

    def update_logits(state: tuple[Array, ...]) -> tuple[SourceVector, IntScalar, BoolScalar]:
        logits, step_count, _ = state
        losses = objective.evaluate_logits(logits)
        mean_loss = inner(objective.compute_weights(logits), losses)
        max_loss = objective.compute_max_loss(losses)
        ratios = jnp.clip(losses / mean_loss, 1e-2, 1e2)
        has_gap = (max_loss - mean_loss > rtol * max_loss) & (mean_loss > 0)
        return logits + jnp.where(has_gap, jnp.log(ratios) / 2, 0), step_count + 1, has_gap

    def should_continue(state: tuple[Array, ...]) -> BoolScalar:
        _, step_count, has_gap = state
        return has_gap & (step_count < max_steps)

    state = logits, jnp.int32(0), jnp.bool_(True)
    return lax.while_loop(should_continue, update_logits, state)[:2]


def _make_candidate_logits(source_count: int) -> np.ndarray:
    """Make fixed batches of points, from the center of the simplex to very near its faces.

    If the densities differ by many orders of magnitude, so can the optimal weights.
    """
    rng = np.random.default_rng(0)
    candidate_count = _BATCH_COUNT * min(2 * source_count**3, _MAX_BATCH_SIZE)
    ranges = np.resize([2.0, 4.0, 8.0, 12.0, 16.0, 20.0, 40.0], (candidate_count, 1))
    logits = -ranges * rng.random((candidate_count, source_count))
    logits[np.arange(candidate_count), rng.integers(source_count, size=candidate_count)] = 0
    return logits.reshape(_BATCH_COUNT, -1, source_count)


def _run_descents(
    objective: RobustObjective,
    batches: _StartBatches,
    rtol: Scalar,
    step_count: IntScalar,
    max_steps: IntScalar,
) -> tuple[DescentState, DescentState]:
    """Run a descent for each batch. Return the best, with the total step count, and all of them."""

    def run_batch(best: DescentState, batch: _StartBatches) -> tuple[DescentState, DescentState]:
        candidates = batch.logits + jnp.where(batch.is_relative, best.logits, 0)[None, :]

        def evaluate_candidate(index: IntScalar, values: Vector) -> Vector:
            losses = objective.evaluate_logits(candidates[index])
            return values.at[index].set(objective.compute_max_loss(losses))

        values = jnp.full_like(candidates[:, 0], jnp.inf)
        values = lax.fori_loop(0, batch.sizes, evaluate_candidate, values)
        remaining_steps = jnp.where(batch.sizes > 0, max_steps - best.step_count, 0)
        state = _run_sqp(objective, candidates[jnp.argmin(values)], rtol, remaining_steps)
        # A tie keeps the earlier descent, since the point of equal losses has a gap of 0.
        is_better = (batch.sizes > 0) & (state.value + rtol * jnp.abs(state.value) < best.value)
        total_steps = best.step_count + state.step_count
        return select_tree(is_better, state, best)._replace(step_count=total_steps), state

    fill, value = batches.logits[0, 0], jnp.full_like(rtol, jnp.inf)
    placeholder = DescentState(fill, fill, value, fill, rtol, jnp.bool_(False), step_count)
    return lax.scan(run_batch, placeholder, batches)


def _run_sqp(
    objective: RobustObjective, logits: SourceVector, rtol: Scalar, max_steps: IntScalar
) -> DescentState:
    """Minimize t subject to ``losses <= t`` locally, by damped sequential quadratic programming.

    Reference: Nocedal and Wright, "Numerical Optimization", 2006, chapter 18.
    """
    eps = jnp.finfo(logits.dtype).eps

    def take_step(state: DescentState) -> DescentState:
        scale = jnp.abs(state.value) + jnp.finfo(logits.dtype).tiny ** 0.5
        derivatives = objective.compute_derivatives(state.logits, state.multipliers)
        jacobian, hessian = (x / scale for x in derivatives)
        eigenvalues, eigenvectors = eigh(jnp.nan_to_num(hessian))
        inverse = compose_from_spectrum(1 / (jnp.abs(eigenvalues) + state.damping), eigenvectors)
        newton_directions = matmul(inverse, jacobian.T)
        dual_hessian = matmul(jacobian, newton_directions)

        def solve_subproblem(
            losses: SourceVector, _: None
        ) -> tuple[SourceVector, tuple[SourceVector, SourceVector, SourceVector, Scalar]]:
            # The dual of the step is a quadratic program over the mixtures of the sources.
            slack = (state.value - losses) / scale
            multipliers = minimize_quadratic(
                dual_hessian,
                slack + matmul(dual_hessian, state.multipliers),
                state.multipliers,
                objective.source_mask,
                jnp.maximum(rtol / 100, eps),
            )
            step = -matmul(newton_directions, multipliers)
            predicted_decrease = inner(multipliers, slack - matmul(jacobian, step) / 2)
            step /= jnp.maximum(1, jnp.max(jnp.abs(step)) / 3)
            trial_logits = state.logits + step
            trial_losses = objective.evaluate_logits(trial_logits)
            corrected_losses = trial_losses - scale * matmul(jacobian, step)
            return corrected_losses, (trial_logits, trial_losses, multipliers, predicted_decrease)

        # The second trial is the second-order correction of the first.
        trials = lax.scan(solve_subproblem, state.losses, length=2)[1]
        trial_logits, trial_losses, multipliers, predicted_decreases = trials
        values = jax.vmap(objective.compute_max_loss)(trial_losses)
        index = jnp.argmin(values)
        trial = trial_logits[index], trial_losses[index], values[index]
        is_accepted = values[index] < state.value
        return DescentState(
            *select_tree(is_accepted, trial, (state.logits, state.losses, state.value)),
            multipliers[0],
            jnp.where(is_accepted, jnp.maximum(state.damping / 5, 10 * eps), 10 * state.damping),
            (predicted_decreases[0] <= rtol / 4) | (state.value == 0),
            state.step_count + 1,
        )

    def should_continue(state: DescentState) -> BoolScalar:
        return ~state.is_stationary & (state.step_count < max_steps) & (state.damping < 1 / eps)

    losses = objective.evaluate_logits(logits)
    value, weights = objective.compute_max_loss(losses), objective.compute_weights(logits)
    damping = jnp.full_like(rtol, 1e-3)
    state = DescentState(logits, losses, value, weights, damping, jnp.bool_(False), jnp.int32(0))
    return lax.while_loop(should_continue, take_step, state)


class _Kinks(NamedTuple):
    """Up to k rows whose optimal predictions lie on a kink of a piecewise linear loss.

    On a kink, the loss's central difference over `steps` equals `offsets`.
    """

    indices: Indices
    steps: CombinedPredictions
    offsets: Vector
    scales: Vector  # they convert that difference to a distance in logits; 0 for an unused entry


class _KktSystem(NamedTuple):
    """The optimality conditions of minimizing t subject to ``losses <= t``.

    A point holds the logits, a multiplier for each source's loss, one for each kink, and t.
    """

    objective: RobustObjective
    active_mask: SourceMask
    kinks: _Kinks | None = None

    def compute_lagrangian(self, point: Vector) -> Scalar:
        """Compute the Lagrangian. An inactive constraint's multiplier is squared, so it stays 0."""
        objective, active_mask, kinks = self
        (logits, multipliers, kink_multipliers), bound = jnp.split(point[:-1], 3), point[-1]
        combined = objective.combine_predictions(objective.compute_weights(logits))[0]
        excess = matvec(objective.row_weights, objective.apply_loss(combined)) - bound
        distances = kink_multipliers / 2
        if kinks is not None:
            above, below = (objective.apply_loss(combined + x) for x in (kinks.steps, -kinks.steps))
            differences = (above - below)[kinks.indices] - kinks.offsets
            distances = jnp.where(kinks.scales > 0, kinks.scales * differences, distances)
        excess = jnp.where(active_mask, excess, multipliers / 2)
        return bound + inner(multipliers, excess) + inner(kink_multipliers, distances)

    def make_linear_solver(self, point: Vector) -> LinearSolver:
        """Invert the Lagrangian's Hessian, with a penalty that fixes the logits' common offset."""
        hessian = jax.hessian(self.compute_lagrangian)(point)
        source_count = len(self.active_mask)
        hessian = hessian.at[:source_count, :source_count].add(1 / source_count)
        return make_pseudoinverse_solver(hessian)


def differentiate_solution(
    objective: RobustObjective, logits: SourceVector, multipliers: SourceVector, rtol: Scalar
) -> tuple[SourceVector, Scalar, SourceVector, Scalar]:
    """Compute arrays that have the derivatives of the optimal weights, value, losses and gap.

    The derivatives follow from the optimality conditions, by the implicit function theorem.
    """
    losses = lax.stop_gradient(objective.evaluate_logits(logits))
    max_loss = objective.compute_max_loss(losses)
    scale = jnp.where(max_loss == 0, 1, jnp.abs(max_loss))
    active_mask = objective.source_mask & (multipliers > (max_loss - losses) / scale)
    multipliers = jnp.where(active_mask, multipliers / jnp.sum(multipliers, where=active_mask), 0)
    system = _KktSystem(replace(objective, row_weights=objective.row_weights / scale), active_mask)
    point = jnp.concatenate([logits, multipliers, jnp.zeros_like(logits), (max_loss / scale)[None]])
    is_unresolved = None
    if objective.loss not in (_compute_squared_loss, _compute_cross_entropy):
        kinks, point, is_unresolved = _find_kinks(lax.stop_gradient(system), point, rtol)
        system = system._replace(kinks=kinks)

    point, value = attach_implicit_derivatives(
        _KktSystem.compute_lagrangian, _KktSystem.make_linear_solver, system, point, point[-1]
    )
    logits = point[: len(logits)]
    if is_unresolved is not None:
        forbidden = forbid_derivative(logits, logits, _UNRESOLVED_KINK_MESSAGE)
        logits = jnp.where(is_unresolved, forbidden, logits)
    weights, value = objective.compute_weights(logits), value * scale
    losses = objective.compute_losses(weights)
    return weights, value, losses, value - inner(weights, losses)


def _find_kinks(
    system: _KktSystem, point: Vector, rtol: Scalar
) -> tuple[_Kinks, Vector, BoolScalar]:
    """Find the nearest kinks, add their multipliers to `point`, and flag a point not optimal."""
    objective, active_mask, _ = system
    logits, multipliers, _ = jnp.split(point[:-1], 3)
    # The largest distance of the logits from the optimum.
    radius = jnp.sqrt(jnp.maximum(rtol, jnp.finfo(rtol.dtype).eps))

    def combine_at_logits(logits: SourceVector) -> CombinedPredictions:
        return objective.combine_predictions(objective.compute_weights(logits))[0]

    def linearize_loss(combined: CombinedPredictions) -> tuple[RowVector, RowVector]:
        return jax.jvp(objective.apply_loss, (combined,), (steps,))

    combined = combine_at_logits(logits)
    steps = radius * jnp.max(jnp.abs(jax.jacfwd(combine_at_logits)(logits)), -1)
    (_, derivative), (_, curvature) = jax.jvp(linearize_loss, (combined,), (steps,))
    # The losses, and their right and left derivatives, one step to either side.
    (above, right), (below, left) = map(linearize_loss, (combined + steps, combined - steps))
    jumps, row_weights = right - left, matmul(multipliers, objective.row_weights)
    is_kink = (curvature == 0) & (row_weights > 0) & (jumps > radius * jnp.abs(derivative))
    distances = jnp.where(is_kink, jnp.abs(above - below - right - left) / jumps, jnp.inf)
    indices = jnp.resize(jnp.argsort(distances)[: len(logits)], logits.shape)

    # Each tied loss and each kink removes one degree of freedom from the logits that matter.
    sensitivities = jnp.abs(objective.compute_derivatives(logits, multipliers)[0])
    free_mask = jnp.any(sensitivities > radius / 3, axis=0, where=active_mask[:, None])
    free_count = jnp.sum(free_mask, dtype=int) - jnp.sum(active_mask, dtype=int)
    is_selected = is_kink[indices] & (jnp.arange(len(logits)) < free_count)
    kinks = _Kinks(
        indices,
        jnp.where(lax.expand_dims(is_kink, range(1, steps.ndim)), steps, 0),
        (right + left)[indices],
        jnp.where(is_selected, radius / jumps[indices], 0),
    )

    # A Newton step gives the multipliers. That of a kink must select a subgradient of the loss.
    system = system._replace(kinks=kinks)
    gradient = jax.grad(system.compute_lagrangian)(point)
    step = system.make_linear_solver(point)(jnp.positive, -gradient)
    logit_step, multiplier_step, kink_multipliers = jnp.split(step[:-1], 3)
    limits = (row_weights * (side - derivative) / radius for side in (left, right))
    clipped = jnp.clip(kink_multipliers, *(jnp.where(is_selected, x[indices], 0) for x in limits))
    is_subgradient = jnp.all(clipped == kink_multipliers, where=is_selected)
    logit_step -= inner(objective.compute_weights(logits), logit_step)
    is_optimal = is_subgradient & jnp.all(jnp.abs(logit_step) < radius, where=free_mask)
    multipliers += jnp.where(is_optimal, multiplier_step, 0)
    point = jnp.concatenate([logits, multipliers, clipped, point[-1:]])
    return kinks, point, jnp.all(curvature == 0) & ~is_optimal
