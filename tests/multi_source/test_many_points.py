"""Inputs large enough for the blockwise passes and the streamed mixture problem."""

import jax
import numpy as np
import pytest
from scipy import special

import discjax as dj
from tests.checks import use_precision
from tests.multi_source import oracles

pytestmark = pytest.mark.slow

ROW_COUNT, SOURCE_COUNT = 200_000, 4


@pytest.fixture(scope="module")
def log_densities():
    x = np.random.default_rng(0).normal(0.3, 0.9, ROW_COUNT)
    means = np.linspace(-1.5, 1.5, SOURCE_COUNT)
    return -((x[:, None] - means) ** 2) / 2, -(((x - 0.3) / 0.9) ** 2) / 2 - np.log(0.9)


def assert_certified(result, log_sources, log_target, masses, alpha, atol):
    """Recompute the value, the effective size and the first-order certificate."""
    row_mask = masses > 0
    log_sources, log_mass = log_sources[row_mask], np.log(masses[row_mask] / masses.sum())
    log_mixture = special.logsumexp(log_sources, b=np.asarray(result.weights, float), axis=1)
    ratios = log_target[row_mask] - log_mixture
    tilt = special.softmax(log_mass + (alpha - 1) * ratios)
    value = (
        tilt @ ratios
        if alpha == 1
        else special.logsumexp(log_mass + (alpha - 1) * ratios) / (alpha - 1)
    )
    assert result.converged
    assert float(result.value) == pytest.approx(value, abs=atol)
    assert float(result.effective_size) == pytest.approx(1 / np.sum(tilt**2), rel=1e-3)
    assert np.log(np.max(tilt @ np.exp(log_sources - log_mixture[:, None]))) <= 1.2 * atol


@pytest.mark.parametrize("alpha", [0.5, 1, 1.01, 2, 20])
@pytest.mark.parametrize("edge_case", ["none", "padding", "source with mass in one row"])
def test_fit_from_samples_is_certified(log_densities, alpha, edge_case):
    log_sources, log_target = (x.astype(np.float32) for x in log_densities)
    masses = np.random.default_rng(1).uniform(0.5, 1, ROW_COUNT)
    if edge_case == "padding":
        masses[-1000:], log_sources[-1000:] = 0, np.nan
    if edge_case == "source with mass in one row":
        log_sources[:, 0] = log_sources[7] = -np.inf
        log_sources[7, 0] = 0
    result = dj.fit_mixture_from_samples(
        log_sources, alpha, log_target=log_target, sample_weights=masses
    )
    assert_certified(
        result, log_sources.astype(float), log_target.astype(float), masses, alpha, 1e-5
    )


@pytest.mark.parametrize("alpha", [1, 2])
def test_fit_on_unnormalized_grid_is_certified(alpha):
    x = np.linspace(-6, 6, ROW_COUNT)
    target = 7 * np.exp(-(((x - 0.3) / 0.9) ** 2) / 2) * (np.abs(x) < 5)
    sources = np.exp(-((x[:, None] - np.linspace(-1.5, 1.5, SOURCE_COUNT)) ** 2) / 2) * [
        1,
        1e3,
        1e-3,
        0,
    ]
    with use_precision(np.float64), np.errstate(divide="ignore"):
        result = jax.device_get(dj.fit_mixture(target, sources, alpha))
        logs = np.log(sources[:, :3] / sources[:, :3].sum(axis=0)), np.log(target / target.sum())
    assert result.weights[3] == 0
    assert_certified(result._replace(weights=result.weights[:3]), *logs, target, alpha, 1e-8)


@pytest.mark.parametrize("name", ["log_sources", "log_target", "sample_weights"])
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
def test_non_finite_value_outside_the_subsample_raises(log_densities, name, invalid_value):
    arrays = (x.astype(np.float32) for x in (*log_densities, np.ones(ROW_COUNT)))
    arguments = dict(zip(["log_sources", "log_target", "sample_weights"], arrays, strict=True))
    arguments[name][7] = invalid_value
    with pytest.raises(ValueError, match=name):
        dj.fit_mixture_from_samples(alpha=2, **arguments)


@pytest.mark.parametrize("alpha", [0.7, 1, 2, 3.5])
def test_divergence_of_long_vectors_matches_numpy(alpha):
    p, q = np.random.default_rng(2).dirichlet(np.full(ROW_COUNT, 5.0), size=(2, 5))
    expected = (
        special.rel_entr(p, q).sum(axis=1)
        if alpha == 1
        else np.log(np.sum(p**alpha * q ** (1 - alpha), axis=1)) / (alpha - 1)
    )
    np.testing.assert_allclose(dj.renyi_divergence(p, q, alpha), expected, rtol=1e-5)
    np.testing.assert_allclose(
        jax.vmap(dj.renyi_divergence, (0, 0, None))(p, q, alpha), expected, rtol=1e-5
    )


def test_fit_is_invariant_to_tiny_totals(log_densities):
    sources, target = (np.exp(x).astype(np.float32) for x in log_densities)
    unscaled = dj.fit_mixture(target, sources, 1)
    tiny = dj.fit_mixture(target * 1e-20, sources * np.float32([1, 1, 1e-20, 1]), 1)
    assert tiny.converged
    assert float(tiny.value) == pytest.approx(float(unscaled.value), abs=2e-5)
    assert dj.fit_mixture(target, sources, 1, init=unscaled.weights).num_steps == 0


@pytest.mark.parametrize("alpha", [0.5, 1, 1.2, 3.5])
def test_large_batch_of_short_distributions_matches_numpy(alpha):
    p = np.random.default_rng(3).dirichlet(np.full(16, 2.0), size=50_001)
    p[-1, 1:], p[-1, 0] = 0, 1
    expected = (
        special.entr(p).sum(axis=1)
        if alpha == 1
        else np.log(np.sum(p**alpha, axis=1)) / (1 - alpha)
    )
    np.testing.assert_allclose(dj.renyi_entropy(3 * p, alpha), expected, rtol=1e-5, atol=1e-7)
    from_uniform = dj.renyi_divergence(p, np.ones(16), alpha)
    np.testing.assert_allclose(from_uniform, np.log(16) - expected, rtol=1e-5)


@pytest.mark.parametrize("alpha", [0.5, 1, 2])
def test_estimate_ignores_blocks_of_padding(alpha):
    rng = np.random.default_rng(4)
    ratios, masses = np.sort(rng.normal(size=4 * ROW_COUNT)), rng.random(4 * ROW_COUNT)
    row_mask = np.arange(4 * ROW_COUNT) > 3 * ROW_COUNT // 2
    valid_ratios, mass = ratios[row_mask], masses[row_mask] / masses[row_mask].sum()
    rate = alpha - 1
    expected = (
        special.logsumexp(rate * valid_ratios, b=mass) / rate if rate else mass @ valid_ratios
    )
    estimate = dj.renyi_divergence_from_samples(
        np.where(row_mask, ratios, np.nan), 0 * ratios, alpha, sample_weights=masses * row_mask
    )
    assert float(estimate.value) == pytest.approx(expected, rel=1e-5)


def test_combining_many_rows_under_vmap(log_densities):
    log_sources, weights = log_densities[0], np.array([[1.0, 2, 3, 4], [0, 1, 0, 1]])
    predictions = np.random.default_rng(5).random((ROW_COUNT, SOURCE_COUNT, 2))
    combined = jax.vmap(lambda z: dj.combine(predictions, log_sources, z, eta=0.1))(weights)
    expected = oracles.combine_predictions(predictions, log_sources, weights, eta=0.1)
    np.testing.assert_allclose(combined, expected, atol=1e-5)
