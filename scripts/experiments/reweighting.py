"""The slides' sentiment regression: error against the number of unlabeled target reviews."""

import argparse
import warnings
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import Ridge

import discjax as dj
from benchmarks.harness.arguments import make_integer_parser
from benchmarks.harness.report import format_number, format_table
from benchmarks.problems.datasets import REVIEW_DOMAINS
from discjax.estimators import OverlapWarning, ReweightedRegressor
from scripts.experiments import common, sentiment_data

STYLES = {
    "Uniform weights": {"color": "0.4", "linestyle": "--"},
    "Plain discrepancy": {"color": "C3", "marker": "o"},
    "Kernel mean matching": {"color": "C1", "marker": "s"},
    "ReweightedRegressor": {"color": "C0", "marker": "o"},
    "Trained on the target": {"color": "C2", "linestyle": "--"},
}


class SampleSizes(NamedTuple):
    """The numbers of labeled, unlabeled and test reviews."""

    labeled: int
    unlabeled: tuple[int, ...]
    test: int


FULL_SIZES = SampleSizes(labeled=500, unlabeled=(30, 100, 300, 900), test=1000)
QUICK_SIZES = SampleSizes(labeled=40, unlabeled=(40,), test=40)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the experiment's options."""
    sentiment_data.add_data_option(parser)
    common.add_repeats_option(parser, 10)
    parser.add_argument(
        "--words",
        type=make_integer_parser(1),
        default=300,
        help="the number of most frequent words to use as columns (default: %(default)s)",
    )


def run_command(options: argparse.Namespace) -> common.ExperimentReport:
    """Evaluate every ordered pair of domains on each random split."""
    corpus = sentiment_data.load_corpus(options)
    sizes = QUICK_SIZES if options.quick else FULL_SIZES
    corpus.require_domain_size(sizes.test + max(sizes.labeled, *sizes.unlabeled))
    frequency = np.ravel(corpus.counts.sum(axis=0))
    counts = corpus.counts[:, np.argsort(-frequency, kind="stable")[: options.words]]
    trials: dict[str, list[dict[str, list[float]]]] = {}
    weight_statistics = []
    for rng in common.spawn_generators(options, "Reweighting"):
        domains = zip(REVIEW_DOMAINS, corpus.shuffle_by_domain(rng), strict=True)
        for (source_name, source), (target_name, target) in permutations(domains, 2):
            trial_errors, trial_statistics = run_trial(
                counts, corpus.ratings, source, target, sizes
            )
            trials.setdefault(f"{source_name} to {target_name}", []).append(trial_errors)
            weight_statistics += trial_statistics

    errors = {pair: common.stack_trials(pair_trials) for pair, pair_trials in trials.items()}
    means = {name: values.mean() for name, values in common.stack_trials(weight_statistics).items()}
    results = {
        "repeats": common.get_repeat_count(options),
        "words": counts.shape[1],
        "sizes": dict(zip(("labelled", "unlabelled", "test"), sizes, strict=True)),
        "weights": means,
        "errors": {
            pair: {name: common.summarize_trials(values) for name, values in methods.items()}
            for pair, methods in errors.items()
        },
    }
    figures = {"reweighting": draw_figure(errors, sizes.unlabeled)}
    rows = [[name, format_number(mean)] for name, mean in means.items()]
    tables = [
        *format_tables(errors, sizes.unlabeled),
        format_table(["The weights", "Mean of all fits"], rows),
    ]
    return common.ExperimentReport(results, figures, tables)


