"""Count the host synchronizations and `eigh` calls that a GPU would execute, on any device."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import report
from benchmarks.problems import cases

_CALL_PARAMETERS = ("jaxpr", "call_jaxpr", "call")
# A count is the vector (synchronization count, eigh count).
_ZERO_COUNTS, _SYNCHRONIZATION, _EIGH = np.array([[0, 0], [1, 0], [0, 1]], np.int32)

# Each case is a sample generator, a min_effective_fraction, and a batch size for vmap.
CASES = {
    "gauss 1000 x 30": (partial(cases.generate_gaussian, 1000, 30), None, None),
    "gauss 1000 x 30, floor 0.25": (partial(cases.generate_gaussian, 1000, 30), 0.25, None),
    "skewed 1000 x 100": (partial(cases.generate_skewed, 1000, 100), None, None),
    "skewed 1000 x 100, floor 0.25": (partial(cases.generate_skewed, 1000, 100), 0.25, None),
    "embedding 256 x 64, floor 0.5": (partial(cases.generate_embeddings, 256, 64), 0.5, None),
    "embedding 5000 x 128, floor 0.25": (partial(cases.generate_embeddings, 5000, 128), 0.25, None),
    "64 of gauss 128 x 8": (partial(cases.generate_gaussian, 128, 8), None, 64),
    "32 of gauss 1000 x 16, floor 0.25": (partial(cases.generate_gaussian, 1000, 16), 0.25, 32),
}


class OperationCounts(NamedTuple):
    """Operations that one call executed. Each loop condition or branch is a synchronization."""

    synchronization_count: int
    eigh_count: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add no options."""


def run_command(options: argparse.Namespace) -> None:
    """Count the operations of a default float32 solve of each case, and print the table."""
    import jax

    import discjax as dj

    rows = []
    for name, (generate, min_effective_fraction, batch_size) in CASES.items():
        solve, samples = (
            partial(dj.minimize_discrepancy, min_effective_fraction=min_effective_fraction),
            generate(),
        )
        if batch_size is not None:
            solve = jax.vmap(solve)
            samples = zip(*(generate(seed=seed) for seed in range(batch_size)), strict=True)
        result, counts = count_operations(solve, *map(np.float32, samples))
        convergence = {
            "converged": bool(result.converged.all()),
            "steps": int(result.num_steps.max()),
        }
        rows.append({"case": name} | convergence | counts._asdict())
        report.save_results(options.output, {"benchmark": "counts", "rows": rows})
    header = ["case", "converged", "max steps", "host synchronizations", "eigh calls"]
    print(report.format_table(header, [list(map(str, row.values())) for row in rows]))


def count_operations(function: Callable[..., Any], *arguments: Any) -> tuple[Any, OperationCounts]:
    """Interpret the GPU branches of `function`, and return its result and operation counts.

    This requires JAX 0.12 or later.
    """
    import jax

    closed_jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    outputs, counts = jax.jit(partial(_run_jaxpr, closed_jaxpr))(jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs), OperationCounts(
        *counts.tolist()
    )


def _run_jaxpr(closed_jaxpr: Any, inputs: Sequence[Any]) -> tuple[list[Any], Any]:
    from jax.extend.core import Literal

    jaxpr, counts = getattr(closed_jaxpr, "jaxpr", closed_jaxpr), _ZERO_COUNTS
    variables = [*jaxpr.constvars, *jaxpr.invars]
    environment = dict(zip(variables, [*getattr(closed_jaxpr, "consts", ()), *inputs], strict=True))

    def read_value(variable: Any) -> Any:
        return variable.val if isinstance(variable, Literal) else environment[variable]

    for equation in _find_live_equations(jaxpr):
        outputs, added_counts = _run_equation(equation, list(map(read_value, equation.invars)))
        environment.update(zip(equation.outvars, outputs, strict=True))
        counts = counts + added_counts
    return list(map(read_value, jaxpr.outvars)), counts


def _find_live_equations(jaxpr: Any) -> list[Any]:
    """Return the equations that an output depends on, in program order."""
    live, equations = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if not live.isdisjoint(map(id, equation.outvars)):
            live.update(map(id, equation.invars))
            equations.append(equation)
    return equations[::-1]


def _run_equation(equation: Any, values: list[Any]) -> tuple[Sequence[Any], Any]:
    primitive, parameters = equation.primitive, equation.params
    if primitive.name in _CONTROL_FLOW:
        return _CONTROL_FLOW[primitive.name](values, **parameters)
    callee = next((parameters[key] for key in _CALL_PARAMETERS if key in parameters), None)
    if hasattr(getattr(callee, "jaxpr", callee), "eqns") and primitive.name != "reduce":
        return _run_jaxpr(callee, values)
    outputs = primitive.bind(*values, **primitive.get_bind_params(parameters))
    counts = _EIGH if primitive.name == "eigh" else _ZERO_COUNTS
    return outputs if primitive.multiple_results else [outputs], counts


def _run_while(
    values: list[Any], *, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
) -> tuple[Sequence[Any], Any]:
    import jax.numpy as jnp
    from jax import lax

    constant_count = cond_nconsts + body_nconsts

    def evaluate_condition(carry: list[Any], counts: Any) -> tuple[Any, list[Any], Any]:
        (is_active,), added_counts = _run_jaxpr(cond_jaxpr, [*values[:cond_nconsts], *carry])
        return jnp.asarray(is_active), carry, counts + added_counts + _SYNCHRONIZATION

    def run_iteration(state: tuple[Any, list[Any], Any]) -> tuple[Any, list[Any], Any]:
        is_active, carry, counts = state
        updated, added_counts = _run_jaxpr(
            body_jaxpr, [*values[cond_nconsts:constant_count], *carry]
        )
        # Under vmap, finished batch elements keep their state.
        carry = [
            jnp.where(jnp.broadcast_to(is_active.T, jnp.shape(old)[::-1]).T, new, old)
            for new, old in zip(updated, carry, strict=True)
        ]
        return evaluate_condition(carry, counts + added_counts)

    initial_state = evaluate_condition(values[constant_count:], _ZERO_COUNTS)
    return lax.while_loop(lambda state: jnp.any(state[0]), run_iteration, initial_state)[1:]


def _run_scan(
    values: list[Any], *, jaxpr: Any, length: int, reverse: bool, ft_in: Any, **_: Any
) -> tuple[Sequence[Any], Any]:
    from jax import lax

    constants, carry, inputs = map(list, ft_in.update(values).unpack())

    def run_iteration(state: tuple[list[Any], Any], row: list[Any]) -> tuple[Any, list[Any]]:
        outputs, added_counts = _run_jaxpr(jaxpr, [*constants, *state[0], *row])
        return (outputs[: len(carry)], state[1] + added_counts), outputs[len(carry) :]

    (final, counts), stacked = lax.scan(
        run_iteration, (carry, _ZERO_COUNTS), inputs, length, reverse
    )
    return [*final, *stacked], counts


def _run_cond(
    values: list[Any], *, branches: Sequence[Any], branches_platforms: Any = None
) -> tuple[Sequence[Any], Any]:
    from jax import lax

    if branches_platforms is not None:
        is_gpu = [names is None or "cuda" in names for names in branches_platforms]
        return _run_jaxpr(branches[is_gpu.index(True)], values[1:])
    outputs, counts = lax.switch(values[0], [partial(_run_jaxpr, x) for x in branches], values[1:])
    return outputs, counts + _SYNCHRONIZATION


_CONTROL_FLOW: dict[str, Callable[..., Any]] = {
    "while": _run_while,
    "scan": _run_scan,
    "cond": _run_cond,
}
