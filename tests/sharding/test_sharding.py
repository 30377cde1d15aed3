"""Sharded results agree with those of one device, and the sample never crosses devices."""

import functools
import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.programs import ROOT, run
from tests.sharding.program import CASES, COLUMN_COUNT, ROW_COUNT, make_samples

pytestmark = pytest.mark.slow

# Explicit axes are made Auto in each public function, so each solver runs in one suite only.
SUITES = {
    "Auto": ["batch", "second moment", "discrepancy", "floor", "draws"],
    "Explicit": [
        "batch of fits",
        "batch of kernels",
        "second moment",
        "discrepancy",
        "mixture",
        "minimize",
    ],
}


def run_program(*arguments):
    command = sys.executable, "-m", "tests.sharding.program", *arguments
    return json.loads(run(*command, cwd=ROOT).splitlines()[-1])


@functools.cache
def run_sharded_suite(axis_type):
    return run_program(axis_type, *SUITES[axis_type])


def assert_agrees(case, results):
    expected, output = (
        np.asarray(CASES[case](*make_samples(case))),
        np.array(results[case]["output"]),
    )
    # A solver's two bounds each lie within its tolerance of the optimum.
    rtol = 2e-3 if case in ("minimize", "floor", "batch") else 1e-4
    np.testing.assert_allclose(output, expected, rtol=rtol, atol=1e-4)
    assert results[case]["transfer"] <= (8 if "batch" in case else ROW_COUNT)


@pytest.mark.parametrize(("axis_type", "case"), [(a, case) for a in SUITES for case in SUITES[a]])
def test_sharded_equals_single_and_only_vectors_cross(axis_type, case):
    assert_agrees(case, run_sharded_suite(axis_type))


def test_weights_are_sharded_as_the_rows_are():
    assert run_sharded_suite("Explicit")["weights spec"] == ["rows"]


def test_a_gathered_sample_is_detected():
    assert run_sharded_suite("Explicit")["gathered"] == ROW_COUNT * COLUMN_COUNT


def test_two_processes():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    cases = ["second moment", "draws", "minimize"]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(
            lambda index: run_program("Explicit", *cases, "--process", index, "--port", port),
            [0, 1],
        )
    assert first == second
    for case in cases:
        assert_agrees(case, first)
