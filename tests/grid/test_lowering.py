"""Programs that only large shapes or a chosen solver reach. They are lowered, and never run."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import discjax as dj
from tests.grid.lowering import export_for_accelerators, find_violations
from tests.problems import LARGE_SHAPE, SMALL_SHAPE

pytestmark = pytest.mark.slow


def make_solve(**options):
    return partial(dj.minimize_discrepancy, **options)


def make_constrained_solve(solver):
    return make_solve(solver=solver, min_effective_fraction=0.5, max_weight_ratio=3.0)


def fit_from_samples(a, b):
    return dj.fit_mixture_from_samples(b, a[0, 1], log_target=a[:, 0])


PROGRAMS = {
    "default, many rows": (make_solve(history=4), LARGE_SHAPE),
    "default, wide": (make_solve(), (200, 200, 1000)),
    "accelerated gradient": (make_constrained_solve(dj.solvers.AcceleratedGradient()), SMALL_SHAPE),
    "algorithm 2": (make_solve(solver=dj.solvers.Nesterov(0.1)), SMALL_SHAPE),
    "frobenius": (make_constrained_solve(dj.solvers.Frobenius()), SMALL_SHAPE),
    "mixture, many draws": (fit_from_samples, (5000, 5000, 4)),
    "combined vectors": (lambda a, b: dj.combine(jnp.stack([a, b], 2), b, a[0]), (12, 12, 3)),
}


def export_function(function, shape):
    m, n, d = shape
    samples = [jax.ShapeDtypeStruct((rows, d), np.float32) for rows in (m, n)]
    return export_for_accelerators(jax.jit(function), *samples)


@pytest.mark.parametrize("name", PROGRAMS)
def test_products_are_precise_and_nothing_calls_the_host(name):
    assert find_violations(export_function(*PROGRAMS[name])) == []


def test_a_product_at_default_precision_is_detected():
    def multiply_twice(x, y):
        return jnp.matmul(x @ y.T, y, precision="highest")

    violations = find_violations(export_function(multiply_twice, SMALL_SHAPE))
    assert violations
    assert not any("HIGHEST" in product for product in violations)


def test_a_call_to_the_host_is_detected():
    assert find_violations(jax.jit(lambda x: jax.pure_callback(np.sin, x, x)).lower(1.0).as_text())


@pytest.mark.parametrize(
    ("function", "column_count"), [(dj.minimize_discrepancy, 32), (fit_from_samples, 10)]
)
def test_a_million_rows_build_no_array_much_larger_than_the_input(function, column_count):
    sample = jax.ShapeDtypeStruct((1_000_000, column_count), np.float32)
    shapes = re.findall(r"tensor<((?:\d+x)+)", jax.jit(function).lower(sample, sample).as_text())
    largest = max(math.prod(map(int, shape.split("x")[:-1])) for shape in set(shapes))
    assert sample.size <= largest <= 2 * sample.size
