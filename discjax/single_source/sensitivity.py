"""The derivatives of a solve's result, without differentiating through any solver.

By the envelope theorem, the value has the derivative of the Lagrangian at a fixed primal-dual
solution. Differentiating the norm at fixed weights would be wrong, since its top eigenvalue is
repeated. The linearized optimality conditions give the tangent of the solution, and with it the
weights' derivative and the value's second derivative.

Reference: Bonnans and Shapiro, "Perturbation Analysis of Optimization Problems", 2000.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from discjax.core.derivatives import attach_gradient, forbid_derivative
from discjax.core.feasible_set import FeasibleSet
from discjax.core.linalg import (
    Matrix,
    RowVector,
    Scalar,
    SquareMatrix,
    compose_from_spectrum,
    divide_or_zero,
    inner,
    matmul,
)
from discjax.core.rows import zero_unsafe_entries
from discjax.single_source.data import (
    StandardizedSamples,
    standardize_samples,
    to_original_units,
    to_scaled_units,
)
from discjax.single_source.linearization import Linearization, Perturbation, Solution
from discjax.single_source.problem import DiscrepancyInputs, DiscrepancyResult

type _InputTangents = list[Array | None]  # one for each leaf of the inputs; None for a constant
type _Primals = tuple[DiscrepancyInputs, DiscrepancyResult]

_NO_DERIVATIVE = "the witness and the history of minimize_discrepancy have no derivative"
_NO_HIGHER_DERIVATIVE = (
    "minimize_discrepancy implements one derivative of its weights and two of its value, no more"
)


def attach_derivatives(inputs: DiscrepancyInputs, result: DiscrepancyResult) -> DiscrepancyResult:
    """Make `result` differentiable in `inputs`. Both bounds get the optimum's derivatives."""
    weights, value, initial_value = _get_outputs(inputs, result)
    tolerance = inputs.rtol * value + (0 if inputs.atol is None else inputs.atol)
    witness, history = forbid_derivative((result.witness, result.history), inputs, _NO_DERIVATIVE)
    return result._replace(
        weights=weights,
        value=value,
        lower_bound=attach_gradient(result.lower_bound, value),
        upper_bound=value,
        witness=witness,
        initial_value=initial_value,
        tolerance=attach_gradient(result.tolerance, tolerance),
        effective_size=1 / inner(weights, weights),
        history=history,
    )


@jax.custom_jvp
def _get_outputs(
    inputs: DiscrepancyInputs, result: DiscrepancyResult
) -> tuple[RowVector, Scalar, Scalar]:
    return result.weights, result.value, result.initial_value


@partial(_get_outputs.defjvp, symbolic_zeros=True)
def _differentiate_outputs(primals: _Primals, tangents: Any) -> Any:
    inputs, result = primals
    tangent = _drop_symbolic_zeros(tangents[0])
    lagrangian = partial(_compute_lagrangian, solution=_recover_solution(inputs, result))
    # A checkpoint saves only its inputs, so an output that is not used costs nothing.
    checkpoint = partial(jax.checkpoint, prevent_cse=False)
    return _get_outputs(inputs, result), (
        checkpoint(_compute_solution_tangent)(inputs, result, tangent).weights,
        _push_forward(lagrangian, inputs, tangent),
        checkpoint(partial(_push_forward, _compute_initial_value))(inputs, tangent),
    )


@jax.custom_jvp
def _recover_solution(inputs: DiscrepancyInputs, result: DiscrepancyResult) -> Solution:
    """Complete the returned weights and witness with their multipliers."""
    samples, feasible_set = _standardize_inputs(inputs, None)
    values, vectors = result.witness
    if samples.basis is not None:
        vectors = matmul(samples.basis.T, vectors)
    witness = compose_from_spectrum(values, vectors)
    scores = samples.operator.apply_adjoint(witness)
    ratios, multipliers = feasible_set.recover_multipliers(result.weights, scores)
    return Solution(result.weights, ratios, witness, multipliers, samples.basis)


@partial(_recover_solution.defjvp, symbolic_zeros=True)
def _differentiate_solution(primals: _Primals, tangents: Any) -> Any:
    tangent = _compute_solution_tangent(*primals, _drop_symbolic_zeros(tangents[0]))
    return _recover_solution(*primals), tangent


def _standardize_inputs(
    inputs: DiscrepancyInputs, basis: Matrix | None
) -> tuple[StandardizedSamples, FeasibleSet]:
    samples = standardize_samples(inputs.samples, basis=basis)
    return samples, inputs.constraints.make_feasible_set(samples.weights)


