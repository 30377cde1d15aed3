"""Time discjax and other solvers to the same independently verified accuracy."""

import argparse
import json
import math
import statistics
from collections.abc import Iterator
from dataclasses import asdict
from operator import itemgetter
from pathlib import Path

from benchmarks.harness import arguments, process, report
from benchmarks.harness.measure import measure_solve
from benchmarks.harness.process import Record
from benchmarks.peers.comparison import (
    PEERS,
    PeerComparison,
    find_fastest_peer,
    get_default_memory_limit,
)
from benchmarks.problems import cases
from benchmarks.problems.datasets import InputError
from benchmarks.problems.verify import AccuracyTarget, SolutionVerifier

ACCURACIES = ("float32", "float64")
FLOAT32_RTOL = 1e-3
SOLVERS = ("discjax", "discjax-apg", *PEERS)
# The fastest peer must take this long for a case to enter the mean, or the cold-call comparison.
_MIN_SECONDS_FOR_MEAN, _MIN_SECONDS_FOR_COLD_CALL = 1.0, 10.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    arguments.add_data_option(parser)
    parser.add_argument(
        "--cases", nargs="+", choices=[*cases.SUITES, *cases.CASES], help="suites or single cases"
    )
    parser.add_argument(
        "--solvers", nargs="+", choices=SOLVERS, help="default: all, ldm only with --adapt-python"
    )
    arguments.add_subset_option(parser, "--accuracy", ACCURACIES)
    arguments.add_adapt_option(parser)
    parser.add_argument(
        "--reuse-peers", type=Path, metavar="FILE", help="read the peers' rows from this output"
    )
    arguments.add_seconds_option(parser, "--time-limit", 60.0)
    parser.add_argument(
        "--memory-limit", type=float, metavar="GIB", help="default: 8, or half the machine's"
    )


def run_command(options: argparse.Namespace) -> None:
    """Run the selected cases, saving after every row, and print the tables."""
    if options.solvers is None:
        options.solvers = [name for name in SOLVERS if name != "ldm" or options.adapt_python]
    if "ldm" in options.solvers and not options.adapt_python:
        raise SystemExit("--solvers ldm requires --adapt-python")
    names = _select_cases(options.cases, options.data)
    results = report.create_results(
        "discrepancy",
        time_limit=options.time_limit,
        memory_limit_bytes=(options.memory_limit or 0) * 2**30 or get_default_memory_limit(),
        cases={},
    )
    stored_cases = load_stored_cases(options, results)
    for name in names:
        for row in _run_case(name, stored_cases.get(name), options, results):
            results["cases"][name]["rows"].append(row)
            report.save_results(options.output, results)
            label = f"{name}, {row['accuracy']}, {row['solver']}"
            report.log_progress(f"{label}: {report.format_solve_time(row)}")
    report.print_report(results, *_format_sections(results))


def load_stored_cases(options: argparse.Namespace, results: Record) -> Record:
    """Read the cases of ``--reuse-peers``, and add that run's environment to `results`."""
    if options.reuse_peers is None:
        return {}
    try:
        stored = json.loads(options.reuse_peers.read_bytes())
        time_limit, environment, stored_cases = itemgetter("time_limit", "environment", "cases")(
            stored
        )
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{options.reuse_peers} is not the output of python -m benchmarks discrepancy: "
            f"{error!r}"
        ) from error
    if options.output is not None and options.output.resolve() == options.reuse_peers.resolve():
        raise SystemExit("--output would overwrite the file of --reuse-peers")
    if time_limit != results["time_limit"]:
        raise SystemExit(f"the rows of --reuse-peers were timed with --time-limit {time_limit:g}")
    if any(environment[key] != results["environment"][key] for key in ("processor", "cores")):
        raise SystemExit("the rows of --reuse-peers were timed on different hardware")
    results["reused_environment"] = stored.get("reused_environment", environment)
    return stored_cases


