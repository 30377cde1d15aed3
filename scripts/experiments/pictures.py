"""The README's figure, and the gallery of discjax.plot."""

import argparse
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from tqdm import tqdm

import discjax as dj
from discjax import plot
from scripts.experiments import common, gaussians

MIN_EFFECTIVE_FRACTIONS = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97)
DISPLAYED_FRACTION = 0.2
CENTERS = np.array([[-1.4, -1.0], [1.5, -0.8], [0.0, 0.9]])
STANDARD_DEVIATIONS = np.array([0.6, 0.7, 0.9])
AXIS_LIMITS: dict[str, Any] = {"xlim": (-3.2, 3.2), "ylim": (-2.8, 3.6)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the experiment's options."""
    common.add_quick_option(parser)


def run_command(options: argparse.Namespace) -> common.ExperimentReport:
    """Solve one Gaussian kernel problem at several values of `min_effective_fraction`."""
    rng = np.random.default_rng(options.seed)
    source, target = sample_square_and_arc(60 if options.quick else 500, rng)
    features = dj.kernels.features(dj.kernels.Gaussian(0.7), source, target, rank=30)
    solutions = {
        fraction: dj.minimize_discrepancy(*features, min_effective_fraction=fraction, history=100)
        for fraction in tqdm(MIN_EFFECTIVE_FRACTIONS, desc="Pictures")
    }
    result = solutions[DISPLAYED_FRACTION]

    overview, (left, middle, right) = common.create_figure(1, 3, size=(10.5, 3.4))
    plot.weights(source, target, result.weights, ax=left).set_title("Reweight one source")
    plot.convergence(result, ax=middle).set_title("Prove the weights optimal")
    draw_sources(right, rng)
    right.set_title("Combine several sources")
    for ax in (left, right):
        ax.set(xlabel="", ylabel="", xticks=[], yticks=[])

    gallery, (top, bottom) = common.create_figure(2, 3, size=(10.5, 6.4))
    plot.weights(source, target, result.weights, ax=top[0]).set_title("weights")
    plot.spectrum(*features, result.weights, ax=top[1]).set_title("spectrum")
    plot.convergence(result, ax=top[2]).set_title("convergence")
    plot.tradeoff(list(solutions.values()), ax=bottom[0]).set_title("tradeoff")
    for alpha in gaussians.ORDERS:
        plot.divergence(
            *gaussians.compute_grid_log_densities(), alpha, log_space=True, ax=bottom[1]
        )
    bottom[1].set_title("divergence")
    plot.regions(compute_source_log_densities, [1, 1, 1], **AXIS_LIMITS, ax=bottom[2])
    bottom[2].set_title("regions")
    for ax in (left, top[0]):
        ax.get_legend().set_loc("lower center")  # under the arc

    fields = ("initial_value", "value", "lower_bound", "effective_size")
    results = {field: float(getattr(result, field)) for field in fields}
    return common.ExperimentReport(results, {"overview": overview, "plots": gallery})


def sample_square_and_arc(
    point_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Sample a source that is uniform on a square, and a target on an arc inside it."""
    angle, radius = rng.uniform(-0.2, 3.3, point_count), rng.normal(1.8, 0.2, point_count)
    arc = radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
    return rng.uniform(-3, 3, size=(point_count, 2)), arc


def compute_source_log_densities(x: np.ndarray) -> np.ndarray:
    """Return the log-densities of three isotropic Gaussians, up to an additive constant."""
    squared_distances = np.sum((x[:, None] - CENTERS) ** 2, axis=2)
    return -squared_distances / (2 * STANDARD_DEVIATIONS**2) - 2 * np.log(STANDARD_DEVIATIONS)


def draw_sources(ax: Axes, rng: np.random.Generator) -> None:
    """Draw the region of each of the three Gaussians, and a sample of each."""
    plot.regions(compute_source_log_densities, [1, 1, 1], **AXIS_LIMITS, ax=ax)
    for index, (center, std) in enumerate(zip(CENTERS, STANDARD_DEVIATIONS, strict=True)):
        ax.scatter(*rng.normal(center, std, size=(100, 2)).T, s=8, color=f"C{index}", lw=0)
    ax.set(**AXIS_LIMITS)
