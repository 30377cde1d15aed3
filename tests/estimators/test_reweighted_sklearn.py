"""The reweighted estimators with scikit-learn's checks and utilities, and their error messages."""

import pickle
from contextlib import suppress

import numpy as np
import pytest
import sklearn
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from discjax.estimators import OverlapWarning, ReweightedClassifier, ReweightedRegressor
from discjax.estimators.inputs import take_rows, to_dense, to_table
from tests.estimators.shifted import (
    SINGLE_CANDIDATE_OPTIONS,
    X_TARGET,
    X_TEST,
    X,
    Y,
    compute_effective_size,
    compute_error,
)

pytestmark = pytest.mark.slow

UNWEIGHTED_ERROR = compute_error(Ridge().fit(X, Y))


class TargetMixin:
    """Passes the rows with the highest first column as X_target, since the checks pass none."""

    def fit(self, X, y, sample_weight=None):
        target = to_table(X)
        with suppress(IndexError, TypeError, ValueError):  # The estimator must raise for this X.
            order = np.argsort(to_dense(target)[:, 0].astype(float))
            target = take_rows(target, order[len(order) // 2 :])
        super().fit(X, y, X_target=target, sample_weight=sample_weight)
        if np.isscalar(self.min_effective_fraction):
            assert_weights_were_solved(self, sample_weight)
        return self


class CheckedRegressor(TargetMixin, ReweightedRegressor):
    pass


class CheckedClassifier(TargetMixin, ReweightedClassifier):
    pass


def assert_weights_were_solved(model, sample_weight):
    chosen = model.summary_.chosen
    assert chosen.kernel == model.kernel
    initial = np.ones(len(model.weights_)) * (
        1 if sample_weight is None else np.array(sample_weight)
    )
    if chosen.discrepancy_before > 1e-6 and np.count_nonzero(initial) > 1:
        assert chosen.discrepancy_after < chosen.discrepancy_before
        assert not np.allclose(model.weights_, initial / initial.mean())


def get_expected_failures(estimator):
    if not np.isscalar(estimator.min_effective_fraction):
        return {}
    reason = "Repeating rows changes the target, which TargetMixin selects from X."
    return {f"check_sample_weight_equivalence_on_{x}_data": reason for x in ("dense", "sparse")}


# A search keeps uniform weights on the checks' small samples, but a fixed fraction always solves.
# At rank 2, every check's features have one shape.
FIXED_OPTIONS = {
    "kernel": "linear",
    "scaling": "standard",
    "min_effective_fraction": 0.9,
    "rank": 2,
}


@parametrize_with_checks(
    [
        estimator
        for options in (SINGLE_CANDIDATE_OPTIONS, FIXED_OPTIONS)
        for estimator in (
            CheckedRegressor(Ridge(), **options),
            CheckedClassifier(LogisticRegression(), **options),
        )
    ],
    expected_failed_checks=get_expected_failures,
)
@pytest.mark.filterwarnings("ignore")
def test_estimator_checks(estimator, check):
    check(estimator)


def make_regressor(estimator=None, **options):
    return ReweightedRegressor(
        Ridge() if estimator is None else estimator, **SINGLE_CANDIDATE_OPTIONS | options
    )


@pytest.fixture(scope="module")
def weights():
    return make_regressor().fit(X, Y, X_target=X_TARGET).weights_


def test_nested_parameters_refit_and_pickle():
    model = make_regressor().fit(X, Y, X_target=X_TARGET)
    before = model.predict(X_TEST)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X_TEST), before)
    np.testing.assert_array_equal(clone(model).fit(X, Y, X_target=X_TARGET).predict(X_TEST), before)
    model.set_params(estimator__alpha=1e9).fit(X, Y, X_target=X_TARGET)
    assert np.ptp(model.predict(X_TEST)) < 1e-4
    assert not hasattr(model.estimator, "coef_")


