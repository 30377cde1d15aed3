"""The discrete mixture fit. Problems are padded to one shape, so that they share programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import discjax as dj
from tests.checks import record_lowerings
from tests.multi_source import oracles
from tests.multi_source.checks import (
    DTYPES,
    assert_invalid,
    assert_on_simplex,
    assert_optimal,
    assert_valid_certificate,
    call_batch,
    call_in_dtype,
    call_unconverged,
    cast_floats,
)
from tests.problems import replace_entry

INF = np.inf
ORDERS = [0.1, 0.5, 1.0, 2.0, 20.0, 5000.0, INF]
ROW_COUNT, SOURCE_COUNT = 12, 4


def make_padded_arguments(target, sources, alpha, **overrides):
    row_count, source_count = np.shape(sources)
    return {
        "target": np.pad(np.float64(target), (0, ROW_COUNT - row_count)),
        "sources": np.pad(
            np.float64(sources), ((0, ROW_COUNT - row_count), (0, SOURCE_COUNT - source_count))
        ),
        "alpha": alpha,
        "source_mask": np.arange(SOURCE_COUNT) < source_count,
        "init": np.ones(SOURCE_COUNT),
        "max_steps": 1000,
    } | overrides


def make_random_arguments(seed, alpha, **overrides):
    masses = np.exp(np.random.default_rng(seed).normal(size=(ROW_COUNT, SOURCE_COUNT + 1)))
    return make_padded_arguments(masses[:, 0], masses[:, 1:], alpha, **overrides)


def make_oracle(arguments, dtype=np.float64):
    a = cast_floats(arguments, dtype)
    sources = np.where(a["source_mask"], a["sources"], 0)
    return oracles.MixtureOracle.from_discrete(a["target"], sources, a["alpha"])


def solve_and_verify(arguments, dtype=np.float64):
    result = call_in_dtype(dtype, dj.fit_mixture, **arguments)
    assert result.weights.dtype == result.value.dtype == dtype
    assert_optimal(result, make_oracle(arguments, dtype))
    return result


@pytest.fixture(params=DTYPES)
def dtype(request):
    return request.param


@pytest.fixture(params=ORDERS)
def alpha(request):
    return request.param


@pytest.mark.parametrize("seed", range(3))
def test_agrees_with_an_independent_solver(seed, alpha, dtype):
    assert (
        1 - 1e-5
        <= solve_and_verify(make_random_arguments(seed, alpha), dtype).effective_size
        <= ROW_COUNT + 1e-3
    )


@pytest.mark.parametrize("near_one", [1 - 1e-6, 1 + 1e-6])
def test_orders_near_one_converge_in_float32(near_one):
    result = call_in_dtype(np.float32, dj.fit_mixture, **make_random_arguments(0, near_one))
    assert result.converged
    assert result.value == pytest.approx(
        make_oracle(make_random_arguments(0, 1.0)).compute_optimum(), abs=1.2e-5
    )


def test_a_target_that_is_a_mixture_is_recovered(alpha, dtype):
    sources, weights = make_random_arguments(3, alpha)["sources"], np.array([0.5, 0.3, 0.2, 0])
    result = solve_and_verify(
        make_padded_arguments(sources / sources.sum(axis=0) @ weights, sources, alpha), dtype
    )
    np.testing.assert_allclose(result.weights, weights, atol=0.03 if dtype == np.float32 else 1e-3)


@pytest.mark.parametrize(("order", "first_weight"), [(2.0, 0.684), (4.0, 0.577)])
def test_the_minimizer_depends_on_the_order(order, first_weight):
    result = solve_and_verify(
        make_padded_arguments([0.3, 0.6, 0.1], [[0.1, 0.3], [0.8, 0.1], [0.1, 0.6]], order)
    )
    np.testing.assert_allclose(result.weights, [first_weight, 1 - first_weight, 0, 0], atol=1e-3)


def test_sources_with_zeros_give_a_finite_optimum(alpha, dtype):
    arguments = make_random_arguments(4, alpha)
    arguments["sources"] *= (
        np.arange(ROW_COUNT)[:, None] - np.arange(SOURCE_COUNT)
    ) % SOURCE_COUNT < 2
    arguments["target"][0] = 0
    assert np.isfinite(solve_and_verify(arguments, dtype).value)


def test_disjoint_sources_get_the_target_masses_as_weights(alpha, dtype):
    result = solve_and_verify(make_padded_arguments([4, 3, 2, 1], np.eye(4), alpha), dtype)
    np.testing.assert_allclose(result.weights, [0.4, 0.3, 0.2, 0.1], atol=0.01)


def test_duplicate_sources_do_not_change_the_value(alpha, dtype):
    arguments = make_random_arguments(5, alpha)
    duplicated = arguments | {"sources": arguments["sources"][:, [0, 1, 0, 1]]}
    deduplicated = make_oracle(arguments | {"source_mask": np.arange(SOURCE_COUNT) < 2})
    assert solve_and_verify(duplicated, dtype).value == pytest.approx(
        deduplicated.compute_optimum(), abs=2e-5
    )


def test_a_one_hot_start_reaches_the_optimum(alpha, dtype):
    result = solve_and_verify(make_random_arguments(0, alpha, init=np.eye(SOURCE_COUNT)[0]), dtype)
    assert np.count_nonzero(result.weights) > 1


def test_a_source_without_mass_gets_no_weight(alpha, dtype):
    arguments = make_random_arguments(6, alpha)
    arguments["sources"][:, 2] = 0
    assert solve_and_verify(arguments, dtype).weights[2] == 0


def test_masked_source_with_nan_is_ignored(alpha, dtype):
    arguments = make_random_arguments(7, alpha, source_mask=np.array([True, False, True, False]))
    arguments["sources"][:, 1], arguments["sources"][:, 3] = np.nan, arguments["target"]
    np.testing.assert_array_equal(solve_and_verify(arguments, dtype).weights[1::2], 0)


def test_single_source_gets_weight_one(alpha):
    arguments = make_random_arguments(8, alpha)
    target, source = arguments["target"], arguments["sources"][:, :1]
    result = call_in_dtype(np.float32, dj.fit_mixture, target, source, alpha)
    assert_optimal(result, oracles.MixtureOracle.from_discrete(target, source, alpha))
    np.testing.assert_array_equal(result.weights, [1])


def test_uncovered_target_mass_is_infinite_from_order_one(alpha, dtype):
    arguments = make_random_arguments(9, alpha)
    arguments["sources"][0] = 0
    if alpha < 1:
        assert np.isfinite(solve_and_verify(arguments, dtype).value)
        return
    result = call_unconverged(dtype, dj.Status.INFINITE, dj.fit_mixture, **arguments)
    assert result.value == result.lower_bound == INF
    assert np.isfinite(result.gap)
    assert_on_simplex(result.weights)
    covered = make_oracle(arguments | {"target": replace_entry(arguments["target"], 0, 0)})
    assert covered.compute_value(result.weights) == pytest.approx(
        covered.compute_optimum(), abs=2e-5
    )


def test_target_disjoint_from_every_source_is_infinite_at_every_order(alpha):
    arguments = make_padded_arguments([1, 0, 0], [[0, 0], [1, 2], [2, 1]], alpha)
    result = call_unconverged(np.float32, dj.Status.INFINITE, dj.fit_mixture, **arguments)
    assert result.value == INF
    assert not any(np.isnan(x).any() for x in jax.tree.leaves(result))


def test_max_steps_warns_and_returns_valid_bounds(alpha):
    arguments = make_random_arguments(0, alpha, max_steps=1)
    result = call_unconverged(np.float64, dj.Status.MAX_STEPS, dj.fit_mixture, **arguments)
    assert result.num_steps <= 1
    assert_valid_certificate(result, make_oracle(arguments))


def test_converges_on_logs_near_minus_ten_thousand(alpha):
    arguments = make_random_arguments(0, alpha)
    logs = {name: np.float32(np.log(arguments[name]) - 1e4) for name in ("target", "sources")}
    logs["sources"][0, 0] = logs["target"][1] = -INF
    result = call_in_dtype(np.float32, dj.fit_mixture, **arguments | logs, log_space=True)
    masses = {name: np.exp(np.float64(x) + 1e4) for name, x in logs.items()}
    assert_optimal(result, make_oracle(arguments | masses))


VALID_ARGUMENTS = make_random_arguments(0, 2.0)
INVALID_ARGUMENTS = [
    ("target", replace_entry(VALID_ARGUMENTS["target"], 1, -0.1)),
    ("target", replace_entry(VALID_ARGUMENTS["target"], 1, np.nan)),
    ("target", np.zeros(ROW_COUNT)),
    ("sources", replace_entry(VALID_ARGUMENTS["sources"], (1, 1), -0.1)),
    ("sources", replace_entry(VALID_ARGUMENTS["sources"], (1, 1), np.nan)),
    ("sources", replace_entry(VALID_ARGUMENTS["sources"], (1, 1), INF)),
    ("alpha", -1.0),
    ("alpha", 0.0),
    ("alpha", np.nan),
    ("source_mask", np.zeros(SOURCE_COUNT, bool)),
    ("init", replace_entry(np.ones(SOURCE_COUNT), 1, np.nan)),
]


@pytest.mark.parametrize(("name", "value"), INVALID_ARGUMENTS)
def test_invalid_value_raises_error_that_names_the_argument(name, value):
    with pytest.raises(ValueError, match=name):
        call_in_dtype(np.float32, dj.fit_mixture, **VALID_ARGUMENTS | {name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sources", VALID_ARGUMENTS["sources"].T),
        ("sources", VALID_ARGUMENTS["target"]),
        ("source_mask", np.ones(ROW_COUNT, bool)),
        ("init", np.ones(ROW_COUNT)),
    ],
)
def test_invalid_shape_raises_error_that_names_the_argument(name, value):
    with pytest.raises(ValueError, match=name):
        call_in_dtype(np.float32, dj.fit_mixture, **VALID_ARGUMENTS | {name: value})


def test_batch_elements_are_independent_under_jit_and_vmap():
    valid = [
        make_random_arguments(seed, order) | {"atol": 1e-5} for seed, order in enumerate(ORDERS)
    ]
    loose = VALID_ARGUMENTS | {"atol": 0.1}
    uncovered = loose | {"sources": replace_entry(VALID_ARGUMENTS["sources"], 0, 0)}
    invalid = [loose | {name: value} for name, value in [*INVALID_ARGUMENTS, ("atol", -1.0)]]
    loose_result, tight_result, infinite, *results = call_batch(
        dj.fit_mixture, [loose, VALID_ARGUMENTS | {"atol": 1e-5}, uncovered, *valid, *invalid]
    )
    assert loose_result.converged
    assert loose_result.gap <= 0.1
    assert loose_result.num_steps <= tight_result.num_steps
    assert (infinite.status, infinite.value) == (dj.Status.INFINITE, INF)
    for arguments, result in zip(valid, results, strict=False):
        assert_optimal(result, make_oracle(arguments, np.float32))
    for result in results[len(valid) :]:
        assert_invalid(result)


def test_new_orders_and_data_do_not_recompile():
    solve_and_verify(VALID_ARGUMENTS)
    with record_lowerings() as lowered:
        for seed, order in enumerate(ORDERS):
            call_in_dtype(
                np.float64,
                dj.fit_mixture,
                **make_random_arguments(seed, order, max_steps=500 + seed),
            )
    assert lowered == []


@jax.jit
def compute_jacobian(point, source_mask):
    def compute_outputs(point):
        result = dj.fit_mixture(**point, source_mask=source_mask, atol=1e-11)
        return jnp.append(result.weights, result.value)

    return jax.jacrev(compute_outputs)(point)


@pytest.mark.parametrize("name", ["target", "sources", "alpha"])
@pytest.mark.parametrize("order", [0.5, 1.0, 2.0, 20.0, INF])
@pytest.mark.parametrize("masked", [False, True])
def test_gradients_of_value_and_weights_match_finite_differences(masked, order, name):
    arguments = make_random_arguments(1, order)
    if masked:
        arguments["source_mask"][3], arguments["sources"][:, 3] = False, np.nan
    point = {key: arguments[key] for key in ("target", "sources", "alpha")}
    derivative = call_in_dtype(np.float64, compute_jacobian, point, arguments["source_mask"])[name]
    direction = np.random.default_rng(0).normal(size=np.shape(point[name]))

    def compute_outputs(x):
        problem = make_oracle(arguments | {name: x})
        return np.append(problem.find_minimizer(), problem.compute_optimum())

    expected = oracles.compute_central_difference(
        compute_outputs, point[name], direction, step=1e-3
    )
    actual = np.tensordot(derivative, direction, direction.ndim)
    np.testing.assert_allclose(actual[:-1], expected[:-1], rtol=1e-3, atol=1e-4)
    assert actual[-1] == pytest.approx(expected[-1], rel=1e-3, abs=1e-7)
