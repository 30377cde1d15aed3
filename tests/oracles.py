"""Reference results from NumPy and SciPy, sharing no code with discjax.

Sums are taken about the target's mean and in extended precision, so that they can verify a float64
solver on data far from the origin.
"""

import numpy as np

from benchmarks.problems.verify import evaluate_support_function

# The relative part of the default absolute tolerance.
RELATIVE_ROUNDING = {np.dtype(np.float32): 1e-5, np.dtype(np.float64): 1e-10}


def normalize_weights(weights):
    weights = np.asarray(weights, np.longdouble)
    return weights / weights.sum()


def compute_spectral_norm(matrix):
    return float(np.abs(np.linalg.eigvalsh(np.asarray(matrix, float))).max())


def compute_target_moments(problem):
    """Compute the target's mean and covariance."""
    unmasked = problem.drop_masked_rows()
    weights = normalize_weights(unmasked.target_weights)
    mean = weights @ unmasked.target
    centered = unmasked.target - mean
    return mean, (centered.T * weights) @ centered


def compute_moment_difference(problem, weights):
    """Compute M(z), for z the normalized `weights`."""
    mean, covariance = compute_target_moments(problem)
    row_mask = np.asarray(weights) != 0
    z, centered = normalize_weights(weights)[row_mask], problem.source[row_mask] - mean
    cross = np.outer(mean, z @ centered)
    return (covariance - (centered.T * z) @ centered - cross - cross.T).astype(float)


def compute_discrepancy(problem, weights=None):
    weights = problem.source_weights if weights is None else weights
    return compute_spectral_norm(compute_moment_difference(problem, weights))


def compute_max_default_atol(problem, dtype):
    """Compute an upper limit on the default absolute tolerance."""
    mean, covariance = compute_target_moments(problem)
    variance = compute_spectral_norm(covariance)
    rounding = 4 * float(np.finfo(dtype).eps) * float(np.linalg.norm(mean)) * np.sqrt(variance)
    return (
        RELATIVE_ROUNDING[np.dtype(dtype)] * max(compute_discrepancy(problem), variance) + rounding
    )


def compute_trace_power(matrix, p):
    """Compute G_p and its gradient."""
    eigenvalues, vectors = np.linalg.eigh(np.asarray(matrix, float))
    maximum = np.abs(eigenvalues).max()
    ratios = np.abs(eigenvalues) / maximum
    total = np.sum(ratios ** (2 * p))
    gradient_values = maximum * total ** (1 / p - 1) * np.sign(eigenvalues) * ratios ** (2 * p - 1)
    return maximum**2 * total ** (1 / p) / 2, (vectors * gradient_values) @ vectors.T


def compute_witness_bound(problem, values, vectors):
    """Compute the lower bound on the optimum that any witness proves."""
    values, vectors = np.asarray(values, np.longdouble), np.asarray(vectors, np.longdouble)
    witness = (vectors * values) @ vectors.T
    nuclear_norm = np.abs(np.linalg.eigvalsh(witness.astype(float))).sum()
    if nuclear_norm == 0:
        return 0.0
    unmasked = problem.drop_masked_rows()
    mean, covariance = compute_target_moments(unmasked)
    centered = unmasked.source - mean
    scores = np.sum((centered @ witness) * (centered + 2 * mean), axis=1).astype(float)
    limits = problem.min_effective_fraction, problem.max_weight_ratio
    support = evaluate_support_function(scores, unmasked.reference, *limits)
    return max(0.0, (float(np.sum(witness * covariance)) - support) / nuclear_norm)


def compute_one_dimensional_optimum(problem):
    """Compute the distance from M0 to the range of the squares of one unconstrained column."""
    unmasked = problem.drop_masked_rows()
    squares = unmasked.source[:, 0] ** 2
    target_moment = float(normalize_weights(unmasked.target_weights) @ unmasked.target[:, 0] ** 2)
    return max(0.0, squares.min() - target_moment, target_moment - squares.max())


def compute_orthogonal_optimum(squared_norms, target_diagonal):
    """Minimize `max |b_i - a_i z_i|` over the simplex, for sources along M0's eigenvectors.

    The value t is feasible when the intervals `(b_i -+ t) / a_i`, clipped at 0, admit a sum of 1.
    """
    a, b = np.asarray(squared_norms, float), np.asarray(target_diagonal, float)
    if np.sum(b / a) <= 1:
        return (1 - np.sum(b / a)) / np.sum(1 / a)
    order = np.argsort(-b)
    return float(np.max((np.cumsum((b / a)[order]) - 1) / np.cumsum(1 / a[order])))
