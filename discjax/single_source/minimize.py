"""`minimize_discrepancy`: validate, prepare the problem, run the solver stages, and certify.

Each of the last three is a compiled program. Under a trace they form one program. In an eager call
they run one at a time, so a stage is compiled only if a solve reaches it.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from discjax.core.devices import (
    get_row_spec,
    has_mesh,
    is_concrete,
    jit_with_sharding,
    repeat_until,
    run_if,
    vmap_sequentially_on_cpu,
)
from discjax.core.feasible_set import WeightConstraints
from discjax.core.frames import check_same_rows
from discjax.core.linalg import (
    BoolScalar,
    Indices,
    IntScalar,
    Matrix,
    Scalar,
    all_finite,
    inner,
    matmul,
    select_tree,
)
from discjax.core.precision import check_range, preserve_precision, require_float64_if
from discjax.core.size_buckets import resize_rows, round_up_size
from discjax.core.solver_loop import (
    History,
    PrimalDualBounds,
    ProgressBar,
    Solver,
    SolverProgress,
    StoppingCriteria,
    run_solver,
)
from discjax.core.sparse import has_sparse_table
from discjax.core.status import (
    Checks,
    Status,
    compute_final_status,
    fill_nan_if_invalid,
    raise_or_warn_on_status,
)
from discjax.core.validation import (
    ArrayLike,
    is_wide,
    make_option_checks,
    validate_max_steps,
    validate_optional_shape,
    validate_shape,
    validate_static_int,
)
from discjax.kernels.functions import KernelLike, as_kernel, needs_gram_matrix
from discjax.single_source.data import (
    Moments,
    SamplePair,
    standardize_samples,
    to_original_units,
    to_scaled_units,
    validate_samples,
)
from discjax.single_source.kernel_features import (
    correct_kernel_result,
    estimate_gram_rounding,
    map_to_features,
)
from discjax.single_source.problem import (
    AbsoluteTolerance,
    DiscrepancyInputs,
    DiscrepancyResult,
    Problem,
    Witness,
)
from discjax.single_source.sensitivity import attach_derivatives
from discjax.single_source.solvers.default import plan_stages

DEFAULT_MAX_STEPS = 20_000
SOLVE_MATRIX_COUNT = 40  # the peak memory of a solve, in square matrices of its dimension
_TRUNCATION_ADVICE = "center and scale the columns, or raise rank or rtol"
_PROGRESS_BAR = ProgressBar("minimize_discrepancy")
# Beyond these sizes the copy and the added rows of padding can cost more than a compilation.
_MAX_PADDED_ENTRY_COUNT = 2**24
_MAX_PADDED_KERNEL_ROW_COUNT = 1024
_MAX_COARSELY_PADDED_ROW_COUNT = 4096
_MIN_PADDED_ROW_COUNT = 32


@preserve_precision
def minimize_discrepancy(
    source: ArrayLike,
    target: ArrayLike | Moments,
    *,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
    kernel: KernelLike | None = None,
    rank: int | None = None,
    min_effective_fraction: ArrayLike | None = None,
    max_weight_ratio: ArrayLike | None = None,
    rtol: ArrayLike = 1e-3,
    atol: ArrayLike | None = None,
    max_steps: ArrayLike | None = None,
    solver: Solver | None = None,
    init: ArrayLike | None = None,
    history: int = 0,
    progress: bool = False,
) -> DiscrepancyResult:
    """Find the weights z that minimize ``||M0 - sum_i z_i x_i x_i'||_2``, with a certificate.

    M0 is the target's second moment. The exact optimum puts its weight on few rows, which often
    harms a model: for training, set `min_effective_fraction`.

    The function runs under `jax.jit`, `jax.vmap` and `jax.grad`. Every number may be traced;
    `rank`, `solver`, `history`, `progress`, a kernel's type and whether an option is None are
    static. The result has the derivatives of the exact optimum, including those of its `weights`.

    Reference: Cortes and Mohri, "Domain adaptation in regression", 2011.

    Parameters
    ----------
    source : array, shape (m, d)
    target : array, shape (n, d), or Moments
    source_weights : array, shape (m,), optional
        Normalized, they are u: the initial weights, and the reference for both constraints. A row
        of weight 0 is ignored, whatever it contains, so that problems of different sizes can share
        a shape.
    target_weights : array, shape (n,), optional
    kernel : optional
        One of `discjax.kernels`, or a JAX function of two points. The x_i are then the points'
        features, and the cost is cubic in m + n.
    rank : int, optional
        Truncate the kernel to this many features, at a cost linear in m + n. `value` and
        `converged` then refer to the truncated kernel; both bounds hold for the full one.
    min_effective_fraction : number in (0, 1], optional
        The constraint ``sum(z^2 / u) <= 1 / fraction``. With uniform u it keeps the effective
        sample size at ``fraction * m`` or more.
    max_weight_ratio : number of at least 1, optional
        The constraint ``z <= ratio * u``.
    rtol, atol : numbers
        The solve has converged at ``value - lower_bound <= rtol * value + atol``. The default
        `atol` is slightly above the rounding error of M(z), and of any Gram matrix, but at most
        1% of the value or of the smallest column variance. Where float32 cannot reach it, an
        eager call continues in float64 and a traced one reports ``STALLED``.
    max_steps : int, optional
        20,000 by default.
    solver : optional
        One of `discjax.solvers`. The default combines them, and is nearly always the fastest.
    init : array, shape (m,), optional
        Weights to start from instead of u. They are made feasible first.
    history : int
        How many checks of the value and lower bound to record.
    progress : bool
        Show a progress bar. It calls back to the host, which rules out `jax.export` and the
        persistent compilation cache.

    Returns
    -------
    DiscrepancyResult

    Raises
    ------
    ValueError, TypeError
        On a wrong shape, dtype or static option. NaN, infinite and out-of-range values raise
        ValueError too, unless the call is being traced: then the status is ``INVALID_INPUT`` and
        the floats are NaN.

    Warns
    -----
    ConvergenceWarning
        If the solve did not converge and the call is not being traced.

    Examples
    --------
    >>> import discjax as dj
    >>> result = dj.minimize_discrepancy([[1.0], [3.0]], [[2.0]])
    >>> [round(weight, 3) for weight in result.weights.tolist()], bool(result.converged)
    ([0.625, 0.375], True)
    """
    samples = validate_samples(
        source, target, source_weights, target_weights, weights_name="source_weights", kernel=kernel
    )
    check_same_rows(source=source, init=init)
    dtype = samples.source.dtype
    inputs = DiscrepancyInputs(
        samples=samples,
        constraints=WeightConstraints.from_arguments(
            dtype, min_effective_fraction=min_effective_fraction, max_weight_ratio=max_weight_ratio
        ),
        init=validate_optional_shape("init", init, (len(samples.source),), dtype),
        rtol=validate_shape("rtol", rtol, (), dtype),
        atol=validate_optional_shape("atol", atol, (), dtype),
        max_steps=validate_max_steps(max_steps, DEFAULT_MAX_STEPS),
    )
    if solver is not None and (isinstance(solver, type) or not isinstance(solver, Solver)):
        raise TypeError(
            f"solver must be None or an instance such as dj.solvers.InteriorPoint(), not {solver!r}"
        )
    history = validate_static_int("history", history, minimum=0)
    rank = None if rank is None else validate_static_int("rank", rank, minimum=1)

    has_exact_kernel = needs_gram_matrix(kernel, rank)
    if _is_eager(inputs) and getattr(solver, "allows_padding", True):
        inputs = _pad_inputs(inputs, has_exact_kernel, rank)
    padded = inputs.samples
    features, embedding = map_to_features(padded, kernel, rank, matrix_count=SOLVE_MATRIX_COUNT)
    inputs = inputs._replace(samples=features)
    if embedding is not None:
        rounding = estimate_gram_rounding(embedding.target, padded.target_weights)
        inputs = inputs._replace(gram_rounding=rounding)
    solve = _solve_in_stages if _is_eager(inputs) else _solve_with_derivatives
    result, checks = solve(inputs, solver, history, bool(progress))
    if embedding is not None:
        weights = padded.source_weights, padded.target_weights
        result, checks = correct_kernel_result(result, checks, embedding, *weights)
    if kernel is None or embedding is None:
        result = result._replace(kernel=None if kernel is None else as_kernel(kernel))
    if is_concrete(result):
        check_range(result.initial_value, features.source)
        require_float64_if(_is_limited_by_rounding(result, solver), result.value)
    on_stall = getattr(solver, "on_stall", None if rank is None else _TRUNCATION_ADVICE)
    raise_or_warn_on_status("minimize_discrepancy", result, checks, on_stall=on_stall)
    return _unpad_result(result, samples, padded, has_exact_kernel)


def _is_eager(inputs: DiscrepancyInputs) -> bool:
    return is_concrete(inputs) and not has_mesh(inputs)


def _is_limited_by_rounding(result: DiscrepancyResult, solver: Solver | None) -> bool:
    """Test whether `solver` stalled short of what it reaches in exact arithmetic."""
    if np.asarray(result.status) != Status.STALLED:
        return False
    is_limited = getattr(solver, "is_limited_by_rounding", lambda _: solver is None)
    return is_limited(result)


def _pad_inputs(
    inputs: DiscrepancyInputs, has_exact_kernel: bool, rank: int | None
) -> DiscrepancyInputs:
    """Append rows of weight 0, so that similar shapes share compiled programs.

    Such rows change no result under any kernel. Sparse, wide and large samples are not padded.
    """
    source, target, source_weights, target_weights = inputs.samples
    tables = [source] if isinstance(target, Moments) else [source, target]
    if has_sparse_table(*tables) or any(
        math.prod(x.shape) > _MAX_PADDED_ENTRY_COUNT for x in tables
    ):
        return inputs
    total_count = sum(map(len, tables))
    if has_exact_kernel and total_count > _MAX_PADDED_KERNEL_ROW_COUNT:
        return inputs
    # In these two cases the row count determines the shape of the witness.
    uses_span = is_wide(total_count, source.shape[1]) and not has_exact_kernel
    if uses_span or (rank or 0) >= total_count:
        return inputs

    def pad_sample(rows: ArrayLike, weights: ArrayLike | None, bucket_count: int) -> list[Array]:
        if has_exact_kernel or len(rows) > _MAX_COARSELY_PADDED_ROW_COUNT:
            bucket_count = 8
        row_count = round_up_size(
            len(rows), buckets_per_doubling=bucket_count, minimum=_MIN_PADDED_ROW_COUNT
        )
        weights = np.ones(len(rows), rows.dtype) if weights is None else weights
        return [resize_rows(rows, row_count), resize_rows(weights, row_count)]

    # Every step reads the source, and only the first pass reads the target.
    source, source_weights = pad_sample(source, source_weights, 2)
    if not isinstance(target, Moments):
        target, target_weights = pad_sample(target, target_weights, 1)
    return inputs._replace(
        samples=SamplePair(source, target, source_weights, target_weights),
        init=None if inputs.init is None else resize_rows(inputs.init, len(source)),
    )


def _unpad_result(
    result: DiscrepancyResult, samples: SamplePair, padded: SamplePair, has_exact_kernel: bool
) -> DiscrepancyResult:
    """Remove the padding's weights and, under an exact kernel, its features."""
    if padded is samples:
        return result
    source_count, target_start = len(samples.source), len(padded.source)
    result = result._replace(weights=resize_rows(result.weights, source_count))
    if not has_exact_kernel:
        return result
    indices = np.r_[:source_count, target_start : target_start + len(samples.target)]
    return result._replace(witness=_select_features(result.witness, indices))


