"""The mixture of the sources that has the least Renyi divergence from a known target.

Reference: Mansour, Mohri and Rostamizadeh, "Multiple source adaptation and the Renyi divergence",
UAI 2009.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from discjax.core.derivatives import attach_surrogate
from discjax.core.devices import jit_with_sharding, vmap_sequentially_on_cpu
from discjax.core.linalg import IntScalar, RowVector, Scalar
from discjax.core.log_space import clamp_negative_rounding
from discjax.core.precision import narrow_result, preserve_precision
from discjax.core.solver_loop import StoppingCriteria
from discjax.core.status import (
    Checks,
    Conditions,
    Status,
    compute_final_status,
    fill_nan_if_invalid,
)
from discjax.core.validation import (
    ArrayLike,
    check_table_shape,
    validate_float_arrays,
    validate_mask,
    validate_optional_shape,
    validate_shape,
)
from discjax.multi_source.inputs import (
    SourceVector,
    align_labels,
    retry_or_report_status,
    validate_log_arrays,
    validate_solver_options,
)
from discjax.multi_source.mixture_problem import (
    MAX_SMOOTH_RATE,
    MISSING_TARGET_MESSAGE,
    DiscreteInputs,
    MixtureInputs,
    SampleInputs,
    build_problem,
    compute_surrogate,
)
from discjax.multi_source.mixture_solvers import (
    StreamedProblem,
    enable_steps_if,
    solve_problem,
    solve_streamed_problem,
)

_MAX_SOURCES_PER_SAMPLE = 100  # a wider table is probably transposed


class MixtureResult(NamedTuple):
    """Mixture weights, and a certificate that bounds their suboptimality.

    The fields have the derivatives of the exact solution: `lower_bound` has that of `value`, and
    `gap` has the derivative 0.

    Attributes
    ----------
    weights : array, shape (k,)
    value : array
        The divergence at `weights`, in nats, or the cross-entropy if the target's density is not
        known.
    lower_bound : array
        A lower bound on the value of every mixture. For a fit from samples it bounds the estimate,
        not the true divergence.
    gap : array
        ``value - lower_bound``, computed without their rounding errors.
    status : int32 array
        A `Status` code. If it is ``INFINITE``, so are `value` and `lower_bound`, and `weights` and
        `gap` are those for the part of the target that the sources cover.
    converged : bool array
        Whether `value` is finite and ``gap <= atol``.
    num_steps : int32 array
    effective_size : array
        The effective number of rows that determine `value`.
    """

    weights: Array
    value: Array
    lower_bound: Array
    gap: Array
    status: Array
    converged: Array
    num_steps: Array
    effective_size: Array


@preserve_precision
def fit_mixture(
    target: ArrayLike,
    sources: ArrayLike,
    alpha: ArrayLike,
    *,
    log_space: bool = False,
    source_mask: ArrayLike | None = None,
    init: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: ArrayLike | None = None,
) -> MixtureResult:
    """Minimize ``D_alpha(P || sum_i lambda_i Q_i)`` over the mixture weights, with a certificate.

    It supports `jax.jit`, `jax.vmap` and `jax.grad`, and every number may be traced.

    Parameters
    ----------
    target : array, shape (n,)
        P on a grid or vocabulary, as probabilities or counts.
    sources : array, shape (n, k)
        One column for each Q_i, which need not be normalized. A column of zeros gets weight 0. A
        frame's rows are aligned with a series `target` by label, and a missing label has mass 0.
    alpha : number
        The order, in (0, inf]. Order 1 is maximum likelihood. Higher orders give more weight to the
        points with the largest density ratio, and give the guarantees of `discjax.bounds`.
    log_space : bool
        Whether `target` and `sources` hold natural logarithms.
    source_mask : bool array, shape (k,), optional
        False removes a source, even if its column holds NaN or infinity.
    init : array, shape (k,), optional
        The initial weights. They are ignored if they are far from optimal.
    atol : number, optional
        The tolerance on the gap, in nats: by default 1e-5 in float32 and 1e-8 in float64.
    max_steps : int, optional
        The step limit, 1000 by default.

    Returns
    -------
    MixtureResult

    Raises
    ------
    ValueError, TypeError
        As for `minimize_discrepancy`.

    Warns
    -----
    ConvergenceWarning
        If the status is not ``CONVERGED`` and the call is not being traced.

    Examples
    --------
    >>> import discjax as dj
    >>> result = dj.fit_mixture([0.3, 0.6, 0.1], [[0.1, 0.3], [0.8, 0.1], [0.1, 0.6]], 2)
    >>> round(float(result.weights[0]), 2), bool(result.converged)
    (0.68, True)
    """
    target, sources, source_mask, init = align_labels(
        {
            "target": (target, "n"),
            "sources": (sources, "nk"),
            "source_mask": (source_mask, "k"),
            "init": (init, "k"),
        },
        support="n",
        log_space=log_space,
    )
    validate_arrays = validate_log_arrays if log_space else validate_float_arrays
    target, sources = validate_arrays(target=target, sources=sources)
    check_table_shape("sources", sources)
    if target.shape != (len(sources),):
        raise ValueError(
            "target must have shape (n,) and sources (n, k), one column per source, but their "
            f"shapes are {target.shape} and {sources.shape}"
        )
    data = DiscreteInputs(target, sources, bool(log_space))
    return _fit_and_report("fit_mixture", data, sources, alpha, source_mask, init, atol, max_steps)


@preserve_precision
def fit_mixture_from_samples(
    log_sources: ArrayLike,
    alpha: ArrayLike = 1.0,
    *,
    log_target: ArrayLike | None = None,
    sample_weights: ArrayLike | None = None,
    source_mask: ArrayLike | None = None,
    init: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    max_steps: ArrayLike | None = None,
) -> MixtureResult:
    """Fit the mixture weights to samples from the target.

    Without `log_target` only order 1, maximum likelihood, is consistent, and the result's `value`
    is the cross-entropy ``-mean(log Q_lambda)``, not a divergence. With it, `value` estimates the
    divergence, and is at least 0; check the result's `effective_size`. The certificate is for that
    estimate.

    Parameters
    ----------
    log_sources : array, shape (n, k)
        ``log Q_i`` at each sample. A constant added to a row, and to `log_target`, has no effect.
    alpha : number
        The order, in (0, inf].
    log_target : array, shape (n,), optional
        ``log P`` at each sample. A domain classifier with the target as one more domain gives both
        arguments: see `cross_fit_log_sources`.
    sample_weights : array, shape (n,), optional
        A sample of weight 0 is removed, even if its row holds NaN or infinity.
    source_mask, init, atol, max_steps
        As for `fit_mixture`.

    Returns
    -------
    MixtureResult

    Examples
    --------
    >>> import discjax as dj
    >>> result = dj.fit_mixture_from_samples([[0.0, -1e4]] * 3 + [[-1e4, 0.0]])
    >>> [round(weight, 3) for weight in result.weights.tolist()]
    [0.75, 0.25]
    """
    log_sources, log_target, sample_weights, source_mask, init = align_labels(
        {
            "log_sources": (log_sources, "nk"),
            "log_target": (log_target, "n"),
            "sample_weights": (sample_weights, "n"),
            "source_mask": (source_mask, "k"),
            "init": (init, "k"),
        }
    )
    if log_target is None:
        (log_sources,) = validate_log_arrays(log_sources=log_sources)
        if isinstance(alpha, int | float) and alpha > 0 and alpha != 1:
            raise ValueError(MISSING_TARGET_MESSAGE)
    else:
        log_sources, log_target = validate_log_arrays(
            log_sources=log_sources, log_target=log_target
        )
    check_table_shape("log_sources", log_sources)
    is_shape_confirmed = any(x is not None for x in (log_target, sample_weights, source_mask, init))
    if not is_shape_confirmed and log_sources.shape[1] > _MAX_SOURCES_PER_SAMPLE * len(log_sources):
        raise ValueError(
            f"log_sources must have a row per sample and a column per source, but its shape is "
            f"{log_sources.shape}. Transpose it, or pass sample_weights to confirm that shape"
        )
    shape, dtype = (len(log_sources),), log_sources.dtype
    data = SampleInputs(
        log_sources,
        validate_optional_shape("log_target", log_target, shape, dtype),
        validate_optional_shape("sample_weights", sample_weights, shape, dtype),
    )
    return _fit_and_report(
        "fit_mixture_from_samples", data, log_sources, alpha, source_mask, init, atol, max_steps
    )


def _fit_and_report(
    name: str,
    data: DiscreteInputs | SampleInputs,
    sources: ArrayLike,
    alpha: ArrayLike,
    source_mask: ArrayLike | None,
    init: ArrayLike | None,
    atol: ArrayLike | None,
    max_steps: ArrayLike | None,
) -> MixtureResult:
    """Validate the options against the table `sources`, fit, and report the status under `name`."""
    if atol is None:
        atol = 1e-5 if sources.dtype == np.float32 else 1e-8
    options = validate_solver_options(sources, init, max_steps, atol=atol)
    alpha = validate_shape("alpha", alpha, (), sources.dtype)
    source_mask = validate_mask("source_mask", source_mask, sources.shape[1])
    result, checks = _fit_differentiably(MixtureInputs(data, alpha, source_mask, options))
    retry_or_report_status(name, result, checks)
    return narrow_result(result)


@jit_with_sharding()
def _fit_differentiably(inputs: MixtureInputs) -> tuple[MixtureResult, Checks]:
    result, tilt, checks = vmap_sequentially_on_cpu(_solve_with_fallback)(lax.stop_gradient(inputs))
    outputs = result.weights, result.value, result.effective_size
    weights, value, effective_size = attach_surrogate(
        compute_surrogate, outputs, inputs, result.weights, tilt
    )
    if isinstance(inputs.data, DiscreteInputs):  # only rounding makes a true divergence negative
        value = clamp_negative_rounding(value)
    elif inputs.has_target_density:  # sampling error can make an estimate negative
        value = jnp.where(value < 0, 0, value)
    result = _make_result(
        weights, value, result.gap, result.status, result.num_steps, effective_size
    )
    return result, checks


type _SolverOutputs = tuple[MixtureResult, RowVector, Checks]  # with a `MixtureSolution`'s tilt


def _solve_with_fallback(inputs: MixtureInputs) -> _SolverOutputs:
    """Solve the streamed problem if there is one, and the general problem unless that converges."""
    streamed, init = StreamedProblem.from_inputs(inputs), inputs.options.init
    if streamed is None:
        return _solve_general(inputs, init, jnp.int32(0))

    # Near order 1, the streamed value suffers from cancellation.
    rate = streamed.subsample.rate
    is_supported = ((rate == 0) | (jnp.abs(rate) >= 0.25)) & (rate < MAX_SMOOTH_RATE)
    if not inputs.has_target_density:
        is_supported &= rate == 0
    is_supported &= Checks.from_conditions(_make_parameter_checks(inputs)).is_valid
    criteria = enable_steps_if(is_supported, _make_criteria(inputs))
    progress = solve_streamed_problem(streamed, criteria, init)
    (weights, _, value, effective_size), gap = progress.best.weights, progress.best.gap

    def fall_back() -> _SolverOutputs:
        return _solve_general(inputs, weights, progress.num_steps)

    def accept_streamed() -> _SolverOutputs:
        _, tilt, checks = jax.tree.map(jnp.zeros_like, jax.eval_shape(fall_back))
        status = jnp.int32(Status.CONVERGED.value)
        result = _make_result(weights, value, gap, status, progress.num_steps, effective_size)
        return result, tilt, jax.tree.map(jnp.ones_like, checks)

    return lax.cond(is_supported & (gap <= criteria.atol), accept_streamed, fall_back)


def _solve_general(
    inputs: MixtureInputs, init: SourceVector | None, step_count: IntScalar
) -> _SolverOutputs:
    """Check the values of `inputs`, solve at any order, and certify the solution."""
    problem, constant, data_conditions = build_problem(inputs)
    checks = Checks.from_conditions(_make_parameter_checks(inputs) | data_conditions)
    is_solvable = checks.is_valid & jnp.isfinite(jnp.sum(problem.mass))
    criteria = enable_steps_if(is_solvable, _make_criteria(inputs))
    best, step_count, *_ = solve_problem(problem, criteria, init, step_count)

    (weights, certificate_tilt), gap = best.weights, best.gap
    mixture = problem.compute_mixture_density(weights)
    tilt = problem.resolve_tilt(mixture, certificate_tilt)
    is_infinite = constant == jnp.inf
    value = jnp.where(is_infinite, jnp.inf, constant + problem.compute_value(mixture))
    converged = (gap <= criteria.atol) & jnp.isfinite(value)
    status = compute_final_status(checks.is_valid, converged, step_count >= criteria.max_steps)
    status = jnp.where(checks.is_valid & is_infinite, Status.INFINITE.value, status)
    gap, effective_size = (jnp.where(is_solvable, x, 0) for x in (gap, 1 / jnp.sum(tilt**2)))
    result = _make_result(weights, value, gap, status, step_count, effective_size)
    return fill_nan_if_invalid(checks.is_valid, result), certificate_tilt, checks


def _make_parameter_checks(inputs: MixtureInputs) -> Conditions:
    conditions = {"alpha must be positive": inputs.alpha > 0}
    return conditions | inputs.options.make_checks(inputs.source_mask, "atol")


def _make_criteria(inputs: MixtureInputs) -> StoppingCriteria:
    _, atol, max_steps = inputs.options
    return StoppingCriteria(jnp.zeros_like(atol), atol, max_steps)


def _make_result(
    weights: SourceVector,
    value: Scalar,
    gap: Scalar,
    status: IntScalar,
    step_count: IntScalar,
    effective_size: Scalar,
) -> MixtureResult:
    converged = status == Status.CONVERGED.value
    return MixtureResult(
        weights, value, value - gap, gap, status, converged, step_count, effective_size
    )