def summarize_speedups(suite_cases: Record, accuracy: str, platform: str) -> list[str]:
    """Summarize the default solver's speed-ups. Cases that it fails are listed by name."""
    large_speedups: dict[str, float] = {}
    small_speedups: dict[str, float] = {}
    cold_speedups, cases_without_peer_result, failed_cases = {}, {}, []
    for name, case in suite_cases.items():
        row = _find_row(case, solver="discjax", accuracy=accuracy, platform=platform)
        peer = find_fastest_peer(case["rows"], accuracy)
        if row is None:
            continue
        if row["status"] != "ok" or row["solver_status"] != "CONVERGED":
            failed_cases.append(name)
        elif peer is not None:
            is_large = peer["seconds"] >= _MIN_SECONDS_FOR_MEAN
            speedups = large_speedups if is_large else small_speedups
            speedups[name] = peer["seconds"] / row["seconds"]
            if peer["seconds"] >= _MIN_SECONDS_FOR_COLD_CALL:
                cold_speedups[name] = peer["seconds"] / row["cold_seconds"]
        elif _find_row(case, peer=True, accuracy=accuracy):
            cases_without_peer_result[name] = row

    lines = []
    if large_speedups:
        mean = report.format_number(statistics.geometric_mean(large_speedups.values()), "x")
        label = f"peer needs {_MIN_SECONDS_FOR_MEAN:g} s or more"
        lines.append(f"{label}: geometric mean {mean}, {_format_minimum(large_speedups)}")
    if small_speedups:
        label = f"peer needs under {_MIN_SECONDS_FOR_MEAN:g} s"
        lines.append(f"{label}, {_format_minimum(small_speedups)}")
    if cold_speedups:
        label = f"cold call, where the peer needs {_MIN_SECONDS_FOR_COLD_CALL:g} s or more"
        lines.append(f"{label}, {_format_minimum(cold_speedups)}")
    for name, row in cases_without_peer_result.items():
        warm, cold = (report.format_number(row[key], " s") for key in ("seconds", "cold_seconds"))
        lines.append(f"no peer finishes {name}: {warm} warm, {cold} cold")
    if failed_cases:
        lines.append(f"FAILED, and excluded from the figures above: {', '.join(failed_cases)}")
    return [f"- {platform}, {line}" for line in lines]


def _select_cases(selectors: list[str] | None, data_directory: Path | None) -> list[str]:
    """Expand suite and case names to the distinct cases whose data are available."""
    names = []
    for selector in selectors or cases.SUITES:
        for name in cases.SUITES.get(selector, [selector]):
            if data_directory is not None or not cases.CASES[name].needs_data:
                names.append(name)
            elif selector == name:
                raise SystemExit(f"case {name} requires --data; see docs/benchmarks.md")
            else:
                report.log_progress(f"{name}: skipped, because it requires --data")
    return list(dict.fromkeys(names))


def _run_case(
    name: str, stored_case: Record | None, options: argparse.Namespace, results: Record
) -> Iterator[Record]:
    """Add the case to `results`, and yield its rows as they are measured."""
    source, target = cases.load_case(name, options.data)
    verifier = SolutionVerifier(source, target)
    initial_value, memory_limit = verifier.initial_value, results["memory_limit_bytes"]
    if stored_case and not math.isclose(stored_case["initial_value"], initial_value, rel_tol=1e-9):
        raise SystemExit(f"case {name} has changed since its rows were stored")
    rtols = {"float32": FLOAT32_RTOL, "float64": cases.CASES[name].float64_rtol}

    with process.share_arrays(source, target) as samples_path:
        if stored_case:
            reference = stored_case["reference"]
        else:
            reference = _compute_reference(samples_path, rtols["float64"])
        if reference is None:
            report.log_progress(f"{name}: skipped, because no reference bound was found")
            results.setdefault("cases_without_reference", []).append(name)
            return
        targets = {
            accuracy: AccuracyTarget(
                reference["lower_bound"], rtols[accuracy], verifier.compute_default_atol(accuracy)
            )
            for accuracy in options.accuracy
        }
        results["cases"][name] = {
            "suite": next(suite for suite, names in cases.SUITES.items() if name in names),
            "shape": list(source.shape),
            "initial_value": initial_value,
            "reference": reference,
            "goals": {accuracy: asdict(targets[accuracy]) for accuracy in targets},
            "rows": [],
        }

        for platform in report.get_platforms(results):
            yield from _measure_discjax(samples_path, targets, platform, options, memory_limit)
        stored_rows = [
            row | {"reused": True}
            for row in (stored_case["rows"] if stored_case else [])
            if row["peer"] and row["accuracy"] in targets
        ]
        yield from stored_rows
        comparison = PeerComparison(
            source, samples_path, targets, options.time_limit, memory_limit, options.adapt_python
        )
        yield from comparison.run_peers(options.solvers, stored_rows)


def _compute_reference(samples_path: str, rtol: float) -> Record | None:
    """Compute a verified lower bound and value, with a gap of 1% of `rtol` if possible."""
    for tolerance in (rtol / 100, rtol):
        row = measure_solve(
            samples_path,
            dtype="float64",
            platform="cpu",
            rtol=tolerance,
            time_limit=60,
            time_warm_calls=False,
        )
        if row["status"] == "ok" and math.isfinite(row["value"]):
            return {"lower_bound": row["lower_bound"], "value": row["value"]}
    return None


