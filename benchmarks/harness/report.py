"""Benchmark output: the environment record, statistics, Markdown tables and JSON files."""

import json
import math
import os
import platform
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

from benchmarks.harness.process import CHECKOUT, Emit, Record, run_worker

MISSING = "-"
_PACKAGES = ("jax", "jaxlib", "numpy", "scipy", "optax", "scs", "clarabel", "cvxopt", "adapt")


def create_results(benchmark: str, **fields: Any) -> Record:
    """Create the top-level JSON object of a benchmark, with the environment and `fields`."""
    return {"benchmark": benchmark, "environment": describe_environment(), **fields}


def get_platforms(results: Record) -> list[str]:
    """Return the JAX platforms of the machine that produced `results`, the default first."""
    return list(results["environment"]["devices"])


def save_results(path: Path | None, results: Record) -> None:
    """Write `results` as JSON, atomically, so that an interrupted run leaves a valid file."""
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_name(path.name + ".partial")
        text = json.dumps(_replace_non_finite(results), indent=1, allow_nan=False)
        temporary_path.write_text(text + "\n")
        temporary_path.replace(path)


def print_report(results: Record, *sections: str) -> None:
    """Print one line on the environment of `results`, then each nonempty section."""
    environment = results["environment"]
    devices = "; ".join(
        f"{name}: {', '.join(kinds)}" for name, kinds in environment["devices"].items()
    )
    headline = (
        f"{environment['processor']}, {environment['cores']} cores,"
        f" {environment['memory_bytes'] / 2**30:.0f} GiB;"
        f" JAX {environment['versions']['jax']} ({devices})"
    )
    print(headline, *filter(None, sections), sep="\n\n", flush=True)


def log_progress(message: str) -> None:
    """Print a progress message to standard error."""
    print(message, file=sys.stderr, flush=True)


def describe_environment() -> Record:
    """Describe the hardware and software, without paths or host names.

    JAX starts in a worker, so that the calling process does not reserve a device.
    """
    devices = run_worker(_list_devices_worker, {}, timeout=60).require_success("JAX device")
    return {
        "date": datetime.now(UTC).date().isoformat(),
        "commit": _get_commit(),
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _get_processor_name(),
        "cores": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
        "memory_bytes": get_physical_memory(),
        "devices": devices.merge_records(),
        "versions": {"python": platform.python_version()} | _get_versions(_PACKAGES),
    }


def describe_loaded_libraries() -> Record:
    """Return the package versions and BLAS kernels that this process has loaded."""
    record: Record = {"versions": _get_versions(name for name in _PACKAGES if name in sys.modules)}
    try:
        from threadpoolctl import threadpool_info
    except ImportError:
        return record
    keys = ("prefix", "version", "architecture", "num_threads")
    return record | {"blas": [{key: pool.get(key) for key in keys} for pool in threadpool_info()]}


def get_physical_memory() -> int:
    """Return the size of main memory, in bytes."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def group_records(records: Iterable[Record], key: str) -> dict[Any, list[Record]]:
    """Group records by their value of `key`, in order of first appearance."""
    groups: dict[Any, list[Record]] = {}
    for record in records:
        groups.setdefault(record[key], []).append(record)
    return groups


def compute_geometric_mean_interval(log_ratios: np.ndarray) -> tuple[float, float]:
    """Return the geometric mean of ratios, and the half-width of the 95% interval of its log.

    `log_ratios` has shape (strata, seeds), with independent entries. The interval is Student's,
    over the seeds. With one seed, the half-width is NaN.
    """
    stratum_count, seed_count = log_ratios.shape
    geometric_mean = float(np.exp(log_ratios.mean()))
    if seed_count == 1:
        return geometric_mean, math.nan
    standard_error = np.sqrt(log_ratios.var(axis=1, ddof=1).sum() / seed_count) / stratum_count
    return geometric_mean, float(special.stdtrit(seed_count - 1, 0.975) * standard_error)


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Format text cells as an aligned Markdown table."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def format_records(records: Iterable[Mapping[str, object]]) -> str:
    """Format mappings from column heading to cell as a table. No records give an empty string."""
    records = list(records)
    rows = [[str(cell) for cell in record.values()] for record in records]
    return format_table(list(records[0]), rows) if records else ""


def format_number(value: float | None, unit: str = "") -> str:
    """Format three significant figures, without an exponent for large values."""
    if value is None:
        return MISSING
    return (f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}") + unit


def format_ratio(numerator: float | None, denominator: float | None) -> str:
    """Format a quotient such as "12.5x", if both operands are known and nonzero."""
    return format_number(numerator / denominator, "x") if numerator and denominator else MISSING


def format_milliseconds(seconds: float | None) -> str:
    """Format a duration in milliseconds."""
    return format_number(None if seconds is None else 1000 * seconds)


def format_mebibytes(byte_count: float | None) -> str:
    """Format a number of bytes in MiB."""
    return format_number(None if byte_count is None else byte_count / 2**20)


def format_shape(shape: Iterable[int]) -> str:
    """Format a shape such as "1000 x 30"."""
    return " x ".join(map(str, shape))


def format_solve_time(row: Record | None) -> str:
    """Format the seconds of an accepted solution, or the reason why there is none.

    An asterisk marks a row that was reused from an earlier run.
    """
    if row is None:
        return MISSING
    if row["status"] == "ok":
        text = format_number(row["seconds"])
    elif row["status"] == "stopped":
        text = f"> {format_number(row['stopped_at'])}"
    else:
        text = row["status"]
    return text + ("*" if row.get("reused") else "")


def _list_devices_worker(emit: Emit) -> None:
    """Emit the device kinds of JAX's default platform, then those of the CPU."""
    import jax

    for name in (jax.default_backend(), "cpu"):
        emit({name: [device.device_kind for device in jax.devices(name)]})


def _get_versions(packages: Iterable[str]) -> dict[str, str]:
    return {
        name: distribution.version
        for name in packages
        for distribution in metadata.distributions(name=name)
    }


def _get_processor_name() -> str:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    names = (line.split(":", 1)[1].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def _get_commit() -> str | None:
    command = ["git", "describe", "--always", "--dirty"]
    try:
        completed = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    except OSError:
        return None
    return completed.stdout.strip() or None


def _replace_non_finite(item: Any) -> Any:
    """Replace NaN and infinite values, which JSON lacks, with None."""
    if isinstance(item, dict):
        return {key: _replace_non_finite(value) for key, value in item.items()}
    if isinstance(item, list):
        return [_replace_non_finite(value) for value in item]
    return None if isinstance(item, float) and not math.isfinite(item) else item
