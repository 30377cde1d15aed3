"""Worker processes, and the measurement of time and memory inside them.

A worker is a module-level function that runs in a new process as ``function(emit, **arguments)``.
Each record that it passes to ``emit`` reaches the parent, even if the process is killed later.
Arguments and records are serialized as JSON.
"""

import ctypes
import importlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

type Record = dict[str, Any]
type Emit = Callable[[Record], None]

CHECKOUT = Path(__file__).resolve().parents[2]
_BLAS_KERNEL_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


@dataclass(frozen=True)
class WorkerResult:
    """The records that a worker emitted, and how its process ended."""

    records: list[Record]
    exit_reason: str  # "finished", "time limit", "memory limit" or "error"
    seconds: float
    cpu_seconds: float

    def merge_records(self) -> Record:
        """Merge all records into one. Later values override earlier ones."""
        return {key: value for record in self.records for key, value in record.items()}

    def to_row(self, time_limit: float) -> Record:
        """Merge the records, and add a status: "ok", "stopped", "memory limit" or "error"."""
        row = self.merge_records()
        if self.exit_reason == "time limit":
            return row | {"status": "stopped", "stopped_at": min(time_limit, self.seconds)}
        return row | {"status": "ok" if self.exit_reason == "finished" else self.exit_reason}

    def require_success(self, name: str) -> "WorkerResult":
        """Return this result if the worker `name` finished, and exit with an error otherwise."""
        if self.exit_reason != "finished":
            raise SystemExit(f"the {name} worker did not finish: {self.exit_reason}")
        return self


def run_worker(
    function: Callable[..., None],
    arguments: Record,
    *,
    timeout: float,
    memory_limit: float = float("inf"),
    thread_count: int | None = None,
    platform: str | None = None,
    dtype: str | None = None,
    python: str = sys.executable,
) -> WorkerResult:
    """Run `function` in a new process, and wait for the process to exit.

    Args:
        function: The worker. The new process imports it by its module and name.
        arguments: Its keyword arguments.
        timeout: Seconds for the whole process, imports included. `Stopwatch` limits one part.
        memory_limit: The maximum resident memory, in bytes.
        thread_count: Threads for BLAS and OpenMP. None uses each library's default.
        platform: "cpu" restricts JAX to the CPU. Any other value uses JAX's default platform.
        dtype: JAX's default floating-point dtype. None inherits the setting.
        python: The interpreter.
    """
    environment = make_environment(thread_count) | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    if platform == "cpu":
        environment["JAX_PLATFORMS"] = "cpu"
    if dtype is not None:
        environment["JAX_ENABLE_X64"] = str(dtype == "float64")
    name = f"{function.__module__}:{function.__name__}"
    with tempfile.TemporaryDirectory() as directory:
        records_path, log_path = Path(directory, "records"), Path(directory, "log")
        records_path.touch()
        command = [python, "-m", __name__, name, json.dumps(arguments), str(records_path)]
        before = os.times()
        with log_path.open("w") as log:
            worker = subprocess.Popen(
                command, cwd=CHECKOUT, env=environment, stdout=log, stderr=log
            )
            exit_reason = _wait_for_exit(worker, time.monotonic() + timeout, memory_limit)
        after = os.times()
        if exit_reason == "error":
            log_tail = log_path.read_text(errors="replace")[-1500:]
            print(f"{name} failed with code {worker.returncode}:\n{log_tail}", file=sys.stderr)
        complete_lines = records_path.read_text().split("\n")[:-1]
    return WorkerResult(
        [json.loads(line) for line in complete_lines],
        exit_reason,
        seconds=after.elapsed - before.elapsed,
        cpu_seconds=(after.children_user + after.children_system)
        - (before.children_user + before.children_system),
    )


def make_environment(thread_count: int | None) -> dict[str, str]:
    """Copy the environment variables, without inherited BLAS kernel and thread settings."""
    excluded = _BLAS_KERNEL_VARIABLES + _THREAD_VARIABLES
    environment = {name: value for name, value in os.environ.items() if name not in excluded}
    if thread_count is not None:
        environment |= dict.fromkeys(_THREAD_VARIABLES, str(thread_count))
    return environment


