"""The weights that the reweighted estimators select, and their summaries."""

import tracemalloc

import numpy as np
import pytest
from scipy import optimize, sparse
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import ShuffleSplit, TimeSeriesSplit
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeRegressor

import discjax as dj
from discjax.estimators import OverlapWarning, ReweightedClassifier, ReweightedRegressor
from discjax.estimators.pseudo_labels import correct_optimism
from tests.checks import record_lowerings
from tests.estimators.shifted import (
    SINGLE_CANDIDATE_OPTIONS,
    X_TARGET,
    X_TEST,
    Y_TEST,
    X,
    Y,
    compute_effective_size,
    compute_error,
    compute_labels,
)

pytestmark = pytest.mark.filterwarnings("error")

UNWEIGHTED_ERROR = compute_error(Ridge().fit(X, Y))


def fit_regressor(estimator=None, x=X, y=Y, target=X_TARGET, *, fit_params=None, **options):
    model = ReweightedRegressor(estimator, **SINGLE_CANDIDATE_OPTIONS | options)
    return model.fit(x, y, X_target=target, **fit_params or {})


@pytest.fixture(scope="module")
def default_model():
    return ReweightedRegressor(Ridge()).fit(X, Y, X_target=X_TARGET)


def test_default_error_is_near_that_of_model_fitted_to_target(default_model):
    oracle_error = compute_error(Ridge().fit(X_TEST, Y_TEST))
    assert compute_error(default_model) - oracle_error < 0.1 * (UNWEIGHTED_ERROR - oracle_error)


def test_model_is_one_fit_with_weights_of_mean_one(default_model):
    assert default_model.weights_.mean() == pytest.approx(1)
    assert default_model.weights_.min() >= 0
    expected = Ridge().fit(X, Y, sample_weight=default_model.weights_)
    np.testing.assert_allclose(default_model.predict(X_TEST), expected.predict(X_TEST), atol=1e-9)


def test_summary_matches_independent_computation(default_model):
    summary, chosen = default_model.summary_, default_model.summary_.chosen
    assert chosen.gain == pytest.approx(
        1 - compute_error(default_model) / UNWEIGHTED_ERROR, abs=0.1
    )
    assert 0 < chosen.standard_error < 0.1
    assert chosen.effective_size == pytest.approx(compute_effective_size(default_model.weights_))
    assert chosen.discrepancy_after < chosen.discrepancy_before
    assert next(iter(summary.shifted_columns)) == "x0"
    shift = (X_TARGET[:, 0].mean() - X[:, 0].mean()) / np.r_[X, X_TARGET][:, 0].std()
    assert summary.shifted_columns["x0"] == pytest.approx(shift)
    for candidate in summary.candidates[1:]:
        assert candidate.effective_size > 0.999 * candidate.min_effective_fraction * len(X)
        assert candidate.name in str(summary)
    assert f"* {chosen.name}" in str(summary)


def test_well_specified_learner_keeps_nearly_uniform_weights():
    y = X @ [1, -2, 0.5] + np.random.default_rng(1).normal(size=len(X))
    model = ReweightedRegressor().fit(X, y, X_target=X_TARGET)
    assert compute_effective_size(model.weights_) > 0.8 * len(X)
    # Each of the four paths of five fractions starts, and stops early.
    assert 5 <= len(model.summary_.candidates) <= 11


def test_optimism_correction_applies_only_to_few_target_rows():
    assert correct_optimism(0.19, design_effect=1, target_row_count=10) == pytest.approx(0.19)
    assert correct_optimism(0.19, 5, target_row_count=4000) == pytest.approx(0.19, abs=1e-3)
    assert correct_optimism(0.19, design_effect=5, target_row_count=10) < 0


def test_no_shift_keeps_uniform_weights():
    model = fit_regressor(target=np.random.default_rng(1).normal(size=(150, 3)))
    np.testing.assert_allclose(model.weights_, 1)
    assert "no shift" in model.summary_.reason


