"""Input that float32 cannot represent, and results near 0, with x64 off."""

import pickle

import jax
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

import discjax as dj
from tests.multi_source import oracles
from tests.multi_source import test_classifier as classifier
from tests.multi_source import test_combining as combining
from tests.multi_source import test_continuous as continuous
from tests.multi_source import test_mixture as mixture
from tests.multi_source import test_mixture_from_samples as samples
from tests.multi_source import test_robust as robust
from tests.multi_source.checks import assert_optimal, call_in_dtype
from tests.multi_source.test_renyi import ORDERS, SHAPE, evaluate_with_oracle

pytestmark = pytest.mark.filterwarnings("error::discjax.ConvergenceWarning")

UNIX_TIME = 1.7e9
OFFSET = np.array([UNIX_TIME, 0])
LOGS, NOISE = np.random.default_rng(0).normal(size=(2, *SHAPE))
# Each row has one dominant mass, and the others sum to between 1e-3 and 1e-28 of it.
PEAKED = (LOGS - np.linspace(10, 68, SHAPE[0])[:, None]) * (1 - np.eye(*SHAPE))
GRID = np.linspace(-1, 1, SHAPE[1]) * np.linspace(12.4, 20, SHAPE[0])[:, None]


@pytest.mark.parametrize("log_space", [False, True])
def test_float32_entropy_near_zero_has_relative_accuracy(log_space):
    p = PEAKED if log_space else np.exp(PEAKED)
    actual, expected = evaluate_with_oracle(
        dj.renyi_entropy, oracles.compute_entropy, (p,), np.float32, log_space
    )
    assert_allclose(actual, expected, rtol=3e-5)


@pytest.mark.parametrize("log_space", [False, True])
@pytest.mark.parametrize(
    "pair", [(PEAKED, PEAKED * 1.01), (LOGS, LOGS + 1e-6 * NOISE)], ids=["peaked", "nearly equal"]
)
def test_float32_divergence_near_zero_has_relative_accuracy(pair, log_space):
    pair = pair if log_space else np.exp(pair)
    actual, expected = evaluate_with_oracle(
        dj.renyi_divergence, oracles.compute_divergence, pair, np.float32, log_space
    )
    assert_allclose(actual, expected, rtol=1e-4, atol=1e-37)


def test_float32_divergence_of_masses_that_underflow_when_normalized():
    p, q = np.exp([1.2 * PEAKED + 60, 1.5 * PEAKED + 60])
    actual, expected = evaluate_with_oracle(
        dj.renyi_divergence, oracles.compute_divergence, (p, q), np.float32
    )
    assert_allclose(actual, expected, rtol=1e-4, atol=1e-36)


@pytest.mark.parametrize(
    ("p", "q", "log_space"),
    [
        (np.exp(-(GRID**2) / 2), np.exp(-((GRID - 1) ** 2) / 2), False),
        (np.exp(LOGS), np.exp(LOGS + 1e-8 * NOISE), False),
        (10**12 + np.int64(1e3 * LOGS), 10**12 + np.int64(1e3 * NOISE), False),
        (LOGS - 1e9, NOISE + 1e7, True),
        (LOGS, LOGS + 1e-8 * NOISE, True),
    ],
    ids=["tails", "nearly equal", "large counts", "offset logs", "nearly equal logs"],
)
def test_divergence_is_accurate_for_unrounded_input(p, q, log_space):
    actual = dj.renyi_divergence(p, q, ORDERS[:, None], log_space=log_space)
    rows = list(zip(p, q, strict=True))
    expected = [
        [oracles.compute_divergence(*row, alpha, log_space) for row in rows] for alpha in ORDERS
    ]
    assert_allclose(actual, expected, rtol=1e-5, atol=1e-40)


@pytest.mark.parametrize("logs", [LOGS - 1e9, 1.5 * PEAKED], ids=["offset", "underflow"])
def test_entropy_is_accurate_for_unrounded_logarithms(logs):
    actual = dj.renyi_entropy(logs, ORDERS[:, None], log_space=True)
    with mpmath.workdps(100):
        expected = [[oracles.compute_entropy.__wrapped__(x, a, True) for x in logs] for a in ORDERS]
    assert_allclose(actual, expected, rtol=1e-5)


