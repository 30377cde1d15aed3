"""Conversion of user arguments to arrays, and checks of their shape, dtype and memory use."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from discjax.core.blocks import materialize_table
from discjax.core.devices import allocate_aligned, is_concrete
from discjax.core.frames import (
    check_same_columns,
    convert_frame,
    find_column_indices,
    get_column_names,
    get_index,
    get_labels,
    has_strings_or_times,
    is_positional,
)
from discjax.core.precision import check_resolution, is_float64_required, require_float64
from discjax.core.rows import are_valid_weights
from discjax.core.sparse import SparseRows, Table, is_sparse_matrix, to_scipy, to_sparse_rows
from discjax.core.status import Conditions

# Anything NumPy can read as an array: JAX and NumPy arrays, nested lists, data frames, numbers.
ArrayLike = Any

_MAX_DENSIFIED_ENTRY_COUNT = 2**24
_MAX_DENSE_ENTRY_COUNT = 2**27
_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_DEFAULT_MEMORY_BYTES = 2**36
_MAX_UNCHECKED_BYTES = 2**28
_MAX_LAPACK_SIZE = 32_766  # beyond this an eigendecomposition's workspace overflows 32-bit sizes
_MAX_SUGGESTED_RANK = 256
_FEATURE_COPY_COUNT = 3


def to_real_array(name: str, value: ArrayLike) -> ArrayLike:
    """Convert `value` to a JAX or NumPy array of real numbers. Host data stays on the host."""
    if is_sparse_matrix(value):
        _check_dense_size(name, value.shape)
        value = _move_64_bit_to_host(value)
        value = value.toarray() if hasattr(value, "toarray") else value.todense()
    value = _fill_masked(name, _move_64_bit_to_host(value))
    if not isinstance(value, jax.Array | np.ndarray):
        value = convert_frame(name, value)
        try:
            value = np.asarray(value)
        except jax.errors.TracerArrayConversionError:  # a list of traced numbers
            value = jnp.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} is not a rectangular array: {error}") from error
    if value.dtype == object and value.ndim > 0:
        if has_strings_or_times(value):
            raise TypeError(f"{name} must hold real numbers, but it holds strings or times")
        try:
            value = value.astype(float)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must hold real numbers: {error}") from error
    _check_real(name, value.dtype)
    return value


def _fill_masked(name: str, value: ArrayLike) -> ArrayLike:
    """Replace masked entries with NaN at any depth of a list. NumPy would drop the masks."""
    if isinstance(value, np.ma.MaskedArray):
        data = to_real_array(name, value.filled(0))
        return np.where(value.mask, np.nan, data.astype(float)) if value.mask.any() else data
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {bool, int, float}:
        return [_fill_masked(name, x) for x in value]
    return value


def _move_64_bit_to_host(value: ArrayLike) -> ArrayLike:
    """Copy a 64-bit JAX array or matrix to the host if x64 is off, since any use would round it."""
    is_jax = isinstance(value, jax.Array) or (
        is_sparse_matrix(value) and not hasattr(value, "tocsr")
    )
    if not is_jax or jax.config.jax_enable_x64 or value.dtype not in (np.float64, np.int64):
        return value
    if not is_concrete(value):
        return value
    return to_scipy(value) if is_sparse_matrix(value) else np.asarray(value)


def _check_real(name: str, dtype: np.dtype) -> None:
    if dtype.kind not in "biuf" and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{name} must be an array of real numbers, but its dtype is {dtype}")


def _check_dense_size(name: str, shape: tuple[int, ...]) -> None:
    """Raise `ValueError` if a sparse matrix of this shape is too large to convert to dense."""
    if math.prod(shape) > _MAX_DENSE_ENTRY_COUNT:
        raise ValueError(
            f"{name} is sparse and would be made dense here, but its shape {shape} has over "
            f"{_MAX_DENSE_ENTRY_COUNT:,} entries: drop its empty or rare columns"
        )


def to_dense_table(name: str, table: Table) -> Array:
    """Convert a table to a dense JAX array."""
    if isinstance(table, SparseRows):
        _check_dense_size(name, table.shape)
    return materialize_table(jax.tree.map(jnp.asarray, table), axis=0)


def should_densify(shape: tuple[int, ...]) -> bool:
    """Whether a sparse table is small. Dense code is faster then, and compiles once per shape."""
    return max(shape[0], 256) * shape[1] <= _MAX_DENSIFIED_ENTRY_COUNT


def is_wide(row_count: int, column_count: int) -> bool:
    """Whether a problem of this shape is cheaper to solve in the span of its rows."""
    return column_count > max(1.5 * row_count, 64)


def validate_table(name: str, value: ArrayLike, *, keep_sparse: bool = False) -> Table:
    """Convert `value` to a non-empty table with a row per point. Large sparse ones stay sparse."""
    if isinstance(value, SparseRows):
        return value
    if (
        is_sparse_matrix(value)
        and len(value.shape) == 2
        and (keep_sparse or not should_densify(value.shape))
    ):
        _check_real(name, value.dtype)
        table = to_sparse_rows(_move_64_bit_to_host(value))
    else:
        table = to_real_array(name, value)
    check_table_shape(name, table)
    return table


def validate_tables(**values: ArrayLike) -> list[Any]:
    """Convert the named values to tables with one working dtype and one column count."""
    check_same_columns({name: get_column_names(value) for name, value in values.items()})
    # Beside a large sparse table, a small one made dense would be stored with all its zeros.
    has_large_sparse = any(
        is_sparse_matrix(x) and len(x.shape) == 2 and not should_densify(x.shape)
        for x in values.values()
    )
    tables = [
        validate_table(name, value, keep_sparse=has_large_sparse) for name, value in values.items()
    ]
    if len({table.shape[1] for table in tables}) > 1:
        column_counts = (
            f"{name} has {x.shape[1]} columns" for name, x in zip(values, tables, strict=True)
        )
        raise ValueError(
            f"{' and '.join(values)} must have the same column count, "
            f"but {' and '.join(column_counts)}"
        )
    check_resolution(" and ".join(values), *tables)
    dtype = choose_working_dtype(*tables)
    return [cast_array(table, dtype, allow_underflow=True) for table in tables]


def choose_working_dtype(*arrays: ArrayLike) -> np.dtype:
    """Choose the widest float dtype of `arrays`, at least float32, or else JAX's default."""
    if is_float64_required():
        return np.dtype(np.float64)
    sizes = [x.dtype.itemsize for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)]
    return jax.dtypes.canonicalize_dtype(np.float32 if max(sizes, default=8) <= 4 else np.float64)