def test_distant_target_keeps_uniform_weights_and_warns():
    with pytest.warns(OverlapWarning, match="barely overlap.*x0") as warning_records:
        model = fit_regressor(target=X_TARGET + np.array([8, 0, 0]))
    assert warning_records[0].filename == __file__
    np.testing.assert_allclose(model.weights_, 1)
    assert model.summary_.overlap < 0.05
    assert "barely overlap" in str(model.summary_)


def test_timestamp_column_does_not_disable_adaptation():
    times = 1.7e9 + np.arange(len(X) + len(X_TARGET))
    model = fit_regressor(x=np.c_[X, times[: len(X)]], target=np.c_[X_TARGET, times[len(X) :]])
    assert model.summary_.ignored_columns == ("x3",)
    assert compute_error(Ridge().fit(X, Y, sample_weight=model.weights_)) < 0.3 * UNWEIGHTED_ERROR


def test_only_named_columns_are_matched():
    target = X_TARGET + np.array([0, 1, 0])
    weights = fit_regressor(target=target, columns=[0]).weights_
    mean = np.average(X, axis=0, weights=weights)
    assert mean[0] == pytest.approx(target[:, 0].mean(), abs=0.15)
    assert abs(mean[1]) < 0.3


def test_means_are_matched_when_second_moments_are_equal():
    rng = np.random.default_rng(0)
    x = np.repeat([-2.0, 2.0], 100)[:, None] + 0.3 * rng.normal(size=(200, 1))
    target = 2 + 0.3 * rng.normal(size=(100, 1))
    model = fit_regressor(None, x, np.abs(x[:, 0]), target, kernel="linear")
    assert model.weights_[:100].sum() < 0.01 * model.weights_.sum()


def test_fixed_options_attain_linear_program_optimum():
    # In one dimension the minimum discrepancy is |target's second moment - sum z x^2|.
    x, target = X[:, :1], 4 + X_TARGET[:, :1]
    options = {"kernel": "linear", "scaling": None, "match_means": False, "rank": None}
    model = fit_regressor(
        None, x, Y, target, **options, min_effective_fraction=None, max_weight_ratio=5
    )
    max_moment = -optimize.linprog(
        -(x[:, 0] ** 2), A_eq=np.ones((1, 200)), b_eq=1, bounds=(0, 5 / 200)
    ).fun
    discrepancy = np.mean(target**2) - np.average(x[:, 0] ** 2, weights=model.weights_)
    assert discrepancy == pytest.approx(np.mean(target**2) - max_moment, rel=2e-3)
    assert model.summary_.chosen.discrepancy_after == pytest.approx(discrepancy)
    assert model.weights_.max() < 5.001
    assert len(model.summary_.candidates) == 1


def test_kernel_object_is_used_as_given():
    kernel = dj.kernels.Polynomial(degree=2)
    model = fit_regressor(kernel=kernel, scaling=None)
    # The eigenvalues of M(z) are those of the Gram matrix times the signed weights.
    pooled, signed_weights = (
        np.r_[X, X_TARGET],
        np.r_[-model.weights_ / len(X), np.full(150, 1 / 150)],
    )
    expected = np.abs(np.linalg.eigvals((1 + pooled @ pooled.T) ** 2 * signed_weights)).max()
    assert model.summary_.chosen.discrepancy_after == pytest.approx(expected, rel=1e-2)
    assert compute_error(model) < 0.5 * UNWEIGHTED_ERROR


def test_weights_are_invariant_to_column_units_and_offsets():
    def change_units(x):
        return x * [1e4, 1e-4, 1] + [0, 0, 2020]

    tree = DecisionTreeRegressor(max_depth=1)
    converted = fit_regressor(tree, change_units(X), Y, change_units(X_TARGET))
    assert compute_effective_size(converted.weights_) < 100
    np.testing.assert_allclose(converted.weights_, fit_regressor(tree).weights_, atol=1e-2)


