"""The multi-source estimators with scikit-learn's checks and utilities."""

import pickle
from contextlib import suppress

import numpy as np
import pytest
from sklearn import config_context
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold, cross_validate
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from discjax.estimators import MultiSourceClassifier, MultiSourceRegressor
from discjax.estimators.inputs import to_dense, to_table, validate_sample_weight
from tests.estimators.test_multi_source import DOMAINS, X_TARGET, X, Y, compute_error, fit_regressor

pytestmark = pytest.mark.slow

FOLDS = KFold(2, shuffle=True, random_state=0)
MIN_DOMAIN_ROW_COUNT = 2  # one row for each fold


class TwoDomainsMixin:
    """Assigns the rows to two domains, since the checks pass none."""

    def fit(self, X, y, sample_weight=None):
        table = to_table(X)
        keep_mask = np.ones(table.shape[:1], bool)
        with suppress(ValueError):  # The estimator must raise for this sample_weight.
            keep_mask = validate_sample_weight(sample_weight, keep_mask.size) > 0
        super().fit(X, y, domains=assign_domains(table, keep_mask), sample_weight=sample_weight)
        if keep_mask.sum() >= 2 * MIN_DOMAIN_ROW_COUNT:
            assert len(self.estimators_) == 2
            assert self.rule_.candidates
        return self


def assign_domains(table, keep_mask):
    """Use two domains, unless `keep_mask` has too few rows for them."""
    # Prefer a function of the row, so that repeating or removing one row does not affect another.
    with suppress(IndexError, TypeError, ValueError):  # The estimator must raise for this table.
        first_column = np.nan_to_num(to_dense(table)[:, 0].real.astype(float), posinf=0)
        domains = first_column * 1e3 % 1 < 0.5
        if np.bincount(domains[keep_mask], minlength=2).min() > MIN_DOMAIN_ROW_COUNT:
            return domains
    return (np.cumsum(keep_mask) % 2 == 0) & (keep_mask.sum() >= 2 * MIN_DOMAIN_ROW_COUNT)


class CheckedRegressor(TwoDomainsMixin, MultiSourceRegressor):
    pass


class CheckedClassifier(TwoDomainsMixin, MultiSourceClassifier):
    pass


@parametrize_with_checks(
    [CheckedRegressor(Ridge(tol=1e-14), cv=2), CheckedClassifier(LogisticRegression(), cv=2)]
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_refitting_and_pickling():
    model = fit_regressor(fit_params={"X_target": X_TARGET}).set_params(estimator__alpha=1e9)
    assert compute_error(model) < 0.1
    model.fit(X, Y, domains=DOMAINS)
    assert compute_error(model) > 0.5
    restored = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(restored.predict(X), model.predict(X))
    assert restored.summary_ == model.summary_


@pytest.mark.parametrize("routing", [False, True])
def test_grid_search_over_nested_parameters(routing):
    search = GridSearchCV(MultiSourceRegressor(Ridge()), {"estimator__alpha": [1e9, 1]}, cv=FOLDS)
    with config_context(enable_metadata_routing=routing):
        search.fit(X, Y, domains=DOMAINS, X_target=X_TARGET)
    assert search.best_params_ == {"estimator__alpha": 1}
    assert search.best_estimator_.rule_.target.row_count == 500


@pytest.mark.parametrize(("target", "row_count"), [(X_TARGET[100:], 200), ((X_TARGET[100:],), 400)])
def test_a_target_as_long_as_x_is_sliced_unless_it_is_in_a_tuple(target, row_count):
    results = cross_validate(
        MultiSourceRegressor(Ridge()),
        X,
        Y,
        cv=FOLDS,
        params={"domains": DOMAINS, "X_target": target},
        return_estimator=True,
    )
    assert [model.rule_.target.row_count for model in results["estimator"]] == [row_count] * 2
    assert results["test_score"].min() > 0.9


def test_a_pipeline_transforms_the_target_too():
    steps = [("scale", StandardScaler()), ("model", MultiSourceRegressor(Ridge(), mixture="renyi"))]
    with config_context(enable_metadata_routing=True):
        pipeline = Pipeline(steps, transform_input=["X_target"])
        pipeline.fit(X + 100, Y, domains=DOMAINS, X_target=X_TARGET + 100)
    np.testing.assert_allclose(pipeline[-1].mixture_weights_, [0.8, 0.2], atol=0.05)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_frames_with_text_and_reordered_columns(library):
    def make_frame(x):
        sign = np.where(x[:, 1] > 0, "plus", "minus").tolist()
        return pytest.importorskip(library).DataFrame({"position": x[:, 0], "sign": sign})

    encoder = make_column_transformer((OneHotEncoder(), ["sign"]), remainder="passthrough")
    source, target = make_frame(X), make_frame(X_TARGET)
    fit_params = {"X_target": target[["sign", "position"]]}
    model = fit_regressor(
        make_pipeline(encoder, Ridge()), source, mixture="renyi", cv=2, fit_params=fit_params
    )
    np.testing.assert_allclose(model.mixture_weights_, [0.8, 0.2], atol=0.05)
    assert compute_error(model, target) < 0.1
    assert model.feature_names_in_.tolist() == ["position", "sign"]
    assert "position" in model.summary_
    with pytest.raises(ValueError, match="same order"):
        model.predict(fit_params["X_target"])
    with pytest.raises(ValueError, match=r"lacks \['sign'\]"):
        model.fit(source, Y, domains=DOMAINS, X_target=target[["position"]])
