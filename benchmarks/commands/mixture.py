"""Time the mixture fit against SLSQP, mixsqp and HiGHS, to a gap of 1e-6 in float64."""

import argparse
import warnings

import numpy as np

from benchmarks.harness import arguments, process, report
from benchmarks.harness.measure import get_status_name
from benchmarks.harness.process import Emit, Record
from benchmarks.peers.mixture import PEERS, STARTUP_SECONDS, MixtureTask, select_fastest_row
from benchmarks.problems.cases import generate_mixture_log_densities
from benchmarks.problems.verify import MIXTURE_GAP, MixtureVerifier

SOLVERS = ("discjax", *PEERS)
SHAPES = ((1_000_000, 10), (100_000, 50), (20_000, 200))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    arguments.add_shapes_option(parser, SHAPES)
    parser.add_argument(
        "--orders",
        type=arguments.parse_order,
        nargs="+",
        default=[1.0, 2.0, np.inf],
        help="default: 1 2 inf",
    )
    arguments.add_subset_option(parser, "--solvers", SOLVERS)
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    arguments.add_seconds_option(parser, "--time-limit", 20.0)


def run_command(options: argparse.Namespace) -> None:
    """Solve each shape at each order with each solver, and print the tables."""
    results = report.create_results("mixture", seed=options.seed, cases=[])
    for row_count, source_count in options.shapes:
        log_densities = generate_mixture_log_densities(row_count, source_count, options.seed)
        with process.share_arrays(*log_densities) as samples_path:
            for order in options.orders:
                _run_case(log_densities, samples_path, order, options, results)
    solved_cases = (
        case for case in results["cases"] if "value" in case["solvers"].get("discjax", {})
    )
    report.print_report(
        results,
        report.format_records(map(_format_time_cells, results["cases"])),
        report.format_records(map(_format_detail_cells, solved_cases)),
    )


def format_speedup(rows_by_solver: dict[str, Record]) -> str:
    """Format the fastest peer's time over discjax's warm time, or a lower bound on that ratio."""
    peer_rows = [row for name, row in rows_by_solver.items() if name in PEERS]
    if not peer_rows or rows_by_solver.get("discjax", {}).get("status") != "ok":
        return report.MISSING
    peer, seconds = select_fastest_row(peer_rows), rows_by_solver["discjax"]["seconds"]
    if peer["status"] == "stopped":
        return "> " + report.format_ratio(peer["stopped_at"], seconds)
    return report.format_ratio(peer["seconds"] if peer["status"] == "ok" else None, seconds)


def _run_case(
    log_densities: tuple[np.ndarray, np.ndarray],
    samples_path: str,
    order: float,
    options: argparse.Namespace,
    results: Record,
) -> None:
    """Add one shape and order to `results`, saving after each solver."""
    verifier = MixtureVerifier(*log_densities, order)
    lower_bound, value = verifier.compute_reference_bounds()
    if not value - lower_bound <= MIXTURE_GAP / 10:
        report.log_progress(f"warning: the reference has a gap of {value - lower_bound:.2g}")
    task = MixtureTask(samples_path, verifier, lower_bound + MIXTURE_GAP, options.time_limit)
    case: Record = {
        "shape": report.format_shape(log_densities[0].shape),
        "order": f"{order:g}",
        "input_bytes": sum(x.nbytes for x in log_densities),
        "lower_bound": lower_bound,
        "reference_gap": value - lower_bound,
        "solvers": {},
    }
    results["cases"].append(case)
    for name in options.solvers:
        if name == "discjax" or PEERS[name].supports_order(order):
            row = _measure_discjax(task) if name == "discjax" else PEERS[name].measure(task)
            case["solvers"][name] = row
            report.save_results(options.output, results)
            time = report.format_solve_time(row)
            report.log_progress(f"{case['shape']}, order {order:g}, {name}: {time}")


def _measure_discjax(task: MixtureTask) -> Record:
    """Time discjax on the CPU, in its own worker."""
    result = process.run_worker(
        _solve_worker,
        {
            "samples_path": task.samples_path,
            "order": task.verifier.order,
            "time_limit": task.time_limit,
        },
        timeout=2 * STARTUP_SECONDS + 4 * task.time_limit,
        platform="cpu",
        dtype="float64",
    )
    row = task.verify_row(result.to_row(task.time_limit))
    if row["status"] == "ok" and row["solver_status"] != "CONVERGED":
        return row | {"status": row["solver_status"]}
    return row


def _solve_worker(emit: Emit, samples_path: str, order: float, time_limit: float) -> None:
    """Emit the times, memory, status and weights of `fit_mixture_from_samples`."""
    import discjax as dj

    warnings.simplefilter("ignore")  # The status is reported instead.
    process.initialize_jax()
    baseline_bytes = process.read_resident_bytes()
    log_sources, log_target = process.load_shared_arrays(samples_path)
    solve = process.make_blocking_call(
        dj.fit_mixture_from_samples, log_sources, order, log_target=log_target, atol=MIXTURE_GAP
    )

    cold_seconds, result = process.time_call(solve, STARTUP_SECONDS + time_limit)
    seconds = process.measure_median_seconds(solve, time_limit=time_limit)
    peak_bytes = process.read_peak_bytes(baseline_bytes)
    emit({"cold_seconds": cold_seconds, "seconds": seconds, "peak_bytes": peak_bytes})
    if (added_bytes := process.measure_added_bytes(solve)) is not None:
        emit({"warm_peak_bytes": added_bytes + log_sources.nbytes + log_target.nbytes})
    emit(
        {
            "solver_status": get_status_name(result),
            "steps": int(result.num_steps),
            "weights": result.weights.tolist(),
        }
    )


def _format_time_cells(case: Record) -> dict[str, str]:
    rows = case["solvers"]
    return {
        "shape": case["shape"],
        "order": case["order"],
        "warm s": report.format_solve_time(rows.get("discjax")),
        **{f"{name} s": report.format_solve_time(rows.get(name)) for name in PEERS},
        "speed-up": format_speedup(rows),
        "cold s": report.format_number(rows.get("discjax", {}).get("cold_seconds")),
    }


def _format_detail_cells(case: Record) -> dict[str, str]:
    row, input_bytes = case["solvers"]["discjax"], case["input_bytes"]
    return {
        "shape": case["shape"],
        "order": case["order"],
        "steps": str(row["steps"]),
        "rechecked gap": report.format_number(row["value"] - case["lower_bound"]),
        "input MiB": report.format_mebibytes(input_bytes),
        "peak / input": report.format_ratio(row.get("peak_bytes"), input_bytes),
        "warm peak / input": report.format_ratio(row.get("warm_peak_bytes"), input_bytes),
    }
