"""Timing of the peers on one discrepancy problem, to verified accuracy targets.

`PeerComparison` starts a worker for each peer, and stops it once it cannot be the fastest. Inside
the worker, `Trial` keeps the time and verifies each solution. Only that worker imports the peer's
package, so a missing peer affects only its own rows.
"""

import functools
import importlib.util
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.harness import process, report
from benchmarks.harness.process import Emit, Record, WorkerResult
from benchmarks.peers import baselines, sdp
from benchmarks.problems.datasets import Array
from benchmarks.problems.verify import AccuracyTarget, SolutionVerifier

type PeerSolver = Callable[[Array, Array, Trial], None]


class Peer(NamedTuple):
    """A peer's solver function, and the package that it imports."""

    solve: PeerSolver
    package: str


PEERS = {
    "scs": Peer(sdp.solve_scs, "scs"),
    "cvxopt": Peer(sdp.solve_cvxopt, "cvxopt"),
    "dsdp": Peer(sdp.solve_dsdp, "cvxopt"),
    "clarabel": Peer(sdp.solve_clarabel, "clarabel"),
    "optax": Peer(baselines.solve_optax, "optax"),
    "ldm": Peer(baselines.solve_ldm, "adapt.instance_based"),
}

_LONG_RUN_SECONDS = 5.0  # A longer run is repeated on one thread only if that may be faster.
_MIN_TRIAL_SECONDS = 0.5  # A shorter trial is repeated, and its minimum time is reported.
_MIN_TOLERANCE_EXPONENT, _MAX_TOLERANCE_EXPONENT = -13, 0


@dataclass(frozen=True)
class PeerComparison:
    """A problem, its accuracy targets by name, and the limits that apply to every peer."""

    source: Array
    samples_path: str
    targets: dict[str, AccuracyTarget]
    time_limit: float
    memory_limit: float
    adapt_python: str | None = None

    def run_peers(self, names: list[str], stored_rows: list[Record]) -> Iterator[Record]:
        """Yield a row for each named peer and target that `stored_rows` does not already have."""
        rows = list(stored_rows)
        for peer in _order_peers(self.source):
            completed = {row["accuracy"] for row in rows if row["solver"] == peer}
            time_limits = {
                name: best["seconds"]
                if (best := find_fastest_peer(rows, name))
                else self.time_limit
                for name in self.targets
                if name not in completed
            }
            if peer in names and time_limits:
                for name, row in self._measure_peer(peer, time_limits).items():
                    rows.append({"solver": peer, "accuracy": name, "peer": True} | row)
                    yield rows[-1]

    def _measure_peer(self, peer: str, time_limits: dict[str, float]) -> dict[str, Record]:
        """Return the peer's row for each target, from the faster of two threads and one."""
        if peer != "ldm" and importlib.util.find_spec(PEERS[peer].package) is None:
            return {name: {"status": "not installed"} for name in time_limits}
        if _estimate_min_bytes(peer, self.source) > self.memory_limit:
            return {name: {"status": "too large"} for name in time_limits}

        result = self._run_trial(peer, time_limits, thread_count=2)
        rows = {
            name: self._build_row(result, name, time_limit, thread_count=2)
            for name, time_limit in time_limits.items()
        }
        if self._should_try_one_thread(peer, result, time_limits):
            time_limits = {name: rows[name].get("seconds", time_limits[name]) for name in rows}
            tolerances = {
                name: row["tolerance"] for name, row in rows.items() if "tolerance" in row
            }
            result = self._run_trial(peer, time_limits, thread_count=1, tolerances=tolerances)
            for name, time_limit in time_limits.items():
                row = self._build_row(result, name, time_limit, thread_count=1)
                if row["status"] == "ok":
                    rows[name] = row
        return rows

    def _should_try_one_thread(
        self, peer: str, result: WorkerResult, time_limits: dict[str, float]
    ) -> bool:
        """Return False if a long two-thread run used one core, or leads a short one-thread run."""
        if result.exit_reason == "memory limit":
            return False
        if result.seconds < _LONG_RUN_SECONDS:
            return True
        if result.cpu_seconds < 1.1 * result.seconds:
            return False
        times = [record["seconds"] for record in _get_timed_records(result)]
        if not times or max(times) < _LONG_RUN_SECONDS / 10:
            return True
        min_checkpoint = max(*times, _LONG_RUN_SECONDS) / 10
        checkpoint = next(seconds for seconds in times if seconds >= min_checkpoint)
        short_run = self._run_trial(peer, dict.fromkeys(time_limits, checkpoint), thread_count=1)
        return len(_get_timed_records(short_run)) > times.index(checkpoint)

    def _run_trial(
        self,
        peer: str,
        time_limits: dict[str, float],
        *,
        thread_count: int,
        tolerances: Record | None = None,
    ) -> WorkerResult:
        return process.run_worker(
            _trial_worker,
            {
                "peer": peer,
                "samples_path": self.samples_path,
                "target_fields": {name: asdict(self.targets[name]) for name in time_limits},
                "time_limits": time_limits,
                "tolerances": tolerances or {},
            },
            timeout=120 + 20 * max(time_limits.values()),  # A tolerance search solves many times.
            memory_limit=self.memory_limit,
            thread_count=thread_count,
            platform="cpu",
            python=(peer == "ldm" and self.adapt_python) or sys.executable,
        )

    def _build_row(
        self, result: WorkerResult, target_name: str, time_limit: float, *, thread_count: int
    ) -> Record:
        """Return the fastest solution that meets one target, or the reason why none does."""
        records, target = _get_timed_records(result), self.targets[target_name]
        accepted = [record for record in records if target.is_met_by(record["value"])]
        best = min(accepted, key=lambda record: record["seconds"], default=None)
        details = {"threads": thread_count, "libraries": result.merge_records().get("libraries")}
        if best and best["seconds"] <= time_limit:
            return {"status": "ok"} | best | details
        exceeded_limit = any(record["seconds"] > time_limit for record in records)
        if result.exit_reason == "time limit" or exceeded_limit:
            return {"status": "stopped", "stopped_at": time_limit} | details
        status = "inaccurate" if result.exit_reason == "finished" else result.exit_reason
        return {"status": status} | details


