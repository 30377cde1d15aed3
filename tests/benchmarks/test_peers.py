"""The SDP formulations have the same optimum, and the comparison reports each peer's status."""

import numpy as np
import pytest

from benchmarks.harness.process import share_arrays
from benchmarks.peers.comparison import PEERS, PeerComparison
from benchmarks.problems import cases
from benchmarks.problems.verify import AccuracyTarget, SolutionVerifier

for package in ("scs", "clarabel"):
    pytest.importorskip(package)


def generate_sparse_samples():
    source, target = cases.generate_gaussian(30, 8)
    return source * (np.abs(source) > 1.2), target


PROBLEMS = {
    "primal": lambda: cases.generate_gaussian(12, 4),
    "dual": lambda: cases.generate_gaussian(40, 3, shift=2),
    "sparse": generate_sparse_samples,
}


def make_comparison(samples_path, source, accuracy_target, **limits):
    limits = {"time_limit": 60, "memory_limit": 2**32} | limits
    return PeerComparison(source, samples_path, {"target": accuracy_target}, **limits)


class RecordingTrial:
    """A replacement for `Trial`, without a timer, that records the minimum submitted value."""

    def __init__(self, verifier):
        self.verifier, self.min_value = verifier, np.inf

    def submit_solution(self, weights, setting=None):
        self.min_value = np.fmin(self.min_value, self.verifier.compute_value(weights))

    def search_tolerance(self, solve):
        self.submit_solution(solve(1e-8))

    def record_step(self):
        pass


@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize(
    ("name", "package"), [("scs", "scs"), ("cvxopt", "cvxopt"), ("dsdp", "cvxopt")]
)
def test_peer_optimum_matches_clarabel(name, package, problem):
    pytest.importorskip(package)
    verifier = SolutionVerifier(*PROBLEMS[problem]())
    values = []
    for peer_name in ("clarabel", name):
        trial = RecordingTrial(verifier)
        PEERS[peer_name].solve(verifier.source, verifier.target, trial)
        values.append(trial.min_value)
    assert 0.01 < values[0] / verifier.initial_value < 0.99
    np.testing.assert_allclose(values, values[0], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("reference", "status"), [(5.0, "ok"), (4.9, "inaccurate")])
def test_peer_status_depends_on_verified_value(reference, status):
    source, target = np.array([[1.0], [2.0]]), np.array([[3.0]])
    with share_arrays(source, target) as samples_path:
        comparison = make_comparison(samples_path, source, AccuracyTarget(reference, 1e-6, 0))
        (row,) = comparison.run_peers(["clarabel"], [])
    assert row["status"] == status


def test_peer_above_memory_limit_is_not_started():
    comparison = make_comparison(
        "no such file", np.ones((1000, 30)), AccuracyTarget(1, 1e-3, 0), memory_limit=2**20
    )
    assert [row["status"] for row in comparison.run_peers(["scs", "clarabel"], [])] == [
        "too large"
    ] * 2
