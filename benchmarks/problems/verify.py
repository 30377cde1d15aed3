"""Verifiers of solutions, in float64 NumPy. They share no code with the solvers that they check."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, optimize, special

from benchmarks.problems.datasets import Array

MIXTURE_GAP = 1e-6  # An accepted mixture has a value within this of the lower bound.
_ATOL_FACTORS = {"float32": 1e-5, "float64": 1e-10}


@dataclass(frozen=True)
class AccuracyTarget:
    """The criterion ``value - reference <= rtol * value + atol`` for accepting a solution."""

    reference: float  # a proven lower bound on the optimum
    rtol: float
    atol: float

    def is_met_by(self, value: float) -> bool:
        """Return whether the discrepancy `value` is finite and meets the criterion."""
        return bool(np.isfinite(value) and value - self.reference <= self.rtol * value + self.atol)

    @property
    def tolerance(self) -> float:
        """The approximate maximum of ``value - reference`` for an accepted value."""
        return self.rtol * self.reference + self.atol


class SolutionVerifier:
    """Recomputes the discrepancy of weights, and the lower bound that a witness proves."""

    def __init__(self, source: Array, target: Array) -> None:
        self.source, self.target = source, target
        self.target_moment = target.T @ target / len(target)
        self.initial_value = self.compute_value(np.ones(len(source)))

    def compute_value(self, weights: ArrayLike) -> float:
        """Return the discrepancy of the clipped, normalized weights, or NaN for an invalid sum."""
        z = np.maximum(np.asarray(weights, dtype=np.float64).ravel(), 0)
        if not 0 < z.sum() < np.inf:
            return np.nan
        difference = self.target_moment - (self.source.T * (z / z.sum())) @ self.source
        return float(np.abs(np.linalg.eigvalsh(difference)).max())

    def compute_lower_bound(
        self,
        values: ArrayLike,
        vectors: ArrayLike,
        min_effective_fraction: float | None = None,
        max_weight_ratio: float | None = None,
    ) -> float:
        """Return the bound that ``U = vectors diag(values) vectors'`` proves, at any scale."""
        basis = np.asarray(vectors, dtype=np.float64)
        witness = (basis * np.asarray(values, dtype=np.float64)) @ basis.T
        if not np.isfinite(witness).all() or not witness.any():
            return 0.0
        witness /= np.abs(np.linalg.eigvalsh(witness)).sum()
        quadratic_forms = np.sum((self.source @ witness) * self.source, axis=1)
        support = quadratic_forms.max()
        if min_effective_fraction is not None or max_weight_ratio is not None:
            uniform = np.full(len(self.source), 1 / len(self.source))
            support = evaluate_support_function(
                quadratic_forms, uniform, min_effective_fraction, max_weight_ratio
            )
        return max(float(np.sum(witness * self.target_moment) - support), 0.0)

    def compute_default_atol(self, dtype: str) -> float:
        """Return an upper bound on discjax's default `atol` for these samples in `dtype`."""
        mean = self.target.mean(axis=0)
        centered = self.target - mean
        max_variance = np.linalg.eigvalsh(centered.T @ centered / len(centered))[-1]
        rounding_error = (
            4 * float(np.finfo(dtype).eps) * np.linalg.norm(mean) * np.sqrt(max_variance)
        )
        return float(_ATOL_FACTORS[dtype] * max(self.initial_value, max_variance) + rounding_error)


