"""`project_simplex`, against optax and closed forms."""

import jax
import numpy as np
import optax
import pytest

import discjax as dj
from tests.checks import use_precision
from tests.problems import DTYPES, replace_entry


def project_by_sorting(v):
    """Project with optax, in float64."""
    v = np.asarray(v, float)
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        return np.asarray(jax.jit(optax.projections.projection_simplex)(v - v.max()))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1, 7, 5000])
def test_agrees_with_optax(size, dtype):
    rng = np.random.default_rng(size)
    for scale, offset in [(1e-6, 0), (1e-2, 0), (1, 0), (1e6, 0), (1, 1e4), (1, -1e4)]:
        v = (scale * rng.normal(size=size) + offset).astype(dtype)
        with use_precision(dtype):
            projected = np.asarray(dj.project_simplex(v))
        eps = float(np.finfo(dtype).eps)
        assert projected.dtype == dtype
        assert np.all(projected >= 0)
        assert projected.sum(dtype=float) == pytest.approx(1, abs=100 * eps)
        np.testing.assert_allclose(projected, project_by_sorting(v), rtol=0, atol=10 * eps)


@pytest.mark.parametrize(
    ("v", "expected"),
    [
        ([0.2, 0.3, 0.5], [0.2, 0.3, 0.5]),
        ([0.0, 0.0, 0.0], [1 / 3, 1 / 3, 1 / 3]),
        ([1.0, 0.5, -4.0], [0.75, 0.25, 0]),
        ([1e30, 1e30, -1e30], [0.5, 0.5, 0]),
        ([2, 2, 0], [0.5, 0.5, 0]),
    ],
)
def test_matches_closed_forms(v, expected):
    np.testing.assert_allclose(dj.project_simplex(v), expected, atol=1e-6)


def test_geometrically_spaced_entries_match_optax():
    # Gaps that grow geometrically let a threshold iteration drop few entries in each round.
    v = -np.geomspace(1e-12, 1e3, 5000).astype(np.float32)
    np.testing.assert_allclose(dj.project_simplex(v), project_by_sorting(v), atol=1e-7)


def test_acts_along_the_last_axis():
    v = np.random.default_rng(0).normal(size=(2, 3, 7)).astype(np.float32)
    expected = np.apply_along_axis(project_by_sorting, -1, v)
    np.testing.assert_allclose(dj.project_simplex(v), expected, atol=1e-6)
    np.testing.assert_allclose(jax.jit(jax.vmap(dj.project_simplex))(v), expected, atol=1e-6)


@pytest.mark.parametrize("size", [7, 5000])
@pytest.mark.parametrize("non_finite", [np.nan, np.inf])
def test_non_finite_entry_invalidates_only_its_row(non_finite, size):
    v = np.random.default_rng(0).normal(size=(2, size)).astype(np.float32)
    invalid, valid = np.asarray(dj.project_simplex(replace_entry(v, (0, size // 2), non_finite)))
    assert np.all(np.isnan(invalid))
    np.testing.assert_allclose(valid, project_by_sorting(v[1]), atol=1e-6)


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
def test_jacobian_centers_the_support(differentiate):
    jacobian = differentiate(dj.project_simplex)(np.float32([1.0, 0.5, -4.0]))
    np.testing.assert_allclose(jacobian, [[0.5, -0.5, 0], [-0.5, 0.5, 0], [0, 0, 0]], atol=1e-6)


@pytest.mark.parametrize(
    ("v", "error"), [(1.0, ValueError), (np.zeros(0), ValueError), ([1j, 0], TypeError)]
)
def test_invalid_argument_raises(v, error):
    with pytest.raises(error):
        dj.project_simplex(v)