@pytest.mark.parametrize("routing", [False, True])
def test_grid_search_over_a_pipeline(routing):
    model = make_regressor(make_pipeline(StandardScaler(), Ridge()))
    search = GridSearchCV(model, {"estimator__ridge__alpha": [0.1, 1]}, cv=2, error_score="raise")
    with sklearn.config_context(enable_metadata_routing=routing):
        settings = sklearn.get_config()
        search.fit(X, Y, X_target=X_TARGET)
        assert sklearn.get_config() == settings
    assert compute_error(search) < 0.3 * UNWEIGHTED_ERROR


def test_groups_are_routed_to_both_splitters():
    with sklearn.config_context(enable_metadata_routing=True):
        params = {"X_target": X_TARGET, "groups": np.arange(len(X)) % 8}
        model = make_regressor(cv=GroupKFold(2))
        folds = cross_validate(model, X, Y, cv=GroupKFold(2), params=params, return_estimator=True)
    assert all(compute_error(model) < 0.4 * UNWEIGHTED_ERROR for model in folds["estimator"])


def test_target_as_long_as_the_source_is_sliced_unless_wrapped():
    def fit_first_fold(target):
        folds = cross_validate(
            make_regressor(), X, Y, cv=2, params={"X_target": target}, return_estimator=True
        )
        return folds["estimator"][0]

    target = X_TEST[: len(X)]
    unsliced = make_regressor().fit(X[100:], Y[100:], X_target=target)
    np.testing.assert_array_equal(fit_first_fold((target,)).weights_, unsliced.weights_)
    sliced = fit_first_fold(target)
    assert not np.array_equal(sliced.weights_, unsliced.weights_)
    assert compute_error(sliced) < 0.4 * compute_error(Ridge().fit(X[100:], Y[100:]))


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,)], ids=["bare", "tuple"])
def test_pipeline_transforms_the_target(wrap, weights):
    steps = [("scale", StandardScaler()), ("model", make_regressor())]
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = Pipeline(steps, transform_input=["X_target"])
        pipeline.fit(100 * X + 500, Y, X_target=wrap(100 * X_TARGET + 500))
    np.testing.assert_allclose(pipeline[-1].weights_, weights, atol=1e-2)


def test_unscaled_target_warns_and_keeps_uniform_weights():
    pipeline = Pipeline([("scale", StandardScaler()), ("model", make_regressor())])
    with pytest.warns(OverlapWarning, match="prepared as X was"):
        pipeline.fit(100 * X + 500, Y, model__X_target=100 * X_TARGET + 500)
    assert compute_effective_size(pipeline[-1].weights_) == pytest.approx(len(X))


