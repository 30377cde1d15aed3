"""Compilation, sharding, and control flow that depends on the platform.

On an accelerator, each test of a `while_loop` and each `cond` copies a scalar to the host. A loop
with a static trip count does not, so the loops here mask the extra iterations instead.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import lru_cache, partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from discjax.core.linalg import (
    select_tree,
)

_MAX_PROGRAM_COUNT = 24
_use_accelerator_path = jax.make_user_context(default_value=False)
_ITERATIONS_PER_TEST = 12


def accelerator_path(enabled: bool = True) -> AbstractContextManager[None]:
    """Make a context in which a CPU runs the programs meant for GPUs and TPUs, to test them.

    Those programs do not split the data into blocks, and they vectorize a batch.

    Examples
    --------
    >>> import discjax as dj
    >>> with dj.accelerator_path():
    ...     dj.second_moment([[2.0]]).tolist()
    [[4.0]]
    """
    return _use_accelerator_path(bool(enabled))


def dispatch_by_platform[Output](
    *arguments: Any, cpu: Callable[..., Output], default: Callable[..., Output]
) -> Output:
    """Call `cpu` on a CPU and `default` elsewhere. `cpu` never gets sharded arguments."""
    if _use_accelerator_path.value or is_sharded(arguments):
        return default(*arguments)
    return lax.platform_dependent(*arguments, cpu=cpu, default=default)


def jit_with_sharding[Output](
    *static: int, choose_specs: Callable[..., Any] = lambda *_: PartitionSpec()
) -> Callable[[Callable[..., Output]], Callable[..., Output]]:
    """Make a `jax.jit` decorator for arrays on any mesh, with these argument indices static.

    The sharding inside is left to the compiler, even on Explicit axes. There `choose_specs` maps
    the arguments to the results' partition specs, as a pytree prefix. Only the programs of the
    latest `_MAX_PROGRAM_COUNT` shapes and static arguments are kept.
    """

    def wrap_function(function: Callable[..., Output]) -> Callable[..., Output]:
        def select_traced(arguments: tuple[Any, ...]) -> list[Any]:
            return [None if index in static else x for index, x in enumerate(arguments)]

        # JAX frees a function's programs with the function, so each signature gets its own.
        @lru_cache(_MAX_PROGRAM_COUNT)
        def make_program(*_signature: Any) -> Callable[..., Output]:
            @partial(jax.jit, static_argnums=static)
            @wraps(function)
            def run_program(*arguments: Any) -> Output:
                traced = select_traced(arguments)
                mesh = next((mesh for mesh in _get_meshes(traced) if mesh.explicit_axes), None)
                if mesh is None:
                    return function(*arguments)

                def call_function(*traced: Any) -> Output:
                    return function(
                        *(arguments[i] if i in static else x for i, x in enumerate(traced))
                    )

                with jax.sharding.use_abstract_mesh(mesh):
                    shardings = jax.tree.map(partial(NamedSharding, mesh), choose_specs(*arguments))
                    return jax.sharding.auto_axes(call_function, out_sharding=shardings)(*traced)

            return run_program

        @wraps(function)
        def call_program(*arguments: Any) -> Output:
            leaves = jax.tree.leaves(select_traced(arguments))
            shapes = tuple([getattr(x, "shape", ()) for x in leaves])
            return make_program(shapes, *(arguments[index] for index in static))(*arguments)

        return call_program

    return wrap_function


def get_row_spec(array: Any) -> PartitionSpec:
    """Get the partition spec of a vector that is sharded as the rows of `array` are."""
    return PartitionSpec(*jax.typeof(array).sharding.spec[:1])


def is_concrete(tree: Any) -> bool:
    """Whether this process can read all of these arrays, so that none is being traced."""
    try:
        return all(
            x.is_fully_addressable for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)
        )
    except (AttributeError, jax.errors.ConcretizationTypeError):
        return False


def has_mesh(tree: Any) -> bool:
    """Whether a mesh is set, or one of these arrays is on one."""
    return not all(mesh.empty for mesh in [jax.sharding.get_abstract_mesh(), *_get_meshes(tree)])


def is_sharded(tree: Any) -> bool:
    """Whether the compiler may have sharded one of these arrays over several devices."""
    return any(mesh.size > 1 and not mesh.are_all_axes_manual for mesh in _get_meshes(tree))


def _get_meshes(tree: Any) -> list[AbstractMesh]:
    return [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]


def vmap_sequentially_on_cpu[Input, Output](
    solve: Callable[[Input], Output],
) -> Callable[[Input], Output]:
    """Make `vmap` loop over the batch on a CPU, and vectorize it elsewhere.

    When vectorized, every element runs the longest loop of the batch and both sides of each
    branch. Only an accelerator has enough idle cores to offset that cost.
    """
    batchable = custom_vmap(solve)

    @batchable.def_vmap
    def apply_batched(_size: int, is_batched: list[Any], inputs: Input) -> tuple[Output, Any]:
        leaves, structure = jax.tree.flatten(inputs)
        flags = jax.tree.leaves(is_batched)
        batched_leaves = {index: leaves[index] for index, flag in enumerate(flags) if flag}

        def make_inputs(element: dict[int, Any]) -> Input:
            return jax.tree.unflatten(structure, [element.get(i, x) for i, x in enumerate(leaves)])

        outputs = dispatch_by_platform(
            batched_leaves,
            cpu=lambda elements: lax.map(lambda element: batchable(make_inputs(element)), elements),
            default=jax.vmap(lambda element: solve(make_inputs(element))),
        )
        return outputs, jax.tree.map(lambda _: True, outputs)

    return batchable


def iterate_at_most[State](
    max_count: int,
    should_continue: Callable[[State], Array],
    update: Callable[[State], State],
    state: State,
) -> State:
    """Run a `while_loop` of at most `max_count` iterations. An accelerator runs them all."""
    update = jax.jit(update)  # so that it is traced once for all devices

    def exit_early(state: State) -> State:
        return lax.while_loop(
            lambda carry: (carry[0] < max_count) & should_continue(carry[1]),
            lambda carry: (carry[0] + 1, update(carry[1])),
            (jnp.int32(0), state),
        )[1]

    def run_masked(state: State) -> State:
        return _run_masked(max_count, should_continue, update, state)

    return dispatch_by_platform(state, cpu=exit_early, default=run_masked)


def iterate_while[State](
    should_continue: Callable[[State], Array],
    update: Callable[[State], State],
    state: State,
    *,
    untested_count: int = _ITERATIONS_PER_TEST,
) -> State:
    """Run a `while_loop` with a cheap body. An accelerator runs several iterations per test.

    It runs `untested_count` iterations before the first test: about as many as are usually needed.
    """
    update = jax.jit(update)

    def run_chunks(state: State) -> State:
        run_chunk = partial(_run_masked, _ITERATIONS_PER_TEST, should_continue, update)
        state = _run_masked(untested_count, should_continue, update, state)
        return lax.while_loop(should_continue, run_chunk, state)

    return dispatch_by_platform(
        state, cpu=partial(lax.while_loop, should_continue, update), default=run_chunks
    )


def update_where[State](condition: Array, update: Callable[[State], State], state: State) -> State:
    """Apply `update` if `condition` holds. An accelerator always computes it, and masks it."""
    update = jax.jit(update)
    return dispatch_by_platform(
        state,
        cpu=lambda state: lax.cond(condition, update, lambda state: state, state),
        default=lambda state: select_tree(condition, update(state), state),
    )


def run_if[State](condition: Array, update: Callable[[State], State], state: State) -> State:
    """Apply `update` if `condition` holds, and otherwise skip it on every platform.

    Unlike with `cond`, a batch in which no element needs `update` skips it, and an eager call does
    not compile it unless it runs.
    """
    if is_concrete(condition):
        return update(state) if condition else state
    return lax.while_loop(
        lambda carry: carry[0],
        lambda carry: (jnp.bool_(False), update(carry[1])),
        (condition, state),
    )[1]


def repeat_until[State, Output](
    is_done: Callable[[State], Array], update: Callable[[State], tuple[State, Output]], state: State
) -> tuple[State, Output]:
    """Apply `update` at least once. An eager call loops on the host."""
    if is_concrete(is_done(state)):
        state, output = update(state)
        return (state, output) if is_done(state) else repeat_until(is_done, update, state)
    update = jax.jit(update)  # so that it is traced once
    output = jax.tree.map(jnp.zeros_like, jax.eval_shape(update, state)[1])
    return lax.while_loop(
        lambda carry: carry[0] | ~is_done(carry[1][0]),
        lambda carry: (jnp.bool_(False), update(carry[1][0])),
        (jnp.bool_(True), (state, output)),
    )[1]


def _run_masked[State](
    iteration_count: int,
    should_continue: Callable[[State], Array],
    update: Callable[[State], State],
    state: State,
) -> State:
    return lax.fori_loop(
        0, iteration_count, lambda _, x: select_tree(should_continue(x), update(x), x), state
    )


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Allocate an array at a 64-byte boundary, where JAX on a CPU can use it without a copy."""
    byte_count = math.prod(shape) * dtype.itemsize
    buffer = np.empty(byte_count + 64, np.uint8)
    return buffer[-buffer.ctypes.data % 64 :][:byte_count].view(dtype).reshape(shape)
