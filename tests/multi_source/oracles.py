"""Reference implementations in mpmath, NumPy and SciPy, independent of discjax."""

import itertools

import mpmath
import numpy as np
from scipy import optimize, special


def _normalize_masses(values, log_space):
    masses = [mpmath.exp(float(v)) if log_space else mpmath.mpf(float(v)) for v in values]
    total = mpmath.fsum(masses)
    return [mass / total for mass in masses]


@mpmath.workdps(50)
def compute_entropy(p, alpha, log_space=False):
    p, alpha = [mass for mass in _normalize_masses(p, log_space) if mass], mpmath.mpf(float(alpha))
    if alpha == 1:
        return float(-mpmath.fsum(mass * mpmath.log(mass) for mass in p))
    if alpha == mpmath.inf:
        return float(-mpmath.log(max(p)))
    return float(mpmath.log(mpmath.fsum(mass**alpha for mass in p)) / (1 - alpha))


@mpmath.workdps(50)
def compute_divergence(p, q, alpha, log_space=False):
    alpha = mpmath.mpf(float(alpha))
    support = [
        (a, b) for a, b in zip(*(_normalize_masses(x, log_space) for x in (p, q)), strict=True) if a
    ]
    shared = [(a, b) for a, b in support if b]
    if not shared or (alpha >= 1 and len(shared) < len(support)):
        return np.inf
    if alpha == 1:
        return float(mpmath.fsum(a * mpmath.log(a / b) for a, b in shared))
    if alpha == mpmath.inf:
        return float(mpmath.log(max(a / b for a, b in shared)))
    return float(mpmath.log(mpmath.fsum(b * (a / b) ** alpha for a, b in shared)) / (alpha - 1))


def compute_exponential_mean(logs, masses, alpha):
    """Compute the divergence, given ``log P / Q`` at points of these masses under P."""
    if alpha == 1:
        return masses @ logs
    if alpha == np.inf:
        return logs.max()
    return special.logsumexp((alpha - 1) * logs, b=masses) / (alpha - 1)


def compute_central_difference(function, point, direction, step=1e-5):
    """Compute a central difference of `function` along `direction`."""
    return (function(point + step * direction) - function(point - step * direction)) / (2 * step)


def minimize_on_simplex(objective, start):
    """Minimize `objective`, which returns its value and gradient, with SLSQP."""
    weights = optimize.minimize(
        objective,
        start,
        jac=True,
        method="SLSQP",
        bounds=optimize.Bounds(1e-15, 1),
        constraints={"type": "eq", "fun": lambda z: z.sum() - 1, "jac": np.ones_like},
        options={"ftol": 1e-16, "maxiter": 500},
    ).x
    return weights / weights.sum()


class MixtureOracle:
    """The mixture problem, given the points' masses under P and the ratios ``Q_i / P``."""

    def __init__(self, masses, ratios, alpha):
        self.masses, self.ratios, self.alpha = masses / masses.sum(), ratios, alpha

    @classmethod
    def from_discrete(cls, target, sources, alpha):
        target, sources = np.asarray(target, float), np.asarray(sources, float)
        totals, keep_mask = sources.sum(axis=0), target > 0
        ratios = (
            sources[keep_mask]
            / np.where(totals > 0, totals, 1)
            / target[keep_mask, None]
            * target.sum()
        )
        return cls(target[keep_mask], ratios, alpha)

    @classmethod
    def from_samples(cls, log_sources, alpha, log_target, sample_weights):
        keep_mask = sample_weights > 0
        logs = np.float64(log_sources[keep_mask]) - np.float64(log_target[keep_mask, None])
        return cls(np.float64(sample_weights[keep_mask]), np.exp(logs), alpha)

    def compute_value(self, weights):
        weights = np.asarray(weights, float)
        with np.errstate(divide="ignore"):
            logs = -np.log(self.ratios @ (weights / weights.sum()))
        return compute_exponential_mean(logs, self.masses, self.alpha)

    def _compute_value_and_gradient(self, weights):
        covered = self.ratios.any(axis=1)
        mixture = self.ratios[covered] @ weights
        tilted = special.softmax(np.log(self.masses[covered]) + (1 - self.alpha) * np.log(mixture))
        value = self.compute_value(weights) - np.log(weights.sum())
        return value, -(tilted / mixture) @ self.ratios[covered]

    def find_minimizer(self):
        row_count, source_count = self.ratios.shape
        start = np.full(source_count, 1 / source_count)
        if self.alpha > 100:
            tolerances = {
                "primal_feasibility_tolerance": 1e-10,
                "dual_feasibility_tolerance": 1e-10,
            }
            start = optimize.linprog(
                np.ones(source_count), -self.ratios, -np.ones(row_count), options=tolerances
            ).x
            start /= start.sum()
        return (
            start
            if self.alpha == np.inf
            else minimize_on_simplex(self._compute_value_and_gradient, start)
        )

    def compute_optimum(self):
        return self.compute_value(self.find_minimizer())