def cast_array(array: ArrayLike, dtype: np.dtype, *, allow_underflow: bool = False) -> Array:
    """Cast `array` on its own device or host. JAX would wrap 64-bit integers around on transfer.

    A number outside the range of float32 requires float64, unless only its absolute error matters
    and `allow_underflow` is set.
    """

    def handle_range_error(kind: str, _flag: int) -> None:
        require_float64(f"an argument {kind}s float32")

    underflow_mode: Any = "ignore" if allow_underflow else "call"
    with np.errstate(over="call", under=underflow_mode, call=handle_range_error):
        if (
            isinstance(array, np.ndarray)
            and array.nbytes > 2**22
            and jax.default_backend() == "cpu"
        ):
            return _cast_aligned(array, dtype)
        return array if array.dtype == dtype else array.astype(dtype)


def _cast_aligned(array: np.ndarray, dtype: np.dtype) -> ArrayLike:
    """Cast into memory that JAX can use without a copy. NumPy copies five times as fast as JAX."""
    if array.dtype == dtype and array.flags.c_contiguous and array.ctypes.data % 64 == 0:
        return array
    copy = allocate_aligned(array.shape, dtype)
    copy[...] = array
    return copy


def validate_float_arrays(**values: ArrayLike) -> list[Array]:
    """Convert the named values to arrays of one working dtype."""
    arrays = [to_real_array(name, value) for name, value in values.items()]
    for name, array in zip(values, arrays, strict=True):
        check_resolution(name, array)
    dtype = choose_working_dtype(*arrays)
    return [cast_array(array, dtype) for array in arrays]


