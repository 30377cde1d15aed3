"""`solve_many`: problems of different sizes, padded to a few shapes and solved in chunks."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from inspect import signature
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from discjax.core.precision import is_float64_required, preserve_precision
from discjax.core.size_buckets import pad_to_shape, round_up_size
from discjax.core.status import ConvergenceWarning, Status
from discjax.core.validation import (
    choose_working_dtype,
    get_memory_limit,
    to_real_array,
    validate_float_arrays,
)
from discjax.kernels.functions import Linear, as_kernel, needs_gram_matrix
from discjax.multi_source.inputs import align_labels, validate_log_arrays
from discjax.multi_source.mixture import fit_mixture, fit_mixture_from_samples
from discjax.single_source.data import validate_samples
from discjax.single_source.minimize import SOLVE_MATRIX_COUNT, minimize_discrepancy

type _Arguments = dict[str, Any]
type _AxisSizes = dict[str, int]

_STATIC_NAMES = ("rank", "solver", "history", "log_space")
_MAX_CHUNK_SIZE = 1024


class _Layout(NamedTuple):
    """The array arguments of a solve function, each with one letter per axis."""

    data: dict[str, str]
    masks: dict[str, str]  # all ones by default; padding is marked by zeros
    weight_axis: str  # the axis of `init`, and of the result's weights

    @property
    def axes(self) -> dict[str, str]:
        return self.data | self.masks | {"init": self.weight_axis}


_LAYOUTS: dict[Callable[..., Any], _Layout] = {
    minimize_discrepancy: _Layout(
        {"source": "md", "target": "nd"}, {"source_weights": "m", "target_weights": "n"}, "m"
    ),
    fit_mixture: _Layout({"target": "n", "sources": "nk"}, {"source_mask": "k"}, "k"),
    fit_mixture_from_samples: _Layout(
        {"log_sources": "nk", "log_target": "n"}, {"sample_weights": "n", "source_mask": "k"}, "k"
    ),
}


class _Problem(NamedTuple):
    """One validated element of `problems`."""

    input_index: int
    arguments: _Arguments  # the caller's arrays, which are not copied until their chunk is padded
    sizes: _AxisSizes
    dtype: np.dtype
    needs_float64: bool  # whether float32 cannot represent the arguments


def solve_many(
    solve: Callable[..., Any],
    problems: Iterable[Sequence[Any] | Mapping[str, Any]],
    /,
    *,
    chunk_size: int | None = None,
    progress: bool = True,
    **options: Any,
) -> list[Any]:
    """Solve problems of different sizes with a few compiled programs.

    Problems of one size need only `jax.vmap`. This function runs on the host: do not trace it.

    Parameters
    ----------
    solve : `minimize_discrepancy`, `fit_mixture` or `fit_mixture_from_samples`
    problems : iterable
        Each holds the solver's positional arguments, or maps the names of any of its arguments
        that may be traced to their values. Samples are made dense; a target cannot be `Moments`.
    chunk_size : int, optional
        How many to solve at once: by default as many as fit in an eighth of the device's memory,
        up to 1024. On an accelerator a chunk waits for its slowest problem.
    progress : bool
        Show a progress bar.
    **options
        The solver's arguments that all the problems share.

    Returns
    -------
    list
        Each problem's result, in NumPy arrays and without the padding. A problem with NaN,
        infinite or out-of-range values has the status ``INVALID_INPUT``, and affects no other.
        One that float32 cannot solve is solved again by itself, in float64.

    Warns
    -----
    ConvergenceWarning
        Once, if any problem did not converge.

    Examples
    --------
    >>> import discjax as dj
    >>> problems = [([[1.0], [3.0]], [[2.0]]), ([[1.0], [2.0], [5.0]], [[1.0], [1.0]])]
    >>> results = dj.solve_many(dj.minimize_discrepancy, problems, progress=False)
    >>> [result.weights.round(2).tolist() for result in results][1]
    [1.0, 0.0, 0.0]
    """
    from tqdm.auto import tqdm  # slow to import

    if solve not in _LAYOUTS:
        raise TypeError(f"solve must be one of {[f.__name__ for f in _LAYOUTS]}, not {solve!r}")
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, but it is {chunk_size}")
    static = {name: options.pop(name) for name in _STATIC_NAMES if name in options}
    groups = defaultdict(list)
    for index, arguments in enumerate(problems):
        try:
            problem = _validate_problem(solve, index, arguments, options, static)
        except (TypeError, ValueError) as error:
            raise type(error)(f"problem {index}: {error}") from error
        groups[_make_group_key(problem, static)].append(problem)

    results: list[Any] = [None] * sum(map(len, groups.values()))
    with tqdm(total=len(results), unit=" problems", disable=not progress) as progress_bar:
        for group in groups.values():
            for problem, result in _solve_group(solve, group, static, chunk_size):
                results[problem.input_index] = _retry_in_float64(solve, problem, static, result)
                progress_bar.update()
    if failed := [index for index, result in enumerate(results) if not result.converged]:
        counts = Counter(Status(int(results[index].status)).name for index in failed)
        message = f"not every problem converged: {dict(counts)}; the first is problem {failed[0]}"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return results


def _validate_problem(
    solve: Callable[..., Any], index: int, problem: Any, shared: _Arguments, static: _Arguments
) -> _Problem:
    """Bind one problem's arguments to `solve`, align their labels and check their shapes."""
    layout = _LAYOUTS[solve]
    positional, keywords = ((), dict(problem)) if isinstance(problem, Mapping) else (problem, {})
    binding = signature(solve).bind(*positional, **shared | keywords)
    arguments = {name: value for name, value in binding.arguments.items() if value is not None}
    if static_names := set(arguments) & set(_STATIC_NAMES):
        raise TypeError(f"{static_names.pop()} is static, so pass it to solve_many itself")
    log_space = bool(static.get("log_space", solve is fit_mixture_from_samples))
    axes_by_name = {name: axes for name, axes in layout.axes.items() if name in arguments}
    if solve is not minimize_discrepancy:
        values_with_axes = {name: (arguments[name], axes) for name, axes in axes_by_name.items()}
        support = "n" if solve is fit_mixture else ""
        aligned = align_labels(values_with_axes, support=support, log_space=log_space)
        arguments |= dict(zip(axes_by_name, aligned, strict=True))
    arrays = {name: to_real_array(name, arguments[name]) for name in axes_by_name}
    sizes: _AxisSizes = {}
    for name, axes in axes_by_name.items():
        shape = arrays[name].shape
        expected = tuple(map(sizes.setdefault, axes, shape))
        if len(shape) != len(axes) or shape != expected or 0 in shape:
            raise ValueError(f"{name} must have shape ({', '.join(axes)}), not {shape}")
    dtype = choose_working_dtype(*(arrays[name] for name in layout.data if name in arrays))
    needs_float64 = _needs_float64(solve, arguments, log_space)
    if "kernel" in arguments:
        arguments["kernel"] = as_kernel(arguments["kernel"])
    masks = {name: np.broadcast_to(1, sizes[axis]) for name, axis in layout.masks.items()}
    return _Problem(index, masks | arguments, sizes, dtype, needs_float64)


