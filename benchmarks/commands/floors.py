"""Time default solves at several values of min_effective_fraction, against another checkout."""

import argparse
import statistics
import sys
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np

from benchmarks.harness import arguments, process, report
from benchmarks.harness.process import Emit, Record
from benchmarks.problems import cases
from benchmarks.problems.cases import Case
from benchmarks.problems.verify import SolutionVerifier

# The constrained solver was tuned on these cases, which include "counts" of the held-out suite.
TUNED_CASES = cases.MAIN_CASES | {
    "counts": cases.HELD_OUT_CASES["counts"],
    "embedding-256x64": Case(partial(cases.generate_embeddings, 256, 64)),
    "embedding-5000x128": Case(partial(cases.generate_embeddings, 5000, 128)),
    "sentences-kitchen": Case(
        partial(cases.load_sentence_samples, target="kitchen"), needs_data=True
    ),
}
UNTUNED_CASES = {
    **{name: case for name, case in cases.HELD_OUT_CASES.items() if name not in TUNED_CASES},
    "sentences-books": Case(partial(cases.load_sentence_samples, target="books"), needs_data=True),
    "skewed-3000x50": Case(partial(cases.generate_skewed, 3000, 50, seed=21)),
    "embedding-100000x128": Case(partial(cases.generate_embeddings, 100_000, 128, seed=22)),
    "embedding-10000x768": Case(partial(cases.generate_embeddings, 10_000, 768, seed=23)),
    "gauss-1000000x32": Case(partial(cases.generate_gaussian, 1_000_000, 32, seed=24)),
}
CASES = TUNED_CASES | UNTUNED_CASES
_VERSIONS = ("current", "baseline")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    parser.add_argument(
        "--baseline", type=Path, required=True, metavar="DIR", help="the other checkout"
    )
    arguments.add_data_option(parser)
    arguments.add_subset_option(parser, "--cases", CASES)
    arguments.add_floors_option(parser, [0.9, 0.5, 0.25, 0.1])
    parser.add_argument(
        "--dtype", choices=["float32", "float64"], default="float32", help="default: float32"
    )
    arguments.add_seconds_option(parser, "--time-limit", 60.0)
    parser.add_argument(
        "--shapes", action="store_true", help="also time 40 row counts, and solve 200 shapes"
    )


def run_command(options: argparse.Namespace) -> None:
    """Time each case in its own worker for each checkout, and print the tables."""
    if not (options.baseline / "discjax").is_dir():
        raise SystemExit(f"--baseline must be a checkout of discjax, but {options.baseline} is not")
    rows: list[Record] = []
    results = report.create_results("floors", rows=rows)
    for name in options.cases:
        if CASES[name].needs_data and options.data is None:
            report.log_progress(f"{name}: skipped, because it requires --data")
            continue
        case_rows = _measure_case(name, options)
        rows += case_rows
        report.save_results(options.output, results)
        report.log_progress(f"{name}: {' '.join(map(_format_cell, case_rows))}")
    report.print_report(
        results, _format_time_table(rows, options.floors), "\n".join(_summarize_speedups(rows))
    )
    if options.shapes:
        results["shapes"] = process.run_worker(_shapes_worker, {}, timeout=3600).merge_records()
        report.save_results(options.output, results)
        print("", *(f"- {key}: {value}" for key, value in results["shapes"].items()), sep="\n")


def _measure_case(name: str, options: argparse.Namespace) -> list[Record]:
    """Return one row per value of ``--floors``, with a record for each checkout that finished."""
    rows: list[Record] = [{"case": name, "floor": fraction} for fraction in options.floors]
    checkouts = process.CHECKOUT, options.baseline.resolve()
    with process.share_arrays(*CASES[name].build_samples(options.data)) as samples_path:
        for version, checkout in zip(_VERSIONS, checkouts, strict=True):
            worker_arguments = {
                "checkout": str(checkout),
                "samples_path": samples_path,
                "fractions": [fraction or None for fraction in options.floors],
                "dtype": options.dtype,
                "time_limit": options.time_limit,
            }
            result = process.run_worker(
                _solve_worker, worker_arguments, timeout=3600, dtype=options.dtype
            )
            for row, record in zip(rows, result.records, strict=False):
                row[version] = record
    return rows


