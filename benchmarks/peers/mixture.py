"""Peers for the mixture problem: SciPy's SLSQP, R's mixsqp, and HiGHS through SciPy."""

import subprocess
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import optimize

from benchmarks.harness import process, report
from benchmarks.harness.process import Emit, Record
from benchmarks.problems.datasets import Array
from benchmarks.problems.verify import MixtureVerifier

STARTUP_SECONDS = 60

HIGHS_VARIANTS = ("dual highs-ds", "primal highs-ds", "dual highs-ipm", "primal highs-ipm")
_HIGHS_TOLERANCES = (1e-4, 1e-5, 1e-6, 1e-7, 1e-9)
_HIGHS_PILOT_DIVISOR = 20

_MIXSQP_SCRIPT = Path(__file__).with_name("mixsqp.R")
_MIXSQP_TOLERANCES = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8)
_MIXSQP_SVD_TOLERANCES = (0.0, 1e-6)  # No low-rank approximation, and the package's default.
_MIXSQP_PILOT_DIVISOR = 10
_MIXSQP_STARTUP_SECONDS = 10


@dataclass(frozen=True)
class MixtureTask:
    """A mixture problem. Weights are accepted if their value is at most `max_value`."""

    samples_path: str  # the shared log-densities of the sources and the target
    verifier: MixtureVerifier
    max_value: float
    time_limit: float

    def verify_row(self, row: Record) -> Record:
        """Replace a row's weights with their value, and mark it inaccurate above `max_value`."""
        if row["status"] != "ok":
            return row
        value = self.verifier.compute_value(row["weights"])
        status = "ok" if value <= self.max_value else "inaccurate"
        other_fields = {key: row[key] for key in row if key != "weights"}
        return other_fields | {"value": value, "status": status}

    def search_tolerance(
        self, solve: Callable[[float], Record], tolerances: Iterable[float]
    ) -> Record:
        """Try `tolerances` in order until a row is not inaccurate, and return the last row."""
        row: Record = {"status": "inaccurate"}
        for tolerance in tolerances:
            row = self.verify_row(solve(tolerance)) | {"tolerance": tolerance}
            if row["status"] != "inaccurate":
                break
        return row


class MixturePeer(NamedTuple):
    """A peer's measurement function, and the predicate of the Rényi orders that it supports."""

    measure: Callable[[MixtureTask], Record]
    supports_order: Callable[[float], bool]


def select_fastest_row(rows: Iterable[Record]) -> Record:
    """Return the fastest accepted row, or else a stopped row, or else any other."""
    ranks = {"ok": 0, "stopped": 1}
    return min(rows, key=lambda row: (ranks.get(row["status"], 2), row.get("seconds", 0)))


def measure_slsqp(task: MixtureTask) -> Record:
    """Time SLSQP with the faster thread count and memory layout."""
    arguments = {
        "samples_path": task.samples_path,
        "order": task.verifier.order,
        "max_value": task.max_value,
        "time_limit": task.time_limit,
    }
    timeout, rows = STARTUP_SECONDS + 2 * task.time_limit, []
    for thread_count in (2, 1):
        result = process.run_worker(
            _slsqp_worker, arguments, timeout=timeout, thread_count=thread_count
        )
        finished_rows = [record | {"status": "ok"} for record in result.records]
        for row in finished_rows or [result.to_row(task.time_limit)]:
            rows.append(task.verify_row(row) | {"threads": thread_count})
    return select_fastest_row(rows)


class _MaxValueReached(Exception):
    """Raised inside SLSQP to stop it. Its argument is the accepted weights."""


