"""Source densities from samples, by Bayes' rule on a multinomial logistic domain classifier.

References: Cortes, Mohri, Suresh and Zhang, "A discriminative technique for multiple-source
adaptation", ICML 2021. For Newton-CG: Nocedal and Wright, "Numerical Optimization", 2006, 7.1.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.sparse.linalg import cg
from jax.scipy.special import entr
from jaxtyping import Bool, Float

from discjax.core.derivatives import LinearSolver, attach_implicit_derivatives, make_singular_term
from discjax.core.devices import is_concrete, jit_with_sharding, vmap_sequentially_on_cpu
from discjax.core.frames import ColumnNames, check_same_rows, select_columns
from discjax.core.linalg import (
    BoolScalar,
    IntScalar,
    Matrix,
    RowVector,
    Scalar,
    Vector,
    all_finite,
    floor_to_power_of_two,
    inner,
    matmul,
)
from discjax.core.log_space import log_or_minus_infinity
from discjax.core.precision import check_resolution, is_rounded, preserve_precision, require_float64
from discjax.core.sparse import replace_masked_rows
from discjax.core.status import Checks, Status, compute_final_status, fill_nan_if_invalid
from discjax.core.validation import (
    ArrayLike,
    cast_array,
    check_table_shape,
    choose_working_dtype,
    to_real_array,
    validate_optional_shape,
    validate_shape,
    validate_static_int,
)
from discjax.multi_source.inputs import (
    INVALID_SAMPLE_WEIGHTS_MESSAGE,
    Distribution,
    RowsBySources,
    SourcesByRows,
    SourceVector,
    retry_or_report_status,
)

type _Coefficients = Float[Array, "feature source"]  # the last row holds the intercepts

_MAX_STEPS = 200
_MAX_CG_STEP_COUNT = 1000
_RETRY_STATUSES = (Status.STALLED, Status.MAX_STEPS)
# Over this change in the scores the curvature is nearly constant, so a Newton step must descend.
_SAFE_SCORE_CHANGE = 0.5


class DomainClassifier(NamedTuple):
    """A fitted multinomial logistic model of the domain of a row.

    Attributes
    ----------
    mean, inverse_scale : arrays, shape (d,)
        The standardization of the columns.
    coefficients : array, shape (d + 1, k)
        The coefficients of the standardized columns; the last row is the intercept.
    log_prior : array, shape (k,)
        The logarithm of each domain's fraction of the training rows.
    gap : array
        An estimate of the largest error in `log_sources` on the training rows.
    status, converged, num_steps : arrays
    columns : ColumnNames
        The training frame's column names, by which `log_sources` selects the columns of a frame.
    """

    mean: Array
    inverse_scale: Array
    coefficients: Array
    log_prior: Array
    gap: Array
    status: Array
    converged: Array
    num_steps: Array
    columns: ColumnNames = ColumnNames()

    @preserve_precision
    def log_sources(self, x: ArrayLike) -> Array:
        """Compute ``log Q_i(x)`` up to a constant for each row, which every rule and fit ignores.

        Parameters
        ----------
        x : array, shape (n, d)

        Returns
        -------
        array, shape (n, k)
            The log-densities; -inf for a domain that had no training rows.
        """
        x = to_real_array("x", select_columns("x", x, self.columns))
        check_table_shape("x", x)
        if self.mean.dtype == np.float64 and not jax.config.jax_enable_x64:
            require_float64("the classifier was fitted in float64")
        dtype = choose_working_dtype(self.mean)
        rounded = validate_shape("x", x, (len(x), self.mean.shape[-1]), dtype)
        if is_rounded(x) and is_concrete(self):
            check_resolution("x", x, _compute_training_range(self))
        model = jax.tree.map(lambda a: cast_array(a, dtype) if a.dtype.kind == "f" else a, self)
        return _predict_log_sources(model, rounded)


@preserve_precision
def fit_domain_classifier(
    x: ArrayLike,
    domains: ArrayLike,
    *,
    num_domains: int,
    sample_weights: ArrayLike | None = None,
    regularization: ArrayLike = 1.0,
) -> DomainClassifier:
    """Fit a regularized logistic model whose `log_sources` estimate the domains' log-densities.

    The model is linear in the columns, so it detects differences of mean. To detect differences of
    variance or shape, add squares, products or other features as columns.

    Parameters
    ----------
    x : array, shape (n, d)
    domains : integer array, shape (n,)
        Each row's domain, from 0 to ``num_domains - 1``.
    num_domains : int
        The number of domains, which is static.
    sample_weights : array, shape (n,), optional
        The positive weights are scaled to a mean of 1, and a row of weight 0 is removed. The fit is
        therefore discontinuous at a weight of 0, and its derivative there is a very large number.
    regularization : positive number
        Half this times the squared coefficients is added to the summed loss. It is scikit-learn's
        `alpha` on standardized columns.

    Returns
    -------
    DomainClassifier
        The model, with implicit derivatives.

    Examples
    --------
    >>> import discjax as dj
    >>> model = dj.fit_domain_classifier([[-2], [-1], [1], [2]], [0, 0, 1, 1], num_domains=2)
    >>> model.log_sources([[-3], [3]]).argmax(axis=1).tolist()
    [0, 1]
    """
    model, checks = _fit_classifier(
        _validate_inputs(x, domains, sample_weights, regularization),
        validate_static_int("num_domains", num_domains, minimum=1),
    )
    retry_or_report_status("fit_domain_classifier", model, checks, _RETRY_STATUSES)
    return model._replace(columns=ColumnNames.from_table(x))


@preserve_precision
def cross_fit_log_sources(
    x: ArrayLike,
    domains: ArrayLike,
    *,
    num_domains: int,
    folds: int = 5,
    sample_weights: ArrayLike | None = None,
    regularization: ArrayLike = 1.0,
) -> Array:
    """Compute `log_sources` for each training row, with a classifier fitted on the other folds.

    A classifier overfits its training rows, which biases a mixture fitted on them. To fit an order
    other than 1, pass the target as the last domain: on its rows the last column is `log_target`
    and the others are `log_sources`.

    Parameters
    ----------
    x, domains, num_domains, sample_weights, regularization
        As for `fit_domain_classifier`.
    folds : int
        The number of folds, which is static. Each domain's rows are assigned to them round-robin.

    Returns
    -------
    array, shape (n, k)
        The log-densities; NaN for argument values on which `fit_domain_classifier` raises.

    Warns
    -----
    ConvergenceWarning
        If a fold's fit does not converge and the call is not being traced.

    Examples
    --------
    >>> import discjax as dj
    >>> x, domains = [[-2], [-1], [1], [2]], [0, 0, 1, 1]
    >>> dj.cross_fit_log_sources(x, domains, num_domains=2, folds=2).argmax(axis=1).tolist()
    [0, 0, 1, 1]
    """
    logs, worst_model, checks = _cross_fit(
        _validate_inputs(x, domains, sample_weights, regularization),
        validate_static_int("num_domains", num_domains, minimum=1),
        validate_static_int("folds", folds, minimum=2),
    )
    if is_concrete(worst_model) and np.asarray(checks.passed).all():
        retry_or_report_status("cross_fit_log_sources", worst_model, checks, _RETRY_STATUSES)
    return logs


class _ClassifierInputs(NamedTuple):
    x: Matrix
    domains: RowVector
    sample_weights: RowVector | None
    regularization: Scalar


def _validate_inputs(
    x: ArrayLike, domains: ArrayLike, weights: ArrayLike | None, regularization: ArrayLike
) -> _ClassifierInputs:
    check_same_rows(x=x, domains=domains, sample_weights=weights)
    x = to_real_array("x", x)
    check_table_shape("x", x)
    dtype = choose_working_dtype(x)
    weights = validate_optional_shape("sample_weights", weights, (len(x),), dtype)
    if is_rounded(x):  # rows of weight 0 must not widen the columns' ranges
        has_padding = weights is not None and is_concrete(weights) and not np.asarray(weights).all()
        check_resolution("x", x[np.asarray(weights) > 0] if has_padding else x)
    return _ClassifierInputs(
        cast_array(x, dtype),
        validate_shape("domains", domains, (len(x),), dtype),
        weights,
        validate_shape("regularization", regularization, (), dtype),
    )


def _compute_training_range(model: DomainClassifier) -> np.ndarray:
    """Compute two rows that span the training data, to check the resolution of a single row."""
    mean, inverse_scale = np.asarray(model.mean), np.asarray(model.inverse_scale)
    deviation = np.divide(2, inverse_scale, out=np.zeros_like(mean), where=inverse_scale > 0)
    return np.array([mean - deviation, mean + deviation], float)


@jit_with_sharding()
def _predict_log_sources(model: DomainClassifier, x: Matrix) -> RowsBySources:
    """Compute the log-probability of each domain given each row, minus the domain's log-prior."""
    features = (x - model.mean[None, :]) * model.inverse_scale[None, :]
    scores = matmul(features, model.coefficients[:-1]) + model.coefficients[-1:]
    log_prior = model.log_prior[None, :]
    log_ratios = scores - jax.nn.logsumexp(scores + log_prior, axis=1, keepdims=True)
    return jnp.where(log_prior == -jnp.inf, -jnp.inf, log_ratios)