@jit_with_sharding()
def _select_features(witness: Witness, indices: Indices) -> Witness:
    """Restrict `witness` to `indices`, dropping one eigenvalue of 0 for each other feature."""
    largest = jnp.argsort(jnp.abs(witness.values))[-len(indices) :]
    return Witness(witness.values[largest], witness.vectors[indices][:, largest])


def _choose_output_specs(
    inputs: DiscrepancyInputs, *_: object
) -> tuple[DiscrepancyResult, PartitionSpec]:
    """Shard the weights like the source's rows, and replicate the other outputs."""
    source, replicated = inputs.samples.source, PartitionSpec()
    specs = dict.fromkeys(DiscrepancyResult._fields, replicated) | {"kernel": None}
    specs["weights"] = get_row_spec(source) if isinstance(source, Array) else replicated
    return DiscrepancyResult._make(specs.values()), replicated


@jit_with_sharding(1, 2, 3, choose_specs=_choose_output_specs)
def _solve_with_derivatives(
    inputs: DiscrepancyInputs, solver: Solver | None, history: int, show_progress: bool
) -> tuple[DiscrepancyResult, Checks]:
    """Run the whole solve as one differentiable program."""
    solve = partial(_solve_in_stages, solver=solver, history=history, show_progress=show_progress)
    result, checks = vmap_sequentially_on_cpu(solve)(jax.lax.stop_gradient(inputs))
    return attach_derivatives(inputs, result), checks


