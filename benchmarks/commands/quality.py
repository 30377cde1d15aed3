"""Measure the target error of the reweighted estimators against uniform weights and the peers."""

from __future__ import annotations

import argparse
import hashlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.harness import arguments, process, report
from benchmarks.harness.process import Emit, Record
from benchmarks.peers import baselines
from benchmarks.problems import cases, datasets
from benchmarks.problems.datasets import Array

if TYPE_CHECKING:
    from benchmarks.problems.shifts import LearningTask, Split

PARTS = ("tuning", "held-out", "no-shift", "misspecified", "labels", "speed")
_GENERATED_PARTS = ("misspecified", "speed")
_LABELED_BASELINES = ("source only", "target only", "pooled")
_TARGET_LABEL_COUNT = 20
_SMALL_SHAPE, _LARGE_SHAPE = (2000, 30), (150_000, 24)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    arguments.add_data_option(parser)
    arguments.add_subset_option(parser, "--parts", PARTS)
    parser.add_argument(
        "--seeds",
        type=arguments.make_integer_parser(2),
        default=10,
        help="splits of each shift, at least 2 for the intervals; default: 10",
    )
    arguments.add_adapt_option(parser)
    parser.add_argument(
        "--peer-cache",
        type=Path,
        default=Path(".cache/peer-weights"),
        metavar="DIR",
        help="stores the peers' weights between runs; default: %(default)s",
    )


def run_command(options: argparse.Namespace) -> None:
    """Run each part, and print its tables."""
    results = report.create_results("quality")
    report.print_report(results)
    for part in options.parts:
        if options.data is None and part not in _GENERATED_PARTS:
            report.log_progress(f"{part}: skipped, because it requires --data")
            continue
        if part == "speed":
            results[part] = _measure_speed(options.adapt_python)
            text = report.format_records(map(_format_speed_cells, results[part]))
        elif part == "labels":
            results[part] = list(_evaluate_with_target_labels(options))
            text = _format_labeled_tables(results[part])
        else:
            results[part] = list(_evaluate_suite(part, options))
            text = _format_suite_tables(results[part])
        report.save_results(options.output, results)
        print(f"\n## {part}\n\n{text}", flush=True)


def compute_interval(log_ratios: Array) -> tuple[float, float, float]:
    """Return the geometric mean and its 95% interval, from shape (shifts, learners, seeds).

    The learners of one seed use the same rows, so they are averaged into one observation.
    """
    mean, log_half_width = report.compute_geometric_mean_interval(log_ratios.mean(axis=1))
    return mean, mean * np.exp(-log_half_width), mean * np.exp(log_half_width)


def compare_with_best_baseline(records: list[Record]) -> Array:
    """Return discjax's log error ratios to the baseline with the lowest mean on each task."""
    baseline_logs = np.stack([_get_log_ratios(records, method) for method in _LABELED_BASELINES])
    best_indices = baseline_logs.mean(axis=-1, keepdims=True).argmin(axis=0)
    best_logs = np.take_along_axis(baseline_logs, best_indices[None], axis=0)[0]
    return _get_log_ratios(records, "discjax") - best_logs


def _evaluate_suite(suite: str, options: argparse.Namespace) -> Iterator[Record]:
    """Yield a record for each shift, seed and learner, without target labels."""
    from benchmarks.problems.shifts import make_learning_tasks

    all_labels, splits = zip(*_draw_splits(suite, options), strict=True)
    all_peer_weights = _load_peer_weights(list(splits), options.adapt_python, options.peer_cache)
    for labels, split, peer_weights in zip(all_labels, splits, all_peer_weights, strict=True):
        report.log_progress(f"{labels['shift']}, seed {labels['seed']}")
        for learner, task in make_learning_tasks(split):
            peer_errors = {
                name: task.fit_and_score(task.split.source, weights)
                for name, weights in peer_weights.items()
            }
            yield labels | {"learner": learner} | _evaluate_estimator(task, peer_errors)


