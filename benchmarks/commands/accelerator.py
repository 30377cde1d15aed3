"""Time large float32 solves on an accelerator, with samples that are generated on the device."""

import argparse
import time
from functools import partial
from typing import Any, NamedTuple

from benchmarks.harness import arguments, process, report
from benchmarks.harness.process import Emit, Record


class Case(NamedTuple):
    """A batch of Gaussian problems. A `batch_size` of None means one eager call."""

    batch_size: int | None
    row_count: int
    column_count: int
    min_effective_fraction: float | None


CASES = {
    "1000x30": Case(None, 1000, 30, None),
    "1000x30-floor": Case(None, 1000, 30, 0.25),
    "4096x128x8": Case(4096, 128, 8, None),
    "1000000x128-floor": Case(None, 1_000_000, 128, 0.25),
    "1000000x768-floor": Case(None, 1_000_000, 768, 0.25),
    "10000000x128-floor": Case(None, 10_000_000, 128, 0.25),
}
_VERIFICATION_BLOCK_SIZE = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    arguments.add_subset_option(parser, "--cases", CASES)
    arguments.add_seconds_option(parser, "--budget", 300.0)


def run_command(options: argparse.Namespace) -> None:
    """Measure each case in its own worker. Exit with an error if a worker fails."""
    deadline = time.monotonic() + options.budget
    rows: list[Record] = []
    results = report.create_results("accelerator", rows=rows)
    if report.get_platforms(results) == ["cpu"]:
        print("JAX found no accelerator, so no case was run.")
        return
    for name in options.cases:
        result = process.run_worker(
            _solve_worker, {"name": name}, timeout=deadline - time.monotonic()
        )
        rows.append({"case": name, "exit_reason": result.exit_reason} | result.merge_records())
        report.save_results(options.output, results)
        report.log_progress(str(rows[-1]))
    report.print_report(results, report.format_records(map(_format_cells, rows)))
    if any(row["exit_reason"] == "error" for row in rows):
        raise SystemExit("a worker failed")


def _solve_worker(emit: Emit, name: str) -> None:
    """Emit the times of one case, and the relative error of its first problem's value."""
    import jax

    import discjax as dj

    batch_size, row_count, column_count, min_effective_fraction = CASES[name]
    generate: Any = partial(_generate_samples, row_count=row_count, column_count=column_count)
    solve: Any = partial(dj.minimize_discrepancy, min_effective_fraction=min_effective_fraction)
    key = jax.random.key(0)
    if batch_size is not None:
        generate, solve = jax.vmap(generate), jax.jit(jax.vmap(solve))
        key = jax.random.split(key, batch_size)
    samples = jax.block_until_ready(jax.jit(generate)(key))

    call = process.make_blocking_call(solve, *samples)
    cold_seconds, result = process.time_call(call)
    convergence = {
        "converged": float(result.converged.mean()),
        "steps": int(result.num_steps.max()),
    }
    emit(convergence | {"cold_seconds": cold_seconds})
    emit({"seconds": process.measure_median_seconds(call)})

    arrays = *samples, result.weights, result.value
    source, target, weights, value = arrays if batch_size is None else (x[0] for x in arrays)
    emit({"value_error": abs(float(value) / _recompute_value(source, target, weights) - 1)})


def _generate_samples(key: Any, row_count: int, column_count: int) -> tuple[Any, Any]:
    """Sample the distribution of `cases.generate_gaussian`, at its default shift, in JAX."""
    import jax

    shapes = [(row_count, column_count)] * 2 + [(column_count,) * 2, (column_count,)]
    source, target, mixing, offset = map(jax.random.normal, jax.random.split(key, 4), shapes)
    return source, target + 0.5 / column_count**0.5 * (target @ mixing + 2 * offset)


def _recompute_value(source: Any, target: Any, weights: Any) -> float:
    """Compute the discrepancy of `weights` in float64 on the device, in blocks of rows."""
    import jax
    import jax.numpy as jnp

    row_count, column_count = source.shape
    block_size = min(_VERIFICATION_BLOCK_SIZE, row_count)
    with jax.enable_x64(True):
        difference, total_weight = jnp.zeros((column_count,) * 2), weights.astype(float).sum()
        for start in range(0, row_count, block_size):
            x, y, z = (
                jax.lax.dynamic_slice_in_dim(array, start, block_size).astype(float)
                for array in (source, target, weights)
            )
            difference += y.T @ y / row_count - (x.T * z) @ x / total_weight
        return float(abs(jnp.linalg.eigvalsh(difference)).max())


def _format_cells(row: Record) -> dict[str, str]:
    return {
        "case": row["case"],
        "exit": row["exit_reason"],
        "fraction converged": report.format_number(row.get("converged")),
        "max steps": report.format_number(row.get("steps")),
        "warm s": report.format_number(row.get("seconds")),
        "cold s": report.format_number(row.get("cold_seconds")),
        "value error": report.format_number(row.get("value_error")),
    }
