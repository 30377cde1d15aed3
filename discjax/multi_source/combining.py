"""Rules that combine the sources' predictions according to their densities.

Reference, also for the theorem numbers: Mansour, Mohri and Rostamizadeh, "Multiple source
adaptation and the Renyi divergence", UAI 2009.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from discjax.core.blocks import map_rows
from discjax.core.devices import jit_with_sharding
from discjax.core.linalg import BoolScalar, RowMask, RowVector, Scalar, mask_with_nan, outer
from discjax.core.log_space import log_or_minus_infinity
from discjax.core.precision import check_resolution, is_rounded, preserve_precision
from discjax.core.rows import are_valid_weights, normalize_weights
from discjax.core.validation import (
    ArrayLike,
    cast_array,
    check_table_shape,
    choose_working_dtype,
    to_real_array,
    validate_mask,
    validate_optional_shape,
    validate_shape,
)
from discjax.multi_source.inputs import (
    RowsBySources,
    SourceMask,
    SourcesByRows,
    SourceVector,
    align_labels,
    to_log_array,
)

type CombinedPredictions = Float[Array, "row ..."]  # with an optional axis of outputs
type SourcePredictions = Float[Array, "source row ..."]

DEFAULT_ETA = 1e-6
_SAMPLED_ROW_COUNT = 32


@preserve_precision
def combine(
    predictions: ArrayLike,
    log_sources: ArrayLike,
    weights: ArrayLike,
    *,
    eta: ArrayLike = DEFAULT_ETA,
    log_base_density: ArrayLike | None = None,
    source_mask: ArrayLike | None = None,
) -> Array:
    """Apply the distribution-weighted rule: average the h_i with weights ``z_i Q_i + eta U / k``.

    In a row where all those weights are 0, the result is the average of the predictions under the
    mixture weights z. The paper defines it as 0 there.

    Parameters
    ----------
    predictions : array, shape (n, k) or (n, k, c)
        The predictions h_i in each row: numbers, or class probabilities.
    log_sources : array, shape (n, k)
        ``log Q_i`` in each row. With the default base density, a constant added to a row has no
        effect.
    weights : array, shape (k,)
        The mixture weights z, which need not be normalized. A series is aligned with the columns of
        a frame.
    eta : number
        The smoothing of Theorem 4; 0 disables it. It raises the loss by at most `eta` times the
        largest loss.
    log_base_density : array, shape (n,), optional
        ``log U``. The default is the mean of the source densities.
    source_mask : bool array, shape (k,), optional
        False removes a source, also from the smoothing.

    Returns
    -------
    array, shape (n,) or (n, c)
        NaN in rows with a log-density of NaN or +inf. NaN everywhere if `weights` or `eta` is
        negative or not finite, or if all `weights` are 0.

    Examples
    --------
    >>> import discjax as dj
    >>> dj.combine([[1.0, 5.0]], [[-1e4, -1e4]], [3, 1], eta=0).tolist()
    [2.0]
    """
    ensemble, (weights,) = validate_ensemble(
        predictions, log_sources, log_base_density, eta, source_mask, weights=(weights, "k")
    )
    log_sources = ensemble.log_sources
    weights = validate_shape("weights", weights, log_sources.shape[1:], log_sources.dtype)
    return _apply_rule(_combine_by_weights, ensemble, weights)


@preserve_precision
def combine_r_norm(predictions: ArrayLike, log_sources: ArrayLike, r: ArrayLike) -> Array:
    """Apply the r-norm rule, ``sum_i Q_i^r h_i / sum_i Q_i^r``, which needs no mixture weights.

    r = 1 is the paper's uniform rule, and r = inf its maximum rule, in which tied sources have
    equal weights. In a row where every density is 0, the result is the unweighted average.

    Parameters
    ----------
    predictions, log_sources
        As for `combine`.
    r : number
        The exponent, in [0, inf]. Theorem 8 covers r >= 1.

    Returns
    -------
    array, shape (n,) or (n, c)
        NaN in rows with a log-density of NaN or +inf, and everywhere if `r` is negative or NaN.

    Examples
    --------
    >>> import discjax as dj
    >>> dj.combine_r_norm([[1.0, 5.0]], [[-2.0, -1.0]], float("inf")).tolist()
    [5.0]
    """
    ensemble, _ = validate_ensemble(predictions, log_sources)
    r = validate_shape("r", r, (), ensemble.log_sources.dtype)
    return _apply_rule(_combine_by_r_norm, ensemble, r)


class Ensemble(NamedTuple):
    """The arguments of the distribution-weighted rule, except the mixture weights."""

    predictions: Float[Array, "row source ..."]
    log_sources: RowsBySources
    log_base_density: RowVector | None
    eta: Scalar
    source_mask: SourceMask

    @property
    def valid_row_mask(self) -> RowMask:
        """The rows in which no log-density is NaN or +inf."""
        mask = jnp.all((self.log_sources < jnp.inf) | ~self.source_mask[None, :], axis=1)
        return mask if self.log_base_density is None else mask & (self.log_base_density < jnp.inf)

    @property
    def is_valid_eta(self) -> BoolScalar:
        """Whether `eta` is finite and not negative."""
        return (self.eta >= 0) & (self.eta < jnp.inf)


class TransposedEnsemble(NamedTuple):
    """An ensemble with the sources on the first axis, and each row's largest density at 1."""

    predictions: SourcePredictions
    log_sources: SourcesByRows
    log_base_density: RowVector
    smoothing: SourceVector  # sums to eta

    @classmethod
    def from_ensemble(cls, ensemble: Ensemble) -> "TransposedEnsemble":
        """Transpose and rescale `ensemble`. In a row of zero densities, all count as equal."""
        predictions, log_sources, log_base, eta, source_mask = ensemble
        mask = source_mask[:, None]
        logs = jnp.where(mask, log_sources.T, -jnp.inf)
        max_logs = lax.stop_gradient(jnp.max(logs, axis=0))
        is_empty = max_logs == -jnp.inf
        shifted = logs - jnp.where(is_empty, 0, max_logs)[None, :]
        logs = jnp.where(is_empty[None, :] & mask, 0, shifted)
        source_count = jnp.sum(source_mask, dtype=logs.dtype)
        if log_base is None:
            log_base = jnp.log(jnp.sum(jnp.exp(logs), axis=0) / source_count)
        else:  # where only the base density is positive, the smoothing determines the result
            has_only_base = is_empty & (log_base > -jnp.inf) & (eta > 0)
            logs = jnp.where(has_only_base[None, :], -jnp.inf, logs)
            log_base = jnp.where(is_empty, 0, log_base - max_logs)
        smoothing = jnp.where(source_mask, eta / source_count, 0)
        return cls(jnp.swapaxes(predictions, 0, 1), logs, log_base, smoothing)

    def compute_densities(self, reference_weights: SourceVector) -> tuple[SourcesByRows, RowVector]:
        """Compute the source densities and the base density, up to a factor for each row.

        They are accurate for mixture weights within a factor ``e^60`` of `reference_weights`.
        """
        max_logs = jnp.maximum(
            jnp.max(self.log_sources + log_or_minus_infinity(reference_weights)[:, None], axis=0),
            self.log_base_density + log_or_minus_infinity(jnp.sum(self.smoothing)),
        )
        is_covered = max_logs > -jnp.inf
        max_logs = lax.stop_gradient(jnp.where(is_covered, max_logs, 0))

        # The weights stay out of the exponent, so that a weight of 0 has a derivative.
        max_exponent = -jnp.log(jnp.finfo(max_logs.dtype).tiny)
        densities = jnp.exp(jnp.minimum(self.log_sources - max_logs[None, :], max_exponent))
        base = jnp.exp(jnp.minimum(self.log_base_density - max_logs, max_exponent))
        return jnp.where(is_covered[None, :], densities, 1), jnp.where(is_covered, base, 0)

    def scale_predictions(self, factors: SourcesByRows) -> SourcePredictions:
        """Multiply the predictions by `factors`. A factor of 0 also cancels NaN and infinity."""
        expanded = lax.expand_dims(factors, range(2, self.predictions.ndim))
        is_ignored = (expanded == 0) & ~jnp.isfinite(self.predictions)
        return expanded * jnp.where(is_ignored, 0, self.predictions)

    def average_predictions(self, weights: SourcesByRows, row_mask: RowMask) -> CombinedPredictions:
        """Average the predictions under unnormalized `weights`; NaN outside `row_mask`."""
        total = jnp.sum(weights, axis=0, keepdims=True)
        scale = lax.stop_gradient(1 / total)  # the derivative of a quotient squares a tiny total
        factors = (weights * scale) * mask_with_nan(row_mask[None, :], 1 / (total * scale))
        return jnp.sum(self.scale_predictions(factors), axis=0)


