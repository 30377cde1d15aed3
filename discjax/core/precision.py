"""Restarting a call in float64 when float32 cannot give its result.

`preserve_precision` wraps each public function. Any code below it, from the conversion of an
argument to the check of a result, can then call `require_float64`.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from discjax.core.devices import is_concrete
from discjax.core.sparse import SparseRows, Table, is_sparse_matrix, to_scipy
from discjax.core.status import Status

# As a fraction of a column's range. Float32 arithmetic makes errors of this size anyway.
_MAX_ROUNDING_ERROR = 2e-6
_MAX_SAMPLED_ENTRY_COUNT = 2**11
_MIN_SAMPLED_ROW_COUNT = 32

# The minimum precision of the public call in progress, or None outside one. It is `np.floating`
# if the call cannot restart.
_minimum_dtype: ContextVar[type | None] = ContextVar("minimum_dtype", default=None)
# Below this, a term that matters to a float32 sum can be flushed to 0.
MIN_ACCURATE_MAGNITUDE = 1e-30
_RANGE_CHECK_ENTRY_COUNT = 2**12
# The limit on the error of a float32 result, relative to its value in float64.
MAX_RELATIVE_ERROR = 2e-5

# Below this magnitude, rounding a logarithm to float32 gives the density a relative error < 1e-5.
_MAX_LOG_MAGNITUDE = 256
_MAX_LOG_ERROR = _MAX_LOG_MAGNITUDE * 2.0**-25


class _Float64Required(Exception):
    """Unwinds to the outermost public function. The message is the cause."""


def preserve_precision[Function: Callable[..., Any]](function: Function) -> Function:
    """Call `function` again in a float64 scope if it calls `require_float64`.

    Outside that scope JAX would round float64 arrays at their first use, so they are returned as
    NumPy arrays. JAX also transposes and lowers a traced call outside the scope, where float64
    operations are truncated or fail. So traced arguments stay in float32, which is reported.
    """

    @wraps(function)
    def call_with_restart(*arguments: Any, **options: Any) -> Any:
        if _minimum_dtype.get() is not None:
            return function(*arguments, **options)
        try:
            with _set_minimum_dtype(np.float32):
                return function(*arguments, **options)
        except _Float64Required as error:
            cause = str(error)
        if is_concrete((arguments, options)):
            result = _call_in_float64(partial(function, *arguments, **options), cause)
            if is_concrete(result):  # a function among the arguments can hide a tracer
                return result
        with _set_minimum_dtype(np.floating):
            return _report_rounding(function(*arguments, **options), cause)

    return call_with_restart  # type: ignore[return-value]


def require_float64(cause: str) -> None:
    """Restart the public call in progress in float64, unless it is in float64 already."""
    if _minimum_dtype.get() is np.float32:
        raise _Float64Required(cause)


def can_retry_in_float64(result: Any) -> bool:
    """Whether `result` is an eager one in float32, on a device that has float64."""
    return (
        any(x.dtype == np.float32 for x in jax.tree.leaves(result))
        and is_concrete(result)
        and jax.default_backend() != "tpu"
    )


def require_float64_if(condition: Any, result: Any) -> None:
    """Restart in float64 if `condition` holds for a float32 `result` of an eager call.

    A traced call cannot restart and a TPU has no float64, so both keep `result`.
    """
    if can_retry_in_float64(result) and is_concrete(condition) and np.asarray(condition):
        require_float64("float32 is not accurate enough")


def is_float64_required() -> bool:
    """Whether the public call in progress has been restarted in float64."""
    return _minimum_dtype.get() is np.float64


def is_rounded(array: Any) -> bool:
    """Whether `array` is host data with more precision than the float32 that JAX would give it."""
    return isinstance(array, np.ndarray) and _exceeds_float32_precision(array)


def _exceeds_float32_precision(array: Any) -> bool:
    if jax.config.jax_enable_x64:
        return False
    return array.dtype.itemsize > (4 if array.dtype.kind == "f" else 2)


def check_resolution(name: str, *arrays: Any) -> None:
    """Require float64 if rounding would lose the differences between the rows of `arrays`.

    Each column is checked on a strided sample of the rows of all the arrays together.
    """
    tables = [x for x in arrays if _exceeds_float32_precision(x) and is_concrete(x)]
    tables = [x for x in tables if x.shape and 0 not in x.shape]
    if not tables:
        return
    row_count = _MAX_SAMPLED_ENTRY_COUNT // math.prod(tables[0].shape[1:])
    rows = stack_strided_rows(tables, max(row_count, _MIN_SAMPLED_ROW_COUNT))
    with np.errstate(all="ignore"):
        rows[np.isinf(rows)] = np.nan
        errors = np.fmax.reduce(np.abs(rows.astype(np.float32) - rows))
        ranges = np.fmax.reduce(rows) - np.fmin.reduce(rows)
        if np.any((errors > _MAX_ROUNDING_ERROR * ranges) & (ranges > 0)):
            require_float64(f"float32 cannot resolve the differences within {name}")


def check_log_resolution(name: str, logs: Any) -> None:
    """Require float64 if rounding `logs` to float32 causes a large absolute error."""
    if not is_rounded(logs):
        return
    if logs.min(initial=0) > -_MAX_LOG_MAGNITUDE and logs.max(initial=0) < _MAX_LOG_MAGNITUDE:
        return
    large = logs[(logs <= -_MAX_LOG_MAGNITUDE) | (logs >= _MAX_LOG_MAGNITUDE)]
    with np.errstate(all="ignore"):
        if np.any(np.abs(large.astype(np.float32) - large) > _MAX_LOG_ERROR):
            require_float64(f"float32 cannot resolve the logarithms in {name}")


def verify_in_float64(result: Any, evaluate: Callable[[np.dtype], Any]) -> None:
    """Require float64 if ``evaluate(float64)`` differs from `result` by `MAX_RELATIVE_ERROR`."""
    with jax.enable_x64(True):
        expected = jax.device_get(evaluate(np.dtype(np.float64)))
    for actual, reference in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        if not np.allclose(actual, reference, rtol=MAX_RELATIVE_ERROR, atol=0, equal_nan=True):
            require_float64("float32 cannot resolve the result")


def stack_strided_rows(tables: list[Any], row_count: int) -> np.ndarray:
    """Stack up to `row_count` evenly spaced rows of each table in one dense float64 array.

    If a table is sparse, the columns that are empty in the sample are left out.
    """
    samples: list[Any] = [
        to_scipy(x) if is_sparse_matrix(x) or isinstance(x, SparseRows) else np.asarray(x)
        for x in tables
    ]
    samples = [x[:: -(-x.shape[0] // row_count)] for x in samples]
    if any(map(is_sparse_matrix, samples)):
        columns = np.unique(np.concatenate([x.nonzero()[1] for x in samples]))
        samples = [
            x[:, columns].toarray() if is_sparse_matrix(x) else x[:, columns] for x in samples
        ]
    return np.concatenate(samples, dtype=np.float64)


@contextmanager
def _set_minimum_dtype(dtype: type) -> Iterator[None]:
    token = _minimum_dtype.set(dtype)
    try:
        yield
    finally:
        _minimum_dtype.reset(token)


def _call_in_float64(function: Callable[[], Any], cause: str) -> Any:
    if jax.default_backend() == "tpu":
        raise ValueError(f"{cause}, and a TPU has no float64: center and scale the data")
    is_staged = not is_concrete(jnp.negative(0))  # constant arguments, inside `jax.jit`
    evaluation = jax.ensure_compile_time_eval() if is_staged else nullcontext()
    with _set_minimum_dtype(np.float64), jax.enable_x64(True), evaluation:
        result = function()
    if jax.config.jax_enable_x64 or not is_concrete(result):
        return result
    return jax.tree.map(lambda x: np.asarray(x) if _is_float64_array(x) else x, result)


def _report_rounding(result: Any, cause: str) -> Any:
    """Replace a result's ``CONVERGED`` status with ``STALLED``, or warn if it has no status."""
    if not hasattr(result, "status"):
        message = f"{cause}, and a traced call cannot continue in float64: turn jax_enable_x64 on"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return result
    status = jnp.where(result.status == Status.CONVERGED.value, Status.STALLED.value, result.status)
    changes = {"converged": jnp.zeros_like(status, bool)} if "converged" in result._fields else {}
    return result._replace(status=status, **changes)


