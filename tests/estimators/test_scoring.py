"""Candidates are ranked by the learner's own loss and class weights, or by ``scoring``."""

from functools import partial

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import loguniform
from sklearn import metrics
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import (
    GradientBoostingRegressor,
    HistGradientBoostingRegressor,
    StackingRegressor,
    VotingRegressor,
)
from sklearn.linear_model import (
    GammaRegressor,
    LogisticRegression,
    PoissonRegressor,
    QuantileRegressor,
    Ridge,
    RidgeClassifier,
    TweedieRegressor,
)
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from discjax.estimators import (
    MultiSourceClassifier,
    MultiSourceRegressor,
    ReweightedClassifier,
    ReweightedRegressor,
)
from discjax.estimators.scoring import find_class_weights, find_loss
from tests.estimators.shifted import SINGLE_CANDIDATE_OPTIONS, X_TARGET, X_TEST, Y_TEST, X, Y

pytestmark = pytest.mark.filterwarnings("error")

QUANTILE_REGRESSOR = QuantileRegressor(quantile=0.9, alpha=0)
LOG_RIDGE = TransformedTargetRegressor(Ridge(), func=np.log, inverse_func=np.exp)
PINBALL_LOSS = partial(metrics.mean_pinball_loss, alpha=0.9)
DOMAINS = X[:, 0] > 0


def compute_log_error(y, predictions):
    return np.mean(np.log(y / predictions) ** 2)


@pytest.mark.parametrize(
    ("learner", "metric", "factor"),
    [
        (make_pipeline(GridSearchCV(QUANTILE_REGRESSOR, {})), PINBALL_LOSS, 1),
        (GradientBoostingRegressor(loss="quantile", alpha=0.9), PINBALL_LOSS, 1),
        (HistGradientBoostingRegressor(loss="quantile", quantile=0.9), PINBALL_LOSS, 1),
        (StackingRegressor([("a", Ridge())], QUANTILE_REGRESSOR), PINBALL_LOSS, 1),
        (DecisionTreeRegressor(criterion="absolute_error"), metrics.mean_absolute_error, 1),
        (
            GridSearchCV(
                HistGradientBoostingRegressor(), {"loss": ["quantile"], "quantile": [0.9]}
            ),
            PINBALL_LOSS,
            1,
        ),
        (GridSearchCV(QuantileRegressor(), {"quantile": [0.95, 0.8, 0.9]}), PINBALL_LOSS, 1),
        (
            RandomizedSearchCV(
                make_pipeline(Ridge()),
                [{"ridge": [QUANTILE_REGRESSOR], "ridge__alpha": loguniform(1, 10)}],
            ),
            PINBALL_LOSS,
            1,
        ),
        (
            GridSearchCV(DecisionTreeRegressor(), {"criterion": ["poisson", "absolute_error"]}),
            metrics.mean_squared_error,
            1,
        ),
        (PoissonRegressor(), metrics.mean_poisson_deviance, 2),
        (GammaRegressor(), metrics.mean_gamma_deviance, 2),
        (TweedieRegressor(power=1.5), partial(metrics.mean_tweedie_deviance, power=1.5), 2),
        (LOG_RIDGE, compute_log_error, 1),
        (VotingRegressor([("a", Ridge()), ("b", GammaRegressor())]), metrics.mean_squared_error, 1),
    ],
)
def test_own_loss_equals_scikit_learn_metric(learner, metric, factor):
    y, predictions = np.exp(X[:, :2].T)
    loss = find_loss([learner], y)
    actual = factor * loss(loss.transform(predictions), loss.transform(y)).mean()
    assert actual == pytest.approx(metric(y, predictions))


