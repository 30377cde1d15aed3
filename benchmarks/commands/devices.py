"""Compare the CPU with an accelerator, and each device's data passes with its peak throughput."""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from benchmarks.commands import scaling
from benchmarks.harness import arguments, measure, process, report
from benchmarks.harness.process import Emit, Record
from benchmarks.problems import cases

PASS_SHAPES = [[1_000_000, 32], [125_000, 256], [16_000, 1024]]
PROBLEMS: dict[str, Callable[[], Sequence[np.ndarray]]] = {
    "gauss-1000x30": partial(cases.load_case, "gauss-1000x30"),
    "skewed": partial(cases.load_case, "skewed"),
    "gauss-100000x20": partial(cases.load_case, "gauss-100000x20"),
    "gauss-1000000x32": partial(scaling.generate_samples, 1_000_000, 32),
}
_MIN_REMAINING_SECONDS = 5.0  # With less of the budget left, a problem is skipped.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    arguments.add_seconds_option(parser, "--budget", 240.0)


def run_command(options: argparse.Namespace) -> None:
    """Measure as much as the budget allows. Exit with an error if a worker fails."""
    deadline = time.monotonic() + options.budget
    passes: dict[str, Record] = {}
    solves: list[Record] = []
    results = report.create_results("devices", passes=passes, solves=solves)
    platforms = report.get_platforms(results)
    report.print_report(results)
    if platforms == ["cpu"]:
        print("JAX found no accelerator, so only the CPU is measured.")

    for platform in platforms:
        timeout = (deadline - time.monotonic()) / 3
        result = process.run_worker(
            _roofline_worker, {"shapes": PASS_SHAPES}, timeout=timeout, platform=platform
        )
        peak_rates, *rows = result.records or [{}]
        passes[platform] = {"status": result.exit_reason, "ceilings": peak_rates, "rows": rows}
        report.save_results(options.output, results)
        print(f"\n{_format_pass_table(platform, passes[platform])}", flush=True)

    for name, generate in PROBLEMS.items():
        solves += [{"case": name} | row for row in _measure_problem(generate, platforms, deadline)]
        report.save_results(options.output, results)
    print(f"\n{_format_solve_table(solves)}")
    if any(row["status"] == "error" for row in [*passes.values(), *solves]):
        raise SystemExit("a worker failed")


def _measure_problem(
    generate: Callable[[], Sequence[np.ndarray]], platforms: list[str], deadline: float
) -> list[Record]:
    """Measure a float32 solve on each platform, unless `deadline` is too close."""
    if deadline - time.monotonic() < _MIN_REMAINING_SECONDS:
        return [{"platform": platform, "status": "out of time"} for platform in platforms]
    with process.share_arrays(*generate()) as samples_path:
        return [
            measure.measure_solve(
                samples_path,
                dtype="float32",
                platform=platform,
                time_limit=30,
                on_device=True,
                timeout=deadline - time.monotonic(),
            )
            for platform in platforms
        ]


def _roofline_worker(emit: Emit, shapes: list[list[int]]) -> None:
    """Emit the device's peak float32 rates, then one record for each data pass and shape.

    Williams, Waterman and Patterson, "Roofline: An Insightful Visual Performance Model for
    Multicore Architectures" (2009).
    """
    import discjax as dj

    emit(_measure_peak_rates())
    for row_count, column_count in shapes:
        x = _generate_normal(row_count, column_count)
        weights = abs(_generate_normal(row_count))
        matrix = _generate_normal(column_count, column_count)
        operands: Any = (dj.second_moment, weights), (dj.quadratic_forms, matrix + matrix.T)
        for function, operand in operands:
            emit(
                {
                    "pass": function.__name__,
                    "shape": [row_count, column_count],
                    "seconds": _time_queued_calls(function, x, operand),
                    "flops": 2 * row_count * column_count**2,
                    "bytes": x.nbytes + weights.nbytes,
                }
            )


def _measure_peak_rates() -> Record:
    """Measure the rate of matrix multiplication, and the memory bandwidth."""
    import jax
    import jax.numpy as jnp

    # The vector is far larger than any cache.
    matrix_size, vector_size = (2048, 2**27) if jax.default_backend() == "cpu" else (8192, 2**29)
    square = _generate_normal(matrix_size, matrix_size)
    # The data passes multiply at full float32 precision, so the reference product must too.
    product_seconds = _time_queued_calls(lambda a: jnp.matmul(a, a, precision="highest"), square)
    vector = jnp.ones(vector_size, jnp.float32)
    matrix = vector.reshape(-1, 1024)
    bandwidth = max(
        vector.nbytes / _time_queued_calls(jnp.sum, vector),
        vector.nbytes / _time_queued_calls(lambda a, b: jnp.dot(a, b), matrix, matrix[0]),
        2 * vector.nbytes / _time_queued_calls(jnp.negative, vector),
    )
    return {"flops_per_second": 2 * matrix_size**3 / product_seconds, "bytes_per_second": bandwidth}


def _generate_normal(*shape: int) -> Any:
    import jax.numpy as jnp

    return jnp.asarray(np.random.default_rng(0).standard_normal(shape, dtype=np.float32))


def _time_queued_calls(function: Callable[..., Any], *arrays: Any) -> float:
    """Return the warm seconds per call. On accelerators, 10 calls share one synchronization."""
    import jax

    compiled = jax.jit(function)
    compiled(*arrays).block_until_ready()
    queue_length = 1 if jax.default_backend() == "cpu" else 10

    def run_queue() -> None:
        for _ in range(queue_length):
            result = compiled(*arrays)
        result.block_until_ready()

    return process.measure_median_seconds(run_queue, time_budget=0.5) / queue_length


def _format_pass_table(platform: str, passes: Record) -> str:
    if not passes["ceilings"]:
        return f"{platform} ceilings: {passes['status']}"
    flop_rate = passes["ceilings"]["flops_per_second"]
    bandwidth = passes["ceilings"]["bytes_per_second"]

    def format_cells(row: Record) -> dict[str, str]:
        is_compute_bound = row["flops"] / flop_rate > row["bytes"] / bandwidth
        return {
            "pass": row["pass"],
            "shape": report.format_shape(row["shape"]),
            "ms": report.format_milliseconds(row["seconds"]),
            "of product ceiling": f"{row['flops'] / row['seconds'] / flop_rate:.0%}",
            "of bandwidth ceiling": f"{row['bytes'] / row['seconds'] / bandwidth:.0%}",
            "limited by": "product" if is_compute_bound else "bandwidth",
        }

    title = (
        f"{platform} ceilings in float32: {report.format_number(flop_rate / 1e9)} GFLOP/s,"
        f" {report.format_number(bandwidth / 1e9)} GB/s ({passes['status']})"
    )
    return f"{title}\n\n{report.format_records(map(format_cells, passes['rows']))}"


def _format_solve_table(rows: list[Record]) -> str:
    cpu_seconds = {row["case"]: row.get("seconds") for row in rows if row["platform"] == "cpu"}
    return report.format_records(
        {
            "case": row["case"],
            **measure.format_solve_cells(row),
            "compile s": report.format_number(row.get("compile_seconds")),
            "peak MiB": report.format_mebibytes(row.get("peak_bytes")),
            "against CPU": report.format_ratio(cpu_seconds[row["case"]], row.get("seconds")),
        }
        for row in rows
    )