def _compute_lagrangian(inputs: DiscrepancyInputs, solution: Solution) -> Scalar:
    """Compute the terms of the Lagrangian that depend on `inputs`."""
    samples, feasible_set = _standardize_inputs(inputs, solution.basis)
    total = inner(solution.witness, samples.replace_weights(solution.weights).compute_difference())
    total = feasible_set.add_lagrangian_terms(total, solution.ratios, solution.multipliers)
    return to_original_units(total, samples.scale)


def _compute_initial_value(inputs: DiscrepancyInputs) -> Scalar:
    samples = standardize_samples(inputs.samples)
    return to_original_units(samples.compute_discrepancy(), samples.scale)


def _compute_solution_tangent(
    inputs: DiscrepancyInputs, result: DiscrepancyResult, input_tangents: _InputTangents
) -> Solution:
    """Solve the linearized optimality conditions. The result has no derivative of its own."""
    guard = forbid_derivative(jnp.ones_like(result.value), inputs, _NO_HIGHER_DERIVATIVE)
    inputs, result = lax.stop_gradient((inputs, result))
    solution = _recover_solution(inputs, result)
    samples, feasible_set = _standardize_inputs(inputs, solution.basis)
    is_zero = (result.value <= result.tolerance) | (result.lower_bound <= 0)
    initial_ratios = _compute_initial_ratios(inputs, feasible_set)
    relative_gap = jnp.where(is_zero, 1, result.gap / result.value)
    linearization = Linearization.from_solution(
        samples, feasible_set, solution, initial_ratios, relative_gap
    )
    compute_terms = partial(_compute_optimality_terms, linearization=linearization)
    tangent = linearization.compute_tangent(_push_forward(compute_terms, inputs, input_tangents))
    if solution.basis is not None:

        def compute_off_span_block(inputs: DiscrepancyInputs) -> Matrix:
            samples = standardize_samples(inputs.samples, basis=solution.basis)
            return samples.replace_weights(solution.weights).compute_off_span_block()

        # On the range of the witness, ``M / value^2`` is the inverse of M.
        squared_value = jnp.where(is_zero, 0, to_scaled_units(result.value, samples.scale) ** 2)
        difference = samples.replace_weights(solution.weights).compute_difference()
        block = _push_forward(compute_off_span_block, inputs, input_tangents)
        tangent = tangent._replace(basis=matmul(block, divide_or_zero(difference, squared_value)))
    return jax.tree.map(lambda x: guard * x, tangent)


def _compute_optimality_terms(
    inputs: DiscrepancyInputs, linearization: Linearization
) -> Perturbation:
    """Compute the terms of the optimality conditions, each up to a constant."""
    solution = linearization.solution
    samples, feasible_set = _standardize_inputs(inputs, solution.basis)
    weights, terms = feasible_set.compute_constraint_terms(
        solution.ratios, linearization.active_set
    )
    weights = attach_gradient(solution.weights, weights)
    ratios = jnp.where(linearization.is_zero, _compute_initial_ratios(inputs, feasible_set), 0)
    difference = samples.replace_weights(weights).compute_difference()
    scores = _compute_score_surrogate(samples, solution.witness) + ratios
    return Perturbation(difference, scores, weights, terms)


def _compute_initial_ratios(inputs: DiscrepancyInputs, feasible_set: FeasibleSet) -> RowVector:
    if inputs.init is None:
        return jnp.ones_like(feasible_set.reference)
    weights = feasible_set.make_initial_weights(inputs.init)
    return 1 + feasible_set.compute_relative_deviation(weights)


def _compute_score_surrogate(samples: StandardizedSamples, witness: SquareMatrix) -> RowVector:
    """Compute a function with the scores' derivative in the rows: in one product, if dense."""
    rows = samples.source.rows
    if samples.basis is not None or not isinstance(rows, Array):
        return samples.operator.apply_adjoint(witness)
    points = zero_unsafe_entries(rows / samples.scale, samples.weights)
    return 2 * jnp.sum(points * matmul(lax.stop_gradient(points), witness), axis=1)


def _drop_symbolic_zeros(tangent: DiscrepancyInputs) -> _InputTangents:
    return [None if isinstance(x, SymbolicZero) else x for x in jax.tree.leaves(tangent)]


def _push_forward[Output](
    function: Callable[[DiscrepancyInputs], Output],
    inputs: DiscrepancyInputs,
    tangents: _InputTangents,
) -> Output:
    """Compute the tangent of ``function(inputs)``."""
    leaves, structure = jax.tree.flatten(inputs)
    varying = {index: x for index, x in enumerate(tangents) if x is not None}

    def call_with_leaves(replaced: dict[int, Array]) -> Output:
        merged = [replaced.get(index, leaf) for index, leaf in enumerate(leaves)]
        return function(jax.tree.unflatten(structure, merged))

    return jax.jvp(call_with_leaves, ({index: leaves[index] for index in varying},), (varying,))[1]
