"""Peers that are not SDP solvers: optax's L-BFGS, and the methods of the `adapt` package.

The `adapt` functions run under another interpreter, which need not have JAX or discjax.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.harness import process
from benchmarks.harness.process import Emit
from benchmarks.problems.datasets import Array

if TYPE_CHECKING:
    from benchmarks.peers.comparison import Trial

ADAPT_METHODS = ("LDM", "KMM", "KLIEP", "classifier")
_MIN_STEPS_PER_SUBMISSION = 10


def solve_optax(source: Array, target: Array, trial: Trial) -> None:
    """Run float64 L-BFGS on the logits of the weights until the discrepancy stops decreasing.

    Compilation is not timed.
    """
    import jax

    initialize, run_steps = _build_lbfgs_functions()
    with jax.enable_x64(True):
        with trial.pause_timer():
            jax.block_until_ready(run_steps(0, source, *initialize(source, target)))
        x = jax.numpy.asarray(source)
        target_moment, logits, state = initialize(x, target)
        total_step_count, previous_loss = 0, np.inf
        while True:
            step_count = max(_MIN_STEPS_PER_SUBMISSION, total_step_count // 20)
            logits, state, weights, loss = run_steps(step_count, x, target_moment, logits, state)
            total_step_count += step_count
            trial.submit_solution(np.asarray(weights), f"{total_step_count} steps")
            if not loss < previous_loss:
                return
            previous_loss = loss


def solve_ldm(source: Array, target: Array, trial: Trial) -> None:
    """Solve with the LDM of `adapt`, at the loosest tolerance that meets each target.

    LDM builds its own program, and reads the tolerance from CVXOPT's global options.
    """
    from adapt.instance_based import LDM
    from cvxopt import solvers

    def solve_to_tolerance(tolerance: float) -> Array:
        solvers.options.update(show_progress=False, reltol=tolerance, feastol=tolerance)
        solvers.options["abstol"] = tolerance * trial.verifier.initial_value
        return LDM(verbose=0).fit_weights(source, target)

    trial.search_tolerance(solve_to_tolerance)


def adapt_weights_worker(emit: Emit, samples_path: str) -> None:
    """Emit the weights of every `adapt` method, for each consecutive source and target."""
    arrays = process.load_shared_arrays(samples_path)
    for source, target in zip(arrays[::2], arrays[1::2], strict=True):
        emit({name: _fit_weights(name, source, target).tolist() for name in ADAPT_METHODS})


def adapt_timing_worker(emit: Emit, samples_path: str, method: str) -> None:
    """Emit the seconds for the weights of `method` and one Ridge fit, after a small warm-up."""
    from sklearn.linear_model import Ridge

    x, y, target = process.load_shared_arrays(samples_path)
    _fit_weights(method, x[:50, :3], target[:50, :3])

    def fit_model() -> None:
        Ridge().fit(x, y, sample_weight=_fit_weights(method, x, target))

    emit({"seconds": process.measure_median_seconds(fit_model, max_repeats=3, time_budget=4)})


def _fit_weights(method: str, source: Array, target: Array) -> Array:
    """Return the source weights of an `adapt` method at its default settings."""
    from adapt import instance_based
    from cvxopt import solvers

    # The methods share CVXOPT's global options, and KMM changes them.
    solvers.options.clear()
    solvers.options["show_progress"] = False
    model_class = getattr(instance_based, "IWC" if method == "classifier" else method)
    return model_class(verbose=0, random_state=0).fit_weights(source, target).clip(min=0)


@cache
def _build_lbfgs_functions() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Build the jitted functions that initialize L-BFGS and run a given number of its steps."""
    import jax
    import jax.numpy as jnp
    import optax

    optimizer = optax.lbfgs()

    def initialize_state(source: jax.Array, target: jax.Array) -> tuple[Any, ...]:
        logits = jnp.zeros(len(source))
        return target.T @ target / len(target), logits, optimizer.init(logits)

    def run_steps(
        step_count: int, source: jax.Array, target_moment: jax.Array, logits: jax.Array, state: Any
    ) -> tuple[Any, ...]:
        def compute_loss(logits: jax.Array) -> jax.Array:
            difference = target_moment - (source.T * jax.nn.softmax(logits)) @ source
            return jnp.abs(jnp.linalg.eigvalsh(difference)).max()

        def take_step(_: int, carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
            logits, state = carry
            value, gradient = optax.value_and_grad_from_state(compute_loss)(logits, state=state)
            updates, state = optimizer.update(
                gradient, state, logits, value=value, grad=gradient, value_fn=compute_loss
            )
            return logits + updates, state

        logits, state = jax.lax.fori_loop(0, step_count, take_step, (logits, state))
        return logits, state, jax.nn.softmax(logits), optax.tree.get(state, "value")

    return jax.jit(initialize_state), jax.jit(run_steps)
