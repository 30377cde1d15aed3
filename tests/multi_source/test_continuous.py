"""The closed form for Gaussians, and the estimate from samples."""

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

import discjax as dj
from tests.multi_source import oracles
from tests.multi_source.checks import DTYPES, call_batch, call_in_dtype, get_epsilon
from tests.problems import replace_entry

INF = np.inf
NARROW = (np.array([0.3, -0.2]), np.array([[0.6, 0.2], [0.2, 0.5]]))
WIDE = (np.array([-0.4, 0.5]), np.array([[1.5, -0.3], [-0.3, 1.2]]))
GRID = np.stack(np.meshgrid(*[np.linspace(-14, 14, 225)] * 2), axis=-1).reshape(-1, 2)


def integrate_divergence(mean_p, covariance_p, mean_q, covariance_q, alpha):
    p, q = map(stats.multivariate_normal, (mean_p, mean_q), (covariance_p, covariance_q))
    if alpha == INF:
        return -optimize.minimize(lambda x: q.logpdf(x) - p.logpdf(x), mean_p, tol=1e-9).fun
    log_p = p.logpdf(GRID)
    logs, masses = log_p - q.logpdf(GRID), special.softmax(log_p)
    if 0 < abs(alpha - 1) < 1e-3:
        return np.log1p(masses @ np.expm1((alpha - 1) * logs)) / (alpha - 1)
    return oracles.compute_exponential_mean(logs, masses, alpha)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-5), (np.float64, 1e-9)])
@pytest.mark.parametrize("alpha", [0.0, 0.1, 0.5, 1 - 1e-6, 1.0, 1 + 1e-6, 2.0, 20.0, INF])
def test_gaussian_agrees_with_quadrature(alpha, dtype, rtol):
    value = call_in_dtype(dtype, dj.gaussian_renyi_divergence, *NARROW, *WIDE, alpha)
    assert value.dtype == dtype
    assert value == pytest.approx(integrate_divergence(*NARROW, *WIDE, alpha), rel=rtol, abs=1e-12)


@pytest.mark.parametrize("dtype", DTYPES)
def test_gaussian_is_infinite_exactly_where_the_integral_diverges(dtype):
    def compute_divergence(alpha):
        wide, narrow = np.diag([2.0, 0.5]), np.eye(2)
        return call_in_dtype(
            dtype, dj.gaussian_renyi_divergence, WIDE[0], wide, WIDE[0], narrow, alpha
        )

    assert np.isfinite(compute_divergence(1.999))
    assert [compute_divergence(alpha) for alpha in (2.001, 5000.0, INF)] == [INF] * 3


@pytest.mark.parametrize("alpha", [0.5, 1.0, 5000.0, INF])
def test_gaussians_with_equal_covariances_match_the_closed_form(alpha):
    shift = np.array([3.0, 0.0])
    shifted, unshifted = (
        call_in_dtype(
            np.float32, dj.gaussian_renyi_divergence, 0 * shift, np.eye(2), m, np.eye(2), alpha
        )
        for m in (shift, 0 * shift)
    )
    assert shifted == pytest.approx(4.5 * alpha, rel=1e-5)
    assert unshifted == 0


def test_gaussian_under_vmap_returns_nan_for_invalid_elements():
    names = ("mean_p", "covariance_p", "mean_q", "covariance_q", "alpha", "base")
    valid = dict(zip(names, (*NARROW, *WIDE, 2.0, 2.0), strict=True))
    invalid = [
        {"alpha": -1.0},
        {"mean_p": np.array([0, np.nan])},
        {"covariance_p": np.diag([1.0, -1.0])},
        {"covariance_q": np.diag([1.0, -1.0])},
        {"base": 1.0},
    ]
    first, *invalid_results = call_batch(
        dj.gaussian_renyi_divergence, [valid, *(valid | b for b in invalid)]
    )
    assert first == pytest.approx(integrate_divergence(*NARROW, *WIDE, 2) / np.log(2), rel=1e-5)
    assert np.isnan(invalid_results).all()


gaussian_gradient = jax.jit(jax.grad(dj.gaussian_renyi_divergence, range(5)))


