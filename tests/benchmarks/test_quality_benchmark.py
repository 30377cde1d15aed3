"""The quality benchmark's scores and intervals."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import brier_score_loss

from benchmarks.commands import quality
from benchmarks.problems import shifts


def test_interval_of_one_shift_matches_student_t_interval():
    logs = np.random.default_rng(0).normal(size=(1, 3, 10))
    expected = stats.ttest_1samp(logs[0].mean(axis=0), 0).confidence_interval()
    np.testing.assert_allclose(np.log(quality.compute_interval(logs)[1:]), expected)


def test_best_baseline_is_chosen_by_task_and_not_by_seed():
    pooled = {0: 0.5, 1: 1.5}  # better than the source alone on average, though not on each seed
    records = [
        {
            "shift": "s",
            "learner": "l",
            "ratios": {"discjax": 0.75, "source only": 1, "target only": 2, "pooled": pooled[seed]},
        }
        for seed in (0, 1)
    ]
    np.testing.assert_allclose(np.exp(quality.compare_with_best_baseline(records)), [[[1.5, 0.5]]])


def test_classifier_error_is_brier_score_on_held_out_rows():
    x = np.random.default_rng(0).normal(size=(2000, 3))
    table = shifts.LabeledRows(x, (x[:, 0] * x[:, 1] > 0).astype(int))
    split = shifts.draw_split(shifts.make_tilt_shift(lambda data_directory: table, 2), None, seed=0)
    rows = np.vstack([part.x for part in split])
    assert len(np.unique(rows, axis=0)) == len(rows) > 1000
    task = dict(shifts.make_learning_tasks(split))["tree"]
    model = task.learner.fit(*split.source)
    expected = 2 * brier_score_loss(split.test.y, model.predict_proba(split.test.x)[:, 1])
    assert task.compute_test_error(model) == pytest.approx(expected)
