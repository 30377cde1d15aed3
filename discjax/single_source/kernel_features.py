"""Kernel features before a solve, and the corrections that they require of its result."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from discjax.core.derivatives import attach_gradient
from discjax.core.devices import jit_with_sharding
from discjax.core.linalg import (
    RowVector,
    Scalar,
    compute_spectral_norm,
    divide_or_zero,
    floor_to_power_of_two,
    inner,
    matmul,
)
from discjax.core.status import Checks, Status, fill_nan_if_invalid
from discjax.core.validation import check_factorization_fits
from discjax.kernels.embedding import (
    FACTORIZATION_MATRIX_COUNT,
    EmbeddedSample,
    Embedding,
    embed_samples,
    get_linear_features,
)
from discjax.kernels.functions import KernelLike, Linear
from discjax.single_source.data import Moments, SamplePair, WeightedRows, stack_signed_weights
from discjax.single_source.problem import DiscrepancyResult, Witness
from discjax.single_source.smoothing import compute_curvature_factor


def map_to_features(
    samples: SamplePair,
    kernel: KernelLike | None,
    rank: int | None = None,
    *,
    matrix_count: int = FACTORIZATION_MATRIX_COUNT,
) -> tuple[SamplePair, Embedding | None]:
    """Replace the rows by their features. The embedding is None if the rows are their own features.

    Memory must hold `matrix_count` square matrices of the features' dimension.
    """
    source, target, *weights = samples
    if kernel is None and rank is not None:
        raise ValueError(
            f"rank={rank} requires a kernel, but kernel is None. Pass kernel or omit rank."
        )
    if kernel is not None and isinstance(target, Moments):
        raise ValueError("kernel requires the target's rows, but target is a Moments")
    if not isinstance(target, Moments):
        kernel = Linear() if kernel is None else kernel
        if (rows := get_linear_features(kernel, source, target, rank)) is None:
            embedding = embed_samples(
                kernel, source, target, *weights, rank=rank, matrix_count=matrix_count
            )
            source, target = embedding.source.features, embedding.target.features
            return samples._replace(source=source, target=target), embedding
        samples = samples._replace(source=rows[0], target=rows[1])
    advice = "kernel=dj.kernels.Linear(), "
    check_factorization_fits(
        samples.dimension, samples.source, matrix_count=matrix_count, advice=advice
    )
    return samples, None


@jit_with_sharding()
def estimate_gram_rounding(target: EmbeddedSample, weights: RowVector | None) -> Scalar:
    """Estimate the rounding error of a typical entry of the Gram matrix."""
    typical = inner(WeightedRows.from_weights(target.features, weights).weights, target.diagonal)
    return lax.stop_gradient(jnp.finfo(typical.dtype).eps * typical)


def attach_gram_gradient(
    value: Scalar,
    embedding: Embedding | None,
    source_weights: RowVector | None,
    target_weights: RowVector | None,
    *,
    p: Scalar | None = None,
    witness: Witness | None = None,
) -> Scalar:
    """Complete the derivatives of `value`: a norm of M(z), or the optimum if given its `witness`.

    Features F of a constant rank omit a residual ``R = K - FF'`` of the Gram matrix. It is only
    rounding error, except between rows of weight 0, but it grows to second order as duplicate rows
    separate. A function of M(z) with eigenpairs ``(l, v)`` and gradients g then changes by
    ``sum of (g / l) b' R b``, where ``b = s * (F v)`` for the signed weights s. Unless a derivative
    is taken, the compiler removes this term.
    """
    if embedding is None or embedding.gram is None:
        return value
    source = WeightedRows.from_weights(embedding.source.features, source_weights)
    target = WeightedRows.from_weights(embedding.target.features, target_weights)
    features = jnp.concatenate([embedding.source.features, embedding.target.features])
    weights = stack_signed_weights(source, target)[:, None]
    residual = embedding.gram - matmul(features, features.T)
    features, norm = lax.stop_gradient((features, value))
    surrogate = value
    if witness is None:
        factor = compute_curvature_factor(matmul(features.T, weights * features), norm, p)
    else:
        (values, vectors), weights = lax.stop_gradient((witness, weights))
        factor = vectors * jnp.sqrt(divide_or_zero(jnp.abs(values), norm))[None, :]
    if p is not None:  # only the Frobenius norm has a second-order term in the weights of R's rows
        weighted = jnp.where(p == 1, weights * residual, 0)
        surrogate += inner(divide_or_zero(weighted, norm), weighted.T) / 2
    loadings = weights * matmul(features, factor)
    return attach_gradient(value, surrogate + inner(matmul(loadings, loadings.T), residual))


@jit_with_sharding()
def correct_kernel_result(
    result: DiscrepancyResult,
    checks: Checks,
    embedding: Embedding,
    source_weights: RowVector | None,
    target_weights: RowVector | None,
) -> tuple[DiscrepancyResult, Checks]:
    """Add the kernel and its checks to a result, and account for truncation and rounding."""
    is_valid = result.status != Status.INVALID_INPUT.value
    weights, witness = lax.stop_gradient((result.weights, result.witness))
    value = attach_gram_gradient(result.value, embedding, weights, target_weights, witness=witness)
    # A checkpoint saves only its inputs, so a field that is not used costs nothing.
    checkpoint = partial(jax.checkpoint, prevent_cse=False)
    initial_value = checkpoint(attach_gram_gradient)(
        result.initial_value, embedding, source_weights, target_weights
    )
    is_exact = embedding.gram is not None
    compute_norms = checkpoint(partial(_compute_moment_norms, is_exact=is_exact))
    source = compute_norms(embedding.source, result.weights)
    target = compute_norms(embedding.target, target_weights)

    # The full kernel's M(z) is [[M, B], [B', D]], split between the features' span and the rest.
    # Cauchy-Schwarz bounds B. The larger trace bounds D, a difference of positive matrices.
    cross_norm = jnp.sqrt(source.features) * jnp.sqrt(source.residuals)
    cross_norm += jnp.sqrt(target.features) * jnp.sqrt(target.residuals)
    residual_norm = jnp.maximum(source.residuals, target.residuals)
    norm = result.value + 8 * jnp.finfo(value.dtype).eps * (source.features + target.features)
    bound = (norm + residual_norm) / 2 + jnp.hypot((norm - residual_norm) / 2, cross_norm)

    # The error that rounding the Gram matrix causes in a value near 0.
    rounding = estimate_gram_rounding(embedding.target, target_weights)
    error = jnp.sqrt(rounding) * jnp.sqrt(target.features)
    is_stalled = ~embedding.is_resolved & (error > result.tolerance / 2)
    if not is_exact:
        # A rank implies an error of the order of the variance that it drops. But B multiplies each
        # dropped direction by the largest one kept, so an offset or a large column can dominate.
        # Below the limit, each sample's part of B is at most twice the variation between the rows.
        limit = 4 * jnp.maximum(residual_norm, embedding.variation)
        is_stalled |= cross_norm > jnp.maximum(limit, result.tolerance)
    is_stalled &= result.converged
    result = result._replace(
        value=value,
        lower_bound=attach_gradient(result.lower_bound, value),
        upper_bound=attach_gradient(lax.stop_gradient(bound), value) if is_exact else bound,
        initial_value=initial_value,
        status=jnp.where(is_stalled, Status.STALLED.value, result.status),
        converged=result.converged & ~is_stalled,
        kernel=fill_nan_if_invalid(is_valid, embedding.kernel),
    )
    passed = jnp.concatenate([embedding.checks.passed, checks.passed])
    return result, Checks(passed, embedding.checks.causes + checks.causes)


class _MomentNorms(NamedTuple):
    features: Scalar  # the norm of the features' second moment
    residuals: Scalar  # the trace of the residuals' second moment


def _compute_moment_norms(
    sample: EmbeddedSample, weights: RowVector | None, is_exact: bool
) -> _MomentNorms:
    rows = WeightedRows.from_weights(sample.features, weights)
    max_diagonal = jnp.max(sample.diagonal, where=rows.weights > 0, initial=0)
    scale = floor_to_power_of_two(jnp.sqrt(max_diagonal))
    moment = rows.compute_moments(jnp.zeros_like(sample.features[0]), scale)[0]
    # An exact kernel's residuals are rounding error, so the cheaper Frobenius norm suffices.
    norm = jnp.linalg.norm(moment) if is_exact else compute_spectral_norm(moment)
    return _MomentNorms(norm * scale * scale, inner(rows.weights, sample.residuals))
