"""Each experiment runs from the command line, and its figures show the results in its JSON file."""

import json
from operator import itemgetter

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread
from numpy.testing import assert_allclose

from scripts.experiments import sentiment_data, sources
from scripts.experiments.__main__ import main
from scripts.experiments.sources import ReviewModels


def get_lines(ax):
    """Return the (x, y) arrays of the labeled lines, by label."""
    lines = (line for line in ax.lines if not line.get_label().startswith("_"))
    return {line.get_label(): line.get_xydata().T for line in lines}


def assert_band_equal(band, x, lower, upper):
    vertices = band.get_paths()[0].vertices
    heights = [vertices[vertices[:, 0] == position, 1] for position in x]
    assert_allclose([list(map(min, heights)), list(map(max, heights))], [lower, upper])


def assert_lines_and_bands_equal(ax, x, summaries):
    """Assert that `ax` has one line per mean, in a band of one standard deviation."""
    lines = get_lines(ax)
    assert list(lines) == list(summaries)
    for band, (name, summary) in zip(ax.collections, summaries.items(), strict=True):
        mean, std = np.array(summary["mean"]), np.array(summary["std"])
        assert_allclose(lines[name], [x, mean])
        assert_band_equal(band, x, mean - std, mean + std)


def assert_error_bars_equal(container, mean, std):
    points, _, (bars,) = container.lines
    assert_allclose(points.get_xydata()[:, 1], mean)
    segments = np.array(bars.get_segments())  # Some points may have no bar.
    indices = np.searchsorted(points.get_xydata()[:, 0], segments[:, 0, 0])
    expected = np.column_stack([np.subtract(mean, std), np.add(mean, std)])
    assert_allclose(segments[..., 1], expected[indices])


def check_gaussians_figure(figure, results):
    error_ax, divergence_ax = figure.axes
    assert_lines_and_bands_equal(error_ax, results["weights"], results["errors"])
    lines = get_lines(divergence_ax)
    assert list(lines) == ["Order 1", "Order 2"]
    for order in (1, 2):
        actual = np.interp(results["weights"], *lines[f"Order {order}"])
        assert_allclose(actual, results["divergences"][f"D_{order}, bits"], atol=1e-5)


def check_mixed_sources_figure(figure, results):
    (ax,) = figure.axes
    for container, (name, curve) in zip(ax.containers, results["curves"].items(), strict=True):
        assert container.get_label() == name
        assert_allclose(container.lines[0].get_xydata()[:, 0], results["weights"])
        assert_error_bars_equal(container, curve["mean"], curve["std"])
    pooled = results["errors"][sources.MIXED_SETTING]["Pooled model"]
    assert_allclose(get_lines(ax)["Pooled model"][1], pooled["mean"])


def check_source_pairs_figure(figure, results):
    (ax,) = figure.axes
    pairs = [label.get_text() for label in ax.get_xticklabels()]
    assert [sources.MIXED_SETTING, *pairs] == list(results["errors"])
    assert len(ax.containers) == 7
    for container in ax.containers:
        name = container.get_label()
        method = f"{name}, even" if name in sources.DENSITY_MODELS else name
        mean, std = ([results["errors"][p][method][key] for p in pairs] for key in ("mean", "std"))
        assert_allclose(container.lines[0].get_xydata()[:, 0].round(), ax.get_xticks())
        assert_error_bars_equal(container, mean, std)


def check_reweighting_figure(figure, results):
    for ax, (pair, summaries) in zip(figure.axes, results["errors"].items(), strict=True):
        assert ax.get_title() == pair
        assert_lines_and_bands_equal(ax, results["sizes"]["unlabelled"], summaries)


def check_guarantee_figure(figure, results):
    (ax,) = figure.axes
    lines = {label.split()[0]: line for label, line in get_lines(ax).items()}
    x = 1 / np.array(results["epsilons"])
    assert_allclose(lines["Theorem:"], [x, results["theorem"]])
    for band, (name, steps) in zip(ax.collections, results["steps"].items(), strict=True):
        assert_allclose(lines[name], [x, np.median(steps, axis=0)])
        assert_band_equal(band, x, np.min(steps, axis=0), np.max(steps, axis=0))


def assert_convergence_equal(ax, results):
    lines = get_lines(ax)
    assert_allclose(lines["Value"][1, -1], results["value"], rtol=1e-4)
    assert_allclose(lines["Lower bound"][1, -1], results["lower_bound"], rtol=1e-4)


def check_overview_figure(figure, results):
    assert_convergence_equal(figure.axes[1], results)


