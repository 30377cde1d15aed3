"""Time the exact Gaussian kernel problem: the default solver, Algorithm 2 and the SDP solvers."""

import argparse
import warnings
from collections.abc import Iterator
from dataclasses import asdict

from benchmarks.harness import arguments, process, report
from benchmarks.harness.process import Emit, Record
from benchmarks.peers.comparison import PeerComparison, find_fastest_peer, get_default_memory_limit
from benchmarks.problems import cases
from benchmarks.problems.verify import AccuracyTarget, SolutionVerifier, compute_gaussian_features

DISCJAX_SOLVERS = ("discjax", "algorithm-2")
PEERS = ("scs", "dsdp", "cvxopt", "clarabel")
COLUMN_COUNT = 10
BANDWIDTH = (2 * COLUMN_COUNT) ** 0.5  # about the median distance
RTOL = 1e-3
ALGORITHM_2_RTOL = 1e-2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    parser.add_argument(
        "--rows", type=int, nargs="+", default=[25, 50, 100, 200], help="m = n; default: 25 to 200"
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all")
    arguments.add_seconds_option(parser, "--time-limit", 60.0)


def run_command(options: argparse.Namespace) -> None:
    """Time every solver at each row count, and print the table."""
    rows: list[Record] = []
    results = report.create_results("kernels", time_limit=options.time_limit, race=rows)
    for row_count in options.rows:
        for row in _measure_solvers(row_count, options):
            rows.append({"rows": row_count} | row)
            report.save_results(options.output, results)
            time = report.format_solve_time(row)
            report.log_progress(f"{row_count} rows, {row['solver']}: {time}")
    groups = report.group_records(rows, "rows").values()
    table = report.format_records(_format_cells(group, options) for group in groups)
    report.print_report(results, table)


def _measure_solvers(row_count: int, options: argparse.Namespace) -> Iterator[Record]:
    """Yield a row for each discjax solver, then for each peer."""
    result = process.run_worker(
        _solve_worker,
        {"row_count": row_count, "time_limit": options.time_limit},
        timeout=120 + 4 * options.time_limit,
        platform="cpu",
        dtype="float64",
    )
    target_fields, *finished_rows = result.records
    stopped_rows = [{"status": "stopped", "stopped_at": options.time_limit}] * len(DISCJAX_SOLVERS)
    for solver, row in zip(DISCJAX_SOLVERS, finished_rows + stopped_rows, strict=False):
        yield {"solver": solver, "peer": False} | row

    # The peers' times exclude computing the features, which are triangular for maximum sparsity.
    samples = cases.generate_gaussian(row_count, COLUMN_COUNT)
    features = compute_gaussian_features(*samples, BANDWIDTH)
    targets = {"float64": AccuracyTarget(**target_fields)}
    with process.share_arrays(*features) as samples_path:
        comparison = PeerComparison(
            features[0], samples_path, targets, options.time_limit, get_default_memory_limit()
        )
        yield from comparison.run_peers(list(options.peers), [])


def _solve_worker(emit: Emit, row_count: int, time_limit: float) -> None:
    """Emit the accuracy target, then a row for each of `DISCJAX_SOLVERS`."""
    import discjax as dj

    warnings.simplefilter("ignore")  # The verifier determines the status.
    source, target = cases.generate_gaussian(row_count, COLUMN_COUNT)
    verifier = SolutionVerifier(*compute_gaussian_features(source, target, BANDWIDTH))
    reference = dj.minimize_discrepancy(verifier.source, verifier.target, rtol=RTOL / 100)
    lower_bound = verifier.compute_lower_bound(*reference.witness)
    emit(asdict(AccuracyTarget(lower_bound, RTOL, 0)))

    options = {"kernel": dj.kernels.Gaussian(BANDWIDTH), "max_steps": 10**9}
    for solver, rtol in [(None, RTOL), (dj.solvers.Nesterov(ALGORITHM_2_RTOL), ALGORITHM_2_RTOL)]:
        solve = process.make_blocking_call(
            dj.minimize_discrepancy, source, target, solver=solver, rtol=rtol, **options
        )
        _, result = process.time_call(solve, time_limit)
        value = verifier.compute_value(result.weights)
        status = "ok" if AccuracyTarget(lower_bound, rtol, 0).is_met_by(value) else "inaccurate"
        seconds = process.measure_median_seconds(solve, time_limit=time_limit)
        emit({"status": status, "seconds": seconds, "value": value, "rtol": rtol})


def _format_cells(rows: list[Record], options: argparse.Namespace) -> dict[str, str]:
    """Format one row count. If no peer finished, the speed-up is a lower bound."""
    rows_by_solver = {row["solver"]: row for row in rows}
    peer, discjax_result = find_fastest_peer(rows, "float64"), rows_by_solver["discjax"]
    speedup = report.format_ratio(
        peer["seconds"] if peer else options.time_limit,
        discjax_result["seconds"] if discjax_result["status"] == "ok" else None,
    )
    solvers = [*DISCJAX_SOLVERS, *options.peers]
    return {
        "m = n": str(rows[0]["rows"]),
        **{solver: report.format_solve_time(rows_by_solver[solver]) for solver in solvers},
        "speed-up": speedup if peer else f"over {speedup}",
    }