def _evaluate_with_target_labels(options: argparse.Namespace) -> Iterator[Record]:
    """Yield a record for each shift, seed and learner, with the first target rows labeled."""
    from benchmarks.problems.shifts import LabeledRows, make_learning_tasks

    for suite in ("tuning", "held-out"):
        for labels, split in _draw_splits(suite, options):
            report.log_progress(f"{labels['shift']}, seed {labels['seed']}, with labels")
            for learner, task in make_learning_tasks(split):
                source, target, _ = task.split
                labeled_target = target.select_rows(np.arange(_TARGET_LABEL_COUNT))
                pooled = LabeledRows(*map(np.concatenate, zip(source, labeled_target, strict=True)))
                errors = map(task.fit_and_score, (source, labeled_target, pooled))
                baseline_errors = dict(zip(_LABELED_BASELINES, errors, strict=True))
                y_target = target.y.astype(float)
                y_target[_TARGET_LABEL_COUNT:] = np.nan
                record = _evaluate_estimator(task, baseline_errors, y_target=y_target)
                yield labels | {"learner": learner} | record


def _draw_splits(suite: str, options: argparse.Namespace) -> Iterator[tuple[Record, Split]]:
    """Yield the identifying fields and the split, for each shift of `suite` and each seed."""
    from benchmarks.problems.shifts import SUITES, draw_split

    for name, shift in SUITES[suite].items():
        for seed in range(options.seeds):
            labels = {"suite": suite, "shift": name, "seed": seed}
            yield labels, draw_split(shift, options.data, seed)


def _evaluate_estimator(
    task: LearningTask, other_errors: dict[str, float], **fit_arguments: Any
) -> Record:
    """Fit the default estimator, and divide its error and `other_errors` by the unweighted one."""
    from sklearn.base import is_classifier

    from discjax.estimators import OverlapWarning, ReweightedClassifier, ReweightedRegressor

    estimator_class = ReweightedClassifier if is_classifier(task.learner) else ReweightedRegressor
    source, target, _ = task.split
    with warnings.catch_warnings(action="ignore", category=OverlapWarning):
        model = estimator_class(task.learner).fit(*source, X_target=target.x, **fit_arguments)
    errors = {"discjax": task.compute_test_error(model)} | other_errors
    unweighted_error, candidate = task.fit_and_score(source), model.summary_.chosen
    return {
        "ratios": {method: error / unweighted_error for method, error in errors.items()},
        "chosen": candidate.name,
        "estimated_gain": candidate.gain,
        "standard_error": candidate.standard_error,
    }


def _load_peer_weights(
    splits: list[Split], adapt_python: str | None, cache_directory: Path
) -> list[dict[str, Array]]:
    """Return each split's weights by `adapt` method, or no weights without `adapt_python`.

    The weights do not depend on the learner or on discjax, so they are cached on disk.
    """
    if not adapt_python:
        return [{}] * len(splits)
    paths = [cache_directory / f"{_hash_split(split)}.npz" for split in splits]
    missing = {path: split for path, split in zip(paths, splits, strict=True) if not path.exists()}
    if missing:
        cache_directory.mkdir(parents=True, exist_ok=True)
        arrays = [rows.x for split in missing.values() for rows in (split.source, split.target)]
        with process.share_arrays(*arrays) as samples_path:
            result = process.run_worker(
                baselines.adapt_weights_worker,
                {"samples_path": samples_path},
                timeout=600 * len(missing),
                thread_count=1,
                python=adapt_python,
            )
        for path, record in zip(missing, result.records, strict=False):
            np.savez(path, **record)
        result.require_success("adapt")
    return [datasets.read_arrays(path, baselines.ADAPT_METHODS) for path in paths]


def _hash_split(split: Split) -> str:
    return hashlib.sha256(split.source.x.tobytes() + split.target.x.tobytes()).hexdigest()[:16]


def _measure_speed(adapt_python: str | None) -> list[Record]:
    """Time a complete Ridge fit: discjax at both shapes, and the peers at the smaller one."""
    rows = []
    for shape in (_SMALL_SHAPE, _LARGE_SHAPE):
        is_small = shape == _SMALL_SHAPE
        with process.share_arrays(*_generate_regression(*shape)) as samples_path:
            worker_arguments = {"samples_path": samples_path, "time_warm_calls": is_small}
            results = {"discjax": process.run_worker(_fit_worker, worker_arguments, timeout=600)}
            if adapt_python and is_small:
                for method in ("KMM", "LDM"):
                    results[method] = _time_adapt_method(samples_path, method, adapt_python)
        for method, result in results.items():
            labels = {"method": method, "shape": shape, "ending": result.exit_reason}
            rows.append(labels | result.merge_records())
    return rows


