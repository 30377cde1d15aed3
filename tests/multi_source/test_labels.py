"""Series and data frames are aligned by label, and conflicting labels raise."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import discjax as dj
from tests.multi_source import oracles
from tests.multi_source import test_classifier as classifier
from tests.multi_source import test_combining as combining
from tests.multi_source import test_continuous as continuous
from tests.multi_source import test_mixture as mixture
from tests.multi_source import test_mixture_from_samples as samples
from tests.multi_source import test_robust as robust

NAMES = list("abcdefgh")


def add_labels(array):
    """Convert `array` to a series or frame, with letters as the labels of the last axis."""
    names = NAMES[: array.shape[-1]]
    return pd.Series(array, names) if array.ndim == 1 else pd.DataFrame(array, columns=names)


def reverse_columns(frame):
    return frame[frame.columns[::-1]]


@pytest.mark.parametrize("categories", [list("abc"), [0, 1, 2], [2.5, np.nan, 0.0]], ids=str)
@pytest.mark.parametrize("dtype", [None, "category"])
def test_value_counts_are_aligned_and_a_missing_label_has_no_mass(categories, dtype):
    p, q = (
        pd.Series(np.repeat(categories, counts), dtype=dtype).value_counts(dropna=False)
        for counts in ([3, 1, 0], [1, 5, 2])
    )
    expected = oracles.compute_divergence([3, 1, 0], [1, 5, 2], 1)
    assert_allclose(dj.renyi_divergence(p, q, 1), expected, rtol=1e-6)
    assert_allclose(dj.renyi_divergence(np.log(p), np.log(q), 1, log_space=True), expected, 1e-6)
    assert dj.renyi_divergence(q, p, 1) == np.inf


@pytest.mark.parametrize("labels", [list("abc"), [7, 8, 9]], ids=str)
def test_polars_value_counts_are_distributions(labels):
    polars = pytest.importorskip("polars")
    p, q = (polars.Series(np.repeat(labels, n)).value_counts() for n in ([3, 1, 0], [1, 5, 2]))
    assert_allclose(
        dj.renyi_divergence(p, q, 1), oracles.compute_divergence([3, 1, 0], [1, 5, 2], 1), 1e-6
    )


def test_levels_of_a_multi_index_are_matched_by_name():
    frame = pd.DataFrame({"u": [0, 0, 0, 1], "v": [1, 1, 0, 0]})
    assert dj.renyi_divergence(frame.value_counts(), frame[["v", "u"]].value_counts(), 1) == 0


def test_default_labels_pair_with_other_labels_by_position():
    p = np.array([1.0, 2, 3])
    assert dj.renyi_divergence(pd.Series(p), add_labels(p), 1) == 0


def test_frames_of_distributions_are_aligned_on_both_axes():
    p, q = np.random.default_rng(2).integers(1, 50, (2, 5, 3))
    expected = [oracles.compute_divergence(a, b, 2) for a, b in zip(p.T, q.T, strict=True)]
    actual = dj.renyi_divergence(add_labels(p), add_labels(q).iloc[::-1, ::-1], 2, axis=0)
    assert_allclose(actual, expected, rtol=1e-5)


def test_gaussian_parameters_are_aligned():
    mean_p, mean_q = add_labels(continuous.NARROW[0]), add_labels(continuous.WIDE[0])
    p, q = (add_labels(x[1]).set_axis(NAMES[:2]) for x in (continuous.NARROW, continuous.WIDE))
    actual = dj.gaussian_renyi_divergence(mean_p, p, mean_q[::-1], q.iloc[::-1, ::-1], 2)
    assert actual == dj.gaussian_renyi_divergence(*continuous.NARROW, *continuous.WIDE, 2)


def test_mixture_aligns_the_target_with_the_rows_of_the_sources():
    arguments = mixture.make_random_arguments(0, 2.0)
    arguments["target"][3] = 0
    labeled = {
        "target": pd.Series(arguments["target"]).drop(3)[::-1],
        "sources": pd.DataFrame(arguments["sources"]),
    }
    actual, expected = dj.fit_mixture(**arguments | labeled), dj.fit_mixture(**arguments)
    assert_allclose(actual.value, expected.value, atol=1e-5)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_combine_aligns_sources_by_name(library):
    arrays = combining.SCALARS, combining.LOGS, combining.WEIGHTS
    make_frame = pytest.importorskip(library).DataFrame
    predictions, logs = (make_frame(add_labels(x).to_dict("list")) for x in arrays[:2])
    actual = dj.combine(predictions, reverse_columns(logs), add_labels(arrays[2])[::-1])
    assert_array_equal(actual, dj.combine(*arrays))
    with pytest.raises(ValueError, match="order of weights"):
        dj.combine(predictions, reverse_columns(logs), arrays[2])
    with pytest.raises(ValueError, match=r"lacks \['a'\] and adds \['z'\]"):
        dj.combine(predictions, logs, add_labels(arrays[2]).rename({"a": "z"}))


def test_classifier_selects_columns_by_name():
    arguments, queries = classifier.make_arguments(), add_labels(classifier.QUERIES)
    model = pickle.loads(
        pickle.dumps(classifier.fit_classifier(**arguments | {"x": add_labels(arguments["x"])}))
    )
    expected = model.log_sources(classifier.QUERIES)
    assert_array_equal(model.log_sources(reverse_columns(queries)), expected)
    with pytest.raises(ValueError, match=r"lacks \['a'\]"):
        model.log_sources(queries.rename(columns={"a": "z"}))


def test_robust_mixture_removes_rows_with_masked_labels():
    mask = np.arange(robust.ROW_COUNT) < 7
    labels = np.ma.masked_array(np.where(mask, -9999, robust.VALID_ARGUMENTS["labels"]), mask)
    actual = dj.fit_robust_mixture(**robust.VALID_ARGUMENTS | {"labels": labels})
    expected = dj.fit_robust_mixture(
        **robust.VALID_ARGUMENTS
        | {"sample_weights": robust.VALID_ARGUMENTS["sample_weights"] * ~mask}
    )
    assert_array_equal(actual.losses, expected.losses)


def test_robust_mixture_raises_on_different_column_orders():
    predictions, logs = (
        add_labels(robust.VALID_ARGUMENTS[name]) for name in ("predictions", "log_sources")
    )
    with pytest.raises(ValueError, match="same columns"):
        dj.fit_robust_mixture(
            **robust.VALID_ARGUMENTS
            | {"predictions": predictions[::-1], "log_sources": reverse_columns(logs)}
        )


@pytest.mark.parametrize(
    ("function", "arguments", "first", "second"),
    [
        (dj.fit_robust_mixture, robust.VALID_ARGUMENTS, "predictions", "labels"),
        (dj.fit_robust_mixture, robust.VALID_ARGUMENTS, "domains", "sample_weights"),
        (dj.fit_mixture_from_samples, samples.make_arguments(2.0), "log_sources", "log_target"),
        (classifier.fit_classifier, classifier.make_arguments(), "x", "domains"),
        (classifier.cross_fit, classifier.make_arguments(), "x", "sample_weights"),
        (
            dj.renyi_divergence_from_samples,
            continuous.make_samples() | {"alpha": 2},
            "log_p",
            "log_q",
        ),
    ],
)
def test_conflicting_row_indexes_raise(function, arguments, first, second):
    table = pd.DataFrame(arguments[first]).squeeze()
    with pytest.raises(ValueError, match=f"{first} and {second} have different indexes"):
        function(**arguments | {first: table, second: pd.Series(arguments[second])[::-1]})


def test_duplicate_labels_raise():
    with pytest.raises(ValueError, match="p has duplicate labels"):
        dj.renyi_divergence(pd.Series([1, 2], ["a", "a"]), pd.Series([1, 2], ["a", "b"]), 1)


@pytest.mark.parametrize("column", [["1", "2"], pd.to_datetime(["2020", "2021"])])
def test_string_or_datetime_column_raises_error_that_names_it(column):
    frame = pd.DataFrame({"a": [1.0, 2.0], "b": column})
    with pytest.raises(TypeError, match="column 'b'"):
        dj.fit_domain_classifier(frame, [0, 1], num_domains=2)
    with pytest.raises(TypeError, match="column 'b'"):
        dj.fit_mixture(pd.Series([1, 2])[::-1], frame, 1)
