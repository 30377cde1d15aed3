"""What the multi-source estimators predict, and how they select their rule."""

import numpy as np
import pytest
from scipy import sparse, stats
from sklearn.base import BaseEstimator, clone
from sklearn.dummy import DummyRegressor
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, RidgeClassifier
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import ShuffleSplit
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KernelDensity, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import discjax as dj
from discjax.estimators import MultiSourceClassifier, MultiSourceRegressor
from tests.checks import record_lowerings

pytestmark = pytest.mark.filterwarnings("error")


def draw_samples(left_count, right_count, seed=0, offset=2.0):
    """Draw two Gaussian domains with the label |x0|, which is linear within each."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(left_count + right_count, 2))
    x[:, 0] += np.repeat([-offset, offset], [left_count, right_count])
    return x, np.abs(x[:, 0]), np.repeat(["left", "right"], [left_count, right_count])


X, Y, DOMAINS = draw_samples(200, 200)
X_TARGET, Y_TARGET, _ = draw_samples(400, 100, seed=1)


def fit_regressor(estimator=None, x=X, y=Y, *, fit_params=None, **options):
    model = MultiSourceRegressor(Ridge() if estimator is None else estimator, **options)
    return model.fit(x, y, **{"domains": DOMAINS} | (fit_params or {}))


def compute_error(model, x=X_TARGET, y=Y_TARGET):
    return np.mean((model.predict(x) - y) ** 2)


class UnitNormal(BaseEstimator):
    def __init__(self, offset=0.0, power=1.0):
        self.offset, self.power = offset, power

    def fit(self, X, y=None):
        self.mean_ = X.mean(axis=0)
        return self

    def score_samples(self, X):
        return self.offset + self.power * stats.norm.logpdf(X - self.mean_).sum(axis=1)


@pytest.mark.parametrize("fit_params", [{}, {"X_target": X_TARGET}], ids=["robust", "renyi"])
@pytest.mark.parametrize(
    "density",
    [
        None,
        GaussianNB(),
        GaussianMixture(),
        KernelDensity(kernel="tophat", bandwidth=2),
        UnitNormal(-1e4, 300),
    ],
    ids=["default", "classifier", "normal", "bounded support", "overconfident with offset"],
)
def test_each_model_dominates_in_its_own_domain(density, fit_params):
    assert compute_error(Ridge().fit(X, Y)) > 0.8
    assert compute_error(fit_regressor(density=density, fit_params=fit_params)) < 0.1


def test_uncalibrated_rule_equals_combine():
    model = fit_regressor(
        density=UnitNormal(), calibrate=False, temperature=1, mixture={"right": 1, "left": 3}
    )
    masks = [name == DOMAINS for name in ("left", "right")]
    predictions = np.column_stack(
        [Ridge().fit(X[rows], Y[rows]).predict(X_TARGET) for rows in masks]
    )
    log_densities = np.column_stack(
        [UnitNormal().fit(X[rows]).score_samples(X_TARGET) for rows in masks]
    )
    expected = dj.combine(predictions, log_densities, [3, 1])
    np.testing.assert_allclose(model.predict(X_TARGET), expected, atol=5e-6)
    np.testing.assert_allclose(
        np.sum(model.predict_shares(X_TARGET) * predictions, axis=1), expected, atol=5e-6
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"alpha": 2}, {"cv": ShuffleSplit(1, test_size=0.5, random_state=0), "alpha": 2}],
)
def test_renyi_mixture_recovers_target_mixture_despite_unequal_domain_sizes(options):
    x, y, domains = draw_samples(100, 400)
    model = fit_regressor(
        x=x, y=y, mixture="renyi", fit_params={"domains": domains, "X_target": X_TARGET}, **options
    )
    np.testing.assert_allclose(model.mixture_weights_, [0.8, 0.2], atol=0.06)
    assert "similar to that mixture" in " ".join(model.summary_.split())


def test_fitted_weights_are_kept_where_overlapping_domains_disagree():
    x, _, domains = draw_samples(200, 200, offset=0.5)
    target = draw_samples(400, 0, seed=1, offset=0.5)[0]
    y = np.where(domains == "left", 1, -1) * x[:, 1]
    model = fit_regressor(x=x, y=y, fit_params={"X_target": target})
    assert model.mixture_weights_[0] > 0.85
    uniform = fit_regressor(x=x, y=y, mixture="uniform")
    assert (
        compute_error(model, target, target[:, 1])
        < compute_error(uniform, target, target[:, 1]) / 5
    )


@pytest.mark.parametrize("seed", range(4))
def test_weights_stay_near_uniform_if_domains_are_indistinguishable(seed):
    x, _, domains = draw_samples(200, 200, seed, offset=0)
    target = draw_samples(200, 200, seed + 10, offset=0)[0]
    model = fit_regressor(x=x, y=domains == "left", fit_params={"X_target": target})
    assert abs(model.predict(target).mean() - 0.5) < 0.26


def test_robust_weights_minimize_max_error_but_auto_prefers_lower_mean_error():
    # Constant models 0 and 2. The left domain's labels have variance 3, so the errors of a
    # prediction p are p^2 + 3 and (2 - p)^2: equal at p = 1/4, while their sum is minimal at 1.
    y = np.where(DOMAINS == "left", np.sqrt(3) * (-1) ** np.arange(400), 2)
    options = {"estimator": DummyRegressor(), "x": np.zeros((400, 1)), "y": y}
    robust, default = fit_regressor(mixture="robust", **options), fit_regressor(**options)
    np.testing.assert_allclose(robust.mixture_weights_, [7 / 8, 1 / 8], atol=0.02)
    np.testing.assert_array_equal(default.mixture_weights_, [0.5, 0.5])
    assert "the robust weights had a larger held-out error" in " ".join(default.summary_.split())


def test_temperature_rises_when_averaging_lowers_error():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 60))
    x[:, 0] = X[:, 0]
    y = x[:, 1] + rng.normal(size=400)
    assert fit_regressor(x=x, y=y).temperature_ > 1 >= fit_regressor().temperature_


def test_densities_are_calibrated_on_held_out_rows():
    noise = np.random.default_rng(0).normal(size=(400, 2))
    model = fit_regressor(
        x=noise, y=DOMAINS == "left", density=DecisionTreeClassifier(random_state=0)
    )
    assert np.ptp(model.predict_shares(X_TARGET)[:, 0]) < 0.3


def test_groups_are_held_out_together():
    rng = np.random.default_rng(0)
    groups = np.arange(400) // 10
    x, y = rng.normal(size=(40, 2))[groups], rng.normal(size=40)[groups]
    ungrouped, grouped = (
        fit_regressor(KNeighborsRegressor(1), x, y, fit_params=each)
        for each in ({}, {"groups": groups})
    )
    assert ungrouped.rule_.scores.own_model.max() == 0
    assert grouped.rule_.scores.own_model.min() > 0.5


def test_domains_that_differ_only_in_variance_are_separated():
    x = np.random.default_rng(0).normal(size=(400, 2)) * np.repeat([0.3, 3], 200)[:, None]
    model = fit_regressor(DummyRegressor(), x, DOMAINS == "left")
    np.testing.assert_allclose(model.predict([[0, 0], [3, -3]]), [1, 0], atol=0.1)


def test_fit_is_invariant_to_units_and_offsets():
    scale, shift = np.array([1e-4, 1e4]), np.array([2020, 0])
    original = fit_regressor(LinearRegression(), fit_params={"X_target": X_TARGET})
    x, target = X * scale + shift, X_TARGET * scale + shift
    rescaled = fit_regressor(LinearRegression(), x, Y + 1e9, fit_params={"X_target": target})
    np.testing.assert_allclose(
        rescaled.rule_.densities.log_sources(target),
        original.rule_.densities.log_sources(X_TARGET),
        atol=1e-3,
    )
    translated = fit_regressor(y=Y * 1e-3 + 1e9, mixture="robust")
    np.testing.assert_allclose(
        (translated.predict(X) - 1e9) * 1e3, fit_regressor(mixture="robust").predict(X), atol=0.02
    )


def test_column_with_outlier_still_separates_domains():
    x = np.where(np.arange(400)[:, None] == 3, -1e6, X)
    assert compute_error(fit_regressor(KNeighborsRegressor(), x)) < 0.1


def test_sample_weight_is_applied_and_not_modified():
    weights = np.random.default_rng(0).uniform(0.5, 2, 400)
    padded = np.r_[np.zeros(50), weights]
    fit_params = {"domains": np.r_[["left", "other"] * 25, DOMAINS], "sample_weight": padded}
    model = fit_regressor(x=np.r_[X[:50], X], y=np.r_[np.full(50, 99), Y], fit_params=fit_params)
    np.testing.assert_array_equal(padded, np.r_[np.zeros(50), weights])
    np.testing.assert_array_equal(
        model.predict(X), fit_regressor(fit_params={"sample_weight": weights}).predict(X)
    )
    expected = Ridge().fit(X[:200], Y[:200], weights[:200])
    np.testing.assert_allclose(model.estimators_[0].coef_, expected.coef_)


def test_prefitted_models_are_not_refitted():
    models = {
        name: FrozenEstimator(LinearRegression().fit(X_TARGET, sign * X_TARGET[:, 0]))
        for name, sign in [("right", 1), ("unused", 0), ("left", -1)]
    }
    model = clone(MultiSourceRegressor(models)).fit(X, Y + 0.1, domains=DOMAINS)
    np.testing.assert_allclose(model.predict([[-4, 0], [4, 0]]), 4, atol=1e-3)


def test_one_domain_gives_its_own_model():
    model = fit_regressor(fit_params={"domains": ["only"] * 400, "X_target": X_TARGET})
    np.testing.assert_allclose(model.predict(X_TARGET), Ridge().fit(X, Y).predict(X_TARGET))
    assert "one domain, 'only'" in model.summary_


def test_one_target_row_does_not_remove_a_domain():
    assert compute_error(fit_regressor(fit_params={"X_target": X_TARGET[:1]})) < 0.1


def test_small_domain_does_not_raise_target_error():
    def append_noise_columns(x, seed):
        x = np.column_stack([x, np.random.default_rng(seed).normal(size=(len(x), 6))])
        return x, np.abs(x[:, 0]) + x[:, 1:].sum(axis=1)

    (x, y), (target, y_target) = append_noise_columns(X, 2), append_noise_columns(X_TARGET, 3)
    baseline, with_small_domain = (
        fit_regressor(x=x, y=y, fit_params={"domains": domains, "X_target": target})
        for domains in (DOMAINS, np.r_[["small"] * 3, DOMAINS[3:]])
    )
    assert (
        compute_error(with_small_domain, target, y_target)
        < compute_error(baseline, target, y_target) + 0.05
    )


def test_weights_in_a_series_are_matched_by_name():
    mixture = pytest.importorskip("pandas").Series({"right": 3, "left": 1})
    assert fit_regressor(mixture=mixture).mixture_weights_.tolist() == [0.25, 0.75]


def test_failed_refit_leaves_estimator_unfitted():
    model = fit_regressor(mixture="uniform")
    with pytest.raises(ValueError, match="more than 1 group"):
        model.fit(X, -Y, domains=DOMAINS, groups=DOMAINS)
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_classifier_raises_for_wrapped_regressor():
    with pytest.raises(TypeError, match="is a regressor"):
        MultiSourceClassifier(Ridge()).fit(X, Y > 2, domains=DOMAINS)


def test_regressor_raises_for_wrapped_classifier():
    # It would average the classes' numbers as if they were quantities.
    with pytest.raises(TypeError, match="is a classifier: use MultiSourceClassifier"):
        fit_regressor(LogisticRegression(), y=np.digitize(Y, [1, 2]))


def test_several_outputs():
    model = fit_regressor(y=np.column_stack([Y, -Y, X[:, 1], Y, 2 * Y]))
    assert (
        compute_error(
            model, y=np.column_stack([Y_TARGET, -Y_TARGET, X_TARGET[:, 1], Y_TARGET, 2 * Y_TARGET])
        )
        < 0.1
    )


def test_sparse_and_dense_storage_agree():
    x = np.column_stack([X[:, 1], np.maximum(X - 1, 0), X[:, 0]])
    dense, sparse_model = (
        fit_regressor(DummyRegressor(), rows, DOMAINS == "left", fit_params={"X_target": x[:250]})
        for rows in (x, sparse.coo_matrix(x))
    )
    np.testing.assert_allclose(
        sparse_model.predict(sparse.csc_array(x)), dense.predict(x), atol=1e-4
    )
    assert "variance: x3 80%, x1 " in " ".join(sparse_model.summary_.split())


def test_wide_sparse_input_is_not_densified(monkeypatch):
    def convert_small_matrix(matrix, *args, toarray=sparse.csr_array.toarray, **kwargs):
        assert np.prod(matrix.shape) < 1e5
        return toarray(matrix, *args, **kwargs)

    monkeypatch.setattr(sparse.csr_array, "toarray", convert_small_matrix)
    noise = sparse.random_array((400, 20_000), density=1e-4, rng=0)
    x = sparse.hstack([sparse.csr_array(X), noise], format="csr")
    assert compute_error(fit_regressor(x=x, cv=2, fit_params={"X_target": x[:250]}), x, Y) < 0.1


def test_a_pipeline_may_take_raw_text():
    # "cheap" is positive for a book and negative for a pan.
    texts = ["cheap book", "costly book", "cheap pan", "costly pan"]
    model = MultiSourceClassifier(make_pipeline(TfidfVectorizer(), LogisticRegression()))
    labels, domains = ["good", "bad", "bad", "good"], ["books", "books", "kitchen", "kitchen"]
    model.fit(texts * 10, labels * 10, domains=domains * 10, X_target=texts * 5)
    assert model.predict(texts).tolist() == labels
    assert "book 100%" in " ".join(model.summary_.split())


@pytest.mark.parametrize("estimator", [LogisticRegression(), RidgeClassifier()], ids=type)
def test_a_domain_may_lack_classes(estimator):
    y = np.where(DOMAINS == "left", "b", np.where(X[:, 1] > 0, "c", "a"))
    y[-1] = "d"
    weights = 1.0 * (np.arange(400) < 399)
    model = MultiSourceClassifier(estimator).fit(X, y, domains=DOMAINS, sample_weight=weights)
    assert model.classes_.tolist() == ["a", "b", "c", "d"]
    points = [[3, -2], [-3, 0], [3, 2]]
    np.testing.assert_allclose(model.predict_proba(points), np.eye(3, 4), atol=0.05)
    assert model.predict(points).tolist() == ["a", "b", "c"]


def test_a_prefitted_classifier_keeps_classes_that_y_lacks():
    prefitted = FrozenEstimator(GaussianNB().fit([[0, -9], [1, -8], [0, 0], [1, 1]], [3, 3, 7, 7]))
    model = MultiSourceClassifier(prefitted).fit(X, np.full(400, 7), domains=DOMAINS)
    assert model.predict([[0, -9], [0, 0]]).tolist() == [3, 7]


@pytest.mark.parametrize(
    "estimator",
    [DecisionTreeClassifier(random_state=0), OneVsRestClassifier(GaussianNB()), RidgeClassifier()],
    ids=type,
)
def test_several_labels(estimator):
    y = np.column_stack([Y > 2, X[:, 1] > 0]).astype(int)
    model = MultiSourceClassifier(estimator, cv=2).fit(X, y, domains=DOMAINS)
    points = [[-3.5, 1], [-1, -1], [3.5, -1]]
    assert model.predict(points).tolist() == [[1, 1], [0, 0], [1, 0]]
    assert [block.shape for block in model.predict_proba(points)] == [(3, 2)] * 2


def test_summary_reports_target_outside_the_mixtures():
    model = fit_regressor(fit_params={"X_target": X_TARGET + np.array([0, 3])})
    text = " ".join(model.summary_.split())
    assert "not a mixture of the sources" in text
    assert f"x0 {1 - X[:, 0].reshape(2, -1).var(axis=1).mean() / X[:, 0].var():.0%}" in text
    for phrase in ["left 200", "right 200", "renyi", "halfway", "uniform", "standard error"]:
        assert phrase in text


def test_the_estimated_gain_is_near_the_true_one():
    def draw_labels(x, seed):
        return 0.3 * np.abs(x[:, 0]) + np.random.default_rng(seed).normal(size=len(x))

    model = fit_regressor(y=draw_labels(X, 5), fit_params={"X_target": X_TARGET})
    x = draw_samples(8000, 2000, seed=2)[0]
    y = draw_labels(x, 6)
    average = np.mean([each.predict(x) for each in model.estimators_], axis=0)
    gain, chosen = 1 - compute_error(model, x, y) / np.mean((average - y) ** 2), model.rule_.chosen
    assert abs(chosen.gain - gain) < 3 * chosen.standard_error < gain


def test_other_row_and_domain_counts_do_not_recompile():
    for fit_params in ({}, {"X_target": X_TARGET}):
        fit_regressor(fit_params=fit_params)
    with record_lowerings() as compilations:
        domains = np.arange(333) % 3
        for fit_params in ({}, {"X_target": X_TARGET[:77]}):
            fit_regressor(
                x=X[:333], y=Y[:333], fit_params=fit_params | {"domains": domains}
            ).predict(X_TARGET[:5])
    assert compilations == []


X_WITH_NAN = np.where(np.arange(400)[:, None] == 7, np.nan, X)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fit_params": {"domains": None}}, "domains is missing"),
        (
            {"fit_params": {"domains": DOMAINS[:-1]}},
            "domains must hold one label for each of the 400",
        ),
        ({"fit_params": {"domains": [None, *DOMAINS[1:]]}}, "domains has missing labels"),
        ({"fit_params": {"domains": [np.nan, *DOMAINS[1:]]}}, "domains has missing labels"),
        ({"fit_params": {"domains": X_WITH_NAN[:, 0] * 0}}, "domains has missing labels"),
        ({"fit_params": {"domains": ["alone", *DOMAINS[1:]]}}, "domain 'alone'"),
        ({"fit_params": {"groups": DOMAINS}}, "more than 1 group"),
        ({"x": X_WITH_NAN}, "X contains NaN"),
        ({"y": X_WITH_NAN[:, 0]}, "y contains NaN"),
        ({"fit_params": {"X_target": X_WITH_NAN}}, "X_target contains NaN"),
        ({"fit_params": {"X_target": X[:, :1]}}, "same columns"),
        ({"fit_params": {"X_target": X[:3]}, "alpha": 2}, "at least 30 rows"),
        (
            {"estimator": KNeighborsRegressor(), "fit_params": {"sample_weight": Y}},
            "no sample_weight",
        ),
        ({"density": GaussianMixture(), "fit_params": {"sample_weight": Y}}, "no sample_weight"),
        ({"estimator": {"left": Ridge()}}, r"no entry for the domains \['right'\]"),
        ({"estimator": [Ridge(), Ridge()]}, "dict from each domain"),
        ({"estimator": Ridge(alpha=-1)}, "domain 'left'"),
        ({"estimator": make_pipeline(OneHotEncoder(), Ridge())}, "the other domains' rows"),
        ({"density": GaussianMixture(180)}, "the density to 160 rows of domain 'left'"),
        ({"density": FrozenEstimator(GaussianMixture().fit(X))}, "cannot be frozen"),
        ({"density": Ridge()}, "density must be"),
        ({"density": UnitNormal(np.nan)}, "density returned NaN"),
        ({"mixture": "renyi"}, "needs X_target"),
        ({"mixture": "best"}, "mixture must be one of"),
        ({"mixture": [1, -1]}, "none negative"),
        ({"temperature": 0}, "temperature must be"),
        ({"alpha": np.nan}, "alpha must be"),
        ({"calibrate": "no"}, "calibrate must be"),
        ({"cv": 1}, "cv must be"),
    ],
)
def test_invalid_arguments_raise_with_cause(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_regressor(**arguments)
