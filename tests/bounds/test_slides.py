"""The slides' guarantees against fitted models, and the counterexamples of docs/guarantees.md."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx  # noqa: PT013
from scipy.optimize import minimize, minimize_scalar

import discjax as dj
from discjax import bounds

TRIAL_COUNT = 300


def compute_second_moment(x, weights):
    return np.einsum("tn,tni,tnj->tij", weights, x, x)


def predict_labels(x, coefficients):
    return np.einsum("tni,ti->tn", x, coefficients)


def fit_ridge(x, y, weights, regularization):
    matrix = compute_second_moment(x, weights) + regularization[:, None, None] * np.eye(x.shape[-1])
    return np.linalg.solve(matrix, np.einsum("tn,tni->ti", weights * y, x)[..., None])[..., 0]


def compute_norms(vectors):
    return np.linalg.norm(vectors, axis=-1)


class RidgeProblems:
    """Labeled samples in the plane, from nearly equal to far apart, and ridge fits to each."""

    def __init__(self):
        rng = np.random.default_rng(0)
        shift, noise, self.regularization = 10 ** rng.uniform(-2, [[0], [0], [1]], (3, TRIAL_COUNT))
        self.x = rng.normal(size=(TRIAL_COUNT, 6, 2))
        self.xt = self.x + shift[:, None, None] * rng.normal(size=self.x.shape)
        self.true_coefficients = rng.normal(size=(TRIAL_COUNT, 2))
        self.y, self.yt = (
            predict_labels(x, self.true_coefficients)
            + noise[:, None] * rng.normal(size=(TRIAL_COUNT, 6))
            for x in (self.x, self.xt)
        )
        self.u = np.full((TRIAL_COUNT, 6), 1 / 6)
        self.z = self.u * np.exp(shift[:, None] * rng.normal(size=(TRIAL_COUNT, 6)))
        self.z /= self.z.sum(axis=1, keepdims=True)
        self.difference = compute_second_moment(self.xt, self.u) - compute_second_moment(
            self.x, self.z
        )
        self.norm = np.linalg.norm(self.difference, 2, axis=(1, 2))
        self.h = fit_ridge(self.x, self.y, self.z, self.regularization)
        self.ht = fit_ridge(self.xt, self.yt, self.u, self.regularization)
        self.radius = np.maximum(compute_norms(self.h), compute_norms(self.ht))

    def compute_delta(self):
        samples = self.x, self.y, self.xt, self.yt, 3 * self.z
        return np.asarray(bounds.label_discrepancy(*samples, radius=self.radius))


@pytest.fixture(scope="module")
def problems():
    return RidgeProblems()


def assert_tight_bound(actual, bound, *, min_ratio):
    """Assert that `bound` holds, and that ``actual / bound`` exceeds `min_ratio` in some trial."""
    assert min_ratio < np.max(actual / np.asarray(bound)) <= 1 + 1e-4


def test_squared_loss_on_the_target(problems):
    def compute_loss(x, weights, h, labels):
        return np.sum(weights * (predict_labels(x, h) - labels) ** 2, axis=1)

    best_source_fit = fit_ridge(problems.x, problems.y, problems.z, np.zeros(TRIAL_COUNT))
    bound = bounds.adapted_squared_loss(
        compute_loss(
            problems.x, problems.z, problems.h, predict_labels(problems.x, best_source_fit)
        ),
        problems.norm,
        radius=problems.radius,
        best_target_loss=compute_loss(problems.xt, problems.u, problems.ht, problems.yt),
        best_disagreement=compute_loss(
            problems.x, problems.z, best_source_fit, predict_labels(problems.x, problems.ht)
        ),
    )
    assert_tight_bound(
        compute_loss(problems.xt, problems.u, problems.h, problems.yt), bound, min_ratio=0.5
    )

    on_target = compute_loss(
        problems.xt, problems.u, problems.h, predict_labels(problems.xt, problems.true_coefficients)
    )
    on_source = compute_loss(
        problems.x, problems.z, problems.h, predict_labels(problems.x, problems.true_coefficients)
    )
    bound = bounds.loss_difference(
        problems.norm, radius=np.maximum(problems.radius, compute_norms(problems.true_coefficients))
    )
    assert_tight_bound(np.abs(on_target - on_source), bound, min_ratio=0.15)


def test_zero_one_loss_on_the_target(problems):
    rng = np.random.default_rng(1)
    x, xt = problems.x[..., 0], problems.xt[..., 0]
    thresholds = np.concatenate([x, xt], axis=1)[..., None]
    on_source, on_target = x[:, None] >= thresholds, xt[:, None] >= thresholds
    trial = np.arange(TRIAL_COUNT)

    def compute_error_rates(predictions, labels, weights):
        return np.sum(weights[:, None] * (predictions != labels[:, None]), axis=-1)

    target_errors = compute_error_rates(on_target, problems.yt > 0, problems.u)
    best_source = compute_error_rates(on_source, problems.y > 0, problems.z).argmin(axis=1)
    to_best_source = compute_error_rates(on_source, on_source[trial, best_source], problems.z)
    fitted = compute_error_rates(
        on_source, problems.y > rng.normal(size=x.shape), problems.z
    ).argmin(axis=1)
    bound = bounds.adapted_loss(
        to_best_source[trial, fitted],
        jax.vmap(dj.threshold_discrepancy)(x, xt, problems.z),
        best_target_loss=target_errors.min(axis=1),
        best_disagreement=to_best_source[trial, target_errors.argmin(axis=1)],
    )
    assert_tight_bound(target_errors[trial, fitted], bound, min_ratio=0.7)


def test_pointwise_squared_loss(problems):
    delta = problems.compute_delta()
    options = {"radius": problems.radius, "regularization": problems.regularization}
    distance = np.asarray(bounds.ridge_distance(problems.norm, delta, **options))
    assert_tight_bound(compute_norms(problems.ht - problems.h), distance, min_ratio=0.5)

    # The worst point lies along h' - h, and the worst label is far away.
    x = (problems.ht - problems.h) / compute_norms(problems.ht - problems.h)[:, None]
    losses = (np.sum(np.stack([problems.h, problems.ht]) * x, axis=-1) - 50) ** 2
    max_loss = losses.max(axis=0)
    bound = bounds.pointwise_squared_difference(
        problems.norm, delta, feature_norm=1, max_loss=max_loss, **options
    )
    assert_tight_bound(np.abs(losses[0] - losses[1]), bound, min_ratio=0.5)
    disc = 4 * problems.radius**2 * problems.norm
    root = delta + np.sqrt(delta**2 + 4 * problems.regularization * disc)
    assert_tight_bound(
        np.asarray(bound), np.sqrt(max_loss) / problems.regularization * root, min_ratio=0.5
    )


def test_distance_between_gaussian_kernel_fits(problems):
    kernel = dj.kernels.Gaussian(1.5)

    def compute_difference_and_bound(x, y, z, xt, yt, regularization):
        options = {"kernel": kernel, "regularization": regularization, "fit_intercept": False}
        h, ht = dj.fit_kernel_ridge(x, y, z, **options), dj.fit_kernel_ridge(xt, yt, **options)
        squared_norms = h.coefficients @ h.predict(x), ht.coefficients @ ht.predict(xt)
        radius = jax.numpy.maximum(*squared_norms) ** 0.5
        source, target = dj.kernels.features(kernel, x, xt)
        delta = bounds.label_discrepancy(source, y, target, yt, z, radius=radius)
        bound = bounds.ridge_distance(
            dj.discrepancy(source, target, z), delta, radius=radius, regularization=regularization
        )
        return abs(h.predict(x) - ht.predict(x)).max(), bound

    compiler_options = {"xla_backend_optimization_level": 0}  # compilation dominates the time
    compiled = jax.jit(jax.vmap(compute_difference_and_bound), compiler_options=compiler_options)
    outputs = compiled(
        problems.x, problems.y, problems.z, problems.xt, problems.yt, problems.regularization
    )
    assert_tight_bound(*jax.device_get(outputs), min_ratio=0.3)


def test_pointwise_lipschitz_loss_for_support_vector_regression(problems):
    def compute_loss(prediction, label):
        return 0.5 * np.maximum(np.abs(prediction - label) - 0.1, 0)

    def fit_coefficient(x, y, weights, regularization):
        def compute_objective(h):
            return weights @ compute_loss(h * x, y) + regularization * h**2

        return minimize_scalar(compute_objective, bounds=(-50, 50), options={"xatol": 1e-8}).x

    x, xt = problems.x[..., 0], problems.xt[..., 0]
    true_coefficients = problems.true_coefficients[:, :1]
    y = true_coefficients * x + problems.y - predict_labels(problems.x, problems.true_coefficients)
    h = np.array(list(map(fit_coefficient, x, y, problems.z, problems.regularization)))
    ht = np.array(
        list(map(fit_coefficient, xt, true_coefficients * xt, problems.u, problems.regularization))
    )
    radius = np.abs([h, ht, true_coefficients[:, 0]]).max(axis=0)
    # A grid can only underestimate disc, which makes the test harder.
    differences = 2 * radius[:, None] * np.linspace(0, 1, 50)[:, None, None]
    disc = np.abs(
        np.sum(
            problems.u * compute_loss(differences * xt, 0)
            - problems.z * compute_loss(differences * x, 0),
            axis=-1,
        )
    ).max(axis=0)
    eta = np.sum(problems.z * np.abs(y - true_coefficients * x), axis=1)
    bound = bounds.pointwise_lipschitz_difference(
        disc, eta, lipschitz=0.5, feature_norm=3, regularization=problems.regularization
    )
    assert_tight_bound(
        np.abs(compute_loss(3 * h, 1e3) - compute_loss(3 * ht, 1e3)), bound, min_ratio=0.3
    )


def test_label_discrepancy_is_the_constrained_minimum(problems):
    right_side = np.einsum("tn,tni->ti", problems.u * problems.yt, problems.xt) - np.einsum(
        "tn,tni->ti", problems.z * problems.y, problems.x
    )
    delta = problems.compute_delta()
    assert 0 < np.sum(delta[:40] < 1e-5) < 40  # some minima are inside the ball
    for index in range(40):
        matrix, radius = problems.difference[index] / problems.norm[index], problems.radius[index]
        best = minimize(
            lambda h, a, b: np.sum((a @ h - b) ** 2),
            np.zeros(2),
            (matrix, right_side[index] / problems.norm[index]),
            constraints={"type": "ineq", "fun": lambda h, r=radius: r**2 - h @ h},
            tol=1e-14,
        )
        assert_allclose(
            delta[index], np.sqrt(best.fun) * problems.norm[index], rtol=1e-3, atol=5e-6
        )


def test_label_discrepancy_with_padding_invalid_values_and_gradients():
    def compute_delta(label, weight, radius):
        labels, weights = [2.0, label], [1.0, weight]
        source, target = [[1.0, 0.0], [np.nan, 0.0]], [[2.0, 0.0]]
        return bounds.label_discrepancy(source, labels, target, [4.0], weights, radius=radius)

    cases = np.float32([[np.inf, 0, 1], [0, 0, 3], [0, 1, 1], [0, -1, 1], [0, 0, 0]])
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(compute_delta, 2)))(*cases.T)
    assert_allclose(values, [3, 0, np.nan, np.nan, np.nan], atol=1e-5)
    assert gradients[0] == approx(-3)  # delta is 6 - 3 radius, down to 0
    with pytest.raises(ValueError, match="d differs"):
        bounds.label_discrepancy([[1.0]], [1.0], [[1.0, 2.0]], [1.0], radius=1)


def test_rademacher_term_against_every_sign_pattern(problems):
    signs = np.array(list(itertools.product([-1, 1], repeat=6)))
    exact = problems.radius * compute_norms(signs @ problems.x).mean(axis=1) / 6
    bound = np.asarray(
        bounds.kernel_rademacher(compute_norms(problems.x) ** 2, radius=problems.radius)
    )
    assert_tight_bound(exact, bound, min_ratio=0.9)
    assert np.all(bound <= np.sqrt(2) * exact)


def test_finite_sample_estimates_fail_no_more_often_than_allowed():
    # With x in {0, 1} the spectral norm is the difference of two frequencies, 0.7 - 0.4.
    rng, m, n, radius = np.random.default_rng(2), 4000, 9000, 3
    ones = rng.binomial(m, 0.4, 4000), rng.binomial(n, 0.7, 4000)
    measured = np.abs(ones[1] / n - ones[0] / m)
    options = {"source_size": m, "target_size": n, "max_loss": 4 * radius**2, "radius": radius}
    upper = bounds.population_discrepancy(measured, failure_probability=0.2, **options)
    assert 0.01 < np.mean(np.asarray(upper) < 0.3) < 0.2
    complexities = radius * np.sqrt(ones[0]) / m, radius * np.sqrt(ones[1]) / n
    deviation = np.asarray(
        bounds.discrepancy_deviation(*complexities, failure_probability=0.2, **options)
    )
    assert np.all(np.abs(measured - 0.3) < deviation)
    concentration_term = 3 * np.sqrt(np.log(20) / 2) * (m**-0.5 + n**-0.5)
    assert_allclose(deviation, 4 * sum(complexities) / radius + concentration_term, rtol=1e-5)
    assert np.isnan(bounds.discrepancy_deviation(0, 0, failure_probability=0.2, power=3, **options))


def test_the_published_estimate_is_not_two_sided():
    # All maps to [0, 1000] have complexity 500, and separate any two disjoint samples.
    published = 4 * 2 * (500 + 500) + 3e6 * 2 * np.sqrt(np.log(4 / 0.05) / 2000)
    options = {"source_size": 1000, "target_size": 1000, "failure_probability": 0.05}
    assert published == approx(2.9e5, rel=1e-2)
    assert bounds.discrepancy_deviation(500, 500, max_loss=1e6, **options) == 1e6


def test_the_squared_loss_violates_the_generalization_bound():
    options = {"best_target_loss": (2 - 1) ** 2, "best_disagreement": 0}
    assert bounds.adapted_loss(1, 0, **options) == 2
    assert bounds.adapted_squared_loss(1, 0, radius=1, **options) == (2 - 0) ** 2


def test_eta_must_be_a_difference_of_labels():
    def compute_loss(prediction, label):
        return np.maximum(np.abs(prediction - label) - 0.5, 0)

    grid = np.linspace(-2, 2, 401)
    h, ht = (grid[np.argmin(compute_loss(grid, label) + 0.1 * grid**2)] for label in (1.5, 1))
    options = {"lipschitz": 1, "feature_norm": 1, "regularization": 0.1}
    assert (h, ht, compute_loss(ht, 2) - compute_loss(h, 2)) == approx((1, 0.5, 0.5))
    assert bounds.pointwise_lipschitz_difference(0, compute_loss(1.5, 1), **options) == 0
    assert float(bounds.pointwise_lipschitz_difference(0, 0.5, **options)) == approx(np.sqrt(5))


def test_radius_must_bound_both_fitted_hypotheses():
    h, ht = 1 * 1 / (1 + 1), 2 * 0.5 / (4 + 1)
    assert (2 * h) ** 2 - (2 * ht) ** 2 == approx(0.84)
    assert 2 * 2 * np.sqrt(4 * 4 * 0.001**2 * 3) == approx(
        0.028, abs=1e-3
    )  # as published; delta is 0
    options = {"regularization": 1, "feature_norm": 2, "max_loss": 1}
    assert bounds.pointwise_squared_difference(3, 0, radius=0.5, **options) == 1