def combine_predictions(predictions, log_sources, weights, eta=0.0, log_base_density=None):
    """Apply the smoothed distribution-weighted rule. Leading axes of `weights` are kept."""
    predictions, log_sources = np.float64(predictions), np.float64(log_sources)
    shift = log_sources.max(axis=1)
    densities = np.exp(log_sources - shift[:, None])
    base = densities.mean(axis=1) if log_base_density is None else np.exp(log_base_density - shift)
    weights = np.float64(weights) / np.sum(weights, axis=-1, keepdims=True, dtype=float)
    factors = weights[..., None, :] * densities + eta * base[:, None] / densities.shape[1]
    factors /= factors.sum(axis=-1, keepdims=True)
    subscripts = "...nk,nk->...n" if predictions.ndim == 2 else "...nk,nkc->...nc"
    return np.einsum(subscripts, factors, predictions)


LOSSES = {
    "squared": lambda combined, labels: (combined - labels) ** 2,
    "absolute": lambda combined, labels: np.abs(combined - labels),
    "quartic": lambda combined, labels: (combined - labels) ** 4,
    "cross_entropy": lambda combined, labels: (
        -np.log(combined[..., np.arange(len(labels)), labels])
    ),
}


def compute_source_losses(
    weights, loss, predictions, log_sources, labels, domains, sample_weights, eta
):
    """Compute the combined predictor's mean loss on each source."""
    row_losses = LOSSES[loss](combine_predictions(predictions, log_sources, weights, eta), labels)
    row_weights = (domains[:, None] == np.arange(log_sources.shape[1])) * sample_weights[:, None]
    return row_losses @ (row_weights / row_weights.sum(axis=0, dtype=float))


def make_simplex_grid(source_count, step_count):
    prefixes = [
        x
        for x in itertools.product(range(step_count + 1), repeat=source_count - 1)
        if sum(x) <= step_count
    ]
    return np.array([(*prefix, step_count - sum(prefix)) for prefix in prefixes]) / step_count


def compute_minimax_loss(losses, source_count, refine=False):
    """Minimize the largest of `losses` on a grid, and then locally if `refine` is set."""
    grid = make_simplex_grid(source_count, 60 if source_count == 3 else 1000)
    max_losses = losses(grid).max(axis=1)
    if not refine:
        return max_losses.min()
    solution = optimize.minimize(
        lambda x: x[-1],
        [*grid[max_losses.argmin()], max_losses.min()],
        method="SLSQP",
        bounds=optimize.Bounds(0, np.inf),
        constraints=[
            {"type": "eq", "fun": lambda x: x[:-1].sum() - 1},
            {"type": "ineq", "fun": lambda x: x[-1] - losses(x[:-1])},
        ],
        options={"ftol": 1e-14},
    )
    return losses(solution.x[:-1]).max()