def solve_slsqp(
    log_sources: Array, log_target: Array, order: float, max_value: float, layout: str
) -> Array:
    """Return SLSQP's first weights of value at most `max_value`, or else its final weights.

    The gradient is analytic, and `layout` is the memory order of the density ratios, "C" or "F".
    Kraft, "A Software Package for Sequential Quadratic Programming" (1988).
    """
    row_count, source_count = log_sources.shape
    ratios = np.empty(log_sources.shape, order="F" if layout == "F" else "C")
    np.exp(np.subtract(log_sources, log_target[:, None], out=ratios), out=ratios)

    def compute_value_and_gradient(weights: Array) -> tuple[float, Array]:
        inverse = 1 / (ratios @ weights)
        if order == 1:
            value, gradient = np.log(inverse).mean(), -(inverse @ ratios) / row_count
        else:
            powers = inverse if order == 2 else inverse ** (order - 1)
            total = powers.sum()
            value = np.log(total / row_count) / (order - 1)
            gradient = -((powers * inverse) @ ratios) / total
        if value + np.log(weights.sum()) <= max_value:
            raise _MaxValueReached(weights.copy())
        return value, gradient

    try:
        return optimize.minimize(
            compute_value_and_gradient,
            np.full(source_count, 1 / source_count),
            jac=True,
            method="SLSQP",
            bounds=optimize.Bounds(0, np.inf),
            constraints={"type": "eq", "fun": lambda z: z.sum() - 1, "jac": np.ones_like},
            options={"ftol": 1e-15, "maxiter": 10_000},
        ).x
    except _MaxValueReached as stop:
        return stop.args[0]


def _slsqp_worker(
    emit: Emit, samples_path: str, order: float, max_value: float, time_limit: float
) -> None:
    """Emit a timed solve for each memory layout, and a second one if the first is short."""
    log_sources, log_target = process.load_shared_arrays(samples_path)
    solve_slsqp(log_sources[:100], log_target[:100], order, np.inf, "C")  # Warm up.
    for layout in "FC":
        solve = partial(solve_slsqp, log_sources, log_target, order, max_value, layout)
        for _ in range(2):
            seconds, weights = process.time_call(solve, time_limit)
            emit({"seconds": seconds, "weights": weights.tolist(), "variant": f"{layout} order"})
            if seconds > 0.5:
                break


def measure_highs(task: MixtureTask) -> Record:
    """Select the fastest HiGHS variant on a subset of the rows, and time it on all rows."""
    timeout = STARTUP_SECONDS + task.time_limit
    arguments: Record = {"samples_path": task.samples_path, "time_limit": task.time_limit}
    pilot = process.run_worker(_highs_pilot_worker, arguments, timeout=timeout).merge_records()
    variant = min(HIGHS_VARIANTS, key=lambda name: pilot.get(name, np.inf))

    def solve_to_tolerance(tolerance: float) -> Record:
        settings = {"variant": variant, "tolerance": tolerance}
        result = process.run_worker(_highs_worker, arguments | settings, timeout=timeout)
        return result.to_row(task.time_limit)

    row = task.search_tolerance(solve_to_tolerance, _HIGHS_TOLERANCES)
    return row | {"variant": variant, "pilot_seconds": pilot}


def solve_highs(
    log_sources: Array,
    log_target: Array,
    variant: str,
    tolerance: float,
    time_limit: float = np.inf,
) -> Array:
    """Solve the linear program of order infinity, ``min sum(z)`` subject to ``ratios @ z >= 1``.

    `variant` selects the primal or the dual, and the method. Return the unnormalized weights z,
    or NaN values if HiGHS does not finish.
    """
    form, method = variant.split()
    row_ones, source_ones = map(np.ones, log_sources.shape)
    ratios = np.exp(log_sources - log_target[:, None])
    # Presolve removes nothing from a dense, positive matrix.
    options = {"presolve": False, "time_limit": time_limit}
    for name in ("primal_feasibility", "dual_feasibility", "ipm_optimality"):
        options[f"{name}_tolerance"] = tolerance
    is_primal = form == "primal"
    program = (source_ones, -ratios, -row_ones) if is_primal else (-row_ones, ratios.T, source_ones)
    solution = optimize.linprog(*program, method=method, options=options)
    if not solution.success:
        return np.full_like(source_ones, np.nan)
    return solution.x if is_primal else -solution.ineqlin.marginals