@jit_with_sharding(1, 2)
def _cross_fit(
    inputs: _ClassifierInputs, domain_count: int, fold_count: int
) -> tuple[RowsBySources, DomainClassifier, Checks]:
    """Compute the log-densities, and the model and checks of the fold with the largest error."""
    rows = Distribution.from_sample_weights(inputs.sample_weights, inputs.domains)
    membership, checks = _encode_and_check(inputs, rows, domain_count)
    ranks = jnp.sum(jnp.cumsum(membership, axis=0, dtype=jnp.int32), axis=1, where=membership)
    fold_indices = ranks % fold_count
    weights = rows.mass if inputs.sample_weights is None else inputs.sample_weights

    def predict_fold(
        logs: RowsBySources, index: IntScalar
    ) -> tuple[RowsBySources, tuple[DomainClassifier, Checks]]:
        is_held_out = fold_indices == index
        fold_inputs = inputs._replace(sample_weights=jnp.where(is_held_out, 0, weights))
        model, fold_checks = _fit_classifier(fold_inputs, domain_count)
        logs = jnp.where(is_held_out[:, None], _predict_log_sources(model, inputs.x), logs)
        return logs, lax.stop_gradient((model, fold_checks))

    logs = jnp.zeros(membership.shape, inputs.x.dtype)
    logs, fits = lax.scan(predict_fold, logs, jnp.arange(fold_count, dtype=ranks.dtype))
    worst_model, worst_checks = jax.tree.map(lambda x: x[jnp.argmax(fits[0].gap)], fits)
    return fill_nan_if_invalid(checks.is_valid, logs), worst_model, worst_checks


