"""Settings for every test. This file must work without any pytest plugin."""

import os
from pathlib import Path

import jax
import pytest

from tests import shapes

pytest.register_assert_rewrite("tests.checks", "tests.programs", "tests.sdp")

jax.config.update("jax_enable_x64", False)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

# Compilation is most of the suite's time, and skipping LLVM's optimizations halves it. Workers,
# subprocesses and later runs share the cache.
if jax.default_backend() == "cpu":
    jax.config.update("jax_disable_most_optimizations", True)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
CACHE_DIRECTORY = Path(__file__).parents[1] / ".cache" / "jax"
jax.config.update(
    "jax_compilation_cache_dir",
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(CACHE_DIRECTORY)),
)


def pytest_configure(config):
    shapes.start_monitoring()
    config.add_cleanup(shapes.stop_monitoring)


@pytest.hookimpl(tryfirst=True)  # before the selection by marker
def pytest_collection_modifyitems(items):
    for item in items:
        if isinstance(item, pytest.DoctestItem):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _check_shape_annotations():
    yield
    violations = sorted(shapes.violations)
    shapes.violations.clear()
    assert violations == []


@pytest.fixture(autouse=True, scope="module")
def _limit_memory_mappings():
    """Each compiled kernel is a memory mapping, and a Linux process crashes at 65,530 of them."""
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 15_000:
        jax.clear_caches()
