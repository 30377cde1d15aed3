"""Measure time and memory at ten times the source count, and at ten times the vmap batch size."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.commands import overview
from benchmarks.harness import report
from benchmarks.harness.process import Emit, Record

if TYPE_CHECKING:
    from benchmarks.problems.features import FeatureCase

add_arguments = overview.add_arguments


def run_command(options: argparse.Namespace) -> None:
    """Measure on the CPU, and print the table."""
    overview.run_feature_benchmark("growth", _growth_worker, options, _format_table)


def _growth_worker(emit: Emit, patterns: list[str]) -> None:
    """Emit a record for each growth case whose name contains one of `patterns`."""
    import jax

    from benchmarks.problems.features import BATCH_GROWTH_CASES, SOURCE_GROWTH_CASES

    for measure_growth, cases in [
        (_measure_source_growth, SOURCE_GROWTH_CASES),
        (_measure_batch_growth, BATCH_GROWTH_CASES),
    ]:
        for case in cases:
            if any(pattern in case.name for pattern in patterns):
                emit({"name": case.name} | measure_growth(case))
                jax.clear_caches()


def _measure_source_growth(case: FeatureCase) -> Record:
    """Measure the case with its source count, which is `column_count`, and with a tenth of it."""
    small_case = replace(case, column_count=case.column_count // 10)
    small, large = (x.generate_arrays(case.row_count, np.float32) for x in (small_case, case))
    return {
        "axis": "sources",
        "shape": f"{case.row_count} x {case.column_count}",
        "tenth": _measure_program(case.function, small),
        "large": _measure_program(case.function, large),
    }


def _measure_batch_growth(case: FeatureCase) -> Record:
    """Measure a batch, and the same batch repeated ten times, for exactly ten times the work."""
    import jax

    seeds = range(overview.BATCH_SIZE)
    elements = [case.generate_arrays(case.row_count, np.float32, seed) for seed in seeds]
    small, large = (
        [np.stack(arrays) for arrays in zip(*elements * repeat_count, strict=True)]
        for repeat_count in (1, 10)
    )
    return {
        "axis": "batch",
        "shape": f"{10 * overview.BATCH_SIZE} of {case.row_count} x {case.column_count}",
        "tenth": _measure_program(jax.vmap(case.function), small),
        "large": _measure_program(jax.vmap(case.function), large),
    }


def _measure_program(function: Callable[..., Any], arrays: list[np.ndarray]) -> Record:
    """Compile `function`, and return its warm time and its memory."""
    import jax

    program, inputs = jax.jit(function).lower(*arrays).compile(), jax.device_put(arrays)
    if not np.all(np.isfinite(program(*inputs))):
        raise ArithmeticError(f"the output has NaN or infinite values for shape {arrays[0].shape}")
    seconds = overview.measure_warm_seconds(program, *inputs)
    return {"seconds": seconds, "bytes": overview.get_program_bytes(program)}


def _format_table(rows: list[Record]) -> str:
    """Format a line per feature and axis, in decreasing order of the growth in time."""

    def compute_growth(row: Record, key: str = "seconds") -> float:
        return row["large"][key] / row["tenth"][key]

    return report.format_records(
        {
            "Feature": row["name"],
            "10x": row["axis"],
            "Large input": row["shape"],
            "ms": report.format_milliseconds(row["large"]["seconds"]),
            "Time": report.format_number(compute_growth(row)),
            "Memory": report.format_number(compute_growth(row, "bytes")),
        }
        for row in sorted(rows, key=compute_growth, reverse=True)
    )
