"""Measurement of `minimize_discrepancy` in a worker: cold and warm time, memory and accuracy."""

import warnings
from typing import Any

import numpy as np

from benchmarks.harness import process
from benchmarks.harness.process import Emit, Record
from benchmarks.harness.report import format_number
from benchmarks.problems.verify import SolutionVerifier


def measure_solve(
    samples_path: str,
    *,
    dtype: str,
    platform: str,
    time_limit: float,
    rtol: float | None = None,
    solver: str | None = None,
    on_device: bool = False,
    time_warm_calls: bool = True,
    timeout: float | None = None,
    memory_limit: float = float("inf"),
) -> Record:
    """Solve the shared samples at default options, apart from `rtol` and the named `solver`.

    The timed calls receive NumPy arrays, or device arrays if `on_device` is true. The first call
    compiles, so it may take twice `time_limit`. `timeout` applies to the whole process.
    """
    worker_result = process.run_worker(
        _solve_worker,
        {
            "samples_path": samples_path,
            "rtol": rtol,
            "solver": solver,
            "time_limit": time_limit,
            "on_device": on_device,
            "time_warm_calls": time_warm_calls,
        },
        timeout=120 + 4 * time_limit if timeout is None else timeout,
        memory_limit=memory_limit,
        platform=platform,
        dtype=dtype,
    )
    return {"platform": platform, "dtype": dtype} | worker_result.to_row(time_limit)


def get_status_name(result: Any) -> str:
    """Return the name of the `Status` of a discjax result."""
    import discjax as dj

    return dj.Status(int(result.status)).name


def format_status(row: Record) -> str:
    """Return the solver's status in a row of `measure_solve`, or the reason why there is none."""
    return row["solver_status"] if row["status"] == "ok" else row["status"]


def format_solve_cells(row: Record) -> dict[str, str]:
    """Format a row of `measure_solve` as table cells. The gap is relative to the value."""
    relative_gap = 1 - row["lower_bound"] / row["value"] if row.get("value") else None
    return {
        "platform": row["platform"],
        "status": format_status(row),
        "rechecked gap": format_number(relative_gap),
        "warm s": format_number(row.get("seconds")),
        "cold s": format_number(row.get("cold_seconds")),
    }


def _solve_worker(
    emit: Emit,
    samples_path: str,
    rtol: float | None,
    solver: str | None,
    time_limit: float,
    on_device: bool,
    time_warm_calls: bool,
) -> None:
    """Emit the measurements of `measure_solve`, each as soon as it is available."""
    import jax

    import discjax as dj

    warnings.simplefilter("ignore")  # The status is reported instead.
    process.initialize_jax()
    baseline_bytes = process.read_resident_bytes()
    samples: Any = process.load_shared_arrays(samples_path)
    if on_device:
        samples = [jax.device_put(samples.pop(0)).block_until_ready() for _ in range(2)]
    options: Record = {} if rtol is None else {"rtol": rtol}
    if solver is not None:
        options["solver"] = getattr(dj.solvers, solver)()
    solve = process.make_blocking_call(dj.minimize_discrepancy, *samples, **options)

    cold_seconds, result = process.time_call(solve, 2 * time_limit)
    emit({"cold_seconds": cold_seconds})
    if time_warm_calls:
        seconds = process.measure_median_seconds(solve, time_limit=time_limit)
        emit({"seconds": seconds, "compile_seconds": max(cold_seconds - seconds, 0)})
    device_peak_bytes = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    emit({"peak_bytes": device_peak_bytes or process.read_peak_bytes(baseline_bytes)})

    verifier = SolutionVerifier(*(np.asarray(x, dtype=np.float64) for x in samples))
    emit(
        {
            "solver_status": get_status_name(result),
            "steps": int(result.num_steps),
            "value": verifier.compute_value(result.weights),
            "lower_bound": verifier.compute_lower_bound(*result.witness),
        }
    )
