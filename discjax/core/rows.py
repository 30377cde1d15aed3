"""Row weights, masks and subsampling. A masked row has weight 0, and must not affect a result."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool

from discjax.core.linalg import (
    BoolScalar,
    IntScalar,
    Matrix,
    RowMask,
    RowVector,
    all_finite,
    floor_to_power_of_two,
)
from discjax.core.sparse import Table, compute_row_max_norms, replace_masked_rows

MAX_SAFE_MAGNITUDE = 1e15  # a product of two such numbers is finite in float32


def are_valid_weights(weights: Array) -> BoolScalar:
    """Whether the weights are finite, non-negative and not all zero."""
    return all_finite(weights) & jnp.all(weights >= 0) & jnp.any(weights > 0)


def normalize_weights(weights: RowVector) -> RowVector:
    """Divide the weights by their sum, even if that sum overflows."""
    weights = weights / floor_to_power_of_two(jnp.max(weights))
    return weights / jnp.sum(weights)


def make_row_mask(rows: Table, weights: RowVector | RowMask | None) -> RowMask:
    """Make a mask that is True for each row of nonzero weight, or for all if `weights` is None."""
    return jnp.ones(len(rows), bool) if weights is None else jnp.asarray(weights, bool)


def sanitize_masked_rows(rows: Any, row_mask: RowMask, diagonal: RowVector | None = None) -> Any:
    """Replace the masked rows that could overflow. The others keep their weights' derivatives.

    `diagonal` holds a kernel's value for each row with itself.
    """
    distances = compute_row_max_norms(lax.stop_gradient(rows), jnp.argmax(row_mask))
    extent = jnp.max(distances, where=row_mask, initial=0)
    keep_mask = distances < MAX_SAFE_MAGNITUDE * jnp.where(extent > 0, extent, 1)
    if diagonal is not None:
        keep_mask &= jnp.abs(diagonal) < jnp.finfo(diagonal.dtype).max ** 0.8
    return replace_masked_rows(rows, row_mask | keep_mask)


def subsample_rows(
    rows: Table, row_mask: RowMask, limit: int
) -> tuple[Table, Bool[Array, " selected"]]:
    """Draw a stratified sample of up to `limit` unmasked rows. The mask is False for padding."""
    size = min(limit, len(rows))
    cumulative_counts = jnp.cumsum(row_mask, dtype=jnp.int32)
    total = jnp.maximum(cumulative_counts[-1], size)
    strata = jnp.arange(size + 1, dtype=jnp.int32)
    # strata * total / size, without overflow
    carry = jnp.floor(strata.astype(jnp.float32) * ((total % size).astype(jnp.float32) / size))
    edges = (strata * (total // size) + carry.astype(jnp.int32)).at[-1].set(total)
    # A pseudorandom offset in each stratum avoids aliasing with periodic data.
    offsets = _hash_integers(strata[:-1].astype(jnp.uint32) ** 2)
    ranks = edges[:-1] + offsets.astype(jnp.int32) % jnp.diff(edges)
    is_sampled = ranks < cumulative_counts[-1]
    indices = jnp.searchsorted(cumulative_counts, jnp.where(is_sampled, ranks, 0) + 1)
    return rows[indices], is_sampled


def make_sampling_keys(priority: RowVector, distance: RowVector, seed: IntScalar) -> RowVector:
    """Make keys for `top_k` that sample rows in proportion to `priority`, by the Gumbel-max trick.

    Rows without a positive priority follow, in order of `distance`. The rows of highest priority
    are often similar, so a sample covers more of a solution's support. The keys are below 200, and
    float32, in which `top_k` is fifty times as fast on a CPU.
    """
    indices = jnp.arange(len(priority), dtype=jnp.uint32) + 40503 * seed.astype(jnp.uint32) ** 2
    gumbel = -jnp.log(-jnp.log((_hash_integers(indices).astype(jnp.float32) + 0.5) / 2**23))
    magnitudes = jnp.where(priority > 0, priority, distance).astype(jnp.float32)
    logs = jnp.log(jnp.clip(magnitudes, 1e-37, 1e37))
    return jnp.where(priority > 0, logs + gumbel, -200 - logs)


def _hash_integers(integers: Array) -> Array:
    """Map uint32 values evenly onto 23 bits, by Knuth's multiplicative hash."""
    return (integers * jnp.uint32(2654435769)) >> 9


def zero_unsafe_entries(rows: Matrix, weights: RowVector | None) -> Matrix:
    """Zero the entries in rows of weight 0 that are NaN or could make a product overflow."""
    if weights is None:
        return rows
    return jnp.where((weights[:, None] != 0) | (jnp.abs(rows) < MAX_SAFE_MAGNITUDE), rows, 0)
