"""The robust mixture: the weights for `combine` that minimize the largest loss on any source.

Reference: Mansour, Mohri and Rostamizadeh, "Multiple source adaptation and the Renyi divergence",
UAI 2009, Theorem 4.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Shaped

from discjax.core.derivatives import attach_surrogate
from discjax.core.devices import jit_with_sharding, vmap_sequentially_on_cpu
from discjax.core.frames import check_same_columns, get_column_names
from discjax.core.linalg import (
    BoolScalar,
    RowMask,
    RowVector,
    Scalar,
    all_finite,
    divide_or_zero,
    inner,
    outer,
)
from discjax.core.precision import (
    is_rounded,
    preserve_precision,
    require_float64,
    require_float64_if,
)
from discjax.core.sparse import replace_masked_rows
from discjax.core.status import (
    Checks,
    Conditions,
    Status,
    compute_final_status,
    fill_nan_if_invalid,
)
from discjax.core.validation import (
    ArrayLike,
    cast_array,
    to_real_array,
    validate_optional_shape,
    validate_shape,
)
from discjax.multi_source.combining import (
    DEFAULT_ETA,
    Ensemble,
    TransposedEnsemble,
    validate_ensemble,
)
from discjax.multi_source.inputs import (
    SolverOptions,
    SourceVector,
    normalize_unmasked,
    retry_or_report_status,
    validate_solver_options,
)
from discjax.multi_source.robust_solver import (
    LOSSES,
    Labels,
    Loss,
    RobustObjective,
    differentiate_solution,
    minimize_max_loss,
)


class RobustMixtureResult(NamedTuple):
    """Mixture weights for `combine`, and the loss of the combined predictor on each source.

    The fields have the derivatives of the exact local minimum.

    Attributes
    ----------
    weights : array, shape (k,)
    value : array
        The largest of `losses`: no mixture of the given samples has a larger loss.
    losses : array, shape (k,)
        The loss on each source; 0 for a removed source.
    gap : array
        ``value - weights @ losses``, the slack in Theorem 4's guarantee. It is 0 if all sources of
        positive weight have the largest loss, and positive if unequal losses give a lower `value`.
    status : int32 array
    converged : bool array
        Whether the predicted relative decrease of `value` at nearby weights is below `rtol`. The
        problem is not convex, so distant weights can still have a lower value.
    num_steps : int32 array
    """

    weights: Array
    value: Array
    losses: Array
    gap: Array
    status: Array
    converged: Array
    num_steps: Array


@preserve_precision
def fit_robust_mixture(
    predictions: ArrayLike,
    log_sources: ArrayLike,
    labels: ArrayLike,
    domains: ArrayLike,
    *,
    loss: str | Loss = "squared",
    eta: ArrayLike = DEFAULT_ETA,
    log_base_density: ArrayLike | None = None,
    sample_weights: ArrayLike | None = None,
    source_mask: ArrayLike | None = None,
    init: ArrayLike | None = None,
    rtol: ArrayLike = 1e-4,
    max_steps: ArrayLike | None = None,
) -> RobustMixtureResult:
    """Find the weights for `combine` that minimize the largest loss on any source (Theorem 4).

    Use labeled rows that neither the models nor the densities were fitted on, and give `combine`
    the same `eta`, `log_base_density` and `source_mask`.

    Parameters
    ----------
    predictions : array, shape (n, k) or (n, k, c)
    log_sources : array, shape (n, k)
    labels : array, shape (n,) or (n, c)
        With predictions of shape (n, k, c), labels of shape (n,) are class indices. A row whose
        label is masked is removed.
    domains : integer array, shape (n,)
        The source that each row was drawn from, 0 to k - 1.
    loss : "squared", "absolute", "cross_entropy" or a function
        A function maps all the combined predictions and labels to n losses, each of which depends
        only on its own row. It is static, so it must not close over traced values.
    eta, log_base_density, source_mask
        As for `combine`. Rows of a removed source are ignored.
    sample_weights : array, shape (n,), optional
        They are normalized within each source. A row of weight 0 is removed, even if it holds NaN
        or infinity.
    init : array, shape (k,), optional
        An additional starting point for the search.
    rtol : number
        The tolerance on the relative decrease of the value.
    max_steps : int, optional
        The step limit, 1000 by default.

    Returns
    -------
    RobustMixtureResult

    Examples
    --------
    Two models on one distribution have errors of opposite sign, so a weighted average is exact.

    >>> import discjax as dj
    >>> result = dj.fit_robust_mixture([[3.0, -1.0]] * 2, [[0.0, 0.0]] * 2, [0.0, 0.0], [0, 1])
    >>> [round(weight, 3) for weight in result.weights.tolist()]
    [0.25, 0.75]
    """
    if not callable(loss) and loss not in tuple(LOSSES):
        raise ValueError(f"loss must be a function or one of {', '.join(LOSSES)}, not {loss!r}")
    # `domains` holds column indices, so the tables cannot be reordered.
    check_same_columns(
        {"predictions": get_column_names(predictions), "log_sources": get_column_names(log_sources)}
    )
    ensemble, (labels, domains, sample_weights, init) = validate_ensemble(
        predictions,
        log_sources,
        log_base_density,
        eta,
        source_mask,
        labels=(labels, "nc" if get_column_names(labels) else "n"),
        domains=(domains, "n"),
        sample_weights=(sample_weights, "n"),
        init=(init, "k"),
    )
    log_sources = ensemble.log_sources
    row_count, dtype = len(log_sources), log_sources.dtype
    options = validate_solver_options(log_sources, init, max_steps, rtol=rtol)
    if isinstance(ensemble.source_mask, np.ndarray) and ensemble.source_mask.sum() > row_count:
        raise ValueError(
            f"domains must give each unmasked source a row, but log_sources has shape "
            f"{log_sources.shape}. Transpose a table that has a row per source"
        )
    missing_mask = np.ma.getmask(labels) if np.ma.isMaskedArray(labels) else np.ma.nomask
    labels = to_real_array("labels", labels)
    if labels.shape[:1] != (row_count,):
        raise ValueError(
            f"labels must have {row_count} rows, as predictions and log_sources do, but their "
            f"shape is {labels.shape}. Transpose a table that has a row per source"
        )
    sample_weights = validate_optional_shape("sample_weights", sample_weights, (row_count,), dtype)
    if missing_mask.any():
        has_label: ArrayLike = (~missing_mask.reshape(row_count, -1).any(axis=1)).astype(dtype)
        sample_weights = has_label if sample_weights is None else sample_weights * has_label
    if labels.dtype.kind not in "iu" or not callable(loss):
        labels = cast_array(labels, dtype)
    elif is_rounded(labels) and np.any(labels != labels.astype(np.int32)):
        require_float64("labels overflow int32")
    domains = validate_shape("domains", domains, (row_count,), dtype)
    result, checks, has_rounding_error = _fit_differentiably(
        _RobustInputs(ensemble, labels, domains, sample_weights, options),
        loss if callable(loss) else LOSSES[loss],
    )
    require_float64_if(has_rounding_error, result)
    retry_or_report_status("fit_robust_mixture", result, checks)
    return result


class _RobustInputs(NamedTuple):
    """The traced arguments of a robust fit. Their shapes are checked, but not their values."""

    ensemble: Ensemble
    labels: Labels
    domains: RowVector
    sample_weights: RowVector | None
    options: SolverOptions


@jit_with_sharding(1)
def _fit_differentiably(
    inputs: _RobustInputs, loss: Loss
) -> tuple[RobustMixtureResult, Checks, BoolScalar]:
    solve = vmap_sequentially_on_cpu(partial(_solve_minimax, loss))
    result, solution, checks, has_rounding_error = solve(lax.stop_gradient(inputs))
    outputs = attach_surrogate(partial(_compute_surrogate, loss), result[:4], inputs, *solution)
    return RobustMixtureResult._make(outputs + result[4:]), checks, has_rounding_error


def _solve_minimax(
    loss: Loss, inputs: _RobustInputs
) -> tuple[RobustMixtureResult, tuple[SourceVector, SourceVector], Checks, BoolScalar]:
    """Check the values of `inputs`, and search for the weights.

    Also return the logits and multipliers, the checks, and whether rounding exceeds `rtol`.
    """
    objective, data_conditions = _build_objective(inputs, loss)
    (init, rtol, max_steps), source_mask = inputs.options, objective.source_mask
    conditions = inputs.options.make_checks(source_mask, "rtol") | data_conditions
    checks = Checks.from_conditions(conditions)
    start = jnp.zeros(len(source_mask), rtol.dtype)
    if init is not None:
        start = jnp.log(normalize_unmasked(init, source_mask) + jnp.finfo(rtol.dtype).eps)
    max_steps = jnp.where(checks.is_valid, max_steps, 0)
    state = minimize_max_loss(objective, start, rtol, max_steps)

    weights = objective.compute_weights(state.logits)
    losses = objective.compute_losses(weights)
    value = objective.compute_max_loss(losses)
    is_minimum = state.is_stationary & jnp.isfinite(value)
    has_rounding_error = jnp.bool_(False)
    if value.dtype == jnp.float32:
        has_rounding_error = objective.estimate_rounding_error(weights, value) > jnp.abs(rtol)
        is_minimum &= ~has_rounding_error | (value == 0)
    status = compute_final_status(checks.is_valid, is_minimum, state.step_count >= max_steps)
    gap, converged = inner(weights, value - losses), status == Status.CONVERGED.value
    result = RobustMixtureResult(weights, value, losses, gap, status, converged, state.step_count)
    result = fill_nan_if_invalid(checks.is_valid, result)
    return result, (state.logits, state.multipliers), checks, has_rounding_error


def _compute_surrogate(
    loss: Loss, inputs: _RobustInputs, logits: SourceVector, multipliers: SourceVector
) -> tuple[SourceVector, Scalar, SourceVector, Scalar]:
    """Compute arrays that have the derivatives of the first four fields of the result."""
    logits, multipliers, rtol = lax.stop_gradient((logits, multipliers, inputs.options.tolerance))
    finite_mask = None
    if inputs.sample_weights is not None:  # a finite row of weight 0 has a one-sided derivative
        unweighted, _ = _build_objective(
            lax.stop_gradient(inputs._replace(sample_weights=None)), loss
        )
        combined, _ = unweighted.combine_predictions(unweighted.compute_weights(logits))
        finite_mask = jnp.isfinite(unweighted.apply_loss(combined))
    objective, _ = _build_objective(inputs, loss, finite_mask)
    return differentiate_solution(objective, logits, multipliers, rtol)


def _build_objective(
    inputs: _RobustInputs, loss: Loss, finite_mask: RowMask | None = None
) -> tuple[RobustObjective, Conditions]:
    """Build the objective, and the conditions on the data.

    Rows of weight 0 can hold NaN or infinity, so they are replaced unless `finite_mask` holds.
    """
    (*tables, eta, source_mask), labels, domains, weights, _ = inputs
    dtype = domains.dtype
    if weights is None:
        weights = jnp.ones(len(domains), dtype)
    membership = domains[None, :] == jnp.arange(len(source_mask), dtype=dtype)[:, None]
    unmasked_membership = membership & source_mask[:, None]
    row_weights = jnp.where(unmasked_membership, weights[None, :], 0)
    totals = jnp.sum(row_weights, axis=1)
    keep_mask = jnp.any(row_weights > 0, axis=0)
    if finite_mask is not None:
        keep_mask |= finite_mask & jnp.any(unmasked_membership, axis=0)
    row_weights *= divide_or_zero(1.0, totals)[:, None]

    def replace_rows(array: Shaped[Array, "row ..."]) -> Shaped[Array, "row ..."]:
        table = replace_masked_rows(array.reshape(len(array), -1), keep_mask)
        return jnp.asarray(table).reshape(array.shape)

    predictions, log_sources, log_base, labels = jax.tree.map(replace_rows, (*tables, labels))
    prediction_mask = lax.expand_dims(source_mask, (0, *range(2, predictions.ndim)))
    predictions = jnp.where(prediction_mask, predictions, 0)
    ensemble = Ensemble(predictions, log_sources, log_base, eta, source_mask)
    transposed = TransposedEnsemble.from_ensemble(ensemble)
    uniform_weights = source_mask.astype(dtype) / jnp.sum(source_mask, dtype=dtype)
    densities, base = transposed.compute_densities(uniform_weights)

    # The mixture weights sum to 1, so the smoothing term can be added to every source beforehand.
    numerators = transposed.scale_predictions(densities)
    smoothing_terms = transposed.scale_predictions(outer(transposed.smoothing, base))
    numerators += jnp.sum(smoothing_terms, axis=0, keepdims=True)
    densities += eta * base[None, :]
    objective = RobustObjective(numerators, densities, labels, row_weights, source_mask, loss)

    has_valid_weights = all_finite(weights) & jnp.all(weights >= 0)
    has_domains = jnp.all(jnp.any(membership, axis=0) | (weights == 0))
    has_rows = jnp.all((totals > 0) | ~source_mask)
    has_valid_logs = jnp.all(ensemble.valid_row_mask)
    has_finite_loss = all_finite(objective.compute_losses(uniform_weights))
    return objective, {
        "sample_weights must be finite and non-negative": has_valid_weights,
        "domains must be integers from 0 to k - 1": has_domains,
        "domains must give each unmasked source a row of positive weight": has_rows,
        "eta must be finite and not negative": ensemble.is_valid_eta,
        "log_sources and log_base_density must hold no NaN or +inf": has_valid_logs,
        "predictions hold NaN or infinity": all_finite(predictions),
        "the loss is not finite: labels or predictions are outside its range": has_finite_loss,
    }
