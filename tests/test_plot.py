"""The data of each plot, against NumPy. Results are constructed directly, without a solver."""

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

import discjax as dj
from discjax import plot

RNG = np.random.default_rng(0)
SOURCE, TARGET = RNG.normal(size=(20, 3)), RNG.normal(1, size=(15, 3))
WEIGHTS = np.arange(20.0)
P, SOURCES = np.array([1.0, 2.0, 1.0]), np.array([[6.0, 0.0], [3.0, 1.0], [1.0, 1.0]])
LIMITS = {"xlim": (-1, 1), "ylim": (0, 4)}


@pytest.fixture
def ax():
    return Figure().subplots()


def make_result(**fields):
    return dj.DiscrepancyResult(**dict.fromkeys(dj.DiscrepancyResult._fields))._replace(**fields)


def make_result_with_history(*rows):
    return make_result(history=dj.History(*np.array(rows, float)))


def compute_log_sources(points):
    return np.column_stack([-40 * points[:, 0], 40 * points[:, 0]])


def test_areas_follow_the_weights_in_the_chosen_columns(ax):
    weights = WEIGHTS.copy()
    assert plot.weights(SOURCE, TARGET, weights, columns=(2, 0), ax=ax) is ax
    _, target, weighted = ax.collections
    np.testing.assert_array_equal(target.get_offsets(), TARGET[:, [2, 0]])
    np.testing.assert_array_equal(weighted.get_offsets(), SOURCE[:, [2, 0]])
    np.testing.assert_allclose(weighted.get_sizes() / weighted.get_sizes().max(), WEIGHTS / 19)
    np.testing.assert_array_equal(weights, WEIGHTS)


def test_one_column_gives_histograms_and_ignores_padding(ax):
    plot.weights([[0.0], [30.0], [np.nan]], [[10.0]], [3, 1, 0], ax=ax)
    x, height = ax.patches[-1].get_xy().T
    assert (height[x < 2].max(), height[x > 28].max()) == pytest.approx((0.75, 0.25))


def test_without_axes_a_new_figure_is_made():
    first, second = (plot.weights(SOURCE, TARGET, WEIGHTS) for _ in range(2))
    assert first.figure is not second.figure
    pyplot.close("all")


@pytest.mark.parametrize("source_weights", [None, WEIGHTS[::-1]])
def test_spectrum_is_that_of_the_normalized_weights(ax, source_weights):
    target_weights = np.arange(15.0)
    plot.spectrum(
        SOURCE, TARGET, WEIGHTS, source_weights=source_weights, target_weights=target_weights, ax=ax
    )
    for line, z in zip(
        ax.lines, [np.ones(20) if source_weights is None else source_weights, WEIGHTS], strict=True
    ):
        matrix = (TARGET.T * target_weights) @ TARGET / target_weights.sum() - (
            SOURCE.T * z
        ) @ SOURCE / z.sum()
        np.testing.assert_allclose(line.get_ydata(), np.linalg.eigvalsh(matrix)[::-1], atol=1e-5)
        assert line.get_label().endswith(f"{np.linalg.norm(matrix, 2):.3g}")


def test_convergence_drops_the_padding(ax):
    plot.convergence(
        make_result_with_history([0, 5, np.nan], [3, 2, np.nan], [0, 1, np.nan]), ax=ax
    )
    assert [line.get_xydata().tolist() for line in ax.lines] == [[[0, 3], [5, 2]], [[0, 0], [5, 1]]]


@pytest.mark.parametrize("batched", [False, True])
def test_tradeoff_is_sorted_by_size(ax, batched):
    results = [
        make_result(effective_size=n, value=v, initial_value=4.0) for n, v in [(9, 3), (2, 1)]
    ]
    if batched:
        results = jax.tree.map(lambda *leaves: np.array(leaves), *results)
    curve, before = plot.tradeoff(results, ax=ax).lines
    assert curve.get_xydata().tolist() == [[2, 1], [9, 3]]
    assert list(before.get_ydata()) == [4, 4]


@pytest.mark.parametrize("log_space", [False, True])
def test_divergence_mixes_the_normalized_sources(ax, log_space):
    with np.errstate(divide="ignore"):
        arguments = (np.log(P) - 500, np.log(SOURCES) - 900) if log_space else (P, SOURCES)
        (line,) = plot.divergence(*arguments, 2, base=2, log_space=log_space, ax=ax).lines
        mixture_weights, bits = line.get_data()
        mixtures = np.outer(mixture_weights, [0.6, 0.3, 0.1]) + np.outer(
            1 - mixture_weights, [0, 0.5, 0.5]
        )
        expected = np.log2(np.sum((P / 4) ** 2 / mixtures, axis=1))
    assert expected[0] == np.inf
    np.testing.assert_allclose(bits, expected, rtol=1e-4)
    assert "bits" in ax.get_ylabel()


