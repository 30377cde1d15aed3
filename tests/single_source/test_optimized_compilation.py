"""Certificates from programs that are compiled with XLA's optimizations, as users' programs are.

The other tests disable those optimizations, which can reorder arithmetic that avoids overflow or
cancellation.
"""

import jax
import numpy as np
import pytest

import discjax as dj
from tests import problems, sdp
from tests.checks import assert_valid_certificate, copy_to_host

pytestmark = pytest.mark.slow

PROBLEM = problems.make_weighted(0, min_effective_fraction=0.25)
CASES = {
    "offset 1e2": PROBLEM.map_samples(lambda x: x + 1e2),
    "offset 1e4": PROBLEM.map_samples(lambda x: x + 1e4),
    "scale 1e-15": PROBLEM.map_samples(lambda x: 1e-15 * x),
    "scale 1e15": PROBLEM.map_samples(lambda x: 1e15 * x),
    # The value fits in float32, but the square of the largest entry does not.
    "scale 6e18": PROBLEM.map_samples(lambda x: 6e18 * x),
    "outlier 1e4": PROBLEM.replace(source=problems.replace_entry(PROBLEM.source, (0, 0), 1e4)),
    "outlier 1e7": PROBLEM.replace(source=problems.replace_entry(PROBLEM.source, (0, 0), 1e7)),
}


@pytest.fixture(scope="module")
def minimize_optimized():
    """Compile one float32 solve with XLA's default optimizations."""
    was_disabled = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        arguments = PROBLEM.make_arguments(np.float32)
        return jax.jit(lambda x: dj.minimize_discrepancy(**x)).lower(arguments).compile()
    finally:
        jax.config.update("jax_disable_most_optimizations", was_disabled)


@pytest.mark.parametrize("name", CASES)
def test_certificate_is_valid(minimize_optimized, name):
    problem = CASES[name]
    result = copy_to_host(minimize_optimized(problem.make_arguments(np.float32)))
    assert_valid_certificate(problem, result)
    assert result.converged
    if name.startswith("outlier"):  # the default atol must not grow with the outlier
        assert result.gap <= 2e-3 * result.value
        weights = problems.replace_entry(problem.source_weights, 0, 0)
        assert result.value <= 1.003 * sdp.compute_optimum(problem.replace(source_weights=weights))