def check_gallery_figure(figure, results):
    axes = {ax.get_title(): ax for ax in figure.axes}
    assert_convergence_equal(axes["convergence"], results)
    norms = [np.abs(eigenvalues).max() for _, eigenvalues in get_lines(axes["spectrum"]).values()]
    assert_allclose(norms, [results["initial_value"], results["value"]], rtol=1e-4)
    tradeoff = get_lines(axes["tradeoff"])
    assert_allclose(tradeoff["Before"][1], results["initial_value"], rtol=1e-6)
    expected_point = pytest.approx([results["effective_size"], results["value"]])
    assert expected_point in tradeoff["Reweighted"].T.tolist()


def check_timing_figure(figure, results):
    """Each solver has a labeled line of its finished solves, then a line of its stopped solves."""
    lines, actual = figure.axes[0].lines, set()
    for finished, stopped in zip(lines[:-1:2], lines[1::2], strict=True):
        for status, line in [("ok", finished), ("stopped", stopped)]:
            points = line.get_xydata().tolist()
            actual |= {(finished.get_label(), status, x, y) for x, y in points if not np.isnan(y)}
    get_point = itemgetter("solver", "status", "rows", "seconds")
    assert actual == {get_point(timing) for timing in results["timings"] if timing["seconds"]}


FIGURE_CHECKS = {
    "gaussians": {"gaussians": check_gaussians_figure},
    "sources": {
        "sources-mixed": check_mixed_sources_figure,
        "sources-pairs": check_source_pairs_figure,
    },
    "reweighting": {"reweighting": check_reweighting_figure},
    "guarantee": {"guarantee": check_guarantee_figure},
    "pictures": {"overview": check_overview_figure, "plots": check_gallery_figure},
    "timing": {"timing": check_timing_figure},
}


@pytest.fixture
def run_experiment(tmp_path, capsys, monkeypatch):
    """Return a function that runs an experiment, checks its figures, and returns its JSON."""
    figures, save_figure = {}, Figure.savefig

    def record_figure(figure, path, **options):
        figures[path.stem] = figure
        save_figure(figure, path, **options)

    monkeypatch.setattr(Figure, "savefig", record_figure)

    def run_experiment(name, *options):
        figures.clear()
        output_directory = tmp_path / "out"
        main([name, *(options or ["--quick"]), "--output", str(output_directory)])
        assert "100%" in capsys.readouterr().err
        results = json.loads((output_directory / f"{name}.json").read_text())
        assert figures.keys() == FIGURE_CHECKS[name].keys()
        for figure_name, check_figure in FIGURE_CHECKS[name].items():
            assert imread(output_directory / f"{figure_name}.png")[..., :3].std() > 0.05
            check_figure(figures[figure_name], results)
        return results

    return run_experiment


@pytest.mark.slow
def test_gaussians_are_reproducible_and_optimal_at_uniform_weights(run_experiment):
    results = run_experiment("gaussians")
    assert run_experiment("gaussians") == results
    assert run_experiment("gaussians", "--quick", "--seed", "1")["errors"] != results["errors"]
    # The expected values are from an independent quadrature.
    assert results["best"] == pytest.approx({"weight": 0.5, "bits": 0.0510}, abs=2e-4)
    assert results["divergences"]["D_2, bits"][:11:5] == pytest.approx(
        [1.0702, 0.1484, 0.0510], abs=2e-4
    )
    weighted = results["errors"]["Distribution-weighted, margins"]["mean"]
    plain = results["errors"]["Plain average, margins"]["mean"]
    assert weighted[::20] == pytest.approx(plain[::20], rel=1e-5)  # both are the base models
    assert weighted[10] < min(weighted[5], weighted[15], plain[10] / 2)


@pytest.mark.slow
def test_combined_sources_have_lower_error_than_either_source(run_experiment, monkeypatch):
    evaluate_sources, overlaps = ReviewModels.evaluate_sources, []

    def record_overlap(models, training, test):
        overlaps.append(np.isin(test, training).sum())
        return evaluate_sources(models, training, test)

    monkeypatch.setattr(ReviewModels, "evaluate_sources", record_overlap)
    results = run_experiment("sources")
    assert len(results["errors"]) == 7
    assert overlaps == [0] * 28  # 7 settings, 2 repeats, test and validation rows
    mixed = {
        name: error["mean"] for name, error in results["errors"][sources.MIXED_SETTING].items()
    }
    single_source_errors = [mixed["Second source"], mixed["First source"]]
    for kind in ["Bigrams", "Tempered bigrams", "Classifier"]:
        curve = results["curves"][kind]["mean"]
        assert curve[::10] == pytest.approx(
            [single_source_errors[0], mixed[f"{kind}, even"], single_source_errors[1]], rel=1e-4
        )
        assert mixed[f"{kind}, even"] < min(*single_source_errors, mixed["Plain average"])
    assert max(mixed["Bigrams, fitted"], mixed["Bigrams, robust"]) < min(single_source_errors)