def _generate_regression(row_count: int, column_count: int) -> tuple[Array, Array, Array]:
    """Generate a source, labels and target with enough shift and overlap to run the full search."""
    source, target = cases.generate_gaussian(row_count, column_count, shift=0.3)
    noise = np.random.default_rng(1).standard_normal(row_count)
    return source, source[:, 0] ** 2 + 0.3 * source.sum(axis=1) + 0.3 * noise, target


def _fit_worker(emit: Emit, samples_path: str, time_warm_calls: bool) -> None:
    """Emit the time of the first fit, the median time of later fits, and the peak memory."""
    from discjax.estimators import ReweightedRegressor

    x, y, target = process.load_shared_arrays(samples_path)

    def fit_model() -> ReweightedRegressor:
        return ReweightedRegressor().fit(x, y, X_target=target)

    cold_seconds, model = process.time_call(fit_model)
    emit({"cold_seconds": cold_seconds, "candidates": len(model.summary_.candidates)})
    if time_warm_calls:
        emit({"seconds": process.measure_median_seconds(fit_model, time_budget=4)})
    emit({"peak_bytes": process.read_peak_bytes()})


def _time_adapt_method(samples_path: str, method: str, python: str) -> process.WorkerResult:
    """Time `method` with one thread and with two, and return the faster result."""
    results = [
        process.run_worker(
            baselines.adapt_timing_worker,
            {"samples_path": samples_path, "method": method},
            timeout=300,
            thread_count=thread_count,
            python=python,
        )
        for thread_count in (1, 2)
    ]
    return min(results, key=lambda result: result.merge_records().get("seconds", np.inf))


def _get_log_ratios(records: list[Record], method: str) -> Array:
    """Return the log error ratios of `method`, with shape (shifts, learners, seeds)."""
    return np.log(
        [
            [
                [record["ratios"][method] for record in task_records]
                for task_records in report.group_records(shift_records, "learner").values()
            ]
            for shift_records in report.group_records(records, "shift").values()
        ]
    )


def _format_suite_tables(records: list[Record]) -> str:
    """Format each method's error ratios over the whole suite, then by task."""
    lines = []
    for method in records[0]["ratios"]:
        log_ratios = _get_log_ratios(records, method)
        lines.append(
            {
                "method": method,
                "geometric mean": _format_interval(log_ratios),
                "worst task": f"{np.exp(log_ratios.mean(axis=-1)).max():.3f}",
                "worst task, arithmetic mean": f"{np.exp(log_ratios).mean(axis=-1).max():.3f}",
            }
        )
    return f"{report.format_records(lines)}\n\n{_format_task_table(records)}"


def _format_labeled_tables(records: list[Record]) -> str:
    """Format each method by suite, discjax against each task's best baseline, and every task."""
    suites = report.group_records(records, "suite")
    rows = [
        [method, *(_format_interval(_get_log_ratios(group, method)) for group in suites.values())]
        for method in records[0]["ratios"]
    ]
    cells = (_format_interval(compare_with_best_baseline(group)) for group in suites.values())
    rows.append(["discjax / each task's best baseline", *cells])
    return f"{report.format_table(['method', *suites], rows)}\n\n{_format_task_table(records)}"


def _format_task_table(records: list[Record]) -> str:
    """Format each method's geometric mean by shift and learner, with an interval for discjax."""
    lines = []
    for shift, shift_records in report.group_records(records, "shift").items():
        for learner, task_records in report.group_records(shift_records, "learner").items():
            cells = {
                method: f"{np.exp(_get_log_ratios(task_records, method).mean()):.3f}"
                for method in records[0]["ratios"]
            }
            cells["discjax"] = _format_interval(_get_log_ratios(task_records, "discjax"))
            lines.append({"shift": shift, "learner": learner} | cells)
    return report.format_records(lines)


def _format_interval(log_ratios: Array) -> str:
    return "{:.3f} ({:.3f} to {:.3f})".format(*compute_interval(log_ratios))


def _format_speed_cells(row: Record) -> dict[str, str]:
    warm_time = report.format_number(row.get("seconds"))
    return {
        "method": row["method"],
        "shape": "{0} + {0} x {1}".format(*row["shape"]),
        "candidates": str(row.get("candidates", report.MISSING)),
        "warm s": warm_time if row["ending"] == "finished" else row["ending"],
        "cold s": report.format_number(row.get("cold_seconds")),
        "peak MiB": report.format_mebibytes(row.get("peak_bytes")),
    }