def _solve_worker(
    emit: Emit,
    checkout: str,
    samples_path: str,
    fractions: list[float | None],
    dtype: str,
    time_limit: float,
) -> None:
    """Emit a record for each `min_effective_fraction` in `fractions`, with discjax from `checkout`.

    Each result's gap is recomputed in float64 from its weights and witness.
    """
    sys.path.insert(0, checkout)
    import discjax as dj

    warnings.simplefilter("ignore", dj.ConvergenceWarning)
    source, target = (x.astype(dtype) for x in process.load_shared_arrays(samples_path))
    verifier = SolutionVerifier(source.astype(float), target.astype(float))
    process.initialize_jax()
    for fraction in fractions:
        solve = process.make_blocking_call(
            dj.minimize_discrepancy, source, target, min_effective_fraction=fraction
        )
        cold_seconds, result = process.time_call(solve, time_limit + 30)
        seconds = process.measure_median_seconds(solve, time_budget=1.0, time_limit=time_limit)
        lower_bound = verifier.compute_lower_bound(*result.witness, fraction)
        gap = verifier.compute_value(result.weights) - lower_bound
        max_gap = result.tolerance + verifier.compute_default_atol(dtype)
        emit(
            {
                "seconds": seconds,
                "compile_seconds": max(cold_seconds - seconds, 0),
                "is_certified": bool(result.converged and gap <= max_gap),
            }
        )


def _shapes_worker(emit: Emit) -> None:
    """Emit the time for 40 tables of 700 to 1200 rows, then the memory used by 200 shapes."""
    import discjax as dj

    def time_solve(row_count: int, column_count: int) -> float:
        samples = cases.generate_gaussian(row_count, column_count, seed=row_count)
        solve = process.make_blocking_call(
            dj.minimize_discrepancy, *samples, min_effective_fraction=0.25
        )
        return process.time_call(solve)[0]

    row_counts = np.random.default_rng(0).integers(700, 1201, 40)
    seconds = [time_solve(row_count, 20) for row_count in row_counts]
    emit({"first call, s": round(seconds[0], 1), "40 tables, s": round(sum(seconds), 1)})
    for shape_count, row_count in enumerate(np.geomspace(100, 8000, 200).astype(int), 1):
        time_solve(row_count, 8)
        if shape_count % 50 == 0:
            mebibytes = report.format_mebibytes(process.read_resident_bytes())
            emit({f"MiB after {shape_count} shapes": mebibytes})


def _compute_speedup(row: Record) -> float | None:
    """Return the speed-up over the baseline, or None unless both results are certified."""
    if not all(row.get(version, {}).get("is_certified") for version in _VERSIONS):
        return None
    return row["baseline"]["seconds"] / row["current"]["seconds"]


def _format_cell(row: Record) -> str:
    """Format the warm milliseconds, with the speed-up in parentheses."""
    if not row.get("current", {}).get("is_certified"):
        return "FAILED"
    milliseconds = report.format_milliseconds(row["current"]["seconds"])
    return f"{milliseconds} ({report.format_number(_compute_speedup(row), 'x')})"


def _format_time_table(rows: list[Record], fractions: list[float]) -> str:
    table_rows = []
    for case_rows in batched(rows, len(fractions)):
        first_row = case_rows[0]
        compile_times = (
            report.format_number(first_row.get(version, {}).get("compile_seconds"))
            for version in _VERSIONS
        )
        table_rows.append([first_row["case"], *map(_format_cell, case_rows), *compile_times])
    headings = (f"floor {fraction or 'none'}" for fraction in fractions)
    return report.format_table(["case", *headings, "compile s", "baseline's"], table_rows)


def _summarize_speedups(rows: list[Record]) -> Iterator[str]:
    """Yield the geometric mean and minimum of the constrained speed-ups, for each set of cases."""
    for label, names in [("tuned", TUNED_CASES), ("untuned", UNTUNED_CASES), ("all", CASES)]:
        selected = (row for row in rows if row["case"] in names and row["floor"])
        if speedups := list(filter(None, map(_compute_speedup, selected))):
            mean = report.format_number(statistics.geometric_mean(speedups), "x")
            minimum = report.format_number(min(speedups), "x")
            yield f"- {label} floors: geometric mean {mean}, minimum {minimum}, of {len(speedups)}"
