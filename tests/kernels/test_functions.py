"""Kernel values, default bandwidths and features, against scikit-learn and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import pdist
from sklearn.metrics import pairwise

import discjax as dj
from discjax.core import validation
from discjax.kernels import Gaussian, Laplacian, Linear, Polynomial, functions
from discjax.kernels.functions import as_kernel
from discjax.kernels.low_rank import fit_nystrom

ROWS = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)


@jax.jit
def compute_gram(kernel, x, y):
    return kernel.gram(x, y)


@jax.jit
def resolve_bandwidth(kernel, rows, row_mask=None):
    return kernel.resolve(rows, row_mask).bandwidth


CASES = {
    "linear": (Linear(), pairwise.linear_kernel),
    "polynomial": (Polynomial(3, 0.5, 2), lambda x, y: pairwise.polynomial_kernel(x, y, 3, 0.5, 2)),
    "gaussian": (Gaussian(1.5), lambda x, y: pairwise.rbf_kernel(x, y, 1 / 4.5)),
    "laplacian": (Laplacian(3), lambda x, y: pairwise.laplacian_kernel(x, y, 1 / 3)),
    "function": (
        lambda x, y: x @ y / jnp.sqrt((x @ x) * (y @ y)),
        pairwise.cosine_similarity,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_agree_with_scikit_learn(name):
    kernel, oracle = CASES[name]
    kernel, expected = as_kernel(kernel), oracle(ROWS.astype(float), ROWS.astype(float))
    assert np.allclose(compute_gram(kernel, ROWS, ROWS[:7]), expected[:, :7], rtol=1e-5, atol=1e-6)
    assert np.allclose(jax.jit(kernel.diagonal)(ROWS), np.diag(expected), rtol=1e-5)


@pytest.mark.parametrize(("shape", "separation"), [((30, 100), 0), ((30, 100), 1e3), ((901, 3), 0)])
def test_gaussian_is_accurate_with_an_offset_and_distant_clusters(shape, separation):
    rows = np.random.default_rng(1).normal(size=shape) + 1e4
    rows[:10] += separation
    rows = rows.astype(np.float32)
    squared = np.sum((rows[:, None].astype(float) - rows[None]) ** 2, axis=2)
    assert np.allclose(
        compute_gram(Gaussian(9.0), rows, rows), np.exp(-squared / 162), rtol=0, atol=1e-6
    )


@pytest.mark.parametrize(
    ("kernel", "metric"), [(Gaussian(), "euclidean"), (Laplacian(), "cityblock")]
)
def test_default_bandwidth_is_the_median_nonzero_distance(kernel, metric):
    duplicated, outlier = ROWS.copy(), ROWS.copy()
    duplicated[:32], outlier[5] = ROWS[0], 1e25
    for rows in [ROWS, duplicated, outlier, ROWS + 1e4, ROWS * 1e25, ROWS * 1e-25]:
        distances = pdist(rows.astype(float), metric)
        expected = np.median(distances[distances > 0])
        assert float(resolve_bandwidth(kernel, rows)) == pytest.approx(expected, rel=1e-5, abs=0)
    assert resolve_bandwidth(kernel, np.ones_like(ROWS)) == 1


def test_subsampled_bandwidth_ignores_padding_and_periodic_row_order():
    rows = np.random.default_rng(2).normal(size=(1024, 3)).astype(np.float32)
    rows[::4] *= 0.01  # the only rows that a constant stride would sample
    row_mask = np.arange(1536) % 3 > 0
    padded = np.full((1536, 3), np.nan, np.float32)
    padded[row_mask] = rows
    unpadded_bandwidth = float(resolve_bandwidth(Gaussian(), rows))
    assert unpadded_bandwidth == pytest.approx(np.median(pdist(rows)), rel=0.1)
    assert float(resolve_bandwidth(Gaussian(), padded, row_mask)) == pytest.approx(
        unpadded_bandwidth, rel=1e-6
    )

    copies = np.zeros_like(rows)
    copies[1, 0] = 1e-6
    assert float(resolve_bandwidth(Gaussian(), copies)) == pytest.approx(1e-6, rel=1e-6, abs=0)


def test_features_reproduce_the_kernel_with_an_outlier_and_duplicates():
    rows = ROWS.copy()
    rows[0], rows[-1] = 300, rows[1]
    expected = (rows.astype(float) @ rows.T + 1) ** 2
    norms = np.sqrt(np.diag(expected))
    for rank in [None, 12]:
        features = np.vstack(dj.kernels.features(Polynomial(2), rows[:24], rows[24:], rank=rank))
        assert features.shape == (40, rank or 40)
        assert np.abs((features @ features.T - expected) / np.outer(norms, norms)).max() < 1e-4
        assert np.allclose(features[-1], features[1], rtol=0, atol=1e-5)


def test_nystrom_is_the_projection_onto_its_landmarks():
    rows = np.random.default_rng(3).normal(size=(3000, 2)).astype(np.float32)
    feature_map = fit_nystrom(Laplacian(2.0), rows, 20, np.ones(3000, bool))
    features = np.asarray(jax.jit(feature_map.transform)(rows[:100]), float)
    landmarks = np.asarray(feature_map.landmarks, float)
    cross_gram = pairwise.laplacian_kernel(landmarks, rows[:100], 0.5)
    expected = cross_gram.T @ np.linalg.solve(
        pairwise.laplacian_kernel(landmarks, gamma=0.5), cross_gram
    )
    assert np.allclose(features @ features.T, expected, rtol=0, atol=1e-5)


def test_nystrom_is_stable_on_heavy_tails():
    for seed in range(5):
        rows = np.random.default_rng(seed).standard_t(1.5, size=(3000, 2)).astype(np.float32)
        feature_map = fit_nystrom(Polynomial(3), rows, 20, np.ones(3000, bool))
        features = np.asarray(feature_map.transform(rows), float)
        diagonal = (np.sum(rows.astype(float) ** 2, axis=1) + 1) ** 3
        assert np.allclose(np.sum(features**2, axis=1), diagonal, rtol=2e-3)


def test_features_from_gram():
    expected = pairwise.rbf_kernel(ROWS)
    source, target = dj.kernels.features_from_gram(expected, 24)
    assert np.allclose(np.asarray(source) @ np.asarray(target).T, expected[:24, 24:], atol=1e-5)
    traced = jax.jit(dj.kernels.features_from_gram, static_argnums=1)(-expected, 24)
    assert np.all(np.isnan(np.vstack(traced)))


@pytest.mark.parametrize(
    ("matrix", "num_source", "cause"),
    [
        (np.ones((24, 16)), 24, "must be square"),
        (np.ones(40), 24, "must be square"),
        (np.eye(40), 40, "num_source must be less than the 40 rows"),
        (np.eye(40), 0, "at least 1"),
        (np.eye(40) * np.nan, 24, "NaN or infinity"),
        (np.tri(40), 24, "not symmetric"),
        (1 - np.eye(40), 24, "not positive semi-definite"),
        (-np.eye(40), 24, "not positive semi-definite"),
    ],
)
def test_invalid_gram_matrix_raises(matrix, num_source, cause):
    with pytest.raises(ValueError, match=cause):
        dj.kernels.features_from_gram(matrix, num_source)


@pytest.mark.parametrize("kernel", ["rbf", Gaussian, np.eye(3)], ids=["name", "class", "matrix"])
def test_non_kernel_argument_raises_type_error(kernel):
    with pytest.raises(TypeError, match="kernel must be an instance"):
        dj.discrepancy(ROWS, ROWS, kernel=kernel)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Polynomial(0), "degree must be at least 1"),
        (lambda: Gaussian().gram(ROWS, ROWS), "resolve"),
        (lambda: Gaussian(np.ones(3)).gram(ROWS, ROWS), "bandwidth must be a single number"),
        (lambda: Linear().gram(ROWS, ROWS[:, :2]), "same column count"),
        (lambda: as_kernel(jnp.multiply).diagonal(ROWS), "must be a single number"),
        (lambda: dj.kernels.features(Linear(), ROWS, ROWS[:, :2]), "same column count"),
        (lambda: dj.kernels.features(Linear(), ROWS, ROWS, rank=0), "rank must be at least 1"),
    ],
)
def test_wrong_shapes_and_static_options_raise(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_exact_kernel_beyond_memory_raises_with_a_suggested_rank(monkeypatch):
    rows = np.zeros((500_000, 1), np.float32)
    for function in [dj.discrepancy, dj.minimize_discrepancy]:
        with pytest.raises(ValueError, match=r"1000000 dimensions needs about .* try rank=\d+"):
            function(rows, rows, kernel=Gaussian())
    monkeypatch.setattr(validation, "get_memory_limit", lambda: 10**8)
    with pytest.raises(ValueError, match=r"has 0\.1 GB; try rank=128"):
        dj.kernels.features(Gaussian(), rows[:10_000], rows[:10_000])


@pytest.mark.parametrize("rank", [None, 4])
def test_features_do_not_validate_the_tables_again(monkeypatch, rank):
    monkeypatch.delattr(functions, "validate_tables")  # `gram`, `diagonal` and `resolve` call it
    # No other test uses these shapes, so the program is traced here.
    jax.eval_shape(lambda x: dj.kernels.features(Gaussian(), x[:11], x[11:], rank=rank), ROWS)