def test_well_scaled_input_and_exact_zeros_stay_in_float32():
    p = np.exp(LOGS)
    for result in [
        dj.renyi_divergence(p, np.exp(NOISE), ORDERS[:, None]),
        dj.renyi_divergence(p, p, ORDERS[:, None]),
        dj.renyi_entropy(np.eye(*SHAPE), ORDERS[:, None]),
        dj.gaussian_renyi_divergence(*continuous.NARROW, *continuous.WIDE, 2),
        dj.gaussian_renyi_divergence(*continuous.WIDE, *continuous.WIDE, 2),
        dj.renyi_divergence_from_samples(**continuous.make_samples(), alpha=2).value,
        dj.combine(combining.SCALARS, combining.LOGS, combining.WEIGHTS),
        dj.fit_mixture_from_samples(**samples.make_arguments(2.0)).weights,
        dj.fit_robust_mixture(**robust.VALID_ARGUMENTS).weights,
        classifier.fit_classifier(**classifier.make_arguments()).log_sources(classifier.QUERIES),
    ]:
        assert isinstance(result, jax.Array)
        assert result.dtype == np.float32


@mpmath.workdps(50)
def compute_gaussian_divergence(*arguments):
    *arrays, alpha = arguments
    mean_p, covariance_p, mean_q, covariance_q = (mpmath.matrix(x.tolist()) for x in arrays)
    alpha = mpmath.mpf(alpha)
    interpolated, shift = alpha * covariance_q + (1 - alpha) * covariance_p, mean_p - mean_q
    log_interpolated, log_p, log_q = (
        mpmath.log(mpmath.det(x)) for x in (interpolated, covariance_p, covariance_q)
    )
    covariance_term = (log_interpolated - (1 - alpha) * log_p - alpha * log_q) / (1 - alpha)
    return float(alpha * (shift.T * interpolated**-1 * shift)[0] + covariance_term) / 2


MEAN, COVARIANCE = continuous.WIDE


@pytest.mark.parametrize(
    "arguments",
    [
        (OFFSET + MEAN, COVARIANCE, OFFSET - MEAN, COVARIANCE, 2),
        (MEAN, 1 + 1e-9 * COVARIANCE, MEAN, 1 + 3e-9 * np.eye(2), 2),
        (MEAN, 1 + 1e-5 * COVARIANCE, MEAN, 1 + 3e-5 * np.eye(2), 0.5),
        (MEAN, COVARIANCE, MEAN + 1e-8, COVARIANCE * (1 + 1e-8), 2),
        (1e-30 * MEAN, 1e-60 * COVARIANCE, 0 * MEAN, 2e-60 * np.eye(2), 2),
        (MEAN, np.diag([2 - 1e-9, 1]), MEAN, np.eye(2), 2),
    ],
    ids=["large mean", "singular", "collinear", "nearly equal", "tiny", "nearly infinite"],
)
def test_gaussian_is_accurate_for_unrounded_input(arguments):
    expected = compute_gaussian_divergence(*arguments)
    assert_allclose(dj.gaussian_renyi_divergence(*arguments), expected, rtol=2e-5)


@pytest.mark.parametrize("alpha", [0.125, 2.0, 20.0])
@pytest.mark.parametrize("distance", [1e-6, 1e-2])
def test_float32_gaussian_near_zero_has_relative_accuracy(distance, alpha):
    arrays = [np.float32(x) for x in (MEAN, COVARIANCE, MEAN, COVARIANCE + distance * np.eye(2))]
    actual = dj.gaussian_renyi_divergence(*arrays, alpha)
    assert actual.dtype == np.float32
    assert_allclose(actual, compute_gaussian_divergence(*arrays, alpha), rtol=1e-5)


@pytest.mark.parametrize(("offset", "scale"), [(-1e9, 1), (0, 1e-8)])
def test_estimate_is_accurate_for_unrounded_logarithms(offset, scale):
    sample = continuous.make_samples()
    sample["log_q"] = sample["log_p"] + scale * (sample["log_q"] - sample["log_p"]) + offset
    sample["log_p"] += offset
    actual = dj.renyi_divergence_from_samples(**sample, alpha=1).value
    assert_allclose(actual, continuous.estimate_with_numpy(**sample, alpha=1), rtol=1e-6)


def test_negative_estimates_are_clipped_to_zero():
    sample, arguments = continuous.make_samples(), samples.make_arguments(2.0)
    sample["log_q"] += 1
    arguments["log_target"] -= 1
    assert continuous.estimate_with_numpy(**sample, alpha=2) < 0
    assert samples.make_oracle(arguments).compute_optimum() < 0
    for result in (
        dj.renyi_divergence_from_samples(**sample, alpha=2),
        dj.fit_mixture_from_samples(**arguments),
    ):
        assert result.value == 0
        assert dj.bounds.target_loss(0.04, result.value, 2, max_loss=1) == pytest.approx(0.2)


