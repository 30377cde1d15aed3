"""The robust mixture, against a grid search for the minimax loss."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import discjax as dj
from tests.checks import record_lowerings
from tests.multi_source import oracles
from tests.multi_source.checks import (
    assert_invalid,
    assert_on_simplex,
    call_batch,
    call_in_dtype,
    call_unconverged,
)
from tests.problems import replace_entry

pytestmark = pytest.mark.slow

ROW_COUNT, SOURCE_COUNT, CLASS_COUNT = 60, 3, 4
ROW_ARGUMENT_NAMES = ("predictions", "log_sources", "labels", "domains", "sample_weights")


def make_arguments(seed, loss="squared", unmasked_count=SOURCE_COUNT):
    """Make overlapping sources, each with a biased model whose noise grows at low density."""
    rng = np.random.default_rng(seed)
    domains, means = np.arange(ROW_COUNT) % SOURCE_COUNT, rng.normal(size=(SOURCE_COUNT, 2))
    x = means[domains] + rng.normal(size=(ROW_COUNT, 2))
    log_sources = stats.norm.logpdf(x[:, None], means).sum(axis=2)
    noise_scale = 0.3 * np.sqrt(-log_sources)
    if loss == "cross_entropy":
        labels = rng.integers(CLASS_COUNT, size=ROW_COUNT)
        bias = rng.normal(size=(SOURCE_COUNT, CLASS_COUNT))
        noise = bias + noise_scale[..., None] * rng.normal(size=(ROW_COUNT, *bias.shape))
        predictions = special.softmax(np.eye(CLASS_COUNT)[labels, None] + noise, axis=2)
    else:
        labels = np.sin(x[:, 0])
        bias = rng.normal(size=SOURCE_COUNT)
        predictions = labels[:, None] + bias + noise_scale * rng.normal(size=log_sources.shape)
    predictions[:, unmasked_count:] = log_sources[:, unmasked_count:] = np.nan
    return {
        "predictions": predictions,
        "log_sources": log_sources,
        "labels": labels,
        "domains": domains,
        "sample_weights": rng.uniform(0.5, 2, ROW_COUNT),
        "source_mask": np.arange(SOURCE_COUNT) < unmasked_count,
        "eta": 0.01,
        "max_steps": 1000,
    }


def make_oracle(arguments, loss):
    """Return each source's loss as a function of the weights, and the number of sources."""
    unmasked_count = arguments["source_mask"].sum()
    keep_mask = (arguments["domains"] < unmasked_count) & (arguments["sample_weights"] > 0)
    data = {name: arguments[name][keep_mask] for name in ROW_ARGUMENT_NAMES}
    data |= {name: data[name][:, :unmasked_count] for name in ("predictions", "log_sources")}
    data |= {"loss": loss, "eta": arguments["eta"]}
    return functools.partial(oracles.compute_source_losses, **data), unmasked_count


def assert_consistent_losses(result, arguments, loss):
    losses, unmasked_count = make_oracle(arguments, loss)
    expected = np.pad(losses(result.weights[:unmasked_count]), (0, SOURCE_COUNT - unmasked_count))
    assert_on_simplex(result.weights)
    np.testing.assert_array_equal(result.weights[unmasked_count:], 0)
    np.testing.assert_allclose(result.losses, expected, rtol=1e-4, atol=1e-7)
    assert result.value == result.losses.max()
    assert result.gap == pytest.approx(expected.max() - result.weights @ expected, abs=1e-5)


def assert_minimax(result, arguments, loss):
    assert_consistent_losses(result, arguments, loss)
    assert dj.Status(int(result.status)) == dj.Status.CONVERGED
    assert result.converged
    assert result.value <= 1.01 * oracles.compute_minimax_loss(*make_oracle(arguments, loss))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("unmasked_count", [1, 2, 3])
