"""Ragged batches, nested vmap, and the accelerator's vectorized path."""

import jax
import numpy as np
import pytest

import discjax as dj
from tests import problems
from tests.checks import assert_converged, copy_to_host

pytestmark = pytest.mark.slow

SHAPES = [(12, 9, 3), (30, 20, 5), (17, 31, 4), (30, 5, 2), (9, 9, 5)]


def make_samples(seed, shape):
    problem = problems.make_shifted(seed, shape)
    return problem.source.astype(np.float32), problem.target.astype(np.float32)


def test_ragged_problems_are_certified_in_their_own_coordinates(capsys):
    instances = [problems.make_shifted(seed, shape) for seed, shape in enumerate(SHAPES)]
    arguments = [problem.make_arguments(np.float32) for problem in instances]
    arguments.insert(2, arguments[0] | {"source": np.nan * arguments[0]["source"]})
    with pytest.warns(dj.ConvergenceWarning, match="INVALID_INPUT.*problem 2"):
        results = dj.solve_many(dj.minimize_discrepancy, arguments, chunk_size=4)
    assert "6/6" in capsys.readouterr().err
    assert results.pop(2).status == dj.Status.INVALID_INPUT
    for problem, result in zip(instances, results, strict=True):
        assert_converged(problem, copy_to_host(result))


def test_padding_changes_neither_a_bandwidth_nor_a_kernels_witness():
    pairs = [make_samples(seed, shape) for seed, shape in enumerate(SHAPES[:2])]
    kernel = dj.kernels.Gaussian()
    result = dj.solve_many(dj.minimize_discrepancy, pairs, kernel=kernel, progress=False)[0]
    source, target = (np.asarray(x, float) for x in dj.kernels.features(kernel, *pairs[0]))
    quadratic_forms = [
        (x @ result.witness.vectors) ** 2 @ result.witness.values for x in (source, target)
    ]
    assert quadratic_forms[1].mean() - quadratic_forms[0].max() == pytest.approx(
        result.lower_bound, rel=1e-2
    )
    assert result.value - result.lower_bound <= result.tolerance


def test_ragged_mixtures_recover_their_weights():
    rng = np.random.default_rng(0)
    expected_weights = [rng.dirichlet(np.full(k, 5)) for k in (2, 4, 3)]
    sources = [
        rng.dirichlet(np.ones(n), len(w)).T
        for n, w in zip((9, 20, 14), expected_weights, strict=True)
    ]
    arguments = [
        (np.log(q @ w), np.log(q), 2) for q, w in zip(sources, expected_weights, strict=True)
    ]
    results = dj.solve_many(dj.fit_mixture, arguments, log_space=True, progress=False)
    for expected, result in zip(expected_weights, results, strict=True):
        np.testing.assert_allclose(result.weights, expected, atol=5e-3)


def test_ragged_samples_give_their_source_frequencies():
    arguments = [(np.where(np.eye(k)[np.arange(n) % k], 0, -1e4),) for n, k in [(7, 2), (10, 3)]]
    results = dj.solve_many(dj.fit_mixture_from_samples, arguments, progress=False)
    np.testing.assert_allclose(results[0].weights, [4 / 7, 3 / 7], atol=1e-4)
    np.testing.assert_allclose(results[1].weights, [0.4, 0.3, 0.3], atol=1e-4)


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ((np.ones((3, 2)), np.ones((3, 4))), r"problem 1: target must have shape \(n, d\)"),
        ((np.ones((3, 2)),), "problem 1: missing a required argument: 'target'"),
        ({"source": [[1]], "target": [[1]], "rank": 1}, "problem 1: rank is static"),
    ],
)
def test_error_gives_the_index_of_a_malformed_problem(second, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        dj.solve_many(dj.minimize_discrepancy, [make_samples(0, SHAPES[0]), second])


@pytest.mark.parametrize("vectorized", [False, True])
def test_nested_vmap_over_targets_and_min_effective_fractions(vectorized):
    instances = [problems.make_shifted(seed, SHAPES[1]) for seed in range(3)]
    source, targets = instances[0].source, np.stack([problem.target for problem in instances])
    fractions = np.array([0.2, np.nan, 0.9], np.float32)

    def solve_problem(target, fraction):
        return dj.minimize_discrepancy(source, target, min_effective_fraction=fraction)

    sweep = jax.vmap(jax.vmap(solve_problem, (None, 0)), (0, None))
    with dj.accelerator_path(vectorized):
        results = jax.device_get(sweep(targets, fractions))
    assert np.all(results.status[:, 1] == dj.Status.INVALID_INPUT)
    for i, j in [(0, 0), (1, 2), (2, 0), (2, 2)]:
        problem = instances[0].replace(
            target=targets[i], min_effective_fraction=float(fractions[j])
        )
        assert_converged(problem, copy_to_host(jax.tree.map(lambda x, i=i, j=j: x[i, j], results)))


def test_accelerator_path_has_no_loop_over_blocks():
    x = np.random.default_rng(0).normal(size=(200_000, 5)).astype(np.float32)
    program = jax.jit(dj.second_moment)
    assert "while" in program.lower(x).as_text()
    with dj.accelerator_path():
        assert "while" not in program.lower(x).as_text()
        np.testing.assert_allclose(program(x), np.cov(x.T), atol=1e-3)


def test_shared_source_is_not_copied_for_each_batch_element():
    source = jax.ShapeDtypeStruct((5000, 7), np.float32)
    targets = jax.ShapeDtypeStruct((64, 30, 7), np.float32)
    module = jax.jit(jax.vmap(dj.minimize_discrepancy, (None, 0))).lower(source, targets).as_text()
    assert "5000x7x" in module
    assert "64x5000x7x" not in module
    assert "64x7x5000x" not in module


@pytest.mark.parametrize(
    "call",
    [
        lambda *frames: dj.solve_many(dj.minimize_discrepancy, [frames]),
        lambda *frames: dj.reduce_to_moments(frames),
        lambda *frames: dj.kernels.features(dj.kernels.Gaussian(), *frames),
    ],
)
def test_frames_with_reordered_columns_raise(call):
    frame = pytest.importorskip("pandas").DataFrame({"a": [1.0, 2.0], "b": [0.0, 5.0]})
    with pytest.raises(ValueError, match="same columns in the same order"):
        call(frame, frame[["b", "a"]])
