"""Compare the multi-source estimators' target error with the source models' and a pooled one's."""

import argparse

import numpy as np

from benchmarks.harness import arguments, report
from benchmarks.harness.process import Record

TABLES = ("sentiment", "bike", "office-caltech", "airfoil")
METHODS = ("with X_target", "without", "best single", "pooled")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    arguments.add_data_option(parser, required=True)
    arguments.add_subset_option(parser, "--tables", TABLES)
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=list(range(4)), help="default: 0 1 2 3"
    )


def run_command(options: argparse.Namespace) -> None:
    """Fit every method to every task, and print errors relative to the unweighted average."""
    from benchmarks.problems import domains

    rows: list[Record] = []
    results = report.create_results("multi-source", rows=rows)
    for name in options.tables:
        table = domains.TABLE_LOADERS[name](options.data)
        for seed in options.seeds:
            for task in domains.generate_tasks(table.domains, seed):
                for learner_name, learner in table.learners.items():
                    labels = {"table": name, "learner": learner_name, "seed": seed}
                    errors = domains.compute_test_errors(table, task, learner)
                    rows.append(labels | {"kind": task.kind, "target": task.name} | errors)
            report.save_results(options.output, results)
            report.log_progress(f"{name}, seed {seed}")
    report.print_report(results, format_error_table(rows))


def format_error_table(rows: list[Record]) -> str:
    """Format a line per table and learner, and one for all of them, for each kind of target."""
    lines = []
    for kind, kind_rows in report.group_records(rows, "kind").items():
        for table, table_rows in report.group_records(kind_rows, "table").items():
            for learner, learner_rows in report.group_records(table_rows, "learner").items():
                lines.append(_format_cells(kind, f"{table}, {learner}", learner_rows))
        lines.append(_format_cells(kind, "all", kind_rows))
    return report.format_records(lines)


def format_error_ratio(rows: list[Record], method: str, baseline: str) -> str:
    """Format the geometric mean of the error ratios, ± the half-width of its 95% interval."""
    log_ratios = [
        np.mean([np.log(row[method] / row[baseline]) for row in seed_rows])
        for seed_rows in report.group_records(rows, "seed").values()
    ]
    mean, log_half_width = report.compute_geometric_mean_interval(np.array([log_ratios]))
    return f"{mean:.3f}" + ("" if len(log_ratios) == 1 else f" ± {mean * log_half_width:.3f}")


def _format_cells(kind: str, label: str, rows: list[Record]) -> dict[str, str]:
    return {
        "target": kind,
        "data, learner": label,
        **{method: format_error_ratio(rows, method, "average") for method in METHODS},
        "with X_target / best single": format_error_ratio(rows, "with X_target", "best single"),
    }
