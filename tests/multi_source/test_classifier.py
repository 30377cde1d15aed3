"""The domain classifier, against scikit-learn."""

import functools

import jax
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import discjax as dj
from tests.checks import record_lowerings
from tests.multi_source import oracles
from tests.multi_source.checks import assert_invalid, call_batch, call_in_dtype
from tests.problems import replace_entry

ROW_COUNT, COLUMN_COUNT, DOMAIN_COUNT = 3000, 2, 3
QUERIES = np.random.default_rng(9).normal(size=(8, COLUMN_COUNT))
fit_classifier = functools.partial(dj.fit_domain_classifier, num_domains=DOMAIN_COUNT)


def make_arguments(seed=0, row_count=ROW_COUNT, regularization=1.0):
    """Sample unit Gaussians of unequal frequencies. The last mean lies between the others."""
    rng = np.random.default_rng(seed)
    domains = rng.choice(DOMAIN_COUNT, row_count, p=[0.5, 0.2, 0.3])
    return {
        "x": np.array([[-0.7, 0], [0.7, 0], [0.3, 0]])[domains]
        + rng.normal(size=(row_count, COLUMN_COUNT)),
        "domains": domains,
        "sample_weights": np.ones(row_count),
        "regularization": regularization,
    }


def center_rows(logs):
    return logs - logs.mean(axis=1, keepdims=True)


def predict_with_sklearn(x, domains, sample_weights, regularization, queries=QUERIES):
    keep_mask = sample_weights > 0
    x, domains, weights = (
        x[keep_mask],
        domains[keep_mask],
        sample_weights[keep_mask] / sample_weights[keep_mask].mean(),
    )
    scaler = StandardScaler().fit(x, sample_weight=weights)
    model = LogisticRegression(alpha=regularization, solver="newton-cholesky", tol=1e-13)
    model.fit(scaler.transform(x), domains, sample_weight=weights)
    logs = model.predict_log_proba(scaler.transform(queries))
    return center_rows(logs - np.log(np.bincount(domains, weights)))


def fit_and_predict(queries=QUERIES, dtype=np.float32, **arguments):
    model = call_in_dtype(dtype, fit_classifier, **arguments)
    assert model.converged
    return call_in_dtype(dtype, model.log_sources, queries)


@pytest.mark.parametrize(("dtype", "atol"), [(np.float32, 1e-3), (np.float64, 1e-6)])
@pytest.mark.parametrize("regularization", [0.01, 1.0, 1000.0])
@pytest.mark.parametrize("weighted", [False, True])
def test_agrees_with_scikit_learn(weighted, regularization, dtype, atol):
    arguments = make_arguments(regularization=regularization)
    if weighted:
        arguments["sample_weights"] = 7.0 * np.random.default_rng(1).integers(4, size=ROW_COUNT)
        arguments["x"][arguments["sample_weights"] == 0] = np.nan
    logs = fit_and_predict(dtype=dtype, **arguments)
    assert logs.dtype == dtype
    np.testing.assert_allclose(center_rows(logs), predict_with_sklearn(**arguments), atol=atol)


def test_log_density_ratio_is_independent_of_domain_frequencies():
    logs = fit_and_predict(**make_arguments())
    np.testing.assert_allclose(logs[:, 1] - logs[:, 0], 1.4 * QUERIES[:, 0], atol=0.25)


@pytest.mark.parametrize(("scale", "shift"), [([1e4, 1e-4], 0), (1, [2020, 0]), ([1, 0], 5)])
def test_agrees_on_scaled_shifted_and_constant_columns(scale, shift):
    arguments, queries = make_arguments(), QUERIES * scale + shift
    arguments["x"] = arguments["x"] * scale + shift
    expected = predict_with_sklearn(**arguments, queries=queries)
    np.testing.assert_allclose(
        center_rows(fit_and_predict(queries, **arguments)), expected, atol=2e-3
    )


@pytest.mark.parametrize("regularization", [1.0, 1e-4])
def test_agrees_on_separable_domains(regularization):
    arguments = make_arguments(regularization=regularization)
    arguments["x"][:, 0] += 30 * arguments["domains"]
    queries = arguments["x"][:8]
    expected = predict_with_sklearn(**arguments, queries=queries)
    np.testing.assert_allclose(
        center_rows(fit_and_predict(queries, **arguments)), expected, atol=2e-3
    )


def test_float32_agrees_with_float64_on_separable_domains_without_regularization():
    arguments = make_arguments(regularization=1e-8)
    arguments["x"][:, 0] += 30 * arguments["domains"]
    single, double = (
        fit_and_predict(dtype=dtype, **arguments) for dtype in (np.float32, np.float64)
    )
    np.testing.assert_allclose(center_rows(single), center_rows(double), atol=2e-3)


def make_collinear(noise, regularization):
    """Make domains that differ only in the difference of two nearly equal columns."""
    arguments = make_arguments(regularization=regularization)
    arguments["x"] = (arguments["x"] @ np.array([[0, noise], [1, 1]])).astype(np.float32)
    arguments["x"] = arguments["x"].astype(float)
    return arguments


@pytest.mark.parametrize(("noise", "regularization"), [(1e-2, 1e-4), (1e-3, 1e-4), (1e-5, 1e-8)])
def test_collinear_columns_with_weak_regularization(noise, regularization):
    arguments = make_collinear(noise, regularization)
    queries = arguments["x"][:8]
    expected = predict_with_sklearn(**arguments, queries=queries)
    np.testing.assert_allclose(
        center_rows(fit_and_predict(queries, **arguments)), expected, atol=2e-3
    )


