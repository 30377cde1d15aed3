"""The input types that minimize_discrepancy accepts, and its errors on invalid input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import discjax as dj
from tests import oracles, problems, sdp
from tests.checks import assert_converged, assert_known_optimum, copy_to_host, solve_problem
from tests.problems import CONSTRAINTS, SMALL_SHAPE, replace_entry

PROBLEM = problems.make_weighted(0, **CONSTRAINTS["both"])
ARGUMENTS = PROBLEM.make_arguments(np.float32)
SOURCE, TARGET = ARGUMENTS["source"], ARGUMENTS["target"]
M, N, D = SMALL_SHAPE

# Each turns normal draws into a sample; the squares of the narrow types do not fit them.
CONVERSIONS = {
    "bool": lambda x: x > 0,
    "int8": lambda x: np.clip(30 * x, -127, 127).astype(np.int8),
    "int32": lambda x: jnp.asarray((1e5 * x).astype(np.int32)),
    "float16": lambda x: (1e3 * x).astype(np.float16),
    "bfloat16": lambda x: jnp.asarray(x, jnp.bfloat16),
    "float64": lambda x: x,
    "list": lambda x: x.tolist(),
}


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
def test_any_real_input_is_solved_in_float32(convert):
    source, target = convert(PROBLEM.source), convert(PROBLEM.target)
    result = copy_to_host(dj.minimize_discrepancy(source, target))
    assert result.dtype == np.float32
    assert_converged(problems.from_samples(source, target), result)


def test_dtypes_may_be_mixed():
    source, counts = np.round(3 * SOURCE).astype(np.int32), np.arange(M) % 4
    mask = np.arange(N) % 3 > 0
    result = dj.minimize_discrepancy(source, TARGET, source_weights=counts, target_weights=mask)
    problem = problems.from_samples(source, TARGET)
    problem = problem.replace(source_weights=1.0 * counts, target_weights=1.0 * mask)
    assert_converged(problem, copy_to_host(result))


def test_float32_input_stays_float32_when_x64_is_on():
    with jax.enable_x64(True):
        result = jax.eval_shape(lambda: dj.minimize_discrepancy(**ARGUMENTS))
    assert result.weights.dtype == result.value.dtype == result.lower_bound.dtype == np.float32
    assert result.status.dtype == np.int32


def test_input_arrays_are_not_modified():
    arguments = {name: jnp.asarray(value) for name, value in ARGUMENTS.items()}
    dj.minimize_discrepancy(**arguments)
    for name, value in arguments.items():
        np.testing.assert_array_equal(value, np.float32(ARGUMENTS[name]))


def test_samples_of_one_entry():
    problem = problems.from_samples([[1]], [[2]])
    assert_known_optimum(problem, solve_problem(problem), 3)


def test_padding_changes_no_result():
    # Unpadded, this problem also has fewer rows than columns, and a single target row.
    problem = problems.make_weighted(0, (3, 1, 4), **CONSTRAINTS["both"])
    unpadded, padded = solve_problem(problem), solve_problem(problem.pad_to_shape())
    assert_converged(problem, unpadded)
    assert_converged(problem.pad_to_shape(), padded)
    sdp.assert_bounds_contain_optimum(problem, unpadded)
    assert padded.value == pytest.approx(unpadded.value, abs=unpadded.tolerance + padded.tolerance)
    assert padded.initial_value == pytest.approx(unpadded.initial_value, rel=1e-5)
    assert padded.tolerance == pytest.approx(unpadded.tolerance, rel=2e-3)


@pytest.mark.parametrize("offset", [0, 100])
def test_moments_replace_a_target_sample(offset):
    # Entries on a coarse grid and 16 rows make the mean and covariance exact in float32.
    target = np.round(4 * TARGET[:16]) / 4
    problem = problems.from_samples(SOURCE + offset, target + offset)
    moments = dj.Moments(*map(np.float32, oracles.compute_target_moments(problem)))
    assert_converged(problem, copy_to_host(dj.minimize_discrepancy(SOURCE + offset, moments)))


@pytest.mark.parametrize(
    ("mean", "covariance"),
    [
        (np.zeros(1), np.eye(D)),
        (np.zeros(D), np.eye(1)),
        (np.zeros(D + 1), np.eye(D + 1)),
        (np.full(D, np.nan), np.eye(D)),
        (np.zeros(D), replace_entry(np.eye(D), (1, 1), np.inf)),
    ],
)
def test_invalid_moments_raise(mean, covariance):
    with pytest.raises(ValueError, match=r"target|mean|covariance"):
        dj.minimize_discrepancy(SOURCE, dj.Moments(np.float32(mean), np.float32(covariance)))


INVALID_SHAPES = [
    ("source", SOURCE[:0]),
    ("source", SOURCE[:, :1]),
    ("source", SOURCE[:, 0]),
    ("source", SOURCE[None]),
    ("target", TARGET[:0]),
    ("target", TARGET[:, :1]),
    ("target", TARGET[:, :3]),
    ("target", TARGET[0]),
    ("source_weights", np.ones(1)),
    ("source_weights", np.ones((M, 1))),
    ("target_weights", np.ones(1)),
    ("target_weights", np.ones(M)),
    ("init", np.ones(M + 1)),
    ("min_effective_fraction", np.full(2, 0.5)),
    ("max_weight_ratio", np.full(M, 2.0)),
]


@pytest.mark.parametrize(
    ("name", "value"),
    INVALID_SHAPES,
    ids=[f"{name}{value.shape}" for name, value in INVALID_SHAPES],
)
def test_invalid_shapes_raise_even_when_traced(name, value):
    arguments = {"source": SOURCE, "target": TARGET, name: value}
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        dj.minimize_discrepancy(**arguments)
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        jax.jit(dj.minimize_discrepancy)(**arguments)


def test_zero_columns_raise():
    with pytest.raises(ValueError, match="source"):
        dj.minimize_discrepancy(SOURCE[:, :0], TARGET[:, :0])


@pytest.mark.parametrize("name", ["source", "target", "source_weights", "target_weights"])
def test_complex_input_raises(name):
    with pytest.raises(TypeError, match=name):
        dj.minimize_discrepancy(**ARGUMENTS | {name: ARGUMENTS[name] + 0j})


@pytest.mark.parametrize(("name", "value"), [("history", -1), ("solver", "interior point")])
def test_invalid_static_options_raise(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        dj.minimize_discrepancy(SOURCE, TARGET, **{name: value})


def test_options_are_keyword_only():
    with pytest.raises(TypeError, match="positional"):
        dj.minimize_discrepancy(SOURCE, TARGET, np.ones(M))


@pytest.mark.parametrize(("name", "value"), problems.list_invalid_arguments(ARGUMENTS))
def test_invalid_values_raise_and_name_the_argument(name, value):
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        dj.minimize_discrepancy(**ARGUMENTS | {name: value})