def find_fastest_peer(rows: list[Record], target_name: str) -> Record | None:
    """Return the row of the fastest peer that met the named target, or None if none did."""
    accepted = (
        row
        for row in rows
        if row["peer"] and row["accuracy"] == target_name and row["status"] == "ok"
    )
    return min(accepted, key=lambda row: row["seconds"], default=None)


def get_default_memory_limit() -> float:
    """Return 8 GiB or half of the physical memory, whichever is smaller, in bytes."""
    return min(2**33, report.get_physical_memory() / 2)


class _AllTargetsMet(Exception):
    """Raised inside a peer to stop it once every accuracy target is met."""


class Trial:
    """Times one peer against several accuracy targets, each with its own time limit.

    A peer that can resume calls `submit_solution` with each iterate. Any other peer calls
    `search_tolerance`. `tolerances` holds the result of an earlier search, by target name.
    """

    def __init__(
        self,
        verifier: SolutionVerifier,
        targets: dict[str, AccuracyTarget],
        time_limits: dict[str, float],
        emit: Emit,
        tolerances: dict[str, float],
    ) -> None:
        self.verifier, self.targets, self.time_limits = verifier, targets, time_limits
        self.emit, self.tolerances = emit, tolerances
        self.unmet_targets = set(targets)
        self.stopwatch = process.Stopwatch()
        self.baseline_bytes = process.read_resident_bytes()

    def run_solver(self, solve: PeerSolver) -> None:
        """Start the timer, and call the peer with the raw samples."""
        self._resume_timer()
        with suppress(_AllTargetsMet):
            solve(self.verifier.source, self.verifier.target, self)
        self.stopwatch.pause()

    @contextmanager
    def pause_timer(self) -> Iterator[None]:
        """Exclude the body of a ``with`` statement from the time."""
        self.stopwatch.pause()
        yield
        self._resume_timer()

    def submit_solution(self, weights: ArrayLike, setting: str) -> None:
        """Verify the peer's current weights, with the timer paused."""
        self._record_solution(self.stopwatch.pause(), weights, {"setting": setting})
        if not self.unmet_targets:
            raise _AllTargetsMet
        self._resume_timer()

    def record_step(self) -> None:
        """Record the time of a step without weights, to compare the progress of two runs."""
        self.emit({"seconds": self.stopwatch.read_seconds(), "value": math.nan})

    def search_tolerance(self, solve: Callable[[float], ArrayLike]) -> None:
        """Solve from scratch at powers of ten, to find the loosest tolerance for each target."""
        self.stopwatch.pause()

        @functools.cache
        def time_solve(exponent: int) -> tuple[float, float]:
            """Return the seconds and the verified value of a solve at ``10**exponent``."""
            tolerance = 10.0**exponent
            self.stopwatch = process.Stopwatch()
            self._resume_timer()
            weights = solve(tolerance)
            seconds = self.stopwatch.pause()
            details = {"setting": f"tolerance {tolerance:.0e}", "tolerance": tolerance}
            return seconds, self._record_solution(seconds, weights, details)

        for name, target in sorted(self.targets.items(), key=lambda item: -item[1].tolerance):
            # Start at an earlier search's result, or else round the target's tolerance up.
            tolerance = self.tolerances.get(name, target.tolerance / self.verifier.initial_value)
            start = math.ceil(math.log10(tolerance) - 1e-9)
            start = min(max(start, _MIN_TOLERANCE_EXPONENT), _MAX_TOLERANCE_EXPONENT)
            if not target.is_met_by(time_solve(start)[1]):
                for exponent in range(start, _MIN_TOLERANCE_EXPONENT - 1, -1):
                    seconds, value = time_solve(exponent)
                    if target.is_met_by(value) or seconds > self.time_limits[name]:
                        break
            elif name not in self.tolerances:
                for exponent in range(start + 1, _MAX_TOLERANCE_EXPONENT + 1):
                    if not target.is_met_by(time_solve(exponent)[1]):
                        break

    def _resume_timer(self) -> None:
        names = self.unmet_targets or self.targets
        self.stopwatch.start(max(self.time_limits[name] for name in names))

    def _record_solution(self, seconds: float, weights: ArrayLike, details: Record) -> float:
        """Emit a record for the weights, and return their verified value."""
        value = self.verifier.compute_value(weights)
        self.unmet_targets -= {
            name for name, target in self.targets.items() if target.is_met_by(value)
        }
        peak_bytes = process.read_peak_bytes(self.baseline_bytes)
        self.emit({"seconds": seconds, "value": value, "peak_bytes": peak_bytes} | details)
        return value