@contextmanager
def share_arrays(*arrays: np.ndarray) -> Iterator[str]:
    """Write arrays to a temporary file, and yield its path for `load_shared_arrays`."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "arrays.npz")
        np.savez(path, *arrays)
        yield str(path)


def load_shared_arrays(path: str) -> list[np.ndarray]:
    """Read the arrays that `share_arrays` wrote."""
    with np.load(path) as arrays:
        return [arrays[name] for name in arrays.files]


class Stopwatch:
    """A timer that accumulates the time between `start` and `pause`. Use it only in a worker.

    Exceeding the time limit kills the process with SIGALRM, even inside a solver's C code.
    """

    def __init__(self) -> None:
        self._elapsed_seconds = 0.0
        self._start_time = time.perf_counter()

    def start(self, time_limit: float) -> None:
        """Start or resume. `time_limit` applies to the accumulated seconds."""
        signal.setitimer(signal.ITIMER_REAL, max(time_limit - self._elapsed_seconds, 1e-6))
        self._start_time = time.perf_counter()

    def read_seconds(self) -> float:
        """Return the accumulated seconds of a running stopwatch."""
        return self._elapsed_seconds + (time.perf_counter() - self._start_time)

    def pause(self) -> float:
        """Stop the timer, and return the accumulated seconds."""
        self._elapsed_seconds = self.read_seconds()
        signal.setitimer(signal.ITIMER_REAL, 0)
        return self._elapsed_seconds


def time_call[T](call: Callable[[], T], time_limit: float | None = None) -> tuple[float, T]:
    """Return the seconds that `call` takes, and its result. See `Stopwatch` for `time_limit`."""
    if time_limit is None:
        start_time = time.perf_counter()
        result = call()
        return time.perf_counter() - start_time, result
    stopwatch = Stopwatch()
    stopwatch.start(time_limit)
    result = call()
    return stopwatch.pause(), result


def measure_median_seconds(
    call: Callable[[], object],
    *,
    max_repeats: int = 7,
    time_budget: float = 2.0,
    time_limit: float | None = None,
) -> float:
    """Return the median time of `max_repeats` calls, or of those that start in `time_budget`."""
    durations: list[float] = []
    while len(durations) < max_repeats and sum(durations) < time_budget:
        durations.append(time_call(call, time_limit)[0])
    return statistics.median(durations)


def make_blocking_call[T](function: Callable[..., T], *args: Any, **kwargs: Any) -> Callable[[], T]:
    """Bind the arguments of a JAX function, in a call that waits until its outputs are ready."""
    import jax

    return lambda: jax.block_until_ready(function(*args, **kwargs))


def initialize_jax() -> None:
    """Start JAX's runtime, compiler and LAPACK, to exclude them from later measurements."""
    import jax

    jax.block_until_ready(jax.jit(lambda x: jax.numpy.linalg.eigh(x @ x))(np.eye(2)))


def read_resident_bytes(pid: int | str = "self") -> int | None:
    """Return the current resident memory of a process, or None if the system is not Linux."""
    return _read_memory_field(pid, "VmRSS")


def read_peak_bytes(baseline_bytes: int | None = 0) -> int | None:
    """Return this process's peak resident memory minus `baseline_bytes`, or None if unknown."""
    peak_bytes = _read_memory_field("self", "VmHWM")
    return None if peak_bytes is None or baseline_bytes is None else peak_bytes - baseline_bytes


def measure_added_bytes(call: Callable[[], object]) -> int | None:
    """Return the peak resident memory that one call adds, or None without Linux and glibc."""
    try:
        # The call could otherwise reuse freed pages that are still resident.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    except (AttributeError, OSError):
        return None
    baseline_bytes = read_resident_bytes()
    call()
    return read_peak_bytes(baseline_bytes)


def _read_memory_field(pid: int | str, field: str) -> int | None:
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError:
        return None
    return next((1024 * int(line.split()[1]) for line in lines if line.startswith(field)), None)


def _wait_for_exit(worker: subprocess.Popen, deadline: float, memory_limit: float) -> str:
    """Wait until the worker exits or exceeds a limit, and return the exit reason."""
    # Resident memory is polled because JAX and MKL reserve far more address space than they use.
    try:
        while worker.poll() is None:
            if time.monotonic() > deadline:
                return "time limit"
            if (read_resident_bytes(worker.pid) or 0) > memory_limit:
                return "memory limit"
            time.sleep(0.05)
    finally:
        worker.kill()
        worker.wait()
    return {0: "finished", -signal.SIGALRM: "time limit"}.get(worker.returncode, "error")


def _call_worker(qualified_name: str, arguments_json: str, records_path: str) -> None:
    """Call the function "module:name" in this process, and write its records as JSON Lines."""
    module_name, function_name = qualified_name.split(":")
    function = getattr(importlib.import_module(module_name), function_name)
    with open(records_path, "w") as file:

        def emit_record(record: Record) -> None:
            print(json.dumps(record), file=file, flush=True)

        function(emit_record, **json.loads(arguments_json))


if __name__ == "__main__":
    _call_worker(*sys.argv[1:])
