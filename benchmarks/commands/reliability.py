"""Count the ill-conditioned random problems that converge at default options, and verify each."""

import argparse
import warnings

import numpy as np

from benchmarks.harness import process, report
from benchmarks.harness.process import Emit, Record
from benchmarks.problems.cases import FAMILIES
from benchmarks.problems.verify import SolutionVerifier

SHAPES = ((50, 70), (150, 6), (900, 20), (5000, 12))
_COUNT_KEYS = ("problems", "converged", "continued in float64", "false value", "false bound")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    parser.add_argument("--problems", type=int, default=2000, help="per dtype; default: 2000")


def run_command(options: argparse.Namespace) -> None:
    """Solve the problems in each dtype, and print the counts by family."""
    rows: list[Record] = []
    results = report.create_results("reliability", rows=rows)
    for dtype in ("float32", "float64"):
        worker_arguments = {"dtype": dtype, "problem_count": options.problems}
        result = process.run_worker(_solve_worker, worker_arguments, timeout=3600, dtype=dtype)
        records = result.require_success(dtype).records
        groups = report.group_records(records, "family") | {"all": records}
        for family in [*FAMILIES, "all"]:
            group = groups.get(family, [])
            counts = {key: sum(record[key] for record in group) for key in _COUNT_KEYS}
            rows.append({"dtype": dtype, "family": family} | counts)
    report.save_results(options.output, results)
    report.print_report(results, report.format_records(rows))


def _solve_worker(emit: Emit, dtype: str, problem_count: int) -> None:
    """Emit a record for each problem. Every fifth problem has both weight constraints."""
    import discjax as dj

    warnings.simplefilter("ignore", dj.ConvergenceWarning)
    for seed in range(problem_count):
        rng = np.random.default_rng(seed)
        family = list(FAMILIES)[seed % len(FAMILIES)]
        samples = [x.astype(dtype) for x in FAMILIES[family](rng, *SHAPES[seed % len(SHAPES)])]
        constraints: Record = {}
        if seed % 5 == 0:
            constraints["min_effective_fraction"] = 10 ** rng.uniform(-1.5, 0)
            constraints["max_weight_ratio"] = 10 ** rng.uniform(0, 2)
        result = dj.minimize_discrepancy(*samples, **constraints)

        verifier = SolutionVerifier(*(x.astype(np.float64) for x in samples))
        value, atol = verifier.compute_value(result.weights), verifier.compute_default_atol(dtype)
        lower_bound = verifier.compute_lower_bound(*result.witness, **constraints)
        emit(
            {
                "family": family,
                "problems": 1,
                "converged": bool(result.converged),
                "continued in float64": result.weights.dtype != dtype,
                "false value": not abs(float(result.value) - value) <= atol,
                "false bound": not float(result.lower_bound) <= lower_bound + atol,
            }
        )