class MixtureVerifier:
    """Recomputes the sample estimate of ``D_order(P || Q_weights)``, and bounds its minimum."""

    def __init__(self, log_sources: Array, log_target: Array, order: float) -> None:
        self.ratios = np.exp(log_sources - log_target[:, None])
        self.order = order

    def compute_value(self, weights: Array | list[float]) -> float:
        """Return the estimate for the weights, after clipping them at 0 and normalizing them."""
        weights = np.maximum(weights, 0)
        with np.errstate(divide="ignore", invalid="ignore"):
            log_ratios = -np.log(self.ratios @ (weights / weights.sum()))
        if self.order == 1:
            return float(log_ratios.mean())
        if self.order == np.inf:
            return float(log_ratios.max())
        return float(
            special.logsumexp((self.order - 1) * log_ratios, b=1 / len(log_ratios))
            / (self.order - 1)
        )

    def compute_reference_bounds(self) -> tuple[float, float]:
        """Return a lower bound on the optimum, and the value of a feasible solution.

        The lower bound is evaluated from a dual certificate, so it is valid without convergence.
        """
        if self.order == np.inf:
            weights, row_indices, multipliers = self._solve_by_cutting_planes()
            # The minimum ratio of any mixture is at most its average under the multipliers.
            average = multipliers @ self.ratios[row_indices] / multipliers.sum()
            return float(-np.log(average.max())), self.compute_value(weights)
        weights = self._solve_by_newton()
        value = self.compute_value(weights)
        return value - float(np.log(self._compute_derivatives(weights)[0].max())), value

    def _compute_derivatives(self, weights: Array) -> tuple[Array, Array]:
        """Return the negative gradient, and each row's weight in the Hessian."""
        mixture = self.ratios @ weights
        row_weights = special.softmax((1 - self.order) * np.log(mixture))
        return (row_weights / mixture) @ self.ratios, row_weights / mixture**2

    def _solve_by_newton(self) -> Array:
        """Return the optimal weights of a finite order, by sequential quadratic programming."""
        # Scaling the weights by c lowers the value by log c, so adding their sum to the
        # objective replaces the constraint, and each step is a nonnegative least-squares problem.
        source_count = self.ratios.shape[1]
        weights = np.full(source_count, 1 / source_count)
        for _ in range(100):
            negative_gradient, curvature = self._compute_derivatives(weights)
            if negative_gradient.max() <= 1 + MIXTURE_GAP / 1000:
                break
            hessian = self.order * (self.ratios.T * curvature) @ self.ratios
            hessian -= (self.order - 1) * np.outer(negative_gradient, negative_gradient)
            hessian += np.diag(1e-10 * (1 + np.diag(hessian)))
            factor = linalg.cholesky(hessian)
            right_side = factor @ weights + linalg.solve_triangular(
                factor, negative_gradient - 1, trans="T"
            )
            candidate = optimize.nnls(factor, right_side, maxiter=100 * source_count)[0]
            # A damped step keeps the mixture density positive at rows that only one source covers.
            step_size = 0.9 if negative_gradient.max() > 1.01 else 1.0
            direction, max_value = candidate - weights, self.compute_value(weights) + 1e-14
            while step_size > 1e-9:
                if self.compute_value(weights + step_size * direction) <= max_value:
                    break
                step_size /= 2
            weights = weights + step_size * direction
            weights /= weights.sum()
        return weights

    def _solve_by_cutting_planes(self) -> tuple[Array, np.ndarray, Array]:
        """Solve the linear program of order infinity, adding violated rows until none remain.

        Return the weights, the indices of the added rows, and their multipliers.
        """
        source_count = self.ratios.shape[1]
        mixture = self.ratios.mean(axis=1)
        row_indices = np.empty(0, dtype=int)
        while True:
            row_indices = np.union1d(row_indices, np.argsort(mixture)[: 100 + source_count])
            solution = optimize.linprog(
                np.ones(source_count), -self.ratios[row_indices], -np.ones(len(row_indices))
            )
            mixture = self.ratios @ solution.x
            if mixture.min() >= mixture[row_indices].min():
                return solution.x, row_indices, np.maximum(-solution.ineqlin.marginals, 0)


def evaluate_support_function(
    scores: Array,
    reference: Array,
    min_effective_fraction: float | None = None,
    max_weight_ratio: float | None = None,
) -> float:
    """Return the maximum of ``scores @ z`` over the feasible weights z.

    Numerical error can only increase the result, so lower bounds derived from it remain valid.
    """
    if min_effective_fraction == 1 or max_weight_ratio == 1:
        return float(reference @ scores)
    max_ratios = np.minimum(1 / reference, np.inf if max_weight_ratio is None else max_weight_ratio)
    order = np.argsort(-scores)
    cumulative_mass = np.minimum(np.cumsum((max_ratios * reference)[order]), 1)
    greedy_value = float(np.diff(cumulative_mass, prepend=0) @ scores[order])
    max_score, score_range = scores.max(), np.ptp(scores)
    if min_effective_fraction is None or score_range == 0:
        return greedy_value
    scaled_scores = (scores - max_score) / score_range
    dual_value = _minimize_lagrange_dual(
        scaled_scores, reference, min_effective_fraction, max_ratios
    )
    return min(greedy_value, max_score + score_range * dual_value)


def compute_gaussian_features(
    source: Array, target: Array, bandwidth: float
) -> tuple[Array, Array]:
    """Return each sample's rows of the Cholesky factor of the pooled Gaussian Gram matrix."""
    points = np.vstack([source, target]) / bandwidth
    half_squared_norms = np.sum(points**2, axis=1) / 2
    gram = np.exp(points @ points.T - half_squared_norms[:, None] - half_squared_norms[None, :])
    factor = np.linalg.cholesky(gram + 1e-12 * np.eye(len(gram)))
    return factor[: len(source)], factor[len(source) :]


def _minimize_lagrange_dual(
    scores: Array, reference: Array, min_effective_fraction: float, max_ratios: Array
) -> float:
    """Minimize the dual of the effective-size constraint, for `scores` in [-1, 0].

    The primal variables are the ratios ``z / reference``, each at most its entry of `max_ratios`.
    """

    def evaluate_dual(log_multiplier: float) -> float:
        multiplier = np.exp(log_multiplier)

        def compute_ratios(threshold: float) -> Array:
            return np.clip((scores - threshold) / multiplier, 0, max_ratios)

        threshold = optimize.brentq(
            lambda threshold: reference @ compute_ratios(threshold) - 1,
            -1 - 2 * multiplier,
            0,
            xtol=1e-16,
            maxiter=500,
        )
        ratios = compute_ratios(threshold)
        lagrangian_terms = ratios * (scores - threshold - multiplier * ratios / 2)
        return threshold + multiplier / (2 * min_effective_fraction) + reference @ lagrangian_terms

    if max_ratios.max() <= 1:
        return float(reference @ scores)
    return optimize.minimize_scalar(evaluate_dual, bounds=(-30, 12), options={"xatol": 1e-10}).fun