@pytest.mark.parametrize("alpha", [0.5, 1.0, 2.0])
@pytest.mark.parametrize("spherical", [False, True])  # Then the eigenvalues repeat.
def test_gaussian_gradient_matches_finite_differences(spherical, alpha):
    rng = np.random.default_rng(0)
    point = [*NARROW, *WIDE, alpha]
    if spherical:
        point[1], point[3] = 0.5 * np.eye(2), np.eye(2)
    for i, gradient in enumerate(call_in_dtype(np.float64, gaussian_gradient, *point)):
        direction = np.asarray(rng.normal(size=np.shape(point[i])))
        direction = direction + direction.T
        expected = oracles.compute_central_difference(
            lambda x, i=i: integrate_divergence(*point[:i], x, *point[i + 1 :]), point[i], direction
        )
        assert np.sum(gradient * direction) == pytest.approx(expected, rel=1e-5)


def test_gaussians_of_different_dimensions_raise():
    with pytest.raises(ValueError, match=r"\b3\b"):
        dj.gaussian_renyi_divergence(*NARROW, np.zeros(3), np.eye(3), 2)


def make_samples(row_count=5000):
    rng = np.random.default_rng(1)
    x = rng.normal(size=row_count)
    return {
        "log_p": stats.norm.logpdf(x),
        "log_q": stats.norm.logpdf(x, 0.5),
        "sample_weights": rng.uniform(0.5, 2, row_count),
    }


def estimate_with_numpy(log_p, log_q, sample_weights, alpha):
    return oracles.compute_exponential_mean(
        log_p - log_q, sample_weights / sample_weights.sum(), alpha
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("alpha", [0.1, 0.5, 1.0, 2.0, 20.0, 5000.0, INF])
def test_estimate_and_effective_size_match_numpy(alpha, dtype):
    sample = make_samples()
    result = call_in_dtype(dtype, dj.renyi_divergence_from_samples, **sample, alpha=alpha)
    logs = sample["log_p"] - sample["log_q"]
    tilted = special.softmax(np.log(sample["sample_weights"]) + (min(alpha, 1e9) - 1) * logs)
    eps = get_epsilon(dtype)
    assert result.value == pytest.approx(estimate_with_numpy(**sample, alpha=alpha), abs=32 * eps)
    assert result.effective_size == pytest.approx(1 / np.sum(tilted**2), rel=1000 * eps)


@pytest.mark.parametrize("alpha", [0.5, 1 - 1e-6, 1.0, 1 + 1e-6, 2.0])
def test_estimate_is_near_the_gaussian_divergence(alpha):
    result = call_in_dtype(
        np.float32, dj.renyi_divergence_from_samples, **make_samples(), alpha=alpha
    )
    assert result.value == pytest.approx(alpha / 8, abs=0.03)


def test_estimate_under_vmap_with_padded_shifted_and_invalid_elements():
    valid = make_samples(20) | {"alpha": 2.0}
    valid["sample_weights"][0] = 0
    padded = valid | {"log_p": replace_entry(valid["log_p"], 0, np.nan)}
    shifted = valid | {name: valid[name] - 1e4 for name in ("log_p", "log_q")}
    uncovered = valid | {"log_q": replace_entry(valid["log_q"], 1, -INF)}
    entries = [("log_p", -INF), ("log_p", np.nan), ("log_q", np.nan), ("sample_weights", -1)]
    invalid = [valid | {name: replace_entry(valid[name], 1, entry)} for name, entry in entries]
    elements = [valid, padded, shifted, uncovered, valid | {"alpha": -1.0}, *invalid]
    values = [result.value for result in call_batch(dj.renyi_divergence_from_samples, elements)]
    assert values[:2] == pytest.approx([estimate_with_numpy(**valid)] * 2, abs=1e-5)
    assert values[2] == pytest.approx(
        estimate_with_numpy(**valid), abs=1e-3
    )  # float32's spacing at 1e4
    assert values[3] == INF
    assert np.isnan(values[4:]).all()


estimate_gradient = jax.jit(jax.grad(lambda a: dj.renyi_divergence_from_samples(**a).value))


@pytest.mark.parametrize("alpha", [0.5, 1.0, 2.0, INF])
def test_estimate_gradient_matches_finite_differences(alpha):
    point, rng = make_samples(20) | {"alpha": alpha}, np.random.default_rng(2)
    for name, gradient in call_in_dtype(np.float64, estimate_gradient, point).items():
        direction = rng.normal(size=np.shape(point[name]))
        expected = oracles.compute_central_difference(
            lambda x, name=name: estimate_with_numpy(**point | {name: x}),
            point[name],
            direction,
            step=1e-3,
        )
        assert np.sum(gradient * direction) == pytest.approx(expected, rel=1e-4, abs=1e-9)
