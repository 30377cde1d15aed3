"""The programs that a solve compiles, and their synchronizations with the host."""

import gc
from functools import partial

import jax
import numpy as np
import pytest
from jax.extend.backend import get_backend

import discjax as dj
from benchmarks.commands.counts import count_operations
from benchmarks.problems import cases
from discjax.core.devices import jit_with_sharding
from tests import problems
from tests.checks import assert_converged, record_lowerings, solve_problem

pytestmark = pytest.mark.slow

needs_interpreter = pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="the counter reads the scan primitive of JAX 0.12"
)


def test_similar_row_counts_share_programs():
    solve_problem(problems.make_shifted(0, (40, 30, 5), min_effective_fraction=0.6))
    with record_lowerings() as events:
        for row_count in range(33, 49):
            problem = problems.make_weighted(
                row_count, (row_count, row_count - 17, 5), min_effective_fraction=0.6
            )
            assert_converged(problem, solve_problem(problem))
    assert events == []


def test_padding_leaves_the_witness_in_the_kernels_features():
    problem, kernel = problems.make_shifted(0, (21, 14, 3)), dj.kernels.Gaussian()
    result = solve_problem(problem, kernel=kernel)
    features = dj.kernels.features(kernel, np.float32(problem.source), np.float32(problem.target))
    source, target = (np.asarray(x, float) for x in features)
    values, vectors = result.witness
    assert vectors.shape == (35, 35)
    bound = np.mean((target @ vectors) ** 2 @ values) - np.max((source @ vectors) ** 2 @ values)
    assert bound == pytest.approx(result.lower_bound, rel=1e-2)


def test_programs_of_old_shapes_are_freed():
    double, executable_counts = jit_with_sharding()(lambda x: 2 * x), []
    for sizes in (range(1, 31), range(31, 61)):
        for size in sizes:
            double(np.ones(size))
        gc.collect()
        executable_counts.append(len(get_backend().live_executables()))
    assert executable_counts[1] <= executable_counts[0]


def test_an_eager_call_runs_on_the_mesh_that_is_set():
    with jax.set_mesh(jax.make_mesh((1,), ("rows",))):
        result = dj.minimize_discrepancy([[1.0], [3.0]], [[2.0]], solver=dj.solvers.Frobenius())
    np.testing.assert_allclose(result.weights, [0.625, 0.375], rtol=1e-4)


@needs_interpreter
def test_operation_counter_counts_loop_iterations():
    def halve_while_large(matrix):
        return jax.lax.while_loop(
            lambda x: jax.numpy.linalg.eigvalsh(x)[-1] > 1, lambda x: x / 2, matrix
        )

    assert count_operations(halve_while_large, 8 * np.eye(2, dtype=np.float32))[1] == (4, 4)


@needs_interpreter
def test_batch_of_newton_solves_has_few_host_synchronizations():
    samples = zip(
        *(cases.generate_gaussian(160, 5, shift=1.0, seed=seed) for seed in range(4)), strict=True
    )
    result, counts = count_operations(jax.vmap(dj.minimize_discrepancy), *map(np.float32, samples))
    assert result.converged.all()
    assert counts.synchronization_count <= 60
    assert counts.eigh_count <= 4


@needs_interpreter
def test_300_lbfgs_steps_have_few_host_synchronizations():
    solver = dj.solvers.LowRankLBFGS()
    options = {"min_effective_fraction": 0.25, "rtol": 0.0, "atol": 0.0, "max_steps": 300}
    call = partial(dj.minimize_discrepancy, solver=solver, **options)
    result, counts = count_operations(call, *map(np.float32, cases.generate_skewed(200, 20)))
    assert result.num_steps == 300
    assert counts.synchronization_count <= 60
    assert counts.eigh_count <= 4