def _is_float64_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.dtype == np.float64


def check_range(result: Array, *arguments: Table) -> Array:
    """Return `result`, or require float64 if it is out of range for these `arguments`."""
    if result.dtype != np.float32 or not is_concrete(result):
        return result
    # On an accelerator this slices before the copy. On a CPU it copies and compiles nothing.
    array = np.asarray(result) if jax.default_backend() == "cpu" else result
    stride = result.size // _RANGE_CHECK_ENTRY_COUNT + 1
    magnitude = np.max(np.abs(np.asarray(array.ravel()[::stride])))
    if not MIN_ACCURATE_MAGNITUDE < magnitude < np.inf:
        entries = [x.values if isinstance(x, SparseRows) else x for x in arguments]
        maxima = np.array([np.max(np.abs(np.asarray(x))) for x in entries])
        has_underflow = magnitude < np.inf and np.any((maxima > 0) & (maxima < 1e-3))
        has_overflow = not magnitude < np.inf and np.all(maxima < np.inf) and np.any(maxima > 1e3)
        require_float64_if(has_underflow or has_overflow, result)
    return result


def narrow_result[Result](result: Result) -> Result:
    """Round the result of a float64 restart to float32, if all its numbers are in that range."""
    if not is_float64_required() or not is_concrete(result):
        return result
    for leaf in jax.tree.leaves(result):
        magnitudes = np.abs(np.asarray(leaf, float))
        magnitudes = magnitudes[(magnitudes > 0) & (magnitudes < np.inf)]
        if np.any((magnitudes < MIN_ACCURATE_MAGNITUDE) | (magnitudes > np.finfo(np.float32).max)):
            return result
    return jax.tree.map(lambda x: x.astype(np.float32) if x.dtype == np.float64 else x, result)