def test_divergence_aligns_series_by_label(ax):
    target = pd.Series(list("bbba")).value_counts()
    sources = pd.DataFrame([[0.6, 0.2], [0.3, 0.4], [0.1, 0.4]], index=list("abc"))
    mixture_weights, nats = plot.divergence(target, sources, 2, ax=ax).lines[0].get_data()
    mixtures = np.outer(mixture_weights, sources[0]) + np.outer(1 - mixture_weights, sources[1])
    expected = np.log(np.sum(np.square([0.25, 0.75, 0]) / mixtures, axis=1))
    np.testing.assert_allclose(nats, expected, rtol=1e-4)


def test_regions_have_source_colors_and_a_boundary_set_by_the_weights(ax):
    plot.regions(compute_log_sources, [np.exp(20), 1], **LIMITS, eta=0, ax=ax)
    (image,) = ax.images
    left, right = (to_rgb(patch.get_facecolor()) for patch in ax.get_legend().get_patches())
    pixels = np.asarray(image.get_array())
    np.testing.assert_allclose(pixels[0, [0, -1]], [left, right], atol=1e-5)
    nearer_left = np.abs(pixels - left).sum(axis=2) < np.abs(pixels - right).sum(axis=2)
    assert nearer_left.mean() == 0.625  # the sources' weights are equal where 80 x = 20
    assert image.get_extent() == [-1, 1, 0, 4]


def test_regions_have_origin_at_the_lower_edge(ax):
    plot.regions(lambda points: compute_log_sources(points[:, ::-1] - 1), [1, 1], **LIMITS, ax=ax)
    (image,) = ax.images
    below = to_rgb(ax.get_legend().get_patches()[0].get_facecolor())
    assert image.origin == "lower"
    assert np.isclose(image.get_array(), below, atol=0.2).all(axis=2)[:49].all()
    assert not np.isclose(image.get_array(), below, atol=0.2).all(axis=2)[51:].any()


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (lambda: plot.weights(SOURCE, TARGET[:, :2], WEIGHTS), "3 columns, but target has 2"),
        (lambda: plot.weights(SOURCE[:, 0], TARGET, WEIGHTS), "source must be 2-dimensional"),
        (lambda: plot.weights(SOURCE, TARGET, WEIGHTS[1:]), r"weights must have shape \(20,\)"),
        (lambda: plot.weights(SOURCE, TARGET, WEIGHTS - 1), "non-negative"),
        (lambda: plot.weights(SOURCE, TARGET, WEIGHTS * np.nan), "finite"),
        (lambda: plot.weights(SOURCE, TARGET, WEIGHTS, columns=(0, 3)), "two indices"),
        (lambda: plot.spectrum(SOURCE, TARGET, 0 * WEIGHTS), "not all zero"),
        (lambda: plot.spectrum(SOURCE, TARGET * np.nan, WEIGHTS), "holds NaN or infinity"),
        (lambda: plot.convergence(make_result_with_history([], [], [])), "history=100"),
        (lambda: plot.convergence(make_result_with_history([[0]], [[1]], [[0]])), "a batch"),
        (lambda: plot.tradeoff([]), "empty"),
        (lambda: plot.divergence(P, SOURCES[:, :1], 2), "2 columns"),
        (lambda: plot.divergence(P, -SOURCES, 2, base=2), "log_space=True"),
        (lambda: plot.regions(compute_log_sources, [1, 1, 1], **LIMITS), r"shape \(2,\)"),
        (lambda: plot.regions(lambda points: points * np.nan, [1, 1], **LIMITS), "NaN"),
    ],
)
def test_invalid_input_raises_with_the_cause_and_opens_no_figure(draw, cause):
    with pytest.raises(ValueError, match=cause):
        draw()
    assert pyplot.get_fignums() == []


@pytest.mark.parametrize("draw", [plot.weights, plot.spectrum])
def test_frames_with_reordered_columns_raise(draw, ax):
    frame = pytest.importorskip("pandas").DataFrame
    source, target = frame(SOURCE, columns=list("abc")), frame(TARGET, columns=list("abc"))
    assert draw(source, target, WEIGHTS, ax=ax) is ax
    with pytest.raises(ValueError, match="same order"):
        draw(source, target[list("cba")], WEIGHTS, ax=ax)


def test_regions_raise_if_log_sources_is_not_callable():
    with pytest.raises(TypeError, match="must be a function"):
        plot.regions(SOURCES, [1, 1], **LIMITS)