def _encode_and_check(
    inputs: _ClassifierInputs, rows: Distribution, domain_count: int
) -> tuple[Bool[Array, "row source"], Checks]:
    """One-hot encode the domains of the rows of positive weight, and check those rows' values."""
    x, domains, _, regularization = inputs
    row_mask = rows.support_mask
    membership = domains[:, None] == jnp.arange(domain_count, dtype=domains.dtype)[None, :]
    has_domains = jnp.all(jnp.any(membership, axis=1) | ~row_mask)
    is_regularized = (regularization > 0) & (regularization < jnp.inf)
    conditions = {
        INVALID_SAMPLE_WEIGHTS_MESSAGE: rows.is_valid,
        "x holds NaN or infinity": all_finite(jnp.where(row_mask[:, None], x, 0)),
        "domains must be integers from 0 to num_domains - 1": has_domains,
        "regularization must be positive and finite": is_regularized,
    }
    return membership & row_mask[:, None], Checks.from_conditions(conditions)


@jit_with_sharding(1)
def _fit_classifier(
    inputs: _ClassifierInputs, domain_count: int
) -> tuple[DomainClassifier, Checks]:
    weights = inputs.sample_weights
    if weights is not None:  # the penalty is divided by the row count, which jumps at weight 0
        weights += make_singular_term(weights, jnp.where(weights == 0, jnp.inf, 0))
    rows = Distribution.from_sample_weights(weights, inputs.domains)
    membership, checks = _encode_and_check(inputs, rows, domain_count)
    x = jnp.asarray(replace_masked_rows(inputs.x, rows.support_mask))
    mean, inverse_scale = _compute_standardization(x, rows.mass)
    features = (x - mean[None, :]) * inverse_scale[None, :]
    log_prior = log_or_minus_infinity(jnp.sum(jnp.where(membership, rows.mass[:, None], 0), axis=0))
    objective = _LogisticObjective(
        features=jnp.pad(features.T, ((0, 1), (0, 0)), constant_values=1),
        membership=membership.T,
        mass=rows.mass,
        log_prior=log_prior,
        penalty=inputs.regularization / jnp.sum(rows.support_mask, dtype=x.dtype),
    )
    coefficients, gap, step_count = vmap_sequentially_on_cpu(_run_newton_cg)(
        lax.stop_gradient((objective, jnp.where(checks.is_valid, _MAX_STEPS, 0)))
    )
    coefficients, _ = attach_implicit_derivatives(
        _compute_loss, _make_linear_solver, objective, coefficients, gap
    )
    is_accurate = gap <= _get_score_tolerance(x.dtype)
    status = compute_final_status(checks.is_valid, is_accurate, step_count >= _MAX_STEPS)
    converged = status == Status.CONVERGED.value
    model = DomainClassifier(
        mean, inverse_scale, coefficients, log_prior, gap, status, converged, step_count
    )
    return fill_nan_if_invalid(checks.is_valid, model), checks


