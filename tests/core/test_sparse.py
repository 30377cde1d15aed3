"""Sparse input gives what its dense form does, and stays sparse when it is large."""

import chex
import jax
import numpy as np
import pytest
from jax.experimental.sparse import BCOO
from scipy import sparse
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import laplacian_kernel, linear_kernel, rbf_kernel

import discjax as dj
from discjax.core import validation

pytestmark = pytest.mark.slow

HASHED_COLUMN_COUNT = 2**21


def make_word_counts(row_count, column_count, per_row, seed, used=None):
    """Word counts with repeated, unsorted entries and an empty first row."""
    rng = np.random.default_rng(seed)
    vocabulary = np.random.default_rng(0).choice(column_count, used or column_count, replace=False)
    words = vocabulary[
        (len(vocabulary) * rng.random(row_count * per_row) ** (2 + seed)).astype(int)
    ]
    row_indices = rng.integers(1, row_count, len(words))
    return sparse.coo_array(
        (np.ones(len(words), np.float32), (row_indices, words)), (row_count, column_count)
    )


def compute_discrepancy_from_gram(gram, weights):
    """The discrepancy from the Gram matrix of the source's rows and then the target's."""
    target_count = len(gram) - len(weights)
    signed = np.concatenate([-np.asarray(weights, float), np.full(target_count, 1 / target_count)])
    return np.abs(np.linalg.eigvals(gram * signed)).max()


def compute_witness_bound(source, target, witness):
    source, target = (np.asarray(x, float) for x in (source, target))
    matrix = (witness.vectors * witness.values[None, :]).astype(float) @ witness.vectors.T
    forms = [np.sum(x @ np.asarray(matrix) * x, axis=1) for x in (source, target)]
    return forms[1].mean() - forms[0].max()


@pytest.fixture
def disable_densifying(monkeypatch):
    monkeypatch.setattr(validation, "_MAX_DENSIFIED_ENTRY_COUNT", 0)


@pytest.mark.parametrize("convert", [sparse.csr_matrix, sparse.coo_array, BCOO.from_scipy_sparse])
@pytest.mark.parametrize("limit", [0, 2**24])
def test_sparse_equals_dense(convert, limit, monkeypatch):
    monkeypatch.setattr(validation, "_MAX_DENSIFIED_ENTRY_COUNT", limit)
    source, target = make_word_counts(30, 8, 3, 0), make_word_counts(30, 8, 3, 1)
    expected = np.linalg.norm((target.T @ target - source.T @ source).toarray(), 2) / 30
    assert float(dj.discrepancy(convert(source), convert(target))) == pytest.approx(
        expected, rel=1e-5
    )


def test_a_tall_table_is_read_in_blocks(disable_densifying):
    source, target = make_word_counts(50_000, 12, 3, 0), make_word_counts(300, 12, 4, 1)
    dense = source.toarray()
    np.testing.assert_allclose(dj.second_moment(source), dense.T @ dense / 50_000, rtol=1e-4)
    np.testing.assert_allclose(dj.quadratic_forms(source, np.eye(12)), np.sum(dense**2, axis=1))
    result = dj.minimize_discrepancy(source, target, min_effective_fraction=0.5)
    moment = (target.T @ target).toarray() / 300 - (dense.T * np.asarray(result.weights)) @ dense
    assert result.converged
    assert float(result.value) == pytest.approx(np.linalg.norm(moment, 2), rel=1e-4)


@pytest.mark.parametrize("use_gram", [False, True])
def test_hashed_columns_give_a_small_witness(use_gram, monkeypatch):
    source, target = (
        make_word_counts(24, HASHED_COLUMN_COUNT, 9, 0, used=400),
        make_word_counts(16, HASHED_COLUMN_COUNT, 9, 1, used=400),
    )
    if use_gram:  # as when the columns in use are many
        monkeypatch.setattr(validation, "_MAX_DENSIFIED_ENTRY_COUNT", 0)
    result = dj.minimize_discrepancy(source, target)
    gram = linear_kernel(sparse.vstack([source, target]).tocsr())
    assert result.converged
    assert result.kernel is None
    assert float(result.value) == pytest.approx(
        compute_discrepancy_from_gram(gram, result.weights), rel=1e-4
    )
    assert len(result.witness.vectors) <= 400
    features = dj.kernels.features(dj.kernels.Linear(), source, target)
    assert compute_witness_bound(*features, result.witness) == pytest.approx(
        float(result.lower_bound), rel=1e-3
    )


@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (dj.kernels.Gaussian(2.0), lambda x: rbf_kernel(x, gamma=1 / 8)),
        (dj.kernels.Laplacian(9.0), lambda x: laplacian_kernel(x, gamma=1 / 9)),
    ],
)
def test_kernels_read_hashed_columns(kernel, reference):
    source, target = (
        make_word_counts(24, HASHED_COLUMN_COUNT, 9, 0, used=400),
        make_word_counts(16, HASHED_COLUMN_COUNT, 9, 1, used=400),
    )
    pooled = sparse.vstack([source, target]).tocsr()
    gram = reference(pooled[:, np.unique(pooled.indices)].toarray())
    np.testing.assert_allclose(kernel.gram(pooled, source), gram[:, :24], atol=1e-5)
    features = np.vstack(dj.kernels.features(kernel, source, target, rank=40))
    np.testing.assert_allclose(features @ features.T, gram, atol=1e-4)


