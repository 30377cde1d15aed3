"""``sample_weight`` and ``groups`` reach nested learners, with and without metadata routing."""

import numpy as np
import pytest
from sklearn import config_context, get_config
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import (
    AdaBoostClassifier,
    AdaBoostRegressor,
    BaggingRegressor,
    StackingRegressor,
    VotingRegressor,
)
from sklearn.linear_model import LassoLarsCV, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_validate
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from discjax.estimators import MultiSourceRegressor, ReweightedClassifier, ReweightedRegressor
from discjax.estimators.fitting import fit_clone, require_sample_weight
from tests.estimators.shifted import SINGLE_CANDIDATE_OPTIONS, X_TARGET, X_TEST, X, Y

pytestmark = pytest.mark.filterwarnings("error")

WEIGHTS, GROUPS, DOMAINS = np.exp(X[:, 0]), np.arange(len(X)) % 8, X[:, 1] > 0
SCALER = StandardScaler().fit(X)


@pytest.fixture(params=[False, True], ids=["without routing", "with routing"])
def routing(request):
    with config_context(enable_metadata_routing=request.param):
        settings = get_config()
        yield request.param
        assert get_config() == settings


class ThirdPartyMean(RegressorMixin, BaseEstimator):
    """Unlike scikit-learn's estimators, it does not request the weights automatically."""

    def fit(self, X, y, sample_weight=None):
        self.mean_ = np.average(y, weights=sample_weight)
        return self

    def predict(self, X):
        return np.full(len(X), self.mean_)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda learner: learner,
        lambda learner: GridSearchCV(learner, {}, cv=2),
        lambda learner: VotingRegressor([("only", learner)]),
        lambda learner: TransformedTargetRegressor(GridSearchCV(learner, {}, cv=2)),
    ],
    ids=["pipeline", "search", "voting", "transformed target"],
)
def test_weights_reach_nested_pipeline(wrap, routing):
    learner = wrap(make_pipeline(StandardScaler(), ThirdPartyMean()))
    require_sample_weight(learner)
    actual = fit_clone(learner, X, Y, WEIGHTS).predict(X[:1])
    assert actual == pytest.approx(np.average(Y, weights=WEIGHTS))


def test_weights_reach_stacked_and_one_vs_rest_learners(routing):
    pipeline = make_pipeline(StandardScaler(), ThirdPartyMean())
    stack = fit_clone(StackingRegressor([("only", pipeline)], pipeline), X, Y, WEIGHTS)
    for fitted in (stack.estimators_[0], stack.final_estimator_):
        assert fitted[-1].mean_ == pytest.approx(np.average(Y, weights=WEIGHTS))
    model = fit_clone(OneVsRestClassifier(LogisticRegression()), X, Y > 1, WEIGHTS)
    expected = LogisticRegression().fit(X, Y > 1, WEIGHTS)
    np.testing.assert_allclose(model.estimators_[0].coef_, expected.coef_)


def test_weights_reach_calibrated_pipeline():
    learner = CalibratedClassifierCV(
        make_pipeline(StandardScaler(), LogisticRegression()), cv=2, ensemble=False
    )
    model = ReweightedClassifier(learner, **SINGLE_CANDIDATE_OPTIONS).fit(
        X, Y > 1, X_target=X_TARGET
    )
    expected = LogisticRegression().fit(SCALER.transform(X), Y > 1, model.weights_)
    assert model.weights_.std() > 0.5
    actual = model.estimator_.calibrated_classifiers_[0].estimator[-1]
    np.testing.assert_allclose(actual.coef_, expected.coef_, atol=1e-6)


def test_scoring_function_of_search_receives_weights(routing):
    def sum_weights(estimator, X, y, sample_weight=None):
        return sample_weight.sum()

    search = fit_clone(GridSearchCV(Ridge(), {}, scoring=sum_weights, cv=2), X, Y, WEIGHTS)
    assert search.best_score_ == pytest.approx(WEIGHTS.sum() / 2)