def test_training_and_test_rows_are_disjoint():
    rng = np.random.default_rng(0)
    corpus = sentiment_data.build_corpus(sentiment_data.generate_reviews(rng))
    shuffled = corpus.shuffle_by_domain(rng)
    assert all(np.any(np.diff(rows) < 0) for rows in shuffled)

    def count_rows_by_domain(split):
        parts = [*split.sources, split.test]
        assert len(np.unique(np.concatenate(parts))) == sum(map(len, parts))
        return [np.bincount(corpus.domains[rows], minlength=4).tolist() for rows in parts]

    # The order is books, dvd, electronics, kitchen.
    mixed = sources.make_mixed_split(shuffled, 20, rng)
    assert count_rows_by_domain(mixed) == [[0, 20, 20, 20], [20, 0, 20, 20], [20, 20, 20, 20]]
    pairs = {
        name: count_rows_by_domain(split)
        for name, split in sources.make_pair_splits(shuffled, 50, 30).items()
    }
    assert len(pairs) == 6
    assert pairs["D, K"] == [[0, 50, 0, 0], [0, 0, 0, 50], [30, 0, 30, 0]]


@pytest.mark.slow
def test_reweighting_covers_every_pair_and_method(run_experiment):
    errors = run_experiment("reweighting")["errors"]
    assert len(errors) == 12
    for methods in errors.values():
        means = {name: error["mean"][0] for name, error in methods.items()}
        assert min(means, key=means.get) == "Trained on the target"
        weighted = ["Uniform weights", "Plain discrepancy", "Kernel mean matching"]
        assert len({means[name] for name in weighted}) == 3
        assert means["ReweightedRegressor"] < 1.2 * means["Uniform weights"]


@pytest.mark.slow
def test_algorithm_2_meets_theoretical_step_bound(run_experiment):
    results = run_experiment("guarantee")
    (epsilon,), (step_bound,) = results["epsilons"], results["theorem"]
    assert step_bound == np.ceil(np.sqrt(8 * 4 * np.log(4)) / epsilon)
    reached, certified = (np.array(results["steps"][name]) for name in ["Reached", "Certified"])
    assert np.all((reached >= 1) & (reached <= certified) & (certified <= step_bound))


@pytest.mark.slow
def test_pictures_show_a_converged_solve(run_experiment):
    results = run_experiment("pictures")
    assert results["value"] == pytest.approx(results["lower_bound"], rel=0.02)
    assert results["value"] < 0.9 * results["initial_value"]


def test_timing_distinguishes_finished_stopped_and_failed_solves(run_experiment, tmp_path):
    rows = [
        {"rows": 50, "solver": "scs", "peer": True, "status": "stopped", "stopped_at": 60},
        {"rows": 25, "solver": "scs", "peer": True, "status": "ok", "seconds": 2},
        {"rows": 25, "solver": "dsdp", "peer": True, "status": "memory"},
    ]
    (tmp_path / "kernels.json").write_text(json.dumps({"race": rows}))
    timings = run_experiment("timing", "--results", str(tmp_path / "kernels.json"))["timings"]
    assert [timing["seconds"] for timing in timings] == [60, 2, None]
    assert all(
        timing["solver"].startswith("Synthetic") for timing in run_experiment("timing")["timings"]
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [("{", "not the output of"), ("{}", "'race'"), ('{"race": []}', "contains no timings")],
)
def test_timing_rejects_invalid_results_file(run_experiment, tmp_path, content, cause):
    (tmp_path / "kernels.json").write_text(content)
    with pytest.raises(SystemExit, match=cause):
        run_experiment("timing", "--results", str(tmp_path / "kernels.json"))


@pytest.mark.parametrize("name", ["sources", "reweighting"])
def test_too_few_reviews_are_rejected(run_experiment, tmp_path, name):
    for domain in sentiment_data.REVIEW_DOMAINS:
        (tmp_path / f"{domain}.jsonl").write_text(json.dumps({"text": f"a {domain}", "rating": 1}))
    with pytest.raises(SystemExit, match=r"each domain needs \d+ distinct reviews"):
        run_experiment(name, "--data", str(tmp_path))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["sources"], "--data --quick is required"), (["gaussians", "--repeats", "1"], "at least 2")],
)
def test_invalid_option_error_names_cause(arguments, cause, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert cause in capsys.readouterr().err
