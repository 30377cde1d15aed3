"""Time large kernel, text and image problems, as multiples of one eigendecomposition."""

import argparse
from collections.abc import Iterator
from functools import cache
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, eigsh

from benchmarks.harness import arguments, process, report
from benchmarks.harness.measure import get_status_name
from benchmarks.harness.process import Emit, Record
from benchmarks.problems import cases, datasets
from benchmarks.problems.verify import compute_gaussian_features

GENERATED_PARTS, DATA_PARTS = ("exact", "low-rank"), ("text", "images")
PARTS = GENERATED_PARTS + DATA_PARTS
MIN_EFFECTIVE_FRACTIONS = (None, 0.25)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    arguments.add_data_option(parser)
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, help="default: all whose data are available"
    )


def run_command(options: argparse.Namespace) -> None:
    """Solve each problem in float32 at default options, and print the table."""
    parts = options.parts or (PARTS if options.data else GENERATED_PARTS)
    if not options.data and set(parts) & set(DATA_PARTS):
        raise SystemExit("--parts text and images require --data; see docs/benchmarks.md")
    rows: list[Record] = []
    results = report.create_results("wide", rows=rows)
    row_generators = {
        "exact": _measure_exact_kernel(),
        "low-rank": _measure_low_rank_kernel(),
        "text": _measure_text(options.data),
        "images": _measure_images(options.data),
    }
    for part in parts:
        for row in row_generators[part]:
            rows.append(row)
            report.save_results(options.output, results)
            time = report.format_number(row["seconds"], " s")
            report.log_progress(f"{row['case']}, floor {row['floor']}: {time}")
    report.print_report(results, report.format_records(map(_format_cells, rows)))


def _measure_exact_kernel() -> Iterator[Record]:
    import discjax as dj

    source, target = cases.generate_gaussian(2000, 10)
    row, result = _time_solve(source, target, None, kernel=dj.kernels.Gaussian())
    features = compute_gaussian_features(source, target, float(result.kernel.bandwidth))
    yield {"case": "Gaussian, exact, 2000 + 2000"} | row | _verify_result(*features, result)


def _measure_low_rank_kernel() -> Iterator[Record]:
    for row_count in (5000, 50_000):
        result = process.run_worker(_low_rank_worker, {"row_count": row_count}, timeout=600)
        yield {"case": f"Gaussian, rank 256, {row_count} + {row_count}"} | result.merge_records()


def _low_rank_worker(emit: Emit, row_count: int) -> None:
    """Emit the row of a rank-256 kernel solve, with the peak memory of the whole process."""
    import discjax as dj

    samples = cases.generate_gaussian_series(row_count, 10)
    row, _ = _time_solve(*samples, None, kernel=dj.kernels.Gaussian(), rank=256)
    emit(row | {"peak_bytes": process.read_peak_bytes()})


def _measure_text(data_directory: Path) -> Iterator[Record]:
    from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer

    books = datasets.load_review_texts(data_directory, "books")
    kitchen = datasets.load_review_texts(data_directory, "kitchen")
    for name, vectorizer in [("counts", CountVectorizer), ("tf-idf", TfidfVectorizer)]:
        x = vectorizer(max_features=3900).fit_transform(books + kitchen)
        yield from _measure_case(f"books to kitchen, {name}", x[: len(books)], x[len(books) :])


def _measure_images(data_directory: Path) -> Iterator[Record]:
    for pair in permutations(datasets.IMAGE_DOMAINS, 2):
        images = (datasets.load_office_caltech(data_directory, domain) for domain in pair)
        yield from _measure_case(" to ".join(pair), *cases.standardize_samples(*images))


def _measure_case(name: str, source: Any, target: Any) -> Iterator[Record]:
    """Yield a verified row for each of `MIN_EFFECTIVE_FRACTIONS`."""
    for min_effective_fraction in MIN_EFFECTIVE_FRACTIONS:
        row, result = _time_solve(source, target, min_effective_fraction)
        yield {"case": name} | row | _verify_result(source, target, result)


def _time_solve(
    source: Any, target: Any, min_effective_fraction: float | None, **options: Any
) -> tuple[Record, Any]:
    """Time one warm solve, and return its row and result."""
    import discjax as dj

    options["min_effective_fraction"] = min_effective_fraction
    solve = process.make_blocking_call(dj.minimize_discrepancy, source, target, **options)
    solve()  # Compile the stages that this problem reaches.
    seconds, result = process.time_call(solve)
    row = {
        "floor": min_effective_fraction,
        "status": get_status_name(result),
        "steps": int(result.num_steps),
        "seconds": seconds,
    }
    return row, result


def _verify_result(source: Any, target: Any, result: Any) -> Record:
    """Recompute the value by the Lanczos method in float64, and time an eigendecomposition."""
    source, target = (sparse.csr_array(x, dtype=np.float64) for x in (source, target))
    weights = np.asarray(result.weights, np.float64)
    target_row_count, column_count = target.shape

    def apply_moment_difference(vector: np.ndarray) -> np.ndarray:
        target_product = target.T @ (target @ vector) / target_row_count
        return target_product - source.T @ (weights * (source @ vector))

    operator = LinearOperator((column_count,) * 2, apply_moment_difference, dtype=np.float64)
    value = np.abs(eigsh(operator, 6, tol=1e-6, ncv=60, return_eigenvectors=False)).max()
    relative_error = abs(float(result.value) / value - 1)
    return {"value_error": relative_error, "eigh_seconds": _time_eigh(column_count)}


@cache
def _time_eigh(matrix_size: int) -> float:
    import jax

    matrix = jax.numpy.asarray(np.random.default_rng(0).standard_normal((matrix_size,) * 2))
    eigh = jax.jit(jax.numpy.linalg.eigh).lower(matrix).compile()
    return process.measure_median_seconds(process.make_blocking_call(eigh, matrix))


def _format_cells(row: Record) -> dict[str, str]:
    return {
        "case": row["case"],
        "floor": report.format_number(row["floor"]),
        "status": row["status"],
        "steps": str(row["steps"]),
        "warm s": report.format_number(row["seconds"]),
        "/ one eigh": report.format_ratio(row["seconds"], row.get("eigh_seconds")),
        "value error": report.format_number(row.get("value_error")),
        "peak MiB": report.format_mebibytes(row.get("peak_bytes")),
    }
