"""Time gradients through a solve's value and weights, as multiples of the solve's time."""

import argparse
import statistics
import sys
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.harness import arguments, process, report
from benchmarks.harness.process import Emit, Record
from benchmarks.problems import cases

CASES = {
    "gauss-200x10": partial(cases.generate_gaussian, 200, 10, seed=31),
    "gauss-1000x30": partial(cases.generate_gaussian, 1000, 30, seed=32),
    "skewed-3000x50": partial(cases.generate_skewed, 3000, 50, seed=33),
    "embedding-10000x32": partial(cases.generate_embeddings, 10_000, 32, seed=34),
    "gauss-100000x64": partial(cases.generate_gaussian, 100_000, 64, seed=35),
}
_ROUND_COUNT = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    parser.add_argument(
        "--baseline", type=Path, metavar="DIR", help="another checkout, for the solve and value"
    )
    arguments.add_subset_option(parser, "--cases", CASES)
    arguments.add_floors_option(parser, [0.25, 0])


def run_command(options: argparse.Namespace) -> None:
    """Time each case in its own worker for each checkout, and print the table."""
    rows: list[Record] = []
    results = report.create_results("derivatives", rows=rows)
    checkouts = {"current": (process.CHECKOUT, ["solve", "value", "weights"])}
    if options.baseline is not None:
        checkouts["baseline"] = options.baseline.resolve(), ["solve", "value"]
    for name in options.cases:
        for fraction in options.floors:
            for version, (checkout, outputs) in checkouts.items():
                worker_arguments = {
                    "checkout": str(checkout),
                    "case": name,
                    "min_effective_fraction": fraction or None,
                    "outputs": outputs,
                }
                result = process.run_worker(_gradient_worker, worker_arguments, timeout=1800)
                labels = {"case": name, "floor": fraction, "version": version}
                rows.append(labels | result.merge_records())
                report.save_results(options.output, results)
                report.log_progress(" ".join(_format_row(rows[-1])))
    header = ["case", "floor", "version", "solve ms", "value", "weights", "MiB", "compile s"]
    report.print_report(results, report.format_table(header, [_format_row(row) for row in rows]))


def _gradient_worker(
    emit: Emit, checkout: str, case: str, min_effective_fraction: float | None, outputs: list[str]
) -> None:
    """Emit the time, memory and compile time of each of `outputs`, with discjax from `checkout`.

    Gradients are with respect to both samples and `min_effective_fraction`, and include the solve.
    """
    sys.path.insert(0, checkout)
    import jax

    import discjax as dj

    source, target = (x.astype(np.float32) for x in CASES[case]())
    losses = np.tanh(source[:, 0] * source[:, 1] / source[:, :2].std() ** 2)
    fraction = None if min_effective_fraction is None else np.float32(min_effective_fraction)
    inputs = jax.device_put((source, target, fraction))
    process.initialize_jax()

    def solve_problem(inputs: Any) -> Any:
        return dj.minimize_discrepancy(*inputs[:2], min_effective_fraction=inputs[2])

    functions: dict[str, Any] = {
        "solve": solve_problem,
        "value": jax.value_and_grad(lambda x: solve_problem(x).value),
        "weights": jax.value_and_grad(lambda x: (solve_problem(x).weights * losses).sum()),
    }
    calls, records = {}, {}
    for name in outputs:
        jax.clear_caches()
        start_time = perf_counter()
        program: Any = jax.jit(functions[name]).lower(inputs).compile()
        records[name] = {
            "compile_seconds": perf_counter() - start_time,
            "temporary_bytes": program.memory_analysis().temp_size_in_bytes,
        }
        calls[name] = process.make_blocking_call(program, inputs)

    # Interleaving exposes every program to the same variation in machine speed.
    time_round = partial(process.measure_median_seconds, max_repeats=25, time_budget=0.3)
    rounds = [{name: time_round(calls[name]) for name in outputs} for _ in range(_ROUND_COUNT)]
    for name in outputs:
        seconds = statistics.median(times[name] for times in rounds)
        emit({name: records[name] | {"seconds": seconds}})


def _format_row(row: Record) -> list[str]:
    """Format one row. Memory and compile time are listed for the solve, value and weights."""
    labels = [row["case"], str(row["floor"] or "none"), row["version"]]
    if "solve" not in row:
        return [*labels, "FAILED", "", "", "", ""]
    records = [row[name] for name in ("solve", "value", "weights") if name in row]
    solve_seconds = row["solve"]["seconds"]
    ratios = [
        report.format_ratio(row[name]["seconds"], solve_seconds) if name in row else ""
        for name in ("value", "weights")
    ]
    memory = ", ".join(report.format_mebibytes(record["temporary_bytes"]) for record in records)
    compile_times = ", ".join(report.format_number(record["compile_seconds"]) for record in records)
    return [*labels, report.format_milliseconds(solve_seconds), *ratios, memory, compile_times]
