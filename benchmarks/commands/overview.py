"""Time every public feature, eagerly and under jit, vmap and grad, against a reference."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.harness import process, report
from benchmarks.harness.process import Emit, Record

if TYPE_CHECKING:
    from benchmarks.problems.features import Feature

BATCH_SIZE = 4
_TINY_ROW_COUNT = 100
_TRANSFORMATIONS = ("jit", "vmap", "grad")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="features whose names contain this"
    )


def run_command(options: argparse.Namespace) -> None:
    """Measure on the CPU, and print the table."""
    run_feature_benchmark("overview", _overview_worker, options, _format_table)


def run_feature_benchmark(
    name: str,
    worker: Callable[..., None],
    options: argparse.Namespace,
    format_table: Callable[[list[Record]], str],
) -> None:
    """Run `worker` on the features that ``--only`` selects, then save and print its records."""
    results = report.create_results(name)
    result = process.run_worker(worker, {"patterns": options.only}, timeout=3600, platform="cpu")
    report.save_results(options.output, results | {"rows": result.records})
    report.print_report(results, format_table(result.records))
    result.require_success(name)


def measure_warm_seconds(function: Callable[..., Any], *arrays: Any) -> float:
    """Return the median time of later calls, or the time of the first call if that is lower."""
    call = process.make_blocking_call(function, *arrays)
    first_seconds, _ = process.time_call(call)  # This call may compile.
    return min(
        first_seconds, process.measure_median_seconds(call, max_repeats=15, time_budget=0.15)
    )


def get_program_bytes(program: Any) -> int:
    """Return the memory of a compiled program's arguments, temporaries and outputs."""
    memory = program.memory_analysis()
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes


def _overview_worker(emit: Emit, patterns: list[str]) -> None:
    """Emit a record for each feature whose name contains one of `patterns`."""
    import jax

    from benchmarks.problems.features import FEATURES

    warnings.simplefilter("ignore")
    for feature in FEATURES:
        if any(pattern in feature.name for pattern in patterns):
            emit(_measure_feature(feature))
            jax.clear_caches()


def _measure_feature(feature: Feature) -> Record:
    """Measure eager calls at three sizes, and the transformations at a tenth of the full size."""
    import jax
    import jax.numpy as jnp

    row_counts = {"tenth": feature.row_count // 10, "large": feature.row_count}
    row: Record = {
        "name": feature.name,
        "shape": report.format_shape([feature.row_count, feature.column_count]),
        "reference": feature.reference_name,
    }
    for size, row_count in ({"tiny": _TINY_ROW_COUNT} | row_counts).items():
        row[size] = _measure_eager_call(feature, row_count, np.float32)
    with jax.enable_x64(True):
        row["large64"] = _measure_eager_call(feature, feature.row_count, np.float64)
    if not feature.is_traceable:
        return row

    arrays = jax.device_put(feature.generate_arrays(row_counts["tenth"], np.float32))
    row["jit"] = measure_warm_seconds(jax.jit(feature.function), *arrays)
    batch = [jnp.stack([x] * BATCH_SIZE) for x in arrays]
    row["vmap"] = measure_warm_seconds(jax.jit(jax.vmap(feature.function)), *batch) / BATCH_SIZE
    if feature.is_differentiable:
        gradient = jax.grad(lambda *arrays: jnp.sum(feature.function(*arrays)))
        row["grad"] = measure_warm_seconds(jax.jit(gradient), *arrays)
    for size, row_count in row_counts.items():
        lowered = jax.jit(feature.function).lower(*feature.generate_arrays(row_count, np.float32))
        row[size]["bytes"] = get_program_bytes(lowered.compile())
    return row


def _measure_eager_call(feature: Feature, row_count: int, dtype: type) -> Record:
    """Time the feature and its fastest reference. Transfers to the device are not timed."""
    import jax

    arrays = feature.generate_arrays(row_count, dtype)
    inputs = jax.device_put(arrays) if feature.is_traceable else arrays
    cold_seconds, output = process.time_call(process.make_blocking_call(feature.function, *inputs))
    if not np.all(np.isfinite(output)):
        raise ArithmeticError(f"{feature.name} returned NaN or infinite values on {row_count} rows")
    return {
        "cold_seconds": cold_seconds,
        "seconds": measure_warm_seconds(feature.function, *inputs),
        "reference": min(map(measure_warm_seconds, feature.bind_references(*arrays))),
    }


def _format_table(rows: list[Record]) -> str:
    """Format a line per feature, in decreasing order of time relative to the reference."""

    def compute_max_ratio(row: Record) -> float:
        return max(row[size]["seconds"] / row[size]["reference"] for size in ("large", "large64"))

    sorted_rows = sorted(rows, key=compute_max_ratio, reverse=True)
    return report.format_records(map(_format_cells, sorted_rows))


def _format_cells(row: Record) -> dict[str, str]:
    large, tenth = row["large"], row["tenth"]
    sizes = {"float32": large, "float64": row["large64"], "Tiny": row["tiny"]}
    return {
        "Feature": row["name"],
        "Large input": row["shape"],
        "ms": report.format_milliseconds(large["seconds"]),
        "Reference": row["reference"],
        **{name: _format_factor(x["seconds"], x["reference"]) for name, x in sizes.items()},
        "Cold, s": _format_factor(large["cold_seconds"], 1),
        **{name: _format_factor(row.get(name), tenth["seconds"]) for name in _TRANSFORMATIONS},
        "10x rows: time": _format_factor(large["seconds"], tenth["seconds"]),
        "memory": _format_factor(large.get("bytes"), tenth.get("bytes")),
    }


def _format_factor(numerator: float | None, denominator: float | None) -> str:
    """Format a quotient to two significant figures, without a unit."""
    if not numerator or not denominator:
        return report.MISSING
    factor = numerator / denominator
    return f"{factor:.0f}" if factor >= 10 else f"{factor:.2g}"
