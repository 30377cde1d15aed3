"""The slides' timing figure, from the output of ``python -m benchmarks kernels``."""

import argparse
import json
import math
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from tqdm import tqdm

from benchmarks.harness.report import MISSING, format_number, format_table
from benchmarks.problems.datasets import InputError
from scripts.experiments import common

DISPLAY_NAMES = {
    "discjax": "discjax, default",
    "algorithm-2": "discjax, Algorithm 2",
    "scs": "SCS",
    "dsdp": "DSDP",
    "cvxopt": "CVXOPT",
    "clarabel": "Clarabel",
}


class Timing(NamedTuple):
    """One timed solve. `seconds` is a lower bound if it was stopped, and None if it failed."""

    solver: str
    rows: int
    peer: bool
    status: str
    seconds: float | None

    def format_cell(self) -> str:
        """Format the time, or the status of a failed solve."""
        if self.seconds is None:
            return self.status
        return ("over " if self.status == "stopped" else "") + format_number(self.seconds)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the experiment's options."""
    group = parser.add_mutually_exclusive_group(required=True)
    group.add_argument(
        "--results", type=Path, metavar="FILE", help="from python -m benchmarks kernels --output"
    )
    common.add_quick_option(group)


def run_command(options: argparse.Namespace) -> common.ExperimentReport:
    """Draw and tabulate existing timings. This command runs no solver."""
    timings = generate_synthetic_timings() if options.quick else read_timings(options.results)
    solvers: dict[str, list[Timing]] = {}
    for timing in sorted(timings, key=lambda timing: (timing.peer, timing.rows)):
        solvers.setdefault(timing.solver, []).append(timing)
    row_counts = sorted({timing.rows for timing in timings})
    cells = {(timing.solver, timing.rows): timing.format_cell() for timing in timings}
    rows = [
        [name, *(cells.get((name, row_count), MISSING) for row_count in row_counts)]
        for name in solvers
    ]
    return common.ExperimentReport(
        {"timings": [timing._asdict() for timing in timings]},
        {"timing": draw_figure(solvers, row_counts)},
        [format_table(["Seconds, by source points", *map(str, row_counts)], rows)],
    )


def generate_synthetic_timings() -> list[Timing]:
    """Generate power-law timings, labeled as synthetic, to test the figure."""
    return [
        Timing(f"Synthetic rows^{power}", rows, power > 2, "ok", (rows / 100) ** power)
        for power in (2, 4)
        for rows in (25, 50, 100)
    ]


def read_timings(path: Path) -> list[Timing]:
    """Read the timings from the JSON output of the kernels benchmark."""
    try:
        timings = [_parse_timing(entry) for entry in json.loads(path.read_bytes())["race"]]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is not the output of python -m benchmarks kernels: {error!r}"
        ) from error
    if all(timing.seconds is None for timing in timings):
        raise InputError(f"{path} contains no timings")
    return timings


def _parse_timing(entry: dict) -> Timing:
    field = {"ok": "seconds", "stopped": "stopped_at"}.get(entry["status"])
    seconds = None if field is None else float(entry[field])
    if seconds is not None and not 0 < seconds < math.inf:
        raise ValueError(f"{field} must be positive and finite, got {seconds}")
    name = DISPLAY_NAMES.get(entry["solver"], entry["solver"])
    return Timing(name, int(entry["rows"]), entry["peer"], entry["status"], seconds)


def draw_figure(solvers: dict[str, list[Timing]], row_counts: list[int]) -> Figure:
    """Draw one line per solver. A triangle marks the time limit at which a solve was stopped."""
    figure, ax = common.create_figure(size=(7.4, 3.8))
    for name, timings in tqdm(solvers.items(), desc="Timing"):
        rows = [timing.rows for timing in timings]
        solved, stopped = (
            [timing.seconds if timing.status == status else math.nan for timing in timings]
            for status in ("ok", "stopped")
        )
        (line,) = ax.plot(rows, solved, "s--" if timings[0].peer else "o-", ms=4, label=name)
        ax.plot(rows, stopped, "^", color=line.get_color(), ms=9, fillstyle="none")
    ax.loglog()
    ax.plot([], [], "k^", fillstyle="none", label="Stopped at the time limit")
    ax.set_xticks(row_counts, map(str, row_counts))
    ax.set_xticks([], minor=True)
    ax.set(xlabel="Source points, and as many target points", ylabel="Seconds")
    figure.legend(fontsize="small", loc="outside right upper")
    return figure