def _trial_worker(
    emit: Emit,
    peer: str,
    samples_path: str,
    target_fields: dict[str, Record],
    time_limits: dict[str, float],
    tolerances: dict[str, float],
) -> None:
    """Import the peer, warm it up on a small problem, and run its trial."""
    solve, package = PEERS[peer]
    importlib.import_module(package)
    verifier = SolutionVerifier(*np.random.default_rng(0).standard_normal((2, 12, 3)))
    targets = {"warm-up": AccuracyTarget(reference=0, rtol=1, atol=verifier.initial_value)}
    Trial(verifier, targets, {"warm-up": 60}, lambda record: None, {}).run_solver(solve)
    emit({"libraries": report.describe_loaded_libraries()})

    verifier = SolutionVerifier(*process.load_shared_arrays(samples_path))
    targets = {name: AccuracyTarget(**fields) for name, fields in target_fields.items()}
    start_time = time.monotonic()
    while time.monotonic() - start_time < _MIN_TRIAL_SECONDS:
        Trial(verifier, targets, time_limits, emit, tolerances).run_solver(solve)


def _get_timed_records(result: WorkerResult) -> list[Record]:
    return [record for record in result.records if "seconds" in record]


def _order_peers(source: Array) -> list[str]:
    """List the peers with the expected fastest first. The order affects only the total run time."""
    row_count, column_count = source.shape
    if column_count <= 16:
        first_peer = "cvxopt"
    elif column_count >= 64 and row_count < sdp.count_dual_variables(column_count):
        first_peer = "dsdp"
    else:
        first_peer = "scs"
    return sorted(PEERS, key=lambda name: name != first_peer)


def _estimate_min_bytes(peer: str, source: Array) -> int:
    """Return a lower estimate of the memory of the peer's problem data and factorization."""
    row_count, column_count = source.shape
    nonzero_counts = np.count_nonzero(source, axis=1)
    entry_count = int(np.sum(nonzero_counts * (nonzero_counts + 1) // 2))
    triangle_size = column_count * (column_count + 1) // 2
    variable_count = min(row_count, sdp.count_dual_variables(column_count))
    inequality_count = row_count + 2 * column_count**2
    float_counts = {
        "scs": 2 * entry_count,
        "clarabel": 2 * entry_count + 2 * triangle_size**2,
        "cvxopt": 2 * inequality_count * variable_count,
        "dsdp": entry_count + variable_count**2 // 2,
        "ldm": 2 * inequality_count * row_count,
        "optax": source.size,
    }
    return 8 * float_counts[peer]