def _measure_discjax(
    samples_path: str,
    targets: dict[str, AccuracyTarget],
    platform: str,
    options: argparse.Namespace,
    memory_limit: float,
) -> Iterator[Record]:
    """Yield the rows of the default solver and of `AcceleratedGradient` on one platform."""
    configurations: list[tuple[str, str, Record]] = [
        ("discjax", accuracy, {"dtype": accuracy, "time_limit": options.time_limit})
        for accuracy in targets
    ]
    # The gradient method is not intended for high accuracy or for every case, so it runs only to
    # the float32 target, with a shorter time limit.
    gradient_settings = {
        "dtype": "float64",
        "solver": "AcceleratedGradient",
        "time_limit": options.time_limit / 6,
    }
    configurations.append(("discjax-apg", "float32", gradient_settings))
    for solver, accuracy, settings in configurations:
        if solver in options.solvers and accuracy in targets:
            rtol = targets[accuracy].rtol
            row = measure_solve(
                samples_path, platform=platform, rtol=rtol, memory_limit=memory_limit, **settings
            )
            if row["status"] == "ok" and not targets[accuracy].is_met_by(row["value"]):
                row["status"] = "inaccurate"
            yield {"solver": solver, "accuracy": accuracy, "peer": False} | row


def _format_sections(results: Record) -> Iterator[str]:
    """Yield the peers' table, discjax's table and the summary, for each suite and accuracy."""
    for suite in dict.fromkeys(case["suite"] for case in results["cases"].values()):
        suite_cases = {
            name: case for name, case in results["cases"].items() if case["suite"] == suite
        }
        for accuracy in next(iter(suite_cases.values()))["goals"]:
            yield f"## {suite} suite, {accuracy} accuracy"
            yield _format_peer_table(suite_cases, accuracy)
            yield report.format_records(_format_discjax_cells(suite_cases, accuracy))
            for platform in report.get_platforms(results):
                yield "\n".join(summarize_speedups(suite_cases, accuracy, platform))
            yield from _format_reference_warnings(suite_cases, accuracy)
    if "reused_environment" in results:
        yield f"* Reused from a run of {results['reused_environment']['date']}."
    if skipped := results.get("cases_without_reference"):
        yield f"NOT RUN, because no reference bound was found: {', '.join(skipped)}"


def _format_peer_table(suite_cases: Record, accuracy: str) -> str:
    peers = [
        peer for peer in PEERS if any(_find_row(case, solver=peer) for case in suite_cases.values())
    ]
    rows = [
        [name, report.format_shape(case["shape"]), f"{case['goals'][accuracy]['rtol']:.0e}"]
        + [
            report.format_solve_time(_find_row(case, solver=peer, accuracy=accuracy))
            for peer in peers
        ]
        for name, case in suite_cases.items()
    ]
    return report.format_table(["case", "shape", "rtol", *(f"{peer} s" for peer in peers)], rows)


def _format_discjax_cells(suite_cases: Record, accuracy: str) -> Iterator[dict[str, str]]:
    for name, case in suite_cases.items():
        peer = find_fastest_peer(case["rows"], accuracy)
        peer_cell = f"{peer['solver']} {report.format_solve_time(peer)}" if peer else report.MISSING
        for row in case["rows"]:
            if row["peer"] or row["accuracy"] != accuracy:
                continue
            peer_seconds = peer["seconds"] if peer and row["status"] == "ok" else None
            yield {
                "case": name,
                **{key: row[key] for key in ("solver", "platform", "dtype")},
                "status": row.get("solver_status", report.MISSING),
                "warm s": report.format_solve_time(row),
                "cold s": report.format_number(row.get("cold_seconds")),
                "compile s": report.format_number(row.get("compile_seconds")),
                "peak MiB": report.format_mebibytes(row.get("peak_bytes")),
                "fastest peer": peer_cell,
                "speed-up": report.format_ratio(peer_seconds, row.get("seconds")),
            }


def _format_reference_warnings(suite_cases: Record, accuracy: str) -> Iterator[str]:
    """Yield a warning for each reference whose gap exceeds 10% of the target's tolerance."""
    for name, case in suite_cases.items():
        reference, target = case["reference"], case["goals"][accuracy]
        tolerance = target["rtol"] * reference["value"] + target["atol"]
        gap_fraction = (reference["value"] - reference["lower_bound"]) / tolerance
        if gap_fraction > 0.1 and reference["lower_bound"] > 0:
            yield (
                f"The reference gap of {name} is {gap_fraction:.0%} of the tolerance,"
                " so the effective accuracy target may be stricter than stated."
            )


def _format_minimum(speedups: dict[str, float]) -> str:
    name = min(speedups, key=speedups.__getitem__)
    return f"minimum {report.format_number(speedups[name], 'x')} ({name}) of {len(speedups)}"


def _find_row(case: Record, **fields: object) -> Record | None:
    """Return the first row of `case` that has all the given field values."""
    return next((row for row in case["rows"] if fields.items() <= row.items()), None)