class _SolveContext(NamedTuple):
    """The values that stay constant during a solve."""

    problem: Problem
    criteria: StoppingCriteria
    atol: AbsoluteTolerance
    initial_value: Scalar
    scale: Scalar
    basis: Matrix | None
    is_valid: BoolScalar


class _SolveState(NamedTuple):
    progress: SolverProgress
    verified: PrimalDualBounds  # as last recomputed, without the witness
    started_count: IntScalar  # of stages
    is_pending: tuple[BoolScalar, ...]  # whether each stage is the next to run
    is_finished: BoolScalar

    def schedule_next_stage(self, should_continue: BoolScalar, stage_count: int) -> "_SolveState":
        """Set the flags that an eager call reads on the host."""
        is_pending = tuple(should_continue & (self.started_count == i) for i in range(stage_count))
        is_finished = ~should_continue | (self.started_count == stage_count)
        return self._replace(is_pending=is_pending, is_finished=is_finished)


def _solve_in_stages(
    inputs: DiscrepancyInputs, solver: Solver | None, history: int, show_progress: bool
) -> tuple[DiscrepancyResult, Checks]:
    """Run the stages in order until the certificate is within the tolerance."""
    context, state, checks = _prepare_problem(inputs, solver, history)
    stages = plan_stages(solver, context.problem)
    state = _run_stage(stages[0], show_progress, context, state)

    def run_later_stages(state: _SolveState) -> tuple[_SolveState, DiscrepancyResult]:
        for index, stage in enumerate(stages[1:], start=1):
            run_stage = partial(_run_stage, stage, show_progress, context)
            state = run_if(state.is_pending[index], run_stage, state)
        return _certify_result(show_progress, context, state)

    # A stage may stop on an estimate. If the certificate does not confirm it, the next stage runs.
    return repeat_until(lambda state: state.is_finished, run_later_stages, state)[1], checks