def validate_ensemble(
    predictions: ArrayLike,
    log_sources: ArrayLike,
    log_base_density: ArrayLike | None = None,
    eta: ArrayLike = 0.0,
    source_mask: ArrayLike | None = None,
    **other_arguments: tuple[ArrayLike, str],
) -> tuple[Ensemble, list[Any]]:
    """Convert the arguments of `combine`, and check their shapes.

    Also return `other_arguments`, which are given as for `align_labels`, aligned with them.
    """
    predictions, log_sources, log_base_density, source_mask, *aligned = align_labels(
        {
            "predictions": (predictions, "nk"),
            "log_sources": (log_sources, "nk"),
            "log_base_density": (log_base_density, "n"),
            "source_mask": (source_mask, "k"),
        }
        | other_arguments
    )
    predictions = to_real_array("predictions", predictions)
    log_sources = to_log_array("log_sources", log_sources)
    check_table_shape("log_sources", log_sources)
    if predictions.ndim not in (2, 3) or predictions.shape[:2] != log_sources.shape:
        raise ValueError(
            f"predictions must have shape (n, k) or (n, k, c) and log_sources (n, k), but "
            f"their shapes are {predictions.shape} and {log_sources.shape}"
        )
    row_count, source_count = log_sources.shape
    dtype = choose_working_dtype(predictions, log_sources)
    if log_base_density is not None:
        log_base_density = to_log_array("log_base_density", log_base_density)
    if is_rounded(predictions):  # all sources predict one quantity, so they have one range
        sample = predictions[:: -(-row_count // _SAMPLED_ROW_COUNT)]
        check_resolution("predictions", sample.reshape(-1, *sample.shape[2:]))
    ensemble = Ensemble(
        cast_array(predictions, dtype),
        cast_array(log_sources, dtype, allow_underflow=True),
        validate_optional_shape("log_base_density", log_base_density, (row_count,), dtype),
        validate_shape("eta", eta, (), dtype),
        validate_mask("source_mask", source_mask, source_count),
    )
    return ensemble, aligned


@jit_with_sharding(0)
def _apply_rule(
    rule: Callable[[Ensemble, Array], Array], ensemble: Ensemble, parameter: SourceVector | Scalar
) -> CombinedPredictions:
    def apply_to_rows(shared: tuple[Array, Array, Array], *tables: Any) -> CombinedPredictions:
        eta, source_mask, parameter = shared
        return rule(Ensemble._make((*tables, eta, source_mask)), parameter)

    *tables, eta, source_mask = ensemble
    return map_rows(apply_to_rows, (eta, source_mask, parameter), *tables)


def _combine_by_weights(ensemble: Ensemble, weights: SourceVector) -> CombinedPredictions:
    weights = jnp.where(ensemble.source_mask, weights, 0)
    row_mask = ensemble.valid_row_mask & are_valid_weights(weights) & ensemble.is_valid_eta
    transposed, weights = TransposedEnsemble.from_ensemble(ensemble), normalize_weights(weights)
    densities, base = transposed.compute_densities(weights)
    smoothed = weights[:, None] * densities + outer(transposed.smoothing, base)
    return transposed.average_predictions(smoothed, row_mask)


def _combine_by_r_norm(ensemble: Ensemble, r: Scalar) -> CombinedPredictions:
    transposed = TransposedEnsemble.from_ensemble(ensemble)
    logs = transposed.log_sources
    has_weight = jnp.where(r == jnp.inf, logs == 0, logs > -jnp.inf)
    powers = jnp.exp(jnp.where(r == jnp.inf, 0, r) * jnp.where(has_weight, logs, 0))
    weights = jnp.where(has_weight, powers, 0)
    return transposed.average_predictions(weights, ensemble.valid_row_mask & (r >= 0))