def test_padding_and_the_default_bandwidth_are_as_for_dense_rows(disable_densifying):
    source, target = make_word_counts(30, 8, 3, 0).tolil(), make_word_counts(30, 8, 3, 1)
    source[3, 2] = np.nan
    weights = np.arange(30.0) != 3
    values = [
        dj.discrepancy(x, target.toarray(), weights, kernel=dj.kernels.Gaussian())
        for x in (source, source.toarray())
    ]
    assert float(values[0]) == pytest.approx(float(values[1]), rel=1e-3)
    assert np.isnan(dj.discrepancy(source, target))


def test_bcoo_can_be_traced_and_differentiated():
    source, target = (
        make_word_counts(24, HASHED_COLUMN_COUNT, 9, 0, used=400),
        make_word_counts(16, HASHED_COLUMN_COUNT, 9, 1, used=400),
    )
    left, right = map(BCOO.from_scipy_sparse, (source, target))

    @jax.jit
    @jax.value_and_grad
    def compute_scaled_discrepancy(factor, left, right):
        return dj.discrepancy(left * factor, right * factor)

    gram = linear_kernel(sparse.vstack([source, target]).tocsr())
    expected = compute_discrepancy_from_gram(gram, np.full(24, 1 / 24))
    np.testing.assert_allclose(
        compute_scaled_discrepancy(1.0, left, right), [expected, 2 * expected], rtol=1e-3
    )


@pytest.mark.parametrize("column_count", [8, HASHED_COLUMN_COUNT])
def test_ridge_agrees_with_scikit_learn(column_count, disable_densifying):
    x, new = (
        make_word_counts(row_count, column_count, 5, 0, used=min(column_count, 400)).tocsr()
        for row_count in (30, 7)
    )
    y, weights = np.random.default_rng(0).random((2, 30)).astype(np.float32)
    used = np.unique(sparse.vstack([x, new]).indices)
    reference = Ridge(0.1 * weights.sum()).fit(x[:, used].toarray(), y, weights)
    model = dj.fit_kernel_ridge(x, y, weights, regularization=0.1)
    np.testing.assert_allclose(model.predict(new), reference.predict(new[:, used]), atol=1e-4)


def test_low_rank_ridge_reads_hashed_columns():
    x, new = (
        make_word_counts(row_count, HASHED_COLUMN_COUNT, 5, 0, used=400).tocsr()
        for row_count in (30, 7)
    )
    y = np.random.default_rng(0).random(30).astype(np.float32)
    options = {"regularization": 0.1, "rank": 30, "fit_intercept": False}
    model = dj.fit_kernel_ridge(x, y, kernel=dj.kernels.Gaussian(2.0), **options)
    reference = KernelRidge(alpha=3, kernel="rbf", gamma=1 / 8).fit(x, y)
    np.testing.assert_allclose(model.predict(new), reference.predict(new), atol=1e-4)


def test_the_callers_matrix_is_not_modified():
    parts = np.array([1, 2, 3], np.float32), np.array([5, 1, 5]), np.array([0, 3, 3])
    matrix = sparse.csr_array(tuple(part.copy() for part in parts), (2, HASHED_COLUMN_COUNT))
    assert float(dj.discrepancy(matrix, 0 * matrix)) == pytest.approx(10)
    chex.assert_trees_all_equal(parts, (matrix.data, matrix.indices, matrix.indptr))


def test_input_too_large_to_densify_raises():
    hashed = make_word_counts(1000, HASHED_COLUMN_COUNT, 1, 0)
    with pytest.raises(ValueError, match="function is sparse and would be made dense"):
        dj.discrepancy(hashed, hashed, kernel=lambda x, y: x @ y)
    with pytest.raises(ValueError, match="drop the empty or rare columns"):
        dj.second_moment(hashed)
    tall = make_word_counts(100_000, HASHED_COLUMN_COUNT, 4, 0)
    with pytest.raises(ValueError, match=r"kernel=dj.kernels.Linear\(\), rank="):
        dj.minimize_discrepancy(tall, tall)


def test_a_small_table_stays_sparse_beside_a_large_one():
    large, small = make_word_counts(600, 30_000, 9, 0), make_word_counts(300, 30_000, 9, 1)
    assert isinstance(*validation.validate_tables(target=small), np.ndarray)
    _, kept = validation.validate_tables(source=large, target=small)
    assert len(kept.values) < 2 * small.nnz


def test_hashed_text_can_be_a_constant_under_jit():
    source, target = (
        make_word_counts(24, HASHED_COLUMN_COUNT, 9, 0, used=400),
        make_word_counts(16, HASHED_COLUMN_COUNT, 9, 1, used=400),
    )
    value = jax.jit(lambda weights: dj.discrepancy(source, target, weights))(np.ones(24))
    gram = linear_kernel(sparse.vstack([source, target]).tocsr())
    assert float(value) == pytest.approx(
        compute_discrepancy_from_gram(gram, np.full(24, 1 / 24)), rel=1e-4
    )