@pytest.mark.parametrize(
    "learner",
    [
        AdaBoostRegressor(n_estimators=2, random_state=0),
        GridSearchCV(AdaBoostRegressor(n_estimators=2, random_state=0), {}, cv=2),
        BaggingRegressor(KNeighborsRegressor(), n_estimators=2, random_state=0),
    ],
    ids=["no routing support", "search without routing support", "resampling"],
)
def test_learners_that_resample_by_weight(learner, routing):
    require_sample_weight(learner)
    actual = fit_clone(learner, X, Y, WEIGHTS).predict(X_TEST)
    with config_context(enable_metadata_routing=False):
        expected = learner.fit(X, Y, sample_weight=WEIGHTS).predict(X_TEST)
    np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize(
    "learner",
    [
        GridSearchCV(KNeighborsRegressor(), {}),
        GridSearchCV(Pipeline([("model", Ridge())]), {"model": [Ridge(), KNeighborsRegressor()]}),
        VotingRegressor([("a", Ridge()), ("b", make_pipeline(KNeighborsRegressor()))]),
        CalibratedClassifierCV(KNeighborsClassifier()),
        LassoLarsCV(),
    ],
    ids=["search", "parameter grid", "voting", "calibration", "variable keywords"],
)
def test_nested_learner_without_sample_weight_raises(learner, routing):
    with pytest.raises(TypeError, match=r"(KNeighbors\w+|LassoLarsCV)\.fit takes no sample_weight"):
        ReweightedRegressor(learner).fit(X, Y, X_target=X_TARGET)


def test_nested_pipeline_without_routing_support_raises():
    learner = CalibratedClassifierCV(make_pipeline(StandardScaler(), AdaBoostClassifier()))
    with pytest.raises(TypeError, match="needs metadata routing to pass sample_weight"):
        fit_clone(learner, X, Y > 1, WEIGHTS)


def test_explicit_requests_are_followed():
    with config_context(enable_metadata_routing=True):
        declined = Ridge().set_fit_request(sample_weight=False)
        with pytest.raises(ValueError, match="sample_weight=False"):
            ReweightedRegressor(declined).fit(X, Y, X_target=X_TARGET)
        aliased = Ridge().set_fit_request(sample_weight="fit_weight")
        vote = fit_clone(VotingRegressor([("a", declined), ("b", aliased)]), X, Y, WEIGHTS)
        assert aliased.get_metadata_routing().fit.requests["sample_weight"] == "fit_weight"
    for actual, weights in zip(vote.estimators_, (None, WEIGHTS), strict=True):
        np.testing.assert_allclose(actual.coef_, Ridge().fit(X, Y, weights).coef_)


def test_transformers_receive_caller_weights_only_under_routing(routing):
    learner = make_pipeline(StandardScaler(), Ridge())
    reweighted = ReweightedRegressor(learner, **SINGLE_CANDIDATE_OPTIONS)
    reweighted.fit(X, Y, X_target=X_TARGET[:2], sample_weight=WEIGHTS)
    multi_source = MultiSourceRegressor(learner).fit(
        X, Y, domains=[0] * len(X), sample_weight=WEIGHTS
    )
    expected = np.average(X, axis=0, weights=WEIGHTS if routing else None)
    for pipeline in (
        reweighted.estimator_,
        multi_source.estimators_[0],
        multi_source.view_.transformer,
    ):
        np.testing.assert_allclose(pipeline[0].mean_, expected)


def test_groups_reach_nested_splitter(routing):
    search = GridSearchCV(Ridge(), {}, cv=GroupKFold(2))
    y_target = np.where(np.arange(len(X_TARGET)) < 5, 1.0, np.nan)
    reweighted = ReweightedRegressor(search, target_share=0.1, **SINGLE_CANDIDATE_OPTIONS)
    reweighted.fit(X, Y, X_target=X_TARGET, y_target=y_target, groups=GROUPS)
    multi_source = MultiSourceRegressor(search, mixture="uniform", cv=2)
    multi_source.fit(X, Y, domains=DOMAINS, groups=GROUPS)
    assert reweighted.estimator_.n_splits_ == multi_source.estimators_[0].n_splits_ == 2


@pytest.mark.parametrize(
    ("model", "arguments"),
    [
        (
            ReweightedRegressor(Ridge(), **SINGLE_CANDIDATE_OPTIONS | {"cv": KFold(2)}),
            {"X_target": X_TARGET},
        ),
        (MultiSourceRegressor(Ridge(), mixture="uniform", cv=KFold(2)), {"domains": DOMAINS}),
    ],
    ids=["reweighted", "multi-source"],
)
def test_sample_weight_and_groups_need_no_request(model, arguments):
    parameters = arguments | {"sample_weight": WEIGHTS, "groups": GROUPS}
    with config_context(enable_metadata_routing=True):
        results = cross_validate(
            model, X, Y, cv=GroupKFold(2), params=parameters, return_estimator=True
        )
    test = next(GroupKFold(2).split(X, Y, GROUPS))[1]
    expected = results["estimator"][0].score(X[test], Y[test], WEIGHTS[test])
    assert results["test_score"][0] == pytest.approx(expected)