def test_class_weights_are_found_below_wrappers_but_not_below_calibration():
    find_weights = partial(
        find_class_weights, classes=[np.array([3, 7])], counts=np.array([8.0, 2.0])
    )
    balanced = LogisticRegression(class_weight="balanced")
    assert find_weights([GridSearchCV(make_pipeline(balanced), {})]).tolist() == [1, 4]
    assert find_weights([RidgeClassifier(class_weight={7: 5})]).tolist() == [1, 5]
    assert find_weights([CalibratedClassifierCV(balanced)]) is None
    grid = {"class_weight": ["balanced"], "C": np.logspace(-1, 1, 3)}
    assert find_weights([GridSearchCV(LogisticRegression(), grid)]).tolist() == [1, 4]
    assert find_weights([GridSearchCV(balanced, {"class_weight": [None]})]) is None
    assert balanced.class_weight == "balanced"


@pytest.mark.parametrize(
    ("learner", "scoring", "draw_labels", "metric"),
    [
        (QUANTILE_REGRESSOR, None, lambda rng, x: rng.normal(x**2, 0.5), PINBALL_LOSS),
        (QUANTILE_REGRESSOR, None, lambda rng, x: rng.normal(x, 1), PINBALL_LOSS),
        (QUANTILE_REGRESSOR, None, lambda rng, x: rng.normal(0, 0.1 + x**2), PINBALL_LOSS),
        (
            PoissonRegressor(alpha=0),
            None,
            lambda rng, x: rng.poisson(1 + x**2),
            metrics.mean_poisson_deviance,
        ),
        (LOG_RIDGE, None, lambda rng, x: rng.lognormal(x**2, 0.5), compute_log_error),
        (
            Ridge(),
            "neg_mean_absolute_error",
            lambda rng, x: rng.normal(x**2, 0.5),
            metrics.mean_absolute_error,
        ),
    ],
    ids=["quantile", "well specified", "heteroscedastic", "poisson", "logarithm", "scorer"],
)
def test_regressor_gain_refers_to_its_criterion(learner, scoring, draw_labels, metric):
    rng = np.random.default_rng(0)
    test = np.tile(X_TEST, (10, 1))
    y, y_test = draw_labels(rng, X[:, 0]), draw_labels(rng, test[:, 0])
    model = ReweightedRegressor(learner, scoring=scoring, **SINGLE_CANDIDATE_OPTIONS).fit(
        X, y, X_target=X_TARGET
    )
    unweighted = clone(learner).fit(X, y)
    expected = 1 - metric(y_test, model.predict(test)) / metric(y_test, unweighted.predict(test))
    assert expected > -0.01
    chosen = model.summary_.chosen
    assert chosen.gain == pytest.approx(expected, abs=3 * chosen.standard_error + 0.01)
    assert chosen.standard_error < 0.15


def test_balanced_classifier_keeps_its_recall():
    rng = np.random.default_rng(0)
    y, y_test = (rng.random(len(x)) < expit(1.5 * x[:, 0] + x[:, 1] - 2.5) for x in (X, X_TEST))
    learner = LogisticRegression(class_weight="balanced")
    model = ReweightedClassifier(learner, **SINGLE_CANDIDATE_OPTIONS).fit(X, y, X_target=X_TARGET)
    expected = metrics.recall_score(y_test, clone(learner).fit(X, y).predict(X_TEST))
    assert metrics.recall_score(y_test, model.predict(X_TEST)) > expected - 0.02
    assert "class-weighted Brier score" in str(model.summary_)


@pytest.mark.parametrize(
    ("learner", "scoring"),
    [
        (LogisticRegression(class_weight="balanced"), "balanced_accuracy"),
        (RidgeClassifier(), "roc_auc"),
        (LogisticRegression(), lambda model, X, y: np.mean(model.predict(X) == y)),
    ],
    ids=["class weights", "decision function", "function"],
)
def test_classifier_gain_refers_to_scoring(learner, scoring):
    y, y_test = Y > 1, Y_TEST > 1
    model = ReweightedClassifier(learner, scoring=scoring, **SINGLE_CANDIDATE_OPTIONS).fit(
        X, y, X_target=X_TARGET
    )
    scorer = metrics.get_scorer(scoring)
    actual, unweighted = (
        scorer(each, X_TEST, y_test) for each in (model, clone(learner).fit(X, y))
    )
    assert actual >= unweighted
    assert model.summary_.chosen.gain == pytest.approx(
        (actual - unweighted) / (1 - unweighted), abs=0.25
    )