def test_column_with_outlier_is_matched():
    x = X.copy()
    x[0, 0] = -9999
    assert compute_error(fit_regressor(x=x)) < 0.5 * UNWEIGHTED_ERROR


def test_wide_duplicated_and_constant_columns():
    mixing = np.c_[np.random.default_rng(0).normal(size=(3, 600)), np.zeros((3, 2))]
    x, y = np.r_[X, X] @ mixing, np.r_[Y, Y]
    model = fit_regressor(None, x, y, X_TARGET @ mixing)
    assert compute_error(model, X_TEST @ mixing) < 0.5 * UNWEIGHTED_ERROR


def test_sparse_input_stays_sparse():
    def append_empty_columns(x):  # 2.8 GB if it were dense
        return sparse.hstack([sparse.csr_array(x), sparse.csr_array((len(x), 10**6))]).tocsr()

    tree = DecisionTreeRegressor(max_depth=1)
    model = fit_regressor(tree, append_empty_columns(X), Y, append_empty_columns(X_TARGET))
    assert compute_error(Ridge().fit(X, Y, sample_weight=model.weights_)) < 0.5 * UNWEIGHTED_ERROR


def test_memory_is_linear_in_the_rows():
    x, target = np.tile(X, (100, 1)), np.tile(X_TARGET, (100, 1))
    tracemalloc.start()
    model = fit_regressor(None, x, np.tile(Y, 100), target)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150e6  # A Gram matrix of the source would take 3.2 GB.
    assert compute_error(model) < 0.3 * UNWEIGHTED_ERROR


@pytest.mark.parametrize("learner", [KernelRidge(), SVR(kernel="linear")], ids=repr)
def test_weights_lower_error_of_kernel_machines(learner):
    assert compute_error(fit_regressor(learner)) < 0.7 * compute_error(clone(learner).fit(X, Y))


def test_several_outputs():
    model = fit_regressor(y=np.c_[Y, 1e6 * X[:, 2]])
    assert np.mean((model.predict(X_TEST)[:, 0] - Y_TEST) ** 2) < 0.3 * UNWEIGHTED_ERROR


def test_sample_weight_is_respected_and_not_changed():
    sample_weight = np.random.default_rng(0).uniform(2, 6, len(X)) * (np.arange(len(X)) >= 20)
    corrupted_y, original = np.where(sample_weight > 0, Y, 50), sample_weight.copy()
    model = fit_regressor(y=corrupted_y, fit_params={"sample_weight": sample_weight})
    np.testing.assert_array_equal(sample_weight, original)
    assert not model.weights_[:20].any()
    assert compute_error(model) < 0.3 * UNWEIGHTED_ERROR
    expected = Ridge().fit(X, corrupted_y, sample_weight=model.weights_ * sample_weight.mean())
    np.testing.assert_allclose(model.predict(X_TEST), expected.predict(X_TEST), atol=1e-9)


@pytest.mark.parametrize("learner", [LogisticRegression(), SVC(kernel="linear")], ids=repr)
def test_weights_raise_classifier_accuracy(learner):
    y, y_test = (np.where(values > 1, "far", "near") for values in (Y, Y_TEST))
    model = ReweightedClassifier(learner, **SINGLE_CANDIDATE_OPTIONS).fit(X, y, X_target=X_TARGET)
    assert model.score(X_TEST, y_test) > clone(learner).fit(X, y).score(X_TEST, y_test) + 0.1
    assert hasattr(model, "predict_proba") == hasattr(learner, "predict_proba")


def test_rare_class_far_from_the_target_is_kept():
    y, rare_index = (Y > 1).astype(int), X[:, 0].argmin()
    y[rare_index] = 2
    model = ReweightedClassifier(SVC(kernel="linear"), **SINGLE_CANDIDATE_OPTIONS).fit(
        X, y, X_target=X_TARGET
    )
    assert 0.01 < model.weights_[rare_index] < 0.1
    assert model.decision_function(X_TEST).shape == (len(X_TEST), 3)