def _compute_standardization(x: Matrix, mass: RowVector) -> tuple[Vector, Vector]:
    """Compute each column's mean and inverse standard deviation, which is 0 if it is constant."""
    origin = lax.stop_gradient(x[jnp.argmax(mass)])  # so that a constant column is exactly 0
    x -= origin[None, :]
    shift = matmul(mass, x)
    max_abs_deviation = jnp.max(jnp.abs(x), axis=0)
    scale = jnp.where(max_abs_deviation > 0, 1 / floor_to_power_of_two(max_abs_deviation), 0)
    variance = matmul(mass, ((x - shift[None, :]) * scale[None, :]) ** 2)
    return origin + shift, scale * lax.rsqrt(jnp.where(variance > 0, variance, 1))


class _LossEvaluation(NamedTuple):
    coefficients: _Coefficients
    value: Scalar
    probabilities: SourcesByRows


class _LogisticObjective(NamedTuple):
    """The penalized multinomial logistic loss."""

    features: Float[Array, "feature row"]  # the last feature is the constant 1
    membership: Bool[Array, "source row"]
    mass: RowVector
    log_prior: SourceVector
    penalty: Scalar

    def evaluate_loss(self, coefficients: _Coefficients) -> _LossEvaluation:
        """Evaluate the mean loss plus the penalty, and the predicted probabilities."""
        scores = matmul(coefficients.T, self.features) + self.log_prior[:, None]
        scores -= lax.stop_gradient(jnp.max(scores, axis=0, keepdims=True))
        # Summing the other domains separately avoids cancellation for a well-separated row.
        powers, label_scores = jnp.exp(scores), jnp.sum(scores, axis=0, where=self.membership)
        excess = jnp.sum(powers, axis=0, where=~self.membership) + jnp.expm1(label_scores)
        loss = inner(self.mass, jnp.log1p(excess) - label_scores)
        value = loss + inner(coefficients, self._apply_penalty(coefficients)) / 2
        return _LossEvaluation(coefficients, value, powers / (1 + excess)[None, :])

    def solve_newton_system(self, point: _LossEvaluation, tolerance: Scalar) -> _Coefficients:
        """Compute the Newton step. Automatic derivatives would be several times slower."""
        coefficients, _, probabilities = point
        domain_mask, mass = self.log_prior[None, :] > -jnp.inf, self.mass[None, :]

        def apply_adjoint(terms: SourcesByRows) -> _Coefficients:
            """Sum over the rows. A row's terms sum to 0, which gives its label's term exactly."""
            others = jnp.sum(terms, axis=0, where=~self.membership, keepdims=True)
            return matmul(self.features, (jnp.where(self.membership, -others, terms) * mass).T)

        def apply_hessian(direction: _Coefficients) -> _Coefficients:
            tangents = matmul(direction.T, self.features)
            tangents -= jnp.sum(probabilities * tangents, axis=0, keepdims=True)
            product = apply_adjoint(probabilities * tangents) + self._apply_penalty(direction)
            return remove_offsets(product)

        def remove_offsets(direction: _Coefficients) -> _Coefficients:
            """Subtract the mean over the domains, which changes no probability."""
            mean = jnp.mean(direction, axis=1, where=domain_mask, keepdims=True)
            return jnp.where(domain_mask, direction - mean, 0)

        gradient = apply_adjoint(probabilities) + self._apply_penalty(coefficients)
        # The features have unit variance, so one curvature per domain approximates the diagonal.
        curvatures = jnp.sum(probabilities * (1 - probabilities) * mass, axis=1)[None, :]
        diagonal = curvatures + self.penalty
        # A residual r changes the scores by at most about r / sqrt(penalty * curvature).
        min_curvature = jnp.min(curvatures, where=domain_mask, initial=1)
        atol = _get_score_tolerance(mass.dtype) / 4 * jnp.sqrt(self.penalty * min_curvature)
        return _solve_cg(
            apply_hessian,
            -remove_offsets(gradient),
            tolerance,
            lambda residual: remove_offsets(remove_offsets(residual) / diagonal),
            atol,
        )

    def _apply_penalty(self, coefficients: _Coefficients) -> _Coefficients:
        """Apply the penalty's Hessian. Of the intercepts only the mean is penalized, to fix it."""
        return self.penalty * coefficients.at[-1].set(jnp.mean(coefficients[-1]))


