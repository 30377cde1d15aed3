"""The discrepancy SDP, solved by Clarabel."""

import clarabel
import numpy as np
from scipy import sparse

from tests import oracles

# The maximum error of `compute_optimum`, relative to `compute_scale`.
ACCURACY = 2e-7


def compute_scale(problem):
    """Compute the magnitude of the second moments."""
    unmasked = problem.drop_masked_rows()
    return max(np.mean(np.sum(sample**2, axis=1)) for sample in (unmasked.source, unmasked.target))


def compute_optimum(problem):
    """Minimize t over (z, t) subject to -tI <= M(z) <= tI and the problem's constraints."""
    unmasked, unit = problem.drop_masked_rows(), compute_scale(problem)
    if unit == 0:
        return 0.0
    # Clarabel fails on data with a null space, so drop the directions of only rounding error.
    _, singular_values, axes = np.linalg.svd(
        np.vstack([unmasked.source, unmasked.target]), full_matrices=False
    )
    basis = axes[singular_values > 1e-6 * singular_values[0]].T / np.sqrt(unit)
    # It also fails on equal rows. They may share one weight, since both constraints are convex.
    distinct, groups = np.unique(unmasked.source, axis=0, return_inverse=True)
    reference = np.bincount(groups.ravel(), unmasked.reference)
    source, target = distinct @ basis, unmasked.target @ basis
    m, d = source.shape

    # Clarabel stores a symmetric matrix as its upper triangle by columns, times sqrt(2) off the
    # diagonal. Each block (A, b, cone) below says that b - A @ (z, t) lies in the cone.
    i, j = np.tril_indices(d)
    factors = np.where(i == j, 1, np.sqrt(2))
    outer_products = (source[:, i] * source[:, j] * factors).T
    target_weights = oracles.normalize_weights(unmasked.target_weights).astype(float)
    target_moment = target_weights @ (target[:, i] * target[:, j] * factors)
    identity = (i == j).astype(float)[:, None]
    select_z = sparse.eye(m, m + 1)
    blocks = [
        (np.append(np.ones(m), 0)[None], [1.0], clarabel.ZeroConeT(1)),
        (-select_z, np.zeros(m), clarabel.NonnegativeConeT(m)),
        (np.hstack([outer_products, -identity]), target_moment, clarabel.PSDTriangleConeT(d)),
        (np.hstack([-outer_products, -identity]), -target_moment, clarabel.PSDTriangleConeT(d)),
    ]
    if unmasked.max_weight_ratio is not None:
        blocks.append(
            (select_z, unmasked.max_weight_ratio * reference, clarabel.NonnegativeConeT(m))
        )
    if unmasked.min_effective_fraction is not None:
        rows = sparse.vstack([np.zeros((1, m + 1)), sparse.diags(reference**-0.5) @ select_z])
        radius = np.append(unmasked.min_effective_fraction**-0.5, np.zeros(m))
        blocks.append((rows, radius, clarabel.SecondOrderConeT(m + 1)))

    matrices, vectors, cones = zip(*blocks, strict=True)
    program = (
        sparse.csc_matrix((m + 1, m + 1)),
        np.append(np.zeros(m), 1),
        sparse.vstack([sparse.csc_matrix(matrix) for matrix in matrices], format="csc"),
        np.concatenate(vectors),
        list(cones),
    )
    return unit * max(0.0, _solve_program(program))


def _solve_program(program):
    """Solve to a tight tolerance. If Clarabel fails, retry with more regularization."""
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.max_threads = 1
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = 1e-10
    settings.reduced_tol_gap_abs = settings.reduced_tol_gap_rel = ACCURACY / 2
    settings.reduced_tol_feas = ACCURACY / 2
    for regularization in [1e-8, 1e-7, 1e-6, 1e-5]:
        settings.static_regularization_constant = regularization
        solution = clarabel.DefaultSolver(*program, settings).solve()
        if str(solution.status) in {"Solved", "AlmostSolved"}:
            return solution.obj_val
    raise RuntimeError(f"Clarabel ended with {solution.status}")


def assert_bounds_contain_optimum(problem, result):
    """Assert that Clarabel's optimum lies between the result's lower bound and its value."""
    problem = problem.round_to_dtype(result.dtype)
    tolerance = oracles.compute_max_default_atol(problem, result.dtype) + ACCURACY * compute_scale(
        problem
    )
    assert result.lower_bound - tolerance <= compute_optimum(problem) <= result.value + tolerance