@pytest.mark.parametrize("loss", ["squared", "absolute", "cross_entropy"])
def test_value_is_within_one_percent_of_a_grid_search(loss, unmasked_count, seed):
    arguments = make_arguments(seed, loss, unmasked_count) | {"eta": [0.01, 1e-6][seed % 2]}
    result = call_in_dtype(np.float32, dj.fit_robust_mixture, **arguments, loss=loss)
    assert_minimax(result, arguments, loss)


def test_subsampled_search_accounts_for_one_dominant_row():
    # With this many rows the search starts on a subsample, but must minimize over all rows.
    weighted = make_arguments(0)
    weighted["predictions"][0] += [300, -100, 0]
    weighted["sample_weights"][0] /= 120
    copies = np.r_[0, np.tile(np.arange(1, ROW_COUNT), 120)]
    repeated = weighted | {name: weighted[name][copies] for name in ROW_ARGUMENT_NAMES}
    repeated["sample_weights"][0] *= 120  # so that `repeated` and `weighted` are the same problem
    result = call_in_dtype(np.float32, dj.fit_robust_mixture, **repeated, loss="squared")
    assert_minimax(result, weighted, "squared")
    optimum = oracles.compute_minimax_loss(*make_oracle(weighted, "squared"), refine=True)
    assert result.value <= 1.001 * optimum


def test_search_does_not_stop_at_a_suboptimal_point_of_zero_gap():
    # On identical sources every mixture has a gap of 0, while the loss ranges from 0 to 9.
    arguments = make_arguments(0, unmasked_count=2)
    arguments["log_sources"] = np.zeros((ROW_COUNT, SOURCE_COUNT))
    arguments["predictions"] = arguments["labels"][:, None] + [3.0, -1.0, 0.0]
    result = call_in_dtype(np.float32, dj.fit_robust_mixture, **arguments, loss="squared")
    assert result.converged
    assert result.value <= 1e-6


def test_invariant_to_padding_and_row_offsets():
    arguments = make_arguments(1)
    arguments["log_sources"] = np.round(64 * arguments["log_sources"]) / 64 - 1e4
    arguments["sample_weights"][:10] = 0
    for name in ("predictions", "log_sources", "labels"):
        arguments[name][:10] = np.nan
    assert_minimax(
        call_in_dtype(np.float32, dj.fit_robust_mixture, **arguments, loss="squared"),
        arguments,
        "squared",
    )


def test_max_steps_warns_and_returns_consistent_losses():
    arguments = make_arguments(0) | {"max_steps": 1}
    result = call_unconverged(
        np.float32, dj.Status.MAX_STEPS, dj.fit_robust_mixture, **arguments, loss="squared"
    )
    assert_consistent_losses(result, arguments, "squared")


def test_combine_has_the_same_default_smoothing():
    fit_default, combine_default = (
        inspect.signature(f).parameters["eta"].default for f in (dj.fit_robust_mixture, dj.combine)
    )
    assert fit_default == combine_default > 0


VALID_ARGUMENTS = make_arguments(0)
INVALID_ARGUMENTS = [
    *[(name, replace_entry(VALID_ARGUMENTS[name], 1, np.nan)) for name in ROW_ARGUMENT_NAMES[:3]],
    ("domains", replace_entry(VALID_ARGUMENTS["domains"], 1, SOURCE_COUNT)),
    ("domains", replace_entry(VALID_ARGUMENTS["domains"], 1, -1)),
    ("sample_weights", replace_entry(VALID_ARGUMENTS["sample_weights"], 1, -1)),
    ("eta", -1.0),
]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *INVALID_ARGUMENTS,
        ("predictions", VALID_ARGUMENTS["predictions"].T),
        ("log_sources", VALID_ARGUMENTS["log_sources"].T),
        ("labels", VALID_ARGUMENTS["labels"][1:]),
        ("loss", "hinge"),
    ],
)
def test_invalid_argument_raises_error_that_names_it(name, value):
    with pytest.raises(ValueError, match=name):
        call_in_dtype(
            np.float32, dj.fit_robust_mixture, **VALID_ARGUMENTS | {"loss": "squared", name: value}
        )