class _NewtonCGState(NamedTuple):
    point: _LossEvaluation
    score_change: Scalar  # the maximum over the rows, for the last undamped Newton step
    cg_tolerance: Scalar  # of the last step
    step_count: IntScalar


def _get_score_tolerance(dtype: np.dtype) -> float:
    """Return the error in the scores at which a fit has converged."""
    return float(jnp.finfo(dtype).eps) ** 0.4


def _run_newton_cg(
    inputs: tuple[_LogisticObjective, IntScalar],
) -> tuple[_Coefficients, Scalar, IntScalar]:
    """Find the minimizer, an estimate of the largest error in its scores, and the step count.

    The stopping test uses the Newton step: at low curvature, the error far exceeds the gradient.
    """
    objective, max_steps = inputs
    dtype = objective.features.dtype
    eps, tolerance = float(jnp.finfo(dtype).eps), _get_score_tolerance(dtype)

    def estimate_rounding_error(point: _LossEvaluation) -> Scalar:
        """Estimate the error in the scores, for unit-variance features that round independently."""
        return 4 * eps * jnp.max(jnp.linalg.norm(point.coefficients, axis=0))

    def take_step(state: _NewtonCGState) -> _NewtonCGState:
        start = state.point
        cg_tolerance = jnp.clip(state.score_change**2 / 10, eps**0.5, 0.1)
        direction = objective.solve_newton_system(start, cg_tolerance)
        changes = matmul(direction.T, objective.features)
        change = jnp.max(jnp.abs(changes), where=objective.mass[None, :] > 0, initial=0)

        def should_backtrack(trial: tuple[Scalar, _LossEvaluation]) -> BoolScalar:
            length, point = trial
            is_unsafe = (length * change > _SAFE_SCORE_CHANGE) & ~(point.value < start.value)
            return (length > 1) | (is_unsafe & (change < jnp.inf))

        def halve_step(trial: tuple[Scalar, _LossEvaluation]) -> tuple[Scalar, _LossEvaluation]:
            length = trial[0] / 2
            return length, objective.evaluate_loss(start.coefficients + length * direction)

        point = lax.while_loop(should_backtrack, halve_step, (2 * one, start))[1]
        return _NewtonCGState(point, change, cg_tolerance, state.step_count + 1)

    def should_continue(state: _NewtonCGState) -> BoolScalar:
        resolution = jnp.maximum(tolerance, 10 * estimate_rounding_error(state.point))
        is_inaccurate = (state.score_change > resolution) | (state.cg_tolerance > eps**0.5)
        return is_inaccurate & (state.step_count < max_steps)

    zeros = jnp.zeros((len(objective.features), len(objective.log_prior)), dtype)
    one = jnp.ones((), dtype)
    prior = jnp.broadcast_to(jnp.exp(objective.log_prior)[:, None], objective.membership.shape)
    point = _LossEvaluation(zeros, jnp.sum(entr(prior[:, 0])), prior)
    state = _NewtonCGState(point, one, one, jnp.int32(0))
    state = lax.while_loop(should_continue, take_step, state)
    error = jnp.maximum(state.score_change, estimate_rounding_error(state.point))
    return state.point.coefficients, error, state.step_count


def _compute_loss(objective: _LogisticObjective, coefficients: _Coefficients) -> Scalar:
    return objective.evaluate_loss(coefficients).value


def _make_linear_solver(_: _LogisticObjective, coefficients: _Coefficients) -> LinearSolver:
    return partial(_solve_cg, tolerance=jnp.finfo(coefficients.dtype).eps ** 0.7)


def _solve_cg(
    apply_hessian: Callable[[Array], Array],
    right_side: _Coefficients,
    tolerance: ArrayLike,
    preconditioner: Callable[[Array], Array] | None = None,
    atol: Scalar | float = 0.0,
) -> _Coefficients:
    """Solve by conjugate gradients, scaled so that the squared residual does not underflow."""
    scale = floor_to_power_of_two(jnp.max(jnp.abs(right_side)))
    options = {"atol": atol / scale, "maxiter": _MAX_CG_STEP_COUNT, "M": preconditioner}
    return scale * cg(apply_hessian, right_side / scale, tol=tolerance, **options)[0]
