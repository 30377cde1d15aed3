"""Measure how time and memory grow with the row count, in float32 at default options."""

import argparse
from itertools import pairwise

import numpy as np

from benchmarks.harness import arguments, measure, process, report
from benchmarks.harness.process import Record
from benchmarks.problems import cases


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    parser.add_argument(
        "--rows", type=int, nargs="+", default=[100_000, 1_000_000], help="default: 1e5 and 1e6"
    )
    parser.add_argument("--width", type=int, default=32, help="the column count; default: 32")
    arguments.add_seconds_option(parser, "--time-limit", 120.0)


def run_command(options: argparse.Namespace) -> None:
    """Solve one problem of each size on each platform, and print the tables."""
    rows: list[Record] = []
    results = report.create_results("scaling", rows=rows)
    for row_count in sorted(options.rows):
        samples = generate_samples(row_count, options.width)
        input_bytes = sum(x.nbytes for x in samples)
        labels = {"rows": row_count, "width": options.width, "input_bytes": input_bytes}
        with process.share_arrays(*samples) as samples_path:
            for platform in report.get_platforms(results):
                row = measure.measure_solve(
                    samples_path,
                    dtype="float32",
                    platform=platform,
                    time_limit=options.time_limit,
                    on_device=True,
                )
                rows.append(labels | row)
                report.save_results(options.output, results)
                report.log_progress(f"{row_count} rows, {platform}: {measure.format_status(row)}")
    report.print_report(results, _format_size_table(rows), _format_growth_table(rows))


def generate_samples(row_count: int, column_count: int) -> list[np.ndarray]:
    """Generate float32 samples of two distributions that do not depend on `row_count`."""
    return [x.astype(np.float32) for x in cases.generate_gaussian_series(row_count, column_count)]


def _format_size_table(rows: list[Record]) -> str:
    return report.format_records(
        {
            "shape": report.format_shape([row["rows"], row["width"]]),
            **measure.format_solve_cells(row),
            "input MiB": report.format_mebibytes(row["input_bytes"]),
            "peak MiB": report.format_mebibytes(row.get("peak_bytes")),
            "peak / input": report.format_ratio(row.get("peak_bytes"), row["input_bytes"]),
        }
        for row in rows
    )


def _format_growth_table(rows: list[Record]) -> str:
    return report.format_records(
        {
            "platform": platform,
            "step": f"{small['rows']} to {large['rows']}",
            "rows": report.format_ratio(large["rows"], small["rows"]),
            "warm time": report.format_ratio(large.get("seconds"), small.get("seconds")),
            "peak memory": report.format_ratio(large.get("peak_bytes"), small.get("peak_bytes")),
        }
        for platform, platform_rows in report.group_records(rows, "platform").items()
        for small, large in pairwise(platform_rows)
    )
