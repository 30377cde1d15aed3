"""The distribution-weighted and r-norm rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import discjax as dj
from tests.checks import record_lowerings
from tests.multi_source import oracles
from tests.multi_source.checks import DTYPES, call_batch, call_in_dtype, cast_floats
from tests.problems import replace_entry

INF = np.inf
ROW_COUNT, SOURCE_COUNT, CLASS_COUNT = 7, 3, 4
RNG = np.random.default_rng(0)
# Multiples of 1/64, to which 1e4 can be added exactly in float32.
LOGS = np.round(128 * RNG.normal(size=(ROW_COUNT, SOURCE_COUNT))) / 64
BASE = RNG.normal(size=ROW_COUNT)
WEIGHTS = np.array([3.0, 1.0, 4.0])
SCALARS = RNG.normal(size=(ROW_COUNT, SOURCE_COUNT))
for_each_prediction_shape = pytest.mark.parametrize(
    "predictions",
    [SCALARS, RNG.dirichlet(np.ones(CLASS_COUNT), (ROW_COUNT, SOURCE_COUNT))],
    ids=["scalars", "classes"],
)


def combine_r_norm_with_numpy(predictions, log_sources, r):
    weights = special.softmax(min(r, 1e12) * log_sources, axis=1)
    return np.einsum("nk,nk...->n...", weights, predictions)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=32 * np.finfo(actual.dtype).eps)


@for_each_prediction_shape
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("base", [None, BASE], ids=["mean", "given"])
@pytest.mark.parametrize("eta", [0.0, 0.3])
def test_combine_matches_the_formula(eta, base, dtype, predictions):
    combined = call_in_dtype(
        dtype, dj.combine, predictions, LOGS, WEIGHTS, eta=eta, log_base_density=base
    )
    assert combined.dtype == dtype
    assert_close(combined, oracles.combine_predictions(predictions, LOGS, WEIGHTS, eta, base))


@for_each_prediction_shape
@pytest.mark.parametrize("r", [0.0, 1.0, 2.5, 5000.0, INF])
def test_r_norm_matches_the_formula(r, predictions):
    combined = call_in_dtype(np.float32, dj.combine_r_norm, predictions, LOGS, r)
    assert_close(combined, combine_r_norm_with_numpy(predictions, LOGS, r))


def test_r_norm_is_uniform_at_one_and_the_maximum_at_infinity():
    uniform = call_in_dtype(np.float32, dj.combine, SCALARS, LOGS, np.ones(SOURCE_COUNT), eta=0.0)
    assert_close(call_in_dtype(np.float32, dj.combine_r_norm, SCALARS, LOGS, 1.0), uniform)
    tied = replace_entry(LOGS, 0, [2, 2, 1])
    expected = replace_entry(
        SCALARS[np.arange(ROW_COUNT), LOGS.argmax(axis=1)], 0, SCALARS[0, :2].mean()
    )
    assert_close(call_in_dtype(np.float32, dj.combine_r_norm, SCALARS, tied, INF), expected)


@for_each_prediction_shape
def test_invariant_to_a_constant_added_to_a_row(predictions):
    shifted = LOGS + 1e4 * np.array([-1, 1, 0, -2, -1, 1, -1])[:, None]
    for eta in (0.0, 0.3):
        combined = call_in_dtype(np.float32, dj.combine, predictions, shifted, WEIGHTS, eta=eta)
        assert_close(combined, oracles.combine_predictions(predictions, LOGS, WEIGHTS, eta))
    for r in (2.5, INF):
        combined = call_in_dtype(np.float32, dj.combine_r_norm, predictions, shifted, r)
        assert_close(combined, combine_r_norm_with_numpy(predictions, LOGS, r))


@for_each_prediction_shape
def test_row_of_zero_densities_returns_an_average(predictions):
    logs = replace_entry(LOGS, 0, -INF)
    combined = call_in_dtype(np.float32, dj.combine, predictions, logs, WEIGHTS, eta=0.0)
    assert_close(combined[0], np.average(predictions[0], axis=0, weights=WEIGHTS))
    for r in (0.0, 1.0, INF):
        combined = call_in_dtype(np.float32, dj.combine_r_norm, predictions, logs, r)
        assert_close(combined[0], predictions[0].mean(axis=0))


def test_source_of_weight_zero_does_not_make_the_others_underflow():
    logs = replace_entry(LOGS - 1e4, (slice(None), 0), 0)
    combined = call_in_dtype(
        np.float32, dj.combine, SCALARS, logs, replace_entry(WEIGHTS, 0, 0), eta=0.0
    )
    expected = oracles.combine_predictions(SCALARS[:, 1:], LOGS[:, 1:], WEIGHTS[1:])
    np.testing.assert_allclose(combined, expected, atol=2e-3)  # float32's spacing at 1e4


@for_each_prediction_shape
def test_masked_source_with_nan_is_ignored(predictions):
    with_nan = [replace_entry(x, (slice(None), 2), np.nan) for x in (predictions, LOGS)]
    mask = np.array([True, True, False])
    combined = call_in_dtype(np.float32, dj.combine, *with_nan, WEIGHTS, eta=0.3, source_mask=mask)
    assert_close(
        combined, oracles.combine_predictions(predictions[:, :2], LOGS[:, :2], WEIGHTS[:2], 0.3)
    )


def test_one_source_is_returned_unchanged():
    assert_close(
        call_in_dtype(np.float32, dj.combine, SCALARS[:, :1], LOGS[:, :1], np.ones(1)),
        SCALARS[:, 0],
    )


@pytest.mark.parametrize(
    ("function", "options", "invalid"),
    [
        (
            dj.combine,
            {"weights": WEIGHTS, "eta": 0.1},
            [{"weights": WEIGHTS * s} for s in ([1, -1, 1], [1, np.nan, 1], 0)] + [{"eta": -1.0}],
        ),
        (dj.combine_r_norm, {"r": 2.0}, [{"r": -1.0}, {"r": np.nan}]),
    ],
)
def test_invalid_value_gives_nan_only_in_its_row_or_batch_element(function, options, invalid):
    valid = {"predictions": SCALARS, "log_sources": LOGS} | options
    invalid_rows = [{"log_sources": replace_entry(LOGS, (0, 1), entry)} for entry in (np.nan, INF)]
    results = call_batch(function, [valid | change for change in invalid_rows + invalid])
    for result in results[:2]:
        assert_close(result, replace_entry(call_in_dtype(np.float32, function, **valid), 0, np.nan))
    assert np.isnan(results[2:]).all()


@pytest.mark.parametrize("arrays", [(SCALARS, LOGS.T), (SCALARS.T, LOGS)])
def test_transposed_array_raises(arrays):
    with pytest.raises(ValueError, match=r"predictions|log_sources"):
        dj.combine(*arrays, WEIGHTS)
    with pytest.raises(ValueError, match=r"predictions|log_sources"):
        dj.combine_r_norm(*arrays, 2)


def test_new_values_do_not_recompile():
    predictions, logs, weights = cast_floats((SCALARS, LOGS, WEIGHTS), np.float32)
    dj.combine(predictions, logs, weights, eta=0.1), dj.combine_r_norm(predictions, logs, 2.0)
    with record_lowerings() as lowered:
        dj.combine(logs, predictions, weights, eta=0.0), dj.combine_r_norm(logs, predictions, INF)
    assert lowered == []


@pytest.mark.parametrize(
    ("function", "oracle", "options"),
    [
        (
            dj.combine,
            oracles.combine_predictions,
            {"weights": WEIGHTS, "eta": 0.3, "log_base_density": BASE},
        ),
        (
            dj.combine,
            oracles.combine_predictions,
            {"weights": replace_entry(WEIGHTS, 0, 0), "eta": 0.0},
        ),
        (dj.combine_r_norm, combine_r_norm_with_numpy, {"r": 2.5}),
    ],
)
def test_gradients_match_finite_differences(function, oracle, options):
    point = {"predictions": SCALARS, "log_sources": replace_entry(LOGS, (0, 1), -INF)} | options
    gradients = call_in_dtype(
        np.float64, jax.jit(jax.grad(lambda a: jnp.sum(function(**a) ** 2))), point
    )
    rng = np.random.default_rng(1)
    for name, gradient in gradients.items():
        direction = rng.normal(size=np.shape(point[name]))
        expected = oracles.compute_central_difference(
            lambda x, name=name: np.sum(oracle(**point | {name: x}) ** 2),
            point[name],
            direction,
            step=1e-7,
        )
        assert np.sum(gradient * direction) == pytest.approx(expected, rel=1e-5, abs=1e-7), name
