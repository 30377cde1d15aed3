"""Figure 1(a) of the Rényi paper: error and divergence on four Gaussians."""

import argparse

import numpy as np
from matplotlib.figure import Figure
from sklearn.svm import SVC

import discjax as dj
from benchmarks.harness.report import format_table
from discjax import plot
from scripts.experiments import common
from scripts.experiments.common import MIXTURE_WEIGHTS

MEANS = np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]])
SOURCE_COMPONENTS = ([0, 1, 2], [0, 2, 3])  # the components of Q1 and Q2
TARGET_COMPONENTS = [0, 1, 2, 3]
ORDERS = (1, 2)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the experiment's options."""
    common.add_quick_option(parser)
    common.add_repeats_option(parser, 100)


def run_command(options: argparse.Namespace) -> common.ExperimentReport:
    """Estimate the errors from samples, and compute the divergences by quadrature."""
    point_count = 500 if options.quick else 5000
    errors = common.stack_trials(
        [run_trial(point_count, rng) for rng in common.spawn_generators(options, "Gaussians")]
    )
    target, sources = compute_grid_log_densities()
    mixtures = np.log(np.column_stack([MIXTURE_WEIGHTS, 1 - MIXTURE_WEIGHTS]) @ np.exp(sources.T))
    divergence_bits = {
        f"D_{alpha}, bits": [
            float(dj.renyi_divergence(target, q, alpha, base=2, log_space=True)) for q in mixtures
        ]
        for alpha in ORDERS
    }
    best = dj.fit_mixture(target, sources, 2, log_space=True)
    best_weight, best_bits = float(best.weights[0]), float(best.value) / np.log(2)

    table_indices = range(0, len(MIXTURE_WEIGHTS), 5)
    rows = [
        [name, *(common.format_mean_and_std(errors[name][:, i]) for i in table_indices)]
        for name in errors
    ]
    rows += [
        [name, *(f"{divergence_bits[name][i]:.4f}" for i in table_indices)]
        for name in divergence_bits
    ]
    results = {
        "repeats": common.get_repeat_count(options),
        "points": point_count,
        "weights": MIXTURE_WEIGHTS.tolist(),
        "errors": {name: common.summarize_trials(values) for name, values in errors.items()},
        "divergences": divergence_bits,
        "best": {"weight": best_weight, "bits": best_bits},
    }
    tables = [
        format_table(["Weight of Q1", *(f"{MIXTURE_WEIGHTS[i]:g}" for i in table_indices)], rows),
        f"fit_mixture at order 2: a weight of {best_weight:.4f}, and {best_bits:.4f} bits.",
    ]
    return common.ExperimentReport(
        results, {"gaussians": draw_figure(errors, target, sources)}, tables
    )


def sample_labeled_points(
    components: list[int], point_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Sample points from a uniform mixture of `components`, and return them with their labels."""
    x = MEANS[rng.choice(components, point_count)] + rng.normal(size=(point_count, 2))
    return x, np.sign(x[:, 0] * x[:, 1])


def compute_log_density(components: list[int], x: np.ndarray) -> np.ndarray:
    """Return the log-density of a uniform mixture of `components` at the points `x`."""
    log_densities = -np.sum((x[:, None] - MEANS[components]) ** 2, axis=2) / 2
    return np.logaddexp.reduce(log_densities, axis=1) - np.log(2 * np.pi * len(components))


def compute_source_log_densities(x: np.ndarray) -> np.ndarray:
    """Return the log-densities of Q1 and Q2, with one column per source."""
    return np.column_stack([compute_log_density(components, x) for components in SOURCE_COMPONENTS])


def compute_grid_log_densities() -> tuple[np.ndarray, np.ndarray]:
    """Return the target's and the sources' log-densities on a quadrature grid."""
    coordinates = np.linspace(-10, 10, 101)
    points = np.stack(np.meshgrid(coordinates, coordinates), axis=-1).reshape(-1, 2)
    return compute_log_density(TARGET_COMPONENTS, points), compute_source_log_densities(points)


def run_trial(point_count: int, rng: np.random.Generator) -> dict[str, list[float]]:
    """Return each combining rule's target error, at each weight of Q1."""
    samples = [
        sample_labeled_points(components, point_count, rng) for components in SOURCE_COMPONENTS
    ]
    x, labels = sample_labeled_points(TARGET_COMPONENTS, point_count, rng)
    # A linear model's margins are faster to compute from coefficients than from support vectors.
    models = [SVC(kernel="linear").fit(*sample) for sample in samples]
    margins = np.column_stack([x @ model.coef_[0] + model.intercept_ for model in models])
    log_densities, errors = compute_source_log_densities(x), {}
    for output, predictions in [("margins", margins), ("signs", np.sign(margins))]:
        errors[f"Distribution-weighted, {output}"] = [
            common.compute_mean_squared_error(
                dj.combine(predictions, log_densities, [z, 1 - z], eta=0), labels
            )
            for z in MIXTURE_WEIGHTS
        ]
        errors[f"Plain average, {output}"] = [
            common.compute_mean_squared_error(predictions @ [z, 1 - z], labels)
            for z in MIXTURE_WEIGHTS
        ]
    return errors


def draw_figure(errors: dict[str, np.ndarray], target: np.ndarray, sources: np.ndarray) -> Figure:
    """Draw the errors in the left panel, and the divergences in the right panel."""
    figure, (left, right) = common.create_figure(1, 2, size=(9, 3.6))
    for (name, values), style in zip(errors.items(), ["C0-", "C1-", "C0--", "C1--"], strict=True):
        common.draw_band(
            left, MIXTURE_WEIGHTS, values, color=style[:2], linestyle=style[2:], label=name
        )
    left.set(xlabel="Weight of $Q_1$", ylabel="Mean squared error on the target")
    left.legend(fontsize="small")
    right.set_prop_cycle(color=["tab:green", "tab:purple"])
    for alpha in ORDERS:
        plot.divergence(target, sources, alpha, base=2, log_space=True, ax=right)
    right.set_xlabel("Weight of $Q_1$")
    return figure