@pytest.mark.parametrize(("row_offset", "prediction_offset"), [(-1e9, 0), (0, UNIX_TIME)])
def test_combining_is_accurate_for_unrounded_input(row_offset, prediction_offset):
    predictions, logs = combining.SCALARS + prediction_offset, combining.LOGS.copy()
    logs[1] += row_offset
    for actual, weights in [
        (dj.combine(predictions, logs, combining.WEIGHTS, eta=0), combining.WEIGHTS),
        (dj.combine_r_norm(predictions, logs, 1), np.ones(combining.SOURCE_COUNT)),
    ]:
        assert_allclose(
            actual, oracles.combine_predictions(predictions, logs, weights), rtol=0, atol=1e-5
        )


def test_mixture_from_samples_with_large_row_offsets():
    arguments, offsets = samples.make_arguments(2.0), np.linspace(-1e8, 0, samples.ROW_COUNT)
    expected = samples.make_oracle(arguments)
    arguments["log_sources"] += offsets[:, None]
    arguments["log_target"] += offsets
    result = dj.fit_mixture_from_samples(**arguments)
    assert result.converged
    assert_allclose(result.weights, expected.find_minimizer(), atol=1e-4)
    assert_allclose(result.value, expected.compute_optimum(), atol=1e-7)


def test_stalled_mixture_continues_in_float64():
    arguments = samples.make_arguments(2.0)
    assert_optimal(
        dj.fit_mixture_from_samples(**arguments, atol=1e-10), samples.make_oracle(arguments)
    )


@pytest.mark.parametrize("tail", [1e-37, 1e-60])
def test_mixture_covers_a_point_in_the_tails(tail):
    arguments = mixture.make_random_arguments(0, 2.0)
    arguments["sources"] = 1e4 * arguments["sources"]
    arguments["sources"][0] = tail
    result = dj.fit_mixture(**arguments)
    expected = oracles.MixtureOracle.from_discrete(arguments["target"], arguments["sources"], 2)
    assert result.converged
    assert_allclose(result.value, expected.compute_optimum(), rtol=1e-6)


@pytest.mark.parametrize(
    ("scale", "offset"),
    [(1, UNIX_TIME), (1, np.linspace(0, 1e7, robust.ROW_COUNT)), (1e-25, 0), (1e25, 0)],
    ids=["offset", "wide range", "underflow", "overflow"],
)
def test_robust_mixture_is_accurate_for_unrounded_input(scale, offset):
    expected = dj.fit_robust_mixture(**robust.VALID_ARGUMENTS)
    predictions = (scale * robust.VALID_ARGUMENTS["predictions"].T + offset).T
    labels = scale * robust.VALID_ARGUMENTS["labels"] + offset
    result = dj.fit_robust_mixture(
        **robust.VALID_ARGUMENTS | {"predictions": predictions, "labels": labels}
    )
    assert result.converged
    assert_allclose(result.value, scale**2 * float(expected.value), rtol=2e-4)


def test_robust_mixture_without_float64_reports_unresolved_losses(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    shifted = {name: robust.VALID_ARGUMENTS[name] + 1e6 for name in ("predictions", "labels")}
    with pytest.raises(dj.ConvergenceWarning, match="STALLED"):
        call_in_dtype(np.float32, dj.fit_robust_mixture, **robust.VALID_ARGUMENTS | shifted)


def test_transposed_tables_raise():
    table = np.zeros((3, 5000))
    with pytest.raises(ValueError, match="Transpose"):
        dj.fit_robust_mixture(table, table, np.zeros(3), np.arange(3))
    with pytest.raises(ValueError, match="Transpose"):
        dj.fit_robust_mixture(table, table, np.zeros(5000), np.arange(5000) % 3)
    with pytest.raises(ValueError, match="Transpose"):
        dj.fit_mixture_from_samples(table)


@pytest.mark.parametrize("has_padding", [False, True])
def test_unpickled_classifier_is_accurate_on_unix_times(has_padding):
    arguments = classifier.make_arguments()
    arguments["sample_weights"][:100] = not has_padding
    expected = classifier.predict_with_sklearn(**arguments)
    arguments["x"] += OFFSET * arguments["sample_weights"][:, None]
    model = pickle.loads(pickle.dumps(classifier.fit_classifier(**arguments)))
    actual = model.log_sources(classifier.QUERIES + OFFSET)
    assert_allclose(classifier.center_rows(actual), expected, atol=1e-5)


def test_float32_classifier_is_accurate_for_unrounded_rows():
    arguments = classifier.make_arguments()
    arguments["x"] = np.round(arguments["x"])
    queries = np.full_like(classifier.QUERIES, 0.4)
    expected = classifier.predict_with_sklearn(**arguments, queries=queries)
    model = classifier.fit_classifier(**arguments | {"x": arguments["x"] + 1e7})
    actual = model.log_sources(queries + 1e7)
    assert_allclose(classifier.center_rows(actual), expected, atol=1e-3)
