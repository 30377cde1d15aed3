"""The slides' convergence guarantee: Algorithm 2's steps against 1 / epsilon."""

import argparse

import jax
import numpy as np
from matplotlib.figure import Figure

import discjax as dj
from benchmarks.harness.report import format_table
from scripts.experiments import common

EPSILONS = (0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
QUICK_EPSILONS = (0.03,)  # Each epsilon requires a compilation.
SHAPE, QUICK_SHAPE = (100, 10), (30, 4)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the experiment's options."""
    common.add_quick_option(parser)
    common.add_repeats_option(parser, 10)


def run_command(options: argparse.Namespace) -> common.ExperimentReport:
    """Solve random problems in float64, because the theorem assumes exact steps."""
    shape, epsilons = (QUICK_SHAPE, QUICK_EPSILONS) if options.quick else (SHAPE, EPSILONS)
    with jax.enable_x64(True):
        problems = (
            generate_problem(shape, rng) for rng in common.spawn_generators(options, "Guarantee")
        )
        steps = common.stack_trials([run_trial(*samples, epsilons) for samples in problems])
    theoretical_steps = [dj.solvers.Nesterov(epsilon).step_count(shape[1]) for epsilon in epsilons]
    rows = [["Theorem", *map(str, theoretical_steps)]] + [
        [
            f"{name}: median (max)",
            *(f"{np.median(counts):g} ({counts.max():g})" for counts in values.T),
        ]
        for name, values in steps.items()
    ]
    results = {
        "repeats": common.get_repeat_count(options),
        "shape": shape,
        "epsilons": epsilons,
        "theorem": theoretical_steps,
        "steps": {name: values.tolist() for name, values in steps.items()},
    }
    figures = {"guarantee": draw_figure(epsilons, theoretical_steps, steps)}
    return common.ExperimentReport(
        results, figures, [format_table(["epsilon", *map(str, epsilons)], rows)]
    )


def generate_problem(
    shape: tuple[int, int], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Generate a standard normal source, and a sheared, shifted target with a positive optimum."""
    column_count = shape[1]
    shear = np.eye(column_count) + 0.5 * rng.normal(size=(column_count, column_count)) / np.sqrt(
        column_count
    )
    shift = 2 * rng.normal(size=column_count) / np.sqrt(column_count)
    return rng.normal(size=shape), rng.normal(size=shape) @ shear + shift


def find_first_step(steps: np.ndarray, condition: np.ndarray) -> float:
    """Return the first of `steps` at which `condition` is true, or infinity if there is none."""
    return float(np.min(steps, where=condition, initial=np.inf))


def run_trial(
    source: np.ndarray, target: np.ndarray, epsilons: tuple[float, ...]
) -> dict[str, list[float]]:
    """Return the steps until a factor of ``1 + epsilon`` is reached, and until it is certified."""
    # A certified lower bound from another solver, so that step counts are never underestimated.
    reference = dj.minimize_discrepancy(
        source, target, solver=dj.solvers.InteriorPoint(), rtol=1e-6
    )
    optimum_lower_bound = float(reference.lower_bound)
    steps: dict[str, list[float]] = {"Reached": [], "Certified": []}
    for epsilon in epsilons:
        solver = dj.solvers.Nesterov(epsilon)
        result = dj.minimize_discrepancy(
            source,
            target,
            solver=solver,
            rtol=epsilon / (1 + epsilon),
            history=solver.step_count(source.shape[1]) + 1,
        )
        step, value, lower_bound = np.asarray(result.history)
        steps["Reached"].append(find_first_step(step, value <= (1 + epsilon) * optimum_lower_bound))
        steps["Certified"].append(find_first_step(step, value <= (1 + epsilon) * lower_bound))
    return steps


def draw_figure(
    epsilons: tuple[float, ...], theoretical_steps: list[int], steps: dict[str, np.ndarray]
) -> Figure:
    """Draw the median step counts, with a band from the minimum to the maximum."""
    figure, ax = common.create_figure(size=(6.4, 3.8))
    inverse_epsilons = 1 / np.array(epsilons)
    ax.loglog(
        inverse_epsilons,
        theoretical_steps,
        "k.--",
        label=r"Theorem: $\sqrt{8r\,\ln\,r}\,/\,\epsilon$",
    )
    for name, values in steps.items():
        ax.loglog(
            inverse_epsilons, np.median(values, axis=0), "o-", label=rf"{name} $1 + \epsilon$"
        )
        ax.fill_between(inverse_epsilons, values.min(axis=0), values.max(axis=0), alpha=0.15)
    ax.set(xlabel=r"$1\,/\,\epsilon$", ylabel="Steps of Algorithm 2")
    ax.legend()
    return figure