def validate_shape(name: str, value: ArrayLike, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Convert `value` to `dtype`. Raise `ValueError` unless it has exactly this `shape`."""
    array = to_real_array(name, value)
    if array.shape != shape:
        expected = f"have shape {shape}" if shape else "be a single number"
        raise ValueError(f"{name} must {expected}, but its shape is {array.shape}")
    return cast_array(array, dtype)


def validate_optional_shape(
    name: str, value: ArrayLike | None, shape: tuple[int, ...], dtype: np.dtype
) -> Array | None:
    """Apply `validate_shape` unless `value` is None."""
    return None if value is None else validate_shape(name, value, shape, dtype)


def check_table_shape(name: str, array: Table) -> None:
    """Raise `ValueError` unless `array` is two-dimensional and not empty."""
    if len(array.shape) != 2:
        raise ValueError(
            f"{name} must be 2-dimensional, one row per point, but its shape is {array.shape}"
        )
    if 0 in array.shape:
        raise ValueError(f"{name} is empty: its shape is {array.shape}")


def validate_max_steps(max_steps: ArrayLike | None, default: int) -> Array:
    """Convert `max_steps` to int32, saturating at the largest value."""
    steps = to_real_array("max_steps", default if max_steps is None else max_steps)
    if steps.dtype.kind not in "iu":
        raise TypeError(f"max_steps must be an integer, but its dtype is {steps.dtype}")
    if steps.dtype.itemsize > 4:
        steps = steps.clip(-1, 2**31 - 1)
    return validate_shape("max_steps", steps, (), np.dtype(np.int32))


def validate_mask(name: str, mask: ArrayLike | None, size: int) -> Array:
    """Convert `mask` to a boolean vector, which is all True if `mask` is None."""
    return validate_shape(
        name, np.ones(size, bool) if mask is None else mask, (size,), np.dtype(bool)
    )


def validate_static_int(name: str, value: int, *, minimum: int) -> int:
    """Return `value` as a Python integer. Raise unless it is static and at least `minimum`."""
    if not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be a static integer, not {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but it is {value}")
    return int(value)


def make_option_checks(
    max_steps: Array, init: Array | None, row_mask: Array, **tolerances: Array | None
) -> Conditions:
    """Make the checks on the options that all solvers share, keyed by their error messages."""
    checks = {"max_steps must not be negative": max_steps >= 0}
    for name, value in tolerances.items():
        if value is not None:
            checks[f"{name} must be finite and not negative"] = (value >= 0) & (value < jnp.inf)
    if init is not None:
        is_valid = are_valid_weights(jnp.where(row_mask, init, 0))
        checks["init must be finite, non-negative and not all zero"] = is_valid
    return checks


def check_factorization_fits(
    row_count: int, table: Table, *, matrix_count: int, rank: int | None = None, advice: str = ""
) -> None:
    """Raise `ValueError` if a factorization cannot fit on the device that holds `table`.

    It takes `matrix_count` square matrices of size `row_count`, or else `rank` plus the features.
    """
    size, itemsize = rank or row_count, table.dtype.itemsize
    entry_count = matrix_count * size**2 + _FEATURE_COPY_COUNT * row_count * (rank or 0)
    required_bytes = entry_count * itemsize
    if required_bytes <= _MAX_UNCHECKED_BYTES:
        return
    limit = get_memory_limit(*_get_devices(table))
    if required_bytes <= limit and size <= _MAX_LAPACK_SIZE:
        return
    suggested_rank = _MAX_SUGGESTED_RANK
    while suggested_rank > 1 and 6 * row_count * suggested_rank * itemsize > limit:
        suggested_rank //= 2
    subject = (
        f"rank={rank} on {row_count} rows" if rank else f"an exact answer in {size} dimensions"
    )
    cause = (
        f"the device has {limit / 1e9:.3g} GB"
        if required_bytes > limit
        else "is too large to factor"
    )
    raise ValueError(
        f"{subject} needs about {required_bytes / 1e9:.3g} GB, and {cause}; "
        f"try {advice}rank={suggested_rank}"
    )


def check_square_fits(table: Table) -> None:
    """Raise `ValueError` if a square matrix as wide as `table` cannot fit in memory."""
    check_result_fits(table.shape[1], table.shape[1], table, "drop the empty or rare columns")


def check_result_fits(row_count: int, column_count: int, table: Table, advice: str) -> None:
    """Raise `ValueError` if a matrix of this shape cannot fit on the device that holds `table`."""
    required_bytes = row_count * column_count * table.dtype.itemsize
    if required_bytes > _MAX_UNCHECKED_BYTES and 2 * required_bytes > get_memory_limit(
        *_get_devices(table)
    ):
        raise ValueError(
            f"the result would be {row_count} x {column_count}, or {required_bytes / 1e9:.3g} GB, "
            f"which the device cannot compute: {advice}"
        )


def get_memory_limit(*devices: Any) -> int:
    """Get the total bytes of the smallest of `devices`, or of the default device."""
    if devices:
        return min(map(_read_memory_limit, devices))
    default = jax.config.jax_default_device  # a device, the name of a platform, or None
    is_device = isinstance(default, jax.Device)
    return _read_memory_limit(default if is_device else jax.local_devices(backend=default)[0])


def _get_devices(table: Table) -> set[Any]:
    """Get the devices that `table` is committed to; none if it uses the default device."""
    arrays = [x for x in jax.tree.leaves(table) if isinstance(x, jax.Array) and is_concrete(x)]
    return {device for x in arrays if x.committed for device in x.devices()}


def _read_memory_limit(device: Any) -> int:
    statistics = device.memory_stats() or {}
    if "bytes_limit" in statistics:
        return statistics["bytes_limit"]
    limits = []
    with suppress(AttributeError, ValueError, OSError):  # not available on every system
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CGROUP_LIMIT_PATHS:
        with suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text(encoding="ascii")))
    return min(limits, default=_DEFAULT_MEMORY_BYTES)


def order_by_names(
    name: str, value: ArrayLike, expected: tuple[Any, ...] = (), labels: tuple[Any, ...] = ()
) -> ArrayLike:
    """Convert a vector or square matrix to an array with each axis in the order of `expected`.

    `labels` names the entries of a `value` that has no names.
    """
    array, labels = to_real_array(name, value), get_labels(value) or labels
    index = get_index(value)
    row_labels = tuple(index) if index is not None and set(index) == set(labels) else labels
    if not expected or is_positional(labels, expected):
        expected = labels
    if not labels or labels == row_labels == expected or set(array.shape) != {len(labels)}:
        return array
    for axis, actual in enumerate([row_labels, labels][: array.ndim]):
        indices = find_column_indices(name, list(actual), expected)
        array = array[(slice(None),) * axis + (np.array(indices),)]
    return array
