"""Figures 1(b) and 1(c) of the Rényi paper: two sources of product reviews, combined."""

import argparse
from itertools import combinations
from typing import Any, NamedTuple, Self

import numpy as np
from matplotlib.figure import Figure
from scipy import sparse
from sklearn.svm import SVR

import discjax as dj
from benchmarks.harness.report import format_table
from benchmarks.problems.datasets import REVIEW_DOMAINS
from scripts.experiments import common, sentiment_data
from scripts.experiments.common import MIXTURE_WEIGHTS, compute_mean_squared_error
from scripts.experiments.sentiment_data import Corpus

DENSITY_MODELS = ("Bigrams", "Tempered bigrams", "Classifier")
MIXED_SETTING = "EKD, EKB"  # Figure 1(b), named by the initials of each source's domains
_MIXED_ROW_COUNT = 667  # per domain in each source and in the test: the paper's 2,000 and 2,666
_PAIR_ROW_COUNT = 1000  # per domain, in Figure 1(c)
_SVR_COST = 0.01  # small, because vectors of raw counts have large norms
_CLASSIFIER_REGULARIZATION = 100.0  # large, because there are as many words as reviews
_KNESER_NEY_DISCOUNT = 0.75
_COLORS = {
    "First source": "0.75",
    "Second source": "0.55",
    "Plain average": "C1",
    "Bigrams": "C0",
    "Tempered bigrams": "C9",
    "Classifier": "C2",
    "Pooled model": "C3",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the experiment's options."""
    sentiment_data.add_data_option(parser)
    common.add_repeats_option(parser, 100)


def run_command(options: argparse.Namespace) -> common.ExperimentReport:
    """Evaluate every setting on each random split."""
    corpus = sentiment_data.load_corpus(options)
    # Electronics and kitchen occur in both sources and the test, so each is split in three.
    mixed_row_count = min(_MIXED_ROW_COUNT, min(corpus.domain_sizes.values()) // 3)
    # A quick run uses one shape for all settings, so that JAX compiles once.
    pair_row_count = 3 * mixed_row_count if options.quick else _PAIR_ROW_COUNT
    pair_test_row_count = 2 * mixed_row_count if options.quick else _PAIR_ROW_COUNT
    corpus.require_domain_size(pair_row_count)
    models = ReviewModels(corpus)
    trials: dict[str, list[TrialErrors]] = {}
    for rng in common.spawn_generators(options, "Sources"):
        shuffled = corpus.shuffle_by_domain(rng)
        splits = {MIXED_SETTING: make_mixed_split(shuffled, mixed_row_count, rng)}
        splits |= make_pair_splits(shuffled, pair_row_count, pair_test_row_count)
        for name, split in splits.items():
            trials.setdefault(name, []).append(models.run_trial(split))

    errors = {
        name: common.stack_trials([trial.errors for trial in trials[name]]) for name in trials
    }
    curves = common.stack_trials([trial.curves for trial in trials[MIXED_SETTING]])
    results = {
        "repeats": common.get_repeat_count(options),
        "reviews": corpus.domain_sizes,
        "vocabulary": corpus.counts.shape[1],
        "mixed_rows": {"source": 3 * mixed_row_count, "test": 4 * mixed_row_count},
        "pair_rows": {"source": pair_row_count, "test": 2 * pair_test_row_count},
        "errors": {
            name: {method: common.summarize_trials(values) for method, values in methods.items()}
            for name, methods in errors.items()
        },
        "weights": MIXTURE_WEIGHTS.tolist(),
        "curves": {name: common.summarize_trials(values) for name, values in curves.items()},
    }
    figures = {
        "sources-mixed": draw_mixed_figure(curves, errors[MIXED_SETTING]["Pooled model"]),
        "sources-pairs": draw_pairs_figure(
            {name: errors[name] for name in errors if name != MIXED_SETTING}
        ),
    }
    return common.ExperimentReport(results, figures, format_tables(errors))


class Split(NamedTuple):
    """Disjoint row indices of the corpus: those of each source, in random order, and the test."""

    sources: tuple[np.ndarray, np.ndarray]
    test: np.ndarray


class TrialErrors(NamedTuple):
    """Each method's test error, and each combining rule's at every one of `MIXTURE_WEIGHTS`."""

    errors: dict[str, float]
    curves: dict[str, list[float]]


class ReviewModels:
    """Base models and density models of a corpus, with the precomputed data that trials share."""

    def __init__(self, corpus: Corpus) -> None:
        self.counts, self.ratings = corpus.counts, corpus.ratings
        self.word_indicators = (corpus.counts > 0).astype(np.float32)
        self.lengths = np.array([len(text) for text in corpus.words])
        self.bigrams = BigramCounts.from_texts(corpus.words, corpus.counts.shape[1] + 1)
        dense = corpus.counts.astype(np.float32).toarray()
        self.gram = dense @ dense.T

    def predict_ratings(self, training: np.ndarray, test: np.ndarray) -> np.ndarray:
        """Predict the test ratings with a linear SVR, clipped to [1, 5] to bound the loss."""
        model = SVR(kernel="precomputed", C=_SVR_COST)
        model.fit(self.gram[np.ix_(training, training)], self.ratings[training])
        coefficients = model.dual_coef_[0] @ self.counts[training[model.support_]]
        return np.clip(self.counts[test] @ coefficients + model.intercept_, 1, 5)

    def evaluate_sources(
        self, sources: tuple[np.ndarray, ...], test: np.ndarray
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Return each source's predictions at the test rows, and its log-densities by model."""
        predictions = np.column_stack([self.predict_ratings(rows, test) for rows in sources])
        bigrams = np.column_stack(
            [self.bigrams.compute_log_density(rows)[test] for rows in sources]
        )
        classifier = dj.fit_domain_classifier(
            self.word_indicators[np.concatenate(sources)],
            _make_domain_labels(sources),
            num_domains=len(sources),
            regularization=_CLASSIFIER_REGULARIZATION,
        )
        tempered = bigrams / np.sqrt(self.lengths[test])[:, None]
        log_densities = bigrams, tempered, classifier.log_sources(self.word_indicators[test])
        return predictions, dict(zip(DENSITY_MODELS, log_densities, strict=True))

    def fit_robust_weights(self, sources: tuple[np.ndarray, ...]) -> dict[str, Any]:
        """Fit the robust mixture weights on a held-out quarter of each source.

        Models and densities overfit their training rows, so they are refitted without that quarter.
        """
        validation_rows, training_rows = zip(
            *(np.split(rows, [len(rows) // 4]) for rows in sources), strict=True
        )
        rows = np.concatenate(validation_rows)
        predictions, densities = self.evaluate_sources(training_rows, rows)
        return {
            kind: dj.fit_robust_mixture(
                predictions, log_densities, self.ratings[rows], _make_domain_labels(validation_rows)
            ).weights
            for kind, log_densities in densities.items()
        }

    def run_trial(self, split: Split) -> TrialErrors:
        """Train on the sources, and use the test ratings only to measure the errors."""
        predictions, densities = self.evaluate_sources(split.sources, split.test)
        robust_weights = self.fit_robust_weights(split.sources)
        methods: dict[str, Any] = {
            "First source": predictions[:, 0],
            "Second source": predictions[:, 1],
            "Plain average": predictions.mean(axis=1),
            "Pooled model": self.predict_ratings(np.concatenate(split.sources), split.test),
        }
        rules: dict[str, list[Any]] = {
            "Plain average": [predictions @ [z, 1 - z] for z in MIXTURE_WEIGHTS]
        }
        for kind, log_densities in densities.items():
            weightings = {
                "even": [0.5, 0.5],
                "fitted": dj.fit_mixture_from_samples(log_densities).weights,
                "robust": robust_weights[kind],
            }
            for weighting, z in weightings.items():
                methods[f"{kind}, {weighting}"] = dj.combine(predictions, log_densities, z)
            rules[kind] = [
                dj.combine(predictions, log_densities, [z, 1 - z], eta=0) for z in MIXTURE_WEIGHTS
            ]
        ratings = self.ratings[split.test]
        return TrialErrors(
            {name: compute_mean_squared_error(values, ratings) for name, values in methods.items()},
            {
                name: [compute_mean_squared_error(values, ratings) for values in rules[name]]
                for name in rules
            },
        )


def _make_domain_labels(sources: tuple[np.ndarray, ...]) -> np.ndarray:
    return np.repeat(np.arange(len(sources)), [len(rows) for rows in sources])


class BigramCounts(NamedTuple):
    """The distinct pairs of adjacent symbols in a set of texts, and their counts in each text."""

    first_symbols: np.ndarray
    second_symbols: np.ndarray
    counts: sparse.csr_array  # (texts, pairs)
    symbol_count: int

    @classmethod
    def from_texts(cls, texts: list[np.ndarray], word_count: int) -> Self:
        """Count the pairs in texts of word indices. The index `word_count` marks both ends."""
        symbol_count = word_count + 1
        codes = [np.r_[word_count, text] * symbol_count + np.r_[text, word_count] for text in texts]
        pairs, columns = np.unique(np.concatenate(codes), return_inverse=True)
        rows = np.repeat(np.arange(len(texts)), list(map(len, codes)))
        counts = sparse.csr_array((np.ones(len(rows)), (rows, columns)))
        return cls(*np.divmod(pairs, symbol_count), counts, symbol_count)

    def compute_log_density(self, training_rows: np.ndarray) -> np.ndarray:
        """Return the log-probability of every text, under a model fitted to `training_rows`.

        The smoothing is interpolated Kneser-Ney: Chen and Goodman, "An Empirical Study of Smoothing
        Techniques for Language Modeling" (1998).
        """
        counts = self.counts[training_rows].sum(axis=0)
        is_observed = counts > 0
        context_totals = np.bincount(self.first_symbols, counts)[self.first_symbols]
        follower_counts = np.bincount(self.first_symbols, is_observed)[self.first_symbols]
        # The lower order counts the contexts that a symbol has followed, plus one.
        continuation_counts = np.bincount(self.second_symbols, is_observed, self.symbol_count) + 1
        lower_order = continuation_counts[self.second_symbols] / continuation_counts.sum()
        smoothed = (
            np.maximum(counts - _KNESER_NEY_DISCOUNT, 0)
            + _KNESER_NEY_DISCOUNT * follower_counts * lower_order
        )
        return self.counts @ np.log(
            np.divide(smoothed, context_totals, out=lower_order, where=context_totals > 0)
        )


def make_mixed_split(shuffled: list[np.ndarray], row_count: int, rng: np.random.Generator) -> Split:
    """Split into sources [E, K, D] and [E, K, B], and a test set of all four domains."""
    books, dvd, electronics, kitchen = (
        rows[: 3 * row_count].reshape(3, row_count) for rows in shuffled
    )
    first = np.concatenate([electronics[0], kitchen[0], dvd[0]])
    second = np.concatenate([electronics[1], kitchen[1], books[1]])
    test = np.concatenate([books[2], dvd[2], electronics[2], kitchen[2]])
    return Split((rng.permutation(first), rng.permutation(second)), test)


def make_pair_splits(
    shuffled: list[np.ndarray], row_count: int, test_row_count: int
) -> dict[str, Split]:
    """Split with each pair of domains as the sources, and the other two as the test set."""
    splits = {}
    for pair in combinations(range(len(REVIEW_DOMAINS)), 2):
        test = [rows[:test_row_count] for domain, rows in enumerate(shuffled) if domain not in pair]
        first, second = (shuffled[domain][:row_count] for domain in pair)
        name = ", ".join(REVIEW_DOMAINS[domain][0].upper() for domain in pair)
        splits[name] = Split((first, second), np.concatenate(test))
    return splits


def draw_mixed_figure(curves: dict[str, np.ndarray], pooled: np.ndarray) -> Figure:
    """Draw Figure 1(b): the error against the mixture weight."""
    figure, ax = common.create_figure(size=(7.6, 3.8))
    for index, (name, values) in enumerate(curves.items()):
        mean, std = values.mean(axis=0), values.std(axis=0, ddof=1)
        style = {"color": _COLORS[name], "elinewidth": 0.7, "errorevery": (index + 1, 5)}
        ax.errorbar(MIXTURE_WEIGHTS, mean, std, label=name, **style)
    ax.axhline(pooled.mean(), color=_COLORS["Pooled model"], linestyle="--", label="Pooled model")
    ax.set(xlabel="Weight of $Q_1$ = [E, K, D]", ylabel="Mean squared error on [E, K, D, B]")
    figure.legend(fontsize="small", loc="outside right upper")
    return figure


def draw_pairs_figure(errors: dict[str, dict[str, np.ndarray]]) -> Figure:
    """Draw Figure 1(c): each method's error on each pair, with uniform mixture weights."""
    figure, ax = common.create_figure(size=(9, 3.8))
    for index, (name, color) in enumerate(_COLORS.items()):
        method = f"{name}, even" if name in DENSITY_MODELS else name
        values = np.array([methods[method] for methods in errors.values()])
        positions = np.arange(len(errors)) + 0.11 * (index - len(_COLORS) // 2)
        std = values.std(axis=1, ddof=1)
        ax.errorbar(positions, values.mean(axis=1), std, fmt="o", color=color, label=name)
    ax.set_xticks(range(len(errors)), list(errors))
    ax.set(xlabel="Sources; the target mixes the other two domains", ylabel="Mean squared error")
    figure.legend(fontsize="small", loc="outside right upper")
    return figure


def format_tables(errors: dict[str, dict[str, np.ndarray]]) -> list[str]:
    """Format the mean errors, and how often each method outperformed both base models."""
    mean_rows, win_rows = [], []
    for method in errors[MIXED_SETTING]:
        mean_rows.append(
            [method, *(f"{setting[method].mean():.3f}" for setting in errors.values())]
        )
        win_masks = [
            setting[method] < np.minimum(setting["First source"], setting["Second source"])
            for setting in errors.values()
        ]
        win_rows.append([method, *(str(mask.sum()) for mask in win_masks)])
    return [
        format_table(["Mean squared error", *errors], mean_rows),
        format_table(["Repeats below both sources", *errors], win_rows[2:]),
    ]