def test_rare_class_has_enough_rows_for_learner_cross_validation():
    y = (Y > 1).astype(int)
    y[:3] = 2
    learner = CalibratedClassifierCV(LogisticRegression(), cv=3)
    model = ReweightedClassifier(learner, **SINGLE_CANDIDATE_OPTIONS).fit(X, y, X_target=X_TARGET)
    assert len(model.summary_.candidates) == 2
    assert model.predict_proba(X_TEST).shape == (len(X_TEST), 3)


def test_few_target_labels_give_lower_error_than_pooling():
    y_target = np.where(np.arange(len(X_TARGET)) < 10, compute_labels(X_TARGET) + 2, np.nan)
    model = fit_regressor(fit_params={"y_target": y_target})
    pooled = Ridge().fit(np.r_[X, X_TARGET[:10]], np.r_[Y, y_target[:10]])
    assert model.target_share_ > 0.5
    assert compute_error(model, y=Y_TEST + 2) < 0.2 * compute_error(pooled, y=Y_TEST + 2)


def test_fixed_target_share_sets_weight_of_labeled_rows():
    y_target = [None] * 145 + list(compute_labels(X_TARGET[145:]))
    model = fit_regressor(fit_params={"y_target": y_target}, target_share=0.25)
    weights = np.r_[0.75 * 205 / 200 * model.weights_, np.full(5, 0.25 * 205 / 5)]
    expected = Ridge().fit(
        np.r_[X, X_TARGET[145:]], np.r_[Y, y_target[145:]], sample_weight=weights
    )
    np.testing.assert_allclose(model.predict(X_TEST), expected.predict(X_TEST), atol=1e-9)


@pytest.mark.parametrize(
    ("classes", "unknown"), [([0, 1, 2], np.nan), ([0, 1, 2], -1), (["a", "b", "other"], None)]
)
def test_target_labels_can_add_a_class(classes, unknown):
    y = np.array(classes)[(Y > 1).astype(int)]
    model = ReweightedClassifier(**SINGLE_CANDIDATE_OPTIONS).fit(
        X, y, X_target=X_TARGET, y_target=[classes[2]] * 3 + [unknown] * 147
    )
    assert model.classes_.tolist() == classes
    assert model.classes_.dtype.kind == y.dtype.kind


@pytest.mark.parametrize("cv", [TimeSeriesSplit(3), ShuffleSplit(1, random_state=0)], ids=repr)
def test_splitters_that_do_not_partition_the_rows(cv):
    assert compute_error(fit_regressor(cv=cv)) < 0.3 * UNWEIGHTED_ERROR


def test_rows_of_a_group_stay_in_one_fold():
    fitted_labels = []

    class RecordingRidge(Ridge):
        def fit(self, X, y, sample_weight=None):
            fitted_labels.append(y)
            return super().fit(X, y, sample_weight)

    groups = np.arange(len(X)) % 10
    fit_regressor(RecordingRidge(), fit_params={"groups": groups})
    folds = [np.bincount(groups[np.isin(Y, y)]) for y in fitted_labels if len(y) < len(Y)]
    assert len(folds) == 2
    assert set(np.concatenate(folds)) <= {0, 20}


def test_other_row_and_column_counts_do_not_recompile(default_model):
    with record_lowerings() as compilations:
        model = fit_regressor(None, X[:173, :2], Y[:173], X_TARGET[:91, :2], kernel="auto")
    assert len(model.summary_.candidates) == 3
    assert compilations == []


def test_duplicate_rows_do_not_count_toward_minimum_row_count():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(20, 50)), rng.normal(size=20)
    model = fit_regressor(None, np.tile(x, (10, 1)), np.tile(noise, 10), np.tile(x[:8], (10, 1)))
    np.testing.assert_allclose(model.weights_, 1)
    assert "at least" in model.summary_.reason


def test_too_few_target_rows_keep_uniform_weights():
    model = fit_regressor(target=X_TARGET[:2])
    np.testing.assert_allclose(model.weights_, 1)
    assert "at least" in str(model.summary_)
