"""Worker processes, their limits, and the summary of speed-ups."""

import os
import sys
import time

import pytest

from benchmarks.commands.discrepancy import summarize_speedups
from benchmarks.harness import process


def emit_blas_variables(emit):
    emit({name: os.environ.get(name) for name in ("OPENBLAS_CORETYPE", "OPENBLAS_NUM_THREADS")})


def emit_then_sleep(emit, time_limit):
    emit({"started": True})
    process.time_call(lambda: time.sleep(100), time_limit)


def test_worker_gets_requested_thread_count_and_no_blas_kernel_override(monkeypatch):
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Haswell")
    result = process.run_worker(emit_blas_variables, {}, timeout=60, thread_count=1)
    assert result.exit_reason == "finished"
    assert result.merge_records() == {"OPENBLAS_CORETYPE": None, "OPENBLAS_NUM_THREADS": "1"}


def test_records_emitted_before_time_limit_are_returned():
    result = process.run_worker(emit_then_sleep, {"time_limit": 0.01}, timeout=60)
    assert (result.exit_reason, result.records) == ("time limit", [{"started": True}])


@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
def test_memory_limit_stops_worker():
    result = process.run_worker(emit_then_sleep, {"time_limit": 50}, timeout=60, memory_limit=2**20)
    assert result.exit_reason == "memory limit"


def make_case(peer_seconds, discjax_seconds, status="ok"):
    common = {"accuracy": "float32"}
    discjax_row = {"solver": "discjax", "peer": False, "platform": "cpu", "status": status}
    discjax_row |= {"solver_status": "CONVERGED", "seconds": discjax_seconds, "cold_seconds": 5.0}
    peers = [
        {
            "solver": "scs",
            "peer": True,
            "status": "ok" if seconds else "stopped",
            "seconds": seconds,
        }
        for seconds in peer_seconds
    ]
    return {"rows": [common | row for row in (discjax_row, *peers)]}


def test_mean_speedup_covers_slow_peer_cases_and_other_cases_are_listed():
    suite_cases = {
        "a": make_case([8.0, 2.0], 0.1),
        "b": make_case([None, 20.0], 0.25),
        "small": make_case([0.5], 0.1),
        "no-peer": make_case([None], 3.0),
        "inaccurate": make_case([30.0], 0.001, status="inaccurate"),
    }
    large, small, cold, without_peer, failed = summarize_speedups(suite_cases, "float32", "cpu")
    assert "geometric mean 40x, minimum 20x (a) of 2" in large
    assert "5x (small)" in small
    assert "4x (b)" in cold
    assert "no-peer: 3 s warm" in without_peer
    assert failed.endswith("inaccurate")
