"""NumPy oracles for distributions on finitely many points, which lie along the last axis."""

import numpy as np

INF = np.inf


def make_bernoulli(probability):
    """Return the distribution (probability, 1 - probability)."""
    return np.stack([probability, 1 - np.asarray(probability)], axis=-1)


def compute_divergence(p, q, alpha):
    """Compute the Renyi divergence for a positive `q`. `alpha` broadcasts over leading axes."""
    alpha = np.asarray(alpha, float)
    rate = np.where((alpha == 1) | (alpha == INF), 1, alpha - 1)
    with np.errstate(divide="ignore"):
        log_ratios = np.log(np.where(p > 0, p, q) / q)
        general = np.logaddexp.reduce(np.log(p) + rate[..., None] * log_ratios, axis=-1) / rate
    return np.select(
        [alpha == 1, alpha == INF], [compute_mean(p, log_ratios), log_ratios.max(axis=-1)], general
    )


def compute_mean(distribution, values):
    return np.sum(distribution * values, axis=-1)


def mix_sources(weights, sources):
    """Mix `sources` of shape (..., k, n) by `weights` of shape (..., k)."""
    return np.sum(weights[..., None] * sources, axis=-2)


def combine_predictions(weights, predictions):
    """Average `predictions` by unnormalized `weights`, both of shape (..., k, n)."""
    return np.sum(weights * predictions, axis=-2) / np.sum(weights, axis=-2)


def compute_r_norm(sources, r):
    """Compute the r-norm over the sources, at each point."""
    maximum = sources.max(axis=-2)
    r = np.asarray(r, float)[..., None]
    return maximum * np.sum((sources / maximum[..., None, :]) ** r[..., None], axis=-2) ** (1 / r)


def evaluate_lemma_1(loss, divergence, alpha, max_loss):
    """Evaluate the bound as published, which may exceed `max_loss`."""
    return (np.exp(divergence) * loss) ** (1 - 1 / alpha) * max_loss ** (1 / alpha)
