"""Rounding sizes up to a few buckets, so that similar sizes share compiled code."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from discjax.core.devices import allocate_aligned, dispatch_by_platform, is_concrete

_GROWTH_FACTOR = 1.5


def round_up_size(size: int, *, buckets_per_doubling: int = 1, minimum: int = 1) -> int:
    """Round up to a power of two, or to one of several equally spaced sizes between two powers."""
    size = max(size, minimum)
    spacing = max((1 << (size - 1).bit_length()) // (2 * buckets_per_doubling), 1)
    return -(-size // spacing) * spacing


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SizeBuckets:
    """A size that grows inside a compiled program. An accelerator always uses the largest."""

    sizes: tuple[int, ...] = field(metadata={"static": True})
    bucket_index: Array

    @classmethod
    def from_range(cls, minimum: int, maximum: int) -> "SizeBuckets":
        """Make geometrically spaced sizes from `minimum` to `maximum`, and select the smallest."""
        sizes = []
        while 1.6 * minimum < maximum:
            sizes.append(minimum)
            minimum = 16 * round(_GROWTH_FACTOR * minimum / 16)
        index = dispatch_by_platform(
            cpu=lambda: jnp.int32(0), default=lambda: jnp.int32(len(sizes))
        )
        return cls((*sizes, maximum), index)

    @property
    def size(self) -> Array:
        """The size in use."""
        return jnp.array(self.sizes, jnp.int32)[self.bucket_index]

    def advance_bucket(self, condition: Array) -> "SizeBuckets":
        """Move to the next size, if `condition` holds and there is one."""
        next_index = jnp.minimum(self.bucket_index + 1, len(self.sizes) - 1)
        return replace(self, bucket_index=jnp.where(condition, next_index, self.bucket_index))

    def select_bucket(self, required_size: Array) -> "SizeBuckets":
        """Move to the smallest size that holds `required_size`, or else the largest."""
        smaller_sizes = jnp.array(self.sizes[:-1], jnp.int32)
        return replace(self, bucket_index=jnp.sum(smaller_sizes < required_size, dtype=jnp.int32))

    def call_with_size[Output](self, function: Callable[[int], Output]) -> Output:
        """Call `function` with the size in use. Its output must have one shape for all sizes."""
        branches = [partial(function, size) for size in self.sizes]
        if len(branches) == 1:
            return branches[0]()
        return dispatch_by_platform(
            cpu=lambda: lax.switch(self.bucket_index, branches), default=branches[-1]
        )


def pad_last_axis(array: Array, size: int) -> Array:
    """Append zeros along the last axis, up to `size`."""
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, size - array.shape[-1])])


def resize_rows(array: Any, row_count: int) -> Array:
    """Truncate an array to `row_count` rows, or append rows of zeros."""
    if len(array) == row_count:
        return array
    is_on_device, copied_count = isinstance(array, jax.Array), min(len(array), row_count)
    if is_on_device and not (is_concrete(array) and array.device.platform == "cpu"):
        padding = [(0, row_count - copied_count)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array[:copied_count], padding)
    # NumPy compiles nothing for a new shape.
    resized: Any = allocate_aligned((row_count, *array.shape[1:]), array.dtype)
    resized[:copied_count], resized[copied_count:] = np.asarray(array)[:copied_count], 0
    if not is_on_device:
        return resized
    return jax.device_put(resized, array.device if array.committed else None)


def choose_padded_size(size: int, minimum: int = 512) -> int:
    """Round up to a power of two. Above ``8 * minimum``, use four buckets per doubling."""
    bucket_count = 1 if size <= 8 * minimum else 4
    return round_up_size(size, buckets_per_doubling=bucket_count, minimum=minimum)


def pad_to_shape(array: np.ndarray, *shape: int, fill_value: float = 0) -> np.ndarray:
    """Append `fill_value` along the leading axes of a NumPy array, up to `shape`."""
    padded = np.full((*shape, *array.shape[len(shape) :]), fill_value, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def repeat_last_row(table: np.ndarray, row_count: int) -> np.ndarray:
    """Pad to `row_count` rows with copies of the last. Zeros would hide a column's large offset."""
    return np.pad(table, [(0, row_count - len(table)), (0, 0)], mode="edge")


def unpad_weights(weights: Array | np.ndarray, size: int) -> np.ndarray:
    """Truncate a solver's weights to `size`, and normalize them to sum to 1 in float64."""
    truncated = np.asarray(weights, np.float64)[:size]
    return truncated / truncated.sum()