@preserve_precision
def _needs_float64(solve: Callable[..., Any], arguments: _Arguments, log_space: bool) -> bool:
    """Validate the data as `solve` does, and return whether that required float64."""
    layout = _LAYOUTS[solve]
    data = {name: arguments[name] for name in layout.data if name in arguments}
    if solve is minimize_discrepancy:
        validate_samples(
            data["source"],
            data["target"],
            arguments.get("source_weights"),
            arguments.get("target_weights"),
            weights_name="source_weights",
            kernel=arguments.get("kernel"),
        )
    else:
        (validate_log_arrays if log_space else validate_float_arrays)(**data)
    return is_float64_required()


def _retry_in_float64(
    solve: Callable[..., Any], problem: _Problem, static: _Arguments, result: Any
) -> Any:
    """Replace a result that float32 limited by that of an eager call, which can use float64."""
    has_stalled = result.status == Status.STALLED and static.get("solver") is None
    if problem.needs_float64 or (has_stalled and problem.dtype == np.float32):
        # If the eager call rejects the values, keep the batched result and its status.
        with suppress(ValueError), warnings.catch_warnings(action="ignore"):
            return jax.device_get(solve(**problem.arguments, **static))
    return result


def _make_group_key(problem: _Problem, static: _Arguments) -> tuple[Any, ...]:
    """Return a key that is equal for problems that can share a padded shape."""
    # One bucket spans this many doublings of a size: more on the axes where padding costs less.
    doubling_counts = {} if _has_exact_kernel(problem, static) else {"m": 2, "n": 4}
    buckets = []
    for axis, size in sorted(problem.sizes.items()):
        exponent = math.log2(round_up_size(size, minimum=8 if axis in "dk" else 64))
        buckets.append(math.ceil(exponent / doubling_counts.get(axis, 1)))
    kernel = problem.arguments.get("kernel")
    if kernel is not None and not kernel.ignores_zero_columns:
        buckets.append(problem.sizes["d"])
    return frozenset(problem.arguments), jax.tree.structure(kernel), problem.dtype, *buckets