def test_scorer_that_prefers_worse_models_changes_the_choice():
    scoring = metrics.make_scorer(metrics.mean_squared_error)
    model = ReweightedRegressor(scoring=scoring, **SINGLE_CANDIDATE_OPTIONS).fit(
        X, Y, X_target=X_TARGET
    )
    np.testing.assert_allclose(model.weights_, 1)


def test_several_outputs_with_own_loss_and_scorer():
    y = np.c_[Y, X[:, 2]]
    tree = DecisionTreeRegressor(criterion="absolute_error", max_depth=2, random_state=0)
    classifier = DecisionTreeClassifier(max_depth=1, class_weight="balanced", random_state=0)
    for model, labels in [
        (ReweightedRegressor(tree, **SINGLE_CANDIDATE_OPTIONS), y),
        (ReweightedRegressor(scoring="r2", **SINGLE_CANDIDATE_OPTIONS), y),
        (
            ReweightedClassifier(classifier, scoring="f1_macro", **SINGLE_CANDIDATE_OPTIONS),
            (y > 1).astype(int),
        ),
    ]:
        assert np.isfinite(model.fit(X, labels, X_target=X_TARGET).summary_.candidates[1].gain)


def test_multi_source_temperature_minimizes_pinball_loss():
    # Both domains have the mean 0, so the squared error prefers the lower 0.9 quantile everywhere.
    y = np.random.default_rng(0).normal(0, np.where(DOMAINS, 5, 0.1))
    learner = DummyRegressor(strategy="quantile", quantile=0.9)
    model = MultiSourceRegressor(learner, mixture="uniform").fit(X, y, domains=DOMAINS)
    assert np.mean(y[DOMAINS] <= model.predict(X[DOMAINS])) > 0.85
    assert "pinball loss" in model.summary_
    scoring = metrics.make_scorer(PINBALL_LOSS, greater_is_better=False)
    scored = clone(model).set_params(scoring=scoring).fit(X, y, domains=DOMAINS)
    assert scored.temperature_ == model.temperature_
    assert scored.rule_.chosen.gain == pytest.approx(model.rule_.chosen.gain, abs=0.005)
    squared = clone(model).set_params(scoring="neg_mean_squared_error").fit(X, y, domains=DOMAINS)
    assert squared.temperature_ > model.temperature_


def test_multi_source_errors_use_class_weights():
    y, split = Y > 1, (np.arange(100), np.arange(100, 200))
    learner = LogisticRegression(class_weight={True: 5})
    model = MultiSourceClassifier(learner, mixture="uniform", cv=[split], scoring="neg_log_loss")
    model.fit(X, y, domains=DOMAINS)
    train, test = (rows[DOMAINS[rows]] for rows in split)
    probabilities = clone(learner).fit(X[train], y[train]).predict_proba(X[test])[:, 1]
    weights = np.where(y, 5, 1) / np.where(y, 5, 1).mean()
    expected = np.mean(2 * weights[test] * (probabilities - y[test]) ** 2)
    assert model.rule_.scores.own_model[1] == pytest.approx(expected)


@pytest.mark.parametrize(
    "scoring", ["mse", ["r2"], metrics.r2_score], ids=["name", "list", "metric"]
)
def test_invalid_scoring_raises(scoring):
    with pytest.raises(ValueError, match=r"^scoring"):
        ReweightedRegressor(scoring=scoring).fit(X, Y, X_target=X_TARGET)
    with pytest.raises(ValueError, match=r"^scoring"):
        MultiSourceRegressor(Ridge(), scoring=scoring).fit(X, Y, domains=DOMAINS)
