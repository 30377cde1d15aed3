"""The cases of `minimize_discrepancy`."""

from functools import partial

import jax

from tests.grid.cases import (
    GENERIC,
    SAMPLE_ARGUMENTS,
    SOLVER_ARGUMENTS,
    Case,
    add_gaussian_kernel,
    make_generic_points,
    make_points,
)

# With `min_effective_fraction` the weights are differentiable at duplicates and zero weights.
DEGENERATE = GENERIC[0] | {
    "source": GENERIC[0]["source"][[0, 1, 2, 3, 4, 0]],
    "u": GENERIC[0]["u"] * [1, 1, 0, 1, 1, 1],
    "v": GENERIC[0]["v"] * [1, 0, 1, 1, 1, 1],
}


def solve_precisely(function, rtol, precise_rtol=4e-14, **arguments):
    """Every differentiable field. The weights' error is the square root of the value's."""
    rtol = precise_rtol * (rtol / 1e-8) if jax.config.jax_enable_x64 else rtol
    result = function(**arguments, rtol=rtol, atol=rtol / 10)
    names = "weights value lower_bound upper_bound initial_value gap tolerance effective_size"
    return [getattr(result, name) for name in names.split()]


SOLVER = [
    Case(
        "minimize_discrepancy",
        make_points(
            [*GENERIC, DEGENERATE],
            **SOLVER_ARGUMENTS,
            min_effective_fraction=0.8,
            max_weight_ratio=1.6,
        ),
        solve_precisely,
        "constrained",
        "rtol",
        nonnegative=("source_weights", "target_weights"),
        solver_step=1e-3,
    ),
    Case(
        "minimize_discrepancy",
        make_generic_points(**SAMPLE_ARGUMENTS, bandwidth=1.5),
        add_gaussian_kernel(partial(solve_precisely, precise_rtol=1e-12)),
        "kernel",
        "rtol",
    ),
]