def run_trial(
    counts: sparse.csr_matrix,
    ratings: np.ndarray,
    source: np.ndarray,
    target: np.ndarray,
    sizes: SampleSizes,
) -> tuple[dict[str, list[float]], list[dict[str, Any]]]:
    """Return each method's error, and statistics of the weights, at each unlabeled sample size.

    `source` and `target` are the row indices of two domains, in random order.
    """
    source, test, pool = source[: sizes.labeled], target[: sizes.test], target[sizes.test :]
    tfidf = TfidfTransformer(sublinear_tf=True).fit(counts[source])

    def compute_features(rows: np.ndarray) -> np.ndarray:
        return tfidf.transform(counts[rows]).toarray()

    x, y, x_test = compute_features(source), ratings[source], compute_features(test)
    x_target = compute_features(pool[: max(sizes.unlabeled)])
    labeled_target = pool[: sizes.labeled]

    def fit_weighted_ridge(result: dj.DiscrepancyResult) -> Ridge:
        return Ridge().fit(x, y, sample_weight=len(x) * np.asarray(result.weights))

    uniform_model = Ridge().fit(x, y)
    target_model = Ridge().fit(compute_features(labeled_target), ratings[labeled_target])
    errors: dict[str, list[float]] = {name: [] for name in STYLES}
    weight_statistics = []
    for target_size in sizes.unlabeled:
        # The other target rows get weight 0, so that every count uses the same compiled program.
        target_mask = np.arange(len(x_target)) < target_size
        solve = partial(dj.minimize_discrepancy, x, x_target, target_weights=target_mask)
        with warnings.catch_warnings(action="ignore", category=OverlapWarning):
            warnings.filterwarnings("ignore", ".*Frobenius")
            spectral_result, frobenius_result = solve(), solve(solver=dj.solvers.Frobenius())
            estimator = ReweightedRegressor(Ridge()).fit(x, y, X_target=x_target[:target_size])
        models = (
            uniform_model,
            fit_weighted_ridge(spectral_result),
            fit_weighted_ridge(frobenius_result),
            estimator,
            target_model,
        )
        for name, model in zip(STYLES, models, strict=True):
            errors[name].append(
                common.compute_mean_squared_error(model.predict(x_test), ratings[test])
            )
        relative_value = spectral_result.value / spectral_result.initial_value
        weight_statistics.append(
            {
                "Plain discrepancy: after over before": relative_value,
                "Plain discrepancy: effective size": spectral_result.effective_size,
                "Kernel mean matching: effective size": frobenius_result.effective_size,
                "ReweightedRegressor: kept uniform weights": np.allclose(estimator.weights_, 1),
            }
        )
    return errors, weight_statistics


def draw_figure(errors: dict[str, dict[str, np.ndarray]], target_sizes: tuple[int, ...]) -> Figure:
    """Draw one panel per pair of domains, with one row of panels per source."""
    figure, axes = common.create_figure(4, 3, size=(9, 8.4), sharex=True, sharey="row")
    for ax, (pair, methods) in zip(axes.flat, errors.items(), strict=True):
        for name, values in methods.items():
            common.draw_band(ax, target_sizes, values, label=name, markersize=3, **STYLES[name])
        ax.set_title(pair, fontsize="medium")
    ax.set_xscale("log")
    ax.set_xticks(target_sizes, map(str, target_sizes))
    ax.set_xticks([], minor=True)
    figure.supxlabel("Unlabeled target reviews", fontsize="medium")
    figure.supylabel("Mean squared error on the target", fontsize="medium")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def format_tables(
    errors: dict[str, dict[str, np.ndarray]], target_sizes: tuple[int, ...]
) -> list[str]:
    """Format each pair's errors at the largest target size, and the ratios to uniform weights."""
    pair_rows = [
        [pair, *(f"{values[:, -1].mean():.3f}" for values in methods.values())]
        for pair, methods in errors.items()
    ]
    ratio_rows = []
    for name in list(STYLES)[1:]:
        ratios = [
            methods[name].mean(0) / methods["Uniform weights"].mean(0)
            for methods in errors.values()
        ]
        cells = (
            f"{pair_ratios.mean():.3f} ({pair_ratios.min():.3f} to {pair_ratios.max():.3f})"
            for pair_ratios in np.transpose(ratios)
        )
        ratio_rows.append([name, *cells])
    return [
        format_table([f"Error with {target_sizes[-1]} unlabeled", *STYLES], pair_rows),
        format_table(
            ["Over uniform weights: mean (range) of pairs", *map(str, target_sizes)], ratio_rows
        ),
    ]
