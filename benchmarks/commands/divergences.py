"""Time batches of Rényi divergences against the equivalent SciPy expressions."""

import argparse
from functools import partial

import numpy as np
from scipy import special

from benchmarks.harness import arguments, process, report
from benchmarks.harness.process import Emit, Record
from benchmarks.problems.datasets import Array

SHAPES = ((1000, 1000), (100_000, 16), (16, 500_000))
RTOLS = {"float32": 1e-4, "float64": 1e-10}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    arguments.add_shapes_option(parser, SHAPES)
    parser.add_argument(
        "--orders", type=_parse_finite_order, nargs="+", default=[1.0, 2.0], help="default: 1 2"
    )
    arguments.add_subset_option(parser, "--dtypes", RTOLS)
    parser.add_argument("--seed", type=int, default=0, help="default: 0")


def run_command(options: argparse.Namespace) -> None:
    """Measure each dtype in its own worker, and print the table."""
    rows: list[Record] = []
    results = report.create_results("divergences", seed=options.seed, rows=rows)
    worker_arguments = {"shapes": options.shapes, "orders": options.orders, "seed": options.seed}
    for dtype in options.dtypes:
        result = process.run_worker(
            _divergence_worker,
            worker_arguments | {"dtype": dtype},
            timeout=60 * len(options.shapes) * len(options.orders),
            platform="cpu",
            dtype=dtype,
        )
        rows += result.records
        report.save_results(options.output, results)
        report.log_progress(f"{dtype}: {result.exit_reason}")
    report.print_report(results, report.format_records(map(_format_cells, rows)))


def compute_with_scipy(p: Array, q: Array, alpha: float) -> Array:
    """Compute the divergence of each pair of rows, which must be normalized and positive."""
    if alpha == 1:
        return special.rel_entr(p, q).sum(axis=-1)
    return special.logsumexp(alpha * np.log(p) + (1 - alpha) * np.log(q), axis=-1) / (alpha - 1)


def _parse_finite_order(text: str) -> float:
    order = arguments.parse_order(text)
    if order == np.inf:
        raise argparse.ArgumentTypeError("the SciPy expressions require a finite order, got inf")
    return order


def _divergence_worker(
    emit: Emit, shapes: list[list[int]], orders: list[float], dtype: str, seed: int
) -> None:
    """Emit the times and errors of discjax and SciPy, for each shape and order."""
    import jax

    import discjax as dj

    def compute_with_discjax(p: Array, q: Array, alpha: float) -> Array:
        return np.asarray(dj.renyi_divergence(p, q, alpha))

    process.initialize_jax()
    for shape in shapes:
        masses = np.exp(np.random.default_rng(seed).normal(size=(2, *shape)))
        p, q = _normalize_rows(masses).astype(dtype)
        for alpha in orders:
            expected = compute_with_scipy(_normalize_rows(p), _normalize_rows(q), alpha)
            row: Record = {"shape": report.format_shape(shape), "order": alpha, "dtype": dtype}
            jax.clear_caches()
            for name, compute in (("discjax", compute_with_discjax), ("scipy", compute_with_scipy)):
                call = partial(compute, p, q, alpha)
                cold_seconds, actual = process.time_call(call)
                row[name] = {
                    "cold_seconds": cold_seconds,
                    "seconds": process.measure_median_seconds(call, time_budget=1.0),
                    "error": float(np.max(np.abs(actual / expected - 1))),
                }
            emit(row)


def _normalize_rows(masses: Array) -> Array:
    return masses / masses.sum(axis=-1, keepdims=True, dtype=np.float64)


def _format_cells(row: Record) -> dict[str, str]:
    discjax_result, scipy_result = row["discjax"], row["scipy"]
    speedup = report.format_ratio(scipy_result["seconds"], discjax_result["seconds"])
    return {
        "shape": row["shape"],
        "order": f"{row['order']:g}",
        "dtype": row["dtype"],
        "warm ms": report.format_milliseconds(discjax_result["seconds"]),
        "SciPy ms": report.format_milliseconds(scipy_result["seconds"]),
        "speed-up": speedup if discjax_result["error"] <= RTOLS[row["dtype"]] else "inaccurate",
        "cold ms": report.format_milliseconds(discjax_result["cold_seconds"]),
        "error": report.format_number(discjax_result["error"]),
        "SciPy error": report.format_number(scipy_result["error"]),
    }