def _highs_pilot_worker(emit: Emit, samples_path: str, time_limit: float) -> None:
    """Emit the time of each variant on a subset of the rows, limited by the fastest so far."""
    log_sources, log_target = process.load_shared_arrays(samples_path)
    row_count = max(len(log_target) // _HIGHS_PILOT_DIVISOR, 100)
    subset, tolerance = (log_sources[:row_count], log_target[:row_count]), _HIGHS_TOLERANCES[0]
    solve_highs(log_sources[:100], log_target[:100], HIGHS_VARIANTS[0], tolerance)  # Warm up.
    for variant in HIGHS_VARIANTS:
        solve = partial(solve_highs, *subset, variant, tolerance, time_limit)
        seconds, weights = process.time_call(solve)
        if np.all(np.isfinite(weights)):
            emit({variant: seconds})
            time_limit = min(time_limit, seconds)


def _highs_worker(
    emit: Emit, samples_path: str, variant: str, tolerance: float, time_limit: float
) -> None:
    """Emit the time and weights of one solve."""
    log_sources, log_target = process.load_shared_arrays(samples_path)
    solve_highs(log_sources[:100], log_target[:100], variant, tolerance)  # Warm up.
    solve = partial(solve_highs, log_sources, log_target, variant, tolerance)
    seconds, weights = process.time_call(solve, time_limit)
    emit({"seconds": seconds, "weights": weights.tolist()})


def measure_mixsqp(task: MixtureTask) -> Record:
    """Select mixsqp's ``tol.svd`` on a subset of the rows, then its tolerance and thread count.

    Only the solve is timed, inside R, on precomputed likelihoods. Kim, Carbonetto, Stephens and
    Anitescu, "A Fast Algorithm for Maximum Likelihood Estimation of Mixture Proportions Using
    Sequential Quadratic Programming" (2020).
    """
    if not is_mixsqp_installed():
        return {"status": "not installed"}
    row_count, source_count = task.verifier.ratios.shape
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "likelihoods")
        task.verifier.ratios.tofile(path)
        solve = partial(_run_mixsqp, path, source_count, task.time_limit)

        def search_tolerance(
            svd_tolerance: float, thread_count: int, tolerances: Iterable[float]
        ) -> Record:
            solve_all_rows = partial(solve, row_count, svd_tolerance, thread_count)
            return task.search_tolerance(solve_all_rows, tolerances)

        pilot_row_count = min(row_count, max(row_count // _MIXSQP_PILOT_DIVISOR, 1000))
        svd_tolerance = select_fastest_row(
            solve(pilot_row_count, candidate, 2, _MIXSQP_TOLERANCES[1]) | {"svd": candidate}
            for candidate in _MIXSQP_SVD_TOLERANCES
        )["svd"]
        row = search_tolerance(svd_tolerance, 2, _MIXSQP_TOLERANCES)
        if row["status"] == "inaccurate" and svd_tolerance:
            svd_tolerance = 0.0
            row = search_tolerance(svd_tolerance, 2, _MIXSQP_TOLERANCES)
        one_thread_row = search_tolerance(svd_tolerance, 1, [row["tolerance"]])
    return select_fastest_row([row, one_thread_row]) | {"variant": f"tol.svd {svd_tolerance:g}"}


@cache
def is_mixsqp_installed() -> bool:
    """Return whether Rscript is on the path and can load mixsqp."""
    try:
        completed = subprocess.run(["Rscript", "-e", "library(mixsqp)"], capture_output=True)
    except OSError:
        return False
    return completed.returncode == 0


def _run_mixsqp(
    path: Path,
    source_count: int,
    time_limit: float,
    row_count: int,
    svd_tolerance: float,
    thread_count: int,
    tolerance: float,
) -> Record:
    """Run the R script on the first `row_count` rows of the likelihood file."""
    arguments = _MIXSQP_SCRIPT, path, row_count, source_count, tolerance, svd_tolerance
    try:
        completed = subprocess.run(
            ["Rscript", *map(str, arguments)],
            env=process.make_environment(thread_count),
            capture_output=True,
            text=True,
            timeout=time_limit + _MIXSQP_STARTUP_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return {"status": "stopped", "stopped_at": time_limit}
    if completed.returncode:
        report.log_progress(f"mixsqp failed:\n{completed.stderr[-1500:]}")
        return {"status": "error"}
    blas, seconds, *weights = completed.stdout.splitlines()[-source_count - 2 :]
    row = {"status": "ok", "seconds": float(seconds), "threads": thread_count, "blas": blas}
    return row | {"weights": [float(weight) for weight in weights]}


PEERS = {
    "slsqp": MixturePeer(measure_slsqp, lambda order: order < np.inf),
    "mixsqp": MixturePeer(measure_mixsqp, lambda order: order == 1),
    "highs": MixturePeer(measure_highs, lambda order: order == np.inf),
}