@jit_with_sharding(1, 2)
def _prepare_problem(
    inputs: DiscrepancyInputs, solver: Solver | None, history: int
) -> tuple[_SolveContext, _SolveState, Checks]:
    """Standardize the samples, check the values, and compute the initial bounds."""
    samples = standardize_samples(inputs.samples, zero_masked_rows=True)
    feasible_set = inputs.constraints.make_feasible_set(samples.weights)
    problem = Problem.from_samples(samples, feasible_set)

    bounds = problem.compute_initial_bounds(samples.weights)
    initial_value = bounds.value
    if inputs.init is not None:
        at_init = problem.compute_initial_bounds(feasible_set.make_initial_weights(inputs.init))
        bounds = at_init.merge_bounds(bounds._replace(value=jnp.full_like(bounds.value, jnp.inf)))
    option_checks = make_option_checks(
        inputs.max_steps, inputs.init, feasible_set.row_mask, rtol=inputs.rtol, atol=inputs.atol
    )
    overflow = f"the discrepancy overflows {initial_value.dtype}: scale source and target down"
    checks = Checks.from_conditions(
        samples.checks
        | option_checks
        | inputs.constraints.make_checks()
        | {overflow: jnp.isfinite(to_original_units(initial_value, samples.scale))}
    )

    if inputs.atol is None:
        atol = AbsoluteTolerance.from_problem(problem, samples, initial_value, inputs.gram_rounding)
    else:
        atol = AbsoluteTolerance.from_atol(to_scaled_units(inputs.atol, samples.scale))
    max_steps = jnp.where(checks.is_valid, inputs.max_steps, 0)
    criteria = StoppingCriteria(inputs.rtol, atol.reachable, max_steps)
    context = _SolveContext(
        problem, criteria, atol, initial_value, samples.scale, samples.basis, checks.is_valid
    )
    progress = SolverProgress.from_bounds(bounds, history)
    state = _SolveState(progress, bounds._replace(witness=None), jnp.int32(0), (), jnp.bool_(False))
    stage_count = len(plan_stages(solver, problem))
    state = state.schedule_next_stage(progress.should_continue(criteria), stage_count)
    return context, state, checks


