"""The multi-source benchmark's splits, baseline errors and intervals."""

import numpy as np
import pytest
from sklearn.dummy import DummyRegressor

from benchmarks.commands.multi_source import format_error_ratio, format_error_table
from benchmarks.problems.domains import DomainTable, compute_test_errors, generate_tasks

DOMAINS = np.repeat(["a", "b", "c"], [100, 120, 140])


def test_task_rows_are_disjoint_and_new_domain_is_absent_from_source():
    tasks = list(generate_tasks(DOMAINS, seed=0))
    assert [task.kind for task in tasks] == ["new domain"] * 3 + ["mixture"] * 3
    for task in tasks:
        rows = np.concatenate([task.source, task.target, task.test])
        assert len(set(rows)) == len(rows)
        overlap = set(DOMAINS[task.test]) & set(DOMAINS[task.source])
        assert len(overlap) == (0 if task.kind == "new domain" else 2)


def test_baseline_errors_of_constant_models():
    y = np.repeat([0.0, 1.0, 5.0], [100, 120, 140])
    table = DomainTable(y[:, None], y, DOMAINS, {})
    errors = compute_test_errors(table, next(generate_tasks(DOMAINS, seed=0)), DummyRegressor())
    assert errors["average"] == pytest.approx(9)
    assert errors["best single"] == pytest.approx(1)
    assert errors["pooled"] == pytest.approx((410 / 130) ** 2)
    assert errors["with X_target"] == pytest.approx(1, abs=0.01)
    labels = {"table": "t", "learner": "l", "seed": 0, "kind": "new domain"}
    assert "| 0.111 " in format_error_table([labels | errors])


def test_interval_is_computed_over_seeds():
    logs = {0: [-0.3, 0.1], 1: [0.1, 0.1]}
    rows = [{"seed": seed, "a": np.exp(log), "b": 1} for seed in logs for log in logs[seed]]
    assert format_error_ratio(rows, "a", "b") == "1.000 ± 1.271"  # Student's t is 12.71 here.
