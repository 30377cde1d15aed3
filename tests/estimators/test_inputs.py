"""Masks, row labels, column labels, categories and missing values in the estimators' arguments."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import KBinsDiscretizer, OneHotEncoder, StandardScaler, TargetEncoder
from sklearn.tree import DecisionTreeRegressor

from discjax.estimators import (
    MultiSourceRegressor,
    OverlapWarning,
    ReweightedClassifier,
    ReweightedRegressor,
)
from discjax.estimators.features import find_categorical_columns
from tests.estimators.shifted import (
    SINGLE_CANDIDATE_OPTIONS,
    X_TARGET,
    X_TEST,
    X,
    Y,
    compute_error,
    compute_labels,
)

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("error")

DOMAINS = X[:, 0] > 0
FRAME, TARGET_FRAME = (pd.DataFrame(x, columns=list("abc")) for x in (X, X_TARGET))
UNLABELED_MASK = np.arange(len(X_TARGET)) >= 20
BOOSTING = HistGradientBoostingRegressor(max_iter=5, max_depth=1, learning_rate=0.5)


def fit_reweighted(learner=None, X=X, y=Y, *, options=None, **arguments):
    model = ReweightedRegressor(learner or Ridge(), **SINGLE_CANDIDATE_OPTIONS | (options or {}))
    return model.fit(X, y, **{"X_target": X_TARGET} | arguments)


def fit_multi_source(learner=None, X=X, y=Y, **arguments):
    model = MultiSourceRegressor(learner or Ridge(), mixture="uniform", cv=2)
    return model.fit(X, y, **{"domains": DOMAINS} | arguments)


for_both_families = pytest.mark.parametrize("fit", [fit_reweighted, fit_multi_source])


def mask_first_entry(values):
    return np.ma.masked_array(values, np.arange(values.size).reshape(values.shape) == 0)


def test_masked_target_label_is_unknown():
    masked = np.ma.masked_array(
        np.where(UNLABELED_MASK, -9999, compute_labels(X_TARGET)), UNLABELED_MASK
    )
    actual, expected = (fit_reweighted(y_target=y) for y in ((masked,), masked.filled(np.nan)))
    np.testing.assert_array_equal(actual.predict(X_TEST), expected.predict(X_TEST))
    with pytest.raises(ValueError, match="y has 130 masked entries"):
        actual.score(X_TARGET, masked)


@pytest.mark.parametrize("classes", [[0, 1, 99], ["no", "yes", "unknown"]], ids=str)
def test_masked_target_label_is_not_a_class(classes):
    y = np.take(classes, Y > 1)
    y_target = np.ma.masked_array(np.take(classes, 2 * UNLABELED_MASK), UNLABELED_MASK)
    model = ReweightedClassifier(target_share=0.1, **SINGLE_CANDIDATE_OPTIONS)
    assert model.fit(X, y, X_target=X_TARGET, y_target=y_target).classes_.tolist() == classes[:2]


@for_both_families
@pytest.mark.parametrize(
    ("name", "values"),
    [("X", X), ("X_target", X_TARGET), ("y", Y), ("sample_weight", Y**2), ("groups", Y > 1)],
)
def test_masked_entry_raises(fit, name, values):
    with pytest.raises(ValueError, match=f"{name} (contains NaN|has 1 masked|has missing labels)"):
        fit(**{name: mask_first_entry(values)})


@for_both_families
def test_masked_feature_is_missing_for_learner_that_accepts_nan(fit):
    source, target = (np.ma.masked_greater(x, 1.5) for x in (X, X_TARGET))
    actual = fit(BOOSTING, source, X_target=target[:25])
    expected = fit(BOOSTING, source.filled(np.nan), X_target=target[:25].filled(np.nan))
    np.testing.assert_array_equal(actual.predict(target), expected.predict(target.filled(np.nan)))


@for_both_families
@pytest.mark.parametrize("name", ["y", "sample_weight", "groups"])
def test_series_in_another_row_order_raises(fit, name):
    with pytest.raises(ValueError, match=f"X and {name} have different indexes"):
        fit(X=FRAME, **{name: pd.Series(Y**2)[::-1]})


@pytest.mark.parametrize(
    ("model", "params"),
    [
        (ReweightedRegressor(**SINGLE_CANDIDATE_OPTIONS), {"X_target": TARGET_FRAME}),
        (MultiSourceRegressor(Ridge(), mixture="uniform", cv=2), {"domains": DOMAINS}),
    ],
    ids=["reweighted", "multi-source"],
)
def test_cross_validation_pairs_other_indexes_by_position(model, params):
    series = pd.Series(Y, np.random.default_rng(0).permutation(300)[: len(Y)])
    folds = [(np.arange(10, 200), np.arange(10))]
    actual, expected = (
        cross_val_score(model, FRAME, y, cv=folds, params=params) for y in (series, Y)
    )
    np.testing.assert_array_equal(actual, expected)


def test_target_labels_and_domains_in_another_row_order_raise():
    with pytest.raises(ValueError, match="X_target and y_target have different indexes"):
        fit_reweighted(X=FRAME, X_target=TARGET_FRAME, y_target=TARGET_FRAME["a"][::-1])
    with pytest.raises(ValueError, match="X and domains have different indexes"):
        fit_multi_source(X=FRAME, domains=pd.Series(DOMAINS)[::-1])


def test_target_label_columns_are_aligned_by_name():
    y, y_target = FRAME[["a", "b"]] ** 2, TARGET_FRAME[:3] ** 2
    actual, expected = (
        fit_reweighted(y=y, X_target=X_TARGET[:3], y_target=y_target[names]).predict(X_TEST)
        for names in (["b", "a"], ["a", "b"])
    )
    np.testing.assert_array_equal(actual, expected)


@for_both_families
def test_predict_aligns_integer_column_labels(fit):
    frame = pd.DataFrame(X)
    model = fit(X=frame)
    np.testing.assert_allclose(model.predict(frame[[2, 0, 1]]), model.predict(frame))


@for_both_families
@pytest.mark.parametrize("learner", [Ridge(), BOOSTING], ids=["ridge", "boosting"])
@pytest.mark.parametrize("dtype", ["str", "datetime64[s]", "timedelta64[s]"])
def test_strings_and_datetimes_raise_with_column_name(fit, learner, dtype):
    invalid = FRAME.assign(b=np.arange(len(X)).astype(dtype))
    with pytest.raises(TypeError, match=r"X must hold real numbers.*column 'b'"):
        fit(learner, invalid, X_target=FRAME)
    with pytest.raises(TypeError, match=r"X_target must hold real numbers.*column 'b'"):
        fit(learner, FRAME, X_target=invalid)
    with pytest.raises(TypeError, match=r"X must hold real numbers.*column 'x0'"):
        fit(learner, (10 * X).astype(int).astype(dtype))
    with pytest.raises(TypeError, match="y must hold real numbers"):
        fit(learner, y=invalid["b"])


@for_both_families
@pytest.mark.parametrize("learner", [Ridge(), BOOSTING], ids=["ridge", "boosting"])
def test_predict_raises_for_strings_of_digits(fit, learner):
    with pytest.raises(TypeError, match="column 'b'"):
        fit(learner, FRAME).predict(FRAME.assign(b="12"))


@pytest.mark.parametrize("scaling", ["standard", None])
def test_unix_time_offset_does_not_change_weights(scaling):
    learner = make_pipeline(make_column_transformer(("passthrough", [0])), Ridge())
    options, offset = {"scaling": scaling, "columns": [0, 1]}, np.array([1.7e9, 0, 0])
    expected = fit_reweighted(learner, options=options).weights_
    actual = fit_reweighted(
        learner, X + offset, X_target=X_TARGET + offset, options=options
    ).weights_
    assert expected.std() > 0.5
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_unix_time_column_in_wide_sparse_matrix_is_matched():
    def make_matrix(x):
        words = sparse.random_array((len(x), 150), density=0.01, rng=len(x))
        return sparse.hstack([sparse.csr_array(x[:, :1] + 1.7e9), words], format="csr")

    options = {"scaling": "relevance"}
    learner = make_pipeline(StandardScaler(with_mean=False), DummyRegressor())
    model = fit_reweighted(
        learner, make_matrix(X), X[:, 0], X_target=make_matrix(X_TARGET), options=options
    )
    assert np.average(X[:, 0], weights=model.weights_) > 0.7


def test_multi_source_separates_domains_by_unix_time():
    times = 1_700_000_000 + np.arange(len(X))[:, None]
    is_late = np.arange(len(X)) >= 100
    model = fit_multi_source(DummyRegressor(), times, is_late, domains=is_late)
    np.testing.assert_allclose(model.predict(times[[10, -10]]), [0, 1], atol=0.01)


@pytest.mark.parametrize(
    ("dtype", "columns"),
    [("str", ["region"]), ("category", ["region"]), ("int", ["region"]), ("str", None)],
    ids=str,
)
def test_category_with_many_levels_is_matched(dtype, columns):
    rng = np.random.default_rng(0)
    # Every level has 4 source rows. The target also has a level that the source lacks.
    source_codes, target_counts = np.arange(480) % 120, rng.integers(1, 20, 120)
    target_codes = np.r_[np.repeat(np.arange(120), target_counts), np.full(100, 120)]
    source, target = (
        pd.DataFrame({"region": codes}).astype(dtype) for codes in (source_codes, target_codes)
    )
    learner = make_pipeline(OneHotEncoder(handle_unknown="ignore"), Ridge(alpha=1e3))
    options = {"columns": columns, "kernel": "linear", "min_effective_fraction": [0.05]}
    y = target_counts[source_codes]
    model = fit_reweighted(learner, source, y, X_target=target, options=options)
    actual = np.bincount(source_codes, model.weights_) / len(source)
    expected = target_counts / target_counts.sum()
    assert np.abs(actual - expected).sum() < 0.2 * np.abs(1 / 120 - expected).sum()


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([SimpleImputer(), OneHotEncoder()], {0, 1, 2}),
        ([KBinsDiscretizer(encode="ordinal"), OneHotEncoder()], set()),
        ([make_column_transformer((make_pipeline(SimpleImputer(), TargetEncoder()), ["c"]))], {2}),
        (
            [make_column_transformer((OneHotEncoder(), slice("b", "c")), (OneHotEncoder(), []))],
            {1, 2},
        ),
        ([make_column_transformer((OneHotEncoder(), lambda _: [False, True, False]))], {1}),
        ([make_column_transformer((StandardScaler(), [-1]), remainder=OneHotEncoder())], {0, 1}),
        ([make_column_transformer(("passthrough", ["c", "a"])), OneHotEncoder()], {0, 2}),
        ([make_union(StandardScaler(), make_column_transformer((OneHotEncoder(), [1])))], {1}),
        (
            [SimpleImputer(add_indicator=True), make_column_transformer((OneHotEncoder(), [3]))],
            set(),
        ),
        (
            [
                make_column_transformer((StandardScaler(), ["c"]), remainder="passthrough"),
                make_column_transformer((OneHotEncoder(), [1])),
            ],
            set(),
        ),
    ],
)
def test_columns_that_feed_an_encoder_are_categorical(library, steps, expected):
    frame = pytest.importorskip(library).DataFrame({name: [1, 2] for name in "abc"})
    assert find_categorical_columns(make_pipeline(*steps, Ridge()), frame) == expected


@pytest.mark.parametrize("kernel", ["auto", "gaussian", "linear"])
def test_rank_that_exceeds_memory_raises(kernel):
    codes = np.arange(100_000)[:, None]
    encoder = OneHotEncoder() if kernel == "linear" else StandardScaler()
    learner = make_pipeline(encoder, DummyRegressor())
    options = {"kernel": kernel, "rank": 10**6, "columns": [0], "min_effective_fraction": 0.3}
    with pytest.raises(ValueError, match=r"rank=\d+ on 100100 rows needs about"):
        fit_reweighted(learner, codes, codes[:, 0], X_target=codes[:100], options=options)


def test_series_of_texts_accepts_target_labels():
    texts = pd.Series(["film long", "film short", "cable long", "cable short"] * 25)
    learner, y = make_pipeline(TfidfVectorizer(), Ridge()), [0, 1, 1, 0] * 25
    actual, expected = (
        fit_reweighted(learner, x, y, X_target=x[2:4], y_target=[1, None]).predict(texts)
        for x in (texts, texts.tolist())
    )
    np.testing.assert_array_equal(actual, expected)


def test_target_with_only_unseen_levels_warns():
    source, target = FRAME.assign(c="old"), TARGET_FRAME.assign(c="new")
    learner = make_pipeline(make_column_transformer(("passthrough", ["a"])), Ridge())
    with pytest.warns(OverlapWarning):
        fit_reweighted(learner, source, X_target=target, options={"columns": ["a", "c"]})


def make_category_frame(library, x):
    """The label depends on the 40 levels of "a". The two samples have different sets of levels."""
    levels = [f"level {value}" for value in np.clip(np.round(8 * x[:, 0]), -20, 19)]
    frame = library.DataFrame({"a": levels, "b": np.where(x[:, 1] > 1, np.nan, x[:, 1])})
    if library is pd:
        return frame.astype({"a": "category"})
    return frame.cast({"a": library.Enum(sorted(set(levels)))})


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_learner_receives_categories_and_missing_values(library):
    source, target = (make_category_frame(pytest.importorskip(library), x) for x in (X, X_TARGET))
    y_target = np.where(UNLABELED_MASK, np.nan, compute_labels(X_TARGET))
    search, options = GridSearchCV(BOOSTING, {}, cv=2), {"target_share": 0.1}
    reweighted = fit_reweighted(search, source, X_target=target, y_target=y_target, options=options)
    assert reweighted.estimator_.best_estimator_.is_categorical_.tolist() == [True, False]
    assert len(reweighted.summary_.candidates) == 2
    multi_source = fit_multi_source(
        DecisionTreeRegressor(categorical_features="from_dtype"), source
    )
    shares = pickle.loads(pickle.dumps(multi_source)).predict_shares(source)
    assert np.mean(shares.argmax(axis=1) == DOMAINS) > 0.9
    assert np.isfinite(multi_source.predict(target)).all()


def test_weights_help_learner_with_missing_values():
    source, target, test = (
        np.where(x[:, 2:] > 1, x * [1, np.nan, 1], x) for x in (X, X_TARGET, X_TEST)
    )
    tree = DecisionTreeRegressor(max_depth=1)
    model = fit_reweighted(tree, source, X_target=target)
    assert compute_error(model, test) < 0.7 * compute_error(tree.fit(source, Y), test)