def make_frame(library, x):
    return pytest.importorskip(library).DataFrame(dict(zip("abc", x.T, strict=True)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_frames_are_aligned_by_name(library, weights):
    source, target = make_frame(library, X), make_frame(library, X_TARGET)
    for X_target in (target[["c", "a", "b"]], X_TARGET):
        model = make_regressor().fit(source, Y, X_target=X_target)
        np.testing.assert_allclose(model.weights_, weights, atol=1e-3)
    assert list(model.feature_names_in_) == ["a", "b", "c"]
    assert next(iter(model.summary_.shifted_columns)) == "a"
    with pytest.raises(ValueError, match=r"lacks \['c'\]"):
        make_regressor().fit(source, Y, X_target=target[["a", "b"]])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_frame_with_strings_missing_values_and_target_labels(library):
    module = pytest.importorskip(library)

    def make_table(x):
        incomplete_column = np.where(x[:, 2] > 1, np.nan, x[:, 2])
        return module.DataFrame(
            {"a": x[:, 0], "b": np.where(x[:, 1] > 0, "up", "down"), "c": incomplete_column}
        )

    encoder = make_column_transformer((OneHotEncoder(), ["b"]), (SimpleImputer(), ["a", "c"]))
    y_target = module.Series([1.0, 1.2] + [None] * 148)
    for columns in (None, ["a"]):
        model = make_regressor(make_pipeline(encoder, Ridge()), columns=columns)
        model.fit(make_table(X), module.Series(Y), X_target=make_table(X_TARGET), y_target=y_target)
        assert compute_error(model, make_table(X_TEST)) < 0.4 * UNWEIGHTED_ERROR
        assert next(iter(model.summary_.shifted_columns)) in ("a", "simpleimputer__a")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_named_columns_may_hold_strings_and_missing_values(library):
    def make_table(x):
        side = np.where(x[:, 0] > 0, "right", "left")
        incomplete_column = [None if value > 1 else value for value in x[:, 2]]
        return pytest.importorskip(library).DataFrame(
            {"a": x[:, 0], "side": side, "c": incomplete_column}
        )

    learner = make_pipeline(make_column_transformer(("passthrough", ["a"])), Ridge())
    model = make_regressor(learner, columns=["side", "c"]).fit(
        make_table(X), Y, X_target=make_table(X_TARGET)
    )
    fraction = np.average(X[:, 0] > 0, weights=model.weights_)
    assert fraction == pytest.approx(np.mean(X_TARGET[:, 0] > 0), abs=0.05)
    assert next(iter(model.summary_.shifted_columns)).startswith("side_")


def test_texts_through_a_pipeline():
    # A word means the opposite in the source's other topic, which is absent from the target.
    texts = ["film long", "film short", "cable long", "cable short"]
    model = make_regressor(make_pipeline(TfidfVectorizer(), Ridge()))
    model.fit(texts * 25, [0, 1, 1, 0] * 25, X_target=texts[2:] * 25)
    np.testing.assert_allclose(model.predict(texts[2:]), [1, 0], atol=0.2)


def insert_nan(array):
    result = array.copy()
    result.flat[7] = np.nan
    return result


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X_target": None}, "X_target is missing"),
        ({"X_target": insert_nan(X_TARGET)}, "X_target contains NaN"),
        ({"X": insert_nan(X)}, "X contains NaN"),
        ({"y": insert_nan(Y)}, "y contains NaN"),
        ({"X_target": X_TARGET[:, :2]}, r"X_target has shape \(150, 2\).*same columns"),
        ({"X_target": X_TARGET[:0]}, "X_target has no rows"),
        ({"y_target": Y[:20]}, "an entry for each row of X_target"),
        ({"sample_weight": -np.ones(200)}, "negative"),
    ],
)
def test_invalid_data_raises_with_argument_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_regressor().fit(**{"X": X, "y": Y, "X_target": X_TARGET} | arguments)


@pytest.mark.parametrize(
    "option",
    [
        {"kernel": "rbf"},
        {"scaling": "minmax"},
        {"rank": 0},
        {"min_effective_fraction": 0},
        {"min_effective_fraction": [0.5, 2]},
        {"max_weight_ratio": 0.5},
        {"min_overlap": 2},
        {"target_share": -1},
        {"columns": ["age"]},
    ],
    ids=str,
)
def test_invalid_parameter_raises_with_its_name(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} must"):
        make_regressor(**option).fit(X, Y, X_target=X_TARGET)


def test_groups_equal_to_classes_raise():
    with pytest.raises(ValueError, match="cv can hold out no row"):
        ReweightedClassifier(**SINGLE_CANDIDATE_OPTIONS).fit(
            X, Y > 1, X_target=X_TARGET, groups=Y > 1
        )


def test_unsupported_estimator_raises():
    for estimator in (
        KNeighborsRegressor(),
        make_pipeline(StandardScaler(), KNeighborsRegressor()),
    ):
        with pytest.raises(TypeError, match=r"KNeighborsRegressor\.fit takes no sample_weight"):
            make_regressor(estimator).fit(X, Y, X_target=X_TARGET)
    with pytest.raises(TypeError, match="Ridge is a regressor: use ReweightedRegressor"):
        ReweightedClassifier(Ridge()).fit(X, Y > 1, X_target=X_TARGET)
    with pytest.raises(ValueError, match="precomputed kernel"):
        make_regressor(KernelRidge(kernel="precomputed")).fit(X @ X.T, Y, X_target=X_TARGET @ X.T)