def test_custom_loss_under_jit_and_vmap():
    valid = [
        make_arguments(seed, unmasked_count=unmasked_count)
        for seed in range(3)
        for unmasked_count in (2, 3)
    ]
    results = call_batch(
        functools.partial(
            dj.fit_robust_mixture, loss=lambda combined, labels: (combined - labels) ** 4
        ),
        valid + [VALID_ARGUMENTS | {name: value} for name, value in INVALID_ARGUMENTS],
    )
    for arguments, result in zip(valid, results, strict=False):
        assert_minimax(result, arguments, "quartic")
    for result in results[len(valid) :]:
        assert_invalid(result)


def test_new_data_does_not_recompile():
    call_in_dtype(np.float32, dj.fit_robust_mixture, **VALID_ARGUMENTS, loss="squared")
    with record_lowerings() as lowered:
        call_in_dtype(
            np.float32,
            dj.fit_robust_mixture,
            **make_arguments(2, unmasked_count=2) | {"eta": 0.1, "max_steps": 900},
            loss="squared",
        )
    assert lowered == []


@jax.jit
@functools.partial(jax.jacrev, has_aux=True)
def compute_jacobian(point, constants):
    result = dj.fit_robust_mixture(**point, **constants, rtol=1e-8)
    return jnp.append(result.weights, result.value), result.weights


@pytest.mark.parametrize("name", ["predictions", "log_sources", "labels", "sample_weights", "eta"])
@pytest.mark.parametrize("unmasked_count", [2, 3])
def test_gradient_of_the_value_matches_finite_differences(unmasked_count, name):
    arguments = make_arguments(0, unmasked_count=unmasked_count)
    constants = {key: arguments[key] for key in ("domains", "source_mask", "max_steps")}
    point = {key: x for key, x in arguments.items() if key not in constants}
    derivative = call_in_dtype(np.float64, compute_jacobian, point, constants)[0][name]
    direction = np.random.default_rng(1).normal(size=np.shape(point[name]))
    expected = oracles.compute_central_difference(
        lambda x: oracles.compute_minimax_loss(
            *make_oracle(arguments | {name: x}, "squared"), refine=True
        ),
        point[name],
        direction,
        step=1e-4,
    )
    assert np.sum(derivative[-1] * direction) == pytest.approx(expected, rel=1e-2, abs=1e-6)
    expected = oracles.compute_central_difference(
        lambda x: call_in_dtype(np.float64, compute_jacobian, point | {name: x}, constants)[1],
        point[name],
        direction,
        1e-4,
    )
    actual = np.tensordot(derivative[:-1], direction, direction.ndim)
    np.testing.assert_allclose(actual, expected, rtol=1e-2, atol=1e-4)


def test_gradient_on_kinks_of_the_absolute_loss():
    def project_outputs(predictions, constants):
        result = dj.fit_robust_mixture(**constants | {"predictions": predictions}, loss="absolute")
        return result.value + result.weights[0]

    arguments, direction = (
        make_arguments(3),
        np.random.default_rng(1).normal(size=(ROW_COUNT, SOURCE_COUNT)),
    )
    predictions, compute_gradient = arguments["predictions"], jax.jit(jax.grad(project_outputs))
    expected = oracles.compute_central_difference(
        lambda x: call_in_dtype(np.float64, project_outputs, x, arguments | {"rtol": 1e-10}),
        predictions,
        direction,
        1e-5,
    )
    gradient = call_in_dtype(np.float32, compute_gradient, predictions, arguments)
    assert np.sum(gradient * direction) == pytest.approx(expected, rel=1e-2)
    with pytest.raises(Exception, match="piecewise linear"):
        call_in_dtype(np.float32, compute_gradient, predictions, arguments | {"max_steps": 0})
