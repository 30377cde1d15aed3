"""Options, seeded repeats, summary statistics and output that the experiments share."""

import argparse
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from tqdm import tqdm

from benchmarks.harness.arguments import make_integer_parser
from benchmarks.harness.report import log_progress, save_results

_QUICK_REPEAT_COUNT = 2
MIXTURE_WEIGHTS = np.linspace(0, 1, 21)  # the weights of the first of two sources


class ExperimentReport(NamedTuple):
    """An experiment's JSON results, figures by file name, and formatted tables."""

    results: dict[str, Any]
    figures: dict[str, Figure]
    tables: Sequence[str] = ()

    def write_outputs(self, options: argparse.Namespace) -> None:
        """Print the tables, and write the results and figures to the output directory."""
        print(*self.tables, sep="\n\n")
        path = options.output / f"{options.command}.json"
        save_results(path, {"seed": options.seed, "quick": options.quick} | self.results)
        log_progress(f"Wrote {path}")
        for name, figure in self.figures.items():
            path = options.output / f"{name}.png"
            figure.savefig(path, dpi=100)
            # A color palette reduces the file to a third of its size.
            Image.open(path).convert("RGB").quantize().save(path)
            log_progress(f"Wrote {path}")


def add_quick_option(parser: Any) -> None:
    """Add ``--quick`` to a parser or an argument group."""
    parser.add_argument("--quick", action="store_true", help="a short run on small generated data")


def add_repeats_option(parser: argparse.ArgumentParser, default: int) -> None:
    """Add ``--repeats``, which `get_repeat_count` reads."""
    parser.set_defaults(default_repeat_count=default)
    parser.add_argument(
        "--repeats",
        type=make_integer_parser(2),
        help=f"default: {default}, or {_QUICK_REPEAT_COUNT} with --quick",
    )


def get_repeat_count(options: argparse.Namespace) -> int:
    """Return ``--repeats``, or its default for this run."""
    return options.repeats or (
        _QUICK_REPEAT_COUNT if options.quick else options.default_repeat_count
    )


def spawn_generators(options: argparse.Namespace, label: str) -> Iterable[np.random.Generator]:
    """Return one random generator per repeat, wrapped in a progress bar.

    For the same seed, a longer run starts with the generators of a shorter one.
    """
    return tqdm(np.random.default_rng(options.seed).spawn(get_repeat_count(options)), desc=label)


def stack_trials(trials: Sequence[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Stack each named measurement into an array whose first axis indexes the trials."""
    return {name: np.array([trial[name] for trial in trials], float) for name in trials[0]}


def summarize_trials(values: np.ndarray) -> dict[str, Any]:
    """Return the mean and standard deviation over the first axis, as JSON values."""
    return {"mean": values.mean(axis=0).tolist(), "std": values.std(axis=0, ddof=1).tolist()}


def format_mean_and_std(values: np.ndarray) -> str:
    """Format the mean of a vector, with its standard deviation in parentheses."""
    return f"{values.mean():.3f} ({values.std(ddof=1):.3f})"


def compute_mean_squared_error(predictions: Any, labels: np.ndarray) -> float:
    """Return the mean squared error of `predictions`."""
    return float(np.mean((np.asarray(predictions) - labels) ** 2))


def create_figure(
    row_count: int = 1, column_count: int = 1, *, size: tuple[float, float], **options: Any
) -> tuple[Figure, Any]:
    """Create a figure that needs no display, and its axes."""
    figure = Figure(figsize=size, layout="constrained")
    return figure, figure.subplots(row_count, column_count, **options)


def draw_band(ax: Any, x: Any, values: np.ndarray, **style: Any) -> None:
    """Draw the mean over the first axis, with a band of one standard deviation."""
    mean, std = values.mean(axis=0), values.std(axis=0, ddof=1)
    (line,) = ax.plot(x, mean, **style)
    ax.fill_between(x, mean - std, mean + std, color=line.get_color(), alpha=0.15, lw=0)