def _has_exact_kernel(problem: _Problem, static: _Arguments) -> bool:
    return needs_gram_matrix(problem.arguments.get("kernel"), static.get("rank"))


def _solve_group(
    solve: Callable[..., Any], group: list[_Problem], static: _Arguments, chunk_size: int | None
) -> Iterator[tuple[_Problem, Any]]:
    """Solve a group in chunks of one shape, and yield each problem with its unpadded result."""
    layout = _LAYOUTS[solve]
    sizes = {axis: max(problem.sizes[axis] for problem in group) for axis in group[0].sizes}
    if chunk_size is None:
        chunk_size = _choose_chunk_size(
            sizes, _has_exact_kernel(group[0], static), static.get("rank")
        )
    chunk_size = math.ceil(len(group) / math.ceil(len(group) / chunk_size))  # equalize the chunks

    fill_value = -np.inf if static.get("log_space") else 0
    for start in range(0, len(group), chunk_size):
        chunk = group[start : start + chunk_size]
        padded = [_pad_arguments(layout, problem, sizes, fill_value) for problem in chunk]
        padded += padded[-1:] * (chunk_size - len(chunk))
        batch = jax.tree.map(lambda *leaves: np.stack(leaves), *padded)
        results = jax.device_get(_solve_chunk(solve, tuple(static.items()), batch))
        for index, problem in enumerate(chunk):
            result = jax.tree.map(itemgetter(index), results)
            result = result._replace(weights=result.weights[: problem.sizes[layout.weight_axis]])
            if solve is minimize_discrepancy:
                vectors = result.witness.vectors[_find_feature_indices(problem, sizes, static)]
                result = result._replace(witness=result.witness._replace(vectors=vectors))
            yield problem, result


def _choose_chunk_size(sizes: _AxisSizes, has_exact_kernel: bool, rank: int | None) -> int:
    """Estimate how many float64 solves of these `sizes` fit in an eighth of the device's memory."""
    row_count = sizes.get("m", 0) + sizes["n"]
    column_count = row_count if has_exact_kernel else rank or sizes.get("d") or sizes["k"]
    working_set_size = min(sizes.get("m", 0), 4096)
    entry_count = 8 * row_count * (column_count + 4) + SOLVE_MATRIX_COUNT * column_count**2
    entry_count += 8 * working_set_size**2
    return min(max(get_memory_limit() // (8 * 8 * entry_count), 1), _MAX_CHUNK_SIZE)


def _pad_arguments(
    layout: _Layout, problem: _Problem, sizes: _AxisSizes, fill_value: float
) -> _Arguments:
    """Pad the data with `fill_value`, and the masks and `init` with 0."""
    padded = dict(problem.arguments)
    for name in set(padded) & set(layout.axes):
        array, shape = to_real_array(name, padded[name]), [sizes[x] for x in layout.axes[name]]
        with np.errstate(over="ignore"):  # a problem that overflows is solved again in float64
            array = np.asarray(array, problem.dtype)
        padded[name] = pad_to_shape(
            array, *shape, fill_value=fill_value if name in layout.data else 0
        )
    return padded


def _find_feature_indices(problem: _Problem, sizes: _AxisSizes, static: _Arguments) -> np.ndarray:
    """Return the indices of the unpadded problem's features among those of the padded one."""
    m, n, d = (problem.sizes[axis] for axis in "mnd")
    if _has_exact_kernel(problem, static):
        return np.concatenate([np.arange(m), sizes["m"] + np.arange(n)])
    rank = static.get("rank")
    is_linear = isinstance(problem.arguments.get("kernel"), Linear)
    return np.arange(d if rank is None or (is_linear and rank >= sizes["d"]) else min(rank, m + n))


@partial(jax.jit, static_argnums=(0, 1))
def _solve_chunk(
    solve: Callable[..., Any], static: tuple[tuple[str, Any], ...], batch: _Arguments
) -> Any:
    return jax.vmap(lambda arguments: solve(**arguments, **dict(static)))(batch)
