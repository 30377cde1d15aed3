"""Time batches under vmap against lax.map and the peers, and a gradient against a solve."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import process, report
from benchmarks.harness.process import Emit, Record
from benchmarks.peers.comparison import PeerComparison, find_fastest_peer
from benchmarks.problems import cases
from benchmarks.problems.verify import AccuracyTarget, SolutionVerifier

BATCH_SHAPES = [(4096, 128, 8), (256, 1000, 16)]
GRADIENT_SHAPES = [(200, 10), (1000, 30), (100_000, 20)]
PEERS = ["cvxopt", "scs", "clarabel", "dsdp"]
RTOL = 1e-3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    parser.add_argument(
        "--sample", type=int, default=4, help="batch elements to time the peers on; default: 4"
    )


def run_command(options: argparse.Namespace) -> None:
    """Measure on each platform, and print the tables."""
    results = report.create_results("batches", batches=[], gradients=[])
    platforms = report.get_platforms(results)
    for shape in BATCH_SHAPES:
        rows = [_collect_rows(_batch_worker, platform, shape=shape)[0] for platform in platforms]
        peer_fields = _time_fastest_peer(shape[1:], rows[0]["bounds"][: options.sample])
        results["batches"] += [row | peer_fields | {"bounds": None} for row in rows]
    for platform in platforms:
        results["gradients"] += _collect_rows(_gradient_worker, platform, shapes=GRADIENT_SHAPES)
    report.save_results(options.output, results)
    report.print_report(
        results,
        report.format_records(map(_format_batch_cells, results["batches"])),
        report.format_records(map(_format_gradient_cells, results["gradients"])),
    )


def _collect_rows(worker: Callable[..., None], platform: str, **arguments: Any) -> list[Record]:
    result = process.run_worker(worker, arguments, timeout=300, platform=platform)
    return [{"platform": platform} | record for record in result.require_success(platform).records]


def _time_fastest_peer(shape: tuple[int, int], lower_bounds: list[float]) -> Record:
    """Return the mean time, over batch elements, of the peer that is fastest on the first."""
    names, times = PEERS, []
    for seed, lower_bound in enumerate(lower_bounds):
        source, target = cases.generate_gaussian(*shape, seed=seed)
        atol = SolutionVerifier(source, target).compute_default_atol("float32")
        targets = {"float32": AccuracyTarget(lower_bound, RTOL, atol)}
        with process.share_arrays(source, target) as samples_path:
            comparison = PeerComparison(source, samples_path, targets, 10.0, 2**32)
            fastest = find_fastest_peer(list(comparison.run_peers(names, [])), "float32")
        if fastest is None:
            return {"peer": "none finished", "peer_seconds": None}
        names = [fastest["solver"]]
        times.append(fastest["seconds"])
    return {"peer": names[0], "peer_seconds": statistics.mean(times)}


def _batch_worker(emit: Emit, shape: list[int]) -> None:
    """Emit the seconds per batch element, and the number of elements that pass verification."""
    import jax

    import discjax as dj

    batch_size, row_count, column_count = shape
    problems = [
        cases.generate_gaussian(row_count, column_count, seed=seed) for seed in range(batch_size)
    ]
    arrays = [jax.device_put(np.stack(samples)) for samples in zip(*problems, strict=True)]
    vmap_seconds, result = _time_compiled(jax.vmap(dj.minimize_discrepancy), *arrays)
    solve_sequentially = partial(jax.lax.map, lambda pair: dj.minimize_discrepancy(*pair))
    map_seconds, _ = _time_compiled(solve_sequentially, arrays)

    lower_bounds, certified_count = [], 0
    for index, samples in enumerate(problems):
        verifier = SolutionVerifier(*samples)
        lower_bounds.append(verifier.compute_lower_bound(*(x[index] for x in result.witness)))
        target = AccuracyTarget(lower_bounds[-1], RTOL, verifier.compute_default_atol("float32"))
        certified_count += target.is_met_by(verifier.compute_value(result.weights[index]))
    times = {"seconds": vmap_seconds / batch_size, "map_seconds": map_seconds / batch_size}
    emit({"shape": shape, "certified": certified_count, "bounds": lower_bounds} | times)


def _gradient_worker(emit: Emit, shapes: list[list[int]]) -> None:
    """Emit the seconds of a solve, and of its value's gradient with respect to both samples."""
    import jax

    import discjax as dj

    gradient = jax.grad(lambda *samples: dj.minimize_discrepancy(*samples).value, argnums=(0, 1))
    for shape in shapes:
        arrays = jax.device_put(cases.generate_gaussian(*shape, shift=1.0))
        solve_seconds, _ = _time_compiled(dj.minimize_discrepancy, *arrays)
        gradient_seconds, _ = _time_compiled(gradient, *arrays)
        emit({"shape": shape, "solve_seconds": solve_seconds, "gradient_seconds": gradient_seconds})


def _time_compiled(function: Callable[..., Any], *arrays: Any) -> tuple[float, Any]:
    """Return the warm seconds of the jitted `function`, and its result on the host."""
    import jax

    call = process.make_blocking_call(jax.jit(function), *arrays)
    result = jax.device_get(call())
    return process.measure_median_seconds(call), result


def _format_batch_cells(row: Record) -> dict[str, str]:
    return {
        "batch": "{} of {} x {}".format(*row["shape"]),
        "platform": row["platform"],
        "certified": str(row["certified"]),
        "ms each": report.format_milliseconds(row["seconds"]),
        "peer, ms": f"{row['peer']} {report.format_milliseconds(row['peer_seconds'])}",
        "speed-up": report.format_ratio(row["peer_seconds"], row["seconds"]),
        "over lax.map": report.format_ratio(row["map_seconds"], row["seconds"]),
    }


def _format_gradient_cells(row: Record) -> dict[str, str]:
    return {
        "problem": report.format_shape(row["shape"]),
        "platform": row["platform"],
        "solve, s": report.format_number(row["solve_seconds"]),
        "gradient / solve": report.format_ratio(row["gradient_seconds"], row["solve_seconds"]),
    }
