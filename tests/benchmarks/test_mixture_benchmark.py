"""The mixture benchmark's verifier, peers and speed-up, and the SciPy divergence expressions."""

import numpy as np
import pytest

from benchmarks.commands.divergences import compute_with_scipy
from benchmarks.commands.mixture import format_speedup
from benchmarks.harness.process import share_arrays
from benchmarks.peers.mixture import (
    HIGHS_VARIANTS,
    PEERS,
    MixtureTask,
    is_mixsqp_installed,
    solve_highs,
    solve_slsqp,
)
from benchmarks.problems.cases import generate_mixture_log_densities
from benchmarks.problems.verify import MIXTURE_GAP, MixtureVerifier

LOG_DENSITIES = generate_mixture_log_densities(400, 6)


def make_task(order, samples_path=""):
    verifier = MixtureVerifier(*LOG_DENSITIES, order)
    return MixtureTask(
        samples_path, verifier, verifier.compute_reference_bounds()[0] + MIXTURE_GAP, time_limit=60
    )


@pytest.mark.parametrize("order", [0.5, 1, 2, np.inf])
def test_reference_bounds_agree_with_grid_search(order):
    verifier = MixtureVerifier(*generate_mixture_log_densities(200, 2), order)
    lower_bound, upper_bound = verifier.compute_reference_bounds()
    grid_minimum = min(verifier.compute_value([t, 1 - t]) for t in np.linspace(0, 1, 501))
    assert lower_bound - 1e-12 <= grid_minimum <= upper_bound + 1e-2
    assert upper_bound - lower_bound <= MIXTURE_GAP / 10


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("layout", "CF")
def test_slsqp_converges_to_reference(order, layout):
    task = make_task(order)
    value = task.verifier.compute_value(solve_slsqp(*LOG_DENSITIES, order, task.max_value, layout))
    assert task.max_value - MIXTURE_GAP - 1e-12 <= value <= task.max_value


@pytest.mark.parametrize("variant", HIGHS_VARIANTS)
def test_highs_variant_converges_to_reference(variant):
    task = make_task(np.inf)
    value = task.verifier.compute_value(solve_highs(*LOG_DENSITIES, variant, 1e-8))
    assert task.max_value - MIXTURE_GAP - 1e-12 <= value <= task.max_value


@pytest.mark.slow
@pytest.mark.parametrize(("peer", "order"), [("slsqp", 2), ("highs", np.inf), ("mixsqp", 1)])
def test_peer_result_is_accepted_from_worker(peer, order):
    if peer == "mixsqp" and not is_mixsqp_installed():
        pytest.skip("needs R's mixsqp")
    with share_arrays(*LOG_DENSITIES) as samples_path:
        task = make_task(order, samples_path)
        row = PEERS[peer].measure(task)
    assert row["status"] == "ok"
    assert row["value"] <= task.max_value


@pytest.mark.parametrize("weights", [[1.0] * 6, [0.0] * 6, [np.nan] * 6])
def test_suboptimal_and_invalid_weights_are_inaccurate(weights):
    assert make_task(2).verify_row({"status": "ok", "weights": weights})["status"] == "inaccurate"


def test_speedup_uses_only_accurate_results():
    discjax_row, slow = {"status": "ok", "seconds": 0.5}, {"status": "ok", "seconds": 2.0}
    inaccurate, stopped = (
        {"status": "inaccurate", "seconds": 1},
        {"status": "stopped", "stopped_at": 20},
    )
    assert format_speedup({"discjax": discjax_row, "slsqp": slow, "mixsqp": inaccurate}) == "4x"
    assert format_speedup({"discjax": discjax_row, "highs": stopped}) == "> 40x"
    assert format_speedup({"discjax": inaccurate, "slsqp": slow}) == "-"


@pytest.mark.parametrize(("order", "expected"), [(1, np.log(4 / 3) / 2), (2, np.log(4 / 3))])
def test_scipy_expression_matches_closed_form(order, expected):
    value = compute_with_scipy(np.array([0.5, 0.5]), np.array([0.25, 0.75]), order)
    assert value == pytest.approx(expected)