def test_domain_without_rows_has_zero_density():
    arguments = make_arguments()
    arguments["sample_weights"][arguments["domains"] == 1] = 0
    logs = fit_and_predict(**arguments)
    np.testing.assert_array_equal(logs[:, 1], -np.inf)
    assert np.isfinite(logs[:, ::2]).all()


def list_invalid_arguments(valid):
    return [
        ("x", replace_entry(valid["x"], (1, 1), np.nan)),
        ("domains", replace_entry(valid["domains"], 1, DOMAIN_COUNT)),
        ("domains", replace_entry(valid["domains"], 1, -1)),
        ("sample_weights", replace_entry(valid["sample_weights"], 1, -1)),
        ("regularization", -1.0),
    ]


@pytest.mark.parametrize(("name", "value"), list_invalid_arguments(make_arguments()))
def test_invalid_argument_raises_error_that_names_it(name, value):
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        call_in_dtype(np.float32, fit_classifier, **make_arguments() | {name: value})


def test_transposed_array_raises():
    with pytest.raises(ValueError, match="shape"):
        call_in_dtype(
            np.float32, fit_classifier, **make_arguments() | {"x": make_arguments()["x"].T}
        )


def test_batch_elements_are_independent_under_jit_and_vmap():
    valid = make_arguments(row_count=40)

    def fit_with_predictions(**arguments):
        model = fit_classifier(**arguments)
        return model, model.log_sources(np.float32(QUERIES))

    elements = [valid] + [valid | {name: value} for name, value in list_invalid_arguments(valid)]
    (model, logs), *invalid = call_batch(fit_with_predictions, elements)
    assert model.converged
    np.testing.assert_allclose(center_rows(logs), predict_with_sklearn(**valid), atol=1e-3)
    for model, logs in invalid:
        assert_invalid(model)
        assert np.isnan(logs).all()


def test_new_data_does_not_recompile():
    fit_and_predict(**make_arguments())
    with record_lowerings() as lowered:
        fit_and_predict(**make_arguments(1, regularization=3.0))
    assert lowered == []


def test_gradients_match_finite_differences():
    arguments, rng = make_arguments(row_count=40), np.random.default_rng(2)
    domains = arguments.pop("domains")
    point = arguments | {"queries": QUERIES}

    def sum_squared_logs(point):
        model = fit_classifier(**{name: point[name] for name in arguments}, domains=domains)
        return (center_rows(model.log_sources(point["queries"])) ** 2).sum()

    compute_gradient = jax.jit(jax.grad(sum_squared_logs))
    padded = point | {"sample_weights": replace_entry(point["sample_weights"], 3, 0)}
    has_jump = np.abs(call_in_dtype(np.float64, compute_gradient, padded)["sample_weights"]) > 1e50
    assert np.flatnonzero(has_jump).tolist() == [3]
    for name, gradient in call_in_dtype(np.float64, compute_gradient, point).items():
        direction = rng.normal(size=np.shape(point[name]))
        expected = oracles.compute_central_difference(
            lambda x, name=name: np.sum(
                predict_with_sklearn(**point | {name: x}, domains=domains) ** 2
            ),
            point[name],
            direction,
            step=1e-3,
        )
        assert np.sum(gradient * direction) == pytest.approx(expected, rel=1e-3), name


cross_fit = functools.partial(dj.cross_fit_log_sources, num_domains=DOMAIN_COUNT, folds=3)


@pytest.mark.parametrize(
    "arguments", [make_arguments(regularization=30.0), make_collinear(1e-5, 1e-8)]
)
def test_cross_fitting_scores_each_row_out_of_fold(arguments):
    logs, folds = (
        center_rows(call_in_dtype(np.float32, cross_fit, **arguments)),
        np.zeros(ROW_COUNT, int),
    )
    for domain in range(DOMAIN_COUNT):
        domain_mask = arguments["domains"] == domain
        folds[domain_mask] = np.arange(domain_mask.sum()) % 3
    for fold in range(3):
        is_held_out = folds == fold
        expected = predict_with_sklearn(
            **arguments | {"sample_weights": 1.0 * ~is_held_out},
            queries=arguments["x"][is_held_out],
        )
        np.testing.assert_allclose(logs[is_held_out], expected, atol=1e-3)


@pytest.mark.parametrize(("name", "value"), list_invalid_arguments(make_arguments()))
def test_cross_fitting_returns_nan_for_invalid_argument(name, value):
    assert np.isnan(call_in_dtype(np.float32, cross_fit, **make_arguments() | {name: value})).all()


def test_cross_fitted_densities_recover_the_mixture_of_order_two():
    arguments = make_arguments()
    logs = call_in_dtype(np.float32, cross_fit, **arguments)[arguments["domains"] == 2]
    result = call_in_dtype(
        np.float32, dj.fit_mixture_from_samples, logs[:, :2], 2.0, log_target=logs[:, 2]
    )
    grid = np.linspace(-9, 9, 181)[:, None]
    densities = np.exp(-((grid - [-0.7, 0.7, 0.3]) ** 2) / 2)
    truth = oracles.MixtureOracle.from_discrete(densities[:, 2], densities[:, :2], 2)
    np.testing.assert_allclose(result.weights, truth.find_minimizer(), atol=0.08)
    assert result.value == pytest.approx(truth.compute_optimum(), abs=0.03)
