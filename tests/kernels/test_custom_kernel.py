"""A kernel class that is defined only in this file works in every function that takes a kernel."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import cdist

import discjax as dj
from discjax.core.sparse import sum_over_differences, sum_over_rows, to_sparse_rows

RNG = np.random.default_rng(0)
SOURCE = RNG.normal(size=(12, 2)).astype(np.float32)
TARGET = RNG.normal(0.5, 0.8, size=(8, 2)).astype(np.float32)
ROWS = np.vstack([SOURCE, TARGET])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cauchy(dj.kernels.Kernel):
    """``1 / (1 + ||x - y||^2 / (d scale))``, which depends on the number of columns d."""

    scale: float | None = None

    def compute_gram(self, x, y):
        return 1 / (1 + sum_over_differences(jnp.square, x, y) / (x.shape[1] * self.scale))

    def compute_diagonal(self, x):
        return jnp.ones(len(x), x.dtype)

    def resolve_parameters(self, rows, row_mask):
        if self.scale is not None:
            return self
        return replace(self, scale=jnp.mean(sum_over_rows(jnp.square, rows), where=row_mask))

    def checks(self):
        return {"scale must be positive": jnp.asarray(self.scale) > 0}


def compute_expected_gram(rows, scale):
    return 1 / (1 + cdist(rows, rows, "sqeuclidean") / (rows.shape[1] * float(scale)))


def compute_expected_discrepancy(source, target, weights, scale):
    gram = compute_expected_gram(np.vstack([source, target]), scale)
    signed_weights = np.append(-np.asarray(weights), np.full(len(target), 1 / len(target)))
    return np.abs(np.linalg.eigvals(gram * signed_weights[None, :])).max()


def test_inherits_the_validating_methods():
    kernel = Cauchy().resolve(ROWS)
    assert_allclose(kernel.scale, np.mean(np.sum(ROWS**2, axis=1)), rtol=1e-6)
    assert_allclose(kernel.gram(ROWS, ROWS), compute_expected_gram(ROWS, kernel.scale), rtol=1e-5)
    with pytest.raises(ValueError, match="x must be 2-dimensional"):
        kernel.diagonal(ROWS[0])


def test_empty_columns_of_sparse_rows_are_kept():
    rows = np.pad(ROWS, ((0, 0), (0, 3)))
    tables = (to_sparse_rows(sparse.csr_array(x)) for x in (rows[:12], rows[12:]))
    features = np.vstack(dj.kernels.features(Cauchy(1.0), *tables))
    assert_allclose(features @ features.T, compute_expected_gram(rows, 1), atol=1e-5)


@pytest.mark.slow
def test_minimize_discrepancy_resolves_and_checks_the_parameters():
    result = dj.minimize_discrepancy(SOURCE, TARGET, kernel=Cauchy())
    expected = compute_expected_discrepancy(SOURCE, TARGET, result.weights, result.kernel.scale)
    assert result.converged
    assert result.value < result.initial_value
    assert_allclose(result.value, expected, atol=1e-5)
    with pytest.raises(ValueError, match="scale must be positive"):
        dj.minimize_discrepancy(SOURCE, TARGET, kernel=Cauchy(-1.0))


@pytest.mark.slow
def test_solve_many_does_not_pad_the_columns():
    problems = [(SOURCE, TARGET), (SOURCE[:, :1], TARGET[:, :1])]
    results = dj.solve_many(dj.minimize_discrepancy, problems, kernel=Cauchy(1.0), progress=False)
    for problem, result in zip(problems, results, strict=True):
        expected = compute_expected_discrepancy(*problem, result.weights, 1)
        assert_allclose(result.value, expected, atol=1e-5)


@pytest.mark.parametrize("rank", [None, len(ROWS)])
def test_fit_kernel_ridge_matches_the_closed_form(rank):
    gram, labels = compute_expected_gram(ROWS, 1), np.sin(ROWS[:, 0])
    options = {"regularization": 0.1, "rank": rank, "fit_intercept": False}
    model = dj.fit_kernel_ridge(ROWS, labels, kernel=Cauchy(1.0), **options)
    expected = gram @ np.linalg.solve(gram + 0.1 * len(ROWS) * np.eye(len(ROWS)), labels)
    assert_allclose(model.predict(ROWS), expected, atol=1e-4)
