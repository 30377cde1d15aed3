"""Wide data, which the default solves with a witness of low rank."""

import jax
import numpy as np
import pytest

import discjax as dj
from tests import problems
from tests.checks import assert_converged, assert_valid_certificate, solve_problem

pytestmark = pytest.mark.slow

LBFGS = dj.solvers.LowRankLBFGS()


def solve_and_recompute_gap(decay, solver=None, dtype=np.float32):
    """Solve on columns of decreasing scale, and recompute the gap in NumPy."""
    rng = np.random.default_rng(0)
    spectrum = np.arange(1, 401) ** -decay
    source = (rng.normal(size=(150, 400)) * spectrum).astype(dtype)
    target = (rng.normal(0.1, 1.2, size=(120, 400)) * spectrum).astype(dtype)
    result = dj.minimize_discrepancy(source, target, solver=solver)

    source, target, weights, values, vectors = (
        np.asarray(x, float) for x in (source, target, result.weights, *result.witness)
    )
    moment, witness = target.T @ target / len(target), (vectors * values) @ vectors.T
    value = np.abs(np.linalg.eigvalsh(moment - (source.T * weights) @ source)).max()
    bound = np.sum(witness * moment) - np.max(np.sum((source @ witness) * source, axis=1))
    assert np.abs(np.linalg.eigvalsh(witness)).sum() <= 1 + 1e-4
    assert float(result.value) == pytest.approx(value, rel=1e-5, abs=1e-6)
    return result, value - bound


@pytest.mark.parametrize(
    ("decay", "solver"),
    [(0.0, None), (0.7, None), (2.0, None), (0.0, LBFGS), (0.7, LBFGS)],
)
def test_wide_data_is_certified_in_every_direction(decay, solver):
    result, gap = solve_and_recompute_gap(decay, solver)
    assert result.converged
    assert gap <= 1.05 * result.tolerance


@pytest.mark.filterwarnings("ignore::discjax.ConvergenceWarning")
def test_optimum_at_the_limit_of_float32_has_valid_bounds(monkeypatch):
    # Keep the float32 result, which is what a traced call returns.
    monkeypatch.setattr("discjax.single_source.minimize.require_float64_if", lambda *_: None)
    result, gap = solve_and_recompute_gap(3.0)
    assert gap == pytest.approx(float(result.gap), abs=1e-6)
    assert gap <= 5 * 1e-5 * 1.2**2  # the rounding error, given the largest column variance


@pytest.mark.parametrize("offset", [0, 100])
def test_far_more_columns_than_points_are_solved_in_their_span(offset):
    rng = np.random.default_rng(1)
    source, target = (offset + rng.normal(size=(n, 100_000)).astype(np.float32) for n in (12, 9))
    result = dj.minimize_discrepancy(source, target)
    assert result.converged

    pooled, weights = np.vstack([source, target]).astype(float), np.asarray(result.weights, float)
    signs = np.r_[-weights / weights.sum(), np.full(9, 1 / 9)]
    coordinates = np.linalg.qr(pooled.T, mode="r")
    value = np.abs(np.linalg.eigvalsh((coordinates * signs) @ coordinates.T)).max()
    values, vectors = (np.asarray(part, float) for part in result.witness)
    scores = (pooled @ vectors) ** 2 @ values
    assert float(result.value) == pytest.approx(value, rel=1e-4)
    assert value - (scores[12:].mean() - scores[:12].max()) <= 1.1 * result.tolerance


def test_gradient_in_the_span_equals_the_full_gradient():
    rng = np.random.default_rng(2)
    source, target = (rng.normal(size=(n, 80)).astype(np.float32) for n in (6, 5))
    values, vectors = np.linalg.eigh(target.T @ target / 5 - source.T @ source / 6)
    index = np.abs(values).argmax()
    expected = -np.sign(values[index]) * np.outer(source @ vectors[:, index], vectors[:, index]) / 3
    np.testing.assert_allclose(jax.grad(dj.discrepancy)(source, target), expected, atol=1e-4)


def test_problem_that_exceeds_memory_raises_while_tracing():
    huge = jax.ShapeDtypeStruct((10**6, 10**5), np.float32)
    with pytest.raises(ValueError, match=r"Linear\(\), rank="):
        jax.eval_shape(dj.minimize_discrepancy, huge, huge)


def test_rank_grows_until_the_witness_fits():
    problem = problems.make_shifted(0, (1500, 1500, 72), shift=0.05, min_effective_fraction=0.5)
    fixed = solve_problem(problem, solver=dj.solvers.LowRankLBFGS(rank=16))
    assert_valid_certificate(problem, fixed)
    assert not fixed.converged
    grown = solve_problem(problem, solver=LBFGS, history=500)
    assert_converged(problem, grown)
    assert np.nanmin(grown.history.value) >= grown.lower_bound
    assert np.sum(np.abs(grown.witness.values) > 1e-3) > 32


@pytest.mark.parametrize("p", [None, 1, 3])
def test_second_derivative_in_the_span_matches_finite_differences(p):
    rng = np.random.default_rng(3)
    source, target, source_step, target_step = (rng.normal(size=(n, 80)) for n in (6, 5, 6, 5))
    weights = rng.uniform(1, 2, 6)

    def compute_expected(step):
        x, y = source + step * source_step, target + step * target_step
        values = np.linalg.eigvalsh(y.T @ y / 5 - (x.T * weights) @ x / weights.sum())
        return np.linalg.norm(values, np.inf if p is None else 2 * p)

    def compute_actual(step):
        samples = source + step * source_step, target + step * target_step, weights
        return dj.discrepancy(*samples) if p is None else dj.smooth_discrepancy(*samples, p=p)

    expected = (compute_expected(1e-3) - 2 * compute_expected(0) + compute_expected(-1e-3)) / 1e-6
    with jax.enable_x64(True):
        actual = float(jax.jit(jax.hessian(compute_actual))(0.0))
    assert actual == pytest.approx(expected, rel=1e-4)