@jit_with_sharding(0, 1)
def _run_stage(
    stage: Solver, show_progress: bool, context: _SolveContext, state: _SolveState
) -> _SolveState:
    convert = partial(to_original_units, scale=context.scale)
    observer = partial(_PROGRESS_BAR.report_progress, convert=convert) if show_progress else None
    progress = run_solver(stage, context.problem, context.criteria, state.progress, observer)
    should_continue = progress.should_continue(context.criteria)
    if getattr(stage, "estimates_value", lambda _: False)(context.problem.shape[1]):
        # No stage may start from a value that is not verified.
        should_continue = jnp.zeros_like(should_continue)
    state = state._replace(progress=progress, started_count=state.started_count + 1)
    return state.schedule_next_stage(should_continue, len(state.is_pending))


@jit_with_sharding(0)
def _certify_result(
    show_progress: bool, context: _SolveContext, state: _SolveState
) -> tuple[_SolveState, DiscrepancyResult]:
    """Recompute both bounds from the returned weights and witness, independently of the solver."""
    problem, criteria, best = context.problem, context.criteria, state.progress.best
    weights = problem.feasible_set.restore_feasibility(best.weights)
    measured = PrimalDualBounds(weights, problem.compute_value(weights), None, best.lower_bound)
    weights, value, _, _ = select_tree(
        state.verified.value < measured.value, state.verified, measured
    )
    witness, scores = problem.decompose_witness(best.witness)
    # Rounding can put the bound above the value, and a NaN witness proves only 0.
    lower_bound = jnp.fmin(jnp.fmax(problem.compute_lower_bound(witness.matrix, scores), 0), value)
    witness = witness._replace(values=jnp.where(lower_bound > 0, witness.values, 0))
    if context.basis is not None:
        witness = Witness(witness.values, matmul(context.basis, witness.vectors))
    certified = PrimalDualBounds(weights, value, best.witness, lower_bound)
    progress = state.progress._replace(best=certified).replace_last_check()

    convert = partial(to_original_units, scale=context.scale)
    required = criteria._replace(atol=context.atol.compute_required(value))
    tolerance = convert(required.compute_tolerance(value))
    value, lower_bound = convert(value), convert(lower_bound)
    converged = all_finite(weights) & jnp.isfinite(value) & (value - lower_bound <= tolerance)
    is_out_of_steps = progress.num_steps >= criteria.max_steps
    status = compute_final_status(context.is_valid, converged, is_out_of_steps)
    result = DiscrepancyResult(
        weights=weights,
        value=value,
        lower_bound=lower_bound,
        upper_bound=value,
        witness=witness,
        initial_value=convert(context.initial_value),
        gap=value - lower_bound,
        tolerance=tolerance,
        status=status,
        converged=status == Status.CONVERGED.value,
        num_steps=progress.num_steps,
        effective_size=1 / inner(weights, weights),
        history=History(progress.history.step, *map(convert, progress.history[1:])),
    )
    should_continue = ~converged & progress.should_continue(criteria)
    state = state._replace(progress=progress, verified=certified._replace(witness=None))
    state = state.schedule_next_stage(should_continue, len(state.is_pending))
    if show_progress:
        _PROGRESS_BAR.report_progress(progress, convert=convert, is_last=state.is_finished)
    return state, fill_nan_if_invalid(context.is_valid, result)
